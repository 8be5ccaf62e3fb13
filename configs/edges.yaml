# Where libraries break: every op, gradient and memory form, at the sizes and values least tested.
name: edges
sweeps:
  # Zero and one in every dimension.
  - {shapes: &corners {m: [0, 1, 5], n: [0, 1, 6], k: [0, 1, 7]}, dtype: [fp32, bf16]}
  - {op: addmm, shapes: *corners}
  - {op: linear, bias: [false, true], shapes: *corners}
  - {op: [bmm, baddbmm], batch: [1, 3], shapes: *corners}
  - {op: [bmm, baddbmm], batch: 3, shapes: [5x6x0, 32x32x0], dtype: [fp32, fp64, bf16]}
  - {op: [matmul, bmm, baddbmm], batch: 0, shapes: 5x6x7}
  - {op: [matmul, addmm], shapes: [0x6x7, 5x0x7, 5x6x0, 1x1x1], grad: all}

  # Either side of tile edges, one dimension at a time and then all three.
  - shapes:
      - {m: &edges [15, 16, 17, 63, 64, 65, 127, 128, 129, 255, 257], n: 24, k: 40}
      - {m: 24, n: *edges, k: 40}
      - {m: 24, n: 40, k: *edges}
    dtype: [fp32, bf16]
  - {shapes: [127x127x63, 129x129x65], dtype: &all [fp64, fp32, fp16, bf16], layout: &layouts [nn, nt, tn, tt]}
  - {shapes: [1x1x4097, 17x9x8191], dtype: [bf16, fp16], out_dtype: [same, fp32], layout: [nn, nt]}

  # Special values.
  - shapes: [3x5x7, 16x16x64, 33x17x130]
    dtype: *all
    inputs: [nonfinite, subnormal, huge, cancelling, wide, integers]

  # Scalars that fp32 cannot hold, and zeros, which may or may not hide a NaN.
  - {op: addmm, shapes: [8x8x8, 33x17x65], dtype: *all, alpha: 0.1, beta: 0.3}
  - {op: baddbmm, batch: 3, shapes: [8x8x8, 33x17x65], dtype: *all, alpha: 0.1, beta: 0.3}
  - {op: addmm, shapes: 9x10x11, alpha: [0, 1, -2], beta: [0, 1], inputs: [normal, nonfinite]}
  - {op: baddbmm, batch: 3, shapes: 9x10x11, alpha: [0, 1, -2], beta: [0, 1], inputs: [normal, nonfinite]}
  - {op: baddbmm, batch: 3, shapes: 32x32x32, dtype: [fp32, bf16], alpha: 0, beta: 0.5}

  # Broadcast addends and batches, and vectors.
  - {op: addmm, shapes: 9x10x11, dtype: &two [fp32, bf16], addend: [row, column, scalar, 1x10]}
  - {op: baddbmm, batch: 3, shapes: 9x10x11, dtype: *two, addend: [row, column, 9x10, 3x1x10]}
  - {a_batch: [none, 1, 3, 2x1], b_batch: [none, 3, 2x3], shapes: 9x10x11, grad: [none, all]}
  - {a_batch: 0x1, b_batch: 3, shapes: 4x5x6}
  - {a_batch: 8x1, b_batch: 8, shapes: 16x16x16, dtype: *two, grad: a}
  - {vector: a, batch: [none, 3], shapes: 1x10x33, dtype: *two, grad: [none, all]}
  - {vector: b, batch: [none, 3], shapes: 9x1x33, dtype: *two, grad: [none, all]}
  - {vector: ab, shapes: [1x1x0, 1x1x1, 1x1x1000], dtype: *two}
  - {op: linear, vector: a, bias: [false, true], shapes: 1x10x33, layout: [nn, nt]}

  # Gradients. The weight's sums over M, so one shape is tall.
  - {op: [matmul, addmm], shapes: [9x10x11, 2049x8x8], dtype: *two, layout: [nn, nt], grad: all}
  - {op: addmm, shapes: 9x10x11, addend: row, grad: all}
  - {op: [bmm, baddbmm], batch: 3, shapes: 9x10x11, dtype: [fp64, fp32, bf16], grad: all}
  - {op: linear, bias: true, batch: [none, 2x3], shapes: 9x10x11, dtype: *two, layout: [nn, nt], grad: [none, all]}

  # Memory forms.
  - {shapes: &form 24x40x72, dtype: *two, layout: [nt, tn, tt], transpose: [flag, view, copy]}
  - {shapes: *form, dtype: *two, layout: *layouts, pad: [1, 8]}
  - {shapes: *form, dtype: *two, layout: [nn, tt], step: 2}
  - {shapes: *form, dtype: *all, layout: [nn, nt], offset: [1, 4]}
  - {op: linear, bias: true, shapes: *form, dtype: [fp32, fp16, bf16], addend_offset: 1}
  - {op: [matmul, bmm], batch: 3, shapes: *form, dtype: *two, expand: [a, b, ab]}
  - {op: [matmul, addmm], shapes: [*form, 5x6x0], dtype: *two, out: true}
  - {op: [bmm, baddbmm], batch: 3, shapes: *form, dtype: *two, out: true}
  - {op: addmm, shapes: *form, dtype: *two, out: true, out_pad: [0, 3], out_offset: 1, out_layout: [n, t]}
  - {op: addmm, shapes: *form, dtype: *two, out: [false, addend], addend_pad: 2, addend_layout: [n, t]}
  - {op: baddbmm, batch: 3, shapes: *form, dtype: *two, batch_gap: 5, out: [false, true, addend]}

  # Convolutions: each step of the window, groups, channels-last and the gradients, in 1-D to 3-D.
  # Each needs a keyword that a matmul function lacks, so such a function is not given them.
  - {op: conv, input: 2x6x9x11, weight: 4x6x3x2, stride: [1, 2x3], padding: [0x1, 2x1], dilation: [1, 2], grad: [none, a, b]}
  - {op: conv, input: 2x64x9x11, weight: 8x64x3x3, padding: 1, bias: true, dtype: *all, channels_last: [false, true], grad: [none, all]}
  - {op: conv, input: 3x8x7x7, weight: 6x4x3x3, groups: 2, stride: 2, dtype: *two, layout: *layouts, grad: [none, all]}
  - {op: conv, input: 2x8x7x7, weight: [8x1x3x3, 16x1x5x5], groups: 8, padding: 2, dtype: *two, grad: [none, all]}
  - {op: conv, input: 2x5x33, weight: 7x5x4, stride: 3, padding: 5, bias: true, channels_last: [false, true], grad: [none, all]}
  - {op: conv, input: 2x3x4x5x6, weight: 5x3x2x3x1, stride: 1x2x1, padding: 1, channels_last: [false, true], grad: [none, all]}
  - {op: conv, input: [1x1x1x1, 1x1x1x65], weight: 1x1x1x1, stride: 2, dtype: *two, a_offset: [0, 1]}
  - {op: conv, input: 2x16x6x6, weight: 4x16x3x3, stride: 2, dtype: *two, inputs: [nonfinite, subnormal, huge, cancelling, wide, integers]}

  # Past 16-bit grid sizes and 32-bit indices. What does not fit is skipped, and says so.
  - {op: [matmul, bmm, baddbmm], batch: [65535, 65537], shapes: 2x2x2, dtype: *two}
  - {shapes: 46400x46400x8, dtype: bf16}
