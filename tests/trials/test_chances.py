"""The chance of a binary effect with the cost integrated out, against adaptive quadrature over the cost's quantiles."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats
from statsmodels.tools.numdiff import approx_fprime

from unitlik.models.trials.costs import COST_FAMILIES
from unitlik.models.trials.densities import EFFECT_FAMILIES, Chance, EffectAlone
from unitlik.numerics.arrays import quiet

QUANTILES = {
    "normal": lambda u, scale: 1 + scale * special.ndtri(u),
    "gamma": lambda u, scale: scale * special.gammaincinv(1 / scale, u),
    "lognormal": lambda u, scale: np.exp(scale * special.ndtri(u) - scale**2 / 2),
}
FAMILIES = pytest.mark.parametrize("name", QUANTILES)
Y = np.array([1.0, 0.0, 1.0])


@quiet
def chances(name, log_means, scale, logits, slope, order=0):
    density = Chance(EffectAlone(COST_FAMILIES[name], EFFECT_FAMILIES["binary"]))
    return density.jet({"y": Y}, [np.atleast_2d(each) for each in (log_means, scale, logits, slope)], order)


@FAMILIES
@settings(max_examples=15)
@given(st.floats(-3, 1.2), st.floats(-2, 2.5), st.sampled_from([-1, 1]), st.sampled_from([0, 1, 30]))
@example(2.1, 2.5, -1, 30)
def test_rows_whose_steps_are_close_or_far_apart(name, log_scale, steepness, sign, apart):
    scale, slope, quantile = np.exp(log_scale), sign * 10**steepness, QUANTILES[name]
    log_means = np.array([0.0, 0.5, -0.5]) * (name != "normal")
    slopes = slope * np.exp(log_means)
    logits = slopes * (1 - quantile(0.6, scale)) + apart * np.array([0, 1, -0.4])
    grid = np.r_[0, stats.norm.cdf(np.linspace(-7, 7, 29)), 1]
    exact = integrate.quad_vec(
        lambda u: special.expit((2 * Y - 1) * (logits + slopes * (quantile(u, scale) - 1))),
        *(0, 1),
        points=[*grid[1:-1], 0.6],
        epsabs=1e-9,
    )[0]
    assert chances(name, log_means, scale, logits, slope).value[0] == pytest.approx(exact, abs=2e-8)


@FAMILIES
@pytest.mark.parametrize("slope", [0.0, 0.2, -8.0])
def test_the_derivatives_are_those_of_the_values(name, slope):
    def jet(point, order):
        return chances(
            name, point[0] + np.array([0, 0.5, -0.5]), point[1], point[2] + np.array([0, 3, -1]), point[3], order
        )

    def gradients(point):
        return np.array([jet(point, 1).first.get(k, np.zeros((1, 3)))[0] for k in range(4)])

    point = np.array([0.1, 0.8, -0.3, slope])
    differences = approx_fprime(point, lambda each: jet(each, 0).value[0], 2e-4, centered=True)
    assert gradients(point) == pytest.approx(differences.T, abs=2e-5)
    second = approx_fprime(point, lambda each: gradients(each).ravel(), 2e-4, centered=True).reshape(4, 3, 4)
    for (i, j), found in jet(point, 2).second.items():
        assert found[0] == pytest.approx(second[i, :, j], abs=1e-4)


@pytest.mark.parametrize("name", ["gamma", "lognormal"])
def test_a_batch_gives_what_each_point_does_alone(name):
    scales, slopes = np.c_[[0.1, 3, 1, 0.5]], np.c_[[200, 0, -3, 50.0]]
    logits = np.outer([100, 1, 2, 0], [0, 1, -0.4])
    alone = [chances(name, np.zeros(3), *each).value[0] for each in zip(scales, logits, slopes, strict=True)]
    assert chances(name, np.zeros((4, 3)), scales, logits, slopes).value == pytest.approx(np.array(alone), abs=1e-8)
