"""Check small random fits beyond the GLM against a slow oracle: python benchmarks/sweep_models.py FIRST LAST [KIND]."""

import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np

from unitlik import SearchError
from unitlik.api import source_of

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import model_oracle


def main(first: int, last: int, kinds: list[str]) -> int:
    outcomes: Counter[str] = Counter()
    for seed in range(first, last):
        problem = model_oracle.random_problem(seed)
        if (kinds and problem.kind not in kinds) or np.ptp(problem.y) == 0 or (results := problem.fit()) is None:
            continue
        started, names = time.process_time(), source_of(results).likelihood.names
        focus = names[seed // len(model_oracle.KINDS) % len(names)]
        try:
            c = model_oracle.check(problem, results, focus, names)
            assert not c.units.drop(columns="shift").isna().any(axis=None), "NaN in the unit table"
            c.summary()
            outcomes["right"] += 1
        except Exception as error:
            outcomes["search failed" if isinstance(error, SearchError) else "wrong"] += 1
            print(seed, problem.kind, problem.X.shape, focus, type(error).__name__, " ".join(str(error).split())[:150])
        if (spent := time.process_time() - started) > 5:
            print(seed, problem.kind, problem.X.shape, focus, f"took {spent:.0f} s", flush=True)
    print(dict(outcomes))
    return int(outcomes["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
