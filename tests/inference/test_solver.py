"""Each solver on its own, against closed forms."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

from unitlik.focus.base import LinearFocus
from unitlik.inference.solver.batch import solve_batch
from unitlik.inference.solver.bhhh import Bhhh
from unitlik.inference.solver.modes import LevelSearch, find_modes, modes_on_levels
from unitlik.inference.solver.nonsmooth import NonsmoothSearch
from unitlik.inference.solver.safeguarded import climbed, peaks_of
from unitlik.inference.solver.trust_region import TrustRegion
from unitlik.likelihood.base import Likelihood, Parameter

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
seeds = given(st.integers(0, 10_000))
quickly = settings(max_examples=15, deadline=None, derandomize=True)


class Toy(Likelihood):
    def __init__(self, rows, start, lower=-np.inf, others=()):
        self.rows, self.start, self.others = rows, np.array(start, float), others
        self.parameters = tuple(Parameter(f"p{place}", lower) for place in range(len(start)))
        self.n_terms = len(rows(self.start))

    def terms(self, theta, rows=slice(None)):
        return np.array([self.rows(point)[rows] for point in theta])

    def starts(self):
        return np.reshape(self.others, (-1, len(self.start)))


def least_squares(seed, lower=-np.inf):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(20, 3)) * [1, 30, 0.02], rng.normal(size=20)
    return X, y, Toy(lambda beta: -((y - X @ beta) ** 2) / 2, [1, 0.03, 50], lower)


@quickly
@seeds
def test_the_trust_region_finds_the_active_constraints(seed):
    X, y, likelihood = least_squares(seed, lower=0.0)
    expected = optimize.nnls(X, y)[0]
    found = TrustRegion(likelihood, likelihood.start).run()
    np.testing.assert_allclose(X @ found.theta, X @ expected, atol=1e-5)
    assert found.on_boundary == (expected == 0).any()


@quickly
@seeds
def test_both_newton_solvers_give_restricted_least_squares(seed):
    X, y, likelihood = least_squares(seed)
    weights, covariance = np.array([1.0, -20.0, 0.0]), np.linalg.inv(X.T @ X)
    beta, variance = covariance @ X.T @ y, weights @ covariance @ weights
    focus, t = LinearFocus("contrast", weights), weights @ beta + 0.5
    mode, start = TrustRegion(likelihood, likelihood.start).run(), np.array([t, 0, 0])
    alone = TrustRegion(likelihood, start, focus, t).run()
    for found in alone, solve_batch(likelihood, focus, np.array([t]), start[None], mode, True)[t]:
        np.testing.assert_allclose(X @ found.theta, X @ (beta + covariance @ weights * 0.5 / variance), atol=1e-5)
        assert found.slope == pytest.approx(-0.5 / variance, rel=1e-4)


def test_a_maximum_at_infinity_is_reached_and_marked():
    likelihood = Toy(lambda theta: np.array([special.log_expit(theta[0]), -(theta[1] ** 2)]), [0, 1])
    found = TrustRegion(likelihood, likelihood.start).run()
    assert found.loglik == pytest.approx(0, abs=1e-7)
    np.testing.assert_allclose(np.abs(found.flat), [[1], [0]], atol=1e-3)


def test_several_starts_give_each_mode_once_and_the_best_first():
    def two_wells(theta):
        return np.array([-((theta[0] ** 2 - 1) ** 2) + theta[0] / 4, -(theta[1] ** 2)])

    likelihood = Toy(two_wells, [-1.2, 0.3], others=[[1.3, 0.2], [0.8, -0.2]])
    expected = np.sort(np.roots([-4, 0, 4, 1 / 4]))[[2, 0]]
    np.testing.assert_allclose([mode.theta[0] for mode in find_modes(likelihood)], expected, atol=1e-5)
    focus, starts = LinearFocus("p1", np.array([0.0, 1.0])), [likelihood.start, *likelihood.starts()]
    (held,) = modes_on_levels(likelihood, focus, [LevelSearch(2.0, starts, None)])
    np.testing.assert_allclose([mode.theta for mode in held], np.c_[expected, [2, 2]], atol=1e-5)


def test_the_nonsmooth_search_finds_the_medians():
    y = np.random.default_rng(0).normal(size=(11, 2))
    likelihood = Toy(lambda theta: -np.abs(y - theta).sum(axis=1), [2, -2])
    theta, _ = NonsmoothSearch(likelihood, likelihood.start, None, np.nan).run()
    np.testing.assert_allclose(theta, np.median(y, axis=0), atol=1e-5)


def test_bhhh_comes_near_the_maximum_from_a_poor_start():
    y = np.random.default_rng(0).normal(500, 20, 200)
    bounds = np.array([-np.inf, 0]), np.full(2, np.inf)
    found = Bhhh(lambda theta: stats.norm.logpdf(y, *theta), bounds).run(np.array([0.0, 1.0]))
    np.testing.assert_allclose(found.theta, [y.mean(), y.std()], atol=0.01)


@quickly
@seeds
def test_safeguarded_steps_reach_the_bounded_maximum_from_far_away(seed):
    X, y, likelihood = least_squares(seed, lower=0.0)
    starts = likelihood.start * np.random.default_rng(seed).uniform(0, 20, (5, 3))
    ends = climbed(likelihood, starts)
    settled = np.isfinite(ends.loglik)
    assert settled.sum() >= 4
    for theta in ends.theta[settled]:
        np.testing.assert_allclose(X @ theta, X @ optimize.nnls(X, y)[0], atol=1e-3)


def test_screening_gives_up_only_the_starts_that_head_for_a_known_maximum():
    likelihood = Toy(lambda theta: np.array([-((theta[0] ** 2 - 1) ** 2) + theta[0] / 100, -(theta[1] ** 2)]), [-1, 0])
    starts = np.c_[[-3, -0.4, 0.4, 1.2, 3], [2, -1, 1, 0, -2]]
    ends = climbed(
        likelihood, starts, peaks_of([[TrustRegion(likelihood, likelihood.start).run()]] * 5, starts.shape[1])
    )
    assert ends.known.tolist() == [True, True, False, False, False]
    np.testing.assert_allclose(ends.theta[2:, 0], np.roots([-4, 0, 4, 1 / 100]).max(), atol=1e-4)
