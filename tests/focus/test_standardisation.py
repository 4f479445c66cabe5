"""Standardised means, populations, dose-response curves and numbers needed to treat, against work by hand."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from model_oracle import DROP, quietly
from scipy import optimize, special

from unitlik import difference, dose_response, mean, nnt, slope


def make_data(n=200):
    rng = np.random.default_rng(11)
    d = pd.DataFrame({"x": rng.gamma(4, 0.5, n), "arm": rng.choice(["a", "b"], n), "w": rng.uniform(0.5, 3, n)})
    eta = 0.5 * d.x + 0.7 * (d.arm == "b") - 1.2
    d["y"], d["event"] = 4 + eta + rng.normal(size=n) / 2, rng.binomial(1, special.expit(eta))
    return d.assign(count=rng.poisson(np.exp(eta) * d.w), site=np.arange(n) % 10, old=d.x > 2)


D = make_data()
LOGIT = smf.logit("event ~ arm * x", D).fit(disp=0)
OLS = smf.ols("y ~ arm * x", D).fit()


def averaged(results, data, weights=None, **at):
    return np.average(results.predict(data.assign(**at)), weights=weights)


@pytest.mark.parametrize(
    "fit",
    [
        lambda: OLS,
        lambda: LOGIT,
        lambda: smf.probit("event ~ arm + x", D).fit(disp=0, cov_type="cluster", cov_kwds={"groups": D.site}),
        lambda: smf.glm("y ~ arm + x", D, family=sm.families.Gaussian(sm.families.links.InversePower())).fit(),
        lambda: smf.mixedlm("y ~ arm * x", D.assign(y=D.y + D.site % 3), groups="site").fit(),
    ],
)
def test_averages_are_those_of_the_fits_own_predictions(fit):
    results, old = quietly(fit), D[D.old]
    population = {"subset": "x > 2", "weights": "w"}
    a, b = (averaged(results, old, old.w, arm=arm) for arm in "ab")
    up, down = (averaged(results, old, old.w, x=old.x + step) for step in (1e-5, -1e-5))
    expected = [
        (mean(), averaged(results, D)),
        (mean({"arm": "b", "x": 1}), averaged(results, D, arm="b", x=1)),
        (mean({"arm": "b"}, **population), b),
        (difference("arm", **population), b - a),
        (difference("arm", ratio=True, **population), b / a),
        (slope("x", **population), (up - down) / 2e-5),
    ]
    # A mixed model's own estimates are REML's, and the curve's are the likelihood's.
    precision = 1e-3 if hasattr(results, "cov_re") else 1e-6
    for focus, value in expected:
        assert results.contributions(focus).estimate == pytest.approx(value, rel=precision)
    assert results.contributions(expected[2][0]).units["shift"].notna().all()


def test_a_mixed_models_average_loses_the_rows_of_a_dropped_group():
    data = D.assign(y=D.y + D.site % 3)
    whole, less = (
        quietly(lambda rows=rows: smf.mixedlm("y ~ arm * x", rows, groups="site").fit(reml=False))
        for rows in (data, data[data.site != 1])
    )
    c, expected = whole.contributions(mean({"arm": "b"})), averaged(less, data[data.site != 1], arm="b")
    assert c.drop(1).estimate == pytest.approx(expected, rel=1e-4)
    assert c.estimate + c.units["shift"][1] == pytest.approx(expected, rel=1e-4)


def test_a_mean_keeps_each_rows_exposure_and_names_a_category():
    results = smf.poisson("count ~ arm", D, exposure=D.w).fit(disp=0)
    rate = D["count"][D.arm == "b"].sum() / D.w[D.arm == "b"].sum()
    assert results.contributions(mean({"arm": "b"})).estimate == pytest.approx(rate * D.w.mean())
    results = smf.mnlogit("grade ~ arm + x", D.assign(grade=D["count"].clip(upper=2))).fit(disp=0)
    c = results.contributions(mean({"arm": "b"}, outcome=2))
    assert c.focus == "standardised P(2) at arm=b"
    assert c.estimate == pytest.approx(results.predict(D.assign(arm="b"))[2].mean())


def test_a_least_squares_mean_has_the_t_interval():
    x = np.average(D.x, weights=D.w)
    expected = OLS.t_test([1, 1, x, x]).conf_int()[0]
    np.testing.assert_allclose(OLS.contributions(mean({"arm": "b"}, weights=D.w)).conf_int(), expected)


def test_an_arm_without_events_has_a_risk_of_0_and_an_upper_limit():
    d = D.assign(event=D.event.mask(D.arm == "a", 0))
    results = quietly(smf.glm("event ~ arm + x", d, family=sm.families.Binomial()).fit)
    c = results.contributions(mean({"arm": "a"}))
    lower, upper = c.support(DROP)
    assert (c.estimate, lower) == (0, 0)

    def loss(free):
        level = optimize.brentq(lambda a: special.expit(a + free[1] * d.x).mean() - upper, -90, 90)
        return -results.model.loglike(np.array([level, free[0] - level, free[1]]))

    assert optimize.minimize(loss, [0, 0.5]).fun + results.llf == pytest.approx(DROP, abs=1e-5)


@pytest.mark.parametrize("formula", ["event ~ arm * x", "y ~ arm * x"])
def test_drop_and_shift_follow_the_population(formula):
    def fitted(data):
        results = (smf.ols if formula[0] == "y" else smf.logit)(formula, data).fit(disp=0)
        return results, averaged(results, data[data.old], data.w[data.old], arm="b")

    focus, (results, whole) = mean({"arm": "b"}, subset="old", weights="w"), fitted(D)
    rest, without = fitted(D[D.site != 3])
    dropped = results.contributions(focus, by="site").drop(3)
    assert dropped.estimate == pytest.approx(without)
    np.testing.assert_allclose(dropped.conf_int(), rest.contributions(focus).conf_int(), rtol=1e-6)
    row = D.x[D.arm == "a"].idxmax()  # it tells nothing of arm b, so only its leaving the average counts
    shift = results.contributions(focus).units["shift"][row]
    assert shift == pytest.approx(fitted(D.drop(row))[1] - whole, rel=1e-6)


def test_every_form_of_a_population_on_a_messy_frame():
    d = D.assign(event=D.event.mask(D.index % 17 == 0), **{"âge group": D.old.map({True: "élevé", False: "bas"})})
    d = d.assign(flag=d.old.astype("boolean").mask(d.event.isna()), w=d.w.astype("Float64").mask(d.event.isna()))
    d = d.sample(frac=1, random_state=1).set_axis([f"p{each}" for each in range(len(d))])
    results, used, before = smf.logit("event ~ arm + x", d).fit(disp=0), d.dropna(), d.copy()
    expected = averaged(results, used[used.old], used.w[used.old].astype(float), arm="b")
    subsets = ["flag", "`âge group` == 'élevé'", "x > 2 and w > 0", d.flag, d.old[::-1], [*d.old * 1], used.old.array]
    for subset, weights in zip(subsets, ["w", d.w, d.w[::-1], used.w.tolist(), "w", "w", "w"], strict=True):
        c = results.contributions(mean({"arm": "b"}, subset=subset, weights=weights))
        assert c.estimate == pytest.approx(expected)
    pd.testing.assert_frame_equal(d, before)


def test_weights_take_the_place_of_the_fits_own():
    results = smf.wls("y ~ arm * x", D, weights=D.w).fit(cov_type="HC1")
    for weights, used in ((None, D.w), ("w", D.w), (np.ones(len(D)), None)):
        c = results.contributions(mean({"arm": "b"}, weights=weights))
        assert c.estimate == pytest.approx(averaged(results, D, used, arm="b"))


@given(st.floats(0.5, 4), st.floats(-8, 8))
def test_the_parts_of_a_population_average_to_the_whole(cut, log_unit):
    old, weights = cut < D.x, D.w * np.exp(log_unit)
    parts = [LOGIT.contributions(mean({"arm": "a"}, subset=each, weights=weights)).estimate for each in (old, ~old)]
    whole = np.average(parts, weights=[D.w[old].sum(), D.w[~old].sum()])
    assert whole == pytest.approx(averaged(LOGIT, D, D.w, arm="a"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.contributions(mean({"Arm": "b"})), "Did you mean 'arm'"),
        (lambda fit: fit.contributions(mean({"arm": "B"})), "no level 'B'"),
        (lambda fit: mean({"arm": ["a", "b"]}), "one value"),
        (lambda fit: mean("arm"), "at is a dict"),
        (lambda fit: fit.contributions(mean(subset="arm == 'B'")), "No row"),
        (lambda fit: fit.contributions(mean(subset="arm = 'b'")), "True or False"),
        (lambda fit: fit.contributions(mean(subset="arm == b")), "quotes round text"),
        (lambda fit: fit.contributions(mean(subset="arm")), "True or False"),
        (lambda fit: fit.contributions(mean(subset="Old")), "Did you mean 'old'"),
        (lambda fit: fit.contributions(mean(subset="bmi > 1")), "'bmi' in subset is missing for 1 "),
        (lambda fit: fit.contributions(slope("x", weights="bmi")), "weights is missing"),
        (lambda fit: fit.contributions(slope("x", weights=D.x - 1)), "none below 0"),
        (lambda fit: fit.contributions(slope("x", weights=[1, 2])), "has 2 values"),
        (lambda fit: fit.contributions(difference("arm", ratio=True)), "two mean logs"),
        (lambda fit: dose_response(fit, "x", 1, ratio=True), "two mean logs"),
        (lambda fit: dose_response(fit, "x", ratio=True), "needs a reference"),
        (lambda fit: dose_response(fit, "x", at={"x": 1}), "cannot set it"),
        (lambda fit: nnt(fit, "arm", event="bad"), "risk of an event"),
        (lambda fit: nnt(fit, "arm", event="death"), "event must be"),
    ],
)
def test_bad_requests_name_their_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(smf.ols("np.log(y) ~ arm + x", D.assign(bmi=D.w.mask(D.index == 4))).fit())


def test_a_query_may_say_where_missing_values_go():
    d = D.assign(bmi=D.w.mask(D.index < 9))
    results = smf.ols("y ~ x", d).fit()
    c = results.contributions(mean(subset="bmi.notna() and bmi > 1"))
    assert c.estimate == pytest.approx(averaged(results, d[d.bmi > 1]))


def test_a_least_squares_curve_has_t_intervals_and_shares_of_variance():
    results = smf.ols("y ~ x + I(x ** 2) + w", D).fit()
    curve, X = dose_response(results, "x", 2.0), results.model.exog
    table = curve.table
    assert (table.index[0], table.index[-1]) == (D.x.min(), D.x.max())
    assert table.loc[2.0, ["estimate", "lower", "upper"]].tolist() == [0, 0, 0]
    for x, row in table.drop(2.0).iterrows():
        contrast = np.array([0, x - 2, x**2 - 4, 0])
        np.testing.assert_allclose([row.lower, row.upper], results.t_test(contrast).conf_int()[0], rtol=1e-6)
        shares = (contrast @ np.linalg.pinv(X)) ** 2 / (contrast @ np.linalg.inv(X.T @ X) @ contrast)
        np.testing.assert_allclose(curve.shares[x], shares, atol=1e-9)
        assert (row.unit, row.half) == (shares.argmax(), (np.sort(shares)[::-1].cumsum() < 0.5).sum() + 1)


def test_a_curve_of_risks_follows_at_by_and_drop():
    options = {"values": [3, 1], "at": {"arm": "b"}, "by": "site"}
    results, rest = (smf.logit("event ~ arm * x + w", data).fit(disp=0) for data in (D, D[D.site != 3]))
    curve = dose_response(results, "x", **options)
    np.testing.assert_allclose(curve.table["estimate"], [averaged(results, D, x=x, arm="b") for x in (1, 3)])
    assert curve.shares.shape == (10, 2)
    pd.testing.assert_frame_equal(curve.drop(3).table, dose_response(rest, "x", **options).table)


def test_a_threshold_has_no_contrast_on_the_references_side():
    results = smf.ols("y ~ np.maximum(x - 2, 0)", D).fit()
    table = dose_response(results, "x", 1, values=[1.5, 4]).table
    np.testing.assert_allclose(table["estimate"], [0, 2 * results.params.iloc[1]])


def test_the_picture_and_the_summary_name_a_row_that_holds_up_the_end():
    d = D.assign(x=D.x.mask(D.index == 7, 15)).rename(index={7: "$far$"})
    curve = dose_response(smf.ols("y ~ bs(x, df=4)", d).fit(), "x")
    assert "$far$ alone supplies" in " ".join(curve.summary().notes)
    ax = curve.plot()
    lines = {line.get_gid(): line for line in ax.lines}
    np.testing.assert_allclose(lines["estimate"].get_ydata(), curve.table["estimate"])
    assert lines["dominated"].get_xdata()[-1] == 15
    assert r"\$far\$" in lines["dominated"].get_label()
    assert [each.get_text() for each in dose_response(OLS, "arm").plot().get_xticklabels()] == ["a", "b"]


@pytest.mark.parametrize(("event", "sign"), [("good", 1), ("bad", -1)])
def test_a_number_needed_is_in_its_set_when_its_reciprocal_is_not_rejected(event, sign):
    number = nnt(LOGIT, "arm", event=event)
    assert number.estimate == pytest.approx(sign / (averaged(LOGIT, D, arm="b") - averaged(LOGIT, D, arm="a")))
    for alpha, count in ((0.5, 1), (1e-6, 2)):
        interval = number.conf_int(alpha)
        assert len(interval.pieces) == count
        for value in np.outer([1, -1], [1.5, 3, 5, 7, 10, 30, 1000]).ravel():
            assert (value in interval) == (number.difference.test(sign / value).pvalue > alpha)


def test_a_number_needed_is_worded_and_drawn_through_infinity():
    number = nnt(smf.logit("event ~ old", D.assign(old=D.site < 5)).fit(disp=0), "old", event="bad")
    lower, upper = number.difference.conf_int()
    expected = f"NNTB {-1 / lower:.1f} to infinity to NNTH {1 / upper:.1f}"
    assert dict(number.summary().facts)["95% interval"] == expected
    ax = number.plot()
    for place, tick in zip(ax.get_xticks(), ax.get_xticklabels(), strict=True):
        count, word = tick.get_text().split("\n")
        assert word == ("harm" if place > 0 else "benefit" if place < 0 else "no effect")
        assert count == "∞" if place == 0 else float(count) == pytest.approx(1 / abs(place))
