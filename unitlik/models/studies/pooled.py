"""The likelihood of a meta-analysis: a term for each study, in the parameters that the studies share.

Study i has the effect xᵢ'β + τzᵢ, with zᵢ standard normal (Hardy and Thompson 1996). The likelihood can have several
local maxima in τ, so starting values come from a scan of its normal approximation.
"""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special

from unitlik.likelihood.base import (
    Derivatives,
    Inequalities,
    Likelihood,
    Parameter,
    SearchHints,
    Structure,
    TermDerivatives,
    VarianceComponents,
)
from unitlik.likelihood.capabilities import BetweenStudies, GroupModel, Traits
from unitlik.likelihood.interaction import GroupLayout
from unitlik.models.studies.alone import own_heights
from unitlik.models.studies.base import Studies
from unitlik.models.studies.table import StudyTable
from unitlik.numerics.arrays import ALL, Array, Rows, blocks, quiet
from unitlik.numerics.design import DesignFactors, Predictor, factorise
from unitlik.numerics.jet import Jet
from unitlik.numerics.tolerances import NEGLIGIBLE
from unitlik.wording import counted

_UNINFORMATIVE_WEIGHT = 1e-3
"""The relative weight of a study with a flat likelihood in starting values. Above 0, it keeps the design's rank."""
TAU_NEAR_ZERO = 1e-4
"""In standard errors: below this, the score in tau² is taken from the curvature in tau."""
_SAME_TAU = 1e-3
"""As a share of the smallest standard error: a tau this near to a scanned one is at it."""
_PROBLEMS_AT_ONCE = 1024
_SCANNED_STUDIES = 30
_SCANNED_TAUS = 9
_REMEMBERED_POINTS, _REMEMBERED_TERMS = 4096, 100_000
_NEGLIGIBLE_DROP = 30.0
"""A start this far below the best in log-likelihood is not tried."""
_BELIES_ZERO = 0.05
"""A test of a common effect is reported beside a tau of 0 if its p-value is below this."""


