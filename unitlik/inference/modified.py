"""The modified profile likelihood (Barndorff-Nielsen 1983), in Severini's (1998) approximation.

It allows for the other parameters having been estimated. The adjustment is ½ log|j| - ½ log|C Ĉ⁻¹ C'|. Here j is
the information on the nuisance parameters along the profile's path, and C is the covariance of their scores there with
the scores at the estimate.

It is the same in any parametrisation. It gives REML for a variance, and +½ log|j| in a canonical GLM.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from numpy.polynomial import Polynomial
from scipy import linalg

from unitlik.inference.adjusted import Adjusted, Peak
from unitlik.inference.intervals import level_set
from unitlik.inference.profile import Profile
from unitlik.inference.restricted import RemlPenalty, reml_penalty
from unitlik.inference.signed_root import signed_roots
from unitlik.inference.solver.geometry import complement, norms
from unitlik.inference.solver.least_squares import is_least_squares
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import HasFrequencyWeights, eliminated_levels, stand_in_for, traits_of
from unitlik.likelihood.wrappers import Penalised, Subset
from unitlik.models.regressions.glm import GeneralisedLinear
from unitlik.models.regressions.regression import Regression
from unitlik.numerics.arrays import ALL, Array, blocks, quiet, sorted_by
from unitlik.numerics.arrow import Arrow
from unitlik.numerics.differences import differentiate
from unitlik.numerics.interpolant import VALUE, Interpolant
from unitlik.numerics.ranges import Range
from unitlik.numerics.tolerances import NEGLIGIBLE, TIE

# Information below this, in natural units, is that of a parameter whose estimate is infinite.
_NO_INFORMATION = 1e-6
# A term whose curve moves by less than this is fitted perfectly.
_CONSTANT_TERM = 1e-8
# A parameter within so many natural steps of a bound is on it.
_ON_BOUND = 1e-6
# Finite differences resolve no smaller information than this.
_LEAST_EIGENVALUE = 1e-7
# How closely the adjustment is worth interpolating if it comes from finite differences, and from simulated data.
_DIFFERENCING_ERROR, _SIMULATION_ERROR = 5e-5, 2e-3
# At least so many terms are simulated. A regression's rows are cheap, so it gets so many scores in all.
_SIMULATED_TERMS, _SIMULATED_SCORES = 3000, 150_000
_FEW_PARAMETERS = 8
# At these standard errors from the estimate, an adjustment must be within so much of a parabola.
_CHECKED_STEPS, _ROUGH = np.linspace(-2, 2, 9), 0.25
# A smoothed adjustment is fitted at these shares of the way from the peak to where the profile has dropped so far.
# The first drop is taken at which the modified curve has dropped enough too, so that no interval is extrapolated.
_SMOOTHED_SHARES, _SMOOTHED_DROPS, _LEAST_COVERED_DROP = np.arange(0.5, 8) / 8, (3.0, 6.0, 12.0, 24.0), 1.9


class Modified(Adjusted):
    method = "modified"

    @quiet
    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self._adjustment = adjustment_for(profile)
        self._table = Interpolant(self._columns, Range(*self.focus.limits), profile.anchor, profile.step)
        self._restricted, peak = None, None
        if isinstance(self._adjustment, _Reml):
            # REML also moves the other variances, so the restricted likelihood gets a profile of its own.
            self._restricted = own = Profile(Penalised(self._adjustment.penalty), self.focus)
            peak = Peak(own.peak, own.peak, 0.0, own.other_peaks) if np.isfinite(own.peak) else None
        self.notes, self._parabola = self._adjustment.notes, _smoothed(self._adjustment)
        too_few = ValueError(
            f"The data are too few to modify the profile of {self.focus.label}: the modified likelihood has "
            "no clear maximum. Give the other parameters proper priors with prior=."
        )
        # With no term to spare, what is left of the curve is mostly the adjustment's own error.
        if (
            isinstance(self._adjustment, _Empirical)
            and 1 < self.likelihood.basis.shape[1] >= self.likelihood.counts.sum()
        ):
            raise too_few
        self._settle(peak)
        if self.peak != self.anchor and not np.isinf(profile.peak) and not profile.is_flat:
            raise too_few
        is_unsmoothed = isinstance(self._adjustment, _Empirical) and self._parabola is None
        if is_unsmoothed and profile.is_regular and not self.focus.flat_levels:
            self._check_smooth()

    def _check_smooth(self) -> None:
        """The approximation takes the adjustment to change slowly. A spike in it would pass for information."""
        t = self.profile.peak + self.profile.step * _CHECKED_STEPS
        values = self._height(t) - self.profile.pooled(t)
        t, values = t[np.isfinite(values)], values[np.isfinite(values)]
        if len(t) > 3 and np.abs(values - Polynomial.fit(t, values, 2)(t)).max() > _ROUGH:
            raise ValueError(
                f"The data are too few to modify the profile of {self.focus.label}: the adjustment changes too "
                'sharply to be trusted, as it does near separation. Use method="profile", or simplify the model.'
            )

    def _shares(self) -> Array:
        """Rows that an infinite parameter fits perfectly have dropped out, and take no share."""
        profile, counts = self.profile, self.likelihood.counts
        if not profile.mode.flat.size:
            return counts
        around = np.clip(profile.anchor + profile.step * np.array([-1.0, 1.0]), *self.focus.limits)
        moving = np.abs(profile.terms(around)(ALL)).max(axis=0) > _CONSTANT_TERM
        return counts * moving if moving.any() else counts

    def search_closely(self, t: Array) -> bool:
        # A parabola in the signed root holds on any ridge, whereas a table of the adjustment is of those known so far.
        return self._parabola is not None and self.profile.search_closely(t)

    def _columns(self, t: Array) -> Iterator[Array]:
        return (np.array([value, 0.0, self._adjustment.tolerance]) for value in self._adjustment.along(t))

    def _height(self, t: Array) -> Array:
        if self._restricted is not None:
            return self._restricted.pooled(t)
        heights = self.profile.pooled(t)
        possible = np.isfinite(heights)
        if self._parabola is not None:
            heights[possible] += self._parabola(signed_roots(self.profile.peak, t[possible], heights[possible]))
        elif possible.any():
            cheap = self.likelihood.hints.cheap_hessian and isinstance(self._adjustment, _Expected)
            exact = cheap or isinstance(self._adjustment, _Student)
            heights[possible] += self._adjustment(t[possible]) if exact else self._table(t[possible])[:, VALUE]
        return np.where(np.isnan(heights), -np.inf, heights)


class Adjustment(ABC):
    """What is added to the profile at positions, up to a constant."""

    notes: tuple[str, ...] = ()
    tolerance = TIE
    """The error that interpolating it may add."""

    def __init__(self, profile: Profile) -> None:
        self.profile, self.focus = profile, profile.focus

    def __call__(self, t: Array) -> Array:
        return np.array(list(self.along(t)))

    def along(self, t: Array) -> Iterator[float]:
        for theta, position in zip(self.profile.path(t), t, strict=True):
            yield self.at(theta, position) if np.isfinite(theta).all() else np.nan

    @abstractmethod
    def at(self, theta: Array, t: float) -> float:
        """Return the adjustment at one point of the path."""


def adjustment_for(profile: Profile, quick: bool = False) -> Adjustment:
    """Return the most exact adjustment that the model allows. A `quick` one never simulates."""
    likelihood = profile.likelihood
    if is_least_squares(likelihood, profile.focus):
        return _Student(profile)
    if traits_of(likelihood).linear_scores:
        return _Expected(profile)
    found = reml_penalty(likelihood, profile.focus, profile.path(np.array([profile.anchor]))[0])
    return _Empirical(profile, not quick) if found is None else _Reml(profile, found)


def _smoothed(adjustment: Adjustment) -> Polynomial | None:
    """Return an average's adjustment as a parabola in the profile's signed root, if the exact one may be rough.

    Where the path turns towards another ridge j is nearly singular, and log|j| would cut a notch in the curve. The
    higher powers of the root are of the order that the modification neglects anyway.
    """
    profile, focus = adjustment.profile, adjustment.focus
    if not (focus.has_branches and focus.no_pole and profile.is_regular):
        return None
    for drop in _SMOOTHED_DROPS:
        pieces, root = level_set(profile, drop), np.sqrt(2 * drop)
        ends = np.array([pieces[0][0].position, pieces[-1][1].position]) - profile.peak
        ends = np.where(np.isfinite(ends), ends, np.sign(ends) * root * profile.step)
        t = profile.peak + np.outer(ends, _SMOOTHED_SHARES).ravel()
        roots, values = signed_roots(profile.peak, t, profile.pooled(t)), adjustment(t)
        known = np.isfinite(roots + values)
        if known.sum() < len(t) / 2:
            break
        # Where a nuisance parameter has all but run to infinity, what is left of its information is the solver's error.
        known &= values > np.median(values[known]) + np.log(_NO_INFORMATION) / 2
        parabola = Polynomial.fit(roots[known], values[known], 2)
        if parabola(np.array([-root, root])).max() - drop < parabola(0) - _LEAST_COVERED_DROP:
            return parabola
    return None


def is_reliable(profile: Profile) -> bool:
    """Return whether the modification has a closed form, or else corrects far more than its own noise."""
    likelihood = profile.likelihood
    if likelihood.basis.shape[1] > _FEW_PARAMETERS:
        return likelihood.hints.smooth is not False
    return not isinstance(adjustment_for(profile, quick=True), _Empirical)


class _Reml(Adjustment):
    def __init__(self, profile: Profile, penalty: RemlPenalty) -> None:
        super().__init__(profile)
        self.penalty = penalty

    def at(self, theta: Array, t: float) -> float:
        return float(self.penalty.value(theta[None])[0])


class _FromScores(Adjustment):
    """A free dispersion needs no adjustment of its own on the log scale, which gives OLS its t kernel."""

    def __init__(self, profile: Profile, probes: Array) -> None:
        super().__init__(profile)
        self.likelihood = likelihood = profile.likelihood
        t = np.clip(profile.anchor + profile.step * probes, *self.focus.limits)
        path = profile.path(t)
        t, path = t[np.isfinite(path).all(axis=1)], path[np.isfinite(path).all(axis=1)]
        self.reference, self._probed, reach = path[0], path, norms(likelihood.basis)
        held = np.any([np.abs(path - bound) < _ON_BOUND * reach for bound in likelihood.bounds], axis=(0, 1))
        if self.focus.parameter is not None:
            held[self.focus.parameter] = False
        if held.any():
            names = ", ".join(np.array(likelihood.names)[held][:6])
            self.notes = (f"The modification leaves out {names}, whose estimate reaches a bound.",)
        if likelihood.structure.dispersion is not None:
            held[likelihood.structure.dispersion] = True
        held &= reach > 0
        self.basis = self._finite_directions(held, path, t)

    def _finite_directions(self, held: Array, path: Array, t: Array) -> Array:
        """Parameters that run to infinity, as the dummy of a concordant pair does, drop out with their rows."""
        self.basis = basis = self.likelihood.basis
        if held.any():
            self.basis = basis @ linalg.null_space(basis[held] / norms(basis[held])[:, None]) * ~held[:, None]
        for theta, position in zip(path, t, strict=True):
            nuisance, information, _ = self._on_level(theta, position)
            sizes, axes = np.linalg.eigh(information)
            if (gone := np.abs(sizes) < _NO_INFORMATION).any():
                self.basis = self.basis @ complement((nuisance @ axes[:, gone]).T)
        return self.basis

    def _derivatives(self, theta: Array) -> tuple[Array, Arrow]:
        """Return the gradient and the information along the basis."""
        _, (gradient,), (hessian,) = self.likelihood.derivatives(theta[None], self.basis, 2)
        return gradient, Arrow.of_dense(-hessian)

    def _lagrangian(self, theta: Array, t: float) -> tuple[Array | None, Arrow, Arrow]:
        """Return the level's normal, if the basis moves the focus, and the information with and without its bend."""
        gradient, information = self._derivatives(theta)
        level = self.focus.level(theta[None], np.array([t])).gradient[0]
        normal = level @ self.basis
        if not norms(normal) > NEGLIGIBLE * norms(level @ self.likelihood.basis):
            return None, information, information
        if self.focus.flat_levels:
            return normal, information, information
        curvature = self.focus.curvature(theta, t, self.basis, norms(self.likelihood.basis))
        bent = information.dense() + gradient @ normal / (normal @ normal) * curvature
        return normal, Arrow.of_dense(bent), information

    def _on_level(self, theta: Array, t: float) -> tuple[Array, Array, Array]:
        """Return the nuisance directions along the basis, their information, and that of the whole basis."""
        if not self.basis.size:
            return np.empty((0, 0)), np.empty((0, 0)), np.empty((0, 0))
        normal, lagrangian, whole = self._lagrangian(theta, t)
        nuisance = np.eye(self.basis.shape[1]) if normal is None else linalg.qr(normal[:, None])[0][:, 1:]
        return nuisance, nuisance.T @ lagrangian.dense() @ nuisance, whole.dense()


