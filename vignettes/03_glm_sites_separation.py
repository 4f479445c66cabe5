"""
Does the cream work at every clinic?
====================================

Eight clinics compared a cream for an infection with a control, and counted the patients who
responded. A logistic regression says that the cream about doubles the odds. Which clinics say so,
and what does that come to for a patient?

The counts are from Beitler and Landis (1985), as they appear in SAS's example for PROC NLMIXED.
"""

# %%
# One curve for each clinic
# -------------------------
# The fit has a row for each arm of each clinic, and ``by=`` adds up each clinic's rows.

import matplotlib.pyplot as plt
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf

import unitlik

trial = pd.DataFrame(
    {
        "clinic": [f"clinic {number}" for number in range(1, 9)] * 2,
        "arm": ["cream"] * 8 + ["control"] * 8,
        "responded": [11, 16, 14, 2, 6, 1, 1, 4, 10, 22, 7, 1, 0, 0, 1, 6],
        "patients": [36, 20, 19, 16, 17, 11, 5, 6, 37, 32, 19, 17, 12, 10, 9, 7],
    }
)
trial["failed"] = trial.patients - trial.responded
results = smf.glm("responded + failed ~ clinic + arm", trial, family=sm.families.Binomial()).fit()

odds_ratio = results.contributions("exp(arm[T.cream])", by="clinic")
print(odds_ratio.summary())
odds_ratio.plot().set_xlabel("odds ratio, cream against control")

# %%
# The curves say how each clinic moves the pooled answer. The forest plot shows the odds ratio within
# each. Clinics 5 and 6 had no response under control, so they set a floor under their odds ratios and
# no ceiling. Nothing had to be added to their empty cells.

odds_ratio.plot_forest().set_xlabel("odds ratio, cream against control")

# %%
# The clinics differ no more than chance allows. Yet the finding leans on two of them: without
# clinic 3, or without clinic 5, the interval includes 1.

print(odds_ratio.heterogeneity())
without = {clinic: odds_ratio.drop(clinic).conf_int() for clinic in ("clinic 3", "clinic 5")}
print(without)

# %%
# An empty cell
# -------------
# Take clinic 5 alone: 6 of 17 responded to the cream, and 0 of 12 to the control. The estimate is
# infinite, so statsmodels stops at an arbitrary large number, with a Wald p-value near 1. The
# likelihood has no such trouble. It rules out any odds ratio below 2.5. (The forest plot's limit is a
# little lower, because it is corrected for small groups.)

fifth = smf.glm("responded + failed ~ arm", trial[trial.clinic == "clinic 5"], family=sm.families.Binomial()).fit()
separated = fifth.contributions("exp(arm[T.cream])", by="arm")
print(f"Wald p = {fifth.pvalues.iloc[1]:.3f}; likelihood-ratio p = {separated.test(1).pvalue:.3f}")
print(separated.conf_int())

# %%
# The risk difference is finite even here, and has both its limits. Above about 0.23 the control risk
# stays at 0, so its curve is level and the cream arm alone sets the upper limit.

in_fifth = fifth.contributions(unitlik.difference("arm"), by="arm")
arms = ["control", "cream"]
figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
separated.plot(left, highlight=arms).set_xlabel("odds ratio at clinic 5")
in_fifth.plot(right, highlight=arms).set_xlabel("risk difference at clinic 5")

# %%
# What it means for a patient
# ---------------------------
# ``difference`` gives every patient in the trial the cream, then the control, and compares the
# average chances of responding. The unit curves still add up, so the clinics can be read as before.

gain = results.contributions(unitlik.difference("arm"), by="clinic")
print(gain.estimate, gain.conf_int())
gain.plot().set_xlabel("average gain in the chance of responding")

# %%
# A prediction is for one kind of patient. At clinic 6 only one patient in 21 responded, and the
# interval for the chance under the cream is as lopsided as it should be.

at_sixth = results.contributions(unitlik.prediction({"clinic": "clinic 6", "arm": "cream"}), by="clinic")
print(at_sixth.estimate, at_sixth.conf_int())

# %%
# What to conclude
# ----------------
# The cream adds about 13 responses for each 100 patients, with limits of 3 and 23. No clinic
# contradicts that, but clinics 3 and 5 carry most of the case, and a reader should be told so.
