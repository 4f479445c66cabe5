"""What a review's table and forest plot show of each study: its own effect with an interval, and what it reported."""

import numpy as np
import pandas as pd

from unitlik.focus.base import Focus
from unitlik.numerics.arrays import Array, quiet
from unitlik.tables.headings import ARMS

_COUNTS = ("events", "total", "time", "n", "effects")


@quiet
def on_scale_of(focus: Focus, effects: Array, n_parameters: int) -> Array:
    """Turn effects into the values of a focus that depends on the effect alone."""
    theta = np.zeros((effects.size, n_parameters))
    theta[:, 0] = effects.ravel()
    rising = np.sign(focus.gradient(np.zeros((1, n_parameters)))[0, 0])
    # An end that does not close is the limit of the focus, such as 0 for a ratio.
    return focus.axis.value(np.where(np.isinf(effects), rising * effects, focus.position(theta).reshape(effects.shape)))


def side_by_side(reports: pd.DataFrame, codes: Array) -> pd.DataFrame:
    """Return a row for each study, with columns such as "treated_mean", and without its own estimate."""
    reports = reports.drop(columns=["estimate", "se", "correlation"], errors="ignore")
    if "arm" in reports:
        arms = [reports.set_axis(codes)[reports["arm"].to_numpy() == arm].drop(columns="arm") for arm in ARMS]
        reports = pd.concat([each.add_prefix(f"{arm}_") for arm, each in zip(ARMS, arms, strict=True)], axis=1)
    whole = [name for name in reports if name.rpartition("_")[2] in ("events", "total", "n")]
    return reports.sort_index().astype(dict.fromkeys(whole, int))


def counts_of(reports: pd.DataFrame) -> pd.DataFrame:
    """Return the columns of `side_by_side` that add up over studies."""
    return reports[[name for name in reports if name.rpartition("_")[2] in _COUNTS]]
