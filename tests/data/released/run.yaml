backends:
  kernel: {}
  unsplit: {kind: kernel, workspace: 0}
  torch: {}
  paddle: {}
# Whether two frameworks agree depends on the CPU, so they are not paired.
pairs: [[kernel, unsplit]]
sweeps:
  - {shapes: [8x8x8, 16x16x8192], dtype: [fp32, bf16]}
  - {op: addmm, shapes: 5x6x7, dtype: fp64, alpha: 0.1, layout: nt, pad: 1, grad: [none, b]}
known:
  - {case: "addmm/*/fp64/*", backend: paddle, finding: reduced, reason: It narrows alpha to fp32.}
