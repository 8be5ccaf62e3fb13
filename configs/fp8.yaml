# FP8, int8, groups and activations, in the shapes of a dense and of a mixture-of-experts model.
name: fp8
arch: sm90
backends:
  kernel: {}
  torch: {}
  paddle: {}
sweeps:
  # A dense 8B model: the attention and MLP weights, in decode and in prefill.
  - op: scaled_mm
    shapes: [{m: [16, 4096], n: [6144, 14336], k: 4096}, {m: [16, 4096], n: 4096, k: [4096, 14336]}]
    dtype: e4m3
    scales: [tensor, row]
  - {op: scaled_mm, shapes: [16x4096x14336, 4096x4096x14336], dtype: e4m3, fast_accum: true}
  # Its backward pass, where the gradient is e5m2.
  - {op: scaled_mm, shapes: 4096x4096x8192, dtype: e5m2, b_dtype: e4m3}
  # A mixture of experts with block scales: a shared expert, and attention's output.
  - op: scaled_mm
    shapes: [{m: [128, 4096], n: 4096, k: 7168}, {m: [128, 4096], n: 7168, k: [2048, 16384]}]
    dtype: e4m3
    scales: 1x128:128x128
  # Its weight gradients, where K is the number of tokens.
  - {op: scaled_mm, shapes: 2048x7168x4096, dtype: e4m3, out_dtype: fp32, scales: 1x128}
  # Its routed experts. Some get no token.
  - &experts
    op: grouped_mm
    shapes: [1024x4096x7168, 1024x7168x2048]
    groups: [8x128, 16+0+437+56+1+0+300+214]
    dtype: bf16
    layout: nt
  - {<<: *experts, dtype: e4m3, scales: row}
  # int8 weights and activations.
  - {shapes: [32x4096x4096, 2048x14336x4096], dtype: int8, layout: nt}
  # An encoder's MLP, with the activation fused.
  - op: linear
    bias: true
    shapes: [32x768x768, 2048x3072x768]
    dtype: [bf16, fp32]
    layout: nt
    activation: [relu, gelu, gelu_tanh]
  # Small enough for every backend on a CPU.
  - op: scaled_mm
    shapes: [16x16x2048, 32x256x512]
    dtype: e4m3
    b_dtype: [e4m3, e5m2]
    out_dtype: [bf16, fp32]
    scales: [tensor, row, 1x128, 1x128:128x128]
  - {op: scaled_mm, shapes: 16x64x4096, dtype: e4m3, out_dtype: fp32, fast_accum: true}
  - {op: grouped_mm, groups: 16+0+41+7, shapes: 64x128x512, dtype: bf16, layout: [nn, nt]}
  - {shapes: 64x256x1024, dtype: int8, layout: [nn, nt]}
  # Empty sums.
  - {op: scaled_mm, shapes: 16x16x0, dtype: e4m3, scales: row}
  - {op: grouped_mm, groups: 9+0+7, shapes: 16x16x0, dtype: bf16}
