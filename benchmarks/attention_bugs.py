"""Flash-style attention in plain PyTorch, healthy and with fifteen known kinds of kernel bug.

They are model-written, without a look at the search. `FILE:NAME` names one as a backend.
"""

import math

import torch
import torch.nn.functional as F

TILE = 64
FAULTS = {
    # Without a mask, the zero padding of a partial last key tile joins the softmax.
    "unmasked_key_tail": {"keys": 65},
    # is_causal is aligned bottom right, which shows when the two lengths differ.
    "causal_bottom_right": {"mask": "causal", "queries": 72},
    # Query head h reads KV head h % kv_heads instead of h // group.
    "gqa_interleaved": {"kv_heads": 2},
    # A row whose first key tile is all masked rescales by exp(-inf + inf) and turns NaN.
    "masked_first_tile": {"mask": "window=32"},
    # Decoding (up to 4 queries, over 256 keys) splits the keys 8 ways and loses the remainder.
    "split_kv_remainder": {"queries": 1, "keys": 263},
    # V's batch and head strides are derived from its length, not from its buffer's.
    "cache_stride": {"form": "cache"},
    # The default scale comes from the head width after padding to a power of two.
    "padded_width_scale": {"head_dim": 80},
    # A mask shared by all heads is read without its batch offset.
    "mask_batch_offset": {"mask": "padding"},
    # The row maximum includes masked keys; one about 100 above the allowed ones zeroes the row.
    "max_before_mask": {"mask": "causal", "scale": 8.0},
    # Unscaled QK passes through fp16. Needs |q . k| > 65504, as with Q and K of deviation 64.
    "fp16_score_overflow": {"dtype": "fp16"},
    # Backward: the query heads of a group overwrite each other's dK instead of summing.
    "bwd_gqa_overwrite": {"kv_heads": 2, "grad": "k"},
    # Backward: rowsum(dO * O) spans Q's width, so it misses the end of a wider V.
    "bwd_delta_width": {"v_dim": 128, "grad": "q"},
    # Backward: P is recomputed as NaN in a row with no allowed key.
    "bwd_empty_row": {"mask": "causal_end", "keys": 120, "grad": "q"},
    # Backward: the causal dK/dV loop floors its count of query tiles, skipping a partial last one.
    "bwd_causal_query_tail": {"mask": "causal", "grad": "v"},
    # Backward: dK reads a Q stored with length before heads as if it were contiguous.
    "bwd_query_layout": {"layout": "tn", "grad": "k"},
}


def _spread(x, heads, fault):
    """Give each query head its K or V head, in fp32."""
    index = torch.arange(heads, device=x.device)
    index = index % x.size(1) if fault == "gqa_interleaved" else index // (heads // x.size(1))
    return x.float()[:, index]


def _gather(dx, x, fault):
    """Sum the gradients of the query heads that share a K or V head."""
    dx = dx.unflatten(1, (x.size(1), -1))
    if fault == "gqa_interleaved":
        dx = dx.flatten(1, 2).unflatten(1, (-1, x.size(1))).transpose(1, 2)
    return dx.sum(2).to(x.dtype)


