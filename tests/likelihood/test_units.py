"""Aligning `by` with the rows that a fit used, and the table of units."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import optimize, stats

import unitlik

VALUES = [0.7, 1.3]
INDEXES = {
    "default": lambda d: d,
    "shuffled": lambda d: d.sample(frac=1, random_state=0),
    "duplicate": lambda d: d.set_axis(d.index % 7),
    "text": lambda d: d.set_axis([f"Zürich {i}" for i in d.index]),
    "multi": lambda d: d.set_index([d.w, d.index]),
}


def by_hand(data):
    clean = data.dropna().reset_index(drop=True)
    return smf.ols("y ~ x + z", clean).fit().contributions().at(VALUES).groupby(clean.site).sum()


@pytest.mark.parametrize("index", INDEXES)
def test_every_form_of_by_follows_the_rows_used(data, index):
    data.loc[[0, 17], "z"], data.loc[30, "y"] = np.nan, np.nan
    data = INDEXES[index](data)
    fit, used = smf.ols("y ~ x + z", data).fit(), data.dropna()
    forms = ["site", ["site"], data.site, used.site, data.site.to_numpy(), list(used.site), data[["site"]]]
    forms += [data.site.astype("category"), data.site.astype("string")]
    for by in forms + [data.site.sort_values()] * data.index.is_unique:
        np.testing.assert_allclose(fit.contributions(by=by).at(VALUES), by_hand(data), atol=1e-9)
    labels = fit.contributions().units.index
    assert (labels.get_level_values(0) if index == "duplicate" else labels).equals(used.index)


@pytest.mark.parametrize("index", ["default", "shuffled", "text"])
def test_subset_with_a_full_length_by(data, index):
    data.loc[3, "z"] = np.nan
    data = INDEXES[index](data)
    fit = smf.ols("y ~ x + z", data, subset=data.w > 1).fit()
    for by in ["site", data.site] + [data.site.to_numpy()] * (index == "default"):
        np.testing.assert_allclose(fit.contributions(by=by).at(VALUES), by_hand(data[data.w > 1]), atol=1e-9)


def test_array_fits_with_missing_rows(data):
    data.loc[[4, 9], "z"] = np.nan
    for convert in (np.asarray, lambda each: each):
        fit = sm.OLS(convert(data.y), convert(sm.add_constant(data[["x", "z"]])), missing="drop").fit()
        np.testing.assert_allclose(fit.contributions(by=data.site).at(VALUES), by_hand(data), atol=1e-9)
        assert list(fit.contributions().units.index) == list(data.dropna().index)
        with pytest.raises(ValueError, match="made from arrays"):
            fit.contributions(by="site")


def test_formulaic_gives_the_same(data, monkeypatch):
    if sm.__version__.startswith("0.14"):
        pytest.skip("statsmodels 0.14 has only patsy")
    import statsmodels.formula

    data.loc[5, "z"] = np.nan
    expected = by_hand(data)
    monkeypatch.setattr(statsmodels.formula.options, "formula_engine", "formulaic")
    fit = smf.ols("y ~ x + z", data.convert_dtypes()).fit()
    np.testing.assert_allclose(fit.contributions(by="site").at(VALUES), expected, atol=1e-9)


def test_several_columns_make_a_multiindex(data):
    fit = smf.ols("y ~ x", data).fit()
    expected = fit.contributions().at(VALUES).groupby([data.site, data.w]).sum()
    pd.testing.assert_frame_equal(fit.contributions(by=["site", "w"]).at(VALUES), expected)


def test_a_bad_by_is_named(data):
    data = data.sample(frac=1, random_state=0).assign(ward=lambda d: d.site.where(d.index != 3))
    fit = smf.ols("y ~ x", data).fit()
    for by, message in [
        ("Site", "no column 'Site'. Did you mean 'site'"),
        ("ward", "missing for 1 of the rows.*first at"),
        (np.arange(61), "61 values, but the fit used 60"),
        (data.site.iloc[:10], "does not identify"),
        (pd.Series(data.site.to_numpy()), "another order"),
        (np.zeros((60, 2)), "one value per row"),
        ([], "empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.contributions(by=by)


@pytest.mark.parametrize("formula", ["y ~ x", "np.log(cost) ~ I(x - x.mean())"])
@pytest.mark.parametrize("keep_index", [False, True])
def test_a_frame_changed_since_the_fit_is_noticed(data, formula, keep_index):
    fit = smf.ols(formula, data).fit()
    data["added later"] = data.site
    assert len(fit.contributions(by="added later").units) == 6
    data.sort_values("z", inplace=True, ignore_index=not keep_index)
    with pytest.raises(ValueError, match="changed since the fit"):
        fit.contributions(by="site")


def test_the_table_has_the_closed_forms_of_a_common_rate():
    data = pd.DataFrame({"site": np.repeat(list("abcd"), [3, 8, 20, 4]), "y": [9, 6, 8] + [2, 3] * 14 + [0] * 4})
    c = smf.glm("y ~ 1", data, family=sm.families.Poisson()).fit().contributions(by="site")
    units, total, n, rate = c.units, data.groupby("site").y.sum(), data.groupby("site").size(), data.y.mean()
    np.testing.assert_array_equal(units["n"], n)
    np.testing.assert_allclose(units["pull"], (total - n * rate) / np.sqrt(total.sum()), atol=1e-6)
    np.testing.assert_allclose(units["information"], n / n.sum(), atol=1e-6)
    for site in "abc":
        own = total[site] / n[site]

        def drop(log_rate, site=site):
            return stats.poisson.logpmf(total[site], [total[site], n[site] * np.exp(log_rate)]) @ [1, -1]

        ends = [optimize.brentq(lambda t: drop(t) - 2, np.log(own), far) for far in (-9, 9)]
        expected = [np.log(own), *ends, drop(np.log(rate))]
        np.testing.assert_allclose(units.loc[site, ["peak", "lower", "upper", "conflict"]], expected, atol=1e-5)
    assert units.loc["d", "peak"] == units.loc["d", "lower"] == -np.inf


@pytest.mark.parametrize("rows", [40, 3000])
def test_the_table_agrees_with_the_curves_on_the_scale_shown(rows):
    rng = np.random.default_rng(2)
    X = sm.add_constant(rng.normal(size=(rows, 2)))
    c = sm.GLM(rng.poisson(np.exp(X[:, 1])), X, sm.families.Poisson()).fit().contributions("exp(x1)")
    units, step = c.units, np.ptp(c.grid) / 2000
    below, above = c.at([c.estimate - step, c.estimate + step]).to_numpy().T
    bend = (below + above) / step**2
    np.testing.assert_allclose(units["information"], bend / bend.sum(), atol=1e-4)
    np.testing.assert_allclose(units["pull"], (above - below) / (2 * step) / np.sqrt(-bend.sum()), atol=1e-5)
    assert (units["conflict"] >= c.curves.max(axis=1) - 1e-6).all()
    peaked = units[units["peak"].between(0, np.inf, inclusive="neither")].head(20)
    np.testing.assert_allclose(np.diag(c.at(peaked["peak"], units=peaked.index)), peaked["conflict"], atol=1e-5)


def test_large_groups_have_the_support_of_their_own_counts():
    rng = np.random.default_rng(0)
    site = rng.integers(3, size=60_000)
    y = rng.poisson(np.array([2.0, 2.02, 1.97])[site])
    units = sm.GLM(y, np.ones((len(y), 1)), sm.families.Poisson()).fit().contributions(by=site).units
    totals, sizes = np.bincount(site, y), np.bincount(site)
    np.testing.assert_allclose(units["peak"], np.log(totals / sizes), atol=1e-6)
    for end in ("lower", "upper"):
        drops = stats.poisson.logpmf(totals, totals) - stats.poisson.logpmf(totals, sizes * np.exp(units[end]))
        np.testing.assert_allclose(drops, 2, atol=1e-4)


def test_a_groups_peak_is_found_beside_where_the_path_reaches_a_variance_of_0():
    """The curves have a corner there, which no one polynomial fits."""
    estimates = {"estimate": [0.1, 0.75, -0.3, 0.4, 0.22, 0.05], "se": [0.2, 0.3, 0.35, 0.15, 0.4, 0.25]}
    c = unitlik.meta.estimates(pd.DataFrame(estimates), effects="random").contributions(method="profile")
    y, variances = np.array(estimates["estimate"]), np.square(estimates["se"])

    def terms(mean):
        def at(tau2):
            return -(np.log(variances + tau2) + (y - mean) ** 2 / (variances + tau2)) / 2

        def score(tau2):
            return np.sum(((y - mean) ** 2 - variances - tau2) / (variances + tau2) ** 2)

        return at(optimize.brentq(score, 0, 10) if score(0) > 0 else 0)

    grid = np.linspace(-0.5, 1, 1501)
    curves = np.array(list(map(terms, grid))) - terms(c.estimate)
    for study, best in enumerate(grid[curves.argmax(axis=0)]):
        bounds = {"bounds": (best - 1e-3, best + 1e-3), "options": {"xatol": 1e-9}}
        peak = optimize.minimize_scalar(lambda mean, study=study: -terms(mean)[study], **bounds)
        expected = peak.x, -peak.fun - terms(c.estimate)[study]
        np.testing.assert_allclose(c.units.iloc[study][["peak", "conflict"]], expected, atol=1e-4)
