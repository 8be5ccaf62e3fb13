"""How much of a difference the earlier calls of two traces can account for."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from parity.core.formats import BF16, Format
from parity.tracing.calls import Call
from parity.tracing.pairing import Pairing
from parity.tracing.sketch import SKETCH_ROUNDING, Sketch, distance, stretch
from parity.worker.probes import SQUARES, SUM

# The code between two matmuls may magnify the largest earlier difference this many times.
# benchmarks/trace.py shows how far a healthy port stays below that, and faults above.
GROWTH = 12.0
# exp turns an absolute error into a relative one. So after a softmax or a loss, a difference grows
# with the size of the values that went in: by up to this much for each unit of their RMS.
_GROWTH_THROUGH_EXP = 4.0
_SQUASHED = 2.0  # the largest value that a softmax or a tanh gives, after dropout's rescaling
# Adam divides by the gradient's size, so an element near zero may change its update's sign. It
# may cross a ReLU's kink too. Noise of size d flips a share d of them: a distance of sqrt(d).
FLIPS = 3.0
_LOOK_BACK = 8  # calls
_CANCELLING = 1 / 16  # a share of sums that chance does not give. K may be this much of Q, K and V.
# Rounding errors hardly add to a tensor's length, so a wrong factor shows well within a coarse
# allowance. Healthy programs use a quarter of this share of it, mostly for rounded scalars.
_STRETCH = 1 / 4
_COARSE, _MANY = 1e-3, 256  # an allowance, and the elements over which errors average out


class History:
    def __init__(
        self,
        pairings: Sequence[Pairing],
        calls: tuple[Sequence[Call], Sequence[Call]],
        drift: Mapping[int, float],
        has_kinks: bool,
    ) -> None:
        """`drift` is the distance that healthy updates have left between the weights, by step."""
        self.level = 0.0  # the largest distance so far, or the coarsest format's rounding
        self.measured = 0.0  # the largest distance so far
        self._scalars = 0.0  # as `level`, but no scalar is rounded to fewer bits than bf16 has
        self.blamed: set[tuple[str, ...]] = set()  # pairs of parameters, by their identities
        self._calls, self._drift = calls, drift
        self._matched = {x.a.place for x in pairings}, {x.b.place for x in pairings}
        self._size = 0.0  # of the outputs that may have fed the present call
        self._is_backward = self._follows_loss = self._has_gradients = False
        self._has_kinks = has_kinks
        self._first_values: dict[tuple[object, ...], set[str]] = {}
        self._noisy: set[str] = set()  # trace A's layers whose bias has a gradient of mere noise

    def move_to(self, pairing: Pairing) -> None:
        both, drift = (pairing.a, pairing.b), self._drift.get(pairing.a.step, 0)
        unit = max(each.unit_roundoff for x in both for each in x.formats)
        self.level = max(self.level, drift, unit)
        self._scalars = max(self._scalars, self.measured, drift, min(unit, BF16.unit_roundoff))
        feeding = (x for side, call in enumerate(both) for x in self._feeding(side, call.place))
        self._size = max(map(output_size, feeding), default=0)
        self._follows_loss = pairing.a.backward and not self._is_backward
        self._has_gradients |= self._is_backward
        self._is_backward = pairing.a.backward
        # Where updates were recorded, `drift` accounts for such a bias.
        if pairing.a.backward and not self._drift and any(map(_sums_cancel, both)):
            self._noisy.add(pairing.a.layer)

    def add(self, distance: float) -> None:
        self.level, self.measured = max(self.level, distance), max(self.measured, distance)

    def _feeding(self, side: int, place: int) -> Iterator[Call]:
        """The last two matched calls before this one, and the unmatched ones among them."""
        count = 0
        for call in reversed(self._calls[side][max(place - _LOOK_BACK, 0) : place]):
            yield call
            count += call.place in self._matched[side]
            if count == 2:
                return

    def after_exp(self, size: float) -> float:
        """What it accounts for, once values of this size may have gone through a softmax."""
        return self.level * max(GROWTH, _GROWTH_THROUGH_EXP * size)

    def allowed(self, pairing: Pairing, role: str) -> float:
        """The distance that it accounts for in an operand of the present call."""
        is_squashed = max(x.largest for x in pairing.tensors(role)) <= _SQUASHED
        allowed = self.after_exp(self._size if is_squashed or self._follows_loss else 0)
        flips = self.level * math.prod(pairing.a.tensors[role].shape)
        if self._has_kinks and self._is_backward and flips >= 1:
            return max(allowed, FLIPS * math.sqrt(self.level))
        return allowed

    def is_stretched(self, pairing: Pairing, role: str) -> bool:
        allowed = self.allowed(pairing, role) * self._scalars / (self.level or 1)
        is_operand = role != "c" and role not in pairing.reordered
        return is_operand and is_stretched(*pairing.tensors(role), allowed)

    def has_noisy_bias(self, pairing: Pairing) -> bool:
        """Adam makes full steps of such noise, as in K's bias, which no output depends on."""
        return pairing.a.layer in self._noisy

    def was_trained(self, pairing: Pairing, role: str) -> bool:
        """Whether an optimizer has changed this parameter, so that it follows from gradients."""
        x = pairing.a.tensors[role]
        place = pairing.a.layer, role == "c", x.shape[2] if role == "c" else math.prod(x.shape)
        if place not in self._first_values and pairing.a.step:
            return True  # such as one that a fused layer takes in evaluation
        if not self._has_gradients or place not in self._first_values:
            self._first_values.setdefault(place, set()).add(identity(x, role))
        return identity(x, role) not in self._first_values[place]


