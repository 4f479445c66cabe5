"""Every way to name a focus, and the true constrained maximum for those that are not linear."""

import math
import unicodedata

import numpy as np
import pytest
import statsmodels.formula.api as smf
from scipy import stats


@pytest.fixture
def fit(data):
    return smf.ols("y ~ x + z + w", data).fit()


def brute_profile(fit, points):
    """The profile log-likelihood, over a list of values of (x, z) on one level of a focus."""
    away = points - fit.params[["x", "z"]].to_numpy()
    precision = np.linalg.inv(fit.normalized_cov_params.loc[["x", "z"], ["x", "z"]])
    return -fit.nobs / 2 * np.log1p(np.einsum("ni,ij,nj->n", away, precision, away).min() / fit.ssr)


@pytest.mark.parametrize("focus", ["x * z", lambda x, z: x * z, lambda p: p["x"] * p.z])
def test_a_product_takes_the_better_arm_of_its_hyperbola(data, focus):
    fit = smf.ols("I(y - 0.95 * x - 0.3 * z) ~ x + z", data).fit()
    c = fit.contributions(focus)
    x = np.outer([-1, 1], np.geomspace(1e-4, 10, 200_000)).ravel()
    values = [*c.conf_int(), -0.3, -0.001, 0.001, 0.3]
    np.testing.assert_allclose(c.at(values).sum(), [brute_profile(fit, np.c_[x, v / x]) for v in values], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("focus", ["x / w", "1 + 2 * x / w", lambda p: p["x"] / p["w"]])
@pytest.mark.parametrize("alpha", [0.05, 0.3, 0.999, 1e-14])
def test_a_ratio_has_fiellers_set(fit, focus, alpha):
    (a, b), v = fit.params[["x", "w"]], fit.cov_params().loc[["x", "w"], ["x", "w"]].to_numpy()
    f = stats.t.isf(alpha / 2, fit.df_resid) ** 2
    quadratic = [b * b - f * v[1, 1], -2 * (a * b - f * v[0, 1]), a * a - f * v[0, 0]]
    roots = np.sort(np.roots(quadratic))
    roots = 1 + 2 * roots if focus == "1 + 2 * x / w" else roots
    expected = [roots] if quadratic[0] > 0 else [(-np.inf, roots[0]), (roots[1], np.inf)]
    interval = fit.contributions(focus).conf_int(alpha)
    np.testing.assert_allclose(interval.pieces, [(-np.inf, np.inf)] if np.iscomplexobj(roots) else expected, rtol=1e-6)
    assert tuple(interval) == (interval.pieces[0][0], interval.pieces[-1][1])


def test_a_square_stops_at_zero(fit):
    c = fit.contributions("w ** 2")
    np.testing.assert_allclose(c.conf_int(), [0, (fit.conf_int().loc["w"] ** 2).max()], atol=1e-9)
    assert c.conf_int().reasons == ("boundary", "crossed") and c.test(-1).pvalue == 0


@pytest.mark.parametrize(
    ("focus", "function"),
    [
        ("100 * (1 - exp(-x))", lambda x: 100 * (1 - np.exp(-x))),
        ("10 ** x / 2", lambda x: 10**x / 2),
        ("np.expm1(-x)", lambda x: np.expm1(-x)),
        ("expit(`x`)", lambda x: 1 / (1 + np.exp(-x))),
        ("x^3 + 1e-1", lambda x: x**3 + 0.1),
        ("log(x)", np.log),
        (lambda x: math.sqrt(x), np.sqrt),
        (lambda **p: -p["x"], np.negative),
        (lambda x: x["x"], np.positive),
    ],
)
def test_monotone_functions_map_the_interval(fit, focus, function):
    c = fit.contributions(focus)
    assert c.estimate == pytest.approx(function(fit.params["x"]))
    np.testing.assert_allclose(c.conf_int(), np.sort(function(fit.conf_int().loc["x"])), rtol=1e-7)


def test_odd_names_are_read_as_printed(data):
    data["größe (cm)"], data["sigma"] = data.x, data.z
    data["arm"] = np.resize(["a-b", "$5 + 1", "__import__('os')"], len(data))
    fit = smf.ols("y ~ Q('größe (cm)') * arm + sigma + I(w ** 2)", data).fit()
    for name, value in fit.params.items():
        assert fit.contributions(name).estimate == pytest.approx(value)
        assert fit.contributions(unicodedata.normalize("NFD", f"2*{name}-I(w**2)/3")).estimate == pytest.approx(
            2 * value - fit.params["I(w ** 2)"] / 3
        )
    assert fit.contributions("sigma_", method="profile").estimate == pytest.approx(np.sqrt(fit.ssr / len(data)))


@pytest.mark.parametrize(
    ("focus", "message"),
    [
        ("X", "no parameter 'X'. Did you mean 'x'"),
        ("x + Intercpt", "'Intercpt'.*Did you mean 'Intercept'"),
        ("exp(zz)", "'zz'"),
        ("__import__('os').getcwd()", "no parameter"),
        ("x.real", "no parameter"),
        ("x +", "not an expression"),
        ("x z", "not an expression"),
        ("", "not an expression"),
        ("3", "names no parameter"),
        ("x - x", "depends on no parameter"),
        ("x / 0", "not finite"),
        ("log(-x)", "not defined at the estimates"),
        ("(" * 3000 + "x" + ")" * 3000, "nested"),
        ("x+" * 50_000, "characters long"),
        (lambda p: p["xx"], "'xx'.*Did you mean 'x'"),
        (lambda x, q: x, "'q'"),
        (lambda p: p, "one number"),
        (lambda p: 1.0, "depends on no parameter"),
    ],
    ids=lambda each: str(each)[:20] if isinstance(each, str) else "callable",
)
def test_a_bad_focus_is_named(fit, focus, message):
    with pytest.raises(ValueError, match=message):
        fit.contributions(focus)


def test_other_bad_arguments_are_named(fit):
    with pytest.raises(TypeError, match="A focus is"):
        fit.contributions(1)
    with pytest.raises(ValueError, match="Did you mean 'profile'"):
        fit.contributions(method="profil")
    with pytest.raises(ValueError, match="solve_for"):
        fit.contributions(solve_for="x")
    with pytest.raises(ValueError, match="grid must list"):
        fit.contributions(grid=50)
    with pytest.raises(ValueError, match="alpha must lie"):
        fit.contributions().conf_int(95)
    with pytest.raises(ValueError, match="none missing"):
        fit.contributions().at([np.nan])


@pytest.mark.parametrize("focus", ["x / z", "x * z ** -1", lambda x, z: x / z])
@pytest.mark.parametrize("denominator", [1e-3, 1e-6, 0])
def test_a_ratio_whose_denominator_is_all_but_zero(data, focus, denominator):
    data["y"] -= (smf.ols("y ~ x + z", data).fit().params["z"] - denominator) * data.z
    fit = smf.ols("y ~ x + z", data).fit()
    (far_left, left), (right, far_right) = fit.contributions(focus).conf_int().pieces
    assert (far_left, far_right) == (-np.inf, np.inf) and left < right
    assert [fit.t_test([0, 1, -end]).pvalue for end in (left, right)] == pytest.approx([0.05, 0.05], abs=1e-7)


def test_a_callable_may_name_the_scale(fit):
    expected = fit.contributions("scale").conf_int()
    for focus in (lambda p: p["scale"], lambda p: p.scale, lambda scale, x: scale + 0 * x):
        np.testing.assert_allclose(fit.contributions(focus).conf_int(), expected, rtol=1e-7)


def test_a_root_can_be_tested_at_zero(data):
    fit = smf.ols("y ~ x + z", data).fit()
    expected = smf.ols("y ~ 1", data).fit().llf - fit.llf
    assert fit.contributions("sqrt(x ** 2 + z ** 2)").at(0).to_numpy().sum() == pytest.approx(expected, abs=1e-6)
