"""`parity compare`"""

from typing import Annotated

import typer

from parity.cli.options import Backends, Device, FailOn, Out, OutDtype, split_names
from parity.core.arch import ARCHS, parse_arch


def compare(
    arch: Annotated[
        str,
        typer.Option(
            "--arch",
            metavar="ARCH",
            help="Such as sm100, 9.0 or H100.",
            autocompletion=lambda: list(ARCHS),
        ),
    ],
    shape: Annotated[
        list[str] | None, typer.Option(metavar="MxNxK", help="Repeatable. Default: built-in.")
    ] = None,
    dtype: Annotated[
        list[str] | None, typer.Option(metavar="T", help="Repeatable. Default: fp32, bf16, fp16.")
    ] = None,
    out_dtype: OutDtype = None,
    out: Out = None,
    device: Device = "auto",
    backends: Backends = None,
    fail_on: FailOn = "wrong",
) -> None:
    """Ask whether PyTorch and Paddle agree once both have a GPU's cuBLAS workspace."""
    from parity.core.formats import parse_format
    from parity.studies.compare import compare_cases, compare_config
    from parity.sweep import parse_shape

    wanted = parse_arch(arch)
    cases = compare_cases(
        [parse_shape(text) for text in shape or ()],
        [parse_format(name) for text in dtype or () for name in text.split(",")],
        parse_format(out_dtype) if out_dtype else None,
    )

    from parity.audit.loop import Options, run_config
    from parity.backends import find_target
    from parity.cli.progress import track
    from parity.cli.status import exit_by_findings
    from parity.report import write_views
    from parity.report.terminal import make_console, show_run

    on_gpu = bool(find_target(wanted, device).gpu)
    config = compare_config(wanted, cases, split_names(backends), on_gpu=on_gpu)
    finished = run_config(config, Options("compare", device, out=out), track)
    write_views(finished, fail_on=fail_on)
    show_run(finished, make_console())
    exit_by_findings(finished, fail_on)
