"""unitlik.fit, against closed forms, statsmodels and brute force."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import example, given, settings
from hypothesis import strategies as st
from reference import DROP
from scipy import optimize, special, stats

import unitlik

POSITIVE = (0, None)
NOISE = np.random.default_rng(1).normal(size=41)


def gauss(residual, sd):
    return -np.log(sd) - (residual / sd) ** 2 / 2 - np.log(2 * np.pi) / 2


def normal(params, y):
    return gauss(y - params["mu"], params["sd"])


def fit_normal(data, loglik=normal, **options):
    return unitlik.fit(loglik, data, start={"mu": 0, "sd": 1}, bounds={"sd": POSITIVE}, **options)


def logistic(params, data):
    eta = params.a + params.b * data["x"]
    return data["y"] * eta - np.logaddexp(0, eta)


@pytest.mark.slow
@settings(max_examples=8)
@example(8, 1e6, 5)
@given(st.integers(-9, 9), st.sampled_from([0, 3, 1e6]), st.sampled_from([5, 41]))
def test_normal_at_any_scale(power, distance, n):
    y = (NOISE[:n] + distance) * 10.0**power
    fit, sd = fit_normal(y), y.std()
    assert fit.llf == pytest.approx(stats.norm.logpdf(y, y.mean(), sd).sum(), abs=1e-7)
    np.testing.assert_allclose(fit.bse, sd / np.sqrt([n, 2 * n]), rtol=1e-3)
    result, half = fit.contributions("mu"), np.sqrt(np.expm1(2 * DROP / n))
    np.testing.assert_allclose((np.array(result.conf_int()) - y.mean()) / sd, [-half, half], atol=1e-6)
    mu = y.mean() + sd / 2
    rows = stats.norm.logpdf(y, mu, np.hypot(sd, sd / 2)) - stats.norm.logpdf(y, y.mean(), sd)
    np.testing.assert_allclose(result.at(mu).iloc[:, 0], rows, atol=1e-6)


def test_a_large_fit_is_exact_in_few_calls():
    rng, calls = np.random.default_rng(2), []
    x = rng.normal(size=(10_000, 3)) @ np.triu(np.ones((3, 3)))
    data = pd.DataFrame(x, columns=list("uvw")).assign(y=1 + x @ [0.5, -0.3, 0] + 2 * rng.normal(size=10_000))
    data["half"] = data.y > 1

    def loglik(params, d):
        calls.append(1)
        return gauss(d.y.to_numpy() - params["a"] - x @ params["b"], params["sd"])

    fit = unitlik.fit(loglik, data, {"a": 0, "b": pd.Series(0.0, list("uvw")), "sd": 1}, {"sd": POSITIVE})
    interval = fit.contributions("b[u]").conf_int()
    assert len(calls) < 110
    ols = smf.ols("y ~ u + v + w", data).fit()
    assert interval == pytest.approx(ols.contributions("u").support(DROP), abs=1e-8)
    np.testing.assert_allclose(fit.bse[:4], ols.bse * np.sqrt(9996 / 10_000), rtol=2e-4)
    ours, theirs = fit.contributions("b[u]", by="half"), ols.contributions("u", by="half")
    np.testing.assert_allclose(ours.at(interval), theirs.at(interval), atol=2e-4)
    np.testing.assert_allclose(fit.contributions("b[u]").at(interval), ols.contributions("u").at(interval), atol=1e-6)


def test_every_form_of_data():
    frame = pd.DataFrame({"y": NOISE, "site": np.resize(["é", "b"], 41)}, index=[f"r{i}" for i in range(41)])
    expected = fit_normal(NOISE).contributions(by=frame.site.to_numpy()).at(0.3)
    for data in (frame, frame.astype({"y": "Float64"}), frame.to_dict("list"), {**frame, "constant": 3}):
        result = fit_normal(data, lambda p, d: normal(p, d["y"])).contributions(by="site")
        np.testing.assert_allclose(result.at(0.3), expected, atol=1e-8)
    in_order = fit_normal(frame.y).contributions().at(0.3)
    assert list(in_order.index) == list(frame.index)
    resorted = fit_normal(frame, lambda p, d: normal(p, d.y.sort_values())).contributions().at(0.3)
    np.testing.assert_allclose(resorted, in_order, atol=1e-8)


def test_later_changes_to_the_data_change_nothing():
    y = NOISE.copy()
    fit = fit_normal(y)
    y += 5
    assert pickle.loads(pickle.dumps(fit)).contributions("mu").estimate == pytest.approx(NOISE.mean())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loglik": lambda p, y: normal(p, y).sum()}, "Leave out the sum"),
        ({"loglik": lambda p, y: normal(p, y[1:])}, r"each of the 41 rows.*\(40,\)"),
        ({"loglik": lambda p, y: y * p["mu"] * p["sdd"]}, "no parameter 'sdd'.*Did you mean 'sd'"),
        ({"bounds": {"Sd": (0, None)}}, "Did you mean 'sd'"),
        ({"bounds": {"sd": (2, np.inf)}}, "outside its bounds"),
        ({"bounds": {"sd": (1, 1)}}, "lower < upper"),
        ({"bounds": {"sd": 0}}, "must be a pair"),
        ({"start": {"mu": 0, "sd": -1}}, "nan at the start for 41 of the 41 rows"),
        ({"start": {"mu": np.nan, "sd": 1}}, "finite numbers"),
        ({"start": [0, 1]}, "dict keyed by"),
        ({"starts": [{"m": 3}]}, "Did you mean 'mu'"),
        ({"data": pd.Series([1, None, 3], list("abc"), name="y")}, "missing values in 'y'.*first at 'b'"),
        ({"data": []}, "no rows"),
        ({"cdf": normal}, "without resolution"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        unitlik.fit(**{"loglik": normal, "data": NOISE, "start": {"mu": 0, "sd": 1}} | changes)


@pytest.mark.slow
@pytest.mark.parametrize(("value", "n"), [(1, 5), (1, 8), (3.7, 2), (0, 5)])
def test_an_unbounded_likelihood_is_an_error(value, n):
    with pytest.raises(unitlik.SearchError, match="no maximum"):
        fit_normal(np.full(n, value))


def test_boundary_maximum_and_math_errors():
    fit = unitlik.fit(lambda p, y: (1 - y) * math.log(1 - p["p"]), np.zeros(8), {"p": 0.5}, {"p": (0, 1)})
    interval = fit.contributions().conf_int()
    assert (fit.params["p"], interval.reasons) == (0, ("boundary", "crossed"))
    assert interval == pytest.approx((0, -np.expm1(-DROP / 8)))


@pytest.mark.parametrize(
    ("x", "y", "lower"),
    [(np.arange(1, 9), np.arange(1, 9) > 4, 0.801812), (np.arange(24) // 12, np.arange(24) > 18, 1.130704)],
)
def test_separation(x, y, lower):
    result = unitlik.fit(logistic, {"x": x, "y": y}, {"a": 0, "b": 0}).contributions("b")
    assert (result.estimate, *result.conf_int()) == pytest.approx((np.inf, lower, np.inf), abs=1e-6)


@pytest.mark.slow
def test_degrees_of_freedom_at_infinity():
    y = np.random.default_rng(3).uniform(size=50)
    start, bounds = {"mu": 0, "sd": 1, "df": 5}, {"sd": POSITIVE, "df": POSITIVE}
    result = unitlik.fit(lambda p, y: stats.t.logpdf(y, p.df, p.mu, p.sd), y, start, bounds).contributions("df")
    lower, upper = result.conf_int()
    assert result.estimate == upper == np.inf
    at_end = optimize.minimize(lambda u: -stats.t.logpdf(y, lower, u[0], np.exp(u[1])).sum(), [0.5, -1]).fun
    assert gauss(y - y.mean(), y.std()).sum() + at_end == pytest.approx(DROP, abs=1e-6)


@pytest.mark.parametrize("seed", [4, 6, 7])
def test_negative_binomial_size_on_poisson_counts(seed):
    y = np.random.default_rng(seed).poisson(4, 30)

    def loglik(p, y):
        return special.gammaln(y + p.k) - special.gammaln(p.k) - p.k * np.log1p(p.mu / p.k) - y * np.log1p(p.k / p.mu)

    result = unitlik.fit(loglik, y, {"k": 1, "mu": 1}, {"k": POSITIVE, "mu": POSITIVE}).contributions()
    lower, upper = result.conf_int()
    assert upper == np.inf
    assert (result.estimate == np.inf) == (y.var() < y.mean())
    at_end, top = (stats.nbinom.logpmf(y, k, k / (k + y.mean())).sum() for k in (lower, min(result.estimate, 1e6)))
    assert top - at_end == pytest.approx(DROP, abs=1e-4)


def test_collinear_and_aliased_parameters():
    data = pd.DataFrame({"x": np.arange(1990, 2031.0)}).assign(y=lambda d: NOISE + 0.01 * (d.x - 2000) ** 2)

    def quadratic(p, d):
        return gauss(d["y"] - p.a - p.b * d["x"] - p.c * d["x"] ** 2, p.sd)

    fit = unitlik.fit(quadratic, data.to_dict("list"), {"a": 0, "b": 0, "c": 0, "sd": 1}, {"sd": POSITIVE})
    centred = smf.ols("y ~ x + z", data.assign(x=data.x - 2010, z=(data.x - 2010) ** 2)).fit()
    assert fit.contributions("c").conf_int() == pytest.approx(centred.contributions("z").support(DROP), rel=1e-6)
    fit = unitlik.fit(lambda p, y: gauss(y - p.a - p.b, 1), NOISE, {"a": 0, "b": 1})
    assert fit.contributions("a + b").estimate == pytest.approx(NOISE.mean())
    assert np.isinf(fit.bse).all()
    with pytest.raises(ValueError, match="not estimable"):
        fit.contributions("a")


def test_other_modes_are_found_from_the_wrong_one():
    y, grid = np.array([-20, -20.5, -19, 30, 30.1, 30.2]), np.linspace(-25, 35, 60_001)
    fit = unitlik.fit(lambda p, y: -np.log1p((y - p["mu"]) ** 2), y, {"mu": -20})
    curve = -np.log1p((y - grid[:, None]) ** 2).sum(axis=1)
    assert fit.params["mu"] == pytest.approx(grid[curve.argmax()], abs=1e-3)
    crossings = grid[np.flatnonzero(np.diff(curve > curve.max() - DROP))]
    np.testing.assert_allclose(np.ravel(fit.contributions().conf_int().pieces), crossings, atol=2e-3)
    assert "separate maxima" in " ".join(str(fit.summary()).split())


def test_a_frequency_is_found_among_many_modes():
    t = np.linspace(0, 10, 41)
    data = {"t": t, "y": np.sin(3.3 * t) + NOISE / 2}
    fit = unitlik.fit(lambda p, d: gauss(d["y"] - np.sin(p.w * d["t"]), 0.5), data, {"w": 1}, {"w": (0, 6)})
    assert fit.params["w"] == pytest.approx(3.3, abs=0.06)


@pytest.mark.slow
def test_median_regression_matches_linear_programming():
    rng = np.random.default_rng(4)
    x = np.c_[np.ones(30), rng.normal(size=(30, 2))]
    y = x @ [0, 1, 2] + rng.laplace(size=30)

    def least(x, y):
        k = x.shape[1]
        bounds = [(None, None)] * k + [(0, None)] * 60
        return optimize.linprog(
            np.r_[[0] * k, [1] * 60], A_eq=np.c_[x, np.eye(30), -np.eye(30)], b_eq=y, bounds=bounds
        ).fun

    def loglik(p, y):
        return -np.log(2 * p.scale) - np.abs(y - x @ p.b) / p.scale

    fit = unitlik.fit(loglik, y, {"b": np.zeros(3), "scale": 1}, {"scale": POSITIVE})
    assert fit.llf == pytest.approx(-30 * np.log(least(x, y) / 15) - 30, abs=1e-6)
    for end in fit.contributions("b[2]").conf_int():
        assert 30 * np.log(least(x[:, :2], y - end * x[:, 2]) / least(x, y)) == pytest.approx(DROP, abs=1e-5)


@pytest.mark.slow
def test_an_edge_that_depends_on_the_parameters():
    y = np.random.default_rng(5).uniform(0, 3, 20)
    fit = unitlik.fit(lambda p, y: np.where(y <= p.top, -np.log(p.top), -np.inf), y, {"top": 10}, {"top": POSITIVE})
    assert fit.contributions().conf_int() == pytest.approx((y.max(), y.max() * np.exp(DROP / 20)))
    fit = unitlik.fit(
        lambda p, y: np.where(abs(y - p.mid) <= p.half, -np.log(p.half), -np.inf), y, {"mid": 1, "half": 9}
    )
    half = np.ptp(y) / 2 * np.exp(DROP / 20)
    assert fit.contributions("mid").conf_int() == pytest.approx((y.max() - half, y.min() + half), abs=1e-5)


SERIES = np.repeat(np.arange(30), 4)
MEASURED = np.random.default_rng(6).normal(5, np.exp(np.sin(SERIES)))
BY_SERIES = MEASURED.reshape(30, 4)


def test_neyman_scott_common_mean():
    start = {"mu": 0, "sd": np.ones(30)}
    fit = unitlik.fit(lambda p, y: gauss(y - p.mu, p.sd[SERIES]), MEASURED, start, {"sd": POSITIVE})
    result, values = fit.contributions("mu", by=SERIES, method="profile"), np.array([4.7, 5.2])
    curves = -2 * np.log(((BY_SERIES[:, :, None] - np.r_[result.estimate, values]) ** 2).sum(axis=1))
    np.testing.assert_allclose(result.at(values), curves[:, 1:] - curves[:, :1], atol=1e-6)
    grid = np.linspace(4, 6, 2001)
    best = grid[np.log(((BY_SERIES[:, :, None] - grid) ** 2).sum(axis=1)).sum(axis=0).argmin()]
    assert result.estimate == pytest.approx(best, abs=1e-3)


def test_neyman_scott_common_variance_needs_few_calls_and_is_repaired():
    calls = []

    def loglik(p, y):
        calls.append(1)
        return gauss(y - p.mu[SERIES], np.sqrt(p.variance))

    fit = unitlik.fit(loglik, MEASURED, {"variance": 1, "mu": np.zeros(30)}, {"variance": POSITIVE})
    squares = 4 * BY_SERIES.var(axis=1).sum()
    assert fit.contributions(method="profile").estimate == pytest.approx(squares / 120)
    # One dense Hessian alone would take 993 calls.
    assert len(calls) < 3000
    assert fit.contributions().estimate == pytest.approx(squares / 90, rel=1e-4)


def test_neyman_scott_second_recast_on_its_boundary():
    def loglik(p, pairs):
        mean, gap = pairs.mean(axis=1), pairs[:, 0] - pairs[:, 1]
        return gauss(mean - p.nu, np.sqrt(p.omega + p.variance / 2)) + gauss(gap, np.sqrt(2 * p.variance))

    pairs = np.c_[NOISE, 0.3 * NOISE[::-1] - NOISE]
    fit = unitlik.fit(loglik, pairs, {"nu": 0, "omega": 1, "variance": 1}, {"omega": POSITIVE, "variance": POSITIVE})
    assert fit.params["omega"] == 0
    assert fit.params["variance"] == pytest.approx(pairs.var())


def test_drop_and_simulate():
    fit = fit_normal(NOISE, simulate=lambda p, y, rng: rng.normal(p.mu, p.sd, len(y)))
    result = fit.contributions("mu")
    assert result.drop([0, 1]).estimate == pytest.approx(NOISE[2:].mean())
    theta, likelihood = np.array([50.0, 0.1]), fit.source.likelihood
    drawn = np.random.default_rng(0).normal(*theta, 41)
    found = likelihood.simulate(theta, np.random.default_rng(0)).terms(theta[None])[0]
    np.testing.assert_allclose(found, gauss(drawn - 50, 0.1))
    with pytest.raises(ValueError, match="simulate="):
        fit_normal(NOISE).source.likelihood.simulate(theta, np.random.default_rng(0))
