"""
Is the new treatment worth its cost, and who says so?
=====================================================

A trial records each patient's cost and quality-adjusted life years (QALYs). At 20,000 a QALY, is the
new treatment worth adopting? The answer rests on two means, two variances and a slope in each arm,
and yet each patient has just one curve for it.

All the data are simulated. The first trial has 50 patients an arm, and a true net benefit of 1,400.
"""

# %%
# The trial
# ---------

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import unitlik

rng = np.random.default_rng(11)
new = np.repeat([0, 1], 50)
cost = rng.normal(4000 + 1000 * new, 900)
qalys = rng.normal(0.60 + 0.12 * new - 3e-5 * (cost - 4000 - 1000 * new), 0.11)
trial = pd.DataFrame({"arm": np.where(new, "new", "usual care"), "cost": cost.round(), "qalys": qalys.round(3)})


def analyse(data):
    return unitlik.cost_effectiveness(data, cost="cost", effect="qalys", arm="arm", control="usual care")


fit = analyse(trial)
print(fit.summary())

# %%
# The three usual pictures
# ------------------------
# All come from the one likelihood, so they agree: the band for net benefit leaves 0, and the
# acceptability curve passes 0.975, exactly at the ICER's upper limit.

figure, axes = plt.subplots(1, 3, figsize=(16, 4.8), layout="constrained")
fit.plot_plane(20_000, ax=axes[0])
fit.plot_net_benefit(20_000, ax=axes[1])
fit.plot_acceptability(20_000, ax=axes[2])

# %%
# With and without an outlier
# ---------------------------
# Now suppose that patient 70 had a costly complication, and was left in a state worse than death. On
# the left the patients replicate each other. On the right one curve climbs on its own.

complicated = trial.copy()
complicated.loc[70, ["cost", "qalys"]] = 19_000, -0.2
clean = fit.contributions(unitlik.nmb(20_000))
outlying = analyse(complicated).contributions(unitlik.nmb(20_000))

figure, axes = plt.subplots(1, 2, figsize=(12, 4.8), layout="constrained")
clean.plot(ax=axes[0]).set_title("as simulated")
outlying.plot(ax=axes[1]).set_title("with a complication")

dropped = outlying.drop(70)
for name, each in {"as simulated": clean, "with the complication": outlying, "without that patient": dropped}.items():
    print(f"{name:22} {each.estimate:6.0f} {each.conf_int()}")

# %%
# An outlier that net benefit cannot see
# --------------------------------------
# A patient who costs 8,000 more and gains 0.4 QALYs more has the same net benefit at 20,000, and so the
# same curve. The curves for incremental cost show that patient at once.

hidden = trial.copy()
hidden.loc[60, ["cost", "qalys"]] += [8000, 0.4]
benefit = analyse(hidden).contributions(unitlik.nmb(20_000))
extra_cost = analyse(hidden).contributions(unitlik.incremental_cost())

figure, axes = plt.subplots(1, 2, figsize=(12, 4.8), layout="constrained")
benefit.plot(ax=axes[0], highlight=[60])
extra_cost.plot(ax=axes[1])

# %%
# What the curves say
# -------------------
# As simulated, the interval for net benefit is above 0, and no patient stands out. One complication
# among 100 patients takes the interval across 0. That is no reason to delete the patient, since
# complications are part of what a treatment costs. It does say that the decision turns on how often they
# occur, which a trial of this size cannot tell. Look at cost and effect as well as net benefit.

# %%
# A trial as it is really run
# ---------------------------
# Now 30 practices are randomised to three arms. A fifth of the patients use no care and cost nothing, the
# other costs are skewed, and some QALYs are missing. ``cluster=`` allows for the practices, and gamma
# costs with zeros get a two-part model. A patient with a cost but no QALYs is kept.

practice = np.repeat(np.arange(30), rng.integers(8, 25, 30))
arm = np.array(["usual care", "leaflet", "nurse visits"])[practice % 3]
mean_cost = np.array([2500, 3300, 3900])[practice % 3] * rng.lognormal(0, 0.1, 30)[practice]
mean_qalys = np.array([0.60, 0.61, 0.72])[practice % 3] + rng.normal(0, 0.03, 30)[practice]
practices = pd.DataFrame({"practice": practice, "arm": arm})
practices["cost"] = rng.gamma(2, mean_cost / 2) * (rng.random(len(arm)) > 0.2)
practices["qalys"] = np.where(rng.random(len(arm)) < 0.05, np.nan, rng.normal(mean_qalys, 0.15))

three = unitlik.cost_effectiveness(
    practices, "cost", "qalys", control="usual care", cluster="practice", cost_family="gamma"
)

# %%
# The table and figure for the paper
# ----------------------------------
# The arms are in order of cost, and each is compared with the efficient arm before it. Save the table
# with ``to_csv`` or ``to_latex``, and the figure with ``savefig``.

paper = three.table(20_000, text=True)
print(paper.T.to_string())

figure, axes = plt.subplots(1, 2, figsize=(12, 4.8), layout="constrained")
three.plot_plane(20_000, ax=axes[0]).set_title("A. Cost-effectiveness plane", loc="left")
three.plot_acceptability(20_000, ax=axes[1]).set_title("B. Acceptability curves", loc="left")
for ax, name in zip(axes, ["incremental QALYs (against usual care)", "willingness to pay for a QALY"], strict=True):
    ax.set_xlabel(name)
