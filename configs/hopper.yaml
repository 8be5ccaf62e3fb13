# H100 and H200: transformer shapes, and the shapes whose bits depend on cuBLAS's workspace.
name: hopper
arch: sm90
backends:
  kernel: {}
  torch: {}
  paddle: {}
  # Paddle with the workspace that older architectures get, where this one should have 32 MiB.
  paddle-8m: {kind: paddle, workspace: 8.125MiB, tf32: false}
pairs: [[kernel, torch], [torch, paddle], [torch, paddle-8m]]
sweeps:
  # Decode: a few tokens against the attention and MLP weights of an 8B model.
  - shapes: [{m: [1, 8, 16, 64], n: 4096, k: [4096, 14336]}, {m: [1, 64], n: 14336, k: 4096}]
    dtype: [bf16, fp16]
    layout: nt
  # Prefill.
  - shapes: [512x4096x4096, 2048x14336x4096, 2048x4096x14336, 4096x4096x4096]
    dtype: bf16
    layout: [nn, nt]
  # Weight gradients, where K is the number of tokens.
  - shapes: [768x768x8192, 768x3072x16384, 1024x4096x8192]
    dtype: [bf16, fp16, fp32]
    layout: tn
  # Long sums into a small output. On Hopper, the workspace size changes how cuBLAS splits these.
  - shapes: [16x16x1024, 128x768x32768, 768x768x32768]
    dtype: [bf16, fp16, fp32]
    layout: [nn, nt]
  # cuBLAS 13.1 can drop the last terms of the first three, depending on how it splits K on this
  # GPU. The last two are neighbours that keep them.
  - shapes: [1x8x11528, 128x128x11528, 64x768x23048, 128x128x11520, 128x128x11536]
    dtype: [bf16, fp16]
  # bf16 in, fp32 out: mm(out_dtype=).
  - shapes: [64x64x1024, 16x4096x4096, 128x768x32768, 768x768x32768]
    dtype: bf16
    out_dtype: fp32
    layout: [nn, nt]
  # Unaligned sizes, which take other kernels.
  - shapes: [100x100x1000, 127x129x255, 1x1000x4097, 33x1x777]
    dtype: [bf16, fp16, fp32]
  # Small enough for every backend on a CPU.
  - shapes: [8x8x8, 64x64x64, 32x768x768, 64x64x4096]
    dtype: [fp32, fp64]
    layout: [nn, nt]
  # Attention scores, and a layer with a bias.
  - {op: bmm, batch: 12, shapes: 128x128x64, dtype: [bf16, fp32], layout: nt}
  - {op: linear, bias: true, shapes: 32x768x768, dtype: [bf16, fp32]}
known:
  - &lost-tail
    case: "matmul/*x11528/*"
    backend: torch
    finding: wrong
    label: dropped terms
    cublas: ">=12.8,<13.2"
    reason: cuBLAS 12.8 to 13.1 can leave out the last few terms when it splits K.
  - {<<: *lost-tail, backend: paddle}
  - {<<: *lost-tail, backend: paddle-8m}
  - {<<: *lost-tail, case: "matmul/*x23048/*"}
  - {<<: *lost-tail, case: "matmul/*x23048/*", backend: paddle}
  - {<<: *lost-tail, case: "matmul/*x23048/*", backend: paddle-8m}
