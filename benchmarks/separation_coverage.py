"""How often a 95% interval for a standardised risk difference holds the truth, with and without complete separation.

python benchmarks/separation_coverage.py [data sets]
"""

import sys
import warnings

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import special

import unitlik


def outcome(size: int, slope: float, seed: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=size), "z": rng.normal(size=size), "arm": np.arange(size) % 2})
    untreated = slope * data.x + 0.7 * data.z - 0.5
    data["y"] = 1 * (rng.random(size) < special.expit(untreated + data.arm))
    truth, focus = np.mean(special.expit(untreated + 1) - special.expit(untreated)), unitlik.difference("arm")
    fit = smf.glm("y ~ x + z + arm", data, family=sm.families.Binomial()).fit()
    try:
        return {"Given": truth in fit.contributions(focus).conf_int()}
    except unitlik.NoIntervalError:
        plain, firth = (fit.contributions(focus, penalty=each).conf_int(rule="chi2") for each in (None, "firth"))
        return {"Refused, by rule='chi2'": truth in plain, "Refused, with Firth's penalty": truth in firth}


def main(count: int) -> None:
    warnings.simplefilter("ignore")
    for size, slope in ((16, 2.0), (24, 3.0)):
        found = pd.DataFrame([outcome(size, slope, seed) for seed in range(count)], dtype=float)
        print(f"{size} rows", found.agg(["count", "mean"]).round(3).T, sep="\n", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 600)
