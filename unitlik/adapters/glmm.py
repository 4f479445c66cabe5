"""From the formulas, the family and the data of a generalised linear mixed model to its likelihood."""

import re
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.genmod import families as sm_families

from unitlik.adapters.common import own_copy, total_offset, weights_of
from unitlik.adapters.formula import column_names, mentioned
from unitlik.adapters.glmm_design import MixedDesign
from unitlik.adapters.links import convert_link
from unitlik.adapters.own_formula import formula_model, plain_frame, response_of, sides_of
from unitlik.errors import UnsupportedFitError
from unitlik.likelihood.source import DataRows, Source
from unitlik.likelihood.units import aligned, constant_within
from unitlik.models.glmm.build import LATENT_VARIANCES, mixed_model
from unitlik.models.glmm.means import variance_design
from unitlik.models.regressions.compound import Block, compound
from unitlik.models.regressions.count_laws import NegativeBinomialLaw
from unitlik.models.regressions.counts import Counts, count_columns
from unitlik.models.regressions.families import Binomial, Poisson
from unitlik.models.regressions.glm import glm
from unitlik.models.regressions.regression import Regression
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.design import factorise
from unitlik.numerics.links import Link, Log
from unitlik.wording import counted

MOST_EFFECTS = 3
_FAMILIES = (sm_families.Binomial, sm_families.Poisson, sm_families.NegativeBinomial)
_LME4_TERM = re.compile(r"\(([^()|]*)\|\|?([^()|]*)\)")
ONE_GROUPING = (
    "glmm() has one grouping, so crossed and nested groupings are not supported. Put the grouping with few levels "
    "in the formula, as in C(region), and give the other as groups=. Where the inner groups of a nesting are single "
    "rows, NegativeBinomial() allows for them."
)


def glmm_source(
    formula: str, data: Any, re_formula: str | None, subset: Any, family: Any, missing: str, **by_row: Any
) -> Source:
    """Return the source of `unitlik.glmm`, not yet maximised. `by_row` has its groups, offset and exposure."""
    frame, (kind, link) = plain_frame(data), _family(family)
    formulas = _formulas(formula, re_formula)
    if by_row["exposure"] is not None and kind is sm_families.Binomial:
        raise ValueError(
            "exposure= is for counts. Give binomial trials as 'events + non_events ~ ...', or a time at risk as "
            "offset=np.log(time) with the CLogLog link."
        )
    everything = DataRows(frame.index, frame)
    by_row["groups"] = _one_grouping(by_row["groups"], len(frame))
    values = {name: row_values(everything, each, name) for name, each in by_row.items() if each is not None}
    chosen = _chosen(everything, subset)
    usable = np.logical_and.reduce([chosen, *(each.notna().to_numpy() for each in values.values())])
    left = sides_of(formula)[0]
    responses = [response_of(each, frame) for each in _response_columns(left, frame)]
    (model, *slopes), positions = _models(formulas, frame, responses, usable)
    notes = _missing_notes(int(chosen.sum()) - len(positions), missing)

    rows = DataRows(frame.index[positions], frame, positions if len(positions) < len(frame) else None)
    rows.responses = frozenset(mentioned(left, frame.columns))
    for name in ("offset", "exposure"):
        setattr(model, name, checked_offset(name, rows.used(values[name])) if name in values else None)
    fixed = _regression(model, _counts(list(map(rows.used, responses)), left, kind), kind, link)
    codes, labels = _groups(rows.used(values["groups"]))
    intercept = by_row["groups"] if isinstance(by_row["groups"], str) else "Group"
    names = [intercept if name == "Intercept" else name for each in slopes for name in column_names(each)]
    random = own_copy(slopes[0].exog) if slopes else np.ones((len(codes), 1))
    _check_effects(fixed, random, names, codes)
    likelihood = mixed_model(fixed, random, names or [intercept], codes)
    if kind is sm_families.NegativeBinomial and family is not kind and family.alpha != 1:
        notes.append(f"alpha is estimated, so the family's own value ({family.alpha:g}) is not used.")
    grouping = "groups" if labels.name is None else labels.name
    effects = " and ".join(f"random {each}" for each in _kinds_of_effect(slopes))
    return Source(
        likelihood,
        rows,
        f"GLMM, {kind.__name__} family, {type(link).__name__.lower()} link: {' '.join(formula.split())}, "
        f"with {effects} for {grouping}",
        natural_focus=next((name for name in column_names(model) if name != "Intercept"), "Intercept"),
        term_of_row=codes,
        term_labels=labels,
        notes=tuple(notes),
        unit_noun="group",
        design=MixedDesign(model, slopes[0] if slopes else None, likelihood),
    )


