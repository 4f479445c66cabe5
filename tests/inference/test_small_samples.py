"""Default intervals in small samples, beside exact t intervals, R's clubSandwich and the user's own fit."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit
from statsmodels.discrete.conditional_models import ConditionalLogit

import unitlik

pytestmark = pytest.mark.filterwarnings("ignore")
FIRMS = sm.datasets.grunfeld.load_pandas().data
BY_FIRM = {"cov_type": "cluster", "cov_kwds": {"groups": FIRMS["firm"].factorize()[0]}}
BINOMIAL, POISSON = sm.families.Binomial(), sm.families.Poisson()
CHI2 = stats.chi2.ppf(0.95, 1) / 2


def words(result):
    return " ".join(str(result.summary()).split())


def sites(seed, sizes, spread=0.6):
    rng, site = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    data = pd.DataFrame({"site": site, "x": site % 2, "z": rng.normal(size=len(site))})
    eta = 0.5 * data.x + rng.normal(0, spread, len(sizes))[site]
    return data.assign(y=eta + rng.normal(size=len(site)), visits=rng.poisson(np.exp(1 + eta)))


def random_effects(estimates, se):
    table = {"study": range(len(estimates)), "estimate": estimates, "se": se}
    return unitlik.meta.estimates(table, effects="random").contributions()


@given(st.integers(0, 10**6), st.integers(3, 12), st.sampled_from([0.5, 1, 3]))
def test_equally_precise_studies_get_the_t_interval_unless_chi_squared_is_wider(seed, k, spread):
    estimates = np.random.default_rng(seed).normal(1, spread, k)
    result = random_effects(estimates, 1.0)
    t, plain = stats.ttest_1samp(estimates, 0), result.support(CHI2)
    assert_allclose(result.conf_int(rule="chi2"), plain, rtol=1e-9)
    if np.mean((estimates - t.confidence_interval()[0]) ** 2) > 1:
        assert_allclose(result.conf_int(), max(t.confidence_interval(), plain, key=np.ptp), rtol=2e-3, atol=2e-3)
    for end in result.conf_int(0.1):
        assert result.test(end).pvalue == pytest.approx(0.1, rel=1e-6)


def test_one_large_study_does_not_pin_a_random_effect():
    """Tau is estimated at 0, but the small studies cannot tell it from their own standard errors."""
    result = random_effects([0.5, 0.3, 0.7, 0.45], [0.01, 0.3, 0.3, 0.3])
    assert 0.2 < np.ptp(result.conf_int()) < 2
    assert np.ptp(result.conf_int(rule="chi2")) < 0.1


def test_the_rule_fades_to_chi_squared():
    rng = np.random.default_rng(0)
    result = random_effects(rng.normal(size=3000), rng.uniform(0.2, 0.6, 3000))
    assert np.ptp(result.conf_int()) == pytest.approx(np.ptp(result.conf_int(rule="chi2")), rel=1e-3)


@pytest.mark.parametrize("reml", [True, False])
def test_a_balanced_mixed_model_gets_the_exact_t_intervals(reml):
    data = sites(1, [10] * 6, spread=1)
    between = smf.mixedlm("y ~ x", data, groups="site").fit(reml=reml).contributions("x")
    assert_allclose(between.conf_int(), smf.ols("y ~ x", data.groupby("site").mean()).fit().conf_int().loc["x"], 1e-5)
    assert "F(1, 4) (Satterthwaite)" in words(between)
    data["t"] = np.arange(60) % 2
    within = smf.mixedlm("y ~ t", data, groups="site").fit(reml=reml).contributions("t")
    assert_allclose(within.conf_int(), smf.ols("y ~ t + C(site)", data).fit().conf_int().loc["t"], 1e-5)


@given(st.integers(0, 10**6), st.sampled_from([0, 0.3, 1]), st.sampled_from(["x", "z"]))
def test_a_mixed_model_is_never_narrower_than_its_reml_fit(seed, spread, focus):
    fit = smf.mixedlm("y ~ x + z", sites(seed, [3, 12, 5, 9, 4, 20, 7], spread), groups="site").fit()
    if fit.converged:
        assert np.ptp(fit.contributions(focus).conf_int()) > 0.999 * np.ptp(fit.conf_int().loc[focus])


def test_the_variances_of_a_reml_fit_are_remls():
    data = sites(1, [10] * 6, spread=1)
    result = smf.mixedlm("y ~ x", data, groups="site").fit().contributions("site Var")
    between = smf.ols("y ~ x", data.groupby("site").mean()).fit().scale
    assert result.method == "modified"
    assert result.estimate == pytest.approx(between - smf.ols("y ~ C(site)", data).fit().scale / 10, rel=1e-6)


@pytest.mark.parametrize(
    ("terms", "options", "error", "df"),
    [  # from clubSandwich's conf_int(vcov = "CR2"), for Grunfeld's firms
        ("value + capital", BY_FIRM, 0.01666695742, 2.353484354),
        ("value + capital + firm", BY_FIRM, 0.02062839719, 1.8144834),
        ("value + capital + C(year)", BY_FIRM, 0.01786685779, 2.619091034),
        ("value + capital", {"cov_type": "HC0"}, 0.006916074725, 31.80529076),
    ],
)
def test_a_robust_least_squares_interval_is_cr2s(terms, options, error, df):
    fit = smf.ols(f"invest ~ {terms}", FIRMS).fit(**options)
    result, plain = fit.contributions("value"), smf.ols(f"invest ~ {terms}", FIRMS).fit()
    expected = stats.t(df, fit.params["value"], max(error, fit.bse["value"])).interval(0.95)
    assert_allclose(result.conf_int(), expected, rtol=1e-6)
    assert result.variance_ratio == pytest.approx((fit.bse["value"] / plain.bse["value"]) ** 2)


def test_a_clustered_glm_has_cr2s_variance_and_its_clusters_for_units():
    model = smf.glm("invest.round() ~ np.log(value)", FIRMS, family=POISSON)
    result, plain = model.fit(**BY_FIRM).contributions(), model.fit()
    # From clubSandwich again, for the least-squares fit of the Pearson residuals to the weighted design.
    drop = (stats.t.ppf(0.975, 5.720657241) * 0.09619269781 / plain.bse.iloc[1]) ** 2 / 2
    assert_allclose(result.conf_int(), plain.contributions().support(drop), rtol=1e-5)
    own = plain.contributions(by=BY_FIRM["cov_kwds"]["groups"]).at([0.9, 1.1])
    assert_allclose(result.at([0.9, 1.1]), own / result.variance_ratio, rtol=1e-6)
    assert result.grid[0] < result.conf_int().lower < result.conf_int().upper < result.grid[-1]


def test_frequency_weights_under_a_robust_covariance_are_repeated_rows():
    data = sites(2, [6, 6]).assign(count=np.arange(12) % 3 + 1)
    weighted = smf.glm("visits ~ z", data, family=POISSON, freq_weights=data["count"]).fit(cov_type="HC0")
    repeated = smf.glm("visits ~ z", data.loc[data.index.repeat(data["count"])], family=POISSON).fit(cov_type="HC0")
    assert_allclose(weighted.contributions().conf_int(), repeated.contributions().conf_int(), rtol=1e-6)


def test_one_exposed_cluster_has_no_clustered_interval():
    result = smf.ols("invest ~ I(firm == 'IBM')", FIRMS).fit(**BY_FIRM).contributions()
    with pytest.raises(unitlik.NoIntervalError, match="single cluster"):
        result.conf_int()
    assert "single cluster" in words(result)


def test_separation_keeps_the_clusters():
    def result(events):
        data = pd.DataFrame({"site": np.repeat(np.arange(6), 20)})
        data = data.assign(x=(data.site > 2) * 1, y=(np.arange(120) % 20 < np.repeat(events, 20)) * 1)
        fit = smf.glm("y ~ x", data, family=BINOMIAL).fit(cov_type="cluster", cov_kwds={"groups": data.site})
        return fit.contributions("x")

    # Welch's test of the clusters' totals gives 0.42 and 0.002.
    assert 0.3 < result([0, 0, 0, 0, 0, 12]).test(0).pvalue < 0.55
    assert result([0, 0, 0, 11, 12, 13]).test(0).pvalue < 0.05
    with pytest.raises(unitlik.NoIntervalError, match="clusters"):
        result([0, 0, 0, 20, 20, 20]).test(0)


@pytest.mark.parametrize("method", ["modified", "integrated"])
def test_other_methods_give_least_squares_its_own_interval(method):
    fit = smf.ols("y ~ z", sites(3, [4, 4])).fit()
    assert_allclose(fit.contributions("z", method=method).conf_int(), fit.conf_int().loc["z"], rtol=2e-3)


def test_a_vague_prior_on_a_clustered_fit_gives_its_t_interval():
    data = sites(4, [12] * 8)
    fit = smf.ols("y ~ x", data).fit(cov_type="cluster", cov_kwds={"groups": data.site})
    exact = smf.ols("y ~ x", data.groupby("site").mean()).fit().conf_int().loc["x"]
    result = fit.contributions("x", prior={"x": stats.norm(0, 100)})
    assert_allclose([result.credible_int(), result.conf_int()], [exact, exact], rtol=3e-3)
    assert_allclose(result.curves.sum(), result.pooled, atol=1e-8)
    assert_allclose(result.split()["integrated"], result.pooled, atol=1e-8)


def test_an_estimated_quasi_scale_takes_t_and_a_given_one_does_not():
    model = smf.glm("visits ~ z", sites(5, [5] * 3), family=POISSON)
    plain, quasi = model.fit().contributions(), model.fit(scale="X2")
    assert_allclose(quasi.contributions().conf_int(), plain.support(quasi.scale * stats.f.ppf(0.95, 1, 13) / 2), 1e-7)
    assert_allclose(quasi.contributions().conf_int(rule="chi2"), plain.support(quasi.scale * CHI2), 1e-7)
    assert_allclose(model.fit(scale=2.0).contributions().conf_int(), plain.support(2 * CHI2), 1e-7)


def test_a_negative_binomial_takes_the_f_rule():
    result = smf.negativebinomial("visits ~ x + z", sites(6, [2] * 10)).fit(disp=0).contributions("z")
    assert_allclose(result.conf_int(), result.support(10 * np.log1p(stats.f.ppf(0.95, 1, 17) / 17)), 1e-7)


@given(st.integers(0, 10**6))
def test_a_gamma_glm_is_never_narrower_than_its_fit(seed):
    data = pd.DataFrame({"x": np.arange(80) % 2, "y": np.random.default_rng(seed).lognormal(size=80)})
    fit = smf.glm("y ~ x", data, family=sm.families.Gamma(sm.families.links.Log())).fit()
    result = fit.contributions("x")
    assert np.ptp(result.conf_int()) > np.ptp(fit.conf_int().loc["x"])
    assert result.variance_ratio == 1


def test_an_unknown_rule_is_refused():
    with pytest.raises(ValueError, match='"chi2"'):
        random_effects([0.1, 0.5, 0.9], 0.2).conf_int(rule="t")


def matched(size, count=30):
    rng, stratum = np.random.default_rng(size), np.repeat(np.arange(count), size)
    data = pd.DataFrame({"set": [f"s{each:02}" for each in stratum], "x": rng.normal(0, 2, len(stratum))})
    data["w"] = rng.integers(0, 2, len(data))
    return data.assign(y=rng.binomial(1, expit(0.5 * data.x + rng.normal(size=count)[stratum])))


@pytest.mark.parametrize("terms", ["x + w + set", "0 + set + x + w", "x + C(set, Sum) + w"])
@pytest.mark.parametrize("size", [2, 5])
def test_small_strata_are_conditioned_on(terms, size):
    data = matched(size)
    fit = smf.glm(f"y ~ {terms}", data, family=BINOMIAL).fit()
    result = fit.contributions("x")
    own = ConditionalLogit(data.y, data[["x", "w"]], groups=data["set"]).fit(method="newton", disp=0)
    assert result.method == "conditional"
    assert result.estimate == pytest.approx(own.params["x"], rel=1e-6)
    pd.testing.assert_frame_equal(result.at([0, 1]), own.contributions("x").at([0, 1]), check_names=False, atol=1e-7)
    assert fit.contributions("x", method="profile").estimate == pytest.approx(fit.params["x"], rel=1e-4)
    assert 'method="profile"' in words(result)


def test_matched_pairs_give_the_ratio_of_discordant_pairs():
    exposed = [1, 0] * 45 + [0, 1] * 15 + [1, 1] * 9
    data = pd.DataFrame({"case": [1, 0] * 69, "e": exposed, "pair": np.repeat(np.arange(69), 2)})
    model = smf.glm("case ~ e + C(pair)", data, family=BINOMIAL)
    result = model.fit().contributions("exp(e)")
    assert result.estimate == pytest.approx(3)
    assert result.drop(0).estimate == pytest.approx(44 / 15)
    assert result.test(1).statistic == pytest.approx(2 * (45 * np.log(1.5) + 15 * np.log(0.5)))
    clustered = model.fit(cov_type="cluster", cov_kwds={"groups": data.pair}).contributions("exp(e)")
    assert (clustered.estimate, clustered.variance_ratio) == pytest.approx((3, 1))
    with pytest.raises(ValueError, match="by= splits"):
        model.fit().contributions("exp(e)", by="e")


def test_counts_in_strata_are_conditioned_as_their_rows_are():
    rows = matched(4).assign(x=lambda data: (data.x > 0) * 1)
    counts = rows.groupby(["set", "x"]).y.agg(events="sum", total="size").reset_index()
    grouped = smf.glm("events + I(total - events) ~ x + set", counts, family=sm.families.Binomial()).fit()
    own = ConditionalLogit(rows.y, rows[["x"]], groups=rows["set"]).fit(method="newton", disp=0)
    assert grouped.contributions("x", method="conditional").estimate == pytest.approx(own.params["x"], rel=1e-6)
    with pytest.raises(ValueError, match="needs a logistic regression"):
        smf.ols("y ~ x + set", rows).fit().contributions("x", method="conditional")


def test_a_variance_among_many_means_is_reml_by_default():
    fit = smf.ols("x ~ set", matched(2)).fit()
    assert fit.contributions("sigma").estimate == pytest.approx(np.sqrt(fit.scale), rel=1e-6)
    assert fit.contributions("sigma", method="profile").estimate == pytest.approx(np.sqrt(fit.scale / 2))
    assert fit.contributions("set[T.s01]").method == "profile"
