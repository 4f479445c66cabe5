"""`survival`: parametric models of the time to an event."""

import re
from collections.abc import Hashable
from typing import Any, Literal

import numpy as np
import pandas as pd

from unitlik.adapters.common import first_slope
from unitlik.adapters.design import ModelDesign
from unitlik.adapters.follow_up_rows import FollowUpRows
from unitlik.adapters.own_formula import formula_model, plain_frame, response_of, sides_of
from unitlik.errors import SearchError
from unitlik.likelihood.base import Parameter
from unitlik.likelihood.source import DataRows, Source
from unitlik.likelihood.units import aligned
from unitlik.models.regressions.compound import Block, compound
from unitlik.models.regressions.glm import unused_name
from unitlik.models.survival.distributions import StandardExtremeValue, StandardLogistic, StandardNormal
from unitlik.models.survival.failure_times import FailureTime, FailureTimes, time_columns
from unitlik.models.survival.follow_up import check_entries, events_of, require
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.progress import shows_progress
from unitlik.results.fit import Fit
from unitlik.tables.cells import blanks, choose, read_numbers
from unitlik.wording import incomplete_notes, listing

_ERRORS = {
    "weibull": StandardExtremeValue(),
    "exponential": StandardExtremeValue(),
    "lognormal": StandardNormal(),
    "loglogistic": StandardLogistic(),
}
_SPELLINGS = {f"log{mark}{name}": f"log{name}" for mark in "-_" for name in ("normal", "logistic")}
_NOT_A_TIME = re.compile(r"(?:\w+\.)?(?:log(?:2|10|1p)?|Surv)\(")


@quiet
@shows_progress
def survival(
    formula: str,
    data: Any,
    status: Any = None,
    distribution: Literal["weibull", "exponential", "lognormal", "loglogistic"] = "weibull",
    *,
    entry: Any = None,
    upper: Any = None,
) -> Fit:
    """Fit an accelerated failure time model. Its coefficients are on the log of time, as in R's ``survreg``.

    So ``exp(arm)`` is a time ratio, and above 1 means longer survival. Rows with a missing value are left out.

    Parameters
    ----------
    formula
        Such as ``"time ~ arm + age"``. The response is the time itself, and not its log.
    data
        A DataFrame.
    status
        1 or True for an event, and 0 or False for a time that is censored: a column, or a value for each row.
        The default is that every row had the event.
    distribution
        Of the time. Each but the exponential has a parameter ``scale``, whose reciprocal is ``shape``.
    entry
        The time at which each row came under observation, if that was after 0.
    upper
        For an event known only to lie in an interval, its upper end. The response is then its lower end. A lower
        end that is 0 or missing means left censoring, an upper end that is infinite or missing means right
        censoring, and equal ends mean an exact time. With `status`, that says which rows are right-censored.

    Examples
    --------
    >>> import statsmodels.api as sm, unitlik
    >>> heart = sm.datasets.heart.load_pandas().data
    >>> fit = unitlik.survival("survival ~ age", heart, status="censors")
    >>> fit.params.round(3).to_dict()
    {'Intercept': 11.202, 'age': -0.104, 'scale': 1.732}
    """
    distribution = choose(distribution, "distribution", _ERRORS, _SPELLINGS)  # type: ignore[assignment]
    frame, code = plain_frame(data), sides_of(formula)[0]
    if _NOT_A_TIME.match(code):
        raise ValueError(f"The response must be the time itself, not {code}. Write 'time ~ ...', and give status=.")
    whole = DataRows(frame.index, frame)
    given = {"status": status, "entry": entry, "upper": upper}
    columns = {name: aligned(whole, key, name) for name, key in given.items() if key is not None}
    times = {
        name: _times(each, name)
        for name, each in (columns | {"time": response_of(code, frame)}).items()
        if name != "status"
    }

    complete = ~np.isnan(times["time"]) if upper is None else ~np.isnan(np.fmin(times["time"], times["upper"]))
    for name in {"status", "entry"} & set(columns):
        complete &= ~blanks(columns[name])
    model = formula_model(formula, frame, pd.Series(np.nan_to_num(times["time"]), name=code), complete)
    kept, labels = np.delete(np.arange(len(frame)), model.data.missing_row_idx), model.data.row_labels
    event = None if status is None else events_of(columns["status"].iloc[kept])
    ends = _ends({name: each[kept] for name, each in times.items()}, event, labels)

    likelihood = _likelihood(distribution, time_columns(*ends), model)
    named = [key for key in (status, upper) if isinstance(key, Hashable) and key is not None]
    rows = FollowUpRows(model, np.isfinite(ends[1]), named)
    title = "exponential" if distribution == "exponential" else _ERRORS[distribution].name
    source = Source(
        likelihood,
        rows,
        f"{title[0].upper()}{title[1:]} survival: {' '.join(formula.split())}",
        natural_focus=first_slope(model, likelihood.names[: model.exog.shape[1]]),
        design=ModelDesign(model, rows, likelihood, sampled=False),
        notes=_notes(*ends[:2], len(frame) - len(kept)),
    )
    try:
        fit = Fit(source)
    except SearchError as error:
        raise SearchError(
            "The likelihood has no maximum that could be found. That happens where the terms fit the few event times "
            'exactly, or late entry leaves too little. Fit fewer terms, or distribution="exponential".'
        ) from error
    if likelihood.hints.scale_power and np.isinf(fit.bse.iloc[-1]):
        raise SearchError(
            f"The likelihood has no maximum: every row enters late, and the hazard falls faster than a {title} model's "
            'can, so the scale runs to infinity. Use distribution="exponential", or a Cox model with entry=.'
        )
    return fit


