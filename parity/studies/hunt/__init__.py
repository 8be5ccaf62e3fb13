"""`parity hunt`: searches for a case that a backend gets wrong. docs/hunt.md has the method."""
