"""The numbers beside the effects in a forest plot: counts, weights, subtotals and the test between subgroups."""

from contextlib import suppress
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unitlik.checks.analysis import Analysis
from unitlik.checks.decisive import null_of
from unitlik.checks.dropping import without
from unitlik.checks.groups.baselines import is_level
from unitlik.checks.groups.heterogeneity import HeterogeneityTest
from unitlik.checks.plain_words import effect_of
from unitlik.checks.replicates import Replicates, Runner
from unitlik.errors import SearchError
from unitlik.focus.base import Focus
from unitlik.inference.solver.trust_region import Maximum
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import HasEvents, baselines_of, between_studies_of
from unitlik.likelihood.penalty_unit import data_part
from unitlik.likelihood.units import Units, constant_within, group_rows
from unitlik.numerics.arrays import Array, quiet
from unitlik.wording import label

_MOST_ARMS, _MOST_LEVELS = 4, 50


class OwnEffects(NamedTuple):
    """What a forest plot asks of `Source.alone`: each unit's own value of a focus, with an interval."""

    focus: Focus
    alpha: float


def null_value(analysis: Analysis) -> float:
    """Return the value of the focus that means no effect, or NaN for a level or a variance, which have none."""
    focus, null = analysis.focus, null_of(analysis)
    baselines = baselines_of(data_part(analysis.source.likelihood), focus.uses)
    return np.nan if null is None or any(is_level(focus, each) for each in baselines) else null


def group_counts(analysis: Analysis) -> pd.DataFrame:
    """Return each unit's counts, in columns (arm, "events") and (arm, "total"), as far as the model has them."""
    units, likelihood = analysis.units, data_part(analysis.source.likelihood)
    found, term_of_row = likelihood.events() if isinstance(likelihood, HasEvents) else None, analysis.source.term_of_row
    if found is None and term_of_row is not None:
        return pd.DataFrame({("", "total"): units.sizes})
    by_row, of_row = {"total": likelihood.counts}, units.of_row(term_of_row)
    if found is not None:
        events, totals, are_trials = found
        by_row = {"events": events} | ({"total": totals} if are_trials else {})
    arms = _arms(analysis) or {"": np.ones(len(of_row), bool)}
    return pd.DataFrame(
        {(arm, name): np.bincount(of_row, each * rows) for arm, rows in arms.items() for name, each in by_row.items()}
    )


def _arms(analysis: Analysis) -> dict[str, Array]:
    """Return the rows of each arm that the focus compares, with the reference last, or nothing if there are none."""
    effect = effect_of(analysis)
    if effect.variable is None:
        return {}
    codes, levels = pd.factorize(effect.variable, sort=True)
    words, is_factor = [label(level) for level in levels[: _MOST_LEVELS + 1]], "[" in analysis.focus.label
    contrast = (effect.contrast or analysis.focus.label).rpartition(": ")[2]
    every = words[::-1] if len(words) <= (_MOST_ARMS if is_factor else 2) else []
    shown = next((list(pair) for pair in permutations(words, 2) if " vs ".join(pair) == contrast), every)
    # A number, or a short word such as "yes", means nothing without its variable.
    is_plain = all(isinstance(level, str) and len(level) > 3 for level in levels[:_MOST_LEVELS])
    return {f"{effect.variable.name} = " * (not is_plain) + word: codes == words.index(word) for word in shown}


@quiet
def study_weights(likelihood: Likelihood, mode: Maximum) -> Array:
    """Return each study's share of the information, or NaN at an infinite maximum."""
    between = between_studies_of(likelihood, mode.theta)
    if between is None or mode.flat.size:
        return np.full(likelihood.n_terms, np.nan)
    return between.information / between.information.sum()


def per_unit(analysis: Analysis, key: Any, argument: str) -> tuple[Array, pd.Index]:
    """Return each unit's level of a column, of a value for each row or unit, or of a mapping from the labels."""
    units, source = analysis.units, analysis.source
    is_by_label = isinstance(key, pd.Series) and key.index.is_unique and len(key) != len(source.rows.labels)
    if isinstance(key, dict) or (is_by_label and units.labels.isin(key.index).all()):
        values = pd.Series([key.get(each) for each in units.labels], name=getattr(key, "name", None))
    elif pd.api.types.is_list_like(key) and len(key) == len(units) != len(source.rows.labels):
        values = pd.Series(key)
    else:
        by_row, levels = group_rows(source.rows, key, argument)
        unit_of_row = units.of_term if source.term_of_row is None else units.of_term[source.term_of_row]
        codes = constant_within(by_row, unit_of_row, len(units))
        if codes is None:
            raise ValueError(f"{argument} varies within a {units.noun}, but it needs one value for each.")
        return codes, levels
    codes, levels = pd.factorize(values, sort=True)
    if codes.min() < 0:
        raise ValueError(f"{argument} has no value for {label(units.labels[np.argmin(codes)])!r}. Give one for each.")
    return codes, pd.Index(levels, name=values.name)


def pooled_effect(fit: Analysis | None, alpha: float) -> dict[str, Any]:
    """Return a fit's `estimate`, `lower` and `upper`, and the `pieces` of a confidence set that has several."""
    if fit is None or fit.is_flat:
        return dict.fromkeys(["estimate", "lower", "upper"], np.nan)
    pieces = list(fit.pieces(alpha)) or [(np.nan, np.nan)]
    line = {"estimate": fit.estimate, "lower": pieces[0][0], "upper": pieces[-1][1]}
    return line | {"pieces": pieces} if len(pieces) > 1 else line


def subgroup_fit(analysis: Analysis, members: Array) -> Analysis | None:
    """Return a fresh fit to some of the units, or None if they cannot estimate the focus."""
    with suppress(ValueError, SearchError):
        fit = without(analysis, np.flatnonzero(~members))
        fit.curve  # noqa: B018 - a search that fails should do so here
        return fit
    return None


def subgroup_test(analysis: Analysis, codes: Array, levels: pd.Index) -> HeterogeneityTest | None:
    """Return the test that ``heterogeneity(by=subgroups)`` makes, or None if the subgroups cannot be compared."""
    units = analysis.units
    subgroups = Units(levels, codes[units.of_term], np.bincount(codes, units.sizes).astype(int), "subgroup")
    with suppress(ValueError, SearchError):
        return HeterogeneityTest(analysis, subgroups, None, None, Replicates(0, Runner()))
    return None
