"""Generalised linear models: from arrays to a likelihood, with closed forms for least squares."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any, Self

import numpy as np

from unitlik.likelihood.base import Derivatives, Parameter, SearchHints
from unitlik.likelihood.capabilities import GroupModel, LeftOut, Traits
from unitlik.likelihood.interaction import GroupLayout
from unitlik.models.regressions.cordeiro import cordeiro_terms
from unitlik.models.regressions.dispersed import DispersedFamily, Gamma, Gaussian, PowerVariance
from unitlik.models.regressions.families import Binomial, Family, Poisson
from unitlik.models.regressions.left_out import LeftOutRows
from unitlik.models.regressions.regression import Regression
from unitlik.numerics.arrays import ALL, Array, blocks, quiet
from unitlik.numerics.design import Predictor
from unitlik.numerics.links import Identity
from unitlik.numerics.tolerances import NEGLIGIBLE

_PERFECT_FIT = 1e-15
"""A deviance below this share of Σ y² / V(y) is rounding error."""
_PERFECT_NORMAL_FIT = 1e-22
"""The same for normal responses, whose deviance has no cancellation in it."""
_PERFECT_LEAST_SQUARES = 1e-27
"""The same for least squares, as a share of the squares of the terms that make up the fitted values."""


class GeneralisedLinear(Regression):
    """A regression with one linear predictor, and perhaps a free dispersion."""

    density: Family

    @quiet
    def with_best_dispersion(self) -> Self:
        """Return the likelihood started from the dispersion that suits its starting coefficients."""
        if self.dispersion is None:
            return self
        assert isinstance(self.density, DispersedFamily)
        start = self.start.copy()
        deviance = self._deviance(start)
        if not np.isfinite(deviance):
            start = self.neutral.copy()
            deviance = self._deviance(start)
        if self.counts.sum() < self.basis.shape[1] or not deviance > self._rounding_deviance(start):
            raise ValueError(
                f"The model fits the data perfectly ({self.density.parameter_name} = 0), so the likelihood "
                "has no maximum. Fit fewer terms, or fit with a known scale."
            )
        scale = self.density.best_scale(self.data, deviance, self.counts)
        start[self.dispersion] = scale ** (1 / self.density.exponent)
        return replace(self, start=start)

    def _deviance(self, theta: Array) -> float:
        kernel = self.density.valid_kernel(self.data, self.predictors[0](theta[None], ALL)[0], 0)[0]
        return -2 * float(self._weighted(kernel * self.data.get("precision", 1.0), ALL).sum())

    def _rounding_deviance(self, theta: Array) -> float:
        """Return the deviance that rounding alone could leave in a perfect fit."""
        y = self.data["y"]
        size = y * y / self.density.variance(np.where(y == 0, 1, y)) * self.data.get("precision", 1.0)
        share = _PERFECT_NORMAL_FIT if isinstance(self.density, Gaussian) else _PERFECT_FIT
        return share * float(self._weighted(size, ALL).sum())

    @quiet
    def excess_variance(self, theta: Array) -> float:
        """Return Pearson's scale over the likelihood's, if it is the larger.

        A skewed family's likelihood reads the scale from the bulk of the data, and overlooks a longer tail.
        """
        family = self.density
        if self.dispersion is None or not isinstance(family, Gamma | PowerVariance):
            return 1.0
        mean = family.link.mean(self.predictors[0](theta[None], ALL)[0])[0]
        variance = family.variance(mean) * theta[self.dispersion] / self.data.get("precision", 1.0)
        return max(float(np.nansum(self.counts * (self.data["y"] - mean) ** 2 / variance) / self.counts.sum()), 1.0)

    def take(self, rows: Array) -> Self:
        return super().take(rows).with_best_dispersion()

    @cached_property
    @quiet
    def traits(self) -> Traits:
        quasi, binomial = type(self.density) is PowerVariance, isinstance(self.density, Binomial)
        unbounded = bool(np.isinf(self.density.valid).all())
        means, slopes, _ = self.density.link.mean(self.density.link.predictor(np.array([0.2, 0.5, 0.7])))
        rates = slopes / self.density.variance(means)
        canonical = bool(np.ptp(rates) < NEGLIGIBLE * np.abs(rates).max())
        return Traits(
            separates_baselines=True, quasi=quasi, binomial=binomial, linear_scores=unbounded, canonical=canonical
        )

    def with_response(self, y: Array) -> Self:
        check_response(self.density, y)
        data = self.density.columns(**{**self.data, "y": y})
        return replace(self, data=data, start=self.neutral).with_best_dispersion()

    def with_interaction(self, layout: GroupLayout, codes: Array, theta: Array) -> Self | None:
        found = super().with_interaction(layout, codes, theta)
        return None if found is None else found.with_best_dispersion()

    def group_model(self, codes: Array, direction: Array) -> GroupModel | None:
        """Add an intercept, if there is none."""
        if self.baselines(np.arange(0)):
            return None
        mean, *others = self.predictors
        ties, width = self.restrictions, mean.slots.stop + 1
        wider = replace(
            self,
            predictors=[
                replace(mean, slots=slice(0, width), design=np.c_[np.ones(self.n_terms), mean.design]),
                *(replace(each, slots=slice(width, width + 1)) for each in others),
            ],
            parameters=(Parameter("baseline"), *self.parameters),
            start=np.r_[0, self.start],
            restrictions=None if ties is None else np.pad(ties, [(0, 0), (1, 0)]),
            dispersion=None if self.dispersion is None else width,
            derived={},
        )
        return GroupModel(wider.with_best_dispersion(), codes, np.eye(len(wider.parameters))[1:])

    def bartlett_terms(self, theta: Array, codes: Array) -> Array:
        return cordeiro_terms(self.density, self.predictors[0], self.basis, theta, codes)

    def binary_trials(self) -> Array | None:
        return self._weighted(np.ones(self.n_terms), ALL) if self.traits.binomial else None

    def residual_sums(self, theta: Array) -> Array:
        family, sums = self.density, np.zeros(2)
        for rows in blocks(self.n_terms):
            data, ((eta,), *_) = self._inputs(theta[None], rows)
            mean, deviances = family.link.mean(eta)[0], -2 * family.valid_kernel(data, eta, 0)[0]
            misfits = np.array([(data["y"] - mean) ** 2 / family.variance(mean), deviances])
            sums += np.nansum(self._weighted(misfits * data.get("precision", 1.0), rows), axis=1)
        known_scale = family.known_scale if isinstance(family, DispersedFamily) else None
        return sums / (known_scale or 1.0)

    @quiet
    def score_draws(self, theta: Array, direction: Array, rng: np.random.Generator) -> Iterator[Array] | None:
        """A row's score is a multiple of its residual, so the means and the multiples are worked out once."""
        if self.dispersion is not None and direction[self.dispersion]:
            return None
        (eta,), *others = self._inputs(theta[None], ALL)[1]
        mean, on_means = self.density.link.mean(eta)[0], copy(self.density)
        halved = replace(self, data=self.density.columns(**{**self.data, "y": mean / 2}))
        rates = np.nan_to_num(halved.term_scores(theta[None], direction[None])[0] / (-mean / 2))
        on_means.link, predictors = Identity(), [mean, *(np.broadcast_to(each[0], len(mean)) for each in others)]
        return (rates * (on_means.sample(self.data, predictors, self.counts, rng)["y"] - mean) for _ in count())

    def left_out(self, theta: Array, basis: Array) -> LeftOut | None:
        return LeftOutRows(self, theta, basis) if self.density.has_tails else None

    def has_possible_responses(self) -> bool:
        trials = self.data.get("trials", np.ones(1))
        whole = [self.data["y"] * trials, *[trials] * self.traits.binomial] if self.density.is_discrete else []
        return all(map(_are_whole, whole))

    def events(self) -> tuple[Array, Array, bool] | None:
        trials = self.counts if self.weights is None else self.weights
        events = trials * self.data["y"]
        if not (self.density.is_discrete and self.has_possible_responses() and _are_whole(events)):
            return None
        return events, trials if self.traits.binomial else self.counts, self.traits.binomial

    def effective_observations(self) -> float:
        if not isinstance(self.density, Binomial | Poisson):
            return super().effective_observations()
        weights = self.counts if self.weights is None else self.weights
        events = float(weights @ self.data["y"])
        return min(events, weights.sum() - events) if self.traits.binomial else events


