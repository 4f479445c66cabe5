"""Pooled imputations, against R's mice, Rubin's formulas and fresh fits."""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from statsmodels.imputation import mice
from statsmodels.tools import numdiff

import unitlik

CASES = json.loads((Path(__file__).parents[1] / "data" / "imputation.json").read_text("utf-8"))
# Standard errors come from the solver's last Newton step, which is this close to the maximum.
_CURVATURE = 2e-5


def completed(case):
    data = pd.DataFrame(case["data"], dtype=float)
    for draws in zip(*case["imputations"].values(), strict=True):
        filled = data.copy()
        for name, values in zip(case["imputations"], draws, strict=True):
            filled.loc[data[name].isna(), name] = values
        yield filled


def simulated(seed=0, count=4, size=80, redrawn=("x", "y", "cost")):
    """Data sets that share three quarters of each of some columns."""
    rng = np.random.default_rng(seed)

    def draw():
        x = rng.normal(size=size)
        return {"x": x, "y": x + arm + rng.normal(size=size), "cost": 900 + 300 * arm + 100 * rng.normal(size=size)}

    arm = np.arange(size) % 2
    data = pd.DataFrame(draw()).assign(arm=arm, site=np.arange(size) // 8)
    missing = {name: rng.random(size) < 0.25 for name in redrawn}
    sets = [data.assign(**{k: data[k].mask(missing[k], draw()[k]) for k in redrawn}) for _ in range(count)]
    return [each.assign(event=(each["y"] > 0.5) * 1) for each in sets]


def pooled(sets, formula="y ~ x + arm", model=smf.ols, **options):
    return unitlik.imputed([model(formula, each).fit(**options) for each in sets])


def rubin_half_width(estimates, variances, df):
    m = len(estimates)
    between = (1 + 1 / m) * np.var(estimates, ddof=1)
    total = np.mean(variances) + between
    old, observed = (m - 1) * (total / between) ** 2, (df + 1) / (df + 3) * df * (1 - between / total)
    return stats.t.isf(0.025, old * observed / (old + observed)) * np.sqrt(total)


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_against_mice(case):
    want, linear = pd.DataFrame(case["expected"]), case["family"] == "Gaussian"
    fit = pooled(completed(case), case["formula"], *([smf.ols] if linear else [smf.logit]))
    table = fit.summary().table.iloc[: len(want)]
    assert table.to_numpy()[:, :2] == pytest.approx(want[["estimate", "error"]].to_numpy(), rel=1e-6)
    assert table["between"].to_numpy() == pytest.approx(want["between"].to_numpy(), abs=1e-3)
    for name, row in zip(table.index, want.itertuples(), strict=True):
        c = fit.contributions(name)
        assert f"F(1, {round(row.df, 1):g})" in dict(c.summary().facts)["95% interval"]
        assert np.ptp(c.conf_int()) == pytest.approx(row.upper - row.lower, rel=_CURVATURE if linear else 0.03)
        assert c.estimate == pytest.approx(row.estimate, abs=0.15 * row.error)
        assert c.test(c.conf_int().lower).pvalue == pytest.approx(0.05)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(2, 6), st.integers(24, 60))
def test_an_imputed_response_gives_exactly_rubins_interval(seed, count, size):
    fits = [smf.ols("y ~ x + arm", each).fit() for each in simulated(seed, count, size, ("y",))]
    tests = [fit.t_test("x - arm") for fit in fits]
    estimates = [each.effect.item() for each in tests]
    half = rubin_half_width(estimates, [each.sd.item() ** 2 for each in tests], size - 3)
    assert unitlik.imputed(fits).contributions("x - arm").conf_int() == pytest.approx(
        np.mean(estimates) + np.array([-half, half]), abs=_CURVATURE * half
    )


def test_a_curve_is_the_mean_log_likelihood_over_the_variance_ratio():
    sets = simulated()
    c = pooled(sets).contributions("x", grid=[0.3, 0.9])
    heights = [
        np.mean([stats.norm.logpdf(d["y"], p.Intercept + x * d["x"] + p.arm * d["arm"], p.sigma) for d in sets], axis=0)
        for x, p in c.path.iterrows()
    ]
    assert c.variance_ratio > 1
    assert (c.curves[0.9] - c.curves[0.3]).to_numpy() == pytest.approx((heights[1] - heights[0]) / c.variance_ratio)


@pytest.mark.parametrize(
    "focus", ["exp(x)", "arm / x", unitlik.difference("arm"), unitlik.prediction({"x": 1, "arm": 0})]
)
def test_drop_is_a_fresh_pooling(focus):
    sets = simulated(count=3)
    c = pooled(sets, "event ~ x + arm", smf.logit, disp=0).contributions(focus, by="site")
    fresh = pooled([each[each["site"] != 3] for each in sets], "event ~ x + arm", smf.logit, disp=0)
    assert c.drop(3).conf_int() == pytest.approx(fresh.contributions(focus).conf_int(), rel=_CURVATURE)


