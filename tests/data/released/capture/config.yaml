# Captured from PyTorch 2.13.0+cpu.
# 2 calls recorded as dense and aligned: a memory form that no case has
sweeps:
  - {shapes: 5x16x24, dtype: fp32, op: addmm, layout: nt, addend: '16', operands: operands/0001.safetensors}  # 1 call
  - {shapes: 5x8x16, dtype: fp32, layout: nt, operands: operands/0002.safetensors}  # 1 call
  - {shapes: 8x16x5, dtype: fp32, operands: operands/0003.safetensors}  # 1 call
  - {shapes: 5x16x8, dtype: fp32, operands: operands/0004.safetensors}  # 1 call
  - {shapes: 16x24x5, dtype: fp32, layout: tn, operands: operands/0005.safetensors}  # 1 call
