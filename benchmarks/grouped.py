"""Mixed and conditional models, beside the statsmodels fit that they start from."""

import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from harness import Row, seconds
from statsmodels.discrete.conditional_models import ConditionalLogit, ConditionalPoisson

import unitlik


def table(groups: int, size: int) -> pd.DataFrame:
    """Return groups of unequal sizes, with skewed and correlated covariates."""
    rng = np.random.default_rng(groups)
    g = rng.choice(groups, groups * size, p=rng.dirichlet(np.full(groups, 5)))
    x = rng.gamma(2, 0.5, len(g))
    z = 0.5 * x + rng.normal(size=len(g))
    eta = rng.normal(size=groups)[g] + (0.5 + 0.4 * rng.normal(size=groups)[g]) * x - 0.3 * z
    responses = {"y": eta + rng.normal(size=len(g)), "case": 1 * (eta + rng.logistic(size=len(g)) > 1)}
    return pd.DataFrame({"g": g, "x": x, "z": z, "count": rng.poisson(5 * np.exp(np.tanh(eta))), **responses})


def compare(title: str, size: str, fit, foci: list[str], target: float | None = 1.0) -> Iterator[Row]:
    fits = []
    baseline = seconds(lambda: fits.append(fit()))
    results = fits[0]
    estimate = unitlik.contributions(results, "x").estimate
    assert abs(estimate - results.params["x"]) < 0.1 * results.bse["x"], (title, estimate, results.params["x"])
    for focus in foci:
        cost = seconds(lambda focus=focus: results.contributions(focus).conf_int(), 0.5)
        yield Row(f"{title}: interval for {focus}", size, cost, "the fit", baseline, target)
    cost = seconds(lambda: results.contributions("x").summary(), 0.5)
    yield Row(f"{title}: summary()", size, cost, "the fit", baseline)


def rows() -> Iterator[Row]:
    with warnings.catch_warnings(action="ignore"):
        for groups in (100, 1000):
            data, size = table(groups, 10), f"{groups:,} groups of about 10"
            target = 1.0 if groups == 1000 else None
            for title, formula, foci in (
                ("MixedLM, intercepts", "1", ["x", "g Var / (g Var + scale)"]),
                ("MixedLM, slopes", "~x", ["x", "x Var"]),
            ):
                model = smf.mixedlm("y ~ x + z", data, groups="g", re_formula=formula)
                yield from compare(title, size, partial(model.fit, reml=False), foci, target)
            for kind, response in ((ConditionalLogit, "case"), (ConditionalPoisson, "count")):
                model = kind(data[response], data[["x", "z"]], groups=data.g)
                yield from compare(kind.__name__, size, model.fit, ["x"], target)
        data = table(5, 100)
        model = ConditionalLogit(data.case, data[["x", "z"]], groups=data.g)
        yield from compare("ConditionalLogit", "5 strata of about 100", model.fit, ["x"])
