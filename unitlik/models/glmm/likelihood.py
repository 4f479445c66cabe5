"""The generalised linear mixed model, with a term for each group.

Given its random effects u, normal with the covariance G, a group's rows follow a regression whose linear predictor is
x'β + z'u. The group's term is the log of its likelihood averaged over u.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg

from unitlik.errors import SearchError
from unitlik.likelihood.base import (
    Derivatives,
    Likelihood,
    Parameter,
    SearchHints,
    Structure,
    TermDerivatives,
    VarianceComponents,
)
from unitlik.likelihood.capabilities import GroupModel, HasEvents
from unitlik.likelihood.interaction import GroupLayout
from unitlik.models.glmm.given_effects import GroupedRows
from unitlik.models.glmm.groups import Groups
from unitlik.models.glmm.marginal import ROUGH_MODE, Accuracy, Marginal
from unitlik.models.glmm.working import WorkingInformation, working_information
from unitlik.models.random_effects import has_valid_variances
from unitlik.models.regressions.families import Family
from unitlik.models.regressions.regression import Regression
from unitlik.numerics.arrays import ALL, Array, Rows, quiet
from unitlik.numerics.design import factorise
from unitlik.numerics.dual import ScalarJet
from unitlik.numerics.jet import Jet
from unitlik.numerics.links import Link
from unitlik.numerics.tolerances import NEGLIGIBLE, ROUNDING

_FLOOR = 2e-4
"""A variance is raised to this over the most information in a group. The Taylor series back errs by its cube."""
_DENSITY_ROUNDING = 2e-15
"""The rounding in a row's log-density, as a share of its largest part. No rule can get below it."""
_WORST_ERROR = 1e-3
"""A search may pass through points whose integrals are this far out. The estimate itself is held to much more."""
_MODERATE = 0.5
"""The variance that moderate random effects add to a linear predictor."""
_LEAST_WEIGHT = 1e-4
"""The share of its typical information that a row keeps in the working model, even under separation."""
# How many groups and rows are worked on at once, for one, two and three effects.
_GROUPS_AT_ONCE, _ROWS_AT_ONCE = (8192, 2048, 256), 2**21
_PRECISE_MODE = 1e-14
"""The Newton decrement for predicted effects that are shown."""


@dataclass(frozen=True)
class _TotalSpread(Link):
    """A search coordinate for a variance v that is linear in √(v + `within`), and moves as v does at `total`.

    The coefficients grow in proportion to that spread, so the ridge that leads to a large variance is straight.
    """

    within: float
    total: float

    def mean(self, eta: Array) -> ScalarJet:
        slope, curvature = np.sqrt(self.within / self.total), 1 / (2 * self.total)
        return eta * (slope + curvature * eta / 2), slope + curvature * eta, np.full(np.shape(eta), curvature)

    def predictor(self, mean: Array) -> Array:
        return 2 * np.sqrt(self.total) * mean / (np.sqrt(mean + self.within) + np.sqrt(self.within))


