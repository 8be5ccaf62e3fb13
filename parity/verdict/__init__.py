"""Is a result right? Tensors in, a verdict out. docs/verdicts.md has the method."""
