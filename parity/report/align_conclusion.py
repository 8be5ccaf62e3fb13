"""The first lines of an alignment's summary: whether the traces part, and what that covers."""

import math
from collections.abc import Iterator, Sequence
from itertools import takewhile
from statistics import median

from parity.core.formats import FORMATS
from parity.report.align_layers import NOUNS, coverage, first_other_bits, layer_name, layer_names
from parity.report.parts import counted, listed
from parity.report.trace import place_of
from parity.tracing.align import Alignment, Row
from parity.tracing.calls import Call
from parity.tracing.hints import SIDES
from parity.tracing.layer_rows import LayerRow
from parity.tracing.long_passes import TOO_LONG
from parity.tracing.origins import NOISY, Ruling
from parity.tracing.unmatched import Unmatched
from parity.tracing.values import Value
from parity.worker.unseen import CHILD

_COARSE = 0.01  # an allowance past this is part of the conclusion
_WHERE = {
    "weights": "at a parameter",
    "between": "between two matmuls",
    "arguments": "at a call's arguments",
    "nonfinite": "at a call's output",
}


def conclude(alignment: Alignment) -> tuple[list[str], list[str], str]:
    """The conclusion, the lines that qualify it, and its tone."""
    a, b = (len(x.run.results) for x in (alignment.a, alignment.b))
    matched = f"{len(alignment.matched[0]):,} of trace A's {counted(a, 'call')}"
    if not (a and b) and not alignment.followed.rows:
        return [f"Nothing was compared: {SIDES[bool(a)]} holds no matmul."], [], "bad"
    if not alignment.failing and any(x.why == TOO_LONG for x in alignment.unmatched):
        return ["parity could not tell whether the traces agree."], [_sentence(TOO_LONG)], "warn"
    if not alignment.are_related:
        alike = sum(bool(each.pairing.alike) for each in alignment.rulings)
        found = f"{matched} have a partner in trace B, and {alike:,} share an operand with it."
        advice = "Trace one model on both sides, with the same weights and the same input."
        return ["These traces look unrelated, so they cannot be aligned."], [found, advice], "bad"
    if failing := alignment.failing:
        if isinstance(first := failing[0], Ruling):
            return [f"The traces part {_WHERE[first.origin]}."], _describe(alignment, first), "bad"
        if isinstance(first, LayerRow):
            lead = f"The traces part at {NOUNS[first.value.role]}."
            return [lead], [*_where(first), *_said(first.what, first.hint)], "bad"
        lead = f"The traces part at a call that {SIDES[1 - first.side]} lacks."
        return [lead], _describe_unmatched(first, failing), "bad"
    if not alignment.is_complete:
        return ["A program stopped early. Up to there, the traces do not part."], [], "bad"
    if doubts := alignment.doubts:
        return ["parity could not tell whether the traces agree."], _describe_doubt(doubts), "warn"

    if odd := alignment.unexplained:
        advice = "Trace both without --no-judge, to learn whether either result is wrong."
        lines = [*_where(odd[0]), _sentence(odd[0].what), advice]
        return ["parity could not tell whether the traces agree."], lines, "warn"

    verb = "matches" if len(alignment.matched[0]) == 1 else "match"
    context = [f"{matched} {verb} {len(alignment.matched[1]):,} of trace B's {b:,}."]
    if a == b == len(alignment.calls) == 1:
        context = ["Trace A's only call matches trace B's."]
    layers = [x for x in alignment.followed.rows if x.origin != "unmatched"]
    if (largest := alignment.calls["output_distance"].max()) > 0:
        context.append(f"The matmuls' outputs differ by {largest:.1e} at most.")
    context += [*coverage(alignment), *(parting := first_other_bits(alignment)[0])]
    context += _bits(alignment) if len(parting) < 2 else []  # the calls may place it more finely
    bits = {x.has_same_bits for x in alignment.rulings} | {x.has_same_bits for x in layers}
    if bits == {True}:
        how = "every output is bit-identical"
    else:
        how = "they differ only by rounding" if False in bits else "none differs beyond rounding"
    if calls := beyond_rounding(alignment):
        lead = f"No weight or operand is at fault, but {counted(len(calls), 'call')} differ"
        conclusion = [f"{lead}{'s' * (len(calls) == 1)} by more than rounding."]
    elif not not_compared(alignment):
        conclusion = [f"The traces agree: {how}." + " Only matmuls were compared." * (not layers)]
    else:
        scope = "So do the layers" if layers else "Only matmuls were compared"
        conclusion = ["The matched calls agree.", f"{scope}, and {how}."]
    is_coarse = False
    if bits != {True}:
        sentence, is_coarse = _sensitivity(alignment, layers)
        (conclusion if is_coarse else context).append(sentence + _of_gradients(layers))
    return conclusion, context, "warn" if calls or is_coarse or not_compared(alignment) else "good"


