import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from unitlik.numerics.interval_sums import IntervalSums


@given(st.integers(0, 10**6), st.integers(1, 70), st.floats(0, 1))
@settings(max_examples=60)
def test_sums_keep_their_digits_over_any_range(seed, size, share_uncut):
    rng = np.random.default_rng(seed)
    first, last = np.sort(rng.integers(size + 1, size=(2, 30)), axis=0)
    covers = (first <= np.arange(size)[:, None]) & (np.arange(size)[:, None] < last)
    sums = IntervalSums(first, last, size, rng.random(30) < share_uncut)
    of_intervals, of_points = np.exp(rng.normal(0, 60, (30, 2))), np.exp(rng.normal(0, 60, (size, 3)))
    np.testing.assert_allclose(sums.covering(of_intervals), covers @ of_intervals, rtol=1e-12)
    np.testing.assert_allclose(sums.within(of_points), covers.T @ of_points, rtol=1e-12)
