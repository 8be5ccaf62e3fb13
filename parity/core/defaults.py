"""The cuBLAS workspace that each framework release gives a GPU when nothing is set."""

import re
from dataclasses import dataclass

from parity.core.arch import LARGE_WORKSPACE, SMALL_WORKSPACE, Arch

_CUBLAS_SMALL_POOL = 4 * 2**20


@dataclass(frozen=True, slots=True)
class Default:
    workspace: int
    caveat: str = ""  # empty where the rule was read in that release's wheel


def default_workspace(kind: str, version: str, arch: Arch) -> Default:
    release = tuple(map(int, re.findall(r"\d+", version)[:3]))
    major = arch.capability[0]
    is_hopper = arch.capability == (9, 0)
    caveat = ""
    if kind == "torch":
        if release < (2, 12):
            large = is_hopper
        elif release < (2, 14):
            large = major in (9, 10, 12)
        else:
            large = 9 <= major <= 12
            caveat = "assumed as in 2.16" if release >= (2, 17) else ""
    elif (1,) <= release < (3, 3, 1):  # these set none, so cuBLAS uses its own pool
        return Default(LARGE_WORKSPACE if major >= 9 else _CUBLAS_SMALL_POOL)
    elif release == (3, 3, 1):
        large, caveat = is_hopper, "inferred from its source"
    else:  # later releases, and development builds, which are numbered 0.0.0
        large, caveat = major in (9, 10), "if it has PR 79373"
    return Default(LARGE_WORKSPACE if large else SMALL_WORKSPACE, caveat)
