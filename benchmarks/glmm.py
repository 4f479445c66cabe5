"""`unitlik.glmm` beside glmmTMB and lme4, in CPU seconds. Both of those use Laplace's approximation."""

import time
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import statsmodels.api as sm
from harness import Row, r_has, run_r
from scipy.special import expit

import unitlik

FORMULA = "y ~ arm + age + dose + score"
FAMILIES = {"binomial": sm.families.Binomial, "poisson": sm.families.Poisson, "nbinom2": sm.families.NegativeBinomial}
# Each prints the seconds of a fit and of a profile interval, after a small fit that loads its code, and the interval.
R_CODE = """
cpu <- function(call) sum(system.time(call)[1:2])
fit <- function(d) {fit}({formula} + ({effects} | g), d, family = {family})
invisible(fit(d[d$g < 10, ]))
cat(cpu(f <- fit(d)), cpu(ends <- suppressMessages(confint(f, parm = "arm", method = "profile"))), ends[1:2])
"""
PEERS = {"glmmTMB": "glmmTMB", "lme4": "glmer"}


def table(groups: int, family: str, slope_spread: float) -> pd.DataFrame:
    rng = np.random.default_rng(groups)
    g = np.repeat(np.arange(groups), 20)
    age, dose = rng.normal(size=len(g)), rng.gamma(2, 0.5, len(g))
    data = pd.DataFrame({"g": g, "arm": rng.integers(2, size=len(g)), "age": age, "dose": dose})
    data["score"] = 0.5 * age + rng.normal(size=len(g))
    intercepts, slopes = rng.normal(0, (1.0, slope_spread), (groups, 2))[g].T
    eta = -0.7 + 0.5 * data.arm + (0.3 + slopes) * age + 0.2 * dose - 0.2 * data.score + intercepts
    if family == "binomial":
        return data.assign(y=rng.binomial(1, expit(eta)))
    return data.assign(y=rng.poisson(np.exp(eta) * (rng.gamma(2, 0.5, len(g)) if family == "nbinom2" else 1)))


def cpu_seconds(call: Callable[[], object]) -> float:
    """Time one call as R's is timed, after one that loads the code."""
    call()
    start = time.process_time()
    call()
    return time.process_time() - start


def compare(groups: int, family: str, slopes: bool, peers: list[str], targets: tuple = (None, None)) -> Iterator[Row]:
    data, effects = table(groups, family, 0.5 * slopes), "1 + age" if slopes else "1"

    def fit() -> unitlik.GLMMFit:
        return unitlik.glmm(FORMULA, data, effects, groups="g", family=FAMILIES[family])

    ours = cpu_seconds(fit), cpu_seconds(lambda: fit().contributions("arm").conf_int())
    ends, theirs = fit().contributions("arm").conf_int(rule="chi2"), {}
    for peer in filter(r_has, peers):
        code = R_CODE.format(fit=PEERS[peer], formula=FORMULA, effects=effects, family=family)
        fitting, profiling, *interval = run_r(f"library({peer})\n{code}", data)
        np.testing.assert_allclose(interval, tuple(ends), atol=0.02 * np.ptp(interval))
        theirs[peer] = fitting, fitting + profiling
    title, size = f"{family}, random {'slopes' if slopes else 'intercepts'}", f"{groups:,} groups of 20"
    for place, call in enumerate(("the fit", "the fit and an interval")):
        for rank, peer in enumerate(sorted(theirs, key=lambda peer: theirs[peer][place])):
            yield Row(
                f"{title}: {call}", size, ours[place], peer, theirs[peer][place], None if rank else targets[place]
            )


def rows() -> Iterator[Row]:
    yield from compare(50, "binomial", False, list(PEERS), (None, 1 / 10))
    yield from compare(1000, "binomial", False, list(PEERS), (1 / 5, 1 / 20))
    yield from compare(50, "binomial", True, ["glmmTMB"])
    yield from compare(50, "poisson", False, ["glmmTMB"])
    yield from compare(50, "nbinom2", False, ["glmmTMB"])
