"""How far the estimate moves without each unit: by a refit where that is needed or cheap, else by a Newton step."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from unitlik.checks.leave_out import QuadraticExpansion
from unitlik.errors import SearchError
from unitlik.focus.averages import Averaging
from unitlik.focus.base import Focus
from unitlik.focus.imputations import foci_of
from unitlik.focus.resolve import check_estimable
from unitlik.inference.profile import Profile
from unitlik.inference.solver.geometry import norms
from unitlik.inference.solver.modes import modes_of
from unitlik.inference.solver.trust_region import Maximum, TrustRegion
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import LinearModel, eliminated_levels
from unitlik.likelihood.penalty_unit import data_part
from unitlik.likelihood.units import Units
from unitlik.numerics.arrays import ALL, Array, by_blocks, quiet
from unitlik.numerics.progress import counting

_FEW_UNITS, _FEW_TERMS = 40, 1000
_MOST_REFITS = 10
_CANDIDATES = 3
_CHEAP_ROWS = 500_000  # in all the refits together
_TRUSTED_STEP = 0.5  # standard errors
_LIKE_ERROR = 3  # the factor within which a refit's standard error is like the whole fit's


@runtime_checkable
class Average(Protocol):
    """A focus that averages the model's mean over rows."""

    recipe: Averaging


@quiet
def shifts(expansion: QuadraticExpansion, term_of_row: Array | None, conflict: Array) -> Array:
    """Return each unit's estimate without it, minus the estimate, or NaN where the others cannot estimate it.

    A few units are all refitted. Of many, those with the longest steps are, and the one in most conflict.
    """
    profile, units = expansion.profile, expansion.units
    if profile.is_flat:
        return np.zeros(len(units))
    likelihood, focus, of_row = profile.likelihood, profile.focus, units.of_row(term_of_row)
    averages = focus.take(np.arange(len(of_row))) is not focus
    position = _stepped(expansion, of_row, averages) if np.isfinite(profile.peak) else np.full(len(units), profile.peak)
    exact = isinstance(likelihood, LinearModel) and not averages
    if not exact and len(units) > 1:
        for unit in counting(_to_refit(profile, units, position, conflict), "refits"):
            position[unit] = _refitted(profile, units.of_term != unit, of_row != unit, position[unit])
    estimate = focus.axis.value(profile.peak)
    return by_blocks(
        lambda some: np.where(position[some] == profile.peak, 0.0, focus.axis.value(position[some]) - estimate),
        len(units),
    )


@quiet
def shift_without_penalty(profile: Profile) -> float:
    """Return the data's own estimate minus the penalised one, or NaN if the data give none."""
    try:
        plain = Profile(data_part(profile.likelihood), profile.focus)
    except (ValueError, SearchError):
        return np.nan
    value = profile.focus.axis.value
    return np.nan if plain.is_flat else float(value(plain.peak) - value(profile.peak))


@quiet
def largest_shifts(profiles: Sequence[Profile], units: Units) -> tuple[Array, Array]:
    """Return for profiles of parameters the unit that moves each most, or -1 if none does, and that shift."""
    likelihood, places = profiles[0].likelihood, [each.focus.uses[0] for each in profiles]
    expansion = QuadraticExpansion(profiles[0], units, with_scale=False)
    steps = np.zeros((len(places), len(units)))
    for which, found in expansion.steps():
        steps[:, which] = expansion.basis[places] @ found.moves.T
    few = len(units) <= _FEW_UNITS and len(units) * likelihood.n_terms <= _CHEAP_ROWS
    few |= not likelihood.concave and len(units) * likelihood.n_terms <= _CHEAP_ROWS
    rests: dict[int, Likelihood] = {}
    for profile, row in zip(counting(profiles, "shifts"), steps, strict=True):
        rough = few or not profile.is_regular or np.abs(row).max() > _TRUSTED_STEP * profile.step
        if rough and len(units) > 1 and not isinstance(likelihood, LinearModel):
            for unit in np.argsort(-np.abs(row))[:_CANDIDATES]:
                row[unit] = _shared_refit(profile, units, unit, rests) - profile.mode.theta[profile.focus.uses[0]]
    np.nan_to_num(steps, copy=False, nan=0, posinf=np.inf, neginf=-np.inf)
    movers = np.abs(steps).argmax(axis=1)
    moved = steps[np.arange(len(steps)), movers]
    return np.where(moved == 0, -1, movers), moved


def _shared_refit(profile: Profile, units: Units, unit: int, rests: dict[int, Likelihood]) -> float:
    """Return a parameter's estimate without a unit. `rests` keeps the likelihoods, and so their maxima."""
    try:
        if unit not in rests:
            rests[unit] = profile.likelihood.take(np.flatnonzero(units.of_term != unit))
        check_estimable(profile.focus, rests[unit])
        return float(profile.focus.axis.value(_peak(profile, rests[unit], profile.focus, modes_of(rests[unit]))))
    except (ValueError, SearchError):
        return np.nan


