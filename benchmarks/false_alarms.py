"""How often calibrate() raises a false alarm at the 5% level, and its power beside Cook's distance.

    nice python benchmarks/false_alarms.py [data sets under the model] [data sets with an outlier]

Cook's distance gets the best threshold it could have: the 95th percentile of its largest value in data
sets drawn from the true model, which no user knows.
"""

import sys

import numpy as np
import statsmodels.api as sm
from scipy import special

import unitlik

N_SIMS = 39  # with these, p <= 0.05 has a chance of exactly 2 in 40
FAMILIES = {"Gaussian": [0, 1, 0.5], "binomial": [0, 1.2, 1.2], "Poisson": [1, 0.4, 0.3]}
LAYOUTS = {"60 rows": (60, None), "200 rows": (200, None), "10 groups of 20": (200, np.arange(200) % 10)}


def design(n):
    """Return an intercept, the focus x and a covariate z. Row 0 is far out in x, and row 1 in z."""
    covariates = np.random.default_rng(n).normal(size=(n, 2))
    covariates[:2] = [[2.5, 0.5], [0.5, 2.5]]
    return sm.add_constant(covariates)


def draw(family, exog, planted, groups, rng):
    eta = exog @ FAMILIES[family]
    if planted == "one group's slope":
        eta = eta - (groups == 0) * exog[:, 1] * {"Gaussian": 0.8, "binomial": 2.0, "Poisson": 0.5}[family]
    row = {"outlier far out in x": [0], "outlier far out in z": [1]}.get(planted, [])
    if family == "Gaussian":
        y = rng.normal(eta)
        y[row] += 4
    elif family == "binomial":
        y = rng.binomial(1, special.expit(eta))
        y[row] = 0
    else:
        y = rng.poisson(np.exp(eta))
        y[row] += np.rint(4 * np.exp(eta[row] / 2)).astype(int)
    return y


def trial(family, layout, planted, rng):
    """Return calibrate()'s p-value and the largest Cook's distance for one data set."""
    n, groups = LAYOUTS[layout]
    exog = design(n)
    y = draw(family, exog, planted, groups, rng)
    if family == "Gaussian":
        results = sm.OLS(y, exog).fit()
    else:
        results = sm.GLM(y, exog, sm.families.Binomial() if family == "binomial" else sm.families.Poisson()).fit()
    calibration = unitlik.contributions(results, "x1", by=groups).calibrate(N_SIMS, rng, progress=False)
    assert calibration.n_failed == 0
    return calibration.pvalue, cooks_distances(family, exog, y, results).max()


def cooks_distances(family, exog, y, results):
    """Return what get_influence() does, but without failing where a fitted probability is 0 or 1."""
    mean = results.fittedvalues
    variance = {"Gaussian": np.full(len(y), results.scale), "binomial": mean * (1 - mean), "Poisson": mean}[family]
    variance = np.maximum(variance, 1e-12)
    leverage = (np.linalg.qr(exog * np.sqrt(variance[:, None]))[0] ** 2).sum(axis=1)
    return (y - mean) ** 2 / variance * leverage / (1 - leverage) ** 2 / exog.shape[1]


def trials(family, layout, planted, count):
    rng = np.random.default_rng([list(FAMILIES).index(family), list(LAYOUTS).index(layout), *map(ord, planted)])
    return np.array([trial(family, layout, planted, rng) for _ in range(count)]).T


def rates(n_null, n_planted):
    """Yield each case, and the shares of its data sets flagged by calibrate(), by Cook at 5%, and by Cook > 4/n."""
    for family in FAMILIES:
        for layout, (n, groups) in LAYOUTS.items():
            pvalues, cooks = trials(family, layout, "nothing", n_null)
            threshold = np.quantile(cooks, 0.95)
            yield (family, layout, "nothing"), (np.mean(pvalues <= 0.05), 0.05, np.mean(cooks > 4 / n))
            for planted in (
                ["outlier far out in x", "outlier far out in z"] if groups is None else ["one group's slope"]
            ):
                pvalues, cooks = trials(family, layout, planted, n_planted)
                shares = np.mean(pvalues <= 0.05), np.mean(cooks > threshold), np.mean(cooks > 4 / n)
                yield (family, layout, planted), shares


if __name__ == "__main__":
    print("family | units | planted | calibrate | Cook at 5% | Cook > 4/n")
    for case, shares in rates(*(map(int, sys.argv[1:]) if len(sys.argv) > 1 else (800, 200))):
        print(*case, *(f"{share:.1%}" for share in shares), sep=" | ", flush=True)