def row_values(rows: DataRows, given: Any, name: str) -> pd.Series:
    """Return the groups, the offset or the exposure of each row. One number serves for all."""
    is_number = isinstance(given, Real) and name != "groups"
    return aligned(rows, np.full(len(rows.labels), given) if is_number else given, name)


def _kinds_of_effect(slopes: list[Any]) -> list[str]:
    names = column_names(slopes[0]) if slopes else ["Intercept"]
    others = [name for name in names if name != "Intercept"]
    return ["intercepts"] * ("Intercept" in names) + [f"slopes in {', '.join(others)}"] * bool(others)


def _family(family: Any) -> tuple[type, Link]:
    if isinstance(family, type) and family in _FAMILIES:
        family = family(alpha=1.0) if family is sm_families.NegativeBinomial else family()
    kind = type(family)
    if kind not in _FAMILIES:
        given = f"the {kind.__name__} family" if isinstance(family, sm_families.Family) else repr(family)
        raise UnsupportedFitError(
            f"glmm() takes sm.families.Binomial(), Poisson() or NegativeBinomial() as its family, not {given}. "
            "For a continuous response, use smf.mixedlm."
        )
    link, binomial = convert_link(family.link), kind is sm_families.Binomial
    if type(link) not in (LATENT_VARIANCES if binomial else (Log,)):
        way_out = (
            "Use Logit, Probit, CLogLog or LogLog. unitlik.difference then gives a risk ratio or a risk difference."
            if binomial
            else "Use the Log link. unitlik.difference then gives a difference in rates."
        )
        raise UnsupportedFitError(f"glmm() does not take the {type(family.link).__name__} link here. {way_out}")
    return kind, link


def _formulas(formula: Any, re_formula: Any) -> list[str]:
    left = sides_of(formula)[0]
    if not isinstance(re_formula, str | None):
        raise TypeError(f"re_formula must be text such as '~time', not {re_formula!r}. Give the groups as groups=.")
    for text in (formula, f"({(re_formula or '').strip('~() ')})"):
        terms = [each for each in _LME4_TERM.finditer(text) if not text[: each.start()][-1:].isalpha()]
        if len({term[2].strip() for term in terms}) > 1 or any("/" in term[2] for term in terms):
            raise UnsupportedFitError(ONE_GROUPING)
        if terms:
            effects, groups = (each.strip() for each in terms[0].groups())
            call = f"groups={groups!r}" + f", re_formula='~{effects}'" * (effects != "1")
            raise ValueError(f"glmm() does not read lme4's {terms[0][0]}. Leave it out, and pass {call}.")
    slopes = (re_formula or "1").rpartition("~")[2].strip()
    if {sides_of(formula)[1].replace(" ", ""), slopes.replace(" ", "")} & {"0", "-1", ""}:
        raise ValueError("formula and re_formula each need a term. Keep the intercept, as in 'event ~ 1'.")
    return [formula] + [f"{left} ~ {slopes}"] * (slopes != "1")


def _response_columns(left: str, frame: pd.DataFrame) -> list[str]:
    """Split a response such as "events + I(trials - events)" at each plus that is outside all brackets."""
    if left.startswith("cbind("):
        raise ValueError(
            "Write binomial counts as 'events + non_events ~ ...', or 'events + I(trials - events) ~ ...'."
        )
    parts: list[str] = []
    for piece in [left] if left in frame.columns else left.split("+"):
        is_open = parts and parts[-1].count("(") > parts[-1].count(")")
        parts.append(f"{parts.pop()}+{piece}" if is_open else piece)
    return [each.strip() for each in parts]


