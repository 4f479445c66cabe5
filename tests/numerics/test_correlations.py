import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unitlik.numerics.correlations import free_correlations, vine_correlations, vine_log_jacobian


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from([1, 3, 6]), st.integers(0, 1000))
def test_the_vine_inverts_and_has_its_jacobian(count, seed):
    z = np.random.default_rng(seed).uniform(-0.6, 0.6, (1, count))
    assert free_correlations(vine_correlations(z)[0]) == pytest.approx(z[0], abs=1e-9)
    moves = 1e-6 * np.eye(count)
    slopes = (vine_correlations(z + moves) - vine_correlations(z - moves)) / 2e-6
    assert vine_log_jacobian(z)[0] == pytest.approx(np.linalg.slogdet(slopes)[1], abs=1e-7)


@pytest.mark.parametrize("correlations", [[1.0], [-1.0, 1.0, -1.0], [0.9, 0.9, -0.9], [np.nan]])
def test_a_singular_or_invalid_matrix_gets_coordinates(correlations):
    assert np.isfinite(free_correlations(np.array(correlations))).all()
