"""Every served model against statsmodels' own log-likelihood, and its hard fits against a slow oracle."""

import pickle
from functools import cache

import model_oracle as oracle
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from model_oracle import DROP, Problem, quietly
from scipy import optimize, special, stats
from statsmodels.base.model import GenericLikelihoodModel
from statsmodels.discrete import truncated_model as tm
from statsmodels.miscmodels.count import PoissonGMLE
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.miscmodels.tmodel import TLinearModel
from statsmodels.othermod.betareg import BetaModel

from unitlik.api import source_of
from unitlik.likelihood.capabilities import constant_of
from unitlik.models.regressions.count_laws import NegativeBinomialLaw, PoissonLaw
from unitlik.numerics.dual import Dual


def make_data(n=320):
    rng = np.random.default_rng(3)
    d = pd.DataFrame({"x": rng.normal(size=n), "z": rng.normal(size=n), "t": rng.uniform(1.5, 3, n)})
    d["count"] = rng.poisson(np.exp(1.2 + 0.4 * d.x) * rng.gamma(3, 1 / 3, n))
    d["zeros"] = d["count"] * (rng.random(n) > special.expit(d.z - 1))
    d["grade"] = np.digitize(d.x + rng.logistic(size=n), [-1, 0, 1.5])
    d["event"] = (d.grade > 1) * 1.0
    d["share"] = rng.beta(special.expit(d.x / 2) * 9, special.expit(-d.x / 2) * 9)
    d["heavy"] = 1 + d.x + rng.standard_t(3, n)
    return d


D = make_data()
X, Z = sm.add_constant(D[["x"]]), sm.add_constant(D[["z"]])
LINKS = sm.families.links
MODELS = {
    "Logit": lambda: sm.Logit(D.event, X, offset=D.z / 4),
    "Probit": lambda: sm.Probit(D.event, X),
    "Poisson": lambda: sm.Poisson(D["count"], X, exposure=D.t, offset=D.z / 4),
    "nb2": lambda: sm.NegativeBinomial(D["count"], X, exposure=D.t),
    "nb2, not whole": lambda: sm.NegativeBinomial(D["count"] * 1.3, X),
    "nb1": lambda: sm.NegativeBinomial(D["count"], X, loglike_method="nb1"),
    "geometric": lambda: sm.NegativeBinomial(D["count"], X, loglike_method="geometric"),
    "nbp": lambda: sm.NegativeBinomialP(D["count"], X, p=1.5, offset=D.z / 4),
    "gp1": lambda: sm.GeneralizedPoisson(D["count"], X),
    "gp2": lambda: sm.GeneralizedPoisson(D["count"], X, p=2),
    "zip": lambda: sm.ZeroInflatedPoisson(D.zeros, X, Z, exposure=D.t),
    "zinb": lambda: sm.ZeroInflatedNegativeBinomialP(D.zeros, X, Z, inflation="probit"),
    "zigp": lambda: sm.ZeroInflatedGeneralizedPoisson(D.zeros, X),
    "truncated": lambda: tm.TruncatedLFPoisson(D["count"], X, offset=D.z.to_numpy() / 4),
    "truncated at 2": lambda: tm.TruncatedLFNegativeBinomialP(D["count"], X, truncation=2),
    "truncated gp": lambda: tm.TruncatedLFGeneralizedPoisson(D["count"], X),
    "hurdle": lambda: tm.HurdleCountModel(D.zeros, X),
    "hurdle nb": lambda: tm.HurdleCountModel(D["count"], X, dist="negbin", zerodist="negbin", p=1),
    "MNLogit": lambda: sm.MNLogit(D.grade, X),
    "ordered": lambda: OrderedModel(D.grade, D[["x"]], offset=D.z / 4),
    "ordered, Gumbel": lambda: OrderedModel(D.grade, D[["x"]], distr=stats.gumbel_l),
    "ordered, t": lambda: OrderedModel(D.grade, D[["x"]], distr=stats.hypsecant),
    "beta": lambda: BetaModel(D.share, X),
    "beta, precision": lambda: BetaModel(D.share, X, Z, link=LINKS.Probit()),
    "t": lambda: TLinearModel(D.heavy, X),
    "t, known df": lambda: TLinearModel(D.heavy, X, fix_df=4),
}
each_model = pytest.mark.parametrize("name", MODELS)


def fit(model, **options):
    return quietly(lambda: model.fit(disp=0, **options))


@cache
def fitted(name):
    return fit(quietly(MODELS[name]), method="bfgs", maxiter=200)


