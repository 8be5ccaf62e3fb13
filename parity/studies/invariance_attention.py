"""Do a token's bits depend on its batch, on masked keys after it, or on prefill against decode?"""

from dataclasses import replace

import torch

from parity.audit.auditor import auditing
from parity.audit.budget import past_memory
from parity.backends import Job, Outcome, Target
from parity.core.config import Config
from parity.core.errors import InputError
from parity.numerics.operands import Operands, make_operands
from parity.ops.attention.case import Attention
from parity.studies.invariance import Invariance, Reading, Track, reading_of

# The token is the last of N. Each call, and what its M counts.
CALLS = {
    "decode": "samples",
    "batched prefill": "samples",
    "prefill": "tokens",  # causal, so those after it are masked
    "masked cache": "keys",  # a decode, with a mask over the unused keys
}
_SAMPLES = {"cpu": (1, 2, 4, 8), "cuda": (1, 2, 4, 16, 64)}


def study_attention(config: Config, target: Target, track: Track) -> Invariance:
    """The config has one case, which gives the keys, the heads, their width and the format."""
    (case,) = config.cases
    assert isinstance(case, Attention)
    samples, lengths = _SAMPLES[target.device], (case.n, case.n + 1, case.n + 100, 2 * case.n + 200)
    calls = [("decode", m) for m in samples] + [("batched prefill", m) for m in samples[:3]]
    calls += [(call, m) for call in ("prefill", "masked cache") for m in lengths]
    for call, m in calls:
        made = _case_of(case, call, m)
        made.check_size()
        if why := past_memory(made, len(config.backends), target.memory_budget()):
            raise InputError(f"{made.name} is {why}. Lower --n or --k.")
    sequence = make_operands(replace(case, m=lengths[-1], n=lengths[-1]), 0, target.device)
    readings: list[Reading] = []
    with auditing(config, target) as auditor:
        for call, m in (calls[index] for index in track(range(len(calls)))):
            job = _job(_case_of(case, call, m), sequence, case.n)
            first, again = (
                {
                    name: _token(x, job.case.batch, case.n)
                    for name, x in auditor.pool.compute(job).items()
                }
                for _ in range(2)
            )
            readings += [reading_of(name, call, m, first[name], again[name]) for name in first]
        fidelities = {name: each.info["fidelity"] for name, each in auditor.pool.backends.items()}
    return Invariance(case, target, fidelities, readings, {}, config.asked_about, "decode")


def _case_of(case: Attention, call: str, m: int) -> Attention:
    if call == "prefill":
        return replace(case, m=m, n=m, mask="causal")
    if call == "batched prefill":
        return replace(case, samples=m, m=case.n, mask="causal")
    return replace(case, samples=m) if call == "decode" else replace(case, n=m, mask="padding")


def _job(case: Attention, sequence: Operands, length: int) -> Job:
    """Every sample is the same sequence."""
    queries = slice(length - 1, length) if case.m == 1 else slice(case.m)
    values = {
        role: x[:, :, queries if role == "q" else slice(case.n)] for role, x in sequence.items()
    }
    values["mask"] = (torch.arange(case.n, device=values["q"].device) < length).to(torch.int8)
    return Job.of(case, {role: values[role].expand(x.shape) for role, x in case.roles.items()})


def _token(outcome: Outcome, batch: tuple[int, ...], length: int) -> Outcome:
    """With one matrix, whose rows are the token's heads in each sample."""
    if outcome.output is None:
        return outcome
    token = outcome.output[:, min(length, outcome.output.shape[1]) - 1]
    return replace(outcome, output=token.reshape(1, batch[0], -1).clone())
