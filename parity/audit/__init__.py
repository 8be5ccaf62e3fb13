"""From a case to its rows, and the loop that does so for a whole config."""
