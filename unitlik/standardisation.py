"""`dose_response` and `nnt`: results that are built from standardised means."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd

from unitlik.api import source_of
from unitlik.focus.base import FocusRequest
from unitlik.focus.population import Population
from unitlik.focus.response import (
    Design,
    Difference,
    NoContrastError,
    checked_settings,
    describe_settings,
    design_of,
    difference,
    is_factor,
    levels_of,
    mean,
    mean_of,
    shown,
    variable_name,
)
from unitlik.numerics.arrays import Array
from unitlik.numerics.progress import shows_progress
from unitlik.results.arguments import By
from unitlik.results.build import build
from unitlik.results.contributions import Contributions
from unitlik.results.dose_response import DoseResponse, Doses
from unitlik.results.number_needed import NumberNeeded

_POINTS, _FEW_LEVELS = 25, 8


@shows_progress
def dose_response(
    results: Any,
    variable: str,
    reference: Any = None,
    *,
    values: Any = None,
    ratio: bool = False,
    at: dict[str, Any] | None = None,
    subset: Any = None,
    weights: Any = None,
    outcome: Any = None,
    by: By | None = None,
    penalty: Literal["firth"] | None = None,
    method: Literal["profile", "modified"] | None = None,
    alpha: float = 0.05,
) -> DoseResponse:
    """Trace the standardised mean along a variable, with a likelihood interval at each value.

    Parameters
    ----------
    results
        A fitted regression.
    variable
        A column of the data. Every term that uses it moves with it.
    reference
        A value of the variable. The curve is then the :func:`difference` from the mean there.
    values
        Where to compute the curve. The default is the variable's own values if they are few, or else about 25
        that span them.
    ratio
        Divide by the mean at `reference`, in place of subtracting it.
    at
        Other variables to set alike in every row, as in ``{"arm": "new"}``.
    subset, weights, outcome
        As for :func:`mean`.
    by, penalty
        As for :func:`contributions`.
    method
        One method serves the whole curve. The default is the one that :func:`contributions` takes at its middle.
    alpha
        One minus the level of each interval.

    Examples
    --------
    >>> import statsmodels.api as sm, statsmodels.formula.api as smf, unitlik
    >>> fit = smf.logit("GRADE ~ GPA + PSI", sm.datasets.spector.load_pandas().data).fit(disp=0)
    >>> unitlik.dose_response(fit, "GPA", values=[3, 3.5]).table["estimate"].round(2).tolist()
    [0.26, 0.52]
    """
    source, others = source_of(results), checked_settings(at)
    design = design_of(source, "dose_response")
    column = design.column(variable_name(variable))
    if pd.api.types.is_list_like(reference):
        raise TypeError(f"reference is one value of {variable!r}. To choose where the curve is computed, use values=.")
    if ratio and reference is None:
        raise ValueError(f"ratio=True needs a reference: the value of {variable!r} whose mean is the denominator.")
    if variable in others:
        raise ValueError(f"The curve runs along {variable!r}, so at= cannot set it. Use values= to choose its values.")
    population = Population(subset, weights)

    def request(value: Any) -> FocusRequest:
        if reference is None:
            return mean({variable: value, **others}, subset=subset, weights=weights, outcome=outcome)
        return Difference(variable, value, reference, bool(ratio), outcome, population, others)

    name = mean_of(design, outcome)[0].name
    name = f"mean {design.response}" if name == "mean" else name
    if reference is None:
        label = f"standardised {name}"
    else:
        label = f"{'ratio of' if ratio else 'difference in'} {name}, vs {variable} = {shown(reference)}"
    doses = Doses(
        values=_values(design, variable, values, reference).rename(variable),
        observed=None if is_factor(design, variable) else column.to_numpy(float),
        reference=reference,
        null=None if reference is None else float(bool(ratio)),
        label=label + describe_settings(others) + population.describe(),
    )

    def at_value(value: Any, method: str | None) -> Contributions:
        result = build(source, request(value), by=by, penalty=penalty, method=method)
        assert isinstance(result, Contributions)
        return result

    if method not in (None, "profile", "modified"):
        raise ValueError(f'A dose-response curve takes method="profile" or "modified", not {method!r}.')
    return DoseResponse(doses, partial(at_value, method=method or _central_method(at_value, doses.values)), alpha)


def _central_method(at_value: Callable[..., Contributions], values: pd.Index) -> str:
    """Return the default method at the middle value. A curve that changed its method along the way would have kinks."""
    for place in np.argsort(np.abs(np.arange(len(values)) - (len(values) - 1) / 2), kind="stable"):
        with suppress(NoContrastError):
            return at_value(values[place], None).method
    return "profile"


def _values(design: Design, variable: str, given: Any, reference: Any) -> pd.Index:
    column, factor = design.column(variable), is_factor(design, variable)
    if given is not None:
        values = pd.Index(list(given) if pd.api.types.is_list_like(given) else [given]).unique()
        if values.empty or values.hasnans:
            raise ValueError(f"values must list values of {variable!r}, with none missing.")
        return values if factor or values.dtype.kind not in "fiu" else values.sort_values()
    levels = levels_of(column)
    if factor and len(levels) > 4 * _POINTS:
        raise ValueError(f"{variable!r} has {len(levels):,} levels. Choose some with values=.")
    values = pd.Index(levels if factor or len(levels) <= _FEW_LEVELS else _spread(np.array(levels, float)))
    if not factor and column.dtype.kind in "iu":
        values = values.astype("int64")
    return values if factor or not pd.api.types.is_number(reference) else values.union([reference])


def _spread(levels: Array) -> Array:
    """Return round values that span the levels, spaced midway between evenly and by rank, which suits a skewed dose."""
    along = (levels - levels[0]) / np.ptp(levels) + np.linspace(0, 1, len(levels))
    values = np.interp(np.linspace(0, 2, _POINTS), along, levels)
    decimals = np.ceil(-np.log10(np.gradient(values) / 2)).astype(int)
    decimals = decimals.clip(max=0) if (levels % 1 == 0).all() else decimals
    inner = [round(value, places) for value, places in zip(values[1:-1].tolist(), decimals[1:-1].tolist(), strict=True)]
    return np.unique(np.clip([levels[0], *inner, levels[-1]], levels[0], levels[-1]))


@shows_progress
def nnt(
    results: Any,
    variable: str,
    level: Any = None,
    reference: Any = None,
    *,
    event: Literal["bad", "good"],
    subset: Any = None,
    weights: Any = None,
    outcome: Any = None,
    by: By | None = None,
    penalty: Literal["firth"] | None = None,
) -> NumberNeeded:
    """Return the number needed to treat: 1 over the standardised risk difference.

    Parameters
    ----------
    results
        A regression of a binary response.
    variable, level, reference
        The treatment's column, the treatment and the control, as for :func:`difference`.
    event
        "bad" if the event is to be avoided, as death is, or "good" if it is wanted, as a cure is.
    subset, weights, outcome
        As for :func:`mean`.
    by, penalty
        As for :func:`contributions`.

    Examples
    --------
    >>> import statsmodels.api as sm, statsmodels.formula.api as smf, unitlik
    >>> fit = smf.logit("GRADE ~ GPA + PSI", sm.datasets.spector.load_pandas().data).fit(disp=0)
    >>> round(unitlik.nnt(fit, "PSI", event="good").estimate, 1)
    2.7
    """
    if event not in ("bad", "good"):
        raise ValueError(f'event must be "bad", as for a death, or "good", as for a cure, not {event!r}.')
    source = source_of(results)
    design = design_of(source, "nnt")
    if not design.is_binary:
        raise ValueError(
            f"A number needed to treat needs the risk of an event, but the mean of {design.response} in this fit is "
            "not one. Fit a binary response with no exposure, or use unitlik.difference."
        )
    request = difference(variable, level, reference, subset=subset, weights=weights, outcome=outcome)
    risk_difference = build(source, request, by=by, penalty=penalty)
    assert isinstance(risk_difference, Contributions)
    name = mean_of(design, outcome)[0].name
    return NumberNeeded(risk_difference, design.response if name == "mean" else name, event)
