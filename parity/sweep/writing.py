"""Cases and backends as a config spells them, so that reading it gives them back."""

import math
from dataclasses import asdict
from typing import Any

import yaml

from parity.core.case import Case, spell_option
from parity.core.config import BackendSpec
from parity.core.formats import Format


def sweep_of(case: Case) -> dict[str, Any]:
    sweep: dict[str, Any] = {"shapes": f"{case.m}x{case.n}x{case.k}", "dtype": case.dtype.name}
    if case.out_dtype != case.dtype:
        sweep["out_dtype"] = case.out_dtype.name
    usual = {"op": "matmul", "layout": "nn"}
    sweep |= {key: getattr(case, key) for key in usual if getattr(case, key) != usual[key]}
    if case.scales:  # its usual layout is another
        sweep["layout"] = case.layout
    for key, value in case.options.items():
        sweep[key] = spell_option(key, value) if isinstance(value, tuple | Format) else value
    return sweep


def settings_of(spec: BackendSpec) -> dict[str, Any]:
    given = {key: value for key, value in asdict(spec).items() if value not in (None, {})}
    del given["name"]
    if spec.function:
        given["function"] = "".join(spec.function)  # as plain text
    return given


def one_line(value: dict[str, Any]) -> str:
    return yaml.safe_dump(value, default_flow_style=True, sort_keys=False, width=math.inf).strip()
