import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import DROP
from scipy import optimize, special, stats

import unitlik


def study(n, seed, slope=0.5, noise=1.0):
    rng = np.random.default_rng(seed)
    x, age, frailty = rng.normal(size=(3, n))
    data = pd.DataFrame({"id": np.arange(n), "x": x, "age": age, "sex": rng.choice(["f", "m"], n)})
    data["y"] = slope * x + 0.3 * age + noise * frailty
    data["z"] = slope * x + 0.8 * frailty + 0.6 * rng.normal(size=n)
    data["event"] = rng.binomial(1, special.expit(slope * x + 0.5 * age))
    data["count"] = rng.poisson(np.exp(0.5 + slope * x + 0.6 * rng.normal(size=n)))
    return data


A, B = study(60, 1), study(90, 2, noise=2.0)
LOGIT, POISSON = smf.logit("event ~ x + age", A).fit(disp=0), smf.poisson("count ~ x", B).fit(disp=0)


def ols(formula, data, **options):
    return smf.ols(formula, data).fit(**options)


def test_different_families_against_refits_with_offsets():
    def rows(value):
        first = sm.GLM(A["event"], sm.add_constant(A[["age"]]), sm.families.Binomial(), offset=value * A["x"])
        second = sm.GLM(B["count"], np.ones(len(B)), sm.families.Poisson(), offset=value * B["x"])
        chance, mean = (model.fit(tol=1e-13).mu for model in (first, second))
        return np.r_[stats.bernoulli.logpmf(A["event"], chance), stats.poisson.logpmf(B["count"], mean)]

    found = unitlik.joint({"trial": LOGIT, "cohort": POISSON}, common=["x"])
    assert list(found.params.index) == ["x", "trial.Intercept", "trial.age", "cohort.Intercept"]
    result = found.contributions()
    top = rows(result.estimate)
    assert_allclose(found.llf, top.sum(), atol=1e-8)
    assert_allclose(result.at(0.1).iloc[:, 0], rows(0.1) - top, atol=1e-7)
    assert_allclose([rows(end).sum() - top.sum() for end in result.conf_int()], -DROP, atol=1e-6)
    assert result.units.index[60] == ("cohort", 0)
    by_source = unitlik.contributions(found, "x", by="source")
    assert_allclose(by_source.at(0.1).loc["trial"], (rows(0.1) - top)[:60].sum(), atol=1e-7)
    assert_allclose(by_source.units["peak"], [LOGIT.params["x"], POISSON.params["x"]], atol=1e-5)
    assert len(found.contributions(by=["source", "sex"]).units) == 4
    assert "Logit" in str(found.summary())
    assert by_source.plot().get_xlabel() == "x"


@given(st.integers(10, 80), st.floats(1e-4, 1e4))
def test_halves_with_everything_common_are_the_whole(cut, scale):
    data = B.assign(age=B["age"] * scale)
    fits = [ols("y ~ x + age", part) for part in (data[:cut], data[cut:])]
    found = unitlik.joint(fits, ["Intercept", "x", "age", "sigma"]).contributions("x")
    assert_allclose(found.conf_int(), ols("y ~ x + age", data).conf_int().loc["x"], rtol=1e-6)


