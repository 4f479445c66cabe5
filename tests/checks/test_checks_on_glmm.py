"""The checks on a generalised linear mixed model, with fresh fits as the yardstick."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from glmm_oracle import simulated, terms
from scipy import special, stats

import unitlik

DATA = simulated("poisson", 30, 5, (0.7,), baseline=1).assign(level=lambda d: np.resize(list("abc"), len(d)))
DATA["size"] = np.random.default_rng(1).normal(size=30)[DATA.g]
POISSON = sm.families.Poisson()


def glmm(formula="y ~ x", data=DATA, **options):
    return unitlik.glmm(formula, data, groups="g", family=POISSON, **options)


@pytest.mark.parametrize("focus", ["x", "g Var", "icc", unitlik.mean()], ids=str)
def test_dropping_groups_is_a_fresh_fit(focus):
    dropped = glmm("y ~ x").contributions(focus).drop([0, 7])
    fresh = glmm("y ~ x", DATA[~DATA.g.isin([0, 7])]).contributions(focus)
    # The ICC of counts stays at the covariates' means in all the rows.
    assert dropped.estimate == pytest.approx(fresh.estimate, rel=0.02 if focus == "icc" else 1e-6)


def test_terms_are_tested_by_the_likelihood_ratio():
    fit = glmm("y ~ x + level")
    ratio, table = 2 * (fit.llf - glmm().llf), unitlik.anova(fit, rule="chi2")
    assert list(table.index) == ["level", "x"]
    assert table.loc["level", "statistic"] == pytest.approx(ratio, abs=1e-5)
    assert -2 * fit.contributions(unitlik.term("level")).at([0]).sum().item() == pytest.approx(ratio, abs=1e-5)


def test_heterogeneity_between_its_own_groups_is_that_of_the_glm():
    data = DATA[DATA.g < 6]
    common, own = (smf.glm(each, data, family=POISSON).fit() for each in ("y ~ C(g) + x", "y ~ C(g) + C(g):x"))
    found = glmm(data=data).contributions("x").heterogeneity()
    assert found.statistic == pytest.approx(2 * (own.llf - common.llf), abs=1e-5)
    np.testing.assert_allclose(found.groups["estimate"], own.params[6:], atol=1e-5)


def test_heterogeneity_between_sets_of_groups_is_an_interaction():
    found = glmm().contributions("x").heterogeneity(by="arm")
    assert found.statistic == pytest.approx(2 * (glmm("y ~ x * arm").llf - glmm("y ~ x + arm").llf), abs=1e-5)


def test_a_variance_has_no_value_within_one_group():
    with pytest.raises(ValueError, match="no single one has a value"):
        glmm().contributions("g Var").heterogeneity()


def test_a_forest_plot_counts_each_groups_events():
    data = DATA[DATA.g < 4]
    ax = glmm(data=data).contributions("x").plot_forest()
    shown = {text.get_text() for each in ax.figure.axes for text in each.texts}
    assert {str(count) for count in data.groupby("g").y.sum()} <= shown


def test_a_prior_with_random_slopes_is_refused():
    with pytest.raises(ValueError, match=r"random slopes.*draws="):
        glmm(re_formula="~x").contributions("x", prior={"x": stats.norm()})


def test_simulated_groups_have_the_models_moments():
    model, theta = glmm("y ~ 1").source.likelihood, np.array([1.0, 0.5])
    drawn = model.take(np.tile(np.arange(30), 200)).simulate(theta, np.random.default_rng(0))
    totals, mean = np.bincount(drawn.groups.codes, drawn.events()[0]), 5 * np.exp(1.25)
    assert totals.mean() == pytest.approx(mean, rel=0.04)
    assert totals.var() == pytest.approx(mean + mean**2 * np.expm1(0.5), rel=0.15)


@pytest.mark.slow
def test_the_checks_find_a_planted_group_and_a_planted_column():
    rng, odd = np.random.default_rng(0), DATA.g == 4
    fit = glmm(data=DATA.assign(y=np.where(odd, rng.poisson(np.exp(2.2 - 0.5 * DATA.x)), DATA.y)))
    c = fit.contributions("x")
    assert c.verdict.units == c.most_influential(1).loc["up", "units"] == [4]
    assert unitlik.table(fit).loc["x", "unit"] == 4
    assert c.calibrate(n_sims=19).pvalue == 0.05
    varying = DATA.assign(y=rng.poisson(DATA.y * np.exp(0.5 * DATA.x * (DATA["size"] > 0))))
    assert glmm(data=varying).contributions("x").scan().table.index[0] == "size"


@pytest.mark.slow
def test_a_prior_gives_the_posterior_of_a_grid():
    data = simulated("logit", 6, 8, seed=1).assign(x=0.0)
    fit = unitlik.glmm("y ~ 1", data, groups="g", family=sm.families.Binomial())
    c = fit.contributions("Intercept", prior={"g Var": stats.gamma(2, scale=0.5)})
    spreads, at = np.arange(0.05, 3.5, 0.1), [-1.0, 0.0, 0.7]
    log_prior = stats.gamma.logpdf(spreads**2, 2, scale=0.5) + np.log(spreads)
    logs = [[terms([each, 0, spread**2], data, "logit", 0.2).sum() for spread in spreads] for each in at]
    np.testing.assert_allclose(np.diff(c.at(at).sum()), np.diff(special.logsumexp(logs + log_prior, axis=1)), atol=2e-3)


@pytest.mark.slow
def test_the_districts(run_vignette):
    found = run_vignette("11_districts.py")
    assert found["odds_ratio"].verdict.units == found["odds_ratio"].verdict.decisive == []
    assert found["between"].pvalue < 0.01
    assert found["slopes"].cov_re.iloc[0, 1] < 0
    assert np.ptp(np.log(tuple(found["typical"].conf_int()))) > np.ptp(np.log(tuple(found["odds_ratio"].conf_int())))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_variance_of_zero_costs_the_shifts_no_coefficient(seed):
    """Groups with the same outcomes leave no variance between them, so a shift is nearly the plain GLM's."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"g": np.arange(240) // 4, "y": np.resize([1, 2, 3, 6], 240)})
    data = data.assign(x=rng.normal(data.y / 8), z=rng.normal(size=240))
    mixed, plain = glmm("y ~ x + z", data), smf.glm("y ~ x + z", data, family=POISSON).fit()
    assert mixed.params["g Var"] == 0
    shifts, expected = (
        mixed.contributions("x").units["shift"],
        plain.contributions("x", by="g").leave_one_out()["shift"],
    )
    np.testing.assert_allclose(shifts, expected, atol=0.1 * expected.std())
