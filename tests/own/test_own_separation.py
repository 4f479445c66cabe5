"""Infinite estimates in likelihoods as users write them, whose arithmetic breaks down on the way there."""

import numpy as np
import pandas as pd
import pytest
from reference import DROP
from scipy import optimize, special, stats

import unitlik

MEANS = {"logit": special.expit, "probit": special.ndtr, "cloglog": lambda eta: 1 - np.exp(-np.exp(eta))}
LOG_TAILS = {
    "logit": lambda eta: (special.log_expit(eta), special.log_expit(-eta)),
    "probit": lambda eta: (special.log_ndtr(eta), special.log_ndtr(-eta)),
    "cloglog": lambda eta: (np.log(-np.expm1(-np.exp(eta))), -np.exp(eta)),
}
AGES = np.array([51, 52, 55, 55, 56, 57, 57, 63, 66, 70, 71, 73, 81, 85, 92])


def textbook_bernoulli(link):
    def loglik(params, data):
        p = MEANS[link](params.a + params.b * data["x"])
        return data["y"] * np.log(p) + (1 - data["y"]) * np.log(1 - p)

    return loglik


@pytest.mark.slow
@pytest.mark.parametrize("link", MEANS)
def test_zero_times_log_zero_does_not_hide_separation(link):
    x, y = AGES - 65.0, 1.0 * (AGES > 75)

    def drop(b):
        found = optimize.minimize_scalar(lambda a: -np.where(y, *LOG_TAILS[link](a + b * x)).sum(), (-3, 0))
        return found.fun - DROP

    result = unitlik.fit(textbook_bernoulli(link), {"x": x, "y": y}, {"a": 0, "b": 0}).contributions("b")
    assert (result.estimate, *result.conf_int()) == pytest.approx((np.inf, optimize.brentq(drop, 0, 1), np.inf))


def test_nan_beyond_a_true_edge_stays_impossible():
    # Past p = 1 the rows are NaN, and on the way they near 0, but only linearly.
    fit = unitlik.fit(lambda p, y: y * np.log(p.p) + (1 - y) * np.log(1 - p.p), np.ones(8), {"p": 0.5})
    assert fit.contributions().conf_int() == pytest.approx((np.exp(-DROP / 8), 1), abs=1e-5)


def weibull(params, data):
    z = (data["days"] / np.exp(params.intercept + params.b * data["x"])) ** params.shape
    return data["died"] * np.log(params.shape * z / data["days"]) - z


def fit_weibull(data):
    return unitlik.fit(weibull, data, {"intercept": 9, "b": 0, "shape": 1}, {"shape": (0, None)})


def test_one_death_that_can_be_fitted_exactly_has_no_maximum():
    data = {"x": AGES - 65.0, "days": np.where(AGES < 92, 5000.0, 2000), "died": 1.0 * (AGES == 92)}
    with pytest.raises(unitlik.SearchError, match="no maximum"):
        fit_weibull(data)


def test_a_refit_that_can_be_fitted_exactly_is_refused():
    days = np.where(AGES < 81, 5000.0, np.exp(9.5 - 0.1 * (AGES - 65)))
    days[0] = 4000
    result = fit_weibull({"x": AGES - 65.0, "days": days, "died": 1.0 * (days < 5000)}).contributions("b")
    with pytest.raises(unitlik.SearchError, match="keeps rising"):
        result.drop([0]).conf_int()


def test_a_refit_without_a_gross_outlier_is_no_spike():
    y = np.r_[1e9, np.random.default_rng(0).normal(5, 1, 20)]
    fit = unitlik.fit(lambda p, y: stats.norm.logpdf(y, p.mu, p.sd), y, {"mu": 0, "sd": 1}, {"sd": (0, None)})
    assert fit.contributions("sd").drop([0]).estimate == pytest.approx(y[1:].std(), rel=1e-5)


def test_a_group_whose_only_death_is_its_oldest_has_an_infinite_effect():
    rng = np.random.default_rng(0)
    x = np.r_[-15, 1, 1, 2, 8, rng.integers(-15, 26, 45)]
    days = np.r_[5000, 5000, 5000, 5000, 2883, np.exp(9 - 0.1 * x[5:]) * rng.exponential(size=45)].clip(max=5000)
    data = pd.DataFrame({"x": x, "days": days, "died": 1 * (days < 5000), "era": np.repeat([0, 1, 2], [5, 25, 20])})
    own = fit_weibull({name: data[name].to_numpy() for name in data}).contributions("b")
    analytic = unitlik.survival("days ~ x", data, status="died", distribution="weibull").contributions("x")
    found, expected = (each.heterogeneity(by="era", n_sims=0).groups for each in (own, analytic))
    assert found["estimate"][0] == found["lower"][0] == -np.inf
    np.testing.assert_allclose(found["estimate"], expected["estimate"], rtol=1e-5)
