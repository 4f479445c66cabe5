"""How often a review's intervals cover the truth, and how often its tests raise a false alarm, in simulated studies.

Run it as a script: `python benchmarks/meta_coverage.py [replicates] [design ...]`. 400 replicates take half an hour.
"""

import sys
import warnings
from functools import partial

import numpy as np
from scipy import special, stats

import unitlik
from unitlik import meta

MEAN = 0.5


def sizes(rng, k, typical):
    return np.rint(rng.lognormal(np.log(typical), 0.8, k)).astype(int) + 4


def estimates(rng, effects, largest=None):
    se = rng.uniform(0.1, 0.4, len(effects))
    se[0] = largest or se[0]
    return meta.estimates, {"estimate": rng.normal(effects, se), "se": se}


def tables(rng, effects):
    n, control = sizes(rng, len(effects), 80), rng.normal(-2, 0.5, len(effects))
    events = rng.binomial(n, special.expit([control - 2 * MEAN + effects, control - 2 * MEAN]))
    cells = {"treated_events": events[0], "treated_total": n, "control_events": events[1], "control_total": n}
    return meta.two_by_two, cells


def rates(rng, effects):
    time = rng.lognormal(0.5, 1, len(effects))
    return meta.rates, {"events": rng.poisson(time * np.exp(effects)), "time": time}


def rate_ratios(rng, effects):
    time = rng.lognormal(1.2, 1, len(effects)) * rng.uniform(0.7, 1.3, (2, len(effects)))
    events = rng.poisson(time * np.exp([effects, 0 * effects]))
    return meta.rates, {
        "treated_events": events[0],
        "treated_time": time[0],
        "control_events": events[1],
        "control_time": time[1],
    }


def correlations(rng, effects):
    n = sizes(rng, len(effects), 20)
    pairs = (rng.normal(size=(2, size)) for size in n)
    return meta.correlations, {
        "r": [np.corrcoef(x, np.sinh(z) * x + noise)[0, 1] for z, (x, noise) in zip(effects, pairs, strict=True)],
        "n": n,
    }


