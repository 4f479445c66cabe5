"""
When the likelihood misleads
============================

Maximum likelihood can be wrong however much data there is. Here are two well-known ways, what each
looks like in the units' curves, and what repairs it. All the data are simulated.
"""

# %%
# One observation outvotes the rest
# ---------------------------------
# Radford Neal's example has one parameter. Half of the observations are standard normal, and half
# are normal with mean :math:`t` and standard deviation :math:`\exp(-1/t^2)`. We draw 30 at
# :math:`t = 0.6`, and record them to two decimals.

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from scipy import special

import unitlik


def normal(residual, sd):
    return -np.log(sd * np.sqrt(2 * np.pi)) - (residual / sd) ** 2 / 2


def mixture(params, x):
    t = params["t"]
    return np.logaddexp(normal(x, 1), normal(x - t, np.exp(-1 / t**2))) - np.log(2)


rng = np.random.default_rng(2)
x = np.where(rng.random(30) < 0.5, rng.normal(size=30), rng.normal(0.6, np.exp(-1 / 0.6**2), 30)).round(2)
x = pd.Series(x, [f"x = {value:.2f}" for value in x])
start, bounds = {"t": 0.5}, {"t": (0.05, 2)}

exact = unitlik.fit(mixture, x, start, bounds)
print(exact.contributions().estimate)

# %%
# That looks fine, but it is not the maximum. At :math:`t = x`, a small positive observation has a
# spike of height about :math:`1/x^2`, far too narrow for any grid or search to land on. Add the
# small observations themselves to the grid, and one of them takes over.

grid = np.union1d(np.linspace(0.052, 1, 96), np.add.outer([-0.004, 0, 0.004], x[x.between(0.06, 0.4)].to_numpy()))
spiked = exact.contributions(grid=grid)
print(spiked.estimate)

# %%
# No observation is recorded exactly. The likelihood is the probability of what was recorded, which
# is :math:`x \pm 0.005`, and no probability exceeds 1. With ``resolution=`` the spikes shrink to
# stumps, and the estimate returns.

recorded = unitlik.fit(mixture, x, start, bounds, resolution=0.01).contributions(grid=grid)
print(recorded.estimate, recorded.conf_int())

figure, panels = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
for ax, result, title in zip(panels, (spiked, recorded), ("Density", "Probability of x ± 0.005"), strict=True):
    curves = result.curves.sub(result.at(recorded.estimate).iloc[:, 0], axis=0)
    ax.plot(grid, curves.T, color="0.6", linewidth=0.6)
    ax.plot(grid, curves.sum(), color="black", linewidth=1.2, label="pooled")
    ax.axvline(result.estimate, color="C3", linestyle=":", label=f"estimate, {result.estimate:.2f}")
    ax.set(title=title, xlabel="t")
    ax.legend(frameon=False)
panels[0].set_ylabel("log-likelihood, from its value near 0.6")

# %%
# Every unit is wrong in the same way
# -----------------------------------
# Neyman and Scott (1948) measure each of many quantities twice, with a common error variance and a
# mean for each. Each mean is fitted to its own two measurements, which uses up half of their
# scatter. The estimate of the variance tends to half of the truth, which here is 1. We ask
# for ``method="profile"`` to see this, since the default would correct it.

series = np.repeat(np.arange(40), 2)
pairs = {"series": series, "y": rng.normal(rng.normal(10, 2, 40)[series], 1)}


def own_means(params, data):
    return normal(data["y"] - params["mean"][data["series"]], np.sqrt(params["variance"]))


positive = (0, None)
fit = unitlik.fit(own_means, pairs, {"variance": 1, "mean": np.full(40, 10.0)}, {"variance": positive})
profile = fit.contributions("variance", by="series", method="profile")
print(profile.estimate, profile.conf_int())
profile.plot()

# %%
# The interval misses 1, and no unit is to blame. What gives it away is how little data stands behind
# each of the other parameters.

print(unitlik.replication(fit, by="series").head())

# %%
# There are two repairs. The modified profile, which is the default here, allows for the fitted means.
# Or the model can be recast, so that the means are drawn from one normal distribution: that is a mixed
# model, with three parameters in place of 41. Both double the estimate.

modified = fit.contributions("variance", by="series", method="modified")
recast = smf.mixedlm("y ~ 1", pd.DataFrame(pairs), groups="series").fit(reml=False).contributions("scale")

figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
values = np.linspace(0.3, 2, 69)
for result, label, style in ((profile, "profile", "--"), (modified, "modified", "-"), (recast, "recast", "-.")):
    ax.plot(values, 2 + result.at(values).sum(), style, label=f"{label}: {result.estimate:.2f}")
ax.axvline(1, color="black", linestyle=":", label="truth")
ax.set(xlabel="variance", ylabel="log-likelihood", ylim=(0, 2.2))
ax.legend(frameon=False)

# %%
# A common mean, and a variance for each series
# ---------------------------------------------
# Their other example turns this round. The estimate of the common mean is consistent, but a series
# whose few measurements happen to agree is taken to be precise, and gets too much say. The recast
# draws the variances from one inverse gamma distribution and integrates them out, which leaves one
# term for each series.

measured = rng.normal(5, np.sqrt(6 / rng.chisquare(6, (25, 1))), (25, 3))


def own_spreads(params, y):
    return normal(y - params["mean"], params["sd"][:, None]).sum(axis=1)


def common_distribution(params, y):
    df, size = params["df"], y.shape[1]
    prior, squares = df * params["typical"], ((y - params["mean"]) ** 2).sum(axis=1)
    return -special.betaln(df / 2, size / 2) - size / 2 * np.log(prior) - (size + df) / 2 * np.log1p(squares / prior)


separate = unitlik.fit(own_spreads, measured, {"mean": 5, "sd": np.ones(25)}, {"sd": positive}).contributions(
    "mean", method="profile"
)
shared = unitlik.fit(
    common_distribution, measured, {"mean": 5, "typical": 1, "df": 5}, {"typical": positive, "df": (0, 1000)}
).contributions("mean")

figure, panels = plt.subplots(1, 2, figsize=(10, 4), sharex=True, layout="constrained")
separate.plot(ax=panels[0]).set_xlabel("mean, with a variance for each series")
shared.plot(ax=panels[1]).set_xlabel("mean, with variances from one distribution")
print("largest share of the information:", separate.units["information"].max(), shared.units["information"].max())

# %%
# What to conclude
# ----------------
# If one unit's curve towers over the rest, ask whether its density is a fair stand-in for the
# probability of what was recorded. If no unit stands out but each has parameters of its own, check
# :func:`unitlik.replication`, and modify the profile or give those parameters a distribution.
