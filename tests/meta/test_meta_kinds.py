"""Rates, correlations, standardised differences and confidence limits, against densities from elsewhere."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

from unitlik import meta
from unitlik.models.studies.standardised import Correlations, StandardisedDifferences

# Simulated.
RATES = pd.DataFrame(
    [[7, 1344.5, 11, 1988], [0, 1600, 5, 1461], [3, 12012, 14, 10962], [0, 90, 0, 80], [9, 700, 2, 650]],
    columns=["treated_events", "treated_time", "control_events", "control_time"],
)
PAIRS = pd.DataFrame({"r": [0.93, -0.2, 0.45, 0.1, 0.61], "n": [5, 12, 30, 140, 44]})
ARMS = pd.DataFrame(
    [[4, 12.9, 2.4, 3, 7.2, 2.1], [40, 55, 11, 38, 49, 13], [15, 0.3, 1, 18, 0.9, 1.2], [90, 7, 3, 60, 6.8, 3.3]],
    columns=[f"{arm}_{each}" for arm in ("treated", "control") for each in ("n", "mean", "sd")],
)
SIZES = ARMS[["treated_n", "control_n"]].to_numpy().T
T = stats.ttest_ind_from_stats(*ARMS.to_numpy().T[[1, 2, 0, 4, 5, 3]]).statistic
ROOT = (1 / SIZES).sum(axis=0) ** -0.5
quick = settings(max_examples=40, derandomize=True, deadline=None)


def hotelling(r, n, z):
    """The density of r in Hotelling's (1953) hypergeometric form."""
    rho = np.tanh(z)
    front = (n - 2) / np.sqrt(2 * np.pi) * np.exp(special.gammaln(n - 1) - special.gammaln(n - 0.5))
    powers = np.cosh(z) ** (1.0 - n) * (1 - r**2) ** ((n - 4) / 2) * (1 - rho * r) ** (1.5 - n)
    return front * powers * special.hyp2f1(0.5, 0.5, n - 0.5, (1 + rho * r) / 2)


DENSITIES = {
    "rate": (
        meta.rates,
        RATES.iloc[:, :2].set_axis(["events", "time"], axis=1),
        lambda x: stats.poisson.pmf(RATES.treated_events, RATES.treated_time * np.exp(x)),
    ),
    "rate ratio": (
        meta.rates,
        RATES,
        lambda x: stats.binom.pmf(
            RATES.treated_events,
            RATES.treated_events + RATES.control_events,
            1 / (1 + RATES.control_time / RATES.treated_time / np.exp(x)),
        ),
    ),
    "correlation": (meta.correlations, PAIRS, lambda z: hotelling(*PAIRS.to_numpy().T, z)),
    "difference": (
        meta.standardised_differences,
        ARMS,
        lambda x: stats.nct.pdf(T, SIZES.sum(axis=0) - 2, x * ROOT) * ROOT,
    ),
}


@pytest.mark.parametrize("kind", DENSITIES)
def test_the_likelihood_is_the_density(kind):
    entry, data, density = DENSITIES[kind]
    fit = entry(data, effects="common")
    effect = fit.params["effect"]
    assert fit.llf == pytest.approx(np.log(density(effect)).sum(), abs=1e-6)
    values = effect + np.array([-0.4, 0.3])
    expected = np.log([density(each) / density(effect) for each in values]).T
    np.testing.assert_allclose(fit.contributions("effect").at(values), expected, atol=1e-6)


@pytest.mark.parametrize("kind", DENSITIES)
def test_a_random_effect_averages_the_density(kind):
    entry, data, density = DENSITIES[kind]
    fit = entry(data, effects="random")
    z = np.linspace(-6, 6, 241)

    def loglik(mean, tau):
        return np.log(
            integrate.trapezoid([density(mean + tau * each) * stats.norm.pdf(each) for each in z], z, axis=0)
        ).sum()

    assert fit.params["tau"] > 0.1 and fit.llf == pytest.approx(loglik(*fit.params), abs=1e-6)
    assert loglik(*fit.params + 0.02) < fit.llf > loglik(*fit.params - 0.02)


