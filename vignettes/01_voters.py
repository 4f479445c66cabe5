"""
Is anything wrong, where, and does it matter?
=============================================

A logistic regression says that conservative voters chose Dole over Clinton in 1996, and gives one
odds ratio for all 944 of them. Does it hold for everyone?

The data are statsmodels' ``anes96``, from the American National Election Studies. Voters placed
themselves and each candidate on a scale from 1 (very liberal) to 7 (very conservative).
"""

# %%
# Is anything wrong?
# ------------------
# Importing unitlik gives every statsmodels result a ``contributions`` method. Its summary opens with
# a verdict: no voter is odder than chance allows, and the conclusion turns on none of them.

from pathlib import Path

import statsmodels.api as sm
import statsmodels.formula.api as smf
from matplotlib import pyplot as plt

import unitlik

survey = sm.datasets.anes96.load_pandas().data
voters = survey[["vote", "age", "educ", "income"]].assign(
    ideology=survey.selfLR,
    gap=survey.DoleLR - survey.ClinLR,  # how far to Clinton's right the voter puts Dole
)
results = smf.logit("vote ~ ideology + age", voters).fit(disp=0)
c = results.contributions("exp(ideology)")
print(c.summary())

# %%
# Where?
# ------
# One row among 944 can say little, but many rows that are alike can. ``scan`` asks whether the odds
# ratio differs along any column, in the model or not, and allows for how many it tried.

scan = c.scan()
print(scan.summary())

# %%
# Ideology decides the votes of those who see the candidates as far apart. For those who put Dole
# level with Clinton or to his left, the odds ratio is below 1. On the left are the three groups' own
# log-likelihood curves, which add up to the dashed one. On the right is the estimate along the column.

voters["sees"] = "Dole a little to the right"
voters.loc[voters.gap <= 0, "sees"] = "Dole level or to the left"
voters.loc[voters.gap > 2, "sees"] = "Dole far to the right"
by_view = results.contributions("exp(ideology)", by=voters.sees)

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
by_view.plot(ax=left)
c.plot_along("gap", ax=right)
figure.savefig("voters.png", dpi=100)

# %%
# Does it matter?
# ---------------
# A finding is a lead, so put it in the model. The odds ratio runs from 0.4 to 7.5 across the groups, and
# the pooled 3.3 describes few voters. The theory that people choose the nearer candidate predicts this.

print(by_view.heterogeneity().summary())
tests = unitlik.anova(smf.logit("vote ~ ideology * gap + age", voters).fit(disp=0))
print(tests[["statistic", "df", "pvalue"]])

# %%
# ``report`` puts the verdict, the table and the scan on one page to share.

Path("voters.txt").write_text(f"{c.summary()}\n{scan.summary()}\n", encoding="utf-8")
page = unitlik.report(results, "voters.html")
print(f"Wrote voters.png, voters.txt and voters.html in the folder {Path.cwd().name}")
