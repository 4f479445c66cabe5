"""Jets and the batched maximiser, against closed forms."""

import numpy as np
from numpy.testing import assert_allclose

from unitlik.numerics.batched_newton import maximise
from unitlik.numerics.dual import Dual, exp
from unitlik.numerics.jet import Jet, eliminate


def test_a_jet_in_other_coordinates():
    # u²v, at u = xy and v = exp(y), is x²y² exp(y).
    x, y = np.random.default_rng(0).normal(size=(2, 5))
    first, second = Dual.variables([x, y], 2)
    u, v = x * y, np.exp(y)
    found = Jet(u * u * v, np.array([2 * u * v, u * u]), np.array([[2 * v, 2 * u], [2 * u, 0 * u]])).of(
        first * second, exp(second)
    )
    cross = 2 * x * (2 * y + y * y) * v
    assert_allclose(found.gradient, [2 * x * y * y * v, x * x * (2 * y + y * y) * v])
    assert_allclose(found.hessian, [[2 * y * y * v, cross], [cross, x * x * (2 + 4 * y + y * y) * v]])


def test_many_poisson_means_from_far_away():
    counts = np.array([1.0, 7.0, 300.0, 0.02])

    def loglik(at, which):
        return Jet.scalar(counts[which] * at[0] - np.exp(at[0]), counts[which] - np.exp(at[0]), -np.exp(at[0]))

    points, _, converged = maximise(loglik, np.array([[-20.0, 9.0, 0.0, 5.0]]), np.ones((1, 4)))
    assert converged.all()
    assert_allclose(points[0], np.log(counts), atol=1e-4)


def test_eliminating_a_coordinate_profiles_a_quadratic():
    # The maximum of -(x - y)² / 2 - y² / 2 over y is -x² / 4.
    x, y = np.array([[1.0, -3.0], [2.0, 0.5]])
    hessian = np.multiply.outer([[-1.0, 1.0], [1.0, -2.0]], np.ones(2))
    found = eliminate(Jet(-((x - y) ** 2) / 2 - y**2 / 2, np.array([y - x, x - 2 * y]), hessian), 1)
    assert_allclose([found.value, found.gradient[0], found.hessian[0, 0]], [-(x**2) / 4, -x / 2, [-0.5, -0.5]])
