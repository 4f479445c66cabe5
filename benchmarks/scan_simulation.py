"""How often scan() finds something, with and without a difference to find. All data are simulated.

Run it with the number of data sets, and then any words that a design's name must have.
"""

import sys
import warnings
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import special

import unitlik

FAMILIES = {"logistic": sm.families.Binomial(), "poisson": sm.families.Poisson(), "normal": sm.families.Gaussian()}
PREDICTS = {"line": lambda z: z, "curve": lambda z: z**2 / 2 + np.sin(2 * z), "step": lambda z: 1.5 * (z > 0.37)}


def columns(rng: np.random.Generator, n: int, count: int) -> pd.DataFrame:
    """Return normal, skewed, binary and factor columns, and some with missing values. The first is called z."""
    kinds = [
        lambda: rng.normal(size=n),
        lambda: rng.lognormal(size=n),
        lambda: rng.random(n) < 0.25,
        lambda: pd.Categorical(rng.choice(6, n, p=[0.3, 0.25, 0.2, 0.1, 0.1, 0.05])),
        lambda: np.where(rng.random(n) < 0.15, np.nan, rng.random(n)),
    ]
    return pd.DataFrame({f"z{place or ''}": kinds[place % 5]() for place in range(count)})


def rows(
    rng: np.random.Generator,
    family: str,
    n: int,
    count: int = 20,
    step: float = 0,
    predicts: str = "",
    confounds: bool = False,
    intercept: float = -0.5,
    exposed: float | None = 0.5,
    spread: str = "",
) -> tuple[Any, pd.DataFrame]:
    data, other = columns(rng, n, count), rng.normal(size=n)
    z = data["z"].to_numpy()
    x = rng.normal(size=n) + confounds * z
    x = x if exposed is None else 1.0 * (x > np.quantile(x, 1 - exposed))
    eta = intercept + 0.3 * other + x * (0.5 + step * (z > 0)) + (PREDICTS[predicts](z) if predicts else 0)
    noise = {"": rng.normal(size=n), "unequal": rng.normal(0, np.exp(0.7 * z)), "skewed": rng.lognormal(size=n)}[spread]
    if family == "normal":
        return sm.OLS(eta + noise, np.c_[np.ones(n), x, other]).fit(), data
    y = rng.poisson(np.exp(eta)) if family == "poisson" else rng.binomial(1, special.expit(eta))
    return sm.GLM(y, np.c_[np.ones(n), x, other], FAMILIES[family]).fit(), data


def clustered(rng: np.random.Generator, groups: int, between: bool, mixed: bool = False) -> tuple[Any, pd.DataFrame]:
    """Clusters of 15 have their own levels and slopes. Half of the columns are constant within them."""
    group = np.repeat(np.arange(groups), 15)
    x = group % 2 if between else rng.normal(size=len(group))
    y = rng.normal(rng.normal(size=groups)[group] + x * rng.normal(0.5, 0.5, groups)[group])
    data = columns(rng, groups, 10).iloc[group].reset_index(drop=True)
    data, design = data.join(columns(rng, len(group), 10), rsuffix="_row"), sm.add_constant(1.0 * x)
    if mixed:
        return sm.MixedLM(y, design, group).fit(), data
    return sm.OLS(y, design).fit(cov_type="cluster", cov_kwds={"groups": group}), data


def serial(rng: np.random.Generator, n: int) -> tuple[Any, pd.DataFrame]:
    x, noise, *others = sm.tsa.arma_generate_sample([1, -0.6], [1], (6, n), distrvs=rng.standard_normal, axis=1)
    data = pd.DataFrame({"z": np.arange(n)} | {f"z{place}": each for place, each in enumerate(others)})
    return sm.OLS(x + noise, sm.add_constant(x)).fit(cov_type="HAC", cov_kwds={"maxlags": 6}), data


ALONE = partial(rows, count=1, confounds=True)
DESIGNS = {
    "Normal, 40 rows": partial(rows, family="normal", n=40, exposed=None),
    "Normal, 200 rows": partial(rows, family="normal", n=200),
    "Normal, 200 rows, skewed errors": partial(rows, family="normal", n=200, spread="skewed"),
    "Logistic, 100 rows": partial(rows, family="logistic", n=100),
    "Logistic, 500 rows, 8% events, 15% exposed": partial(rows, family="logistic", n=500, intercept=-2.6, exposed=0.15),
    "Logistic, 2,000 rows": partial(rows, family="logistic", n=2000),
    "Poisson, 200 rows": partial(rows, family="poisson", n=200),
    "12 clusters, exposure within them": partial(clustered, groups=12, between=False),
    "30 clusters, exposure within them": partial(clustered, groups=30, between=False),
    "30 clusters, exposure between them": partial(clustered, groups=30, between=True),
    "Mixed, 30 groups, random slopes left out": partial(clustered, groups=30, between=False, mixed=True),
    "HAC, 200 periods, 5 columns": partial(serial, n=200),
    "One column sets the variance: normal, 300 rows": partial(ALONE, family="normal", n=300, spread="unequal"),
    "One confounder, curved: normal, 300 rows": partial(ALONE, family="normal", n=300, predicts="curve", exposed=None),
    "One confounder, a step: normal, 5,000 rows": partial(ALONE, family="normal", n=5000, predicts="step"),
    "One confounder: logistic, 300 rows": partial(ALONE, family="logistic", n=300, predicts="line"),
    "One confounder, curved: logistic, 20,000 rows": partial(ALONE, family="logistic", n=20_000, predicts="curve"),
    "One confounder: Poisson, 5,000 rows": partial(ALONE, family="poisson", n=5000, predicts="line", exposed=None),
    "Power: log odds ratio steps by 0.8, 2,000 rows": partial(rows, family="logistic", n=2000, step=0.8),
    "Power: log odds ratio steps by 1, 2,000 rows": partial(rows, family="logistic", n=2000, step=1),
    "Power: difference steps by 1 SD, 200 rows": partial(rows, family="normal", n=200, step=1),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| Design | Any finding | The first column leads |\n|---|--:|--:|")
    for name, design in DESIGNS.items():
        if all(word in name for word in sys.argv[2:]):
            fits = (design(np.random.default_rng(seed)) for seed in range(int(sys.argv[1])))
            found = [unitlik.contributions(fit, "x1").scan(data).found for fit, data in fits]
            shares = np.mean([(bool(each), each[:1] == ["z"]) for each in found], axis=0)
            print(f"| {name} | {shares[0]:.1%} | {shares[1]:.1%} |", flush=True)
