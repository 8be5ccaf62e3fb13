"""The probe of a convolution. The left factor of its product, which has no patches, is sparse."""

import math
from collections.abc import Mapping, Sequence
from typing import cast

import torch

from parity.numerics import forms
from parity.numerics.operands import Operands
from parity.numerics.tensors import torch_dtype
from parity.ops.conv.case import Conv
from parity.ops.conv.lowering import lower
from parity.ops.probe import LIVE_TERMS, Answered, Probe, Round


class ConvProbe(Probe):
    case: Conv

    def __init__(self, case: Conv) -> None:
        filters, channels, taps = *case.weight[:2], math.prod(case.kernel)
        # The sparse factor is viewed as outer x lines x inner, and k runs over outer and inner.
        if case.grad == "a":
            self.view, terms, lines = (filters, channels, taps), case.m * taps, channels
        elif case.grad:
            self.view, terms, lines = (
                (case.input[0], filters, case.n),
                case.input[0] * case.n,
                case.m,
            )
        else:
            self.view, terms, lines = (1, filters, case.k), case.k, case.m
        super().__init__(case, terms, {case.factors[0]: lines}, LIVE_TERMS)
        self.bytes += case.copied_elements * case.dtype.size

    def operands(self, round: Round, device: torch.device) -> Operands:
        generator = torch.Generator(device).manual_seed(round.key)

        def draw(top: int, shape: Sequence[int]) -> torch.Tensor:
            return torch.randint(top, shape, generator=generator, device=device, dtype=torch.int8)

        values = {role: 2 * draw(2, each.shape) - 1 for role, each in self.case.roles.items()}
        if "c" in values:  # from 1 to 4 in size, so that a dropped bias shows in every element
            values["c"] *= 1 + draw(4, values["c"].shape)
        if self.stride > 1:
            outer, line, inner = (torch.arange(size, device=device) for size in self.view)
            k = (outer[:, None, None] * len(inner) + inner) % self.terms
            live = k % self.stride == (line[:, None] + round.shift) % self.stride
            values[round.sparse] *= live.view(values[round.sparse].shape)
        return {role: each.to(torch_dtype(self.case.dtype)) for role, each in values.items()}

    @staticmethod
    def fill(memory: torch.Tensor, rounds: Sequence[tuple[Round, Mapping[str, int]]]) -> None:
        for round, starts in rounds:
            probe = cast(ConvProbe, round.probe)
            for role, values in probe.operands(round, memory.device).items():
                flat = memory[starts[role] :].view(values.dtype)
                forms.view(probe.case.roles[role], flat).copy_(values)

    @staticmethod
    def count_wrong(memory: torch.Tensor, rounds: Sequence[Answered]) -> list[int]:
        counts = []
        for round, start, _ in rounds:
            probe = cast(ConvProbe, round.probe)
            product = lower(probe.case, probe.operands(round, memory.device))
            right = product.a.double() @ product.b.double()  # exact, for such small integers
            right = (right if product.c is None else right + product.c).flatten()
            result = memory[start:].view(torch_dtype(probe.case.dtype))[: len(right)]
            counts.append(len(right) - ((result - right).abs() < 0.5).sum())
        return torch.stack(counts).tolist()
