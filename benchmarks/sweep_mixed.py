"""Small random mixed models, many of them singular, against a dense likelihood climbed from several starts.

Run as ``python benchmarks/sweep_mixed.py [cases]``. It prints each disagreement, and then a count.
"""

import sys
import warnings

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from scipy import linalg, optimize, stats

import unitlik

DROP = stats.chi2.ppf(0.95, 1) / 2


def dense(data: pd.DataFrame, size: int, focus: str | None = None, value: float = 0.0, spreads=(0.2, 1, 3)) -> float:
    """Return the highest log-likelihood with the first `size` random effects, and one focus held at a value."""
    design = np.c_[np.ones(len(data)), data.x, data.z]
    same, rng = np.equal.outer(data.g.to_numpy(), data.g.to_numpy()), np.random.default_rng(0)
    columns = np.c_[design[:, :1], data.y - value * data.x] if focus == "x" else np.c_[design[:, :2], data.y]
    triangle = np.tril_indices(size)

    def depth(u: np.ndarray) -> float:
        factor = np.zeros((size, size))
        factor[triangle] = u[1:]
        if focus == "g Var":
            factor[0, 0] = np.sqrt(value)
        random = design[:, :size] @ factor
        root = np.linalg.cholesky((1e-9 + u[0] ** 2) * np.eye(len(data)) + same * (random @ random.T))
        white = linalg.solve_triangular(root, columns, lower=True, check_finite=False)
        return np.log(root.diagonal()).sum() + np.linalg.qr(white, mode="r")[-1, -1] ** 2 / 2

    starts = [np.r_[1, spread * rng.normal(size=len(triangle[0]))] for spread in spreads]
    return -min(optimize.minimize(depth, start).fun for start in starts)


def disagreements(seed: int) -> tuple[list[str], bool]:
    """Return what is wrong with one case's intervals, and whether its covariance is singular."""
    rng, size = np.random.default_rng(seed), 1 + seed % 3
    groups = rng.integers(4, 15)
    g = np.repeat(np.arange(groups), np.r_[6, 6, rng.integers(1, 7, groups - 2)])
    x, z = rng.normal(size=(2, len(g))) + rng.choice([0, 2]) * rng.normal(size=(2, groups))[:, g]
    effects = (rng.normal(size=(groups, 2)) * rng.choice([0, 0.5, 2], 2))[g]
    y = x + effects[:, 0] + (size > 1) * effects[:, 1] * x + rng.normal(size=len(g))
    data = pd.DataFrame({"g": g, "x": x, "z": z, "y": y})
    try:
        fit = smf.mixedlm("y ~ x", data, groups="g", re_formula=["1", "~x", "~x + z"][size - 1]).fit(maxiter=20)
    except np.linalg.LinAlgError:
        return [], False
    top, wrong = dense(data, size), []
    for focus in ("x", "g Var"):
        interval = fit.contributions(focus, method="profile").conf_int(rule="chi2")
        for end, reason in zip(interval, interval.reasons, strict=True):
            drop = top - dense(data, size, focus, end)
            if drop > DROP + 1e-4:
                drop = top - dense(data, size, focus, end, np.geomspace(0.1, 20, 20))
            if drop > DROP + 1e-4 or (reason == "crossed" and drop < DROP - 1e-4):
                wrong.append(f"seed {seed}: {focus} = {end:.6g} is {drop:.5f} below the top")
    return wrong, "boundary" in str(unitlik.Fit(unitlik.api.source_of(fit)).summary())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    cases, failed, singular = int(sys.argv[1]) if len(sys.argv) > 1 else 60, 0, 0
    for seed in range(cases):
        try:
            wrong, on_boundary = disagreements(seed)
        except unitlik.SearchError as error:
            wrong, on_boundary = [f"seed {seed}: {error}"], False
        failed, singular = failed + bool(wrong), singular + on_boundary
        for line in wrong:
            print(line, flush=True)
    print(f"{cases - failed} of {cases} cases agree; {singular} are singular")
