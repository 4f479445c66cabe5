"""Quadrature rules, adaptive integrals, cubature and quantiles against closed forms and SciPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_hess

from unitlik.numerics import cubature, quadrature
from unitlik.numerics import quadrature_rules as rules
from unitlik.numerics.arrays import quiet
from unitlik.numerics.jet import Jet
from unitlik.numerics.quantiles import Distribution, ImproperError
from unitlik.numerics.ranges import Range

seeded = settings(max_examples=30, deadline=None, derandomize=True, database=None)


@seeded
@given(st.integers(1, 12), st.floats(0.1, 3))
def test_gauss_legendre_is_exact_to_its_degree(size, upper):
    nodes, weights = rules.gauss_legendre(size, 0, upper)
    powers = np.arange(2 * size)
    assert_allclose(weights @ nodes[:, None] ** powers, upper ** (powers + 1) / (powers + 1), rtol=1e-11)


@pytest.mark.parametrize("rule", [rules.gauss_hermite(4), rules.normal_trapezoid(0.5, 9)])
def test_the_normal_rules_give_normal_moments(rule):
    assert_allclose(rule.weights @ rule.nodes[:, None] ** np.arange(8), [1, 0, 1, 0, 3, 0, 15, 0], atol=1e-10)


@seeded
@given(st.integers(2, 41))
def test_clenshaw_curtis_is_exact_to_its_degree(size):
    nodes, weights = rules.clenshaw_curtis(size)
    powers = np.arange(size)
    assert_allclose(weights @ nodes[:, None] ** powers, np.where(powers % 2, 0, 2 / (powers + 1)), atol=1e-13)


def test_the_sinh_trapezoid_integrates_a_narrow_peak():
    nodes, weights = rules.sinh_trapezoid(41, 2)
    assert weights @ stats.norm.pdf(nodes, 0.05, 0.07) == pytest.approx(1, abs=1e-12)


def test_a_cached_rule_cannot_be_changed():
    with pytest.raises(ValueError, match="read-only"):
        rules.gauss_legendre(3).weights[0] = 1


@quiet
def over_the_line(log_integrand, mode, width, breaks=None):
    def jets(x, which):
        return Jet.zeros(0, x.shape)._replace(value=log_integrand(x, which))

    return quadrature.integrate(jets, np.asarray(mode, float), np.asarray(width, float), breaks)


@seeded
@given(st.lists(st.floats(0.3, 300), min_size=1, max_size=4), st.floats(-2, 2), st.floats(0.3, 3))
def test_gamma_integrals_need_only_a_rough_mode_and_width(shapes, shift, factor):
    shapes = np.array(shapes)
    width = shapes**-0.5
    found = over_the_line(lambda x, i: shapes[i, None] * x - np.exp(x), np.log(shapes) + shift * width, factor * width)
    assert_allclose(found.log, special.gammaln(shapes), atol=1e-5)
    assert_allclose(found.mean(found.nodes), special.digamma(shapes), atol=1e-4)


@pytest.mark.parametrize("breaks", [None, np.array([[0.3]])])
def test_a_jump_is_integrated_with_or_without_its_position(breaks):
    found = over_the_line(lambda x, i: stats.norm.logpdf(x) - (x > 0.3), [0], [1], breaks)
    assert np.exp(found.log[0]) == pytest.approx(special.ndtr(0.3) + special.ndtr(-0.3) / np.e, rel=1e-7)


over_intervals = quiet(quadrature.integrate_intervals)


@seeded
@given(st.floats(0, 60), st.floats(0.01, 5), st.sampled_from([9, 25]))
def test_intervals_far_in_a_tail_keep_their_digits(lower, width, size):
    ends = lower + width * np.array([0, 0.3, 1])
    found = over_intervals(lambda x, i: stats.norm.logpdf(x), np.zeros(2, int), ends[:-1], ends[1:], 1, size)
    first, last = special.log_ndtr(-ends[[0, -1]])
    assert found[0] == pytest.approx(first + np.log(-np.expm1(last - first)), abs=1e-8)


def test_an_infinite_density_at_zero_is_integrated_and_a_divergent_one_fails():
    powers = np.array([-0.7, 2, -1.5])
    found = over_intervals(lambda x, i: powers[i] * np.log(x), np.arange(3), np.zeros(3), np.ones(3), 3)
    assert_allclose(found, [-np.log(0.3), -np.log(3), np.nan], atol=1e-8)


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_cubature_of_skewed_correlated_variables(size):
    mixing = np.tril(np.full((size, size), 0.4)) + np.eye(size)

    def function(points):
        x = points @ mixing.T
        return (8 * x - np.exp(x)).sum(axis=1)

    inverse = np.tril(np.linalg.inv(mixing))
    centre = inverse @ np.full(size, np.log(8))
    peak = cubature.LaplaceApproximation(centre, inverse / np.sqrt(8), function(centre[None])[0])
    found = quiet(cubature.integrate)(function, [peak], 1e-3, 2**17)
    assert found.error < 0.01
    assert found.log_value == pytest.approx(size * (special.gammaln(8) - np.log(1.4)), abs=3 * found.error + 1e-9)


def test_cubature_adds_separate_peaks():
    def function(x):
        return np.logaddexp(-(x**2).sum(axis=1) / 2, -((x - 30) ** 2).sum(axis=1) / 8)

    peaks = [cubature.LaplaceApproximation(np.full(2, at), sd * np.eye(2), 0.0) for at, sd in ((0.0, 1), (30.0, 2))]
    assert cubature.integrate(function, peaks, 1e-4, 2**16).log_value == pytest.approx(np.log(10 * np.pi), abs=1e-4)


@pytest.mark.parametrize(
    ("law", "limits"),
    [
        (stats.norm(1e3, 0.01), Range()),
        (stats.cauchy(), Range()),
        (stats.gamma(0.5), Range(0)),
        (stats.beta(2, 0.7), Range(0, 1)),
        (stats.truncnorm(-0.5, 1), Range()),
    ],
)
def test_quantiles_of_a_density_known_up_to_a_constant(law, limits):
    found = Distribution(lambda x: law.logpdf(x) + 5, limits, [(law.ppf(0.6), law.ppf(0.6) - law.ppf(0.3))])
    probabilities = np.array([0.001, 0.025, 0.5, 0.975])
    assert_allclose(law.cdf(found.quantile(probabilities)), probabilities, atol=5e-5)
    assert found.log_mass == pytest.approx(5, abs=1e-5)


def test_a_density_with_no_finite_integral_is_refused():
    with pytest.raises(ImproperError):
        Distribution(lambda x: -np.log1p(np.abs(x)), Range(), [(0.0, 1.0)])


@pytest.mark.parametrize("scales", [1, 2])
def test_sampling_finds_all_the_mass_of_a_funnel(scales):
    """Neal's (2003) funnel, whose centres move too, is a product of normal densities."""

    def funnel(x):
        widths = np.exp(x[:, :scales].sum(axis=1, keepdims=True) / 2)
        return stats.norm.logpdf(x[:, :scales]).sum(axis=1) + stats.norm.logpdf(x[:, scales:], widths / 2, widths).sum(
            1
        )

    size = scales + 4
    mode = optimize.minimize(lambda x: -funnel(x[None])[0], np.zeros(size)).x
    root = np.linalg.cholesky(np.linalg.inv(-approx_hess(mode, lambda x: funnel(x[None])[0])))
    peak = cubature.LaplaceApproximation(mode, root, funnel(mode[None])[0])
    found = quiet(cubature.integrate)(funnel, [peak], 1e-3, 2**14, scales)
    assert found.log_value == pytest.approx(0, abs=0.01)
    assert found.error < 0.01