def _models(
    formulas: list[str], frame: pd.DataFrame, responses: list[pd.Series], usable: Array
) -> tuple[list[Any], Array]:
    """Return a model of each formula on the rows that all of them can use, and the positions of those rows."""
    # A response such as I(status == "dead") has a value even where its variable has none.
    variables = [name for each in formulas for side in sides_of(each) for name in mentioned(side, frame.columns)]
    columns = [*responses, *map(DataRows(frame.index, frame).column, variables)]
    complete = np.logical_and.reduce([usable, *(each.notna().to_numpy() for each in columns)])
    while True:
        models = [formula_model(each, frame, pd.Series(0.0, frame.index), complete) for each in formulas]
        # A term such as np.log(x) may have no value where its variable has one.
        for model in models:
            complete[model.data.missing_row_idx] = False
        if all(len(model.exog) == complete.sum() for model in models):
            return models, np.flatnonzero(complete)


def _one_grouping(groups: Any, length: int) -> Any:
    if groups is None:
        raise ValueError("groups must name the column that says which group each row is in.")
    if isinstance(groups, list | tuple) and len(groups) == 1 != length:
        return groups[0]
    several = isinstance(groups, list | tuple) and len(groups) != length and len(groups) <= MOST_EFFECTS
    if several or np.ndim(groups) > 1:
        raise UnsupportedFitError(ONE_GROUPING)
    return groups


def _chosen(rows: DataRows, subset: Any) -> Array:
    """Return the mask of the rows that `subset` picks: it is a mask itself, or labels of the index."""
    if subset is None:
        return np.ones(len(rows.labels), bool)
    if isinstance(subset, str) or pd.api.types.infer_dtype(subset) == "boolean":
        mask = aligned(rows, subset, "subset")
        if pd.api.types.infer_dtype(mask) == "boolean":
            return mask.astype("boolean").to_numpy(bool, na_value=False)
    elif pd.api.types.is_list_like(subset) and pd.Index(subset).is_unique and pd.Index(subset).isin(rows.labels).all():
        return np.asarray(rows.labels.isin(subset))
    raise ValueError("subset must be True or False for each row, or distinct labels of the data's index.")


def _missing_notes(count: int, missing: str) -> list[str]:
    if missing not in ("drop", "raise", "none"):
        raise ValueError(f'missing must be "drop" or "raise", not {missing!r}.')
    if count and missing != "drop":
        raise ValueError(f'Values are missing in {counted(count, "row")}. Fill them in, or pass missing="drop".')
    return [f"The fit leaves out {counted(count, 'row')} with a missing value."] * bool(count)


@quiet
def checked_offset(name: str, values: pd.Series) -> Array:
    """Return an offset, or the log of an exposure."""
    numbers = pd.to_numeric(values, errors="coerce").to_numpy(float, na_value=np.nan)
    numbers = np.log(numbers) if name == "exposure" else numbers
    if not np.isfinite(numbers).all():
        raise ValueError(
            f"{name} must be a finite number{' above 0' * (name == 'exposure')} in every row, but it is "
            f"{values.tolist()[np.argmin(np.isfinite(numbers))]!r} in one. Correct such rows, or leave them out."
        )
    return numbers


def _groups(values: pd.Series) -> tuple[Array, pd.Index]:
    codes, labels = pd.factorize(values, sort=True)
    if len(labels) < 2:
        raise ValueError("All the rows are in one group, so there is no variance between groups. Use smf.glm.")
    return codes, pd.Index(labels.tolist(), name=values.name, tupleize_cols=False)


