"""How often meta-analysis intervals cover the truth, and how often a sound summary is called a conflict.

Run it as a script: `python benchmarks/meta_simulation.py [replicates]`. It takes some minutes.
"""

import sys

import numpy as np
import pandas as pd
from meta_analysis import reports, tables

from unitlik import meta


def main(replicates: int) -> None:
    designs = {
        "summaries, common, 8 studies": lambda seed: (meta.summaries(reports(8, seed, tau=0), effects="common"), 1),
        "two_by_two, random, 5 studies": lambda seed: (meta.two_by_two(tables(5, seed), effects="random"), -0.5),
        "two_by_two, random, 20 studies": lambda seed: (meta.two_by_two(tables(20, seed), effects="random"), -0.5),
    }
    for name, design in designs.items():
        covered, pvalues, refused = [], [pd.Series(dtype=float)], 0
        for seed in range(replicates):
            try:
                fit, truth = design(seed)
            except ValueError:
                refused += 1
                continue
            covered.append(truth in fit.contributions().conf_int())
            if isinstance(fit, meta.SummariesFit):
                pvalues.append(fit.arms["pvalue"].dropna())
        print(f"{name}: coverage {np.mean(covered):.3f} of {len(covered)}; {refused} refused", flush=True)
        if len(p := np.concatenate(pvalues)):
            print(f"  of {len(p)} arms, p < 0.05 in {np.mean(p < 0.05):.3f} and p < 0.001 in {np.mean(p < 0.001):.4f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
