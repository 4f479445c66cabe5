"""How often 95% intervals hold the truth, under Firth's penalty and after multiple imputation.

python benchmarks/firth_coverage.py [data sets] [words of the designs to run]
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import special

import unitlik

Draw = Callable[[np.random.Generator], tuple[unitlik.Contributions, float]]


def firth(size, intercept, effect, family, clusters, rng):
    design = np.c_[np.ones(size), np.arange(size) * (clusters or 4) // size % 2, rng.normal(size=size)]
    eta, options = design @ [intercept, effect, 0.5], {}
    noise = rng.normal(size=size)
    if clusters:  # a Gaussian copula leaves the marginal model as it is
        groups = np.arange(size) * clusters // size
        noise = np.sqrt(0.7) * noise + np.sqrt(0.3) * rng.normal(size=clusters)[groups]
        options = {"cov_type": "cluster", "cov_kwds": {"groups": groups}}
    y = rng.poisson(np.exp(eta)) if family is sm.families.Poisson else 1.0 * (special.ndtr(noise) < special.expit(eta))
    return sm.GLM(y, design, family()).fit(**options).contributions("x1", penalty="firth"), effect


def normal_draws(values, predictors, missing, rng):
    """Impute from the posterior predictive distribution of a linear model."""
    known, y = predictors[~missing], values[~missing]
    estimate, (squares,), *_ = np.linalg.lstsq(known, y, rcond=None)
    sigma = np.sqrt(squares / rng.chisquare(len(y) - len(estimate)))
    beta = rng.multivariate_normal(estimate, sigma**2 * np.linalg.inv(known.T @ known))
    return np.where(missing, predictors @ beta + sigma * rng.normal(size=len(values)), values)


def imputed_covariate(size, count, binary, focus, rng):
    """x is missing for about 35%, at random given the response. Both models are true, by Bayes' rule."""
    ones = np.ones(size)
    if binary:
        y = rng.binomial(1, 0.5, size) * 1.0
        x = y + rng.normal(size=size)
    else:
        x = rng.normal(size=size)
        y = x + rng.normal(size=size)
    missing = rng.random(size) < special.expit(-0.7 + 0.5 * (y - y.mean()))
    designs = (np.c_[ones, normal_draws(x, np.c_[ones, y], missing, rng)] for _ in range(count))
    fits = [(sm.Logit(y, each).fit(disp=0) if binary else sm.OLS(y, each).fit()) for each in designs]
    return unitlik.imputed(fits).contributions(focus), 1.0


def imputed_trial(size, count, focus, truth, rng):
    """40% of the effects are missing. The incremental cost is 300, and the incremental effect 1."""
    arm = np.arange(size) % 2
    cost = 1000 + 300 * arm + 200 * rng.normal(size=size)
    effect = arm + (cost - 1000 - 300 * arm) / 400 + rng.normal(size=size)
    missing, predictors = rng.random(size) < 0.4, np.c_[np.ones(size), arm, cost, arm * cost]
    tables = (
        {"arm": arm, "cost": cost, "effect": normal_draws(effect, predictors, missing, rng)} for _ in range(count)
    )
    fits = [unitlik.cost_effectiveness(pd.DataFrame(each), control=0) for each in tables]
    return unitlik.imputed(fits).contributions(focus), truth


DESIGNS: dict[str, Draw] = {
    "Firth, logistic, 30 rows, log odds ratio 2.5": partial(firth, 30, 0, 2.5, sm.families.Binomial, 0),
    "Firth, logistic, 200 rows, about 7 events": partial(firth, 200, -4, 1, sm.families.Binomial, 0),
    "Firth, Poisson, 40 rows, about 8 events": partial(firth, 40, -2.3, 1, sm.families.Poisson, 0),
    "Firth, logistic, 12 clusters of 10": partial(firth, 120, -2.5, 1.5, sm.families.Binomial, 12),
    "Imputed, linear, 25 rows, 5 imputations": partial(imputed_covariate, 25, 5, False, "x1"),
    "Imputed, linear, 200 rows, 10 imputations": partial(imputed_covariate, 200, 10, False, "x1"),
    "Imputed, logistic, 60 rows, 5 imputations": partial(imputed_covariate, 60, 5, True, "x1"),
    "Imputed, net benefit, 60 patients, 5 imputations": partial(imputed_trial, 60, 5, unitlik.nmb(500), 200),
    "Imputed, ICER, 60 patients, 5 imputations": partial(imputed_trial, 60, 5, unitlik.icer(), 300),
}


def main(count: int, words: str) -> None:
    warnings.simplefilter("ignore")
    print("| Design | Coverage |\n|---|--:|")
    for name, draw in DESIGNS.items():
        if words in name:
            found = (draw(np.random.default_rng(seed)) for seed in range(count))
            print(f"| {name} | {np.mean([c.test(truth).pvalue > 0.05 for c, truth in found]):.1%} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000, " ".join(sys.argv[2:]))
