"""The parts of a config that name backends: `backends`, `pairs` and `known`."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from parity.core.choices import TRANSPOSES
from parity.core.config import (
    ATTENTION_KERNELS,
    BLAS_LIBRARIES,
    KNOWN_FINDINGS,
    LIBRARIES,
    BackendSpec,
    Known,
)
from parity.core.errors import InputError, bad_choice
from parity.core.kinds import KINDS, BackendKind
from parity.core.labels import Label
from parity.core.plan import (
    FOLDS,
    MERGES,
    MOST_LANES,
    MOST_LANES_PER_TERM,
    SCALINGS,
    TF32_ROUNDINGS,
    Plan,
)
from parity.core.rows import DEVICES
from parity.core.sizes import parse_size
from parity.core.values import (
    choice,
    parse_count,
    parse_glob,
    parse_name,
    parse_positive,
    parse_switch,
    plain_characters,
)
from parity.cublas.profile import find_profile
from parity.sweep.files import locate
from parity.sweep.functions import parse_function
from parity.sweep.node import Node

MAX_BACKENDS, MAX_THREADS = 256, 4096
_parse_kind = choice("backend kind", KINDS)
_PLAN: dict[str, Callable[[str], Any]] = {
    "width": parse_count,
    "dealt": parse_count,
    "merge": choice("merge", MERGES),
    "lead": parse_count,
    "half_step": parse_switch,
    "tf32": choice("TF32 rounding", TF32_ROUNDINGS),
    "lanes": parse_count,
    "run": parse_positive,
    "chunk": parse_count,
    "fold": choice("fold", FOLDS),
    "promote": parse_count,
    "scaling": choice("scaling", SCALINGS),
}


def read_backends(node: Node, folder: Path) -> tuple[BackendSpec, ...]:
    if isinstance(node.value, dict) and node.value:
        if len(node.value) > MAX_BACKENDS:
            raise node.error(f"this is past the limit of {MAX_BACKENDS} backends. Split it.")
        return tuple(_backend(name, each, folder) for name, each in node.entries().items())
    backends: dict[str, BackendSpec] = {}
    for item in node.items():
        if isinstance(item.value, dict):
            raise item.error("a list holds plain kinds. For settings, drop the dashes.")
        if (kind := item.read(_parse_kind)) in backends:
            raise item.error(f"{kind} is repeated. Name each one, like `second: {{kind: {kind}}}`.")
        backends[kind] = _backend(kind, Node(None, item.place, item.path), folder)
    return tuple(backends.values())


def read_pairs(node: Node, names: Collection[str]) -> tuple[tuple[str, str], ...]:
    items = node.items(allow_empty=True)
    if items and all(isinstance(item.value, str) for item in items):
        items = [node]  # one pair needs no outer list
    pairs: dict[frozenset[str], tuple[str, str]] = {}
    for item in items:
        pair = _pair(item, names)
        pairs.setdefault(frozenset(pair), pair)
    return tuple(pairs.values())


def read_known(node: Node, names: Collection[str]) -> tuple[Known, ...]:
    return tuple(_known(item, names) for item in node.items(allow_empty=True))


def _backend(name: str, node: Node, folder: Path) -> BackendSpec:
    with node.blamed():
        parse_name(name)
    given = node.entries()
    if "kind" in given:
        kind = given.pop("kind").read(_parse_kind)
    elif "function" in given:
        kind = "python"
    elif (kind := name.lower()) not in KINDS:
        raise node.error(f"{bad_choice('backend', name, KINDS)} Or keep the name and add `kind`.")
    for key, setting in given.items():
        owners = [other.name for other in KINDS.values() if key in other.settings]
        if owners and kind not in owners:
            raise setting.error(
                f"this is a setting of {' and '.join(owners)} backends, not of {kind}. "
                f"Remove it, or use one of: {', '.join(KINDS[kind].settings)}."
            )
    node.fields(("kind", *KINDS[kind].settings), KINDS[kind].required)
    settings = {key: _setting(key, each, KINDS[kind], folder) for key, each in given.items()}
    return BackendSpec(name, kind, **settings)


def _setting(key: str, node: Node, kind: BackendKind, folder: Path) -> Any:
    if key == "plan":
        plan = Plan(**{name: each.read(_PLAN[name]) for name, each in node.fields(_PLAN).items()})
        if not plan.is_within_limits:
            raise node.error(
                f"a count is too large. Keep under 2^40, and to {MOST_LANES} lanes, "
                f"or {MOST_LANES_PER_TERM} for each unit of `width`."
            )
        return plan
    if key in ("env", "flags"):
        return _variables(node, prefix="FLAGS_" if key == "flags" else "")
    parsers: dict[str, Callable[[str], Any]] = {
        "workspace": parse_size if kind.follows_plans else _whole_kib,
        "lt_workspace": _whole_kib,
        "tf32": parse_switch,
        "reduced_reduction": parse_switch,
        "blas": choice("BLAS library", BLAS_LIBRARIES),
        "attention": choice("attention kernel", ("auto", *ATTENTION_KERNELS)),
        "transpose": partial(_transpose, kind=kind),
        "threads": _threads,
        "python": partial(_interpreter, folder=folder),
        "function": partial(parse_function, folder=folder),
        "arrays": choice("array library", ("torch", "numpy")),
        "profile": partial(find_profile, folder=folder),
    }
    return node.read(parsers[key])


def _threads(text: str) -> int:
    if (count := parse_positive(text)) > MAX_THREADS:
        raise InputError(f"this is past the limit of {MAX_THREADS:,} threads. Lower it.")
    return count


def _whole_kib(text: str) -> int:
    if (size := parse_size(text)) % 1024:
        raise InputError(
            f"cuBLAS takes whole KiB, and this is {size} bytes. "
            f"Write {size // 1024 + 1}KiB, or another size with its unit."
        )
    return size


def _transpose(text: str, kind: BackendKind) -> str:
    way = choice("transpose", TRANSPOSES)(text)
    if way == "flag" and not kind.has_transpose_flags:
        raise InputError("only Paddle's matmul takes a transpose flag. Use view or copy.")
    return way


def _variables(node: Node, prefix: str) -> dict[str, str]:
    variables: dict[str, str] = {}
    for key, each in node.entries().items():
        name = prefix + key.removeprefix(prefix)
        if name == prefix or "=" in name or not name.isprintable() or "\0" in each.text():
            raise each.error("this cannot be an environment variable. Write `NAME: value`.")
        if name in variables:
            raise each.error(f"{name} is repeated. Keep one.")
        variables[name] = each.text()
    return variables


def _interpreter(text: str, folder: Path) -> str:
    is_command = Path(parse_name(text)).name == text and not text.startswith("~")
    return text if is_command else str(locate(text, folder).absolute())


def _backend_name(node: Node, names: Collection[str]) -> str:
    if node.text() not in names:
        raise node.error(bad_choice("backend", node.text(), names))
    return node.text()


def _pair(node: Node, names: Collection[str]) -> tuple[str, str]:
    sides = [_backend_name(item, names) for item in node.items()]
    if len(sides) != 2 or sides[0] == sides[1]:
        raise node.error("a pair is two different backends. Write it like [torch, paddle].")
    return sides[0], sides[1]


def _known(node: Node, names: Collection[str]) -> Known:
    keys = "case", "backend", "pair", "finding", "label", "device", *LIBRARIES, "reason"
    given = node.fields(keys, required=("case", "reason"))
    if ("backend" in given) == ("pair" in given):
        raise node.error("a finding belongs to a backend or to a pair. Give one of the two keys.")
    if not (reason := " ".join(given["reason"].text().split())):
        raise given["reason"].error("this is empty. Say why the finding is accepted.")
    finding = (
        given["finding"].read(choice("finding", KNOWN_FINDINGS)) if "finding" in given else None
    )
    if finding and (finding == "different") != ("pair" in given):
        raise given["finding"].error(
            "a pair can only be `different`, and a backend cannot. Change the finding."
        )
    narrowing: dict[str, Callable[[str], str]] = {
        "label": partial(_parse_label, finding=finding),
        "device": choice("device", DEVICES),
        **{key: partial(_parse_version, library=name) for key, name in LIBRARIES.items()},
    }
    limits: dict[str, Any] = {
        key: given[key].read(narrowing[key]) for key in narrowing if key in given
    }
    if "pair" in given:
        limits["pair"] = _pair(given["pair"], names)
    else:
        limits["backend"] = _backend_name(given["backend"], names)
    return Known(given["case"].read(parse_glob), reason, finding=finding, **limits)


def _parse_label(text: str, finding: str | None) -> str:
    """A verdict has one of a fixed set of labels. A failure or a difference can have any."""
    typed = " ".join(plain_characters(parse_name(text)).split())
    labels = {each.lower(): str(each) for each in Label if finding in (None, each.verdict)}
    if labels and finding and typed.lower() not in labels:
        raise bad_choice(f"label of a {finding} result", text, labels.values())
    if typed.lower() not in labels and get_close_matches(typed.lower(), labels, cutoff=0.85):
        raise bad_choice("label", text, labels.values())
    return labels.get(typed.lower(), typed)


def _parse_version(text: str, library: str) -> str:
    version = plain_characters(text)
    with suppress(InvalidSpecifier):
        if re.fullmatch(r"\d+(\.\d+){0,3}", version) or len(SpecifierSet(version)):
            return version
    raise InputError(
        f'{text[:80]!r} is not a version of {library}. Write it like 13.1, or as a range: "<=13.1".'
    )
