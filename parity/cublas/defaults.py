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
    return _RULES[kind](_release(version), arch.capability)


def paddle_allows_tf32(version: str) -> bool:
    """By default, which PyTorch does not."""
    return (1,) <= _release(version) < (3, 3)


def paddle_bias_workspace(version: str) -> int | None:
    """The fixed size that its `linear` with a bias gives cuBLASLt, in releases that have one."""
    return None if (1,) <= _release(version) < (3, 3, 1) else 2**20


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _torch(release: tuple[int, ...], capability: tuple[int, int]) -> Default:
    if release < (2, 12):
        return _sized(capability == (9, 0))
    if release < (2, 14):
        return _sized(capability[0] in (9, 10, 12))
    return _sized(9 <= capability[0] <= 12, "assumed as in 2.16" if release >= (2, 17) else "")


def _paddle(release: tuple[int, ...], capability: tuple[int, int]) -> Default:
    if (1,) <= release < (3, 3, 1):  # these set none, so cuBLAS uses its own pool
        return Default(LARGE_WORKSPACE if capability[0] >= 9 else _CUBLAS_SMALL_POOL)
    if release == (3, 3, 1):
        return _sized(capability == (9, 0), "inferred from its source")
    # Later releases, and development builds, which are numbered 0.0.0.
    return _sized(capability[0] in (9, 10), "if it has PR 79373")


def _sized(large: bool, caveat: str = "") -> Default:
    return Default(LARGE_WORKSPACE if large else SMALL_WORKSPACE, caveat)


_RULES = {"torch": _torch, "paddle": _paddle}
