"""How a GEMM cuts and orders its sum over K. The plan and the tensor core decide every bit."""

from dataclasses import dataclass

# Partial sums are added in rising k:
#   wide    stored and added in the accumulator's format
#   narrow  each rounded to the output format, then added in the accumulator's format
#   serial  each added to a running total, which is rounded to the output format every time
MERGES = ("wide", "narrow", "serial")
# How fp32 operands are cut to TF32: to nearest with ties to even or away from zero, or truncated.
TF32_ROUNDINGS = ("even", "away", "zero")


@dataclass(frozen=True, slots=True)
class Plan:
    width: int = 0  # slice i covers k from i * width; 0 leaves K whole
    merge: str = "wide"
    # Each slice starts with its length modulo `lead`, padded with zeros to whole tensor-core
    # steps, and the rest follows. 0 takes the leftover last.
    lead: int = 0
    half_step: bool = False  # each tensor-core instruction takes half its products
    tf32: str = ""  # empty: fp32 operands go through fused multiply-add
    # If not 0, blocks of `width` are dealt in turn to this many slices, like cards.
    dealt: int = 0

    def splits(self, k: int) -> int:
        """The slices that are not empty; 1 means unsplit."""
        blocks = max(1, -(-k // self.width)) if self.width else 1
        return min(blocks, self.dealt or blocks)

    def __str__(self) -> str:
        parts = [f"width={self.width}" if self.width else "unsplit"]
        parts += [f"dealt={self.dealt}"] if self.dealt else []
        parts += [f"merge={self.merge}"] if self.merge != "wide" else []
        parts += [f"lead={self.lead}"] if self.lead else []
        parts += ["half_step"] if self.half_step else []
        parts += [f"tf32={self.tf32}"] if self.tf32 else []
        return " ".join(parts)
