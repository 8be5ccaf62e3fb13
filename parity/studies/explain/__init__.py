"""Why two results differ, shown by experiment."""