class _Expected(_FromScores):
    """In a GLM the score is linear in the response, so its covariances have a closed form.

    The determinant of M within a level with normal a is |M| a'M⁻¹a / a'a, so a factor's levels can stay eliminated.
    """

    likelihood: GeneralisedLinear
    _kept: Array | None = None
    """Where levels are eliminated, which columns of the likelihood's basis make up this one."""
    _at_reference: tuple[Array, Arrow] | None = None

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile, np.zeros(1))
        family, self.is_canonical = self.likelihood.density, self.likelihood.traits.canonical
        if not self.basis.size:
            return
        if self.is_canonical:
            self._expected = self._derivatives(self.reference)[1]
        else:
            self._mean_rate = family.link.mean(self.likelihood.predictors[0](self.reference[None], ALL)[0])[1]
            self._expected = self._covariance(self.reference)

    def _finite_directions(self, held: Array, path: Array, t: Array) -> Array:
        likelihood = self.likelihood
        if levels := eliminated_levels(likelihood):
            information = likelihood.eliminated_derivatives(path[0])[2]
            kept = norms(likelihood.basis[held].T) == 0
            kept[:levels] = finite = information.diagonal > _NO_INFORMATION
            normal = self.focus.level(path[:1], t[:1]).gradient[0] @ likelihood.basis
            others_finite = (np.abs(np.linalg.eigvalsh(information.part(kept).schur)) > _NO_INFORMATION).all()
            if others_finite and norms(normal[:levels][~finite]) < NEGLIGIBLE * norms(normal):
                self._kept = kept
                return likelihood.basis.compress(kept, axis=1)
        return super()._finite_directions(held, path, t)

    def _derivatives(self, theta: Array) -> tuple[Array, Arrow]:
        if self._kept is not None:
            _, gradient, information = self.likelihood.eliminated_derivatives(theta)
            return gradient[self._kept], information.part(self._kept)
        if not np.array_equal(theta, self.reference):
            return super()._derivatives(theta)
        # The reference is asked about three times, and one Hessian may cost as much as the interval.
        if self._at_reference is None or len(self._at_reference[0]) != self.basis.shape[1]:
            self._at_reference = super()._derivatives(theta)
        return self._at_reference

    def _score_rate(self, eta: Array) -> Array:
        """Return the derivative in the response of a row's score."""
        family = self.likelihood.density
        one, two = (family.kernel(family.columns(np.full(len(eta), y)), eta, 1)[1] for y in (1.0, 2.0))
        return np.nan_to_num(two - one)

    def _covariance(self, theta: Array) -> Arrow:
        mean = self.likelihood.predictors[0]
        weights = self._score_rate(mean(theta[None], ALL)[0]) * self._mean_rate
        weights = weights if mean.weights is None else weights * mean.weights
        if self._kept is None:
            return Arrow.of_dense(mean.information(weights, self.basis))
        return self.likelihood.by_level.information({(0, 0): weights}).part(self._kept)

    def at(self, theta: Array, t: float) -> float:
        if not self.basis.size:
            return 0.0
        normal, observed, _ = self._lagrangian(theta, t)
        size, expected = self.basis.shape[1] - (normal is not None), self._expected
        if not size:
            return 0.0
        covariance = expected if self.is_canonical else self._covariance(theta)
        twice = observed.log_determinant() + expected.log_determinant() - 2 * covariance.log_determinant()
        if not np.isfinite(twice):
            return np.nan
        if normal is not None:
            across = covariance.solve(normal)
            twice += np.log(abs(normal @ observed.solve(normal) / (across @ expected.times(across))))
        return twice / 2 + size * _log_scale(self.likelihood, theta)


