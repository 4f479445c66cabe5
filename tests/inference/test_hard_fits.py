"""Fits on which Wald intervals and R's confint fail. Expected values are from direct maximisation in one dimension."""

import pickle

import numpy as np
import oracle
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from reference import DROP
from scipy import optimize, special, stats

import unitlik

families, links = sm.families, sm.families.links
pytestmark = pytest.mark.filterwarnings("ignore:::statsmodels")
inf = np.inf
EMPTY_CELL = {"x": [0] * 12 + [1] * 12, "y": [0] * 12 + [1] * 5 + [0] * 7}
DOSES = {"x": range(4), "y": [2, 4, 8, 10], "no": [8, 6, 2, 0]}
STEEP = {"x": range(1, 7), "y": [1, 0, 3, 2, 9, 30]}
SPLIT = {"x": range(1, 9), "y": [0] * 4 + [1] * 4}
RARE = {"x": [0] * 20 + [1] * 20, "y": [1] + [0] * 19 + [1] * 6 + [0] * 14}


def glm(formula, columns, family=None, **options):
    return smf.glm(formula, pd.DataFrame(columns), family=family or families.Binomial(), **options)


@pytest.mark.parametrize(
    ("model", "options", "expected", "words"),
    [
        (glm("y ~ x", EMPTY_CELL), {}, (inf, 1.130704, inf), "separation"),
        (glm("y ~ 1", {"y": [0] * 8}), {}, (-inf, -inf, -1.304290), "separation"),
        (glm("y ~ x", SPLIT), {}, (inf, 0.801812, inf), "separation"),
        (
            glm("y ~ g", {"g": list("aaabbb"), "y": [2, 4, 3, 0, 0, 0]}, families.Poisson()),
            {},
            (-inf, -inf, -1.435915),
            "empty",
        ),
        (glm("y + no ~ x", DOSES, families.Binomial(links.Log())), {}, (0.425508, 0.244911, 0.687499), "boundary"),
        (glm("y + no ~ x", DOSES, families.Binomial(links.Identity())), {}, (0.269165, 0.182286, 0.319808), "boundary"),
        (glm("y ~ x", STEEP, families.Poisson()), {"maxiter": 2}, (0.961683, 0.677478, 1.302028), "not converged"),
        (glm("y ~ 1", {"y": [2, 5, 3, 4]}, families.Poisson()), {}, (1.252763, 0.678930, 1.734578), "Wald"),
        (glm("y ~ x", RARE), {}, (2.097141, 0.186310, 5.093908), "Wald"),
    ],
)
def test_known_answers_with_a_readable_summary_and_plots(model, options, expected, words):
    c = model.fit(**options).contributions()
    np.testing.assert_allclose([c.estimate, *c.conf_int()], expected, atol=1e-6)
    assert c.conf_int().reasons == tuple("unbounded" if np.isinf(end) else "crossed" for end in expected[1:])
    assert words in " ".join(str(c.summary()).split()) and "nan" not in str(c.summary())
    assert np.isfinite(c.curves).all(axis=None)
    assert np.isfinite(c.plot().get_ylim()).all() and np.isfinite(c.plot_forest().get_xlim()).all()


def test_p_value_of_a_rare_event():
    assert glm("y ~ x", RARE).fit().contributions().test(0).pvalue == pytest.approx(0.029763, abs=1e-6)


@pytest.mark.parametrize("focus", ["exp(x)", lambda p: np.exp(p["x"])])
def test_an_odds_ratio_under_separation(focus):
    c = glm("y ~ x", EMPTY_CELL).fit().contributions(focus)
    np.testing.assert_allclose([c.estimate, *c.conf_int()], np.exp([inf, 1.130704, inf]), rtol=1e-6)


@pytest.mark.parametrize("null", [0, -0.02, 0.05])
def test_an_average_beside_an_empty_cell_is_profiled_to_either_side_of_no_effect(null):
    rng = np.random.default_rng(0)
    x, rare = rng.normal(size=400), np.arange(400) < 12
    y = rng.binomial(1, special.expit(x - 1)) * ~rare
    fit = glm("y ~ x + rare", {"x": x, "y": y, "rare": rare * 1}).fit()

    def drop(others):
        eta = others[0] + others[1] * x
        effect = optimize.brentq(lambda b: np.mean(special.expit(eta + b) - special.expit(eta)) - null, -20, 20)
        return fit.llf - stats.bernoulli.logpmf(y, special.expit(eta + effect * rare)).sum()

    expected = 2 * optimize.minimize(drop, [-1, 1]).fun
    assert fit.contributions(unitlik.difference("rare")).test(null).statistic == pytest.approx(expected, rel=1e-6)


