"""How often the verdict raises a false alarm, its power beside Cook's distance, and what it costs.

    nice python benchmarks/false_alarms.py level [data sets] [family ...]
    nice python benchmarks/false_alarms.py power [data sets]
    nice python benchmarks/false_alarms.py cost

Cook's distance gets the best threshold it could have: the 95th percentile of its largest value in data
sets drawn from the true model, which no user knows.
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import special
from statsmodels.discrete.conditional_models import ConditionalLogit
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.othermod.betareg import BetaModel

import unitlik
from unitlik.checks.verdict import standing_of

LAYOUTS = {"60 rows": (60, None), "200 rows": (200, None), "10 groups of 20": (200, np.arange(200) % 10)}
COEFFICIENTS = {"Gaussian": [0, 1, 0.5], "binary": [0, 1.2, 1.2]}
OTHER_COEFFICIENTS = [1, 0.4, 0.3]
PLANTED = {"x = 2.5, z = 0.5": 0, "x = 0.5, z = 2.5": 1, "x = 1.5, z = 1.5": 2}
LOG, FAMILY = sm.families.links.Log(), sm.families


def design(n):
    """Return an intercept, the focus x and a covariate z. The first rows are those of `PLANTED`."""
    covariates = np.random.default_rng(n).normal(size=(n, 2))
    covariates[:3] = [[2.5, 0.5], [0.5, 2.5], [1.5, 1.5]]
    return sm.add_constant(covariates)


def glm(family):
    return lambda y, exog: sm.GLM(y, exog, family).fit()


def by_likelihood(model, **options):
    return lambda y, exog: model(y, exog, **options).fit(disp=0, maxiter=200)


def of_ten(eta, rng):
    events = rng.binomial(10, special.expit(eta - 1))
    return np.c_[events, 10 - events]


def overdispersed(eta, rng):
    return rng.poisson(rng.gamma(2, np.exp(eta) / 2))


def categories(eta, rng):
    return np.digitize(rng.logistic(eta), [0, 1, 2])


# How to draw responses from a predictor, and how to fit them.
FAMILIES = {
    "Gaussian": (lambda eta, rng: rng.normal(eta), lambda y, exog: sm.OLS(y, exog).fit()),
    "binary": (lambda eta, rng: rng.binomial(1, special.expit(eta)), glm(FAMILY.Binomial())),
    "Poisson": (lambda eta, rng: rng.poisson(np.exp(eta)), glm(FAMILY.Poisson())),
    "weak binary": (lambda eta, rng: rng.binomial(1, special.expit(eta - 2)), glm(FAMILY.Binomial())),
    "probit": (lambda eta, rng: 1 * (rng.normal(eta) > 1), by_likelihood(sm.Probit)),
    "binomial": (of_ten, glm(FAMILY.Binomial())),
    "gamma": (lambda eta, rng: rng.gamma(2, np.exp(eta) / 2), glm(FAMILY.Gamma(LOG))),
    "inverse Gaussian": (lambda eta, rng: rng.wald(np.exp(eta), 10), glm(FAMILY.InverseGaussian(LOG))),
    "known alpha": (overdispersed, glm(FAMILY.NegativeBinomial(alpha=0.5))),
    "negative binomial": (overdispersed, by_likelihood(sm.NegativeBinomial)),
    "Tweedie": (
        lambda eta, rng: rng.gamma(rng.poisson(2 * np.exp(eta / 2)), np.exp(eta / 2) / 2),
        glm(FAMILY.Tweedie(LOG, var_power=1.5)),
    ),
    "zero-inflated": (
        lambda eta, rng: rng.poisson(np.exp(eta)) * (rng.random(len(eta)) > 0.3),
        by_likelihood(sm.ZeroInflatedPoisson),
    ),
    "beta": (lambda eta, rng: rng.beta(10 * special.expit(eta), 10 * special.expit(-eta)), by_likelihood(BetaModel)),
    "ordinal": (categories, lambda y, exog: OrderedModel(y, exog[:, 1:], distr="logit").fit(method="bfgs", disp=0)),
}


def pvalue(results, groups=None, focus="x1"):
    """Return `verdict.pvalue`, but without the table of units that the verdict's second sentence needs."""
    return standing_of(unitlik.contributions(results, focus, by=groups)._analysis).pvalue


def predictor(family, exog):
    return exog @ COEFFICIENTS.get(family, OTHER_COEFFICIENTS)


def clean_pvalues(family, count):
    """Return (data sets, layouts). The two layouts of 200 rows share their fits."""
    rng, (draw, fit), found = np.random.default_rng(list(map(ord, family))), FAMILIES[family], []
    for _ in range(count):
        fits = {n: fit(draw(predictor(family, design(n)), rng), design(n)) for n in (60, 200)}
        found.append([pvalue(fits[n], groups) for n, groups in LAYOUTS.values()])
    return np.array(found)


