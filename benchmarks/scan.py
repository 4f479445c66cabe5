"""The scan of 20 columns, beside one fit and beside R's strucchange."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import statsmodels.api as sm
from checks import BINOMIAL, design
from harness import Row, r_has, run_r, seconds
from scipy import special, stats

import unitlik

N_COLUMNS = 20


def logistic(n: int, predicts: float = 0.0) -> tuple[sm.GLM, pd.DataFrame]:
    """Return a model whose first slope steps along the column z0, and the columns, which may predict the outcome."""
    (exog, eta), rng = design(n, 10), np.random.default_rng(1)
    columns = pd.DataFrame(rng.normal(size=(n, N_COLUMNS))).add_prefix("z")
    eta = eta + exog[:, 1] * (columns["z0"] > 0) * 25 / np.sqrt(n) + predicts * columns.sum(axis=1)
    return sm.GLM(rng.binomial(1, special.expit(eta)), exog, BINOMIAL), columns


def cost_rows(n: int, target: float) -> Iterator[Row]:
    for predicts, call in [(0.0, "scan()"), (0.3, "scan(), every column an omitted predictor")]:
        model, columns = logistic(n, predicts)
        c, fit = unitlik.contributions(model.fit(), "x1"), seconds(model.fit)
        found = c.scan(columns).found
        assert found == ["z0"] or (predicts and not found)  # omitted predictors weaken the step
        cost = seconds(lambda c=c, columns=columns: c.scan(columns).table)
        yield Row(call, f"logistic, {n:,} × 10, {N_COLUMNS} columns", cost, "GLM.fit", fit, target)


def strucchange_rows(n: int) -> Iterator[Row]:
    """Its supLM test takes every cut and keeps one baseline, so the two agree closely but not exactly."""
    model, columns = logistic(n)
    c = unitlik.contributions(model.fit(), "x1")
    data = columns.join(pd.DataFrame(model.exog).add_prefix("x")).assign(y=model.endog)
    # Decorrelating by the symmetric root would mix the coefficients, so R is given the efficient score.
    code = f"""
    suppressMessages(library(strucchange))
    m <- glm(y ~ x1 + x2 + x3 + x4 + x5 + x6 + x7 + x8 + x9, binomial, d)
    efficient <- function(m) estfun(m) %*% vcov(m)[, "x1", drop = FALSE]
    test <- function(z) sctest(gefp(m, fit = NULL, scores = efficient, order.by = z), functional = supLM(0.1))$p.value
    scan <- function() sapply(d[1:{N_COLUMNS}], test)
    cat(seconds(scan), scan())
    """
    peer, *pvalues = run_r(code, data)
    ours = c.scan(columns).table["pvalue"][columns.columns]
    assert np.argmin(pvalues) == np.argmin(ours) == 0 and stats.spearmanr(pvalues, ours).statistic > 0.8
    cost = seconds(lambda: c.scan(columns).table)
    yield Row("scan()", f"logistic, {n:,} × 10, {N_COLUMNS} columns", cost, "strucchange's sctest", peer, 1.0)


def rows() -> Iterator[Row]:
    yield from cost_rows(10_000, 10)
    yield from cost_rows(1_000_000, 3)
    if r_has("strucchange"):
        yield from strucchange_rows(10_000)
