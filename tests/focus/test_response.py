"""Predictions, slopes and differences against statsmodels' own, and against constrained maximisation."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from model_oracle import DROP, quietly
from scipy import optimize, special
from statsmodels.discrete import truncated_model as tm
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.othermod.betareg import BetaModel

from unitlik import difference, mean, prediction, slope
from unitlik.api import source_of
from unitlik.focus.resolve import resolve_focus


def make_data(n=300):
    rng = np.random.default_rng(5)
    d = pd.DataFrame({"x": rng.gamma(4, 0.5, n), "arm": rng.choice(["a", "b"], n), "t": rng.uniform(1, 3, n)})
    d["dose"], d["site"] = rng.integers(0, 3, n), rng.choice(["north", "south", "west"], n)
    eta = 0.4 * d.x + 0.6 * (d.arm == "b") - 0.8
    d["y"], d["event"] = 3 + eta + rng.normal(size=n) / 2, rng.binomial(1, special.expit(eta))
    d["count"] = rng.poisson(np.exp(eta) * d.t * rng.gamma(3, 1 / 3, n)) * (rng.random(n) > 0.2)
    d["grade"] = np.digitize(eta + rng.logistic(size=n), [-0.5, 1])
    d["share"] = rng.beta(special.expit(eta) * 9, special.expit(-eta) * 9)
    return d


D = make_data()
NEW = {"x": 2.5, "arm": "b"}
FAMILIES = sm.families


@pytest.fixture(params=["patsy", "formulaic"])
def engine(request, monkeypatch):
    if hasattr(statsmodels.formula, "options"):
        monkeypatch.setattr(statsmodels.formula.options, "formula_engine", request.param)
    elif request.param == "formulaic":
        pytest.skip("this statsmodels has only patsy")


def halved(values):
    return values / 2


def by_prediction(predict, data, kind):
    """The five foci by brute force, from a function that gives each row's mean."""
    if kind == "prediction":
        return np.mean(predict(pd.DataFrame([NEW])))
    if kind == "mean":
        return np.mean(predict(data.assign(arm="b")))
    if kind == "slope":
        return np.mean(predict(data.assign(x=data.x + 1e-5)) - predict(data.assign(x=data.x - 1e-5))) / 2e-5
    first, second = (np.mean(predict(data.assign(arm=arm))) for arm in "ab")
    return second / first if kind == "ratio" else second - first


FOCI = {
    "prediction": prediction(NEW),
    "slope": slope("x"),
    "difference": difference("arm"),
    "ratio": difference("arm", ratio=True),
    "mean": mean({"arm": "b"}),
}


def estimate(results, focus):
    return results.contributions(focus).estimate


@pytest.mark.parametrize(
    "terms", ["np.log(x) * arm", "bs(x, df=4, lower_bound=0, upper_bound=9) + arm", "center(x) + halved(x ** 2):arm"]
)
def test_estimates_pass_through_the_formula(engine, terms):
    d = D.assign(event=D.event.mask(D.index % 50 == 7))
    results = smf.logit(f"event ~ {terms}", d).fit(disp=0)
    twin = results if "halved" not in terms else smf.logit("event ~ x + I(x ** 2):arm", d).fit(disp=0)
    for kind, focus in FOCI.items():
        assert estimate(results, focus) == pytest.approx(by_prediction(twin.predict, d.dropna(), kind), rel=1e-7)


def test_a_term_that_depends_on_other_rows_keeps_the_fits_own_centre(engine):
    d = D.assign(y=D.y.mask(D.index < 20))
    results = smf.ols("y ~ I((x - x.mean()) / x.std()) * arm", d).fit()
    for focus in FOCI.values():
        twin = smf.ols("y ~ x * arm", d).fit().contributions(focus)
        np.testing.assert_allclose(results.contributions(focus).conf_int(), twin.conf_int(), rtol=1e-7)
    with pytest.raises(ValueError, match="depends on the other rows"):
        smf.ols("y ~ I((x - x.mean()) ** 2)", D).fit().contributions(slope("x"))


def test_slope_of_a_spline_stays_inside_its_knots(engine):
    cubic = smf.ols("y ~ x + I(x ** 2) + I(x ** 3)", D).fit()
    expected = cubic.params.iloc[1:] @ [1, 2 * D.x.mean(), 3 * (D.x**2).mean()]
    assert estimate(smf.ols("y ~ bs(x, df=3)", D).fit(), slope("x")) == pytest.approx(expected, rel=1e-8)


