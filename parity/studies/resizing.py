"""A case with something changed, for experiments on what a finding needs."""

import dataclasses
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from parity.core.case import FORM_KEYS, Case, refit_groups
from parity.core.errors import InputError
from parity.core.operand import Shape

_FIELDS = [field.name for field in dataclasses.fields(Case) if field.init]
_values = attrgetter(*_FIELDS)
_PLAIN_FORM = {"pad": 0, "step": 1, "offset": 0}


def changed(case: Case, **fields: Any) -> Case | None:
    """None if no such call can be made. An addend and groups follow the sizes that they span."""
    if case.groups and "groups" not in fields:
        fields["groups"] = refit_groups(case.groups, fields.get("m", case.m))
    if case.addend and "addend" not in fields:
        ends = zip(reversed(case.addend), "nm", strict=False)
        tail = [
            fields.get(side, size) if size == getattr(case, side) else size for size, side in ends
        ]
        fields["addend"] = (*case.addend[: -len(tail)], *reversed(tail))
    try:
        # As dataclasses.replace does, but faster: a hunt does this thousands of times a second.
        return Case(**dict(zip(_FIELDS, _values(case), strict=True), **fields))
    except InputError:
        return None


def simplifications(case: Case) -> Iterator[tuple[str, Case]]:
    """The case without one of its features at a time, and a phrase for each such change."""
    no_addend = {"addend": None, "addend_offset": 0, "alpha": 1.0, "beta": 1.0, "activation": ""}
    no_batch = {"a_batch": (), "b_batch": (), "expand": ""}
    unbatched = {"op": "addmm", "addend": (case.addend or ())[-2:]} if case.op == "baddbmm" else {}
    batches = [f"{role}_batch" for role in "ab" if getattr(case, f"{role}_batch")]
    batch_of_two: dict[str, Shape] = dict.fromkeys(batches, (2,))
    if case.addend and len(case.addend) > 2:  # Paddle refuses an addend that lost its batch
        batch_of_two["addend"] = (min(max(case.addend[:-2]), 2), *case.addend[-2:])
    changes: list[tuple[str, dict[str, Any]]] = [
        *((f"a dense, aligned copy of {role.upper()}", _dense(role)) for role in "ab"),
        ("dense, aligned copies of A and B", _dense("a") | _dense("b")),
        ("an aligned copy of the addend", {"addend_offset": 0}),
        ("a batch that is written out", {"expand": ""}),
        ("A stored by rows", {"layout": "n" + case.layout[1]}),
        ("B stored by rows", {"layout": case.layout[0] + "n"}),
        ("the backend's own way to transpose", {"transpose": ""}),
        ("a call without out=", {"out": False}),
        ("matrices in place of vectors", {"vector": ""}),
        ("alpha of 1", {"alpha": 1.0}),
        ("beta of 1", {"beta": 1.0}),
        ("no activation", {"activation": ""}),
        ("no fast accumulation", {"fast_accum": False}),
        ("B in A's format", {"b_dtype": None}),
        ("one scale for each operand", {"scales": case.scales and "tensor"}),
        ("no empty groups", {"groups": tuple(filter(None, case.groups))}),
        (
            "a plain matmul",
            {"op": "scaled_mm" if case.scales else "matmul", "groups": (), **no_addend},
        ),
        (
            "one call for each matrix",
            {"op": "matmul" if case.op == "bmm" else case.op, **no_batch, **unbatched},
        ),
        ("a batch of 2", batch_of_two),
    ]
    for phrase, fields in changes:
        if (other := changed(case, **fields)) and other != case:
            yield phrase, other


def _dense(role: str) -> dict[str, Any]:
    return {f"{role}_{key}": _PLAIN_FORM[key] for key in FORM_KEYS}