class LeastSquares(GeneralisedLinear):
    """A normal linear model. Its summed likelihood comes from sufficient statistics, with no pass over the rows."""

    density: Gaussian

    def __post_init__(self) -> None:
        super().__post_init__()
        self.hints = SearchHints(cheap_hessian=len(self.parameters) <= 50)

    @cached_property
    def _sufficient(self) -> tuple[Array, Array, float, float]:
        """Return least-squares coefficients, what rounding left of their score, the RSS and Σ log w."""
        mean, y = self.predictors[0], self.data["y"]
        coefficients = mean.closest(y)
        residual = y - mean(coefficients[None], ALL)[0]
        weighted = residual if mean.weights is None else residual * mean.weights
        log_precision = float(self.counts @ np.log(self.data["precision"])) if "precision" in self.data else 0
        return (
            coefficients,
            mean.summed(weighted[None], ALL)[0] @ mean.factor.whitening,
            weighted @ residual,
            log_precision,
        )

    def _squares(self, theta: Array) -> tuple[Array, Array]:
        """Return the residual sums of squares, and minus half their gradients in whitened coefficients."""
        coefficients, score, squares, _ = self._sufficient
        away = (theta[:, : len(coefficients)] - coefficients) @ self.predictors[0].factor.root.T
        return squares + (away * (away - 2 * score)).sum(axis=1), score - away

    def _deviance(self, theta: Array) -> float:
        return float(self._squares(theta[None])[0][0])

    def _rounding_deviance(self, theta: Array) -> float:
        mean = self.predictors[0]
        return _PERFECT_LEAST_SQUARES * float(np.einsum("qp,qp->p", *[mean.factor.root] * 2) @ theta[mean.slots] ** 2)

    def with_best_dispersion(self) -> Self:
        start = self.start.copy()
        if self.restrictions is None:
            coefficients, score, _, _ = self._sufficient
            start[: len(coefficients)] = coefficients + self.predictors[0].factor.whitening @ score
        return GeneralisedLinear.with_best_dispersion(self._moved(start))._sharing_sums(self)

    def _moved(self, start: Array) -> Self:
        return replace(self, start=start)._sharing_sums(self)

    def _sharing_sums(self, other: "LeastSquares") -> Self:
        self._sufficient = other._sufficient
        return self

    def loglik(self, theta: Array) -> Array:
        return self.derivatives(theta, self.basis[:, :0], 1).value

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        squares, score = self._squares(theta)
        total = self._observations
        if self.density.known_scale is None:
            sigma, sigma_moves = np.where(theta[:, -1] > 0, theta[:, -1], np.nan), basis[-1]
        else:
            sigma, sigma_moves = np.full(len(theta), np.sqrt(self.density.known_scale)), 0 * basis[-1]
        misfit = squares / sigma**2
        value = self._sufficient[3] / 2 - total * np.log(sigma) - misfit / 2
        value[np.isnan(value)] = -np.inf
        root, own = self.predictors[0].factor.root, basis[self.predictors[0].slots]
        on_mean, relative = score @ root @ own / sigma[:, None] ** 2, sigma_moves / sigma[:, None]
        gradient = on_mean + (misfit - total)[:, None] * relative
        if order < 2:
            return Derivatives(value, gradient, np.empty(0))
        moves = root @ own
        cross = ((total - 3 * misfit)[:, None] / 2 * relative - 2 * on_mean)[:, :, None] * relative[:, None, :]
        hessian = cross + cross.transpose(0, 2, 1) - moves.T @ moves / sigma[:, None, None] ** 2
        return Derivatives(value, gradient, hessian)

    @cached_property
    def _observations(self) -> float:
        return float(self.counts.sum())

    def least_squares_estimate(self) -> Array:
        return self.with_best_dispersion().start


