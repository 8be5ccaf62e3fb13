"""What the backends gave for one case, judged and compared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from parity.audit.probing import Probed
from parity.backends import Job, Outcome, Partial, Pool
from parity.core.case import Case
from parity.core.labels import NO_DETAIL, NOTHING_JUDGED, Detail, Label
from parity.core.rows import Metrics, Pair, Result
from parity.numerics.metrics import measure, tensor_hash
from parity.verdict.decision import Judgement
from parity.verdict.problems import judge

Rows = tuple[list[Result], list[Pair]]
Outcomes = dict[str, Outcome]
Pairs = Sequence[tuple[str, str]]


@torch.inference_mode()  # each of the many small steps then starts sooner
def make_rows(
    pool: Pool, job: Job | Partial, outcomes: Outcomes, probes: Mapping[str, Probed], pairs: Pairs
) -> Rows:
    if isinstance(job, Partial):
        prefix, inputs = "partial:", [job.product.a, job.product.b]
    else:
        prefix, inputs = "", list(job.buffers.values())
    input_hash = prefix + tensor_hash(*inputs)
    outputs = {name: each.output for name, each in outcomes.items() if each.output is not None}
    hashes = {name: prefix + tensor_hash(output) for name, output in outputs.items()}
    distinct = {hashes[name]: output for name, output in outputs.items()}
    # Backends that gave the same bits, and fared alike in the probe, are judged once.
    keys = {name: (hashes[name], name in probes and probes[name].passed) for name in outputs}
    asked = list(dict.fromkeys(keys.values()))
    tensors, passed = [distinct[each] for each, _ in asked], [each for _, each in asked]
    judgements = dict(zip(asked, judge(job.problem, tensors, passed) if asked else [], strict=True))

    results = {}
    for name, outcome in outcomes.items():
        row = _row(pool, job.case, name, outcome, input_hash, job.product.k if outcome.plans else 0)
        if name in outputs and name not in probes and _is_empty(judgements[keys[name]]):
            why = Detail(NOTHING_JUDGED, judgements[keys[name]].detail.text)
            row = row if outcome.defect else replace(row, status="skipped", detail=why)
        elif name in outputs:
            row = _judged(row, judgements[keys[name]], hashes[name], job)
            if name in probes and not outcome.defect:
                row = _with_probe(_with_fractions(row, job, probes[name].fraction), probes[name])
        results[name] = row

    @cache
    def distance(a_hash: str, b_hash: str) -> Metrics:
        return measure(distinct[a_hash], distinct[b_hash], against_reference=False)

    return list(results.values()), [_pair(results[a], results[b], distance) for a, b in pairs]


def _is_empty(judgement: Judgement) -> bool:
    return judgement.detail.label == Label.PARTLY_JUDGED and not judgement.metrics.compared


def rows_without_output(pool: Pool, case: Case, outcome: Outcome, pairs: Pairs) -> Rows:
    results = [_row(pool, case, name, outcome, "", 0) for name in pool.backends]
    return results, [Pair(case, a, b, "not_compared") for a, b in pairs]


def _row(pool: Pool, case: Case, name: str, outcome: Outcome, input_hash: str, k: int) -> Result:
    info, seen = pool.backends[name].info, outcome.observed
    counts = {plan.splits(k) for plan in outcome.plans}
    return Result(
        case,
        name,
        outcome.status,
        pool.target.device,
        info["fidelity"],
        verdict="wrong" if outcome.defect else "",
        detail=outcome.defect or outcome.detail,
        workspace_bytes=info["settings"].get("workspace"),
        splits=seen.splits if seen else counts.pop() if len(counts) == 1 else None,
        plan=" | ".join(map(str, outcome.plans)),
        algorithm=outcome.kernel or (seen.algorithm if seen else ""),
        tile=seen.tile if seen else "",
        merge=seen.merge if seen else "",
        compute_type=seen.compute_type if seen else "",
        workspace_used=seen.workspace_used if seen else None,
        input_hash=input_hash if outcome.status != "skipped" else "",
    )


def _judged(row: Result, judgement: Judgement, output_hash: str, job: Job | Partial) -> Result:
    worst_index = ""
    if (flat := judgement.worst) is not None:
        flat = job.index_in_whole(flat) if isinstance(job, Partial) else flat
        worst_index = str([int(i) for i in np.unravel_index(flat, row.case.result_shape)])
    return replace(
        row,
        verdict=row.verdict or judgement.verdict,
        detail=row.detail or judgement.detail,
        metrics=judgement.metrics,
        effective_bits=judgement.effective_bits,
        worst_index=worst_index,
        worst_value=judgement.worst_value,
        worst_exact=judgement.worst_exact,
        output_hash=output_hash,
        evidence=judgement.evidence,
        region=judgement.place.region,
        error_map=judgement.place.error_map,
    )


def _with_fractions(row: Result, job: Job | Partial, fraction: float) -> Result:
    """Narrow sums of the probe's terms are whole, so they are not what moved its answers."""
    if not fraction or row.detail.label != Label.NARROW_SUMS:
        return row
    # A transform in 16 bits can leave fractions, and so can the root of alpha.
    if job.product.is_convolution or job.product.alpha not in (0, 1):
        return row
    text = f"the probe's exact sums are off by up to {fraction:.2g}, which narrow sums cannot cause"
    return replace(row, verdict="wrong", detail=Detail(Label.LARGE_ERRORS, text), evidence="probed")


