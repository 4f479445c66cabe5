"""Patients in clusters. The likelihood takes them as independent, and a sandwich gives each focus its variance."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from unitlik.inference.solver.modes import modes_of
from unitlik.likelihood.sandwich import ClusterSandwich, Sandwich
from unitlik.likelihood.source import Reported, Source
from unitlik.likelihood.units import Units, constant_within, make_units
from unitlik.models.trials.likelihood import TrialLikelihood
from unitlik.models.trials.trial import Trial
from unitlik.numerics.arrays import Array, quiet
from unitlik.wording import listing


def clusters_per_arm(trial: Trial, codes: Array) -> Array:
    n_arms = len(trial.arms)
    return np.bincount(np.unique(codes * n_arms + trial.arm) % n_arms, minlength=n_arms)


def _trial(source: Source) -> Trial:
    assert isinstance(source.likelihood, TrialLikelihood)
    return source.likelihood.trial


@quiet
def clustered(source: Source, sandwich: Sandwich, *notes: str) -> Source:
    likelihood = source.likelihood
    mode = modes_of(likelihood)[0]
    spread = likelihood.basis @ mode.finite_spread
    meat, _ = sandwich.covariance(likelihood.term_derivatives(mode.theta, spread), likelihood.counts)
    reported = Reported(mode.theta.copy(), spread @ meat @ spread.T, sandwich.degrees_of_freedom(likelihood.n_terms))
    return replace(source, reported=reported, robust="cluster", sandwich=sandwich, notes=(*source.notes, *notes))


def with_named_clusters(source: Source, codes: Array, labels: pd.Index) -> Source:
    """Return the source for the user's `cluster`."""
    trial = _trial(source)
    counts = clusters_per_arm(trial, codes)
    for arm in np.intersect1d(np.flatnonzero(counts < 2), trial.compared):
        raise ValueError(
            f"Arm {trial.arms[arm]!r} is a single cluster of {labels.name!r}, so the difference between clusters "
            "cannot be told from the difference between arms. If its patients are independent, leave their "
            "cluster empty."
        )
    note = (
        f"Some clusters of {labels.name} hold patients of several arms. If each arm numbers its own clusters from "
        "the start, list the arm's column in cluster= too."
    )
    return clustered(source, ClusterSandwich(codes, labels), *[note] * bool(counts.sum() > len(labels)))


def groups_as_clusters(source: Source, by: Any) -> tuple[Source, Units]:
    """Return the source and units for a user's `by`. Groups that each lie in one arm are clusters."""
    units, trial = make_units(source, by), _trial(source)
    if units.codes is None or constant_within(trial.arm, units.codes, len(units)) is None:
        return source, units
    counts = clusters_per_arm(trial, units.codes)
    # An arm that is one group has only been named, as by="arm" does, and one of single patients has no clusters.
    if not ((counts > 1) & (counts < np.bincount(trial.arm)))[trial.compared].any():
        return source, units
    alone = (counts == 1)[trial.arm]
    codes = np.unique(np.where(alone, len(units) + np.arange(len(alone)), units.codes), return_inverse=True)[1]
    notes = [
        "Each group lies in one arm, so the groups are treated as clusters. If the patients were randomised and "
        "treated one by one, fit with cluster=False."
    ]
    if whole := [trial.arms[each] for each in np.flatnonzero(counts == 1)]:
        notes.append(f"An arm that is one group ({listing(whole)}) has its patients taken as independent.")
    return clustered(source, ClusterSandwich(codes, pd.RangeIndex(codes.max() + 1)), *notes), units