def _scores(q, k, mask, causal, scale, fault):
    """Return the scaled fp32 scores, before and after masking."""
    queries, keys = q.size(2), k.size(2)
    raw = q.float() @ _spread(k, q.size(1), fault).mT
    if fault == "fp16_score_overflow" and q.dtype == torch.float16:
        raw = raw.where(raw.half().isfinite(), raw * math.inf)
    s = raw = raw * scale
    if mask is not None:
        if fault == "mask_batch_offset" and mask.dim() == 4 and mask.size(1) == 1:
            mask = mask[:1]
        s = s.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else s + mask.float()
    rows, cols = torch.arange(queries, device=q.device), torch.arange(keys, device=q.device)
    if causal:
        shift = keys - queries if fault == "causal_bottom_right" else 0
        s = s.masked_fill(cols > rows[:, None] + shift, -math.inf)
    if fault == "split_kv_remainder" and queries <= 4 and keys > 256:
        s = s.masked_fill(cols >= keys // 8 * 8, -math.inf)
    return raw, s


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, mask, causal, scale, fault):
        if fault == "cache_stride" and v.stride(0) >= v.stride(1) > v.size(2) * v.stride(2):
            head = v.size(2) * v.stride(2)
            v = v.as_strided(v.shape, (v.size(1) * head, head, *v.stride()[2:]))
        raw, s = _scores(q, k, mask, causal, scale, fault)
        keys = k.size(2)
        if fault == "unmasked_key_tail" and mask is None and not causal:
            s = F.pad(s, (0, -keys % TILE))
        top = s.amax(-1, keepdim=True) if keys else s.sum(-1, keepdim=True)
        if fault == "max_before_mask":
            top = top.maximum(raw.amax(-1, keepdim=True))
        if fault == "masked_first_tile":
            late = s[..., :TILE].isneginf().all(-1, keepdim=True) & top.isfinite()
            top = top.masked_fill(late, math.nan)
        top = top.masked_fill(top.isneginf(), 0)
        p = (s - top).exp()
        total = p.sum(-1, keepdim=True)
        acc = p[..., :keys].to(q.dtype).float() @ _spread(v, q.size(1), fault)
        out = (acc / total.masked_fill(total == 0, 1)).to(q.dtype)
        # The maximum and the sum are kept apart: a huge finite mask would absorb log(sum).
        ctx.save_for_backward(q, k, v, mask, out, top, total)
        ctx.options = causal, scale, fault
        return out

    @staticmethod
    def backward(ctx, do):
        q, k, v, mask, out, top, total = ctx.saved_tensors
        causal, scale, fault = ctx.options
        heads, queries, width = q.shape[1:]
        if fault != "bwd_empty_row":
            total = total.masked_fill(total == 0, 1)
        p = (_scores(q, k, mask, causal, scale, fault)[1] - top).exp() / total
        do = do.float()
        span = width if fault == "bwd_delta_width" else None
        delta = (do * out.float())[..., :span].sum(-1, keepdim=True)
        ds = p * (do @ _spread(v, heads, fault).mT - delta)
        dmask = ds.sum_to_size(mask.shape).to(mask.dtype) if ctx.needs_input_grad[3] else None
        p, ds = p.to(q.dtype).float(), ds.to(q.dtype).float()
        dq = (ds @ _spread(k, heads, fault) * scale).to(q.dtype)
        if fault == "bwd_causal_query_tail" and causal and queries > TILE:
            p[:, :, queries // TILE * TILE :] = 0
            ds[:, :, queries // TILE * TILE :] = 0
        if fault == "bwd_query_layout" and q.transpose(1, 2).is_contiguous():
            q = q.transpose(1, 2).reshape(q.shape)
        dk, dv = ds.mT @ q.float() * scale, p.mT @ do
        if fault == "bwd_gqa_overwrite":
            dk = dk.unflatten(1, (k.size(1), -1))[:, :, -1]
        return dq, _gather(dk, k, fault), _gather(dv, v, fault), dmask, None, None, None


def _variant(fault):
    def attention(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
        for x in (k, v):
            if q.size(1) % x.size(1) or not (enable_gqa or x.size(1) in (1, q.size(1))):
                raise ValueError("K and V heads must match Q's, or divide them with enable_gqa")
        if scale is None:
            width = q.size(3)
            if fault == "padded_width_scale":
                width = 1 << (width - 1).bit_length()
            scale = width**-0.5
        return _Attention.apply(q, k, v, attn_mask, is_causal, scale, fault)

    attention.__name__ = attention.__qualname__ = fault or "healthy"
    return attention


healthy = _variant(None)
unmasked_key_tail = _variant("unmasked_key_tail")
causal_bottom_right = _variant("causal_bottom_right")
gqa_interleaved = _variant("gqa_interleaved")
masked_first_tile = _variant("masked_first_tile")
split_kv_remainder = _variant("split_kv_remainder")
cache_stride = _variant("cache_stride")
padded_width_scale = _variant("padded_width_scale")
mask_batch_offset = _variant("mask_batch_offset")
max_before_mask = _variant("max_before_mask")
fp16_score_overflow = _variant("fp16_score_overflow")
bwd_gqa_overwrite = _variant("bwd_gqa_overwrite")
bwd_delta_width = _variant("bwd_delta_width")
bwd_empty_row = _variant("bwd_empty_row")
bwd_causal_query_tail = _variant("bwd_causal_query_tail")
bwd_query_layout = _variant("bwd_query_layout")