def _are_whole(values: Array) -> bool:
    return all(np.allclose(values[rows], np.rint(values[rows])) for rows in blocks(len(values)))


def check_response(family: Family, y: Array) -> None:
    outside = np.flatnonzero(~(family.allows(y) & np.isfinite(y)))
    if len(outside):
        raise ValueError(
            f"The response must be {family.response} in the {type(family).__name__} family, but "
            f"{len(outside)} of its values are not: the first is {y[outside[0]]:g}, at position "
            f"{outside[0]}. Correct those rows, or choose a family that allows them."
        )


def without_weightless_rows(weights: Array, *arrays: Any) -> list[Any]:
    """Overwrite rows of weight 0 with a row that counts, so that they can never be invalid."""
    if weights.all():
        return list(arrays)
    source = np.where(weights > 0, np.arange(len(weights)), np.argmax(weights > 0))
    return [None if each is None else each[source] for each in arrays]


@quiet
def glm(
    family: Family,
    y: Array,
    design: Array,
    names: Sequence[str],
    *,
    start: Array | None = None,
    offset: Array | None = None,
    repeats: Array | None = None,
    precision: Array | None = None,
    restrictions: Array | None = None,
) -> GeneralisedLinear:
    """Build the likelihood of a generalised linear model. It keeps the arrays, so pass your own copies.

    `repeats` are frequency weights. `precision` are variance weights, which for a binomial share are
    its trials. A free dispersion becomes the last parameter.
    """
    width = design.shape[1]
    information = repeats if precision is None else precision * (1 if repeats is None else repeats)
    if information is not None:
        if not (np.isfinite(information).all() and information.min() >= 0 and information.any()):
            raise ValueError("Weights must be finite, 0 or more, and not all 0. Correct them and fit again.")
        y, design, offset, precision = without_weightless_rows(information, y, design, offset, precision)
        if not information.all():
            repeats = (information > 0) * (1.0 if repeats is None else repeats)
    check_response(family, y)

    predictors = [Predictor(slice(0, width), design, offset, information)]
    parameters = [Parameter(name) for name in names]
    dispersed = isinstance(family, DispersedFamily)
    others = {} if precision is None else {"precision" if dispersed else "trials": precision}
    given = start is not None and bool(np.isfinite(start).all())
    theta = np.array(start, float) if given else np.zeros(width)
    derived = {}
    if isinstance(family, DispersedFamily) and family.known_scale is None:
        name = unused_name(family.parameter_name, names)
        predictors.append(Predictor(slice(width, width + 1)))
        parameters.append(Parameter.scale(name))
        theta = np.append(theta, 1.0)
        if family.exponent == 2:
            derived[unused_name("scale", names)] = f"`{name}` ** 2"
    linear = type(family) is Gaussian and isinstance(family.link, Identity)
    if restrictions is not None:
        restrictions = np.pad(restrictions, [(0, 0), (0, len(theta) - width)])
    likelihood = (LeastSquares if linear else GeneralisedLinear)(
        family,
        family.columns(y, **others),
        predictors,
        tuple(parameters),
        theta,
        weights=repeats if dispersed else information,
        repeats=repeats,
        restrictions=restrictions,
        dispersion=width if len(theta) > width else None,
        dispersion_exponent=2 if derived else 1,
        derived=derived,
    )
    if not given:
        likelihood = replace(likelihood, start=likelihood.neutral)
    return likelihood.with_best_dispersion()


def unused_name(name: str, taken: Sequence[str]) -> str:
    """Return `name`, with underscores after it if a covariate already has it."""
    while name in taken:
        name += "_"
    return name
