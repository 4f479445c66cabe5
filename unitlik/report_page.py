"""What a report says of all its foci together: the verdict, their table and the scan, and who gets a section."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from markupsafe import Markup

from unitlik.checks import findings
from unitlik.checks.analysis import Analysis
from unitlik.checks.forest import null_value, pooled_effect
from unitlik.checks.plain_words import effect_of
from unitlik.checks.selection import unit_names
from unitlik.checks.verdict import LEVEL, judgement_of, standing_of, verdict_of
from unitlik.display.forest import draw_forest
from unitlik.display.frames.coefficients import coefficient_forest
from unitlik.display.frames.forest_lines import estimate_texts, pvalue_cell
from unitlik.display.svg import inline_svg
from unitlik.errors import SearchError
from unitlik.likelihood.penalty_unit import data_part
from unitlik.numerics.arrays import by_blocks
from unitlik.report_sections import Section, headline, section
from unitlik.results.contributions import Contributions
from unitlik.wording import counted, label, listing, plural, pvalue_text

# Limits that keep the page small and quick.
MOST_UNASKED_SECTIONS = 5
MOST_SCAN_PICTURES = 4
MOST_SCANNED_ROWS = 2_000_000
"""Rows × foci. Past this the later foci are not scanned, and the page says so."""


@dataclass
class Line:
    """One focus, with what the checks found. It holds no data, so that the foci need not all be in memory at once."""

    focus: str
    numbers: dict[str, Any]
    ratio_name: str
    """What its exponential is, if that means something."""
    cautions: list[str]
    pvalue: float
    """That of the verdict, for this focus alone."""
    untested: str
    standing_out: list[Any]
    decisive: list[Any]
    conclusion: str
    """Either "holds", "turns" or "borderline", or "" where it was not asked."""
    scan_pvalue: float = np.nan
    scan_found: list[Any] = field(default_factory=list)
    scan_text: str = ""
    scan_picture: Markup | None = None
    unscanned: str = ""
    section: Section | None = None
    lacks_estimate: bool = False


class Page:
    """Takes the foci one at a time. Each check's 5% is shared among them, by Bonferroni's inequality."""

    def __init__(self, n_foci: int, n_intercepts: int, alpha: float, were_asked_for: bool) -> None:
        self.lines: list[Line] = []
        self.n_foci, self.alpha, self._were_asked_for = n_foci, alpha, were_asked_for or n_foci == 1
        self.noun = "estimate" if were_asked_for else "coefficient"
        self._n_effects = n_foci - n_intercepts
        self._shown: set[Any] = set()
        self._columns: dict[Any, None] = {}

    def add(self, result: Contributions, is_intercept: bool = False) -> None:
        """Check one focus. A model's intercept is not scanned, and has no conclusion to change."""
        analysis = result._analysis
        if not self.lines:
            self._begin(result)
        judgement, labels = judgement_of(analysis, self.alpha), analysis.units.labels
        standing, found = judgement.standing, None if is_intercept else judgement.conclusion
        decisive = labels[list(judgement.decisive)].tolist() if found else []
        out = labels[list(standing.out)].tolist()
        # A few simulations cannot give a p-value small enough to share, so it is enough to be beyond them all.
        if not standing.pvalue <= max(LEVEL / self._n_looks, standing.measured.least_chance):
            out = [each for each in out if each in self._outliers]
        line = Line(
            result.focus,
            _numbers(result, self.alpha),
            "" if self._were_asked_for else _ratio_name(analysis),
            findings.cautions(analysis, self.alpha),
            standing.pvalue,
            standing.untested,
            out,
            decisive,
            "" if found is None else "turns" if decisive else "borderline" if found.decisive else "holds",
        )
        line.lacks_estimate = analysis.is_undetermined or bool(np.isinf(analysis.curve.peak))
        if not is_intercept:
            self._scan(result, line)
        if self._were_asked_for or self._has_news(line, analysis):
            line.section = section(result, self.alpha, self.n_foci if self._were_asked_for else MOST_UNASKED_SECTIONS)
            self._shown.update(line.standing_out)
        self.lines.append(line)

    def _begin(self, result: Contributions) -> None:
        analysis = result._analysis
        self.unit_noun, self._label_names = analysis.units.noun, analysis.units.labels.names
        self._n_terms = analysis.source.likelihood.n_terms
        self.size = counted(len(analysis.units), self.unit_noun)
        self._first = [headline(result, self.alpha), str(verdict_of(analysis, self.alpha))]
        # A gross error in a row of low leverage moves no coefficient far, so the residuals are one more look.
        self._outlier_pvalue, worst = _largest_residual(analysis) if self.n_foci > 1 else (np.nan, [])
        self._n_looks = self.n_foci + bool(worst)
        self._outliers = worst if self._outlier_pvalue * self._n_looks <= LEVEL else []

    def _has_news(self, line: Line, analysis: Analysis) -> bool:
        """Return whether a section would show something that no earlier one does."""
        is_odd = line.lacks_estimate or "pieces" in line.numbers
        has_groups = not self.lines and analysis.units.noun != "row"
        is_new = bool(line.decisive or set(line.standing_out) - self._shown)
        return (is_new or is_odd or has_groups) and len(self.sections) < MOST_UNASKED_SECTIONS

    def _scan(self, result: Contributions, line: Line) -> None:
        done = sum(not np.isnan(each.scan_pvalue) for each in self.lines)
        if done and (done + 1) * self._n_terms > MOST_SCANNED_ROWS:
            line.unscanned = "With so many rows, only the first are. Name others in focus=."
            return
        try:
            scan = result.scan(alpha=LEVEL / self._n_effects)
            table = scan.table
        except (ValueError, SearchError) as error:
            line.unscanned = str(error)
            return
        if table.empty:
            line.unscanned = scan.text
            return
        self._columns |= dict.fromkeys(table.index)
        line.scan_pvalue, line.scan_found, line.scan_text = table["adjusted_pvalue"].min(), scan.found, scan.text
        if scan.found and sum(each.scan_picture is not None for each in self.lines) < MOST_SCAN_PICTURES:
            description = f"{line.focus} along {label(scan.found[0])}"
            line.scan_picture = inline_svg(lambda ax: result.plot_along(scan.found[0], ax), (7, 3.8), description)[0]

    @property
    def sections(self) -> list[Line]:
        return [line for line in self.lines if line.section]

    @property
    def has_findings(self) -> bool:
        found = (line.standing_out or line.decisive or line.scan_found or line.lacks_estimate for line in self.lines)
        return bool(self._outliers) or any(found)

    @property
    def was_scanned(self) -> bool:
        return bool(self._columns)

    def names(self, labels: list[Any]) -> str:
        names = self._label_names
        index = pd.MultiIndex.from_tuples(labels, names=names) if len(names) > 1 else pd.Index(labels, name=names[0])
        return unit_names(index, self.unit_noun)

    def verdict(self) -> list[str]:
        """Say what was found, and what was not tested."""
        about_units = self._first if self.n_foci == 1 else [self._about_chance(), self._about_conclusions()]
        open_ended = [line for line in self.lines if line.lacks_estimate]
        unknown = f"There is no finite estimate for {_foci(open_ended, 'or')}." * bool(open_ended)
        return [*filter(None, [unknown, *about_units]), self._about_scan()]

    def _about_chance(self) -> str:
        noun, tested = self.unit_noun, [line for line in self.lines if not line.untested]
        if not tested:
            return f"No {noun} is tested for standing out, since {self.lines[0].untested}."
        least = np.nanmin([self._outlier_pvalue, *(line.pvalue for line in tested)])
        chance = f"{pvalue_text(min(self._n_looks * least, 1))}, over all the {self.noun}s"
        flagged = sorted((line for line in tested if line.standing_out), key=lambda line: line.pvalue)
        if labels := list(dict.fromkeys([*self._outliers, *(each for line in flagged for each in line.standing_out)])):
            verb = "stands" if len(labels) == 1 else "stand"
            where = f"For {_foci(flagged)}" if flagged else "In the model as a whole"
            how = f"by more than chance ({chance})" if self._n_looks * least <= LEVEL else "more than in any simulation"
            text = f"{where}, {self.names(labels)} {verb} out from the rest {how}."
        else:
            text = f"No {noun} stands out from the rest by more than chance ({chance})."
            if near := [line for line in tested if line.pvalue <= LEVEL]:
                text += f" One would for {_foci(near)}, if no other {self.noun} were looked at."
        untested = [line for line in self.lines if line.untested]
        return text + (f" That was not tested for {_foci(untested)}, since {untested[0].untested}." if untested else "")

    def _about_conclusions(self) -> str:
        noun = self.unit_noun
        holds, turns, borderline = (
            [line for line in self.lines if line.conclusion == kind] for kind in ("holds", "turns", "borderline")
        )
        sentences = [
            f"The conclusion about {_foci([line for line in turns if tuple(line.decisive) == labels])} turns on "
            f"{'each of ' * (len(labels) > 1)}{self.names(list(labels))}."
            for labels in dict.fromkeys(tuple(line.decisive) for line in turns)
        ]
        if borderline:
            sentences.append(
                f"The result is borderline for {_foci(borderline)}: leaving out any one of several {plural(noun)} "
                "would change whether the interval includes no effect."
            )
        if holds:
            sentences.append(f"No single {noun} changes the conclusion about {_foci(holds)}.")
        return " ".join(sentences)

    def _about_scan(self) -> str:
        scanned = [line for line in self.lines if not np.isnan(line.scan_pvalue)]
        if not scanned:
            return "Whether the estimates differ along any column of the data was not tested."
        if self.n_foci == 1:
            return scanned[0].scan_text
        least = min(line.scan_pvalue for line in scanned)
        chance = f"{pvalue_text(min(self._n_effects * least, 1))}, over all the columns and {self.noun}s"
        if found := [line for line in scanned if line.scan_found]:
            pairs = [f"for {line.focus} differs with {label(line.scan_found[0])}" for line in found]
            return f"The estimate {listing(pairs, 4)} ({chance})."
        which = "any effect" if len(scanned) == self._n_effects else f"the estimate for {_foci(scanned, 'or')}"
        columns = counted(len(self._columns), "column")
        return f"There is no clear sign that {which} differs along the {columns} scanned ({chance})."

    def scan_notes(self) -> list[str]:
        """Say which columns were scanned, and which foci were not."""
        notes = [f"Scanned: {listing([label(name) for name in self._columns], 40)}."] if self._columns else []
        for reason in dict.fromkeys(line.unscanned for line in self.lines if line.unscanned):
            notes.append(f"Not scanned: {_foci([line for line in self.lines if line.unscanned == reason])}. {reason}")
        return notes

    def cautions(self) -> list[tuple[str, str]]:
        """Return each caution once, with the foci that it is about unless that is all of them."""
        counts = Counter(text for line in self.lines for text in dict.fromkeys(line.cautions))
        return [
            ("" if count == len(self.lines) else _foci([line for line in self.lines if text in line.cautions]), text)
            for text, count in counts.most_common()
        ]

    @property
    def ratio_name(self) -> str:
        return next((line.ratio_name for line in self.lines if line.ratio_name), "")

    def cells(self, line: Line) -> list[str]:
        """Write the estimate and its interval, the same as a ratio if the model has ratios, and the p-value."""
        numbers = pd.DataFrame([line.numbers]).assign(kind="unit")
        ratio = estimate_texts(_exponentiated(numbers), True) if line.ratio_name else [""] * bool(self.ratio_name)
        return [*estimate_texts(numbers, line.numbers["is_ratio"]), *ratio, pvalue_cell(line.numbers["pvalue"])]

    def forest(self) -> Markup | None:
        """Draw the ratios, which unlike plain coefficients have no unit of the outcome and share a null."""
        lines = [line for line in self.lines if line.ratio_name]
        if len(lines) < 2:
            return None
        table = _exponentiated(pd.DataFrame([line.numbers for line in lines], [line.focus for line in lines]))
        picture = coefficient_forest(table, False, None, None, None, True, self.alpha)
        picture = replace(picture, right={}, x_label=self.ratio_name)
        return inline_svg(lambda ax: draw_forest(picture, ax), (7, 4), f"Forest plot of each {self.ratio_name}")[0]


