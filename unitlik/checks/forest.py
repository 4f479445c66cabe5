"""The numbers beside the effects in a forest plot: counts, weights, subtotals and the test between subgroups."""

import re
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from unitlik.checks.analysis import Analysis
from unitlik.checks.dropping import without
from unitlik.checks.groups.baselines import is_level
from unitlik.checks.groups.heterogeneity import HeterogeneityTest
from unitlik.checks.replicates import Replicates, Runner
from unitlik.errors import SearchError
from unitlik.focus.base import Focus
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import HasDesign, baselines_of
from unitlik.likelihood.units import Units, constant_within, group_rows
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.links import Identity
from unitlik.wording import label


class OwnEffects(NamedTuple):
    """What a forest plot asks of `Source.alone`: each unit's own value of a focus, with an interval."""

    focus: Focus
    alpha: float


@runtime_checkable
class _HasOutcomes(Protocol):
    data: Any

    def binary_trials(self) -> Array | None: ...


def null_value(analysis: Analysis) -> float:
    """Return the value of the focus that means no effect, or NaN for a level or a variance, which have none."""
    focus, likelihood = analysis.focus, analysis.source.likelihood
    structure = likelihood.structure
    is_spread = set(focus.uses) <= {structure.dispersion, *structure.dispersions}
    if is_spread or any(is_level(focus, each) for each in baselines_of(likelihood, focus.uses)):
        return np.nan
    return 1.0 if focus.axis.is_log else 0.0 if isinstance(focus.axis.link, Identity) else np.nan


def group_counts(analysis: Analysis) -> pd.DataFrame:
    """Return each unit's counts, in columns (arm, "events") and (arm, "total"), as far as the model has them."""
    units, likelihood = analysis.units, analysis.source.likelihood
    if not isinstance(likelihood, _HasOutcomes) or analysis.source.term_of_row is not None:
        return pd.DataFrame({("", "total"): units.sizes})
    trials, counts = likelihood.binary_trials(), {}
    sizes = likelihood.counts if trials is None else trials
    if np.abs(sizes - np.rint(sizes)).max() > 1e-9:  # weights that count nobody
        return pd.DataFrame({("", "total"): units.sizes})
    events = sizes * likelihood.data["y"]
    for name, within in _arms(analysis).items():
        if trials is not None and np.allclose(events, np.rint(events)):
            counts[name, "events"] = units.total(events * within)
        counts[name, "total"] = units.total(sizes * within)
    return pd.DataFrame(counts)


def _arms(analysis: Analysis) -> dict[str, Array]:
    """Return the rows of the two arms that a coefficient compares, or else all the rows."""
    likelihood, place = analysis.source.likelihood, analysis.focus.parameter
    columns = likelihood.design_columns() if isinstance(likelihood, HasDesign) else {}
    if (
        place is None
        or place not in columns
        or set(np.unique(columns[place])) != {0, 1}
        or ":" in likelihood.names[place]
    ):
        return {"": np.ones(likelihood.n_terms, bool)}
    name = likelihood.names[place]
    factor = name.partition("[")[0]
    # Against the reference level, and not against all the factor's other levels.
    levels = [k for k in columns if likelihood.names[k].partition("[")[0] == factor and ":" not in likelihood.names[k]]
    arms = columns[place] == 1, np.all([columns[k] == 0 for k in levels], axis=0)
    if not arms[1].any():
        return {"": np.ones(likelihood.n_terms, bool)}
    with suppress(ValueError):
        variable = re.sub(r"^C\((\w+).*", r"\1", factor)
        values = [analysis.source.rows.column(variable)[arm].unique() for arm in arms]
        if all(len(each) == 1 for each in values):
            words = [label(each[0]) for each in values]
            if not all(isinstance(each[0], str) and len(each[0]) > 3 for each in values):  # such as 1, or "yes"
                words = [f"{variable} = {word}" for word in words]
            return dict(zip(words, arms, strict=True))
    return dict(zip([name, "reference"], arms, strict=True))


@quiet
def information_shares(likelihood: Likelihood, theta: Array, place: int) -> Array:
    """Return each term's share of the curvature in one parameter, with the others held.

    For normal estimates these are the inverse-variance weights, 1 / (se² + τ²). A curve that bends up has none.
    """
    along = np.eye(len(theta))[:, [place]]
    information = np.fmax(-likelihood.term_derivatives(theta, along).hessians()[:, 0, 0], 0)
    return information / information.sum()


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
        return HeterogeneityTest(analysis, subgroups, None, None, Replicates(0, Runner(None, True)))
    return None
