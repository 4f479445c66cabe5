"""Several effects from each paper: the three-level meta-analysis (Konstantopoulos 2011), with a term for each paper.

Effect j of paper i is xᵢⱼ'β + τzᵢ + ωuᵢⱼ, with z and u standard normal, and ω called tau_within. The meta-analysis of
the single effects integrates over u, and a paper's term is the integral over z of the product of its effects' terms.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise, product
from typing import Self

import numpy as np
import pandas as pd
from scipy import ndimage

from unitlik.likelihood.base import (
    Derivatives,
    Likelihood,
    Parameter,
    SearchHints,
    Structure,
    TermDerivatives,
    VarianceComponents,
)
from unitlik.likelihood.capabilities import BetweenStudies, GroupModel, Traits
from unitlik.likelihood.interaction import GroupLayout
from unitlik.models.random_effects import average_over_effect, standardised
from unitlik.models.studies.base import ROUGH_MODE, Studies
from unitlik.models.studies.pooled import TAU_NEAR_ZERO, MetaAnalysis
from unitlik.numerics.arrays import ALL, Array, Rows, blocks, quiet
from unitlik.numerics.batched_newton import maximise
from unitlik.numerics.design import Predictor
from unitlik.numerics.jet import Jet
from unitlik.numerics.tolerances import NEGLIGIBLE
from unitlik.wording import counted

_RULES = (5, 7, 9, 13, 19, 27)
_RULE_ERROR = 1e-7
"""In a paper's term. The smallest Gauss-Hermite rule that is this close to the next is used."""
_SCANNED_TAUS = 9
_REMEMBERED_POINTS = 64
_EFFECTS_AT_ONCE = 2048
_NEGLIGIBLE_DROP = 5.0


def rank_within(design: Array, codes: Array) -> int:
    """Return how many coefficients the differences within papers can estimate."""
    means = pd.DataFrame(design).groupby(codes).transform("mean").to_numpy()
    return int(np.linalg.matrix_rank(design - means, NEGLIGIBLE * np.abs(design).max()))


