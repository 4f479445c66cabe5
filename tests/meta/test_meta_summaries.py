"""Likelihoods of reported summaries, against references, direct integration and counting."""

import itertools

import numpy as np
import pandas as pd
import pytest
from reference import DROP, assert_agrees, cases
from scipy import integrate, optimize, special, stats

from unitlik import meta

FIVE = {"min": 1.2, "q1": 3.1, "median": 4.0, "q3": 5.6, "max": 8.3}
MIXED = pd.DataFrame(
    [
        {"study": "A", "arm": "control", "n": 20, "mean": 10.2, "sd": 2.1},
        {"study": "A", "arm": "treated", "n": 22, "mean": 12.9, "sd": 2.4},
        {"study": "B", "arm": "treated", "n": 25, "min": 5.9, "median": 9.4, "max": 14.0},
        {"study": "B", "arm": "control", "n": 17, "min": 6.3, "median": 9.9, "max": 13.1},
        {"study": "C", "arm": "control", "n": 29, "q1": 8.6, "median": 10.1, "q3": 11.3},
        {"study": "C", "arm": "treated", "n": 33, "q1": 12.0, "median": 13.5, "q3": 15.2},
    ]
)
RANKS = {"min": 0, "q1": 0.25, "median": 0.5, "q3": 0.75, "max": 1}


def arm_loglik(row, m, sigma, **options):
    """The log-density of one arm's report, as the fit uses it."""
    arms = meta.summaries([row], effects="common", **options).source.likelihood.studies.arms
    return arms.jet(np.array([m], float), np.log([sigma]), np.array([0])).value[0]


def plain_loglik(row, law):
    """The textbook density of whole-numbered order statistics, up to a constant, or that of a normal mean and sd."""
    n = row["n"]
    if not np.isnan(row.get("sd", np.nan)):
        mean, sigma = law.args
        return -n * np.log(sigma) - ((n - 1) * row["sd"] ** 2 + n * (row["mean"] - mean) ** 2) / (2 * sigma**2)
    given = [name for name in RANKS if not np.isnan(row.get(name, np.nan))]
    counts = np.diff([0, *(1 + (n - 1) * RANKS[name] for name in given), n + 1]) - 1
    edges = [0, *(law.cdf(row[name]) for name in given), 1]
    gaps = sum(special.xlogy(count, b - a) for count, (a, b) in zip(counts, itertools.pairwise(edges), strict=True))
    return sum(law.logpdf(row[name]) for name in given) + gaps


class Normal:
    """A quick stand-in for a frozen scipy normal, or lognormal."""

    def __init__(self, mean, sigma, to_scale=np.real):
        self.args, self.to_scale = (mean, sigma), to_scale

    def cdf(self, y):
        return special.ndtr((self.to_scale(y) - self.args[0]) / self.args[1])

    def logpdf(self, y):
        return -(((self.to_scale(y) - self.args[0]) / self.args[1]) ** 2) / 2 - np.log(self.args[1])


def best(function, start):
    options = {"xatol": 1e-6, "fatol": 1e-10}
    return -optimize.minimize(lambda x: -function(*x), start, method="Nelder-Mead", options=options).fun


@cases("summaries")
def test_references(case):
    fit = meta.summaries(case["data"], spread="shared", **case["options"])
    assert_agrees(fit.contributions(), case, case["data"]["study"].unique())


def test_both_modes_are_found_when_variances_are_unknown():
    data = pd.DataFrame({"n": [5, 5], "mean": [0, 10], "sd": [1.1, 1]})
    c = meta.summaries(data, effects="common").contributions()

    def profile(mean):
        return -2.5 * np.log(4 * data["sd"] ** 2 + 5 * (data["mean"] - mean) ** 2).sum()

    top = optimize.minimize_scalar(lambda x: -profile(x), (9, 10, 11), tol=1e-10)
    assert c.estimate == pytest.approx(top.x)
    assert [profile(end) + top.fun for piece in c.support(DROP).pieces for end in piece] == pytest.approx([-DROP] * 4)


