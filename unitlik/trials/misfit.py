"""Where an arm's fitted mean is far from its patients' own, which shows that it rests on the family of the costs."""

import numpy as np

from unitlik.focus.trials import Increment
from unitlik.models.trials.trial import Trial
from unitlik.numerics.arrays import Array
from unitlik.wording import number

# In standard errors of the observed mean.
_FAR = 0.5


def misfit_notes(trial: Trial, theta: Array) -> list[str]:
    """An arm with missing outcomes is passed over, since its observed mean is not the one to be estimated."""
    notes, effects_vary = [], True
    for arm in trial.compared:
        own = trial.take(np.flatnonzero(trial.arm == arm))
        effects_vary &= bool(np.nanstd(own.effect.values) > 0)
        for what, values in (("cost", own.cost.values), ("effect", own.effect.values)):
            error = values.std() / np.sqrt(len(values))
            fitted = Increment(own, what == "cost", [(arm, 1.0)]).value(theta[None])[0] if error > 0 else np.nan
            if abs(fitted - values.mean()) > _FAR * error:
                notes.append(
                    f"The fitted mean {what} in arm {trial.arms[arm]}, {number(fitted)}, is far from the observed "
                    f"{number(values.mean())}, because it assumes that costs are {trial.cost_family.name}."
                )
    if not notes or (trial.cost_family.is_normal and not trial.binary):
        return []
    options = ["cost_family='normal'"] * (not trial.cost_family.is_normal)
    options += ["effect_family='normal'"] * (trial.binary and effects_vary)
    return [" ".join([*notes, f"Compare the fit with {' and '.join(options) or 'another cost_family'}."])]
