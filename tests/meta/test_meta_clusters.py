"""Several effects from one paper, against metafor, dense covariance matrices and brute-force integrals."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, optimize, special, stats

import unitlik
from unitlik import meta

SCHOOLS = pd.read_csv(Path(__file__).parents[1] / "data" / "konstantopoulos2011.csv")
# Simulated.
COUNTS = pd.DataFrame(
    {
        "paper": list("abacbdcda"),
        "events": [0, 9, 3, 21, 19, 2, 12, 9, 1],
        "total": [20, 30, 25, 30, 35, 40, 28, 33, 45],
    }
)


def schools(data=SCHOOLS, **options):
    return meta.estimates(data, effects="random", estimate="yi", variance="vi", cluster="district", **options)


def covariance(data, tau, tau_within):
    same = np.equal.outer(*[data["district"].to_numpy()] * 2)
    return np.diag(data["vi"] + tau_within**2) + tau**2 * same


@pytest.mark.parametrize(
    ("options", "expected"),
    [  # metafor 3.8: rma.mv(yi, vi, random = ~ 1 | district/school, method = "ML")
        ({}, [0.184455, 0.240288, 0.181287]),
        ({"moderators": "I(year - 1990)"}, [0.180292, 0.005074, 0.237619, 0.181491]),
        ({"within": "common"}, [0.196497, 0.273673]),
    ],
)
def test_metafor(options, expected):
    np.testing.assert_allclose(schools(**options).params, expected, atol=3e-6)


def test_the_units_are_the_papers():
    fit = schools(SCHOOLS.sample(frac=1, random_state=0))
    assert fit.params.index.tolist() == ["effect", "tau", "tau_within"] and fit.llf == pytest.approx(-8.3949356)
    table, c = fit.table().sort_index(), fit.contributions()
    assert sorted(c.curves.index) == table.index.tolist() == sorted(set(SCHOOLS["district"]))
    # metafor's weights(type = "rowsum"), added up by district.
    np.testing.assert_allclose(table["weight"][:3], [0.06579499, 0.09245277, 0.08469810], atol=1e-6)
    first = SCHOOLS.query("district == 11")
    weights = 1 / (first["vi"] + fit.params["tau_within"] ** 2)
    own = np.average(first["yi"], weights=weights) + np.array([0, -1, 1]) * stats.norm.isf(0.025) / weights.sum() ** 0.5
    np.testing.assert_allclose(table.loc[11, ["estimate", "lower", "upper"]], own)
    assert table["effects"].sum() == len(fit.studies()) == 56


def test_the_profile_interval_and_a_refit():
    fit = schools()
    c = fit.contributions()

    def profile(mean):
        def deviance(taus):
            return -2 * stats.multivariate_normal.logpdf(SCHOOLS["yi"] - mean, cov=covariance(SCHOOLS, *taus))

        return optimize.minimize(deviance, [0.3, 0.2]).fun + 2 * fit.llf

    assert [profile(end) for end in c.conf_int(rule="chi2")] == pytest.approx([stats.chi2.isf(0.05, 1)] * 2, abs=1e-5)
    fresh = schools(SCHOOLS.query("district != 71")).contributions()
    assert tuple(c.drop(71).conf_int()) == pytest.approx(tuple(fresh.conf_int()), abs=1e-6)
    assert pickle.loads(pickle.dumps(c)).estimate == c.estimate


def test_equal_papers_take_the_t_interval_of_their_means():
    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(size=(5, 1)), 0.5, (5, 3))
    fit = schools(pd.DataFrame({"yi": y.ravel(), "vi": 0.01, "district": np.arange(5).repeat(3)}))
    expected = stats.ttest_1samp(y.mean(axis=1), 0).confidence_interval()
    assert tuple(fit.contributions().conf_int()) == pytest.approx(tuple(expected), rel=1e-5)


@pytest.mark.slow
@settings(max_examples=6, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.sampled_from([0, 0.3]), st.sampled_from([0, 0.3]))
def test_the_highest_maximum_is_found(seed, tau, tau_within):
    rng = np.random.default_rng(seed)
    paper = np.r_[0:4, rng.integers(4, size=6)]
    se = rng.lognormal(-1.5, 1, 10)
    y = rng.normal(rng.normal(0, tau, 4)[paper], np.hypot(se, tau_within))
    data = pd.DataFrame({"yi": y, "vi": se**2, "district": paper})
    fit = schools(data, check_totals=False)

    def loglik(*taus):
        matrix = covariance(data, *taus)
        weights = linalg.solve(matrix, np.ones(10))
        return stats.multivariate_normal.logpdf(y - weights @ y / weights.sum(), cov=matrix)

    grid = np.r_[0, np.geomspace(0.02, 1, 6)]
    assert (
        fit.llf == pytest.approx(loglik(*fit.params[1:]))
        and fit.llf > max(loglik(a, b) for a in grid for b in grid) - 1e-7
    )


@pytest.mark.parametrize("within", ["random", "common"])
def test_counts_are_integrated_twice(within):
    fit = meta.proportions(COUNTS, effects="random", cluster="paper", within=within)
    z = np.linspace(-7, 7, 141)
    weights = stats.norm.pdf(z) * 0.1

    def loglik(mean, tau, tau_within=0):
        risks = special.expit(mean + tau * z[:, None] + tau_within * z)
        rows = stats.binom.pmf(*COUNTS[["events", "total"]].to_numpy().T[:, :, None, None], risks) @ weights
        return np.log(pd.DataFrame(rows).groupby(COUNTS["paper"]).prod() @ weights).sum()

    theta = fit.params.to_numpy()
    assert theta[1:].min() > 0.2 and fit.llf == pytest.approx(loglik(*theta), abs=1e-6)
    slopes = [(loglik(*theta + step) - loglik(*theta - step)) / 2e-4 for step in 1e-4 * np.eye(len(theta))]
    np.testing.assert_allclose(slopes, 0, atol=1e-4)


def test_a_study_may_repeat_and_be_its_own_cluster():
    data = SCHOOLS.rename(columns={"district": "study"})
    fit = meta.estimates(data, effects="random", estimate="yi", variance="vi", cluster="study")
    assert fit.params["tau"] == pytest.approx(0.240288, abs=1e-6) and fit.studies().index[1] == "11 #2"
    with pytest.raises(ValueError, match="pass cluster="):
        meta.estimates(data, effects="random", estimate="yi", variance="vi")


def test_one_effect_from_each_paper_is_the_plain_fit():
    data = SCHOOLS.drop_duplicates("district")
    plain = meta.estimates(data, effects="random", estimate="yi", variance="vi")
    pd.testing.assert_series_equal(schools(data).params, plain.params)
    assert tuple(schools(data).prediction_interval()) == pytest.approx(tuple(plain.prediction_interval()))


@pytest.mark.slow
def test_the_checks_and_pictures_take_clusters():
    fit = schools(SCHOOLS.head(19).assign(early=lambda d: d["district"] < 20))
    c = fit.contributions()
    assert 0 < c.heterogeneity(by="early").pvalue < 1
    assert c.heterogeneity().df == 4 and fit.contributions("tau_within").conf_int().lower >= 0
    assert len(fit.plot_forest().get_yticklabels()) == 7 and fit.small_study_test().n_studies == 5
    assert schools(moderators="year").prediction_interval(unitlik.prediction({"year": 1990})).lower < 0


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (COUNTS, {"effects": "common"}, "effects='random'"),
        (COUNTS.assign(paper="a"), {}, "more clusters than"),
        (COUNTS, {"moderators": "paper"}, "more clusters than"),
        (COUNTS.replace("d", None), {}, "'paper': the cell is empty"),
        (COUNTS, {"cluster": "papers"}, "Did you mean 'paper'"),
        (COUNTS, {"cluster": None, "within": "common"}, "cluster="),
    ],
)
def test_refusals(data, options, message):
    with pytest.raises(ValueError, match=message):
        meta.proportions(data, **{"effects": "random", "cluster": "paper", **options})
