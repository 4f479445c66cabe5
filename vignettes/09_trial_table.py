"""
From a trial's fit to its table, figure and report
==================================================

Four centres gave 602 patients indomethacin or a placebo, to prevent pancreatitis after an endoscopic
procedure (ERCP). The paper needs a table of odds ratios, the risk in each arm, a forest plot, and
some assurance that no one centre is behind the result.

The counts are from Elmunzer and others (2012), as ``indo_rct`` in the R package medicaldata has them.
``sod`` marks a suspected dysfunction of the sphincter of Oddi.
"""

# %%
# The table
# ---------

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf

import unitlik

counts = pd.DataFrame(
    {
        "site": np.repeat(["UM", "IU", "UK", "Case"], 4),
        "arm": np.tile(["placebo", "placebo", "indomethacin", "indomethacin"], 4),
        "sod": np.tile([0, 1], 8),
        "events": [10, 15, 4, 7, 2, 24, 0, 15, 0, 1, 0, 1, 0, 0, 0, 0],
        "patients": [45, 42, 34, 43, 11, 196, 10, 196, 3, 9, 2, 8, 1, 0, 1, 1],
    }
)
trial = counts.loc[counts.index.repeat(counts.patients)]
trial["pancreatitis"] = (trial.groupby(level=0).cumcount() < trial.events).astype(int)
trial = trial.drop(columns=["events", "patients"]).reset_index(drop=True).rename_axis("patient")
trial["arm"] = pd.Categorical(trial.arm, ["placebo", "indomethacin"])
trial["site"] = pd.Categorical(trial.site, ["UM", "IU", "UK", "Case"])

results = smf.glm("pancreatitis ~ arm + sod + site", trial, family=sm.families.Binomial()).fit()
table = unitlik.table(results, exponentiate=True)
print(table[["estimate", "lower", "upper", "pvalue"]].round(3))

# %%
# Indomethacin halves the odds. Case had three patients and no event, so its odds ratio is 0, with an
# upper limit all the same. The three site coefficients are better tested together.

tests = unitlik.anova(results)
print(tests[["statistic", "df", "pvalue"]].round(4))
unitlik.plot_table(table)

# %%
# The risk in each arm
# --------------------
# Trials print the adjusted risks beside their difference. Each is the average over all 602 patients,
# had they all been in that arm.

foci = {arm: unitlik.mean(at={"arm": arm}) for arm in ["placebo", "indomethacin"]}
found = {
    name: results.contributions(focus) for name, focus in (foci | {"difference": unitlik.difference("arm")}).items()
}
risks = pd.DataFrame({name: [c.estimate, *c.conf_int()] for name, c in found.items()}, ["estimate", "lower", "upper"]).T
print(risks.round(3))

# %%
# Centre by centre
# ----------------
# The centres differ in their risk, but the test finds no sign that they differ in the effect.

by_site = results.contributions("exp(arm[T.indomethacin])", by="site")
heterogeneity = by_site.heterogeneity()
heterogeneity.plot()

# %%
# The report puts the table and the checks on one page for a co-author.

unitlik.report(results, "indomethacin.html")
