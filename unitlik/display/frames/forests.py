"""Pictures with a line for each unit: the effect within it, or its pull on the pooled answer."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from unitlik.checks import forest as numbers
from unitlik.checks.analysis import Analysis
from unitlik.checks.between_studies import disagreement_text, prediction_interval
from unitlik.checks.groups.effects import GroupEffects, estimable_effects, suits_effects
from unitlik.checks.penalty_notes import without_penalty
from unitlik.checks.plain_words import effect_of
from unitlik.checks.selection import largest
from unitlik.display.forest import draw_forest, draw_pulls
from unitlik.display.frames import forest_lines
from unitlik.display.frames.curves import highlighted, named_classes
from unitlik.display.style import shortened
from unitlik.errors import NoIntervalError, SearchError, suggestion
from unitlik.focus.base import Focus
from unitlik.likelihood.capabilities import between_studies_of
from unitlik.numerics.arrays import Array, quiet
from unitlik.wording import counted, label, plural, pvalue_text

_MOST_PULLS = 20
_STUDY_NOTE = "Each {}'s interval is from its own likelihood alone."


@dataclass(frozen=True)
class Choices:
    """The user's arguments that every forest of units takes."""

    alpha: float = 0.05
    highlight: Any = None
    subgroups: Any = None
    sort: Any = None


@quiet
def plot_forest(analysis: Analysis, kind: str | None, choices: Choices, ax: Axes | None) -> Axes:
    if kind not in (None, "effect", "support", "pull"):
        raise ValueError(f"There is no kind {kind!r} of forest plot. {suggestion(kind, ['effect', 'pull'])}")
    analysis.reference.quantile(choices.alpha)
    source, is_arranged = analysis.source, choices.subgroups is not None or choices.sort is not None
    if kind == "pull":
        if is_arranged:
            raise ValueError('Pulls are drawn in order of size. Leave out subgroups and sort, or use kind="effect".')
        return _plot_pulls(analysis, choices.highlight, ax)
    alone = source.alone and source.alone(numbers.OwnEffects(analysis.focus, choices.alpha), analysis.units)
    if alone is not None:
        return _plot_studies(analysis, alone, choices, ax)
    found = None
    if kind or is_arranged:
        found = estimable_effects(without_penalty(analysis), choices.alpha)
    elif not analysis.is_penalised and suits_effects(analysis):
        with suppress(ValueError, SearchError):
            found = estimable_effects(analysis, choices.alpha)
    if found is None:
        return _plot_pulls(analysis, choices.highlight, ax)
    marked = highlighted(analysis, [] if choices.highlight is None else choices.highlight)
    choices = replace(choices, highlight=list(analysis.units.labels[marked]))
    return plot_effects(*found, choices, ["All are without the penalty."] * analysis.is_penalised, ax)


@quiet
def plot_effects(
    effects: GroupEffects, table: pd.DataFrame, choices: Choices, notes: Sequence[str], ax: Axes | None
) -> Axes:
    """Draw the effect within each group. Its square grows with its precision, but it has no weight."""
    analysis, units = effects.analysis, effects.units
    if units is not analysis.units:
        analysis = replace(analysis, units=units).reusing(profile=analysis.profile, model_curve=analysis.model_curve)
    lines = forest_lines.unit_lines(table[["estimate", "lower", "upper"]], analysis.focus.axis.is_log)
    notes = [f"Each {units.noun} has its own baseline and effect here. Overall is the fit's own estimate.", *notes]
    if (lines["lower"].isna() & lines["estimate"].notna()).any():
        notes.append(f"Intervals are missing because {effects.why_no_interval()}.")
    lines["area"] = lines["precision"] / (lines["precision"].max() or 1)
    return _plot(analysis, lines, numbers.group_counts(analysis), numbers.null_value(analysis), choices, notes, ax)


def _plot_studies(analysis: Analysis, alone: pd.DataFrame, choices: Choices, ax: Axes | None) -> Axes:
    lines, counts = _study_lines(alone.set_axis(analysis.units.labels), analysis.focus.axis.is_log)
    lines, notes = _weighted(lines, analysis), [_STUDY_NOTE.format(analysis.units.noun)]
    if "weight" in lines:
        notes.append("Its weight is its share of the information under the fitted model.")
    null = np.nan if _has_one_arm(counts) else numbers.null_value(analysis)
    return _plot(analysis, lines, counts, null, choices, notes, ax)


@quiet
def plot_fitted(analysis: Analysis, alone: pd.DataFrame, scale: Focus, choices: Choices, ax: Axes | None) -> Axes:
    """Draw each study of a meta-regression beside its `fitted` effect. No one effect is pooled."""
    lines, counts = _study_lines(alone, scale.axis.is_log)
    texts = _count_texts(counts)
    lines = _weighted(_marked(analysis, lines.join(texts), choices.highlight), analysis)
    sort = "fitted" if choices.sort is None else choices.sort
    if choices.subgroups is None:
        lines = _sorted(analysis, lines, sort)
    else:
        codes, levels = numbers.per_unit(analysis, choices.subgroups, "subgroups")
        lines = forest_lines.under_headings(
            _sorted(analysis, lines.assign(subgroup=codes), sort), _headings(levels), {}
        )
    picture = forest_lines.forest_of(
        lines,
        title=_title(analysis),
        x_label=scale.label.replace("_", " "),
        alpha=choices.alpha,
        is_ratio=scale.axis.is_log,
        null=np.nan if _has_one_arm(counts) else float(scale.axis.is_log),
        counts=list(texts),
        notes=[
            _STUDY_NOTE.format(analysis.units.noun),
            "A diamond is the effect that the moderators give it.",
            *_heterogeneity("Heterogeneity after the moderators", analysis, {}),
        ],
    )
    return draw_forest(picture, ax)


