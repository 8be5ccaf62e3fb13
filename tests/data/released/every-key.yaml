name: every key
arch: sm80
seed: 3
timeout: 200
cpu_budget: 2^20
memory_budget: 1GiB
backends:
  forced:
    kind: kernel
    workspace: 1MiB
    tf32: true
    plan: {width: 32, merge: serial, lead: 8, half_step: true, tf32: away}
  dealt: {kind: kernel, plan: {width: 16, dealt: 2}}
  torch:
    workspace: 8.125MiB
    lt_workspace: 1MiB
    tf32: false
    reduced_reduction: false
    blas: cublas
    transpose: copy
    threads: 1
    env: {MKL_CBWR: COMPATIBLE}
  paddle: {transpose: flag, flags: {use_legacy_linear: false}}
  mine: {kind: python, function: "mine.py:matmul"}
pairs: [[torch, paddle], [torch, mine]]
known:
  - {case: "*", backend: forced, finding: reduced, reason: Its plan is narrow on purpose.}
  - {case: "*", pair: [torch, paddle], finding: different, reason: They sum in other orders.}
sweeps:
  - {shapes: [4x5x70, {m: [1, 3], n: 2, k: 0}], dtype: [fp64, fp32, fp16, bf16]}
  - {shapes: 4x5x6, dtype: bf16, out_dtype: [same, fp32]}
  - {shapes: 4x5x6, layout: [nt, tn, tt], transpose: [default, flag, view, copy]}
  - shapes: 4x5x6
    inputs: [normal, uniform, positive, integers, cancelling, wide, outliers, subnormal, huge, nonfinite]
  - {shapes: 5x16x24, op: addmm, addend: 16, layout: nt, operands: capture/operands/0001.safetensors}
  - {shapes: 4x5x6, op: [bmm, baddbmm], batch: 2}
  - {shapes: 4x5x6, a_batch: 2x1, b_batch: 3, expand: [none, a, b, ab]}
  - {shapes: 1x1x6, vector: [a, b, ab]}
  - {shapes: 4x5x6, op: addmm, addend: [whole, row, column, scalar, 1x5], alpha: 0.5, beta: -2}
  - {shapes: 4x5x6, op: linear, bias: [false, true], grad: [none, all]}
  - {shapes: 4x5x6, op: addmm, out: true, pad: 1, step: 2, offset: 1, addend_offset: 1}
  - {random: {count: 3, m: [1, 9], n: 4, k: [0, 40], seed: 1}}
  - {model: model.json, tokens: 2, grad: none}
  - {paddle_api: calls.txt}
