"""How a GEMM cuts and orders its sum over K. The plan and the tensor core decide every bit."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product

# Partial sums are added in rising k:
#   wide    stored and added in the accumulator's format
#   narrow  each rounded to the output format, then added in the accumulator's format
#   serial  each added to a running total, which is rounded to the output format every time
MERGES = ("wide", "narrow", "serial")
# How fp32 operands are cut to TF32: to nearest with ties to even or away from zero, or truncated.
TF32_ROUNDINGS = ("even", "away", "zero")
# How the sums of a slice's lanes are added:
#   chain   from the first to the last
#   tree    the upper half to the lower half, again and again
#   dot     as cuBLAS's dot kernel does, which also has its own way to add the slices
#   paired  as chain; then the slices share half as many buffers, which the last slice adds up
FOLDS = ("chain", "tree", "dot", "paired")
MOST_LANES = 1024
MOST_LANES_PER_TERM = 128  # of a slice. Hopper's cuBLAS has up to 32.
# How a sum x is multiplied by the scales of A and of B:
#   joint    x * (a * b)
#   a_first  (x * a) * b
#   b_first  (x * b) * a
SCALINGS = ("joint", "a_first", "b_first")
USUAL_PROMOTION = 128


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
    # If not 0, this many threads, called lanes, share each slice, as in cuBLAS's vector kernels.
    # They use fused multiply-add in every format.
    lanes: int = 0
    run: int = 1  # the values of k that a lane takes in a row, before the next lane's turn
    chunk: int = 0  # if not 0, a lane sums this many values apart, then adds them to its total
    fold: str = "chain"
    # FP8 only. The tensor core sums each run of this many values of k from zero, and the run is
    # then promoted: added to an fp32 total. 0 never promotes, which is fast accumulation.
    promote: int = USUAL_PROMOTION
    scaling: str = "joint"
    # Each of the `dealt` slices takes its share of the blocks in one run, the longer runs first.
    # Only the verdict replays this.
    balanced: bool = False

    def splits(self, k: int) -> int:
        """The slices that are not empty; 1 means unsplit."""
        blocks = max(1, -(-k // self.width)) if self.width else 1
        return min(blocks, self.dealt or blocks)

    @property
    def is_valid(self) -> bool:
        """Whether our kernel can follow it."""
        counts = self.width, self.lead, self.dealt, self.lanes, self.run - 1, self.chunk
        return (
            all(0 <= count < 2**40 for count in (*counts, self.promote))
            and self.lanes <= MOST_LANES
            and self.merge in MERGES
            and self.tf32 in ("", *TF32_ROUNDINGS)
            and self.fold in FOLDS
            and self.scaling in SCALINGS
            and not self.balanced
        )

    @property
    def is_within_limits(self) -> bool:
        """For a plan from a file. Idle lanes cost the twin as much as busy ones."""
        return self.is_valid and not 0 < self.width * MOST_LANES_PER_TERM < self.lanes

    def __str__(self) -> str:
        parts = [f"width={self.width}" if self.width else "unsplit"]
        parts += [f"dealt={self.dealt}"] if self.dealt else []
        parts += [f"merge={self.merge}"] if self.merge != "wide" else []
        parts += [f"lead={self.lead}"] if self.lead else []
        parts += ["half_step"] if self.half_step else []
        parts += [f"tf32={self.tf32}"] if self.tf32 else []
        parts += [f"lanes={self.lanes}"] if self.lanes else []
        parts += [f"run={self.run}"] if self.run != 1 else []
        parts += [f"chunk={self.chunk}"] if self.chunk else []
        parts += [f"fold={self.fold}"] if self.fold != "chain" else []
        parts += [f"promote={self.promote}"] if self.promote != USUAL_PROMOTION else []
        parts += [f"scaling={self.scaling}"] if self.scaling != "joint" else []
        return " ".join(parts)


def slice_widths(k: int, counts: Iterable[int], grains: Iterable[int]) -> set[int]:
    """As libraries choose them: K over a count of slices, rounded up to a multiple of a grain."""
    return {-(-k // (count * grain)) * grain for count, grain in product(counts, grains)}
