"""How often the 95% intervals of `unitlik.glmm` hold the truth with few groups, by default and by plain χ².

Run it as a script: `python benchmarks/glmm_coverage.py [replicates] [design ...]`. The data are simulated.
"""

import sys
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy.special import expit

import unitlik

ARM, DOSE, ALPHA = 0.5, 0.3, 0.5
FAMILIES = {"binary": sm.families.Binomial, "Poisson": sm.families.Poisson, "NB": sm.families.NegativeBinomial}


class Design(NamedTuple):
    """`arm` is given to whole sites, and `dose` varies within them."""

    family: str
    sites: int
    sizes: tuple[int, int]
    foci: tuple[str, ...]
    spread: float = 0.6
    slope_spread: float = 0.0
    baseline: float = -0.5


DESIGNS = {
    "binary-8": Design("binary", 8, (30, 90), ("dose", "site Var", "risk difference")),
    "binary-pairs-40": Design("binary", 40, (2, 3), ("dose", "site Var"), spread=2.0),
    "binary-rare-10": Design("binary", 10, (30, 90), ("arm", "site Var"), baseline=-3.0),
    "poisson-6": Design("Poisson", 6, (8, 30), ("arm", "site Var", "icc", "mean"), baseline=1.0),
    "negative-binomial-8": Design("NB", 8, (8, 20), ("arm", "dose", "alpha"), baseline=1.0),
    "poisson-slopes-8": Design("Poisson", 8, (8, 20), ("dose", "dose Var"), slope_spread=0.3, baseline=1.0),
    "binary-slopes-10": Design("binary", 10, (15, 35), ("dose", "dose Var"), slope_spread=0.6),
}


def draw(design: Design, rng: np.random.Generator) -> pd.DataFrame:
    site = np.repeat(np.arange(design.sites), rng.integers(*design.sizes, design.sites))
    data = pd.DataFrame({"site": site, "arm": site % 2, "dose": rng.normal(size=len(site))})
    intercepts, slopes = rng.normal(0, (design.spread, design.slope_spread), (design.sites, 2))[site].T
    eta = design.baseline + ARM * data.arm + (DOSE + slopes) * data.dose + intercepts
    if design.family == "binary":
        return data.assign(y=rng.binomial(1, expit(eta)))
    frailty = rng.gamma(1 / ALPHA, ALPHA, len(site)) if design.family == "NB" else 1
    return data.assign(y=rng.poisson(np.exp(eta) * frailty))


def truths(design: Design, data: pd.DataFrame) -> dict[str, tuple[Any, float]]:
    """Return each focus and its true value. Averages are over the rows that were drawn."""
    variance, (z, weights) = design.spread**2, np.polynomial.hermite_e.hermegauss(40)
    control = design.baseline + DOSE * data.dose.to_numpy()
    risks = [
        expit(control[:, None] + arm + design.spread * z).mean(axis=0) @ weights / weights.sum() for arm in (0, ARM)
    ]
    logs = control + ARM * data.arm + variance / 2
    odds = np.exp(logs.mean()) * np.expm1(variance)
    plain = {"arm": ARM, "dose": DOSE, "site Var": variance, "dose Var": design.slope_spread**2, "alpha": ALPHA}
    return {name: (name, value) for name, value in plain.items()} | {
        "icc": ("icc", odds / (1 + odds)),
        "mean": (unitlik.mean(), np.exp(logs).mean()),
        "risk difference": (unitlik.difference("arm"), risks[1] - risks[0]),
    }


def holds(design: Design, replicate: int) -> list[tuple[bool, bool, bool]]:
    """Return for each focus whether χ² and the default hold the truth, and whether an error made both miss it."""
    data, fit, found = draw(design, np.random.default_rng([1, replicate])), None, []
    slopes = "~dose" if design.slope_spread else None
    for focus, truth in map(truths(design, data).get, design.foci):
        try:
            fit = fit or unitlik.glmm("y ~ arm + dose", data, slopes, groups="site", family=FAMILIES[design.family])
            result = fit.contributions(focus)
            found.append((result.test(truth, rule="chi2").pvalue >= 0.05, result.test(truth).pvalue >= 0.05, False))
        except (ValueError, unitlik.SearchError) as error:
            print(design, replicate, focus, error, file=sys.stderr)
            found.append((False, False, True))
    return found


def main(replicates: int, names: list[str]) -> None:
    warnings.simplefilter("ignore")
    print("| Design | Focus | χ² | Default | Errors |\n|---|---|--:|--:|--:|")
    for name in names or DESIGNS:
        shares = 100 * np.mean([holds(DESIGNS[name], replicate) for replicate in range(replicates)], axis=0)
        for focus, row in zip(DESIGNS[name].foci, shares, strict=True):
            print(f"| {name} | {focus} | {' | '.join(f'{each:.1f}' for each in row)} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000, sys.argv[2:])