def _peak(whole: Profile, rest: Likelihood, focus: Focus, modes: Sequence[Maximum]) -> float:
    """Return the position of a refit's estimate, or NaN if there is none.

    A profile is needed only where parameters are infinite, and the focus may be so too.
    """
    mode = modes[0]
    if mode.flat.size:
        error = norms(focus.gradient(mode.theta[None])[0] @ rest.basis @ mode.spread)
        as_before = whole.is_regular and mode.flat.shape == whole.mode.flat.shape
        if not (as_before and whole.step / _LIKE_ERROR < error < whole.step * _LIKE_ERROR):
            profile = Profile(rest, focus, modes)
            return np.nan if profile.is_flat else profile.peak
    return float(focus.position(mode.theta[None])[0])


def _stepped(expansion: QuadraticExpansion, of_row: Array, averages: bool) -> Array:
    profile, units, focus = expansion.profile, expansion.units, expansion.focus
    # A curved average over the rows would cost a pass over them for each unit.
    costly = averages and not focus.flat_levels and len(units) * profile.likelihood.n_terms > _CHEAP_ROWS
    position = expansion.each(linearised=costly).position
    recipes = [each.recipe for each in foci_of(focus) if averages and isinstance(each, Average)]
    for recipe in recipes:
        position += _change_of_average(recipe, profile.peak_theta, of_row, focus.axis.is_log) / len(recipes)
    return position


def _change_of_average(recipe: Averaging, theta: Array, of_row: Array, logged: bool) -> Array:
    """Return how an average changes, at fixed parameters, when each unit's rows leave it."""
    first, second = ([each(theta[None], ALL) for each in setting] for setting in recipe.settings)
    if recipe.kind == "slope":
        rates = [k for k, each in enumerate(recipe.settings[1]) if each.design is not None]
        rows = [0, sum(recipe.mean(first, 1).first[k] * second[k] for k in rates)]
    else:
        rows = [recipe.mean(each, 0).value for each in (first, second)]
    totals = [
        np.bincount(of_row, np.where(recipe.weights > 0, recipe.weights * np.ravel(each), 0)) for each in (*rows, 1)
    ]
    low, high, weight = (each.sum() - np.r_[0, each] for each in totals)
    values = high / low if recipe.kind == "ratio" else (high - low) / weight
    values = np.log(values) if logged else values
    return values[1:] - values[0]


def _to_refit(profile: Profile, units: Units, position: Array, conflict: Array) -> Array:
    n_terms = profile.likelihood.n_terms
    if len(units) <= _FEW_UNITS and len(units) * n_terms <= _CHEAP_ROWS:
        return np.arange(len(units))
    lengths = by_blocks(lambda some: np.nan_to_num(np.abs(position[some] - profile.peak) / profile.step), len(units))
    # A long step can have any sign and size, and at a boundary so can a short one.
    long = np.flatnonzero(lengths > _TRUSTED_STEP * profile.is_regular)
    longest = long[np.argsort(-lengths[long])[:_MOST_REFITS]]
    return np.union1d(longest, [np.argmax(conflict)]) if len(units) <= 1000 or not profile.is_regular else longest


def _refitted(profile: Profile, terms: Array, rows: Array, stepped: float) -> float:
    try:
        rest, focus = profile.likelihood.take(np.flatnonzero(terms)), profile.focus.take(np.flatnonzero(rows))
    except (ValueError, SearchError):
        # The rest fit perfectly, or are too few. The Newton step is then reliable only if the likelihood is concave.
        return stepped if profile.likelihood.concave else np.nan
    try:
        check_estimable(focus, rest)
        # After a short step the same local maximum is the highest, so no others are looked for.
        near = abs(stepped - profile.peak) < _TRUSTED_STEP * profile.step and not profile.mode.flat.size
        if near and len(profile.modes) == 1:
            return _peak(profile, rest, focus, [TrustRegion(rest, profile.mode.theta).run()])
        return _peak(profile, rest, focus, _modes_of_part(profile.likelihood, terms, rest))
    except (ValueError, SearchError):
        return np.nan


def _modes_of_part(whole: Likelihood, terms: Array, part: Likelihood) -> list[Maximum]:
    """Return the maxima of the terms in a mask. A small fit keeps them, since all its foci make the same refits."""
    if whole.n_terms > _FEW_TERMS or eliminated_levels(whole):
        return modes_of(part)
    known = whole._modes_of_parts = whole._modes_of_parts or {}
    if (key := terms.tobytes()) not in known:
        known[key] = modes_of(part)
    return known[key]