@dataclass(eq=False)
class Multilevel(Likelihood):
    """The parameters are the coefficients, tau and, if the effects within a paper are random, tau_within."""

    within: MetaAnalysis
    """The single effects, as if tau were 0."""
    codes: Array
    """Each effect's paper."""
    derived: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        within = self.within
        self.studies, self.design, self.width = within.studies, within.design, within.width
        self.n_terms, self.hints = int(self.codes.max()) + 1, SearchHints(cheap_hessian=True)
        self.parameters = (
            *within.parameters[: self.width],
            Parameter("tau", lower=0.0),
            *within.parameters[self.width :],
        )
        self.structure = Structure(self.derived, dispersions=tuple(range(self.width, len(self.parameters))))
        self._order, self._sizes = np.argsort(self.codes, kind="stable"), np.bincount(self.codes)
        self._firsts = np.cumsum(self._sizes) - self._sizes
        self._recent: dict[bytes, Jet] = {}

    def check_size(self) -> None:
        between = max(int(np.linalg.matrix_rank(self.design)) - rank_within(self.design, self.codes), 1)
        if self.n_terms <= between:
            raise ValueError(
                f"tau needs more clusters than coefficients that only differ between them, but there are "
                f"{counted(self.n_terms, 'cluster')} and {counted(between, 'such coefficient')}. Use fewer moderators, "
                "or leave cluster out."
            )

    @property
    def constant(self) -> float:
        return self.within.constant

    def _members(self, papers: Array) -> tuple[Array, Array]:
        """Return the effects of these papers, one paper after another, and the place in `papers` of each."""
        sizes = self._sizes[papers]
        owner = np.arange(len(papers)).repeat(sizes)
        return self._order[(self._firsts[papers] - np.cumsum(sizes) + sizes)[owner] + np.arange(len(owner))], owner

    def conditional(self, theta: Array, papers: Array, shift: Array) -> Jet:
        """Return papers' jets in (shift, *coefficients, tau_within), if all their effects are shifted: (P, K).

        `theta`, (P, p), has a point for each of the `papers`.
        """
        rows, owner = self._members(papers)
        design, starts = self.design[rows], np.searchsorted(owner, np.arange(len(papers)))
        mean = (design * theta[owner, : self.width]).sum(axis=1)[:, None] + shift[owner]
        jet = self.within.at_effects(mean.ravel(), *(each.repeat(shift.shape[1]) for each in (theta[owner, -1], rows)))[
            0
        ]
        value, gradient, hessian = jet.shaped(mean.shape)
        # Each coordinate acts through an effect's mean, with a loading, or is tau_within itself.
        loadings = np.c_[np.ones(len(rows)), design, np.ones((len(rows), len(gradient) - 1))].T[:, :, None]
        through = (np.arange(len(loadings)) > self.width).astype(int)
        parts = value, gradient[through] * loadings, hessian[through[:, None], through] * loadings * loadings[:, None]
        return Jet(*(np.add.reduceat(each, starts, axis=-2) for each in parts))

    @quiet
    def _solve(self, theta: Array, papers: Array, nodes: int | None) -> Jet:
        """Return the jets in the parameters of a flat batch of papers, each at its own point."""
        (rows, owner), (estimate, error), tau = self._members(papers), self.studies.guess, theta[:, self.width]
        weights = ~self.studies.uninformative[rows] / (error[rows] ** 2 + self.within.is_random * theta[owner, -1] ** 2)
        residuals = estimate[rows] - (self.design[rows] * theta[owner, : self.width]).sum(axis=1)
        precision = 1 + tau**2 * np.bincount(owner, weights)

        def joint(z: Array, which: Array) -> Jet:
            jet = self.conditional(theta[which], papers[which], (tau[which] * z).T).leading(1)
            return standardised(Jet(*(each[..., 0] for each in jet)), z, tau[which][None, None])

        start = tau * np.bincount(owner, weights * residuals) / precision
        mode, jet, _ = maximise(joint, start[None], 3 * precision[None] ** -0.5, ROUGH_MODE, 60)
        width = np.fmax(-jet.hessian[0, 0], 1) ** -0.5
        value, gradient, hessian = average_over_effect(
            lambda shift, which: self.conditional(theta[which], papers[which], shift),
            0 * tau,
            tau,
            mode[0] + jet.gradient[0] * width**2,
            width,
            nodes=nodes,
        )
        # The likelihood is even in tau, and a search can stay at 0 only if the slope there is exactly 0.
        gradient[1] *= tau > 0
        order = np.r_[2 : 2 + self.width, 1, 2 + self.width : len(gradient)]
        return Jet(value, gradient[order], hessian[order[:, None], order])

    @cached_property
    def _nodes(self) -> int | None:
        """How many nodes the integral over z needs where it is hardest, or None for the adaptive rule."""
        theta, everyone = self.start.copy(), np.arange(self.n_terms)
        theta[self.width :] = [2 * np.hypot(theta[self.width], self._taus[1]), theta[-1] / 2][: len(theta) - self.width]
        values = ((nodes, self._solve(np.tile(theta, (self.n_terms, 1)), everyone, nodes).value) for nodes in _RULES)
        return next((nodes for (nodes, a), (_, b) in pairwise(values) if np.abs(a - b).max() < _RULE_ERROR), None)

    def _jets(self, theta: Array, rows: Rows = ALL) -> Jet:
        """Return the jets, (B, n). Solvers ask for one point's value and then for its derivatives."""
        papers, key = np.arange(self.n_terms)[rows], theta.tobytes()
        is_kept = len(theta) == 1 and np.array_equal(papers, np.arange(self.n_terms))
        if is_kept and key in self._recent:
            return self._recent[key]
        points, owners = theta.repeat(len(papers), axis=0), np.tile(papers, len(theta))
        jet = Jet.zeros(theta.shape[1], owners.shape)
        for some in blocks(len(owners), len(self.codes) // self.n_terms, _EFFECTS_AT_ONCE):
            jet.put(some, self._solve(points[some], owners[some], self._nodes))
        jet = jet.shaped((len(theta), len(papers)))
        if is_kept:
            self._recent = {**self._recent, key: jet} if len(self._recent) < _REMEMBERED_POINTS else {key: jet}
        return jet

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        return self._jets(theta, rows).value.copy()

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        value, gradient, hessian = (part.sum(axis=-1).T for part in self._jets(theta))
        return Derivatives(np.fmax(value, -np.inf), gradient @ basis, basis.T @ hessian @ basis)

    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> TermDerivatives:
        _, gradient, hessian = self._jets(theta[None], rows).at(np.array(0))
        return TermDerivatives.dense(gradient.T @ basis, basis.T @ hessian.T @ basis)

    def by_paper(self, per_effect: Array) -> Array:
        return np.add.reduceat(per_effect[self._order], self._firsts)

    def _tau_within(self, theta: Array) -> float:
        return theta[-1] * self.within.is_random

    def papers(self, theta: Array) -> "Papers":
        return Papers(self, self._tau_within(theta))

    def _whitened(self, columns: Array, tau: float, tau_within: float) -> tuple[Array, float]:
        """Return V^(-1/2) `columns` and log |V|, if the rough estimates were normal with covariance V."""
        weights = self.within.weights(tau_within)
        total = self.by_paper(weights)
        kept, means = (1 + tau**2 * total) ** -0.5, self.by_paper(weights[:, None] * columns) / total[:, None]
        whitened = np.sqrt(weights)[:, None] * (columns - ((1 - kept[:, None]) * means)[self.codes])
        return whitened, -np.log(weights).sum() - 2 * np.log(kept).sum()

    @cached_property
    def _taus(self) -> Array:
        estimate, error = self.studies.guess
        return np.r_[0, np.geomspace(error.min() / 3, np.hypot(np.ptp(estimate), np.median(error)), _SCANNED_TAUS)]

    def _peaks(self, coefficients: Array | None) -> Array:
        """Scan both deviations in the normal approximation, with the coefficients held or free. The best is first."""
        points, heights = [], []
        for taus in product(self._taus, self._taus if self.within.is_random else [0.0]):
            whitened, log_size = self._whitened(np.c_[self.design, self.studies.guess[0]], *taus)
            design, estimate = whitened[:, :-1], whitened[:, -1]
            best = Predictor(ALL, design).closest(estimate) if coefficients is None else coefficients
            points.append(np.r_[best, taus][: len(self.parameters)])
            heights.append(-(log_size + np.sum((estimate - design @ best) ** 2)) / 2)
        grid = np.reshape(heights, (len(self._taus), -1))
        is_peak = (grid == ndimage.maximum_filter(grid, 3, mode="nearest")) & (grid > grid.max() - _NEGLIGIBLE_DROP)
        return np.array(points)[sorted(np.flatnonzero(is_peak), key=lambda each: -heights[each])]

    @cached_property
    def _candidates(self) -> Array:
        return self._peaks(None)

    @cached_property
    def start(self) -> Array:  # type: ignore[override]
        return self._candidates[0]

    def starts(self) -> Array:
        # From a deviation of 0 a search may not see a peak that the normal approximation missed.
        inside = np.r_[self.start[: self.width], np.fmax(self.start[self.width :], np.median(self.studies.guess[1]))]
        return np.r_[self._candidates, inside[None]]

    def rivals(self, theta: Array) -> Array:
        peaks = self._peaks(theta[: self.width])
        steps = np.abs(
            np.searchsorted(self._taus, peaks[:, self.width :]) - np.searchsorted(self._taus, theta[self.width :])
        )
        return peaks[(steps > 1).any(axis=1)]

    @cached_property
    def basis(self) -> Array:
        taus = np.r_[self.start[self.width :], 0][:2]
        directions = self.within.basis[: self.width, : self.within.basis.shape[1] - self.within.is_random]
        whitened = self._whitened(self.design @ directions, *taus)[0]
        size, weights = len(self.parameters) - self.width, self.within.weights(taus[1])
        basis = np.pad(directions @ np.linalg.inv(np.linalg.qr(whitened, "r")), (0, size))
        scales = [np.sum(each**2) ** -0.25 / 2 for each in (1 / (1 / self.by_paper(weights) + taus[0] ** 2), weights)]
        basis[-size:, -size:] = np.diag(scales[:size])
        return basis

    @property
    def aliased(self) -> Array:
        return np.pad(self.within.aliased, ((0, 1), (0, 0)))

    def variance_components(self, theta: Array) -> VarianceComponents:
        """Take each effect for a normal estimate with its rough standard error. The components are the squares."""
        taus, size = theta[self.width :], len(theta) - self.width
        directions, weights = self.basis[:, :-size], self.within.weights(self._tau_within(theta))
        design, total = self.design @ directions[: self.width], self.by_paper(weights)
        kept = 1 / (1 + taus[0] ** 2 * total)
        shrink, sums = taus[0] ** 2 * kept, self.by_paper(weights[:, None] * design)
        # V⁻¹X, and its sum within each paper.
        solved, summed = weights[:, None] * (design - (shrink[:, None] * sums)[self.codes]), kept[:, None] * sums
        squares, cubes = self.by_paper(weights**2), self.by_paper(weights**3)
        cross, inner = kept**2 @ squares, np.sum(squares - 2 * shrink * cubes + (shrink * squares) ** 2)
        traces = np.array([[np.sum((kept * total) ** 2), cross], [cross, inner]])[:size, :size]

        def score() -> Array:
            _, gradient, hessian = (part.sum(axis=(-2, -1)) for part in self._jets(theta[None]))
            near_zero = taus < TAU_NEAR_ZERO * self.basis[-size:, -size:].diagonal()
            return np.where(near_zero, hessian.diagonal()[-size:], gradient[-size:] / np.where(near_zero, 1, taus)) / 2

        slopes = -np.array([summed.T @ summed, solved.T @ solved])[:size]
        return VarianceComponents(directions, design.T @ solved, slopes, traces / 2, score)

    def between_studies(self, theta: Array) -> BetweenStudies:
        single, total = self.within.between_studies(np.delete(theta, self.width)), np.sum(theta[self.width :] ** 2)
        counts = (self.n_terms, len(self.codes) - self.n_terms)[: len(theta) - self.width]
        variance, together = single.typical_variance, np.r_[single.together, 0]
        information = np.abs(np.einsum("i,ijn,j->n", together, self._jets(theta[None]).hessian[:, :, 0], together))
        return BetweenStudies(information, total / (total + variance), variance, together, counts)

    def linear_parameters(self) -> Array:
        return np.r_[self.within.linear_parameters(), False]

    def with_design(self, design: Array, coefficients: tuple[Parameter, ...]) -> Self:
        return replace(self, within=self.within.with_design(design, coefficients))

    def take(self, rows: Array) -> Self:
        effects, codes = self._members(np.asarray(rows))
        return replace(self, within=self.within.take(effects), codes=codes)

    @quiet
    def simulate(self, theta: Array, rng: np.random.Generator) -> Self:
        means = self.design @ theta[: self.width] + rng.normal(0, theta[self.width], self.n_terms)[self.codes]
        effects = rng.normal(means, self._tau_within(theta))
        studies = self.studies.draw(effects, np.empty((0, len(effects))), rng)
        drawn = replace(self, within=replace(self.within, studies=studies))
        drawn.start = theta
        return drawn

    @property
    def traits(self) -> Traits:
        return self.within.traits

    def with_interaction(self, layout: GroupLayout, codes: Array, theta: Array) -> Likelihood | None:
        if layout.moved.max() >= self.width:
            return None
        design = layout.interaction(self.design, codes[self.codes])
        return self.with_design(design, layout.parameters(self)[: design.shape[1]])

    def group_model(self, codes: Array, direction: Array) -> GroupModel | None:
        """To compare single papers, remove tau: their own effects replace it."""
        if codes.max() + 1 != self.n_terms or direction[self.width :].any():
            return None
        return GroupModel(self.within, codes[self.codes], np.delete(np.eye(len(direction)), self.width, axis=1))


@dataclass(frozen=True, eq=False)
class Papers(Studies):
    """Each paper as one study of its mean effect, with tau_within held."""

    fit: Multilevel
    tau_within: float

    def jet(self, effect: Array, own: Array, study: Array) -> Jet:
        theta = np.tile(np.r_[np.zeros(self.fit.width), self.tau_within], (len(study), 1))
        return Jet(*(each[..., 0] for each in self.fit.conditional(theta, study, effect[:, None]).leading(1)))

    def mean(self, per_effect: Array) -> Array:
        """Return each paper's weighted mean."""
        weights = self.fit.within.weights(self.tau_within)
        return self.fit.by_paper(weights * per_effect) / self.fit.by_paper(weights)

    def rough(self) -> tuple[Array, Array]:
        return self.mean(self.fit.studies.guess[0]), self.fit.by_paper(self.fit.within.weights(self.tau_within)) ** -0.5

    @cached_property
    def uninformative(self) -> Array:
        return self.fit.by_paper(1 - self.fit.studies.uninformative) == 0

    def known_peaks(self) -> Array:
        """A paper peaks at infinity if all its informative effects do, on one side."""
        studies, ends = self.fit.studies, [-np.inf, np.inf]
        others = (self.fit.by_paper(1 - (studies.uninformative | (studies.known_peaks() == end))) for end in ends)
        return np.select([each == 0 for each in others], ends, np.nan)

    def draw(self, effect: Array, own: Array, rng: np.random.Generator) -> Self:
        raise NotImplementedError("New data are drawn for the single effects.")
