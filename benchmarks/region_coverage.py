"""How often the 95% joint region of a robust fit holds the truth, in simulated data.

Run `python benchmarks/region_coverage.py [replicates]`.
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

import unitlik  # noqa: F401


def clustered(rng, n_clusters, counts=False):
    """`a` varies between clusters of 20 and `b` within them, so their design effects differ. Both slopes are 0."""
    site = np.repeat(np.arange(n_clusters), 20)
    data = pd.DataFrame({"a": site % 2, "b": rng.normal(size=len(site)) + 0.5 * (site % 2)})
    shared = rng.normal(0, 0.5, n_clusters)[site]
    data["y"] = rng.poisson(np.exp(1 + shared)) if counts else rng.normal(shared)
    options = {"cov_type": "cluster", "cov_kwds": {"groups": site}}
    return (
        smf.poisson("y ~ a + b", data).fit(disp=0, **options) if counts else smf.ols("y ~ a + b", data).fit(**options)
    )


def heteroscedastic(rng, n):
    data = pd.DataFrame(rng.normal(size=(n, 2)), columns=["a", "b"])
    return smf.ols("y ~ a + b", data.assign(y=rng.normal(0, data.a.abs()))).fit(cov_type="HC1")


DESIGNS = {
    **{f"OLS, {size} clusters": partial(clustered, n_clusters=size) for size in (6, 10, 30)},
    "Poisson, 10 clusters": partial(clustered, n_clusters=10, counts=True),
    **{f"OLS, HC1, {n} rows": partial(heteroscedastic, n=n) for n in (30, 200)},
}

if __name__ == "__main__":
    for name, design in DESIGNS.items():
        rng, replicates = np.random.default_rng(1), int(sys.argv[1]) if sys.argv[1:] else 1000
        regions = (design(rng).contributions(("a", "b")).conf_region() for _ in range(replicates))
        covered, stretched = np.mean([((0, 0) in each, "stretched" in repr(each)) for each in regions], axis=0)
        print(f"{name}: {covered:.1%} cover, {stretched:.0%} are stretched", flush=True)
