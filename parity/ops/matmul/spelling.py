"""What the two frameworks' matmuls spell alike."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from parity.core.formats import FP8
from parity.ops.matmul.case import Matmul
from parity.ops.matmul.validation import FUNCTIONS

UNFIT_SCALES = "it takes scales, and their products with zero points, in the format of A"


def widens(case: Matmul) -> bool:
    return case.out_dtype != case.dtype


def has_matrices(case: Matmul) -> bool:
    return not (case.a_batch or case.b_batch or case.vector or case.groups)


def function_name(case: Matmul) -> str:
    """Within the framework's module. Both give `out_dtype` to mm, and not to matmul."""
    if case.op == "matmul" and widens(case) and has_matrices(case):
        return "mm"
    return "nn.functional.linear" if case.op == "linear" else case.op


def scalars(case: Matmul) -> list[str]:
    return [f"alpha={case.alpha!r}", f"beta={case.beta!r}"] if FUNCTIONS[case.op].scalars else []


def assigned(case: Matmul, function: str, *arguments: str) -> str:
    listed = ", ".join(filter(None, arguments))
    return f"{function}({listed}, out=out)" if case.out else f"result = {function}({listed})"


def invocation(case: Matmul, module: str, b: str = "b", flags: Iterable[str] = ()) -> str:
    """Of a plain case."""
    tensors = f"a, {b}"
    if case.addend is not None:
        tensors = f"{tensors}, c" if case.op == "linear" else f"c, {tensors}"
    out_dtype = f"out_dtype={module}.{case.out_dtype.long_name}" if widens(case) else ""
    function = f"{module}.{function_name(case)}"
    return assigned(case, function, tensors, *scalars(case), *flags, out_dtype)


def kind_of_feature(case: Matmul) -> str:
    """Which of a framework's special functions a case that is not plain needs."""
    if case.groups:
        return "groups" if not case.scales else f"groups of scaled {_family(case)}"
    if case.is_weight_only:
        return f"{case.b_dtype} weights"
    if case.scales and case.dtype.is_integer:
        return "int8 with scales"
    return "scales" if case.scales else "activation" if case.activation else "int8"


def _family(case: Matmul) -> str:
    return "FP8" if case.dtype in FP8 else "weights" if case.is_weight_only else "int8"


class Special(NamedTuple):
    """A framework's function for int8, scales, groups or an activation."""

    name: str  # within the framework's module
    takes: tuple[str, ...]  # of the extras in `lacks`
    lines: Callable[[Matmul, str], list[str]]  # of the call, given the function's whole name
    scales: tuple[str, ...] = ("",)

    def lacks(self, case: Matmul) -> str:
        """What it cannot take of this case, if anything."""
        short, bias = self.name.rpartition(".")[2], case.addend == case.b_shape[-1:]
        if case.scales not in self.scales:
            return f"{short} takes no {case.scales} scales"
        extras = {
            "activation": case.activation,
            "addend other than a bias": case.addend is not None and not bias,
            "alpha or beta": (case.alpha, case.beta) != (1, 1),
            "batch or vector": case.a_batch or case.b_batch or case.vector,
            "bias": bias,
            "fast_accum": case.fast_accum,
            "out=": case.out,
            "out_dtype": widens(case),
            "FP8 result": "scale_out" in case.roles,
            "zero points": case.zero_points,
        }
        refused = [name for name, there in extras.items() if there and name not in self.takes]
        return f"{short} takes no {refused[0]}" if refused else ""