def test_a_risk_difference_is_finite_under_separation():
    c = glm("y ~ x", EMPTY_CELL).fit().contributions("expit(Intercept + x) - expit(Intercept)")

    def profile(difference):
        risk = np.linspace(max(0, -difference), min(1, 1 - difference), 200_001)
        return (stats.binom.logpmf(0, 12, risk) + stats.binom.logpmf(5, 12, np.clip(risk + difference, 0, 1))).max()

    assert c.estimate == pytest.approx(5 / 12)
    values = [-0.2, 0.02, *c.conf_int()]
    np.testing.assert_allclose(c.at(values).sum(), [profile(each) - profile(5 / 12) for each in values], atol=1e-6)


@pytest.mark.parametrize(
    ("x", "g", "event", "alpha", "steep"),
    [
        ([-38, 161, 1, 35, 85, -24, -216, 121, -102, -63, -12, -86], "cabcaaacbbcb", 5, 0.05, []),
        ([129, 52, 51, 29, 39, -90, -49, -101, -221, 137, -131], "aacbabbbcac", 2, 0.1, [[-537, 740, 1081, -792, 416]]),
    ],
)
def test_an_average_under_complete_separation_follows_the_highest_ridge(x, g, event, alpha, steep):
    rows = np.arange(len(x))
    fit = glm(
        "y ~ arm + x + g", {"y": (rows == event) * 1, "arm": rows % 2, "x": np.divide(x, 100), "g": list(g)}
    ).fit()
    X, signs, is_arm = fit.model.exog, 2 * fit.model.endog - 1, np.array(fit.model.exog_names) == "arm"

    def drop(b):
        return -special.log_expit(signs * (X @ b)).sum()

    def difference(b):
        return np.mean(special.expit(np.where(is_arm, 1, X) @ b) - special.expit(np.where(is_arm, 0, X) @ b))

    interval = fit.contributions(unitlik.difference("arm"), method="profile").conf_int(alpha, rule="chi2")
    for end in interval:
        held = {"type": "eq", "fun": lambda b, end=end: difference(b) - end}
        starts = [*steep, *np.random.default_rng(0).normal(0, 4, (25, 5))]
        found = [optimize.minimize(drop, start, method="SLSQP", constraints=held, tol=1e-10).x for start in starts]
        least = min(drop(b) for b in found if abs(difference(b) - end) < 1e-8)
        assert least == pytest.approx(stats.chi2.isf(alpha, 1) / 2, abs=1e-4)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([-46, -122, 34, 22, 146, -12, -132, 2, -135, 7, -54, 136, 88, -114, 117, 16, -23], "11011101011110110"),
        ([38, -29, 138, -130, -27, 15, 60, -39, -44, -113, 19, -194, 42, -29, 188], "111000111010111"),
        ([-65, 136, -196, -30, 32, 74, -123, 77, 95, -29, -50, 7, -259, 28], "01000100000001"),
    ],
)
def test_an_average_slope_follows_the_ridge_of_a_steeper_fit(x, y):
    fit = glm("y ~ arm + x", {"y": list(map(int, y)), "arm": np.arange(len(x)) % 2, "x": np.divide(x, 100)}).fit()
    X, signs = fit.model.exog, 2 * fit.model.endog - 1

    def slope(b):
        return b[2] * stats.logistic.pdf(X @ b).mean()

    def contributions():
        return fit.contributions(unitlik.slope("x"), method="profile")

    # The interval is the range of the slope over the coefficients that are above the cut.
    above = {"type": "ineq", "fun": lambda b: special.log_expit(signs * (X @ b)).sum() - fit.llf + DROP}
    starts = np.random.default_rng(0).normal(fit.params.clip(-12, 12), 5, (40, 3))
    found = [
        optimize.minimize(lambda b, side=side: side * slope(b), start, method="SLSQP", constraints=above, tol=1e-10).x
        for start in starts
        for side in (-1, 1)
    ]
    slopes = [slope(b) for b in found if above["fun"](b) > -1e-7]
    ends = [min(slopes), max(slopes)]
    np.testing.assert_allclose(contributions().conf_int(rule="chi2"), ends, atol=1e-5)
    np.testing.assert_allclose(contributions().at(ends).sum(), -DROP, atol=1e-4)
    twins = unitlik.imputed([fit, glm("y ~ arm + x", fit.model.data.frame).fit()])
    pooled = twins.contributions(unitlik.slope("x"), method="profile")
    np.testing.assert_allclose(pooled.conf_int(rule="chi2"), ends, atol=1e-5)


