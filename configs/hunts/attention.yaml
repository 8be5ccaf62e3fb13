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
    torch: "<2.14"
    reason: On a CPU, a query that holds NaN gives zeros if there are few keys.
