"""Check averaged foci of small random GLMs by brute force: python benchmarks/sweep_response.py FIRST LAST."""

import sys
import time
import warnings
from collections import Counter

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import optimize, special, stats

import unitlik

DROP = stats.chi2.ppf(0.95, 1) / 2
FOCI = {
    "difference": unitlik.difference("arm"),
    "ratio": unitlik.difference("arm", ratio=True),
    "slope": unitlik.slope("x"),
}


def check(seed: int) -> None:
    """Assert that each end of the interval is at the cut, and that no point beyond it is above the cut."""
    rng, kind, binary = np.random.default_rng(seed), list(FOCI)[seed % 3], seed % 4 > 0
    n = round(np.exp(rng.uniform(np.log(10), np.log(60))))
    d = pd.DataFrame({"arm": np.arange(n) % 2, "x": rng.normal(size=n)})
    eta = rng.normal(-1, 0.7) + 1.5 * rng.normal() * d.arm + rng.normal() * d.x
    y = d["y"] = rng.binomial(1, special.expit(eta)) if binary else rng.poisson(np.exp(eta))
    if np.ptp(y) == 0:
        return
    mean = special.expit if binary else np.exp
    # A factor that does nothing makes separation commoner, and gives it more ridges.
    d["g"], formula = np.arange(n) // 2 % 3, "y ~ arm + x" + " + C(g)" * (seed % 5 < 2)
    results = smf.glm(formula, d, family=sm.families.Binomial() if binary else sm.families.Poisson()).fit()
    X, size = results.model.exog, len(results.params)

    def loglik(b: np.ndarray) -> float:
        eta = X @ b
        return np.sum(y * eta - (np.logaddexp(0, eta) if binary else np.exp(eta)))

    def value(b: np.ndarray) -> float:
        first, second = (mean(X @ b + b[-2] * (arm - X[:, -2])) for arm in (0, 1))
        own = np.where(d.arm, second, first)
        if kind == "slope":
            return b[-1] * np.mean(own * (1 - own * binary))
        return np.log(second.mean() / first.mean()) if kind == "ratio" else np.mean(second - first)

    starts = [
        np.zeros(size),
        *(results.params.to_numpy() / each for each in (1, 3, 10)),
        *rng.normal(0, 4, (3 * size - 6, size)),
    ]
    top = -optimize.minimize(lambda b: -loglik(b), np.zeros(size), options={"gtol": 1e-9}).fun

    def drop_at(t: float) -> float:
        options = {"constraints": {"type": "eq", "fun": lambda b: value(b) - t}, "tol": 1e-11}
        found = [optimize.minimize(lambda b: -loglik(b), start, method="SLSQP", **options).x for start in starts]
        return min((top - loglik(b) for b in found if abs(value(b) - t) < 1e-8), default=np.inf)

    if kind == "slope" and binary and np.isinf(results.contributions("x").estimate):
        with np.testing.assert_raises_regex(ValueError, "has no estimate"):
            results.contributions(FOCI[kind])
        return
    c = results.contributions(FOCI[kind], method="profile")
    if seed % 2:  # the unit table searches further out, which must not change the interval
        c.summary()
    interval = c.conf_int(rule="chi2")
    assert interval[0] <= c.estimate <= interval[1], f"{c.estimate} is outside {interval}"
    for side, end, reason in zip((-1, 1), interval, interval.reasons, strict=True):
        t = np.log(end) if kind == "ratio" else end
        if reason == "crossed":
            b = results.contributions(FOCI[kind], method="profile", grid=[end, end]).path.iloc[0].to_numpy()
            assert abs(value(b) - t) + abs(top - loglik(b) - DROP) < 1e-5, f"{end} of {interval} is not at the cut"
            assert drop_at(t) > DROP - 1e-5, f"a ridge is higher at {end} of {interval}"
        elif reason == "boundary":
            assert drop_at(t + side * 1e-3) > DROP, f"{end} of {interval} is no boundary"


def main(first: int, last: int) -> int:
    outcomes: Counter[str] = Counter()
    warnings.simplefilter("ignore")
    for seed in range(first, last):
        started = time.process_time()
        try:
            check(seed)
            outcomes["right"] += 1
        except Exception as error:
            outcomes["search failed" if isinstance(error, unitlik.SearchError) else "wrong"] += 1
            print(seed, list(FOCI)[seed % 3], repr(error)[:150])
        if (spent := time.process_time() - started) > 5:
            print(seed, f"took {spent:.0f} s", flush=True)
    print(dict(outcomes))
    return int(outcomes["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