@each_model
def test_likelihood_and_its_derivatives_are_statsmodels(name):
    results = fitted(name)
    likelihood, loglike = source_of(results).likelihood, results.model.loglike
    basis = likelihood.basis
    theta = likelihood.start + 0.3 * basis.sum(axis=1)
    value, gradient, hessian = likelihood.derivatives(theta[None], basis, 2)
    assert value[0] + constant_of(likelihood) == pytest.approx(loglike(theta), abs=1e-8)

    def along(steps):
        return loglike(theta + basis @ steps)

    origin = np.zeros(len(theta))
    np.testing.assert_allclose(
        gradient[0], sm.tools.numdiff.approx_fprime(origin, along, 1e-3, centered=True), atol=1e-6
    )
    np.testing.assert_allclose(hessian[0], sm.tools.numdiff.approx_hess3(origin, along, 3e-3), atol=1e-4)


@each_model
def test_interval_ends_where_a_refit_drops_by_the_cut(name):
    results = fitted(name)
    c, names = results.contributions(), source_of(results).likelihood.names
    assert c.focus in ("x", "grade=1:x")
    place, loglike = names.index("x1" if "hurdle" in name else c.focus), results.model.loglike
    others = np.delete(source_of(results).likelihood.start, place)

    def best(value):
        def loss(steps):
            return -loglike(np.insert(others + 0.03 * steps, place, value))

        return -quietly(lambda: optimize.minimize(loss, 0 * others, options={"eps": 1e-6, "gtol": 1e-4})).fun

    assert best(c.estimate) - best(c.conf_int(rule="chi2").upper) == pytest.approx(DROP, abs=1e-5)


@each_model
def test_simulated_rows_have_a_score_of_zero_and_the_expected_information(name):
    likelihood = source_of(fitted(name)).likelihood
    many, theta = likelihood.take(np.tile(np.arange(likelihood.n_terms), 25)), likelihood.start
    drawn = pickle.loads(pickle.dumps(many)).simulate(theta, np.random.default_rng(0))
    terms = drawn.term_derivatives(theta, likelihood.basis)
    scores = terms.gradients()
    mismatch = scores**2 - np.einsum("nkq,nkl,nlq->nq", terms.design, terms.information, terms.design)
    for each in (scores, mismatch):
        assert np.abs(stats.ttest_1samp(each, 0).statistic).max() < 4


