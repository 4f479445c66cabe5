"""`DoseResponse`: the standardised mean along a variable, and the units that hold up each part of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from unitlik.checks import findings
from unitlik.checks.dropping import find_units
from unitlik.checks.information_shares import information_shares
from unitlik.checks.reduced import Selection
from unitlik.checks.selection import unit_names
from unitlik.display.text import Summary, aligned
from unitlik.focus.response import NoContrastError, shown
from unitlik.numerics.arrays import Array
from unitlik.numerics.progress import counting, shows_progress
from unitlik.numerics.tolerances import NEGLIGIBLE
from unitlik.results.contributions import Contributions
from unitlik.wording import counted, label, listing, plural

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# One unit dominates with this share of the information, if that is also so many times an equal share.
_DOMINANT_SHARE, _TIMES_EQUAL = 0.25, 2.5
_ROWS_SHOWN = 9


@dataclass(frozen=True, eq=False)
class Doses:
    """Where a curve is computed, and what it shows."""

    values: pd.Index
    observed: Array | None
    """The variable in the rows used, unless it is a factor."""
    reference: Any
    null: float | None
    """The contrast at the reference."""
    label: str


class DoseResponse:
    """The standardised mean, or its contrast with a reference, along a variable. :func:`dose_response` makes one."""

    def __init__(self, doses: Doses, at: Callable[[Any], Contributions], alpha: float) -> None:
        self._doses, self._at, self._alpha = doses, at, alpha
        rows, shares = [], {}
        for value in counting(doses.values, "values"):
            try:
                analysis = self.contributions(value)._analysis
            except NoContrastError:
                rows.append({"estimate": doses.null, "lower": doses.null, "upper": doses.null})
                continue
            (lower, upper), share = analysis.conf_int(alpha), information_shares(analysis)
            estimate = np.nan if analysis.is_undetermined else analysis.estimate
            rows.append({"estimate": estimate, "lower": lower, "upper": upper, **_support(share)})
            shares[value], self._analysis, self._units = share, analysis, analysis.units
        if not shares:
            raise ValueError(f"The model tells none of these values of {doses.values.name!r} from the reference.")
        self._table = pd.DataFrame(rows, doses.values, ["estimate", "lower", "upper", "unit", "share", "half"], float)
        self._shares = pd.DataFrame(shares, self._units.labels).reindex(columns=doses.values)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each value, with the `estimate`, and the `lower` and `upper` ends of its interval.

        `unit` has the largest `share` of the information there, and `half` is how few units supply half of it.
        """
        table, labels = self._table.copy(), self._units.labels
        units = [None if np.isnan(place) else labels[[int(place)]].tolist()[0] for place in table["unit"]]
        return table.assign(unit=pd.Series(units, table.index, object), half=table["half"].astype("Int64"))

    @property
    def shares(self) -> pd.DataFrame:
        """Each unit's share of the information, as units × values."""
        return self._shares.copy()

    def contributions(self, value: Any) -> Contributions:
        """Return the units' curves for the estimate at any one value, with every check."""
        if self._doses.reference is not None and value == self._doses.reference:
            raise NoContrastError(f"{shown(value)} is the reference, so its contrast is fixed. Choose another value.")
        return self._at(value)

    @shows_progress
    def drop(self, units: Any) -> "DoseResponse":
        """Return the curve at the same values, refitted without some units, as by :meth:`Contributions.drop`."""
        doses, source = self._doses, self._analysis.source
        if doses.observed is not None:
            stay = Selection(source, self._units, find_units(self._analysis, units))
            doses = replace(doses, observed=doses.observed[stay.rows])
        return DoseResponse(doses, lambda value: self._at(value).drop(units), self._alpha)

    def _dominated(self) -> dict[str, Array]:
        """Return the names of the units that dominate somewhere, with the places at which they do."""
        table, units = self._table, self._units
        dominant = table["unit"].where(table["share"] > max(_DOMINANT_SHARE, _TIMES_EQUAL / len(units)))
        return {
            unit_names(units.labels[[int(unit)]], units.noun): np.flatnonzero(dominant == unit)
            for unit in dominant.dropna().unique()
        }

    def _where(self, places: Array) -> str:
        return f"{self._doses.values.name} = {listing([shown(each) for each in self._doses.values[places]])}"

    def _findings(self) -> list[str]:
        table, doses, noun = self._table, self._doses, self._units.noun
        notes = [
            f"At {self._where(places)}, {name} alone supplies {'up to ' * (len(places) > 1)}"
            f"{table['share'].iloc[places].max():.0%} of the information."
            for name, places in self._dominated().items()
        ]
        if not notes and table["half"].min() < table["half"].max():
            thinnest = np.flatnonzero(table["half"] == table["half"].min())
            count = counted(int(table["half"].min()), noun)
            notes.append(f"Support is thinnest at {self._where(thinnest)}, with half of the information from {count}.")
        if len(at_limit := np.flatnonzero(table["share"].isna() & (table["lower"] < table["upper"]))):
            notes.append(
                f"At {self._where(at_limit)} the estimate is at a limit or is not determined (separation or an empty "
                "cell), so only the interval means anything."
            )
        if doses.observed is not None:
            beyond = (doses.values < doses.observed.min()) | (doses.values > doses.observed.max())
            notes += [f"The curve is extrapolated at {self._where(np.flatnonzero(beyond))}."] * bool(beyond.any())
        return notes

    def summary(self) -> Summary:
        """Return the curve at a few values, and where it rests on few units."""
        doses, table, noun = self._doses, self.table, self._units.noun
        if doses.observed is not None:
            table = table.iloc[np.unique(np.linspace(0, len(table) - 1, _ROWS_SHOWN).round().astype(int))]
        text = table[["estimate", "lower", "upper"]].apply(aligned)
        for name, write in (("unit", label), ("share", "{:.0%}".format), ("half", "{:,}".format)):
            text[name] = ["-" if each is None or pd.isna(each) is True else write(each) for each in table[name]]
        method = findings.METHOD_NAMES[self._analysis.method_name]
        facts = [
            ("Model", self._analysis.source.description),
            ("Curve", doses.label),
            ("Units", counted(len(self._units), noun)),
            (
                "Intervals",
                f"{100 * (1 - self._alpha):g}% at each value by itself, from the {method}",
            ),
        ]
        key = (
            f"unit is the {noun} with the largest share of the information, and half is how few "
            f"{plural(noun)} supply half of it."
        )
        notes = [*self._findings(), key, *self._analysis.source.notes]
        return Summary(f"Dose response along {doses.values.name}", facts, text.rename(index=shown), notes)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the curve in its band, and above it how few units supply half of the information.

        A part that one unit dominates is coloured, and named in the legend.
        """
        from unitlik.display.dose_response import DosePicture, draw_dose_response

        doses = self._doses
        picture = DosePicture(
            table=self._table,
            observed=doses.observed,
            null=doses.null,
            y_label=doses.label,
            band_name=f"{100 * (1 - self._alpha):g}% interval at each value",
            half_name=f"{plural(self._units.noun)} that supply half of the information, of {len(self._units):,}",
            dominated=self._dominated(),
        )
        return draw_dose_response(picture, ax)

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    def __repr__(self) -> str:
        return (
            f"<DoseResponse: {self._doses.label}, at {counted(len(self._table), 'value')} of {self._table.index.name}>"
        )


def _support(shares: Array) -> dict[str, Any]:
    if np.isnan(shares).any():
        return {}
    half = np.argmax(np.cumsum(np.sort(shares)[::-1]) >= 0.5 - NEGLIGIBLE) + 1
    return {"unit": np.argmax(shares >= shares.max() - NEGLIGIBLE), "share": shares.max(), "half": half}
