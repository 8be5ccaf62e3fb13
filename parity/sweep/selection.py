"""Narrows a config to what the command line asks for."""

import fnmatch
import hashlib
import heapq
import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from parity.core.case import Case
from parity.core.config import ATTENTION_BACKENDS, DEFAULT_BACKENDS, BackendSpec, Config
from parity.core.errors import InputError, bad_choice
from parity.sweep.functions import name_of, parse_function


def with_backends(config: Config, names: Sequence[str] | None = None) -> Config:
    """Keeps these backends, and spells out the pairs among them."""
    if names is not None:
        known = {spec.name: spec for spec in (*DEFAULT_BACKENDS, *config.backends)}
        known |= {spec.name: spec for spec in ATTENTION_BACKENDS if spec.name not in known}
        for name in names:
            if name not in known:
                raise InputError(f"--backends: {bad_choice('backend', name, known)}")
        named = tuple(dict.fromkeys(names))
        config = replace(config, backends=tuple(known[name] for name in named), named=named)
    kept = [spec.name for spec in config.backends]
    pairs = tuple(pair for pair in config.pairs or () if set(pair) <= set(kept))
    if not pairs and config.pairs != ():
        pairs = tuple(itertools.combinations(kept, 2))
    return replace(config, pairs=pairs)


def with_functions(config: Config, functions: Sequence[str], names: Sequence[str] | None) -> Config:
    """Adds a backend for each function. Unless others are named, the default ones are dropped."""
    specs = [
        BackendSpec(name_of(text), "python", function=parse_function(text, Path()))
        for text in functions
    ]
    own = [spec.name for spec in specs]
    kept = [spec.name for spec in config.backends]
    if specs and config.backends is DEFAULT_BACKENDS:
        kept = []
    kept = [name for name in (kept if names is None else names) if names is None or name not in own]
    if len({*own, *kept}) < len(own) + len(set(kept)):
        raise InputError("--function: two backends would have one name. Rename a function.")
    config = replace(config, backends=(*config.backends, *specs))
    return replace(with_backends(config, [*own, *kept]), named=tuple(names or ()))


def with_only(config: Config, pattern: str | None) -> Config:
    if pattern is None:
        return config
    named = {case.name: case for case in config.cases}
    return replace(config, cases=tuple(named[name] for name in matching(pattern, list(named))))


def matching(pattern: str, names: Sequence[str]) -> list[str]:
    if found := fnmatch.filter(names, pattern):
        return found
    example = f" Names look like {names[0]}, so try a glob like '*/bf16/*'." if names else ""
    raise InputError(f"no case matches {pattern!r}.{example}")


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard {text}: write I/N with I from 1 to N, such as 1/4.")
    return int(match[1]), int(match[2])


def shard_positions(cases: Sequence[Case], index: int, count: int) -> Sequence[int]:
    """The costliest case goes to the lightest shard, so every machine makes the same split."""
    if count == 1:
        return range(len(cases))
    loads, mine = [(0, shard) for shard in range(1, count + 1)], []
    for negative_cost, position in sorted((-case.cost, i) for i, case in enumerate(cases)):
        load, shard = loads[0]
        heapq.heapreplace(loads, (load - negative_cost, shard))
        if shard == index:
            mine.append(position)
    return sorted(mine)


def digest(config: Config) -> str:
    """Of the names, one on each line."""
    hashed = hashlib.blake2b(digest_size=8)
    for position, case in enumerate(config.cases):
        hashed.update((("\n" if position else "") + case.spell_name()).encode())
    return hashed.hexdigest()
