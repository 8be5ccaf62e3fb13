"""A healthy attention with a fused kernel's roundings, and 15 faults to plant in it.

Each is a kind of bug that attention kernels have had. `FILE:NAME` names one as a backend.
"""

import math
from functools import partial

import torch

USUAL = {"op": "attention", "batch": 2, "heads": 4, "queries": 200, "keys": 200, "head_dim": 64}
# Each fault, and what sets it off in that sweep.
FAULTS = {
    "short_tail_lost": {"keys": 195},
    "padding_counts": {"keys": 223},
    "diagonal_leaks": {"mask": "causal"},
    "causal_from_the_end": {"mask": "causal", "queries": 190},
    "heads_interleaved": {"kv_heads": 2},
    "splits_overlap": {"queries": 1, "keys": 1000},
    "masked_first_tile": {"mask": "window=64"},
    "cache_taken_as_full": {"form": "cache"},
    "first_samples_mask": {"mask": "padding"},
    "scale_of_padded_width": {"head_dim": 120},
    "bias_scaled": {"mask": "bias"},
    "maximum_starts_at_zero": {},
    "dk_of_one_head": {"kv_heads": 2, "grad": "k"},
    "dq_with_usual_scale": {"scale": 0.12, "grad": "q"},
    "dv_lacks_last_query": {"queries": 193, "grad": "v"},
}


def _repeated(x, heads, fault):
    if fault == "cache_taken_as_full" and x.stride(1) > x.shape[2] * x.stride(2) > 0:
        x = x.as_strided(x.shape, (x.stride(0), x.shape[2] * x.stride(2), *x.stride()[2:]))
        x = x.nan_to_num(0)  # as in a cache that began as zeros
    if fault == "heads_interleaved":
        return x.float().repeat(1, heads // x.shape[1], 1, 1)
    return x.float().repeat_interleave(heads // x.shape[1], 1)


def _scores(q, k, mask, is_causal, scale, fault):
    queries, keys = q.shape[2], k.shape[2]
    scores = q @ k.mT * scale
    if is_causal:
        last = torch.arange(queries, device=q.device)[:, None]
        if fault == "diagonal_leaks":
            last = last + (last % 64 == 62)
        if fault == "causal_from_the_end":
            last = last + max(keys - queries, 0)
        mask = torch.arange(keys, device=q.device) <= last
    if mask is not None and fault == "first_samples_mask" and mask.dim() == 4:
        mask = mask[:1]
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, -math.inf)
    elif mask is not None:
        scores = scores + mask.float() * (scale if fault == "bias_scaled" else 1)
    if fault == "short_tail_lost" and keys > 128 and 0 < keys % 64 < 8:
        scores[..., keys // 64 * 64 :] = -math.inf
    if fault == "splits_overlap" and queries == 1 and keys > 256:
        scores[..., 256::256] += math.log(2)
    return scores


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context, q, k, v, mask, is_causal, scale, fault):
        dtype, heads, context.kv_heads = q.dtype, q.shape[1], k.shape[1]
        q, k, v = q.float(), _repeated(k, heads, fault), _repeated(v, heads, fault)
        scores = _scores(q, k, mask, is_causal, scale, fault)
        top = scores.amax(-1, keepdim=True)
        is_padded = fault == "padding_counts" and mask is None and not is_causal
        padding = -k.shape[2] % 32 * is_padded
        if padding or fault == "maximum_starts_at_zero":
            top = top.clamp(min=0)
        weights = (scores - top).exp()
        total = weights.sum(-1, keepdim=True) + (padding and padding * (-top).exp())
        out = (weights.to(dtype).float() @ v / total).to(dtype)
        if fault == "masked_first_tile":  # exp(-inf - -inf)
            out = out.masked_fill(scores[..., :64].isinf().all(-1, keepdim=True), math.nan)
        context.save_for_backward(q, k, v, weights / total, out)
        context.scale, context.fault = scale, fault
        return out

    @staticmethod
    def backward(context, g):
        (q, k, v, weights, out), fault, dtype = context.saved_tensors, context.fault, g.dtype
        g = g.float()
        slopes = (weights * (g @ v.mT - (g * out).sum(-1, keepdim=True))).to(dtype).float()
        if fault == "dv_lacks_last_query" and q.shape[2] > 32 and q.shape[2] % 32 == 1:
            weights = (
                weights * (torch.arange(q.shape[2], device=q.device) < q.shape[2] - 1)[:, None]
            )
        dq = slopes @ k * (q.shape[3] ** -0.5 if fault == "dq_with_usual_scale" else context.scale)
        dk = (slopes.mT @ q * context.scale).unflatten(1, (context.kv_heads, -1))
        dv = (weights.to(dtype).float().mT @ g).unflatten(1, (context.kv_heads, -1))
        dk = dk[:, :, -1] if fault == "dk_of_one_head" else dk.sum(2)
        return dq.to(dtype), dk.to(dtype), dv.sum(2).to(dtype), None, None, None, None


def attention(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False, fault=""):
    width = q.shape[3]
    if fault == "scale_of_padded_width":
        width = 1 << (width - 1).bit_length()
    scale = width**-0.5 if scale is None else scale
    return _Attention.apply(q, k, v, attn_mask, is_causal, scale, fault)


globals().update({name: partial(attention, fault=name) for name in FAULTS})
