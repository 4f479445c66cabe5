"""A fit's options are kept, and a fit that is not what it seems is refused. All data are simulated."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, special, stats
from statsmodels.base._penalties import L2
from statsmodels.discrete import conditional_models, truncated_model
from statsmodels.miscmodels.count import PoissonGMLE
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.regression.mixed_linear_model import VCSpec

from unitlik import UnsupportedFitError, difference, prediction, slope
from unitlik.api import source_of

pytestmark = pytest.mark.filterwarnings("ignore:::statsmodels", "ignore:.*inplace keyword")
F, LINKS = sm.families, sm.families.links


def make_data(n=120):
    rng = np.random.default_rng(0)
    d = pd.DataFrame({"g": np.arange(n) * 12 // n, "x": rng.normal(size=n), "t": np.arange(n) % 2})
    d["z"], d["w"], d["site"] = rng.uniform(1, 5, n), rng.normal(size=n), rng.choice(["north", "south", "west"], n)
    eta = 0.3 * d.x + 0.5 * d.t + rng.normal(0, 0.7, 12)[d.g]
    d["y"], d["event"] = eta + rng.normal(size=n), rng.binomial(1, special.expit(eta))
    return d.assign(visits=rng.poisson(np.exp(0.5 + eta)))


D = make_data()


@pytest.fixture(params=["patsy", "formulaic"])
def engine(request, monkeypatch):
    if hasattr(statsmodels.formula, "options"):
        monkeypatch.setattr(statsmodels.formula.options, "formula_engine", request.param)
    elif request.param == "formulaic":
        pytest.skip("statsmodels 0.14 has only patsy")


def ends(fit, focus="x"):
    return tuple(fit.contributions(focus).conf_int())


@pytest.mark.parametrize(
    "make",
    [
        lambda terms: smf.glm(f"visits ~ {terms}", D, family=F.Poisson()),
        lambda terms: smf.glm(f"y ~ {terms}", D),
        lambda terms: smf.poisson(f"visits ~ {terms}", D),
        lambda terms: smf.logit(f"event ~ {terms}", D),
    ],
)
@pytest.mark.parametrize("options", [{"cov_type": "HC0"}, {"cov_type": "cluster", "cov_kwds": {"groups": D.g}}])
def test_a_constrained_fit_keeps_its_covariance(make, options):
    tied = make("x + z + w").fit_constrained("z = w", disp=0, **options)
    assert ends(tied) == pytest.approx(ends(make("x + I(z + w)").fit(disp=0, **options)), abs=1e-5)


@pytest.mark.parametrize(
    "form", [lambda s: s, np.asarray, lambda s: s.astype("category"), lambda s: s.astype("string")]
)
def test_clusters_keep_their_labels_and_name(form):
    fit = smf.ols("y ~ x", D).fit().get_robustcov_results("cluster", groups=form(D.site))
    recipe = source_of(fit).sandwich
    assert (recipe.cluster_labels.name, list(recipe.cluster_labels[recipe.clusters])) == ("site", list(D.site))


@pytest.mark.parametrize("make", [smf.ols, smf.glm])
@pytest.mark.parametrize("removed", [0, 60])
def test_degrees_of_freedom_set_by_hand_are_read(make, removed):
    model = make("y ~ 0 + x + z", D)
    model.df_resid -= removed
    model.df_model += removed
    assert source_of(model.fit()).absorbed == removed


def test_a_covariance_set_by_hand_counts_as_robust():
    fit = smf.poisson("visits ~ x", D).fit(disp=0)
    fit._results.cov_params_default = 9 * fit._results.cov_params()
    assert np.ptp(ends(fit)) == pytest.approx(np.ptp(fit.conf_int().loc["x"]), rel=0.05)


@pytest.mark.parametrize(
    "formula", ["visits ~ x", "visits ~ t"]
)  # with t alone, every variance gives the same estimates
@pytest.mark.parametrize("family", [F.Poisson, F.Gaussian, lambda: F.NegativeBinomial(alpha=0.5)])
def test_a_replaced_variance_function_is_refused(formula, family):
    family = family()
    family.variance = F.varfuncs.mu_squared
    with pytest.raises(UnsupportedFitError, match="variance function"):
        smf.glm(formula, D, family=family).fit(scale="X2").contributions()


class Guessing(LINKS.Logit):
    """It inherits the logit's inverse_deriv, which is wrong for it."""

    def __call__(self, p):
        return special.logit(np.clip((p - 0.2) / 0.8, 1e-9, 1 - 1e-9))

    def inverse(self, z):
        return 0.2 + 0.8 * special.expit(z)

    def deriv(self, p):
        return 0.8 / ((p - 0.2) * (1 - p))