@pytest.mark.parametrize(
    "results",
    [
        ols("y ~ x + age", A),
        ols("y ~ x + age", A, cov_type="HC3"),
        ols("y ~ x + age", A, cov_type="cluster", cov_kwds={"groups": A["id"] // 6}, use_t=True),
        smf.glm("count ~ x", B, family=sm.families.Poisson()).fit(scale="X2"),
        smf.glm("count ~ x + age", B, family=sm.families.Poisson()).fit(cov_type="HC0"),
        smf.glm("count ~ x + age", B, family=sm.families.Poisson()).fit_constrained("age = 0.2"),
    ],
)
def test_a_fit_joined_to_an_unrelated_one_claims_what_it_did_alone(results):
    found = unitlik.joint({"a": results, "b": ols("y ~ age", study(30, 9))}).contributions("a.x")
    assert_allclose(found.conf_int(), results.contributions("x").conf_int(), rtol=1e-5)


def test_robust_and_quasi_fits_each_bring_their_own_variance():
    big, other = study(3000, 3), study(3000, 4)
    fits = [
        smf.glm("count ~ x", big, family=sm.families.Poisson()).fit(scale="X2"),
        smf.glm("count ~ x + age", other, family=sm.families.Poisson()).fit(cov_type="HC0"),
    ]
    weights = np.array([each.normalized_cov_params.loc["x", "x"] ** -1 for each in fits])
    error = np.sqrt(np.sum((weights / weights.sum() * [each.bse["x"] for each in fits]) ** 2))
    found = unitlik.joint(fits, "x")
    assert_allclose(np.ptp(found.contributions().conf_int()) / 2, 1.96 * error, rtol=0.01)
    assert_allclose(found.bse["x"], error, rtol=0.01)


def test_difference_of_two_means_is_close_to_welchs():
    first, second = A[:7], B[:15]
    found = unitlik.joint({"a": ols("y ~ 1", first), "b": ols("y ~ 1", second)})
    welch = stats.ttest_ind(first["y"], second["y"], equal_var=False).confidence_interval()
    assert_allclose(found.contributions("a.Intercept - b.Intercept").conf_int(), welch, atol=0.01 * np.ptp(welch))
    assert_allclose(found.contributions("a.scale").estimate, first["y"].var(ddof=0))


@pytest.mark.parametrize(("sizes", "gap"), [((12, 10), 9), ((6, 14), 12), ((20, 9), 30)])
def test_conflicting_normal_fits_give_the_higher_mode(sizes, gap):
    samples = A["y"][: sizes[0]], gap + B["y"][: sizes[1]] / 8

    def height(mean):
        return sum(-len(y) / 2 * np.log(y.var(ddof=0) + (y.mean() - mean) ** 2) for y in samples)

    grid = np.linspace(-2, gap + 2, 20_001)
    best = grid[height(grid).argmax()]
    best = optimize.minimize_scalar(lambda m: -height(m), bounds=(best - 0.01, best + 0.01), options={"xatol": 1e-10}).x
    result = unitlik.joint([ols("y ~ 1", y.to_frame()) for y in samples], "Intercept").contributions()
    assert_allclose(result.estimate, best, atol=1e-6)
    assert_allclose(result.at(grid[::4000]).sum(), height(grid[::4000]) - height(best), atol=1e-6)


def test_one_fit_can_supply_what_another_cannot_estimate():
    aliased = ols("y ~ x + twin", A.assign(twin=A["x"]))
    found = unitlik.joint({"a": aliased, "b": ols("y ~ x", B)}, "x")
    slopes = [ols("y ~ x", data).params["x"] for data in (A, B)]
    assert_allclose(found.params[["x", "a.twin"]], [slopes[1], slopes[0] - slopes[1]])


def test_a_separated_fit_is_held_by_the_other():
    zero = pd.DataFrame({"x": [0, 1], "events": [0, 5], "others": [12, 7]})
    usual = pd.DataFrame({"x": [0, 1], "events": [3, 6], "others": [17, 14]})
    fits = [smf.glm("events + others ~ x", each, family=sm.families.Binomial()).fit() for each in (zero, usual)]
    both = pd.concat([zero, usual], keys=[0, 1], names=["s"]).reset_index(level=0).reset_index(drop=True)
    stacked = smf.glm("events + others ~ x + s", both, family=sm.families.Binomial()).fit()
    assert_allclose(
        unitlik.joint(fits, "x").contributions().conf_int(), stacked.contributions("x").conf_int(), rtol=1e-6
    )


def same_subjects(**options):
    shuffled = B[["id", "x", "z"]].sample(frac=1, random_state=0).reset_index(drop=True)
    return unitlik.joint({"y": ols("y ~ x", B[["id", "x", "y"]]), "z": ols("z ~ x", shuffled)}, "x", **options)


def test_same_subjects_take_the_sandwich_however_they_are_named():
    found = same_subjects()
    p, scores, information = found.params, [], np.zeros((5, 5))
    for k, name in enumerate("yz"):
        sigma, design = p[f"{name}.sigma"], np.zeros((len(B), 5))
        design[:, 0], design[:, 1 + 2 * k], unit = B["x"], 1, np.eye(5)[2 + 2 * k]
        r = (B[name] - p["x"] * B["x"] - p[f"{name}.Intercept"]).to_numpy()
        scores.append(design * r[:, None] / sigma**2 + np.outer(r**2 / sigma**3 - 1 / sigma, unit))
        cross = np.outer(2 * r @ design / sigma**3, unit)
        information += design.T @ design / sigma**2 + cross + cross.T + np.diag(unit) * 2 * len(B) / sigma**2
    column = np.linalg.inv(information)[0]
    ratio = np.sum((sum(scores) @ column) ** 2) / column[0]
    assert ratio > 1.3

    result = found.contributions("x", by="id")
    assert_allclose(result.variance_ratio, ratio, rtol=1e-6)
    assert_allclose(np.ptp(result.conf_int()), np.sqrt(ratio) * np.ptp(found.contributions().conf_int()), rtol=0.015)
    assert "not a true likelihood" in " ".join(str(result.summary()).split())
    one_table = unitlik.joint({"y": ols("y ~ x", B), "z": ols("z ~ x", B)}, "x")
    declared = same_subjects(by={"y": "id", "z": "id"})
    for other in (one_table.contributions(), declared.contributions(), declared.contributions(by="source")):
        assert_allclose(other.conf_int(), result.conf_int(), rtol=1e-7)
    assert len(declared.contributions().units) == len(B)
    with pytest.raises(ValueError, match="share subjects"):
        result.calibrate(n_sims=19, rng=0)


def test_conditional_and_independent_fits_are_not_adjusted():
    fits = {"y": ols("y ~ x", B), "z": ols("z ~ x + np.abs(y)", B)}
    plain = unitlik.joint(fits, "x", independent=True).contributions(by="id").conf_int()
    assert_allclose(unitlik.joint(fits, "x").contributions(by="id").conf_int(), plain)
    assert not np.allclose(unitlik.joint(fits, "x", conditional=False).contributions().conf_int(), plain, rtol=1e-3)
    assert_allclose(
        same_subjects(by="id", conditional=True).contributions().conf_int(), same_subjects().contributions().conf_int()
    )
    circular = unitlik.joint({"y": ols("y ~ x + z", B), "z": ols("z ~ x + y", B)}, "x")
    assert circular.source.clusters is not None
    separate = unitlik.joint([LOGIT, POISSON], "x")
    assert_allclose(separate.contributions(by="sex").conf_int(), separate.contributions().conf_int())


def test_drop_and_heterogeneity_against_fresh_fits():
    third = ols("y ~ x + age", study(40, 5))
    found = unitlik.joint({"trial": LOGIT, "cohort": POISSON, "survey": third}, "x")
    by_source = found.contributions(by="source")
    assert_allclose(
        by_source.drop("cohort").conf_int(), unitlik.joint([LOGIT, third], "x").contributions().conf_int(), rtol=1e-6
    )
    fresh = unitlik.joint([smf.logit("event ~ x + age", A.drop(3)).fit(disp=0), POISSON, third], "x")
    assert_allclose(found.contributions().drop([("trial", 3)]).conf_int(), fresh.contributions().conf_int(), rtol=1e-6)
    assert_allclose(
        by_source.heterogeneity().statistic, 2 * (LOGIT.llf + POISSON.llf + third.llf - found.llf), atol=1e-6
    )
    assert 0 < found.contributions().calibrate(n_sims=19, rng=0).pvalue <= 1


def test_differently_named_parameters_and_fits_with_groups():
    mixed = smf.mixedlm("y ~ dose", B.assign(dose=B["x"], y=B["y"] + B["id"] // 9 % 3 * 2), groups=B["id"] // 9).fit(
        reml=False
    )
    found = unitlik.joint({"a": LOGIT, "b": mixed}, {"effect": {"a": "x", "b": "dose"}})
    result = found.contributions()
    own = LOGIT.contributions("x").at([0, 1]).sum() + mixed.contributions("dose").at([0, 1]).sum()
    assert_allclose(np.diff(result.at([0, 1]).sum()), np.diff(own), atol=1e-6)
    assert result.units["n"].tolist() == [1] * 60 + [9] * 10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: unitlik.joint({"a": LOGIT, "b": POISSON}, ["age"]), "'b' has no parameter 'age'"),
        (lambda: unitlik.joint({"a": LOGIT, "b": POISSON}, ["X"]), "Did you mean 'x'"),
        (lambda: unitlik.joint({"a": LOGIT, "b": POISSON.model}, "x"), "In the fit 'b'.*fit()"),
        (lambda: unitlik.joint(LOGIT, "x"), "dict of one or more"),
        (lambda: unitlik.joint([LOGIT, POISSON], "x").contributions(by="centre"), "In the fit 'fit1'"),
        (lambda: unitlik.joint([LOGIT, POISSON], "x", by={"fit1": "id"}), "no entry for the fit 'fit2'"),
        (lambda: unitlik.joint([LOGIT, ols("y ~ x", B.astype({"id": str}))], "x", by="id"), "matches no subjects"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_rival_ridges_are_sought_unless_the_focus_is_all_that_is_common():
    both = unitlik.joint([smf.ols("count ~ x", each).fit() for each in (A, B)], common=["x"])
    for focus, sought in [("x", False), ("fit1.Intercept", True)]:
        profile = both.contributions(focus)._analysis.profile
        theta = profile.path(np.array([profile.peak + 3 * profile.step]))[0]
        assert bool(len(both.source.likelihood.rivals(theta))) == sought


def test_heterogeneity_between_matched_fits_is_refused():
    data = A.assign(half=np.arange(len(A)) % 2)
    both = unitlik.joint([smf.ols(f"{y} ~ x", data).fit() for y in ("count", "event")], common=["x"])
    with pytest.raises(ValueError, match="share subjects"):
        both.contributions("x", by="source").heterogeneity()
    assert both.contributions("x").heterogeneity("half", n_sims=0).df == 1
