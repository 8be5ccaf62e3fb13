# For `parity hunt --op attention`. docs/faults.md has these faults.
name: attention-hunt
backends:
  flash: {kind: torch, attention: flash}
  efficient: {kind: torch, attention: efficient}
  cudnn: {kind: torch, attention: cudnn}
  math: {kind: torch, attention: math}
known:
  - case: "attention/*inputs=nonfinite*"
    backend: flash
    label: NaN or infinity
    device: cpu
    torch: "<2.14"
    reason: On a CPU, a query that holds NaN gives zeros if there are few keys.
  - case: "attention/*/grad=*"
    backend: cudnn
    label: NaN or infinity
    cudnn: "<9.20"
    reason: Gradients are NaN if keys % 128 = 64 and a query's scores are all far below zero.
  - &stride-0
    case: "attention/*/mask=*/form=expanded*"
    backend: efficient
    label: leaked keys
    torch: "<2.12"
    reason: The last query gets a wrong mask if K and V have stride 0 and queries % 32 = 1.
  - {<<: *stride-0, label: lost keys}
  - {<<: *stride-0, label: padding key}
  - {<<: *stride-0, label: large errors}
  - {<<: *stride-0, label: NaN or infinity}
  - {<<: *stride-0, label: unstable}
  - case: "attention/*/mask=*/form=expanded*"
    backend: efficient
    finding: crash
    torch: "<2.12"
    reason: If K and V have stride 0 and queries % 32 = 1, a bias can crash it.
  - case: "attention/*x[0-9][0-9][0-9][0-9][0-9]*x[0-9][0-9][0-9][0-9][0-9]*x*/mask=*"
    backend: efficient
    label: large errors
    torch: "<2.12"
    reason: The last queries are wrong with a dense mask of more than 2^32 elements.
