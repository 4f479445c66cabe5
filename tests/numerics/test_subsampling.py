"""Sums over a weighted subsample, against those over all the rows at parameters that it has not seen."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from unitlik.numerics.subsampling import subsample


@settings(max_examples=15)
@given(st.integers(0, 2**32 - 1), st.integers(1, 3))
def test_a_few_rows_give_the_mean_risk_of_all(seed, covariates):
    rng = np.random.default_rng(seed)
    design, theta = np.c_[np.ones(600), rng.normal(size=(600, covariates))], rng.normal(0.5, 0.1, (300, covariates + 1))
    seen, unseen = np.split(special.expit(theta @ design.T), [240])
    rows, factors = subsample(600, lambda: seen)
    assert len(rows) < 100 and (factors > 0).all()
    assert unseen[:, rows] @ factors == pytest.approx(unseen.sum(axis=1), rel=1e-4)


@pytest.mark.parametrize("spoil", [0, np.inf])
def test_terms_with_no_pattern_or_no_sum_are_not_subsampled(spoil):
    with np.errstate(invalid="ignore"):
        assert subsample(600, lambda: np.random.default_rng(0).random((240, 600)) + spoil) is None
