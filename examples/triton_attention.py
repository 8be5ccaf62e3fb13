"""A Triton attention under test, forward only. Try:

parity hunt --op attention --function examples/triton_attention.py:attention
pytest examples/triton_attention.py
"""

import torch
import triton
import triton.language as tl

import parity

TILE = 64


@triton.jit(do_not_specialize=["queries", "keys", "width", "group"])
def attend(
    q, k, v, out, queries, keys, width, group, scale,
    causal: tl.constexpr, tile: tl.constexpr, padded_width: tl.constexpr,
):  # fmt: skip
    """One tile of queries in one head, with an online softmax. The tensors are dense."""
    head = tl.program_id(0).to(tl.int64)
    rows = tl.program_id(1) * tile + tl.arange(0, tile)[:, None]
    columns = tl.arange(0, padded_width)[None, :]
    own, inside = (head * queries + rows) * width + columns, (rows < queries) & (columns < width)
    left = tl.load(q + own, inside, 0.0)
    top = tl.full((tile, 1), -float("inf"), tl.float32)
    total, result = tl.zeros((tile, 1), tl.float32), tl.zeros((tile, padded_width), tl.float32)
    for start in range(0, keys, tile):
        some = start + tl.arange(0, tile)
        at = (head // group * keys + some[:, None]) * width + columns
        real = (some[:, None] < keys) & (columns < width)
        scores = tl.dot(left, tl.trans(tl.load(k + at, real, 0.0))) * scale
        # Without this line the padding's zeros count as keys, which allclose lets pass.
        scores = tl.where(some[None, :] < keys, scores, -float("inf"))
        if causal:
            scores = tl.where(some[None, :] <= rows, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp(scores - new_top), tl.exp(top - new_top)
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        result = tl.dot(weights.to(left.dtype), tl.load(v + at, real, 0.0), result * decay)
        top = new_top
    tl.store(out + own, (result / total).to(left.dtype), inside)


def attention(q, k, v, is_causal=False, scale=None, enable_gqa=False):
    batch, heads, queries, width = q.shape
    if q.dtype == torch.float32 or v.shape[3] != width or width > 128 or not q.is_cuda:
        raise NotImplementedError("it takes 16-bit heads of one width, up to 128, on a GPU")
    q, k, v = (each.contiguous() for each in (q, k, v))
    out, scale = torch.empty_like(q), width**-0.5 if scale is None else scale
    sizes = queries, k.shape[2], width, heads // k.shape[1]
    attend[batch * heads, triton.cdiv(queries, TILE)](
        q, k, v, out, *sizes, scale, is_causal, TILE, max(triton.next_power_of_2(width), 16)
    )
    return out


def test_attention():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, x, 255, 80, device="cuda", dtype=torch.bfloat16) for x in (8, 2, 2))
    for is_causal in (False, True):
        parity.assert_attention(attention(q, k, v, is_causal), q, k, v, is_causal=is_causal)