def test_least_squares_intervals_are_statsmodels_own():
    results = smf.wls("y ~ x * arm", D, weights=D.t).fit()
    expected = results.get_prediction(pd.DataFrame([NEW])).conf_int()[0]
    np.testing.assert_allclose(results.contributions(prediction(NEW)).conf_int(), expected)
    expected = results.t_test([0, 1, 0, D.x.mean()]).conf_int()[0]
    np.testing.assert_allclose(results.contributions(difference("arm")).conf_int(), expected)


def test_marginal_effects_are_statsmodels_own_for_array_fits():
    X = sm.add_constant(D[["x"]].assign(b=(D.arm == "b") * 1.0))
    results = sm.Probit(D.event, X).fit(disp=0)
    found = [estimate(results, slope("x")), estimate(results, difference("b"))]
    np.testing.assert_allclose(found, results.get_margeff(dummy=True).margeff, rtol=1e-7)
    for row in ({"x": 2, "b": 1}, [1, 2, 1], np.array([[1, 2, 1]])):
        assert estimate(results, prediction(row)) == pytest.approx(results.predict([1, 2, 1])[0])
    results = sm.MNLogit(D.grade, X).fit(disp=0)
    found = [estimate(results, slope("x", outcome=grade)) for grade in range(3)]
    np.testing.assert_allclose(found, results.get_margeff().margeff[0], rtol=1e-6)


def design(data):
    return np.c_[np.ones(len(data)), data.arm == "b", data.x]


INFLATION = sm.add_constant(D[["x"]])
MODELS = {
    "logit": (lambda: smf.logit("event ~ arm + x", D), lambda X: {}),
    "gamma": (lambda: smf.glm("y ~ arm + x", D, family=FAMILIES.Gamma()), lambda X: {}),
    "negbin": (lambda: smf.negativebinomial("count ~ arm + x", D), lambda X: {}),
    "zip": (
        lambda: sm.ZeroInflatedPoisson.from_formula("count ~ arm + x", D, exog_infl=INFLATION),
        lambda X: {"exog_infl": X[:, ::2]},
    ),
    "hurdle": (lambda: tm.HurdleCountModel.from_formula("count ~ arm + x", D, dist="negbin"), lambda X: {}),
    "truncated": (lambda: tm.TruncatedLFPoisson.from_formula("count ~ arm + x", D, truncation=1), lambda X: {}),
    "beta": (lambda: BetaModel.from_formula("share ~ arm + x", D), lambda X: {}),
    "ordered": (lambda: OrderedModel.from_formula("grade ~ arm + x", D), lambda X: {}),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("logit", kind) for kind in FOCI),
        *zip(["gamma", "gamma", "negbin", "negbin", "gamma"], FOCI, strict=True),
        *zip(["hurdle", "zip", "beta", "truncated", "zip"], FOCI, strict=True),
        *zip(["ordered"] * 2, FOCI, strict=False),
    ],
)
def test_interval_ends_where_a_constrained_fit_drops_by_the_cut(name, kind):
    model, extras = quietly(MODELS[name][0]), MODELS[name][1]
    results = quietly(lambda: model.fit(**{} if name == "gamma" else {"method": "bfgs", "maxiter": 200, "disp": 0}))
    focus = FOCI[kind]
    if name == "ordered":
        focus = prediction(NEW, outcome=1) if kind == "prediction" else slope("x", outcome=1)
    data = D[D["count"] > 1] if name == "truncated" else D
    start = np.r_[results.params, [results.scale] * (name == "gamma")]

    def value(theta):
        def predict(rows):
            if name == "ordered":
                return model.predict(theta, design(rows)[:, 1:])[:, 1]
            return model.predict(theta[: len(results.params)], design(rows), **extras(design(rows)))

        return by_prediction(predict, data, kind)

    def loss(steps):
        theta = start + steps * 0.03
        return -(model.loglike(theta[:-1], theta[-1]) if name == "gamma" else model.loglike(theta))

    def least(*constraints):
        options = {"method": "SLSQP", "options": {"ftol": 1e-10, "eps": 1e-5}, "constraints": constraints}
        return quietly(lambda: optimize.minimize(loss, 0 * start, **options))

    c, top = results.contributions(focus), least()
    lower, upper = c.support(DROP)
    assert c.estimate == pytest.approx(value(start + top.x * 0.03), abs=1e-3 * (upper - lower))
    level = {"type": "eq", "fun": lambda steps: value(start + steps * 0.03) - lower}
    assert least(level).fun - top.fun == pytest.approx(DROP, abs=1e-5)


