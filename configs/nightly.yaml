# A broad sweep that takes minutes on a CPU. It names no architecture, so a GPU runner audits its own.
name: nightly
sweeps:
  - shapes: [16x16x1024, 100x100x1000, 32x768x768, 64x64x8192, {m: [1, 16], n: 1024, k: 4096}]
    dtype: &all [fp64, fp32, fp16, bf16]
    layout: [nn, nt, tn]
  # Too large for a framework on a CPU. On Hopper, the workspace size changes their bits.
  - {shapes: [128x768x32768, 768x768x32768], dtype: [fp32, bf16]}
  - {shapes: [64x64x1024, 100x100x1000], dtype: [bf16, fp16], out_dtype: fp32, layout: [nn, nt]}
  - {random: {count: 30, m: [1, 257], n: [1, 257], k: [1, 2049]}, dtype: [fp32, bf16]}
  - {shapes: 33x17x130, dtype: *all, inputs: [cancelling, wide, outliers, subnormal, huge, nonfinite]}
  - {op: linear, bias: [false, true], shapes: 48x96x160, dtype: &two [fp32, bf16], layout: [nn, nt], grad: [none, all]}
  - {op: [matmul, bmm, baddbmm], batch: 4, shapes: 24x40x72, dtype: *two, grad: [none, all]}
  - {op: addmm, shapes: 24x40x72, dtype: *all, alpha: 0.1, beta: 0.3, addend: [whole, row]}
  - {op: baddbmm, batch: 4, shapes: 24x40x72, dtype: *all, alpha: 0.1, beta: 0.3}
  - {op: [matmul, addmm, linear], shapes: [0x6x7, 5x0x7, 5x6x0, 1x1x1]}
  - {op: [bmm, baddbmm], batch: 3, shapes: [0x6x7, 5x0x7, 5x6x0, 1x1x1]}
  - {shapes: 24x40x72, dtype: *two, layout: [nn, nt], pad: [0, 3], offset: [0, 1]}
known:
  - case: "bmm/*x0/*"
    backend: paddle
    finding: wrong
    reason: Paddle 3.3.1's bmm returns uninitialised memory when K is 0.
  - case: "baddbmm*[/x]0[/x]*"
    backend: paddle
    finding: error
    reason: Paddle 3.3.1's baddbmm raises when a dimension is 0.
  - case: "*add*mm/*/fp64/*alpha=0.1*"
    backend: paddle
    finding: reduced
    reason: Paddle 3.3.1 rounds alpha and beta to fp32 in fp64 addmm and baddbmm.
  - case: "*/bf16/*inputs=subnormal*"
    backend: torch
    finding: reduced
    device: cpu
    reason: On some CPUs, PyTorch 2.13 flushes bf16 subnormals once M and N reach 16.
