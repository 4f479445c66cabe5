"""What is said about a group is true: its effect, its interval, its shift and its label. The data are simulated."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import unitlik

POISSON, BINOMIAL = sm.families.Poisson(), sm.families.Binomial()


def trial(n=244, groups=4, seed=0):
    """Sites that differ in their baseline, and in how many they treat."""
    rng = np.random.default_rng(seed)
    site = np.arange(n) * groups // n
    t = rng.binomial(1, 0.3 + 0.4 * site / groups)
    eta = 1.5 * site / groups - 0.7 + 0.5 * t
    data = pd.DataFrame({"site": site, "t": t, "x": rng.normal(size=n), "y": rng.normal(eta)})
    return data.assign(event=rng.binomial(1, special.expit(eta)), count=rng.poisson(np.exp(1 + eta)))


def logistic(formula, data, **options):
    return smf.glm(formula, data, family=BINOMIAL).fit(**options)


@pytest.mark.parametrize("formula", ["event ~ t", "event ~ t + C(site)", "event ~ 0 + t"])
def test_each_group_has_its_own_baseline_whatever_the_formula(formula):
    data = trial()
    found = logistic(formula, data).contributions("t", by="site").heterogeneity()
    alone = [logistic("event ~ t", each).params["t"] for _, each in data.groupby("site")]
    np.testing.assert_allclose(found.groups["estimate"], alone, atol=1e-6)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(st.floats(-50, 50), min_size=4, max_size=4))
def test_moving_the_baselines_changes_nothing(levels):
    data = trial(40)
    before, after = (
        smf.ols("y ~ t + x", each).fit().contributions("x", by="site").heterogeneity()
        for each in (data, data.assign(y=data.y + np.array(levels)[data.site]))
    )
    np.testing.assert_allclose(after.groups, before.groups, atol=1e-6)
    assert after.pvalue == pytest.approx(before.pvalue)


def test_other_models_get_baselines_too():
    data = trial().assign(grade=lambda d: pd.qcut(d.y, 3, labels=False))
    own = pd.get_dummies(data.site, dtype=float)
    apart = OrderedModel(data.grade, np.c_[own.mul(data.t, axis=0), own.iloc[:, 1:]]).fit(method="newton", disp=0)
    found = OrderedModel(data.grade, data[["t"]]).fit(method="newton", disp=0).contributions("t", by=data.site)
    np.testing.assert_allclose(found.heterogeneity(n_sims=0).groups["estimate"], apart.params[:4], atol=1e-4)

    found = unitlik.cost_effectiveness(data.assign(cost=100 * data.x + 300 * data.site), "cost", "y", "t", control=0)
    moved = unitlik.cost_effectiveness(data.assign(cost=100 * data.x), "cost", "y", "t", control=0)
    gains = [each.contributions(unitlik.nmb(0), by="site").heterogeneity().groups for each in (found, moved)]
    np.testing.assert_allclose(*gains, atol=1e-3)


@pytest.mark.parametrize("focus", ["exp(t)", unitlik.difference("t")])
def test_a_site_with_no_events_or_one_arm_is_not_estimable(focus):
    data = trial(305, 5)
    data.loc[data.site == 1, "t"] = 1
    data.loc[:2, ["site", "event"]] = [9, 0]
    c = logistic("event ~ t + x", data).contributions(focus, by="site")
    found = c.heterogeneity()
    assert found.groups.index[found.groups["estimate"].isna()].tolist() == [1, 9] and found.df == 3
    assert str(found).count("not estimable") == 2
    assert [text.get_position()[1] for text in c.plot_forest().texts if text.get_text() == "not estimable"] == [1, 5]


def test_groups_that_never_vary_the_exposure_get_pulls():
    c = smf.ols("y ~ t", trial().assign(t=lambda d: d.site % 2)).fit().contributions("t", by="site")
    ax = c.plot_forest()
    assert "not effects" in " ".join(ax.get_title("left").split())
    assert sorted(bar.get_width() for bar in ax.patches) == sorted(c.units["pull"])
    with pytest.raises(ValueError, match="No group can estimate"):
        c.plot_forest(kind="effect")


@pytest.mark.parametrize("link", [sm.families.links.Log(), sm.families.links.Sqrt()])
@pytest.mark.parametrize("rows", [1, 600])
def test_bartletts_correction_is_the_known_one_for_poisson_means(link, rows):
    """Each Poisson mean μ adds 1 / 6μ, whatever the link and however its count is spread over rows."""
    y = np.zeros((3, rows))
    y[:, 0] = 20, 31, 27
    fit = sm.GLM(y.ravel(), np.ones(y.size), sm.families.Poisson(link)).fit()
    fits = fit.contributions(by=np.arange(3).repeat(rows)).heterogeneity()._effects.fits
    np.testing.assert_allclose(fits.split.bartlett_terms(fits.modes[0].theta, fits.codes), 1 / (6 * y[:, 0]), rtol=1e-6)


def test_the_default_pvalue_of_a_glm_has_no_seed():
    c = logistic("event ~ t + x", trial(84)).contributions("t", by="site")
    first, second = c.heterogeneity(rng=1), c.heterogeneity(rng=2)
    assert first.pvalue == second.pvalue > first.large_sample_pvalue and first.n_sims == 0


def test_a_simulated_correction_says_how_sure_it_is():
    data = trial(92).assign(grade=lambda d: pd.qcut(d.y, 3, labels=False))
    c = smf.mnlogit("grade ~ x", data).fit(disp=0).contributions(by="site")
    first, second = c.heterogeneity(rng=1), c.heterogeneity(rng=2)
    assert 0 < abs(first.pvalue - second.pvalue) < 4 * first.pvalue_error < 0.05


def test_robust_rows_give_the_hc3_wald_test():
    data = trial().assign(y=lambda d: d.y * (1 + abs(d.x)))
    found = smf.ols("y ~ x", data).fit(cov_type="HC0").contributions("x", by="site").heterogeneity()
    wald = smf.ols("y ~ x * C(site)", data).fit(cov_type="HC3").wald_test(np.eye(8)[5:], scalar=True, use_f=False)
    assert found.statistic == pytest.approx(wald.statistic) and found.pvalue > wald.pvalue


def test_like_clusters_give_the_t_test_of_their_own_effects():
    data = trial(96, 2).assign(t=np.arange(96) % 2, cluster=np.arange(96) // 8)
    fit = smf.ols("y ~ t", data).fit(cov_type="cluster", cov_kwds={"groups": data.cluster})
    found = fit.contributions("t", by="site").heterogeneity()
    own = data.groupby(["cluster", "t"]).y.mean().diff()[1::2].to_numpy().reshape(2, 6)
    assert found.pvalue == pytest.approx(stats.ttest_ind(*own).pvalue)
    np.testing.assert_allclose(found.groups.iloc[0, 2:], stats.ttest_1samp(own[0], 0).confidence_interval())


def test_many_contrasts_of_like_clusters_get_hotellings_test():
    """So many take the quicker degrees of freedom, which are exact here."""
    rng, cluster, site = np.random.default_rng(0), np.arange(4800) // 120, np.arange(4800) % 30
    data = pd.DataFrame({"site": site, "t": np.arange(4800) // 30 % 2, "y": rng.normal(size=4800)})
    fit = smf.ols("y ~ t", data).fit(cov_type="cluster", cov_kwds={"groups": cluster})
    own = np.diff(data.groupby([cluster, "site", "t"]).y.mean().diff()[1::2].to_numpy().reshape(40, 30))
    hotelling = 40 * own.mean(axis=0) @ np.linalg.solve(np.cov(own.T), own.mean(axis=0))
    expected = stats.f.sf(hotelling * 11 / (39 * 29), 29, 11)
    assert fit.contributions("t", by="site").heterogeneity().pvalue == pytest.approx(expected)


def test_a_covariance_that_cannot_be_honoured_is_refused_by_name():
    data = trial()
    model = smf.ols("y ~ t", data)
    clustered = model.fit(cov_type="cluster", cov_kwds={"groups": data.site}).contributions("t", by="site")
    with pytest.raises(ValueError, match="within one cluster"):
        clustered.heterogeneity()
    assert "Intervals are missing" in " ".join(clustered.plot_forest().texts[-1].get_text().split())
    with pytest.raises(ValueError, match="HAC"):
        model.fit(cov_type="HAC", cov_kwds={"maxlags": 2}).contributions("t", by="site").heterogeneity()


@pytest.mark.parametrize("focus", ["exp(t)", unitlik.difference("t", ratio=True), unitlik.slope("x")])
def test_a_few_units_shifts_are_refits_and_the_summary_shows_them(focus):
    c = logistic("event ~ t + x", trial()).contributions(focus, by="site")
    np.testing.assert_allclose(c.units["shift"], c.leave_one_out()["shift"], atol=1e-7)
    shown = c.summary().table["shift"].astype(float)
    np.testing.assert_allclose(shown, c.units["shift"][shown.index], atol=2e-3 * shown.abs().max())


@pytest.mark.parametrize("focus", [unitlik.difference("t"), unitlik.difference("t", ratio=True), unitlik.slope("x")])
def test_a_step_allows_for_the_rows_that_leave_an_average(focus):
    c = smf.glm("count ~ t * x", trial(400).eval("x = x + t * y"), family=POISSON).fit().contributions(focus)
    exact = c.leave_one_out(range(8), intervals=False)["shift"]
    np.testing.assert_allclose(c.units["shift"][:8], exact, atol=0.03 * exact.abs().max())


def test_the_table_stays_within_the_range_of_the_focus():
    fit = logistic("event ~ t", trial())
    assert fit.contributions(unitlik.difference("t", ratio=True)).units[["peak", "lower"]].min(axis=None) == 0
    assert fit.contributions(unitlik.difference("t")).units[["peak", "lower", "upper"]].abs().max(axis=None) == 1


@pytest.mark.parametrize("index", [[], ["site", "t"]])
def test_what_one_call_names_the_next_removes(index):
    data = pd.concat([trial(30), trial(30, seed=1)])
    c = smf.ols("y ~ x", data.set_index(index) if index else data).fit().contributions("x")
    for _, found in pd.concat([c.most_influential(2), c.fragility().dropna()]).iterrows():
        assert c.drop(found["units"]).estimate == pytest.approx(found["estimate"])
    worst = c.units["conflict"].idxmax()
    assert c.leave_one_out([worst])["shift"].item() == pytest.approx(c.drop(worst).estimate - c.estimate)
    assert c.bootstrap(worst, 2).n_failed == 0
    assert any(worst[-1] in text.get_text() for text in c.plot(highlight=[worst]).texts)
    assert len(c.drop([worst[:-1] if index else worst[0]]).units) < 59


def test_control_characters_are_written_as_escapes(tmp_path):
    data = trial().assign(site=lambda d: d.site.map("a\x1f{}".format))
    unitlik.report(smf.ols("y ~ x", data).fit().contributions("x", by="site"), tmp_path / "report.html")
    assert "a\\x1f0" in (tmp_path / "report.html").read_text("utf-8")
