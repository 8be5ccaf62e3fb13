"""`parity invariance`"""

from typing import Annotated

import typer

from parity.cli.options import Backends, Device, Functions, Out, split_names


def invariance(
    n: Annotated[int, typer.Option("--n", metavar="N", min=1, help="Columns of the output.")],
    k: Annotated[int, typer.Option("--k", metavar="K", min=1, help="Length of each sum.")],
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
    from parity.core.limits import check_weight

    check_weight(n, k)

    from parity.backends import find_target
    from parity.cli.progress import track
    from parity.core.config import Config
    from parity.core.formats import parse_format
    from parity.ops.matmul.case import Matmul
    from parity.report import invariance as view
    from parity.report.terminal import make_console, show_summary
    from parity.store.files import refuse_overwriting
    from parity.studies.invariance import study_invariance
    from parity.sweep.selection import with_functions

    target = find_target(None, device)
    format = parse_format(dtype or ("bf16" if target.gpu else "fp32"))
    case = Matmul(1, n, k, format, format, layout=layout)
    config = with_functions(Config("invariance", (case,)), functions or (), split_names(backends))
    if out:
        refuse_overwriting(out, view.FILES)
    found = study_invariance(config, target, track)
    summary, readings = view.summarize_invariance(found), found.readings
    if out:
        view.write_invariance(out, summary, readings)
    show_summary(summary, make_console())
    raise typer.Exit(3 if found.unanswered else 0)
