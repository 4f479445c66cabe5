"""Firth's penalty, against reference values, closed forms and brute force."""

import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import unitlik

CASES = json.loads((Path(__file__).parents[1] / "data" / "firth.json").read_text("utf-8"))
SEPARATED = pd.DataFrame(CASES[0]["data"]).assign(site=np.arange(30) % 3)
LINKS = sm.families.links


def fitted(data=SEPARATED, formula="y ~ x + z", family=None, options=None, **arguments):
    with warnings.catch_warnings(action="ignore"):
        return smf.glm(formula, data, family=family or sm.families.Binomial(), **arguments).fit(**(options or {}))


def firth(data=SEPARATED, focus="x", by=None, **arguments):
    return fitted(data, **arguments).contributions(focus, by=by, penalty="firth")


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_reference_values(case):
    want = case["expected"]
    c = firth(pd.DataFrame(case["data"]), case["options"]["focus"], formula=case["options"]["formula"])
    assert c.estimate == pytest.approx(want["estimate"], abs=1e-6)
    assert c.conf_int() == pytest.approx(want["interval"], abs=1e-6)
    curves = c.at(want["at"]).loc[want["labels"]].to_numpy()
    assert curves - curves[:, :1] == pytest.approx(np.array(want["units"]), abs=1e-6)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 12), min_size=4, max_size=4).filter(lambda n: n[0] + n[1] and n[2] + n[3]))
def test_a_two_by_two_table_gains_a_half_in_each_cell(cells):
    a, b, c, d = cells
    table = pd.DataFrame({"x": [1, 0], "events": [a, c], "others": [b, d]})
    found = firth(table, "exp(x)", formula="events + others ~ x")
    assert found.estimate == pytest.approx((a + 0.5) * (d + 0.5) / (b + 0.5) / (c + 0.5), rel=1e-6)
    assert np.isfinite(np.log(found.conf_int())).all()


def test_each_poisson_rate_gains_half_an_event():
    data = pd.DataFrame({"x": [0, 0, 1, 1], "y": [3, 4, 0, 0], "years": [10, 20, 15, 9]})
    with warnings.catch_warnings(action="ignore"):
        twin = smf.poisson("y ~ x", data, exposure=data["years"]).fit(disp=0)
    for results in (twin, fitted(data, "y ~ x", sm.families.Poisson(), exposure=data["years"])):
        assert results.contributions("exp(x)", penalty="firth").estimate == pytest.approx((0.5 / 24) / (7.5 / 30))


@pytest.mark.parametrize(
    ("link", "law"),
    [(LINKS.Probit(), stats.norm), (LINKS.CLogLog(), stats.gumbel_l), (LINKS.LogLog(), stats.gumbel_r)],
    ids=["probit", "cloglog", "loglog"],
)
def test_other_links_against_brute_force(link, law):
    design, y = np.c_[np.ones(30), SEPARATED[["x", "z"]]], SEPARATED["y"].to_numpy()

    def loss(beta):
        eta = design @ beta
        weights = np.exp(2 * law.logpdf(eta) - law.logcdf(eta) - law.logsf(eta))
        data = np.where(y, law.logcdf(eta), law.logsf(eta)).sum()
        return -data - np.linalg.slogdet(design.T * weights @ design)[1] / 2

    c, top = firth(family=sm.families.Binomial(link)), optimize.minimize(loss, np.zeros(3))
    assert c.estimate == pytest.approx(top.x[1], abs=1e-4)
    for end in c.conf_int():
        held = optimize.minimize(lambda rest, end=end: loss(np.insert(rest, 1, end)), top.x[[0, 2]])
        assert 2 * (held.fun - top.fun) == pytest.approx(stats.chi2.isf(0.05, 1), abs=1e-5)


def test_frequency_weights_aliased_columns_and_scaling_change_nothing():
    counts = np.arange(30) % 3
    long = firth(SEPARATED.loc[SEPARATED.index.repeat(counts)])
    for other in (
        firth(freq_weights=counts),
        firth(formula="y ~ x + z + I(2 * z)", freq_weights=counts),
        firth(formula="y ~ x + I(1e6 * z + 1e9)", freq_weights=counts),
    ):
        assert other.conf_int() == pytest.approx(long.conf_int(), abs=1e-5)


@pytest.mark.parametrize("by", [None, "site", ["site", "x"]])
def test_the_penalty_is_the_last_unit_and_the_curves_add_up(by):
    c = firth(by=by)
    assert c.curves.sum().to_numpy() == pytest.approx(c.pooled.to_numpy(), abs=1e-6)
    assert c.units.index.equals(c.curves.index)
    assert c.units.index.get_level_values(0)[-1] == "penalty"
    assert c.units.iloc[-1][["n", "shift"]].tolist() == [0, np.inf]
    assert c.units[["pull", "information"]].sum().tolist() == pytest.approx([0, 1], abs=1e-6)
    assert c.at([0], units="penalty").to_numpy() == pytest.approx(firth().at([0]).iloc[[-1]].to_numpy())


def test_a_group_may_be_called_penalty():
    c = firth(by=np.array(["corner", "penalty", "header"])[SEPARATED["site"]])
    assert c.units.index.tolist() == ["corner", "header", "penalty", "(penalty)"]
    assert c.drop("penalty").estimate == pytest.approx(firth(SEPARATED[SEPARATED["site"] != 1]).estimate)


