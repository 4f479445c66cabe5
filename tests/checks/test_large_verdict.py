"""The short cuts that the verdict takes on large data."""

import tracemalloc

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

from unitlik.api import source_of
from unitlik.checks.verdict import standing_of
from unitlik.numerics.arrays import ALL

FAMILIES = sm.families


@pytest.mark.parametrize(
    "family",
    [FAMILIES.Binomial(FAMILIES.links.Probit()), FAMILIES.Poisson(), FAMILIES.Gamma(FAMILIES.links.Log())],
    ids=lambda family: type(family).__name__,
)
def test_drawn_scores_are_the_slopes_of_simulated_data(family):
    rng = np.random.default_rng(0)
    design, weights = sm.add_constant(rng.normal(size=(50, 2))), rng.integers(1, 4, 50)
    y = rng.random(50) < 0.5 if isinstance(family, FAMILIES.Binomial) else rng.poisson(3, 50) + 1
    model = source_of(sm.GLM(y * 1.0, design, family, var_weights=weights).fit()).likelihood
    direction = np.r_[0.3, -1, 2, 0][: len(model.start)]
    drawn = next(model.score_draws(model.start, direction, np.random.default_rng(1)))
    new = model.simulate(model.start, np.random.default_rng(1))
    down, up = new.terms(model.start + np.outer([-1e-6, 1e-6], direction), ALL)
    np.testing.assert_allclose(drawn, (up - down) / 2e-6, atol=1e-6)


def test_blocks_of_rows_give_the_studentised_residuals_and_their_t_tails():
    rng = np.random.default_rng(0)
    design = sm.add_constant(rng.normal(size=(40_000, 2)))
    results = sm.OLS(rng.normal(size=len(design)), design).fit()
    rows, some = source_of(results).likelihood, np.array([39_999, 5, 33_000])
    rows = rows.left_out(rows.start, rows.basis)
    inside = results.get_influence().resid_studentized_internal[some]
    outside = inside * np.sqrt((results.df_resid - 1) / (results.df_resid - inside**2))
    np.testing.assert_allclose(rows.at(some).residuals, outside, rtol=1e-9)
    np.testing.assert_allclose(rows.tail(2.5, some), 2 * stats.t.sf(2.5, results.df_resid - 1), rtol=1e-6)


@pytest.mark.slow
def test_a_summary_holds_less_than_two_designs():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(300_000, 20))
    results = sm.OLS(rng.normal(size=len(design)), design).fit()
    tracemalloc.start()
    results.contributions("x1").summary()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * design.nbytes


def test_many_small_groups_have_the_standardised_scores_as_distances():
    rng = np.random.default_rng(0)
    design, group = sm.add_constant(rng.normal(size=30_000)), np.arange(30_000) // 5
    y = rng.poisson(np.exp(design @ [0.5, 0.3] + (group == 7) * 2 * (design[:, 1] > 0)))
    results = sm.GLM(y, design, FAMILIES.Poisson()).fit()
    result = results.contributions("x1", by=group)
    along = design @ results.cov_params()[1]
    scores, variances = (np.bincount(group, each) for each in (along * results.resid_response, along**2 * results.mu))
    distances = standing_of(result._analysis).measured.distances
    # A few groups take their variance from the simulation.
    assert np.isclose(distances, np.abs(scores) / np.sqrt(variances), rtol=0.01).mean() > 0.9
    assert list(result.verdict.units) == [7]