def test_a_separated_difference_is_tested_on_the_ridge_that_its_interval_ends_on():
    x = np.divide([10, -190, -194, -141, -80, -73, -46, -19, -87, 0, 59, 27, 88, 183], 100)
    data = {"y": list(map(int, "00000000000011")), "g": list("20100120210010"), "arm": np.arange(len(x)) % 2, "x": x}
    fit, focus = glm("y ~ arm + x + C(g)", data).fit(), unitlik.difference("arm")
    lower = fit.contributions(focus).conf_int(0.2, rule="chi2").lower
    assert fit.contributions(focus).test(lower, rule="chi2").pvalue == pytest.approx(0.2, abs=1e-3)
    assert fit.contributions(focus).at(lower).sum().item() == pytest.approx(-stats.chi2.isf(0.2, 1) / 2, abs=1e-3)


def test_a_flat_profile_is_the_whole_line():
    c = glm("y ~ x + z", SPLIT | {"z": [0.3, 1, 2, 0.1, 0.5, 0.9, -1, 3]}).fit().contributions("z")
    assert c.conf_int() == (-inf, inf) and c.test(7).pvalue == pytest.approx(1, abs=1e-3)
    assert "not determined" in str(c.summary())
    c.plot()


def test_an_interval_can_end_on_the_boundary():
    model = glm("y ~ 1", {"y": [0] * 5}, families.Binomial(links.Identity()))
    interval = model.fit().contributions().conf_int()
    np.testing.assert_allclose(interval, [0, 1 - np.exp(-DROP / 5)], atol=1e-8)
    assert interval.reasons == ("boundary", "crossed")


def same_curves(c, twin, rows=slice(None), scale=1.0, atol=1e-6):
    values = twin.grid[[0, 30, 90]]
    np.testing.assert_allclose(c.at(values * scale).to_numpy()[rows], twin.at(values), atol=atol)
    np.testing.assert_allclose(np.divide(c.conf_int(), scale), twin.conf_int(), atol=atol)


def poisson(formula, data, **options):
    return glm(formula, data, families.Poisson(), **options).fit()


@pytest.mark.parametrize("level", ["A", "D"])
@pytest.mark.parametrize("link", [links.Logit, links.Probit, links.CLogLog])
def test_a_level_with_no_events_is_as_if_removed(data, level, link):
    empty = (data.site == level).to_numpy()
    data.loc[empty, "event"] = 0
    c, twin = (
        glm("event ~ x + site", rows, families.Binomial(link())).fit().contributions("x")
        for rows in (data, data[~empty])
    )
    same_curves(c, twin, ~empty)
    np.testing.assert_allclose(c.curves[empty], 0, atol=1e-8)


@pytest.mark.parametrize("fit", [poisson, lambda formula, data: smf.ols(formula, data).fit()])
def test_aliased_columns_are_as_if_removed(data, fit):
    aliased = fit("visits ~ x + z + w + I(z - 3 * w)", data)
    same_curves(aliased.contributions("x"), fit("visits ~ x + z + w", data).contributions("x"))
    same_curves(aliased.contributions("z + I(z - 3 * w)"), fit("visits ~ x + z + w", data).contributions("z"))
    for focus in ("z", "exp(w)", lambda p: p["I(z - 3 * w)"]):
        with pytest.raises(ValueError, match=r"not estimable.*z, w, I\(z - 3 \* w\)"):
            aliased.contributions(focus)


def test_an_empty_interaction_cell(data):
    data = data[~((data.site == "B") & (data.w == 2))].assign(cell=lambda d: d.site + d.w.astype(str))
    fit = poisson("visits ~ x + site * C(w)", data)
    same_curves(fit.contributions("x"), poisson("visits ~ x + cell", data).contributions("x"))
    with pytest.raises(ValueError, match="not estimable"):
        fit.contributions("site[T.B]:C(w)[T.2]")


@pytest.mark.parametrize("fit", [poisson, lambda formula, data: smf.ols(formula, data).fit()])
@pytest.mark.parametrize(("scale", "shift"), [(1e9, 0), (1e-9, 0), (1, 1e9)])
def test_badly_scaled_covariates(data, fit, scale, shift):
    data["year"] = 2000 + data.index % 15
    twin = fit("visits ~ x + I(year - 2007) + I((year - 2007) ** 2)", data).contributions("x")
    c = fit("visits ~ x + year + I(year ** 2)", data.assign(x=data.x * scale + shift)).contributions("x")
    same_curves(c, twin, scale=1 / scale, atol=5e-6 if shift else 1e-6)  # adding 1e9 rounds x itself to 1e-7


@pytest.mark.parametrize("family", [families.Poisson(), families.Gamma(links.Log()), families.Gaussian()])
@pytest.mark.parametrize("kind", ["freq_weights", "var_weights"])
def test_weights_are_rows_repeated_or_removed(data, family, kind):
    weights = data.w - 1 if kind == "freq_weights" else (data.w > 1) * 1
    repeated = data.loc[data.index.repeat(weights)]
    c = glm("cost ~ x + z", data, family, **{kind: weights}).fit().contributions()
    twin = glm("cost ~ x + z", repeated, family).fit().contributions(by=repeated.index)
    same_curves(c, twin, (weights > 0).to_numpy())
    assert (c.curves[weights == 0] == 0).all(axis=None)


