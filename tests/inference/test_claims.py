"""An interval claims no more than the fit, even where the fit's own covariance is spoilt or its family is wrong."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import unitlik

GAMMA = sm.families.Gamma(sm.families.links.Log())
MODELS = {
    "ols": lambda terms, data: smf.ols(f"y ~ {terms}", data),
    "poisson": lambda terms, data: smf.glm(f"visits ~ {terms}", data, family=sm.families.Poisson()),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("cov_type", ["HC1", "cluster"])
@pytest.mark.parametrize(
    ("terms", "focus", "origin"), [("x + t", "t", 1e9), ("t + I(t**2) + I(t**3)", "I(t ** 3)", 2e3)]
)
def test_a_robust_interval_does_not_depend_on_centring(data, model, cov_type, terms, focus, origin):
    options = {"cov_kwds": {"groups": pd.factorize(data["site"])[0]}} if cov_type == "cluster" else {}
    try:
        far, centred = (
            MODELS[model](terms, data.assign(t=np.arange(60) % 10 + shift)).fit(cov_type=cov_type, **options)
            for shift in (origin, 0)
        )
    except np.linalg.LinAlgError:
        pytest.skip("statsmodels' own Hessian rounds to a singular one on this CPU, so there is no fit")
    assert_allclose(far.contributions(focus).conf_int(), centred.contributions(focus).conf_int(), rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_a_robust_interval_does_not_depend_on_convergence(data):
    early, late = (MODELS["poisson"]("x", data).fit(cov_type="HC0", maxiter=each) for each in (1, 100))
    assert_allclose(early.contributions("x").conf_int(), late.contributions("x").conf_int(), rtol=1e-6)


def test_a_ratio_is_no_more_significant_than_the_linear_hypothesis_at_that_value():
    rng = np.random.default_rng(28)
    x, z = rng.normal(size=200), rng.normal(size=200)
    data = pd.DataFrame({"x": x, "z": z, "y": 0.25 * x + 0.1 * z + rng.normal(size=200) * (0.1 + x**2)})
    results = smf.ols("y ~ x + z", data).fit(cov_type="HC3")
    ratio = results.contributions("x / z")
    assert ratio.test(0).pvalue == pytest.approx(results.pvalues["x"], abs=0.01)
    for value in (-20, -3, -1, 0, 1, 3):
        assert ratio.test(value).pvalue > 0.9 * results.t_test([0, 1, -value]).pvalue
        assert (value in ratio.conf_int(0.3)) == (ratio.test(value).pvalue > 0.3)


def test_a_gamma_fit_to_a_longer_tail_is_as_wide_as_its_own_interval():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.integers(0, 2, 400), "site": rng.integers(0, 3, 400)})
    results = smf.glm("y ~ x", data.assign(y=rng.lognormal(0.3 * data["x"], 1.3)), family=GAMMA).fit()
    result = results.contributions("x", by="site")
    assert np.ptp(result.conf_int()) == pytest.approx(np.ptp(results.conf_int().loc["x"].to_numpy()), rel=0.03)
    assert "Pearson scale" in str(result.summary())
    assert "divided by the scale" in str(result.heterogeneity(n_sims=0).summary())
    assert "Pearson" not in str(results.contributions("scale").summary())
    joined = unitlik.joint({"a": results, "b": smf.ols("x ~ 1", data).fit()}, common=[])
    assert_allclose(joined.contributions("a.x").conf_int(), result.conf_int(), atol=0.01)


@pytest.mark.filterwarnings("ignore")
def test_the_summary_refits_to_say_what_changes_without_a_unit():
    def fit(rows):
        model = smf.negativebinomial("EXECUTIONS ~ I(INCOME / 1e4) + PERPOVERTY + SOUTH", rows)
        return model.fit(disp=0, method="nm", maxiter=9999, xtol=1e-9, ftol=1e-12)

    states = sm.datasets.cpunish.load_pandas().data
    shift = fit(states.drop(0)).params.iloc[1] - fit(states).params.iloc[1]
    assert float(fit(states).contributions().summary(top=17).table["shift"][0]) == pytest.approx(shift, abs=1e-3)


def test_calibration_names_the_same_conflicts_under_separation():
    table = pd.DataFrame({"x": [0] * 12 + [1] * 12, "y": [0] * 12 + [1] * 5 + [0] * 7})
    result = smf.glm("y ~ x", table, family=sm.families.Binomial()).fit().contributions("x")
    conflict = result.calibrate(19, rng=0).units["conflict"]
    assert conflict.idxmax() == result.units["conflict"].idxmax()
    assert conflict[12] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(("focus", "twin"), [("1 / exp(x)", "exp(-x)"), ("exp(x) / exp(z)", "exp(x - z)")])
def test_ratios_of_exponentials_are_ratios(data, focus, twin):
    results = MODELS["poisson"]("x + z", data).fit()
    found, expected = (results.contributions(each).fragility() for each in (focus, twin))
    pd.testing.assert_frame_equal(found, expected)
    assert found["n_dropped"].notna().all()
