"""A case with its operands, which are generated or read from the file that its config names."""

import math
from dataclasses import replace
from pathlib import Path

import torch

from parity.audit import budget
from parity.backends import Job, Partial
from parity.core.case import Case
from parity.core.config import Config
from parity.core.errors import InputError
from parity.core.labels import Detail
from parity.core.operand import is_companion
from parity.numerics.operands import Operands, make_operand
from parity.numerics.product import Product, as_part, spread
from parity.numerics.tensors import format_of
from parity.ops.matmul.case import Matmul
from parity.ops.matmul.lowering import make_part
from parity.store.tensors import in_format, read_mask, read_tensor

_GLANCE = 16, 4  # the outputs in the sample of a settled case, and its most rows or columns


def make_job(case: Case, config: Config, device: str) -> Job:
    return Job.of(case, operands_of(case, config, device))


def make_partial(case: Case, config: Config, why: Detail) -> Partial | None:
    """Evenly spaced rows and columns, or None if even their operands are past the CPU's budget."""
    most = max(config.cpu_budget // 4, 2**20)
    if math.prod(case.batch) > most:
        return None
    if isinstance(case, Matmul) and _has_lines(case):
        # Its lines can be made alone. The scales are made whole, and the columns for every group.
        scales = sum(x.buffer_length for role, x in case.roles.items() if is_companion(role))
        if case.k * budget.SAMPLE_SIDE * max(len(case.groups), 1) + scales > most:
            return None
        whole = math.prod(case.batch), case.m, case.n
        size = _GLANCE if case in config.settled else budget.sample_size(case.k, config.cpu_budget)
        chosen = spread(whole, *size)
        part = make_part(case, config.seed, chosen)
        if case.addend is not None:
            bias = make_operand(case, config.seed, "cpu", "c")[chosen[2]].expand(part.shape)
            part = replace(part, c=bias.contiguous(), alpha=case.alpha, beta=case.beta)
        return Partial(case, part, whole, chosen, why)
    copies = 0 if isinstance(case, Matmul) else case.copied_elements  # a broadcast is mostly a view
    if budget.operand_elements(case) + copies > most:
        return None
    if budget.outputs(case) > config.cpu_budget and case.grad:
        return None
    if not isinstance(product := make_job(case, config, "cpu").problem, Product):
        return None
    chosen = spread(product.shape, *budget.sample_size(product.k, config.cpu_budget))
    return Partial(case, product.select(as_part(chosen, product)), product.shape, chosen, why)


def _has_lines(case: Matmul) -> bool:
    is_bias = case.addend == (case.n,) and case.is_plain and not case.vector
    return (case.addend is None or is_bias) and not (case.grad or case.operands)


def operands_of(case: Case, config: Config, device: str) -> Operands:
    file = config.operand_files.get(case.operands)
    if case.operands and not file:
        raise InputError(f"the operands of {case.name} were not saved with the run.")
    return {
        role: _stored(case, role, file).to(device)
        if file and role != "g"
        else make_operand(case, config.seed, device, role)
        for role in case.roles
    }


def _stored(case: Case, role: str, file: Path) -> torch.Tensor:
    format = case.roles[role].format
    wanted = case.roles[role].shape, format.held
    if role == "mask" and format.is_integer:
        tensor = (read_mask(f"{file}:{role}") != 0).to(torch.int8)
    else:
        tensor = read_tensor(f"{file}:{role}", format)
    if format != format.held or is_companion(role):
        tensor = in_format(tensor, format, f"{file}: {role}", "the case's")
    if is_companion(role) and tensor.numel() == math.prod(wanted[0]) == 1:
        tensor = tensor.reshape(wanted[0])
    if (tensor.shape, format_of(tensor)) != wanted:
        raise InputError(
            f"{file}: {role} is {list(tensor.shape)} in {format_of(tensor)}, but {case.name} needs "
            f"{list(wanted[0])} in {wanted[1]}. Correct the sweep's shape or dtype."
        )
    return tensor
