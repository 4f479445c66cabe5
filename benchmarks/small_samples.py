"""How often 95% intervals hold the truth in small simulated samples, and how wide they are beside R's best.

Run it as a script: `python benchmarks/small_samples.py [replicates] [design ...]`. 1,000 replicates take half an hour.
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from harness import r_has, run_r
from scipy.special import expit

import unitlik

TRUTH = 0.5
# Each peer: its R package, and code that gives the interval from one data set `e`.
PEERS = {
    "Hartung-Knapp": (
        "metafor",
        "f <- rma(estimate, sei = se, data = e, test = 'knha', control = list(stepadj = 0.5, maxiter = 9999));"
        "c(f$ci.lb, f$ci.ub)",
    ),
    "Kenward-Roger": (
        "pbkrtest",
        "f <- lme4::lmer(y ~ x + z + (1 | site), e);"
        "lme4::fixef(f)[2] + c(-1, 1) * qt(0.975, get_Lb_ddf(f, rbind(c(0, 1, 0)))) * sqrt(vcovAdj(f)[2, 2])",
    ),
    "CR2": ("clubSandwich", "unlist(conf_int(lm(y ~ x + z, e), 'CR2', cluster = e$site)[2, c('CI_L', 'CI_U')])"),
}


class Design(NamedTuple):
    draw: Callable[[np.random.Generator], pd.DataFrame]
    fit: Callable[[pd.DataFrame], Any]
    focus: Any = "x"
    peer: str | None = None
    truth: float | str = TRUTH
    """A number, or the column whose mean it is in each sample."""


def studies(rng, k, tau=0.35, largest=None):
    se = rng.uniform(0.1, 0.4, k)
    se[0] = largest or se[0]
    return pd.DataFrame({"study": range(k), "estimate": rng.normal(TRUTH, np.hypot(se, tau)), "se": se})


def tables(rng, k):
    total, control = rng.integers(100, 400, k), rng.normal(-2.5, 0.4, k)
    treated = rng.binomial(total, expit(control + rng.normal(TRUTH, 0.6, k)))
    events = {"treated_events": treated, "control_events": rng.binomial(total, expit(control))}
    return pd.DataFrame({"study": range(k), "treated_total": total, "control_total": total, **events})


def sites(rng, k, spread=0.6):
    site = np.repeat(np.arange(k), rng.integers(8, 30, k))
    data = pd.DataFrame({"site": site, "x": site % 2, "z": rng.normal(size=len(site))})
    risk = rng.beta(10 * expit(TRUTH * (np.arange(k) % 2)), 10 * expit(-TRUTH * (np.arange(k) % 2)))
    y = TRUTH * data.x + 0.3 * data.z + rng.normal(0, spread, k)[site] + rng.normal(size=len(site))
    return data.assign(y=y, event=rng.binomial(1, risk[site]), sloped=y + rng.normal(0.2, 0.4, k)[site] * data.z)


def rows(rng, n):
    data = pd.DataFrame(rng.normal(size=(n, 8)), columns=list("xzwabcde")).assign(arm=np.arange(n) % 2)
    mean = np.exp(2 + TRUTH * data.x + 0.2 * data.z)
    share = expit(TRUTH * data.x)
    return data.assign(
        count=rng.poisson(mean * rng.gamma(2, 0.5, n)),
        clumps=rng.poisson(rng.gamma(mean / 3, 3)),
        share=rng.beta(10 * share, 10 * (1 - share)),
        uneven=TRUTH * data.x + rng.normal(size=n) * (0.5 + data.x.abs() / 2),
        cost=rng.lognormal(TRUTH * data.arm, 1),
        event=rng.binomial(1, expit(TRUTH * data.x + 0.7 * data.z - 0.7 * data.w)),
    )


def risks(rng, n):
    data = rows(rng, n)
    control = data.x + 0.3 * data.z - 0.3
    risk, treated = expit(control + 0.7 * data.arm), expit(control + 0.7)
    return data.assign(y=rng.binomial(1, risk), slope=risk * (1 - risk), gain=treated - expit(control), risk=treated)


def strata(rng, k, size):
    data = pd.DataFrame({"stratum": np.repeat(np.arange(k), size), "x": rng.normal(0, 2, k * size)})
    return data.assign(y=rng.binomial(1, expit(TRUTH * data.x + rng.normal(size=k)[data.stratum])))


def glm(formula, family, **options):
    return lambda data: smf.glm(formula, data, family=family).fit(**options)


def by_site(model):
    return lambda data: model(data).fit(cov_type="cluster", cov_kwds={"groups": data.site})


def mixed(formula="y ~ x + z", **options):
    return lambda data: smf.mixedlm(formula, data, groups="site", **options).fit()


BINOMIAL, GAMMA = sm.families.Binomial(), sm.families.Gamma(sm.families.links.Log())
META = partial(unitlik.meta.estimates, effects="random")
AVERAGES = {"slope": unitlik.slope("x"), "gain": unitlik.difference("arm"), "risk": unitlik.mean(at={"arm": 1})}
DESIGNS = {
    **{f"{k} studies": Design(partial(studies, k=k), META, "effect", "Hartung-Knapp") for k in (3, 5, 10)},
    "5 studies, tau = 0": Design(partial(studies, k=5, tau=0), META, "effect", "Hartung-Knapp"),
    "5 studies, one very large": Design(partial(studies, k=5, largest=0.03), META, "effect", "Hartung-Knapp"),
    "tau of 5 studies": Design(partial(studies, k=5), META, "tau", truth=0.35),
    "5 two-by-two tables": Design(partial(tables, k=5), partial(unitlik.meta.two_by_two, effects="random"), "effect"),
    **{f"MixedLM, {k} groups": Design(partial(sites, k=k), mixed(), peer="Kenward-Roger") for k in (6, 12)},
    "MixedLM, 8 random slopes": Design(partial(sites, k=8), mixed("sloped ~ x + z", re_formula="~z"), "z"),
    "MixedLM, variance of 6 groups": Design(partial(sites, k=6), mixed(), "site Var", truth=0.36),
    "OLS, 8 clusters": Design(partial(sites, k=8), by_site(partial(smf.ols, "y ~ x + z")), peer="CR2"),
    "Logit, 10 clusters": Design(partial(sites, k=10), by_site(partial(smf.glm, "event ~ x", family=BINOMIAL))),
    "OLS with HC0, 25 rows": Design(
        partial(rows, n=25), lambda data: smf.ols("uneven ~ x + z", data).fit(cov_type="HC0")
    ),
    "Negative binomial, 20 rows": Design(
        partial(rows, n=20), lambda data: smf.negativebinomial("count ~ x + z + w", data).fit(disp=0)
    ),
    "Quasi-Poisson, 15 rows": Design(partial(rows, n=15), glm("clumps ~ x + z", sm.families.Poisson(), scale="X2")),
    "Gamma GLM of 80 lognormal costs": Design(partial(rows, n=80), glm("cost ~ arm", GAMMA), "arm"),
    "Logit, 60 rows, 8 covariates": Design(partial(rows, n=60), glm("event ~ x + z + w + a + b + c + d + e", BINOMIAL)),
    **{
        f"Logit, {k} strata of {size}": Design(partial(strata, k=k, size=size), glm("y ~ x + C(stratum)", BINOMIAL))
        for k, size in ((60, 2), (40, 4), (30, 10))
    },
    **{
        f"Average {name}, {n} rows, {formula.count('+') + 1} covariates": Design(
            partial(risks, n=n), glm(formula, BINOMIAL), focus, truth=name
        )
        for n, formula in ((30, "y ~ x + arm + z"), (60, "y ~ x + arm + z + w + a + b + c + d"))
        for name, focus in AVERAGES.items()
    },
}


def intervals(design: Design, data: pd.DataFrame) -> list[tuple[float, float]]:
    """Return the default interval and the plain profile's χ² one. A failure counts as a miss."""
    try:
        fit = design.fit(data)
        default, plain = fit.contributions(design.focus), fit.contributions(design.focus, method="profile")
        return [default.conf_int(), plain.conf_int(rule="chi2")]
    except (ValueError, unitlik.SearchError):
        return [(np.nan, np.nan)] * 2


