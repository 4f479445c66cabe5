"""From studies of any kind, and the user's choices, to the source of a fit."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unitlik.adapters.covariates import moderator_design
from unitlik.errors import suggestion
from unitlik.likelihood.base import Parameter
from unitlik.likelihood.source import Source
from unitlik.meta.study_table import StudyTable
from unitlik.models.studies.alone import own_intervals
from unitlik.models.studies.base import Studies
from unitlik.models.studies.multilevel import Multilevel, rank_within
from unitlik.models.studies.pooled import MetaAnalysis
from unitlik.numerics.arrays import Array, quiet
from unitlik.tables.cells import choose, folded, is_blank, read_numbers
from unitlik.wording import label, listing, plural


class Measure(NamedTuple):
    """What a study's effect is."""

    description: str
    derived: Mapping[str, str] = {}
    """Further names for the effect, on its own scale and on others. The first is the natural focus."""

    @property
    def plain(self) -> str:
        """The name of the effect on its own scale."""
        return next((name for name, text in self.derived.items() if text == "effect"), "effect")

    @property
    def reported(self) -> str:
        """The name of the effect as a review reports it: an odds ratio, and not its log."""
        return next((name for name, text in self.derived.items() if text != "effect"), self.plain)


def named_studies(labels: Iterable[Any]) -> str:
    """Write "Aronson and Rosenthal", but "studies 3 and 15", which would otherwise read as counts."""
    names = [label(each) for each in labels]
    noun = "study " if len(names) == 1 else "studies "
    return noun * all(map(str.isdigit, names)) + listing(names)


def meta_source(
    study_table: StudyTable,
    studies: Studies,
    measure: Measure,
    effects: str,
    moderators: str | Sequence[str] | None,
    notes: Sequence[str] = (),
    within: str = "random",
    **more: Any,
) -> Source:
    is_random, varies_within = _is_random(effects, "effects"), _is_random(within, "within")
    if study_table.cluster_column is None and not varies_within:
        raise ValueError("within describes the effects of one cluster. Name the clusters' column with cluster=.")
    noun = "study" if study_table.cluster_column is None else "cluster"
    design, names = _design(study_table, moderators)
    derived = dict(measure.derived) if "effect" in names else {}
    limits = studies.effect_range if names == ["effect"] else ()
    parameters = [Parameter(name, *limits) for name in names]
    notes = [*dict.fromkeys(study_table.notes), *notes]
    if studies.uninformative.any():
        notes.append(
            f"With the same outcome for everyone, {named_studies(study_table.studies[studies.uninformative])} cannot "
            "favour any value of this effect by itself. Such a study stays listed, and its profile curve is flat."
        )
    if is_random:
        if studies.all_one_sided:
            notes.append(_without_finite_peaks(studies))
        parameters.append(Parameter("tau", lower=0.0))
        derived["tau2"] = "tau ** 2"
        notes.append(
            f"The {plural(noun)}' curves share tau, so none is that {noun}'s own evidence. "
            "The forest plot shows each alone."
        )
    if "effect" in names:
        derived["Intercept"] = "effect"
    if len(names) > 1 and "effect" in names:
        notes.append("The parameter 'effect' is the intercept: the effect where every moderator is 0.")
    derived = {name: text for name, text in derived.items() if name not in names}
    slopes = [name for name in names if name != "effect"]
    description = f"{'random-effects' if is_random else 'common-effect'} meta-analysis of {measure.description}"
    pooled = MetaAnalysis(studies, design, tuple(parameters), derived)
    pooled.check_size()
    source = Source(
        pooled,
        study_table,
        description + (f", with {listing(slopes)}" if slopes else ""),
        natural_focus=slopes[0] if slopes else next(iter(measure.derived), "effect"),
        term_of_row=study_table.codes if len(study_table.codes) > len(studies) else None,
        term_labels=study_table.studies,
        notes=tuple(notes),
        unit_noun=noun,
        **more,
    )
    return source if study_table.cluster_column is None else _clustered(source, pooled, study_table, varies_within)


def _is_random(value: str, argument: str) -> bool:
    return choose(value, argument, ("common", "random"), {"fixed": "common", "equal": "common"}) == "random"


