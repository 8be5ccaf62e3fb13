"""One question each: check, compare, doctor, explain and invariance."""