def _has_one_arm(counts: pd.DataFrame) -> bool:
    """One arm has a level, such as a proportion, and so no null."""
    return any(not arm and kind in ("total", "time") for arm, kind in counts.columns)


def _marked(analysis: Analysis, lines: pd.DataFrame, highlight: Any) -> pd.DataFrame:
    return lines.assign(named=np.isin(lines.index, analysis.units.find([] if highlight is None else highlight)))


def _study_lines(alone: pd.DataFrame, is_ratio: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Split a table of studies into their lines and their counts."""
    ends = [name for name in ("estimate", "lower", "upper", "fitted") if name in alone]
    counts = pd.DataFrame({name: column.to_numpy() for name, column in alone.items() if name not in ends})
    return forest_lines.unit_lines(alone[ends], is_ratio), counts


def _weighted(lines: pd.DataFrame, analysis: Analysis) -> pd.DataFrame:
    weights = numbers.study_weights(analysis.profile.likelihood, analysis.profile.mode)
    return lines if np.isnan(weights).any() else lines.assign(weight=weights, area=weights / weights.max())


def _heterogeneity(title: str, analysis: Analysis, subgroups: Mapping[str, Analysis | None]) -> list[str]:
    """Return a sentence with I², overall and in each subgroup, and for a common effect the test."""
    between, *inside = (
        None if fit is None else between_studies_of(fit.profile.likelihood, fit.profile.mode.theta)
        for fit in (analysis, *subgroups.values())
    )
    if between is None or np.isnan(between.i_squared):
        return []
    shares = [
        f"{shortened(name)} {each.i_squared:.0%}"
        for name, each in zip(subgroups, inside, strict=True)
        if each and each.i_squared >= 0
    ]
    text = f"{title}: I² = {between.i_squared:.0%}" + f" ({', '.join(shares)})" * bool(shares)
    return [text + ("." if between.disagreement is None else f"; {disagreement_text(*between.disagreement)}.")]


def _prediction_lines(analysis: Analysis, alpha: float) -> list[dict[str, Any]]:
    try:
        lower, upper = prediction_interval(analysis, alpha)
    except NoIntervalError:
        return []
    return [{"kind": "prediction", "label": "Prediction interval", "lower": lower, "upper": upper}]


def _count_texts(counts: pd.DataFrame) -> pd.DataFrame:
    """Write a column for each arm, of "events/total" or of totals, under its heading."""
    texts = {}
    if ("", "effects") in counts:
        texts["Effects"], counts = counts["", "effects"].map("{:,.0f}".format), counts.drop(columns=[("", "effects")])
    for arm in dict.fromkeys(arm for arm, _ in counts.columns):
        cells = counts[arm].map(lambda count: f"{count:,.0f}" if count % 1 == 0 or count >= 1000 else f"{count:.4g}")
        heading = "/".join(cells.columns) if "events" in cells else "n"
        texts[f"{shortened(arm, 22)}\n{heading}" if arm else heading] = cells.agg("/".join, axis=1)
    return pd.DataFrame(texts, counts.index)


def _sorted(analysis: Analysis, lines: pd.DataFrame, sort: Any) -> pd.DataFrame:
    """Sort by "estimate", by "precision" or "weight" with the largest first, by "label", or by a column."""
    if sort is None or sort is False:
        return lines
    sort = "estimate" if sort is True else sort
    if isinstance(sort, str) and sort in ("estimate", "precision", "weight", "fitted"):
        key = lines[sort if sort in lines else "precision" if sort == "weight" else "estimate"]
        return forest_lines.in_order(lines, key, descending=sort in ("precision", "weight"))
    if isinstance(sort, str) and sort == "label":
        labels = analysis.units.labels
        return forest_lines.in_order(lines, labels if labels.dtype.kind in "iufM" else lines["label"].str.casefold())
    try:
        return forest_lines.in_order(lines, numbers.per_unit(analysis, sort, "sort")[0])
    except ValueError as error:
        raise ValueError(f'{error} sort also takes "estimate", "precision", "weight" and "label".') from error


def _headings(levels: pd.Index) -> list[str]:
    """Name the subgroups. A bare number gets the name of its column."""
    is_bare = isinstance(levels.name, str) and not all(isinstance(level, str) for level in levels)
    return [f"{levels.name} = " * is_bare + label(level) for level in levels]


def _plot(
    analysis: Analysis,
    lines: pd.DataFrame,
    counts: pd.DataFrame,
    null: float,
    choices: Choices,
    notes: list[str],
    ax: Axes | None,
) -> Axes:
    units, alpha, texts = analysis.units, choices.alpha, _count_texts(counts)
    lines = _marked(analysis, lines.join(texts), choices.highlight)

    def pooled(kind: str, name: str, fit: Analysis | None, members: Array) -> dict[str, Any]:
        line = {"kind": kind, "label": name, **numbers.pooled_effect(fit, alpha)}
        if fit is not None and "weight" in lines and (places := fit.source.likelihood.structure.dispersions):
            taus = [f"{fit.profile.mode.theta[place]:.2g}" for place in places]
            line["label"] += f" (τ = {', within '.join(taus)})"
        if "weight" in lines:
            line["weight"] = lines["weight"][members].sum()
        return line | (_count_texts(counts[members].sum().to_frame().T).iloc[0].to_dict() if len(texts.columns) else {})

    subgroups: dict[str, Analysis | None] = {}
    if choices.subgroups is None:
        shown = _sorted(analysis, lines, choices.sort)
    else:
        codes, levels = numbers.per_unit(analysis, choices.subgroups, "subgroups")
        several = np.flatnonzero(np.bincount(codes) > 1).tolist()
        fits = {code: numbers.subgroup_fit(analysis, codes == code) for code in several}
        subtotals = {code: pooled("subtotal", "  Subtotal", fit, codes == code) for code, fit in fits.items()}
        subgroups = {_headings(levels)[code]: fit for code, fit in fits.items()}
        shown = _sorted(analysis, lines.assign(subgroup=codes), choices.sort)
        shown = forest_lines.under_headings(shown, _headings(levels), subtotals)
        notes.append("A subtotal is a fit to that subgroup alone.")
        if (test := numbers.subgroup_test(analysis, codes, levels)) is not None:
            notes.append(f"Test for a difference between subgroups: {pvalue_text(test.pvalue)}.")
    totals = [pooled("total", "Overall", analysis, np.ones(len(units), bool))]
    if "weight" in lines:
        totals += _prediction_lines(analysis, alpha)
        notes += _heterogeneity("Heterogeneity", analysis, subgroups)
    picture = forest_lines.forest_of(
        pd.DataFrame([*shown.to_dict("records"), *totals]),
        title=_title(analysis),
        x_label=_x_label(analysis),
        alpha=alpha,
        is_ratio=analysis.focus.axis.is_log,
        null=null,
        counts=list(texts),
        notes=notes,
    )
    return draw_forest(picture, ax)


def _x_label(analysis: Analysis) -> str:
    effect, name = effect_of(analysis), analysis.focus.label
    # A meta-analysis calls its measures by such names as "log_odds_ratio".
    return str(effect) if effect.measure else name.replace("_", " ") if analysis.source.alone else name


def _title(analysis: Analysis) -> str:
    names = [name for name in analysis.units.labels.names if isinstance(name, str)]
    title = shortened(label(", ".join(names))) or analysis.units.noun
    return title[0].upper() + title[1:]


def _named(analysis: Analysis, highlight: Any) -> Array:
    if highlight is not None and analysis.units.noun != "row":
        return np.isin(np.arange(len(analysis.units)), highlighted(analysis, highlight))
    return np.isin(analysis.identical.codes, list(named_classes(analysis, analysis.identical, highlight)))


def _plot_pulls(analysis: Analysis, highlight: Any, ax: Axes | None) -> Axes:
    units, identical, named = analysis.units, analysis.identical, _named(analysis, highlight)
    pull, are_rows = analysis.table["pull"].to_numpy(), units.noun == "row"
    # Identical rows share a line; groups and studies are listed whatever their curves.
    listed = identical.firsts if are_rows else np.arange(len(units))
    if are_rows and highlight is not None:
        wanted = highlighted(analysis, highlight)
        listed = listed.copy()
        listed[identical.codes[wanted]] = wanted
    chosen = listed[largest(np.where(named, np.inf, np.abs(pull))[listed], _MOST_PULLS)]
    chosen = chosen[np.argsort(-pull[chosen], kind="stable")]
    counts = identical.counts[identical.codes[chosen]] if are_rows else np.ones(len(chosen), int)
    names = zip([shortened(label(each)) for each in units.labels[chosen]], counts, strict=True)
    text = [name + (f"  ×{count:,}" if count > 1 else "") for name, count in names]
    note = f"How each {units.noun} pulls on the pooled estimate"
    note += f": the {len(chosen)} strongest of {counted(len(units), units.noun)}." if len(chosen) < len(listed) else "."
    note += "" if are_rows else f" These are not effects within {plural(units.noun)}."
    lines = pd.DataFrame({"text": text, "pull": pull[chosen], "named": named[chosen]})
    if analysis.is_penalised:
        lines.loc[len(lines)] = "penalty", analysis.full_table["pull"].iloc[-1], True
        lines = lines.sort_values("pull", ascending=False, kind="stable", ignore_index=True)
    return draw_pulls(lines, f"← lowers it      pull on {analysis.focus.label}      raises it →", note, ax)
