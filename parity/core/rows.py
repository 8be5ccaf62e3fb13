"""What a run records: the rows of results.csv and pairs.csv, and run.json."""

from dataclasses import dataclass, field
from typing import Any

from parity.core.case import Case
from parity.core.kinds import BackendKind, kind_of
from parity.core.labels import NO_DETAIL, Detail

STATUSES = ("ok", "unsupported", "skipped", "error", "crash", "timeout")
FAULTS = ("error", "crash", "timeout")
FIDELITIES = ("measured", "policy", "host", "modelled", "replayed", "supplied")
VERDICTS = ("exact", "rounding", "reduced", "wrong")
EVIDENCES = ("probed", "statistical", "weak")
PAIR_VERDICTS = ("identical", "different", "not_compared")
DEVICES = ("cuda", "cpu")
FAIL_LEVELS = ("wrong", "reduced", "different", "never")


@dataclass(frozen=True, slots=True)
class Metrics:
    """The distance between two tensors of one format."""

    compared: int
    mismatched: int
    nonfinite: int
    max_ulp: int  # up to 2^64 - 1
    p99_ulp: int
    max_abs: float
    max_rel: float
    # Counts of finite elements that are 0, 1, 2-3, 4-7, ... ULP apart, separated by spaces.
    ulp_histogram: str

    @property
    def all_finite(self) -> bool:
        return sum(map(int, self.ulp_histogram.split())) == self.compared


@dataclass(frozen=True, slots=True)
class Result:
    """One backend on one case, against the exact result. None and "" are empty cells."""

    case: Case
    backend: str
    status: str
    device: str  # cuda or cpu
    fidelity: str
    verdict: str = ""
    detail: Detail = NO_DETAIL
    metrics: Metrics | None = None
    effective_bits: float | None = None
    worst_index: str = ""  # like "[3, 17]"
    worst_value: float | None = None
    worst_exact: float | None = None
    workspace_bytes: int | None = None
    splits: int | None = None
    plan: str = ""  # our kernel's
    # From cuBLAS's own log.
    algorithm: str = ""
    tile: str = ""
    merge: str = ""
    compute_type: str = ""
    workspace_used: int | None = None
    input_hash: str = ""
    output_hash: str = ""  # starts with "partial:" where the twin computed only a sample
    evidence: str = ""  # one of EVIDENCES: how well a fault could have been seen
    region: str = ""  # where the bad elements of a wrong result lie
    error_map: str = ""  # a coarse picture of those elements; see verdict/region.py
    call: int | None = None  # in a trace: the call's place, from 0
    layer: str = ""  # in a trace: the module that made the call
    known: str = ""  # the reason of the `known` entry that covers the row

    @property
    def failed(self) -> bool:
        return self.verdict == "wrong" or self.status in FAULTS


@dataclass(frozen=True, slots=True)
class Pair:
    case: Case
    a: str
    b: str
    verdict: str
    cause: Detail = NO_DETAIL
    metrics: Metrics | None = None
    known: str = ""


@dataclass(frozen=True, slots=True)
class Rank:
    """One process of a `torchrun` job, and how its results stand against the others'."""

    rank: int
    host: str
    gpu: str = ""  # its index and model
    uuid: str = ""  # the GPU's
    gpus: int = 0  # on its host
    group: int = 0  # ranks with one GPU model, driver and set of libraries
    environment: str = ""  # how the group differs from rank 0's
    counts: dict[str, int] = field(default_factory=dict)  # of cases; docs/ranks.md has the names
    example: str = ""  # a case that fails or differs here
    idle: list[str] = field(default_factory=list)  # backends that ran cases only on other ranks


@dataclass(frozen=True, slots=True)
class RunInfo:
    """run.json. Everything in it is plain JSON."""

    command: str  # run, compare, check or invariance
    name: str
    arch: str  # the target
    device: str  # cuda or cpu
    seed: int
    # The resolved config: `backends` (name: BackendSpec's fields that are set), `pairs`, `known`
    # (Known's fields), `timeout`, `cpu_budget`, `memory_budget` and `operand_files`.
    config: dict[str, Any]
    # By backend: `kind`, `fidelity`, `version`, `python`, `cublas` (a version, or None) and
    # `settings`, the flat mapping of what took effect, such as `workspace` and `tf32`.
    backends: dict[str, dict[str, Any]]
    # `parity`, `cpu`, and on a GPU also `gpu`, `gpu_arch`, `sm_count` and `driver`.
    machine: dict[str, Any]
    case_count: int  # in this shard
    cases_digest: str  # of the case names of all shards
    shard: list[int] = field(default_factory=lambda: [1, 1])  # [I, N]
    notes: list[str] = field(default_factory=list)  # caveats that every view shows
    left_out: list[str] = field(default_factory=list)
    created: str = ""  # UTC, ISO 8601
    # Digests of the user's code, profiles and stored operands. None where they were not taken.
    sources: dict[str, str] | None = None

    @property
    def can_be_repeated(self) -> bool:
        """Whether the folder says how to make each call again, as a check or a trace does not."""
        return self.command not in ("check", "trace")

    def traits(self, backend: str) -> BackendKind:
        return kind_of(self.backends[backend].get("kind"))