@pytest.mark.parametrize("name", ["logit", "gamma", "zip", "hurdle"])
def test_gradient_and_curvature_are_the_derivatives_of_the_position(name):
    source = source_of(quietly(lambda: MODELS[name][0]().fit(disp=0)))
    theta, basis = source.likelihood.start, source.likelihood.basis
    for request in FOCI.values():
        focus = pickle.loads(pickle.dumps(resolve_focus(request, source)))
        up, down = theta + 1e-3 * basis.T, theta - 1e-3 * basis.T
        gradient = (focus.position(up) - focus.position(down)) / 2e-3
        np.testing.assert_allclose(focus.gradient(theta[None])[0] @ basis, gradient, atol=1e-8)
        curvature = (focus.gradient(up) - focus.gradient(down)) @ basis / 2e-3
        np.testing.assert_allclose(focus.curvature(theta, 0.0, basis, np.ones(len(theta))), curvature, atol=1e-8)


def two_arms(events, sizes):
    d = pd.DataFrame({"arm": ["a", "b"], "events": events, "rest": np.subtract(sizes, events)})
    rows = pd.DataFrame({"arm": d.arm.repeat(sizes), "y": np.repeat([1, 0, 1, 0], d[["events", "rest"]].stack())})
    return quietly(smf.glm("y ~ arm", rows, family=FAMILIES.Binomial()).fit)


def two_arm_drop(events, sizes, second_risk, lowest, highest):
    """The drop of two binomials when the second risk is a function of the first."""

    def loglik(*risks):
        return sum(
            special.xlogy(k, p) + special.xlogy(n - k, max(1 - p, 0))
            for k, n, p in zip(events, sizes, risks, strict=True)
        )

    def at(p):
        return loglik(p, max(second_risk(p), 0))

    inner = optimize.minimize_scalar(lambda p: -at(p), bounds=(lowest, highest), options={"xatol": 1e-12})
    return loglik(*np.divide(events, sizes)) - max(-inner.fun, at(lowest), at(highest))


@pytest.mark.slow
@pytest.mark.parametrize("events", [(0, 5), (0, 0), (0, 9), (12, 3)])
def test_risk_difference_with_an_empty_cell_is_that_of_two_binomials(events):
    sizes = (12, 9)
    c = two_arms(events, sizes).contributions(difference("arm"))
    assert c.estimate == pytest.approx(events[1] / 9 - events[0] / 12, abs=1e-7)

    def drop(value):
        return two_arm_drop(events, sizes, lambda p: p + value, max(0, -value), min(1, 1 - value))

    values = np.linspace(-0.9, 0.9, 7)
    np.testing.assert_allclose(-c.at(values).sum(), [drop(value) for value in values], atol=1e-6)
    for end in c.conf_int():
        assert drop(end) == pytest.approx(0 if end == 1 else DROP, abs=1e-6)


