# Your own kernel beside PyTorch, and beside our kernel with K left whole.
name: triton
backends:
  triton: {kind: python, function: "triton_gemm.py:matmul"}
  kernel: {workspace: 0}
  torch: {}
pairs: [[triton, kernel], [triton, torch]]
sweeps:
  - {shapes: [256x256x4096, 100x129x1000], dtype: [bf16, fp16, fp32], layout: [nn, nt]}
  - {shapes: 128x128x8192, dtype: bf16, out_dtype: fp32}