@dataclass(eq=False)
class MetaAnalysis(Likelihood):
    """Study effects are `design @ coefficients`, plus a normal deviation if tau is the last parameter.

    A study's own parameters are maximised inside its term, so time is linear in the number of studies.
    """

    studies: Studies
    design: Array
    parameters: tuple[Parameter, ...]
    derived: Mapping[str, str] = field(default_factory=dict)
    held: Array | None = None
    """The studies' own parameters, (n_own, m), if they are not to be maximised."""

    def __post_init__(self) -> None:
        self.n_terms, self.width = self.design.shape
        self.is_random = len(self.parameters) > self.width
        self.concave, self.hints = self.studies.concave and not self.is_random, SearchHints(cheap_hessian=True)
        self.structure = Structure(self.derived, dispersions=(self.width,) * self.is_random)
        if self.studies.has_corner and self.width > 1:
            self.studies = self.studies.with_round_corners()
        self._recent: dict[bytes, Jet] = {}
        self._table: tuple[StudyTable, Array] | None = None
        """A table of terms, with each study's place in it. No field, since a model of other data must not keep it."""

    def check_size(self) -> None:
        if self.is_random and self.n_terms <= np.linalg.matrix_rank(self.design):
            raise ValueError(
                f"Random effects need more studies than coefficients, but there are {counted(self.n_terms, 'study')} "
                f"and {counted(self.width, 'coefficient')}. Use effects='common'."
            )

    @property
    def constant(self) -> float:
        return self.studies.constant

    @quiet
    def solve(self, theta: Array, rows: Rows = ALL) -> tuple[Jet, Array]:
        """Return the jets, (B, n), in each study's mean effect and tau, and the own parameters, (n_own, B, n)."""
        problems, shape = self._problems(theta, rows)
        jet, own = self.at_effects(*problems)
        return jet.shaped(shape), own.reshape(len(own), *shape)

    def _problems(self, theta: Array, rows: Rows) -> tuple[tuple[Array, Array, Array], tuple[int, ...]]:
        """Return the mean, tau and study of each term at each point, and the shape that they were flattened from."""
        means = theta[:, : self.width] @ self.design[rows].T
        study = np.tile(np.arange(self.n_terms)[rows], len(theta))
        return (means.ravel(), np.repeat(theta[:, -1], means.shape[1]), study), means.shape

    @quiet
    def _term_jets(self, theta: Array, rows: Rows = ALL) -> Jet:
        """Return the jets of `solve`, from the table wherever there is one."""
        if self._table is None:
            return self.solve(theta, rows)[0]
        ((mean, tau, study), shape), (table, places) = self._problems(theta, rows), self._table
        jet = table.terms(mean, tau, places[study])
        if (rest := np.isnan(jet.value)).any():
            jet.put(rest, self.at_effects(mean[rest], tau[rest], study[rest])[0])
        return jet.shaped(shape)

    def for_many_refits(self) -> Self:
        studies = self.studies
        is_smooth = not (studies.has_corner or studies.all_one_sided) and np.isinf(studies.effect_range).all()
        if not (self.is_random and is_smooth) or studies.is_normal or self.held is not None or self._table:
            return self
        tabulated = copy(self)
        tabulated._table, tabulated._recent = self._shared_table, {}
        return tabulated

    @cached_property
    def _shared_table(self) -> tuple[StudyTable, Array]:
        table = StudyTable(self.studies, self.design @ self.start[: self.width])
        # The usual tiles are made now, since each worker would otherwise make them again.
        means = self.start + np.linspace(-4, 4, 9)[:, None] * self.basis[:, :-1].mean(axis=1)
        for tau in np.linspace(0, self.start[-1] + 4 * self.basis[-1, -1], 5):
            table.terms(*self._problems(np.c_[means[:, :-1], np.full(len(means), tau)], ALL)[0])
        return table, np.arange(self.n_terms)

    def at_effects(self, mean: Array, tau: Array, study: Array) -> tuple[Jet, Array]:
        """Return the same for a flat batch of studies, each at its own mean and tau."""
        jet, own = Jet.zeros(1 + self.is_random, mean.shape), np.zeros((self.studies.n_own, len(mean)))
        wanted = np.flatnonzero(~self.studies.uninformative[study])
        for block in blocks(len(wanted), 1, _PROBLEMS_AT_ONCE * (1 if self.is_random else 16)):
            some = wanted[block]
            held = None if self.held is None else self.held[:, study[some]]
            if self.is_random:
                found, own[:, some] = self.studies.random(mean[some], tau[some], study[some], held)
            else:
                found, own[:, some] = self.studies.common(mean[some], study[some], held)
            jet.put(some, found)
        return jet, own

    def _jets(self, theta: Array) -> Jet:
        # Solvers ask for a value and then for its derivatives, and each focus finds the mode again.
        recent, key = self._recent, theta.tobytes()
        if key not in recent:
            if len(theta) > 1:
                return self._term_jets(theta)
            if len(recent) >= min(_REMEMBERED_POINTS, _REMEMBERED_TERMS // self.n_terms):
                self._recent = recent = {}
            recent[key] = self._term_jets(theta)
        return recent[key]

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        return self._term_jets(theta, rows).value

    def loglik(self, theta: Array) -> Array:
        if len(theta) > 1:
            return super().loglik(theta)
        return np.fmax(self._jets(theta).value.sum(axis=1), -np.inf)

    def _moves(self, basis: Array, rows: Rows = ALL) -> Array:
        """Return how each study's mean effect, and tau, move along `basis`: (n, 1 or 2, q)."""
        means = self.design[rows] @ basis[: self.width]
        return np.stack([means, np.broadcast_to(basis[-1], means.shape)][: 1 + self.is_random], axis=1)

    @quiet
    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        (value, gradient, hessian), moves = self._jets(theta), self._moves(basis)
        weighted = np.einsum("klbn,nlq->bnkq", hessian, moves).reshape(len(theta), -1, basis.shape[1])
        total = moves.reshape(-1, basis.shape[1]).T @ weighted
        return Derivatives(np.fmax(value.sum(axis=1), -np.inf), np.einsum("kbn,nkq->bq", gradient, moves), total)

    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> TermDerivatives:
        jet = self._term_jets(theta[None], rows).at(np.array(0))
        cornered = self.studies.on_corner(self.design[rows] @ theta[: self.width], np.arange(self.n_terms)[rows])
        jet.gradient[0, cornered] = 0
        return TermDerivatives(self._moves(basis, rows), jet.gradient.T, -jet.hessian.T)

    def weights(self, tau: float) -> Array:
        """Return the weights that the rough estimates would have if they were normal."""
        return np.where(self.studies.uninformative, _UNINFORMATIVE_WEIGHT, 1) / (self.studies.guess[1] ** 2 + tau**2)

    def variance_components(self, theta: Array) -> VarianceComponents | None:
        """Take each study for a normal estimate with its rough standard error. The component is tau²."""
        if not self.is_random:
            return None
        directions = self.basis[:, :-1]
        weights, moves = self.weights(theta[-1]) * ~self.studies.uninformative, self.design @ directions[: self.width]

        def score() -> Array:
            # The likelihood is even in tau, so its slope in tau² at 0 is half its curvature in tau.
            jet, near_zero = self._jets(theta[None]), theta[-1] < TAU_NEAR_ZERO * self.basis[-1, -1]
            return np.array([(jet.hessian[1, 1] if near_zero else jet.gradient[1] / theta[-1]).sum() / 2])

        information, slope = ((moves.T * each) @ moves for each in (weights, -(weights**2)))
        return VarianceComponents(directions, information, slope[None], np.c_[weights @ weights / 2], score)

    def linear_parameters(self) -> Array:
        return (np.arange(len(self.parameters)) < self.width) & self.studies.is_normal

    @cached_property
    def _level(self) -> Array:
        """The coefficients that come closest to an effect of 1 in every study."""
        level = Predictor(ALL, self.design).closest(np.ones(self.n_terms))
        return np.where(np.abs(level * self.design).max(axis=0) > NEGLIGIBLE, level, 0)

    @quiet
    def between_studies(self, theta: Array) -> BetweenStudies:
        """I² and the typical variance are those of Higgins and Thompson (2002)."""
        weights = self.studies.guess[1][~self.studies.uninformative] ** -2.0
        design = self.design[~self.studies.uninformative]
        leverage = np.sum((design @ factorise(design, weights).whitening) ** 2, axis=1) * weights if len(design) else 0
        df = len(weights) - round(np.sum(leverage))
        variance = df / np.sum(weights * (1 - leverage)) if df else np.nan
        together = np.r_[self._level * np.allclose(self.design @ self._level, 1), [0] * self.is_random]
        # A curve with heavy tails bends up far from its peak, which says nothing of the study's weight.
        curvature = self._jets(theta[None]).hessian[0, 0, 0]
        information = np.abs(curvature) if self.studies.concave else self.weights(theta[-1] * self.is_random)
        found = BetweenStudies(information, np.nan, variance, together)
        if self.is_random:
            found = found._replace(i_squared=theta[-1] ** 2 / (theta[-1] ** 2 + variance), counts=(len(weights),))
        if not df or (self.is_random and theta[-1] > 0):
            return found
        ratio, cautious = self._disagreement(theta)
        test = ratio, df, float(special.chdtrc(df, cautious))
        if self.is_random:  # a few precise studies that agree can put tau at 0, however far away the rest are
            return found._replace(disagreement=test if test[2] < _BELIES_ZERO else None)
        return found._replace(i_squared=1 - df / max(cautious, df), disagreement=test)

    def _disagreement(self, theta: Array) -> tuple[float, float]:
        """Return the likelihood ratio against an effect for each study, and a version that is not above χ².

        Sparse counts inflate the ratio but not Pearson's statistic. Estimated spreads take Bartlett's factor.
        """
        studies, jet = self.studies, self._jets(theta[None])
        deviances = np.fmax(2 * (own_heights(studies) - jet.value[0]), 0)
        if not studies.concave:
            return deviances.sum(), deviances @ np.fmax(1 - (studies.n_own + 0.5) / studies.sizes, 0.25)
        pearson = np.where(jet.gradient[0] == 0, 0, jet.gradient[0] ** 2 / np.abs(jet.hessian[0, 0]))
        return deviances.sum(), min(deviances.sum(), pearson.sum())

    def _approximate(self, tau: float) -> tuple[Array, float]:
        """Return the best parameters at one tau if the rough estimates were normal, and their log-likelihood."""
        estimate, weights = self.studies.guess[0], self.weights(tau)
        coefficients = Predictor(ALL, self.design, weights=weights).closest(estimate)
        loglik = (np.log(weights).sum() - weights @ (estimate - self.design @ coefficients) ** 2) / 2
        return np.r_[coefficients, [tau] * self.is_random], loglik

    @cached_property
    @quiet
    def _candidates(self) -> Array:
        """Return a point near each maximum that can be foreseen, with the best first."""
        estimate, error = self.studies.guess
        found = [self._approximate(0.0)[0]]
        if not self.studies.concave:
            found = self._peaks_along_shift(found[0])
        if self.studies.has_corner or np.isfinite(self.studies.effect_range[1]):
            found.append(np.zeros(len(self.parameters)))
        if self.width >= self.n_terms and np.isfinite(peaks := self.studies.known_peaks()).all():
            found.append(np.r_[Predictor(ALL, self.design).closest(peaks), [0] * self.is_random])
        if self.is_random:
            widest = np.hypot(np.ptp(estimate), np.median(error))
            points, heights = zip(*map(self._approximate, np.geomspace(error.min() / 3, widest, 12)), strict=True)
            maxima = _local_maxima(np.r_[self._approximate(0.0)[1], heights])
            # Far from the estimate a branch with a large tau can be the highest, even if it has no local maximum.
            found += [points[each - 1] for each in maxima if each] or [self._approximate(widest / 2)[0]]
        candidates = np.clip(found, *self.bounds)
        logliks = np.concatenate([self.loglik(each[None]) for each in candidates])
        return candidates[np.argsort(-logliks, kind="stable")[: np.sum(logliks >= logliks.max() - _NEGLIGIBLE_DROP)]]

    def _peaks_along_shift(self, theta: Array) -> list[Array]:
        """Shift all effects together across the most precise studies' estimates, and return the local maxima."""
        estimate, error = self.studies.guess
        residuals = estimate - self.design @ theta[: self.width]
        knots = np.r_[0, residuals[np.argsort(error)[:_SCANNED_STUDIES]], np.quantile(residuals, np.linspace(0, 1, 9))]
        knots = np.unique(knots)
        shifts = np.sort(np.r_[knots, (knots[1:] + knots[:-1]) / 2])
        together = np.r_[self._level, [0] * self.is_random]
        sizes = self.studies.sizes
        rough = [-sizes @ np.log1p(((residuals - shift) / error) ** 2 / sizes) / 2 for shift in shifts]
        near = rough > np.max(rough) - _NEGLIGIBLE_DROP
        points, logliks = theta + shifts[:, None] * together, np.full(len(shifts), -np.inf)
        logliks[near] = self.loglik(points[near])
        return [points[each] for each in sorted(_local_maxima(logliks), key=lambda each: -logliks[each])[:6]]

    @cached_property
    def start(self) -> Array:  # type: ignore[override]
        return self._candidates[0]

    def starts(self) -> Array:
        return super().starts() if self.concave else self._candidates

    @quiet
    def rivals(self, theta: Array) -> Array:
        """Scan tau, from 0 itself, with the mean effect held, and return the other peaks."""
        if not self.is_random or self.width > 1:
            return self.starts()
        estimate, error = self.studies.guess
        means, tau = self.design[:, 0] * theta[0], theta[1]
        widest = np.abs(estimate - means).max() + error.min()
        taus = np.r_[0, np.geomspace(error.min() / 2, widest, _SCANNED_TAUS)]
        points = np.c_[np.full(len(taus), theta[0]), taus]
        jet = self._term_jets(points)
        rising = np.r_[jet.hessian[1, 1, 0].sum(), jet.gradient[1, 1:].sum(axis=1)] > 0
        # A peak lies wherever a rise is followed by a fall. The one that `theta` is on needs no second look.
        after = np.flatnonzero(np.r_[True, rising] & ~np.r_[rising, False])
        edges = np.r_[-1, taus + _SAME_TAU * error.min(), np.inf]
        others = after[(tau <= edges[after]) | (tau > edges[after + 1])]
        found = points[others.clip(max=len(taus) - 1)]
        # Where studies have heavy tails, the mean can have several peaks at one tau too.
        return found if self.studies.concave or len(self._candidates) < 3 else np.r_[found, self._candidates]

    @cached_property
    def _factor(self) -> DesignFactors:
        return factorise(self.design, self.weights(self.start[-1] * self.is_random))

    @cached_property
    def basis(self) -> Array:
        whitening = self._factor.whitening
        if not self.is_random:
            return whitening
        basis = np.pad(whitening, (0, 1))
        basis[-1, -1] = (self.weights(self.start[-1]) ** 2).sum() ** -0.25 / 2
        return basis

    @property
    def aliased(self) -> Array:
        return np.pad(self._factor.aliased, ((0, int(self.is_random)), (0, 0)))

    @cached_property
    def inequalities(self) -> Inequalities:
        own, (lower, upper) = super().inequalities, self.studies.effect_range
        if np.isinf(upper) or self.width == 1:
            return own
        rows = np.pad(np.unique(self.design, axis=0), ((0, 0), (0, int(self.is_random))))
        return Inequalities(np.r_[own.normals, rows, -rows], np.r_[own.limits, np.repeat([lower, -upper], len(rows))])

    @quiet
    def frozen(self, theta: Array) -> Self:
        if not self.studies.n_own and not self.studies.profiles_in_jet:
            return self
        studies = self.studies if self.is_random else self.studies.holding(self.design @ theta)
        return replace(self, studies=studies, held=self.solve(theta[None])[1][:, 0])

    def with_design(self, design: Array, coefficients: tuple[Parameter, ...]) -> Self:
        return replace(self, design=design, parameters=(*coefficients, *self.parameters[self.width :]))

    def take(self, rows: Array) -> Self:
        held = None if self.held is None else self.held[:, rows]
        taken = replace(self, studies=self.studies.take(rows), design=self.design[rows], held=held)
        taken._table = self._table and (self._table[0], self._table[1][rows])
        return taken

    @quiet
    def simulate(self, theta: Array, rng: np.random.Generator) -> Self:
        effects = rng.normal(self.design @ theta[: self.width], theta[-1] if self.is_random else 0)
        own = self.solve(theta[None])[1][:, 0] if self.studies.n_own else np.empty((0, self.n_terms))
        drawn = replace(self, studies=self.studies.draw(effects, own, rng), held=None)
        if self.is_random:  # its own candidates cost more than its fit, and `starts` still has them
            drawn.start = theta
        return drawn

    def stand_in(self) -> Self:
        studies = self.studies.stand_in()
        return self if studies is self.studies else replace(self, studies=studies, held=None)

    @property
    def traits(self) -> Traits:
        return Traits(
            separates_baselines=True, profiled_terms=self.studies.n_own > 0, estimates_level=self.studies.is_level
        )

    def with_interaction(self, layout: GroupLayout, codes: Array, theta: Array) -> Likelihood | None:
        if layout.moved.max() >= self.width:
            return None
        return MetaAnalysis(self.studies, layout.interaction(self.design, codes), layout.parameters(self))

    def group_model(self, codes: Array, direction: Array) -> GroupModel | None:
        """To compare single studies, remove tau: their own effects replace it."""
        if not self.is_random or codes.max() + 1 != self.n_terms or direction[-1]:
            return None
        common = MetaAnalysis(self.studies, self.design, self.parameters[:-1])
        return GroupModel(common, codes, np.eye(len(self.parameters))[:, :-1])


def _local_maxima(values: Array) -> list[int]:
    padded = np.r_[-np.inf, values, -np.inf]
    return np.flatnonzero((values >= padded[:-2]) & (values > padded[2:])).tolist() or [0]