def _with_probe(row: Result, probed: Probed) -> Result:
    if not probed.defect:
        return replace(row, evidence="probed") if probed.passed else row
    # The row is wrong. It keeps its own label only if the probe has no more exact one.
    if row.verdict == "wrong" and probed.defect.label == Label.LARGE_ERRORS:
        detail = Detail(row.detail.label, f"{row.detail.text}; {probed.defect.text}")
        return replace(row, detail=detail, evidence="probed")
    region, error_map = probed.place if probed.place.region else (row.region, row.error_map)
    wrong = replace(row, verdict="wrong", detail=probed.defect, evidence="probed")
    return replace(wrong, region=region, error_map=error_map)


def _pair(a: Result, b: Result, distance: Callable[[str, str], Metrics]) -> Pair:
    who = a.case, a.backend, b.backend
    if a.status != "ok" or b.status != "ok":
        return Pair(*who, "not_compared")
    if not (a.output_hash and b.output_hash):
        return Pair(*who, "different", Detail("another shape or format"))
    if a.output_hash == b.output_hash and a.metrics and a.metrics.all_finite:
        count = a.metrics.compared
        return Pair(*who, "identical", metrics=Metrics(count, 0, 0, 0, 0, 0.0, 0.0, str(count)))
    metrics = distance(a.output_hash, b.output_hash)
    if metrics.mismatched:
        return Pair(*who, "different", _observed_cause(a, b), metrics)
    return Pair(*who, "identical", metrics=metrics)


def _observed_cause(a: Result, b: Result) -> Detail:
    """The first thing that the two rows record differently. `parity explain` tests it."""
    logged = bool(a.algorithm and b.algorithm)
    # Those that change the most bits come first.
    candidates = {
        "compute type": (a.compute_type, b.compute_type),
        "merge format": (a.merge, b.merge),
        "slices of K": (a.splits, b.splits),
        "algorithm": (a.algorithm, b.algorithm),
        "tile": (a.tile, b.tile),
        "workspace used": (a.workspace_used, b.workspace_used) if logged else (None, None),
        "plan": (a.plan, b.plan),
    }
    for label, (left, right) in candidates.items():
        if left != right and not {left, right} & {None, ""}:
            return Detail(label, f"{left} for {a.backend}, {right} for {b.backend}")
    return NO_DETAIL