def test_exposure_arrays_and_pickles(data):
    twin = poisson("visits ~ x + z", data, offset=np.log(data.w))
    arrays = sm.GLM(data.visits.to_numpy(), twin.model.exog, families.Poisson(), exposure=data.w).fit()
    for fit in (poisson("visits ~ x + z", data, exposure=data.w), arrays, pickle.loads(pickle.dumps(twin))):
        same_curves(fit.contributions(), twin.contributions())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (smf.ols("y ~ x", pd.DataFrame({"x": [0.1, 0.2, 0.7, 1.3], "y": [0.4, 0.7, 2.2, 4.0]})), "perfectly"),
        (smf.ols("y ~ x", pd.DataFrame({"x": [1, 2], "y": [5, 3]})), "perfectly"),
        (glm("y ~ x", {"x": [0, 1, 2, 3], "y": [1, 2, 4, 8]}, families.Gamma(links.Log())), "perfectly"),
        (glm("y ~ x", {"x": [0, 1, 2, 3], "y": [1, 0, 4, 3]}, families.Gamma(links.Log())), "above 0 in the Gamma"),
        (glm("y ~ x", {"x": [0, 1, 2, 3, 4], "y": [1, 0, 2, 0, 0]}), "between 0 and 1"),
    ],
)
def test_impossible_fits_are_named(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit().contributions()


def test_the_higher_of_two_modes_is_found_and_both_pieces_are_reported():
    # With the reciprocal link the mean jumps through infinity, so each sign of the slope has its own mode.
    X, y = np.array([[1.0], [2.0], [-1.0], [-2.0], [1.5], [-1.5]]), np.array([1, 2, 1.1, 2, 0.4, 0.2])
    model = sm.GLM(y, X, families.Gaussian(links.InversePower()))
    c = model.fit().contributions()
    slopes = np.linspace(-300, 300, 600_000)
    heights = -3 * np.log(((y - 1 / (X.T * slopes[:, None])) ** 2).sum(axis=1))
    assert np.sign(c.estimate) == np.sign(slopes[heights.argmax()])
    inner = optimize.brentq(lambda slope: np.interp(slope, slopes, heights) - heights.max() + 2, 0.01, 5)
    assert len(c.support().pieces) == 2 and c.support().pieces[1][0] == pytest.approx(inner, abs=1e-4)


@pytest.mark.parametrize("seed", [*range(44), 173, 837, 1002, 1038, 1739])
@pytest.mark.slow
def test_random_small_fits_against_the_oracle(seed):
    problem = oracle.random_problem(seed)
    results = problem.fit()
    if results is None:
        pytest.skip("statsmodels cannot start this fit")
    oracle.check(problem, lambda grid: unitlik.contributions(results, "x1", method="profile", grid=grid))


def _random_poisson(seed):
    rng = np.random.default_rng(seed)
    X = sm.add_constant(rng.normal(size=(25, 3)))
    return rng, X, rng.poisson(np.exp(0.5 + 0.3 * X[:, 1]))


@given(st.integers(0, 10_000))
def test_row_order_changes_nothing(seed):
    rng, X, y = _random_poisson(seed)
    order = rng.permutation(len(y))
    c, twin = (sm.GLM(y[rows], X[rows], families.Poisson()).fit().contributions() for rows in (order, ...))
    same_curves(c, twin, np.argsort(order))


@given(st.integers(0, 10_000), st.floats(-8, 8))
def test_scaling_the_focus_and_mixing_the_nuisance_changes_nothing(seed, log_scale):
    rng, X, y = _random_poisson(seed)
    mixed = X @ (np.eye(4) + np.outer([1, 0, 1, 1], np.ones(4)) * rng.uniform(-0.3, 0.3, (4, 4)))
    mixed[:, 1] /= 10**log_scale
    c, twin = (sm.GLM(y, design, families.Poisson()).fit() for design in (mixed, X))
    same_curves(c.contributions(lambda p: p.iloc[1]), twin.contributions("x1"), scale=10**log_scale)


@given(st.integers(0, 10_000))
def test_a_monotone_function_of_the_focus_has_the_same_curves(seed):
    _, X, y = _random_poisson(seed)
    fit = sm.GLM(y, X, families.Poisson()).fit()
    c, twin = fit.contributions("x1 + x1 ** 3"), fit.contributions("x1")
    values = np.array(twin.conf_int())
    np.testing.assert_allclose(c.conf_int(), values + values**3, atol=1e-7)
    np.testing.assert_allclose(c.at(values + values**3), twin.at(values), atol=1e-7)
