"""Root finders against closed forms."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats

from unitlik.numerics.arrays import quiet
from unitlik.numerics.roots import all_roots, secant, support_edge

seeded = settings(max_examples=30, deadline=None, derandomize=True, database=None)


@seeded
@given(st.lists(st.floats(0.5, 6), min_size=1, max_size=5).map(np.array))
def test_the_secant_method_finds_lamberts_w(targets):
    ones = np.ones(len(targets))
    found = quiet(secant)(lambda x, which: x * np.exp(x) - targets[which], ones, 0.01 * ones, 1e-9)
    assert_allclose(found, special.lambertw(targets).real, atol=1e-9)


def test_a_leap_to_a_huge_residual_gives_no_false_root():
    found = quiet(secant)(lambda x, _: np.exp(x) - 200, np.zeros(1), np.full(1, 0.01), 1e-7)
    assert np.isnan(found[0]) or found[0] == pytest.approx(np.log(200))


def test_an_equation_with_no_root_gives_nan_and_spoils_no_other():
    targets = np.array([-1.0, 4.0])
    found = quiet(secant)(lambda x, which: x * x - targets[which], np.full(2, 1.5), np.full(2, 0.01), 1e-9)
    assert_allclose(found, [np.nan, 2])


@seeded
@given(st.floats(-2, 2), st.floats(1e-4, 1))
def test_both_roots_are_found_even_within_one_cell_of_the_grid(centre, gap):
    squares = np.array([-1, gap**2])
    which, roots = quiet(all_roots)(lambda x, i: (x - centre) ** 2 - squares[i], np.linspace(-5, 5, 12), 2)
    assert which.tolist() == [1, 1]
    assert_allclose(roots, [centre - gap, centre + gap], atol=1e-8)


def test_a_pole_is_no_root():
    _, roots = quiet(all_roots)(lambda x, i: np.tan(x), np.linspace(1, 7, 20), 1)
    assert_allclose(roots, [np.pi, 2 * np.pi])


@quiet
def test_an_edge_is_told_from_underflow():
    assert support_edge(stats.uniform(0, 0.7).logpdf, 0.1, 50, -500, 60) == pytest.approx(0.7, abs=1e-14)
    assert support_edge(lambda x: np.log(stats.norm.pdf(x)), 0.1, 50, -500, 60) is None


@seeded
@given(st.floats(-1.5, 1.5), st.floats(0.5, 2))
def test_a_rough_last_step_leaves_a_far_smaller_error(root, rate):
    found = quiet(secant)(lambda x, _: np.expm1(rate * (x - root) / 3), np.zeros(1), np.full(1, 0.01), 1e-3)
    assert found[0] == pytest.approx(root, abs=3e-5)
