"""`parity compare`"""

from typing import Annotated

import typer

from parity.cli.options import Backends, CpuBudget, Device, FailOn, Out, OutDtype, split_names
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
    config: Annotated[
        str | None,
        typer.Option(
            "--config", metavar="CONFIG", help="A config, a config.json, or a name like Qwen3-8B."
        ),
    ] = None,
    profile: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Replay this recording of cuBLAS: h100, h200 or a file."),
    ] = None,
    cpu_budget: CpuBudget = None,
    out: Out = None,
    device: Device = "auto",
    backends: Backends = None,
    fail_on: FailOn = "wrong",
) -> None:
    """Ask which cases cuBLAS's workspace changes on a GPU, which need not be this machine's."""
    from dataclasses import replace

    from parity.core.config import Config
    from parity.core.errors import InputError
    from parity.core.formats import parse_format
    from parity.core.values import parse_positive
    from parity.cublas.profile import find_profile
    from parity.studies import compare as study
    from parity.sweep import parse_shape

    wanted = parse_arch(arch)
    if config and (shape or out_dtype or (dtype and not study.is_model(config))):
        raise InputError(
            "--config gives the cases. Leave out --shape and --out-dtype, and --dtype unless it "
            "is a model."
        )
    dtypes = [parse_format(name) for text in dtype or () for name in text.split(",")]
    shapes = [parse_shape(text) for text in shape or ()]
    cases = study.compare_cases(shapes, dtypes, parse_format(out_dtype) if out_dtype else None)
    base = study.read_cases(config, dtypes) if config else Config("compare", cases)
    if cpu_budget is not None:
        try:
            base = replace(base, cpu_budget=parse_positive(cpu_budget))
        except InputError as error:
            raise InputError(f"--cpu-budget: {error}") from None
    profile = None if profile is None else find_profile(profile)

    from parity.audit.loop import Options, run_config
    from parity.backends import find_target
    from parity.cli.progress import track
    from parity.cli.status import exit_by_findings
    from parity.findings.marks import exit_status
    from parity.report import write_views
    from parity.report.compare import next_command
    from parity.report.summary import summarize
    from parity.report.terminal import make_console, show_summary
    from parity.store.files import HTML

    on_gpu = bool(find_target(wanted, device).gpu)
    profile = profile or (None if on_gpu else study.usual_profile(wanted, arch, base.cases))
    chosen = study.compare_config(base, wanted, split_names(backends), profile, on_gpu=on_gpu)
    changed = {} if on_gpu else study.changed_on_gpu(chosen.cases, profile)
    if chosen.layers and changed and cpu_budget is None and backends in (None, "cublas"):
        chosen = study.hastened(chosen, changed)
    options = Options("compare", device, out=out, scope=study.scope_of(chosen, changed))
    finished = run_config(chosen, options, track)
    write_views(finished, fail_on=fail_on)
    given = {"--shape": shape, "--dtype": dtype, "--out-dtype": [out_dtype], "--config": [config]}
    flags = [x for flag, each in given.items() for text in each or () if text for x in (flag, text)]
    summary = summarize(finished, fail_on=fail_on)
    if not (exit_status(finished, fail_on) == 1 and summary.command):  # a failure comes first
        summary = replace(summary, command=next_command(finished, flags) or summary.command)
    show_summary(summary, make_console(), f"Report: {finished.folder}/{HTML}")
    exit_by_findings(finished, fail_on)
