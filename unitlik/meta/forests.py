"""What a forest plot shows of each study: its own effect with a confidence interval, and its counts."""

import numpy as np
import pandas as pd

from unitlik.focus.base import Focus
from unitlik.numerics.arrays import Array, quiet


@quiet
def on_scale_of(focus: Focus, effects: Array, n_parameters: int) -> Array:
    """Turn rows of an effect and the ends of its interval into those of a focus that depends on the effect alone."""
    theta = np.zeros((effects.size, n_parameters))
    theta[:, 0] = effects.ravel()
    rising = np.sign(focus.gradient(np.zeros((1, n_parameters)))[0, 0])
    # An end that does not close is the limit of the focus, such as 0 for a ratio.
    values = focus.axis.value(np.where(np.isinf(effects), rising * effects, focus.position(theta).reshape(-1, 3)))
    return np.c_[values[:, 0], np.sort(values[:, 1:])]


def study_counts(reports: pd.DataFrame, codes: Array) -> dict[tuple[str, str], Array]:
    """Return what each study counts, by arm ("" if there is one) and by "events" or "total"."""
    if "treated_events" in reports:
        arms = [(arm, count) for arm in ("treated", "control") for count in ("events", "total")]
        return {(arm.title(), count): reports[f"{arm}_{count}"].to_numpy() for arm, count in arms}
    if "events" in reports:
        return {("", count): reports[count].to_numpy() for count in ("events", "total")}
    if "arm" in reports:
        sizes = {arm: np.where(reports["arm"] == arm, reports["n"], 0) for arm in ("treated", "control")}
        return {(arm.title(), "total"): np.bincount(codes, size) for arm, size in sizes.items()}
    return {("", "total"): reports["n"].to_numpy()} if "n" in reports else {}
