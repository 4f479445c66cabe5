"""Small fits that may have several modes, and simulations, beside the fit. All data but sleepstudy are simulated."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from harness import Row, seconds
from models import silently

import unitlik

COVARIATES = 8


def simulated(n: int, seed: int = 0) -> tuple[np.ndarray, pd.DataFrame]:
    rng = np.random.default_rng([n, seed])
    X = np.c_[np.ones(n), rng.normal(size=(n, COVARIATES - 3)), rng.random((n, 2)) < 0.3, rng.exponential(size=n)]
    eta = X[:, 1:] @ np.resize([0.25, -0.15, 0.1], COVARIATES)
    d = pd.DataFrame(X[:, 1:], columns=[f"x{each + 1}" for each in range(COVARIATES)])
    d["count"] = rng.poisson(np.exp(eta + 1) * rng.gamma(2, 0.5, n))
    d["zeros"] = d["count"] * (rng.random(n) > 0.25)
    d["grade"] = np.digitize(eta + rng.logistic(size=n), [-0.5, 1])
    d["site"] = np.arange(n) // 20
    effects = rng.normal(size=(2, n // 20 + 1))[:, d["site"]]
    d["level"] = eta + effects[0] + 0.4 * effects[1] * d["x1"] + rng.normal(size=n)
    return X, d


def fitter(kind: str, n: int, seed: int = 0) -> Callable[[], Any]:
    """Return a call that fits one model until it converges."""
    X, d = simulated(n, seed)
    formula = "level ~ " + " + ".join(d.columns[:COVARIATES])
    fit = {
        "Zero-inflated NB": lambda: sm.ZeroInflatedNegativeBinomialP(d["zeros"].to_numpy(), X).fit(disp=0, maxiter=500),
        "NB": lambda: sm.NegativeBinomial(d["count"].to_numpy(), X).fit(disp=0, maxiter=500),
        "Multinomial": lambda: sm.MNLogit(d["grade"].to_numpy(), X).fit(disp=0),
        "Random slopes": lambda: smf.mixedlm(formula, d, groups="site", re_formula="~x1").fit(),
    }[kind]
    return lambda: silently(fit)


def row(kind: str, n: int, name: str, call: Callable[[Any], object], target: float, seed: int = 0) -> Row:
    fit = fitter(kind, n, seed)
    results, focus = fit(), "y=1:x1" if kind == "Multinomial" else "x1"
    cost = seconds(lambda: call(results.contributions(focus)), 0.5)
    return Row(f"{kind} {name}", f"{n:,} × {COVARIATES + 1}", cost, "its fit", seconds(fit, 0.3), target)


def sleep_study(focus: str) -> Row:
    cases = json.loads((Path(__file__).parents[1] / "tests/data/grouped.json").read_text())
    data = pd.DataFrame(next(case["data"] for case in cases if case["kind"] == "mixedlm"))

    def fit() -> Any:
        return silently(smf.mixedlm("Reaction ~ Days", data, groups="Subject", re_formula="~Days").fit)

    results = fit()
    cost = seconds(lambda: results.contributions(focus).heterogeneity(progress=False).summary(), 0.5)
    return Row(f"heterogeneity() of {focus}", "sleepstudy", cost, "its fit", seconds(fit, 0.3), 30)


def tweedie_costs(n: int, seed: int) -> Row:
    """The Tweedie density is a series, and the gamma's a closed form."""
    X, d = simulated(n, seed)
    costs, log = np.random.default_rng(seed).gamma(d["count"], 100), sm.families.links.Log()
    tweedie = sm.GLM(costs, X, sm.families.Tweedie(log, var_power=1.3)).fit()
    gamma = sm.GLM(costs + 1, X, sm.families.Gamma(log)).fit()
    cost, peer = (seconds(partial(unitlik.table, each), 0.5) for each in (tweedie, gamma))
    return Row("Tweedie `table`", f"{n:,} × {COVARIATES + 1}", cost, "a gamma's", peer)


def rows(seed: int = 0) -> Iterator[Row]:
    for n in (50, 440, 450):
        yield row("Zero-inflated NB", n, "interval", lambda c: c.conf_int(), 2, seed)
    yield row("Zero-inflated NB", 300, "summary()", lambda c: c.summary(), 5, seed)
    yield row("Zero-inflated NB", 300, "fragility()", lambda c: c.fragility(progress=False), 50, seed)
    for kind, n in (("NB", 1000), ("Multinomial", 1000), ("Zero-inflated NB", 300), ("Random slopes", 1000)):
        yield row(kind, n, "calibrate(199)", lambda c: c.calibrate(199, progress=False), 60, seed)
    yield from map(sleep_study, ("Days", "scale"))
    yield tweedie_costs(5000, seed)
