"""Meta-analysis of estimates, proportions and two-by-two tables, against references and slow oracles."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from reference import DROP, assert_agrees, cases
from scipy import integrate, optimize, special, stats

from unitlik import meta

CELLS = ["treated_events", "treated_total", "control_events", "control_total"]
DATA = {
    case["name"]: pd.DataFrame(case["data"])
    for case in json.loads((Path(__file__).parents[1] / "data" / "meta.json").read_text("utf-8"))
}
CATHETER, BCG = DATA["catheter_common_conditional"], DATA["bcg_log_rr_common"]
LATITUDE = [44, 55, 42, 52, 13, 44, 19, 13, 27, 42, 18, 33, 33]


def tables(*rows):
    return pd.DataFrame(rows, columns=CELLS)


def highest(function, lower, upper, points=41):
    """Maximise over a closed range by a grid and a local search."""
    grid = np.linspace(lower, upper, points)
    values = [function(x) for x in grid]
    best = int(np.nanargmax(values))
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, points - 1)]
    found = optimize.minimize_scalar(lambda x: -function(x), bounds=bounds, method="bounded", options={"xatol": 1e-11})
    return max(-found.fun, values[best])


def two_binomials(row, treated, control):
    with np.errstate(all="ignore"):
        counts = np.array([row[0], row[1] - row[0], row[2], row[3] - row[2]])
        return special.xlogy(counts, np.clip([treated, 1 - treated, control, 1 - control], 0, 1)).sum()


@cases("meta", "estimates", "proportions", "two_by_two")
def test_references(case):
    fit = getattr(meta, case["kind"])(case["data"], **case["options"])
    assert_agrees(fit.contributions(), case, case["data"]["study"])
    assert fit.params.get("tau", 0) == pytest.approx(case["expected"].get("tau", 0), abs=1e-6)


@cases("meta", "integrated_two_by_two")
def test_priors_on_the_risks(case):
    risk = stats.beta(*case["options"]["prior"][1:])
    fit = meta.two_by_two(case["data"], effects="common", conditional=False)
    assert_agrees(fit.contributions(prior={"control_risk": risk, "treated_risk": risk}), case, case["data"]["study"])


def test_a_study_with_no_events_has_an_integrated_curve_but_a_flat_profile():
    fit, risk = meta.two_by_two(tables((0, 10, 0, 40)), effects="common"), stats.beta(0.5, 0.5)
    assert fit.contributions().conf_int() == (-np.inf, np.inf)
    c = fit.contributions(prior={"control_risk": risk, "treated_risk": risk})
    assert c.estimate == pytest.approx(2.1, abs=0.05)
    t = np.array([0.5, 3.0, 40.0])
    assert np.diff(c.log_prior(t)) == pytest.approx(np.diff(np.log(t / np.sinh(t / 2))), abs=1e-6)


@pytest.mark.parametrize("measure", ["odds_ratio", "risk_ratio", "risk_difference"])
def test_integrated_curves_match_direct_integration(measure):
    row, control, treated = (2, 30, 7, 25), stats.beta(2, 3), stats.uniform(0, 0.6)
    link = {"odds_ratio": (special.logit, special.expit), "risk_ratio": (np.log, np.exp)}.get(measure, (np.real,) * 2)
    rate = {"odds_ratio": lambda p: p * (1 - p), "risk_ratio": lambda p: p}.get(measure, np.ones_like)

    def oracle(effect):
        p = (np.arange(20_000) + 0.5) / 20_000 * 0.6
        with np.errstate(all="ignore"):
            base = link[1](link[0](p) - effect)
            prior = np.nan_to_num(control.pdf(base) * rate(base))
            return np.log(np.nansum(prior * stats.binom.pmf(2, 30, p) * stats.binom.pmf(7, 25, base)) / prior.sum())

    fit = meta.two_by_two(tables(row), effects="common", measure=measure)
    at = [-0.5, -0.1, 0.2]
    curve = fit.contributions(prior={"control_risk": control, "treated_risk": treated}).at(at).iloc[0]
    assert np.diff(curve) == pytest.approx(np.diff([oracle(each) for each in at]), abs=1e-6)


def test_priors_on_the_risks_that_cannot_be_used():
    prior = {"control_risk": stats.beta(0.5, 0.5), "treated_risk": stats.beta(0.5, 0.5)}
    data = tables((1, 10, 3, 10), (9, 20, 4, 20))
    with pytest.raises(ValueError, match="effects='common'"):
        meta.two_by_two(data, effects="random").contributions(prior=prior)
    with pytest.raises(ValueError, match="infinite density"):
        meta.two_by_two(data, effects="common", measure="RD").contributions(prior=prior)
    with pytest.raises(ValueError, match="within 0 and 1"):
        meta.two_by_two(data, effects="common").contributions(prior={"control_risk": stats.norm()})


@pytest.mark.parametrize("measure", ["risk_ratio", "risk_difference"])
def test_risk_measures_match_a_direct_search(measure):
    rows = [
        (0, 20, 3, 25),
        (4, 30, 0, 30),
        (0, 15, 0, 40),
        (12, 12, 9, 11),
        (5, 9, 8, 8),
        (7, 7, 6, 6),
        (6, 50, 11, 48),
    ]

    def profile(row, effect):
        if measure == "risk_ratio":
            return highest(lambda p: two_binomials(row, p * np.exp(effect), p), 0, min(1, np.exp(-effect)), 11)
        return highest(lambda p: two_binomials(row, p + effect, p), max(0, -effect), min(1, 1 - effect), 11)

    at = [-0.4, -0.03, 0.0, 0.02, 0.5]
    curves = meta.two_by_two(tables(*rows), effects="common", measure=measure).contributions().at(at)
    expected = [[profile(row, effect) for effect in at] for row in rows]
    assert np.diff(curves) == pytest.approx(np.diff(expected), abs=1e-6)


def test_a_risk_difference_can_peak_on_the_corner_of_double_zero_studies():
    rows = [(0, 100, 0, 100), (1, 50, 0, 50), (0, 80, 0, 80), (2, 90, 1, 90)]
    c = meta.two_by_two(tables(*rows), effects="common", measure="risk_difference").contributions()
    assert abs(c.estimate) < 1e-15
    for end in c.conf_int():
        low, high = max(0, -end), 0.2
        drops = [
            highest(lambda p, row=row, end=end: two_binomials(row, p + end, p), low, high)
            - two_binomials(row, *[(row[0] + row[2]) / (row[1] + row[3])] * 2)
            for row in rows
        ]
        assert sum(drops) == pytest.approx(-DROP, abs=1e-6)


@pytest.mark.parametrize(("mean", "tau"), [(-3, 0.01), (-3, 1), (-20, 10), (2, 200)])
def test_the_random_effect_is_integrated_for_empty_cells_and_any_tau(mean, tau):
    data = {"events": [0, 1, 400, 30], "total": [50, 8, 1000, 30]}
    likelihood = meta.proportions(data, effects="random").source.likelihood
    x = np.linspace(-45, 45, 90_001) if tau > 0.5 else np.linspace(-3.3, -2.5, 8001)
    expected = []
    for events, total in zip(*data.values(), strict=True):
        logs = (
            events * special.log_expit(x) + (total - events) * special.log_expit(-x) + stats.norm.logpdf(x, mean, tau)
        )
        tails = (events == 0) * stats.norm.cdf(-45, mean, tau) + (events == total) * stats.norm.sf(45, mean, tau)
        inner = logs.max() + np.log(integrate.simpson(np.exp(logs - logs.max()), x=x))
        expected.append(np.logaddexp(inner, np.log(tails)) if tails else inner)
    assert likelihood.terms(np.array([[mean, tau]], float))[0] == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("options", [{}, {"conditional": False}, {"measure": "rr"}, {"measure": "rd"}], ids=str)
@pytest.mark.parametrize("tau", [0.002, 0.3])
def test_derivatives_match_differences(options, tau):
    data = tables((0, 20, 3, 25), (0, 15, 0, 40), (60, 500, 110, 480), (9, 9, 5, 8))
    likelihood = meta.two_by_two(data, effects="random", **options).source.likelihood
    theta, step = np.array([-0.05, tau]), 1e-5
    around = likelihood.derivatives(theta + step * np.r_[np.eye(2), -np.eye(2)], np.eye(2), 2)
    _, gradient, hessian = likelihood.derivatives(theta[None], np.eye(2), 2)
    assert gradient[0] == pytest.approx((around.value[:2] - around.value[2:]) / (2 * step), rel=1e-5, abs=1e-4)
    assert hessian[0] == pytest.approx((around.gradient[:2] - around.gradient[2:]) / (2 * step), rel=1e-4, abs=1e-3)


def test_large_tables_are_summed_exactly():
    row, at = (5200, 40_000, 6100, 41_000), [-0.3, -0.15, 0.1]
    k = np.arange(11_301)
    weights = stats.hypergeom.logpmf(k, 81_000, 11_300, 40_000)
    expected = [5200 * each - special.logsumexp(weights + k * each) for each in at]
    curve = meta.two_by_two(tables(row), effects="common").contributions().at(at).iloc[0]
    assert np.diff(curve) == pytest.approx(np.diff(expected), abs=1e-7)


@given(st.integers(0, 10**6))
@pytest.mark.slow
def test_the_profile_is_the_best_over_every_tau(seed):
    rng = np.random.default_rng(seed)
    se = np.exp(rng.normal(-1, 1.2, rng.integers(2, 7)))
    y = rng.standard_t(2, len(se)) * np.hypot(se, rng.choice([0, 0.4]))
    c = meta.estimates({"estimate": y, "se": se}, effects="random").contributions()
    variances = se**2 + np.r_[0, np.geomspace(1e-4, 1e4, 6000)][:, None] ** 2

    def profile(mean):
        return -(np.log(variances) + (y - mean) ** 2 / variances).sum(axis=1).min() / 2

    at = np.r_[c.grid[::10], y]
    assert c.at(at).sum().to_numpy() == pytest.approx([profile(each) - profile(c.estimate) for each in at], abs=1e-4)
    assert max(map(profile, at)) <= profile(c.estimate) + 1e-4


def test_tau_is_a_focus_whose_interval_can_reach_zero():
    data = DATA["lidocaine_log_or_random_tau_zero"]
    c = meta.estimates(data, effects="random").contributions("tau")

    def profile(tau):
        spread = np.hypot(data["se"], tau)
        return stats.norm.logpdf(data["estimate"], np.average(data["estimate"], weights=spread**-2), spread).sum()

    assert (c.estimate, c.conf_int(rule="chi2").lower, c.conf_int().reasons) == (0, 0, ("boundary", "crossed"))
    assert profile(0) - profile(c.conf_int(rule="chi2").upper) == pytest.approx(DROP)


def test_random_effects_when_every_study_has_an_empty_cell():
    c = meta.proportions({"events": [0] * 5, "total": [10, 20, 15, 30, 25]}, effects="random").contributions()
    z = np.linspace(-8, 8, 4001)

    def loglik(tau):
        risks = special.expit(special.logit(c.conf_int(rule="chi2").upper) + tau * z)
        return sum(np.log(np.average((1 - risks) ** n, weights=stats.norm.pdf(z))) for n in (10, 20, 15, 30, 25))

    assert (c.estimate, c.conf_int().lower, highest(loglik, 0, 20)) == pytest.approx((0, 0, -DROP), abs=1e-6)
    # At an infinite tau each study has the likelihood 1/2, whatever the mean.
    assert c.at([0.5, 0.99]).to_numpy() == pytest.approx(np.full((5, 2), -np.log(2)))
    assert tuple(c.conf_int(0.001)) == (0, 1)
    with pytest.raises(ValueError, match="cannot tell tau from infinity"):
        meta.two_by_two(tables((1, 100, 0, 100), (0, 80, 1, 90), (1, 50, 0, 50)), effects="random")


def test_risk_differences_on_several_corners():
    rows = (3, 40, 9, 42), (0, 25, 2, 25), (0, 10, 0, 40), (4, 90, 17, 88), (0, 200, 0, 210), (0, 100, 0, 90)
    data = tables(*rows).assign(dose=[2, 3, 1, 4, 2.5, 3])
    c = meta.two_by_two(data, effects="common", measure="rd").contributions()
    own = sum(two_binomials(row, row[0] / row[1], row[2] / row[3]) for row in rows)
    assert c.estimate == pytest.approx(0, abs=1e-9)
    shared = sum(two_binomials(row, *[(row[0] + row[2]) / (row[1] + row[3])] * 2) for row in rows)
    assert c.heterogeneity(n_sims=0).statistic == pytest.approx(2 * (own - shared), abs=1e-4)

    fit = meta.two_by_two(data, effects="common", measure="rd", moderators="dose")
    alone = meta.two_by_two(data, effects="common", measure="rd").source.likelihood.studies

    @np.errstate(all="ignore")
    def profile(slope):
        return highest(
            lambda a: alone.common(a + slope * data["dose"].to_numpy(), np.arange(6))[0].value.sum(), -0.3, 0.3
        )

    for end in fit.contributions().conf_int():
        assert profile(fit.params["dose"]) - profile(end) == pytest.approx(DROP, abs=1e-4)


def test_moderators():
    data = BCG.assign(Latitude=LATITUDE)
    common = meta.estimates(data, effects="common", moderators="~ latitude")
    wls = smf.wls("estimate ~ Latitude", data, weights=data["se"] ** -2).fit(cov_type="fixed scale")
    assert common.contributions().conf_int() == pytest.approx(tuple(wls.conf_int().loc["Latitude"]))
    # metafor::rma(yi, vi, mods = ~ ablat, method = "ML") on the same trials.
    random = meta.estimates(data, effects="random", moderators=["Latitude"])
    assert random.params.to_numpy() == pytest.approx([0.2821, -0.0295, 0.0344**0.5], abs=3e-4)


def test_moderators_of_tables_match_a_logistic_regression():
    data = DATA["bcg_common_unconditional"].assign(latitude=LATITUDE)
    events, totals = (data[[f"treated_{each}", f"control_{each}"]].to_numpy().T.ravel() for each in ("events", "total"))
    treated = np.repeat([1, 0], 13)
    design = np.c_[treated, treated * np.tile(LATITUDE, 2), np.tile(np.eye(13), (2, 1))]
    glm = sm.GLM(np.c_[events, totals - events], design, family=sm.families.Binomial()).fit()
    fit = meta.two_by_two(data, effects="common", conditional=False, moderators="latitude")
    assert np.r_[fit.params, fit.bse, fit.llf] == pytest.approx(np.r_[glm.params[:2], glm.bse[:2], glm.llf], rel=1e-6)


def test_estimated_curves_hold_each_control_risk():
    rows = [(3, 40, 9, 42), (5, 20, 6, 30)]
    c = meta.two_by_two(tables(*rows), effects="common", conditional=False).contributions(method="estimated")
    for row, value in zip(rows, c.at(0.0).iloc[:, 0], strict=True):

        def loglik(logit, effect, row=row):
            return two_binomials(row, special.expit(logit + effect), special.expit(logit))

        logit = optimize.minimize_scalar(lambda x, f=loglik: -f(x, c.estimate), tol=1e-12).x
        assert value == pytest.approx(loglik(logit, 0) - loglik(logit, c.estimate), abs=1e-6)


def test_double_zero_studies_stay_listed_and_each_study_is_shown_alone():
    fit = meta.two_by_two(CATHETER, effects="common")
    empty = (CATHETER["treated_events"] + CATHETER["control_events"] == 0).to_numpy()
    assert empty.any()
    assert (fit.contributions().curves[empty] == 0).all(axis=None)
    alone = fit.studies(alpha=0.05)
    assert alone[empty].iloc[0].tolist() == pytest.approx([np.nan, -np.inf, np.inf], nan_ok=True)
    for (a, n, b, m), (peak, *ends) in zip(CATHETER[CELLS].to_numpy()[:4], alone.to_numpy(), strict=False):
        assert peak == pytest.approx(
            np.log(stats.contingency.odds_ratio([[a, n - a], [b, m - b]]).statistic or 1) if a else -np.inf
        )
        top = stats.nchypergeom_fisher.logpmf(a, n + m, n, a + b, np.exp(peak)) if a else 0
        assert stats.nchypergeom_fisher.logpmf(a, n + m, n, a + b, np.exp(ends[1])) == pytest.approx(top - DROP)


def test_the_shift_of_a_study_that_holds_tau_up_is_that_of_a_refit():
    y, se = np.array([0.13, 0.57, 0.68, 0.26, 0.16, 0.17, 0.1]), np.array([0.09, 0.09, 0.35, 0.27, 0.15, 0.32, 0.16])

    def mean(y, se):
        spreads = np.hypot(se, np.linspace(0, 1, 20_001)[:, None])
        means = np.average(np.broadcast_to(y, spreads.shape), weights=spreads**-2, axis=1)
        return means[stats.norm.logpdf(y, means[:, None], spreads).sum(axis=1).argmax()]

    units = meta.estimates({"estimate": y, "se": se}, effects="random").contributions().units
    assert units["shift"].iat[1] == pytest.approx(mean(np.delete(y, 1), np.delete(se, 1)) - mean(y, se), abs=1e-4)


def test_dropping_a_study_equals_a_fresh_fit():
    c = meta.two_by_two(CATHETER[:8], effects="random").contributions()
    fresh = meta.two_by_two(CATHETER[1:8], effects="random").contributions()
    dropped = pickle.loads(pickle.dumps(c)).drop(CATHETER["study"][0])
    assert (dropped.estimate, *dropped.conf_int()) == pytest.approx((fresh.estimate, *fresh.conf_int()))


def test_heterogeneity_of_estimates_is_cochrans_q():
    weights = BCG["se"] ** -2
    q = weights @ (BCG["estimate"] - np.average(BCG["estimate"], weights=weights)) ** 2
    assert meta.estimates(BCG, effects="common").contributions().heterogeneity().statistic == pytest.approx(q)


@pytest.mark.parametrize("options", [{}, {"conditional": False}, {"measure": "rr"}, {"measure": "rd"}], ids=str)
def test_simulated_studies_have_the_effect_that_was_asked_for(options):
    data = tables(*[(30, 100, 40, 100)] * 300, (0, 5, 0, 5))
    likelihood = meta.two_by_two(data, effects="common", **options).source.likelihood
    new = likelihood.simulate(np.array([-0.25]), np.random.default_rng(1))
    _, slope, bend = (each.item() for each in new.derivatives(np.array([[-0.25]]), np.eye(1), 2))
    assert abs(slope) / np.sqrt(-bend) < 3
    assert new.studies.treated.std() > 2


@pytest.mark.parametrize("table", [(2, 6, 1, 9), (30, 100, 40, 120)])
def test_drawn_tables_follow_fishers_noncentral_distribution(table):
    studies = meta.two_by_two(tables(table, (9, 20, 3, 25)), effects="common").source.likelihood.studies
    drawn = studies.take(np.arange(4000) % 2).draw(np.full(4000, 0.7), None, np.random.default_rng(0)).treated[::2]
    exact = stats.nchypergeom_fisher(table[1] + table[3], table[1], table[0] + table[2], np.exp(0.7))
    counts = np.arange(table[1] + 1)
    assert np.abs((drawn[:, None] <= counts).mean(axis=0) - exact.cdf(counts)).max() < 0.035


def test_selective_reporting_multiplies_each_likelihood():
    fit = meta.estimates(BCG.assign(Year=range(13)), effects="common")

    def chance(summary, params):
        return special.expit((params["effect"] - summary["estimate"]) * 2 + summary["year"] / 10)

    def loglik(effect):
        selection = special.log_expit((effect - BCG["estimate"]) * 2 + np.arange(13) / 10)
        return (stats.norm.logpdf(BCG["estimate"], effect, BCG["se"]) + selection).to_numpy()

    c = fit.with_reporting(chance).contributions()
    assert c.estimate == pytest.approx(optimize.minimize_scalar(lambda x: -loglik(x).sum(), (-1, 0), tol=1e-10).x)
    assert c.at(0.0).iloc[:, 0].to_numpy() == pytest.approx(loglik(0) - loglik(c.estimate))
    assert c.units["pull"].sum() == pytest.approx(0, abs=1e-5)
    table = fit.sensitivity({"tilted": chance, "by the data alone": lambda summary, params: 0.3})
    assert table["estimate"].tolist() == pytest.approx([fit.params["effect"], c.estimate, fit.params["effect"]])
    pooled = [line for line in fit.plot_sensitivity(chance).lines if line.get_linewidth() > 2]
    peaks = [line.get_xdata()[np.argmax(line.get_ydata())] for line in pooled]
    assert peaks == pytest.approx(table["estimate"][:2].tolist(), abs=0.002)
    with pytest.raises(ValueError, match="between 0 and 1"):
        fit.with_reporting(lambda summary, params: 2.0)
