"""`table` and `anova`, beside the fit and beside R's confint and drop1. All data are simulated."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from harness import Row, r_has, run_r, seconds
from regression import model, timed_fit

import unitlik

IN_R = """
f <- glm(y ~ ., binomial, d)
cat(seconds(function() ends <<- suppressMessages(confint(f))), t(ends))
"""


def rows() -> Iterator[Row]:
    for n, p, of_fit, of_r in ((300, 6, None, 0.2), (150_000, 16, 0.5, 0.01)):
        logistic, size = model(n, p), f"{n:,} × {p}"
        results, fit = timed_fit(logistic.fit)
        cost = seconds(lambda results=results: unitlik.table(results), 2)
        yield Row("`table`", size, cost, "`GLM.fit`", fit, of_fit)
        if r_has("MASS"):
            in_r, *ends = run_r(IN_R, pd.DataFrame(logistic.exog[:, 1:]).add_prefix("x").assign(y=logistic.endog))
            ours = unitlik.table(results)[["lower", "upper"]].to_numpy()
            assert np.abs(ours.ravel() - ends).max() < 1e-3 * np.ptp(ours, axis=1).max()
            yield Row("`table`", size, cost, "R's `confint`", in_r, of_r)
        yield Row("`anova`", size, seconds(lambda results=results: unitlik.anova(results)), "`GLM.fit`", fit)