def peer_intervals(peer: str, samples: list[pd.DataFrame]) -> np.ndarray:
    package, code = PEERS[peer]
    loop = f"suppressMessages({{library({package}); for (e in split(d, d$sample)) cat({{{code}}}, '')}})"
    return np.reshape(run_r(loop, pd.concat(each.assign(sample=k) for k, each in enumerate(samples))), (-1, 2))


def covered(ends: np.ndarray, truth: float | list[float]) -> str:
    return f"{100 * np.mean((ends[:, 0] <= truth) & (truth <= ends[:, 1])):.1f}"


def main(replicates: int, wanted: list[str]) -> None:
    warnings.simplefilter("ignore")
    print("| Design | Plain χ², % | Default, % | Failed | Peer | Peer, % | Mean width over the peer's |")
    print("|---|--:|--:|--:|---|--:|--:|")
    for name, design in DESIGNS.items():
        if wanted and not any(each in name for each in wanted):
            continue
        samples = [design.draw(np.random.default_rng([1, seed])) for seed in range(replicates)]
        default, plain = np.array([intervals(design, each) for each in samples]).transpose(1, 0, 2)
        truth = [each[design.truth].mean() for each in samples] if isinstance(design.truth, str) else design.truth
        cells = [name, covered(plain, truth), covered(default, truth), np.isnan(default[:, 0]).sum()]
        if design.peer and r_has(PEERS[design.peer][0]):
            theirs = peer_intervals(design.peer, samples)
            ratio = np.nanmean(np.ptp(default, axis=1)) / np.ptp(theirs, axis=1).mean()
            cells += [design.peer, covered(theirs, truth), f"{ratio:.2f}"]
        print(f"| {' | '.join(map(str, [*cells, '', '', ''][:7]))} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000, sys.argv[2:])
