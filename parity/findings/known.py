"""Which `known` entry of a config accepts a finding."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from parity.core.config import Known

Infos = Mapping[str, Mapping[str, Any]]  # by backend, as in run.json


def reason_for(
    entries: Sequence[Known], infos: Infos, case: str, who: Sequence[str], finding: str, label: str
) -> str:
    """The reason of the first entry that accepts this finding, or ""."""
    for known in entries:
        if is_about(known, infos, case, who) and accepts(known, finding, label):
            return known.reason or "no reason given"
    return ""


def is_about(known: Known, infos: Infos, case: str, who: Sequence[str]) -> bool:
    """`who` is a backend or a pair."""
    for_pairs = bool(known.pair) or known.finding == "different"
    if for_pairs != (len(who) == 2) or not set(known.pair or [known.backend]) <= set(who):
        return False
    loaded = [str(infos[name].get("cublas")) for name in who]
    if known.cublas and not any(_same_release(known.cublas, each) for each in loaded):
        return False
    return fnmatchcase(case, known.case)


def accepts(known: Known, finding: str, label: str) -> bool:
    same_label = known.label is None or known.label.lower() == label.lower()
    return known.finding in (None, finding) and same_label


def _same_release(wanted: str, loaded: str) -> bool:
    """13.1 stands for every 13.1.x, and not for 13.10. cuBLAS reports no fourth number."""
    parts = wanted.split(".")[:3]
    return loaded.split(".")[: len(parts)] == parts
