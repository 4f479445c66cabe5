"""The chain rule of dual numbers, against derivatives worked out by hand."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from unitlik.numerics.dual import Dual, compose, exp

MODERATE = st.floats(-2, 2)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(MODERATE, MODERATE)
def test_a_function_of_two_functions(x, y):
    # u²v, at u = xy and v = exp(y), is x²y² exp(y).
    first, second = Dual.variables([np.array(x), np.array(y)], 2)
    u, v = x * y, np.exp(y)
    outer = Dual(u * u * v, {0: 2 * u * v, 1: u * u}, {(0, 0): 2 * v, (0, 1): 2 * u}, 2)
    found = outer.of(first * second, exp(second))
    in_y = v * np.array([y * y, y * y + 2 * y, y * y + 4 * y + 2])
    assert_allclose([found.first[0], found.first[1]], [2 * x * in_y[0], x * x * in_y[1]], atol=1e-12)
    assert set(found.second) == {(0, 0), (0, 1), (1, 1)}
    curvatures = [found.second[pair] for pair in sorted(found.second)]
    assert_allclose(curvatures, [2 * in_y[0], 2 * x * in_y[1], x * x * in_y[2]], atol=1e-12)


def test_a_function_of_one_function():
    x = np.linspace(-2, 2, 5)
    sine, cosine = np.sin(x * x), np.cos(x * x)
    expected = sine, 2 * x * cosine, 2 * cosine - 4 * x * x * sine
    assert_allclose(compose((sine, cosine, -sine), (x * x, 2 * x, 2.0)), expected)
