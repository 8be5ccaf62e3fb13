"""Which `known` entry of a config accepts a finding."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from packaging.specifiers import SpecifierSet

from parity.core.config import LIBRARIES, Known


class Setup(NamedTuple):
    """What a run was made with, as in run.json."""

    device: str
    backends: Mapping[str, Mapping[str, Any]]


def reason_for(
    entries: Sequence[Known], setup: Setup, case: str, who: Sequence[str], finding: str, label: str
) -> str:
    """The reason of the first entry that accepts this finding, or ""."""
    for known in entries:
        if is_about(known, setup, case, who) and accepts(known, finding, label):
            return known.reason or "no reason given"
    return ""


def is_about(known: Known, setup: Setup, case: str, who: Sequence[str]) -> bool:
    """`who` is a backend or a pair."""
    for_pairs = bool(known.pair) or known.finding == "different"
    if for_pairs != (len(who) == 2) or not set(known.pair or [known.backend]) <= set(who):
        return False
    for library in LIBRARIES:
        loaded = (_version(library, setup.backends[name]) for name in who)
        if (wanted := getattr(known, library)) and not any(_is_in(wanted, x) for x in loaded):
            return False
    return known.device in (None, setup.device) and fnmatchcase(case, known.case)


def accepts(known: Known, finding: str, label: str) -> bool:
    same_label = known.label is None or known.label.lower() == label.lower()
    return known.finding in (None, finding) and same_label


def _version(library: str, info: Mapping[str, Any]) -> str:
    """The numbers of the one that this backend loaded, without a suffix such as +cu130."""
    has_torch = info.get("kind") in ("torch", "python")
    version = has_torch and info.get("version") if library == "torch" else info.get(library)
    return match[0] if (match := re.match(r"\d+(\.\d+)*", str(version))) else ""


def _is_in(wanted: str, loaded: str) -> bool:
    """13.1 stands for every 13.1.x, and not for 13.10. cuBLAS reports no fourth number."""
    if not wanted[0].isdigit():
        return bool(loaded) and loaded in SpecifierSet(wanted)
    parts = wanted.split(".")[:3]
    return loaded.split(".")[: len(parts)] == parts
