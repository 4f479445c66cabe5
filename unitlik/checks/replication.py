"""How much data stands behind each parameter, and whether too little of it makes the profile mislead.

Many nuisance parameters bias a profile likelihood (Neyman and Scott 1948). The bias is measured here against the
modified profile likelihood (Barndorff-Nielsen 1983).
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from unitlik.checks.tolerances import NO_INFORMATION
from unitlik.errors import SearchError
from unitlik.inference.curve import Curve
from unitlik.inference.default_reference import concerns_variances
from unitlik.inference.modified import Modified, adjustment_for
from unitlik.inference.profile import Profile
from unitlik.inference.solver.geometry import norms
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import HasDesign, eliminated_levels, traits_of
from unitlik.likelihood.source import Source
from unitlik.likelihood.units import Units
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.differences import first_difference, second_difference
from unitlik.numerics.tolerances import ROUNDING

# The profile misleads if the modified likelihood peaks this many standard errors away, or is this much wider.
SHIFT, WIDTH = 0.5, 0.1
# The bias is of the order q / √n standard errors, for q other parameters and n observations. Below this it is ignored.
_SAFE = 0.3
_MANY_UNITS = 10
# The screen passes on anything above this share of the limits, and a table skips it with more parameters than this.
_SCREEN, _MOST_SCREENED = 0.3, 30
# With this many observations for each parameter it is so accurate that it can come near to the half that matters.
_WELL_REPLICATED, _CLOSE_SCREEN = 25, 0.45


@quiet
def replication_table(likelihood: Likelihood, units: Units) -> pd.DataFrame:
    """Return a row per parameter: the observations and units that inform it, and whose it is."""
    rows = []
    for informed in _informing(likelihood):
        members = np.flatnonzero(units.total(informed * likelihood.counts))
        if len(members) <= 1:
            scope = "one unit" if len(members) else "none"
        else:
            scope = "common" if len(members) >= min(_MANY_UNITS, len(units) / 4) else "few units"
        owner = units.labels[members[0]] if len(members) == 1 else None
        rows.append((likelihood.counts @ informed, len(members), scope, owner))
    observations, n_units, scopes, owners = zip(*rows, strict=True)
    whole = np.allclose(observations, np.rint(observations))
    index = pd.Index(likelihood.names, name="parameter")
    columns = {"observations": np.rint(observations).astype(int) if whole else observations, "units": n_units}
    table = pd.DataFrame(columns | {"scope": scopes}, index)
    table["unit"] = pd.Series(list(owners), index, object)
    return table


def _informing(likelihood: Likelihood) -> Iterator[Array]:
    """Yield for each parameter a mask of the terms that depend on it."""
    steps, theta = norms(likelihood.basis), likelihood.neutral
    columns = likelihood.design_columns() if isinstance(likelihood, HasDesign) else {}
    centre = likelihood.terms(theta[None]) if len(columns) < len(theta) else None
    for slot, step in enumerate(steps):
        if not step > 0:
            yield np.zeros(likelihood.n_terms, bool)
        elif slot in columns:
            yield columns[slot] != 0
        else:
            moved = np.tile(theta, (2, 1))
            moved[:, slot] += step * np.array([0.7, -0.4])
            change = np.abs(likelihood.terms(np.clip(moved, *likelihood.bounds)) - centre)
            yield (np.isfinite(change) & (change > ROUNDING)).any(axis=0)


class Distortion(NamedTuple):
    """How the profile differs from the modified likelihood. Places are positions on the focus's axis."""

    modified_peak: float
    shift: float
    """The profile's peak less the modified one, in the modified standard error."""
    width: float
    """The profile's standard error over the modified one."""

    def exceeds(self, share: float = 1.0) -> bool:
        return abs(self.shift) > share * SHIFT or abs(self.width - 1) > share * WIDTH


@quiet
def distortion(source: Source, profile: Profile) -> Distortion | None:
    """Return how the profile misleads, or None if it does not or cannot be judged. The cheap tests come first."""
    likelihood = profile.likelihood
    if not _can_be_judged(profile):
        return None
    if likelihood.structure.dispersions and not concerns_variances(profile):
        return None  # the F distribution allows for few groups, and their modification is slow
    try:
        curve = source.own_curve and source.own_curve(profile, "modified", None)
        if curve is None:
            rough = rough_distortion(profile) if is_poorly_replicated(likelihood) else None
            if rough is None or not rough.exceeds(0.7):
                return None
            if profile.likelihood.hints.smooth is None:  # the whole curve takes thousands of calls of a user's function
                return rough if rough.exceeds() else None
            curve = Modified(profile)
        found = _between(profile, curve)
    except (SearchError, ValueError):  # a caution that cannot be worked out must not cost the user the summary
        return None
    return found if found.exceeds() and np.isfinite(found).all() else None


