"""Ranking sets of units by what their removal would do, on the second-order expansion and with no refit."""

from collections.abc import Callable, Iterator

import numpy as np

from unitlik.checks.leave_out import After, QuadraticExpansion, solve_steps
from unitlik.numerics.arrays import Array

LARGEST_SET = 20
# The most units that are combined, sets that are scored at each size, and numbers that are held at once.
_POOL = 80
_SOLVES_PER_SIZE = 3000
_ELEMENTS = 2**21
# The number of units of high leverage round which clusters of similar units are formed.
_SEEDS = 8

Merit = Callable[[After], Array]


def ranked(values: Array, most: int | None = None) -> Array:
    """Return the positions of the largest values, largest first, leaving out NaN."""
    usable = np.flatnonzero(~np.isnan(values))
    if most is not None and most < len(usable):
        usable = np.sort(usable[np.argpartition(-values[usable], most)[:most]])
    return usable[np.argsort(-values[usable], kind="stable")]


def promising_sets(expansion: QuadraticExpansion, merit: Merit, largest: int) -> Iterator[tuple[Array, Array]]:
    """Yield, for each size in turn, sets of units (B, size) and their merits, best first.

    It is a beam search, which tries every set where there are few. Units that mask each other do nothing
    one at a time, so clusters of high leverage join the beam at every size, whatever their merit.
    """
    size = max(expansion.basis.shape[1], 1)
    alone = expansion.each(linearised=True)
    pool = _pool(alone, merit, min(_POOL, _ELEMENTS // size**2))
    if not len(pool):
        return
    sums = [expansion.sums(np.flatnonzero(expansion.units.of_term == unit)) for unit in pool]
    gradients, informations = (np.concatenate(each) for each in zip(*sums, strict=True))
    scale_sums, flat = expansion.scale_sums[pool], informations.reshape(len(pool), -1)
    likeness = flat[ranked(np.abs(alone.variance / alone.scale_left)[pool], _SEEDS)] @ flat.T
    clusters = np.argsort(-likeness, axis=1, kind="stable")
    width = max(min(_SOLVES_PER_SIZE, _ELEMENTS // size**2) // len(pool), 1)

    beam = np.empty((1, 0), int)
    for length in range(1, min(largest, LARGEST_SET, len(pool)) + 1):
        parents, added = np.nonzero(~(beam[:, :, None] == np.arange(len(pool))).any(axis=1))
        sets = np.r_[np.c_[beam[parents], added], clusters[:, :length]]
        members = np.zeros((len(sets), len(pool)))
        np.put_along_axis(members, sets, 1, axis=1)
        summed = (members @ flat).reshape(len(sets), *informations.shape[1:])
        steps = solve_steps(members @ gradients, summed, expansion.focus_gradient)
        merits = merit(expansion.after(steps, members @ scale_sums, linearised=True))
        # One set in another order, or with an identical unit in place of another, has the same merit.
        distinct = np.unique(np.round(merits, 9), return_index=True)[1]
        best = distinct[ranked(merits[distinct], width)]
        yield pool[sets[best]], merits[best]
        beam = sets[best]
        if not len(beam):
            return


def _pool(alone: After, merit: Merit, most: int) -> Array:
    """Return the units worth combining: those that help most alone, and those with most leverage."""
    merits = merit(alone)
    leverage = np.where(np.isnan(merits), np.nan, np.abs(alone.variance / alone.scale_left))
    places = np.full(len(merits), np.inf)
    for values, pace in ((merits, 1), (leverage, 1), (-merits, 4)):
        order = ranked(values, most)
        places[order] = np.minimum(places[order], pace * np.arange(len(order)))
    return np.sort(ranked(np.where(np.isfinite(places), -places, np.nan), most))
