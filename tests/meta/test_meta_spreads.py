"""Arms with a spread each, and intervals that allow for estimated spreads, against brute force and Welch."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import DROP
from scipy import optimize, special, stats

from unitlik import meta


def table(**columns):
    size = max(map(np.size, columns.values()))
    return pd.DataFrame({"study": np.arange(size) // 2, "arm": ["control", "treated"] * (size // 2), **columns})


def arm_profile(n, mean, sd, centre):
    return -n / 2 * np.log((n - 1) * sd**2 + n * (mean - centre) ** 2)


@settings(max_examples=12)
@given(st.integers(0, 10_000))
def test_either_arm_may_take_the_strain(seed):
    rng = np.random.default_rng(seed)
    n, sd, at = rng.choice([2, 3, 5, 12, 60], 2), np.exp(rng.normal(0, 1, 2)), np.r_[0, rng.normal(0, 4, 12)]
    curve = meta.summaries(table(n=n, mean=[0, 0], sd=sd), effects="common").contributions().at(at).to_numpy()[0]
    level = -at * np.linspace(0, 1, 20_001)[:, None]
    expected = (arm_profile(n[0], 0, sd[0], level) + arm_profile(n[1], 0, sd[1], level + at)).max(axis=0)
    assert curve == pytest.approx(expected - expected[0], abs=1e-3)


@pytest.mark.parametrize("sd", [(0.4, 1.5), (1.5, 0.4)])
@pytest.mark.parametrize("n", [(4, 9), (9, 4)])
def test_random_effects_match_a_grid(n, sd):
    likelihood = meta.summaries(table(n=n * 2, mean=[0, 0, 0, 1], sd=sd * 2), effects="random").source.likelihood
    points = np.array([(0.3, 0), (0.5, 0.4), (3, 0.1), (6, 0.7), (6, 1.5), (6, 3), (-20, 2), (-20, 6)])
    control, treated = np.geomspace(0.1, 60, 900)[:, None], np.geomspace(0.1, 60, 900)
    of_sds = sum(
        stats.chi.logpdf(sd[k], n[k] - 1, scale=sigma / np.sqrt(n[k] - 1)) for k, sigma in enumerate([control, treated])
    )
    # The control arm's centre is maximised, and the term is adjusted for that by the arms' own variances.
    expected, (of_control, of_treated) = [], np.square(sd) * (np.array(n) - 1) / np.square(n)
    for mean, tau in points:
        first, second = control**2 / n[0], tau**2 + treated**2 / n[1]
        expected.append((of_sds - np.log(2 * np.pi * np.sqrt(first * second)) - mean**2 / (first + second) / 2).max())
        expected[-1] += (np.log1p(tau**2 / of_treated) - np.log1p(tau**2 / (of_treated + of_control))) / 2
    assert likelihood.terms(points)[:, 0] == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize(
    ("family", "scale", "law"),
    [
        ("normal", "log", lambda mean, s: (stats.norm, mean, s)),
        ("lognormal", "log", lambda mean, s: (stats.lognorm, s / 4, 0, mean * np.exp(-(s**2) / 32))),
        ("lognormal", "raw", lambda mean, s: (stats.lognorm, s / 4, 0, mean * np.exp(-(s**2) / 32))),
        ("weibull", "log", lambda mean, s: (stats.weibull_min, s, 0, mean / special.gamma(1 + 1 / s))),
        ("gumbel_r", "raw", lambda mean, s: (stats.gumbel_r, mean - np.euler_gamma * s, s)),
    ],
)
def test_skewed_arms_are_compared_by_their_means(family, scale, law):
    reported = np.array([[2.2, 4.0, 6.3], [1.0, 4.4, 13.0]])
    rows = table(n=11, **dict(zip(["min", "median", "max"], reported.T, strict=True)))
    fit = meta.summaries(rows, effects="common", family=family, scale=scale)
    assert "of means" in fit.source.description or "in means" in fit.source.description

    def arm(values, mean, s):
        distribution, *arguments = law(mean, np.exp(s))
        gaps = np.diff(distribution.cdf(values, *arguments))
        return distribution.logpdf(values, *arguments).sum() + 4 * np.log(gaps + 1e-300).sum()

    def profile(effect):
        def loss(x):
            treated = x[0] * np.exp(effect) if scale == "log" else x[0] + effect
            return -arm(reported[0], x[0], x[1]) - arm(reported[1], treated, x[2])

        return -optimize.minimize(loss, [4, 0.5, 1], method="SLSQP", bounds=[(3, 7), (-1, 2), (0, 2)], tol=1e-11).fun

    c = fit.contributions()
    assert [profile(c.estimate) - profile(end) for end in c.support(DROP)] == pytest.approx([DROP] * 2, abs=1e-4)


def test_a_family_with_no_mean_compares_medians():
    rows = table(n=21, q1=[2, 1], median=[3, 3], q3=[4.5, 9])
    fit = meta.summaries(rows, effects="common", family="loglogistic")
    assert "ratios of medians" in fit.source.description
    assert fit.params["effect"] == pytest.approx(0, abs=1e-4)  # each arm's logs are symmetric about log 3


def test_one_study_gets_students_interval_or_nearly_welchs():
    rng = np.random.default_rng(0)
    control, treated = rng.normal(0, 3, 6), rng.normal(1, 1, 14)
    rows = table(n=[6, 14], mean=[control.mean(), treated.mean()], sd=[control.std(ddof=1), treated.std(ddof=1)])
    for spread, tolerance in [("shared", 1e-6), ("separate", 0.08)]:
        fit = meta.summaries(rows, effects="common", spread=spread)
        expected = stats.ttest_ind(treated, control, equal_var=spread == "shared").confidence_interval()
        assert tuple(fit.contributions().conf_int()) == pytest.approx(tuple(expected), abs=tolerance)
        assert tuple(fit.studies(0.05).iloc[0, 1:]) == pytest.approx(tuple(expected), abs=tolerance)
    alone = meta.summaries(rows.drop(columns="arm")[:1], effects="common").contributions()
    assert tuple(alone.conf_int()) == pytest.approx(tuple(stats.ttest_1samp(control, 0).confidence_interval()))


def test_many_small_studies_get_the_variance_that_the_estimate_has():
    """Normal samples of n with unknown variances give n / (n - 2) times the variance that the curvature says."""
    rng = np.random.default_rng(0)
    rows = {"n": 5, "mean": rng.normal(size=400) / 5**0.5, "sd": np.sqrt(rng.chisquare(4, 400) / 4)}
    c = meta.summaries(rows, effects="common").contributions()
    assert (np.ptp(tuple(c.conf_int())) / np.ptp(tuple(c.support(DROP)))) ** 2 == pytest.approx(5 / 3, rel=0.02)


def test_only_a_study_that_must_shares_its_spread():
    rows = table(n=[12, 9, 25, 75], mean=[1, 2.1, 1.4, 2], sd=[np.nan, 1.2, 3, 1])
    fit, at = meta.summaries(rows, effects="common"), [0, 1, 4]
    first = meta.summaries(rows[:2], effects="common", spread="shared").contributions().at(at)
    second = meta.summaries(rows[2:], effects="common").contributions().at(at)
    assert np.diff(fit.contributions().at(at)) == pytest.approx(np.diff(np.r_[first, second]), abs=1e-6)
    assert "0 (control)" in " ".join(fit.source.notes)


def test_an_sd_of_0():
    rows = table(n=[100, 10], mean=[1, 2.1], sd=[0, 1.2])
    pooled = stats.ttest_ind_from_stats(2.1, 1.2, 10, 1, 0, 100).pvalue
    shared = meta.summaries(rows, effects="common", spread="shared").contributions()
    assert np.log(shared.test(0).pvalue) == pytest.approx(np.log(pooled))
    # By default the constant arm does not make the other look precise.
    error = 1.2 * np.sqrt(1 / 10 + 1 / 100)
    interval = meta.summaries(rows, effects="common").contributions().conf_int()
    assert tuple(interval) == pytest.approx(stats.t.interval(0.95, 9, 1.1, error))
    with pytest.raises(ValueError, match="only an sd of 0"):
        meta.summaries(rows.assign(sd=0), effects="common")
    with pytest.raises(ValueError, match="all values are equal"):
        meta.summaries(rows.assign(max=5), effects="common")


@pytest.mark.parametrize("family", ["normal", "lognormal", "gamma", "poisson"])
@pytest.mark.parametrize("constant", [{"sd": 0}, {"min": 1, "max": 1}])
def test_an_arm_at_the_floor_of_its_scale_is_used(family, constant):
    other = {"mean": 2} if family == "poisson" else {"min": 1, "median": 2, "max": 4}
    rows = [{"study": "A", "arm": "control", "n": 11, "mean": 1, **constant}]
    rows.append({"study": "A", "arm": "treated", "n": 11, **other})
    fit = meta.summaries(rows, effects="common", family=family)
    assert fit.params["effect"] == pytest.approx(1.2 if family == "normal" else np.log(2), abs=0.15)


def test_an_arm_whose_counts_are_all_0():
    c = meta.summaries(table(n=10, mean=[0.9, 0], sd=[1, 0]), effects="common", family="poisson").contributions("ratio")
    assert tuple(c.conf_int()) == pytest.approx((0, np.expm1(DROP / 9)), abs=1e-6)


ARMS = table(n=[8, 9, 12, 10, 7, 8], mean=[1, 2.1, 1.4, 1.2, 0.3, 3.3], sd=[0.7, 1.9, 1, 2.2, 0.6, 1.4])
COUNTS = {"treated_events": [3, 0, 0, 12], "treated_total": 40, "control_events": [9, 2, 0, 5], "control_total": 42}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entry", "data", "effects"),
    [(meta.summaries, ARMS, "common"), (meta.two_by_two, COUNTS, "common"), (meta.two_by_two, COUNTS, "random")],
)
def test_a_chance_of_reporting_that_is_always_1_changes_nothing(entry, data, effects):
    fit = entry(data, effects=effects)
    plain, wrapped = fit.contributions(), fit.with_reporting(lambda summary, params: 1.0).contributions()
    assert tuple(wrapped.conf_int()) == pytest.approx(tuple(plain.conf_int()), abs=1e-5)
    # A curve that rises for ever is followed further where the likelihood is known to be concave.
    local = ["pull", "information", "shift"]
    pd.testing.assert_frame_equal(wrapped.units[local], plain.units[local], atol=1e-4)


@pytest.mark.parametrize("spread", ["separate", "shared"])
def test_large_studies_give_the_tau_of_their_estimates(spread):
    differences, n = np.array([-0.5, 0.1, 0.4, 0.9, 1.3, 0.2]), np.array([300, 900])
    rows = table(n=np.tile(n, 6), mean=np.c_[np.zeros(6), differences].ravel(), sd=5.0)
    estimates = {"estimate": differences, "se": np.full(6, 5 * np.sqrt((1 / n).sum()))}
    fits = meta.summaries(rows, effects="random", spread=spread), meta.estimates(estimates, effects="random")
    ours, normal = ([fit.params["tau"], *fit.contributions("tau").conf_int()] for fit in fits)
    assert ours == pytest.approx(normal, abs=0.01)
