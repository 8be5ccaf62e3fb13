"""What a run is asked to do, however it was written down."""

from dataclasses import dataclass, field
from pathlib import Path

from parity.core.arch import Arch
from parity.core.case import Case
from parity.core.kinds import BackendKind, kind_of
from parity.core.plan import Plan

BLAS_LIBRARIES = ("cublas", "cublaslt")
# PyTorch's, each with its number and its name in `SDPBackend`.
ATTENTION_KERNELS = {
    "flash": (1, "FLASH_ATTENTION"),
    "efficient": (2, "EFFICIENT_ATTENTION"),
    "cudnn": (3, "CUDNN_ATTENTION"),
    "math": (0, "MATH"),
}
IN_MEMORY = "<in memory>"  # begins the `function` of a callable that was given from Python


@dataclass(frozen=True, slots=True)
class BackendSpec:
    """A setting left at None keeps the backend's own default."""

    name: str
    kind: str  # a key of KINDS
    workspace: int | None = None  # bytes
    lt_workspace: int | None = None
    tf32: bool | None = None
    reduced_reduction: bool | None = None
    blas: str | None = None
    attention: str | None = None  # auto, or one of ATTENTION_KERNELS
    transpose: str | None = None  # for cases that do not say
    threads: int | None = None
    flags: dict[str, str] = field(default_factory=dict)  # Paddle's FLAGS_*, by their full names
    env: dict[str, str] = field(default_factory=dict)
    python: str | None = None  # an absolute path, or a command on PATH
    function: str | None = None  # /absolute/file.py:name
    arrays: str | None = None  # the library whose arrays the function takes; None: torch
    profile: str | None = None  # a shipped profile's name, or an absolute path
    plan: Plan | None = None  # replaces the planner's choice

    @property
    def traits(self) -> BackendKind:
        return kind_of(self.kind)

    @property
    def compiles_each_shape(self) -> bool:
        """Then a new shape costs as much as a thousand calls."""
        return self.attention == "cudnn"

    @property
    def is_in_memory(self) -> bool:
        return str(self.function).startswith(IN_MEMORY)

    @property
    def can_be_scripted(self) -> bool:
        """Whether a script can make this backend's calls without parity."""
        in_file = self.function and not self.is_in_memory and self.arrays != "numpy"
        return self.traits.is_framework or bool(in_file)


@dataclass(frozen=True, slots=True)
class Known:
    """A finding that is accepted: it stays in the reports, but does not fail the run."""

    case: str  # a glob over case names
    reason: str
    backend: str | None = None
    pair: tuple[str, str] | None = None  # exactly one of backend and pair is set
    finding: str | None = None  # one of KNOWN_FINDINGS; None accepts any
    # The versions that it holds for, as a prefix or a range; None: every version.
    cublas: str | None = None
    label: str | None = None  # the kind of finding, as in the `label` column; None accepts any
    cudnn: str | None = None
    torch: str | None = None
    device: str | None = None  # cuda or cpu; None: both


@dataclass(frozen=True, slots=True)
class LayerUse:
    """Where a model makes a case's call."""

    layer: str
    tokens: int
    grad: str  # as in the layer's own case: "" for the forward pass


LIBRARIES = {"cublas": "cuBLAS", "cudnn": "cuDNN", "torch": "PyTorch"}  # that `Known` may name
KNOWN_FINDINGS = ("wrong", "reduced", "error", "crash", "timeout", "different")
DEFAULT_BACKENDS = tuple(BackendSpec(kind, kind) for kind in ("kernel", "torch", "paddle"))
ATTENTION_BACKENDS = tuple(BackendSpec(x, "torch", attention=x) for x in ATTENTION_KERNELS)


@dataclass(frozen=True, slots=True)
class Config:
    name: str
    cases: tuple[Case, ...]  # each once
    backends: tuple[BackendSpec, ...] = DEFAULT_BACKENDS
    pairs: tuple[tuple[str, str], ...] | None = None  # None: every pair
    arch: Arch | None = None  # None: the attached GPU, else sm90
    seed: int = 0
    known: tuple[Known, ...] = ()
    probe: bool = True  # repeat each call on operands that have one right answer
    timeout: float = 300.0  # seconds for one backend on one case
    cpu_budget: int = 2**28  # multiply-adds for one backend on one case, on a CPU
    memory_budget: int | None = None  # bytes; None: most of what the device has
    # Safetensors files with the keys a, b and perhaps c, in logical shape, by `Case.operands`.
    operand_files: dict[str, Path] = field(default_factory=dict)
    left_out: tuple[str, ...] = ()  # lines of case lists that give no case: "file:line: reason"
    notes: tuple[str, ...] = ()  # what was guessed or left out in reading a model
    layers: dict[Case, list[LayerUse]] = field(default_factory=dict)  # of the cases from models
    settled: frozenset[Case] = frozenset()  # their answer is known: a CPU computes a few outputs
    unrecorded: dict[str, int] = field(default_factory=dict)  # calls a capture missed, by reason
    named: tuple[str, ...] = ()  # the backends that --backends named

    @property
    def asked_about(self) -> list[str]:
        """The backends that must each run a case: the user's functions, and the named ones."""
        return [x.name for x in self.backends if x.name in self.named or x.traits.is_users]