def _regression(model: Any, counts: Array, kind: type, link: Link) -> Regression:
    """Return the regression that the rows follow if every random effect is 0."""
    design, names, offset = own_copy(model.exog), column_names(model), total_offset(model)
    if kind is sm_families.Binomial:
        trials = counts.sum(axis=1)
        shares = counts[:, 0] / np.maximum(trials, 1)
        return glm(Binomial(link), shares, design, names, offset=offset, precision=weights_of(trials))
    y, law = counts[:, 0], NegativeBinomialLaw(2.0)
    if kind is sm_families.Poisson:
        return glm(Poisson(link), y, design, names, offset=offset)
    blocks = [Block.linear(names, design, offset), Block(law.shapes)]
    return compound(Counts(law, y), count_columns(y), blocks, np.zeros(len(names) + 1))


def _counts(responses: list[pd.Series], left: str, kind: type) -> Array:
    """Return each row's count, (n, 1), or its events and non-events, (n, 2)."""
    binomial, labels = kind is sm_families.Binomial, responses[0].index
    for each in responses:
        if len(words := each[pd.to_numeric(each.astype(object), errors="coerce").isna()]):
            raise ValueError(
                f"The response {each.name} has the value {words.iloc[0]!r}, which is no number. Convert it, or say "
                f'which value is the event, as in "I({each.name} == {max(words.astype(str))!r}) ~ ...".'
            )
    counts = np.column_stack([each.to_numpy(float) for each in responses])
    if counts.shape[1] > 1 + binomial:
        raise ValueError(f"The response {left} has {counts.shape[1]} columns. Only a binomial one may have two.")
    is_binary = binomial and counts.shape[1] == 1
    whole = np.rint(counts)
    wrong = ~(np.isclose(counts, whole, rtol=0) & (whole >= 0) & (whole <= (1 if is_binary else 2**53)))
    if wrong.any():
        rule = "0 or 1. Give counts as 'events + non_events ~ ...'" if is_binary else "whole numbers, 0 or more"
        raise ValueError(
            f"The response {left} is {counts[wrong][0]:g} in row {labels.tolist()[np.argmax(wrong.any(axis=1))]!r}, "
            f"but must be {rule}."
        )
    counts = np.c_[whole, 1 - whole] if is_binary else whole
    if not counts.any(axis=0).all():
        what = "an event" if counts[:, 0].any() else "no event"
        raise ValueError(f"Every row has {what}, so nothing can be estimated. Check the response, {left}.")
    return counts


def _check_effects(fixed: Regression, random: Array, names: list[str], codes: Array) -> None:
    """Refuse random effects that are too many, or whose variances no amount of such data could tell."""
    size = random.shape[1]
    if size > MOST_EFFECTS:
        raise UnsupportedFitError(
            f"re_formula gives {size} random effects ({', '.join(names[:5])}), but glmm() integrates over at most "
            f"{MOST_EFFECTS}: an intercept and two slopes. Keep the slopes that matter most."
        )
    trials = np.ones(len(codes)) if fixed.weights is None else fixed.weights
    if isinstance(fixed.density, Binomial) and np.bincount(codes, trials).max() < 2:
        raise ValueError("Each group has one binary outcome, so a variance between groups has no meaning. Use smf.glm.")
    if size == 1 and random.any():
        design, n_groups = fixed.predictors[0].design, codes.max() + 1
        if design is not None and n_groups <= design.shape[1]:
            both = np.c_[design, np.eye(n_groups)[codes] * random]
            if len(factorise(both, None).root) == len(fixed.predictors[0].factor.root):
                raise ValueError(
                    "The formula gives each group its own coefficient, which leaves nothing for the random effect. "
                    "Take the groups out of the formula, or with so few groups use smf.glm."
                )
        return
    # G shows only in z'Gw, for the rows z and w of one group. A group's first row stands for each z.
    firsts = random[np.unique(codes, return_index=True)[1]][codes]
    if factorise(np.r_[variance_design(random), variance_design(random + firsts)], None).aliased.size:
        within = [name for name, each in zip(names, random.T, strict=True) if np.ptp(each) > 0]
        same = [name for name in within if constant_within(random[:, names.index(name)], codes, len(codes)) is not None]
        cause = f"{same[0]} does not vary within any group" if same else "their columns are constant or collinear"
        raise ValueError(f"The variances of the random effects cannot be told apart: {cause}. Simplify re_formula.")
