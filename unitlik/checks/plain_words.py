"""The focus, the arms and a row's own data, in the words of an applied report."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unitlik.checks.analysis import Analysis
from unitlik.checks.shifts import Average
from unitlik.focus.base import LinearFocus
from unitlik.likelihood.capabilities import HasEvents, baselines_of
from unitlik.likelihood.penalty_unit import data_part
from unitlik.numerics.links import Identity, Log, Logit
from unitlik.wording import counted, label

_MOST_ARMS = 6
_MOST_VALUES = 12
# A variable, or one level of it against the reference: x, x[T.b], C(x)[T.b], C(x, Treatment("a"))[T.b].
_MAIN_EFFECT = re.compile(r"(?:C\((?P<coded>\w+)(?:,[^:]*)?\)|(?P<plain>[^\[\]():]+))(?:\[T\.(?P<level>[^\]]*)\])?")
# A function of variables that gives one column, such as np.log(x).
_TRANSFORMED = re.compile(r"[\w.]+\([^:]*\)")


class Effect(NamedTuple):
    """What a focus is. Whatever is not known is empty."""

    measure: str = ""
    """Such as "odds ratio" or "log odds ratio"."""
    contrast: str = ""
    """Such as "smoke: 1 vs 0"."""
    variable: pd.Series | None = None

    def __str__(self) -> str:
        return " for ".join(filter(None, [self.measure, self.contrast]))


def effect_of(analysis: Analysis) -> Effect:
    source, focus = analysis.source, analysis.focus
    for name, meaning in source.named_foci.items():
        if meaning == focus.label and name.endswith(("_ratio", "_difference")):
            return Effect(name.replace("_", " "))
    if source.design is not None:
        with suppress(ValueError):  # it is no variable of the model, or the data have changed since the fit
            return _average(analysis) if isinstance(focus, Average) else _coefficient(analysis)
    return Effect()


def estimate_name(analysis: Analysis) -> str:
    """Return words such as "odds ratio for smoke", or else "estimate for x"."""
    effect = effect_of(analysis)
    if not effect.measure:
        return f"estimate for {analysis.focus.label}"
    if effect.variable is None or effect.variable.nunique() <= 2:
        return effect.measure + ("" if effect.variable is None else f" for {label(effect.variable.name)}")
    return str(effect)


def _average(analysis: Analysis) -> Effect:
    focus: Any = analysis.focus
    design, contrast = analysis.source.design, focus.label.partition(", ")[2]
    if focus.recipe.kind not in ("difference", "ratio"):
        return Effect()
    # A summary of survival times says in its label what it is.
    noun = "mean" if design.density.mean_name == "time" else design.density.mean_name
    # The arms' counts are of all the rows, so they do not describe an average over some.
    variable = design.column(contrast.partition(": ")[0]) if focus.recipe.weights.all() else None
    return Effect("" if noun == "mean" else f"{noun} {focus.recipe.kind}", contrast * (noun != "mean"), variable)


def _coefficient(analysis: Analysis) -> Effect:
    focus, design, likelihood = analysis.focus, analysis.source.design, data_part(analysis.source.likelihood)
    if not isinstance(focus, LinearFocus) or focus.parameter is None:
        return Effect()
    found = _MAIN_EFFECT.fullmatch(term := likelihood.names[focus.parameter])
    # Where the coefficient is part of the intercept, it is one arm's level and no contrast.
    is_level = any(each[focus.parameter] for each in baselines_of(likelihood, focus.uses))
    is_transformed = _TRANSFORMED.fullmatch(term) and term in likelihood.names[design.predictors[0].slots]
    if is_level or not (found or is_transformed):
        return Effect()
    measure = _measure(focus, design.density)
    if found is None:
        return Effect(measure, f"each 1 more of {term}" * bool(measure))
    name = found["coded"] or found["plain"]
    variable = design.column(name)
    if not measure:
        return Effect(variable=variable)
    if found["level"] is None:
        is_indicator = variable.isin([0, 1]).all()
        return Effect(measure, f"{name}: 1 vs 0" if is_indicator else f"each 1 more of {name}", variable)
    reference = design.reference_level(name, variable.drop_duplicates().tolist())
    against = "" if reference is None else f" vs {label(reference)}"
    return Effect(measure, f"{name}: {found['level']}{against}", variable)


def _measure(focus: LinearFocus, density: Any) -> str:
    axis, noun, link = focus.axis, density.mean_name, density.coefficient_link
    as_fitted = focus.weights[focus.parameter] == 1 and focus.offset == 0 and (axis.shift, axis.factor) == (0, 1)
    if noun == "mean" or not as_fitted or not (axis.is_log or isinstance(axis.link, Identity)):
        return ""
    if isinstance(link, Logit | Log):
        return "log " * (not axis.is_log) + ("odds ratio" if isinstance(link, Logit) else f"{noun} ratio")
    return f"{noun} difference" if isinstance(link, Identity) and not axis.is_log else ""


def events_by_arm(analysis: Analysis, variable: pd.Series | None) -> str:
    """Return the events at each level of a variable that has few, or in all the rows; nothing if there are none."""
    likelihood = data_part(analysis.source.likelihood)
    found = likelihood.events() if isinstance(likelihood, HasEvents) else None
    if found is None:
        return ""
    events, totals, are_trials = found

    def written(rows: Any) -> str:
        count, total = round(events[rows].sum()), round(totals[rows].sum())
        return (
            f"{count:,} of {total:,} ({count / total:.1%})" if are_trials else f"{count:,} in {counted(total, 'row')}"
        )

    if variable is None or len(variable) != len(events):
        return written(slice(None))
    # The first rows rule out a measurement, whose many values would be slow to sort.
    if any(
        some.nunique() > (2 if variable.dtype.kind == "f" else _MOST_ARMS) for some in (variable.head(99), variable)
    ):
        return written(slice(None))
    codes, levels = pd.factorize(variable, sort=True)
    arms = [(codes == code, level) for code, level in enumerate(levels)]
    return "; ".join(
        f"{written(rows)} with {variable.name} = {label(level)}" for rows, level in arms if totals[rows].any()
    )


def own_data(analysis: Analysis, unit: int) -> str:
    """Return the response and the model's variables for a unit that is one row, or else nothing."""
    source, units = analysis.source, analysis.units
    rows = np.flatnonzero((units.of_term if source.term_of_row is None else units.of_term[source.term_of_row]) == unit)
    if len(rows) != 1 or source.design is None:
        return ""
    try:
        columns = source.rows.variables()
    except ValueError:  # the data have changed since the fit
        return ""
    responses = [name for name in columns if name in (source.rows.responses or ())]
    names = [name for name in dict.fromkeys([*responses, *source.design.variables]) if name in columns]
    values = [f"{label(name)} = {_value(columns[name].iloc[rows[0]])}" for name in names[:_MOST_VALUES]]
    return ", ".join(values + ["…"] * (len(names) > _MOST_VALUES))


def _value(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float | np.floating) and not value.is_integer() else label(value)
