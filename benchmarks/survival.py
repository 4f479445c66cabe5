"""Cox and parametric survival models beside R's survival package, on simulated trials."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from harness import Row, r_has, run_r, seconds

import unitlik


def simulated(size: int, width: int, rng: np.random.Generator) -> tuple[pd.DataFrame, str]:
    """Times in whole days, with about 40% censored."""
    data = pd.DataFrame(rng.normal(size=(size, width)), columns=[f"x{k}" for k in range(width)])
    event = 1000 * rng.weibull(1.3, size) / np.exp(data.to_numpy() @ np.linspace(0.3, -0.3, width))
    end = rng.uniform(0, 2500, size)
    return data.assign(time=np.ceil(np.minimum(event, end)), died=1.0 * (event < end)), " + ".join(data.columns)


def cox_rows(size: int, width: int, has_targets: bool) -> Iterator[Row]:
    data, terms = simulated(size, width, np.random.default_rng(size))
    fit, label = smf.phreg(f"time ~ {terms}", data, status="died", ties="efron").fit(), f"{size:,} × {width}"
    estimate, fitting, residuals = run_r(
        f"""library(survival); fit <- function() coxph(Surv(time, died) ~ {terms}, d); f <- fit()
        cat(coef(f)[1], seconds(fit), seconds(function() residuals(f, "dfbeta")))""",
        data,
    )
    np.testing.assert_allclose(fit.contributions("x0").estimate, estimate, rtol=1e-6)
    cost = seconds(lambda: fit.contributions("x0").conf_int())
    yield Row("Cox: one interval", label, cost, "R's `coxph`", fitting, 0.5 if has_targets else None)
    cost = seconds(lambda: fit.contributions("x0").summary())
    yield Row("Cox: `summary()`", label, cost, "`coxph` and dfbeta", fitting + residuals, 0.05 if has_targets else None)
    yield Row("Cox: `table`", label, seconds(lambda: unitlik.table(fit)), "R's `coxph`", fitting)


def weibull_rows(size: int, width: int) -> Iterator[Row]:
    data, terms = simulated(size, width, np.random.default_rng(size))
    estimate, fitting, profiling = run_r(
        f"""library(survival); fit <- function() survreg(Surv(time, died) ~ {terms}, d); f <- fit()
        b <- coef(f)[2]; reach <- 4 * sqrt(vcov(f)[2, 2])
        drop <- function(t) f$loglik[2] - 1.920729 -
          survreg(Surv(time, died) ~ {terms} - x0 + offset(t * x0), d, init = coef(f)[-2])$loglik[2]
        ends <- function() for (s in c(-1, 1)) uniroot(drop, b + c(0, s * reach), tol = 1e-5 * reach)
        cat(b, seconds(fit), seconds(ends))""",
        data,
    )

    def fit() -> unitlik.Fit:
        return unitlik.survival(f"time ~ {terms}", data, status="died")

    np.testing.assert_allclose(fit().params["x0"], estimate, rtol=1e-6)
    label, cost = f"{size:,} × {width}", seconds(lambda: fit().contributions("x0").conf_int())
    yield Row("Weibull: the fit", label, seconds(fit), "R's `survreg`", fitting)
    yield Row("Weibull: the fit and one interval", label, cost, "`survreg`, profiled by offsets", fitting + profiling)


def rows() -> Iterator[Row]:
    if r_has("survival"):
        for size, width in ((300, 5), (50_000, 10)):
            yield from cox_rows(size, width, size == 50_000)
            yield from weibull_rows(size, width)
