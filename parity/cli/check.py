"""`parity check`"""

import sys
from typing import Annotated, Any

import typer

from parity.cli.options import Backends, Budget, Device, FailOn, Out, OutDtype, split_names

_FILE = "FILE[:key], as NumPy, safetensors, PyTorch or Paddle saved it."


def check(
    a: Annotated[str, typer.Argument(metavar="A", help=f"M x K. {_FILE}")],
    b: Annotated[str, typer.Argument(metavar="B", help="K x N.")],
    results: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RESULT]...",
            help="Saved results, as [NAME=]FILE[:key]. With none, the backends run.",
        ),
    ] = None,
    op: Annotated[
        str, typer.Option("--op", metavar="OP", help="matmul, or attention: Q K V [RESULT]...")
    ] = "matmul",
    causal: Annotated[bool, typer.Option("--causal", help="An attention's is_causal.")] = False,
    mask: Annotated[
        str | None, typer.Option(metavar="FILE", help="Its attn_mask: boolean, or added.")
    ] = None,
    scale: Annotated[
        float | None, typer.Option(metavar="X", help="Of its scores. Default: 1 / sqrt(width).")
    ] = None,
    addend: Annotated[
        str | None, typer.Option(metavar="C", help="A file: the bias, or other term added.")
    ] = None,
    alpha: Annotated[float, typer.Option(metavar="X", help="Multiplies A @ B.")] = 1,
    beta: Annotated[float, typer.Option(metavar="X", help="Multiplies the addend.")] = 1,
    scale_a: Annotated[
        str | None, typer.Option(metavar="FILE", help="The scales of a quantised A, or a number.")
    ] = None,
    scale_b: Annotated[str | None, typer.Option(metavar="FILE", help="Those of B.")] = None,
    zero_b: Annotated[
        str | None, typer.Option(metavar="FILE", help="B's zero points, shaped as its scales.")
    ] = None,
    scale_out: Annotated[
        str | None, typer.Option(metavar="X", help="An FP8 result is the product divided by it.")
    ] = None,
    offsets: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Where each group of A's rows ends, or a list: 16,40,64."
        ),
    ] = None,
    activation: Annotated[
        str | None, typer.Option(metavar="NAME", help="Applied last: relu, gelu or gelu_tanh.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="T", help="What operands stored wider, or as bits, are.")
    ] = None,
    b_dtype: Annotated[
        str | None, typer.Option(metavar="T", help="The same for B, where it differs from A.")
    ] = None,
    out_dtype: OutDtype = None,
    arch: Annotated[
        str | None, typer.Option("--arch", metavar="ARCH", help="The GPU that computed them.")
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Search for the plan that gives each result's bits.")
    ] = False,
    out: Out = None,
    fail_on: FailOn = "wrong",
    device: Device = "auto",
    backends: Backends = None,
    budget: Budget = 120,
) -> None:
    """Audit your own saved results of alpha * A @ B + beta * C, or of an attention."""
    from parity.core.arch import parse_arch
    from parity.core.errors import InputError
    from parity.core.formats import parse_format
    from parity.core.values import choice
    from parity.sweep.files import refuse_inflated, split_source

    is_attention = choice("op", ("matmul", "attention"))(op) == "attention"
    scales = {"scale_a": scale_a, "scale_b": scale_b, "zero_b": zero_b, "scale_out": scale_out}
    of_matmul = any((addend, *scales.values(), offsets, activation, b_dtype, out_dtype, explain))
    if is_attention and (of_matmul or (alpha, beta) != (1, 1)):
        raise InputError("an attention takes --causal, --mask, --scale and --dtype. Drop the rest.")
    if is_attention and not results:
        raise InputError("V is missing. Write: parity check --op attention Q K V [RESULT]...")
    if not is_attention and (causal or mask or scale is not None):
        raise InputError("--causal, --mask and --scale are an attention's. Add --op attention.")
    formats = [parse_format(text) if text else None for text in (dtype, out_dtype, b_dtype)]
    target = parse_arch(arch) if arch else None
    for source in (a, b, addend, *scales.values(), offsets, mask, *(results or ())):
        if source:  # before PyTorch is imported, which takes seconds
            refuse_inflated(*split_source(source.split("=", 1)[-1]))

    from parity.cli.status import exit_by_findings
    from parity.report import write_views
    from parity.report.check import next_command, summarize_check
    from parity.report.terminal import make_console, show_summary
    from parity.store import save_run
    from parity.store.files import HTML, INFO, refuse_overwriting
    from parity.store.tensors import (
        read_as_stored,
        read_list_or_file,
        read_mask,
        read_number_or_file,
    )
    from parity.studies import check as audit
    from parity.studies.given import Given
    from parity.studies.given_attention import GivenAttention

    if out:
        refuse_overwriting(out, (INFO,))
    files = results or []
    sources = audit.named_sources(files[is_attention:])
    saved = {name: read_as_stored(source) for name, source in sources.items()}
    given: Given | GivenAttention
    if is_attention:
        operands = dict(zip("qkv", map(read_as_stored, (a, b, files[0])), strict=True))
        operands |= {"mask": read_mask(mask)} if mask else {}
        given = GivenAttention(operands, saved, causal, scale, dtype=formats[0])
    else:
        read: dict[str, Any] = {key: read_number_or_file(x) for key, x in scales.items() if x}
        given = Given(
            read_as_stored(a),
            read_as_stored(b),
            saved,
            dtype=formats[0],
            out_dtype=formats[1],
            addend=None if addend is None else read_as_stored(addend),
            alpha=alpha,
            beta=beta,
            b_dtype=formats[2],
            offsets=None if offsets is None else read_list_or_file(offsets),
            activation=(activation or "").lower(),
            **read,
        )
    request = audit.Request(given, target, explain, device, split_names(backends), budget)
    checked = audit.check(request)
    if out:
        write_views(save_run(checked.run, out), fail_on=fail_on)
    summary = summarize_check(checked, budget, next_command(checked, sys.argv[1:], explain, out))
    show_summary(summary, make_console(), f"Report: {out / HTML}" if out else "")
    exit_by_findings(checked.run, fail_on)