def _can_be_judged(profile: Profile) -> bool:
    """The modification expands about a regular maximum, and one with next to no curvature is none."""
    return profile.is_regular and bool(np.isfinite(profile.peak)) and not profile.is_nearly_infinite


def is_poorly_replicated(likelihood: Likelihood) -> bool:
    """Return whether there are enough parameters for the profile to be biased."""
    return bool(likelihood.basis.shape[1] - 1 >= _SAFE * np.sqrt(_observations(likelihood)))


def _observations(likelihood: Likelihood) -> float:
    return likelihood.effective_observations() if isinstance(likelihood, HasDesign) else likelihood.n_terms


def may_be_distorted(profiles: Sequence[Profile]) -> Array:
    """Screen profiles of one likelihood. In a GLM the information along each one's tangent rules most of them out."""
    likelihood, mode = profiles[0].likelihood, profiles[0].mode
    if not is_poorly_replicated(likelihood):
        return np.zeros(len(profiles), bool)
    plain = likelihood.concave and traits_of(likelihood).linear_scores and likelihood.structure.dispersion is None
    # With another link the screen leaves out a term, which in a small sample can be most of the adjustment.
    well_replicated = _observations(likelihood) >= _WELL_REPLICATED * len(mode.spread)
    plain = plain and (traits_of(likelihood).canonical or well_replicated)
    too_many = len(profiles) > 1 and len(mode.spread) > _MOST_SCREENED
    linear = np.array([each.focus.flat_levels for each in profiles])
    # Where a factor is eliminated, the profile itself is cheaper than this screen.
    if not (plain and linear.any()) or mode.flat.size or mode.on_boundary or too_many or eliminated_levels(likelihood):
        return np.ones(len(profiles), bool)
    spread = likelihood.basis @ mode.spread
    tangents = np.concatenate([each.focus.gradient(mode.theta[None]) for each in profiles]) @ spread
    tangents = np.r_[-tangents, tangents] / np.tile(norms(tangents), 2)[:, None]
    information = -likelihood.derivatives(mode.theta + tangents @ spread.T, spread, 2).hessian
    variances = (tangents * np.linalg.solve(information, tangents[..., None])[..., 0]).sum(axis=1)
    down, up = np.split((np.linalg.slogdet(information)[1] + np.log(variances)) / 2, 2)
    share = _CLOSE_SCREEN if well_replicated else _SCREEN
    return ~(linear & (np.abs(up - down) / 2 < share * SHIFT) & (np.abs(up + down) / 2 < share * WIDTH))


def rough_distortion(profile: Profile) -> Distortion | None:
    """Return the distortion from a parabola through three values of the adjustment, or None if there is none."""
    if not _can_be_judged(profile):
        return None
    step = min(profile.step, *np.abs(np.subtract(profile.focus.limits, profile.peak)) / 2)
    try:
        down, middle, up = adjustment_for(profile, quick=True)(profile.peak + step * np.array([-1.0, 0.0, 1.0]))
    except (SearchError, ValueError):
        return None
    in_errors = step / profile.step
    curvature = max(1 - second_difference(down, middle, up, in_errors), NO_INFORMATION)
    move = first_difference(down, up, in_errors) / curvature
    return Distortion(profile.peak + move * profile.step, -move * np.sqrt(curvature), np.sqrt(curvature))


def _between(profile: Profile, modified: Curve) -> Distortion:
    step = min(0.2 * profile.step, *np.abs(np.subtract(profile.focus.limits, modified.peak)) / 2)
    error = step / np.sqrt(-modified.pooled(modified.peak + step * np.array([-1.0, 1.0])).sum())
    return Distortion(modified.peak, (profile.peak - modified.peak) / error, profile.standard_error / error)


def has_binary_strata(likelihood: Likelihood) -> bool:
    """Return whether this is a binomial regression in which most parameters are dummies for a few rows each."""
    if not traits_of(likelihood).binomial:
        return False
    shares = np.array([informed.mean() for informed in _informing(likelihood)])
    return bool((shares <= 0.25).sum() >= max(3, len(shares) / 2))