@pytest.mark.parametrize("link", [LINKS.Probit(dbn=stats.t(3)), LINKS.CDFLink(dbn=stats.gumbel_r), Guessing()])
def test_a_link_is_what_it_does(link):
    fit = smf.glm("event ~ x", D, family=F.Binomial(link)).fit(tol=1e-12)
    assert fit.contributions("x").estimate == pytest.approx(fit.params["x"], abs=1e-5)


def test_a_link_at_odds_with_itself_is_refused():
    class Unfinished(Guessing):
        deriv = LINKS.Logit.deriv

    with pytest.raises(UnsupportedFitError, match="inverse and deriv"):
        smf.glm("event ~ x", D, family=F.Binomial(Unfinished())).fit().contributions()


def test_a_score_that_is_not_the_likelihoods_is_refused():
    class Shrunk(sm.Logit):
        def score(self, params):
            return super().score(params) - 10 * params

    with pytest.raises(UnsupportedFitError, match="penalty"):
        Shrunk(D.event, sm.add_constant(D.x)).fit(disp=0).contributions()


def test_only_bounds_that_bind_are_refused():
    model = smf.poisson("visits ~ x", D)
    loose, tight = (model.fit(method="lbfgs", bounds=[(None, None), (-5, top)], disp=0) for top in (5, 0))
    assert ends(loose) == pytest.approx(ends(model.fit(disp=0)))
    with pytest.raises(UnsupportedFitError, match="bounds hold x"):
        tight.contributions()


def test_the_logistic_score_where_the_predictor_is_exactly_zero():
    likelihood = source_of(smf.logit("event ~ x", D).fit(disp=0)).likelihood
    score = likelihood.derivatives(np.zeros((1, 2)), np.eye(2), 1).gradient[0]
    assert score == pytest.approx([(D.event - 0.5).sum(), (D.event - 0.5) @ D.x])


