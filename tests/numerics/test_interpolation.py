"""Chebyshev interpolation and the maps of ranges against closed forms and NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.polynomial import Chebyshev
from numpy.testing import assert_allclose, assert_array_equal
from scipy import differentiate, special

from unitlik.numerics import chebyshev
from unitlik.numerics.arrays import quiet
from unitlik.numerics.interpolant import VALUE, Interpolant
from unitlik.numerics.ranges import Range

seeded = settings(max_examples=30, deadline=None, derandomize=True, database=None)


def test_the_coefficients_of_the_exponential_are_bessel_functions():
    expected = special.iv(np.arange(17), 1) * np.r_[1, np.full(16, 2)]
    assert_allclose(chebyshev.to_coefficients(17) @ np.exp(chebyshev.unit_nodes(17)), expected, atol=1e-14)


@seeded
@given(st.floats(-1, 1))
def test_the_basis_and_its_derivatives(x):
    expected = [[Chebyshev.basis(degree).deriv(order)(x) for degree in range(8)] for order in range(3)]
    assert_allclose(chebyshev.basis_with_derivatives(np.array([x]), 8)[0], expected, atol=1e-10)


@seeded
@given(st.floats(-1, 1), st.floats(1, 30))
def test_panels_cover_runges_function_to_their_tolerance(centre, sharpness):
    def function(x):
        return np.c_[1 / (1 + (sharpness * (x - centre)) ** 2), np.sin(x)]

    panels, x = chebyshev.approximate(function, -1, 2, 1e-9), np.linspace(-1, 2, 301)
    assert np.any([panel.covers(x) for panel in panels], axis=0).all()
    for panel in panels:
        assert panel.resolved
        assert_allclose(panel(x[panel.covers(x)]), function(x[panel.covers(x)]), atol=1e-7)


def test_a_kink_is_resolved_or_left_in_one_tiny_panel():
    panels = chebyshev.approximate(lambda x: np.abs(x - 0.3), 0, 1, 1e-9)
    assert all(panel.resolved or (panel.covers(0.3) and np.ptp(panel.nodes) <= 2**-6) for panel in panels)


def test_only_the_panel_with_a_jump_is_unresolved():
    panels = chebyshev.approximate(lambda x: np.sign(x - 0.3), 0, 1, 1e-9)
    assert [panel.resolved for panel in panels] == [not panel.covers(0.3) for panel in panels]


@seeded
@given(st.floats(-2.5, 2.5))
def test_a_panel_is_split_at_its_corner(corner):
    def function(x):
        return np.c_[np.sin(x / 2), np.exp(x / 3)] + np.maximum(x - corner, 0)[:, None] * [0.1, -0.05]

    for panel in chebyshev.approximate(function, -3, 3, 1e-6, splits=3):
        x = np.linspace(panel.nodes[0], panel.nodes[-1], 200)
        assert_allclose(panel(x), function(x), atol=1e-4)


def interpolant(function, limits):
    return quiet(Interpolant(lambda at: (np.array([function(t), 0, 1e-7]) for t in at), limits, 2.0, 0.3).__call__)


@pytest.mark.parametrize(
    ("function", "limits", "t"),
    [
        (lambda t: -np.log1p(t * t), Range(), np.sinh(np.linspace(-12, 12, 60))),
        (lambda t: 3 * np.log(t) - np.sqrt(t), Range(0), np.geomspace(1e-8, 1e3, 60)),
    ],
)
def test_an_interpolant_holds_far_from_its_centre(function, limits, t):
    assert_allclose(interpolant(function, limits)(t)[:, VALUE], function(t), atol=1e-6)


@seeded
@given(st.lists(st.floats(-30, 30), min_size=1, max_size=4))
def test_an_interpolant_does_not_depend_on_what_was_asked_before(earlier):
    fresh, used = interpolant(np.arctan, Range()), interpolant(np.arctan, Range())
    used(np.array(earlier))
    assert_array_equal(used(np.array([0.1, 9.0])), fresh(np.array([0.1, 9.0])))


@seeded
@given(st.sampled_from([Range(), Range(1), Range(upper=-2), Range(-1, 3)]), st.floats(-8, 8))
def test_a_range_maps_to_the_line_and_back(limits, u):
    x = limits.bounded(u)
    assert limits.lower < x < limits.upper
    assert limits.free(x) == pytest.approx(u, abs=1e-9)
    assert np.exp(limits.log_jacobian(u)) == pytest.approx(differentiate.derivative(limits.bounded, u).df, rel=1e-7)


def test_the_panels_round_a_kink_are_evaluated_together_and_no_node_twice():
    asked = []
    panels = chebyshev.approximate(lambda t: asked.append(t) or np.abs(t - 0.3) ** 3, -1, 1, 1e-9, splits=3)
    assert len(asked) <= 12 and len(np.unique(np.concatenate(asked))) == sum(map(len, asked))
    assert all(panel.resolved for panel in panels)
    for panel in panels:
        t = np.linspace(panel.nodes[0], panel.nodes[-1], 50)
        assert_allclose(panel(t), np.abs(t - 0.3) ** 3, atol=1e-6)


def test_noise_at_one_end_of_a_panel_does_not_blur_the_other():
    rng, asked = np.random.default_rng(0), []

    def function(t):
        asked.append(t)
        error = 1e-5 + 0.5 * (t > 5)
        return np.array([np.sin(t / 2) + error * rng.normal(), error, 1e-4 + error])

    t = np.linspace(-6, -1, 30)
    found = quiet(Interpolant(lambda at: map(function, at), Range(), 0.0, 1.0).__call__)(t)
    assert_allclose(found[:, VALUE], np.sin(t / 2), atol=2e-4)
    assert sum(each > 0.1 for each in asked) == 4
