"""The nouns. Only the standard library is imported here, so the command line starts quickly."""