@pytest.mark.parametrize(("mean", "tau"), [(1, 0.5), (6, 1.0), (6, 1.3), (6, 1.7), (6, 3), (40, 6), (40, 9)])
def test_a_study_takes_the_better_of_its_two_explanations(mean, tau):
    likelihood = meta.summaries({"n": [4, 9], "mean": [0, 1], "sd": [0.3, 1]}, effects="random").source.likelihood
    sigma = np.geomspace(0.05, 200, 40_000)
    of_sd = stats.chi.logpdf(0.3, 3, scale=sigma / np.sqrt(3))
    expected = (of_sd + stats.norm.logpdf(0, mean, np.hypot(tau, sigma / 2))).max()
    assert likelihood.terms(np.array([[mean, tau]], float))[0, 0] == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_random_effects_match_direct_integration():
    c = meta.summaries(MIXED, effects="random", spread="shared").contributions()
    z = np.linspace(-8, 8, 641)

    def study(rows, mean, tau):
        control, treated = rows.sort_values("arm").to_dict("records")

        def loglik(level, s):
            with np.errstate(all="ignore"):
                logs = plain_loglik(treated, Normal(level + mean + tau * z, np.exp(s))) - z**2 / 2
            return plain_loglik(control, Normal(level, np.exp(s))) + special.logsumexp(logs)

        def by_itself(level, effect, s):
            return plain_loglik(control, Normal(level, np.exp(s))), plain_loglik(
                treated, Normal(level + effect, np.exp(s))
            )

        # The adjustment for the control arm's centre takes each arm's curvature at the study's own peak.
        peak = optimize.minimize(lambda at: -sum(by_itself(*at)), [10, 1, 0.8], method="Nelder-Mead", tol=1e-10).x
        down, middle, up = (np.array(by_itself(peak[0] + step, *peak[1:])) for step in (-1e-3, 0, 1e-3))
        variances = 1e-6 / (2 * middle - down - up)
        return best(loglik, [10, 0.8]) + (np.log1p(tau**2 / variances[1]) - np.log1p(tau**2 / variances.sum())) / 2

    (first, second), curves = c.path["tau"].iloc[[20, 70]].items(), c.curves.iloc[:, [20, 70]]
    expected = [study(rows, *second) - study(rows, *first) for _, rows in MIXED.groupby("study")]
    assert np.diff(curves).ravel() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("scale", ["raw", "log"])
def test_families_may_differ_by_study(scale):
    c = meta.summaries(
        MIXED, effects="common", family={"b ": "lognormal"}, scale=scale, spread="shared"
    ).contributions()
    at = [0.0, 2.0 if scale == "raw" else 0.2]

    def study(name, effect):
        rows = MIXED[MIXED["study"] == name].sort_values("arm").to_dict("records")

        def loglik(level, s):
            means, sigma = [level, level + effect if scale == "raw" else level * np.exp(effect)], np.exp(s)
            laws = [Normal(np.log(m) - sigma**2 / 2, sigma, np.log) if name == "B" else Normal(m, sigma) for m in means]
            return sum(map(plain_loglik, rows, laws))

        return best(loglik, [10, -1.4 if name == "B" else 0.8])

    expected = [study(name, at[1]) - study(name, at[0]) for name in "ABC"]
    assert np.diff(c.at(at)).ravel() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("family", "law"),
    [
        (stats.t(4), lambda m, s: stats.t(4, m, np.exp(s))),
        ("gamma", lambda m, s: stats.gamma(np.exp(s), scale=np.exp(m) / special.gammaincinv(np.exp(s), 0.5))),
        (stats.expon, lambda m, s: stats.expon(scale=np.exp(m) / np.log(2))),
    ],
    ids=["t", "gamma", "exponential"],
)
def test_scipy_families(family, law):
    row, at = {"n": 21, **FIVE}, [1.2, 1.7]
    curve = meta.summaries([row], effects="common", family=family).contributions().at(at)
    tops = [
        optimize.minimize_scalar(lambda s, m=m: -plain_loglik(row, law(m, s)), bounds=(-1, 3), method="bounded").fun
        for m in at
    ]
    assert np.diff(curve).item() == pytest.approx(tops[0] - tops[1], abs=1e-6)


