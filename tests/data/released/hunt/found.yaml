# The smallest case of each fault that the hunt found.
name: found
seed: 0
timeout: 10
cpu_budget: 8589934592
backends:
  mine: {kind: python, function: '/tmp/example/lost_tail.py:lost_tail'}
  torch: {kind: torch}
sweeps:
  - {shapes: 1x1x3, dtype: fp32}