def check_derivatives(studies, effect):
    step = 1e-4
    value, (slope,), ((curvature,),) = studies.jet(effect + step * np.array([-1, 0, 1]), None, np.zeros(3, int))
    assert slope[1] == pytest.approx((value[2] - value[0]) / (2 * step), rel=1e-5, abs=1e-5)
    assert curvature[1] == pytest.approx((slope[2] - slope[0]) / (2 * step), rel=1e-5, abs=1e-6) and curvature[1] < 1e-6
    return value[1] + studies.constant


@quick
@given(st.floats(-0.99, 0.99), st.integers(4, 90), st.floats(-3, 3))
def test_any_correlation(r, n, z):
    found = check_derivatives(Correlations(np.array([r]), np.array([float(n)])), z)
    assert found == pytest.approx(np.log(hotelling(r, n, z)), abs=1e-6)


@quick
@given(st.floats(-4, 4), st.integers(2, 60), st.integers(2, 5000), st.floats(-4, 4))
def test_any_standardised_difference(d, first, second, z):
    root, df = (1 / first + 1 / second) ** -0.5, first + second - 2
    effect = d + z / root
    found = check_derivatives(StandardisedDifferences(*np.array([[d], [first], [second]], float)), effect)
    spread = np.sqrt(stats.chi2.ppf(1e-14, df) / df), np.sqrt(stats.chi2.isf(1e-14, df) / df)
    s = np.linspace(*spread, 20001)  # the sample's sd, over the true one
    density = stats.norm.pdf(d * s, effect, 1 / root) * s * stats.chi.pdf(s, df, scale=df**-0.5)
    assert found == pytest.approx(np.log(integrate.simpson(density, x=s)), abs=1e-6)


def test_a_common_rate_ratio_is_poisson_regression():
    some = RATES.drop(3)
    events, times = (some.filter(like=name).to_numpy().ravel() for name in ("events", "time"))
    design = np.c_[np.tile([1, 0], 4), np.eye(4).repeat(2, axis=0)]
    expected = sm.GLM(events, design, sm.families.Poisson(), exposure=times).fit()
    fit = meta.rates(RATES, effects="common")
    assert (fit.params["effect"], fit.bse["effect"]) == pytest.approx((expected.params[0], expected.bse[0]))
    assert fit.contributions().estimate == pytest.approx(np.exp(expected.params[0]))


def test_a_rate_is_not_tested_against_1():
    assert "against a value" not in str(meta.rates(DENSITIES["rate"][1], effects="common").contributions().summary())


@pytest.mark.parametrize("kind", ["correlation", "difference"])
def test_drawn_estimates_follow_the_density(kind):
    entry, data, _ = DENSITIES[kind]
    studies = entry(data, effects="common").source.likelihood.studies.take(np.zeros(3000, int))
    drawn = studies.draw(np.full(3000, 0.8), None, np.random.default_rng(0))
    if kind == "difference":
        assert stats.kstest(drawn.d * ROOT[0], stats.nct(5, 0.8 * ROOT[0]).cdf).pvalue > 0.01
    else:
        r = np.linspace(-1, 1, 4001)
        shares = integrate.cumulative_trapezoid(hotelling(r, 5, 0.8), r, initial=0)
        assert stats.kstest(drawn.r, lambda x: np.interp(x, r, shares)).pvalue > 0.01


def test_every_form_of_a_standardised_difference_agrees():
    expected, df = meta.standardised_differences(ARMS, effects="random").params, SIZES.sum(axis=0) - 2
    unbiased = np.exp(special.gammaln(df / 2) - special.gammaln((df - 1) / 2)) / np.sqrt(df / 2)
    halves = [
        ARMS.filter(like=arm).set_axis(["n", "mean", "sd"], axis=1).assign(arm=arm) for arm in ("control", "treated")
    ]
    sizes = ARMS.filter(like="_n")
    for data in (
        sizes.assign(d=T / ROOT),
        sizes.assign(**{"Hedges' g": T / ROOT * unbiased}),
        pd.concat(halves).rename_axis("study").reset_index(),
    ):
        pd.testing.assert_series_equal(meta.standardised_differences(data, effects="random").params, expected)


