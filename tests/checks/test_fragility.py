"""The searches for influential sets, against trying every set."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import unitlik
from unitlik.checks.dropping import without
from unitlik.checks.fragility import Goal, Refit, SetSearch

PENA = pd.DataFrame({"x": [*range(1, 11), 17, 17, 17], "y": [*range(1, 11), 25, 25, 25]})


def slopes_without(x, y, size):
    """Return every set of a size, and the slope and its p-value without it."""
    sets = np.array(list(combinations(range(len(x)), size)))
    keep = np.ones((len(sets), len(x)), bool)
    np.put_along_axis(keep, sets, False, axis=1)
    xs, ys = (np.broadcast_to(each, keep.shape)[keep].reshape(len(sets), -1) for each in (x, y))
    correlation = stats.pearsonr(xs, ys, axis=1)
    return sets, correlation.statistic * ys.std(axis=1) / xs.std(axis=1), correlation.pvalue


def test_penas_three_points_are_found_although_they_mask_each_other():
    results = smf.ols("y ~ x", PENA).fit()
    c = results.contributions("x")
    assert results.get_influence().cooks_distance[0].argmax() == c.units["pull"].abs().argmax() == 0
    table = c.most_influential(3)
    assert table.index.tolist() == ["down", "up"]
    assert table.loc["down", "units"] == [10, 11, 12]
    assert table["shift"].tolist() == pytest.approx([-0.548, 0.158], abs=5e-4)
    assert table.loc["down", ["estimate", "lower", "upper"]].tolist() == pytest.approx([1, 1, 1])


@pytest.mark.parametrize("planted", [4, 10])
def test_a_cluster_that_the_line_passes_through_is_found(planted):
    rng = np.random.default_rng(planted)
    x = np.r_[rng.normal(size=150), rng.normal(25, 0.1, planted)]
    y = np.r_[-0.5 * x[:150], np.full(planted, 25)] + rng.normal(size=len(x))
    c = sm.OLS(y, sm.add_constant(x)).fit().contributions("x1")
    assert c.most_influential(planted).iloc[0]["units"] == list(range(150, len(x)))
    assert c.fragility().loc["sign", "units"] == list(range(150, len(x)))


@settings(max_examples=8)
@given(seed=st.integers(0, 1000), slope=st.sampled_from([0.2, 0.7]))
def test_the_sets_are_as_good_as_any(seed, slope):
    rng = np.random.default_rng(seed)
    x = rng.standard_t(3, 14)
    y = slope * x + rng.normal(size=14)
    results = sm.OLS(y, sm.add_constant(x)).fit()
    c = results.contributions("x1")
    every = {size: slopes_without(x, y, size) for size in range(1, 5)}
    assert c.most_influential(4).loc[["down", "up"], "estimate"].tolist() == pytest.approx(
        [every[4][1].min(), every[4][1].max()]
    )
    significant, sign = results.pvalues[1] < 0.05, np.sign(results.params[1])
    overturns = {
        "sign": lambda slopes, _: slopes * sign < 0,
        "significance": lambda slopes, p: (p > 0.05) | (slopes * sign < 0) if significant else p < 0.05,
    }
    for name, row in c.fragility(max_dropped=4).iterrows():
        least = min((size for size, found in every.items() if overturns[name](*found[1:]).any()), default=np.nan)
        np.testing.assert_equal(row["n_dropped"], least)
        if row["units"]:
            fresh = sm.OLS(np.delete(y, row["units"]), sm.add_constant(np.delete(x, row["units"]))).fit()
            assert [row["estimate"], row["lower"], row["upper"]] == pytest.approx(
                [fresh.params[1], *fresh.conf_int()[1]]
            )


def test_sets_beside_one_that_fell_well_short_are_not_refitted_and_no_set_is_lost(monkeypatch):
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"x": rng.normal(size=200)})
    results = smf.poisson("y ~ x", data.assign(y=rng.poisson(np.exp(0.4 * data.x)))).fit(disp=0)
    refits = []
    monkeypatch.setattr("unitlik.checks.influence.without", lambda *each: refits.append(1) or without(*each))
    found, count = results.contributions("x").fragility(), len(refits)
    monkeypatch.setattr("unitlik.checks.fragility._LARGE_SET", 200)
    assert found["units"].tolist() == results.contributions("x").fragility()["units"].tolist()
    assert found["n_dropped"].min() > 8 and count < 0.8 * (len(refits) - count)


def test_a_large_logistic_set_is_confirmed_by_a_fresh_fit_and_an_odds_ratios_null_is_1():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(800, 2)), columns=["x", "z"]).rename(index="p{}".format)
    data["y"] = rng.binomial(1, special.expit(0.35 * data.x + data.z))
    table = smf.logit("y ~ x + z", data).fit(disp=0).contributions("exp(x)").fragility()
    assert table.columns.tolist()[:5] == ["n_dropped", "units", "estimate", "lower", "upper"]
    assert 5 < table.loc["significance", "n_dropped"] < table.loc["sign", "n_dropped"] < 100
    for row in table.itertuples():
        fresh = smf.logit("y ~ x + z", data.drop(index=row.units)).fit(disp=0)
        assert row.estimate == pytest.approx(np.exp(fresh.params["x"]))
        assert (row.lower, row.upper) == pytest.approx(fresh.contributions("exp(x)").conf_int())
    assert 0.97 < table.loc["sign", "estimate"] < 1
    assert 0.97 < table.loc["significance", "lower"] < 1


def test_an_infinite_estimate_can_lose_its_significance_but_not_its_sign():
    data = pd.DataFrame({"x": np.repeat([0, 1], 12), "y": np.arange(24) >= 19}).astype(float)
    table = smf.glm("y ~ x", data, family=sm.families.Binomial()).fit().contributions("x").fragility()

    def pvalue(events):
        return stats.chi2_contingency([[0, 12], [events, 7]], correction=False, lambda_="log-likelihood").pvalue

    assert pvalue(2) > 0.05 > pvalue(3)
    assert table.loc["significance", "n_dropped"] == 3
    assert table.loc["sign", "note"].startswith("No set found")


def test_no_set_is_said_in_words():
    c = smf.ols("y ~ x", PENA).fit().contributions("x")
    table = c.fragility()
    assert table[["n_dropped", "estimate", "lower", "upper"]].isna().all(axis=None)
    assert table["units"].tolist() == [[], []]
    assert set(table["note"]) == {"No set found among those of up to 6 rows."}
    assert c.fragility(null=1.2).loc["sign", "units"] == [10, 11, 12]
    assert "cannot be 0" in smf.ols("y ~ x", PENA).fit().contributions("sigma").fragility().loc["sign", "note"]


@pytest.mark.parametrize("size", [0, 13, 2.5, True])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ValueError, match="size must be"):
        smf.ols("y ~ x", PENA).fit().contributions("x").most_influential(size)


@pytest.mark.parametrize("progress", [True, False])
def test_a_slow_search_shows_a_bar(progress, monkeypatch, capsys):
    crime = sm.datasets.statecrime.load_pandas().data
    c = smf.ols("murder ~ poverty", crime).fit().contributions("poverty")
    monkeypatch.setattr("unitlik.numerics.progress._SECONDS_BEFORE_BAR", 0)
    for call in (
        lambda: c.fragility(max_dropped=2, progress=progress),
        lambda: c.most_influential(1, progress=progress),
    ):
        call()
        assert ("working" in capsys.readouterr().err) == progress


def test_a_set_that_only_the_quick_refits_accept_is_not_returned():
    crime = sm.datasets.statecrime.load_pandas().data
    analysis = smf.ols("murder ~ poverty", crime).fit().contributions("poverty")._analysis
    whole = Refit(analysis.profile.peak, lambda: 5.0, lambda: 2.0, analysis.profile, analysis.units)

    def refit(dropped, restarts):
        """Any one unit seems to change the sign, but the full search needs three."""
        flipped = len(dropped) >= (3 if restarts is None else 1)
        rest = without(analysis, dropped)
        return Refit(-1.0 if flipped else whole.peak, whole.find_root, whole.find_critical, rest.profile, rest.units)

    assert len(SetSearch(refit, whole).smallest(Goal(-1, 0, 0.0), 10)) == 3


def test_a_set_whose_last_refit_fails_is_still_listed(monkeypatch):
    data = pd.DataFrame({"x": np.arange(12.0), "y": np.r_[np.sin(np.arange(11)), 9]})
    c = smf.ols("y ~ x", data).fit().contributions("x")

    def fail(*_):
        raise unitlik.SearchError("No end was found.")

    monkeypatch.setattr("unitlik.checks.analysis.level_set", fail)
    with pytest.warns(UserWarning, match="No end was found"):
        found = c.most_influential(1)
    assert found.loc["down", "units"] == [11] and found["lower"].isna().all()


@pytest.mark.slow
def test_a_risk_difference_with_an_empty_cell_cannot_change_its_sign():
    data = pd.DataFrame({"x": np.repeat([0, 1], 8), "y": 1 * (np.arange(16) < 2)})
    results = smf.glm("y ~ x", data, family=sm.families.Binomial()).fit()
    assert results.contributions(unitlik.difference("x")).fragility().loc["sign", "note"].startswith("No set found")
