"""What a trace keeps of each call beside its row, and the file that holds it."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import pandas as pd

from parity.core.errors import InputError
from parity.core.formats import ALL_FORMATS, Format
from parity.ops.attention import ATTENTION
from parity.store import Run, read_run
from parity.store.columns import RESULTS
from parity.store.files import INFO
from parity.tracing.records import Records, damaged, left_in_file
from parity.tracing.sketch import Sketch

SKETCHES = "sketches.bin"
FUSED = "fused attention"  # starts the reason of one that was not recorded
# The axes of each tensor of a call.
AXES = {"a": "mk", "b": "kn", "c": "mn", "out": "mn"}


@dataclass(frozen=True, slots=True)
class Call:
    """out = alpha * a @ b + beta * c, with any batch that shares one matrix folded into M."""

    place: int  # among the trace's products, which its attentions are not
    layer: str
    backward: bool
    dtype: str  # the coarser, if the operands have two
    out_dtype: str
    alpha: float
    beta: float
    tensors: dict[str, Sketch]  # by the keys of AXES; c may be missing
    hashes: tuple[str, str]  # of the output, and of its transpose; the first letter says by what
    lacks_bias: bool  # its layer has no parameter that could be added after the call
    groups: tuple[int, ...] = ()  # the rows of `a` that each matrix of `b` multiplies
    activation: str = ""  # applied last
    # `tensors` holds an operand times its scales. These are hashes of its stored values, by role.
    unscaled: dict[str, str] = field(default_factory=dict)
    step: int = 0
    attentions_before: int = 0

    @property
    def number(self) -> int:
        """As the trace's rows count it."""
        return self.place + self.attentions_before

    @property
    def phase(self) -> str:
        return "backward" if self.backward else "forward"

    @property
    def batch(self) -> int:
        return self.tensors["a"].shape[0]

    @property
    def sizes(self) -> dict[str, int]:
        (_, m, k), n = self.tensors["a"].shape, self.tensors["b"].shape[2]
        return {"batch": self.batch, "m": m, "n": n, "k": k}

    @property
    def weights(self) -> list[str]:
        """The roles of the operands that are parameters."""
        return [role for role in "ab" if self.tensors[role].parameter]

    @property
    def formats(self) -> tuple[Format, Format]:
        return ALL_FORMATS[self.dtype], ALL_FORMATS[self.out_dtype]

    def transposed(self) -> "Call":
        """The same sums, written as out.T = b.T @ a.T."""
        other = {"a": "b", "b": "a"}
        tensors = {other.get(role, role): x.transposed() for role, x in self.tensors.items()}
        unscaled = {other[role]: each for role, each in self.unscaled.items()}
        return replace(self, tensors=tensors, hashes=self.hashes[::-1], unscaled=unscaled)

    def part(self, axis: str, start: int, count: int, sequences: int = 1) -> "Call | None":
        """What one of several calls would have done. Along K, the output stays the whole sum."""
        tensors = {}
        for role, x in self.tensors.items():
            axes = ["batch", *AXES[role]]
            cut = x.run(axes.index(axis), start, count, sequences) if axis in axes else x
            if cut is None:
                return None
            tensors[role] = cut
        return replace(self, tensors=tensors, hashes=("", ""))


@dataclass(frozen=True, slots=True)
class Trace:
    run: Run
    calls: list[Call]

    @property
    def folder(self) -> Path:
        assert self.run.folder
        return self.run.folder

    @property
    def has_ended(self) -> bool:
        return not self.run.info.config.get("failure")

    @property
    def unrecorded(self) -> Counter[str]:
        """The calls that it could not record, by the reason."""
        return Counter(self.run.info.config.get("unrecorded", {}))

    @property
    def attentions(self) -> pd.DataFrame:
        """The rows of its attentions and their gradients. `align` follows them as layers."""
        return self.run.results[self.run.results["op"] == ATTENTION.name]

    @property
    def has_attention(self) -> bool:
        return bool(len(self.attentions)) or any(x.startswith(FUSED) for x in self.unrecorded)

    @property
    def has_layers(self) -> bool:
        """Whether the parity that wrote it followed them."""
        return "values" in self.run.info.config

    @property
    def predates_convolutions(self) -> bool:
        """Its program made some, and the parity that wrote it could only count them."""
        return not self.has_layers and any("conv" in reason for reason in self.unrecorded)

    @property
    def value_count(self) -> int:
        """Of its layers' tensors. Older traces have none."""
        return int(self.run.info.config.get("values", 0))

    @property
    def update_count(self) -> int:
        return int(self.run.info.config.get("updates", 0))

    @property
    def has_line_hashes(self) -> bool:
        rows = (x.rows for call in self.calls for x in call.tensors.values())
        return any(each and each.hashes for each in rows)


def was_judged(run: Run) -> bool:
    return bool(run.info.config.get("judged", True))


def _tensor(role: str, call: Call) -> Sketch:
    return call.tensors[role]


def read_trace(folder: Path) -> Trace:
    run = read_run(folder) if (folder / INFO).is_file() else None
    if run is None or run.info.command != "trace":
        what = f"it holds a run of `parity {run.info.command}`" if run else f"it has no {INFO}"
        raise InputError(
            f"{folder} is not a trace: {what if folder.exists() else 'it does not exist'}. "
            "Make one with `parity trace --out DIR SCRIPT`."
        )
    if len(run.results) < run.info.case_count:
        raise InputError(
            f"{folder / RESULTS.file} has {len(run.results):,} of the trace's "
            f"{run.info.case_count:,} calls. Restore it, or trace the script again."
        )
    path = folder / SKETCHES
    rows = run.results.sort_values("call", ignore_index=True)  # a spreadsheet may have sorted them
    calls, numbers = [], rows["call"][rows["op"] != ATTENTION.name].tolist()
    for call, read in Records(path, Call).first(len(numbers)):
        if not _is_sound(call):
            raise damaged(path)
        tensors = {r: left_in_file(x, read, partial(_tensor, r)) for r, x in call.tensors.items()}
        calls.append(replace(call, tensors=tensors))
    is_in_order = [call.place for call in calls] == list(range(len(calls)))
    if not is_in_order or numbers != [call.number for call in calls]:
        raise damaged(path)
    return Trace(replace(run, results=rows), calls)


def _is_sound(call: Call) -> bool:
    if not {"a", "b", "out"} <= call.tensors.keys() <= AXES.keys():
        return False
    if not call.unscaled.keys() <= {"a", "b"}:
        return False
    if not {call.dtype, call.out_dtype} <= ALL_FORMATS.keys():
        return False
    matrices = dict.fromkeys(AXES, call.batch) | {"b": len(call.groups) or call.batch}
    return all(
        x.shape == (matrices[role], *(call.sizes[axis] for axis in AXES[role])) and x.is_sound
        for role, x in call.tensors.items()
    )
