name: stored
sweeps:
  - {shapes: [8x8x8, 16x16x2048], dtype: [fp32, bf16], inputs: [normal, cancelling]}
  - {op: addmm, shapes: 5x6x7, dtype: fp64, alpha: 0.1, layout: nt, pad: 1, grad: [none, b]}
  - {shapes: 768x768x32768, dtype: fp16}
