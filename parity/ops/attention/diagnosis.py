"""The faults that would give one row of a failed probe: which keys counted, and how often."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from parity.core.labels import Detail, Label
from parity.ops.attention.block import HEADS, QUERIES, SAMPLES, Block, result_of
from parity.ops.attention.probe import answer

_LOST = Detail(Label.LOST_KEYS, "the probe's result lacks {}, at least")
_REPEATED = Detail(Label.REPEATED_KEYS, "the probe's result counts {} twice, at least")
_LEAKED = Detail(Label.LEAKED_KEYS, "the mask let {} through in the probe, at least")
_PADDING = Detail(Label.PADDING_KEY, "a key of zeros counts in the probe, beyond the last one")
_LOW = "queries whose scores are all far below zero"
_LOW_NOT_FINITE = Detail(Label.NOT_FINITE, f"the probe's result is not finite, only for {_LOW}")
_LOW_ZEROS = Detail(Label.LOW_SCORES, f"{_LOW} get zeros, as if the running maximum started at 0")
_OTHER_HEAD = Detail(Label.WRONG_HEAD, "the probe's queries met the K and V of another head")
_OTHER_SAMPLE = Detail(Label.WRONG_HEAD, "the probe's queries met the K and V of another batch")
_TIED = 1.0  # scores that are nearer count as equal
_MOST_SUSPECTS, _MOST_PADDING = 128, 255  # keys
_MOST_SCORES = 2**22  # that are tried at once


def causes(whole: Block, row: int, values: Tensor) -> dict[Detail, list[int]]:
    """A key's gradient mixes all queries, so only the output and dQ get a cause."""
    if whole.by_keys:
        return {}
    case = whole.case
    sample, head, query = row // case.m // case.heads, row // case.m % case.heads, row % case.m
    block = whole
    for axis, index in ((SAMPLES, sample), (HEADS, head // case.group), (QUERIES, query)):
        block = block.select(axis, slice(index, index + 1))
    within = head % case.group
    right, limit = answer(block)
    limit = limit.expand_as(right)[0, within, 0]
    given = {role: block.folded(role, torch.float32) for role in case.factors}
    unmasked = given["q"].bmm(given["k"].mT) * case.factor
    scores = block.masked(unmasked.clone())[0, within]
    mask, unmasked = scores - unmasked[0, within], unmasked[0, within]
    given |= {role: given[role][:, within, None] for role in "qg" if role in given}

    def gives_values(scores: Tensor, given: dict[str, Tensor]) -> Tensor:
        """Whether each row of these scores does. Columns past the keys are keys of zeros."""
        weights = scores.view(1, -1, scores.shape[-1]).softmax(-1).nan_to_num(0)[..., : case.n]
        return ((result_of(case, weights, given) - values).abs() <= limit).all(-1)[0]

    is_low = scores.max() < -_TIED
    if not values.isfinite().all():
        return {_LOW_NOT_FINITE: []} if is_low else {}
    found: dict[Detail, list[int]] = {}
    if is_low and (values.abs() <= limit).all():
        found[_LOW_ZEROS] = []  # a padding key gives these too, but shows in other rows as well
    counts = torch.arange(1, _MOST_PADDING + 1, device=scores.device)[:, None]
    if gives_values(torch.cat([scores.expand(len(counts), -1), counts.log()], 1), given).any():
        found[_PADDING] = []
    for detail, changed, other in _other_scores(scores, unmasked):
        if len(fitting := changed[gives_values(other, given)]):
            keys = fitting.all(0).nonzero().flatten().tolist()  # only those that all share
            found[detail] = sorted({*keys} & {*found.get(detail, keys)})
    others = [(_OTHER_HEAD, sample, each) for each in range(case.kv_heads)]
    others += [(_OTHER_SAMPLE, each, head // case.group) for each in range(case.samples)]
    for detail, *place in others if not found else ():
        k, v = (each[place[0], place[1], None].float() for each in (whole.k, whole.v))
        if gives_values(given["q"].bmm(k.mT) * case.factor + mask, given | {"k": k, "v": v}).any():
            return {detail: []}
    return found


def _other_scores(scores: Tensor, unmasked: Tensor) -> Iterator[tuple[Detail, Tensor, Tensor]]:
    """With one key changed, and then with all from that key on, or up to it.

    Each row of scores comes after a mask of the keys that it changes.
    """
    keys, floor = torch.arange(len(scores), device=scores.device), scores.max() - _TIED
    best, decoys = scores > floor, (unmasked > floor) & (scores < unmasked)
    half = max(min(_MOST_SUSPECTS, _MOST_SCORES // len(scores)) // 2, 1)
    for reach in (torch.eq, torch.ge, torch.le):
        for detail, suspects, changed in (
            (_LEAKED, decoys, unmasked),  # it wins a tie: the others would not have needed a mask
            (_LOST, best, scores - math.inf),
            (_REPEATED, best, scores + math.log(2)),
        ):
            if len(listed := keys[suspects]):
                chosen = reach(keys, torch.cat([listed[:half], listed[-half:]]).unique()[:, None])
                yield detail, chosen & suspects, changed.where(chosen, scores)
