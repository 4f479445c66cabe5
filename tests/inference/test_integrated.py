"""Integrated likelihoods against closed forms, brute force, reference values and a sampler."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_agrees, cases, fit_regression
from scipy import integrate, special, stats

import unitlik
from unitlik.inference.bayes.laplace import local_modes
from unitlik.inference.bayes.marginal import MarginalDensity
from unitlik.inference.bayes.prior import Prior
from unitlik.inference.bayes.slices import Slice
from unitlik.inference.bayes.space import Space

NORMAL = {"Intercept": stats.norm(0, 2), "x": stats.norm(0, 2), "z": stats.norm(0, 1)}
ENDS = [0.025, 0.975]


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(30, 2)), columns=["x", "z"])
    data["y"] = 1 + 0.8 * data.x + 0.5 * data.z + rng.normal(size=30)
    return data.assign(b=(data.y > 1) * 1, g=np.arange(30) % 4)


@pytest.fixture(scope="module")
def ols(data):
    return smf.ols("y ~ x + z", data).fit()


@pytest.fixture(scope="module")
def known(data):
    """With a known variance and normal priors, the posterior is normal."""
    results = smf.ols("y ~ x + z", data).fit(cov_type="fixed scale", cov_kwds={"scale": 1.0})
    design = results.model.exog
    covariance = np.linalg.inv(design.T @ design + np.diag([1 / 4, 1 / 4, 1]))
    return results, covariance @ design.T @ data.y, covariance


def binomial(x, y):
    return smf.glm("y ~ x", pd.DataFrame({"x": x, "y": y}), family=sm.families.Binomial()).fit()


def proportion(events, total):
    def loglik(params, data):
        return special.xlogy(data["k"], params["p"]) + special.xlog1py(data["n"] - data["k"], -params["p"])

    return unitlik.fit(loglik, pd.DataFrame({"k": events, "n": total}), start={"p": 0.3}, bounds={"p": (0, 1)})


def assert_same_shape(got, expected, tolerance=1e-3):
    assert np.ptp(np.asarray(got) - expected) < tolerance


@cases("integrated", "integrated")
def test_references(case):
    prior = {name: getattr(stats, kind)(*rest) for name, (kind, *rest) in case["options"]["prior"].items()}
    c = fit_regression(case).contributions(case["options"]["focus"], prior=prior)
    assert c.method == "integrated"
    assert_agrees(c, case, case["data"].index)
    if case["name"] == "logit_small_skewed":
        at = case["expected"]["at"]
        split = c.split(at)
        np.testing.assert_allclose(split[["profile", "laplace", "remainder"]].sum(axis=1), c.at(at).sum(), atol=1e-9)
        assert (split["remainder"] - split["remainder"].iloc[0]).abs().max() == pytest.approx(0.34, abs=0.01)
        assert_same_shape(
            split["profile"], fit_regression(case).contributions("x", method="profile").at(at).sum(), 1e-6
        )
        assert 0 < c.integration_error < 1e-3


def test_flat_priors_give_the_t_interval_and_the_chi_squared_one(ols):
    c = ols.contributions("x", method="integrated")
    np.testing.assert_allclose(c.credible_int(0.1), ols.conf_int(0.1).loc["x"], atol=1e-4)
    assert "flat for Intercept, x, z; flat in the log for sigma" in " ".join(str(c.summary()).split())
    assert np.isnan(c.prior_conflict)
    sigma = ols.contributions("sigma", prior={})
    np.testing.assert_allclose(sigma.credible_int(), np.sqrt(ols.ssr / stats.chi2(27).isf(ENDS)), rtol=1e-4)
    assert_same_shape(sigma.log_prior([0.5, 2]), -np.log([0.5, 2]), 1e-12)


def test_a_prior_on_the_variance_is_conjugate(ols):
    prior = stats.invgamma(2, scale=3)
    c = ols.contributions("scale", prior={"scale": prior})
    np.testing.assert_allclose(c.credible_int(), stats.invgamma(15.5, scale=3 + ols.ssr / 2).ppf(ENDS), rtol=1e-4)
    np.testing.assert_allclose(c.log_prior([0.5, 3]), prior.logpdf([0.5, 3]))


def test_a_sum_and_an_exponential_have_their_implied_priors(known):
    results, mean, covariance = known
    at, posterior = np.array([0.3, 1.0, 2.0]), stats.norm(mean[1:].sum(), np.sqrt(covariance[1:, 1:].sum()))
    c = results.contributions("x + z", prior=NORMAL)
    np.testing.assert_allclose(c.log_prior(at), stats.norm(0, 5**0.5).logpdf(at), atol=1e-4)
    assert_same_shape(c.log_posterior(at), posterior.logpdf(at))
    np.testing.assert_allclose(c.log_posterior(at), c.log_prior(at) + c.at(at).sum(), atol=1e-9)
    ratio = results.contributions("exp(x)", prior=NORMAL)
    np.testing.assert_allclose(ratio.log_prior(at), stats.lognorm(2).logpdf(at))
    np.testing.assert_allclose(
        np.log(ratio.credible_int()), stats.norm(mean[1], covariance[1, 1] ** 0.5).ppf(ENDS), 1e-4
    )
    assert ratio.log_posterior(-1).item() == -np.inf


def test_a_ratio_of_normals_has_a_cauchy_prior(known):
    results, mean, covariance = known
    c, at = results.contributions("x / z", prior=NORMAL), np.array([-2, 0.5, 1.5, 6])
    np.testing.assert_allclose(c.log_prior(at), stats.cauchy(0, 2).logpdf(at), atol=2e-3)
    joint, z = stats.multivariate_normal(mean[1:], covariance[1:, 1:]), np.linspace(-2, 3, 20_001)
    assert_same_shape(c.log_posterior(at), np.log([joint.pdf(np.c_[t * z, z]) @ np.abs(z) for t in at]), 2e-3)


def test_a_square_counts_both_roots(data):
    results = smf.ols("x ~ 1", data).fit(cov_type="fixed scale", cov_kwds={"scale": 1.0})
    c = results.contributions("Intercept ** 2", prior={"Intercept": stats.norm()})
    np.testing.assert_allclose(c.log_prior([0.01, 0.4]), stats.chi2(1).logpdf([0.01, 0.4]), atol=1e-3)
    np.testing.assert_allclose(c.credible_int(), stats.ncx2(1, data.x.sum() ** 2 / 31).ppf(ENDS) / 31, rtol=2e-3)


def test_a_difference_of_risks_agrees_with_a_grid():
    arms = pd.DataFrame({"x": [0] * 20 + [1] * 20, "y": [1] * 5 + [0] * 15 + [1] * 11 + [0] * 9})
    prior = {"Intercept": stats.norm(0, 1.5), "x": stats.norm(0, 1)}
    c = smf.logit("y ~ x", arms).fit(disp=0).contributions(unitlik.difference("x"), prior=prior)
    at, logit = np.array([-0.1, 0.1, 0.3, 0.5]), np.linspace(-8, 8, 8001)
    control = special.expit(logit)
    treated = np.clip(control + at[:, None], 1e-300, 1 - 1e-16)
    weights = prior["Intercept"].pdf(logit) * prior["x"].pdf(special.logit(treated) - logit) / treated / (1 - treated)
    likelihood = stats.binom.pmf(5, 20, control) * stats.binom.pmf(11, 20, treated)
    assert_same_shape(c.log_posterior(at), np.log((weights * likelihood).sum(axis=1)), 2e-3)
    np.testing.assert_allclose(c.log_prior(at), np.log(integrate.trapezoid(weights, logit)), atol=0.02)
    # The implied prior peaks at 0, so the curve excludes 0 where the data do not.
    assert c.support().lower > 0.04 and stats.fisher_exact([[5, 15], [11, 9]]).pvalue > 0.05
    with pytest.raises(unitlik.NoIntervalError, match="bends the integrated likelihood"):
        c.conf_int()
    assert c.leave_one_out(units=[0])["estimate"].item() == pytest.approx(c.drop(0).estimate)
    assert "bends the" in " ".join(c.summary().notes)


def test_every_form_of_one_prior_agrees(known):
    results, at = known[0], [0.2, 0.7, 1.3]
    expected = results.contributions("x", prior=NORMAL)
    forms = [
        lambda p: -(p["Intercept"] ** 2) / 8 - p["x"] ** 2 / 8 - p["z"] ** 2 / 2,
        lambda Intercept, x, z: -float(Intercept**2 / 8 + x**2 / 8 + z**2 / 2),
        stats.multivariate_normal(cov=np.diag([4, 4, 1])),
        {("z", "x"): stats.multivariate_normal(cov=np.diag([1, 4])), "Intercept": stats.Normal(mu=0, sigma=2)},
    ]
    for form in forms:
        c = results.contributions("x", prior=form)
        np.testing.assert_allclose(c.at(at), expected.at(at), atol=1e-4)
        assert_same_shape(c.log_prior(at), expected.log_prior(at))


def test_a_correlated_prior_conditions_the_other_parameters(known):
    results, at = known[0], np.array([0.0, 0.6, 1.2])
    prior = 0.1 * (np.eye(3) + 2)
    covariance = np.linalg.inv(results.model.exog.T @ results.model.exog + np.linalg.inv(prior))
    mean = covariance @ results.model.exog.T @ results.model.endog
    c = results.contributions("x", prior=stats.multivariate_normal(cov=prior))
    expected = stats.norm(mean[1], covariance[1, 1] ** 0.5).logpdf(at) - stats.norm(0, 0.3**0.5).logpdf(at)
    assert_same_shape(c.at(at).sum(), expected)


@pytest.mark.parametrize("by_name", [True, False])
@pytest.mark.parametrize("nuisance", [stats.laplace(0, 0.1), stats.uniform(0, 0.5)])
def test_priors_with_kinks_and_edges(data, nuisance, by_name):
    results, at = smf.logit("b ~ x", data).fit(disp=0), np.array([0.0, 1.0, 2.5])
    c = results.contributions(
        "x", prior={"Intercept": nuisance} if by_name else lambda p: nuisance.logpdf(p["Intercept"])
    )
    grid = np.linspace(-2, 2, 4001)[:-1] + 0.0005
    eta = grid[:, None, None] + at[:, None] * data.x.to_numpy()
    loglik = (eta * data.b.to_numpy() - np.logaddexp(0, eta)).sum(axis=2)
    assert_same_shape(c.at(at).sum(), np.log(nuisance.pdf(grid) @ np.exp(loglik)))


@settings(max_examples=6)
@given(st.integers(0, 12), st.integers(0, 40), st.floats(0.3, 5), st.floats(0.3, 5))
def test_a_bounded_parameter_has_a_beta_posterior(events, misses, a, b):
    c = proportion([events, 0], [events + misses, 1]).contributions("p", prior={"p": stats.beta(a, b)})
    np.testing.assert_allclose(c.credible_int(), stats.beta(a + events, b + misses + 1).ppf(ENDS), rtol=2e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("intercept", [stats.norm(0, 10), None])
def test_separation_with_a_proper_prior(intercept):
    x, y = np.arange(1.0, 9), np.repeat([0, 1], 4)
    c = binomial(x, y).contributions("x", prior={"x": stats.norm(0, 2.5), "Intercept": intercept})
    slopes, intercepts = np.linspace(-2, 14, 401), np.linspace(-80, 15, 301)[:, None]
    eta = intercepts[..., None] + slopes[:, None] * x
    density = np.exp((eta * y - np.logaddexp(0, eta)).sum(axis=2)) * (intercept.pdf(intercepts) if intercept else 1)
    shares = integrate.cumulative_trapezoid(density.sum(axis=0) * stats.norm(0, 2.5).pdf(slopes), initial=0)
    np.testing.assert_allclose(c.credible_int(), np.interp(ENDS, shares / shares[-1], slopes), atol=3e-3)
    assert np.isfinite(c.estimate) == (intercept is not None)
    if intercept is None:
        assert "rises without limit" in " ".join(str(c.summary()).split())
        with pytest.raises(ValueError, match="credible_int"):
            c.conf_int()


@pytest.mark.filterwarnings("ignore")
def test_improper_posteriors_are_errors(data):
    empty_cell = binomial([0] * 12 + [1] * 12, [0] * 12 + [1] * 5 + [0] * 7)
    with pytest.raises(ValueError, match=r"improper.*Intercept, x"):
        empty_cell.contributions("x", method="integrated")
    with pytest.raises(ValueError, match=r"improper.*C\(g\)\[T.3\]"):
        smf.glm("I(b * (g < 3)) ~ x + C(g)", data, family=sm.families.Binomial()).fit().contributions(
            prior=stats.norm()
        )
    # The intercept's range grows with the slope, which a Cauchy tail cannot offset.
    with pytest.raises(ValueError, match="improper"):
        binomial(np.arange(8.0), np.repeat([0, 1], 4)).contributions("x", prior={"x": stats.cauchy()})
    two_studies = unitlik.meta.estimates(pd.DataFrame({"estimate": [0.1, 0.9], "se": [0.2, 0.3]}), effects="random")
    with pytest.raises(ValueError, match=r"improper.*tau"):
        two_studies.contributions("tau", method="integrated")
    with pytest.raises(ValueError, match="improper"):
        proportion([0], [10]).contributions("p", prior=lambda p: -np.log(p * (1 - p)))


def test_aliased_and_constrained_fits_match_their_reduced_forms(data):
    at, prior = [0.2, 1.0], {"x": stats.norm(), "z": stats.norm(0, 0.2)}
    aliased = smf.poisson("b ~ x + z", data).fit(disp=0).contributions("x", prior=prior)
    twin = smf.glm("b ~ x + z + I(2 * z)", data, family=sm.families.Poisson()).fit().contributions("x", prior=prior)
    np.testing.assert_allclose(aliased.at(at), twin.at(at), atol=1e-4)
    tied = smf.glm("b ~ x + z", data, family=sm.families.Poisson()).fit_constrained("x = z")
    summed = smf.poisson("b ~ I(x + z)", data).fit(disp=0).contributions(prior=stats.norm())
    np.testing.assert_allclose(
        tied.contributions("x", prior=stats.norm()).credible_int(), summed.credible_int(), atol=1e-4
    )


def test_groups_add_their_rows_and_weights_count_as_rows(data):
    at, weights = [0.5, 2.0], 1 + data.g
    rows = smf.logit("b ~ x", data.loc[data.index.repeat(weights)]).fit(disp=0).contributions(prior=stats.norm())
    weighted = smf.glm("b ~ x", data, family=sm.families.Binomial(), freq_weights=weights).fit()
    groups = weighted.contributions("x", by="g", prior=stats.norm())
    np.testing.assert_allclose(groups.at(at), rows.at(at).groupby(data.g.repeat(weights).to_numpy()).sum(), atol=1e-5)


def test_answers_do_not_depend_on_what_was_asked_before(data):
    results = smf.logit("b ~ x", data).fit(disp=0)
    first, second = (results.contributions("x", prior=stats.t(4)) for _ in range(2))
    first.at([-9, 30])
    np.testing.assert_allclose(first.at([0.1, 12]), second.at([0.1, 12]), atol=1e-7)


def test_conflict_is_the_prior_predictive_p_value(known):
    results = known[0]
    for centre in (0.5, -1.0):
        c = results.contributions("x", prior={"x": stats.norm(centre, 0.4)})
        z = (results.params["x"] - centre) / np.hypot(results.bse["x"], 0.4)
        assert c.prior_conflict == pytest.approx(2 * stats.norm.sf(abs(z)), abs=5e-4)
        assert ("prior and the data conflict" in str(c.summary())) == (centre < 0)


def test_the_triplot_shows_a_posterior_far_from_the_likelihood(known):
    c = known[0].contributions("x", prior={"x": stats.norm(-2, 0.1)})
    lines = {line.get_gid(): line.get_xydata() for line in c.plot().lines}
    x, posterior = lines["posterior"].T
    assert x[0] < c.credible_int().lower < c.estimate < x[-1]
    assert np.nanmax(posterior) == pytest.approx(2)
    assert_same_shape(posterior, lines["prior"][:, 1] + lines["pooled"][:, 1], 1e-9)


def test_methods_stand_side_by_side(data):
    results = smf.ols("y ~ x", data).fit()
    axes = results.contributions("x").plot_methods(prior=stats.norm()).axes
    assert [ax.get_title().split()[0] for ax in axes] == ["estimated", "profile", "integrated"]
    assert len({(ax.get_xlim(), ax.get_ylim()) for ax in axes}) == 1
    for ax, options in zip(axes, [{"method": "estimated"}, {}, {"prior": stats.norm()}], strict=True):
        x, y = next(line for line in ax.lines if line.get_gid() == "pooled").get_data()
        np.testing.assert_allclose(y, 2 + results.contributions("x", **options).at(x).sum(), atol=1e-6)


def test_a_unit_keeps_its_colour_and_label_across_the_methods():
    data = pd.DataFrame({"x": [*range(1, 11), 17, 17, 17], "y": [*range(1, 11), 25, 25, 25]})
    axes = smf.ols("y ~ x", data).fit().contributions("x").plot_methods().axes
    colours = [{text.get_text(): text.get_color() for text in ax.texts if text.get_text()} for ax in axes]
    assert list(colours[0]) == ["rows 10, 11, 12  ×3"]
    assert colours[0] == colours[1] == colours[2]
    for ax in axes:
        for text in ax.texts:
            assert ax.get_ylim()[0] <= text.xy[1] <= ax.get_ylim()[1]


def test_panels_are_computed_all_the_way_to_a_distant_anchor(ols):
    c = ols.contributions("x")
    for figure in (c.plot_methods(["profile"], anchor=-3), c.plot_drop(0, anchor=-3)):
        x = next(line for line in figure.axes[0].lines if line.get_gid() == "pooled").get_xdata()
        assert np.diff(x).max() < 0.05 * np.ptp(x)


@pytest.mark.filterwarnings("ignore:Perfect separation")
def test_methods_under_separation_leave_out_the_estimated_panel(data):
    results = smf.glm("s ~ x", data.assign(s=(data.x > 0) * 1), family=sm.families.Binomial()).fit()
    c = results.contributions("x", prior={"Intercept": stats.norm(), "x": stats.norm()})
    assert [ax.get_title() for ax in c.plot_methods().axes] == ["profile", "integrated"]


def test_a_small_circle_is_integrated_all_the_way_round(data):
    results = smf.logit("b ~ 0 + x + z", data).fit(disp=0)
    profile = results.contributions("sqrt(x**2 + z**2)")._analysis.profile
    space = Space.of(Prior(None, profile.likelihood, profile.focus), profile.likelihood)
    u, steps = space.place(profile.peak_theta)
    margin = MarginalDensity(space, profile.focus, local_modes(Slice(space), [u[None]], steps))
    angles = np.linspace(0, 2 * np.pi, 100, endpoint=False)
    for radius in (1, 0.06, 0.003, 1e-6):
        circle = [results.model.loglike(radius * each) for each in np.c_[np.cos(angles), np.sin(angles)]]
        expected = special.logsumexp(circle, b=radius * angles[1])
        assert margin(radius)[0] == pytest.approx(expected, abs=1e-3)


def test_parameters_are_drawn_from_the_prior(ols):
    prior = NORMAL | {"scale": stats.invgamma(5)}
    draws = ols.contributions("x", prior=prior)._analysis.curve.draw_parameters(2000, np.random.default_rng(1))
    assert stats.kstest(draws[:, 1], prior["x"].cdf).pvalue > 0.01
    assert stats.kstest(draws[:, 3] ** 2, prior["scale"].cdf).pvalue > 0.01


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ({"X": stats.norm()}, "Did you mean 'x'"),
        ({"x": stats.norm}, "Call it"),
        ({"x": stats.poisson(2)}, "continuous"),
        ({"x": (0, 1)}, "continuous"),
        ({"x": stats.norm(0, -1)}, "scale above 0"),
        ({"x": stats.norm([0, 1])}, "single numbers"),
        ({"sigma": stats.uniform(-2, 1)}, "allows none"),
        ({"sigma": stats.expon(), "scale": stats.expon()}, "two priors"),
        ({"x + z": stats.norm()}, "not a monotone function of one"),
        (lambda p: p["w"], "'w' that the fit lacks"),
        (lambda p: -np.inf, "not finite"),
        ("flat", "must map parameter names"),
    ],
)
def test_a_bad_prior_is_named(ols, prior, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ols.contributions("x", prior=prior)


def test_calls_that_need_a_prior_say_so(ols):
    with pytest.raises(ValueError, match="needs a prior"):
        ols.contributions("x").credible_int()
    with pytest.raises(ValueError, match="no effect with method='profile'"):
        ols.contributions("x", method="profile", prior=NORMAL)


@pytest.mark.parametrize("focus", ["x1", "x1 + x3"])
def test_twelve_parameters_agree_with_a_long_run_of_emcee(focus):
    run = json.loads((Path(__file__).parents[1] / "data" / "sampler.json").read_text())
    results = sm.GLM(run["y"], run["design"], sm.families.Binomial()).fit()
    c = results.contributions(focus, prior=dict.fromkeys(results.model.exog_names, stats.norm(0, run["prior_sd"])))
    quantiles, errors = np.array([run["foci"][focus][name] for name in ("quantiles", "errors")])[:, [0, 1, 3, 4]]
    assert (np.abs(np.sort([*c.credible_int(), *c.credible_int(0.5)]) - quantiles) < 4 * errors).all()
    assert errors.max() < 0.01 * np.ptp(quantiles)
    assert c.integration_error < 0.01


@pytest.mark.slow
def test_a_product_counts_both_signs_of_its_factors_and_has_no_test_on_its_cusp():
    def log_density(t, means, sd):
        x = np.outer([1, -1], np.exp(u := np.linspace(-30, 4, 20001)))
        both = stats.norm.pdf(x, means[0], sd) * stats.norm.pdf(t / x, means[1], sd)
        return np.log(integrate.trapezoid(both, u).sum())

    def exact(t):
        return log_density(t, observed * 25 / 26, 26**-0.5) - log_density(t, [0, 0], 1)

    observed = np.array([0.8, 0.2])
    rows = pd.DataFrame({"x": [5, 0, 0], "z": [0, 5, 0], "y": [*(5 * observed), 1]})
    results = smf.glm("y ~ 0 + x + z", rows).fit(scale=1.0)
    result = results.contributions("x * z", prior={"x": stats.norm(), "z": stats.norm()})
    values = [-0.5, 0.01, 0.3, 1e-5, -1e-3]
    found = result.split(values)
    misses = np.abs(found["integrated"] - [exact(t) - exact(result.estimate) for t in values]).to_numpy()
    assert (misses[:3] < 2e-3).all()
    assert (misses[3:] < found["error"].to_numpy()[3:]).all()
    assert result.log_prior([6.0]).item() == pytest.approx(np.log(special.k0(6.0) / np.pi), abs=5e-3)
    with pytest.raises(unitlik.SearchError, match="implied prior is infinite"):
        result.test(0)


def test_random_slopes_agree_with_a_grid_over_the_covariance_matrix():
    rng, groups, times = np.random.default_rng(4), 14, np.arange(5.0) - 1
    design = np.c_[np.ones(5), times]
    y = rng.multivariate_normal([0, 1], [[0.5, 0.2], [0.2, 0.1]], groups) @ design.T + rng.normal(size=(groups, 5))
    frame = pd.DataFrame({"y": y.ravel(), "t": np.tile(times, groups), "g": np.repeat(np.arange(groups), 5)})
    fit = smf.mixedlm("y ~ t", frame, groups="g", re_formula="~t").fit(method="powell")
    c = fit.contributions("t", prior={"t": stats.norm(0, 5)})

    # Each group's own line is normal round the mean one, whose intercept integrates out in closed form.
    lines, misfits, *_ = np.linalg.lstsq(design, y.T)
    nodes, weights = np.polynomial.legendre.leggauss(24)
    axes = np.exp(np.linspace(-9, 4, 36)), np.exp(np.linspace(-11, 3, 36)), nodes, np.exp(np.linspace(-1, 1, 17))
    first, second, correlation, residual = np.meshgrid(*axes, indexing="ij", sparse=True)
    within, scatter = np.linalg.inv(design.T @ design), np.cov(lines) * (groups - 1)
    a, d = first + residual * within[0, 0], second + residual * within[1, 1]
    b = correlation * np.sqrt(first * second) + residual * within[0, 1]
    determinant = a * d - b * b
    logs = -(groups - 1) / 2 * np.log(determinant) - np.log(d) / 2 - 1.5 * groups * np.log(residual)
    logs -= (d * scatter[0, 0] + a * scatter[1, 1] - 2 * b * scatter[0, 1]) / determinant / 2
    logs += 1.5 * np.log(first * second) + np.log(weights)[:, None] - misfits.sum() / residual / 2
    values = lines[1].mean() + np.array([0, -0.4, -0.2, 0.1, 0.3])
    expected = np.array([special.logsumexp(logs - groups * (t - values[0]) ** 2 / d / 2) for t in values])
    found = c.at(values).sum().to_numpy()
    assert found - found[0] == pytest.approx(expected - expected[0], abs=0.01)
    assert c.integration_error < 0.01
