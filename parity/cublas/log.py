"""What cuBLAS did, from cuBLASLt's own log. Lines of another form are passed over."""

import contextlib
import re
from dataclasses import dataclass

from parity.core.arithmetic import arithmetic_of
from parity.core.formats import BF16, E4M3, E5M2, FP16, FP32, FP64, INT8
from parity.core.plan import Plan
from parity.cublas import vector

_MERGES = {"COMPUTE_TYPE": "wide", "OUTPUT_TYPE": "narrow", "INPLACE": "serial", "NONE": "wide"}
_FORMATS = {"R_16F": FP16, "R_16BF": BF16, "R_32F": FP32, "R_64F": FP64}
_FORMATS |= {"R_8F_E4M3": E4M3, "R_8F_E5M2": E5M2, "R_8I": INT8}
# The rules below were found by replaying Hopper results bit for bit; docs/kernel.md has them.
_CUTLASS = ("12", "20", "21", "22", "23", "24")
SQUARE_SCALES_GRAIN = 512  # cuBLAS reads 128x128 scales four at a time, and never cuts between them
_DEALT = ("35", "55", "63")
_NO_TF32 = ("10", "20", "55")  # even where it is allowed


@dataclass(frozen=True, slots=True)
class Observed:
    algorithm: str
    tile: str
    splits: int | None  # slices that are not empty; None where cuBLAS decides tile by tile
    merge: str  # one of core.plan.MERGES; empty when K is not split
    compute_type: str
    workspace_used: int
    plan: Plan | None  # the one that this algorithm follows, where that is known


def read_gemms(log: str) -> list[Observed]:
    found = []
    for line in log.splitlines():
        if "[Trace]" in line:
            with contextlib.suppress(KeyError, ValueError):
                found.append(_read_line(line))
    return found


def last_gemm(log: str, *, gradient: bool) -> str:
    """The line of a call's own product, or "" if it has none. A gradient's follows the output's."""
    lines = [line for line in log.splitlines() if read_gemms(line)][gradient:]
    return lines[-1] if lines else ""


def read_workspace_limit(log: str) -> int | None:
    """The size that cuBLAS was allowed when it chose an algorithm."""
    limits = re.findall(r"maxWorkspaceSizeinBytes=(\d+)", log)
    return int(limits[-1]) if limits else None


def _read_line(line: str) -> Observed:
    # Reversed, so that `type`, `rows` and `cols` are those of the first matrix, A.
    fields = dict(reversed(re.findall(r"\b(\w+)=([\w.+-]+)", line)))
    merge = _MERGES[fields.get("reductionScheme", "NONE").removeprefix("REDUCTION_SCHEME_")]
    asked, k = (
        int(fields.get("numSplitsK", 1)),
        int(fields["rows" if "transa" in fields else "cols"]),
    )
    splits: int | None
    if fields["algoId"] in vector.ALGORITHMS:
        plan = vector.logged_plan(fields, k, asked, _FORMATS[fields["type"]])
        splits = plan.splits(k) if plan else asked if asked > 0 else None
    else:
        plan = _plan(fields, k, max(asked, 1), merge) if asked >= 0 else None
        splits = plan.splits(k) if plan else None
    return Observed(
        algorithm=fields["algoId"],
        tile=fields.get("tile", "").removeprefix("MATMUL_TILE_"),
        splits=splits,
        merge="" if splits == 1 else merge,
        compute_type=fields["computeType"].removeprefix("COMPUTE_"),
        workspace_used=int(fields["workSpaceSizeInBytes"]),
        plan=plan,
    )


def _plan(fields: dict[str, str], k: int, asked: int, merge: str) -> Plan:
    algorithm, dtype = fields["algoId"], _FORMATS[fields["type"]]
    stage = re.match(r"MATMUL_STAGES_(\d+)x", fields.get("stages", ""))
    block = grain = int(stage[1]) if stage else 8
    tf32 = "even" if "TF32" in fields["computeType"] and algorithm not in _NO_TF32 else ""
    is_fused = algorithm == "55" or (algorithm == "35" and dtype == FP64)  # as lanes are
    if is_fused and fields.get("customOption") == "1" and asked > 2:
        return Plan(block, merge, dealt=asked, lanes=1, fold="paired")
    if algorithm in _DEALT:
        return Plan(block, merge, tf32=tf32, dealt=asked)
    lead, half_step = 0, False
    if algorithm in _CUTLASS:
        # Slices end on a cache line where an operand runs along K and K allows, else on 16 bytes.
        along_k = "transa" in fields or "transb" not in fields
        grain = (128 if along_k and k * dtype.size % 128 == 0 else 16) // dtype.size
        lead, half_step = (block, False) if stage else (32, arithmetic_of(dtype).on_tensor_cores)
    if "BLK128x128_32F" in (fields.get("aScaleMode"), fields.get("bScaleMode")):
        grain = SQUARE_SCALES_GRAIN
    width = -(-k // (asked * grain)) * grain
    return Plan(width if width < k else 0, merge, lead, half_step, tf32)
