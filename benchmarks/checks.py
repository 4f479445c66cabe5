"""The checks, beside the statsmodels refits that a user would otherwise run."""

from collections.abc import Iterator

import numpy as np
import statsmodels.api as sm
from harness import Row, seconds
from scipy import special

import unitlik

BINOMIAL = sm.families.Binomial()


def design(n: int, p: int) -> tuple[np.ndarray, np.ndarray]:
    """Return skewed, correlated covariates, and a linear predictor of them."""
    rng = np.random.default_rng(n)
    covariates = rng.gamma(3, size=(n, p - 1)) + rng.normal(size=(n, 1))
    covariates = (covariates - 3) / 2
    return sm.add_constant(covariates), covariates @ np.resize([0.3, -0.2], p - 1) - 1


def logistic_rows(n: int) -> Iterator[Row]:
    exog, eta = design(n, 10)
    y = np.random.default_rng(1).binomial(1, special.expit(eta))
    model, groups, size = sm.GLM(y, exog, BINOMIAL), np.arange(n) % 10, f"logistic, {n:,} × 10"
    results, fit = model.fit(), seconds(model.fit, 0.3)
    c, by_group = unitlik.contributions(results, "x1"), unitlik.contributions(results, "x1", by=groups)

    dummies = np.eye(10)[groups]
    common = sm.GLM(y, np.c_[dummies, exog[:, 1:]], BINOMIAL).fit()
    apart = sm.GLM(y, np.c_[dummies, exog[:, 2:], exog[:, [1]] * dummies], BINOMIAL).fit()
    flipped = c.fragility().loc["sign"]
    rest = sm.GLM(np.delete(y, flipped["units"]), np.delete(exog, flipped["units"], axis=0), BINOMIAL).fit()
    np.testing.assert_allclose(flipped["estimate"], rest.params[1], atol=1e-7)
    np.testing.assert_allclose(by_group.heterogeneity().statistic, common.deviance - apart.deviance, rtol=1e-6)

    calls = [
        ("calibrate(200)", lambda: c.calibrate(200, progress=False), 50, 1.0 if n == 1000 else None),
        ("calibrate(39).envelope()", lambda: c.calibrate(39, progress=False).envelope(), 39, None),
        ("bootstrap(unit, 50)", lambda: c.bootstrap(0, 50, progress=False), 50, None),
        ("drop(unit).conf_int()", lambda: c.drop(0).conf_int(), 1, None),
        ("leave_one_out() of 10 groups", by_group.leave_one_out, 10, None),
        ("heterogeneity().groups, 10 groups", lambda: by_group.heterogeneity().groups, 10, None),
        ("most_influential(5)", lambda: c.most_influential(5), 50, None),
        ("fragility()", c.fragility, 50, None),
    ]
    for name, call, fits, target in calls:
        yield Row(name, size, seconds(call, 0.6), f"{fits} × GLM.fit", fits * fit, target)


def linear_rows() -> Iterator[Row]:
    for n in (2000, 20_000, 200_000):
        exog, eta = design(n, 10)
        model = sm.OLS(eta + np.random.default_rng(1).normal(size=n), exog)
        results = model.fit()
        cost = seconds(lambda results=results: unitlik.contributions(results, "x1").leave_one_out(), 0.3)
        if n == 2000:
            shifts = unitlik.contributions(results, "x1").leave_one_out()["shift"]
            influence = results.get_influence()
            peer = seconds(lambda influence=influence: influence.dfbetas, 0)
            np.testing.assert_allclose(shifts, influence.params_not_obsi[:, 1] - results.params[1], atol=1e-10)
            yield Row("leave_one_out()", f"OLS, {n:,} × 10", cost, "statsmodels' dfbetas", peer, 1.0)
        else:
            fit = seconds(lambda model=model: sm.OLS(model.endog, model.exog).fit(), 0.3)
            yield Row("leave_one_out()", f"OLS, {n:,} × 10", cost, "OLS.fit", fit)


def rows() -> Iterator[Row]:
    yield from logistic_rows(1000)
    yield from logistic_rows(10_000)
    yield from linear_rows()
