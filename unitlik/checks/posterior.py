"""The prior and the posterior on the scale that users see, and the parts of an integrated curve.

The Laplace term is what Laplace's approximation to the integral over the other parameters adds to the
profile (Tierney and Kadane 1986).
"""

import numpy as np
import pandas as pd

from unitlik.focus.base import Axis
from unitlik.inference.bayes.bayesian import CurveWithPrior
from unitlik.inference.curve import Curve
from unitlik.inference.profile import Profile
from unitlik.numerics.arrays import Array, quiet


@quiet
def per_value(axis: Axis, log_density: Array, t: Array) -> Array:
    """Turn a log density of the position into one of the value."""
    values = log_density - np.log(np.abs(axis.rate(t)))
    return np.where(np.isfinite(t) & (log_density != -np.inf), values, -np.inf)


def holds_prior(curve: Curve) -> bool:
    """Return whether the pooled curve includes a prior that could not be divided out."""
    return isinstance(curve, CurveWithPrior) and curve.holds_prior


@quiet
def prior_and_posterior(curve: Curve, t: Array, on_log_axis: bool) -> dict[str, Array]:
    """Return the log "prior" and "posterior" at positions, each 0 at its own highest, where there are such.

    They are densities along the axis that is drawn, so that a prior which is symmetric there looks so.
    """
    if not isinstance(curve, CurveWithPrior):
        return {}
    densities = ({} if curve.holds_prior else {"prior": curve.log_prior(t)}) | {"posterior": curve.log_posterior(t)}
    lines = {name: per_value(Axis() if on_log_axis else curve.focus.axis, each, t) for name, each in densities.items()}
    return {name: y - y[np.isfinite(y)].max() for name, y in lines.items() if np.isfinite(y).any()}


@quiet
def laplace_split(curve: CurveWithPrior, unscaled: Profile, t: Array) -> pd.DataFrame:
    """Return an integrated curve as the profile, the Laplace term and the remainder, with a row for each position."""
    # Where the estimate is infinite, the parts are measured from a finite place.
    t = np.r_[curve.peak if np.isfinite(curve.peak) else curve.anchor, t]
    integrated, profile = curve.pooled(t), unscaled.pooled(t) / curve.variance_ratio
    known, laplace, error = np.isfinite(integrated), np.full(len(t), np.nan), np.full(len(t), np.nan)
    laplace[known], error[known] = curve.laplace(t[known]), curve.error(t[known])
    profile += integrated[0] - profile[0]
    laplace += integrated[0] - laplace[0] - profile
    columns = {"profile": profile, "laplace": laplace, "remainder": integrated - profile - np.nan_to_num(laplace)}
    return pd.DataFrame(columns | {"integrated": integrated, "error": error}).iloc[1:]
