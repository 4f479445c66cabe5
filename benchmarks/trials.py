"""Cost-effectiveness fits, joint fits and surfaces. Run this file by itself for the coverage of their intervals."""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from harness import Row, seconds
from scipy import special, stats

import unitlik
from unitlik import incremental_cost, incremental_effect

K = 20_000
timed = partial(seconds, budget=0.25)


def trial(n, seed=0):
    rng = np.random.default_rng(seed)
    new, age = np.arange(n) % 2, rng.normal(60, 10, n)
    cost = rng.gamma(1.5, 2000 * np.exp(0.3 * new + 0.01 * (age - 60)))
    effect = 0.6 + 0.08 * new - 2e-5 * (cost - 3500) - 0.003 * (age - 60) + rng.normal(0, 0.15 + 0.05 * new, n)
    columns = {"arm": np.where(new, "new", "usual"), "age": age, "site": rng.integers(0, 8, n)}
    return pd.DataFrame(columns | {"cost": cost, "effect": effect, "ok": 1 * (rng.normal(effect, 0.1) > 0.62)})


def study(n, width, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.gamma(2, 0.7, (n, width)) - 1.4 + 0.5 * rng.normal(size=(n, 1))
    data = pd.DataFrame(x, columns=[f"x{k}" for k in range(width)])
    eta = x @ np.resize([0.5, -0.3, 0.1], width) / np.sqrt(width / 5)
    return data.assign(id=np.arange(n), y=rng.normal(eta), event=rng.binomial(1, special.expit(eta - 1)))


def net_benefit_rows(n):
    data, size = trial(n), f"{n:,} patients"
    benefit = data.assign(benefit=K * data["effect"] - data["cost"])
    ols = timed(lambda: smf.ols("benefit ~ arm", benefit).fit())
    adjusted_ols = timed(lambda: smf.ols("benefit ~ arm + age + C(site)", benefit).fit())

    def interval(**options):
        return unitlik.cost_effectiveness(data, control="usual", **options).contributions(unitlik.nmb(K)).conf_int()

    welch = stats.ttest_ind(*(part for _, part in benefit.groupby("arm")["benefit"]), equal_var=False)
    np.testing.assert_allclose(interval(), welch.confidence_interval(), atol=1e-3 * np.ptp(interval()))
    adjusted = {"cost": "cost ~ age + C(site)", "effect": "effect ~ age + C(site)"}
    models = {
        "normal": {},
        "common slope": {"common_slope": True},
        "gamma costs, covariates": adjusted | {"cost_family": "gamma"},
        "lognormal costs, binary effect": {"cost_family": "lognormal", "effect": "ok"},
        "gamma costs, binary effect, covariates": adjusted | {"cost_family": "gamma", "effect": "ok ~ age + C(site)"},
    }
    for name, options in models.items():
        cost = timed(partial(interval, **options))
        baseline = adjusted_ols if "covariates" in name else ols
        yield Row(
            f"net benefit with interval: {name}", size, cost, "OLS formula fit", baseline, 10 if n == 1000 else None
        )

    fit = unitlik.cost_effectiveness(data, control="usual")
    calls = {
        "ICER with interval": lambda: fit.contributions(unitlik.icer()).conf_int(),
        "cost-effectiveness summary()": fit.summary,
        "net_benefit() at 41 values": fit.net_benefit,
        "acceptability() at 41 values": fit.acceptability,
        "plot_plane()": lambda: plt.close(fit.plot_plane(K).figure),
    }
    for name, call in calls.items():
        yield Row(name, size, timed(call), "OLS formula fit", ols)


def surface_row(name, size, fit, foci):
    surface = fit.contributions(foci)
    # The highest point of each row of a surface is just below the first focus's own curve.
    own = fit.contributions(foci[0], grid=surface.grid[0]).pooled.to_numpy()
    assert np.abs(own - surface.pooled.max(axis=1) - 0.1).max() < 0.1001
    curve = timed(lambda: fit.contributions(foci[0]).pooled)
    return Row(f"41 × 41 surface: {name}", size, timed(lambda: fit.contributions(foci).pooled), "one curve", curve, 100)


def surface_rows():
    for n, width in ((200, 5), (2000, 5), (20_000, 20)):
        data, size = study(n, width), f"{n:,} × {width}"
        right = " + ".join(data.columns[:width])
        logistic = smf.glm(f"event ~ {right}", data, family=sm.families.Binomial()).fit()
        yield surface_row("OLS", size, smf.ols(f"y ~ {right}", data).fit(), ("x0", "x1"))
        yield surface_row("logistic", size, logistic, ("x0", "x1"))
        if n == 2000:
            yield surface_row("logistic, two curved foci", size, logistic, ("x0 + x1 ** 3", "exp(x1) + x2"))
        if n == 200:
            yield surface_row("logistic, two products", size, logistic, ("x0 * x1", "x2 * x3"))
    for name, options in {"normal": {}, "gamma, binary": {"cost_family": "gamma", "effect": "ok"}}.items():
        fit = unitlik.cost_effectiveness(trial(1000), control="usual", **options)
        yield surface_row(f"the plane, {name}", "1,000 patients", fit, (incremental_effect(), incremental_cost()))


def plane_rows():
    """Each picture is of a new fit, so that nothing is kept from the call before."""

    def plane(data, **options):
        return timed(
            lambda: plt.close(unitlik.cost_effectiveness(data, control="usual", **options).plot_plane(K).figure)
        )

    baseline = "normal costs, 1,000 patients", plane(trial(1000, 3))
    models = {"normal": {}, "gamma costs": {"cost_family": "gamma"}}
    models["gamma costs, covariates"] = {"cost_family": "gamma", "cost": "cost ~ age", "effect": "effect ~ age"}
    models["gamma costs, binary effect"] = {"cost_family": "gamma", "effect": "ok"}
    for name, options in models.items():
        for n in (46, 1000) if options else (46,):
            yield Row(f"plot_plane(): {name}", f"{n:,} patients", plane(trial(n, 3), **options), *baseline, 3)


def joint_rows(n):
    first, second, size = study(n, 5, 1), study(n, 5, 2), f"2 × {n:,} rows"
    formula = "event ~ x0 + x1 + x2 + x3 + x4"

    def logistic(text, data):
        return smf.glm(text, data, family=sm.families.Binomial()).fit()

    fits = [logistic(formula, each) for each in (first, second)]
    stacked = pd.concat([first.assign(s=0), second.assign(s=1)], ignore_index=True)
    refit = partial(logistic, "event ~ x0 + s * (x1 + x2 + x3 + x4)", stacked)
    np.testing.assert_allclose(unitlik.joint(fits, "x0").params["x0"], refit().params["x0"], rtol=1e-6)
    baseline = "one fit of the stacked data", timed(refit)
    yield Row(
        "joint with interval", size, timed(lambda: unitlik.joint(fits, "x0").contributions().conf_int()), *baseline
    )
    same = [fits[0], smf.ols("y ~ x0 + x1", first).fit(cov_type="HC1")]
    cost = timed(lambda: unitlik.joint(same, "x0", by="id").contributions().conf_int())
    yield Row("joint with interval, matched subjects", size, cost, *baseline)


def rows():
    for n in (1000, 10_000):
        yield from net_benefit_rows(n)
        yield from joint_rows(n)
    yield from plane_rows()
    yield from surface_rows()


def coverage(replicates=1000):
    """Yield how often the 95% interval, and the plain χ² interval, hold the true value."""
    rng, drop = np.random.default_rng(1), stats.chi2.ppf(0.95, 1) / 2

    def small_trial(sizes):
        new = np.repeat([1, 0], sizes)
        outcomes = rng.multivariate_normal([0, 0], [[1, -0.4], [-0.4, 1]], len(new)) * (1 + new[:, None])
        data = pd.DataFrame({"arm": new, "cost": 1000 * outcomes[:, 0], "effect": 0.1 * outcomes[:, 1]})
        return unitlik.cost_effectiveness(data, control=0).contributions(unitlik.nmb(K))

    def same_subjects(n):
        x, shared = rng.normal(size=(2, n))
        data = pd.DataFrame({"x": x, "y": shared + rng.normal(0, 0.5, n), "z": shared + rng.normal(0, 0.5, n)})
        return unitlik.joint([smf.ols(f"{each} ~ x", data).fit() for each in "yz"], "x").contributions()

    cases = {
        "net benefit, 10 and 10 patients": partial(small_trial, (10, 10)),
        "net benefit, 8 and 40 patients": partial(small_trial, (8, 40)),
        "two outcomes of the same 60 subjects": partial(same_subjects, 60),
    }
    for name, draw in cases.items():
        results = (draw() for _ in range(replicates))
        yield name, np.mean([(each.test(0).pvalue > 0.05, each.at(0).sum().item() > -drop) for each in results], axis=0)


if __name__ == "__main__":
    for name, (own, plain) in coverage():
        print(f"{name}: {own:.1%}; by χ² alone {plain:.1%}")
