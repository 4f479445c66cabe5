"""Run emcee on a logistic model with 12 parameters, and write its quantiles to tests/data/sampler.json.

The data are simulated: few, skewed and correlated, so that the posterior is far from normal.
"""

import json
from pathlib import Path

import emcee
import numpy as np
from scipy import special

WALKERS, STEPS, BURN_IN, THIN = 400, 16_000, 1_000, 10
PRIOR_SD = 2.5
SHARES = [0.025, 0.25, 0.5, 0.75, 0.975]


def main() -> None:
    rng = np.random.default_rng(12)
    x = rng.normal(size=(80, 11)) + 0.6 * rng.normal(size=(80, 1))
    x[:, 1], x[:, 2] = np.exp(x[:, 1]) / 2, x[:, 2] > 0.8
    design = np.c_[np.ones(80), x].round(2)
    y = (rng.random(80) < special.expit(design @ np.r_[-1, 0.9, 0.5, 1, rng.normal(0, 0.4, 8)])).astype(int)
    signed = design * (1 - 2 * y)[:, None]

    def log_posterior(beta: np.ndarray) -> np.ndarray:
        return -np.log1p(np.exp(beta @ signed.T)).sum(axis=1) - (beta**2).sum(axis=1) / (2 * PRIOR_SD**2)

    sampler = emcee.EnsembleSampler(WALKERS, 12, log_posterior, vectorize=True)
    start = emcee.State(rng.normal(0, 0.3, (WALKERS, 12)), random_state=np.random.RandomState(12).get_state())
    sampler.run_mcmc(start, STEPS // THIN, thin_by=THIN)
    chain = sampler.get_chain(discard=BURN_IN // THIN)
    foci = {"x1": chain[..., 1], "x2": chain[..., 2], "x3": chain[..., 3], "x1 + x3": chain[..., 1] + chain[..., 3]}
    foci["x2 / x1"] = chain[..., 2] / chain[..., 1]
    result = {
        "source": f"emcee {emcee.__version__}, {WALKERS} walkers of {STEPS} steps; benchmarks/sampler_reference.py",
        "design": design.tolist(),
        "y": y.tolist(),
        "prior_sd": PRIOR_SD,
        "shares": SHARES,
        "foci": {
            name: {
                "quantiles": np.quantile(draws, SHARES).round(5).tolist(),
                # From the spread between ten stretches of the run.
                "errors": (np.quantile(draws.reshape(10, -1), SHARES, axis=1).std(axis=1, ddof=1) / 10**0.5)
                .round(5)
                .tolist(),
            }
            for name, draws in foci.items()
        },
    }
    (Path(__file__).parents[1] / "tests" / "data" / "sampler.json").write_text(json.dumps(result) + "\n")


if __name__ == "__main__":
    main()
