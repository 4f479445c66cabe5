"""What any curve with a prior can say: the posterior, its quantiles, and how far prior and data conflict."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy import interpolate, special

from unitlik.errors import SearchError
from unitlik.inference.curve import Curve
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.quantiles import Distribution, ImproperError
from unitlik.numerics.ranges import Range
from unitlik.numerics.tolerances import HUGE

PRIOR_SAMPLE = 2**13
_UNCOVERED = 1e-4  # the share of the prior that may lie beyond the positions at which the curve is evaluated


class CurveWithPrior(Curve):
    """An integrated likelihood. A subclass adds `log_prior` to what every `Curve` supplies."""

    method = "integrated"
    prior_description: str = "as given"
    """The prior in a few words, for the summary."""
    integration: str = "quadrature"
    """How the other parameters were integrated out, for the summary."""
    holds_prior: bool = False
    """Whether the prior could not be divided out, so that the curve is the marginal posterior."""

    @abstractmethod
    def log_prior(self, t: Array) -> Array:
        """Return the log prior density of the position, (B,), normalised if it is proper."""

    def error(self, t: Array) -> Array:
        """Return the estimated numerical error of `pooled`."""
        return np.zeros(len(t))

    def laplace(self, t: Array) -> Array:
        """Return Laplace's approximation to `pooled`, up to a constant, or NaN if there is none."""
        return np.full(len(t), np.nan)

    def draw_parameters(self, size: int, rng: np.random.Generator) -> Array:
        """Return draws from the prior of all the likelihood's parameters, (size, p), or raise a ValueError."""
        raise ValueError("Parameters cannot be drawn from this prior. Give each one a scipy.stats distribution.")

    def prior_within(self, t: Array) -> Array:
        """Return the log prior that the curve holds beyond `log_prior`, as it does where that is taken as flat."""
        return np.zeros(len(t))

    def log_evidence(self, t: Array) -> Array:
        """Return what the data add to the log prior."""
        return self.pooled(t)

    @quiet
    def log_posterior(self, t: Array) -> Array:
        """Return the log posterior density of the position, up to a constant."""
        values = self.log_prior(t)
        possible = values != -np.inf
        pooled = self.log_evidence(t[possible])
        values[possible] = np.where(pooled == -np.inf, pooled, values[possible] + pooled)
        return values

    @property
    def domain(self) -> Range:
        """Positions between which all of the posterior lies."""
        return Range(*self.focus.limits)

    def search_starts(self) -> list[tuple[float, float]]:
        """Return positions near which the posterior may have mass, each with a length to search by."""
        return [(t, self.step) for t in (self.anchor, *self.other_peaks)]

    @cached_property
    def posterior(self) -> Distribution:
        try:
            return Distribution(self.log_posterior, self.domain, self.search_starts())
        except ImproperError:
            raise improper([self.focus.label]) from None

    def posterior_quantile(self, shares: Array) -> Array:
        return self.posterior.quantile(shares)

    def also_show(self) -> tuple[float, ...]:
        lower, left, middle, right, upper = self.posterior_quantile(np.array([0.004, 0.16, 0.5, 0.84, 0.996]))
        # A heavy tail would squeeze everything else out of the picture.
        return max(lower, middle - 5 * (middle - left)), min(upper, middle + 5 * (right - middle))

    def prior_sample(self) -> Array | None:
        """Return equally likely positions that stand for the prior, or None if it is improper."""
        return even_sample(self.log_prior, self.domain, self.search_starts())

    @cached_property
    @quiet
    def conflict(self) -> float | None:
        """The two-sided prior-predictive p-value of the estimate (Box 1980), or None for an improper prior.

        At each value of the focus, the signed root of the curve's drop gives the chance of an estimate
        below the one seen. Averaging that over the prior is exact when the likelihood is normal.
        """
        sample = self.prior_sample()
        if sample is None:
            return None
        places = np.clip(self.anchor + 2 * self.step * np.sinh(np.linspace(-1.9, 1.9, 77)), *self.focus.limits)
        for side in (-1, 1):
            # Extend the grid while the prior has mass beyond it and the likelihood is not yet negligible.
            edge = places[-(side > 0)]
            while (side * sample > side * edge).mean() > _UNCOVERED and self.pooled(np.array([edge]))[0] > -10:
                further = self.anchor + (edge - self.anchor) * np.geomspace(1.2, 4, 8)
                places, edge = np.r_[places, np.clip(further, *self.focus.limits)], further[-1]
                if abs(edge - self.anchor) > 1e3 * self.step:
                    break
            places = np.unique(places)
        roots = np.sign(self.peak - places) * np.sqrt(np.clip(-2 * self.pooled(places), 0, 1e4))
        line = interpolate.make_interp_spline(places, roots, k=1)
        below = special.ndtr(line(np.clip(sample, -HUGE, HUGE))).mean()
        return float(2 * min(below, 1 - below))


def even_sample(
    log_density: Callable[[Array], Array], limits: Range, starts: list[tuple[float, float]]
) -> Array | None:
    """Return evenly spaced quantiles of a density, or None if it has no integral that can be found."""
    try:
        return Distribution(log_density, limits, starts).quantile((np.arange(PRIOR_SAMPLE) + 0.5) / PRIOR_SAMPLE)
    except (ImproperError, SearchError):
        return None


def improper(names: list[str]) -> ImproperError:
    """Return the error for a posterior that does not vanish along some parameters."""
    listed = ", ".join(names[:6]) + ", ..." * (len(names) > 6)
    return ImproperError(
        f"The posterior is improper: neither the data nor the prior bound {listed}, so it has no finite "
        f"integral. Give {'them' if len(names) > 1 else 'it'} a proper prior, such as scipy.stats.norm(0, 2.5) "
        "for a coefficient or scipy.stats.halfnorm(0, 1) for a scale."
    )
