"""Check small random GLMs against the slow oracle of the tests: python benchmarks/sweep.py FIRST_SEED LAST_SEED."""

import sys
import time
from pathlib import Path

import numpy as np

import unitlik

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import oracle


def main(first: int, last: int) -> int:
    checked = failed = infinite = 0
    slowest = 0.0
    for seed in range(first, last):
        problem = oracle.random_problem(seed)
        results = problem.fit()
        if results is None or not problem.y.any():
            continue
        checked += 1
        started = time.process_time()
        try:
            c = oracle.check(
                problem, lambda grid, results=results: unitlik.contributions(results, "x1", method="profile", grid=grid)
            )
            assert not c.units.drop(columns="shift").isna().any(axis=None), "NaN in the unit table"
            c.summary()
            infinite += np.isinf(c.estimate)
        except Exception as error:
            failed += 1
            print(seed, problem.family, problem.link, problem.X.shape, repr(error)[:200], flush=True)
        slowest = max(slowest, time.process_time() - started)
    print(f"{checked} fits, {infinite} with an infinite estimate, {failed} failed; slowest {slowest:.1f} s")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