def differences(rng, effects):
    rows = []
    for effect, n in zip(effects, sizes(rng, len(effects), 12), strict=True):
        for arm, shift in ("treated", effect), ("control", 0):
            y = rng.normal(shift, 1, n)
            rows.append({"study": len(rows) // 2, "arm": arm, "n": n, "mean": y.mean(), "sd": y.std(ddof=1)})
    return meta.standardised_differences, rows


def independent(kind, k, tau, rng, mean=MEAN, effects="random"):
    entry, data = kind(rng, rng.normal(mean, tau, k))
    return entry(data, effects=effects, check_totals=False)


def clustered(kind, k, tau, tau_within, rng):
    paper = np.arange(k).repeat(rng.integers(1, 7, k))
    entry, data = kind(rng, rng.normal(rng.normal(MEAN, tau, k)[paper], tau_within))
    return entry(data | {"paper": paper}, effects="random", cluster="paper", check_totals=False)


def shared_subjects(k, rng):
    """The errors of one paper's estimates are correlated by 0.6, which the model does not know."""
    paper = np.arange(k).repeat(rng.integers(1, 7, k))
    se, noise = rng.uniform(0.1, 0.4, k)[paper], rng.normal(np.sqrt(0.6) * rng.normal(size=k)[paper], np.sqrt(0.4))
    estimate = rng.normal(rng.normal(MEAN, 0.2, k)[paper], 0.1) + se * noise
    return meta.estimates({"estimate": estimate, "se": se, "paper": paper}, effects="random", cluster="paper")


LARGE = partial(estimates, largest=0.03)
KINDS = {
    "two-by-two tables": tables,
    "rates": rates,
    "rate ratios": rate_ratios,
    "correlations": correlations,
    "standardised differences": differences,
}
# Each design, and the standard deviation of a new study's effect.
INTERVALS = {
    **{
        f"{k} estimates, tau = {tau}": (partial(independent, estimates, k, tau), tau)
        for k, tau in ((3, 0.35), (5, 0.1), (5, 0.35), (5, 1), (10, 0.15), (10, 0.35), (30, 0.1), (30, 0.2))
    },
    "5 estimates, one very large": (partial(independent, LARGE, 5, 0.35), 0.35),
    **{f"6 {name}": (partial(independent, kind, 6, 0.35), 0.35) for name, kind in KINDS.items()},
    **{
        f"15 {name}, common effect": (partial(independent, kind, 15, 0, effects="common"), 0)
        for name, kind in KINDS.items()
    },
    **{
        f"{k} papers, tau = {a}, within = {b}": (partial(clustered, estimates, k, a, b), np.hypot(a, b))
        for k, a, b in ((4, 0.3, 0.2), (8, 0.3, 0.2), (6, 0.1, 0.3), (6, 0.3, 0))
    },
    "6 papers of correlations": (partial(clustered, correlations, 6, 0.3, 0.2), np.hypot(0.3, 0.2)),
    "8 papers, correlated errors": (partial(shared_subjects, 8), np.hypot(0.2, 0.1)),
}
# Large effects, where an estimate and its standard error go together most.
SMALL_STUDIES = {
    "10 estimates": partial(independent, estimates, 10, 0.35),
    "30 two-by-two tables": partial(independent, tables, 30, 0.35, mean=-1),
    "30 standardised differences": partial(independent, differences, 30, 0.2, mean=1.2),
    "30 rates": partial(independent, rates, 30, 0.35),
    "10 two-by-two tables": partial(independent, tables, 10, 0.7, mean=1.5),
    "10 correlations": partial(independent, correlations, 10, 0.2),
    "10 papers": partial(clustered, estimates, 10, 0.3, 0.2),
}


def covers(fit: meta.MetaFit, spread: float) -> list[float]:
    """Return whether the mean is covered, and the chances that our prediction interval and the usual one cover."""
    ends = fit.table("effect", overall=True)[["lower", "upper"]]
    has_mean = ends.at["Overall", "lower"] < MEAN < ends.at["Overall", "upper"]
    if not spread:
        return [has_mean, np.nan, np.nan, "disagree" in str(fit.summary())]
    count, mean = fit.source.likelihood.n_terms, fit.params["effect"]
    usual = np.array(fit.prediction_interval("effect", rule="chi2")) - mean
    usual = mean + usual * stats.t.ppf(0.975, count - 2) / stats.norm.ppf(0.975)
    return [has_mean, *(np.ptp(stats.norm.cdf(each, MEAN, spread)) for each in (ends.iloc[-1], usual)), np.nan]


def false_alarms(fit: meta.MetaFit) -> list[float]:
    """Return whether our test rejects, and whether Egger's (1997) does on the usual estimates and errors."""
    estimate, error = fit.source.likelihood.studies.rough()
    line = stats.linregress(1 / error, estimate / error)
    egger = 2 * stats.t.sf(abs(line.intercept / line.intercept_stderr), len(error) - 2)
    return [fit.small_study_test().pvalue < 0.05, egger < 0.05]


def row(name: str, design, measure, replicates: int) -> None:
    found, refused, failed = [], 0, 0
    for seed in range(replicates):
        try:
            found.append(measure(design(np.random.default_rng([2, seed]))))
        except ValueError:
            refused += 1
        except unitlik.SearchError:
            failed += 1
    cells = ["" if np.isnan(share) else f"{100 * share:.1f}" for share in np.mean(found, axis=0)]
    print(f"| {' | '.join([name, *cells, str(refused), str(failed)])} |", flush=True)


def main(replicates: int, wanted: list[str]) -> None:
    warnings.simplefilter("ignore")
    print("| Design | Mean, % | New study, % | By t(k - 2), % | Said to disagree, % | Refused | Failed |")
    for name, (design, spread) in INTERVALS.items():
        if not wanted or any(each in f"intervals: {name}" for each in wanted):
            row(name, design, partial(covers, spread=spread), replicates)
    print("\n| Design | Small-study test, % | Egger's, % | Refused | Failed |")
    for name, design in SMALL_STUDIES.items():
        if not wanted or any(each in f"small: {name}" for each in wanted):
            row(name, design, false_alarms, replicates)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 400, sys.argv[2:])
