"""Operands, the exact reference, metrics and verdicts: tensors in, values out, no I/O."""