@dataclass(eq=False)
class GeneralisedMixed(Likelihood):
    """The parameters are those of the `fixed` regression, and then the lower triangle of G, row by row."""

    fixed: Regression
    random: Array
    """(n, d): the random effects' design."""
    groups: Groups
    variances: tuple[Parameter, ...]
    start: Array
    tolerance: float
    """How closely two quadrature rules must agree on a group's term."""
    derived: Mapping[str, str] = field(default_factory=dict)
    may_be_bimodal: bool = False
    """Whether to look for one maximum at a small variance and another at a large one."""

    def __post_init__(self) -> None:
        first, size = len(self.fixed.parameters), self.random.shape[1]
        self.parameters, self.n_terms = (*self.fixed.parameters, *self.variances), len(self.groups)
        self.counts = self.groups.sizes.astype(float)
        self.slots = np.zeros((size, size), int)
        """Where each entry of G is among the parameters."""
        lower = np.tril_indices(size)
        self.slots[lower] = self.slots.T[lower] = first + np.arange(len(self.variances))
        self.covariances = (self.slots,) * (size > 1)
        variances, shapes = tuple(range(first, len(self.parameters))), self.fixed.structure.shapes
        self.structure = Structure(self.derived, dispersions=variances, shapes=shapes)
        self._recent: tuple[bytes, Marginal] | None = None

    @cached_property
    def hints(self) -> SearchHints:  # type: ignore[override]
        transforms = dict(self.fixed.hints.transforms)
        if not self.covariances:
            within = self.n_terms / (self.typical_information @ self.random[:, 0] ** 2)
            transforms[len(self.parameters) - 1] = _TotalSpread(within, within + self.start[-1])
        return SearchHints(cheap_hessian=True, noisy_when_wide=True, transforms=transforms)

    @property
    def constant(self) -> float:
        return self.fixed.constant

    @cached_property
    def typical_information(self) -> Array:
        """Roughly each row's information on its linear predictor."""
        fixed = self.fixed
        at = [each(fixed.start[None], slice(1)) for each in fixed.predictors]
        weights = np.ones(fixed.n_terms) if fixed.weights is None else fixed.weights
        return weights * fixed.density.typical_information(fixed.data, at)[0]

    @cached_property
    def _scaling(self) -> Array:
        """T, (d, d), for which the effects Tu have a design whose mean square is the identity."""
        square = self.random.T @ self.random / len(self.random)
        # Some groups alone, as in a refit, may not vary a slope's variable.
        diagonal = np.where(square.diagonal() > 0, square.diagonal(), 1 / ROUNDING)
        return np.linalg.cholesky(square + ROUNDING * np.diag(diagonal)).T

    @cached_property
    def _rows(self) -> GroupedRows:
        fixed = self.fixed
        return GroupedRows(
            fixed.density, fixed.data, fixed.weights, self.groups, self.random @ np.linalg.inv(self._scaling)
        )

    @cached_property
    def _accuracy(self) -> Accuracy:
        rows, codes = self._rows, self.groups.codes
        floor = _FLOOR / max(np.bincount(codes, self.typical_information * (rows.loadings**2).sum(axis=1)).max(), 1)
        sizes = (1 + rows.data["y"] * np.log1p(rows.data["y"])) * (1 if rows.weights is None else rows.weights)
        return Accuracy(floor, self.tolerance + _DENSITY_ROUNDING * np.bincount(codes, sizes))

    def roughly(self, error: float) -> Self:
        """Return the form that a posterior is integrated from. With several effects, even that takes many minutes."""
        if self.covariances:
            raise ValueError(
                "A prior, or an integrated likelihood, is too slow for a GLMM with correlated random slopes. "
                "Run a sampler and pass its draws=, or fit one random effect."
            )
        return replace(self, tolerance=max(tolerance_for(error, self.n_terms), self.tolerance))

    def _scaled(self, theta: Array) -> Array:
        """Return the covariances, (B, d, d), of the effects Tu."""
        return self._scaling @ theta[:, self.slots] @ self._scaling.T

    def _marginal(self, theta: Array, chosen: Array) -> Marginal:
        # A solver asks for a value, and then for the derivatives at the same point.
        key, recent = theta.tobytes() + chosen.tobytes(), self._recent
        if recent is None or recent[0] != key:
            predictors = [each(theta, ALL) for each in self.fixed.predictors]
            self._recent = recent = key, Marginal(self._rows, predictors, self._scaled(theta), chosen, self._accuracy)
        return recent[1]

    def _marginals(self, theta: Array, rows: Rows) -> Iterator[tuple[Array, slice, Marginal]]:
        """Yield some valid points of the batch, some positions in `rows`, and their integrals."""
        chosen, valid = np.arange(self.n_terms)[rows], np.flatnonzero(has_valid_variances(self, theta))
        most = _GROUPS_AT_ONCE[len(self.slots) - 1]
        size = max(min(most // max(len(chosen), 1), _ROWS_AT_ONCE // len(self.random)), 1)
        for points in (valid[first : first + size] for first in range(0, len(valid), size)):
            for some in (slice(first, first + most) for first in range(0, len(chosen), most)):
                yield points, some, self._marginal(theta[points], chosen[some])

    @quiet
    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        values = np.full((len(theta), len(self.counts[rows])), -np.inf)
        for points, some, marginal in self._marginals(theta, rows):
            values[points, some] = marginal.values().reshape(len(points), -1)
        return values

    def loglik(self, theta: Array) -> Array:
        return np.fmax(self.terms(theta).sum(axis=1), -np.inf)

    def _jets(self, theta: Array, basis: Array, rows: Rows) -> Iterator[tuple[Array, slice, Jet]]:
        moves, changes = [each.along(basis, ALL) for each in self.fixed.predictors], self._scaled(basis.T)
        for points, some, marginal in self._marginals(theta, rows):
            require_accuracy(marginal.errors().max(), _WORST_ERROR)
            yield points, some, marginal.jets(moves, changes).shaped((len(points), len(marginal.group) // len(points)))

    @quiet
    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        total = Jet.zeros(basis.shape[1], (len(theta),))
        for points, _, jet in self._jets(theta, basis, ALL):
            for whole, part in zip(total, jet, strict=True):
                whole[..., points] += part.sum(axis=-1)
        value = np.where(has_valid_variances(self, theta), np.fmax(total.value, -np.inf), -np.inf)
        return Derivatives(value, total.gradient.T, total.hessian.T)

    @quiet
    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> TermDerivatives:
        terms = Jet.zeros(basis.shape[1], self.counts[rows].shape)
        for _, some, jet in self._jets(theta[None], basis, rows):
            terms.put(some, jet.at(np.array(0)))
        return TermDerivatives.dense(terms.gradient.T, terms.hessian.T)

    @quiet
    def integration_error(self, theta: Array) -> float:
        """Return the errors, added up, of those integrals at one point that missed their tolerance."""
        return float(sum(each.errors().sum() for _, _, each in self._marginals(theta[None], ALL)))

    @quiet
    def predicted_effects(self, theta: Array, tolerance: float = _PRECISE_MODE) -> tuple[Array, Array]:
        """Return each group's most likely effects, (m, d), and their covariance by the curvature there, (m, d, d)."""
        marginal = self._marginal(theta[None], np.arange(self.n_terms))
        (z, axes), root = marginal.modes(tolerance), np.linalg.solve(self._scaling, marginal.true_root[0])
        spread = root @ axes.transpose(2, 0, 1)
        return z.T @ root.T, spread @ spread.swapaxes(1, 2)

    @quiet
    def _working(self, theta: Array) -> WorkingInformation:
        """Return the information along the regression's own basis, and in the entries of the covariance of Tu."""
        fixed, link = self.fixed, self.fixed.density.link
        assert link is not None
        effects = np.nan_to_num(self.predicted_effects(theta, ROUGH_MODE)[0])
        eta = fixed.predictors[0](theta[None], ALL)[0] + (self.random * effects[self.groups.codes]).sum(axis=1)
        mean, slope, _ = link.mean(eta)
        if isinstance(fixed.density, Family):
            weights = slope * (slope / fixed.density.variance(mean)) * (1 if fixed.weights is None else fixed.weights)
        else:
            weights = 1 / (1 / mean + theta[fixed.structure.shapes[0]])
        weights = np.where(np.isfinite(weights), weights, 0) + _LEAST_WEIGHT * np.minimum(self.typical_information, 1)
        patterns = (self.slots == np.array(self.structure.dispersions)[:, None, None]).astype(float)
        design, covariance = fixed.predictors[0].along(self._on_mean, ALL), self._scaled(theta[None])[0]
        return working_information(
            self.groups, weights, design, self._rows.loadings, covariance, patterns, bool(self.structure.shapes)
        )

    @cached_property
    def _on_mean(self) -> Array:
        """The estimable moves of the coefficients, (p, k)."""
        whitening = self.fixed.predictors[0].factor.whitening
        return np.pad(whitening, [(0, len(self.parameters) - len(whitening)), (0, 0)])

    @cached_property
    def _on_variances(self) -> Array:
        """The moves, (p, k), of any alpha, and of each entry of the covariance of Tu."""
        axes, inverse = np.eye(len(self.parameters)), np.linalg.inv(self._scaling)
        moves = axes[[*self.structure.shapes, *self.structure.dispersions]]
        moves[:, self.slots] = inverse @ moves[:, self.slots] @ inverse.T
        return moves.T

    def variance_components(self, theta: Array) -> VarianceComponents:
        def score() -> Array:
            return self.derivatives(theta[None], self._on_variances, 1).gradient[0]

        return VarianceComponents(self._on_mean, *self._working(theta), score)

    @cached_property
    def basis(self) -> Array:
        found, shapes = self._working(self.start), len(self.structure.shapes)
        blocks = found.coefficients, found.variances[:shapes, :shapes], found.variances[shapes:, shapes:]
        return np.c_[self._on_mean, self._on_variances] @ linalg.block_diag(*map(_whitening, blocks))

    @property
    def aliased(self) -> Array:
        return np.pad(self.fixed.aliased, [(0, len(self.variances)), (0, 0)])

    def _with_covariance(self, fixed: Array, share: float) -> Array:
        """Return parameters at which each of the effects Tu adds `share` of a moderate variance."""
        theta, inverse = np.r_[fixed, np.zeros(len(self.variances))], np.linalg.inv(self._scaling)
        theta[self.slots] = share * _MODERATE / len(inverse) * inverse @ inverse.T
        return theta

    @cached_property
    def neutral(self) -> Array:
        return self._with_covariance(self.fixed.neutral, 1.0)

    def starts(self) -> Array:
        if not self.may_be_bimodal:
            return super().starts()
        return np.array([self._with_covariance(self.start[: len(self.fixed.start)], share) for share in (1e-3, 4.0)])

    def take(self, rows: Array) -> Self:
        members, codes = self.groups.rows_of(rows)
        order = np.argsort(members, kind="stable")
        members = members[order]
        return replace(self, fixed=self.fixed.take(members), random=self.random[members], groups=Groups(codes[order]))

    def simulate(self, theta: Array, rng: np.random.Generator) -> Self:
        sizes, turn = np.linalg.eigh(self._scaled(theta[None])[0])
        effects = rng.standard_normal((self.n_terms, len(sizes))) @ (turn * np.sqrt(sizes.clip(0))).T
        shift, (mean, *others) = (self._rows.loadings * effects[self.groups.codes]).sum(axis=1), self.fixed.predictors
        mean = replace(mean, offset=shift if mean.offset is None else shift + mean.offset)
        drawn = replace(self.fixed, predictors=[mean, *others]).simulate(theta[: len(self.fixed.start)], rng)
        return replace(self, fixed=replace(drawn, predictors=self.fixed.predictors), start=theta)

    def baselines(self, uses: Array) -> list[Array]:
        found = self.fixed.baselines(uses[uses < len(self.fixed.start)])
        return [np.pad(each, (0, len(self.variances))) for each in found]

    def events(self) -> tuple[Array, Array, bool] | None:
        if isinstance(self.fixed, HasEvents):
            return self.fixed.events()
        return self.fixed.data["y"], self.fixed.counts, False

    def with_interaction(self, layout: GroupLayout, codes: Array, theta: Array) -> Self | None:
        fixed, size = self.fixed, len(self.fixed.start)
        if layout.moved.max() >= size:
            return None
        wider = fixed.with_interaction(layout, codes[self.groups.codes], theta)
        if wider is None:
            return None
        start = wider.start
        return replace(self, fixed=replace(wider, start=start[: len(wider.parameters)]), start=start, derived={})

    def group_model(self, codes: Array, direction: Array) -> GroupModel | None:
        """To compare its own groups on a coefficient, remove the random effects that their own values replace."""
        size, mean = len(self.fixed.start), self.fixed.predictors[0]
        if codes.max() + 1 != self.n_terms or direction[self.slots].any():
            return None
        own = mean.along(np.array([direction, *self.baselines(np.arange(0))]).T, ALL)
        kept = np.array([factorise(np.c_[own, each], None).root.shape[0] for each in self.random.T])
        kept = kept > factorise(own, None).root.shape[0]
        places = np.r_[:size, self.slots[np.ix_(kept, kept)][np.tril_indices(kept.sum())]]
        to_fit = np.eye(len(self.parameters))[:, places]
        if not kept.any():
            return GroupModel(self.fixed, codes[self.groups.codes], to_fit)
        variances = tuple(self.parameters[each] for each in places[size:])
        fewer = replace(self, random=self.random[:, kept], variances=variances, start=self.start[places], derived={})
        return GroupModel(fewer, codes, to_fit)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_recent": None}


def tolerance_for(error: float, n_groups: int) -> float:
    """Return how closely two rules must agree on each group, for the whole log-likelihood to be within `error`."""
    # The finer rule is several times closer to the integral than to the other, and the groups' errors partly cancel.
    return error * min(5 / n_groups, 0.03)


def require_accuracy(error: float, most: float) -> None:
    if error > most:
        raise SearchError(
            "The random effects vary so widely that the likelihood cannot be integrated accurately. The data hardly "
            "limit their variances: drop a random slope, or ask for values nearer to the estimate."
        )


def _whitening(information: Array) -> Array:
    """Return moves of one standard error. One about which there is no information is long, but finite."""
    sizes, axes = np.linalg.eigh(information)
    return axes / np.sqrt(np.maximum(sizes, NEGLIGIBLE * sizes.max(initial=0)))
