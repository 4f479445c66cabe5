"""
What the prior says, and what the data say
==========================================

On the log scale, the prior is one more curve that adds to the units' curves. How much of a posterior
comes from each?

All the counts here are made up. The examples follow K. O'Rourke's "Drawing inference" (2011).
"""

# %%
# A common proportion
# -------------------
# Five batches are thought to share one failure rate, and its prior is Beta(½, ½). The prior is red,
# the likelihood blue and the posterior purple, with the batches beneath them.

import numpy as np
import pandas as pd
from scipy import stats

import unitlik

batches = pd.DataFrame({"events": [0, 1, 2, 1, 5], "total": [12, 20, 18, 15, 15]}, index=list("ABCDE"))


def binomial(params, data):
    return stats.binom.logpmf(data["events"], data["total"], params["p"])


fit = unitlik.fit(binomial, batches, start={"p": 0.1}, bounds={"p": (0, 1)})
c = fit.contributions("p", prior={"p": stats.beta(0.5, 0.5)})
ax = c.plot()
print(c.summary())

# %%
# The prior is nearly level where the likelihood is high, so the posterior is nearly the likelihood.
# Batch A, with no failures, has a curve that only falls, and batch E wants a far higher rate.
#
# A prior that conflicts
# ----------------------
# Suppose that the maker is sure of a rate near 2%. The posterior then settles between the two, at
# values that neither the prior nor the data favour, and the conflict p-value says so.

firm = fit.contributions("p", prior={"p": stats.beta(4, 196)})
ax = firm.plot()
print(f"95% credible interval {firm.credible_int()}, prior-data conflict p = {firm.prior_conflict:.3f}")

# %%
# A trial with no events
# ----------------------
# None of 10 treated patients and none of 40 controls had the event. The profile likelihood of the log
# odds ratio is flat, since risks of 0 fit perfectly whatever their ratio.
#
# Now give each risk a Beta(½, ½) prior. Together they imply a prior for the log odds ratio, which is
# symmetric about 0. The integrated likelihood is not flat: 40 patients without an event rule out a
# high risk more firmly than 10 do, so it favours harm.

trials = pd.DataFrame(
    {
        "study": ["no events", "other trial"],
        "treated_events": [0, 3],
        "treated_total": [10, 40],
        "control_events": [0, 9],
        "control_total": [40, 42],
    }
)
risks = {"treated_risk": stats.beta(0.5, 0.5), "control_risk": stats.beta(0.5, 0.5)}
empty = unitlik.meta.two_by_two(trials[:1], effects="common", conditional=False).contributions(
    prior=risks, grid=np.linspace(-12, 16, 141)
)
figure = empty.plot_methods(["profile", "integrated"])
print(f"The integrated likelihood peaks at a log odds ratio of {empty.estimate:.2f}")

# %%
# Beside a trial that has events, the empty one pulls the pooled estimate towards harm.

both = unitlik.meta.two_by_two(trials, effects="common", conditional=False).contributions(prior=risks)
ax = both.plot(highlight=["no events", "other trial"])
print(both.units[["pull", "information"]].round(2))

# %%
# What to conclude
# ----------------
# Draw the prior that is implied for the focus, and not only the priors that were typed. A prior on
# the other parameters also shapes the likelihood: the empty trial's whole curve comes from the priors
# and the sizes of its arms.