ARRAY_MODELS = {
    "OLS": ("y", sm.OLS),
    "WLS": ("y", lambda y, X: sm.WLS(y, X, D.z)),
    "normal GLM": ("y", sm.GLM),
    "Poisson GLM": ("visits", lambda y, X: sm.GLM(y, X, F.Poisson())),
    "Logit": ("event", sm.Logit),
    "NegativeBinomial": ("visits", sm.NegativeBinomial),
    "ZeroInflatedPoisson": ("visits", sm.ZeroInflatedPoisson),
    "HurdleCountModel": ("visits", truncated_model.HurdleCountModel),
    "PoissonGMLE": ("visits", PoissonGMLE),
    "OrderedModel": ("event", lambda y, X: OrderedModel(y, X[:, 1:])),
    "MixedLM": ("y", lambda y, X: sm.MixedLM(y, X, D.g)),
    "ConditionalLogit": ("event", lambda y, X: conditional_models.ConditionalLogit(y, X[:, 1:], groups=D.index // 4)),
}


@pytest.mark.parametrize("name", ARRAY_MODELS)
@pytest.mark.parametrize("options", [{}, {"maxiter": 2}])
def test_an_array_written_to_since_the_fit_is_noticed(name, options):
    response, make = ARRAY_MODELS[name]
    y, X = D[response].to_numpy(float, copy=True), sm.add_constant(np.array(D[["x", "t"]]))
    fit = make(y, X).fit(**options)
    source_of(fit)
    X[:5, 1] += 1
    with pytest.raises(ValueError, match="changed"):
        source_of(fit)


@pytest.mark.parametrize("name", ["endog", "offset", "var_weights", "groups"])
def test_so_is_any_other_array_of_a_glm(name):
    arrays = {"endog": D.visits * 1.0, "offset": D.w / 9, "var_weights": D.z, "groups": D.g}
    arrays = {key: each.to_numpy(copy=True) for key, each in arrays.items()}
    model = sm.GLM(
        arrays["endog"], sm.add_constant(D.x), F.Poisson(), arrays["offset"], var_weights=arrays["var_weights"]
    )
    fit = model.fit(cov_type="cluster", cov_kwds={"groups": arrays["groups"]})
    np.random.default_rng(0).shuffle(arrays[name])
    with pytest.raises(ValueError, match="changed"):
        fit.contributions()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from(["OLS", "normal GLM", "Poisson GLM", "Logit"]),
    st.sampled_from([1e-9, 1, 1e9]),
    st.sampled_from([1, 3, 100]),
    st.sampled_from(["float32", "float64"]),
    st.booleans(),
)
def test_honest_fits_are_served(name, factor, iterations, dtype, separated):
    response, make = ARRAY_MODELS[name]
    y = np.array(D[response] * (D.t if separated else 1), dtype)
    X = sm.add_constant(np.c_[D.x * factor, D.t]).astype(dtype)
    method = {"Logit": {"method": "bfgs", "disp": 0}}.get(name, {})
    assert source_of(make(y, X).fit(maxiter=iterations, **method)).likelihood.n_terms == len(y)


def test_a_later_fit_of_the_same_model_changes_nothing():
    mixed, counts = smf.mixedlm("y ~ x", D, groups="g"), smf.glm("visits ~ x", D, family=F.Poisson())
    fits = mixed.fit(), counts.fit(maxiter=2)
    before = [ends(fit) for fit in fits]
    penalised = mixed.fit(fe_pen=L2(np.full(2, 100.0)), reml=False, method="powell")
    counts.fit(scale="X2")
    assert [ends(fit) for fit in fits] == before
    for refused in (penalised, sm.MixedLM(np.array(D.y), np.c_[D.x], D.g).fit_regularized(alpha=1)):
        with pytest.raises(UnsupportedFitError, match="penalty"):
            refused.contributions()


def test_sparse_variance_components():
    def fit(convert):
        matrices = [convert(np.eye(2)[each.t]) for _, each in D.groupby("g")]
        components = VCSpec(["t"], [[["a", "b"]] * 12], [matrices])
        return sm.MixedLM(D.y, sm.add_constant(D.x), D.g, exog_vc=components)

    dense = fit(np.asarray).fit(reml=False)
    want = ends(dense)
    # The class that statsmodels 0.14.2 makes for use_sparse=True, for which ** is a matrix power.
    dense.model.exog_vc.mats = [[sparse.csr_matrix(each) for each in dense.model.exog_vc.mats[0]]]
    assert ends(dense) == pytest.approx(want)


@pytest.mark.parametrize("formula", ["y ~ x * z", "y ~ x * np.log(z)", "y ~ x * C(z > 3)"])
def test_a_few_rows_edited_in_a_large_frame_are_noticed(engine, formula):
    d = make_data(3000)
    fit = smf.ols(formula, d).fit()
    d.loc[1:9, "z"] = 999.0
    with pytest.raises(ValueError, match="changed since the fit"):
        fit.contributions(slope("x"))


@pytest.mark.parametrize(
    "make",
    [
        lambda d: smf.ols("y ~ x", d),
        lambda d: smf.ols("np.log(z) ~ 1", d),
        lambda d: smf.glm("answer ~ 1", d, family=F.Binomial()),
    ],
)
@pytest.mark.parametrize("missing", [False, True])
def test_by_from_a_frame_sorted_since_the_fit(engine, make, missing):
    d = D.assign(answer=np.where(D.event, "yes", "no"))
    d.loc[[4] * missing, ["y", "z", "answer"]] = np.nan
    fit, before = make(d).fit(), d.site.copy()
    want = fit.contributions(by="site").units["pull"]
    with pytest.raises(ValueError, match="another order"):
        fit.contributions(by=d.sort_values("w", ignore_index=True).site)
    d.sort_values("w", inplace=True, ignore_index=True)
    for by in ("site", d.site, d.site.to_numpy()):
        with pytest.raises(ValueError, match="changed since the fit"):
            fit.contributions(by=by)
    pd.testing.assert_series_equal(fit.contributions(by=before).units["pull"], want)


def test_values_of_by_are_still_served_after_an_edit_or_a_sort_that_keeps_the_index():
    d = D.copy()
    fit = smf.ols("y ~ x", d).fit()
    want = fit.contributions(by="site").units["pull"]
    assert len(fit.contributions(by=1 - d.t).units) == 2
    d["x"] = d.x * 2
    pd.testing.assert_series_equal(fit.contributions(by=d.site).units["pull"], want)
    d.sort_values("w", inplace=True)
    pd.testing.assert_series_equal(fit.contributions(by=d.site).units["pull"], want)


@pytest.mark.parametrize("types", [{"z": "float32", "x": "float32"}, {"k": "int8"}, {"k": "Int16", "site": "string"}])
def test_narrow_types(engine, types):
    d = D.assign(k=D.g + 1, z=D.z.round(1)).astype(types)
    fit = smf.ols("y ~ site + np.log(z) + np.log(k) + I(x - x.mean())", d).fit()
    for name in "zk":
        want = fit.params[f"np.log({name})"] * (1 / d[name].astype(float)).mean()
        assert fit.contributions(slope(name)).estimate == pytest.approx(want, rel=1e-6)
    assert fit.contributions(difference("site", "west")).estimate == pytest.approx(fit.params["site[T.west]"])


def test_a_float32_level_is_found_and_an_overflow_is_named(engine):
    d = D.assign(dose=np.float32([0.1, 0.3])[D.t], age=(D.z * 20).astype("int8"))
    fit = smf.ols("y ~ C(dose) + I(age ** 2)", d).fit()
    assert fit.contributions(difference("dose", 0.3, 0.1)).estimate == pytest.approx(fit.params.iloc[1])
    with pytest.raises(ValueError, match="overflowed"):
        fit.contributions(slope("age"))


@pytest.mark.parametrize("dropped", ["x", "site[T.west]", "Intercept"])
def test_slope_after_drop_cols(engine, dropped):
    fit = smf.ols("y ~ x * z + site", D, drop_cols=[dropped]).fit()
    want = fit.params.get("x", 0) + fit.params["x:z"] * D.z.mean()
    assert fit.contributions(slope("x")).estimate == pytest.approx(want)


@pytest.mark.parametrize("formula", ["visits ~ x", "visits ~ x + z"])
@pytest.mark.parametrize(
    ("kind", "of"),
    [("offset", lambda z: np.log(z / 1000)), ("exposure", lambda z: z / 12), ("offset", lambda z: z / 3)],
)
def test_a_new_row_gives_its_offset(formula, kind, of):
    fit, row = smf.glm(formula, D, family=F.Poisson(), **{kind: of(D.z)}).fit(), {"x": 1, "z": 4.5}
    want = fit.predict(pd.DataFrame([row]), **{kind: np.array([of(4.5)])}).item()
    assert fit.contributions(prediction(row)).estimate == pytest.approx(want)


def test_an_offset_that_cannot_be_worked_out_is_asked_for():
    d = D.assign(years=D.g + 1)
    fit, row = smf.poisson("visits ~ x", d, offset=np.log(d.z * d.years)).fit(disp=0), {"x": 0, "z": 2, "years": 3}
    with pytest.raises(ValueError, match="offset="):
        fit.contributions(prediction(row))
    assert fit.contributions(prediction(row, exposure=6)).estimate == pytest.approx(6 * np.exp(fit.params["Intercept"]))


@pytest.mark.parametrize(
    "model",
    [
        smf.wls("y ~ t * x", D, weights=np.exp(D.x)),
        smf.glm("visits ~ t * x", D, family=F.Poisson(), var_weights=np.exp(D.x)),
        smf.glm("z ~ t * x", D, family=F.Gamma(LINKS.Log()), var_weights=np.exp(D.x)),
    ],
)
@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0"])
def test_weights_count_in_an_average_only_under_a_robust_covariance(model, cov_type):
    fit = model.fit(cov_type=cov_type)
    gains = fit.predict(D.assign(t=1)) - fit.predict(D.assign(t=0))
    want = np.average(gains, weights=None if cov_type == "nonrobust" else np.exp(D.x))
    assert fit.contributions(difference("t")).estimate == pytest.approx(want, abs=1e-4)


@pytest.mark.parametrize(
    "model_of",
    [
        lambda data, values: smf.ols("y ~ 0 + x1 + x2", data),
        lambda data, values: sm.OLS(values[:, 0], values[:, 1:]),
        lambda data, values: sm.OLS(data["y"], data.iloc[:, 1:]),
        lambda data, values: sm.OLS(data["y"], data["x1"]),
        lambda data, values: sm.OLS(data["y"], sm.add_constant(data.iloc[:, 1:])),
    ],
    ids=["formula", "arrays", "a view of a frame", "a column", "a frame with a constant"],
)
def test_a_result_does_not_change_with_the_users_arrays(model_of):
    values = np.random.default_rng(0).normal(size=(30, 3))
    data = pd.DataFrame(values, columns=["y", "x1", "x2"], copy=False)
    results = model_of(data, values).fit()
    before, c = results.contributions("x1").units, results.contributions("x1")
    values[:] = 1
    pd.testing.assert_frame_equal(c.units, before)


def test_a_summary_counts_the_rows_that_the_fit_left_out():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)), columns=["y", "x"])
    data.loc[[3, 8], "x"] = np.nan
    assert "Left out for missing values: 2 rows." in str(smf.ols("y ~ x", data).fit().contributions().summary())
