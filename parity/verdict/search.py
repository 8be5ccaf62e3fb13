"""Finds the model that best gives a sample, a stage at a time, and lets faults compete with it."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from parity.core.labels import Detail, Label
from parity.verdict.activation import activation_rows, asked_form
from parity.verdict.epilogue import output_rows, scalar_rows, store_rows
from parity.verdict.faults import fault_rows
from parity.verdict.fit import THRESHOLD, Fit, Test
from parity.verdict.flushing import flushed_addend_rows, flushed_operand_rows, flushed_sum_rows
from parity.verdict.merges import merge_rows
from parity.verdict.models import Model, Row
from parity.verdict.operands import operand_rows
from parity.verdict.promotion import promotion_rows
from parity.verdict.quantised import decoding_rows, unscaled_sum_rows
from parity.verdict.sample import Sample
from parity.verdict.scan import MIN_FOR_STATISTICS

GROSS = 1 / 24  # of the result's root mean square: an error that a user would see
_MISFIT = 0.1  # nats for each inexact element, which a model may lose by being only approximate
_CLEARLY = 2  # times as much as it leaves, a loss must explain for the search to stop there
_NEARLY_ALL = 1 / 64  # of the errors may be left by a fault that is named without a caveat
_ROUNDS = 3


class _Table(NamedTuple):
    stage: str  # a field of `Model`
    rows: Callable[[Sample, Fit], Iterator[Row]]  # given the best fit with the plain row there
    # What those rows depend on, so that they are made again when it changes.
    depends_on: Callable[[Model], Hashable] = lambda model: None


_PROMOTIONS = _Table("summation", promotion_rows)
_DECODINGS = _Table("operands", decoding_rows)
_UNSCALED_SUMS = _Table("summation", unscaled_sum_rows)
_OUTPUTS = _Table("output", output_rows)
_STORES = _Table("stores", store_rows)
_SCALARS = _Table("scalars", scalar_rows)
_ACTIVATIONS = _Table("activation", lambda x, fit: activation_rows(x, fit.test.tolerance))
_OPERANDS = _Table("operands", operand_rows, lambda model: model.output.format)
_FLUSHED_ADDENDS = _Table("scalars", flushed_addend_rows, lambda model: model.operands.detail)
_FLUSHED_OPERANDS = _Table(
    "operands", flushed_operand_rows, lambda model: (model.scalars, model.output)
)
_FLUSHED_SUMS = _Table("summation", flushed_sum_rows)
_MERGES = _Table("summation", merge_rows, lambda model: (model.operands, model.output.format))
_FAULTS = _Table(
    "fault", fault_rows, lambda model: (model.operands, model.summation, model.scalars)
)
# The likeliest and the cheapest come first.
_LOSSES = (
    _PROMOTIONS,
    _UNSCALED_SUMS,
    _DECODINGS,
    _OUTPUTS,
    _STORES,
    _SCALARS,
    _STORES,
    _ACTIVATIONS,
    _OPERANDS,
    _FLUSHED_OPERANDS,
    _FLUSHED_ADDENDS,
    _FLUSHED_SUMS,
    _MERGES,
)
_BESIDE_A_FAULT = (_PROMOTIONS, _STORES, _SCALARS, _FAULTS)


class Search:
    def __init__(self, sample: Sample, *, probed: bool, beyond_bound: bool) -> None:
        self.sample, self.probed = sample, probed
        plain = Model(activation=asked_form(sample))
        self.test = Test(sample, plain, beyond_bound)
        self._fits: dict[Model, Fit] = {}
        self._settles: dict[Fit, bool] = {}
        self._rows: dict[Hashable, Iterator[Row]] = {}
        # The best model without a fault that fits, and that has the evidence that it needs.
        self.excuse: Fit | None = None
        self.plain = self._try(plain)
        self._descend(self.plain, _LOSSES)
        # Cut operands may have explained a part of a merge's errors by chance.
        self._descend(self.plain, (_MERGES, _STORES, _SCALARS))
        # And beside a merge's errors, those of rounded weights are too small to be noticed.
        for fit in () if self.is_settled else list(self._neighbours(plain, _DECODINGS)):
            if fit.model.operands.detail.verdict == "rounding":
                self._descend(fit, (_MERGES, _STORES))

    @property
    def is_settled(self) -> bool:
        """Whether the excuse leaves too little unexplained for any other model to displace it."""
        if (excuse := self.excuse) and excuse not in self._settles:
            self._settles[excuse] = self._leaves_little(excuse)
        return excuse is not None and self._settles[excuse]

    def _leaves_little(self, excuse: Fit) -> bool:
        if not excuse.model.losses:
            return excuse.cost <= THRESHOLD
        if excuse.model.summation.size is not None or self._needs_evidence(self.plain):
            return False
        return self._lead(excuse) > max(THRESHOLD, _CLEARLY * (excuse.cost - THRESHOLD))

    def detail(self) -> Detail:
        """A wrong result gets a bare `large errors` if no pattern names it."""
        if self.excuse and self.is_settled:
            return self.excuse.model.detail
        firm = [x for x in self._fits.values() if x.possible and not x.model.output.is_loose]
        replays = [self.plain, *(x for x in firm if x.model.summation.size is None)]
        best = min(replays, key=_with_losses)
        # A fault's own errors may have made any of these look best.
        healthy = sorted((x for x in replays if not x.model.losses), key=_with_losses)
        promoted = [x for x in healthy if x.model.summation.replay]
        for start in dict.fromkeys((best, *healthy[:1], *promoted[:1])):
            for fault in sorted(self._neighbours(start.model, _FAULTS), key=_with_losses)[:1]:
                self._descend(fault, _BESIDE_A_FAULT)
        tried = sorted(self._fits.values(), key=_with_losses)
        innocent = [x for x in tried if not x.model.fault.detail]
        # A fault gets no credit for what the rest of its model explains.
        faults = [x for x in tried if x.cost < self._try(self._with(x.model, "fault")).cost]
        faults = [x for x in faults if not self._adds_nothing(x.model)]
        for excuse in filter(self._is_believed, innocent) if self.excuse else ():
            if not self._is_refuted(excuse, best, faults):
                return excuse.model.detail
            if excuse.model.summation.size is None:  # else a costlier model may yet give the bits
                break
        return self._name(faults, best)

    def _descend(self, fit: Fit, tables: Sequence[_Table]) -> None:
        """Changes one stage at a time, for as long as that lowers the cost."""
        for _ in range(_ROUNDS):
            before = fit
            for table in tables:
                for tried in () if self.is_settled else self._neighbours(fit.model, table):
                    # Any error is a little likelier under a looser last rounding, so nothing
                    # is built on one.
                    if not tried.model.output.is_loose and tried.cost < fit.cost:
                        fit = tried
                    if self.is_settled:
                        return
            if fit is before:
                return

    def _neighbours(self, model: Model, table: _Table) -> Iterator[Fit]:
        plain = self._try(self._with(model, table.stage))
        if table is not _FAULTS:
            yield plain
        key = table, table.depends_on(model)
        if key not in self._rows:
            self._rows[key] = itertools.tee(table.rows(self.sample, plain), 1)[0]
        # A row may take the place of roundings that were found before it.
        sums = {stage: getattr(model, stage) for stage in ("fault", "operands", "summation")}
        bases, rows = (model, self.plain.model._replace(**sums)), copy(self._rows[key])
        for changed in (self._with(base, table.stage, row) for row in rows for base in bases):
            # Noise of an unknown size would hide a fault, or how the output was rounded.
            is_hidden = changed.output.is_loose or changed.fault.detail
            if changed.summation.size is None or not is_hidden:
                yield self._try(changed)

    def _with(self, model: Model, stage: str, row: Row | None = None) -> Model:
        """With this row at that stage, or else with the plain one."""
        changes: dict[str, Any] = {stage: row or getattr(self.plain.model, stage)}
        return model._replace(**changes)

    def _try(self, model: Model) -> Fit:
        if model not in self._fits:
            self._fits[model] = fit = self.test.fit(model)
            excuse = self.excuse
            is_better = excuse is None or _with_losses(fit) < _with_losses(excuse)
            if not model.fault.detail and fit.possible and is_better and self._is_believed(fit):
                self.excuse = fit
                # A loss that was found early may have stood in for one that was found later.
                for stage, row in zip(Model._fields, model, strict=True):
                    if row in model.losses:
                        self._try(self._with(model, stage))
        return self._fits[model]

    def _is_believed(self, fit: Fit) -> bool:
        """A loss that libraries make by default need only fit. Any other must beat mere noise."""
        summation, losses = fit.model.summation, fit.model.losses
        if not fit.fits or self._adds_nothing(fit.model):
            return False
        if summation.size is not None and self._needs_evidence(fit):
            return self._lead(fit) > THRESHOLD
        # The probe has ruled out the faults that a few elements cannot.
        if self.probed and self.sample.weights.sum() < MIN_FOR_STATISTICS:
            return True
        if not all(row.usual for row in losses):
            return self._lead(fit) > 0
        # A replay's range may be so wide that it holds the exact value, and any fault near it.
        may_hide = losses and summation.replay and not summation.is_slight
        return not may_hide or self._lead(fit) + fit.overhead > -THRESHOLD

    def _adds_nothing(self, model: Model) -> bool:
        """Whether it has a fault or a loss beside a replay that gives the result by itself.

        A tensor core moves all sums to one side of a replay's range, and so may any slight change.
        """
        if not model.summation.is_chosen_replay:
            return False
        alone = model
        for stage, row in zip(Model._fields, model, strict=True):
            if stage != "summation" and row.detail.verdict in ("reduced", "wrong"):
                alone = self._with(alone, stage)
        return alone != model and self._try(alone).fits and not self._try(alone).excess.any()

    def _lead(self, fit: Fit) -> float:
        """The logarithm of its odds against mere noise. A merge gets no credit for other rows."""
        rivals = [self.plain]
        if fit.model.summation.is_chosen_replay:
            rivals.append(self._try(self._with(fit.model, "summation")))
        rival = min(min(x.cost_as_noise, x.cost_as_damage) for x in rivals)
        return rival - fit.cost + fit.model.summation.evidence

    def _needs_evidence(self, fit: Fit) -> bool:
        """Whether it leaves a gross error, in a result that the probe did not vouch for."""
        size = self.sample.rms(self.sample.scaled(self.sample.truth))
        return not self.probed and bool(np.abs(fit.gaps).max() > GROSS * size)

    def _is_refuted(self, excuse: Fit, best: Fit, faults: list[Fit]) -> bool:
        """A fault must fit, and be far likelier. Against a mere size, it may leave noise."""
        misfit = _MISFIT * float(self.sample.weights @ (excuse.excess > 0))
        costs = [x.cost + misfit for x in faults if x.fits]
        if excuse.model.summation.size is not None:
            bare = self._try(self._with(excuse.model, "summation"))
            # Noise may choose its shape, and so edge out a true size. The probe sees real noise.
            allowance = misfit if self.probed else 0
            costs += [bare.cost_as_noise + allowance, bare.cost_as_damage + misfit]
            # A replay that is only near leaves small errors, or noise all over. That is no fault.
            is_large = np.abs(best.gaps).max() > self.sample.rms(excuse.gaps)
            if is_large and best.cost_as_damage < best.cost_as_noise - THRESHOLD:
                costs.append(best.cost_as_damage + misfit)
            if not self.probed:
                costs += [x.cost + misfit for x in faults if not x.model.summation.detail]
        return any(excuse.cost - cost > self.test.margin for cost in costs)

    def _name(self, faults: list[Fit], best: Fit) -> Detail:
        likely = [x for x in faults if x.cost < min(best.cost_as_noise, best.cost_as_damage)]
        for fault in sorted(likely, key=lambda x: (not x.fits, _with_losses(x)))[:1]:
            label, text = fault.model.detail
            left = self.sample.rms(fault.gaps) / (self.sample.rms(best.gaps) or 1)
            if fault.fits or left < _NEARLY_ALL:
                return Detail(label, text)
            if left < 1 / 2:
                return Detail(label, f"{text}, or so it seems, since other errors remain")
        return Detail(Label.LARGE_ERRORS)


def _with_losses(fit: Fit) -> float:
    """Each loss of precision must beat the threshold on its own."""
    return fit.cost + fit.test.margin * len(fit.model.losses)