def mixed(n_groups, rng):
    exog, groups = design(5 * n_groups), np.arange(5 * n_groups) % n_groups
    y = rng.normal(exog[:, 1] + rng.normal(size=n_groups)[groups])
    return pvalue(sm.MixedLM(y, exog, groups).fit())


def matched(n_sets, rng):
    x = rng.normal(size=(n_sets, 3))
    case = np.argmax(0.7 * x + rng.gumbel(size=x.shape), axis=1)
    model = ConditionalLogit(np.eye(3)[case].ravel(), x.reshape(-1, 1), groups=np.arange(n_sets).repeat(3))
    return pvalue(model.fit(disp=0))


def studies(n_studies, rng):
    errors = np.linspace(0.1, 0.4, n_studies)
    table = pd.DataFrame({"estimate": rng.normal(0.3, np.hypot(errors, 0.2)), "se": errors})
    return pvalue(unitlik.meta.estimates(table, effects="random"), focus=None)


GROUPED = {"mixed": mixed, "matched": matched, "meta-analysis": studies}


def level(count=1000, *families):
    print("family", *LAYOUTS, "(or 10, 30 and 60 groups)", sep=" | ")
    for family in families or [*FAMILIES, *GROUPED]:
        if family in GROUPED:
            rng = np.random.default_rng(0)
            found = np.array([[GROUPED[family](size, rng) for size in (10, 30, 60)] for _ in range(int(count))])
        else:
            found = clean_pvalues(family, int(count))
        print(family, *(f"{share:.1%}" for share in np.mean(found <= 0.05, axis=0)), sep=" | ", flush=True)


def planted_response(family, exog, planted, groups, rng):
    eta, row = predictor(family, exog), [PLANTED[planted]] if planted in PLANTED else []
    if planted == "one group's slope":
        eta = eta - (groups == 0) * exog[:, 1] * {"Gaussian": 0.8, "binary": 2.0, "Poisson": 0.5}[family]
    y = FAMILIES[family][0](eta, rng).astype(float)
    y[row] += {"Gaussian": 4, "binary": -y[row], "Poisson": np.rint(4 * np.exp(eta[row] / 2))}[family]
    return y


def largest_cooks_distance(family, exog, y, results):
    """Return what get_influence() does, but without failing where a fitted probability is 0 or 1."""
    mean = results.fittedvalues
    variance = {"Gaussian": np.full(len(y), results.scale), "binary": mean * (1 - mean), "Poisson": mean}[family]
    variance = np.maximum(variance, 1e-12)
    leverage = (np.linalg.qr(exog * np.sqrt(variance[:, None]))[0] ** 2).sum(axis=1)
    return np.max((y - mean) ** 2 / variance * leverage / (1 - leverage) ** 2 / exog.shape[1])


def trials(family, layout, planted, count):
    """Yield each data set's fit and its largest Cook's distance."""
    rng, (n, groups) = np.random.default_rng(list(map(ord, family + layout + planted))), LAYOUTS[layout]
    exog = design(n)
    for _ in range(count):
        y = planted_response(family, exog, planted, groups, rng)
        results = FAMILIES[family][1](y, exog)
        yield results, largest_cooks_distance(family, exog, y, results)


def power(count=300):
    print("units | planted | verdict / Cook's distance, for Gaussian | binary | Poisson")
    families = "Gaussian", "binary", "Poisson"
    for layout, (_, groups) in LAYOUTS.items():
        cut = {each: np.quantile([d for _, d in trials(each, layout, "", 4 * int(count))], 0.95) for each in families}
        for planted in PLANTED if groups is None else ["one group's slope"]:
            cells = []
            for family in families:
                found = [
                    (pvalue(fit, groups) <= 0.05, d > cut[family])
                    for fit, d in trials(family, layout, planted, int(count))
                ]
                cells.append(" / ".join(f"{100 * share:.0f}" for share in np.mean(found, axis=0)))
            print(layout, planted, *cells, sep=" | ", flush=True)


def cost():
    """Time summary() on a new result. Run it on two versions to compare them."""
    print("family | rows | groups | CPU ms")
    for family in ("Gaussian", "binary", "Poisson", "negative binomial", "ordinal"):
        for n, n_groups in [(200, None), (200, 10), (28_000, None), (28_000, 2000)]:
            draw, fit = FAMILIES[family]
            y, times = draw(predictor(family, design(n)), np.random.default_rng(0)), []
            for results in [fit(y, design(n)) for _ in range(3)]:
                start = time.process_time()
                str(results.contributions("x1", by=n_groups and np.arange(n) % n_groups).summary())
                times.append(time.process_time() - start)
            print(family, n, n_groups, round(1000 * min(times)), sep=" | ", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # statsmodels' own, about its searches
    {"level": level, "power": power, "cost": cost}[sys.argv[1]](*sys.argv[2:])