@pytest.mark.parametrize("seed", [0, 3, 8, 11, 12, 14, 16, 25])
def test_small_random_fits_agree_with_the_oracle(seed):
    problem = oracle.random_problem(seed)
    results = problem.fit()
    names = source_of(results).likelihood.names
    oracle.check(problem, results, names[seed // len(oracle.KINDS) % len(names)], names)


def checked(kind, x, y, focus):
    problem = Problem(kind, sm.add_constant(np.array(x, float)), np.array(y))
    results = problem.fit()
    return oracle.check(problem, results, focus, source_of(results).likelihood.names)


def test_alpha_at_zero_is_a_boundary_and_leaves_the_poisson_estimate():
    x, y = np.arange(12) % 2, [3, 5, 2, 6, 3, 5, 4, 5, 3, 4, 2, 6]
    c = checked("nb2", x, y, "alpha")
    assert c.estimate == pytest.approx(0, abs=1e-12)
    assert c.conf_int().reasons == ("boundary", "crossed")
    assert checked("nb2", x, y, "x1").estimate == pytest.approx(np.log(31 / 17))


def test_inflation_that_the_data_do_not_need_runs_to_minus_infinity():
    c = checked("zip", np.arange(12) % 2, [1, 2, 0, 1, 1, 3, 2, 1, 1, 2, 1, 2], "inflate_const")
    assert c.estimate == c.conf_int().lower == -np.inf


@pytest.mark.slow
def test_light_tails_send_df_to_infinity_and_leave_least_squares():
    x, y = np.arange(24) % 3, np.sin(np.arange(24.0))
    c = checked("t", x, y, "df")
    assert c.estimate == c.conf_int().upper == np.inf
    slope = fit(quietly(lambda: TLinearModel(y, sm.add_constant(x)))).contributions("x1")
    assert slope.estimate == pytest.approx(np.polyfit(x, y, 1)[0], abs=1e-7)


def test_truncated_negative_binomial_reaches_its_log_series_limit():
    y = np.array([1] * 14 + [2, 2, 3, 4, 9, 30])
    c = fit(tm.TruncatedLFNegativeBinomialP(y, np.ones((20, 1)))).contributions("alpha")
    assert c.estimate == np.inf
    top = -optimize.minimize_scalar(lambda p: -stats.logser.logpmf(y, p).sum(), bounds=(0.5, 1)).fun
    at_end = optimize.minimize_scalar(lambda eta: -oracle.positive(oracle.negbin, y, eta, c.conf_int().lower).sum())
    assert top + at_end.fun == pytest.approx(DROP, abs=1e-6)


def test_a_hurdle_whose_zero_dispersion_runs_far_leaves_its_counts_alone():
    rng = np.random.default_rng(2)
    design = sm.add_constant(rng.normal(size=60))
    y = rng.poisson(np.exp(0.3 + 0.5 * design[:, 1]) * rng.gamma(2, 0.5, 60))
    hurdle = fit(tm.HurdleCountModel(y, design, zerodist="negbin")).contributions("x1")
    np.testing.assert_allclose(hurdle.conf_int(), fit(tm.TruncatedLFPoisson(y, design)).contributions().conf_int())


@pytest.mark.parametrize(
    ("kind", "y", "focus", "estimate"),
    [
        ("nb2", [2, 9, 0, 4, 1, 0, 0, 0, 0, 0], "x1", -np.inf),
        ("truncated poisson", [2, 3, 1, 4, 2, 1, 1, 1, 1, 1], "x1", -np.inf),
        ("hurdle", [0, 3, 0, 4, 2, 1, 2, 5, 1, 3], "zm_x1", np.inf),
        ("mnlogit", [0, 1, 2, 2, 0, 0, 1, 1, 0, 1], "y=2:x1", -np.inf),
        ("ordered logit", [0, 0, 1, 1, 0, 1, 2, 2, 1, 2], "x1", np.inf),
    ],
)
def test_separation(kind, y, focus, estimate):
    assert checked(kind, np.repeat([0, 1], 5), y, focus).estimate == estimate


@pytest.mark.parametrize("categories", [[-1, 0, 1, 2, 3], [0, 1, 1.5, 2, 3], [0, 1, 2, 3, 4]])
def test_an_empty_ordered_category_changes_nothing(categories):
    grade = pd.Series(pd.Categorical(D.grade, categories, ordered=True))
    twin = fit(OrderedModel(D.grade, D[["x"]]), method="bfgs").contributions("x")
    c = fit(OrderedModel(grade, D[["x"]]), start_params=np.zeros(5), maxiter=20).contributions("x")
    np.testing.assert_allclose(c.at([0.3, 0.8]), twin.at([0.3, 0.8]), atol=1e-6)


@pytest.mark.parametrize("model", [sm.NegativeBinomial, sm.ZeroInflatedPoisson, sm.MNLogit])
def test_aliased_badly_scaled_and_unconverged_fits_match_their_plain_twin(model):
    y, focus = (D.grade, "grade=2:x") if model is sm.MNLogit else (D.zeros, "x")
    twin = fit(model(y, X.assign(z=D.z)), method="bfgs", maxiter=100).contributions(focus)
    awkward = X.assign(z=D.z * 1e-7, again=D.z * 3e4 + 2e3)
    results = fit(
        model(y, awkward),
        method="nm",
        maxiter=3,
        start_params=np.full(12 if model is sm.MNLogit else 5, 1e-6),
        skip_hessian=True,
    )
    np.testing.assert_allclose(results.contributions(focus).at([0.3, 0.8]), twin.at([0.3, 0.8]), atol=1e-6)
    with pytest.raises(ValueError, match="not estimable"):
        results.contributions(focus.replace("x", "z"))


@pytest.mark.parametrize("name", ["Logit", "Probit", "Poisson"])
def test_discrete_models_match_their_glm(name):
    family = sm.families.Poisson() if name == "Poisson" else sm.families.Binomial(getattr(LINKS, name)())
    c = getattr(smf, name.lower())("event ~ x + z", D).fit(disp=0).contributions("x")
    twin = smf.glm("event ~ x + z", D, family=family).fit().contributions("x")
    np.testing.assert_allclose(c.at([0.2, 1]), twin.at([0.2, 1]), atol=1e-7)


def test_names_that_repeat_or_are_lost():
    d = D.assign(alpha=D.z, kind=np.array(list("abcd"))[D.grade])
    results = fit(smf.negativebinomial("count ~ alpha", d))
    estimates = [results.contributions(name).estimate for name in ("alpha", "alpha_")]
    np.testing.assert_allclose(estimates, results.params.iloc[1:], atol=1e-3)
    results = fit(sm.MNLogit(d.kind, X))
    assert results.contributions("kind=d:x - kind=b:x").estimate == pytest.approx(results.params.loc["x"] @ [-1, 0, 1])
    results = fitted("hurdle")
    assert results.contributions("zm_x").estimate == pytest.approx(results.params["zm_x1"], abs=1e-3)


def test_truncated_rows_keep_their_labels_and_exposure_is_logged_once():
    d = D.set_index(D.index * 10).assign(site=np.arange(len(D)) % 3)
    c = fit(tm.TruncatedLFPoisson.from_formula("zeros ~ x", d, exposure=d.t.to_numpy())).contributions("x")
    kept = d[d.zeros > 0]
    twin = fit(tm.TruncatedLFPoisson.from_formula("zeros ~ x", kept, offset=np.log(kept.t.to_numpy())))
    pd.testing.assert_frame_equal(c.at(0.2), twin.contributions("x").at(0.2), atol=1e-7)
    grouped = fit(tm.TruncatedLFPoisson.from_formula("zeros ~ x", d)).contributions("x", by="site")
    assert grouped.units["n"].tolist() == kept.groupby("site").size().tolist()


@given(st.floats(-30, 4), st.sampled_from([0, 1e-13, 1e-4, 0.3, 50]), st.integers(0, 6))
def test_count_tails_are_the_sums_of_their_terms(eta, alpha, limit):
    y = np.arange(limit + 1.0, 40 + 35 * np.exp(eta) * (1 + alpha) + 40 * limit)
    rising = np.cumsum(np.log1p(alpha * np.arange(y[-1])))[limit:]
    size = y + 1 / max(alpha, 1e-100)
    terms = rising + y * eta - size * np.log1p(max(alpha, 1e-100) * np.exp(eta)) - special.gammaln(y + 1)
    law = NegativeBinomialLaw(2) if alpha else PoissonLaw()
    at = Dual.variables([np.array([eta]), np.array([alpha])][: 1 + len(law.shapes)], 0)
    with np.errstate(all="ignore"):
        assert law.log_tail(limit, at).value[0] == pytest.approx(special.logsumexp(terms), abs=1e-9)


class Normal(GenericLikelihoodModel):
    def loglikeobs(self, params):
        return -np.log(params[-1] ** 2) / 2 - ((self.endog - self.exog @ params[:-1]) / params[-1]) ** 2 / 2


def test_a_users_model_matches_least_squares_and_keeps_its_own_data():
    d = D.iloc[:40].copy()
    model = Normal.from_formula("heavy ~ x", d, extra_params_names=["sd"])
    results, twin = fit(model, start_params=[1, 1, 1]), smf.ols("heavy ~ x", d).fit()
    c, sd = results.contributions(), results.contributions("sd")
    model.endog = model.endog * 0
    np.testing.assert_allclose(c.at([0.5, 1.5]), twin.contributions("x").at([0.5, 1.5]), atol=1e-6)
    np.testing.assert_allclose(sd.conf_int(), twin.contributions("sigma").support(DROP), rtol=1e-6)


def test_a_large_generic_fit_matches_the_model_that_it_imitates():
    many = D.loc[np.tile(D.index, 32)]
    fits = (
        fit(model(many["count"], sm.add_constant(many[["x"]])), method="bfgs") for model in (PoissonGMLE, sm.Poisson)
    )
    np.testing.assert_allclose(*(each.contributions("x").at([0.37, 0.4]) for each in fits), atol=1e-6)


def test_an_ordered_model_with_only_cuts():
    c = fit(OrderedModel(D.grade, None, distr="logit"), method="bfgs").contributions()
    twin = fit(sm.Logit(1.0 * (D.grade == 0), np.ones(len(D)))).contributions()
    np.testing.assert_allclose(c.conf_int(), twin.conf_int(), atol=1e-6)


def test_a_generic_model_under_separation():
    results = fit(PoissonGMLE(np.array([2, 4, 3, 0, 0, 0]), sm.add_constant(np.repeat([0.0, 1], 3))))
    assert tuple(results.contributions("x1").conf_int()) == pytest.approx((-np.inf, -1.435915), abs=1e-6)


def test_a_generic_model_with_two_modes_has_two_pieces():
    class Cauchy(GenericLikelihoodModel):
        def loglikeobs(self, params):
            return -np.log1p((self.endog - params[0]) ** 2)

    y = np.array([-5.2, -5, -4.7, 4.8, 5.1, 5.2])
    interval = fit(Cauchy(y), start_params=[-4.0]).contributions().conf_int()
    grid = np.linspace(-8, 8, 16001)
    heights = -np.log1p((y - grid[:, None]) ** 2).sum(axis=1)
    ends = grid[:-1][np.diff(heights > heights.max() - DROP)]
    np.testing.assert_allclose(np.ravel(interval.pieces), ends, atol=1.5e-3)
