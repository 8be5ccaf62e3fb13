"""The matmuls that a running program makes."""
