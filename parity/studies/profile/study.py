"""Records a list of cases into a profile's file, or checks a profile again with today's twin."""

import itertools
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import msgspec
import torch

from parity.audit.loop import Track
from parity.backends.recorded import this_source
from parity.backends.target import why_no_gpu
from parity.core.arch import ARCHS, LARGE_WORKSPACE, SMALL_WORKSPACE
from parity.core.case import Case
from parity.core.errors import InputError, Interrupted, SetupError
from parity.core.formats import BF16
from parity.cublas.profile import (
    Choice,
    Profile,
    encode_profile,
    read_profile,
    recorded_as,
)
from parity.ops import parse_case
from parity.ops.matmul.case import Matmul, is_plain_matmul
from parity.store.files import replace_file, writing
from parity.studies.compare import compare_cases, read_cases
from parity.studies.profile.checks import check_hash
from parity.studies.profile.processes import real_choices
from parity.sweep import load_config, shipped_configs
from parity.sweep.model import shipped_models

# The hidden, head and MLP widths that open models most often have.
WIDTHS = (
    *(128, 256, 512, 768, 896, 1024, 1536, 2048, 2304, 2560, 3072),
    *(3584, 4096, 5120, 6144, 7168, 8192, 11008, 12288, 14336, 18432, 28672),
)
TOKENS = tuple(2**power for power in range(17))
_SAVE_SECONDS = 30


def standard_cases() -> list[Case]:
    """What the shipped profiles hold: the configs of healthy cases, `compare`'s, and layers."""
    paths = [path for name, path in shipped_configs().items() if name != "faults"]
    cases = [case for path in paths for case in load_config(path).cases]
    cases += compare_cases((), (), None)
    return [case for case in (*cases, *grid_cases(), *model_cases()) if is_plain_matmul(case)]


def grid_cases() -> Iterator[Case]:
    """A bf16 linear layer with no bias, and its two gradients, at the usual widths."""
    for tokens, fan_in, fan_out in itertools.product(TOKENS, WIDTHS, WIDTHS):
        yield Matmul(tokens, fan_out, fan_in, BF16, BF16, layout="nt")
        yield Matmul(tokens, fan_out, fan_in, BF16, BF16, layout="nn")
        yield Matmul(fan_out, fan_in, tokens, BF16, BF16, layout="tn")


def model_cases() -> list[Case]:
    """What `compare` asks about each shipped model, in its own format and in bf16."""
    cases: list[Case] = []
    for name in shipped_models():
        cases += (own := read_cases(name).cases)
        cases += read_cases(name, [BF16]).cases if own[0].dtype != BF16 else ()
    return list(dict.fromkeys(cases))


def record_profile(cases: Iterable[Case], out: Path, track: Track = iter) -> tuple[Profile, int]:
    """Adds the cases that `out` lacks. Also gives the count of those that did not fit in memory."""
    if not (cases := [case for case in cases if is_plain_matmul(case)]):
        raise InputError(
            "none of these cases can be recorded. A profile holds fp64, fp32, fp16 and bf16 "
            "products, with no scales, groups or activation."
        )
    if not torch.cuda.is_available():
        raise SetupError(f"a profile is recorded on the GPU that it speaks for. {why_no_gpu()}")
    profile = _open(out)
    new = [
        case for case in dict.fromkeys(map(recorded_as, cases)) if case.name not in profile.cases
    ]
    new.sort(key=lambda case: case.cost)  # so that a recording that is stopped has kept the most
    _save(profile, out)
    saved_at = time.monotonic()
    try:
        with closing(real_choices(new, profile)) as finished:
            for _, (name, choices) in zip(track(new), finished, strict=True):
                if choices:
                    profile.cases[name] = choices
                if time.monotonic() - saved_at > _SAVE_SECONDS:  # the job may be killed
                    _save(profile, out)
                    saved_at = time.monotonic()
    except KeyboardInterrupt:
        raise Interrupted(
            f"stopped. {out} keeps what was done; the same command goes on."
        ) from None
    except RuntimeError as error:
        why = str(error).partition("\n")[0].rstrip(".")
        raise SetupError(f"the recording failed: {why}. {out} keeps what was done.") from None
    finally:
        _save(profile, out)
    return profile, sum(case.name not in profile.cases for case in new)


def recheck_profile(old: Profile, out: Path, track: Track = iter) -> Profile:
    """Gives today's twin the choices that were not reproduced. It needs no GPU."""

    def again(case: Case, choice: Choice) -> Choice:
        if choice.check.plan or not choice.check.sample_hash:
            return choice
        check = check_hash(case, choice.observed(case), choice.check.sample_hash, old.arch)
        return msgspec.structs.replace(choice, check=check) if check.plan else choice

    missed = [name for name, each in old.cases.items() if not all(x.check.plan for x in each)]
    new = replace(old, cases=dict(old.cases))
    for case in track([parse_case(name) for name in missed]):
        new.cases[case.name] = tuple(again(case, choice) for choice in old.cases[case.name])
    _save(new, out)
    return new


def _open(out: Path) -> Profile:
    if (source := this_source()).arch not in ARCHS:
        raise SetupError(
            f"a profile needs a row for {source.arch} in parity/core/arch.py. Add one."
        )
    if not os.path.lexists(out):
        return Profile(source, (SMALL_WORKSPACE, LARGE_WORKSPACE))
    profile = read_profile(out.absolute())
    if not profile.source.is_like(source):
        raise InputError(
            f"{out} was recorded on {profile.source}, and this is {source}. Choose another --out."
        )
    return profile


def _save(profile: Profile, out: Path) -> None:
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        replace_file(out, encode_profile(profile, out))
