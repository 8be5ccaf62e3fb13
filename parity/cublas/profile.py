"""A profile: what one cuBLAS chose on one GPU model, for each case and workspace size."""

import lzma
import os
import re
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import msgspec

from parity.core.arch import ARCHS, Arch
from parity.core.case import Case
from parity.core.errors import InputError
from parity.core.labels import NO_DETAIL, Detail
from parity.core.plan import Plan
from parity.cublas.log import Observed, read_gemms
from parity.ops.matmul.case import Matmul, is_plain_matmul

FORMAT = 1
NOT_RECORDED = "not in the profile"
NOT_REPRODUCED = "recorded, but not reproduced"
RECORDED_WRONG = "recorded as wrong on the real GPU"
# Of JSON, with room for 250,000 cases. A value of three bytes can take a hundred once it is read,
# so values and objects are limited too, and counted by their punctuation.
MAX_BYTES, MAX_VALUES, MAX_OBJECTS = 2**25, 4_000_000, 100_000
_SHIPPED = Path(__file__).with_name("profiles")
_XZ_MEMORY = 2**27  # `xz -9` needs half of it
_XZ_MAGIC = b"\xfd7zXZ"


class Source(msgspec.Struct, frozen=True):
    """Where a profile was recorded. It speaks for this GPU model and this cuBLAS alone."""

    gpu: str
    arch: str
    sm_count: int
    cublas: str
    torch: str

    def __str__(self) -> str:
        return f"{self.gpu} with cuBLAS {self.cublas}"

    def is_like(self, other: "Source") -> bool:
        return (self.gpu, self.sm_count, self.cublas) == (other.gpu, other.sm_count, other.cublas)


class Check(msgspec.Struct, frozen=True, omit_defaults=True):
    """How the twin compared with a sample of the real call's output."""

    sample_hash: str = ""  # lets a later model be checked with no GPU; empty if the call failed
    plan: Plan | None = None  # set only if it gave every bit of the sample
    why_not: Detail = NO_DETAIL


class Choice(msgspec.Struct, frozen=True):
    """One call of cuBLAS."""

    log: str  # cuBLAS's line, with the letters M, N, K and W for the sizes and workspace used
    workspace_used: int
    check: Check

    @staticmethod
    def of(line: str, case: Case, check: Check) -> "Choice":
        """Drops the line's time and addresses, and with the letters many cases then share it."""
        line = re.sub(r"^.*?(?=\[Trace\])| \w+=0[xX]\w+", "", line)
        used = re.search(r"(?<=workSpaceSizeInBytes=)\d+", line)
        letters = {str(case.m): "M", str(case.n): "N", str(case.k): "K"}
        line = re.sub(
            r"\b(rows|cols|ld)=(\d+)", lambda x: f"{x[1]}={letters.get(x[2], x[2])}", line
        )
        line = re.sub(r"(?<=workSpaceSizeInBytes=)\d+", "W", line)
        return Choice(line, int(used[0]) if used else 0, check)

    @staticmethod
    def failed(label: str, message: str) -> "Choice":
        return Choice("", 0, Check(why_not=Detail(label, message.partition("\n")[0][:200])))

    def observed(self, case: Case) -> Observed | None:
        numbers = {"M": case.m, "N": case.n, "K": case.k, "W": self.workspace_used}
        line = re.sub(r"(?<==)[MNKW]\b", lambda letter: str(numbers[letter[0]]), self.log)
        return next(iter(read_gemms(line)), None)


@dataclass(frozen=True, slots=True)
class Profile:
    source: Source
    sizes: tuple[int, ...]  # of the workspace
    # By the name of `recorded_as(case)`: one choice for each size.
    cases: dict[str, tuple[Choice, ...]] = field(default_factory=dict)

    @property
    def arch(self) -> Arch:
        return ARCHS[self.source.arch]


class _Version(msgspec.Struct):
    parity_profile: int


class _File(_Version):
    source: Source
    sizes: tuple[int, ...]
    logs: list[str]
    checks: list[Check]
    # For each size: the place in `logs`, the workspace used, and the place in `checks`.
    cases: dict[str, list[tuple[int, int, int]]]


def shipped_profiles() -> dict[str, Path]:
    return {path.name.partition(".")[0]: path for path in sorted(_SHIPPED.glob("*.json.xz"))}


def find_profile(text: str, folder: Path = Path()) -> str:
    """A shipped profile's name, or a file's absolute path."""
    if text.strip().lower() in shipped_profiles():
        return text.strip().lower()
    path = folder / os.path.expanduser(text)  # noqa: PTH111 (Path's raises on `~typo`)
    if not os.path.isfile(path):  # noqa: PTH113 (Path's raises on a name that is too long)
        raise InputError(
            f"there is no profile {text[:200]!r}. Name a file that `parity profile` wrote, or one "
            f"of: {', '.join(shipped_profiles())}."
        )
    read_profile(path.absolute())  # a bad one stops the command before any work
    return str(path.absolute())


