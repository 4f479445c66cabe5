"""A large factor is eliminated. That must change no result, whatever its coding and whatever its levels hold."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from patsy import contrasts
from scipy import special, stats

import unitlik
from unitlik.api import source_of
from unitlik.inference.solver import trust_region
from unitlik.likelihood.capabilities import eliminated_levels
from unitlik.numerics import design
from unitlik.numerics.arrow import Arrow
from unitlik.numerics.design import Predictor, factorise

LEVELS = 60
CODINGS = [contrasts.Treatment(), contrasts.Treatment(7), contrasts.Sum(), contrasts.Helmert(), contrasts.Diff()]


def panel() -> pd.DataFrame:
    """Sites 1 and 2 have one row, and sites 0 and 5 have no events. Site 0 is the reference."""
    rng = np.random.default_rng(3)
    site = rng.permutation(np.r_[1, 2, np.repeat(np.delete(np.arange(LEVELS), [1, 2]), 5)])
    data = pd.DataFrame({"site": site, "year": rng.integers(3, size=len(site)), "w": rng.integers(1, 4, len(site))})
    data["x"], data["z"] = rng.normal(size=(2, len(site)))
    eta, some = 0.4 * data.x - 0.3 * data.z + rng.normal(0, 0.3, LEVELS)[site], ~np.isin(site, [0, 5])
    return data.assign(
        y=eta + rng.normal(size=len(site)),
        cost=rng.gamma(4, np.exp(eta) / 4),
        count=rng.poisson(3 * np.exp(eta)),
        event=(rng.random(len(site)) < special.expit(eta)) * some * 1.0,
        rare=rng.poisson(3 * np.exp(eta)) * some,
        spread=rng.poisson(rng.gamma(1.5, 6 * np.exp(eta))) * some,
        size=np.sqrt(site),
        listed=pd.Categorical(site, [*range(LEVELS), 97, 98]),
    )


DATA = panel()
POISSON, BINOMIAL = sm.families.Poisson(), sm.families.Binomial()
PROBIT, GAMMA = sm.families.Binomial(sm.families.links.Probit()), sm.families.Gamma(sm.families.links.Log())


def glm(formula, family=POISSON, **options):
    return lambda: smf.glm(formula, DATA, family=family, **options).fit()


CASES = {
    "least squares": (lambda: smf.ols("y ~ x + z + C(site)", DATA).fit(), "x", {}),
    "weights, by site": (lambda: smf.wls("y ~ x + C(site, Sum)", DATA, weights=DATA.w).fit(), "x", {"by": "site"}),
    "a ratio": (lambda: smf.ols("y ~ x + z + C(site)", DATA).fit(), "z / x", {}),
    "the scale": (lambda: smf.ols("y ~ x + C(site)", DATA).fit(), "sigma", {}),
    "clusters": (lambda: smf.ols("y ~ x + C(site)", DATA).fit("pinv", "cluster", {"groups": DATA.site}), "x", {}),
    "two factors": (glm("count ~ x + C(site, Helmert) + C(year)"), "x", {}),
    "no intercept": (glm("count ~ 0 + C(site) + x", freq_weights=DATA.w, exposure=DATA.w), "x", {}),
    "weights of 0": (lambda: smf.wls("y ~ x + C(site)", DATA, weights=(DATA.w - 1) * (DATA.site != 9)).fit(), "x", {}),
    "empty levels and a site's own covariate": (glm("count ~ listed + size + x"), "x", {}),
    "a level": (glm("count ~ x + C(site)"), "C(site)[T.8]", {}),
    "a level beside a separated reference": (glm("rare ~ x + C(site)"), "C(site)[T.8]", {}),
    "a separated level": (glm("rare ~ x + C(site, Treatment(3))"), "C(site, Treatment(3))[T.5]", {}),
    "separated levels": (glm("event ~ x + z + C(site, Sum)", BINOMIAL), "x", {"method": "profile"}),
    "conditioned": (glm("event ~ x + z + C(site)", BINOMIAL), "x", {}),
    "modified": (glm("event ~ x + z + C(site)", PROBIT), "x", {"method": "modified"}),
    "gamma": (glm("cost ~ x + C(site)", GAMMA), "x", {"method": "modified"}),
    "a slope": (glm("event ~ x + z + C(site)", BINOMIAL), unitlik.slope("x"), {"method": "profile"}),
    "a difference": (glm("count ~ x + C(year) + C(site)"), unitlik.difference("year", 0, 1), {"method": "modified"}),
    "negative binomial": (lambda: smf.negativebinomial("spread ~ x + C(site)", DATA).fit(disp=0), "x", {}),
}


def quietly(fit):
    with warnings.catch_warnings(action="ignore"):
        return fit()


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_results_are_those_of_the_dense_path(case, monkeypatch):
    fit, focus, options = CASES[case]
    results = quietly(fit)

    def everything(eliminates):
        assert (eliminated_levels(source_of(results).likelihood) > 0) == eliminates
        c = results.contributions(focus, **options)
        numbers = np.r_[c.estimate, c.conf_int()]
        if case in ("a slope", "negative binomial"):  # their tables take many seconds by the dense path
            return c.method, numbers, np.zeros(0)
        table = c.units[["pull", "information", "conflict", "shift"]].to_numpy()
        return (c.method, c.verdict.units, c.verdict.decisive), numbers, np.append(table, c.verdict.pvalue)

    ours = everything(True)
    monkeypatch.setattr(design, "find_dummies", lambda _: None)
    dense = everything(False)
    assert ours[0] == dense[0]
    np.testing.assert_allclose(ours[1], dense[1], rtol=1e-6)
    np.testing.assert_allclose(ours[2], dense[2], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("response", "family"), [("event", BINOMIAL), ("rare", POISSON)])
def test_ends_are_where_a_refit_has_dropped_enough_and_no_dense_step_is_taken(response, family, monkeypatch):
    results = quietly(glm(f"{response} ~ x + z + C(site, Sum)", family))
    monkeypatch.setattr(trust_region, "_model", None)
    for end in results.contributions("x", method="profile").conf_int():
        refit = quietly(glm(f"{response} ~ z + C(site)", family, offset=end * DATA.x))
        assert refit.deviance - results.deviance == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-5)


def test_least_squares_has_the_classical_interval_and_exact_shifts():
    results = smf.ols("y ~ x + z + C(site)", DATA).fit()
    c = results.contributions("x", by="site")
    np.testing.assert_allclose(c.conf_int(), results.conf_int().loc["x"], rtol=1e-9)
    for site in (0, 1, 30):
        refit = smf.ols("y ~ x + z + C(site)", DATA[DATA.site != site]).fit()
        assert c.units["shift"][site] == pytest.approx(refit.params["x"] - results.params["x"], abs=1e-9)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10_000), st.sampled_from(CODINGS), st.booleans(), st.booleans())
def test_a_design_acts_as_its_dense_matrix_does(seed, coding, has_empty_levels, has_aliases):
    rng = np.random.default_rng(seed)
    codes = np.r_[np.arange(LEVELS), rng.integers(LEVELS, size=140)]
    x, own = rng.normal(size=(200, 2)), rng.normal(size=LEVELS)[codes]
    aliases = np.c_[own, x @ [1, 2] + own][:, : 2 * has_aliases]
    coded = coding.code_without_intercept(list(range(LEVELS))).matrix[codes]
    matrix, weights = np.c_[np.ones(200), x[:, 0] > 0, coded, x, aliases], rng.random(200) + 0.1
    rows = np.flatnonzero(~np.isin(codes, [0, 11, LEVELS - 1] * has_empty_levels))
    predictor = Predictor(slice(None), matrix, weights=weights).take(rows)
    matrix, weights, basis = matrix[rows], weights[rows], rng.normal(size=(matrix.shape[1],) * 2)

    moves = matrix @ basis
    np.testing.assert_allclose(predictor.along(basis, slice(None)), moves, atol=1e-9)
    np.testing.assert_allclose(predictor.along(basis, np.array([4, 2])), moves[[4, 2]], atol=1e-9)
    np.testing.assert_allclose(predictor.summed(moves.T, slice(None)), moves.T @ matrix, atol=1e-7)
    np.testing.assert_allclose(predictor.information(weights, basis), moves.T * weights @ moves, atol=1e-6)
    found, dense = predictor.factor, factorise(matrix, weights)
    assert found.levels == len(set(codes[rows]))
    np.testing.assert_allclose(found.root.T @ found.root, matrix.T * weights @ matrix, atol=1e-8)
    np.testing.assert_allclose(found.root @ found.whitening, np.eye(len(dense.root)), atol=1e-9)
    np.testing.assert_allclose(found.whitening @ found.whitening.T, dense.whitening @ dense.whitening.T, atol=1e-6)
    np.testing.assert_allclose(found.aliased, dense.aliased, atol=1e-7)


def test_an_arrow_acts_as_its_dense_matrix_does():
    rng = np.random.default_rng(0)
    arrow, vector = Arrow(rng.random(7) + 1, rng.normal(size=(7, 3)), 30 * np.eye(3) + 1), rng.normal(size=10)
    dense = arrow.dense()
    np.testing.assert_allclose(arrow.times(vector), dense @ vector)
    np.testing.assert_allclose(dense @ arrow.solve(vector), vector)
    np.testing.assert_allclose(arrow.whitening().T @ dense @ arrow.whitening(), np.eye(10), atol=1e-12)
    assert arrow.log_determinant() == pytest.approx(np.log(np.linalg.det(dense)))


@pytest.mark.filterwarnings("ignore")
def test_a_negative_binomial_whose_alpha_is_0_stays_eliminated(monkeypatch):
    data = DATA.assign(even=np.rint(3 * np.exp(0.4 * DATA.x)) + DATA.site % 3)
    poisson = smf.poisson("even ~ x + C(site)", data).fit(disp=0)
    start = np.r_[poisson.params, 0.01]
    c = smf.negativebinomial("even ~ x + C(site)", data).fit(start, disp=0).contributions("x", method="profile")
    monkeypatch.setattr(trust_region.TrustRegion, "_newton", None)
    values = poisson.params["x"] + poisson.bse["x"] * np.array([-1.3, 0.7])
    refits = [smf.poisson("even ~ C(site)", data, offset=each * data.x).fit(disp=0).llf for each in values]
    np.testing.assert_allclose(c.at(values).sum(), np.subtract(refits, poisson.llf), atol=1e-7)


def test_a_batch_of_hessians_is_the_same_in_each_predictors_own_span():
    rng = np.random.default_rng(0)
    designs, basis = rng.normal(size=(3, 400, 4)), rng.normal(size=(12, 12))
    predictors = [Predictor(slice(4 * k, 4 * k + 4), each) for k, each in enumerate(designs)]
    second = {pair: rng.normal(size=(30, 400)) for pair in [(0, 0), (0, 2), (1, 1)]}
    moves, expected = [each.design @ basis[each.slots] for each in predictors], 0
    for (i, j), weights in second.items():
        part = np.einsum("bn,np,nq->bpq", weights, moves[i], moves[j])
        expected += part if i == j else part + part.swapaxes(1, 2)
    np.testing.assert_allclose(design.hessians_along(predictors, second, basis), expected, atol=1e-9)
