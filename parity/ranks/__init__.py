"""The ranks of a `torchrun` job. docs/ranks.md describes what they do together."""
