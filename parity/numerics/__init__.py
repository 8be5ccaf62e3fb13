"""Operands, hashes, the exact reference and metrics: tensors in, values out, no I/O."""
