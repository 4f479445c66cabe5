"""Wrappers change only what they are meant to, and their derivatives match finite differences."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import special, stats
from statsmodels.discrete.conditional_models import ConditionalLogit

import unitlik
from unitlik.inference.solver.cholesky import CholeskyParametrisation
from unitlik.inference.solver.search_scale import LinkScale, search_scale
from unitlik.inference.solver.subspace import on_level_set
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import frozen_at, variance_components_of
from unitlik.likelihood.wrappers import Penalised, Penalty, Reparametrised, Subset, Transform, Wrapper

rng = np.random.default_rng(0)
DATA = pd.DataFrame({"x": rng.normal(size=96), "site": np.arange(96) // 12, "arm": np.arange(96) % 2})
DATA["y"] = 1 + DATA.x * (1 + rng.normal(0, 0.7, 8)[DATA.site]) + rng.normal(size=8)[DATA.site] + rng.normal(size=96)
DATA["event"] = rng.binomial(1, special.expit(DATA.x))
DATA["count"] = rng.poisson(np.exp(1 + DATA.x / 2) * rng.gamma(2, 0.5, 96))
DATA["cost"] = rng.gamma(4, 250 + 50 * DATA.arm)
STUDIES = {"study": list("abcd"), "estimate": [0.1, 0.9, 0.4, -0.3], "se": [0.2, 0.3, 0.1, 0.25]}
TABLES = {"study": list("abc"), "treated_events": [3, 9, 0], "control_events": [7, 8, 4]}
TABLES |= {"treated_total": [40, 60, 30], "control_total": [40, 55, 30]}
ARMS = [{"study": "a", "n": 20, "mean": 10.2, "sd": 2.1}, {"study": "b", "n": 25, "mean": 9.4, "sd": 3.0}]

MODELS = {
    "least squares": lambda: smf.ols("y ~ x + I(2 * x) + arm", DATA).fit().contributions("arm"),
    "gamma": lambda: (
        smf.glm("cost ~ x", DATA, family=sm.families.Gamma(sm.families.links.Log())).fit().contributions("x")
    ),
    "negative binomial": lambda: smf.negativebinomial("count ~ x", DATA).fit(disp=0).contributions("x"),
    "mixed": lambda: smf.mixedlm("y ~ x", DATA, groups="site", re_formula="~x").fit(reml=False).contributions("x"),
    "conditional": lambda: ConditionalLogit(DATA.event, DATA[["x"]], groups=DATA.site).fit(disp=0).contributions("x"),
    "own": lambda: unitlik.fit(lambda p, y: stats.norm.logpdf(y, p["m"]), DATA.y, {"m": 0}).contributions("m"),
    "joint": lambda: unitlik.joint(
        {"a": smf.ols("y ~ x", DATA[:48]).fit(), "b": smf.logit("event ~ x", DATA[48:]).fit(disp=0)}, ["x"]
    ).contributions("x"),
    "trial": lambda: unitlik.cost_effectiveness(DATA, "cost", "y", control=0).contributions(unitlik.nmb(500)),
    "estimates": lambda: unitlik.meta.estimates(STUDIES, effects="random").contributions(),
    "tables": lambda: unitlik.meta.two_by_two(TABLES, effects="common").contributions(),
    "summaries": lambda: unitlik.meta.summaries(ARMS, effects="common").contributions(),
}


@cache
def profile_of(name):
    return MODELS[name]()._analysis.profile


class Ridge(Penalty):
    strength = 1.0

    def value(self, theta):
        return -self.strength * (theta**2).sum(axis=1) / 2


class NoPenalty(Ridge):
    strength = 0.0


def test_every_member_of_the_interface_is_passed_through():
    members = {name for name in [*vars(Likelihood), *Likelihood.__annotations__] if not name.startswith("_")}
    wrapper = Wrapper(profile_of("estimates").likelihood)
    assert members - {*vars(Wrapper), *vars(wrapper)} == {"names", "bounds"}  # which follow from `parameters`


def drawn_terms(likelihood, theta):
    try:
        return likelihood.simulate(theta, np.random.default_rng(1)).terms(theta[None])
    except ValueError:
        return np.empty(0)


def answers(likelihood, theta):
    points, basis = np.array([theta, likelihood.neutral]), likelihood.basis
    terms = likelihood.term_derivatives(theta, basis)
    return [
        *(likelihood.start, likelihood.counts, *likelihood.bounds, *likelihood.inequalities),
        *(basis, likelihood.aliased, likelihood.neutral, likelihood.starts(), likelihood.rivals(theta)),
        *(likelihood.terms(points), likelihood.loglik(points), *likelihood.derivatives(points, basis, 2)),
        *(terms.gradients(), terms.hessians(), *likelihood.covariances),
        frozen_at(likelihood, theta).terms(points),
        likelihood.take(np.r_[1, 1 : likelihood.n_terms]).terms(points),
        drawn_terms(likelihood, theta),
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
def test_an_identity_wrapper_changes_nothing(name):
    profile = profile_of(name)
    whole, theta = profile.likelihood, profile.peak_theta
    expected = answers(whole, theta)
    for wrapper in Wrapper(whole), Reparametrised(whole, Transform()), Penalised(NoPenalty(whole)):
        assert (wrapper.names, wrapper.structure) == (whole.names, whole.structure)
        for found, wanted in zip(answers(wrapper, theta), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-9)
    everything = Subset(whole, np.arange(whole.n_terms))
    np.testing.assert_allclose(everything.loglik(theta[None]), whole.loglik(theta[None]), rtol=1e-9)


def test_a_penalty_keeps_the_variance_components():
    profile = profile_of("estimates")
    whole, theta = profile.likelihood, profile.peak_theta
    found = variance_components_of(Penalised(Ridge(whole)), theta)
    assert found.information == pytest.approx(whole.variance_components(theta).information)


def differences(function, point, basis, step=1e-3):
    def slope(inner, at):
        return np.array([(inner(at + step * move) - inner(at - step * move)) / (2 * step) for move in basis.T])

    def value(at):
        return function(at[None])[0]

    return slope(value, point), slope(lambda at: slope(value, at), point)


def on_log_scale():
    scale = LinkScale(profile_of("negative binomial").likelihood)
    likelihood = scale.likelihood()
    return likelihood, scale.focus(focus_of("negative binomial", "x * alpha"), likelihood)


def at_a_fixed_centre():
    found = unitlik.cost_effectiveness(DATA, "cost ~ x", "event", control=0, cost_family="gamma")
    return search_scale(found.source.likelihood).likelihood(), None


def with_scaled_coefficients():
    data = DATA.assign(entry=DATA.cost / 2)
    whole = unitlik.survival("cost ~ x", data, "event", "lognormal", entry="entry").source
    focus = unitlik.Fit(whole).contributions("x / scale")._analysis.focus
    scale = search_scale(whole.likelihood, focus)
    likelihood = scale.likelihood()
    return likelihood, scale.focus(focus, likelihood)


def in_factors():
    profile = profile_of("mixed")
    whole, focus = profile.likelihood, focus_of("mixed", "x Var")
    cholesky = CholeskyParametrisation(whole, profile.peak_theta, focus, 0.5)
    return cholesky.likelihood, cholesky.focus


def on_curved_level():
    whole, held = profile_of("negative binomial").likelihood, focus_of("negative binomial", "x * Intercept")
    t = held.position(whole.start[None])[0]
    return on_level_set(whole, held, t, whole.start, whole.basis, focus_of("negative binomial", "x * alpha"))


def with_ridge_penalty():
    return Penalised(Ridge(profile_of("gamma").likelihood)), None


def focus_of(name, text):
    return unitlik.Fit(MODELS[name]()._analysis.source).contributions(text)._analysis.focus


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make", [on_log_scale, at_a_fixed_centre, with_scaled_coefficients, in_factors, on_curved_level, with_ridge_penalty]
)
def test_the_chain_rule_matches_finite_differences(make):
    likelihood, focus = make()
    basis = likelihood.basis
    point = likelihood.start + 0.2 * basis.sum(axis=1)
    gradient, hessian = differences(likelihood.loglik, point, basis)
    found, terms = likelihood.derivatives(point[None], basis, 2), likelihood.term_derivatives(point, basis)
    for first, second in (found.gradient, found.hessian), (terms.gradients(), terms.hessians()):
        np.testing.assert_allclose(first.sum(axis=0), gradient, atol=1e-4)
        np.testing.assert_allclose(second.sum(axis=0), hessian, atol=1e-4)
    if focus is not None:
        t = focus.position(point[None])
        gradient, hessian = differences(lambda at: focus.level(at, t).residual, point, basis)
        np.testing.assert_allclose(focus.level(point[None], t).gradient[0] @ basis, gradient, atol=1e-6)
        np.testing.assert_allclose(focus.curvature(point, t[0], basis, np.abs(basis).sum(axis=1)), hessian, atol=1e-6)


def test_a_penalty_needs_only_its_value():
    source = unitlik.meta.estimates(STUDIES, effects="common").source
    c = unitlik.Fit(replace(source, likelihood=Penalised(Ridge(source.likelihood)))).contributions()
    weights = np.array(STUDIES["se"]) ** -2
    information = weights.sum() + 1
    estimate = weights @ STUDIES["estimate"] / information
    assert c.estimate == pytest.approx(estimate)
    assert c.at([0.0]).sum().item() == pytest.approx(-information * estimate**2 / 2)
