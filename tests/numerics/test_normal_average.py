"""Averages of an inverse link over a normal predictor, against SciPy's adaptive quadrature and differences."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats
from statsmodels.tools.numdiff import approx_fprime

from unitlik.numerics.arrays import quiet
from unitlik.numerics.links import CLogLog, Logit
from unitlik.numerics.normal_average import normal_average

LINKS = [(Logit(), special.expit), (CLogLog(), lambda x: -np.expm1(-np.exp(min(x, 50))))]
POINTS = st.sampled_from(LINKS), st.floats(-10, 10), st.floats(-3, 4).map(lambda power: 10**power)


@settings(max_examples=40)
@given(*POINTS)
def test_the_risk(links, mean, variance):
    link, inverse = links
    spread = np.sqrt(variance)
    step = np.clip((np.array([-30, -5, 0, 5, 30]) - mean) / spread, -11, 11)
    exact = integrate.quad(lambda z: inverse(mean + spread * z) * stats.norm.pdf(z), -12, 12, points=step, epsabs=0)[0]
    assert quiet(normal_average)(link, np.r_[mean], np.r_[variance], 0).value == pytest.approx(exact, rel=1e-7)


@settings(max_examples=40)
@given(*POINTS)
def test_the_derivatives(links, mean, variance):
    def at(point, order):
        return quiet(normal_average)(links[0], point[:1], point[1:], order)

    def slopes(function):
        return approx_fprime(point, function, 4e-4, centered=True)

    point = np.array([mean, variance])
    found, hessian = at(point, 2), slopes(lambda each: np.r_[*at(each, 1).first.values()])
    assert np.r_[*found.first.values()] == pytest.approx(slopes(lambda each: at(each, 0).value).ravel(), abs=1e-6)
    assert np.r_[*found.second.values()] == pytest.approx(hessian[np.triu_indices(2)], abs=1e-6)


def test_a_batch_of_mixed_variances_gives_what_each_does_alone():
    means, variances = np.linspace(-4, 4, 5), np.geomspace(1e3, 1e-3, 9)[:, None]
    alone = [normal_average(Logit(), means, each, 0).value for each in variances]
    assert normal_average(Logit(), means, variances, 0).value == pytest.approx(np.array(alone), rel=1e-10)