def _foci(lines: list[Line], conjunction: str = "and") -> str:
    return listing([line.focus for line in lines], 6, conjunction)


def _largest_residual(analysis: Analysis) -> tuple[float, list[Any]]:
    """Return Bonferroni's p-value for the largest studentised residual, and its row's label if there is such a test."""
    standing, units = standing_of(analysis), analysis.units
    if standing.untested or (rows := standing.measured.rows) is None:
        return np.nan, []
    sizes = np.abs(by_blocks(lambda some: rows.at(some).residuals, len(units)))
    chances = by_blocks(partial(rows.tail, sizes.max()), len(units))
    return float(np.nansum(data_part(analysis.source.likelihood).counts * chances)), units.labels[
        units.of_term[[sizes.argmax()]]
    ].tolist()


def _numbers(result: Contributions, alpha: float) -> dict[str, Any]:
    analysis, pvalue = result._analysis, np.nan
    if not np.isnan(null := null_value(analysis)):
        with suppress(ValueError, SearchError):  # the cautions say why there is no test
            pvalue = result.test(null).pvalue
    return pooled_effect(analysis, alpha) | {"pvalue": pvalue, "is_ratio": analysis.focus.axis.is_log}


def _exponentiated(numbers: pd.DataFrame) -> pd.DataFrame:
    ends = np.exp(numbers[["estimate", "lower", "upper"]])
    return numbers.drop(columns="pieces", errors="ignore").assign(**ends)


def _ratio_name(analysis: Analysis) -> str:
    """Return what the exponential of a coefficient is called, or "" if it has no meaning."""
    measure = effect_of(analysis).measure
    return measure.removeprefix("log ") if measure.startswith("log ") else ""
