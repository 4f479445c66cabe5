"""The verdict, against closed forms and refits, and the words that go with it."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import unitlik
from unitlik.models.regressions.dispersed import Gamma, InverseGaussian
from unitlik.models.regressions.families import Binomial, FixedNegativeBinomial, Poisson
from unitlik.numerics.links import Log, Logit

PENA = pd.DataFrame({"x": [*range(1, 11), 17, 17, 17], "y": [*range(1, 11), 25, 25, 25]})


def trial(n=120, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"age": rng.normal(size=n).round(2), "arm": np.resize(["new", "old"], n)})
    table["site"] = np.arange(n) % 5
    table["y"] = table.age + rng.normal(size=n)
    table["died"] = rng.binomial(1, special.expit(table.age))
    table["visits"] = rng.poisson(np.exp(1 + 0.3 * table.age))
    return table.rename_axis("patient")


def written(ax):
    return [text.get_text() for text in ax.texts if text.get_text()]


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(5, 30))
def test_in_a_balanced_design_it_is_the_outlier_test_of_studentised_residuals(seed, n):
    results = sm.OLS(np.random.default_rng(seed).normal(size=n), np.ones(n)).fit()
    assert results.contributions().verdict.pvalue == pytest.approx(results.outlier_test("sidak")[:, 2].min(), rel=1e-6)


def test_a_groups_pvalue_is_that_of_its_own_mean():
    table = trial()
    table.loc[table.site == 3, "y"] += 1.5
    own = [smf.ols(f"y ~ I(1 * (site == {site}))", table).fit().pvalues.iloc[1] for site in range(5)]
    verdict = smf.ols("y ~ 1", table).fit().contributions(by="site").verdict
    assert verdict.pvalue == pytest.approx(1 - (1 - min(own)) ** 5, rel=1e-5) and verdict.units[0] == 3


@pytest.mark.parametrize(
    ("family", "mean", "law"),
    [
        (Binomial(Logit()), 0.3, stats.binom(4, 0.3)),
        (Poisson(Log()), 0.7, stats.poisson(2.8)),
        (FixedNegativeBinomial(Log(), 0.5), 0.7, stats.nbinom(8, 1 / 1.35)),
        (Gamma(Log()), 0.7, stats.gamma(4, scale=2.8 / 4)),
        (InverseGaussian(Log()), 0.7, stats.invgauss(0.7 / 4, scale=16)),
    ],
)
def test_each_familys_tails_are_scipys(family, mean, law):
    y = np.array([0.1, 0.3, 0.6, 0.9])
    for side, expected in ((1, law.sf(4 * y)), (-1, law.cdf(4 * y))):
        np.testing.assert_allclose(family.tail(y, np.full(4, mean), np.full(4, 4.0), side), expected)


def test_a_clean_fit_names_and_colours_nobody():
    table = trial()
    c = smf.logit("died ~ arm + age", table).fit(disp=0).contributions("exp(arm[T.old])")
    summary, ax = c.summary(), c.plot()
    assert c.verdict.units == c.verdict.decisive == written(ax) == []
    assert summary.lead == str(c.verdict) and summary.lead.startswith("No row stands out")
    assert len({line.get_color() for line in ax.lines if line.get_gid().startswith("unit")}) == 1
    facts, events = dict(summary.facts), table.groupby("arm").died.sum()
    assert facts["Focus"] == ax.get_xlabel() == "odds ratio for arm: old vs new"
    assert facts["Events"].startswith(f"{events['new']} of 60") and f"; {events['old']} of 60" in facts["Events"]
    assert float(facts["p-value"].split(",")[0]) == pytest.approx(c.test(1).pvalue, abs=0.005)
    assert "inf" not in summary.table.to_string().replace("information", "")


@pytest.mark.parametrize(
    ("formula", "focus", "words"),
    [
        ("visits ~ arm + age", "exp(age)", "rate ratio for each 1 more of age"),
        ("visits ~ arm + age", "arm[T.old]", "log rate ratio for arm: old vs new"),
        ("died ~ arm + age", unitlik.difference("arm"), "risk difference for arm: old vs new"),
        ("died ~ 0 + arm", "exp(arm[old])", None),
        ("died ~ arm * age", "exp(arm[T.old]:age)", None),
        ("died ~ arm + age", "exp(Intercept)", None),
        ("died ~ arm + age", "exp(10 * age)", None),
    ],
)
def test_a_focus_is_called_only_what_it_is(formula, focus, words):
    results = (smf.logit if formula.startswith("died") else smf.poisson)(formula, trial()).fit(disp=0)
    assert dict(results.contributions(focus).summary().facts).get("Focus") == words


def test_summary_plot_and_calibration_agree_on_an_outlier_and_show_its_data():
    table = trial(60)
    table.loc[7, ["age", "y"]] = 2.5, 8.0
    c = smf.ols("y ~ age", table).fit().contributions("age")
    assert c.verdict.units == [7] == [c.calibrate(19).unit] == [c.summary().table.index[0]]
    assert str(c.verdict).startswith("Patient 7 stands out") and written(c.plot()) == ["patient 7"]
    predicted = smf.ols("y ~ age", table.drop(7)).fit().predict(table.loc[[7]]).item()
    assert f"y = 8, age = 2.5. Its outcome is 8.000, where the other rows predict {predicted:.4g}" in " ".join(
        c.summary().notes
    )


@pytest.mark.parametrize("noise", [0, 0.15])
def test_rows_that_mask_each_other_are_found(noise):
    c = smf.ols("y ~ x", PENA + np.random.default_rng(0).normal(0, noise, PENA.shape)).fit().contributions("x")
    assert sorted(c.verdict.units) == [10, 11, 12] and c.calibrate(19).unit == c.verdict.units[0]


@pytest.mark.slow
@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1"])
def test_the_conclusion_changes_exactly_when_a_refit_says_so(cov_type):
    changed = []
    for seed in range(12):
        table = trial(20, seed)
        c = smf.ols("I(y - 0.5 * age) ~ age", table).fit(cov_type=cov_type).contributions("age")
        refits = c.leave_one_out()
        flips = refits.index[(refits.lower * refits.upper > 0) != (c.conf_int().lower * c.conf_int().upper > 0)]
        assert ("single row changes the conclusion" in str(c.verdict)) == flips.empty
        assert set(c.verdict.decisive) <= set(flips)
        changed.append(len(flips) > 0)
    assert 0 < sum(changed) < 12


def test_a_fit_that_claims_no_distribution_gets_no_pvalue():
    table = trial()
    table.loc[0, "visits"] = 60
    model = smf.glm("visits ~ age", table, family=sm.families.Poisson())
    assert model.fit().contributions().verdict.units[0] == 0
    shares = smf.glm("I(visits / 61) ~ age", table, family=sm.families.Binomial())
    for results in (model.fit(cov_type="HC0"), model.fit(scale="X2"), shares.fit()):
        verdict = results.contributions().verdict
        assert np.isnan(verdict.pvalue) and verdict.units == [] and "conclusion" in str(verdict)


def test_frequency_weights_give_the_pvalue_of_the_repeated_rows():
    table = trial(30).assign(times=np.resize([1, 3, 2], 30))
    options = {"formula": "visits ~ age", "family": sm.families.Poisson()}
    weighted = smf.glm(data=table, freq_weights=table.times, **options).fit()
    repeated = smf.glm(data=table.loc[table.index.repeat(table.times)], **options).fit()
    assert weighted.contributions().verdict.pvalue == pytest.approx(repeated.contributions().verdict.pvalue, rel=1e-4)


def test_a_model_with_no_closed_form_finds_an_odd_study():
    studies = pd.DataFrame({"estimate": [0.1, 0.2, 0.0, 0.15, 1.0, 0.05], "se": 0.2}, index=list("abcdef"))
    c = unitlik.meta.estimates(studies, effects="common").contributions()
    assert len(c.verdict.units) == 1 and c.verdict.units[0] == c.units["pull"].idxmax()
    assert len(written(c.plot())) == 6  # few curves are all labelled


@pytest.mark.filterwarnings("ignore:Perfect separation")
def test_the_penalty_is_never_named():
    table = pd.DataFrame({"x": np.arange(12.0), "y": np.arange(12) > 5}).astype(float)
    c = smf.glm("y ~ x", table, family=sm.families.Binomial()).fit().contributions("x", penalty="firth")
    assert "penalty" not in str(c.verdict) and c.verdict.units == []


def test_many_clean_rows_show_how_far_each_moves_the_estimate():
    c = smf.ols("y ~ age", trial(5000)).fit().contributions("age")
    (inset,) = c.plot().child_axes
    counts, edges, _ = inset.patches[0].get_data()
    assert counts.sum() == 5000 and edges[-1] == c.units["shift"].abs().max()


@pytest.mark.parametrize("by", [None, "g"])
def test_a_simulated_pvalue_is_the_same_in_any_order_of_the_rows(by):
    rng = np.random.default_rng(5)
    data = pd.DataFrame({"x": rng.normal(size=60), "g": np.arange(60) % 6})
    data["y"] = rng.poisson(np.exp(1 + 0.3 * data.x) * rng.gamma(2, 0.5, 60))
    fits = [smf.negativebinomial("y ~ x", each).fit(disp=0) for each in (data, data.sample(frac=1, random_state=0))]
    found, same = (each.contributions("x", by=by).verdict.pvalue for each in fits)
    assert 0.05 < found == same < 1


@pytest.mark.slow
def test_a_borderline_pvalue_is_simulated_again_with_more_data_sets(monkeypatch):
    """Each data set is its own seed, so one that is moved a little gives a fresh simulation of the same p-value."""
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"x": rng.normal(size=500)})
    data["y"] = rng.poisson(np.exp(1 + 0.3 * data.x) * rng.gamma(2, 0.5, 500))

    def pvalues():
        moved = (data.assign(x=data.x + 0.01 * np.random.default_rng(k).normal(size=500)) for k in range(8))
        return [smf.negativebinomial("y ~ x", each).fit(disp=0).contributions("x").verdict.pvalue for each in moved]

    data.loc[0] = 2.5, 27
    found = pvalues()
    monkeypatch.setattr("unitlik.checks.outlying._CLOSER_LOOK", 1)
    rough = pvalues()
    assert np.mean(found) == pytest.approx(np.mean(rough), abs=0.02) and np.std(found) < 0.6 * np.std(rough)
