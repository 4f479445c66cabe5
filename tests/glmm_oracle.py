"""A generalised linear mixed model by brute force: scipy's densities, summed over one even grid of the effects."""

import numpy as np
import pandas as pd
from scipy import special, stats

RISKS = {"logit": special.expit, "probit": special.ndtr, "cloglog": lambda eta: -np.expm1(-np.exp(eta))}


def simulated(family, groups, size, spreads=(0.8,), seed=0, baseline=-0.3):
    """Rows in a random order. `x` and `z` vary within a group, and `arm` between groups."""
    rng = np.random.default_rng(seed)
    g = rng.permutation(np.repeat(np.arange(groups), size))
    data = pd.DataFrame({"g": g, "x": rng.normal(size=len(g)), "z": rng.normal(size=len(g)), "arm": g % 2})
    effects = rng.normal(0, spreads, (groups, len(spreads)))[g]
    eta = baseline + 0.5 * data.x + (effects * random_design(data, len(spreads))).sum(axis=1)
    if family in RISKS:
        return data.assign(y=rng.binomial(1, RISKS[family](eta)))
    return data.assign(y=rng.poisson(np.exp(eta) * (rng.gamma(2, 0.5, len(g)) if family == "nb" else 1)))


def random_design(data, size):
    return np.c_[np.ones(len(data)), data.x, data.z][:, :size]


def terms(theta, data, family, spacing=0.1):
    """Each group's log-likelihood in y ~ x. `theta` has the coefficients, any alpha, and the lower triangle of G."""
    entries = np.asarray(theta[2 + (family == "nb") :])
    size = {1: 1, 3: 2, 6: 3}[len(entries)]
    covariance = np.zeros((size, size))
    covariance[np.tril_indices(size)] = entries
    variances, axes = np.linalg.eigh(covariance)
    grid = np.reshape(np.meshgrid(*[np.arange(-7, 7.01, spacing)] * size), (size, -1))
    grid = grid[:, np.linalg.norm(grid, axis=0) < 7.01]
    eta = (theta[0] + theta[1] * data.x.to_numpy())[:, None]
    eta, y = eta + random_design(data, size) @ (axes * np.sqrt(variances.clip(0))) @ grid, data.y.to_numpy()[:, None]
    with np.errstate(all="ignore"):
        if family in RISKS:
            rows = np.log(np.where(y == 1, RISKS[family](eta), 1 - RISKS[family](eta)))
        elif family == "poisson":
            rows = stats.poisson.logpmf(y, np.exp(eta))
        else:
            rows = stats.nbinom.logpmf(y, 1 / theta[2], 1 / (1 + theta[2] * np.exp(eta)))
    prior = special.log_softmax(-(grid**2).sum(axis=0) / 2)
    return np.array([special.logsumexp(rows[data.g == each].sum(axis=0) + prior) for each in np.unique(data.g)])


def slopes(function, theta, directions, step=1e-4):
    return np.array([function(theta + step * each) - function(theta - step * each) for each in directions]) / (2 * step)
