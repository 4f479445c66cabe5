"""
Pre-validation: folds as units
==============================

Does a predictor built from gene expression add to a clinical one? Judged on the cases that built it, it
always seems to. Pre-validation (Tibshirani and Efron's method) splits the cases into folds, predicts each
fold from the others, and then fits one logistic regression to all the cases.

That last fit multiplies the folds' likelihoods together, so we can look at what each fold says. It also
assumes two things: that the coefficient is common to the folds, and that the folds are independent.

The data here are **simulated**, and the genes are pure noise. The seed was chosen as one for which
the usual test finds an effect.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import statsmodels.api as sm
from scipy import special, stats

import unitlik  # noqa: F401

rng = np.random.default_rng(10)
genes = rng.normal(size=(78, 500))
clinical = rng.normal(size=78)
outcome = rng.binomial(1, special.expit(0.8 * clinical))
fold = np.arange(78) // 6 + 1

# %%
# The pipeline
# ------------
# For each of 13 folds, the other 72 cases pick the genes whose correlation with the outcome is at least 0.3
# in size. Each case in the fold then goes to the nearer of the two classes' centroids.


def analyse(y):
    signature = np.empty(len(y))
    for held_out in range(1, 14):
        train, known = genes[fold != held_out], y[fold != held_out]
        correlation = (known - known.mean()) @ train / (len(known) * known.std() * train.std(axis=0))
        chosen = np.abs(correlation) >= 0.3
        centroids = np.array([train[known == label][:, chosen].mean(axis=0) for label in (0, 1)])
        distances = ((genes[fold == held_out][:, None, chosen] - centroids) ** 2).sum(axis=2)
        signature[fold == held_out] = distances.argmin(axis=1)
    design = pd.DataFrame({"const": 1.0, "clinical": clinical, "signature": signature})
    return sm.Logit(y, design).fit(disp=0).contributions("signature", by=pd.Series(fold, name="fold"))


c = analyse(outcome)
naive = c.test(0)
print(f"estimate {c.estimate:.2f}, likelihood-ratio p = {naive.pvalue:.3f}")
c.plot()

# %%
# Six cases are too few to fit the model to, but each fold still has a curve that shows how it moves the
# pooled result. It looks like a finding.
#
# Are the folds independent?
# --------------------------
# No: each fold's signature was learnt from the other folds' outcomes, so the sum is not a true likelihood
# and χ² does not apply. Simulating from the last regression alone would miss that. So we draw outcomes
# that depend on the clinical predictor only, and run the *whole pipeline* on each.

risk = sm.Logit(outcome, sm.add_constant(clinical)).fit(disp=0).predict()


def pipeline(rng):
    return analyse(rng.binomial(1, risk))


calibration = c.calibrate(199, rng=1, simulate=pipeline, progress=False, statistic=lambda each: each.test(0).statistic)
false_alarms = np.mean(calibration.simulated > stats.chi2.ppf(0.95, 1))
print(f"the usual 5% test rejects {false_alarms:.0%} of the time; calibrated p = {calibration.pvalue:.2f}")

_, ax = plt.subplots(layout="constrained")
sns.ecdfplot(x=calibration.simulated, complementary=True, label="the whole pipeline, with no effect", ax=ax)
sizes = np.linspace(0, 12, 200)
ax.plot(sizes, stats.chi2.sf(sizes, 1), color="grey", linestyle="--", label="χ²(1)")
ax.axvline(naive.statistic, color="C1", label="these data")
ax.set(xlim=(0, 12), xlabel="likelihood-ratio statistic", ylabel="chance of a larger one")
ax.legend(frameon=False)
sns.despine(ax=ax)

# %%
# Is the coefficient common?
# --------------------------
# Each fold's signature is a different function of the genes, so there is no reason for it to be. The test of
# a common coefficient against one for each fold needs the same generator.

heterogeneity = c.heterogeneity(n_sims=59, rng=2, simulate=pipeline)
print(heterogeneity)
heterogeneity.plot()

# %%
# What to conclude
# ----------------
# The folds do not disagree by more than chance, though with six cases each they could hardly be seen to. The
# pooled finding, however, does not survive: with noise for genes, the pipeline gives a statistic this large
# far more often than χ² says. Use the curves to see where a pre-validated result comes from, and a simulation
# of the whole pipeline for its p-value.
