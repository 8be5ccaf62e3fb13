"""PyTorch's ops that multiply matrices: those that are recorded, and those that are counted."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from .readers import load_readers, read
from .recorder import ALIGNMENT, Unrecordable
from .source import Message

Tensors = dict[str, torch.Tensor]

# By the name of an op of aten: a function of that name, and of the op's arguments by theirs.
_READERS = load_readers("torch")
_RECORDED_OVERLOADS = ("", "out", "dtype", "dtype_out")
# The other products are known by the words in `library.op`, so that a new one is counted too.
_PRODUCT = re.compile(
    r"\..*(attention|attn|sdpa|fmha|transformer|rnn|lstm|gru(_|$)|conv(?!ert)|matmul|gemm|gemv"
    r"|linear|((?<!co)(?<!sy)mm|mv|dot)(_|\d|$))"
)
_NO_PRODUCT = re.compile(
    r"prepack$|prepack_|pack_(gemm|quantized)|_unpack(_|$)|quantize_weight|reorder|flatten_weight"
    r"|_search$|upsample|_thnn_fused"
)
# Why no case describes one. The first that fits applies.
_REASONS = {
    "fused attention": "attention|attn|sdpa|fmha|transformer",
    "a fused recurrent layer": "rnn|lstm|gru",
    "packed weights": r"quant|pack|^(onednn|sparse|mkl)\.|_linear_pointwise|mixed_dtypes|fbgemm",
    "a sparse or nested tensor": "sparse|spmm|spaddmm",
    "another op": "",
}
# These call other ops on some paths, as any op of an extension may.
_COMPOSED = re.compile(
    r"^(?!(aten|_?quantized|onednn|sparse|mkl\w*)\.)"
    r"|^aten\.(linear|_trilinear|_foreach_mm|(linear|matmul)_backward|quantized_(lstm|gru)"
    r"|_native_multi_head_attention|_transformer_encoder_layer_fwd)$"
)
# PyTorch lists these as made of other ops, but they call a library themselves.
_FALSE_COMPOSITES = re.compile(r"aten\.fbgemm_linear")


class Op(NamedTuple):
    """One overload of an op that multiplies matrices."""

    name: str
    overload: Any
    reason: str  # why it is not recorded, if it is not
    shows_parts: bool  # it is counted only if it makes no call that is seen
    is_implicit: bool  # it runs in autograd's place, and gets no further


def op_named(qualified: str) -> Op | None:
    """From the dispatcher's `library::op.overload`. None if there is nothing to hook."""
    home, _, rest = qualified.partition("::")
    name, _, variant = rest.partition(".")
    full = f"{home}.{name}"
    if not _PRODUCT.search(full) or _NO_PRODUCT.search(full):
        return None
    overload = getattr(getattr(getattr(torch.ops, home), name, None), variant or "default", None)
    if overload is None or not any("Tensor" in str(x.type) for x in overload._schema.arguments):
        return None
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, qualified)
    is_implicit = has_kernel("CompositeImplicitAutograd")
    if has_kernel("BackendSelect") or (is_implicit and not _FALSE_COMPOSITES.match(full)):
        return None
    if home == "aten" and name in _READERS and variant in _RECORDED_OVERLOADS:
        return Op(name, overload, "", False, False)
    reason = next(text for text, words in _REASONS.items() if re.search(words, full))
    return Op(name, overload, f"{reason} ({full})", bool(_COMPOSED.search(full)), is_implicit)


class Reading(NamedTuple):
    """One product that a call makes."""

    settings: Message  # `op`, and the options of its case
    tensors: Tensors  # by role
    result: Callable[[Any], torch.Tensor]  # picks it from what the call returns


def read_call(name: str, given: dict[str, Any]) -> list[Reading]:
    return [Reading(*each) for each in read(_READERS[name], name, given)]


def check_readable(tensor: torch.Tensor) -> None:
    """A copy to the host would end a CUDA graph's capture with an error."""
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Unrecordable("a CUDA graph")


def form_of(tensor: torch.Tensor) -> Message:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Unrecordable("a sparse or nested tensor")
    return {
        "shape": list(tensor.shape),
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "strides": list(tensor.stride()),
        "offset": int(tensor.storage_offset()) % (ALIGNMENT // tensor.element_size()),
    }
