"""Meta-analysis: beside metafor on the BCG trials, and against itself with ten times the studies."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from harness import Row, r_has, run_r, seconds
from scipy import special, stats

from unitlik import meta

METAFOR = """
suppressMessages(library(metafor))
fit <- NULL
time <- seconds(function() fit <<- suppressWarnings(rma.glmm(
  measure = "OR", ai = treated_events, n1i = treated_total, ci = control_events, n2i = control_total, data = d, {})))
cat(time, fit$beta, sqrt(fit$tau2))
"""


def tables(m: int, seed: int = 0) -> pd.DataFrame:
    """Trials of very unequal size, many with an empty cell."""
    rng = np.random.default_rng(seed)
    totals = np.rint(rng.lognormal(4.5, 1, m) * rng.uniform(0.6, 1.4, (2, m))).astype(int) + 5
    logits = rng.normal(-3, 1, m) + np.outer([1, 0], rng.normal(-0.5, 0.5, m))
    events = rng.binomial(totals, special.expit(logits))
    columns = {"treated_events": events[0], "treated_total": totals[0], "control_events": events[1]}
    return pd.DataFrame({**columns, "control_total": totals[1], "dose": rng.normal(size=m)})


def estimates(m: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    se = rng.lognormal(-1.3, 0.6, m)
    return pd.DataFrame({"estimate": rng.normal(0.3, np.hypot(se, 0.3)), "se": se})


def reports(m: int, seed: int = 0, tau: float = 0.5, sizes: tuple[int, int] = (12, 120)) -> pd.DataFrame:
    """Two-arm studies of a normal outcome, whose mean difference is 1, that report in four ways."""
    rng, rows = np.random.default_rng(seed), []
    ways = [("mean", "sd"), ("min", "median", "max"), ("q1", "median", "q3"), ("min", "mean", "max")]
    for study in range(m):
        level, sigma = rng.normal(20, 3), rng.uniform(1.5, 4)
        for arm, shift in (("control", 0), ("treated", rng.normal(1, tau))):
            y = rng.normal(level + shift, sigma, rng.integers(*sizes))
            values = dict(zip(("min", "q1", "median", "q3", "max"), np.quantile(y, np.linspace(0, 1, 5)), strict=True))
            values |= {"mean": y.mean(), "sd": y.std(ddof=1)}
            rows.append({"study": study, "arm": arm, "n": len(y), **{name: values[name] for name in ways[study % 4]}})
    return pd.DataFrame(rows)


def interval(fit: Callable[..., Any], data: pd.DataFrame, prior: Any = None, **options: Any) -> Any:
    return fit(data, **options).contributions(prior=prior).conf_int()


def beside_metafor() -> Iterator[Row]:
    cases = json.loads((Path(__file__).parents[1] / "tests" / "data" / "meta.json").read_text("utf-8"))
    bcg = next(pd.DataFrame(case["data"]) for case in cases if case["name"] == "bcg_random_conditional")
    for name, arguments, conditional, target in (
        ("UM.FS", 'model = "UM.FS", coding = 1', False, 1 / 2),
        ("CM.EL", 'model = "CM.EL"', True, 1 / 20),
    ):
        cost, *theirs = run_r(METAFOR.replace("{}", arguments), bcg.drop(columns="study"))
        options = {"effects": "random", "conditional": conditional}
        np.testing.assert_allclose(meta.two_by_two(bcg, **options).params, theirs, atol=1e-3)
        ours = seconds(partial(interval, meta.two_by_two, bcg, **options))
        yield Row(
            f"meta.two_by_two, random, {conditional=}, with interval", "BCG", ours, f"metafor {name} fit", cost, target
        )


def risk_difference() -> Row:
    """The 18 catheter trials of Niel-Weise and others (2007). One has no events, which puts a corner in its curve."""
    cells = [[0, 1, 2, 0, 5, 1, 1, 1, 1, 1, 0, 0, 3, 6, 0, 0, 1, 4]]
    cells += [[116, 44, 208, 130, 151, 98, 174, 74, 97, 113, 66, 70, 188, 187, 118, 252, 345, 64]]
    cells += [[3, 3, 9, 7, 6, 4, 3, 2, 19, 2, 7, 1, 5, 11, 0, 1, 3, 1]]
    cells += [[117, 35, 195, 136, 157, 139, 177, 39, 103, 122, 64, 58, 175, 180, 105, 262, 362, 69]]
    data = dict(zip(["treated_events", "treated_total", "control_events", "control_total"], cells, strict=True))

    def summary(measure: str) -> str:
        return str(meta.two_by_two(data, effects="random", measure=measure).contributions().summary())

    odds, difference = (seconds(partial(summary, measure)) for measure in ("odds_ratio", "risk_difference"))
    return Row("meta.two_by_two, random risk difference, with summary", "18 studies", difference, "odds ratio", odds, 5)


def rows() -> Iterator[Row]:
    if all(map(r_has, ("metafor", "lme4", "numDeriv", "BiasedUrn"))):
        yield from beside_metafor()
    yield risk_difference()
    risks = dict.fromkeys(["control_risk", "treated_risk"], stats.beta(0.5, 0.5))
    treated = {"events": "treated_events", "total": "treated_total"}
    calls: list[tuple[str, Any, Any, int, dict[str, Any]]] = [
        ("estimates, random", meta.estimates, estimates, 100, {}),
        ("proportions, random", meta.proportions, tables, 100, treated),
        ("two_by_two, random", meta.two_by_two, tables, 100, {}),
        ("two_by_two, random, unconditional", meta.two_by_two, tables, 100, {"conditional": False}),
        ("two_by_two, moderator", meta.two_by_two, tables, 100, {"effects": "common", "moderators": "dose"}),
        ("two_by_two, risk ratio, random", meta.two_by_two, tables, 100, {"measure": "risk_ratio"}),
        ("two_by_two, risk difference", meta.two_by_two, tables, 100, {"effects": "common", "measure": "rd"}),
        ("two_by_two, priors on the risks", meta.two_by_two, tables, 100, {"effects": "common", "prior": risks}),
        ("summaries, common", meta.summaries, reports, 20, {"effects": "common"}),
        ("summaries, random", meta.summaries, reports, 12, {}),
        ("summaries, Monte Carlo", meta.summaries, reports, 2, {"effects": "common", "monte_carlo": True}),
    ]
    for name, fit, make, m, options in calls:
        options = {"effects": "random", **options}
        small, large = (seconds(partial(interval, fit, make(size), **options), 0.3) for size in (m, 10 * m))
        yield Row(f"meta.{name}, with interval", f"{10 * m:,} studies", large, f"{m} studies", small, 15)
