"""Integrated and modified likelihoods, draws, and the replication check."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
import statsmodels.api as sm
from harness import Row, seconds
from scipy import special, stats

import unitlik
from unitlik.checks.method_notes import cautions

PRIOR_SD = 2.5


def logistic(n: int, p: int) -> sm.GLM:
    """Correlated covariates, one of them skewed and one a rare indicator."""
    rng = np.random.default_rng(n + p)
    design = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1))
    design[:, 0], design[:, 2], design[:, -1] = 1, np.exp(design[:, 2] / 2), design[:, -1] > 1.3
    y = rng.random(n) < special.expit(design @ np.r_[-1, rng.normal(0, 1 / np.sqrt(p), p - 1)])
    return sm.GLM(y.astype(float), design, sm.families.Binomial())


def posterior_draws(results, size: int) -> pd.DataFrame:
    """Resample a wide t approximation by the exact posterior. It shares no code with unitlik."""
    rng, model = np.random.default_rng(0), results.model
    proposal = stats.multivariate_t(results.params, results.cov_params(), 30, seed=rng)
    beta = proposal.rvs(size)
    etas = (some @ model.exog.T for some in np.array_split(beta, size // 100))
    loglik = np.concatenate([eta @ model.endog - np.log1p(np.exp(eta)).sum(axis=1) for eta in etas])
    weights = special.softmax(loglik - (beta**2).sum(axis=1) / (2 * PRIOR_SD**2) - proposal.logpdf(beta))
    return pd.DataFrame(beta[rng.choice(size, size, p=weights)], columns=model.exog_names)


def logistic_rows(n: int, p: int) -> Iterator[Row]:
    model = logistic(n, p)
    results, size, fit = model.fit(), f"{n:,} × {p}", seconds(model.fit, 0.3)
    prior = {name: stats.norm(0, PRIOR_SD) for name in model.exog_names}
    draws, c = posterior_draws(results, 10_000), results.contributions("x1", prior=prior)
    error = results.bse[1]
    np.testing.assert_allclose(c.credible_int(), draws["x1"].quantile([0.025, 0.975]), atol=0.15 * error)
    assert abs(results.contributions("x1", draws=draws, prior=prior).estimate - c.estimate) < 0.1 * error
    assert abs(results.contributions("x1", method="modified").estimate - results.params[1]) < 0.5 * error

    def against_200_fits(name, call, target=None):
        return Row(name, size, seconds(call, 0.5), "200 GLM.fit", 200 * fit, target)

    yield against_200_fits("integrated curve", lambda: results.contributions("x1", prior=prior).pooled, 1.0)
    yield against_200_fits("integrated summary()", lambda: results.contributions("x1", prior=prior).summary())
    yield against_200_fits(
        "credible_int() of a sum", lambda: results.contributions("x1 + x2", prior=prior).credible_int()
    )
    yield against_200_fits(
        "integrated curve of a ratio", lambda: results.contributions("x1 / const", prior=prior).pooled
    )
    calls = {
        "curve from 10,000 draws": lambda: results.contributions("x1", draws=draws, prior=prior).pooled,
        "modified conf_int()": lambda: results.contributions("x1", method="modified").conf_int(),
        "replication()": lambda: unitlik.replication(results),
    }
    for name, call in calls.items():
        yield Row(name, size, seconds(call, 0.3), "GLM.fit", fit)
    # With the warning worked out beforehand, the rest of the summary is the yardstick.
    fresh = [results.contributions("x1") for _ in range(5)]
    check = min(seconds(partial(cautions, each._analysis), 0) for each in fresh)
    yield Row("replication warning", size, check, "summary()", min(seconds(each.summary, 0) for each in fresh))


def pair_rows(n_pairs: int) -> Iterator[Row]:
    a = 2 * n_pairs // 3
    y = np.array([0, 1] * a + [1, 0] * (n_pairs - a))
    model = sm.GLM(y, np.c_[np.tile([0, 1], n_pairs), np.eye(n_pairs).repeat(2, axis=0)], sm.families.Binomial())
    results, b = model.fit(), n_pairs - a

    def modified():
        return results.contributions("x1", method="modified")

    np.testing.assert_allclose(modified().estimate, 2 * np.log((5 * a + b) / (a + 5 * b)), atol=1e-5)
    cost = seconds(lambda: modified().conf_int(), 0.3)
    yield Row("modified conf_int()", f"{n_pairs} matched pairs", cost, "GLM.fit", seconds(model.fit, 0.3))


def rows() -> Iterator[Row]:
    for n in (1_000, 10_000):
        yield from logistic_rows(n, 10)
    for n_pairs in (30, 300):
        yield from pair_rows(n_pairs)
