"""OLS, WLS and GLM against reference values, closed forms and statsmodels refits."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from reference import DROP, assert_agrees, cases, fit_regression
from scipy import optimize, stats

import unitlik

families, links = sm.families, sm.families.links
pytestmark = pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ModelWarning")


@cases("regression")
def test_reference(case):
    options = case["options"]
    fit = fit_regression(case)
    assert_agrees(fit.contributions(options["focus"], by=options.get("by"), method=options.get("method")), case)


@pytest.mark.parametrize("alpha", [0.5, 0.05, 1e-6])
@pytest.mark.parametrize("weighted", [False, True])
def test_least_squares_interval_and_test_are_the_t_ones(data, alpha, weighted):
    fit = (smf.wls("y ~ x + z", data, weights=data.w) if weighted else smf.ols("y ~ x + z", data)).fit()
    c = fit.contributions("z")
    np.testing.assert_allclose(c.conf_int(alpha), fit.conf_int(alpha).loc["z"], rtol=1e-9)
    assert c.test(0).pvalue == pytest.approx(fit.pvalues["z"], rel=1e-8)
    assert c.test(0).statistic == pytest.approx(fit.tvalues["z"] ** 2, rel=1e-8)


@pytest.mark.parametrize(
    ("response", "family"),
    [
        *(("event", families.Binomial(link())) for link in (links.Logit, links.Probit, links.Cauchy)),
        *(("event", families.Binomial(link())) for link in (links.CLogLog, links.LogLog)),
        ("event", families.Binomial(links.CDFLink(stats.t(5)))),
        ("visits", families.Poisson()),
        ("visits", families.Poisson(links.Power(0.3), check_link=False)),
        ("visits", families.NegativeBinomial(alpha=0.4)),
        ("visits", families.NegativeBinomial(links.NegativeBinomial(0.4), alpha=0.4)),
        ("visits", families.Tweedie(var_power=1.4)),
        ("cost", families.Gamma()),
        ("cost", families.Gamma(links.Identity())),
        ("cost", families.InverseGaussian(links.Log())),
        ("cost", families.Gaussian(links.Log())),
        ("cost", families.Gaussian(links.InversePower())),
    ],
    ids=lambda each: each if isinstance(each, str) else f"{type(each).__name__}-{type(each.link).__name__}",
)
def test_unit_curves_match_statsmodels_refits_with_an_offset(data, response, family):
    fit = smf.glm(f"{response} ~ x + z", data, family=family).fit(tol=1e-12)
    c = fit.contributions("x")
    free = isinstance(family, families.Gamma | families.InverseGaussian | families.Gaussian | families.Tweedie)

    def rows(value):
        model = smf.glm(f"{response} ~ z", data, family=family, offset=value * data.x)
        mean = model.fit(start_params=fit.params.drop("x"), tol=1e-11, tol_criterion="params", maxiter=500).mu

        def at_scale(log_scale):
            return family.loglike_obs(model.endog, mean, scale=np.exp(log_scale))

        if not free:
            return at_scale(0.0)
        bracket = np.log(fit.scale) + np.array([-1, 1])
        return at_scale(optimize.brentq(lambda s: (at_scale(s + 1e-4) - at_scale(s - 1e-4)).sum(), *bracket))

    for value in c.support(1):
        np.testing.assert_allclose(c.at(value).iloc[:, 0], rows(value) - rows(c.estimate), atol=1e-6)


def test_a_large_fit_takes_the_interpolated_path_and_still_matches_refits():
    rng = np.random.default_rng(1)
    X = sm.add_constant(rng.lognormal(size=(20_000, 4)) - 1)
    y = rng.random(len(X)) < 1 / (1 + np.exp(4 - 0.3 * X[:, 1]))
    c = sm.GLM(y, X, family=families.Binomial()).fit().contributions("x1")

    def rows(value):
        mean = sm.GLM(y, X[:, [0, 2, 3, 4]], family=families.Binomial(), offset=value * X[:, 1]).fit(tol=1e-12).mu
        return stats.bernoulli.logpmf(y, mean)

    top, curves = rows(c.estimate), c.curves
    for place in (3, 77):
        np.testing.assert_allclose(curves.iloc[:, place], rows(c.grid[place]) - top, atol=1e-8)
    for end in c.conf_int():
        assert (rows(end) - top).sum() == pytest.approx(-DROP, abs=1e-6)


def test_a_known_scale_gives_the_normal_interval(data):
    for fit in (
        smf.glm("y ~ x", data).fit(scale=2.0),
        smf.wls("y ~ x", data, weights=data.w).fit(cov_type="fixed scale", cov_kwds={"scale": 2.0}, use_t=False),
    ):
        np.testing.assert_allclose(fit.contributions("x").conf_int(), fit.conf_int().loc["x"], rtol=1e-8)
        with pytest.raises(ValueError, match="no parameter 'sigma'"):
            fit.contributions("sigma")


def test_a_later_fit_of_the_same_model_changes_nothing(data):
    model = smf.glm("cost ~ x", data, family=families.Gamma(links.Log()))
    fit = model.fit()
    before = fit.contributions().conf_int()
    model.fit(scale=1.0)
    assert fit.contributions().conf_int() == before


def test_sigma_and_scale_have_their_closed_form(data):
    fit = smf.ols("y ~ x + z", data).fit()
    n, sigma = len(data), np.sqrt(fit.ssr / len(data))
    values = sigma * np.array([0.2, 0.9, 1.3, 40])
    expected = (
        stats.norm.logpdf(fit.resid.to_numpy()[:, None], 0, values) - stats.norm.logpdf(fit.resid, 0, sigma)[:, None]
    )
    np.testing.assert_allclose(fit.contributions("sigma").at(values), expected, atol=1e-8)
    np.testing.assert_allclose(fit.contributions("scale").at(values**2), expected, atol=1e-8)
    assert fit.contributions("scale").estimate == pytest.approx(fit.ssr / n)
    assert np.isneginf(fit.contributions("sigma").at([-1, 0])).all(axis=None)


def test_quasi_likelihood_divides_the_curves_by_the_scale(data):
    model = smf.glm("visits ~ x", data, family=families.Poisson())
    plain, quasi = model.fit().contributions(), model.fit(scale="X2")
    pd.testing.assert_frame_equal(quasi.contributions().at([0.1]), plain.at([0.1]) / quasi.scale)
    assert "quasi-likelihood" in str(quasi.contributions().summary())


def test_two_column_quasi_binomial_uses_the_right_pearson_scale(data):
    two = smf.glm("visits + w ~ x", data, family=families.Binomial()).fit(scale="X2")
    trials = data.visits + data.w
    shares = smf.glm("I(visits / (visits + w)) ~ x", data, family=families.Binomial(), var_weights=trials)
    np.testing.assert_allclose(two.contributions().conf_int(), shares.fit(scale="X2").contributions().conf_int())


@pytest.mark.parametrize("cov_type", ["HC0", "cluster"])
def test_robust_covariance_multiplies_the_drop(data, cov_type):
    model = smf.glm("visits ~ x + z", data, family=families.Poisson())
    plain = model.fit(tol=1e-12)
    options = {"groups": pd.factorize(data.site)[0]} if cov_type == "cluster" else None
    robust = model.fit(cov_type=cov_type, cov_kwds=options, tol=1e-12)
    ratio = (robust.bse["x"] / plain.bse["x"]) ** 2
    np.testing.assert_allclose(
        robust.contributions().conf_int(rule="chi2"), plain.contributions().support(DROP * ratio), rtol=1e-6
    )


@pytest.mark.parametrize("focus", ["x", "z"])
@pytest.mark.parametrize("use_t", [False, True])
def test_a_robust_least_squares_interval_is_never_narrower_than_the_fits(data, focus, use_t):
    groups = {"groups": pd.factorize(data.site)[0]}
    for options in ({"cov_type": "HC3"}, {"cov_type": "cluster", "cov_kwds": groups}):
        fit = smf.ols("y ~ x + z", data).fit(use_t=use_t, **options)
        assert np.ptp(fit.contributions(focus).conf_int()) / np.ptp(fit.conf_int().loc[focus]) > 1 - 1e-9


@pytest.mark.parametrize("method", ["profile", "estimated"])
@pytest.mark.parametrize("options", [{}, {"cov_type": "HC1"}])
def test_the_test_rejects_exactly_outside_the_interval(data, method, options):
    fit = smf.glm("cost ~ x + z", data, family=families.Gamma(links.Log())).fit(**options)
    c = fit.contributions("exp(x)", method=method)
    assert [c.test(end).pvalue for end in c.conf_int(0.1)] == pytest.approx([0.1, 0.1], abs=1e-7)
    assert c.test(c.estimate) == (0, 1)


def test_estimated_moves_one_parameter_and_reports_the_profile_interval(data):
    fit = smf.ols("y ~ x + z", data).fit()
    sigma, value = np.sqrt(fit.ssr / len(data)), fit.params["x"] + fit.params["z"] + 0.3
    for solve_for, column in ((None, data.z), ("x", data.x)):
        c = fit.contributions("z + x", method="estimated", solve_for=solve_for)
        expected = stats.norm.logpdf(fit.resid - 0.3 * column, 0, sigma) - stats.norm.logpdf(fit.resid, 0, sigma)
        np.testing.assert_allclose(c.at(value).iloc[:, 0], expected, atol=1e-9)
        np.testing.assert_allclose(c.conf_int(), fit.t_test("x + z").conf_int()[0], rtol=1e-8)
    assert "too narrow" in str(c.summary())


def test_a_constrained_fit_is_served_within_its_constraints(data):
    model = smf.glm("visits ~ x + z + w", data, family=families.Poisson())
    c = model.fit_constrained("x = z").contributions("w")
    twin = smf.glm("visits ~ I(x + z) + w", data, family=families.Poisson()).fit().contributions("w")
    np.testing.assert_allclose(c.at(twin.grid[::20]), twin.at(twin.grid[::20]), atol=1e-7)
    assert "constraints" in str(c.summary())
    with pytest.raises(ValueError, match="fixed by the fit's constraints"):
        model.fit_constrained("x = 0.2").contributions("x")


def test_results_do_not_change_with_the_users_arrays_or_with_what_they_returned(data):
    X, y = sm.add_constant(data[["x", "z"]].to_numpy()), data.y.to_numpy().copy()
    fit = sm.OLS(y, X).fit()
    params, c, twin = fit.params.copy(), fit.contributions(), unitlik.contributions(fit)
    units, grid = twin.units, twin.grid
    X[:], y[:] = 0, 0
    c.grid[:] = 0
    with warnings.catch_warnings(action="ignore"):
        c.units.iloc[0] = 0
    pd.testing.assert_frame_equal(c.units, units)
    np.testing.assert_array_equal(c.grid, grid)
    np.testing.assert_array_equal(fit.params, params)
    with pytest.raises(AttributeError):
        c.estimate = 0


def test_the_tables_fit_together(data):
    c = smf.ols("y ~ x + z", data).fit().contributions(by="site")
    assert c.focus == "x" and list(c.path.columns) == ["Intercept", "z", "sigma"]
    np.testing.assert_allclose(c.curves.sum(), c.pooled, atol=1e-9)
    long = c.to_frame()
    np.testing.assert_array_equal(long.pivot(index="unit", columns="value", values="loglik"), c.curves)
    pd.testing.assert_frame_equal(c.at([0.5, 1], units=["C", "A"]), c.at([0.5, 1]).loc[["C", "A"]])
    refit = smf.ols(f"I(y - {float(c.grid[0])!r} * x) ~ z", data).fit()
    np.testing.assert_allclose(c.path.iloc[0], [*refit.params, np.sqrt(refit.ssr / len(data))], rtol=1e-8)


def test_too_large_an_array_is_refused(data):
    c = smf.ols("y ~ x", data).fit().contributions()
    with pytest.raises(ValueError, match=r"\.pooled"):
        c.at(np.linspace(0, 1, 1_000_000))


def test_contributions_of_a_formula_fit_can_be_pickled(data):
    c = smf.ols("y ~ x + center(z)", data).fit().contributions("exp(x)")
    copy = pickle.loads(pickle.dumps(c))
    assert copy.conf_int() == c.conf_int() and copy.plot(hue="site").get_legend() is not None


def test_a_length_can_be_tested_at_zero():
    rng = np.random.default_rng(5)
    data = pd.DataFrame({"x": rng.normal(size=40), "z": rng.normal(size=40), "y": rng.integers(0, 2, 40)})
    results = smf.logit("y ~ x + z", data).fit(disp=0)
    c = results.contributions("sqrt(x**2 + z**2)")
    for value in (0, 1e-6):
        assert c.test(value).statistic == pytest.approx(results.llr, abs=1e-4)


def test_a_ratio_beside_its_pole_keeps_the_robust_adjustment(data):
    data["y"] = data.x + (data.y - 1 - data.x - 0.4 * data.z) * data.z
    data["y"] -= (smf.ols("y ~ x + z", data).fit().params["z"] - 1e-4) * data.z
    robust = smf.ols("y ~ x + z", data).fit(cov_type="HC3")
    ratio = robust.bse["z"] ** 2 / smf.ols("y ~ x + z", data).fit().bse["z"] ** 2
    c, plain = robust.contributions("x / z"), smf.ols("y ~ x + z", data).fit().contributions("x / z")
    assert ratio > 1
    np.testing.assert_allclose(c.conf_int(rule="chi2").pieces, plain.support(ratio * DROP).pieces, rtol=1e-3)
