"""What a case may choose from: ops, activations, layouts and families of inputs."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Op:
    """Which parts of `alpha * a @ b + beta * c` a call takes."""

    a_batch_rank: int | None  # None: any
    b_batch_rank: int | None
    addend: str = "never"  # never, optional or always
    scalars: bool = False
    vectors: tuple[str, ...] = ()
    scales: str = "never"  # as `addend`
    grouped: bool = False


OPS = {
    "matmul": Op(None, None, vectors=("a", "b", "ab")),
    "bmm": Op(1, 1),
    "addmm": Op(0, 0, addend="always", scalars=True),
    "baddbmm": Op(1, 1, addend="always", scalars=True),
    "linear": Op(None, 0, addend="optional", vectors=("a",)),
    "scaled_mm": Op(None, None, addend="optional", scalars=True, scales="always"),
    "grouped_mm": Op(0, 0, scales="optional", grouped=True),
}
ACTIVATIONS = ("relu", "gelu", "gelu_tanh")
LAYOUTS = ("nn", "nt", "tn", "tt")
TRANSPOSES = ("flag", "view", "copy")
# In the order of `Family` in numerics/csrc/generate.h.
FAMILIES = (
    "normal",
    "uniform",
    "positive",
    "integers",
    "cancelling",
    "wide",
    "outliers",
    "subnormal",
    "huge",
    "nonfinite",
)
