"""Cases and backends as a config spells them, so that reading it gives them back."""

import math
from dataclasses import asdict
from typing import Any

import yaml

from parity.core.case import Case, spell_option
from parity.core.config import BackendSpec
from parity.core.formats import Format
from parity.ops import op_of


def sweep_of(case: Case) -> dict[str, Any]:
    return {
        key: spell_option(key, value) if isinstance(value, tuple | Format) else value
        for key, value in op_of(case).sweep_of(case).items()
    }


def settings_of(spec: BackendSpec) -> dict[str, Any]:
    given = {key: value for key, value in asdict(spec).items() if value not in (None, {})}
    del given["name"]
    if spec.function:
        given["function"] = "".join(spec.function)  # as plain text
    return given


def one_line(value: dict[str, Any]) -> str:
    return yaml.safe_dump(value, default_flow_style=True, sort_keys=False, width=math.inf).strip()
