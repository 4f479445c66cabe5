"""What unitlik.glmm reads, and what it refuses."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from glmm_oracle import simulated

import unitlik

DATA = simulated("logit", 30, 4, (1.5,)).assign(time=np.linspace(1, 3, 120))
BINOMIAL, POISSON = sm.families.Binomial(), sm.families.Poisson()


def glmm(formula="y ~ x", data=DATA, **options):
    return unitlik.glmm(formula, data, **{"groups": "g", "family": BINOMIAL} | options)


def assert_same(fit, other):
    np.testing.assert_allclose(fit.params, other.params, atol=1e-6)


def test_a_messy_frame_gives_the_clean_fit():
    messy = DATA.assign(g="é" + DATA.g.astype(str), y=DATA.y == 1).convert_dtypes()
    messy = messy.iloc[[0, 1, 2, *range(120), 0, 1, 0]].astype({"x": object})
    for name, rows in (("g", slice(3)), ("x", slice(123, 125)), ("y", 125)):
        messy.iloc[rows, messy.columns.get_loc(name)] = pd.NA
    before, fit = messy.copy(), glmm(data=messy)
    assert_same(fit, glmm())
    pd.testing.assert_frame_equal(messy, before)
    assert "leaves out 6 rows" in str(fit.summary())
    assert fit.predict().index.equals(DATA.index)
    assert fit.random_effects.loc["é7", "g"] == pytest.approx(glmm().random_effects.loc[7, "g"], abs=1e-5)
    with pytest.raises(ValueError, match="missing in 6 rows"):
        glmm(data=messy, missing="raise")


def test_a_missing_status_is_not_a_non_event():
    status = DATA.y.map({0: "well", 1: "ill"}).where(DATA.index > 4)
    assert_same(glmm("I(status == 'ill') ~ x", DATA.assign(status=status)), glmm(subset=DATA.index > 4))


def test_every_form_of_groups_and_of_a_subset():
    whole, some = glmm(), glmm(data=DATA[:90])
    assert_same(glmm(groups=DATA.g.sample(frac=1, random_state=0)), whole)
    assert_same(glmm(data=DATA.set_index("g")), whole)
    assert_same(glmm(data=DATA.astype({"g": pd.CategoricalDtype(range(40))})), whole)
    assert_same(glmm(subset=range(90)), some)
    assert glmm(groups=DATA.g.to_numpy()).params.index[-1] == "Group Var"


def test_counts_of_events_are_their_rows():
    rows = DATA.assign(x=DATA.x > 0)
    counts = rows.groupby(["g", "x"]).y.agg(events="sum", trials="size").reset_index()
    assert_same(glmm("events + I(trials - events) ~ x", counts), glmm(data=rows))


def test_exposure_is_the_offset_of_its_log():
    fit = glmm(family=POISSON, exposure="time")
    assert_same(fit, glmm(family=POISSON, offset=np.log(DATA.time)))
    doubled = glmm(family=POISSON, exposure="time", offset=np.log(2))
    assert doubled.params["Intercept"] == pytest.approx(fit.params["Intercept"] - np.log(2), abs=1e-6)
    np.testing.assert_allclose(fit.predict(DATA), fit.predict(DATA[["x"]], exposure=1) * DATA.time)
    with pytest.raises(ValueError, match="Pass exposure="):
        fit.predict(DATA[["x"]])


def test_predictions_for_known_new_and_incomplete_rows():
    fit, new = glmm(), pd.DataFrame({"x": [1, 1, np.nan], "g": [3, 99, 3]}, list("abc"))
    own, eta = fit.predict(new, "group"), fit.fe_params.sum()
    assert own["a"] == pytest.approx(1 / (1 + np.exp(-eta - fit.random_effects.loc[3, "g"])))
    assert own["b"] == pytest.approx(fit.predict(new)["a"])
    assert np.isnan(own["c"])
    assert fit.predict(new, "zero")["a"] == pytest.approx(1 / (1 + np.exp(-eta)))


def test_the_fit_outlives_its_data_and_a_pickle():
    data = DATA.copy()
    fit = glmm(data=data)
    data["arm"] = 0
    assert len(fit.contributions("x", by="arm").units) == 2
    assert pickle.loads(pickle.dumps(fit)).contributions("x").estimate == pytest.approx(fit.params["x"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": ["g", "arm"]}, "crossed and nested"),
        ({"vc_formula": {"arm": "0 + C(arm)"}}, "crossed and nested"),
        ({"formula": "y ~ x + (1 | g) + (1 | arm)"}, "crossed and nested"),
        ({"formula": "y ~ x + (1 | arm/g)"}, "crossed and nested"),
        ({"formula": "y ~ x + (x | g)"}, "groups='g', re_formula='~x'"),
        ({"formula": "cbind(y, arm) ~ x"}, r"events \+ non_events"),
        ({"formula": "y ~ 0"}, "need a term"),
        ({"formula": "y ~ C(g)"}, "each group its own coefficient"),
        ({"formula": "time ~ x"}, "must be 0 or 1"),
        ({"formula": "time ~ x", "family": POISSON}, "whole numbers"),
        ({"data": DATA.assign(y=DATA.y.map({0: "no", 1: "yes"}))}, r"I\(y == 'yes'\)"),
        ({"data": DATA.assign(y=0)}, "no event"),
        ({"data": DATA.assign(g=1)}, "one group"),
        ({"groups": np.arange(120)}, "one binary outcome"),
        ({"groups": "site"}, "no column 'site'"),
        ({"re_formula": "~x + z + time"}, "at most 3"),
        ({"re_formula": "~arm"}, "arm does not vary within any group"),
        ({"family": sm.families.Gaussian()}, "mixedlm"),
        ({"family": sm.families.Binomial(sm.families.links.Log())}, "risk ratio"),
        ({"exposure": "time"}, "exposure= is for counts"),
        ({"family": POISSON, "exposure": "arm"}, "above 0"),
        ({"subset": [1, 1, 500]}, "subset must be"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((ValueError, unitlik.UnsupportedFitError), match=message):
        glmm(**options)


@pytest.mark.parametrize(
    "fit",
    [
        lambda: smf.gee("y ~ x", "g", DATA, family=BINOMIAL, cov_struct=sm.cov_struct.Exchangeable()).fit(),
        lambda: sm.BinomialBayesMixedGLM.from_formula("y ~ x", {"a": "0 + C(g)"}, DATA).fit_map(),
        lambda: sm.PoissonBayesMixedGLM.from_formula("y ~ x", {"a": "0 + C(g)"}, DATA).fit_map(),
    ],
)
def test_other_mixed_fits_are_shown_the_call(fit):
    with warnings.catch_warnings(action="ignore"):
        results = fit()
    with pytest.raises(unitlik.UnsupportedFitError) as refusal:
        results.contributions()
    family = type(results.model.family).__name__
    assert f"unitlik.glmm('y ~ x', data, groups='g', family=sm.families.{family}())" in str(refusal.value)
