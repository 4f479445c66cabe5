"""Do a few starts find what all do, at 20 to 40 rows for each parameter? python benchmarks/sweep_starts.py FIRST LAST.

The data are simulated, and in half of the sets a tenth of the responses are shuffled.
"""

import sys
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np

from unitlik import SearchError
from unitlik.api import source_of
from unitlik.models.regressions import regression

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import model_oracle
import oracle


def medium_problem(seed: int):
    """Return one of the other sweeps' problems, of the wanted size."""
    rng = np.random.default_rng([seed, 1])
    if seed % 2:
        problem = model_oracle.random_problem(seed // 2, (70, 160))
    else:
        problem = oracle.random_problem(seed // 2, (50, 140))
    y, some = problem.y.copy(), rng.permutation(len(problem.y))[: len(problem.y) // 10 * rng.integers(2)]
    y[some] = y[rng.permutation(some)]
    return replace(problem, y=y)


def answer(results) -> list[float]:
    c = results.contributions("x1", method="profile")
    return [c.estimate, *c.conf_int(rule="chi2"), *c.support(4.5)]


def main(first: int, last: int) -> int:
    outcomes: Counter[str] = Counter()
    warnings.simplefilter("ignore")
    for seed in range(first, last):
        problem = medium_problem(seed)
        if np.ptp(problem.y) == 0 or (results := problem.fit()) is None:
            continue
        try:
            with patch.object(regression, "_FEW_STARTS", None):
                count = len(source_of(results).likelihood.starts())
            if count == len(source_of(results).likelihood.starts()):
                continue
            few = answer(results)
            with patch.object(regression, "_FEW_STARTS", None):
                every = answer(problem.fit())
        except SearchError:
            outcomes["search failed"] += 1
            continue
        outcomes["agree" if np.allclose(few, every, 1e-5, 1e-6) else "differ"] += 1
        if not np.allclose(few, every, 1e-5, 1e-6):
            print(seed, few, every, flush=True)
    print(dict(outcomes))
    return int(outcomes["differ"] > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