class _Student(Adjustment):
    """In least squares the two determinants differ only by the scale, which turns the profile into Student's t."""

    def at(self, theta: Array, t: float) -> float:
        likelihood = self.profile.likelihood
        return (likelihood.basis.shape[1] - 2) / 2 * _log_scale(likelihood, theta)


def _log_scale(likelihood: Likelihood, theta: Array) -> float:
    slot, power = likelihood.structure.dispersion, likelihood.structure.dispersion_exponent
    return 0.0 if slot is None else power * float(np.log(theta[slot]))


class _Empirical(_FromScores):
    """For any likelihood, the covariances are sums of products of the terms' scores.

    A few terms give rough sums, so with `simulate` they are replaced by many seeded copies drawn at the estimate.
    """

    tolerance = _DIFFERENCING_ERROR

    def __init__(self, profile: Profile, simulate: bool) -> None:
        # Without simulation it serves only a screen, which asks about the first standard error on each side.
        super().__init__(profile, np.array([0.0, -2, 2, -5, 5] if simulate else [0.0, -1, 1]))
        self._sample, self._copies = self.likelihood, 1
        if not self.basis.size:
            return
        repeats = self.likelihood.repeats if isinstance(self.likelihood, HasFrequencyWeights) else None
        self._weights = 1.0 if repeats is None else np.where(repeats > 0, repeats, 1)[:, None] ** -0.5
        if simulate and repeats is None:
            self._simulate()
        sizes, axes = np.linalg.eigh(self._on_level(self.reference, profile.anchor)[2])
        self.basis = self.basis @ axes / np.sqrt(np.maximum(np.abs(sizes), _NO_INFORMATION))
        scores = self._scores(self.reference)
        # Where few terms inform a direction, their scores' products are shrunk towards the information.
        sizes, axes = np.linalg.eigh(scores.T @ scores)
        total = len(scores) if repeats is None else repeats.sum()
        self._shrinkage = axes * np.sqrt(np.maximum(0.25 - sizes, min(0.2, len(sizes) / total)))
        nuisance, _, whole = self._on_level(self.reference, profile.anchor)
        self._span = np.linalg.qr(np.r_[scores, self._shrinkage.T @ whole] @ nuisance).Q

    def _simulate(self) -> None:
        likelihood, n_terms = self.likelihood, self.likelihood.n_terms
        copies = _SIMULATED_TERMS // n_terms
        if copies >= 8:
            if isinstance(likelihood, Regression):
                copies = max(copies, _SIMULATED_SCORES // (n_terms * likelihood.basis.shape[1]))
            # Each term gets the same draws however the rows were sorted.
            order = sorted_by(likelihood.terms(self._probed).sum(axis=0))
            with suppress(ValueError):  # the model cannot draw data
                repeated = stand_in_for(likelihood).take(np.tile(order, copies))
                if not isinstance(repeated, Subset):  # whose repeats would all be one draw
                    self._sample, self._copies = repeated.simulate(self.reference, np.random.default_rng(0)), copies
                    self.tolerance = _SIMULATION_ERROR

    def _scores(self, theta: Array) -> Array:
        sample = self._sample
        if type(sample).term_derivatives is Likelihood.term_derivatives:
            # The default would difference twice, at a cost that grows with the square of the parameters.
            scores = differentiate(sample.terms, theta, self.basis, 1, sample.bounds)[1].T
        else:
            parts = blocks(sample.n_terms, self.basis.shape[1] ** 2, 2**21)
            scores = np.concatenate([sample.term_derivatives(theta, self.basis, rows).gradients() for rows in parts])
        if self._copies == 1:
            return scores * self._weights
        by_copy = scores.reshape(self._copies, -1, scores.shape[1])
        return (by_copy - by_copy.mean(axis=0)).reshape(scores.shape) / np.sqrt(self._copies - 1)

    def at(self, theta: Array, t: float) -> float:
        nuisance, information, whole = self._on_level(theta, t)
        if not information.size:
            return 0.0
        scores = np.r_[self._scores(theta), self._shrinkage.T @ whole] @ nuisance
        if not np.isfinite(scores).all():
            return np.nan
        # The correlations ρ between the nuisance scores here and at the estimate enter as (1 - ρ²) / 2.
        # That is -log ρ to the order that matters, and stays bounded in a tail.
        squares = np.sum((self._span.T @ np.linalg.qr(scores).Q) ** 2)
        spread = _half_log_determinant(scores.T @ scores)
        return _half_log_determinant(information) - spread + (len(information) - squares) / 2


def _half_log_determinant(matrix: Array) -> float:
    if not np.isfinite(matrix).all():
        return np.nan
    return float(np.log(np.maximum(np.abs(np.linalg.eigvalsh(matrix)), _LEAST_EIGENVALUE)).sum() / 2)
