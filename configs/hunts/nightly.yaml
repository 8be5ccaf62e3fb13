# For `parity hunt`. With no sweeps it draws every kind of call. docs/faults.md has these faults.
name: nightly-hunt
known:
  - &lost-tail
    case: "*"
    backend: torch
    finding: wrong
    label: dropped terms
    cublas: ">=12.8,<13.2"
    reason: cuBLAS 12.8 to 13.1 can leave out the last few terms when it splits K.
  - {<<: *lost-tail, backend: paddle}
  - case: "baddbmm/*/bf16/*alpha=0/*"
    backend: torch
    finding: wrong
    device: cpu
    reason: On some CPUs, PyTorch 2.13's bf16 baddbmm ignores beta when alpha is 0.
  - case: "*/bf16/*pad=*"
    backend: torch
    finding: wrong
    label: NaN or infinity
    device: cpu
    reason: On CPUs with AMX, PyTorch 2.13 reads past the rows of a padded bf16 operand if K is odd.
  - case: "linear*[/x]0[/x]*activation=*"
    backend: paddle
    finding: error
    device: cuda
    reason: On a GPU, Paddle 2.6.2's fused_linear_activation raises when a dimension is 0.
  - case: "bmm/*x0/*"
    backend: paddle
    finding: wrong
    reason: Paddle 3.3.1's bmm returns uninitialised memory when K is 0.
  - case: "baddbmm*[/x]0[/x]*"
    backend: paddle
    finding: error
    reason: Paddle 3.3.1's baddbmm raises when a dimension is 0.
  - case: "addmm/*/grad=*"
    backend: paddle
    finding: crash
    reason: Paddle 3.3.1 crashes in the gradient of addmm when the addend is 1-D or K is 0.
  - case: "matmul/*/grad=*"
    backend: paddle
    finding: error
    reason: Paddle 3.3.1 raises in the gradient of matmul for a broadcast or empty operand.
  - case: "linear*[/x]0[/x]*grad=*"
    backend: paddle
    finding: error
    reason: Paddle 3.3.1 raises in the gradient of linear for an empty operand.
  - case: "*/out=yes/*"
    backend: paddle
    finding: wrong
    label: write out of bounds
    reason: Paddle 3.3.1's matmul and bmm write into an out with gaps as if it were dense.
  - case: "*_batch=*/out=yes/*out_layout=t*"
    backend: torch
    finding: error
    reason: PyTorch's matmul and linear raise if only A has a batch and out is transposed.
  - case: "[al]*/1x*/addend=*/out=*_layout=t*"
    backend: torch
    finding: error
    device: cuda
    reason: On Hopper, PyTorch 2.11's addmm and linear raise if out is one transposed row.
  - case: "*/bf16/*batch_gap=*"
    backend: torch
    finding: wrong
    label: NaN or infinity
    device: cpu
    reason: On CPUs with AMX, PyTorch 2.13 reads past the last row of a bf16 matrix if K is odd.
  - case: "*/bf16/*inputs=nonfinite*"
    backend: torch
    finding: wrong
    label: NaN or infinity
    device: cpu
    reason: On some CPUs, PyTorch 2.13 gives NaN beside a bf16 infinity if K is odd.
  - &huge-gelu
    case: "linear/*/bf16/*inputs=huge/*activation=gelu*"
    backend: torch
    finding: wrong
    label: NaN or infinity
    reason: On Hopper and with AVX-512, bf16 GELU gives infinity for finite inputs above 1.7e38.
  - {<<: *huge-gelu, backend: paddle}
  - &fp32-gelu
    case: "linear/*/fp32/*inputs=huge/*activation=gelu*"
    backend: torch
    finding: wrong
    label: NaN or infinity
    torch: "2.13"
    device: cpu
    reason: With AVX-512, PyTorch 2.13's GELU gives infinity above 1.7e38, and NaN for infinity.
  - {<<: *fp32-gelu, case: "linear/*/fp32/*inputs=nonfinite/*activation=gelu*"}
  - &relu-of-nan
    case: "linear/*/*inputs=nonfinite/*activation=relu"
    backend: torch
    finding: wrong
    label: NaN or infinity
    device: cuda
    reason: On Hopper, the fused ReLU on tensor cores turns NaN into 0 on some shapes.
  - {<<: *relu-of-nan, backend: paddle}
  - case: "linear/*x0/*activation=*"
    backend: torch
    finding: wrong
    device: cuda
    torch: "<2.12"
    reason: On Hopper, PyTorch 2.11's _addmm_activation leaves out the activation when K is 0.
  - case: "matmul*[/x]0[/x]*_batch=*"
    backend: paddle
    finding: wrong
    label: another shape
    reason: Paddle 3.3.1's matmul gives another shape when it broadcasts an empty operand.
