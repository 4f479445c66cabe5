"""
Which states say that poverty goes with murder?
===============================================

A regression table gives one slope for the 50 US states and the District of Columbia. Do they all
say so, or only a few?

The data are statsmodels' ``statecrime``, for 2009, from the American Statistical Abstracts:
murders per 100,000 people, and the percentages in poverty and in urban areas.
"""

# %%
# One call
# --------
# Importing unitlik gives every statsmodels result a ``contributions`` method.

from pathlib import Path

import statsmodels.api as sm
import statsmodels.formula.api as smf

import unitlik

crime = sm.datasets.statecrime.load_pandas().data
results = smf.ols("murder ~ poverty + urban", crime).fit()
c = results.contributions("poverty")
print(c.summary())

# %%
# The picture
# -----------
# Each line is one state's log-likelihood for the slope, and the lines add up to the dashed curve.
# Most are nearly level: those states have little to say. The District of Columbia climbs steeply to
# the right, so it wants a much larger slope than the estimate.

ax = c.plot()
ax.set_xlabel("murders per 100,000, for each point of poverty")
ax.figure.savefig("states.png", dpi=150)

# %%
# Does it matter?
# ---------------
# ``drop`` fits again without a unit. The other curves move too, because the District had also
# inflated the residual spread against which they were judged.

without = c.drop("District of Columbia")
print(f"with:    {c.estimate:.2f} {c.conf_int()}")
print(f"without: {without.estimate:.2f} {without.conf_int()}")
figure = c.plot_drop("District of Columbia")

# %%
# What to conclude
# ----------------
# The association does not rest on the District, but about a quarter of its size does. A city among
# states is a reason to report both slopes. ``report`` puts all of this on one page to share.

Path("states.txt").write_text(f"{c.summary()}\n", encoding="utf-8")
page = unitlik.report(c, "states.html")
print(f"Wrote states.png, states.txt and states.html in the folder {Path.cwd().name}")
