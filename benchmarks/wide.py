"""Regressions with hundreds of dummies, beside their own formula fits. All data are simulated."""

import tracemalloc
from collections.abc import Iterator

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from harness import Row, seconds
from regression import model, timed_fit
from scipy import special

import unitlik

COVARIATES = [f"x{number}" for number in range(1, 9)]
FAMILIES = {"event": sm.families.Binomial(), "count": sm.families.Poisson()}


def panel(levels: int, each: int) -> pd.DataFrame:
    rng, size = np.random.default_rng([levels, each]), levels * each
    data = pd.DataFrame(rng.normal(size=(size, len(COVARIATES))), columns=COVARIATES)
    data["site"], data["year"] = rng.permutation(size) % levels, rng.integers(12, size=size)
    eta = 0.3 * data.x1 - 0.2 * data.x2 + rng.normal(0, 0.5, levels)[data.site]
    events = (rng.random(size) < special.expit(eta)).astype(int)
    return data.assign(y=eta + rng.normal(size=size), event=events, count=rng.poisson(np.exp(eta)))


def fitted(response: str, levels: int, each: int, factors: str = "C(site)"):
    """Return the fit, its time, and its size in words."""
    data, formula = panel(levels, each), f"{response} ~ {' + '.join(COVARIATES)} + {factors}"
    if response == "y":
        found = timed_fit(lambda: smf.ols(formula, data).fit())
    else:
        found = timed_fit(lambda: smf.glm(formula, data, family=FAMILIES[response]).fit())
    return *found, f"{levels:,} levels of {each} rows"


def least_squares_rows() -> Iterator[Row]:
    for name, levels, factors in [
        ("", 900, "C(site)"),
        ("", 1500, "C(site)"),
        (", sum coding and a second factor", 900, "C(site, Sum) + C(year)"),
    ]:
        results, fit_time, size = fitted("y", levels, 5, factors)
        np.testing.assert_allclose(results.contributions("x1").conf_int(), results.conf_int().loc["x1"], rtol=1e-7)
        cost = seconds(lambda results=results: results.contributions("x1").summary(), 2)
        yield Row(f"OLS summary(){name}", size, cost, "the fit", fit_time, 0.5)


def glm_rows() -> Iterator[Row]:
    # With 10 rows to a level some levels have no events, and the fit takes 23 iterations. With 30 it takes 5.
    for name, response, each in [("Logit", "event", 10), ("Logit", "event", 30), ("Poisson", "count", 10)]:
        results, fit_time, size = fitted(response, 600, each)
        for call, focus, target in [("interval", "x1", 0.1), ("slope() interval", unitlik.slope("x1"), 0.5)]:
            cost = seconds(lambda results=results, focus=focus: results.contributions(focus).conf_int())
            yield Row(f"{name} {call}", size, cost, "the fit", fit_time, target)
        cost = seconds(lambda results=results: results.contributions("x1").summary())
        yield Row(f"{name} summary()", size, cost, "the fit", fit_time)


def calibration_rows() -> Iterator[Row]:
    results, fit_time, size = fitted("event", 200, 5)
    for method in ("conditional", "profile"):
        c = results.contributions("x1", method=method)
        cost = seconds(lambda c=c: c.calibrate(199, rng=0, progress=False))
        yield Row(f"Logit calibrate(199), {method}", size, cost, "the fit", fit_time, 60)


def memory_rows() -> Iterator[Row]:
    arrays = model(300_000, 20, "Poisson")
    data = pd.DataFrame(arrays.exog).add_prefix("x").assign(y=arrays.endog)
    formula = smf.glm("y ~ " + " + ".join(data.columns[1:-1]), data, family=arrays.family)
    frame = sm.GLM(data["y"], sm.add_constant(data.iloc[:, 1:-1]), arrays.family)
    for name, each in (("a formula", formula), ("a frame", frame), ("arrays", arrays)):
        results = each.fit()
        tracemalloc.start()
        results.contributions("x1").summary()
        peak, design = tracemalloc.get_traced_memory()[1] / 1e6, each.exog.nbytes / 1e6
        tracemalloc.stop()
        yield Row(
            f"Poisson summary() from {name}, peak memory", "300,000 × 20", peak, "design matrix", design, 1.5, "MB"
        )


def rows() -> Iterator[Row]:
    yield from least_squares_rows()
    yield from glm_rows()
    yield from calibration_rows()
    yield from memory_rows()
