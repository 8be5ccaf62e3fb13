"""A config as run.json records it, and back."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from parity.backends import Pool, launch
from parity.core.arch import arch_of_gpu
from parity.core.config import LIBRARIES, BackendSpec, Config, Known
from parity.core.errors import InputError
from parity.core.kinds import KINDS
from parity.core.rows import RunInfo
from parity.core.sizes import show_size
from parity.sweep.selection import digest
from parity.sweep.writing import settings_of


def describe_run(command: str, config: Config, pool: Pool) -> RunInfo:
    target = pool.target
    return RunInfo(
        command=command,
        name=config.name,
        arch=target.arch.name,
        device=target.device,
        seed=config.seed,
        config={
            "backends": {spec.name: settings_of(spec) for spec in config.backends},
            "pairs": [list(pair) for pair in config.pairs or ()],
            "known": [_known(each) for each in config.known],
            "timeout": config.timeout,
            "cpu_budget": config.cpu_budget,
            "memory_budget": config.memory_budget,
            "operand_files": {label: str(path) for label, path in config.operand_files.items()},
            **({} if config.probe else {"probe": False}),
            **({"named": list(config.named)} if config.named else {}),
            **({"source_notes": list(config.notes)} if config.notes else {}),
            **({"unrecorded": config.unrecorded} if config.unrecorded else {}),
        },
        backends={name: backend.info for name, backend in pool.backends.items()},
        machine=target.machine(),
        case_count=len(config.cases),
        cases_digest=digest(config),
        notes=[*_notes(config, pool), *_unguarded(config) * (command == "run")],
        left_out=list(config.left_out),
    )


def _unguarded(config: Config) -> list[str]:
    has_function = any(spec.function for spec in config.backends)
    if not has_function or not config.cases or any(case.out for case in config.cases):
        return []
    return ["Writes past a function's own output were not checked. `out: true` checks them."]


def recorded_config(info: RunInfo) -> Config:
    """The config of a stored run, without its cases."""
    try:
        specs = [{"name": name, **each} for name, each in info.config["backends"].items()]
        files = msgspec.convert(info.config["operand_files"], dict[str, str])
        backends = msgspec.convert(specs, tuple[BackendSpec, ...])
        if {spec.name for spec in backends if spec.kind in KINDS} != set(info.backends):
            raise ValueError("its backends are not the run's")
        return Config(
            info.name,
            (),
            backends,
            arch=arch_of_gpu(info.arch),
            seed=info.seed,
            timeout=float(info.config["timeout"]),
            probe=info.config.get("probe") is not False,
            cpu_budget=int(info.config["cpu_budget"]),
            operand_files={label: Path(path) for label, path in files.items()},
        )
    except (KeyError, TypeError, ValueError, AttributeError, msgspec.ValidationError) as error:
        raise InputError(f"the config in run.json is damaged: {error}. Run again.") from None


def _known(known: Known) -> dict[str, Any]:
    # Without the unset keys that format 1 did not begin with, so that its runs can be resumed.
    unset = [key for key in (*LIBRARIES, "label", "device") if getattr(known, key) is None]
    return {key: value for key, value in asdict(known).items() if key not in unset}


def _notes(config: Config, pool: Pool) -> list[str]:
    target, notes = pool.target, list(config.notes)
    has_kernel = any(spec.traits.follows_plans for spec in config.backends)
    if has_kernel and target.gpu and not target.gpu.listed:
        notes.append(f"Our kernel did not run: parity has no row for {target.gpu}.")
    if has_kernel and not target.gpu and target.arch.assumed:
        notes.append(f"{target.arch}'s tensor-core arithmetic is assumed: no hardware confirms it.")
    for spec in config.backends if target.gpu else ():
        info = pool.backends[spec.name].info
        workspace, tf32 = info["settings"].get("workspace"), info["settings"].get("tf32")
        if spec.workspace is not None and workspace not in (None, spec.workspace):
            flags = launch.workspace_flags(info["settings"])
            remedy = "".join(f" Try it with `flags: {{{flag}: true}}`." for flag in flags)
            notes.append(
                f"{spec.name} ignores its workspace setting: cuBLAS had {show_size(workspace)}, "
                f"not {show_size(spec.workspace)}.{remedy}"
            )
        if spec.tf32 is not None and tf32 not in (None, spec.tf32):
            notes.append(
                f"{spec.name} ignores its tf32 setting: TF32 is {'on' if tf32 else 'off'}."
            )
        if info["settings"].get("own_kernels") is False:
            notes.append(
                f"Paddle {info['version']} has no kernels for this GPU, so only the calls that go "
                f"straight to cuBLAS ran. It loaded cuBLAS {info['cublas']}."
            )
    notes += [note for each in pool.backends.values() for note in each.info.get("notes", ())]
    return list(dict.fromkeys(notes))