def _sensitivity(alignment: Alignment, layers: list[LayerRow]) -> tuple[str, bool]:
    """How small a fault would have shown, and whether that is coarse."""
    rooms = [
        (x.allowed, layer_names(x))
        for x in layers
        if x.value.format and not x.value.backward and x.value.role != "weight"
    ]
    rooms = rooms or [(x.allowed, places(x)) for x in alignment.rulings] or [(0.0, "")]
    typical, (most, place) = median(room for room, _ in rooms), max(rooms)
    if most <= _COARSE:
        return f"A fault of {typical:.0e} would show in most outputs, and {most:.0e} in all.", False
    formats = [x for call in (*alignment.a.calls, *alignment.b.calls) for x in call.formats]
    is_narrow = any(x.precision < FORMATS["fp32"].precision for x in formats)
    return (
        f"At {place}, rounding could account for a difference of {min(most, math.sqrt(2)):.0%}, "
        f"and so hide a fault. In most outputs, {typical:.0e} would show."
        + " Trace both in fp32."
        * is_narrow
    ), True


def _of_gradients(layers: list[LayerRow]) -> str:
    rooms = [x.allowed for x in layers if x.value.role == "gradient"]
    if not rooms:
        return ""
    if (room := median(rooms)) <= _COARSE:
        return f" In most gradients, {room:.0e} would."
    return f" In most gradients, rounding could hide {min(room, math.sqrt(2)):.0%}."


def not_compared(alignment: Alignment) -> str:
    """The sentence that ends the first line, if anything was left out."""
    extra = sum(each.outcome == "extra" for each in alignment.unmatched)
    unrecorded = alignment.a.unrecorded + alignment.b.unrecorded
    children = sum(count for reason, count in unrecorded.items() if reason.startswith(CHILD))
    counts = {
        "{} unrecorded": unrecorded.total() - children,
        "{} unmatched": len(alignment.unmatched) - extra + alignment.lone_attentions,
        "extra rows in {}": extra,
    }
    said = [text.format(counted(count, "call")) for text, count in counts.items() if count]
    if children:
        said.append(f"{children:,} child process{'es' * (children > 1)}")
    if noisy := len({x.pairing.a.layer for x in alignment.rulings if x.what == NOISY}):
        said.append(f"{noisy:,} bias{'es' * (noisy > 1)} trained on rounding noise")
    lone = sum(x.outcome == "uncompared" for x in alignment.followed.rows)
    if tensors := lone + alignment.followed.unread:
        said.append(f"{counted(tensors, 'tensor')} of layers")
    return f"Not compared: {listed(said)}." if said else ""


def beyond_rounding(alignment: Alignment) -> list[Ruling]:
    return [x for x in alignment.rulings if x.origin == "call" and not x.is_rounding]


def places(ruling: Ruling) -> str:
    a, b = ruling.pairing.a, ruling.pairing.b
    return f"trace A's {place_of(a.number, a.layer)}, trace B's {place_of(b.number, b.layer)}"