def test_an_average_is_over_each_imputations_own_rows():
    sets = simulated(size=200)
    fits = [smf.logit("event ~ x + arm", each).fit(disp=0) for each in sets]
    margins = [fit.get_margeff() for fit in fits]
    estimates = [each.margeff[0] for each in margins]
    c = unitlik.imputed(fits).contributions(unitlik.slope("x"))
    half = rubin_half_width(estimates, [each.margeff_se[0] ** 2 for each in margins], 197)
    assert c.estimate == pytest.approx(np.mean(estimates), abs=0.05 * half)
    assert np.ptp(c.conf_int()) == pytest.approx(2 * half, rel=0.02)
    linear = pooled(sets, "y ~ x * arm").contributions(unitlik.difference("arm"))
    stacked = smf.ols("y ~ x * arm", pd.concat(sets)).fit().params
    assert linear.estimate == pytest.approx(stacked["arm"] + stacked["x:arm"] * pd.concat(sets)["x"].mean())
    assert linear.units.loc[5, "shift"] == pytest.approx(linear.drop(5).estimate - linear.estimate, abs=2e-4)


def test_clusters_stay_the_units_and_widen_the_interval():
    def clustered(sets):
        options = {"cov_type": "cluster", "cov_kwds": {"groups": sets[0]["site"]}}
        return pooled(sets, **options).contributions("x")

    sets = simulated()
    c = clustered(sets)
    assert c.units.index.tolist() == list(range(10))
    assert c.drop(0).conf_int() == pytest.approx(clustered([each.iloc[8:] for each in sets]).conf_int())


def test_cost_effectiveness():
    sets = simulated(size=200)
    fit = unitlik.imputed([unitlik.cost_effectiveness(each, "cost", "y", "arm", control=0) for each in sets])
    benefits = [(500 * each["y"] - each["cost"]).groupby(each["arm"]) for each in sets]
    estimates = [each.mean().diff().iloc[1] for each in benefits]
    half = rubin_half_width(estimates, [each.var().sum() / 100 for each in benefits], 198)
    assert fit.contributions(unitlik.nmb(500)).conf_int() == pytest.approx(
        np.mean(estimates) + np.array([-half, half]), abs=0.01 * half
    )
    increments = pd.concat(sets).groupby("arm").mean().diff().iloc[1]
    ratio = fit.contributions("icer")
    assert ratio.estimate == pytest.approx(increments["cost"] / increments["y"])
    for end in ratio.conf_int():
        assert 0.02 < fit.contributions(unitlik.nmb(end)).test(0).pvalue < 0.06


def test_one_separated_imputation_leaves_a_finite_interval_and_firth_pools_too():
    sets = [pd.DataFrame({"x": [0] * 15 + [1] * 15, "y": [1] * k + [0] * (22 - k) + [1] * 8}) for k in (0, 1, 2)]
    with warnings.catch_warnings(action="ignore"):
        fit = unitlik.imputed([smf.glm("y ~ x", each, family=sm.families.Binomial()).fit() for each in sets])
    c, penalised = fit.contributions("exp(x)"), fit.contributions("exp(x)", penalty="firth")
    assert c.estimate == pytest.approx(8 / 7 * 14)
    assert 1 < c.variance_ratio < 4 and np.isfinite(c.conf_int()).all()
    assert penalised.estimate == pytest.approx(8.5 / 7.5 * 14.5 / 1.5)
    assert penalised.curves.sum().to_numpy() == pytest.approx(penalised.pooled.to_numpy(), abs=1e-6)


def test_statsmodels_mice_results_give_back_each_imputed_frame(monkeypatch):
    data = simulated()[0][["y", "x", "arm", "site"]].assign(level=np.arange(80) % 3).astype(float)
    data.loc[::7, "x"] = data.loc[3::9, "level"] = data.loc[5::11, "y"] = np.nan
    model, seen, formula = mice.MICE("", sm.OLS, mice.MICEData(data), n_skip=0), [], "y ~ arm * np.exp(x) + C(level)"
    model.model_formula, sample = formula, model.next_sample
    monkeypatch.setattr(model, "next_sample", lambda: (sample(), seen.append(model.data.data.copy()))[0])
    results = model.fit(1, 3)
    fit, focus = unitlik.imputed(results), unitlik.difference("arm")
    assert fit.bse.iloc[:-1].to_numpy() == pytest.approx(results.bse)
    assert fit.contributions(focus, by="site").conf_int() == pytest.approx(
        pooled(seen, formula).contributions(focus).conf_int(), abs=_CURVATURE
    )
    assert model.data.data.equals(seen[-1]) and model.results_list[0].model.data.frame is model.data.data
    model.fit(1, 3)
    with pytest.raises(ValueError, match="fitted again"):
        unitlik.imputed(results)


