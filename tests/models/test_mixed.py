"""MixedLM, against lme4's published intervals and a dense likelihood that shares no code with unitlik."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import DROP, assert_agrees, cases
from scipy import linalg, optimize, stats
from statsmodels.base._penalties import PSD
from statsmodels.regression.mixed_linear_model import MixedLMParams

import unitlik
from unitlik.api import source_of

pytestmark = pytest.mark.filterwarnings("ignore:::statsmodels", "ignore::UserWarning")


def simulated(seed, groups=12, intercept_sd=0.7, slope_sd=0.0):
    rng = np.random.default_rng(seed)
    g = rng.permutation(np.repeat(np.arange(groups), rng.integers(1, 9, groups)))
    x = rng.normal(size=len(g))
    y = x * (1 + slope_sd * rng.normal(size=groups)[g]) + intercept_sd * rng.normal(size=groups)[g]
    return pd.DataFrame({"y": y + rng.normal(size=len(g)), "x": x, "g": g, "class": rng.integers(0, 3, len(g))})


def dense_profile(data, covariance, starts, slope=None):
    """Maximise over `covariance(u)`, an n × n matrix, with generalised least squares for the mean."""
    design = np.c_[np.ones(len(data)), data.x] if slope is None else np.ones((len(data), 1))
    y = data.y.to_numpy() - (slope or 0) * data.x.to_numpy()

    def depth(u):
        root = np.linalg.cholesky(covariance(u) + 1e-12 * np.eye(len(y)))
        white = linalg.solve_triangular(root, np.c_[design, y], lower=True)
        return np.log(root.diagonal()).sum() + np.linalg.qr(white, mode="r")[-1, -1] ** 2 / 2

    return -min(optimize.minimize(depth, start, tol=1e-7).fun for start in starts)


def slopes(data, factor):
    """Return the covariance function of random intercepts and slopes with a given factor; u[0] is log sigma²."""
    same, z = np.equal.outer(*[data.g.to_numpy()] * 2), np.c_[np.ones(len(data)), data.x]
    return lambda u: np.exp(u[0]) * np.eye(len(z)) + same * (z @ factor(u) @ np.transpose(factor(u)) @ z.T)


@cases("grouped", "mixedlm")
@pytest.mark.parametrize("reml", [False, True])
def test_sleep_study_agrees_with_lme4(case, reml):
    fit = smf.mixedlm("Reaction ~ Days", case["data"], groups="Subject", re_formula="~Days").fit(reml=reml)
    result = fit.contributions("Days")
    assert_agrees(result, case, case["data"]["Subject"].unique())
    assert ("REML" in str(result.summary())) == reml
    # confint(lmer(Reaction ~ Days + (Days | Subject), sleepstudy)), whose splines give about four digits.
    lme4 = {
        "sqrt(Subject Var)": (14.3815, 37.7160),
        "Subject x Days Corr": (-0.4815, 0.6850),
        "sigma": (22.8983, 28.858),
    }
    for focus, interval in {} if reml else lme4.items():
        assert fit.contributions(focus).conf_int(rule="chi2") == pytest.approx(interval, rel=2e-4)


def test_names_and_scale_are_those_of_the_summary():
    data = simulated(4, groups=60, slope_sd=0.8).eval("y = 7 * y")
    fit = smf.mixedlm("y ~ x", data, groups=data.g, re_formula="~x").fit(reml=False)
    printed = {"Group Var": fit.cov_re.iloc[0, 0], "Group x x Cov": fit.cov_re.iloc[0, 1], "scale": fit.scale}
    for name, value in printed.items():
        assert fit.contributions(name).estimate == pytest.approx(value, abs=0.05)
    assert unitlik.Fit(source_of(fit)).llf == pytest.approx(fit.llf, abs=1e-4)
    assert fit.contributions().units["n"].to_dict() == data.groupby("g").size().to_dict()


@pytest.mark.parametrize("seed", [0, 3])
@pytest.mark.slow
def test_singular_covariance(seed):
    data = simulated(seed)
    fit = smf.mixedlm("y ~ x", data, groups=data.g, re_formula="~x").fit(reml=False)
    path = fit.contributions("x").path.iloc[50]
    assert path["Group Var"] * path["x Var"] == pytest.approx(path["Group x x Cov"] ** 2, abs=1e-12)
    starts = [[0, 0.5, 0.3, 0.2], [0, 0.5, -0.3, 0.2]]
    free = slopes(data, lambda u: [[u[1], 0], [u[2], u[3]]])
    top = dense_profile(data, free, starts)

    def drop(factor):
        return top - dense_profile(data, slopes(data, factor), starts)

    lower = fit.contributions("x").conf_int(rule="chi2").lower
    assert top - dense_profile(data, free, starts, lower) == pytest.approx(DROP, abs=1e-6)
    variance = fit.contributions("x Var", method="profile")
    interval = variance.conf_int(rule="chi2")
    assert (interval.lower, interval.reasons) == (0, ("boundary", "crossed"))
    assert drop(lambda u: [[u[2], u[3]], [interval.upper**0.5, 0]]) == pytest.approx(DROP, abs=1e-6)
    assert -variance.at(0).sum().item() == pytest.approx(drop(lambda u: [[u[1]], [0]]), abs=1e-6)
    if seed == 3:
        with pytest.raises(ValueError, match="not defined at the estimates"):
            fit.contributions("Group x x Corr")
        return
    expected = drop(lambda u: [[abs(u[1]), 0], [-0.6 * abs(u[2]), 0.8 * u[2]]])
    assert -fit.contributions("Group x x Corr", method="profile").at(-0.6).sum().item() == pytest.approx(
        expected, abs=1e-6
    )


@settings(max_examples=3)
@given(st.integers(0, 1000), st.sampled_from([0, 0.4, 3]))
def test_variance_sd_and_icc_of_a_balanced_design(seed, spread):
    rng, m, r = np.random.default_rng(seed), 8, 4
    y = rng.normal(size=(m, r)) + spread * rng.normal(size=(m, 1))
    within, between = y.var(axis=1).sum() * r, y.mean(axis=1).var() * m * r
    fit = sm.MixedLM(y.ravel(), np.ones(m * r), np.repeat(np.arange(m), r)).fit()
    contributions = partial(fit.contributions, method="profile")

    def profile(icc):
        inflation = 1 + r * icc / (1 - icc)
        return -m * r / 2 * np.log(within + between / inflation) - m / 2 * np.log(inflation)

    scale = min(within / (m * (r - 1)), (within + between) / (m * r))
    variance = max((between / m - scale) / r, 0)
    assert contributions("Group Var").estimate == pytest.approx(variance, abs=1e-7)
    ends = contributions("Group Var").conf_int()
    assert contributions("sqrt(Group Var)").conf_int() == pytest.approx(np.sqrt(ends), abs=1e-6)
    for icc in ("Group Var / (Group Var + scale)", lambda p: 1 - p["scale"] / (p["Group Var"] + p["scale"])):
        interval = contributions(icc).conf_int(rule="chi2")
        for end, reason in zip(interval, interval.reasons, strict=True):
            drop = profile(variance / (variance + scale)) - profile(end)
            assert (end == 0 and drop < DROP) if reason == "boundary" else drop == pytest.approx(DROP, abs=1e-6)


def test_variance_components_and_group_curves():
    data = simulated(5, groups=15, slope_sd=0.5).rename(columns={"class": "room"})
    data["y"] += np.random.default_rng(0).normal(size=45)[3 * data.g + data.room]
    fit = smf.mixedlm("y ~ x", data, groups="g", re_formula="1", vc_formula={"room": "0 + C(room)"}).fit(reml=False)
    result = fit.contributions("room Var", grid=[0.3, 1.5])
    same, room = (np.equal.outer(*[data[name].to_numpy()] * 2) for name in ("g", "room"))

    def covariance(g, v, scale):
        return scale * np.eye(len(data)) + same * (g + v * room)

    values = []
    for v, at in result.path.iterrows():
        full, residual = covariance(at["g Var"], v, at["scale"]), data.y - at["Intercept"] - at["x"] * data.x
        rows = [np.flatnonzero(data.g == g) for g in range(15)]
        values.append([stats.multivariate_normal(cov=full[np.ix_(i, i)]).logpdf(residual[i]) for i in rows])
        best = dense_profile(data, lambda u, v=v: covariance(u[1] ** 2, v, np.exp(u[0])), [[0, 0.5]])
        assert sum(values[-1]) + len(data) / 2 * np.log(2 * np.pi) == pytest.approx(best, abs=1e-7)
    np.testing.assert_allclose(np.diff(result.curves, axis=1)[:, 0], np.diff(values, axis=0)[0], atol=1e-8)


def test_free_patterns():
    data = simulated(6, groups=40, slope_sd=0.8)
    model = smf.mixedlm("y ~ x", data, groups=data.g, re_formula="~x")
    fit = model.fit(reml=False, free=MixedLMParams.from_components(np.ones(2), np.eye(2)))
    assert list(fit.contributions("x").path) == ["Intercept", "Group Var", "x Var", "scale"]
    best = dense_profile(data, slopes(data, lambda u: np.diag(u[1:])), [[0, 1, 1]])
    assert unitlik.Fit(source_of(fit)).llf + len(data) / 2 * np.log(2 * np.pi) == pytest.approx(best, abs=1e-7)
    held = model.fit(reml=False, free=MixedLMParams.from_components(np.ones(2), np.diag([1.0, 0.0])))
    assert unitlik.Fit(source_of(held)).llf == pytest.approx(held.llf, abs=1e-5)


def test_calendar_years_match_centred_ones():
    data = simulated(7, groups=50, slope_sd=0.6)
    fits = [smf.mixedlm("y ~ x", d, groups=d.g, re_formula="~x").fit() for d in (data, data.eval("x = x + 2000"))]
    for focus in ("x", "x Var"):
        centred, raw = (fit.contributions(focus).conf_int() for fit in fits)
        assert raw == pytest.approx(centred, rel=1e-5)


def test_drop_by_and_missing_rows():
    data = simulated(8, groups=25).assign(site=lambda d: d.g % 4)
    data.loc[3, "x"] = np.nan
    fit = smf.mixedlm("y ~ x", data, groups="g", missing="drop").fit(reml=False)
    result, sites = fit.contributions("x"), fit.contributions("x", by=data.site)
    with pytest.raises(ValueError, match="keeps only the formula's columns"):
        fit.contributions("x", by="site")
    np.testing.assert_allclose(sites.at(1.2), result.at(1.2).groupby(lambda g: g % 4).sum(), atol=1e-9)
    refit = smf.mixedlm("y ~ x", data.dropna().query("g != 2"), groups="g").fit(reml=False)
    assert result.drop(2).estimate == pytest.approx(refit.params["x"], abs=1e-4)
    assert result.units["shift"][2] == pytest.approx(refit.params["x"] - fit.params["x"], rel=0.2, abs=2e-3)
    with pytest.raises(ValueError, match="keeps each group whole"):
        fit.contributions("x", by=data["class"])


def test_simulated_groups_have_the_models_moments():
    data = simulated(9, groups=30, slope_sd=0.8)
    likelihood = source_of(smf.mixedlm("y ~ x", data, groups="g", re_formula="~x").fit()).likelihood
    theta, rng = np.array([1, 2, 0.8, 0.3, 0.5, 1.5]), np.random.default_rng(0)
    drawn = [likelihood.simulate(theta, rng).derivatives(theta[None], np.eye(6), 2) for _ in range(400)]
    information = -np.mean([each.hessian[0] for each in drawn], axis=0)
    scores = np.array([each.gradient[0] for each in drawn]) @ np.linalg.inv(np.linalg.cholesky(information)).T
    assert np.abs(scores.mean(axis=0)).max() < 0.2
    np.testing.assert_allclose(np.cov(scores.T), np.eye(6), atol=0.3)


def test_inestimable_variances_and_penalties_are_refused(monkeypatch):
    data = simulated(12, groups=40).assign(arm=lambda d: d.g % 2)
    model = smf.mixedlm("y ~ x", data, groups="g", re_formula="~arm")
    with monkeypatch.context() as patch:
        # statsmodels inverts a Hessian that is singular here, which fails or not with the rounding.
        patch.setattr(np.linalg, "inv", np.linalg.pinv)
        fit = model.fit(reml=False)
    with pytest.raises(ValueError, match="not estimable"):
        fit.contributions("arm Var")
    same, arm = np.equal.outer(*[data.g.to_numpy()] * 2), data.arm.to_numpy()

    def covariance(u):
        return np.exp(u[0]) * np.eye(len(data)) + same * u[1:][arm] ** 2

    top, at_end = (
        dense_profile(data, covariance, [[0, 1, 1]], x) for x in (None, fit.contributions("x").support(DROP)[1])
    )
    assert top - at_end == pytest.approx(DROP, abs=1e-6)
    with pytest.raises(unitlik.UnsupportedFitError, match="penalty"):
        smf.mixedlm("y ~ x", data, groups="g").fit(cov_pen=PSD(0.1)).contributions()
