"""Numerical derivatives against closed forms and SciPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.polynomial import Polynomial
from numpy.testing import assert_allclose
from scipy import optimize

from unitlik.numerics.differences import (
    central_differences,
    complex_step,
    differentiate,
    jacobian,
    natural_steps,
    partial_differences,
    stencil_weights,
)

seeded = settings(max_examples=30, deadline=None, derandomize=True, database=None)
numbers = st.floats(-2, 2)
points = st.lists(numbers, min_size=3, max_size=3).map(np.array)
UNBOUNDED = np.full(3, -np.inf), np.full(3, np.inf)


def rosenbrock(batch):
    return optimize.rosen(np.moveaxis(batch, -1, 0))


@seeded
@given(numbers)
def test_central_differences_of_the_sine(x):
    assert_allclose(central_differences(np.sin, x, 1e-3), [np.sin(x), np.cos(x), -np.sin(x)], atol=1e-6)


@seeded
@given(numbers, numbers)
def test_partial_differences_with_unequal_steps(a, b):
    value, first, second = partial_differences(lambda x: np.exp(x[0]) * np.sin(x[1]), [a, b], [1e-3, 3e-4], 2)
    sine, cosine = np.exp(a) * np.sin(b), np.exp(a) * np.cos(b)
    assert_allclose([value, *first], [sine, sine, cosine], atol=1e-5)
    assert_allclose([second[0, 0], second[0, 1], second[1, 1]], [sine, cosine, -sine], atol=1e-5)


@seeded
@given(points)
def test_the_jacobian_of_a_gradient_is_the_hessian(point):
    directions = np.array([[1.0, 0, 0], [1, -2, 0.5]])
    found = jacobian(lambda batch: optimize.rosen_der(batch.T).T, point, directions, np.array([1e-5, 3e-6]))
    assert_allclose(found, directions @ optimize.rosen_hess(point), atol=1e-5)


@seeded
@given(points)
def test_the_complex_step_is_exact_to_rounding(point):
    found = complex_step(rosenbrock, point[None], np.array([2, 0]))
    assert_allclose(found[0], optimize.rosen_der(point)[[2, 0]], rtol=1e-13, atol=1e-11)


def test_the_five_point_stencil_has_its_textbook_weights():
    assert_allclose(12 * stencil_weights(np.arange(-2, 3))[1:3], [[1, -8, 0, 8, -1], [-1, 16, -30, 16, -1]], atol=1e-12)


@seeded
@given(st.sets(st.integers(-6, 6), min_size=5, max_size=5), st.lists(numbers, min_size=5, max_size=5))
def test_any_stencil_differentiates_a_polynomial_exactly(offsets, coefficients):
    offsets, polynomial = np.array(list(offsets)) / 3, Polynomial(coefficients)
    expected = [polynomial.deriv(order)(0) for order in range(5)]
    assert_allclose(stencil_weights(offsets) @ polynomial(offsets), expected, atol=1e-8)


@seeded
@given(points)
def test_a_black_box_is_differentiated_along_a_basis(point):
    basis = np.array([[1, 0], [0.5, 1], [0, -1]]) / 30
    value, gradient, hessian = differentiate(rosenbrock, point, basis, 2, UNBOUNDED)
    assert value == pytest.approx(optimize.rosen(point))
    assert_allclose(gradient, optimize.rosen_der(point) @ basis, atol=1e-6)
    assert_allclose(hessian, basis.T @ optimize.rosen_hess(point) @ basis, atol=1e-3)


def test_a_function_is_never_called_outside_its_bounds():
    def function(batch):
        assert (batch >= 0).all()
        return np.exp(batch[:, 0])

    _, gradient, hessian = differentiate(function, np.zeros(1), np.eye(1), 2, (np.zeros(1), np.full(1, np.inf)))
    assert gradient[0] == pytest.approx(1, abs=1e-6)
    assert hessian[0, 0] == pytest.approx(1, abs=1e-3)


def test_a_kink_has_no_derivative_where_smoothness_is_required():
    found = differentiate(lambda x: -np.abs(x).sum(axis=1), np.zeros(3), np.eye(3), 2, UNBOUNDED, smooth_only=True)
    assert np.isnan(found[1]).all()


@seeded
@given(points)
def test_natural_steps_find_scales_of_any_size(exponents):
    scales = 10 ** (4 * exponents)
    steps = natural_steps(lambda x: -((x / scales) ** 2).sum(axis=1) / 2, np.zeros(3), UNBOUNDED)
    assert ((steps > 0.44 * scales) & (steps < 2.01 * scales)).all()
