"""Builds and loads the C++ and CUDA libraries of `numerics` and `kernel`."""
