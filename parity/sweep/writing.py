"""Cases and backends as a config spells them, so that reading it gives them back."""

import math
from dataclasses import asdict
from typing import Any

import yaml

from parity.core.case import Case
from parity.core.config import BackendSpec


def sweep_of(case: Case) -> dict[str, Any]:
    sweep: dict[str, Any] = {"shapes": f"{case.m}x{case.n}x{case.k}", "dtype": case.dtype.name}
    if case.out_dtype != case.dtype:
        sweep["out_dtype"] = case.out_dtype.name
    usual = {"op": "matmul", "layout": "nn"}
    sweep |= {key: getattr(case, key) for key in usual if getattr(case, key) != usual[key]}
    for key, value in case.options.items():
        sweep[key] = ("x".join(map(str, value)) or "scalar") if isinstance(value, tuple) else value
    return sweep


def settings_of(spec: BackendSpec) -> dict[str, Any]:
    given = {key: value for key, value in asdict(spec).items() if value not in (None, {})}
    del given["name"]
    if spec.function:
        given["function"] = "".join(spec.function)  # as plain text
    return given


def one_line(value: dict[str, Any]) -> str:
    return yaml.safe_dump(value, default_flow_style=True, sort_keys=False, width=math.inf).strip()
