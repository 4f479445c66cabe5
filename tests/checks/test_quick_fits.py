"""Replicates that are fitted together, against fits of each by itself."""

import json
from collections import Counter
from pathlib import Path

import model_oracle
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import unitlik
from unitlik.api import source_of
from unitlik.checks.outlying import distances_in, outlyingness
from unitlik.checks.quick_fit import SharedDesign, highest_points, quick_fits
from unitlik.checks.replicates import Replicates, Runner
from unitlik.focus.base import LinearFocus
from unitlik.inference.solver.modes import find_modes
from unitlik.likelihood.capabilities import paired

pytestmark = pytest.mark.filterwarnings("ignore")
GROUPED = Path(__file__).parents[1] / "data" / "grouped.json"
FAMILIES = {
    "probit": sm.families.Binomial(sm.families.links.Probit()),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
    "tweedie": sm.families.Tweedie(var_power=1.5),
}


def likelihood_of(kind, n=80):
    rng = np.random.default_rng(1)
    X = np.c_[np.ones(n), rng.normal(size=n), rng.exponential(size=n)]
    eta = X @ [0.5, 0.4, -0.2]
    if kind in FAMILIES:
        y = {"probit": 1.0 * (eta + rng.normal(size=n) > 0), "gamma": rng.gamma(2, np.exp(eta))}
        return source_of(sm.GLM(y.get(kind, rng.poisson(np.exp(eta))), X, FAMILIES[kind]).fit()).likelihood
    if kind == "weibull":
        times = np.exp(eta) * rng.weibull(1.5, n)
        data = pd.DataFrame({"time": times.clip(max=2), "seen": times < 2, "x": X[:, 1], "z": X[:, 2]})
        return source_of(unitlik.survival("time ~ x + z", data, status="seen", distribution=kind)).likelihood
    model = model_oracle.KINDS[kind].model(model_oracle.KINDS[kind].draw(rng, eta), X)
    return source_of(model_oracle.quietly(lambda: model.fit(disp=0, method="bfgs", maxiter=10))).likelihood


def replicates_of(likelihood, count):
    theta = find_modes(likelihood)[0].theta
    return [likelihood.simulate(theta, np.random.default_rng(seed)) for seed in range(count)]


@pytest.mark.parametrize("kind", [*model_oracle.KINDS, *FAMILIES, "weibull"])
def test_paired_replicates_have_the_derivatives_of_each_alone(kind):
    likelihood = likelihood_of(kind, 40)
    drawn = [likelihood.simulate(likelihood.neutral, np.random.default_rng(seed)) for seed in range(12)]
    basis, rng = likelihood.basis, np.random.default_rng(0)
    theta, directions = likelihood.neutral + 0.05 * rng.normal(size=(2, 12, basis.shape[1])) @ basis.T
    together = paired(likelihood, drawn)
    found, scores = together.derivatives(theta, basis, 2), together.term_scores(theta, directions)
    for row, each in enumerate(drawn):
        for part, alone in zip(found, each.derivatives(theta[[row]], basis, 2), strict=True):
            assert_allclose(part[row], alone[0], rtol=1e-6, atol=1e-6)
        below, above = each.terms(theta[row] + np.outer([-1e-6, 1e-6], directions[row]))
        assert_allclose(scores[row], (above - below) / 2e-6, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nb2", "zinb", "mnlogit", "ordered logit", "t", "gamma"])
def test_quick_fits_are_the_maxima_that_the_full_search_finds(kind):
    likelihood = likelihood_of(kind)
    drawn = replicates_of(likelihood, 8)
    for each, fit in zip(drawn, quick_fits(drawn, SharedDesign(likelihood, None, True)), strict=True):
        mode = find_modes(each)[0]
        assert fit.loglik == pytest.approx(mode.loglik, abs=1e-4)
        if not mode.flat.size:
            spread = each.basis @ mode.spread
            errors = np.linalg.norm(spread, axis=1)
            assert (np.abs(fit.theta - mode.theta) <= 1e-3 * errors + 1e-9).all()
            assert_allclose(np.linalg.norm(fit.spread, axis=1), errors, rtol=0.02, atol=1e-6)


@pytest.mark.parametrize("kind", ["zinb", "ordered logit", "probit", "weibull"])
def test_highest_points_of_tiny_samples_are_as_high_as_the_full_search(kind):
    drawn = replicates_of(likelihood_of(kind, 14), 20)
    modes = [find_modes(each)[0] for each in drawn]
    assert kind == "weibull" or any(each.flat.size or each.on_boundary for each in modes)
    assert_allclose([each.loglik for each in highest_points(drawn, False)], [each.loglik for each in modes], atol=1e-3)


def test_a_replicate_that_fails_leaves_the_rest_of_its_batch():
    def draw(rng):
        if (value := rng.random()) > 0.95:
            raise ValueError("too large")
        return value

    def together(values):
        if min(values) < 0.1:
            raise ValueError("too small")
        return list(values)

    replicates, failures = Replicates(0, Runner()), Counter()
    every = np.array([replicates.generator(number).random() for number in range(60)])
    with pytest.warns(UserWarning, match="too small"):
        found = list(replicates.run(draw, range(60), "draws", failures, together, batch_size=25))
    assert found == every[(every >= 0.1) & (every <= 0.95)].tolist()
    assert failures["ValueError: too small"] == (every < 0.1).sum() > 0
    assert failures["ValueError: too large"] == (every > 0.95).sum() > 0
    assert failures.total() == len(every) - len(found)


def sleep_study():
    data = pd.DataFrame(
        next(each["data"] for each in json.loads(GROUPED.read_text("utf-8")) if each["kind"] == "mixedlm")
    )
    return smf.mixedlm("Reaction ~ Days", data, groups="Subject", re_formula="~Days").fit()


@pytest.mark.slow
def test_subjects_own_residual_variances_agree_with_nlme():
    # anova() of lme(Reaction ~ Days, random = ~Days | Subject, method = "ML"), without and with
    # weights = varIdent(form = ~1 | Subject).
    result = sleep_study().contributions("scale").heterogeneity(n_sims=0)
    assert (result.statistic, result.df) == (pytest.approx(77.3645, abs=2e-3), 17)


def test_one_group_has_no_variance_between_groups():
    with pytest.raises(ValueError, match="how the groups differ"):
        sleep_study().contributions("Days Var").heterogeneity()


@pytest.mark.parametrize("kind", ["probit", "poisson"])
def test_distances_measured_together_are_those_of_each_data_set_alone(kind):
    drawn = replicates_of(likelihood_of(kind), 12)
    fits, focus = quick_fits(drawn), LinearFocus("x1", np.eye(3)[1])
    units = sm.OLS(np.arange(80.0), np.ones(80)).fit().contributions("const")._analysis.units
    alone = [
        outlyingness(each, focus, units, fit, simulate=False).distances for each, fit in zip(drawn, fits, strict=True)
    ]
    assert_allclose(distances_in(drawn, focus, units, fits, None), alone, rtol=1e-8)