@pytest.mark.slow
def test_slope_finds_the_ridge_on_which_an_arm_without_events_has_some():
    x = [-2.06, -0.64, -0.06, 0, 0, 0.42, 0.64, 0.74, 0.77, -1.42, -0.82, -0.6, 0.47, 0.48, 0.95, 1.15, 1.45, 2.09]
    d = pd.DataFrame({"x": x, "arm": np.repeat([0, 1], 9), "y": (np.arange(18) == 4) * 1})
    results = quietly(smf.glm("y ~ arm + x", d, family=FAMILIES.Binomial()).fit)
    lower, model = results.contributions(slope("x")).conf_int().lower, results.model
    level = {"type": "eq", "fun": lambda b: b[2] * np.mean(model.predict(b) * (1 - model.predict(b))) - lower}
    best = optimize.minimize(lambda b: -model.loglike(b), [-1.5, -1, -1], constraints=level, tol=1e-10)
    assert results.llf + best.fun == pytest.approx(DROP, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("controls", "treated", "event", "focus", "start"),
    [
        ([-1.28, -1.12, -0.33, 0.11, 0.9, 1.74], [-1.34, 0.1, 0.29, 0.41, 0.87], 10, difference("arm"), [-16, 7, 9]),
        (
            [-1.03, -0.97, -0.82, -0.57, -0.48, -0.3, -0.26, 0.08, 0.1, 0.25, 0.48, 0.59, 0.61, 0.9],
            [-1.43, -1.07, -0.44, -0.4, -0.36, -0.18, -0.05, 0.1, 0.25, 0.41, 0.46, 0.49, 0.76, 0.91],
            2,
            slope("x"),
            [-14, -7, -14],
        ),
    ],
    ids=["difference", "slope"],
)
def test_a_lone_event_has_a_steep_ridge_that_reaches_furthest(controls, treated, event, focus, start):
    d = pd.DataFrame({"x": controls + treated, "arm": [0] * len(controls) + [1] * len(treated)})
    results = quietly(smf.glm("y ~ arm + x", d.assign(y=(d.index == event) * 1), family=FAMILIES.Binomial()).fit)
    lower, model = results.contributions(focus).conf_int(rule="chi2").lower, results.model

    def average(b):
        first, second = (special.expit(b[0] + b[1] * arm + b[2] * d.x) for arm in (0, 1))
        return np.mean(second - first if event == 10 else b[2] * model.predict(b) * (1 - model.predict(b)))

    level = {"type": "eq", "fun": lambda b: average(b) - lower}
    best = optimize.minimize(lambda b: -model.loglike(b), start, constraints=level, tol=1e-10)
    assert results.llf + best.fun == pytest.approx(DROP, abs=1e-5)
    assert results.contributions(focus).test(lower, rule="chi2").pvalue == pytest.approx(0.05, abs=1e-5)


def test_a_step_has_no_average_slope_unless_rows_stand_on_it():
    d = pd.DataFrame({"x": [0, 1, 2, 3, 4, 5], "y": [0, 0, 0, 1, 1, 1]})
    step, tied = (quietly(smf.glm("y ~ x", each, family=FAMILIES.Binomial()).fit) for each in (d, d.replace({3: 2})))
    with pytest.raises(ValueError, match="has no estimate"):
        step.contributions(slope("x"))
    assert tied.contributions(slope("x")).conf_int().upper == np.inf


@given(st.floats(-1e3, 1e3), st.floats(-6, 6))
def test_slope_follows_a_change_of_units(shift, log_factor):
    factor = 10**log_factor
    moved = smf.ols("y ~ x + I(x ** 2)", D.assign(x=(D.x + shift) * factor)).fit().contributions(slope("x"))
    expected = np.polyval(np.polyder(np.polyfit(D.x, D.y, 2)), D.x).mean()
    assert moved.estimate * factor == pytest.approx(expected, rel=1e-5)


def test_risk_ratio_and_risk_with_an_empty_cell():
    results = two_arms((0, 5), (12, 9))
    c = results.contributions(difference("arm", ratio=True))
    lower, upper = c.conf_int()
    assert c.estimate == upper == np.inf
    assert two_arm_drop((0, 5), (12, 9), lambda p: p * lower, 0, 1 / lower) == pytest.approx(DROP, abs=1e-6)
    c = results.contributions(prediction({"arm": "a"}))
    assert (c.estimate, *c.conf_int()) == pytest.approx((0, 0, -np.expm1(-DROP / 12)))


def test_averages_count_frequency_weights_and_trials_and_follow_dropped_rows():
    weighted = smf.glm("event ~ x * arm", D, family=FAMILIES.Binomial(), freq_weights=D.dose).fit()
    repeated = smf.logit("event ~ x * arm", D.loc[D.index.repeat(D.dose)]).fit(disp=0)
    cells = D.groupby(["dose", "arm"]).event.agg(events="sum", rest=lambda y: (1 - y).sum()).reset_index()
    counted = smf.glm("events + rest ~ dose + arm", cells, family=FAMILIES.Binomial()).fit()
    for first, second in ((weighted, repeated), (counted, smf.logit("event ~ dose + arm", D).fit(disp=0))):
        np.testing.assert_allclose(*(each.contributions(difference("arm")).conf_int() for each in (first, second)))
    dropped = smf.logit("event ~ x * arm", D).fit(disp=0).contributions(slope("x"), by="site").drop("west")
    fresh = smf.logit("event ~ x * arm", D[D.site != "west"]).fit(disp=0).contributions(slope("x"))
    np.testing.assert_allclose(dropped.conf_int(), fresh.conf_int())