def _clustered(source: Source, pooled: MetaAnalysis, study_table: StudyTable, varies_within: bool) -> Source:
    """Return the source whose terms are the clusters."""
    (codes, labels), notes = study_table.clusters(), source.notes
    if not pooled.is_random:
        raise ValueError("A common effect leaves nothing for a cluster's effects to share. Use effects='random'.")
    if pooled.studies.all_one_sided:
        raise ValueError("Every study has an empty cell, so the data put no limit on tau. Leave cluster out.")
    if varies_within and len(codes) - len(labels) <= rank_within(pooled.design, codes):
        varies_within = False
        notes += ("Too few clusters have several effects to tell tau_within from tau, so it is left out.",)
    parameters = (*pooled.parameters[:-1], *[Parameter("tau_within", lower=0.0)] * varies_within)
    derived = {**pooled.derived, **({"tau2_within": "tau_within ** 2"} if varies_within else {})}
    likelihood = Multilevel(MetaAnalysis(pooled.studies, pooled.design, parameters), codes, derived)
    likelihood.check_size()
    return replace(
        source,
        likelihood=likelihood,
        description=f"{source.description}, clustered by {label(labels.name)}",
        term_of_row=codes[study_table.codes],
        term_labels=labels,
        notes=notes,
    )


@quiet
def _without_finite_peaks(studies: Studies) -> str:
    """Refuse random effects that an infinite tau explains about as well as any, or else return a note."""
    peaks = studies.known_peaks()[~studies.uninformative]
    # At an infinite tau each study's likelihood is a half. Three that agree put that outside a 95% interval.
    if len(peaks) < 3 or len(set(peaks)) > 1:
        raise ValueError(
            "Every informative study has an empty cell, so these data cannot tell tau from infinity, and a "
            "random effect has no bounded interval. Use effects='common'."
        )
    return "Every study has an empty cell, so the data put no limit on tau."


def _formula(moderators: str | Sequence[str]) -> str:
    if isinstance(moderators, str):
        return moderators
    if not isinstance(moderators, list | tuple | pd.Index) or not all(isinstance(each, str) for each in moderators):
        raise TypeError("moderators must be a formula, such as '~ dose + C(region)', or a list of column names.")
    return " + ".join(["1", *(each if each.isidentifier() else f"Q({each!r})" for each in moderators)])


def new_design_row(study_table: StudyTable, moderators: str | Sequence[str] | None, row: Any) -> tuple[Array, dict]:
    """Return the design's row for a new study, and the values that went into it."""
    if not isinstance(row, Mapping):
        raise ValueError("A new study is a dict of its moderators, such as {'dose': 10}.")
    given, values = {folded(name): value for name, value in row.items()}, {}

    def new(name: str, is_factor: bool) -> pd.Series:
        if folded(name) not in given or is_blank(given[folded(name)]):
            raise ValueError(f"The new study has no value of the moderator {name!r}. Give it one.")
        value, known = given[folded(name)], study_table.per_study(name, is_factor)
        if is_factor or known.dtype.kind not in "fiu":
            levels = {folded(label(level)): level for level in known}
            if folded(label(value)) not in levels:
                raise ValueError(f"No study has {name}={value!r}. {suggestion(value, levels.values())}")
            values[name] = levels[folded(label(value))]
            return known[known == values[name]].head(1).reset_index(drop=True)
        values[name] = read_numbers(pd.Series([value]))[0][0]
        if np.isnan(values[name]):
            raise ValueError(f"The moderator {name!r} takes a plain number, not {value!r}.")
        return pd.Series([values[name]])

    matrix = (
        np.ones((1, 1)) if moderators is None else moderator_design(_formula(moderators), study_table.per_study, new)[0]
    )
    if not np.isfinite(matrix).all():
        raise ValueError("The moderators' formula is not finite for the new study. Choose other values.")
    return matrix[0], values


def _design(study_table: StudyTable, moderators: str | Sequence[str] | None) -> tuple[Array, list[str]]:
    if moderators is None:
        return np.ones((len(study_table.studies), 1)), ["effect"]
    matrix, names = moderator_design(_formula(moderators), study_table.per_study)
    for taken in {"effect", "tau", "tau_within"} & set(names):
        raise ValueError(f"A moderator cannot be called {taken!r}, which names a parameter. Rename the column.")
    for study, column in np.argwhere(~np.isfinite(matrix))[:1]:
        raise ValueError(
            f"The moderator {names[column]} is not finite for study {label(study_table.studies[study])!r}. "
            "Change the formula, or leave the study out."
        )
    design = np.broadcast_to(matrix, (len(study_table.studies), len(names))).copy()
    return design, ["effect" if name == "Intercept" else name for name in names]


def studies_alone(studies: Studies, labels: pd.Index, drop: float) -> pd.DataFrame:
    return pd.DataFrame(np.transpose(own_intervals(studies, drop)), labels, ["peak", "lower", "upper"])