def file_to_extend(name: str) -> str:
    """Where to record the cases that this profile lacks. A shipped one is never written to."""
    return f"my-{name}.json.xz" if name in shipped_profiles() else Path(name).name


def read_profile(name: str | Path) -> Profile:
    path = shipped_profiles().get(str(name), Path(name))
    try:
        text = _read_json(path)
        if (version := msgspec.json.decode(text, type=_Version).parity_profile) <= FORMAT:
            return _unpack(msgspec.json.decode(text, type=_File))
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read the profile {path}: {error.strerror}.") from None
    except (lzma.LZMAError, ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is damaged, or is not a profile: {str(error)[:200]}. Copy it again, or record "
            "it with `parity profile`."
        ) from None
    raise InputError(
        f"{path} is a profile of format {version}, and this parity reads format {FORMAT}. "
        "Upgrade parity."
    )


def encode_profile(profile: Profile, path: Path) -> bytes:
    """JSON, compressed with xz unless the file's name ends in .json."""
    logs: dict[str, int] = {}
    checks: dict[Check, int] = {}
    cases = {
        name: [(_place(logs, x.log), x.workspace_used, _place(checks, x.check)) for x in choices]
        for name, choices in sorted(profile.cases.items())
    }
    text = msgspec.json.encode(
        _File(FORMAT, profile.source, profile.sizes, list(logs), list(checks), cases)
    )
    if limit := _limit_passed(text):
        raise InputError(f"{path} would be past the limit of {limit}. Choose another --out.")
    return text if path.suffix.lower() == ".json" else lzma.compress(text)


_Item = TypeVar("_Item", bound=Hashable)


def _place(table: dict[_Item, int], item: _Item) -> int:
    return table.setdefault(item, len(table))


def _read_json(path: Path) -> bytes:
    with path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if text.startswith(_XZ_MAGIC):
        stream = lzma.LZMADecompressor(memlimit=_XZ_MEMORY)
        text = stream.decompress(text, MAX_BYTES + 1)
        if len(text) <= MAX_BYTES and not stream.eof:
            raise ValueError("it is cut short")
    if limit := _limit_passed(text):
        raise InputError(
            f"{path} is past the limit of {limit}. A profile may hold about 250,000 cases: "
            "record it again in parts, with `parity profile`."
        )
    return text.removeprefix(b"\xef\xbb\xbf")


def _limit_passed(text: bytes) -> str:
    if len(text) > MAX_BYTES:
        return f"{MAX_BYTES // 2**20} MiB of JSON"
    if text.count(b"{") > MAX_OBJECTS:
        return f"{MAX_OBJECTS:,} JSON objects"
    return f"{MAX_VALUES:,} JSON values" if sum(map(text.count, b",:[")) > MAX_VALUES else ""


def _unpack(file: _File) -> Profile:
    if file.source.arch not in ARCHS:
        raise ValueError(f"this parity does not know the architecture {file.source.arch}")
    if not file.sizes or any(len(each) != len(file.sizes) for each in file.cases.values()):
        raise ValueError("a case lacks a workspace size")
    if not all(x.plan.is_within_limits if x.plan else x.why_not for x in file.checks):
        raise ValueError("a check has neither a valid plan nor a reason")
    logs, checks = file.logs, file.checks
    # Many cases share a choice, so each is built once.
    entries = {entry for each in file.cases.values() for entry in each}
    if not all(0 <= log < len(logs) and 0 <= check < len(checks) for log, _, check in entries):
        raise ValueError("a case points outside the tables")
    choices = {x: Choice(logs[x[0]], x[1], checks[x[2]]) for x in entries}
    cases = {name: tuple(map(choices.__getitem__, each)) for name, each in file.cases.items()}
    return Profile(file.source, file.sizes, cases)


# The values never change cuBLAS's choice, but these test parts of the twin that others do not.
_SPECIAL_INPUTS = ("subnormal", "huge", "nonfinite")


def recorded_as(case: Case) -> Case:
    """The simplest case for which PyTorch makes the same call to cuBLAS.

    A linear layer with no bias is a matmul, and so is the gradient of its input or weight.
    """
    if not is_plain_matmul(case):
        return case
    inputs = case.inputs if case.inputs in _SPECIAL_INPUTS else "normal"
    case = replace(case, inputs=inputs, operands="", call=None)
    if case.op not in ("matmul", "linear") or set(case.options) - {"addend", "grad"}:
        return case
    m, n, k, weight = case.m, case.n, case.k, case.layout[1]
    if not case.grad and case.addend is None:
        return replace(case, op="matmul")
    if case.grad not in ("a", "b") or case.layout[0] == "t" or min(n, k) < 2:
        return case
    if case.grad == "a":
        return Matmul(m, k, n, case.dtype, case.dtype, layout="nn" if weight == "t" else "nt")
    # A weight's gradient is computed in the order in which the weight is stored.
    rows, columns = (n, k) if weight == "t" else (k, n)
    return Matmul(rows, columns, m, case.dtype, case.dtype, layout="tn")