def _sums_cancel(call: Call) -> bool:
    """Of a weight's gradient: K runs over tokens, so one operand's sums are the bias's gradient."""
    room = GROWTH * call.formats[0].unit_roundoff
    both = filter(None, (call.tensors["a"].rows, call.tensors["b"].columns))
    return (call.batch, call.weights) == (1, []) and any(
        np.mean(np.abs(x.bins[:, SUM]) < room * np.sqrt(x.bins[:, SQUARES])) >= _CANCELLING
        for x in both
    )


def is_stretched(x: Sketch, y: Sketch, allowed: float) -> bool:
    """Whether their lengths differ by more than errors within this allowance would make them."""
    is_asked = allowed > _COARSE and math.prod(x.shape) >= _MANY
    return is_asked and stretch(x, y) > _STRETCH * (allowed + distance(x, y))


def growth_through_exp(size: float, *outputs: Sketch) -> float:
    """What a softmax or a loss may make of a difference in values of this RMS, if it gave these."""
    return _GROWTH_THROUGH_EXP * size if all(x.largest <= _SQUASHED for x in outputs) else 0


def change_of_format(formats: set[Format], size: float) -> float:
    """The most by which a parameter of this RMS changes when it is rounded to the other format."""
    if len(formats) < 2:
        return SKETCH_ROUNDING
    # Scales keep the values of their formats clear of underflow.
    underflow = max((x.smallest_subnormal for x in formats if x.size > 1), default=0)
    return 1.5 * (max(each.unit_roundoff for each in formats) + underflow / (size or 1))


def identity(x: Sketch, role: str) -> str:
    """The same for a parameter's transpose, and for a bias that is repeated over more rows."""
    return f"{x.rms if role == 'c' else x.norm:.11e}"


def in_any_view(x: Sketch) -> object:
    """The same for any view of a whole tensor. Normalised ones differ too little in norm alone."""
    return identity(x, "a"), x.largest, math.prod(x.shape)


def output_size(call: Call) -> float:
    """The RMS of its output, not counting a mask's huge values."""
    a, b, out = (call.tensors[role] for role in ("a", "b", "out"))
    return min(out.rms, abs(call.alpha) * a.rms * b.rms * call.sizes["k"])
