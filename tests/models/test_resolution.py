"""resolution=, against scipy's distribution functions."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from reference import DROP
from scipy import optimize, special, stats
from statsmodels.miscmodels.tmodel import TLinearModel
from statsmodels.othermod.betareg import BetaModel

import unitlik

pytestmark = pytest.mark.filterwarnings("ignore:::statsmodels")

RNG = np.random.default_rng(1)
X = np.where(RNG.random(60) < 0.5, RNG.normal(size=60), RNG.normal(0.6, np.exp(-1 / 0.36), 60)).round(2)
X[:3] = 0.06, 0.11, 0.24


def neal(params, x):
    t = params["t"]
    return np.logaddexp(-x * x / 2, 1 / t**2 - ((x - t) * np.exp(1 / t**2)) ** 2 / 2) - np.log(8 * np.pi) / 2


def neal_cdf(params, x):
    return (special.ndtr(x) + special.ndtr((x - params["t"]) * np.exp(1 / params["t"] ** 2))) / 2


def fit_neal(**options):
    return unitlik.fit(neal, X, {"t": 0.5}, {"t": (0.04, None)}, **options)


def test_neals_spike_shows_at_the_data_values():
    plain = fit_neal().contributions()
    assert plain.estimate == pytest.approx(0.6, abs=0.05)
    height = neal({"t": 0.06}, X).sum() - neal({"t": plain.estimate}, X).sum()
    assert plain.at(0.06).sum().item() == pytest.approx(height)
    assert height > 100
    spiked = fit_neal().contributions(grid=np.union1d(np.linspace(0.05, 1, 20), X[X > 0.04]))
    assert spiked.estimate == 0.06
    assert spiked.units["conflict"].notna().all()


@pytest.mark.parametrize("cdf", [None, neal_cdf])
def test_neals_spike_goes_with_resolution(cdf):
    def rows(t):
        return np.log(neal_cdf({"t": t}, X + 0.005) - neal_cdf({"t": t}, X - 0.005))

    values = np.r_[0.06, 0.0612, 0.11, 0.115, 0.1150001, 0.2, np.linspace(0.2351, 0.2451, 9), X[X > 0.04][3:20]]
    result = fit_neal(resolution=0.01, cdf=cdf).contributions(grid=values)
    best = optimize.minimize_scalar(lambda t: -rows(t).sum(), (0.55, 0.6), tol=1e-10).x
    assert result.estimate == pytest.approx(best, abs=1e-7)
    np.testing.assert_allclose(result.curves, np.transpose([rows(t) - rows(best) for t in values]), atol=1e-6)


def test_a_component_that_cannot_be_found_is_an_error():
    def hidden(params, x):
        return np.logaddexp(stats.norm.logpdf(x), stats.norm.logpdf(x, 2 * params["t"], 1e-7)) - np.log(2)

    with pytest.raises(ValueError, match=r"integrates to 0\.5.*cdf="):
        unitlik.fit(hidden, X, {"t": 0.0301}, resolution=0.01)


def table():
    rng = np.random.default_rng(2)
    x = rng.uniform(size=40)
    return pd.DataFrame(
        {"x": x, "y": (rng.gamma(6, np.exp(1 + x) / 6) + 0.5).round(), "width": np.resize([1, 0.5], 40)}
    )


def drop_at(value, family, y, width, start):
    """Return the profile's drop at a slope, with `family(u)` a scipy distribution and u[0] the slope."""

    def depth(u):
        return -np.log(family(u).cdf(y + width / 2) - family(u).cdf(y - width / 2)).sum()

    top = optimize.minimize(depth, start, tol=1e-6)
    return optimize.minimize(lambda u: depth(np.r_[value, u]), top.x[1:], tol=1e-6).fun - top.fun


@pytest.mark.parametrize("name", ["ols", "gamma", "inverse_gaussian", "beta", "t"])
@pytest.mark.slow
def test_statsmodels_families(name):
    data, log = table(), sm.families.links.Log()
    if name == "beta":
        data = data.assign(y=data.y / 20, width=data.width / 20)
    x = data.x.to_numpy()
    fit, family = {
        "ols": lambda: (smf.ols("y ~ x", data).fit(), lambda u: stats.norm(u[1] + u[0] * x, np.exp(u[2]))),
        "gamma": lambda: (
            smf.glm("y ~ x", data, family=sm.families.Gamma(log)).fit(),
            lambda u: stats.gamma(np.exp(u[2]), scale=np.exp(u[1] + u[0] * x - u[2])),
        ),
        "inverse_gaussian": lambda: (
            smf.glm("y ~ x", data, family=sm.families.InverseGaussian(log)).fit(),
            lambda u: stats.invgauss(np.exp(u[1] + u[0] * x - u[2]), scale=np.exp(u[2])),
        ),
        "beta": lambda: (
            BetaModel.from_formula("y ~ x", data).fit(disp=0),
            lambda u: stats.beta(*np.exp(u[2]) * special.expit(np.outer([1, -1], u[1] + u[0] * x))),
        ),
        "t": lambda: (
            TLinearModel.from_formula("y ~ x", data, fix_df=4).fit(disp=0),
            lambda u: stats.t(4, u[1] + u[0] * x, np.exp(u[2])),
        ),
    }[name]()
    result = fit.contributions("x", resolution="width")
    start = [result.estimate, result.path["Intercept"].iloc[50], 1.0]
    end = result.support(DROP).upper
    assert drop_at(end, family, data.y.to_numpy(), data.width.to_numpy(), start) == pytest.approx(DROP, abs=1e-6)


