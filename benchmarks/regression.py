"""OLS and GLM: intervals, summaries, plots and reports, beside statsmodels and R. All data are simulated."""

import io
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from harness import Row, r_has, run_r, seconds
from scipy import optimize, special, stats

import unitlik

INTERVAL = "GLM interval"
FAMILIES = {
    "logistic": sm.families.Binomial(),
    "probit": sm.families.Binomial(sm.families.links.Probit()),
    "Poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}


def design(n: int, p: int, kind: str = "normal") -> np.ndarray:
    rng = np.random.default_rng([n, p])
    X = rng.normal(size=(n, p))
    if kind == "skewed":
        X = np.exp(X) / 2
    elif kind == "correlated":
        X = 0.3 * X + rng.normal(size=(n, 1))
    elif kind == "factor":
        share = 1 / np.arange(1, p)
        X[:, 2:] = rng.choice(p - 1, n, p=share / share.sum())[:, None] == np.arange(1, p - 1)
    X[:, 0] = 1
    return X


def model(n: int, p: int, family: str = "logistic", kind: str = "normal") -> sm.GLM:
    rng, X = np.random.default_rng(n + p), design(n, p, kind)
    eta = np.clip(X @ np.r_[0, 0.3, rng.normal(size=p - 2) / np.sqrt(4 * p)], -4, 4) - 5 * (kind == "rare events")
    draw = {"Poisson": rng.poisson, "gamma": lambda mean: rng.gamma(2, mean / 2)}.get(family)
    y = draw(np.exp(eta)) if draw else rng.random(n) < special.expit(eta)
    return sm.GLM(y * 1.0, X, family=FAMILIES[family])


def timed_fit(fit):
    """Return a fit and its time, so that a slow one is made only once."""
    kept = []
    cost = seconds(lambda: kept.append(fit()) or kept.__delitem__(slice(-1)))
    return kept[0], cost


def interval(results, focus="x1", **options):
    return results.contributions(focus, **options).conf_int()


def refit_loop(results) -> list[float]:
    """The interval as a careful user would find it: a root search over warm-started refits."""
    model, start = results.model, np.delete(results.params, 1)
    others, estimate, error = np.delete(model.exog, 1, axis=1), results.params[1], results.bse[1]

    def excess(value: float) -> float:
        refit = sm.GLM(model.endog, others, model.family, offset=value * model.exog[:, 1]).fit(start_params=start)
        return refit.deviance - results.deviance - stats.chi2.ppf(0.95, 1)

    starts = [(estimate + side * 1.96 * error, estimate + side * 2 * error) for side in (-1, 1)]
    return [optimize.newton(excess, first, x1=second, tol=1e-5 * error) for first, second in starts]


def r_confint(results) -> list[float]:
    data = pd.DataFrame(results.model.exog[:, 1:]).rename(columns=lambda k: f"x{k + 1}").assign(y=results.model.endog)
    code = """library(MASS); fit <- glm(y ~ ., binomial, d)
    time <- seconds(function() ends <<- suppressMessages(confint(fit, "x1"))); cat(time, ends)"""
    return run_r(code, data)


def logistic_rows() -> Iterator[Row]:
    with_r = r_has("MASS")
    sizes = [(200, 5, None, 1 / 2), (10_000, 20, 0.5, 1 / 10), (200_000, 20, 0.15, 1 / 20)]
    for n, p, of_fit, of_r in [*sizes, (1_000_000, 20, 0.15, 1 / 20), (20_000, 200, 0.25, 1 / 20)]:
        size, glm = f"{n:,} × {p}", model(n, p)
        results, fit_time = timed_fit(glm.fit)
        ends, cost = interval(results), seconds(lambda results=results: interval(results))
        if n == 200:
            frame = pd.DataFrame(glm.exog).add_prefix("x").assign(y=glm.endog)
            formula = "y ~ " + " + ".join(frame.columns[1:-1])
            by_formula, fit_time = timed_fit(
                lambda f=formula, d=frame: smf.glm(f, d, family=FAMILIES["logistic"]).fit()
            )
            cost = seconds(lambda results=by_formula: interval(results))
        yield Row(INTERVAL, size, cost, "formula fit" if n == 200 else "GLM.fit", fit_time, of_fit or 1)
        if n * p < 1e6:
            np.testing.assert_allclose(ends, refit_loop(results), rtol=0, atol=1e-5 * np.ptp(ends))
            yield Row(INTERVAL, size, cost, "refit loop", seconds(lambda results=results: refit_loop(results)))
        if with_r:
            r_time, *r_ends = r_confint(results)
            np.testing.assert_allclose(ends, r_ends, rtol=0, atol=1e-3 * np.ptp(ends))  # R interpolates a spline
            yield Row(INTERVAL, size, cost, "R confint", r_time, of_r)
        if n >= 200_000:
            yield from large_rows(results, size, fit_time, cost)


def saved_plot(results, form: str = "png") -> int:
    written, figure = io.BytesIO(), results.contributions("x1").plot().figure
    figure.savefig(written, format=form)
    plt.close(figure)
    return written.tell()


def large_rows(results, size: str, fit_time: float, interval_time: float) -> Iterator[Row]:
    def summary(**options):
        return str(results.contributions("x1", **options).summary())

    summary_time, n = seconds(summary), len(results.model.endog)
    yield Row("summary()", size, summary_time, "GLM.fit", fit_time, 1)
    tracemalloc.start()
    summary()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    yield Row("summary(), peak memory", size, peak / 1e6, "design matrix", results.model.exog.nbytes / 1e6, 2, "MB")
    if n < 1_000_000:
        return
    small = model(50, 3).fit()
    allowed = summary_time + 3 * seconds(lambda: saved_plot(small))
    yield Row("plot() as PNG", size, seconds(lambda: saved_plot(results)), "summary() + 3 plots of 50 rows", allowed, 1)
    yield Row("plot() as SVG", size, saved_plot(results, "svg") / 1e6, "1 MB", 1, 1, "MB")
    groups = np.random.default_rng(0).integers(100_000, size=n)
    grouped = seconds(lambda: interval(results, by=groups))
    yield Row(f"{INTERVAL}, 100,000 groups", size, grouped, "ungrouped", interval_time, 1.5)
    yield Row("summary(), 100,000 groups", size, seconds(lambda: summary(by=groups)), "ungrouped", summary_time, 1.5)
    yield Row("summary(), 10 groups", size, seconds(lambda: summary(by=groups % 10)), "GLM.fit", fit_time, 1)
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder) / "report.html"
        yield Row("report(), 20 foci", size, seconds(lambda: unitlik.report(results, page)), "GLM.fit", fit_time)
        yield Row("report(), 20 foci", size, page.stat().st_size / 1e6, "5 MB", 5, 1, "MB")


