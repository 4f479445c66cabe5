"""What every review reports: I², the prediction interval, the table of studies, and the funnel with its test."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.text import Text
from scipy import stats

import unitlik
from unitlik import meta

# The BCG trials of Colditz and others (1994). The expected numbers are from metafor 3.8, with method = "ML".
BCG = pd.DataFrame(
    {
        "treated_events": [4, 6, 3, 62, 33, 180, 8, 505, 29, 17, 186, 5, 27],
        "treated_total": [123, 306, 231, 13598, 5069, 1541, 2545, 88391, 7499, 1716, 50634, 2498, 16913],
        "control_events": [11, 29, 11, 248, 47, 372, 10, 499, 45, 65, 141, 3, 29],
        "control_total": [139, 303, 220, 12867, 5808, 1451, 629, 88391, 7277, 1665, 27338, 2341, 17854],
        "latitude": [44, 55, 42, 52, 13, 44, 19, 13, 27, 42, 18, 33, 33],
        "allocation": ["random"] * 4 + ["alternate"] * 2 + ["random"] * 3 + ["systematic"] * 4,
    }
)
A, N1, C, N2 = BCG.iloc[:, :4].to_numpy().T
LOGS = BCG.iloc[:, 4:].assign(estimate=np.log(A / N1 * N2 / C), se=np.sqrt(1 / A - 1 / N1 + 1 / C - 1 / N2))


def bcg(effects="random", **options):
    return meta.two_by_two(BCG, effects=effects, measure="risk_ratio", **options)


def marks(ax, name):
    return next(each for each in ax.get_children() if each.get_gid() == name)


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({"effects": "random"}, 0.9137828),
        ({"effects": "common"}, 0.9211735),
        ({"effects": "random", "moderators": "latitude"}, 0.4932885),
    ],
)
def test_i_squared(options, share):
    assert meta.estimates(LOGS, **options).i_squared == pytest.approx(share, abs=1e-6)


def test_the_prediction_interval_of_bcg_crosses_1():
    fit = bcg()
    lower, upper = fit.prediction_interval()
    assert lower < fit.contributions("risk_ratio").conf_int().upper < 1 < upper
    assert np.log([lower, upper]) == pytest.approx(tuple(fit.prediction_interval("effect")))
    assert f"{upper:.3f}" in str(fit.summary())


@pytest.mark.slow
def test_the_forest_plot_shows_them():
    fit = meta.estimates(LOGS, effects="random")
    ax = fit.plot_forest(subgroups="allocation")
    np.testing.assert_allclose(marks(ax, "prediction").get_segments()[0][:, 0], fit.prediction_interval())
    assert f"I² = {fit.i_squared:.0%} (alternate" in " ".join(marks(ax, "note").get_text().split())


def by_brute_force(design, y, se, new):
    """Average the normal predictions over a fine grid of tau, by its restricted likelihood and the prior."""
    projection = np.diag(se**-2.0) - (design.T / se**2).T @ np.linalg.solve(
        (design.T / se**2) @ design, design.T / se**2
    )
    typical = (len(y) - design.shape[1]) / np.trace(projection)
    tau2 = typical * np.expm1(np.arange(0.002, 16, 0.004))
    weights = 1 / (se**2 + tau2[:, None])
    covariance = np.linalg.inv(np.einsum("tn,ni,nj->tij", weights, design, design))
    beta = np.einsum("tij,tj->ti", covariance, weights * y @ design)
    logs = (np.log(weights) - weights * (y - beta @ design.T) ** 2).sum(axis=1) + np.linalg.slogdet(covariance)[1]
    chances, spread = np.exp((logs - logs.max()) / 2), np.sqrt(tau2 + covariance @ new @ new)
    return lambda end: np.average(stats.norm.cdf(end, beta @ new, spread), weights=chances)


@pytest.mark.slow
@settings(max_examples=8, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.sampled_from([4, 7, 60]), st.sampled_from([0, 0.2, 3]), st.sampled_from([0.05, 0.2]))
def test_the_prediction_interval_averages_over_tau(seed, k, tau, alpha):
    rng = np.random.default_rng(seed)
    se = rng.lognormal(-1.5, 0.7, k)
    y = rng.normal(0, np.hypot(se, tau))
    fit = meta.estimates({"estimate": y, "se": se}, effects="random", check_totals=False)
    share, mean = by_brute_force(np.ones((k, 1)), y, se, np.ones(1)), fit.contributions().conf_int(alpha)
    for end, own, wanted in zip(fit.prediction_interval(alpha=alpha), mean, (alpha / 2, 1 - alpha / 2), strict=True):
        assert share(end) == pytest.approx(wanted, abs=3e-4) or end == own


def test_precise_studies_give_the_t_interval_for_a_new_observation():
    y = np.array([0.3, 1.9, -0.4, 1.1, 0.8])
    fit = meta.estimates({"estimate": y, "se": [1e-3] * 5}, effects="random")
    expected = stats.t.interval(0.95, 4, y.mean(), y.std(ddof=1) * np.sqrt(1.2))
    assert tuple(fit.prediction_interval()) == pytest.approx(expected, rel=1e-3)


def test_the_usual_interval_takes_tau_for_known():
    fit = meta.estimates(LOGS, effects="random")
    mean, tau = fit.params
    expected = stats.norm.interval(0.95, mean, np.sqrt(tau**2 + 1 / np.sum(1 / (LOGS.se**2 + tau**2))))
    assert tuple(fit.prediction_interval(rule="chi2")) == pytest.approx(expected)


def test_a_prediction_of_a_meta_regression():
    fit, new = meta.estimates(LOGS, effects="random", moderators="latitude"), unitlik.prediction({"Latitude": 30})
    centred = meta.estimates(LOGS, effects="random", moderators="I(latitude - 30)").contributions("effect")
    assert tuple(fit.contributions(new).conf_int()) == pytest.approx(tuple(centred.conf_int()), abs=1e-6)
    share = by_brute_force(
        np.c_[np.ones(13), LOGS.latitude], LOGS.estimate.to_numpy(), LOGS.se.to_numpy(), np.array([1, 30])
    )
    assert [*map(share, fit.prediction_interval(new))] == pytest.approx([0.025, 0.975], abs=3e-4)


def test_a_prediction_is_on_the_reported_scale_and_keeps_the_formula_s_coding():
    fit = bcg("common", moderators="center(latitude) + allocation")
    c = fit.contributions(unitlik.prediction(BCG.iloc[[10]].assign(allocation="Systematic ")))
    assert c.focus == "risk_ratio at latitude=18, allocation=systematic"
    weights = [1, 0, 1, 18 - BCG.latitude.mean()]
    assert c.estimate == pytest.approx(np.exp(fit.params @ weights)) == fit.table()["fitted"][10]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bcg("common").prediction_interval(), "effects='random'"),
        (lambda: bcg().prediction_interval("tau"), "tau is not"),
        (lambda: bcg(moderators="latitude").prediction_interval(), "unitlik.prediction"),
        (lambda: bcg(moderators="latitude").prediction_interval("latitude"), "latitude is not"),
        (lambda: bcg("common", moderators="latitude").contributions(unitlik.prediction({"year": 1})), "no value of"),
        (
            lambda: bcg("common", moderators="allocation").contributions(unitlik.prediction({"allocation": "x"})),
            "No study has",
        ),
        (lambda: bcg().table("tau"), "no 'tau' of its own"),
        (lambda: meta.estimates(LOGS.assign(se=0.3), effects="random").small_study_test(), "do not differ"),
        (lambda: meta.estimates(LOGS[:2], effects="common").small_study_test(), "3 studies or more"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_table():
    np.testing.assert_allclose(
        meta.estimates(LOGS, effects="random").table()["weight"][:2], [0.0487911, 0.0622586], atol=1e-6
    )
    fit = bcg()
    table = fit.table(overall=True)
    pd.testing.assert_frame_equal(fit.table().iloc[:, :4], BCG.iloc[:, :4].rename_axis("study"))
    np.testing.assert_allclose(table["estimate"][:13], np.exp(LOGS.estimate))
    assert table.loc["Overall", ["treated_events", "weight"]].tolist() == pytest.approx([A.sum(), 1])
    ends = table.loc[["Overall", "Prediction interval"], ["lower", "upper"]].to_numpy(float)
    np.testing.assert_allclose(ends, [fit.contributions("risk_ratio").conf_int(), fit.prediction_interval()])


def test_an_outlying_study_of_means_keeps_its_weight():
    data = {"n": [10, 10, 10], "mean": [0, 0.1, 9], "sd": [1, 1, 1]}
    np.testing.assert_allclose(meta.summaries(data, effects="common").table()["weight"], 1 / 3)


def test_a_ratio_of_two_tiny_arms_has_no_end():
    data = {"treated": ["172.4 ± 23.7"], "treated n": [2], "control": ["44.93 ± 11.845"], "control n": [2]}
    assert meta.summaries(data, effects="common", scale="log").table().loc[0, "upper"] == np.inf


def test_a_common_effect_says_when_the_studies_disagree():
    fit = bcg("common")
    for summary in fit.summary(), fit.contributions().summary():
        assert "likelihood ratio is 166 on 12 degrees of freedom" in " ".join(summary.notes)
    c = meta.estimates({"estimate": [0, 0.1, -0.1, 3], "se": [0.2] * 4}, effects="common").contributions()
    assert "disagree" in str(c.summary()) and "disagree" not in str(c.drop(3).summary())


def test_sparse_studies_that_agree_are_not_said_to_disagree():
    events = np.arange(200) % 2  # one event each, which gives a likelihood ratio of 277 on 199 degrees of freedom
    data = {"treated_events": events, "treated_total": 50, "control_events": 1 - events, "control_total": 50}
    fit = meta.two_by_two(data, effects="common", check_totals=False)
    assert fit.i_squared < 0.01 and "disagree" not in str(fit.summary())


def test_the_small_study_test_is_a_meta_regression():
    assert meta.estimates(LOGS, effects="common").small_study_test().slope == pytest.approx(-0.536821, abs=1e-5)
    test, scale = bcg("common").small_study_test(), np.sqrt(1 / N1 + 1 / N2)
    by_hand = meta.two_by_two(BCG.assign(x=scale), effects="random", measure="rr", moderators="x").contributions()
    assert test.regressor == "size" and test.pvalue == pytest.approx(by_hand.test(0).pvalue, rel=1e-4)
    assert meta.estimates(LOGS.assign(N=N1 + N2), effects="random").small_study_test().regressor == "size"


def test_the_funnel():
    fit = meta.estimates(LOGS, effects="random")
    ax = fit.plot_funnel(highlight=7)
    np.testing.assert_allclose(marks(ax, "studies").get_offsets(), LOGS[["estimate", "se"]], atol=1e-9)
    x, y = marks(ax, "spread").get_data()
    np.testing.assert_allclose(abs(x - fit.params["effect"]), stats.norm.isf(0.025) * np.hypot(y, fit.params["tau"]))
    assert ax.yaxis_inverted() and ax.get_title("left") == str(fit.small_study_test()) and ax.texts[0].get_text() == "7"


def test_a_funnel_s_errors_do_not_follow_the_estimates():
    fit = meta.proportions({"events": [0, 3, 20], "total": [40, 40, 40]}, effects="common")
    ax, risk = fit.plot_funnel(), 23 / 120
    errors = [y for name in ("studies", "arrows") for _, y in marks(ax, name).get_offsets()]
    np.testing.assert_allclose(errors, [(40 * risk * (1 - risk)) ** -0.5] * 3)
    assert "do not differ in size" in " ".join(ax.get_title("left").split())


def test_studies_that_disagree_are_reported_even_where_tau_is_zero():
    studies = pd.DataFrame({"estimate": [0, 0.01, -0.01, 0, 1.3, -1.2, 1.3, -1.4, 1.2], "se": [0.02] * 4 + [0.6] * 5})
    fit, weights = meta.estimates(studies, effects="random"), studies.se**-2
    cochran = weights @ (studies.estimate - np.average(studies.estimate, weights=weights)) ** 2
    assert fit.params["tau"] == 0
    assert f"the likelihood ratio is {cochran:.1f} on 8 degrees" in " ".join(fit.summary().notes)
    assert "disagree" not in " ".join(meta.estimates(studies[:4], effects="random").summary().notes)


def test_a_forest_of_small_rates_keeps_their_digits():
    studies = pd.DataFrame({"events": [3, 12, 25, 9], "time": [900, 1000, 1500, 4000]})
    texts = [each.get_text() for each in meta.rates(studies, effects="common").plot_forest().figure.findobj(Text)]
    assert any(each.startswith("0.0033 (") for each in texts)


def test_a_slow_fit_shows_a_bar(monkeypatch, capsys):
    monkeypatch.setattr("unitlik.numerics.progress._SECONDS_BEFORE_BAR", 0)
    meta.two_by_two(BCG, effects="random")
    assert "working" in capsys.readouterr().err
