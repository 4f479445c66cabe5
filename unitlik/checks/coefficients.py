"""The table of a model's coefficients: each one's interval and test, and the unit that moves it most."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from unitlik.checks.analysis import Analysis
from unitlik.checks.repair import repaired, unrepaired_warning
from unitlik.checks.replication import may_be_distorted
from unitlik.checks.shifts import largest_shifts
from unitlik.checks.terms import method_note
from unitlik.errors import NoIntervalError, SearchError
from unitlik.focus.resolve import resolve_focus
from unitlik.focus.terms import model_terms
from unitlik.inference.together import LinearProfiles, can_share
from unitlik.likelihood.source import Source
from unitlik.likelihood.units import Units
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.progress import counting

_FEW_LEVELS = 2


@quiet
def coefficient_table(
    source: Source, units: Units, by: Any, alpha: float, rule: str | None, method: str | None, exponentiate: bool
) -> pd.DataFrame:
    """Return a row for each coefficient. One that fails has NaN and a note, and does not stop the rest."""
    likelihood, structure = source.likelihood, source.likelihood.structure
    places = [
        place for place in range(len(likelihood.names)) if place not in (structure.dispersion, *structure.dispersions)
    ]
    analyses, notes = _analyses(source, units, by, places, method)
    numbers = np.full((len(likelihood.names), 5), np.nan)  # estimate, lower, upper, pvalue, shift
    shared = _solve_together(analyses, alpha, rule, numbers)
    for place, analysis in counting(analyses.items(), "intervals"):
        said = _fill(analysis, alpha, rule, numbers[place], place in shared), method_note(analysis), notes.get(place)
        notes[place] = " ".join(filter(None, said))
    movers = np.full(len(numbers), None, object)
    if finite := [place for place in analyses if np.isfinite(numbers[place, 0])]:
        units = analyses[finite[0]].units
        found, numbers[finite, 4] = largest_shifts([analyses[place].profile for place in finite], units)
        for place, unit, label in zip(finite, found, units.labels[found].tolist(), strict=True):
            movers[place] = label if unit >= 0 else None
    numbers[list(structure.cuts), 3] = np.nan
    if exponentiate:
        logs = [each for each in places if each not in (*structure.shapes, *structure.cuts) and _is_free(source, each)]
        numbers[logs, 4] = np.exp(numbers[logs, 0]) * np.expm1(numbers[logs, 4])
        numbers[logs, :3] = np.exp(numbers[logs, :3])
    estimate, lower, upper, pvalue, shift = numbers[places].T
    index = pd.Index([likelihood.names[place] for place in places], name="coefficient")
    columns = {"estimate": estimate, "lower": lower, "upper": upper, "pvalue": pvalue}
    columns |= {"unit": pd.Series(movers[places], index, object), "shift": shift}
    table = pd.DataFrame(columns | {"note": [notes[place] for place in places]}, index)
    table.attrs.update(alpha=alpha, exponentiated=exponentiate)
    return table


def _is_free(source: Source, place: int) -> bool:
    parameter = source.likelihood.parameters[place]
    return bool(np.isinf([parameter.lower, parameter.upper]).all())


def _analyses(
    source: Source, units: Units, by: Any, places: Sequence[int], method: str | None
) -> tuple[dict[int, Analysis], dict[int, str]]:
    """Return the analysis that `contributions` would make of each coefficient, or else the reason for none."""
    analyses, notes = dict[int, Analysis](), dict[int, str]()
    largest = max(model_terms(source), key=lambda term: len(term.places), default=None)
    dummies = largest.places if largest and len(largest.places) > _FEW_LEVELS else []
    # The levels of a large factor come last, when it is known whether conditioning removes them.
    for some in ([place for place in places if place not in dummies], dummies):
        for place in counting(some, "coefficients"):
            try:
                focus = resolve_focus(source.likelihood.names[place], source)
                analysis = Analysis(source, focus, units, method or "profile")
                analysis.profile  # noqa: B018 - a search that fails should do so here
                analyses[place] = analysis
            except (ValueError, SearchError) as error:
                notes[place] = str(error)
        made = [place for place in some if place in analyses and method is None]
        suspect = may_be_distorted([analyses[place].profile for place in made]) if made else np.empty(0)
        # The intercept, which is first, is removed by conditioning too.
        for place in counting(list(compress(made, suspect))[::-1], "checks for bias"):
            analyses[place] = repaired(analyses[place], by)
            if analyses[place].source.conditioned:
                return _conditioned(analyses[place], places)
            notes[place] = unrepaired_warning(analyses[place])
    return analyses, notes


def _conditioned(first: Analysis, places: Sequence[int]) -> tuple[dict[int, Analysis], dict[int, str]]:
    analyses, notes, source = {}, {}, first.source
    for place in places:
        try:
            analyses[place] = Analysis(source, resolve_focus(source.likelihood.names[place], source), first.units)
        except ValueError:
            notes[place] = "Conditioning on the strata removes it."
    return analyses, notes


def _solve_together(analyses: dict[int, Analysis], alpha: float, rule: str | None, numbers: Array) -> set[int]:
    """Fill in the ends and p-values of the plain profiles, and return the coefficients that are done."""
    plain = {}
    for place, each in analyses.items():
        with suppress(ValueError, SearchError):
            if each.method == "profile" and _is_free(each.source, place) and can_share(each.profile):
                plain[place] = each, each.named_reference(rule)
    if not plain:
        return set()
    chosen, references = zip(*plain.values(), strict=True)
    profiles = LinearProfiles([each.profile for each in chosen])
    ratios = np.array([each.variance_ratio for each in chosen])
    ends = profiles.ends(ratios * [each.drop(alpha) for each in references])
    light_tailed = np.array([each.df == np.inf and each.ratio == 1 for each in references]) & (ratios <= 1)
    drops = profiles.drops_at_zero(light_tailed) / ratios
    pvalues = [
        np.nan if np.isnan(drop) else each.test(drop).pvalue for each, drop in zip(references, drops, strict=True)
    ]
    numbers[list(plain), :4] = np.c_[profiles.peaks, ends, pvalues]
    return {place for place in plain if not np.isnan(numbers[place, :4]).any()}


def _fill(analysis: Analysis, alpha: float, rule: str | None, row: Array, done: bool) -> str:
    """Put one coefficient's estimate, ends and p-value in `row`, and return what must be said of them."""
    if done:
        return ""
    try:
        if analysis.is_flat:
            row[:4] = np.nan, -np.inf, np.inf, 1.0
            return "Every value fits equally well."
        row[0], note = analysis.estimate, ""
        interval = analysis.conf_int(alpha, rule)
        row[1:3] = interval
        if np.isinf(row[0]):
            note = 'The estimate is infinite, by separation or an empty cell. penalty="firth" gives a finite one.'
        elif len(interval.pieces) > 1:
            note = f"The confidence set is {interval}."
        parameter = analysis.source.likelihood.parameters[analysis.focus.uses[0]]
        if parameter.lower < 0 < parameter.upper:
            row[3] = analysis.named_reference(rule).test(analysis.tested.drop_to_test(0.0)).pvalue
    except (NoIntervalError, SearchError, ValueError) as error:
        return str(error)
    return note