@pytest.mark.parametrize(
    ("n", "rule", "ranks", "tolerance"),
    [
        (30, "linear", (8.25, 15.5, 22.75), 1e-6),
        (30, 6, (7.75, 15.5, 23.25), 1e-6),
        (28, "tukey", (7.5, 14.5, 21.5), 1e-6),
        (12, 7, (3.75, 6.5, 9.25), 1e-4),
        (10, 7, (3.25, 5.5, 7.75), 3e-3),  # no observation lies between the pairs, so the integrand jumps
        (8, 7, (2.75, 4.5, 6.25), 1e-4),
    ],
)
def test_interpolated_quartiles_match_nested_integration(n, rule, ranks, tolerance):
    law, values = stats.norm(4.5, 1.9), [FIVE[name] for name in ("q1", "median", "q3")]
    share, whole = np.array(ranks) % 1, np.floor(ranks)
    counts = np.r_[whole[0] - 2, np.diff(whole) - 2, n - whole[2] - 2]
    x, w = special.roots_legendre(200)
    x, w = (x + 1) / 2, w / 2

    def pair(place, floor, ceiling):
        widest = np.minimum((values[place] - floor) / share[place], (ceiling - values[place]) / (1 - share[place]))
        gap = widest * x
        low, high = values[place] - share[place] * gap, values[place] + (1 - share[place]) * gap
        return low, high, widest * w * law.pdf(low) * law.pdf(high)

    def side(place, floor, ceiling, below, above):
        low, high, weights = pair(place, floor, ceiling)
        return (weights * (law.cdf(low) - law.cdf(floor)) ** below * (law.cdf(ceiling) - law.cdf(high)) ** above).sum(1)

    low, high, weights = pair(1, values[0], values[2])
    inner = weights * side(0, FIVE["min"], low[:, None], *counts[:2]) * side(2, high[:, None], FIVE["max"], *counts[2:])
    constant = special.gammaln(n + 1) - special.gammaln(counts + 1).sum()
    expected = np.log(inner.sum()) + law.logpdf([FIVE["min"], FIVE["max"]]).sum() + constant
    assert arm_loglik({"n": n, **FIVE}, 4.5, 1.9, quartiles=rule) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    ("n", "values"), [(9, (2, 2, 4)), (41, (2, 2, 4)), (41, (3, 3, 4)), (101, (2, 3, 5)), (5, (2, 2, 3))]
)
def test_ties_and_rounding_match_counting(n, values):
    law, ranks = stats.norm(2.8, 1.7), 1 + (n - 1) * np.array([0.25, 0.5, 0.75])
    # Follow the number of observations at or below each whole number.
    chance, counts, below = np.eye(n + 1)[0], np.arange(n + 1), 0.0
    for level in range(1, 6):
        share = (law.cdf(level + 0.5) - below) / (1 - below)
        chance, below = (
            chance @ stats.binom.pmf(counts - counts[:, None], n - counts[:, None], share),
            law.cdf(level + 0.5),
        )
        for rank, value in zip(ranks, values, strict=True):
            chance = chance * ((counts >= rank) == (level >= value))
    row = {"n": n, **dict(zip(("q1", "median", "q3"), values, strict=True))}
    options = {} if len(set(values)) < 3 else {"rounding": 1}
    assert arm_loglik(row, 2.8, 1.7, **options) == pytest.approx(np.log(chance.sum()), abs=1e-4)


def test_a_rounded_median_of_an_even_sample_matches_simulated_frequencies():
    samples = np.random.default_rng(0).normal(3, 1, (400_000, 6))
    reported = np.rint(np.quantile(samples, [0, 0.5, 1], axis=1)).T
    share = (reported == [2, 3, 4]).all(axis=1).mean()
    row = {"n": 6, "min": 2, "median": 3, "max": 4}
    assert arm_loglik(row, 3, 1, rounding=1) == pytest.approx(np.log(share), abs=0.01)


@pytest.mark.parametrize("n", [998, 1000])
def test_a_rounded_median_of_a_large_even_sample_matches_simulated_frequencies(n):
    spacings = np.random.default_rng(0).gamma([1, n / 2 - 1, 1, n / 2 - 1, 1], size=(400_000, 5)).cumsum(axis=1)
    lowest, below, above, highest = stats.norm.ppf(spacings[:, :4] / spacings[:, 4:], 30.2, 10).T
    share = (np.rint([lowest / 2, (below + above) / 4, highest / 2]).T == [-1, 15, 31]).all(axis=1).mean()
    row = {"n": n, "min": -2, "median": 30, "max": 62}
    assert arm_loglik(row, 30.2, 10, rounding=2) == pytest.approx(np.log(share / 2**3), abs=0.02)  # per unit of width