def test_a_fine_resolution_changes_nothing_and_an_outlier_survives():
    data = table()
    data.loc[0, "y"] = 500
    fit = smf.wls("y ~ x", data, weights=np.where(data.index == 0, 1, 1e4)).fit(cov_type="fixed scale")
    assert fit.contributions("x", resolution=1e-9).conf_int() == pytest.approx(fit.contributions("x").conf_int())
    fit = smf.ols("y ~ x", data).fit()
    assert fit.contributions("x", resolution=1e-7).conf_int() == pytest.approx(fit.conf_int().loc["x"].tolist())


def line(params, data):
    z = (data["y"] - params.a - params.b * data["x"]) / params.sd
    return -np.log(params.sd * np.sqrt(2 * np.pi)) - z * z / 2


START, BOUNDS = {"a": 0, "b": 1, "sd": 3}, {"sd": (0, None)}


@pytest.mark.slow
def test_a_users_regression_matches_ols():
    data = table()
    ours = unitlik.contributions(unitlik.fit(line, data.to_dict("list"), START, BOUNDS), "b", resolution={"y": "width"})
    theirs = smf.ols("y ~ x", data).fit().contributions("x", resolution="width")
    np.testing.assert_allclose(ours.at([2, 7]), theirs.at([2, 7]), atol=1e-6)


@pytest.mark.parametrize(
    ("loglik", "options", "message"),
    [
        (line, {"resolution": 1}, "say which is the rounded response"),
        (line, {"resolution": {"Y": 1}}, "Did you mean 'y'"),
        (line, {"resolution": {"y": -1}}, "positive width"),
        (lambda p, d: line(p, d) + 1, {"resolution": {"y": 1}}, "Keep every constant"),
        (lambda p, d: line(p, d.assign(y=d.y - d.y.mean())), {"resolution": {"y": 1}}, "that row of data alone"),
        (line, {"resolution": {"y": 1}, "cdf": lambda p, d: special.ndtr(d.y)}, "does not go with loglik"),
    ],
)
def test_mistakes_are_named(loglik, options, message):
    with pytest.raises(ValueError, match=message):
        unitlik.fit(loglik, table(), START, BOUNDS, **options)


def test_zeros_from_a_density_that_is_infinite_there():
    y = np.random.default_rng(3).gamma(0.5, 2, 25).round(1)
    assert y.min() == 0

    def gamma(params, y):
        return np.where(y < 0, -np.inf, special.xlogy(params.k - 1, y) - y - special.gammaln(params.k))

    def depth(k):
        return -np.log(stats.gamma.cdf(y + 0.05, k) - stats.gamma.cdf(y - 0.05, k)).sum()

    best = optimize.minimize_scalar(depth, bounds=(0.1, 3), options={"xatol": 1e-8})
    fit = unitlik.fit(gamma, y, {"k": 0.5}, {"k": (0.1, 3)}, resolution=0.1)
    assert (fit.params["k"], fit.llf) == pytest.approx((best.x, -best.fun), abs=1e-6)


def test_a_discrete_family_is_refused():
    with pytest.raises(ValueError, match="for a continuous response"):
        smf.poisson("y ~ x", table()).fit(disp=0).contributions(resolution=1)


@pytest.mark.slow
def test_vignette(run_vignette):
    found = run_vignette("07_when_likelihood_misleads.py")
    assert found["spiked"].estimate == found["x"][found["x"] > 0].min()
    assert 0.6 in found["recorded"].conf_int()
    half_squared_gap = np.mean(np.diff(found["pairs"]["y"].reshape(-1, 2)) ** 2) / 2
    estimates = [found[name].estimate for name in ("profile", "modified", "recast")]
    assert estimates == pytest.approx(np.array([0.5, 1, 1]) * half_squared_gap, rel=1e-4)
    assert 1 not in found["profile"].conf_int()
    assert found["separate"].units["information"].max() > 2 * found["shared"].units["information"].max()

    # The recast's closed form, against integrating a series' variance out.
    at, y = {"mean": 4.5, "typical": 0.8, "df": 5.0}, found["measured"][:2]
    spread = stats.invgamma(2.5, scale=2.0)
    by_quadrature = [spread.expect(lambda v, row=row: stats.norm.pdf(row, 4.5, v**0.5).prod()) for row in y]
    assert np.diff(found["common_distribution"](at, y)) == pytest.approx(np.diff(np.log(by_quadrature)), abs=1e-5)