def test_imputations_cut_from_one_long_table():
    sets = simulated()
    long = pd.concat(sets, keys=range(4), names=["imp"]).reset_index("imp").reset_index(drop=True)
    c = pooled([each for _, each in long.groupby("imp")]).contributions("x", by="site")
    assert c.conf_int() == pytest.approx(pooled(sets).contributions("x").conf_int())


def test_what_cannot_work_is_refused_by_name():
    one, two, *_ = sets = simulated()
    first, c = smf.ols("y ~ x", one).fit(), pooled(sets).contributions("x")
    for other, words in [
        (smf.ols("y ~ x + arm", two).fit(), "Only one has arm"),
        (smf.ols("y ~ x", two.iloc[1:]).fit(), "80 and 79 rows"),
        (smf.ols("y ~ x", two.iloc[::-1]).fit(), "another order"),
        (smf.ols("y ~ x", two).fit(cov_type="HC3"), "HC3"),
        (smf.glm("y ~ x", two).fit(), "GLM"),
    ]:
        with pytest.raises(ValueError, match=words):
            unitlik.imputed([first, other])
    for call, words in [
        (lambda: unitlik.imputed(first), "two or more"),
        (lambda: pooled(sets).contributions("x", by="cost"), "differs between"),
        (c.calibrate, r"calibrate\(\) cannot"),
        (lambda: c.heterogeneity("site"), r"heterogeneity\(\)"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


def test_joint_notices_imputations():
    sets = simulated()
    for fits in (
        [smf.ols("y ~ x", each).fit() for each in sets],
        [smf.logit("event ~ x", each).fit(disp=0) for each in sets],
    ):
        with pytest.raises(ValueError, match=r"unitlik\.imputed"):
            unitlik.joint(fits, "x")
        assert unitlik.joint(fits, "x", independent=True).params["x"] > 0


@pytest.mark.parametrize("seed", range(5))
def test_joint_still_takes_two_trials_of_one_layout(seed):
    rng, dose = np.random.default_rng(seed), np.linspace(-1, 1, 60)
    trials = [pd.DataFrame({"x": dose, "y": rng.binomial(1, stats.logistic.cdf(2 * dose))}) for _ in range(2)]
    tables = [pd.DataFrame({"x": [0] * 30 + [1] * 30, "y": [1] * k + [0] * (45 - k) + [1] * 15}) for k in (7, 8)]
    for pair in (trials, tables):
        assert unitlik.joint([smf.logit("y ~ x", each).fit(disp=0) for each in pair], "x").params["x"] > 0


def test_a_whole_term_against_the_d1_test():
    fits = [smf.ols("y ~ x + C(site % 3)", each).fit() for each in simulated(count=8, size=240, redrawn=("y",))]
    estimates = np.array([fit.params.iloc[1:3] for fit in fits])
    precision = np.linalg.inv(np.mean([fit.cov_params().iloc[1:3, 1:3] for fit in fits], axis=0))
    increase = (1 + 1 / 8) * np.trace(np.cov(estimates.T) @ precision) / 2
    d1 = estimates.mean(axis=0) @ precision @ estimates.mean(axis=0) / 2 / (1 + increase)
    fit = unitlik.imputed(fits)
    assert unitlik.anova(fit).loc["C(site % 3)", "statistic"] == pytest.approx(d1, rel=1e-4)
    assert unitlik.table(fit).loc["x", ["lower", "upper"]].tolist() == pytest.approx(fit.contributions("x").conf_int())


@pytest.mark.parametrize(
    ("focus", "weights"),
    [(unitlik.mean({"arm": 1}), (0, 1)), (unitlik.difference("arm", ratio=True), (-1, 1))],
    ids=["mean", "ratio"],
)
def test_a_logged_average_is_the_mean_of_each_imputations_log(focus, weights):
    sets = [each.assign(x=each["x"] + number) for number, each in enumerate(simulated(size=40))]
    fits = [smf.logit("event ~ x + arm", each).fit(disp=0) for each in sets]

    def position(b):
        logs = [np.log([special.expit(b[0] + b[1] * each["x"] + b[2] * arm).mean() for arm in (0, 1)]) for each in sets]
        return np.mean(logs, axis=0) @ weights

    found, b = unitlik.imputed(fits).contributions(focus)._analysis.focus, np.array([[-2, 0.8, 1]])
    assert found.position(b)[0] == pytest.approx(position(b[0]))
    assert found.gradient(b)[0] == pytest.approx(numdiff.approx_fprime(b[0], position, centered=True))
    curvature = found.curvatures(b, np.zeros(1), np.eye(3), np.ones(3))[0]
    assert curvature == pytest.approx(numdiff.approx_hess(b[0], position), abs=1e-5)
