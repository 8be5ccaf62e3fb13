"""Our own GEMM: the planner, the CUDA kernel, and the twin that gives its bits on a CPU."""