def _bits(alignment: Alignment) -> Iterator[str]:
    rulings = alignment.rulings
    before = list(takewhile(lambda each: each.has_same_bits is not False, rulings))
    unknown = sum(each.has_same_bits is None for each in before)
    if len(before) < len(rulings):
        first, whose = rulings[len(before)], "matmuls' bits" if alignment.followed.rows else "bits"
        yield f"The {whose} {'differ' if unknown else 'first part'} at {places(first)}."
        operands = {first.pairing.has_same_bits(role) for role in first.pairing.operands}
        if False in operands:
            yield "That call's operands differ already."
        elif operands == {True}:
            yield "That call's operands are still identical."
    if unknown:
        traces = zip(SIDES, (alignment.a, alignment.b), strict=True)
        older = [side for side, trace in traces if not trace.has_line_hashes]
        why = "the two sides order, split or finish their sums in other ways"
        if older:
            why = f"an older parity wrote {listed(older)}, with fewer hashes. Trace again"
        pairs = counted(unknown, "earlier pair" if len(before) < len(rulings) else "pair")
        yield f"The bits of {pairs} could not be compared: {why}."


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _said(what: str, hint: str) -> list[str]:
    return [_sentence(what), *([f"Hint: {hint}."] if hint else [])]


def _where(row: Row) -> list[str]:
    found: Sequence[Call | Value | None]
    if isinstance(row, Unmatched):
        found = (None, row.call) if row.side else (row.call, None)
    else:
        found = (row.a, row.b) if isinstance(row, LayerRow) else (row.pairing.a, row.pairing.b)
    sides = {side: x for side, x in zip(SIDES, found, strict=True) if x}
    lines = [
        f"  {side}: {place_of(x.number, x.layer) if isinstance(x, Call) else layer_name(x)}"
        for side, x in sides.items()
    ]
    last = max(sides.values(), key=lambda x: x.step)
    return [*lines, f"  step {last.step}, {last.phase}"]


def _describe(alignment: Alignment, first: Ruling) -> list[str]:
    lines = [*_where(first), *_said(first.what, first.hint)]
    if first.origin == "arguments":
        lines.append("No later call shows that the other side makes up for it.")
    if first.origin == "between":
        place = first.pairing.b.place
        before = alignment.b.calls[place - 1] if place else None
        since = f"since {place_of(before.number, before.layer)}" if before else "before that call"
        sides = (first.pairing.a, alignment.a.calls), (first.pairing.b, alignment.b.calls)
        follows_loss = any(x.backward and not calls[x.place - 1].backward for x, calls in sides)
        what = "the loss, and all else that" if follows_loss else "what"
        lines.append(f"Look at {what} trace B computes {since}.")
        pairings = (each.pairing for each in alignment.rulings)
        last = next((each for each in pairings if each.b.place == place - 1), None)
        if last and last.is_parameter("c") and "c" not in last.b.tensors:
            lines.append("That call adds a bias in trace A, and none in trace B.")
    return lines


def _describe_unmatched(first: Unmatched, failing: list[Row]) -> list[str]:
    lines = [*_where(first), _sentence(first.why)]
    if more := sum(isinstance(x, Unmatched) and x.side == first.side for x in failing[1:]):
        lines.append(_sentence(f"{SIDES[1 - first.side]} lacks {counted(more, 'more call')}"))
    return lines


def _describe_doubt(doubts: list[Row]) -> list[str]:
    if isinstance(first := doubts[0], Unmatched):
        return [*_where(first), _sentence(f"it has no partner, but {first.why}")]
    lines = [*_where(first), _sentence(first.what)]
    advice = "To decide, give both programs' final outputs to parity.mark(name, tensor)."
    if isinstance(first, Ruling) and first.argument and first.argument.lacks_bias:
        lines.append("Hint: the other layer has no parameter that it could add.")
    return [*lines, advice]
