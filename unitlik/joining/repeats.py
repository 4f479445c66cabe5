"""Noticing fits to imputations of one data set, whose product would count each row many times."""

from collections.abc import Hashable, Mapping
from itertools import pairwise

import numpy as np

from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.source import Source
from unitlik.models.regressions.regression import Regression
from unitlik.numerics.arrays import Array

# Cohen's kappa above which two outcomes are copies. Discrete ones also agree through a shared design.
_CONTINUOUS, _DISCRETE = 0.2, 0.6
_FEWEST_ROWS = 6
_LAGS = 12


def refuse_imputations(sources: Mapping[Hashable, Source]) -> None:
    for (name, one), (other_name, other) in pairwise(sources.items()):
        same_model = one.description == other.description and one.likelihood.names == other.likelihood.names
        if same_model and _are_copies(one.likelihood, other.likelihood):
            raise ValueError(
                f"The fits {name!r} and {other_name!r} have the same model, and mostly the same outcome in each row. "
                "Their product would count those rows twice. For imputed data sets, use unitlik.imputed(fits). If "
                "the subjects really differ pass independent=True, and if they were measured again, by=."
            )


def _are_copies(one: Likelihood, other: Likelihood) -> bool:
    """Return whether the rows' outcomes, or else their terms, agree far beyond chance."""
    if one.n_terms != other.n_terms:
        return False
    if isinstance(one, Regression) and isinstance(other, Regression):
        return _agree_beyond_chance(one.data["y"], other.data["y"])
    return _agree_beyond_chance(*(each.terms(one.neutral[None])[0] for each in (one, other)))


def _agree_beyond_chance(one: Array, other: Array) -> bool:
    # Sorted or regularly laid out data agree as well when they are shifted by some rows, and copies do not.
    lags = range(1, min(_LAGS, len(one) // 2) + 1)
    chance = max((np.mean(one[lag:] == other[:-lag]) for lag in lags), default=1.0)
    excess = np.mean(one == other) - chance
    return bool(
        excess * len(one) >= _FEWEST_ROWS and excess > (_CONTINUOUS if chance < 0.2 else _DISCRETE) * (1 - chance)
    )
