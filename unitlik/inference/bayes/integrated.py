"""The integrated likelihood: the likelihood averaged over the prior of the other parameters, given the focus.

L(ψ) = ∫ L(ψ, λ) π(λ | ψ) dλ (Berger, Liseo and Wolpert 1999). For a focus that is not itself a parameter, it is found
as the marginal posterior of ψ over the prior that is implied for ψ.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import optimize

from unitlik.errors import NoIntervalError, SearchError
from unitlik.inference.adjusted import Adjusted
from unitlik.inference.bayes.bayesian import CurveWithPrior, improper
from unitlik.inference.bayes.implied import ImpliedPrior
from unitlik.inference.bayes.laplace import LocalMode, local_modes
from unitlik.inference.bayes.marginal import LAPLACE, PRIOR, MarginalDensity
from unitlik.inference.bayes.prior import Prior
from unitlik.inference.bayes.propriety import check_proper, check_tails
from unitlik.inference.bayes.slices import Slice
from unitlik.inference.bayes.space import Space
from unitlik.inference.intervals import Pieces
from unitlik.inference.profile import Profile
from unitlik.inference.solver.geometry import in_bounds
from unitlik.likelihood.capabilities import HasRoughForm, frozen_at
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.cubature import MOST_FOR_QUADRATURE
from unitlik.numerics.interpolant import ERROR, VALUE, Interpolant
from unitlik.numerics.ranges import Range
from unitlik.numerics.tolerances import TIE

MOST_PARAMETERS = 300
_IMPROPER_WIDTH = 1e8  # in standard errors: a wider credible interval shows that the posterior is improper
_LIKELIHOOD_ERROR = 1e-3  # in the log, at worst. Its errors at different points largely cancel
_NEAREST_ZERO = 1e-6  # in standard errors
_INWARDS = 1e-9  # the share of its distance by which a position is moved off the end of a panel


class Integrated(Adjusted, CurveWithPrior):
    """The marginal posterior of the focus, divided by the prior that is implied for it."""

    @quiet
    def __init__(self, profile: Profile, prior: Any = None, variance_ratio: float = 1.0) -> None:
        """`variance_ratio` is what the curve will be divided by, which must not weaken the prior."""
        super().__init__(profile)
        likelihood = self.likelihood
        if likelihood.basis.shape[1] > MOST_PARAMETERS:
            raise ValueError(
                f"The fit has {likelihood.basis.shape[1]:,} parameters, and at most {MOST_PARAMETERS} can be "
                'integrated. Run a sampler and pass its draws=, or use method="modified".'
            )
        self.prior = Prior(prior, likelihood, self.focus)
        rough = likelihood.roughly(_LIKELIHOOD_ERROR) if isinstance(likelihood, HasRoughForm) else likelihood
        space = replace(Space.of(self.prior, rough), variance_ratio=variance_ratio)
        check_proper(space, profile)
        self.implied = ImpliedPrior(space, profile)
        self.confidence_refusal, self.holds_prior = self.implied.confidence_refusal, bool(self.implied.refusal)
        self._space = space = space.with_correlations(self.focus)
        self._marginal = marginal = MarginalDensity(space, self.focus, self._modes(), self.implied.held, profile.path)
        self._starts = [(t, step if 0 < step < np.inf else profile.step) for t, step, _ in marginal.spreads]
        self._set_depth()
        self._interpolant = Interpolant(self._along, self.domain, profile.anchor, profile.step)
        self.noise = TIE if not marginal.size else marginal.tolerance * max(variance_ratio, 1)
        self._describe()

        self.unbounded = False
        peak = self._find_peak(() if self.implied.held else self._starts)
        self._settle(peak)
        if peak.unbounded:
            # With no maximum to measure from, the curves are 0 at an extreme quantile of the posterior.
            edge = self.posterior_quantile(np.array([0.5 + np.sign(peak.position) * 0.4999]))
            self._settle(peak._replace(place=edge[0], height=self._height(edge)[0]))
            self.unbounded, self._reference = True, float(edge[0])
            self.notes += (
                f"The integrated likelihood rises without limit, because of the flat priors, so it has no "
                f"interval of its own. Its curves are 0 at {self.focus.axis.value(edge[0]):.4g}. "
                "The posterior is proper.",
            )
        if self.prior.doubtful.any():
            lower, upper = self.posterior_quantile(np.array([0.025, 0.975]))
            if self.implied.is_flat and upper - lower > _IMPROPER_WIDTH * max(self.step, self._starts[0][1]):
                raise improper([self.focus.label])

    def _modes(self) -> list[LocalMode]:
        space, profile = self._space, self.profile
        points = [mode.theta for mode in profile.modes if not mode.flat.size] or [self.likelihood.neutral]
        points += [self.prior.typical(points[0])[0]]
        places = [space.place(theta) for theta in points]
        groups = [u[None] for u, _ in places]
        groups[0] = np.array([places[0][0], space.place(self.likelihood.neutral)[0]])
        modes = local_modes(Slice(space), groups, places[0][1])
        if not modes:
            raise ValueError(
                "The likelihood is 0 wherever the prior was found to be positive. Widen the prior, "
                "and check that it is on the scale of the fit's parameters."
            )
        away = np.abs(modes[0].u[space.bounded]) > 300
        if away.any():
            raise improper([self.prior.names[slot] for slot in space.free[space.bounded][away]])
        check_tails(space, modes[0].u, np.linalg.norm(modes[0].laplace.root, axis=1))
        return modes

    def _along(self, t: Array) -> Iterator[Array]:
        """A prior on the sign ends a contrast of means at 0. Very near that, the contrast is all rounding error."""
        ends_at_zero = self.focus.predicts and 0 in self.domain and 0 not in self.focus.limits
        nearest = _NEAREST_ZERO * self.profile.step if ends_at_zero else 0
        return self._marginal.along(np.sign(t) * np.maximum(np.abs(t), nearest))

    def _set_depth(self) -> None:
        """Ask for full accuracy only near the peak of the likelihood or of the posterior."""
        marginal, places = self._marginal, np.array([self.profile.anchor, self._starts[0][0]])
        heights = np.array([marginal.laplace(t) for t in places])
        self._peak_heights = np.nanmax(self._likelihood_and_posterior(places, heights), axis=1)
        marginal.depth = self._depth

    def _likelihood_and_posterior(self, t: Array, heights: Array) -> Array:
        """Return the log likelihood and log posterior that go with values of the marginal density."""
        prior = self._space.variance_ratio * self.implied(t)
        return np.array([heights, heights + prior] if self.implied.held else [heights - prior, heights])

    def _depth(self, t: float, laplace: float) -> float:
        # At the very end of a panel of the prior's interpolant, the next panel would be built too.
        t += _INWARDS * (self.domain.inside(self.profile.anchor, self.profile.step) - t)
        return float(
            np.nanmin(self._peak_heights - self._likelihood_and_posterior(np.array([t]), np.array([laplace]))[:, 0])
        )

    def _describe(self) -> None:
        size = self._marginal.size
        method = "quadrature" if size <= MOST_FOR_QUADRATURE else "Laplace with quasi-Monte Carlo importance sampling"
        self.integration = f"{size} other parameter{'s' * (size > 1)} by {method}" if size else "none needed"
        self.prior_description = str(self.prior)
        self.notes = tuple(self.prior.notes(self._space.moving))
        if frozen_at(self.likelihood, self.profile.peak_theta) is not self.likelihood:
            self.notes += ("Parameters that belong to one unit and have no name are maximised, not integrated.",)

    def _column(self, t: Array, column: int) -> Array:
        values = (self._interpolant(t) if self._marginal.size else self._without_nuisance(t))[:, column]
        if self.implied.held or column == ERROR:
            return values
        prior = self._space.variance_ratio * self.implied(t)
        return np.where(np.isfinite(prior), values - prior, -np.inf)

    @quiet
    def prior_within(self, t: Array) -> Array:
        if self.implied.held or self._space.variance_ratio == 1:
            return super().prior_within(t)
        return np.nan_to_num(self._interpolant(t)[:, PRIOR] - self.implied(t), posinf=0, neginf=0)

    def _without_nuisance(self, t: Array) -> Array:
        if not self.implied.held:
            return self._interpolant(t)
        theta, values = np.tile(self._space.base, (len(t), 1)), np.zeros((len(t), LAPLACE + 1))
        theta[:, self.focus.uses[0]] = self.focus.parameter_at(t)
        possible = in_bounds(self.likelihood, theta) & np.isfinite(t)
        values[:, VALUE] = -np.inf
        if possible.any():
            values[possible, VALUE] = self.likelihood.loglik(theta[possible])
        values[:, LAPLACE] = values[:, VALUE]
        return values

    def _height(self, t: Array) -> Array:
        return self._column(t, VALUE)

    @quiet
    def laplace(self, t: Array) -> Array:
        return self._column(t, LAPLACE)

    @quiet
    def error(self, t: Array) -> Array:
        return np.hypot(np.nan_to_num(self._column(t, ERROR)), self.implied.error(t))

    @property
    def domain(self) -> Range:
        return self.implied.domain

    def log_prior(self, t: Array) -> Array:
        return self.implied(t)

    def search_starts(self) -> list[tuple[float, float]]:
        return self._starts + [(t, self.step) for t in self.other_peaks]

    def draw_parameters(self, size: int, rng: np.random.Generator) -> Array:
        return self._space.draw(size, rng)

    def prior_sample(self) -> Array | None:
        return self.implied.sample()

    def drop_to_test(self, t: float) -> float:
        if self.implied.refusal:
            raise NoIntervalError(self.implied.refusal)
        drop = super().drop_to_test(t)
        if np.isfinite(drop + t) and self.error(np.array([t]))[0] > 0.1 + drop / 10:
            raise SearchError(
                f"The integrated likelihood at {self.focus.label} = {self.focus.axis.value(t):.6g} is too uncertain "
                "to test. The usual cause is that the implied prior is infinite there, as that of a product is "
                'at 0. Use credible_int(), or test with method="profile".'
            )
        return drop

    def quick_ends(self, drop: float) -> tuple[float, float] | None:
        if not self.unbounded:
            return None
        far, side = self._reference, np.sign(self.peak)
        near = far - side * self.step * 2.0 ** np.arange(30)
        near = next(
            t for t in np.clip(near, *self.focus.limits) if t in self.focus.limits or self.pooled(np.r_[t]) < -drop
        )
        if self.pooled(np.r_[near]) < -drop:
            near = optimize.brentq(lambda t: max(self.pooled(np.r_[t])[0], -1e6) + drop, near, far)
        return min(near, far), max(near, far)

    def refusal(self, pieces: Pieces) -> str | None:
        return self.implied.refusal or (
            f"The integrated likelihood of {self.focus.label} rises without limit, so it has no interval. "
            "Use credible_int(), or give the other parameters proper priors."
            if self.unbounded
            else None
        )
