"""`table`, `anova` and `term`, beside refits, statsmodels' own F tests and R's car."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.text import Text
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit
from statsmodels.discrete.conditional_models import ConditionalLogit
from statsmodels.miscmodels.ordinal_model import OrderedModel

import unitlik

pytestmark = pytest.mark.filterwarnings("ignore")
BINOMIAL, POISSON = sm.families.Binomial(), sm.families.Poisson()
FIRMS = sm.datasets.grunfeld.load_pandas().data


def sample(n=150, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=n), "race": rng.choice(list("abc"), n), "g": np.arange(n) % 15})
    data["arm"] = rng.choice(["new", "old"], n)
    eta = 0.5 * data.x + 0.6 * (data.race == "b") - 0.4 * (data.arm == "new") + rng.normal(0, 0.5, 15)[data.g]
    data["y"], data["event"] = eta + rng.normal(size=n), rng.binomial(1, expit(eta))
    return data.assign(visits=rng.poisson(np.exp(eta) * rng.gamma(3, 1 / 3, n)), grade=np.digitize(data.y, [-0.5, 0.7]))


DATA, TERMS = sample(), "x + race + arm"
BY_GROUP = {"cov_type": "cluster", "cov_kwds": {"groups": DATA.g}}
FITS = {
    "ols": lambda terms: smf.ols(f"y ~ {terms}", DATA).fit(),
    "logit": lambda terms: smf.logit(f"event ~ {terms}", DATA).fit(disp=0),
    "quasi": lambda terms: smf.glm(f"visits ~ {terms}", DATA, family=POISSON).fit(scale="X2"),
    "clustered": lambda terms: smf.glm(f"event ~ {terms}", DATA, family=BINOMIAL).fit(**BY_GROUP),
    "nb": lambda terms: smf.negativebinomial(f"visits ~ {terms}", DATA).fit(disp=0, method="newton"),
    "multinomial": lambda terms: smf.mnlogit(f"grade ~ {terms}", DATA).fit(disp=0),
    "ordered": lambda terms: OrderedModel.from_formula(f"grade ~ {terms}", DATA).fit(method="newton", disp=0),
    "mixed": lambda terms: smf.mixedlm(f"y ~ {terms}", DATA, groups="g").fit(reml=False),
}


@pytest.mark.parametrize("kind", FITS)
def test_each_row_is_what_contributions_gives(kind):
    fit = FITS[kind](TERMS)
    for name, row in unitlik.table(fit, alpha=0.1).iloc[[1, -1]].iterrows():
        result = fit.contributions(name)
        assert_allclose(row[["estimate", "lower", "upper"]].tolist(), [result.estimate, *result.conf_int(0.1)], 1e-6)
        is_no_effect = name == "alpha" or "/" in name
        assert np.isnan(row.pvalue) if is_no_effect else row.pvalue == pytest.approx(result.test(0).pvalue, 1e-5)
        assert row.unit == result.units["shift"].abs().idxmax()
        assert row["shift"] == pytest.approx(result.drop(row.unit).estimate - result.estimate, rel=0.15)


@given(st.integers(0, 10**6), st.integers(8, 60))
def test_a_least_squares_table_is_the_fits_own(seed, n):
    fit = smf.ols("y ~ x + g", sample(n, seed)).fit()
    table, dfbeta = unitlik.table(fit), fit.get_influence().dfbeta
    assert_allclose(
        table[["estimate", "lower", "upper", "pvalue"]], np.c_[fit.params, fit.conf_int(), fit.pvalues], 1e-6
    )
    assert table["unit"].tolist() == np.abs(dfbeta).argmax(axis=0).tolist()


@pytest.mark.parametrize("n", [200, 30_000])
def test_a_logistic_table_is_where_refits_drop_by_the_cut(n):
    data = sample(n)
    fit = smf.glm("event ~ x + arm", data, family=BINOMIAL).fit(tol=1e-12)
    row = unitlik.table(fit, exponentiate=True).loc["arm[T.old]"]

    def deviance(ratio):
        held = smf.glm("event ~ x", data, family=BINOMIAL, offset=np.log(ratio) * (data.arm == "old"))
        return held.fit(tol=1e-12).deviance - fit.deviance

    assert_allclose([deviance(row.lower), deviance(row.upper)], stats.chi2.ppf(0.95, 1), atol=1e-5)
    assert row.pvalue == pytest.approx(stats.chi2.sf(deviance(1), 1), rel=1e-5)
    refit = smf.glm("event ~ x + arm", data.drop(row.unit), family=BINOMIAL).fit(tol=1e-12)
    assert row["shift"] == pytest.approx(np.exp(refit.params["arm[T.old]"]) - row.estimate, rel=0.05)


def test_infinite_and_inestimable_coefficients_do_not_stop_the_rest():
    data = DATA.assign(event=DATA.event * (DATA.race != "c"), z=DATA.g, twice=2 * DATA.g)
    table = unitlik.table(smf.glm("event ~ x + race + z + twice", data, family=BINOMIAL).fit(), exponentiate=True)
    empty, rest = table.loc["race[T.c]"], data[data.race != "c"]
    assert (empty.estimate, empty.lower) == (0, 0) and 0 < empty.upper < 0.1 and "infinite" in empty.note
    assert table.loc[["z", "twice"], "estimate"].isna().all() and "aliased" in table.note["z"]
    alone = smf.glm("event ~ x + race + z", rest, family=BINOMIAL).fit().contributions("exp(x)")
    assert_allclose(table.loc["x", ["lower", "upper"]].tolist(), alone.conf_int(), rtol=1e-6)


def test_a_cost_effectiveness_fit_has_no_terms_to_test():
    trial = sample(60).assign(cost=lambda d: np.exp(d.x), qaly=np.linspace(0, 1, 60))
    fit = unitlik.cost_effectiveness(trial, cost="cost", effect="qaly", arm="arm", control=trial.arm.iloc[0])
    with pytest.raises(ValueError, match="no terms to test"):
        unitlik.anova(fit)
    assert fit.contributions("incremental_cost").test(0).pvalue > 0


def test_small_strata_are_conditioned_on_throughout():
    data = sample(240).assign(pair=np.arange(240) // 2)
    fit = smf.glm("event ~ x + race + C(pair)", data, family=BINOMIAL).fit()
    whole, less = (
        ConditionalLogit.from_formula(f"event ~ 0 + {terms}", data, groups="pair").fit(method="newton", disp=0)
        for terms in ("x + I(1.0 * (race == 'b')) + I(1.0 * (race == 'c'))", "x")
    )
    table = unitlik.table(fit)
    assert_allclose(table.loc[["x", "race[T.b]", "race[T.c]"], "estimate"], whole.params, rtol=1e-5)
    assert "Conditioning" in table.note["C(pair)[T.1]"]
    tests = unitlik.anova(fit)
    assert tests.statistic["race"] == pytest.approx(2 * (whole.llf - less.llf), rel=1e-6)
    assert np.isnan(tests.pvalue["C(pair)"]) and "Conditioning" in tests.note["C(pair)"]
    assert fit.contributions("race").test(0).statistic == pytest.approx(2 * (whole.llf - less.llf), rel=1e-6)


@pytest.mark.parametrize("terms", ["x * race * arm", "C(race, Sum) * arm + x", "bs(x, df=4) * arm + race"])
def test_anova_of_least_squares_is_the_type_two_f_test(terms):
    table = unitlik.anova(FITS["ols"](terms))
    expected = sm.stats.anova_lm(FITS["ols"](terms), typ=2).iloc[:-1]
    assert_allclose(table.loc[expected.index, ["statistic", "df", "pvalue"]], expected[["F", "df", "PR(>F)"]], 1e-6)


@pytest.mark.parametrize("kind", ["logit", "nb", "multinomial", "ordered", "mixed"])
def test_anova_compares_the_refits(kind):
    llf = {terms: FITS[kind](terms).llf for terms in ("x * race", "x + race", "x", "race")}
    table = unitlik.anova(FITS[kind]("x * race"), rule="chi2")
    gains = [llf["x + race"] - llf["x"], llf["x + race"] - llf["race"], llf["x * race"] - llf["x + race"]]
    assert table.index.tolist() == ["race", "x", "x:race"]
    assert_allclose(table.statistic, 2 * np.array(gains), atol=2e-4)
    assert table.df.tolist() == ([4, 2, 4] if kind == "multinomial" else [2, 1, 2])


CAR = json.loads((Path(__file__).parents[1] / "data" / "anova.json").read_text())


def test_anova_agrees_with_car_and_clubsandwich():
    data = FIRMS.assign(era=(FIRMS.year - 1935) // 7, high=(FIRMS.invest > 0.12 * FIRMS.value) * 1)
    logit = smf.glm("high ~ C(era) * np.log(capital) + firm", data, family=BINOMIAL).fit()
    found = unitlik.anova(logit, method="profile").loc[["C(era)", "np.log(capital)", "firm", "C(era):np.log(capital)"]]
    assert_allclose(found[["statistic", "df"]], CAR["logit"], rtol=1e-5)
    clusters = {"cov_type": "cluster", "cov_kwds": {"groups": data.firm.factorize()[0]}}
    robust = unitlik.anova(smf.ols("np.log(invest) ~ C(era) + np.log(value)", data).fit(**clusters)).loc["C(era)"]
    assert_allclose(robust[["statistic", "df_denom"]].tolist(), CAR["clustered"], rtol=1e-6)


def test_unequal_clusters_get_clubsandwichs_tests_and_intervals():
    firm, years = FIRMS.firm.factorize()[0], np.array([20, 4, 3, 5, 18, 3, 6, 3, 4, 9, 3])
    data = FIRMS.assign(era=(FIRMS.year - 1935) % 3, id=firm)[FIRMS.year - 1935 < years[firm]]
    clusters, expected = {"cov_type": "cluster", "cov_kwds": {"groups": data.id}}, CAR["unequal"]
    term = unitlik.anova(smf.ols("np.log(invest) ~ C(era) + np.log(value)", data).fit(**clusters)).loc["C(era)"]
    assert_allclose(term[["statistic", "df_denom", "pvalue"]].tolist(), expected["term"], rtol=1e-6)
    slope = smf.ols("np.log(invest) ~ np.log(value)", data).fit(**clusters).contributions("np.log(value)")
    found = slope.heterogeneity(by="era")
    assert_allclose(found.pvalue, expected["interaction"], rtol=1e-6)
    assert_allclose(found.groups[["lower", "upper"]], expected["slopes"], rtol=1e-6)


def test_a_balanced_mixed_model_gets_the_exact_f_test():
    data = DATA.assign(dose=DATA.g % 3)
    fit = smf.mixedlm("y ~ C(dose)", data, groups="g").fit()
    exact = sm.stats.anova_lm(smf.ols("y ~ C(dose)", data.groupby("g")[["y", "dose"]].mean()).fit()).iloc[0]
    row = unitlik.anova(fit).iloc[0]
    assert (row.statistic, row.df_denom, row.pvalue) == pytest.approx((exact.F, 12, exact["PR(>F)"]), rel=1e-5)


def test_an_empty_cell_costs_a_degree_of_freedom():
    data = DATA[(DATA.race != "c") | (DATA.arm != "old")]
    whole, additive = (smf.ols(f"y ~ race {sign} arm", data).fit() for sign in "*+")
    row = unitlik.anova(whole).loc["race:arm"]
    assert (row.statistic, row.pvalue, row.df) == pytest.approx(whole.compare_f_test(additive))


def test_a_term_with_too_few_clusters_gets_its_reason():
    table = unitlik.anova(smf.ols("y ~ x + C(g)", DATA).fit(**BY_GROUP))
    assert np.isnan(table.pvalue["C(g)"]) and "clusters" in table.note["C(g)"]
    assert table.pvalue["x"] < 0.01


def test_a_term_splits_its_likelihood_ratio_among_the_rows():
    whole, less = (FITS["logit"](terms) for terms in (TERMS, "x + arm"))
    result = whole.contributions(unitlik.term("race"))
    assert result.estimate == pytest.approx(1)
    rows = less.model.loglikeobs(less.params) - whole.model.loglikeobs(whole.params)
    assert_allclose(result.at([0]).iloc[:, 0], rows, atol=1e-6)
    assert result.test(0) == pytest.approx((-2 * rows.sum(), stats.chi2.sf(-2 * rows.sum(), 2)))
    assert result.test(result.conf_int().lower).pvalue == pytest.approx(0.05)
    offset = whole.model.exog[:, 1:3] @ whole.params.iloc[1:3]
    half = smf.glm("event ~ x + arm", DATA, family=BINOMIAL, offset=offset / 2).fit()
    assert result.at(0.5).sum().item() == pytest.approx(half.llf - whole.llf)
    fresh = smf.logit(f"event ~ {TERMS}", DATA.iloc[10:]).fit(disp=0).contributions("race")
    assert result.drop(range(10)).test(0) == pytest.approx(fresh.test(0))


@pytest.mark.parametrize("kind", FITS)
def test_a_term_is_tested_as_in_anova(kind):
    fit = FITS[kind](TERMS)
    result = fit.contributions("race", by="g")
    assert result.test(0).pvalue == pytest.approx(unitlik.anova(fit).pvalue["race"], rel=1e-5)
    assert "multiple of its estimate" in str(result.summary())


def test_a_separated_term_is_tested():
    data = DATA.assign(event=DATA.event * (DATA.race != "c"))
    whole, less = (smf.glm(f"event ~ {terms}", data, family=BINOMIAL).fit(tol=1e-13) for terms in ("x + race", "x"))
    assert whole.contributions("race").test(0).statistic == pytest.approx(less.deviance - whole.deviance, rel=1e-6)
    assert unitlik.anova(whole).statistic["race"] == pytest.approx(less.deviance - whole.deviance, rel=1e-6)


def test_terms_are_found_by_their_variables():
    fit = smf.ols("y ~ C(race, Treatment('b')) * arm + bs(x, df=4) + C(pd.cut(g, 3)) + np.log(visits + 1)", DATA).fit()
    table = unitlik.anova(fit)
    for name, term in [("x", "bs(x, df=4)"), ("g", "C(pd.cut(g, 3))"), ("arm:race", "C(race, Treatment('b')):arm")]:
        assert fit.contributions(name).test(0).pvalue == pytest.approx(table.pvalue[term])
    assert fit.contributions("arm").estimate == pytest.approx(fit.params["arm[T.old]"])
    both = fit.contributions(unitlik.term(["arm[T.old]", "visits"]))
    assert both.test(0).statistic == pytest.approx(fit.f_test(np.eye(len(fit.params))[[3, -1]]).fvalue)
    with pytest.raises(ValueError, match="visits"):
        fit.contributions("visits")
    with pytest.raises(ValueError, match="no term 'sex'"):
        fit.contributions(unitlik.term("sex"))
    with pytest.raises(ValueError, match="profile"):
        fit.contributions("x", method="modified")


def test_unitliks_own_fits_have_tables_too():
    studies = pd.DataFrame({"estimate": DATA.y[:12], "se": 0.4, "region": list("abc") * 4})
    fit = unitlik.meta.estimates(studies, effects="random", moderators="~ region")
    exact = sm.stats.anova_lm(smf.ols("estimate ~ region", studies).fit()).iloc[0]
    assert unitlik.anova(fit).pvalue["region"] == pytest.approx(exact["PR(>F)"], rel=1e-5)
    assert unitlik.table(fit).index.tolist() == ["effect", "region[T.b]", "region[T.c]"]
    own = unitlik.fit(lambda p, y: np.log(p.rate) - p.rate * y, np.exp(DATA.y), {"rate": 1}, {"rate": (0, None)})
    row = unitlik.table(own, exponentiate=True).loc["rate"]
    upper = optimize.brentq(lambda r: 150 * (r - 1 - np.log(r)) - stats.chi2.ppf(0.95, 1) / 2, 1, 2)
    assert (row.estimate, row.upper) == pytest.approx(np.array([1, upper]) / np.exp(DATA.y).mean(), rel=1e-6)


def test_a_penalised_table_is_finite_under_separation():
    data = DATA.assign(event=DATA.event * (DATA.race != "c"))
    fit = smf.glm("event ~ race", data, family=BINOMIAL).fit()
    row, counts = unitlik.table(fit, penalty="firth").loc["race[T.c]"], pd.crosstab(data.race, data.event) + 0.5
    logits = np.log(counts[1] / counts[0])  # in a saturated model, Firth's penalty adds a half to each cell
    assert row.estimate == pytest.approx(logits["c"] - logits["a"], rel=1e-6)
    result = fit.contributions("race[T.c]", penalty="firth")
    assert_allclose([row.lower, row.upper, row.pvalue], [*result.conf_int(), result.test(0).pvalue], rtol=1e-6)
    assert row.unit in data.index


def test_imputations_get_a_table_and_a_test_near_rubins():
    rng = np.random.default_rng(0)
    draws = [DATA.assign(y=DATA.y.where(DATA.index % 4 > 0, rng.normal(size=150))) for _ in range(20)]
    fits = [smf.ols(f"y ~ {TERMS}", each).fit() for each in draws]
    pooled = unitlik.imputed(fits)
    assert_allclose(unitlik.table(pooled).loc["x", ["lower", "upper"]].tolist(), pooled.contributions("x").conf_int())
    estimates = np.array([each.params.iloc[1:3] for each in fits])
    within = np.mean([each.cov_params().iloc[1:3, 1:3] for each in fits], axis=0)
    # The D1 statistic, as mice has it: the covariance within imputations, times its mean relative increase.
    total = within * (1 + 1.05 * np.trace(np.linalg.solve(within, np.cov(estimates.T))) / 2)
    wald = estimates.mean(axis=0) @ np.linalg.solve(total, estimates.mean(axis=0)) / 2
    assert unitlik.anova(pooled).statistic["race"] == pytest.approx(wald, rel=0.03)
    assert pooled.contributions("race").test(0).statistic == pytest.approx(wald, rel=0.03)


def test_the_trial_vignette(run_vignette):
    found = run_vignette("09_trial_table.py")
    trial, table = found["trial"], found["table"]
    assert trial.groupby("arm", observed=True).pancreatitis.agg(["sum", "size"]).to_numpy().tolist() == [
        [52, 307],
        [27, 295],
    ]
    assert table.estimate["arm[T.indomethacin]"] == pytest.approx(0.5, abs=0.02)
    assert table.estimate["site[T.Case]"] == 0 < table.upper["site[T.Case]"] < np.inf
    assert found["tests"].pvalue["site"] < 0.01 and found["heterogeneity"].pvalue > 0.3
    placebo = found["results"].predict(trial.assign(arm="placebo")).mean()
    assert found["risks"].estimate["placebo"] == pytest.approx(placebo, rel=1e-5)


def test_an_ordinal_models_cuts_are_no_odds_ratios():
    fit = OrderedModel.from_formula("grade ~ x", DATA, distr="logit").fit(method="newton", disp=0)
    table = unitlik.table(fit, exponentiate=True)
    assert_allclose(table.estimate, [np.exp(fit.params["x"]), *fit.params[1:]], rtol=1e-5)
    assert table.pvalue.isna().tolist() == [False, True, True] and table.estimate.min() < 0
    texts = [each.get_text() for each in unitlik.plot_table(table).figure.findobj(Text)]
    assert any(f"not drawn: {table.index[1]} and {table.index[2]}" in each for each in texts)


def test_a_row_whose_bias_cannot_be_repaired_says_so():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(24, 5))
    fit = OrderedModel(np.digitize(rng.logistic(size=24) + 1.5 * X[:, 0] + X[:, 1], [-1, 1]), X, distr="logit")
    table = unitlik.table(fit.fit(method="bfgs", disp=0), exponentiate=True)
    assert table.note["x5"].startswith("Too little replication") and table.note["1/2"]
    assert "1/2" not in [each.get_text() for each in unitlik.plot_table(table).figure.findobj(Text)]


def test_a_transformed_variable_has_an_odds_ratio_but_a_splines_column_has_none():
    fit = smf.logit("event ~ np.exp(x) + bs(g, df=3)", DATA).fit(disp=0)
    assert dict(fit.contributions("np.exp(x)").summary().facts)["Focus"].startswith("log odds ratio for each 1 more")
    assert "odds ratio" not in str(fit.contributions("bs(g, df=3)[0]").summary()).lower()


def test_a_whole_term_is_refused_by_name_in_a_pair():
    fit = smf.ols("invest ~ value + firm", sm.datasets.grunfeld.load_pandas().data).fit()
    with pytest.raises(ValueError, match="whole term cannot be one of a pair"):
        fit.contributions(("firm", "value"))
