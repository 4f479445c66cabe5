"""`Scan`: whether the focus differs along any column of the data."""

from collections.abc import Hashable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from unitlik.checks.groups.baselines import knows_baselines
from unitlik.checks.plain_words import estimate_name
from unitlik.checks.scan.findings import BestSplit, ScanFindings
from unitlik.display.text import Summary
from unitlik.wording import counted, label, listing, pvalue_text, rough

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Scan:
    """The tests of a common focus along each column. Make one with :meth:`Contributions.scan`.

    Attributes
    ----------
    found
        The columns along which the focus differs beyond chance, strongest first. It is often empty.
    skipped
        The reason why each other column was not tested.
    """

    def __init__(self, findings: ScanFindings, alpha: float) -> None:
        self._findings, self._alpha = findings, alpha
        self.found: list[Hashable] = [test.bins.name for test in findings.tests[: (findings.adjusted < alpha).sum()]]
        self.skipped: dict[Hashable, str] = {name: f"it {reason}" for name, reason in findings.skipped.items()}

    def _split(self, place: int) -> BestSplit:
        return self._findings.split(self._findings.tests[place], is_found=True)

    @cached_property
    def _sides(self) -> list[tuple[str, str, float, float]]:
        """The words for the two sides of each finding, and the focus on each."""
        splits = map(self._split, range(len(self.found)))
        return [(*each.words, each.estimates[0], each.estimates[1]) for each in splits]

    @property
    def table(self) -> pd.DataFrame:
        """A row per column, strongest first: `pvalue`, `adjusted_pvalue`, and the cut or the levels `where`.

        For a finding, `there` and `elsewhere` are the focus on the two sides. They overstate the gap a little,
        since the split is the one that differs most.
        """
        tests, count = self._findings.tests, len(self.found)
        sides = [(where, there, elsewhere) for where, _, there, elsewhere in self._sides]
        sides += [(test.bins.describe(test.sides[0]), np.nan, np.nan) for test in tests[count:]]
        rows = [(test.pvalue, p, *side) for test, p, side in zip(tests, self._findings.adjusted, sides, strict=True)]
        names = pd.Index([test.bins.name for test in tests], name="column", tupleize_cols=False)
        return pd.DataFrame(rows, names, ["pvalue", "adjusted_pvalue", "where", "there", "elsewhere"])

    @property
    def text(self) -> str:
        """The finding in one or two plain sentences."""
        findings, subject = self._findings, estimate_name(self._findings.analysis)
        if not findings.tests:
            return "No column of the data could be scanned."
        best, count = findings.tests[0], len(findings.tests)
        name, chance = label(best.bins.name), pvalue_text(findings.adjusted[0])
        if not self.found:
            along = name if count == 1 else f"any of the {count:,} columns scanned"
            return f"There is no clear sign that the {subject} differs with {along} ({chance})."
        chance += f", allowing for the {count:,} columns scanned" * (count > 1)
        where, rest, there, elsewhere = self._sides[0]
        others = listing([label(each) for each in self.found[1:]], 4)
        return (
            f"The {subject} differs with {name}: it is about {rough(there, elsewhere)} where {where}, and "
            f"{rough(elsewhere, there)} where {rest} ({chance})."
        ) + f" It also differs with {others}." * bool(others)

    def summary(self, top: int = 10) -> Summary:
        """Return the finding, the `top` columns, and those that were skipped."""
        if not (isinstance(top, int | np.integer) and top > 0):
            raise ValueError(f"top must be a number of columns, such as 10, not {top!r}.")
        analysis, table = self._findings.analysis, self.table.head(top)
        shown = table[["pvalue", "adjusted_pvalue"]].map(lambda value: pvalue_text(value).lstrip("p= "))
        if self.found:  # a split that chance can explain would only invite a story
            sides = [(where, rough(a, b), rough(b, a)) for where, a, b in table.to_numpy()[: len(self.found), 2:]]
            shown[["where", "there", "elsewhere"]] = sides + [("", "", "")] * (len(table) - len(sides))
        facts = [("Finding", self.text), ("Model", analysis.source.description)]
        if (clusters := self._findings.scores.clusters) is not None:
            facts.append(("Independent units", counted(int(clusters.max()) + 1, "cluster")))
        count = len(self._findings.tests)
        caption = f"The {top} strongest of {count:,} columns" if top < count else ""
        title = f"Does the {estimate_name(analysis)} differ along any column?"
        return Summary(title, facts, shown if count else None, self._notes(), caption)

    def _notes(self) -> list[str]:
        findings, analysis, notes = self._findings, self._findings.analysis, []
        focus = analysis.focus.label
        if len(self.found) > 1:
            notes.append("Each column is tested by itself, so related columns can all show one difference.")
        if findings.scores.is_averaged:
            notes.append(
                f"The scan asks whether the model's coefficients differ. Rows with another baseline can have another "
                f"{focus} even where they do not."
            )
        if (time := next((name for name in self.found if name in findings.time), None)) is not None:
            notes.append(
                f"Along {label(time)} the hazards are not proportional, so the fit's ratio is an average over time."
            )
        if findings.scores.is_level:
            notes.append("The focus is a level and not an effect, so a column that predicts the outcome is a finding.")
        elif not knows_baselines(analysis.source.likelihood):
            notes.append(
                'No parameter is called "intercept", so a column that only predicts the outcome may pass for a finding.'
            )
        for reason in dict.fromkeys(findings.skipped.values()):
            names = [label(name) for name, why in findings.skipped.items() if why == reason]
            notes.append(f"Skipped {listing(names, 12)}: {'it' if len(names) == 1 else 'each'} {reason}.")
        return notes

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each column's adjusted p-value, with the findings in colour. See also `plot_along`."""
        from unitlik.display.frames.scan import plot_scan

        return plot_scan(self.table, estimate_name(self._findings.analysis), self._alpha, ax)

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    def __repr__(self) -> str:
        return f"<Scan: {self.text}>"
