"""The case of a call that a program made, and its tensors as that case's operands."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from parity.core.case import Case
from parity.core.errors import InputError
from parity.core.formats import OPERAND_FORMATS
from parity.core.operand import is_companion
from parity.numerics.operands import Operands
from parity.ops import FUNCTIONS
from parity.ops.op import Tensor, named_format


def case_of(call: Mapping[str, Any], forms: Mapping[str, Any]) -> tuple[Case, bool]:
    """The case of a call as worker/ describes it, and whether its memory form was simplified.

    Raises InputError with the reason, if no case can hold it.
    """
    if reason := call.get("unjudged"):
        raise InputError(reason)
    options = ("op", "out_dtype", *FUNCTIONS[call["op"]].case.OPTIONS)
    settings = {key: call[key] for key in options if key in call}
    tensors = {
        role: Tensor(tuple(form["shape"]), form["dtype"], tuple(form["strides"]), form["offset"])
        for role, form in forms.items()
    }
    return _case_of(json.dumps(settings), *tensors.items())


@lru_cache(maxsize=1024)  # a model repeats a few calls
def _case_of(options: str, *roles: tuple[str, Tensor]) -> tuple[Case, bool]:
    settings, tensors = json.loads(options), dict(roles)
    try:
        for factor in filter(None, map(tensors.get, "abq")):
            if factor.format.name not in OPERAND_FORMATS:
                raise InputError(f"dtype {factor.dtype} is not audited")
        if "a" in tensors:
            settings["out_dtype"] = named_format(settings.get("out_dtype", tensors["a"].dtype))
        return FUNCTIONS[settings["op"]].case_of(tensors, settings)
    except InputError as error:
        raise InputError(str(error).partition(". ")[0].rstrip(".")) from None  # the fix is for YAML


def with_whole_scales(case: Case, tensors: Operands) -> Operands:
    """A call may give one scale where its case has one for each line or matrix."""
    return {
        role: x.expand(case.roles[role].shape) if is_companion(role) else x
        for role, x in tensors.items()
    }
