"""How often heterogeneity() rejects at 5%, and its intervals cover, when simulated groups share their effect."""

import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import special

import unitlik

N_DATA_SETS = 500


def poisson(params: Any, data: Any) -> Any:
    eta = params["intercept"] + params["x1"] * data["x"]
    return data["y"] * eta - np.exp(eta)


def draw(rng: np.random.Generator, kind: str, groups: int, size: int, continuous: bool = False) -> tuple[Any, Any]:
    """Return a fit with no term for the groups, which differ in their baselines, and each row's group."""
    n, group = groups * size, np.repeat(np.arange(groups), size)
    x = rng.normal(size=n) if continuous else np.arange(n) % 2
    eta, design = rng.normal(0, 0.5, groups)[group] + 0.5 * x, sm.add_constant(x)
    if kind == "logistic":
        return sm.GLM(rng.binomial(1, special.expit(eta - 0.5)), design, sm.families.Binomial()).fit(), group
    if kind == "trial":
        data = {"arm": x, "cost": rng.normal(1000 + 200 * x, 300), "effect": rng.binomial(1, special.expit(eta - 0.5))}
        return unitlik.cost_effectiveness(pd.DataFrame(data), control=0), group
    if kind == "quasi":
        return sm.GLM(rng.negative_binomial(np.exp(1 + eta) / 2, 1 / 3), design, sm.families.Poisson()).fit(
            scale="X2"
        ), group
    if kind == "own":
        data = {"x": x, "y": rng.poisson(np.exp(eta + np.linspace(1, 3, groups)[group]))}
        return unitlik.fit(poisson, data, {"intercept": 0, "x1": 0}), group
    if kind == "robust":
        return sm.OLS(rng.normal(eta, np.abs(x) * np.where(group < 2, 3, 1)), design).fit(cov_type="HC0"), group
    cluster = np.arange(n) // 10
    y = rng.normal(eta + x * rng.normal(0, 0.5, n // 10)[cluster])
    return sm.OLS(y, design).fit(cov_type="cluster", cov_kwds={"groups": cluster}), group


def unequal_clusters(rng: np.random.Generator, kind: str, clusters: int) -> tuple[Any, Any]:
    """Return the same for two groups that each have rows in all the clusters, whose sizes are lognormal."""
    cluster = np.repeat(np.arange(clusters), 4 + rng.lognormal(2.2, 0.8, clusters).astype(int))
    group, shared = np.arange(len(cluster)) % 2, rng.normal(0, 0.35, clusters)[cluster]
    if kind == "cluster trial":
        arm = cluster % 2
        data = {"arm": arm, "cost": rng.normal(10 + 0.5 * arm + shared), "effect": rng.normal(arm), "site": cluster}
        return unitlik.cost_effectiveness(pd.DataFrame(data), control=0, cluster="site"), group
    x = rng.normal(size=len(cluster))
    model = sm.OLS(rng.normal((0.5 + shared) * x), sm.add_constant(x))
    return model.fit(cov_type="cluster", cov_kwds={"groups": cluster}), group


FOCI = {"trial": unitlik.incremental_effect(), "cluster trial": unitlik.incremental_cost()}
DESIGNS = {
    "Logistic, 8 groups of 20, two arms": partial(draw, kind="logistic", groups=8, size=20),
    "Logistic, 6 groups of 12, a slope": partial(draw, kind="logistic", groups=6, size=12, continuous=True),
    "A trial's binary effect, 6 groups of 12": partial(draw, kind="trial", groups=6, size=12),
    "Quasi-Poisson, 6 groups of 12": partial(draw, kind="quasi", groups=6, size=12),
    "Your own Poisson likelihood, 4 groups of 8": partial(draw, kind="own", groups=4, size=8, continuous=True),
    "HC0, 10 groups of 30, unequal variances": partial(draw, kind="robust", groups=10, size=30, continuous=True),
    "3 groups of 6 clusters, random slopes": partial(draw, kind="clustered", groups=3, size=60, continuous=True),
    "2 groups across 8 unequal clusters": partial(unequal_clusters, kind="clustered", clusters=8),
    "A trial's cost, 2 groups across 10 unequal clusters": partial(unequal_clusters, kind="cluster trial", clusters=10),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| Design | `pvalue` | Uncorrected | Groups covered | `SearchError` |\n|---|---|---|---|---|")
    for name, design in DESIGNS.items():
        kind, tests, covered = design.keywords["kind"], [], []
        for seed in range(N_DATA_SETS):
            fit, group = design(np.random.default_rng(seed))
            with suppress(unitlik.SearchError):
                tests.append(fit.contributions(FOCI.get(kind, "x1"), by=group).heterogeneity())
                if kind != "trial":  # whose risk difference depends on the group's baseline
                    covered += list(tests[-1].groups.dropna().eval("lower <= 0.5 <= upper"))
        rejected = np.mean([(each.pvalue < 0.05, each.large_sample_pvalue < 0.05) for each in tests], axis=0)
        cells = *(f"{each:.1%}" for each in rejected), f"{np.mean(covered):.1%}" if covered else ""
        print(f"| {name} | {' | '.join(cells)} | {N_DATA_SETS - len(tests)} |", flush=True)
