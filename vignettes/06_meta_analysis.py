"""
Pooling studies from whatever they reported
===========================================

Studies report empty cells, medians and ranges. The usual tools add 0.5 to the cells and turn the
medians into means. What do the studies say if each is given the likelihood of what it really reported?
"""

# %%
# Rare events
# -----------
# Eighteen trials compared catheters treated against infection with standard ones. The counts are
# bloodstream infections, from Niel-Weise, Stijnen and van den Broek (2007), Intensive Care Medicine 33,
# as distributed in the R package metadat. Six trials have an empty cell.

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from scipy import special, stats

import unitlik

catheters = pd.DataFrame(
    [
        ("Bach 1996", 0, 116, 3, 117),
        ("George 1997", 1, 44, 3, 35),
        ("Maki 1997", 2, 208, 9, 195),
        ("Raad 1997", 0, 130, 7, 136),
        ("Heard 1998", 5, 151, 6, 157),
        ("Collin 1999", 1, 98, 4, 139),
        ("Hannan 1999", 1, 174, 3, 177),
        ("Marik 1999", 1, 74, 2, 39),
        ("Pierce 2000", 1, 97, 19, 103),
        ("Sheng 2000", 1, 113, 2, 122),
        ("Chatzinikolaou 2003", 0, 66, 7, 64),
        ("Corral 2003", 0, 70, 1, 58),
        ("Brun-Buisson 2004", 3, 188, 5, 175),
        ("Leon 2004", 6, 187, 11, 180),
        ("Yucel 2004", 0, 118, 0, 105),
        ("Moretti 2005", 0, 252, 1, 262),
        ("Rupp 2005", 1, 345, 3, 362),
        ("Osma 2006", 4, 64, 1, 69),
    ],
    columns=["study", "treated_events", "treated_total", "control_events", "control_total"],
)
exact = unitlik.meta.two_by_two(catheters, effects="random")
c = exact.contributions("odds_ratio")
print(c.summary())

# %%
# Each line is one trial, and the lines add up to the dashed curve. They share the spread between
# trials, tau, so none of them is that trial's own evidence. The forest plot at the end shows each alone.

ax = c.plot()

# %%
# Adding 0.5 to the tables with an empty cell, and treating each log odds ratio as normal, hides both a
# good part of the benefit and all of the differences between trials.

events, totals = catheters.filter(like="events").to_numpy(), catheters.filter(like="total").to_numpy()
cells = np.c_[events, totals - events]
cells = cells + 0.5 * (cells == 0).any(axis=1, keepdims=True)
corrected = {"estimate": np.log(cells) @ [1, -1, -1, 1], "se": np.sqrt((1 / cells).sum(axis=1))}
usual = unitlik.meta.estimates(corrected, effects="random")
print(pd.DataFrame({"exact": exact.params, "0.5 added": usual.params}).round(2))

# %%
# What does a trial with no events say?
# -------------------------------------
# Its profile likelihood is flat. With a prior on each risk it has an integrated likelihood, and that is
# not flat. In these invented counts trial B saw no events in 10 treated and 40 control patients, so it
# leans towards a higher risk in the arm where less was seen.

two = {
    "study": ["A", "B"],
    "treated_events": [3, 0],
    "treated_total": [40, 10],
    "control_events": [9, 0],
    "control_total": [42, 40],
}
jeffreys = {"control_risk": stats.beta(0.5, 0.5), "treated_risk": stats.beta(0.5, 0.5)}
integrated = unitlik.meta.two_by_two(two, effects="common").contributions("log_odds_ratio", prior=jeffreys)
ax = integrated.plot(highlight=["A", "B"])

# %%
# Medians and ranges
# ------------------
# Thirteen simulated studies of a hospital stay report only its minimum, median and maximum. The stays
# are lognormal with a median of 6 days. The normal family is told that it could hardly have produced
# some of these reports, and its interval misses 6.

rng = np.random.default_rng(6)
sizes = [9, 12, 13, 15, 18, 21, 24, 25, 28, 31, 35, 40, 45]
samples = [rng.lognormal(np.log(6), rng.uniform(0.5, 1.1), n) for n in sizes]
stays = pd.DataFrame([np.quantile(each, [0, 0.5, 1]).round(2) for each in samples], columns=["min", "median", "max"])
stays = stays.assign(study=[f"study {number}" for number in range(1, 14)], n=sizes)

normal = unitlik.meta.summaries(stays, effects="common", family="normal")
lognormal = unitlik.meta.summaries(stays, effects="common", family="lognormal")
print(normal.conflicts)
print("normal:   ", normal.contributions().conf_int())
print("lognormal:", lognormal.contributions("median").conf_int())
ax = lognormal.contributions("median").plot()

# %%
# Any summary, by simulation
# --------------------------
# A summary with no exact likelihood gets one from samples drawn to have exactly that summary. These 13
# reports do have one, so they can test the method, as in the figure of O'Rourke's "Likelihood Basis for
# Multiple Data Sources". The stars lie on the lines.

simulated = unitlik.meta.summaries(stays, effects="common", family="lognormal", monte_carlo=True, draws=200)
print(simulated.monte_carlo.round(2))

grid = np.linspace(1.2, 2.4, 61)
lines = lognormal.contributions(grid=grid).to_frame()
stars = simulated.contributions(grid=grid[::6]).to_frame()
figure, axes = plt.subplots(3, 5, figsize=(9, 5.4), sharex=True, sharey=True, layout="constrained")
for ax, (study, n) in zip(axes.flat, stays[["study", "n"]].to_numpy(), strict=False):
    own = lines[lines["unit"] == study]
    top, marks = own["loglik"].max(), stars[stars["unit"] == study]
    sns.lineplot(x=own["value"], y=own["loglik"] - top, ax=ax)
    sns.scatterplot(x=marks["value"], y=marks["loglik"] - top, marker="*", s=70, color="black", lw=0, ax=ax)
    ax.set(title=f"{study}, n = {n}", xlabel=None, ylabel=None, ylim=(-6, 0.6))
for ax in axes.flat[13:]:
    ax.remove()
figure.supxlabel("log of the median stay: exact (lines) and simulated (stars)")
figure.supylabel("log-likelihood")
sns.despine(figure)

# %%
# What if the reports were chosen?
# --------------------------------
# Suppose that a study was keener to give its median the shorter that was against the true one. The
# likelihood is then multiplied by that chance, and every curve moves.


def keener_if_short(strength):
    return lambda summary, params: special.expit(strength * (params["effect"] - np.log(summary["median"])))


scenarios = {"mildly selective": keener_if_short(2), "strongly selective": keener_if_short(6)}
sensitivity = lognormal.sensitivity(scenarios, "median")
print(sensitivity.round(2))
ax = lognormal.plot_sensitivity(scenarios, "median")

# %%
# For the journal
# ---------------
# Back to the catheters. A review reports the pooled odds ratio, I², and the range for the effect in a new
# trial. That range crosses 1, though the interval for the mean does not.

print(exact.summary())

# %%
# The funnel plot looks for results that went unpublished. Its test is on the trials' sizes, since the
# standard error of an odds ratio depends on the odds ratio itself.

ax = exact.plot_funnel()

# %%
# Last come the table and the figure, which ``table.to_csv`` and ``ax.figure.savefig`` write out. An arrow
# marks a trial that cannot rule out an odds ratio of 0, and the one that is "not estimable" had no infections.

table = exact.table(overall=True)
print(table.round(3).to_string())
ax = exact.plot_forest()
