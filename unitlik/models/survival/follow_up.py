"""What both kinds of survival model require of a status, and of the times of entry and exit."""

from typing import Any

import pandas as pd

from unitlik.numerics.arrays import Array
from unitlik.wording import counted, label, listing


def events_of(status: Any) -> Array:
    """Return which rows had the event, from a status with no missing value. Any coding but 0 and 1 is ambiguous."""
    values = pd.Series(status).astype(object)
    levels = values.drop_duplicates().tolist()
    if all(level in (0, 1) for level in levels):
        return values.to_numpy(bool)
    levels.sort(key=str)
    name = "status" if values.name is None else values.name
    raise ValueError(
        f"The status has the values {listing([label(each) for each in levels], 6)}, but it must be 1 or True for an "
        "event, and 0 or False for a censored time. Say which value is the event, as in "
        f"status=(data[{name!r}] == {_plain(levels[-1])!r}).astype(int), after removing rows whose status is missing."
    )


def _plain(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def require(valid: Array, labels: pd.Index, problem: str, remedy: str) -> None:
    """Raise an error that counts the rows with a problem, and names the first."""
    if not valid.all():
        first = labels[~valid].tolist()[0]
        raise ValueError(f"{problem} in {counted(int((~valid).sum()), 'row')}, first at {first!r}. {remedy}")


def check_entries(entry: Array, time: Array, event: Array, labels: pd.Index) -> None:
    require(
        entry <= time,
        labels,
        "The entry is after the exit",
        "Both must be measured from one origin, so give the time of exit and not the length of follow-up.",
    )
    require(
        (entry < time) | ~event,
        labels,
        "An event is at the very time of entry",
        "Follow-up starts just after entry, so add a little to those times, such as half a day.",
    )
