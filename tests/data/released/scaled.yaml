name: scaled
backends: [kernel, torch]
sweeps:
  - {shapes: 16x32x256, dtype: e4m3, scales: [tensor, "1x128:128x128"]}
  - {shapes: 16x32x64, dtype: e4m3, b_dtype: e5m2, out_dtype: fp32, scales: row, fast_accum: true}
  - {shapes: 24x16x32, dtype: [bf16, e4m3], groups: 8+0+16, layout: nt}
  - {shapes: 24x16x32, dtype: int8}
