"""A logistic regression with a dummy for each stratum, as the conditional likelihood that removes them exactly.

A stratum's number of events is sufficient for its dummy, so the likelihood given that number does not hold the dummy
(Breslow and Day 1980). `conditional` has the formula.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from unitlik.likelihood.source import Source
from unitlik.likelihood.units import constant_within, group_rows
from unitlik.models.conditional import Conditional
from unitlik.models.regressions.families import Binomial
from unitlik.models.regressions.regression import Regression
from unitlik.numerics.arrays import Array
from unitlik.numerics.links import Logit

_FEWEST_DUMMIES = 3
_MOST_TRIALS = 200_000


def conditional_source(source: Source, kept: Array) -> Source | None:
    """Return the source with a term for each stratum, or None if conditioning is not exact for this model.

    The strata are the levels of the largest factor that has none of the `kept` coefficients. The parameters stay
    the same, and those that conditioning removes become aliased.
    """
    model = source.likelihood
    if not (isinstance(model, Regression) and isinstance(model.density, Binomial)):
        return None
    design, offset = model.predictors[0].design, model.predictors[0].offset
    trials = np.ones(model.n_terms) if model.weights is None else model.weights
    counts = np.array([trials, trials * model.data["y"]])
    whole = np.allclose(counts, counts.round()) and trials.min() > 0 and trials.sum() <= _MOST_TRIALS
    if design is None or not (whole and isinstance(model.density.link, Logit) and model.restrictions is None):
        return None
    dummies = _largest_factor(design, kept)
    if len(dummies) < _FEWEST_DUMMIES or source.quasi_scale != 1:
        return None
    levels, stratum = np.unique((design[:, dummies] == 1) @ np.arange(1, len(dummies) + 1), return_inverse=True)
    stratum, labels = _labelled(source, stratum, np.array(["reference", *(model.names[k] for k in dummies)])[levels])
    clusters = None
    if source.robust is not None:
        if source.sandwich is None or not source.sandwich.independent:
            return None
        given = source.sandwich.clusters
        clusters = np.arange(len(levels)) if given is None else constant_within(given, stratum, len(levels))
        if clusters is None:
            return None

    # Each trial becomes a row of 0 or 1, with a stratum's rows together.
    order = np.argsort(stratum, kind="stable")
    trials, events = counts.round().astype(int)[:, order]
    rows, place = np.repeat(order, trials), np.arange(trials.sum()) - np.repeat(np.cumsum(trials) - trials, trials)
    slots = np.setdiff1d(np.arange(design.shape[1]), dummies)
    likelihood = Conditional(
        (place < np.repeat(events, trials)).astype(float),
        design[:, slots][rows],
        np.zeros(len(rows)) if offset is None else offset[rows],
        np.bincount(stratum[rows]),
        True,
        model.parameters,
        np.zeros(len(model.parameters)),
        slots,
    )
    return replace(
        source,
        likelihood=likelihood,
        term_of_row=stratum,
        term_labels=labels,
        unit_noun="stratum",
        reported=None,
        robust=None,
        sandwich=None,
        clusters=clusters,
        converged=True,
        design=None,
    )


def _largest_factor(design: Array, kept: Array) -> list[int]:
    """Return the longest run of columns that are dummies for separate rows, in treatment or sum coding."""
    best: list[int] = []
    run: list[int] = []
    covered = np.zeros(len(design), bool)
    for place, column in enumerate(design.T):
        marked = column == 1
        is_dummy = place not in kept and not marked.all() and (marked | (column == 0) | (column == -1)).all()
        if not is_dummy or (marked & covered).any():
            run, covered = [], np.zeros(len(design), bool)
        if is_dummy:
            run, covered = [*run, place], covered | marked
            best = max(best, run, key=len)
    return best


def _labelled(source: Source, stratum: Array, names: Array) -> tuple[Array, pd.Index]:
    """Return the strata as the user's column that holds them has them, or else under their dummies' names."""
    frame, firsts = source.rows.frame(), np.unique(stratum, return_index=True)[1]
    for name in [] if frame is None else frame.columns:
        if str(name) in names[-1]:
            with suppress(ValueError):  # a column with gaps, or a second of that name
                codes, labels = group_rows(source.rows, name, "by")
                if len(labels) == len(names) and (codes == codes[firsts][stratum]).all():
                    return codes, labels
    return stratum, pd.Index(names)