@pytest.mark.parametrize("given_as", [{"exposure": D.t}, {"offset": np.log(D.t)}])
def test_exposure(given_as):
    results = smf.glm("count ~ x + arm", D, family=FAMILIES.Poisson(), **given_as).fit()
    rate = np.exp(results.params @ [1, 1, 2.5])
    assert estimate(results, prediction(NEW)) == pytest.approx(rate)
    assert results.contributions(prediction(NEW)).focus.endswith(("exposure=1", "offset=0"))
    for request in (prediction(NEW | {"t": 4}), prediction(NEW, exposure=4), prediction(NEW, offset=np.log(4))):
        assert estimate(results, request) == pytest.approx(4 * rate)
    assert estimate(results, slope("x")) == pytest.approx(results.params["x"] * results.fittedvalues.mean())


def test_levels_default_to_the_formulas_reference(engine):
    results = smf.ols("y ~ C(site, Treatment('south')) + C(dose) + x", D).fit()
    west, dose_1, dose_2 = results.params.iloc[2:5]
    assert estimate(results, difference("site", "west")) == pytest.approx(west)
    assert estimate(results, difference("dose", 1, 2)) == pytest.approx(dose_1 - dose_2)
    assert estimate(results, difference("x", level=3, reference=1)) == pytest.approx(2 * results.params["x"])


@pytest.mark.parametrize("dtypes", [{"arm": "category"}, {"x": "Float64", "arm": "string"}])
def test_forms_of_the_data_and_of_the_new_row(engine, dtypes):
    d = D.astype(dtypes).rename(columns={"x": "âge (y)"}).set_index(D.index % 7)
    results = smf.ols("y ~ Q('âge (y)') * C(arm)", d).fit()
    for row in (d.iloc[[3]], d.iloc[3], d.iloc[[3]].to_dict("list")):
        assert estimate(results, prediction(row)) == pytest.approx(results.fittedvalues.iloc[3])


def test_fixed_part_of_a_mixed_model():
    results = quietly(lambda: smf.mixedlm("y ~ x * arm", D, groups=D.index % 10).fit(reml=False))
    weights = "Intercept + arm[T.b] + 2.5 * x + 2.5 * x:arm[T.b]"
    np.testing.assert_allclose(*(results.contributions(each).conf_int() for each in (prediction(NEW), weights)))


@pytest.mark.parametrize(
    ("focus", "message"),
    [
        (prediction({"x": 1, "site": "West", "dose": 1}), "no level 'West' of 'site'. Did you mean 'west'"),
        (prediction({"x": 1, "site": "west", "dose": 7}), "levels that the fit saw"),
        (prediction({"x": np.nan, "site": "west"}), "no value for 'dose', 'x'|no value for 'x', 'dose'"),
        (prediction({"x": "old", "site": "west", "dose": 1}), "is a number"),
        (prediction({"x": -1, "site": "west", "dose": 1}), "is not finite"),
        (difference("site"), "Say which two"),
        (difference("site", "east"), "no level 'east'"),
        (difference("site", "west", "west"), "two different values"),
        (slope("site"), "is a factor"),
        (slope("dose"), "is a factor"),
        (slope("X"), "Did you mean 'x'"),
        (slope("x", outcome=1), "Leave it out"),
    ],
)
def test_bad_requests_name_their_cause(engine, focus, message):
    with pytest.raises(ValueError, match=message):
        smf.ols("y ~ np.log(x) + site + C(dose)", D).fit().contributions(focus)


def test_requests_that_have_no_answer():
    with pytest.raises(ValueError, match="exactly one row"):
        prediction(D)
    with pytest.raises(ValueError, match="jumps"):
        smf.ols("y ~ I(1.0 * (dose > 1))", D).fit().contributions(slope("dose"))
    with pytest.raises(ValueError, match="infinitely steep"):
        smf.ols("y ~ np.sqrt(dose)", D).fit().contributions(slope("dose"))
    with pytest.raises(ValueError, match="no way to vary"):
        smf.ols("y ~ I(x > 2)", D).fit().contributions(slope("x"))
    with pytest.raises(ValueError, match="outcome="):
        smf.mnlogit("grade ~ x", D).fit(disp=0).contributions(slope("x"))
    with pytest.raises(ValueError, match="not estimable"):
        empty_cell = D[(D.arm == "a") | (D.site != "west")]
        quietly(smf.ols("y ~ arm * site", empty_cell).fit).contributions(difference("arm"))
