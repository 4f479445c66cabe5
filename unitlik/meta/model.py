"""From studies of any kind, and the user's choices, to the source of a fit."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unitlik.adapters.covariates import moderator_design
from unitlik.likelihood.base import Parameter
from unitlik.likelihood.source import Source
from unitlik.meta.study_table import StudyTable
from unitlik.models.studies.alone import own_intervals
from unitlik.models.studies.base import Studies
from unitlik.models.studies.pooled import MetaAnalysis
from unitlik.numerics.arrays import Array, quiet
from unitlik.tables.cells import choose
from unitlik.wording import counted, label, listing


class Measure(NamedTuple):
    """What a study's effect is."""

    description: str
    derived: Mapping[str, str] = {}
    """Further names for the effect, on its own scale and on others. The first is the natural focus."""


def named_studies(labels: Iterable[Any]) -> str:
    return listing([label(each) for each in labels])


def meta_source(
    study_table: StudyTable,
    studies: Studies,
    measure: Measure,
    effects: str,
    moderators: str | Sequence[str] | None,
    notes: Sequence[str] = (),
    **more: Any,
) -> Source:
    is_random = choose(effects, "effects", ("common", "random"), {"fixed": "common", "equal": "common"}) == "random"
    design, names = _design(study_table, moderators)
    derived = dict(measure.derived) if "effect" in names else {}
    limits = studies.effect_range if names == ["effect"] else ()
    parameters = [Parameter(name, *limits) for name in names]
    notes = list(notes)
    if studies.uninformative.any():
        notes.append(
            f"With the same outcome for everyone, {named_studies(study_table.studies[studies.uninformative])} cannot "
            "favour any value of this effect by itself. Such a study stays listed, and its profile curve is flat."
        )
    if is_random:
        if len(studies) <= np.linalg.matrix_rank(design):
            raise ValueError(
                f"Random effects need more studies than coefficients, but there are {counted(len(studies), 'study')} "
                f"and {counted(len(names), 'coefficient')}. Use effects='common'."
            )
        if studies.all_one_sided:
            notes.append(_without_finite_peaks(studies))
        parameters.append(Parameter("tau", lower=0.0))
        derived["tau2"] = "tau ** 2"
        notes.append(
            "The studies' curves share tau, so none is that study's own evidence. The forest plot shows each alone."
        )
    if "effect" in names:
        derived["Intercept"] = "effect"
    if len(names) > 1 and "effect" in names:
        notes.append("The parameter 'effect' is the intercept: the effect where every moderator is 0.")
    derived = {name: text for name, text in derived.items() if name not in names}
    slopes = [name for name in names if name != "effect"]
    description = f"{'random-effects' if is_random else 'common-effect'} meta-analysis of {measure.description}"
    likelihood = MetaAnalysis(studies, design, tuple(parameters), derived)
    source = Source(
        likelihood,
        study_table,
        description + (f", with {listing(slopes)}" if slopes else ""),
        natural_focus=slopes[0] if slopes else next(iter(measure.derived), "effect"),
        term_of_row=study_table.codes if len(study_table.codes) > len(studies) else None,
        term_labels=study_table.studies,
        notes=tuple(notes),
        unit_noun="study",
        **more,
    )
    return replace(source, likelihood=likelihood)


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


def _design(study_table: StudyTable, moderators: str | Sequence[str] | None) -> tuple[Array, list[str]]:
    if moderators is None:
        return np.ones((len(study_table.studies), 1)), ["effect"]
    if not isinstance(moderators, str):
        if not isinstance(moderators, list | tuple | pd.Index) or not all(isinstance(each, str) for each in moderators):
            raise TypeError("moderators must be a formula, such as '~ dose + C(region)', or a list of column names.")
        moderators = " + ".join(["1", *(each if each.isidentifier() else f"Q({each!r})" for each in moderators)])
    matrix, names = moderator_design(moderators, study_table.per_study)
    for taken in {"effect", "tau"} & set(names):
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
