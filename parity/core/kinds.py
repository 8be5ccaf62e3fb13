"""The kinds of backend: the settings that each takes, and what it can do. To add one, add a row."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class BackendKind:
    name: str
    title: str  # as a sentence calls it
    settings: tuple[str, ...] = ()  # the fields of BackendSpec that a config may set
    required: tuple[str, ...] = ()
    cpu_fidelity: str = "host"
    in_worker: bool = False  # it runs worker/<name>_adapter.py in a process of its own
    # Its calls need only its own module, so a script can make them without parity.
    is_framework: bool = False
    follows_plans: bool = False  # it is our kernel, which can compute any part under any plan
    replays_profile: bool = False  # it is the twin, under the plans that a profile recorded
    has_transpose_flags: bool = False  # its matmul takes them, in place of transposed views
    without_tf32: dict[str, str] = field(default_factory=dict)  # variables that turn TF32 off
    python_variable: str = ""  # it may have an interpreter of its own, which this names
    how_to_mend: str = ""  # a backend that cannot start

    @property
    def computes_parts(self) -> bool:
        """Whether it can compute some rows and columns of a case that is too large."""
        return self.follows_plans or self.replays_profile

    @property
    def is_users(self) -> bool:
        """Whether it runs the user's own code."""
        return "function" in self.required


_WORKER_SETTINGS = ("workspace", "tf32", "transpose", "threads", "env", "python")
_TORCH_SETTINGS = (*_WORKER_SETTINGS, "lt_workspace", "reduced_reduction", "blas")

KINDS = {
    kind.name: kind
    for kind in (
        BackendKind(
            "kernel",
            "our kernel",
            ("workspace", "tf32", "plan"),
            cpu_fidelity="modelled",
            follows_plans=True,
        ),
        BackendKind(
            "torch",
            "PyTorch",
            (*_TORCH_SETTINGS, "attention"),
            in_worker=True,
            is_framework=True,
            how_to_mend="Install PyTorch for that interpreter, or leave it out with --backends",
        ),
        BackendKind(
            "paddle",
            "Paddle",
            (*_WORKER_SETTINGS, "flags"),
            in_worker=True,
            is_framework=True,
            has_transpose_flags=True,
            without_tf32={"NVIDIA_TF32_OVERRIDE": "0"},  # the one switch that every release obeys
            python_variable="PARITY_PADDLE_PYTHON",
            how_to_mend="Install Paddle (`make setup`, or `pip install paddlepaddle` for a CPU), "
            "point PARITY_PADDLE_PYTHON at an interpreter that has it, or leave it out with "
            "--backends",
        ),
        BackendKind(
            "cublas",
            "the recorded cuBLAS",
            ("profile", "workspace"),
            required=("profile",),
            cpu_fidelity="replayed",
            replays_profile=True,
        ),
        BackendKind(
            "python",
            "the function",
            (*_TORCH_SETTINGS, "function", "arrays"),
            required=("function",),
            in_worker=True,
            how_to_mend="Correct the function, or the FILE:NAME that leads to it",
        ),
    )
}
# A result that was computed elsewhere. No config can name this kind.
SUPPLIED = BackendKind("supplied", "a saved result", cpu_fidelity="supplied")


def kind_of(name: object) -> BackendKind:
    """Of a run folder's backend too, where a kind that we cannot start counts as supplied."""
    return KINDS.get(str(name), SUPPLIED)
