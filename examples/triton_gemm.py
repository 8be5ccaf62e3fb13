"""A Triton GEMM as a backend: `parity run examples/triton.yaml`."""

import torch
import triton
import triton.language as tl

TILE, DEPTH = 64, 32


@triton.jit
def multiply(
    a, b, out, m, n, k, a_row, a_k, b_k, b_column, tile: tl.constexpr, depth: tl.constexpr
):
    rows = (tl.program_id(0) * tile + tl.arange(0, tile)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * tile + tl.arange(0, tile)).to(tl.int64)[None, :]
    total = tl.zeros((tile, tile), tl.float32)
    for start in range(0, k, depth):
        ks = (start + tl.arange(0, depth)).to(tl.int64)
        left = tl.load(a + rows * a_row + ks[None, :] * a_k, (rows < m) & (ks[None, :] < k), 0.0)
        right = tl.load(
            b + ks[:, None] * b_k + columns * b_column, (ks[:, None] < k) & (columns < n), 0.0
        )
        # For fp32 this uses TF32 unless told input_precision="ieee". The audit reports it.
        total = tl.dot(left, right, total)
    tl.store(out + rows * n + columns, total.to(out.dtype.element_ty), (rows < m) & (columns < n))


def matmul(a, b, out_dtype=None):
    if a.ndim != 2 or b.ndim != 2 or a.dtype == torch.float64 or not a.is_cuda:
        raise NotImplementedError("it takes fp32, fp16 and bf16 matrices on a GPU")
    (m, k), n = a.shape, b.shape[1]
    out = torch.empty((m, n), dtype=out_dtype or a.dtype, device=a.device)
    grid = triton.cdiv(m, TILE), triton.cdiv(n, TILE)
    multiply[grid](a, b, out, m, n, k, *a.stride(), *b.stride(), TILE, DEPTH)
    return out
