"""The Tweedie series against SciPy's Wright function, and against the mixture of gammas that defines it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from unitlik.models.regressions.tweedie import log_series


@pytest.mark.parametrize("power", [1.15, 1.5, 1.9])
def test_the_series_and_its_derivatives_are_wrights_functions(power):
    shape, amounts = (2 - power) / (power - 1), np.geomspace(1e-16, 300, 400)
    rate, z = 1 + shape, amounts ** (1 + shape) * shape**shape
    value, once, twice = (special.log_wright_bessel(shape, order * shape, z) for order in range(3))
    mean, pairs = z * np.exp(once - value), z * z * np.exp(twice - value)
    found = log_series(shape, amounts)
    assert_allclose(found[0], value - rate * amounts, atol=1e-7)
    assert_allclose(found[1], rate * (mean - amounts), atol=1e-5)
    assert_allclose(found[2], rate * (rate * (pairs + mean - mean**2) - amounts), atol=1e-3)


@pytest.mark.parametrize("power", [1.01, 1.3, 1.99])
@pytest.mark.parametrize("amounts", [0.01, 0.8, 1.5, 7.3, 2000, 4e5])
def test_the_series_is_a_poisson_mixture_of_gammas(power, amounts):
    shape, j = (2 - power) / (power - 1), np.arange(1, 2 * amounts + 60)
    terms = stats.poisson.logpmf(j, amounts) + stats.gamma.logpdf(1, j * shape, scale=1 / (amounts * shape))
    assert log_series(shape, np.array([amounts]))[0] == pytest.approx(
        special.logsumexp(terms), abs=1e-7 + amounts / 1e10
    )
