"""Every check on each kind of likelihood, focus and method, with a fresh fit as the yardstick."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import special, stats
from statsmodels.discrete.conditional_models import ConditionalLogit

import unitlik

rng = np.random.default_rng(4)
DATA = pd.DataFrame({"x": rng.normal(size=80), "site": np.repeat(list("abcd"), 20), "arm": np.arange(80) % 2})
DATA["y"] = DATA.x + np.repeat([-1, 0, 0.5, 1], 20) + rng.normal(size=80)
DATA["event"] = rng.binomial(1, special.expit(DATA.x))
DATA["cost"] = rng.gamma(4, 250 + 50 * DATA.arm)
DATA["grade"] = pd.qcut(DATA.y, 3, labels=False)
STUDIES = pd.DataFrame({"study": list("abcd"), "estimate": [0.1, 0.9, 0.4, -0.3], "se": [0.2, 0.3, 0.1, 0.25]})


def own(data):
    def loglik(p, data):
        return stats.norm.logpdf(data["y"], p["a"] + p["b"] * data["x"])

    def simulate(p, data, rng):
        return data.assign(y=rng.normal(p["a"] + p["b"] * data["x"]))

    return unitlik.fit(loglik, data, start={"a": 0, "b": 0}, simulate=simulate).contributions("b", by="site")


def joined(data):
    fits = {"first": smf.ols("y ~ x", data[data.arm == 0]).fit(), "second": smf.ols("y ~ x", data[data.arm == 1]).fit()}
    return unitlik.joint(fits, common=["x"]).contributions("x", by="site")


def logit(data, formula="event ~ x + arm"):
    return smf.logit(formula, data).fit(disp=0)


MODELS = {
    "multinomial": lambda d: smf.mnlogit("grade ~ x", d).fit(disp=0).contributions(by="site"),
    "mixed": lambda d: smf.mixedlm("y ~ x", d, groups="site").fit(reml=False).contributions("x"),
    "conditional": lambda d: ConditionalLogit(d.event, d[["x"]], groups=d.site).fit(disp=0).contributions("x"),
    "own": own,
    "joint": joined,
    "net benefit": lambda d: unitlik.cost_effectiveness(d, cost="cost", effect="y", arm="arm", control=0).contributions(
        unitlik.nmb(500), by="site"
    ),
    "average slope": lambda d: logit(d, "event ~ x + site").contributions(unitlik.slope("x"), by="site"),
    "modified": lambda d: logit(d).contributions("x", by="site", method="modified"),
    "integrated": lambda d: logit(d, "event ~ x").contributions("x", by="site", prior={"x": stats.norm(0, 2)}),
    "meta-analysis": lambda d: unitlik.meta.estimates(
        STUDIES[STUDIES.study.isin(d.site)], effects="random"
    ).contributions(),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_check_runs_and_removals_match_fresh_fits(name):
    c = MODELS[name](DATA)
    strongest = c.most_influential(1).iloc[0]
    (unit,) = strongest["units"]
    fresh = MODELS[name](DATA[DATA.site != unit])
    expected = pytest.approx([fresh.estimate, *fresh.conf_int()], abs=1e-5 * np.ptp(fresh.conf_int()))
    assert strongest[["estimate", "lower", "upper"]].tolist() == expected
    assert [c.drop(unit).estimate, *c.drop(unit).conf_int()] == expected
    assert c.heterogeneity(n_sims=1).df == 3
    assert c.calibrate(2).n_failed == c.bootstrap(unit, 1).n_failed == 0


def test_heterogeneity_of_estimates_is_cochrans_q():
    weights = STUDIES.se**-2
    q = weights @ (STUDIES.estimate - np.average(STUDIES.estimate, weights=weights)) ** 2
    result = unitlik.meta.estimates(STUDIES, effects="common").contributions().heterogeneity()
    assert (result.statistic, result.pvalue) == pytest.approx((q, stats.chi2.sf(q, 3)))
    np.testing.assert_allclose(result.groups["upper"], STUDIES.estimate + stats.norm.ppf(0.975) * STUDIES.se, rtol=1e-6)


@pytest.mark.parametrize("random", ["1", "x"])
def test_a_mixed_models_groups_get_fixed_baselines_and_slopes(random):
    common, apart = (smf.ols(f, DATA).fit() for f in ("y ~ site + x", "y ~ site + x:site"))
    result = smf.mixedlm("y ~ x", DATA, groups="site", re_formula=random).fit().contributions("x").heterogeneity()
    assert result.pvalue == pytest.approx(apart.compare_f_test(common)[1])
    np.testing.assert_allclose(result.groups[["lower", "upper"]], apart.conf_int().iloc[4:], atol=1e-6)


def test_sets_of_a_mixed_models_groups_keep_its_random_effects():
    data = DATA.assign(subject=np.arange(80) // 4)
    fits = [smf.mixedlm(f"y ~ {f}", data, groups="subject").fit(reml=False) for f in ("x", "site + x", "site + x:site")]
    result = fits[0].contributions("x", by="site").heterogeneity(n_sims=3)
    assert result.statistic == pytest.approx(2 * (fits[2].llf - fits[1].llf), abs=0.02) and not result.n_failed


def test_an_effect_between_subjects_gets_the_f_test_of_their_means():
    data = DATA.assign(subject=np.arange(80) // 4, arm=np.arange(80) // 4 % 2)
    data["y"] += 3 * np.random.default_rng(0).normal(size=20)[data.subject]
    result = smf.mixedlm("y ~ arm", data, groups="subject").fit().contributions("arm", by="site").heterogeneity()
    means = data.groupby(["subject", "site", "arm"], as_index=False).y.mean()
    common, apart = (smf.ols(f, means).fit() for f in ("y ~ site + arm", "y ~ site * arm"))
    assert result.pvalue == pytest.approx(apart.compare_f_test(common)[1], rel=2e-3)


def test_random_effects_are_compared_with_a_common_effect():
    random, common = (unitlik.meta.estimates(STUDIES, effects=each).contributions() for each in ("random", "common"))
    assert random.heterogeneity().pvalue == pytest.approx(common.heterogeneity().pvalue)
