"""What there is to say about the layers of two aligned traces."""

from collections.abc import Iterator

from parity.report.parts import Table, counted, figure
from parity.tracing.align import Alignment
from parity.tracing.hints import SIDES
from parity.tracing.layer_rows import LayerRow
from parity.tracing.origins import Ruling
from parity.tracing.values import Value

_RANKED = 5  # layers that the terminal ranks
NOUNS = {
    "input": "a layer's input",
    "output": "a layer's output",
    "mark": "a marked tensor",
    "weight": "a parameter",
    "gradient": "a gradient",
    "update": "an update",
}


def layer_name(value: Value) -> str:
    if value.layer or value.kind:
        return value.layer or f"the outermost {value.kind}"
    return "no layer"


def layer_names(row: LayerRow) -> str:
    return " / ".join(dict.fromkeys(layer_name(x) for x in (row.a, row.b) if x))


def coverage(alignment: Alignment) -> Iterator[str]:
    """How finely the layers were compared."""
    rows, traces = alignment.followed.rows, (alignment.a, alignment.b)
    if not (pairs := [x.value for x in rows if x.origin != "unmatched"]):
        bare = [side for side, x in zip(SIDES, traces, strict=True) if not x.value_count]
        why = f"{bare[0]} holds none" if bare else "none has a partner"
        yield f"No layer was compared, since {why}. Compare the programs' final outputs yourself."
        return
    layers = {x.layer for x in pairs if x.role in ("input", "output", "mark")}
    steps, roles = len({x.step for x in pairs}), [x.role for x in pairs]
    trained = [counted(roles.count(x), x) for x in ("gradient", "update") if x in roles]
    yield f"Compared too: {', '.join([counted(len(layers), 'layer'), *trained])}" + (
        f", over {steps:,} steps." if steps > 1 else "."
    )
    if not {"mark", "gradient"} & set(roles):
        yield "What follows the last layer, such as a loss, is compared only through parity.mark."
    if count := len(alignment.followed.attentions):
        has_gradients = any(x.attentions["grad"].ne("").any() for x in traces)
        yield f"{counted(count, 'attention')} matched." + (
            " Their gradients are compared at the calls that use them." * has_gradients
        )
    for side, trace in zip(SIDES, traces, strict=True):
        if any("torch.compile" in reason for reason in trace.unrecorded):
            yield (
                f"In {side}, compiled code shows only what it takes and returns, and the matmuls "
                "that it hands to PyTorch."
            )


def first_other_bits(alignment: Alignment) -> tuple[list[str], str]:
    """The first layer whose output has other bits, and a command that asks why."""
    rows = [x for x in alignment.layer_rows if x.a and x.b and x.value.role != "weight"]
    rows = [x for x in rows if not x.value.backward]
    # The trace that takes all tokens at once has each layer once, so its order is the model's.
    side = next((x.part.side for x in rows if x.part and x.part.axis == "m"), 0)
    other = [x for x in rows if x.has_same_bits is False and x.a and x.b]
    other.sort(key=lambda x: (x.b.place if side and x.b else x.value.place, _token(x) or 0))
    outputs = (x for x in other if x.value.role != "input" and x.value.kind != "attention")
    if not (first := next(outputs, None)):
        return [], ""
    token = "" if _token(first) is None else f", at token {_token(first)}"
    lines = [f"The first layer whose bits differ is {layer_names(first)}{token}."]
    if first.has_same_inputs:
        return [*lines, "Its inputs are still identical."], _invariance(alignment, first)
    if (earliest := other[0]) is not first:
        where = f"{earliest.value.name} of {layer_names(earliest)}"
        is_inside = bool(first.value.runs) and first.value.runs[-1] in earliest.value.runs[:-1]
        lead = "Inside it," if is_inside else "Its inputs differ already:"
        return [*lines, f"{lead} the bits part at {where}."], ""
    return lines, ""


def _token(row: LayerRow) -> int | None:
    """Counted in the trace that takes more tokens at once, through its whole batch."""
    if not row.part or row.part.axis != "m" or row.other_row is None:
        return None
    sequence, token = divmod(row.other_row, row.part.stop - row.part.start)
    return sequence * row.part.total + row.part.start + token


def _invariance(alignment: Alignment, row: LayerRow) -> str:
    """For the first of the layer's calls that got other bits in a batch of another size."""

    def is_asked(ruling: Ruling) -> bool:
        pairing, value = ruling.pairing, row.value
        is_inside = value.first_call <= pairing.a.place < value.calls_before
        return is_inside and bool(pairing.part and pairing.a.weights) and not ruling.has_same_bits

    if not (found := next(filter(is_asked, alignment.rulings), None)):
        return ""
    call = alignment.a.run.results.iloc[found.pairing.a.number]
    flags = f"--n {call['n']} --k {call['k']} --dtype {call['dtype']}"
    return f"parity invariance {flags}{' --layout nn' * (call['layout'] == 'nn')}"


def ranking(alignment: Alignment) -> list[Table]:
    """For programs in two precisions: the layers by the most error that each adds."""
    rows = [x for x in alignment.followed.rows if x.a and x.b and x.value.role == "output"]
    if all(x.a and x.b and x.a.dtype == x.b.dtype for x in rows):
        return []
    worst: dict[str, LayerRow] = {}
    for row in sorted(rows, key=lambda x: -x.added):
        worst.setdefault(layer_names(row), row)
    cells = [[name, figure(x.added), figure(x.distance)] for name, x in worst.items() if x.added]
    title = "Layers that add the most error"
    return [Table(title, ["layer"], ["added", "distance"], cells, brief=_RANKED)] if cells else []
