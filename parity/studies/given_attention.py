"""The tensors of an attention that a user gives to `check`, and the case that they amount to."""

from dataclasses import dataclass

import torch

from parity.core.errors import InputError
from parity.core.formats import Format
from parity.core.operand import spell_shape
from parity.numerics.tensors import format_of
from parity.ops.attention.block import Block
from parity.ops.attention.case import case_of
from parity.ops.op import Tensor
from parity.store.tensors import RAW_BITS, from_bits, in_format
from parity.studies.given import Interpretation, Results


@dataclass(frozen=True, slots=True)
class GivenAttention:
    """Each result claims to be the output, or the gradient of the role `grad`."""

    operands: dict[str, torch.Tensor]  # q, k, v, and perhaps mask and g
    results: Results  # with none, the backends compute them
    is_causal: bool = False
    scale: float | None = None
    grad: str = ""
    dtype: Format | None = None
    output: torch.Tensor | None = None  # of the forward pass, if the results are gradients

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [*self.results.values(), *self.operands.values()]

    def interpret(self) -> Interpretation:
        rank = self.operands["q"].dim()
        operands = {role: self._read(each, role) for role, each in self.operands.items()}
        settings = {"mask": "causal" * self.is_causal, "scale": self.scale, "grad": self.grad}
        case, _ = case_of(
            {role: _described(each) for role, each in operands.items()},
            settings | {"operands": "supplied"},
        )
        if self.grad and (seen := _described(operands["g"]))[:2] != (
            case.out_shape,
            case.dtype.long_name,
        ):
            raise InputError(
                f"grad_output is {spell_shape(seen.shape)} in {seen.dtype}, but the output is "
                f"{spell_shape(case.out_shape)} in {case.dtype.long_name}."
            )
        if case.mask == "boolean":
            operands["mask"] = operands["mask"].view(torch.int8)
        if self.output is not None and self.output.numel() == (g := operands["g"]).numel():
            # A keyless query whose output is zero gave no key any weight, so it adds nothing.
            is_zero = (self.output.reshape(g.shape) == 0).all(-1, keepdim=True).to(g.device)
            operands["g"] = g.masked_fill(
                is_zero & Block(case, **operands).keyless().to(g.device), 0
            )
        results = {
            name: self._in_format(each, name, case.dtype)[(None,) * (4 - rank)]
            for name, each in self.results.items()
        }
        is_guessed = self.operands["q"].dtype == RAW_BITS and not self.dtype
        notes = ["16-bit integers were read as the bits of bf16. For fp16, add --dtype fp16."]
        return Interpretation(case, operands, results, case, notes * is_guessed)

    def _read(self, tensor: torch.Tensor, role: str) -> torch.Tensor:
        """With four sizes. As in PyTorch, the batch and the heads may be left out."""
        if role == "mask":  # without the repeats of an expanded one
            tensor = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
            tensor = from_bits(tensor, self.dtype, role) if tensor.dtype == RAW_BITS else tensor
            return tensor[(None,) * (4 - tensor.dim())]
        missing = 4 - max(self.operands["q"].dim(), 2)
        return self._in_format(tensor, role.upper(), self.dtype)[(None,) * missing]

    def _in_format(self, tensor: torch.Tensor, name: str, format: Format | None) -> torch.Tensor:
        tensor = from_bits(tensor, format, name)
        is_widened = self.dtype and format_of(tensor).size > self.dtype.size
        return (
            in_format(tensor, self.dtype, name, "--dtype") if self.dtype and is_widened else tensor
        )


def _described(tensor: torch.Tensor) -> Tensor:
    return Tensor(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), tensor.stride())
