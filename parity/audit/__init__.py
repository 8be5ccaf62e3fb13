"""The audits: the run loop, findings, compare, explain, invariance and diff."""
