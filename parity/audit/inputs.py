"""A case's operands: generated, or read from the file that its config names."""

from pathlib import Path

import torch

from parity.audit.tensor_files import read_tensor
from parity.core.case import Case
from parity.core.config import Config
from parity.core.errors import InputError
from parity.numerics.operands import Operands, make_operand
from parity.numerics.tensors import format_of


def operands_of(case: Case, config: Config, device: str) -> Operands:
    file = config.operand_files.get(case.operands)
    if case.operands and not file:
        raise InputError(f"the operands of {case.name} were not saved with the run.")
    return {
        role: _stored(case, role, file).to(device)
        if file and role != "g"
        else make_operand(case, config.seed, device, role)
        for role in case.shapes
    }


def _stored(case: Case, role: str, file: Path) -> torch.Tensor:
    tensor = read_tensor(f"{file}:{role}")
    wanted = case.shapes[role], case.out_dtype if role == "c" else case.dtype
    if (tensor.shape, format_of(tensor)) != wanted:
        raise InputError(
            f"{file}: {role} is {list(tensor.shape)} in {format_of(tensor)}, but {case.name} needs "
            f"{list(wanted[0])} in {wanted[1]}. Correct the sweep's shape or dtype."
        )
    return tensor
