"""The error W of an accelerated failure time model, log T = η + σW, and the restricted means that follow from it."""

from abc import ABC, abstractmethod

import numpy as np
from scipy import special

from unitlik.models.regressions.density import LOG_ROOT_2PI
from unitlik.numerics.arrays import Array
from unitlik.numerics.dual import Dual, ScalarJet, gammaln
from unitlik.numerics.links import CLogLog, Link, Logit, Probit
from unitlik.numerics.quadrature_rules import gauss_legendre


class ErrorDistribution(ABC):
    name: str
    link: Link
    """Its inverse is the distribution function of W."""

    @abstractmethod
    def log_density(self, z: Array) -> ScalarJet: ...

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
    name, link = "Weibull", CLogLog()

    def log_density(self, z: Array) -> ScalarJet:
        hazard = np.exp(z)
        return z - hazard, 1 - hazard, -hazard

    def log_survival(self, z: Array) -> ScalarJet:
        return (-np.exp(z),) * 3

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
    name, link = "lognormal", Probit()

    def log_density(self, z: Array) -> ScalarJet:
        return -z * z / 2 - LOG_ROOT_2PI, -z, -1.0

    def log_survival(self, z: Array) -> ScalarJet:
        value, slope, curvature = self.link.log_mean(-z)
        return value, -slope, curvature

    def with_log_survival(self, log_survival: Array) -> Array:
        return -special.ndtri_exp(log_survival)

    def log_share_lived(self, z: Array, scale: Array) -> Array:
        return np.logaddexp(special.log_ndtr(-z), scale * (scale / 2 - z) + special.log_ndtr(z - scale))

    def log_mean(self, scale: Dual) -> Dual:
        return scale * scale * 0.5


class StandardLogistic(ErrorDistribution):
    name, link = "log-logistic", Logit()

    def log_density(self, z: Array) -> ScalarJet:
        below, above = special.expit(z), special.expit(-z)
        return 2 * special.log_expit(z) - z, above - below, -2 * below * above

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