@pytest.mark.parametrize("n", [3, 4, 5, 7, 12, 300])
def test_the_mean_and_range_match_a_convolution(n):
    law, lowest, mean, highest = stats.lognorm(0.7, scale=np.exp(1)), 1.0, 3.2, 7.0
    edges = np.linspace(lowest, highest, 4001)
    masses, inner, width = np.diff(law.cdf(edges)), n - 2, 6 / 4000
    size = 1 << int(np.ceil(np.log2(4000 * min(inner, 32))))
    sums = np.fft.irfft(np.fft.rfft(masses / masses.sum(), size) ** inner, size)
    place = (n * mean - lowest - highest - inner * (lowest + width / 2)) / width
    density = np.interp(place % size, np.arange(size), sums) / width
    expected = np.log(n * n * (n - 1) * density) + inner * np.log(masses.sum()) + law.logpdf([lowest, highest]).sum()
    row = {"n": n, "min": lowest, "mean": mean, "max": highest}
    assert arm_loglik(row, 1, 0.7, family="lognormal") == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize(
    ("row", "family"),
    [
        ({"n": 15, "mean": 4.0, "sd": 1.5}, "normal"),
        ({"n": 18, **FIVE}, "normal"),
        ({"n": 25, "min": 1.2, "mean": 4.1, "max": 9.9}, "lognormal"),
        ({"n": 201, "min": 0.9, "median": 4.0, "max": 11.0}, "gamma"),
    ],
)
def test_monte_carlo_matches_the_exact_forms_within_its_stated_error(row, family):
    exact, simulated = (meta.summaries([row], effects="common", family=family, monte_carlo=on) for on in (False, True))
    c, error = exact.contributions(), simulated.monte_carlo["error"].item()
    at = [c.estimate, *c.conf_int()]
    assert error < 0.15
    assert simulated.monte_carlo["ess"].item() > 50
    gaps = simulated.contributions().at(at).to_numpy() - c.at(at).to_numpy()
    assert np.ptp(gaps) < 4 * error
    assert simulated.llf == pytest.approx(exact.llf, abs=4 * error)


def test_any_function_is_a_summary_and_the_seed_fixes_the_answer():
    logs = {"geometric": lambda y: np.exp(np.log(y).mean()), "log_sd": lambda y, axis: np.log(y).std(axis, ddof=1)}
    rows = [{"n": 12, "geometric": 3.0, "log_sd": 0.6}]
    fits = [
        meta.summaries(rows, effects="common", family="lognormal", statistics=logs, seed=seed, draws=100)
        for seed in (1, 1, 2)
    ]
    # These are sufficient, so the curve has no Monte Carlo error: it is that of a normal sample of logs.
    half = 0.6 * np.sqrt(11 / 12 * np.expm1(2 * DROP / 12))
    assert fits[0].contributions().support(DROP) == pytest.approx((np.log(3) - half, np.log(3) + half), abs=1e-3)
    assert fits[0].llf == fits[1].llf != fits[2].llf
    assert "Monte Carlo" in str(fits[0].summary())


@pytest.mark.parametrize("monte_carlo", [False, True])
def test_a_summary_that_the_family_could_hardly_produce_is_reported(monte_carlo):
    rows = [{"study": "odd", "n": 13, "min": 1, "median": 4, "max": 125}]
    normal, lognormal = (
        meta.summaries(rows, effects="common", family=each, monte_carlo=monte_carlo) for each in ("normal", "lognormal")
    )
    assert (normal.conflicts.index.tolist(), len(lognormal.conflicts)) == (["odd"], 0)
    assert "could hardly produce the summary of odd" in " ".join(str(normal.contributions().summary()).split())
    assert lognormal.llf - normal.llf == pytest.approx(15, abs=1)


def test_an_impossible_summary_is_an_error():
    with pytest.raises(ValueError, match="in conflict with the lognormal family"):
        meta.summaries([{"n": 4, "mean": 1, "sd": 9}], effects="common", family="lognormal")


def test_an_arms_chance_of_reporting_may_depend_on_its_spread():
    row = {"n": 21, **FIVE}

    def chance(summary, location, spread):
        return special.expit(3 * spread - summary["median"])

    fit = meta.summaries([row], effects="common", arm_reporting=chance)
    plain = best(lambda m, s: plain_loglik(row, Normal(m, s)), [4, 2])
    selected = best(lambda m, s: plain_loglik(row, Normal(m, s)) + np.log(chance(row, m, s)), [4, 2])
    assert fit.llf - meta.summaries([row], effects="common").llf == pytest.approx(selected - plain, abs=1e-6)


def test_drop_and_simulate():
    fit = meta.summaries(MIXED, effects="common")
    fresh = meta.summaries(MIXED[2:], effects="common").contributions()
    assert fit.contributions().drop("A").conf_int() == pytest.approx(tuple(fresh.conf_int()))
    new = fit.source.likelihood.take(np.tile([0, 1, 2], 15)).simulate(np.array([2.0]), np.random.default_rng(0))
    _, slope, bend = (each.item() for each in new.derivatives(np.array([[2.0]]), np.eye(1), 2))
    assert abs(slope) / np.sqrt(-bend) < 3