def _times(column: pd.Series, name: str) -> Array:
    if column.dtype.kind in "mM":
        raise ValueError(f"The {name} holds dates or durations. Give numbers, as from (end - start).dt.days.")
    values, unread = read_numbers(column)
    if unread.any():
        hint = "For a value below a limit, give a time of 0 and the limit as upper=."
        require(~unread, column.index, f"The {name} is not a number, such as {column[unread].iloc[0]!r},", hint)
    return values


def _ends(times: dict[str, Array], event: Array | None, labels: pd.Index) -> tuple[Array, Array, Array]:
    """Return the ends of the interval in which each event lies, and the entry."""
    for name, values in times.items():
        require(~(values < 0), labels, f"The {name} is negative", "Correct it, or mark it as missing with NaN.")
    lower, entry = np.nan_to_num(times["time"], posinf=np.inf), times.get("entry", np.zeros(len(labels)))
    require(lower < np.inf, labels, "The time is infinite", "Give the time at which follow-up ended, with status 0.")
    upper = times.get("upper", lower)
    if event is None:
        upper = np.where(np.isnan(upper), np.inf, upper)
    else:
        require(
            event | ~((lower < upper) & (upper < np.inf)),
            labels,
            "The status says censored, but upper says that the event was seen",
            "Leave status out: upper alone says how each row is censored.",
        )
        upper = np.where(event, np.where(np.isnan(upper), lower, upper), np.inf)
    require(lower <= upper, labels, "upper is below the time", "The response is the lower end of each interval.")
    require(
        upper > 0,
        labels,
        "An event is at time 0",
        "These distributions need times above 0. Use half the unit of time, or give that unit as upper=.",
    )
    check_entries(entry, np.where(np.isinf(upper), lower, upper), np.isfinite(upper), labels)
    if np.isinf(upper).all():
        raise ValueError("No row has an event, so the data set no upper limit to any time. Check the status.")
    if not lower.any():
        raise ValueError("Every row is left-censored, so the data set no lower limit to any time. Check upper=.")
    return lower, upper, entry


def _likelihood(distribution: str, data: Any, model: Any) -> FailureTimes:
    names, has_scale = list(model.exog_names), distribution != "exponential"
    density = FailureTime(_ERRORS[distribution], has_scale, bool(np.isfinite(data["entry"]).any()))
    blocks = [Block.linear(names, model.exog), *[Block([Parameter.scale("scale")])] * has_scale]
    made = compound(density, data, blocks, np.r_[np.zeros(len(names)), [1.0] * has_scale])
    derived = {unused_name("shape", made.names): f"1 / `{made.names[-1]}`"} if has_scale else {}
    return FailureTimes(density, data, made.predictors, made.parameters, made.start, derived=derived)


def _notes(lower: Array, upper: Array, n_incomplete: int) -> tuple[str, ...]:
    right, left, exact = np.isinf(upper), (lower == 0) & np.isfinite(upper), lower == upper
    kinds = {"exact": exact, "right-censored": right, "left-censored": left, "in an interval": ~(right | left | exact)}
    counts = listing([f"{rows.sum():,} {kind}" for kind, rows in kinds.items() if rows.any()])
    notes = [f"Times: {counts}."] * bool((~(exact | right)).any())
    return (*notes, *incomplete_notes(n_incomplete))
