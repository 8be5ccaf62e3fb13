"""`parity invariance`"""

from dataclasses import replace
from typing import Annotated

import typer

from parity.cli.options import Backends, Device, Functions, Out, split_names

_HEADS = 8


def invariance(
    n: Annotated[
        int | None,
        typer.Option("--n", metavar="N", min=1, help="Columns of the output, or keys (1000)."),
    ] = None,
    k: Annotated[
        int | None,
        typer.Option("--k", metavar="K", min=1, help="Length of each sum, or head width (128)."),
    ] = None,
    op: Annotated[str, typer.Option("--op", metavar="OP", help="matmul or attention.")] = "matmul",
    dtype: Annotated[
        str | None, typer.Option(metavar="T", help="Default: bf16 on a GPU, fp32 on a CPU.")
    ] = None,
    layout: Annotated[
        str, typer.Option(metavar="nt|nn", help="nt stores the weight as PyTorch's Linear does.")
    ] = "nt",
    out: Out = None,
    device: Device = "auto",
    backends: Backends = None,
    functions: Functions = None,
) -> None:
    """Ask whether a row's result depends on its batch, its position, the call or the run."""
    from parity.core.errors import InputError
    from parity.core.limits import check_weight
    from parity.core.values import choice

    if is_attention := choice("op", ("matmul", "attention"))(op) == "attention":
        n, k = n or 1000, k or 128
    elif n is None or k is None:
        raise InputError("give the weight's size with --n and --k, like --n 4096 --k 4096.")
    check_weight(n, k)

    from parity.backends import find_target
    from parity.cli.progress import track
    from parity.core.config import DEFAULT_BACKENDS, Config
    from parity.core.formats import parse_format
    from parity.ops.attention import hunt
    from parity.ops.attention.case import Attention
    from parity.ops.matmul.case import Matmul
    from parity.report import invariance as view
    from parity.report.terminal import make_console, show_summary
    from parity.store.files import refuse_overwriting
    from parity.studies.invariance import study_invariance
    from parity.studies.invariance_attention import study_attention
    from parity.sweep.selection import with_functions

    target = find_target(None, device)
    format = parse_format(dtype or ("bf16" if target.gpu else "fp32"))
    if is_attention:
        config = Config("invariance", (Attention(1, n, k, format, format, heads=_HEADS),))
        if not functions:
            frameworks = (each for each in DEFAULT_BACKENDS if each.traits.is_framework)
            config = replace(config, backends=(*frameworks, *hunt.backends(target.device)))
    else:
        config = Config("invariance", (Matmul(1, n, k, format, format, layout=layout),))
    config = with_functions(config, functions or (), split_names(backends))
    if out:
        refuse_overwriting(out, view.FILES)
    found = (study_attention if is_attention else study_invariance)(config, target, track)
    summary = (view.summarize_attention if is_attention else view.summarize_invariance)(found)
    if out:
        view.write_invariance(out, summary, found.readings)
    show_summary(summary, make_console())
    raise typer.Exit(3 if found.unanswered else 0)
