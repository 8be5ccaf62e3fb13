# A case of the faults in docs/faults.md. The run shows which of them this machine has.
name: faults
backends: {torch: {}, paddle: {}}
pairs: []
sweeps:
  # cuBLAS on Hopper.
  - {shapes: [1x8x11528, 128x128x11528], dtype: bf16}
  - {shapes: 1x8x113984, dtype: fp16}
  - {shapes: 8x16x3073, dtype: bf16, layout: tn}
  - {shapes: 1x16x48656, dtype: e4m3}
  - {op: linear, bias: true, shapes: 64x64x8, dtype: bf16, activation: gelu_tanh, inputs: huge}
  - {op: linear, bias: true, shapes: 256x256x256, activation: relu, inputs: nonfinite}
  - {op: linear, bias: true, shapes: 256x256x8, activation: gelu_tanh}
  - {op: linear, bias: true, shapes: [0x8x8, 8x8x0], activation: relu}

  # Paddle on a CPU.
  - {op: [bmm, baddbmm], batch: 3, shapes: 32x32x0}
  - {op: addmm, shapes: 8x8x8, dtype: fp64, alpha: 0.1, beta: 0.3}
  - {op: addmm, shapes: 5x6x0, grad: a}
  - {shapes: 0x6x7, grad: b}
  - {op: addmm, shapes: 9x10x11, addend: row, grad: a}
  - {a_batch: 3, b_batch: 2x3, shapes: 9x10x11, grad: a}
  - {a_batch: 0x1, b_batch: 3, shapes: 4x5x6}
  - {shapes: 8x8x8, out: true, out_pad: 3}
  - {op: addmm, shapes: 9x10x11, addend: scalar}
  - {op: baddbmm, batch: 3, shapes: 9x10x11, addend: 9x10}

  # PyTorch on a CPU.
  - {op: baddbmm, batch: 3, shapes: 32x32x32, dtype: bf16, alpha: 0, beta: 0.5}
  - {a_batch: 8x1, b_batch: 8, shapes: 16x16x16, dtype: bf16, grad: a}
  - {shapes: 16x16x64, dtype: bf16, inputs: subnormal}
  - {a_batch: 3, shapes: 8x8x8, out: true, out_layout: t}
  - {op: linear, bias: true, shapes: 64x64x1, activation: gelu, inputs: nonfinite}
  - {shapes: 64x64x121, dtype: bf16, pad: 3}
  - {shapes: 16x16x0, dtype: e4m3}
  - {shapes: 1x32x64, dtype: int8, layout: tn}
  - {shapes: 4x8x12, dtype: bf16, b_dtype: int8}

  # Attention on a CPU.
  - {op: attention, heads: 2, queries: 16, keys: [5, 16], head_dim: 8, inputs: nonfinite}

  # PyTorch on Hopper.
  - {shapes: 1x16x0, dtype: e4m3, layout: nn, bias: true}
  - {shapes: 256x256x384, dtype: e4m3, scales: "1x128:128x128"}
  - {shapes: 16x16x16, dtype: e4m3, out_dtype: e4m3}
  - {shapes: 4x8x32, dtype: bf16, b_dtype: int8, layout: tt}
  - {op: addmm, shapes: 1x2x2, dtype: fp16, out: addend, addend_layout: t}
  - {shapes: 1x16x16, dtype: e4m3, out: true, out_layout: t}
  - {shapes: 2x432x192, dtype: bf16, b_dtype: int4, scales: "1x32", a_offset: 1}