def test_a_partial_correlation_loses_an_observation_for_each_covariate():
    t = PAIRS.r * np.sqrt((PAIRS.n - 2) / (1 - PAIRS.r**2))
    fit = meta.correlations({"t": t, "n": PAIRS.n + 2, "p": [3] * 5}, effects="common", t="t", predictors="p")
    assert fit.params["effect"] == pytest.approx(meta.correlations(PAIRS, effects="common").params["effect"])
    assert fit.contributions().estimate == pytest.approx(np.tanh(fit.params["effect"]))


LOGS, ERRORS = np.array([-0.9, 0.3, -0.2, -1.4]), np.array([0.3, 0.2, 0.1, 0.5])
MEAN = np.average(LOGS, weights=ERRORS**-2)


def limits(level=0.95):
    return pd.DataFrame(np.c_[LOGS, *stats.norm.interval(level, LOGS, ERRORS)], columns=["estimate", "lower", "upper"])


@pytest.mark.parametrize(
    ("data", "options", "estimate"),
    [
        (limits(), {}, MEAN),
        (limits(0.9), {"level": 0.9}, MEAN),
        (limits(0.9).set_axis(["Effect", "90% CI lower", "90% CI upper"], axis=1), {}, MEAN),
        (limits().assign(se=[0.3, np.nan, np.nan, 0.5], lower=lambda d: d.lower.mask(d.index == 0)), {}, MEAN),
        (np.exp(limits()), {"ratio": True}, np.exp(MEAN)),
        (np.exp(limits()).set_axis(["HR", "LCL", "UCL"], axis=1), {}, np.exp(MEAN)),
        ({"log[Hazard Ratio]": LOGS, "SE": ERRORS}, {}, np.exp(MEAN)),
        ({"HR": np.exp(LOGS), "SE": ERRORS}, {"ratio": True, "se": "SE"}, np.exp(MEAN)),
        ({"O-E": LOGS / ERRORS**2, "Variance": ERRORS**-2}, {}, np.exp(MEAN)),
    ],
)
def test_confidence_limits(data, options, estimate):
    fit = meta.estimates(data, effects="common", **options)
    assert (fit.contributions().estimate, fit.bse["effect"]) == pytest.approx((estimate, np.sum(ERRORS**-2) ** -0.5))


@pytest.mark.parametrize(
    ("entry", "data", "options", "message"),
    [
        (meta.estimates, np.exp(limits()).round(2), {}, "ratio=True"),
        (meta.estimates, limits(), {"ratio": True}, "above 0 for a ratio"),
        (meta.estimates, limits().assign(estimate=np.exp(LOGS)), {}, "outside its limits"),
        (meta.estimates, limits().rename(columns={"lower": "upper", "upper": "lower"}), {}, "below the upper"),
        (meta.estimates, {"OR": np.exp(LOGS), "SE": ERRORS}, {}, "need confidence limits"),
        (meta.estimates, {"OR": np.exp(LOGS), "SE": ERRORS}, {"se": "SE"}, "pass ratio=True and"),
        (meta.correlations, PAIRS.assign(r=PAIRS.r * 100), {}, "between -1 and 1"),
        (meta.correlations, PAIRS.assign(n=3), {}, "4 or more"),
        (meta.rates, RATES.assign(control_time=0), {}, "'control_time'.*above 0"),
        (meta.rates, pd.concat([RATES, RATES.sum().to_frame().T], ignore_index=True), {}, "total of all"),
        (meta.standardised_differences, ARMS.assign(treated_sd=0, control_sd=0), {}, "no spread"),
        (meta.standardised_differences, ARMS.drop(columns="control_sd"), {}, "no column 'control_sd'"),
    ],
)
def test_refusals(entry, data, options, message):
    with pytest.raises(ValueError, match=message):
        entry(data, effects="common", **options)


def test_a_lopsided_interval_is_a_likely_slip():
    with pytest.warns(UserWarning, match="estimate of study 1 is far from the middle"):
        meta.estimates(limits().assign(upper=lambda d: d.upper.mask(d.index == 1, 6.9)), effects="common")
