"""How often a common effect's interval covers, for summaries of small simulated arms, beside the plain χ² interval.

It also counts how often the verdict says that a study stands out.
Run it as a script: `python benchmarks/summaries_coverage.py [replicates [design ...]]`.
"""

import sys

import numpy as np

from unitlik import meta
from unitlik.checks.verdict import standing_of

DROP = 1.920729
# The number of studies, the arms' sizes, their standard deviations, and what they report.
DESIGNS = {
    "3 small": (3, (8, 8), (1, 3), "moments"),
    "1 small": (1, (5, 12), (3, 1), "moments"),
    "20 tiny": (20, (4, 4), (1, 2), "moments"),
    "3 quartiles": (3, (9, 9), (1, 3), "quartiles"),
    "8 quartiles": (8, (25, 25), (1, 1), "quartiles"),
    "3 ranges": (3, (9, 9), (1, 3), "range"),
}
SHARES = {"quartiles": {"q1": 0.25, "median": 0.5, "q3": 0.75}, "range": {"min": 0, "median": 0.5, "max": 1}}


def report(y: np.ndarray, kind: str) -> dict[str, float]:
    if kind == "moments":
        return {"mean": y.mean(), "sd": y.std(ddof=1)}
    return {name: np.quantile(y, share) for name, share in SHARES[kind].items()}


def main(replicates: int, names: list[str]) -> None:
    for name in names or DESIGNS:
        (studies, sizes, spreads, kind), rng, covered = DESIGNS[name], np.random.default_rng(0), []
        for _ in range(replicates):
            rows = [
                {"study": study, "arm": arm, "n": sizes[arm], **report(rng.normal(0, spreads[arm], sizes[arm]), kind)}
                for study in range(studies)
                for arm in (0, 1)
            ]
            c = meta.summaries(rows, effects="common").contributions()
            alarm = standing_of(c._analysis).pvalue <= 0.05
            covered.append((c.test(0).pvalue > 0.05, c.at([0]).to_numpy().sum() > -DROP, alarm))
        shares = np.mean(covered, axis=0)
        print(
            f"{name}: covers {shares[0]:.1%}; by chi-squared {shares[1]:.1%}; false alarms {shares[2]:.1%}", flush=True
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000, sys.argv[2:])