def test_a_lone_median_needs_the_other_arm_to_give_the_spread():
    rows = [{"study": "A", "arm": "control", "n": 10, "median": 5}, {"study": "A", "arm": "drug", "n": 9, "median": 7}]
    with pytest.raises(ValueError, match="nothing about its spread"):
        meta.summaries(rows, effects="common")
    rows[1] |= {"min": 4, "max": 10}
    arms = meta.summaries(rows, effects="common").source.likelihood.studies.arms
    law = stats.norm(5.5, 2)

    def pair(d):
        return law.pdf(5 - d) * law.pdf(5 + d) * (law.cdf(5 - d) * law.sf(5 + d)) ** 4

    expected = np.log(2 * integrate.quad(pair, 0, 20)[0] * special.factorial(10) / 24**2)
    assert arms.jet(np.array([5.5]), np.log([2]), np.array([0])).value[0] == pytest.approx(expected, abs=1e-6)


def test_the_vignette(run_vignette):
    found = run_vignette("06_meta_analysis.py")
    assert np.r_[found["exact"].params, found["usual"].params] == pytest.approx([-1.35, 0.83, -0.95, 0], abs=0.005)
    assert found["integrated"].units.loc["B", "peak"] == pytest.approx(2.1, abs=0.05)
    assert 6 in found["lognormal"].contributions("median").conf_int()
    assert 6 not in found["normal"].contributions().conf_int()
    assert (len(found["normal"].conflicts), len(found["lognormal"].conflicts)) == (5, 0)
    both = found["lines"].merge(found["stars"], on=["unit", "value"]).query("loglik_x > -4")
    # Each curve is a difference of two simulated values, which may each be out by the stated error.
    stated = found["simulated"].monte_carlo["error"].mean()
    assert 0 < (both["loglik_x"] - both["loglik_y"]).std() < np.sqrt(2) * stated
    assert found["sensitivity"]["estimate"].is_monotonic_increasing


def test_beta_order_statistics():
    row = {"n": 21, "min": 0.1, "median": 0.42, "max": 0.85}
    c = meta.summaries([row], effects="common", family=stats.beta).contributions("mean")

    def profile(mean):
        def loss(size):
            return -plain_loglik(row, stats.beta(mean * size, (1 - mean) * size))

        return -optimize.minimize_scalar(loss, bounds=(0.5, 50)).fun

    assert [profile(c.estimate) - profile(end) for end in c.support(DROP)] == pytest.approx([DROP] * 2, abs=1e-5)


def test_counts():
    c = meta.summaries([{"n": 20, "mean": 3.5, "sd": 2}], effects="common", family="poisson").contributions("mean")
    assert stats.poisson.logpmf(70, 70) - stats.poisson.logpmf(70, 20 * np.array(c.conf_int())) == pytest.approx(DROP)

    # The chance that 9 counts have the median 1 and the maximum 5, by listing the numbers of 0s, 1s and 5s.
    def exact(law):
        chances = np.array([law.pmf(0), law.pmf(1), law.cdf(4) - law.cdf(1), law.pmf(5), law.sf(5)])
        ways = [(a, b, 9 - a - b - d, d, 0) for a in range(5) for b in range(5 - a, 9) for d in range(1, 10 - a - b)]
        return np.log(stats.multinomial.pmf(ways, 9, chances).sum())

    for family, law in [("poisson", stats.poisson), ("nbinom", lambda mean: stats.nbinom(4, 4 / (4 + mean)))]:
        fit = meta.summaries([{"n": 9, "median": 1, "max": 5}], effects="common", family=family)
        means = np.array([1.2, 1.8, 2.6])
        found = fit.source.likelihood.studies.arms.arms[0].loglik(np.log(means), np.full(3, np.arcsinh(0.5)))
        expected = np.array([exact(law(mean)) for mean in means])
        assert found - found[1] == pytest.approx(expected - expected[1], abs=0.06)