def other_rows() -> Iterator[Row]:
    designs = [("logistic", kind) for kind in ("skewed", "correlated", "rare events", "factor")]
    for family, kind in [*designs, ("probit", "normal"), ("Poisson", "skewed"), ("gamma", "skewed")]:
        for n in (20_000, 200_000):
            results, fit_time = timed_fit(model(n, 20, family, kind).fit)
            target = 0.5 if n < 200_000 else 0.25 if family == "gamma" else 0.15
            cost = seconds(lambda results=results: interval(results), 0.3)
            yield Row(f"{INTERVAL}, {family}, {kind}", f"{n:,} × 20", cost, "GLM.fit", fit_time, target)
    for n in (20_000, 200_000):
        results, fit_time = timed_fit(model(n, 20).fit)
        for name, focus in {"a ratio": "x2 / x1", "a product": "x1 * x2", "a callable": lambda x1, x2: x2 / x1}.items():
            cost = seconds(lambda results=results, focus=focus: interval(results, focus), 0.3)
            yield Row(f"{INTERVAL} of {name}", f"{n:,} × 20", cost, "GLM.fit", fit_time)
    X = design(1_000_000, 20)
    y = X[:, 1] + np.random.default_rng(0).normal(size=len(X))
    results, fit_time = timed_fit(lambda: sm.OLS(y, X).fit())
    np.testing.assert_allclose(interval(results), results.conf_int()[1], rtol=1e-10)
    yield Row("OLS interval", "1,000,000 × 20", seconds(lambda: interval(results)), "OLS.fit", fit_time, 0.5)


def rows() -> Iterator[Row]:
    def importing(modules: str) -> float:
        return seconds(lambda: subprocess.run([sys.executable, "-c", f"import {modules}"], check=True), 3)

    yield from logistic_rows()
    yield from other_rows()
    yield Row(
        "import, with statsmodels", "", importing("statsmodels.api, unitlik"), "alone", importing("statsmodels.api")
    )
