"""Coverage of survival intervals, false alarms of their checks, and the scan along time beside R's cox.zph.

python benchmarks/survival_simulation.py [-n 1000] [design ...]
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from harness import run_r
from scipy import integrate, optimize

import unitlik

EFFECT, SCALE = 0.5, 0.7
ERRORS = {
    "weibull": lambda rng, size: np.log(rng.exponential(size=size)),
    "lognormal": lambda rng, size: rng.normal(size=size),
    "loglogistic": lambda rng, size: rng.logistic(size=size),
}


def trial(rng: np.random.Generator, size: int, end: float, error: str = "weibull", others: int = 1) -> pd.DataFrame:
    """log T = 0.5 arm + 0.5 x0 + 0.7 W, censored uniformly before `end`. Any other columns have no effect."""
    data = pd.DataFrame(rng.normal(size=(size, others))).add_prefix("x").assign(arm=np.arange(size) % 2)
    event = np.exp(EFFECT * (data.arm + data.x0) + SCALE * ERRORS[error](rng, size))
    censored = rng.uniform(0, end, size)
    return data.assign(time=np.minimum(event, censored), died=1 * (event < censored))


def formula(data: pd.DataFrame) -> str:
    return "time ~ arm + " + " + ".join(data.filter(like="x").columns)


def cox(data: pd.DataFrame, groups: object = None) -> object:
    model = smf.phreg(formula(data), data, status="died", ties="efron")
    return model.fit(groups=groups, method="bfgs" if data.groupby("arm").died.sum().min() == 0 else "newton")


def cox_covers(size: int, end: float, others: int, penalty: str | None, rng: np.random.Generator) -> bool:
    return -EFFECT / SCALE in cox(trial(rng, size, end, others=others)).contributions("arm", penalty=penalty).conf_int()


def clustered_covers(n_clusters: int, rng: np.random.Generator) -> bool:
    """Whole clusters get an arm that has no effect, and share a frailty."""
    site = np.repeat(np.arange(n_clusters), rng.integers(8, 30, n_clusters))
    event, end = rng.exponential(size=len(site)) / rng.gamma(4, 0.25, n_clusters)[site], rng.uniform(0, 3, len(site))
    columns = {"arm": site % 2, "x0": rng.normal(size=len(site)), "time": np.minimum(event, end), "died": event < end}
    return 0 in cox(pd.DataFrame(columns), site).contributions("arm").conf_int()


def parametric_covers(size: int, end: float, error: str, others: int, focus: str, rng: np.random.Generator) -> bool:
    data = trial(rng, size, end, error, others)
    truth = SCALE if focus == "scale" else EFFECT
    return truth in unitlik.survival(formula(data), data, "died", error).contributions(focus).conf_int()


def visits_cover(rng: np.random.Generator) -> bool:
    data = trial(rng, 40, 4.0)
    lower = data.time // 0.5 * 0.5
    data = data.assign(upper=(lower + 0.5).where(data.died == 1), time=lower)
    return EFFECT in unitlik.survival(formula(data), data, upper="upper").contributions("arm").conf_int()


def summary_covers(kind: str, rng: np.random.Generator) -> bool:
    data = trial(rng, 40, 4.0)

    def truth(arm: int) -> float:
        def curve(time: float) -> float:
            return np.exp(-((time / np.exp(EFFECT * (arm + data.x0.to_numpy()))) ** (1 / SCALE))).mean()

        if kind == "median":
            return optimize.brentq(lambda time: curve(time) - 0.5, 0.01, 100)
        return curve(2) if kind == "survival" else integrate.quad(curve, 0, 2)[0]

    outcomes = {"survival": unitlik.survival_at(2), "median": unitlik.median_survival()}
    focus = unitlik.difference("arm", outcome=outcomes.get(kind, unitlik.restricted_mean(2)))
    return truth(1) - truth(0) in unitlik.survival(formula(data), data, "died").contributions(focus).conf_int()


def alarm(model: str, check: str, size: int, rng: np.random.Generator) -> bool:
    data = trial(rng, size, 4.0).assign(site=rng.integers(4, size=size))
    fit = cox(data) if model == "cox" else unitlik.survival(formula(data), data, "died")
    if check == "verdict":
        return fit.contributions("x0").verdict.pvalue <= 0.05
    if check == "heterogeneity":
        return fit.contributions("arm", by="site").heterogeneity(rng=rng, progress=False).pvalue <= 0.05
    return bool(fit.contributions("arm").scan().found)


DESIGNS: dict[str, Callable[[np.random.Generator], bool]] = {
    "cox-20": partial(cox_covers, 20, 4.0, 1, None),
    "cox-rare": partial(cox_covers, 100, 0.7, 1, None),
    "cox-60x6": partial(cox_covers, 60, 4.0, 5, None),
    "cox-60x12": partial(cox_covers, 60, 4.0, 11, None),
    "cox-firth-20": partial(cox_covers, 20, 2.0, 1, "firth"),
    "cox-10-clusters": partial(clustered_covers, 10),
    **{f"{error}-20": partial(parametric_covers, 20, 4.0, error, 1, "arm") for error in ERRORS},
    "weibull-rare": partial(parametric_covers, 100, 0.7, "weibull", 1, "arm"),
    "weibull-60x6": partial(parametric_covers, 60, 4.0, "weibull", 5, "arm"),
    "weibull-scale": partial(parametric_covers, 30, 4.0, "weibull", 1, "scale"),
    "weibull-visits": visits_cover,
    **{f"difference-{kind}": partial(summary_covers, kind) for kind in ("survival", "median", "restricted")},
    **{
        f"alarm-{model}-{check}": partial(alarm, model, check, 100)
        for model in ("cox", "weibull")
        for check in ("verdict", "scan", "heterogeneity")
    },
}
# The log hazard ratio of the arm at each time.
COURSES = {
    "constant": lambda time: 0 * time - 0.4,
    "fading": lambda time: -1.2 * np.exp(-2 * time),
    "delayed": lambda time: -0.9 * (time > 0.5),
}


def beside_cox_zph(course: str, count: int) -> str:
    """Return how often each rejects proportional hazards in trials of 200."""
    rng, grid, tables, ours = np.random.default_rng(0), np.linspace(0, 3, 601), [], []
    for number in range(count):
        data = pd.DataFrame({"arm": np.arange(200) % 2, "x0": rng.normal(size=200)})
        target, end = rng.exponential(size=200) / np.exp(0.5 * data.x0), rng.uniform(0.5, 3, 200)
        treated = integrate.cumulative_trapezoid(np.exp(COURSES[course](grid)), grid, initial=0)
        event = np.where(data.arm, np.interp(target, treated, grid), target)
        data = data.assign(time=np.minimum(event, end), died=1 * (event < end))
        ours.append(cox(data).contributions("arm").scan("time").table["pvalue"].iloc[0])
        tables.append(data.assign(number=number))
    code = """library(survival)
    for (e in split(d, d$number)) cat(cox.zph(coxph(Surv(time, died) ~ arm + x0, e))$table["arm", "p"], "")"""
    pvalues = pd.DataFrame({"scan": ours, "cox.zph": run_r(code, pd.concat(tables))})
    rates = ", ".join(f"{name} {rate:.1%}" for name, rate in (pvalues < 0.05).mean().items())
    return f"{rates}; rank correlation {pvalues.corr('spearman').iloc[0, 1]:.2f}"


def rate(design: str, count: int) -> str:
    found, failed = [], 0
    for seed in range(count):
        try:
            found.append(DESIGNS[design](np.random.default_rng(seed)))
        except (ValueError, unitlik.SearchError):
            failed += 1
    return f"{np.mean(found):.1%} of {len(found)}, and {failed} failed"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", default=[*DESIGNS, *COURSES])
    parser.add_argument("-n", type=int, default=1000)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in arguments.designs:
        print(f"{name}: {(beside_cox_zph if name in COURSES else rate)(name, arguments.n)}", flush=True)
