"""statsmodels' links and scipy's distributions, as links of our own."""

import copy
from typing import Any

import numpy as np
from scipy import stats
from statsmodels.genmod.families import links as sm_links

from unitlik.errors import UnsupportedFitError
from unitlik.numerics import links
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.differences import central_differences, first_difference
from unitlik.numerics.dual import ScalarJet, log_of
from unitlik.numerics.tolerances import TINY

_DENSITY_STEP = 1e-5
"""For the first difference of a standardised density."""
_RELATIVE_STEP = 1e-4
"""For the second difference of an inverse link."""
_DERIVATIVES_AGREE = 1e-3, 1e-6
"""The relative and absolute errors within which a link's own derivatives match finite differences."""
_PLAIN_LINKS: dict[str, links.Link] = {
    "logit": links.Logit(),
    "cloglog": links.CLogLog(),
    "loglog": links.LogLog(),
    "log": links.Log(),
    "logc": links.LogComplement(),
}
_DISTRIBUTIONS = {
    type(stats.norm): links.Probit(),
    type(stats.logistic): links.Logit(),
    type(stats.gumbel_l): links.CLogLog(),
    type(stats.gumbel_r): links.LogLog(),
    type(stats.cauchy): links.Cauchit(),
}


class DistributionLink(links.Link):
    """The distribution function of any scipy.stats distribution."""

    def __init__(self, distribution: Any) -> None:
        self.distribution = copy.copy(distribution)

    def mean(self, eta: Array) -> ScalarJet:
        density, step = self.distribution.pdf, _DENSITY_STEP
        return (
            self.distribution.cdf(eta),
            density(eta),
            first_difference(density(eta - step), density(eta + step), step),
        )

    def predictor(self, mean: Array) -> Array:
        return self.distribution.ppf(mean)

    def log_tails(self, eta: Array) -> tuple[ScalarJet, ScalarJet]:
        below, first, second = self.mean(eta)
        tails = (below, first, second), (self.distribution.sf(eta), -first, -second)
        lower, upper = (log_of((np.maximum(value, TINY), slope, curvature)) for value, slope, curvature in tails)
        return lower, upper


def distribution_link(distribution: Any) -> links.Link:
    return _DISTRIBUTIONS.get(type(distribution)) or DistributionLink(distribution)


class ForeignLink(links.Link):
    """A link that only the user's own object knows."""

    @quiet
    def __init__(self, link: Any) -> None:
        self.link = copy.copy(link)
        try:
            eta = np.asarray(link(np.array([0.3, 0.6, 0.7, 0.9])), float).reshape(4)
        except ValueError as error:
            raise UnsupportedFitError(
                f"The link {type(link).__name__} is not one function for all rows. "
                "Write the row log-likelihood for unitlik.fit."
            ) from error
        eta = eta[np.isfinite(eta)]
        differenced = self._differenced(eta)
        self.increasing = bool((differenced[1] > 0).all())
        # A subclass inherits the derivatives that it does not override, and they are then another link's.
        try:
            self.has_derivatives = np.allclose(self._given(eta), differenced, *_DERIVATIVES_AGREE)
        except (NotImplementedError, TypeError):
            self.has_derivatives = False

    def _given(self, eta: Array) -> ScalarJet:
        return self.link.inverse(eta), self.link.inverse_deriv(eta), self.link.inverse_deriv2(eta)

    def _differenced(self, eta: Array) -> ScalarJet:
        return central_differences(self.link.inverse, eta, _RELATIVE_STEP * np.clip(np.abs(eta), 0.1, None))

    def mean(self, eta: Array) -> ScalarJet:
        parts = (self._given if self.has_derivatives else self._differenced)(np.ravel(eta))
        value, first, second = (np.reshape(each, np.shape(eta)) for each in parts)
        return value, first, second

    def predictor(self, mean: Array) -> Array:
        eta = self.link(mean)
        # statsmodels clips probabilities, which would turn the limits 0 and 1 into finite bounds on the predictor.
        if isinstance(self.link, sm_links.Logit):
            return np.where((mean < 0) | (mean > 1), np.nan, np.where(mean % 1 == 0, (mean - 0.5) * np.inf, eta))
        return eta


def convert_link(link: Any) -> links.Link:
    """Return the link that matches a statsmodels link of exactly this type."""
    if type(link).__module__ != sm_links.__name__:
        return ForeignLink(link)
    if isinstance(link, sm_links.CDFLink):
        return distribution_link(link.dbn)
    if isinstance(link, sm_links.Power):
        return links.Identity() if link.power == 1 else links.Power(float(link.power))
    if isinstance(link, sm_links.NegativeBinomial):
        return links.NegativeBinomialLink(float(link.alpha))
    return _PLAIN_LINKS.get(type(link).__name__.lower()) or ForeignLink(link)
