from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from trial_data import ByHand, assert_constrained_maximum, simulated_trial

import unitlik
from unitlik import incremental_cost, incremental_effect

CRIME = sm.datasets.statecrime.load_pandas().data
OLS = smf.ols("murder ~ poverty + urban + single", CRIME).fit()
TRIAL = simulated_trial(120)
POISSON_DATA = TRIAL.assign(
    y=(TRIAL["cost"] // 1500).astype(int), a=(TRIAL["age"] - 60) / 10, b=1 * (TRIAL["arm"] == "new")
)
POISSON = smf.glm("y ~ a + b + effect", POISSON_DATA, family=sm.families.Poisson()).fit()
SURFACE = OLS.contributions(("poverty", "urban"))


def normal_rows(poverty, urban):
    left = CRIME["murder"] - poverty * CRIME["poverty"] - urban * CRIME["urban"]
    residuals = sm.OLS(left, sm.add_constant(CRIME["single"])).fit().resid
    return stats.norm.logpdf(residuals, scale=residuals.std(ddof=0))


def poisson_rows(a, b):
    data = POISSON_DATA
    model = sm.GLM(
        data["y"], sm.add_constant(data["effect"]), sm.families.Poisson(), offset=a * data["a"] + b * data["b"]
    )
    return stats.poisson.logpmf(data["y"], model.fit(tol=1e-13).mu)


@pytest.mark.parametrize(
    ("results", "foci", "rows"),
    [
        (OLS, ["poverty", "urban"], normal_rows),
        (POISSON, ("exp(a)", "a + b"), lambda first, second: poisson_rows(np.log(first), second - np.log(first))),
        (POISSON, ("a / b", "b"), lambda ratio, b: poisson_rows(ratio * b, b)),
        (POISSON, ("b", lambda a, b: a + b**3), lambda b, second: poisson_rows(second - b**3, b)),
    ],
)
def test_unit_surfaces_against_refits_on_the_grid_and_off_it(results, foci, rows):
    surface = results.contributions(foci, grid=19 if callable(foci[1]) else None)
    top, surfaces = rows(*surface.estimate), surface.surfaces
    assert_allclose(surfaces.sum().to_numpy().reshape(surface.pooled.shape), surface.pooled, atol=1e-6)
    assert surface.pooled.max(axis=None) == pytest.approx(0, abs=1e-9)
    for point in surfaces.columns[[7, 200, -30]]:
        assert_allclose(surfaces[point], rows(*point) - top, atol=1e-6)
    point = 1.1 * np.array(surface.estimate)
    assert_allclose(surface.at(point).iloc[:, 0], rows(*point) - top, atol=1e-6)
    assert (surface.at(*surface.estimate) == 0).all(axis=None)


def test_two_curved_foci():
    surface = POISSON.contributions(("a + b ** 3", "exp(a) - b"), grid=5)
    first, second = surface.grid[0][1], surface.grid[1][3]
    b = optimize.brentq(lambda b: np.exp(first - b**3) - b - second, -3, 3, xtol=1e-14)
    expected = poisson_rows(first - b**3, b) - poisson_rows(*POISSON.params[["a", "b"]])
    assert_allclose(surface.surfaces[first, second], expected, atol=1e-6)


def test_the_plane_of_a_trial_with_gamma_costs_and_a_binary_effect():
    found = unitlik.cost_effectiveness(TRIAL, effect="ok", control="usual", cost_family="gamma")
    surface = found.contributions((incremental_effect(), incremental_cost()), grid=([0.0, 0.1], [400, 500]))
    by_hand = ByHand(TRIAL, "gamma", True)
    theta = surface.path.iloc[-1]
    assert_constrained_maximum(by_hand, theta, found.bse, by_hand.increments, np.array([0.1, 500]))
    assert_allclose(surface.pooled.iloc[1, 1], by_hand.terms(theta).sum() - found.llf, atol=1e-6)


@given(st.floats(-0.5, 1), st.floats(-0.1, 0.1), st.floats(0.001, 0.5))
def test_for_least_squares_the_test_and_region_are_the_f_tests(poverty, urban, alpha):
    expected = OLS.f_test((np.eye(4)[1:3], [poverty, urban]))
    assert_allclose(SURFACE.test((poverty, urban)), [expected.fvalue, expected.pvalue], rtol=1e-7)
    assert ((poverty, urban) in SURFACE.conf_region(alpha)) == (expected.pvalue > alpha)


def test_region_has_an_exact_boundary_and_scheffes_bounds():
    region = SURFACE.conf_region(0.1)
    assert_allclose(
        [OLS.f_test((np.eye(4)[1:3], point)).pvalue for point in region.boundary.to_numpy()], 0.1, atol=1e-6
    )
    reach = np.sqrt(2 * stats.f.ppf(0.9, 2, OLS.df_resid)) * OLS.bse["urban"]
    assert_allclose(region.bounds[1], OLS.params["urban"] + np.array([-reach, reach]))
    assert_allclose(SURFACE.margins[0].conf_int(), OLS.conf_int().loc["poverty"])


def test_without_a_dispersion_the_test_is_the_likelihood_ratio():
    smaller = smf.glm("y ~ effect", POISSON_DATA, family=sm.families.Poisson()).fit()
    statistic = 2 * (POISSON.llf - smaller.llf)
    assert_allclose(POISSON.contributions(("a", "b")).test(0, 0), [statistic, stats.chi2.sf(statistic, 2)], rtol=1e-7)


def test_a_robust_region_holds_the_fits_own_ellipse():
    robust = OLS.model.fit(cov_type="HC1", use_t=True)
    block = np.ix_([1, 2], [1, 2])
    ratios = np.linalg.eigvals(
        np.linalg.solve(OLS.cov_params().to_numpy()[block], robust.cov_params().to_numpy()[block])
    )
    # At least the fit's own, and no more than the bias that HC3 allows for, on the degrees of freedom of either focus.
    jackknife = OLS.model.fit(cov_type="HC3").cov_params().to_numpy()[block]
    most = np.linalg.eigvals(np.linalg.solve(OLS.cov_params().to_numpy()[block], jackknife)).max()
    surface = robust.contributions(("poverty", "urban"))
    df = min(margin._analysis.reference.df for margin in surface.margins)
    ratio = OLS.df_resid * np.expm1(2 * surface.conf_region().drop / OLS.nobs) / (2 * stats.f.ppf(0.95, 2, df))
    assert ratios.max() <= ratio < most


@pytest.mark.parametrize("foci", [("between", "within"), ("within", "between")])
@pytest.mark.parametrize("family", [sm.families.Gaussian(), sm.families.Poisson()], ids=["normal", "Poisson"])
def test_a_region_is_stretched_along_the_focus_with_the_larger_design_effect(foci, family):
    rng, site = np.random.default_rng(0), np.repeat(np.arange(150), 20)
    data = pd.DataFrame({"between": site % 2, "within": rng.normal(size=len(site))})
    data["y"] = rng.poisson(rng.gamma(4, 1, 150)[site])
    robust = smf.glm("y ~ between + within", data, family=family).fit(cov_type="cluster", cov_kwds={"groups": site})
    surface, covariance = robust.contributions(foci), robust.cov_params().loc[list(foci), list(foci)]
    region = surface.conf_region()
    away = region.boundary - robust.params[list(foci)]
    wald = (away @ np.linalg.inv(covariance) * away.to_numpy()).sum(axis=1) / stats.chi2.isf(0.05, 2)
    # The model's estimates are uncorrelated. The least such ellipse that holds one with correlation r touches it twice.
    r = abs(covariance.iloc[0, 1]) / np.sqrt(np.diag(covariance).prod())
    assert wald.min() > 1
    assert_allclose([wald.min(), wald.max()], [1, (1 + r) / (1 - r)], rtol=0.1)
    assert_allclose([surface.test(point).pvalue for point in region.boundary.to_numpy()[::9]], 0.05, rtol=1e-5)
    assert_allclose(region.boundary.agg(["min", "max"]).T, region.bounds, rtol=0.01)
    assert [tuple(surface.estimate + each * away.to_numpy()[5]) in region for each in (0, 0.99, 1.01)] == [
        True,
        True,
        False,
    ]
    assert surface.test(1e9, 1e9).pvalue < 1e-100
    assert "stretched along between" in str(surface.summary())


def test_mean_and_sigma_with_nothing_left_to_maximise():
    y = CRIME["poverty"]
    surface = smf.ols("poverty ~ 1", CRIME).fit().contributions(("Intercept", "sigma"))
    expected = stats.norm.logpdf(y, 13, 4) - stats.norm.logpdf(y, y.mean(), y.std(ddof=0))
    assert_allclose(surface.at(13, 4).iloc[:, 0], expected, atol=1e-9)
    assert surface.test(13, -1).pvalue == 0
    assert np.isfinite(surface.pooled).all(axis=None)


def test_estimated_surfaces_hold_the_rest_still():
    surface = OLS.contributions(("poverty", "poverty + urban"), method="estimated")
    moved = OLS.resid - (0.5 - OLS.params["poverty"]) * CRIME["poverty"] - (0.02 - OLS.params["urban"]) * CRIME["urban"]
    assert_allclose(surface.at(0.5, 0.52).iloc[:, 0], (OLS.resid**2 - moved**2) / (2 * OLS.ssr / 51), atol=1e-8)
    assert_allclose(surface.test(0.5, 0.52), SURFACE.test(0.5, 0.02))
    assert "too narrow" in str(surface.summary())


def test_separation_and_boundaries():
    cells = pd.DataFrame({"g": list("abc"), "events": [4, 0, 7], "others": [8, 12, 5]})
    surface = (
        smf.glm("events + others ~ g", cells, family=sm.families.Binomial())
        .fit()
        .contributions(("g[T.b]", "g[T.c]"), grid=7)
    )
    assert surface.estimate[0] == -np.inf
    assert surface.conf_region().bounds[0].reasons[0] == "unbounded"
    top = stats.binom.logpmf([4, 7], 12, [4 / 12, 7 / 12]).sum()

    def misfit(base):
        return -stats.binom.logpmf([4, 0, 7], 12, 1 / (1 + np.exp(-base - np.array([0, -2, 1.5])))).sum()

    assert_allclose(surface.at(-2, 1.5).sum(), -optimize.minimize_scalar(misfit).fun - top, atol=1e-6)
    assert "unbounded" in str(surface.summary())
    assert surface.plot().get_xlabel() == "g[T.b]"


def test_groups_tables_and_pictures():
    grouped = POISSON.contributions(("a", "b"), by="site")
    rows = POISSON.contributions(("a", "b")).at([(0, 0), (0.2, 0.1)])
    assert_allclose(grouped.at([0, 0.2], [0, 0.1]), rows.groupby(TRIAL["site"]).sum(), atol=1e-9)
    assert_allclose(grouped.to_frame().groupby(["first", "second"])["loglik"].sum(), grouped.pooled.stack(), atol=1e-6)
    assert {text.get_text() for text in grouped.plot().texts} >= set("abcd")
    assert [ax.get_title() for ax in grouped.plot_units().axes[:5]] == [*"abcd", "pooled: their sum"]

    assert_allclose(SURFACE.units["shift[urban]"], -OLS.get_influence().dfbeta[:, 2], atol=1e-9)
    ax = SURFACE.plot()
    assert "without District of Columbia" in {text.get_text() for text in ax.texts}
    edge = next(each for each in ax.collections if each.get_gid() == "contour 95%").get_paths()[0].vertices
    assert_allclose([OLS.f_test((np.eye(4)[1:3], point)).pvalue for point in edge[::40]], 0.05, atol=1e-4)
    assert "District of Columbia" in SURFACE._repr_html_()


@pytest.mark.parametrize(
    ("foci", "options", "message"),
    [
        (("poverty", "exp(2 * poverty)"), {}, "determine each other"),
        (("poverty", "urban", "single"), {}, "two for surfaces"),
        (("poverty", "urbane"), {}, "Did you mean 'urban'"),
        (("poverty", "urban"), {"grid": [0, 1, 2]}, "two lists"),
        (("poverty", "urban"), {"grid": 5000}, "coarser"),
        (("poverty", "urban"), {"method": "modified"}, "each alone"),
    ],
)
def test_bad_input_names_its_cause(foci, options, message):
    with pytest.raises(ValueError, match=message):
        OLS.contributions(foci, **options)


def test_a_far_point_takes_the_higher_of_two_ridges():
    # Simulated. At this point either arm's costs may take the strain.
    costs = [
        np.array([921, 1304, 3457, 1725, 1691, 2711, 288, 572, 130, 2199, 3880, 960, 4069, 2644, 1950]),
        np.array([4949, 3432, 6943, 3419, 6733, 5254, 11587, 2086, 10981]),
    ]
    effects = [
        np.array(
            [0.678, 0.264, 0.74, 0.715, 0.576, 0.61, 0.875, 0.567, 0.593, 0.771, 0.668, 0.575, 0.433, 0.76, 0.649]
        ),
        np.array([0.499, 0.409, 0.387, 0.483, 0.685, 0.792, 0.324, 0.562, 0.434]),
    ]
    arm = np.repeat(["usual", "new"], [len(each) for each in costs])
    data = pd.DataFrame({"arm": arm, "cost": np.concatenate(costs), "effect": np.concatenate(effects)})
    point, shapes = (-0.434, 1821), np.geomspace(0.2, 20, 300)[:, None, None]

    def heights(arm, mean_cost, mean_effect):
        """An arm's log-likelihood at each pair of means, with the rest maximised by a grid and by least squares."""
        gamma = stats.gamma.logpdf(costs[arm], shapes, scale=mean_cost[:, None] / shapes).sum(axis=2).max(axis=0)
        x, y = costs[arm] - mean_cost[:, None], effects[arm] - mean_effect[:, None]
        squares = (y * y).sum(axis=1) - (x @ y.T) ** 2 / (x * x).sum(axis=1)[:, None]
        return gamma[:, None] - len(costs[arm]) / 2 * np.log(squares)

    mean_cost, mean_effect = np.linspace(500, 8000, 300), np.linspace(0.2, 1.2, 400)
    top = sum(heights(arm, mean_cost, mean_effect).max() for arm in (0, 1))
    held = (heights(0, mean_cost, mean_effect) + heights(1, mean_cost + point[1], mean_effect + point[0])).max()
    fit = unitlik.cost_effectiveness(data, control="usual", cost_family="gamma")
    surface = fit.contributions((incremental_effect(), incremental_cost()))
    assert surface.at(point).sum().item() == pytest.approx(held - top, abs=0.01)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("spread", [0.0, 1.0])
def test_the_drawn_surface_of_a_mixed_model_is_its_dense_likelihood(spread):
    """With no spread between the groups, their variance is 0 over part of the picture."""
    rng, site = np.random.default_rng(3), np.arange(48) // 4
    data = pd.DataFrame({"site": site, "a": rng.normal(size=48), "b": rng.normal(size=12)[site]})
    data["y"] = data.a + data.b + spread * rng.normal(size=12)[site] + rng.normal(size=48)
    pair = smf.mixedlm("y ~ a + b", data, groups="site").fit(reml=False).contributions(("a", "b"))._pair
    drawn = replace(pair, drawn_to=pair.deepest)

    def height(a, b):
        residuals = (data.y - a * data.a - b * data.b).to_numpy()
        residuals = residuals - residuals.mean()

        def depth(ratio):
            shape = np.eye(48) + ratio * (site[:, None] == site)
            return 24 * np.log(residuals @ np.linalg.solve(shape, residuals)) + np.linalg.slogdet(shape)[1] / 2

        return -min(optimize.minimize_scalar(depth, bounds=(0, 30), method="bounded").fun, depth(0))

    places = np.argwhere(drawn.states[..., -1] > -pair.deepest)[::37]
    heights = [height(drawn.positions[0][row], drawn.positions[1][column]) for row, column in places]
    top = height(*(each.estimate for each in pair.margins))
    assert_allclose(drawn.states[*places.T, -1], np.array(heights) - top, atol=0.02)


def test_a_drawn_surface_with_no_excess_zeros_agrees_with_direct_maximisation():
    rng = np.random.default_rng(3)
    data = pd.DataFrame(rng.normal(size=(40, 2)), columns=["a", "b"])
    data["y"] = rng.binomial(8, special.expit(0.4 * data.a + 0.3 * data.b - 1))
    pair = sm.ZeroInflatedPoisson.from_formula("y ~ a + b", data).fit(disp=0).contributions(("a", "b"))._pair
    drawn, y = replace(pair, drawn_to=pair.deepest), data.y.to_numpy()
    assert pair.margins[0].profile.mode.flat.size

    def height(a, b):
        def depth(others):
            chances = stats.poisson.pmf(y, np.exp(others[0] + a * data.a.to_numpy() + b * data.b.to_numpy()))
            return -np.log(others[1] * (y == 0) + (1 - others[1]) * chances).sum()

        return -min(optimize.minimize(depth, [0.5, each], bounds=[(-3, 3), (0, 0.9)]).fun for each in (0, 0.3))

    places = np.argwhere(drawn.states[..., -1] > -pair.deepest)[::61]
    heights = [height(drawn.positions[0][row], drawn.positions[1][column]) for row, column in places]
    top = height(*(each.estimate for each in pair.margins))
    assert_allclose(drawn.states[*places.T, -1], np.array(heights) - top, atol=1e-3)