@pytest.mark.parametrize(
    ("family", "law", "least"),
    [
        (stats.binom(10, 0.5), lambda mean: stats.binom(10, mean / 10), 0),
        ("geom", lambda mean: stats.geom(1 / mean), 1),
        (stats.betabinom(8, 1, 3), lambda mean: stats.betabinom(8, 3 * mean / (8 - mean), 3), 0),
    ],
    ids=["binomial", "geometric", "beta-binomial"],
)
def test_other_counts_match_the_chance_of_their_maximum(family, law, least):
    row = {"n": 12, "max": 5 + least}
    c = meta.summaries([row], effects="common", family=family, draws=2000).contributions("mean")
    chances = [
        np.diff(law(mean).cdf([row["max"] - 1, row["max"]]) ** 12).item() for mean in (c.estimate, *c.conf_int())
    ]
    assert np.log(chances[0] / np.array(chances[1:])) == pytest.approx([DROP] * 2, abs=0.12)


@pytest.mark.parametrize(
    "law",
    [stats.gumbel_r(), stats.cauchy(), stats.exponpow(2.7), stats.levy()],
    ids=["steep tail", "long tails", "steeper tail", "both"],
)
def test_long_and_steep_tails_by_formula_and_by_simulation(law):
    samples = np.sort(law.rvs((3, 25), random_state=np.random.default_rng(1)))
    rows = [{"n": 25, "min": y[0], "median": y[12], "max": y[-1]} for y in samples]

    def profile(median):
        scales = np.geomspace(0.05, 20, 2001)
        loc, scale = (median - scales * law.median(), scales) if law.a < 0 else (0, median / law.median())
        with np.errstate(all="ignore"):
            logs = [law.dist.logpdf(y[[0, 12, -1], None], *law.args, loc, scale).sum(axis=0) for y in samples]
            gaps = [np.diff(law.dist.cdf(y[[0, 12, -1], None], *law.args, loc, scale), axis=0) for y in samples]
            return np.nanmax(logs + 11 * np.log(gaps).sum(axis=1), axis=1).sum()

    for monte_carlo, tolerance in ((False, 1e-3), (True, 0.3)):
        fit = meta.summaries(rows, effects="common", family=law, monte_carlo=monte_carlo)
        c = fit.contributions("mean" if law.dist.name == "cauchy" else "median")
        assert [profile(c.estimate) - profile(end) for end in c.support(DROP)] == pytest.approx(
            [DROP] * 2, abs=tolerance
        )


def test_a_simulated_mean_of_very_skewed_data_matches_the_exact_form():
    y = stats.lognorm(1.5).rvs(25, random_state=np.random.default_rng(1))
    row = {"n": 25, "min": y.min(), "mean": y.mean(), "max": y.max()}
    exact, simulated = (
        meta.summaries([row], effects="common", family="lognormal", monte_carlo=each).contributions().conf_int()
        for each in (False, True)
    )
    assert tuple(simulated) == pytest.approx(tuple(exact), abs=0.03)


@pytest.mark.parametrize(
    ("family", "message"),
    [
        (stats.uniform, "end that would move"),
        (stats.pearson3(-2), "end that would move"),
        (stats.vonmises(4), "end that would move"),
        (stats.skellam(2, 3), "negative counts"),
        (stats.hypergeom(30, 12, 6), "whole-number shapes"),
        (stats.binom, "Give the family its shape"),
        (stats.binom(4, 0.5), "'max'.*must be 4 or below"),
        (stats.t(-1), "does not take the shape"),
        (stats.dweibull(2), "not smooth"),
    ],
)
def test_families_that_cannot_be_served_are_named(family, message):
    with pytest.raises(ValueError, match=message):
        meta.summaries([{"n": 21, "min": 1, "median": 3, "max": 6}], effects="common", family=family)


@pytest.mark.parametrize(("family", "least", "limit"), [("poisson", 0, DROP / 50), ("geom", 1, np.expm1(DROP / 50))])
def test_counts_that_are_all_the_least_have_a_one_sided_interval(family, least, limit):
    c = meta.summaries([{"n": 25, "max": least}] * 2, effects="common", family=family).contributions()
    assert c.estimate == -np.inf
    assert tuple(c.conf_int()) == pytest.approx((-np.inf, np.log(limit)), abs=0.02)


def test_the_stand_in_for_simulation_has_the_peak_and_width_of_each_study():
    rows = [{"n": 41, "q1": centre - 1.0, "median": centre, "q3": centre + 1.2} for centre in (4.0, 4.5, 5.5)]
    exact = meta.summaries(rows, effects="common").source.likelihood
    effects = np.linspace(3, 6.5, 701)[:, None]
    curves = [each.terms(effects) - each.terms(effects).max(axis=0) for each in (exact, exact.stand_in())]
    near = curves[0] > -2
    np.testing.assert_allclose(curves[1][near], curves[0][near], atol=0.25)