def test_surfaces_add_up_too():
    surface = firth(focus=("x", "z"))
    values = surface.at([(0, 0)])
    assert values.index[-1] == surface.units.index[-1] == "penalty"
    assert -2 * values.to_numpy().sum() == pytest.approx(surface.test((0, 0)).statistic)


def test_refits_make_the_penalty_again():
    c, fresh = firth(), firth(SEPARATED.drop([22, 23]))
    assert c.drop([22, 23]).at([0, 5]).to_numpy() == pytest.approx(fresh.at([0, 5]).to_numpy(), abs=1e-6)
    assert c.drop(c.units.index.isin([22, 23])).conf_int() == pytest.approx(fresh.conf_int())
    assert c.units.loc[12, "shift"] == pytest.approx(firth(SEPARATED.drop(12)).estimate - c.estimate)
    found = c.fragility().loc["significance"]
    assert found["lower"] == pytest.approx(firth(SEPARATED.drop(found["units"])).conf_int().lower)
    assert pickle.loads(pickle.dumps(c)).conf_int() == c.conf_int()


def test_subtracting_keeps_the_penalty():
    c = firth()
    kept, found = c.at([1, 6]).drop(22), c.drop([22], refit=False).at([1, 6])
    assert (found[6] - found[1]).to_numpy() == pytest.approx((kept[6] - kept[1]).to_numpy(), abs=1e-6)


def test_no_check_takes_the_penalty_for_data():
    c = firth(by="site")
    assert c.leave_one_out().index.tolist() == c.calibrate(19).units.index.tolist() == [0, 1, 2]
    for call in (c.drop, c.bootstrap, c.leave_one_out, c.plot_drop):
        with pytest.raises(ValueError, match="not data"):
            call("penalty")
    own = c.calibrate(5, simulate=lambda rng: SEPARATED["y"], statistic=lambda each: each.estimate)
    assert own.simulated == pytest.approx(np.full(5, c.estimate))
    plain = fitted().contributions("z", by="site").heterogeneity()
    assert firth(focus="z", by="site").heterogeneity().pvalue == pytest.approx(plain.pvalue)


def test_the_summaries():
    assert 'penalty="firth"' in " ".join(fitted().contributions("x").summary().notes)
    c = firth()
    notes = " ".join(c.summary().notes)
    assert "Without the penalty the estimate would be +inf" in notes
    assert f"{-c.at([c.conf_int().upper]).loc['penalty'].item():.2f} at the upper" in notes
    assert f"would be {fitted().contributions('z').estimate:.3f}" in " ".join(firth(focus="z").summary().notes)


def test_the_picture_has_the_penalty():
    c = firth()
    (line,) = (each for each in c.plot(highlight="penalty").lines if each.get_gid() == "penalty")
    assert line.get_ydata() == pytest.approx(c.at(line.get_xdata()).loc["penalty"].to_numpy(), abs=1e-6)
    assert "penalty" in [each.get_text() for each in c.plot_forest().get_yticklabels()]


@pytest.mark.parametrize("options", [{"cov_type": "HC0"}, {"scale": "X2"}, {"scale": 3.0}])
def test_a_robust_or_scaled_variance_never_narrows_the_interval(options):
    plain, robust = firth(), firth(options=options)
    assert robust.estimate == pytest.approx(plain.estimate)
    assert robust.conf_int().lower <= plain.conf_int().lower < plain.conf_int().upper <= robust.conf_int().upper
    assert robust.curves.sum().to_numpy() == pytest.approx(robust.pooled.to_numpy(), abs=1e-6)


def test_refusals():
    for family in (sm.families.Gaussian(), sm.families.NegativeBinomial(alpha=1), sm.families.Poisson(LINKS.Sqrt())):
        with pytest.raises(unitlik.UnsupportedFitError, match="Firth's penalty serves"):
            firth(family=family)
    with pytest.raises(ValueError, match='must be "firth"'):
        fitted().contributions("x", penalty="ridge")
    for options in ({"method": "modified"}, {"method": "conditional"}, {"prior": {"x": stats.norm()}}):
        with pytest.raises(ValueError, match="itself a prior"):
            fitted().contributions("x", penalty="firth", **options)


def test_the_higher_of_two_maxima_is_found():
    rng = np.random.default_rng(126)
    size, _ = rng.integers(8, 40), rng.integers(2, 5)
    x = rng.standard_t(3, size)
    y = rng.binomial(1, stats.logistic.cdf(np.c_[np.ones(size), x] @ rng.normal(0, 1.5, 2)))
    intercepts, slopes = np.meshgrid(np.linspace(-20, 20, 401), np.linspace(-9, 1, 201))
    eta = intercepts[..., None] + slopes[..., None] * x
    weights = stats.logistic.pdf(eta)
    determinants = weights.sum(axis=-1) * (weights @ x**2) - (weights @ x) ** 2
    profile = (eta @ y - np.logaddexp(0, eta).sum(axis=-1) + np.log(determinants) / 2).max(axis=1)
    c = firth(pd.DataFrame({"x": x, "y": y}), formula="y ~ x")
    assert c.estimate == pytest.approx(slopes[profile.argmax(), 0], abs=0.05)
    assert c.conf_int() == pytest.approx(slopes[profile > profile.max() - 1.92, 0][[0, -1]], abs=0.06)
