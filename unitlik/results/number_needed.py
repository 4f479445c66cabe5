"""`NumberNeeded`: the reciprocal of a risk difference, whose confidence set may pass through infinity (Altman 1998)."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from unitlik.display.text import Summary
from unitlik.inference.intervals import Interval, Reason
from unitlik.numerics.progress import shows_progress
from unitlik.numerics.tolerances import NEGLIGIBLE
from unitlik.results.contributions import Contributions

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class NumberNeeded:
    """A number needed to treat: above 0 for benefit, and below 0 for harm. Make one with :func:`nnt`.

    Attributes
    ----------
    difference
        The :class:`Contributions` to the risk difference, for tests, ``units`` and every other check.
    """

    def __init__(self, difference: Contributions, event: str, kind: str) -> None:
        self.difference, self._event, self._kind = difference, event, kind
        self._sign = 1 if kind == "good" else -1

    @property
    def estimate(self) -> float:
        """How many must be treated for one more to benefit, or minus how many for one more to be harmed."""
        return _reciprocal(self._sign * self.difference.estimate)

    def _benefits(self, alpha: float, rule: str | None) -> list[tuple[float, float]]:
        """Return the pieces of the set for the gain in the chance of a good outcome, in order."""
        pieces = self.difference.conf_int(alpha, rule=rule).pieces
        return pieces if self._sign > 0 else [(-upper, -lower) for lower, upper in pieces[::-1]]

    def conf_int(self, alpha: float = 0.05, *, rule: str | None = None) -> Interval:
        """Return the reciprocals of the risk difference's set. If that holds 0, these are two rays: read ``pieces``."""
        pieces = []
        for lower, upper in self._benefits(alpha, rule):
            pieces += [(1 / upper if upper < 0 else -np.inf, 1 / lower)] if lower < 0 else []
            pieces += [(1 / upper, 1 / lower if lower > 0 else np.inf)] if upper > 0 else []
        pieces.sort()
        return Interval(pieces, (_reason(pieces[0][0]), _reason(pieces[-1][1])))

    def drop(self, units: Any) -> "NumberNeeded":
        """Return the number needed to treat, refitted without some units."""
        return NumberNeeded(self.difference.drop(units), self._event, self._kind)

    def _interval_text(self, alpha: float) -> str:
        return " and ".join(
            " to ".join([_in_words(upper), *["infinity"] * (lower < 0 < upper), _in_words(lower)])
            for lower, upper in self._benefits(alpha, None)[::-1]
        )

    @shows_progress
    def summary(self, alpha: float = 0.05, top: int = 5) -> Summary:
        """Return the number and its set in Altman's words, above the summary of the risk difference."""
        difference, level = self.difference, f"{100 * (1 - alpha):g}%"
        summary, interval = difference.summary(alpha, top), self._interval_text(alpha)
        facts = dict(summary.facts)
        lines = [
            *((name, facts[name]) for name in ("Model", "Method", "Units")),
            ("Event", f"{self._event}, taken as {self._kind}"),
            (
                "Estimate",
                "not determined"
                if difference._analysis.is_undetermined
                else _in_words(self._sign * difference.estimate),
            ),
            (f"{level} interval", interval),
            ("Risk difference", f"{facts['Estimate']} {facts[f'{level} interval']}"),
        ]
        notes = ["NNTB is the number to treat for one more to benefit, and NNTH for one more to be harmed."]
        if 0.0 in difference.conf_int(alpha):
            notes.append("The interval passes through infinity, which is no effect: the data allow benefit and harm.")
        return replace(
            summary,
            title=f"Number needed to treat, {self._comparison}",
            facts=lines,
            notes=[*notes, "What is said of the units concerns the risk difference.", *summary.notes],
        )

    @property
    def _comparison(self) -> str:
        return self.difference.focus.partition(" difference, ")[2]

    @shows_progress
    def plot(self, ax: "Axes | None" = None, **options: Any) -> "Axes":
        """Draw the units' curves on Altman's axis, with infinity between benefit and harm.

        Positions on it are risk differences. The options are those of :meth:`Contributions.plot`.
        """
        from unitlik.display.number_needed import number_needed_axis

        ax = self.difference.plot(ax, **options)
        number_needed_axis(ax, self._sign, self._comparison)
        return ax

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    def __repr__(self) -> str:
        return f"<NumberNeeded, {self._comparison}: {_in_words(self._sign * self.difference.estimate)}>"


def _reciprocal(benefit: float) -> float:
    return 1 / benefit if abs(benefit) > NEGLIGIBLE else np.inf


def _reason(end: float) -> Reason:
    return "unbounded" if np.isinf(end) else "boundary" if abs(end) == 1 else "crossed"


def _in_words(benefit: float) -> str:
    """Write the number needed for a gain in the chance of a good outcome."""
    count = abs(_reciprocal(benefit))
    return "infinity" if np.isinf(count) else f"{'NNTB' if benefit > 0 else 'NNTH'} {count:,.{int(count < 100)}f}"
