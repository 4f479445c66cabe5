"""
Outliers, an interaction, and heavy tails
=========================================

A unit's curve depends on what is done with the other parameters. They can be held at their
estimates, maximised again at each value of the focus, or integrated out. Which shows a problem best?

The first data were contrived by D. Peña ("Combining information in statistical modeling", 1997), as
quoted in K. O'Rourke's "Drawing inference" (2011). The second are simulated. The third are Brownlee's
stack-loss data, from ``statsmodels.datasets``.
"""

# %%
# Three outliers that hide each other
# -----------------------------------
# Ten points lie exactly on y = x, and three more sit together at (17, 25). Leaving out any one of the
# three changes little, since the other two stand in for it.

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from matplotlib import pyplot as plt
from scipy import stats
from statsmodels.miscmodels.tmodel import TLinearModel

import unitlik  # noqa: F401

pena = pd.DataFrame({"x": [*range(1, 11), 17, 17, 17], "y": [*range(1, 11), 25, 25, 25]})
prior = {"x": stats.norm(0, 2), "sigma": stats.halfnorm(0, 5)}
through_zero = smf.ols("y ~ x - 1", pena).fit()
bayes = through_zero.contributions("x", prior=prior)
figure = bayes.plot_methods(highlight=[10])

# %%
# With σ held at its estimate, the three outliers pull to the right and every other row pulls to the
# left. That panel is too narrow for inference, but it is the clearest. In the other two, σ grows as
# the slope moves away, which forgives misfit and bends the curves together.

estimated = through_zero.contributions("x", method="estimated")
print(estimated.units[["pull", "peak", "conflict"]].round(2))

# %%
# An intercept blurs the picture, because the line can now tilt to meet the outliers.

with_intercept = smf.ols("y ~ x", pena).fit()
figure = with_intercept.contributions("x", prior=prior | {"Intercept": stats.norm(0, 2)}).plot_methods(highlight=[10])

# %%
# An interaction
# --------------
# In these simulated data the slope is 1 for men and 0 for women. Under one common slope, the two
# sexes pull against each other: the parameter is not common.

rng = np.random.default_rng(7)
people = pd.DataFrame({"sex": np.repeat(["female", "male"], 20), "x": rng.normal(size=40)})
people["y"] = people.x * (people.sex == "male") + rng.normal(0, 0.6, 40)
ax = smf.ols("y ~ sex + x", people).fit().contributions("x", by="sex").plot(hue="sex", rows=True)

# %%
# Now give each sex its own line, and focus on the men's slope. With σ held fixed the women's curves
# are flat. Under the profile they are not, since the men's slope changes σ, which the women share.
# They are symmetric, so they favour neither direction.

male_slope = smf.ols("y ~ 0 + sex + sex:x", people).fit()
figure = male_slope.contributions("sex[male]:x").plot_methods(["estimated", "profile"], hue="sex")
female_range = {
    method: male_slope.contributions("sex[male]:x", method=method).curves[people.sex == "female"].abs().max(axis=None)
    for method in ("estimated", "profile")
}
print(female_range)

# %%
# Normal or t errors?
# -------------------
# Under normal errors, day 21 of the stack-loss data drags the effect of air flow down. Under t errors
# with 4 degrees of freedom, a row that is far from the line loses its grip.

plant = sm.datasets.stackloss.load_pandas().data.set_axis(range(1, 22))
normal = smf.ols("STACKLOSS ~ AIRFLOW + WATERTEMP + ACIDCONC", plant).fit().contributions("AIRFLOW")
design = sm.add_constant(plant[["AIRFLOW", "WATERTEMP", "ACIDCONC"]])
heavy = TLinearModel(plant["STACKLOSS"], design, fix_df=4).fit(method="bfgs", disp=0).contributions("AIRFLOW")

figure, axes = plt.subplots(1, 2, figsize=(12.5, 4.5), sharey=True, layout="constrained")
for ax, c, title in zip(axes, (normal, heavy), ("normal errors", "t errors"), strict=True):
    c.plot(ax, highlight=[4, 21]).set_xlabel(f"air flow, with {title}")
    print(f"{title}: {c.estimate:.3f} {c.conf_int()}; the pull of day 21 is {c.units.loc[21, 'pull']:.2f}")

# %%
# What to conclude
# ----------------
# Look for conflict in the estimated curves, and report the profile or the integrated interval. When one
# unit conflicts, ask whether a heavier tail explains it. When a whole group does, the model lacks a term.
