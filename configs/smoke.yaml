# A first look, in seconds on a CPU: every format, layout and op once.
name: smoke
sweeps:
  - {shapes: [16x16x1024, 33x17x65], dtype: [fp32, fp64, bf16, fp16]}
  - {shapes: 32x48x256, dtype: fp32, layout: [nt, tn, tt]}
  - {shapes: 32x48x256, dtype: bf16, out_dtype: fp32, layout: [nn, nt]}
  - {op: [bmm, baddbmm], batch: 3, shapes: 8x12x40}
  - {op: addmm, alpha: 0.5, beta: 2, shapes: 8x12x40}
  - {op: linear, bias: true, shapes: 8x12x40, grad: [none, b]}
