"""The error W of an accelerated failure time model, log T = η + σW, and the restricted means that follow from it."""

from abc import ABC, abstractmethod

import numpy as np
from scipy import special

from unitlik.models.regressions.density import LOG_ROOT_2PI
from unitlik.numerics.arrays import Array
from unitlik.numerics.dual import Dual, ScalarJet, exp, gammaln, where
from unitlik.numerics.links import CLogLog, Link, Logit, Probit
from unitlik.numerics.quadrature_rules import gauss_legendre

_FAR_TAIL, _FRACTION_TERMS = 20, 10


class ErrorDistribution(ABC):
    name: str
    link: Link
    """Its inverse is the distribution function of W."""
    scale_power: int
    """With late entry the hazard has a limit as η falls like this power of σ. It is 0 if σ need not grow for that."""

    @abstractmethod
    def log_density(self, z: Array) -> ScalarJet: ...

    @abstractmethod
    def log_hazard(self, z: Array) -> ScalarJet: ...

    def log_survival_over(self, z: Dual, length: Dual) -> Dual:
        """Return log S(z) - log S(z - length). Light tails need a form of their own, to keep its digits far out."""
        before = z - length
        return z.through(self.log_survival(z.value)) - before.through(self.log_survival(before.value))

    @abstractmethod
    def log_share_lived(self, z: Array, scale: Array) -> Array:
        """Return log E[min(T, τ) / τ], where z = (log τ - η) / σ."""

    @abstractmethod
    def log_mean(self, scale: Dual) -> Dual:
        """Return log E[exp(σW)]."""

    def log_survival(self, z: Array) -> ScalarJet:
        return self.link.log_tails(z)[1]

    def beyond(self, z: Array, rng: np.random.Generator) -> Array:
        """Draw errors, given that they exceed z."""
        return self.with_log_survival(self.log_survival(z)[0] - rng.standard_exponential(len(z)))

    @abstractmethod
    def with_log_survival(self, log_survival: Array) -> Array: ...


class StandardExtremeValue(ErrorDistribution):
    name, link, scale_power = "Weibull", CLogLog(), 1

    def log_density(self, z: Array) -> ScalarJet:
        hazard = np.exp(z)
        return z - hazard, 1 - hazard, -hazard

    def log_survival(self, z: Array) -> ScalarJet:
        return (-np.exp(z),) * 3

    def log_hazard(self, z: Array) -> ScalarJet:
        return z, 1.0, 0.0

    def log_survival_over(self, z: Dual, length: Dual) -> Dual:
        left = np.exp(-length.value)
        return exp(z) * length.through((np.expm1(-length.value), -left, left))

    def with_log_survival(self, log_survival: Array) -> Array:
        return np.log(-log_survival)

    def log_share_lived(self, z: Array, scale: Array) -> Array:
        hazard = np.exp(z)
        exact = special.gammaln(1 + scale) - scale * z + np.log(special.gammainc(scale, hazard))
        # Where hardly any have failed, the incomplete gamma function underflows.
        return np.where(z < -18, -hazard * scale / (1 + scale), exact)

    def log_mean(self, scale: Dual) -> Dual:
        return gammaln(scale + 1.0)


class StandardNormal(ErrorDistribution):
    name, link, scale_power = "lognormal", Probit(), 2

    def log_density(self, z: Array) -> ScalarJet:
        return -z * z / 2 - LOG_ROOT_2PI, -z, -1.0

    def log_survival(self, z: Array) -> ScalarJet:
        value, slope, curvature = self.link.log_mean(-z)
        return value, -slope, curvature

    def log_hazard(self, z: Array) -> ScalarJet:
        # Far below 0, where erfcx overflows, the hazard is the density.
        value = np.fmax(np.log(np.sqrt(2 / np.pi) / special.erfcx(z / np.sqrt(2))), -z * z / 2 - LOG_ROOT_2PI)
        hazard = np.exp(value)
        slope = hazard - z
        curvature = hazard * slope - 1
        if (far := z > _FAR_TAIL).any():
            # Both differences cancel there, so they come from Laplace's continued fraction for the Mills ratio.
            x, rest = z[far], np.zeros(1)
            for k in range(_FRACTION_TERMS, 1, -1):
                rest = k / (x + rest)
            slope[far] = 1 / (x + rest)
            curvature[far] = slope[far] * (slope[far] - rest)
        return value, slope, curvature

    def log_survival_over(self, z: Dual, length: Dual) -> Dual:
        near, before = super().log_survival_over(z, length), z - length
        if not (far := before.value > _FAR_TAIL).any():
            return near
        hazards = before.through(self.log_hazard(before.value)) - z.through(self.log_hazard(z.value))
        return where(far, hazards - length * (z + before) * 0.5, near)

    def with_log_survival(self, log_survival: Array) -> Array:
        return -special.ndtri_exp(log_survival)

    def log_share_lived(self, z: Array, scale: Array) -> Array:
        return np.logaddexp(special.log_ndtr(-z), scale * (scale / 2 - z) + special.log_ndtr(z - scale))

    def log_mean(self, scale: Dual) -> Dual:
        return scale * scale * 0.5


class StandardLogistic(ErrorDistribution):
    name, link, scale_power = "log-logistic", Logit(), 0

    def log_density(self, z: Array) -> ScalarJet:
        below, above = special.expit(z), special.expit(-z)
        return 2 * special.log_expit(z) - z, above - below, -2 * below * above

    def log_hazard(self, z: Array) -> ScalarJet:
        return self.link.log_tails(z)[0]

    def with_log_survival(self, log_survival: Array) -> Array:
        return np.log(np.expm1(-log_survival))

    def log_share_lived(self, z: Array, scale: Array) -> Array:
        """It is ₂F₁(1, σ; 1 + σ; -exp z), which SciPy gives smoothly only up to the median. The rest is integrated."""
        early, late = np.minimum(z, 0), np.maximum(z, 0)
        share = special.hyp2f1(1, 1, 1 + scale, special.expit(early)) * special.expit(-early) * np.exp(-scale * late)
        for node, weight in zip(*gauss_legendre(32 if late.max() < 30 else 128), strict=True):
            share += weight * late * scale * np.exp(scale * late * (node - 1)) / (1 + np.exp(late * node))
        return np.log(share)

    def log_mean(self, scale: Dual) -> Dual:
        raise ValueError(
            "A log-logistic model's mean time is infinite once its scale reaches 1, so it has no interval. "
            "Pass outcome=unitlik.restricted_mean(time) or unitlik.median_survival()."
        )
