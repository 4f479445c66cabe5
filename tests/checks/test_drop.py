"""Dropping units, one set or each in turn, against fresh statsmodels fits."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st

import unitlik

POISSON, BINOMIAL = sm.families.Poisson(), sm.families.Binomial()
PENA = pd.DataFrame({"x": [*range(1, 11), 17, 17, 17], "y": [*range(1, 11), 25, 25, 25]})


def sites(seed=0, n=72):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=n), "z": rng.normal(size=n), "code": np.arange(n) * 6 // n})
    return data.assign(
        site=np.array(list("abcdef"))[data.code],
        time=np.arange(n) % (n // 6),
        y=data.x + 0.3 * data.code + rng.normal(size=n) * (1 + data.x.abs()),
        count=rng.negative_binomial(2, 2 / (2 + np.exp(1 + 0.4 * data.x))),
        event=rng.binomial(1, 1 / (1 + np.exp(-data.x))),
        amount=rng.gamma(3, np.exp(0.3 * data.x)),
        weight=rng.integers(1, 4, n),
    )


def clustered(data, *columns, **more):
    return {"cov_type": "cluster", "cov_kwds": {"groups": data[list(columns)].to_numpy().squeeze(), **more}}


def ols(data):
    return smf.ols("y ~ x + z + site", data)


def poisson(data, **more):
    return smf.glm("count ~ x + site", data, family=POISSON, **more)


FITS = {
    "ols": lambda d: ols(d).fit(),
    "wls": lambda d: smf.wls("y ~ x + site", d, weights=d.weight).fit(),
    "logit": lambda d: smf.logit("event ~ x + site", d).fit(disp=0),
    "gamma": lambda d: smf.glm("amount ~ x + site", d, family=sm.families.Gamma(sm.families.links.Log())).fit(),
    "HC1": lambda d: ols(d).fit(cov_type="HC1"),
    "HC3 with t": lambda d: ols(d).fit(cov_type="HC3", use_t=True),
    "weighted HC2": lambda d: smf.wls("y ~ x + site", d, weights=d.weight).fit(cov_type="HC2"),
    "cluster with t": lambda d: ols(d).fit(**clustered(d, "code"), use_t=True),
    "cluster uncorrected": lambda d: ols(d).fit(**clustered(d, "time", use_correction=False)),
    "two-way cluster": lambda d: smf.ols("y ~ x", d).fit(**clustered(d.assign(pair=d.index // 2), "pair", "time")),
    "HAC": lambda d: ols(d).fit(cov_type="HAC", cov_kwds={"maxlags": 3}),
    "panel": lambda d: ols(d).fit(cov_type="hac-panel", cov_kwds={"maxlags": 2, "groups": d.code.to_numpy()}),
    "poisson HC0": lambda d: poisson(d, freq_weights=d.weight).fit(cov_type="HC0", tol=1e-12),
    "poisson cluster": lambda d: poisson(d).fit(**clustered(d, "time"), tol=1e-12),
    "pearson scale": lambda d: poisson(d, var_weights=d.weight).fit(scale="X2", use_t=True, tol=1e-12),
    "deviance scale": lambda d: poisson(d).fit(scale="dev", tol=1e-12),
    "fixed scale": lambda d: poisson(d).fit(scale=2.0),
    "power variance": lambda d: smf.glm("amount ~ x + site", d, family=sm.families.Tweedie(var_power=2.5)).fit(
        tol=1e-12
    ),
}


@pytest.mark.parametrize("name", FITS)
def test_dropping_sites_is_a_fresh_fit_without_them(name):
    data = sites()
    # "a" is the baseline, which has no dummy of its own.
    dropped = FITS[name](data).contributions("x", by="site").drop("d").drop(["a"])
    fresh = FITS[name](data[~data.site.isin(["a", "d"])]).contributions("x", by="site")
    assert dropped.estimate == pytest.approx(fresh.estimate, abs=1e-7)
    assert dropped.conf_int() == pytest.approx(fresh.conf_int(), abs=2e-6)
    assert dropped.test(0.1).pvalue == pytest.approx(fresh.test(0.1).pvalue, rel=1e-4)
    if name != "power variance":  # its curves are in units of the first scale
        pd.testing.assert_frame_equal(dropped.at([0.1, 0.6]), fresh.at([0.1, 0.6]), atol=1e-6)


def test_the_summary_after_a_drop_has_the_fresh_wald_interval():
    data = sites()
    text = str(FITS["cluster with t"](data).contributions("x", by="site").drop("a").summary())
    lower, upper = FITS["cluster with t"](data[data.site != "a"]).conf_int().loc["x"]
    wald = next(line for line in text.splitlines() if "Wald interval:" in line)
    assert [float(word) for word in wald.split("(")[1].strip(")").split(" to ")] == pytest.approx([lower, upper], 1e-3)
    assert "without" in text


def test_the_other_curves_move_unless_only_subtracted():
    c, values = ols(sites()).fit().contributions("x"), [0.4, 0.9, 1.5]
    old = c.at(values).drop(index=[3, 4]).diff(axis=1).dropna(axis=1)
    subtracted = c.drop([3, 4], refit=False)
    np.testing.assert_allclose(subtracted.at(values).diff(axis=1).dropna(axis=1), old, atol=1e-8)
    assert np.abs(c.drop([3, 4]).at(values).diff(axis=1).dropna(axis=1) - old).max(axis=None) > 1e-3
    near = subtracted.estimate + np.array([-1e-4, 0, 1e-4])
    assert c.at(near).drop(index=[3, 4]).sum().argmax() == 1
    with pytest.raises(ValueError, match="only subtracted"):
        subtracted.calibrate()


def test_subtracting_estimated_curves_keeps_the_profiles_interval():
    results = smf.ols("y ~ x", PENA).fit()
    estimated = results.contributions("x", method="estimated").drop([10, 11, 12], refit=False)
    x, y = PENA.x[:10], PENA.y[:10] - results.params["Intercept"]
    assert estimated.estimate == pytest.approx(x @ y / (x @ x))
    assert estimated.conf_int() == pytest.approx(results.contributions("x").drop([10, 11, 12], refit=False).conf_int())


def test_drop_takes_a_mask_and_keeps_rows_aligned():
    data = sites().sample(frac=1, random_state=0).rename(index="r{}".format)
    data.iloc[[2, 9], 0] = np.nan
    c = smf.ols("y ~ x", data).fit().contributions("x")
    mask = c.units["conflict"] > c.units["conflict"].quantile(0.9)
    dropped = c.drop(mask.iloc[::-1])
    fresh = smf.ols("y ~ x", data.drop(index=mask.index[mask])).fit().contributions("x")
    assert dropped.conf_int() == pytest.approx(fresh.conf_int())

    def colours(result):
        lines = result.plot(hue="site").lines
        return {line.get_gid(): line.get_color() for line in lines if str(line.get_gid()).startswith("unit-")}

    assert colours(dropped) == colours(fresh)
    assert dropped.heterogeneity("site").statistic == pytest.approx(fresh.heterogeneity("site").statistic)


@pytest.mark.parametrize(
    ("focus", "units", "message"),
    [
        ("site[T.b]", "b", "not estimable"),
        ("site[T.b]", "a", "not estimable"),
        ("x", list("abcdef"), "every unit"),
        ("x", "g", "no unit 'g'"),
        ("x", [True, False], "mask"),
    ],
)
def test_impossible_drops_are_refused(focus, units, message):
    with pytest.raises(ValueError, match=message):
        ols(sites()).fit().contributions(focus, by="site").drop(units)


def test_a_perfect_fit_is_refused_with_its_estimate():
    with pytest.raises(ValueError, match=r"perfectly.*x = 1,"):
        smf.ols("y ~ x", PENA).fit().contributions("x").drop([10, 11, 12])


def test_before_and_after_share_a_scale():
    c = ols(sites()).fit().contributions("x", by="site")
    theme = plt.rcParams["axes.prop_cycle"]
    before, after = c.plot_drop("c", rows=True).axes
    assert plt.rcParams["axes.prop_cycle"] == theme
    assert (before.get_xlim(), before.get_ylim()) == (after.get_xlim(), after.get_ylim())
    for gid, result in (("pooled", c.drop("c")), ("before", c)):
        x, y = next(line for line in after.lines if line.get_gid() == gid).get_data()
        np.testing.assert_allclose(y, result.at(x).sum() + 2, atol=1e-6)


@pytest.mark.parametrize("name", ["ols", "wls", "HC1", "logit", "pearson scale"])
def test_leave_one_out_of_groups_is_a_fresh_fit_for_each(name):
    data = sites()
    c = FITS[name](data).contributions("exp(x)", by="site")
    for site, row in c.leave_one_out().iterrows():
        fresh = FITS[name](data[data.site != site]).contributions("exp(x)")
        assert row.tolist() == pytest.approx([fresh.estimate, fresh.estimate - c.estimate, *fresh.conf_int()], abs=1e-5)


@given(seed=st.integers(0, 1000), outlier=st.sampled_from([0.0, 1e3, 1e8]))
def test_leave_one_out_of_rows_matches_least_squares(seed, outlier):
    rng = np.random.default_rng(seed)
    # The last column belongs to the last row alone, and leaves with it.
    exog = np.c_[np.ones(12), rng.normal(size=(12, 2)), np.arange(12) == 11]
    y = rng.normal(size=12) + outlier * (np.arange(12) == 0)
    c = sm.OLS(y, exog).fit().contributions("x1")
    table = c.leave_one_out(alpha=0.1)
    for row in (0, 5, 11):
        fresh = sm.OLS(np.delete(y, row), np.delete(exog, row, axis=0)[:, : 3 if row == 11 else 4]).fit()
        expected = [fresh.params[1], *fresh.conf_int(0.1)[1]]
        assert table.loc[row, ["estimate", "lower", "upper"]].tolist() == pytest.approx(expected, 1e-6, 1e-6)


def test_leave_one_out_of_a_large_linear_model_needs_no_refit():
    rng = np.random.default_rng(0)
    exog = sm.add_constant(rng.normal(size=(50_000, 2)))
    y = rng.normal(size=50_000)
    table = sm.OLS(y, exog).fit().contributions("x1").leave_one_out()
    assert table.loc[0, ["lower", "upper"]].tolist() == pytest.approx(sm.OLS(y[1:], exog[1:]).fit().conf_int()[1])
    robust = sm.OLS(y, exog).fit(cov_type="HC1").contributions("x1").leave_one_out()
    pd.testing.assert_frame_equal(robust, table[["estimate", "shift"]])
    with pytest.raises(ValueError, match="50,000 refits"):
        sm.GLM(y > 0, exog, BINOMIAL).fit().contributions("x1").leave_one_out()


def test_leave_one_out_reports_the_units_it_cannot_do_without():
    with pytest.warns(UserWarning, match="2 of 6 refits failed"):
        table = ols(sites()).fit().contributions("site[T.b]", by="site").leave_one_out()
    assert table.index[table["estimate"].isna()].tolist() == ["a", "b"]
    assert "not estimable" in table.loc["b", "note"]


@pytest.mark.parametrize(
    ("name", "focus", "by", "tolerance"),
    [
        ("ols", "x", None, 1e-7),
        ("ols", "x / (z + 2)", "site", 1e-7),
        ("wls", "sigma", "site", 1e-7),
        ("logit", "x", None, 0.25),
        ("gamma", "x", "site", 0.1),
    ],
)
def test_the_unit_tables_shift_is_close_to_a_refit(name, focus, by, tolerance):
    c = FITS[name](sites()).contributions(focus, by=by, method="profile")
    shifts = c.units["shift"].head(6)
    exact = [c.drop(unit).estimate - c.estimate for unit in shifts.index]
    np.testing.assert_allclose(shifts, exact, atol=tolerance * np.abs(exact).max())


@pytest.mark.parametrize(("papers", "cluster"), [("abc", None), ("aabbcc", "paper")])
def test_random_effects_are_not_refitted_to_one_unit(papers, cluster):
    table = pd.DataFrame({"paper": list(papers), "estimate": np.sin(np.arange(len(papers))), "se": 0.2})
    fit = unitlik.meta.estimates(table, effects="random", cluster=cluster)
    for call in (lambda c: c.drop(c.units.index[:2]), lambda c: c.most_influential(2)):
        with pytest.raises(ValueError, match=r"more (studies|clusters) than coefficients"):
            call(fit.contributions())
