"""The bias-reduced sandwich, against its definition by the n × n hat matrix of least squares."""

from functools import partial

import numpy as np
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import linalg

from unitlik.api import source_of
from unitlik.inference.leverage import cluster_codes, cluster_leverages, sandwich_df
from unitlik.inference.satterthwaite import ClusterVariances


@settings(derandomize=True, max_examples=12, deadline=None)
@given(st.integers(0, 1000), st.booleans())
def test_the_variance_and_its_df_follow_the_hat_matrix(seed, by_row):
    rng = np.random.default_rng(seed)
    groups = np.arange(30) if by_row else rng.permutation(np.repeat([3, 9, 4, 20, 7], [1, 2, 5, 9, 13]))
    X = np.c_[np.ones(30), rng.normal(size=(30, 2))]
    fit = sm.OLS(rng.normal(size=30), X).fit()
    bread, sigma = np.linalg.inv(X.T @ X), np.sqrt(fit.ssr / 30)
    residual_maker = np.eye(30) - X @ bread @ X.T

    def weights(power, gradient=(0, 1, 0)):
        """Each cluster's pull on a focus, as a linear function of the response."""
        blocks = [(groups == each, residual_maker[np.ix_(groups == each, groups == each)]) for each in set(groups)]
        return np.array(
            [
                gradient @ bread @ X[rows].T @ linalg.fractional_matrix_power(m, -power) @ residual_maker[rows]
                for rows, m in blocks
            ]
        ).real

    likelihood, theta, clusters = source_of(fit).likelihood, np.r_[fit.params, sigma], None if by_row else groups
    basis = np.r_[sigma * np.linalg.cholesky(bread), np.zeros((1, 3))]
    terms = partial(likelihood.term_derivatives, theta, basis)
    parts = list(cluster_leverages(terms, 3, *cluster_codes(likelihood, clusters)))
    for power in 0.5, 1:
        expected = np.sum((weights(power) @ fit.resid) ** 2)
        assert_allclose(sum(part.covariance(basis[[1]], power) for part in parts), expected)

    found, form = ClusterVariances(likelihood, theta, basis, clusters).of(basis[1]), weights(0.5) @ weights(0.5).T
    assert_allclose(found.ratio * sigma**2 * bread[1, 1], np.sum((weights(0.5) @ fit.resid) ** 2))
    assert_allclose(found.df, np.trace(form) ** 2 / np.sum(form**2))

    # Each element of the covariance of two foci is a quadratic form y'Ay, whose variance is 2 tr(A²).
    gradients = np.linalg.inv(np.linalg.cholesky(bread[1:, 1:])) @ np.eye(3)[1:]
    pulls = [weights(0.5, each) for each in gradients]
    variance = sum(np.sum((a.T @ b + b.T @ a) ** 2) / 2 for a in pulls for b in pulls)
    assert_allclose(sandwich_df(parts, gradients @ basis[:3] / sigma), 2 * 3 / variance)
