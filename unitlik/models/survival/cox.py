"""Cox's (1972) proportional hazards model, with a term for each row.

The baseline hazard is a nuisance parameter, whose maximum is hₖ = 1 / Σⱼ wⱼₖ exp(ηⱼ) at each step k, where wⱼₖ is 1
while row j is at risk (Breslow 1974). A row's term is its full log-likelihood there:

    δᵢ (ηᵢ + log h(tᵢ)) - exp(ηᵢ) Σₖ wᵢₖ hₖ.

The terms add up to the partial likelihood less the number of events, and a term's gradient is its score residual.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from unitlik.likelihood.base import Derivatives, Likelihood, Parameter, SearchHints, TermDerivatives
from unitlik.likelihood.capabilities import GroupModel, Traits
from unitlik.likelihood.interaction import MOST_INTERACTION_CELLS, GroupLayout
from unitlik.models.regressions.families import Poisson
from unitlik.models.regressions.regression import Regression
from unitlik.models.survival.risk_sets import EventSampler, RiskSets
from unitlik.models.survival.row_derivatives import row_derivatives
from unitlik.numerics.arrays import ALL, Array, Rows, membership, quiet
from unitlik.numerics.design import DesignFactors, Predictor, factorise
from unitlik.numerics.links import Log
from unitlik.numerics.tolerances import TINY

_LARGEST_PREDICTOR = 300
_ELEMENTS = 2**19


@dataclass(eq=False)
class Cox(Likelihood):
    """Risk sets couple the terms: `take` rebuilds them, and some terms alone are not the likelihood of their rows."""

    sets: RiskSets
    design: Array
    offset: Array
    parameters: tuple[Parameter, ...]
    start: Array

    concave = True
    traits = Traits(separates_baselines=True)

    def __post_init__(self) -> None:
        if not len(self.sets.cases):
            raise ValueError("No row has an event, so the data say nothing about a hazard ratio.")
        self.n_terms = len(self.design)
        self.hints = SearchHints(cheap_hessian=self.design.size * len(self.parameters) <= 50_000)
        self._last: dict[str, tuple[bytes, Any]] = {}

    def remembered(self, name: str, work: Callable[[], Any], *arguments: Array) -> Any:
        """Return `work()`, or its last result. Callers ask for a few rows at a time, and each answer needs them all."""
        key, last = b"|".join(each.tobytes() for each in arguments), self._last.get(name)
        if last is None or last[0] != key:
            last = self._last[name] = key, work()
        return last[1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": {}}

    @property
    def constant(self) -> float:
        return float(len(self.sets.cases))

    def centred(self, values: Array) -> Array:
        """Subtract the mean of the cases with which each row is compared. No term changes, and less cancels."""
        components, cases = self.sets.components, self.sets.cases
        total = membership(components[cases], components.max() + 1)
        means = total @ values[cases] / np.maximum(total.sum(axis=1), 1)[:, None]
        centred = values - means[components]
        centred[components == 0] = 0
        return centred

    @cached_property
    def within(self) -> Array:
        """The centred design. A column that never varies within a risk set is exactly 0."""
        components = self.sets.components
        member = np.zeros(components.max() + 1, int)
        member[components] = np.arange(self.n_terms)
        return self.centred(self.design - self.design[member][components])

    @cached_property
    def _offset(self) -> Array:
        return self.centred(self.offset[:, None])

    def risks(self, moves: Array) -> tuple[Array, Array]:
        """Return the rows' predictors and relative risks, (n, B), from the centred design times the coefficients."""
        eta = moves + self._offset
        if max(eta.max(), -eta.min()) > _LARGEST_PREDICTOR:
            # Where a covariate all but ranks the events, the risks span more than a double can hold.
            eta = eta.astype(np.longdouble)
        return eta, np.exp(eta)

    def batches(self, count: int, width: int = 1) -> list[slice]:
        """Cut `count` points into sets small enough to hold `width` numbers for each row at each."""
        size = max(_ELEMENTS // (self.n_terms * width), 1)
        return [slice(first, first + size) for first in range(0, count, size)]

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        return np.array(self.remembered("terms", lambda: self._all_terms(theta), theta)[:, rows])

    def _all_terms(self, theta: Array) -> Array:
        sets, terms = self.sets, np.empty((len(theta), self.n_terms))
        for some in self.batches(len(theta)):
            eta, risk = self.risks(self.within @ theta[some].T)
            hazard = 1 / sets.at_risk(risk)
            own = -risk * sets.over_follow_up(hazard)
            own[sets.cases] += eta[sets.cases] + sets.at_own_event(np.log(hazard))
            terms[some] = own.T
        return terms

    def loglik(self, theta: Array) -> Array:
        return self.derivatives(theta, np.empty((theta.shape[1], 0)), 0).value

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        """The information is Σᵢ Λᵢ xᵢxᵢ' - Σₖ x̄ₖx̄ₖ', with expected events Λ and the risk sets' means x̄."""
        sets, (batch, size) = self.sets, (len(theta), basis.shape[1])
        value, gradient = np.empty(batch), np.empty((batch, size))
        hessian = np.empty((batch, size, size) if order > 1 else 0)
        moves = self.within @ basis if order > 1 else basis
        for some in self.batches(batch, max(size, 1) if order > 1 else 1):
            eta, risk = self.risks(self.within @ theta[some].T)
            totals = sets.at_risk(risk)
            value[some] = sets.event @ eta - np.log(totals).sum(axis=0) - len(totals)
            if order:
                expected = risk * sets.over_follow_up(1 / totals)
                gradient[some] = (sets.event - expected.T) @ self.within @ basis
            if order > 1:
                means = (sets.at_risk(risk[..., None] * moves[:, None]) / totals[..., None]).swapaxes(0, 1)
                hessian[some] = means.swapaxes(1, 2) @ means - (moves.T * expected.T[:, None]) @ moves
        value[~np.isfinite(value)] = -np.inf
        return Derivatives(value, gradient, hessian)

    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> TermDerivatives:
        """The scores are exact. The information is the row's part of the expected one, to a close approximation."""

        def work() -> TermDerivatives:
            moves = self.centred(self.design @ np.c_[theta, basis])
            return row_derivatives(self.sets, self.risks(moves[:, :1])[1], moves[:, 1:])

        return TermDerivatives(*(np.array(each[rows]) for each in self.remembered("derivatives", work, theta, basis)))

    @quiet
    def with_baseline_held(self, theta: Array) -> Likelihood:
        """That is a Poisson regression of the events (Whitehead 1980)."""
        risk = self.relative_risks(theta)
        expected = (risk * self.sets.over_follow_up(1 / self.sets.at_risk(risk)))[:, 0].astype(float)
        design, start = np.c_[np.ones(self.n_terms), self.design - self.design.mean(axis=0)], np.r_[0, theta]
        predictor = Predictor(slice(0, len(start)), design, np.log(expected.clip(TINY)) - design @ start)
        family, parameters = Poisson(Log()), (Parameter("baseline"), *self.parameters)
        return Regression(family, family.columns(self.sets.event.astype(float)), [predictor], parameters, start)

    def by_event(self) -> tuple[Likelihood, Array, Array]:
        cases = self.sets.cases
        return _ByEvent(self), cases, self.sets.times[self.sets.last[cases] - 1]

    @cached_property
    def _factor(self) -> DesignFactors:
        return factorise(self.within, None)

    @cached_property
    def basis(self) -> Array:
        return self._factor.whitening * np.sqrt(np.count_nonzero(self.sets.components) / len(self.sets.cases))

    @property
    def aliased(self) -> Array:
        return self._factor.aliased

    @property
    def neutral(self) -> Array:
        return np.zeros(len(self.parameters))

    def take(self, rows: Array) -> Self:
        """Whole copies of the data, one after another, are replicates: each has risk sets of its own."""
        sets, (copies, rest) = self.sets.take(rows), divmod(len(rows), self.n_terms)
        if copies > 1 and not rest and (rows.reshape(copies, -1) == np.arange(self.n_terms)).all():
            sets = sets.stratified(np.arange(len(rows)) // self.n_terms)
        return replace(self, sets=sets, design=self.design[rows], offset=self.offset[rows])

    def relative_risks(self, theta: Array) -> Array:
        """Return the rows' relative risks at one parameter vector, as a column."""
        return self.risks(self.within @ theta[:, None])[1]

    def _sampler(self, theta: Array) -> EventSampler:
        return self.remembered(
            "sampler", lambda: self.sets.sampler(self.relative_risks(theta)[:, 0].astype(float)), theta
        )

    @quiet
    def score_draws(self, theta: Array, direction: Array, rng: np.random.Generator) -> Iterator[Array]:
        """They take the baseline hazard as known, which in large data hardly changes them."""
        sets, risk, moves = self.sets, self.relative_risks(theta), self.within @ direction[:, None]
        means = sets.at_each_time(sets.at_risk(risk * moves) / sets.at_risk(risk))[:, 0].astype(float)
        return self._sampler(theta).score_draws(moves[:, 0], means, rng)

    @quiet
    def simulate(self, theta: Array, rng: np.random.Generator) -> Self:
        sampler = self._sampler(theta)
        # The real data had an event, so the draws are conditioned on that too.
        while not len((sets := sampler.draw(rng)).cases):
            pass
        return replace(self, sets=sets, start=theta)

    def group_model(self, codes: Array, direction: Array) -> GroupModel:
        """Each group has its own baseline hazard."""
        return GroupModel(replace(self, sets=self.sets.stratified(codes)), codes, np.eye(len(self.parameters)))

    def with_interaction(self, layout: GroupLayout, codes: Array, theta: Array) -> Self:
        if self.n_terms * layout.n_groups > MOST_INTERACTION_CELLS:
            raise ValueError(f"{self.n_terms:,} rows in {layout.n_groups} groups are too many for a Cox model.")
        design = layout.interaction(self.design, codes)
        return replace(self, design=design, parameters=layout.parameters(self), start=layout.common(theta))

    def events(self) -> tuple[Array, Array, bool]:
        # Rows that enter late may be pieces of one subject's follow-up.
        return self.sets.event.astype(float), self.counts, not self.sets.enters_late.any()

    def effective_observations(self) -> float:
        return float(len(self.sets.cases))

    def bartlett_factor(self, uses: Array) -> float:
        """With D events and k other coefficients it is near D / (D - k) in simulations. One alone does no harm."""
        events, others = len(self.sets.cases), self.basis.shape[1] - 1
        return events / max(events - others, events / 3) if others > 1 else 1.0

    def design_columns(self) -> Mapping[int, Array]:
        return dict(enumerate(self.design.T))


class _ByEvent(Likelihood):
    """The same partial likelihood with a term for each event, whose gradient is its Schoenfeld (1982) residual."""

    concave = True

    def __init__(self, model: Cox) -> None:
        self.model, self.parameters, self.start = model, model.parameters, model.start
        self.n_terms, self.basis = len(model.sets.cases), model.basis

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        def work() -> Array:
            sets, (eta, risk) = self.model.sets, self.model.risks(self.model.within @ theta.T)
            return (eta[sets.cases] - sets.at_own_event(np.log(sets.at_risk(risk)))).T

        return np.array(self.model.remembered("event terms", work, theta)[:, rows])

    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> TermDerivatives:
        residuals, variances = self.model.remembered("events", lambda: self._moments(theta, basis), theta, basis)
        return TermDerivatives.dense(residuals[rows], -variances[rows])

    def _moments(self, theta: Array, basis: Array) -> tuple[Array, Array]:
        model, sets, moves = self.model, self.model.sets, self.model.within @ basis
        risk = model.relative_risks(theta)
        totals, weighted = sets.at_risk(risk), risk * moves
        means, variances = sets.at_risk(weighted) / totals, np.empty((self.n_terms, *basis.shape[1:] * 2))
        for place in range(basis.shape[1]):
            products = sets.at_risk(weighted * moves[:, [place]]) / totals
            variances[:, place] = sets.at_own_event(products - means * means[:, [place]])
        return moves[sets.cases] - sets.at_own_event(means).astype(float), variances
