"""Attention as the frameworks' users write it, and as a user's function is called."""

from parity.core.config import ATTENTION_KERNELS, BackendSpec
from parity.ops.attention.case import Attention
from parity.ops.spelling import (
    function_source,
    no_kernel,
    no_paddle_kernel,
    paddle_source,
    torch_source,
    transposition,
)
from parity.worker.source import Refusal, Source

_NO_KERNEL = "No available kernel", "No viable backend"
_MOST_SCORES = 2**31  # it holds several copies in fp32, which would leave other backends no room
_SWAP = [0, 2, 1, 3]
_SPREADS = "its NaN for a query with no key reaches every key's gradient"


def in_torch(case: Attention, spec: BackendSpec, device: str) -> Source:
    if spec.attention == "math" and case.samples * case.heads * case.m * case.n > _MOST_SCORES:
        return Source(declined="the math kernel would write out more than 2^31 scores")
    arguments = _listed(_operands(case), _options(case))
    call = [f"result = torch.nn.functional.scaled_dot_product_attention({arguments})"]
    before, name = _before(case, spec), spec.attention or "auto"
    if name == "auto":
        by_number = {number: each for each, (number, _) in ATTENTION_KERNELS.items()}
        kernel = f"{by_number}.get(torch._fused_sdp_choice({arguments}), 'other')"
    else:
        before = ["from torch.nn.attention import SDPBackend, sdpa_kernel", *before]
        call = [f"with sdpa_kernel(SDPBackend.{ATTENTION_KERNELS[name][1]}):", f"    {call[0]}"]
        kernel = repr(name)
    refusals = [no_kernel(f"{name} kernel", device, phrases=_NO_KERNEL)]
    return _unless_nan(case, torch_source(case, before, call, refusals=refusals, kernel=kernel))


def in_function(case: Attention, spec: BackendSpec, device: str) -> Source:
    # All three need a gradient, so that a function that loses one fails, and does not decline.
    leaves = [f"{x} = {x}.detach().requires_grad_()" for x in "qkv" if case.grad not in ("", x)]
    before = _before(case, spec) + leaves
    return _unless_nan(case, function_source(case, before, _operands(case), _options(case)))


def in_paddle(case: Attention, spec: BackendSpec, device: str) -> Source:
    """Its function takes and gives the length before the heads."""
    before = []
    for role in "qkv":
        if not case.roles[role].order:
            before.append(f"{role} = paddle.transpose({role}, {_SWAP})")
    if case.form == "expanded":
        before += [f"{x} = paddle.expand({x}, [-1, -1, {case.heads}, -1])" for x in "kv"]
    if case.grad and case.roles["g"].order:
        before.append(f"g = paddle.transpose(g, {_SWAP})")
    before += _mask(case, f"paddle.ones([{case.m}, {case.n}], 'bool')", "mask.astype('bool')")
    options = _options(case)
    function = "nn.functional.scaled_dot_product_attention"
    call = f"paddle.{function}({_listed(list('qkv'), options)})"
    source = paddle_source(
        case,
        before,
        [f"result = paddle.transpose({call}, {_SWAP})"],
        function=function,
        keywords=list(options),
        own_kernel="an attention",
        refusals=[no_paddle_kernel(case, device)],
    )
    return _unless_nan(case, source, "paddle")


def _unless_nan(case: Attention, source: Source, module: str = "torch") -> Source:
    """A query with no key may give NaN. Only where it does not must dK and dV be finite."""
    if not (case.keyless and case.grad in ("k", "v")):
        return source
    check = [
        f"if {module}.isnan(result[:, :, :{case.keyless}]).any():",
        f"    raise NotImplementedError({_SPREADS!r})",
    ]
    refusals = [Refusal(_SPREADS, phrases=[_SPREADS]), *source.refusals]
    return source._replace(call=[*source.call, *check], refusals=refusals)


def _before(case: Attention, spec: BackendSpec) -> list[str]:
    lines = []
    for role in case.factors:
        if way := transposition(case, spec, role):
            lines.append(f"{role} = {role}.transpose(1, 2){'.contiguous()' * (way == 'copy')}")
    ones = f"torch.ones({case.m}, {case.n}, dtype=torch.bool, device=q.device)"
    return lines + _mask(case, ones, "mask.view(torch.bool)")


def _mask(case: Attention, ones: str, as_boolean: str) -> list[str]:
    if case.copied_elements:
        start = f".triu({case.n - case.m - case.window + 1})" if case.window else ""
        return [f"mask = {ones}.tril({case.diagonal}){start}"]
    is_boolean = "mask" in case.roles and case.roles["mask"].format.is_integer
    return [f"mask = {as_boolean}"] * is_boolean


def _operands(case: Attention) -> list[str]:
    repeated = f".expand(-1, {case.heads}, -1, -1)" * (case.form == "expanded")
    return ["q", f"k{repeated}", f"v{repeated}"]


def _options(case: Attention) -> dict[str, object]:
    """Those that are not at their defaults."""
    options = {
        "attn_mask": case.mask not in ("", "causal") and "mask",
        "is_causal": case.mask == "causal",
        "scale": case.scale is not None and repr(case.scale),
        "enable_gqa": case.group > 1 and case.form != "expanded",
    }
    return {name: value for name, value in options.items() if value}


def _listed(operands: list[str], options: dict[str, object]) -> str:
    return ", ".join([*operands, *(f"{name}={value}" for name, value in options.items())])
