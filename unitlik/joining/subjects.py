"""Fits to the same subjects: which terms go together, and whether their product is still a likelihood.

If it is not, it is a composite likelihood, and its intervals take a sandwich variance (Chandler and Bate 2007).
"""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from unitlik.joining.rows import JointRows
from unitlik.likelihood.source import Source
from unitlik.likelihood.units import Units, group_rows, make_units
from unitlik.numerics.arrays import Array
from unitlik.wording import counted

# Fewer groups than this, with several rows in one fit, are strata such as sex, and not subjects.
_FEWEST_SUBJECTS = 10
_ROWS_COMPARED = 2000

Variables = tuple[set[str], set[str]]
"""A fit's responses and its covariates."""


def _connected(size: int, links: list[tuple[Array, Array]]) -> Array:
    """Number the sets that links join, among `size` things."""
    left, right = (np.concatenate(side) for side in zip(*links, strict=True))
    graph = sparse.coo_array((np.ones(len(left)), (left, right)), shape=(size, size))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def _to_first(codes: Array) -> tuple[Array, Array]:
    """Return links from each position to the first one with its code."""
    _, firsts, places = np.unique(codes, return_index=True, return_inverse=True)
    return np.arange(len(codes)), firsts[places]


@dataclass(frozen=True, eq=False)
class Subjects:
    """What the user said of the fits' subjects, and what their formulas show."""

    sources: Mapping[Hashable, Source]
    variables: list[Variables]
    rows: JointRows
    by: Any
    conditional: bool | None
    independent: bool

    def key(self, by: Any) -> Any:
        return self.rows.gathered(by) if isinstance(by, Mapping) else by

    def declared(self, source: Source) -> Source:
        """Return the source with the subjects that `by` names, or else with those that are rows of one table."""
        if self.by is not None:
            codes = group_rows(self.rows, self.key(self.by), "by")[0]
            if not len(self._pairs(codes)):
                raise ValueError(
                    "No value of by is in more than one fit, so it matches no subjects. Check that the fits "
                    "write them alike (1 is not '1'), or leave by out if the fits have different subjects."
                )
            return self._matched(source, codes, "The fits share subjects")
        links = [] if self.independent else list(self._rows_of_one_table())
        if not links:
            return source
        how = "The fits use the same rows of one table (if they do not, pass independent=True)"
        return self._matched(source, _connected(len(self.rows.labels), links), how)

    def grouped(self, source: Source, by: Any) -> tuple[Source, Units]:
        """Return the units of a call to `contributions`. Units that are subjects in several fits match them."""
        units = make_units(source, self.key(self.by if by is None else by))
        if by is None or self.by is not None or self.independent:
            return source, replace(units, noun="subject") if by is None and self.by is not None else units
        codes = units.of_term if source.term_of_row is None else units.of_term[source.term_of_row]
        if source.is_matched or not len(self._pairs(codes)):
            return source, units
        fit_of_term = np.empty(source.likelihood.n_terms, int)
        fit_of_term[slice(None) if source.term_of_row is None else source.term_of_row] = self.rows.fit_of_row
        one_each = len(np.unique(units.of_term * len(self.sources) + fit_of_term)) == len(fit_of_term)
        if len(units) >= _FEWEST_SUBJECTS or (one_each and len(units) > 2):
            how = "The units are taken to be the fits' shared subjects (if not, pass independent=True to joint)"
            return self._matched(source, codes, how), units
        note = (
            "The units span several fits, but are too few to be subjects, so the fits are taken to be independent. "
            "If they share subjects, pass those as by= to joint."
        )
        return replace(source, notes=(*source.notes, note)), units

    def _pairs(self, codes: Array) -> Array:
        """Return the pairs of fits, (k, 2), that have a subject in common."""
        present = sparse.csr_array((np.ones(len(codes)), (self.rows.fit_of_row, codes)))
        return np.argwhere(np.triu((present @ present.T).toarray(), 1))

    def _given(self, first: int, second: int) -> bool:
        """Whether the first fit has the second's response among its covariates."""
        response = self.variables[second][0]
        return bool(response) and response <= self.variables[first][1] and not response & self.variables[first][0]

    def _matched(self, source: Source, codes: Array, how: str) -> Source:
        pairs = self._pairs(codes)
        given = np.zeros((len(self.sources),) * 2, bool)
        for first, second in pairs:
            given[first, second], given[second, first] = self._given(first, second), self._given(second, first)
        # The product is a likelihood if the fits can be ordered so that each conditions on all the earlier responses.
        in_order = sparse.csgraph.connected_components(given, connection="strong")[0] == len(given)
        conditional = (
            in_order and (given | given.T)[tuple(pairs.T)].all() if self.conditional is None else self.conditional
        )
        if conditional:
            note = f"{how}. One is conditional on the other, so their product is a likelihood and needs no adjustment."
            return replace(source, is_matched=True, notes=(*source.notes, note))
        clusters = self._clusters(source, codes)
        note = (
            f"{how}, so their product is not a true likelihood. The interval takes the sandwich variance over "
            f"{counted(int(clusters.max()) + 1, 'cluster')} of matched rows."
        )
        likelihood: Any = copy(source.likelihood)
        likelihood.dependent = True
        notes = (*source.notes, note)
        return replace(source, likelihood=likelihood, is_matched=True, clusters=clusters, robust=None, notes=notes)

    def _clusters(self, source: Source, codes: Array) -> Array:
        """Return sets of terms that are independent of each other: by subject, and by any fit's own clusters."""
        n_terms = source.likelihood.n_terms
        term = np.arange(n_terms) if source.term_of_row is None else source.term_of_row
        rows, firsts = _to_first(codes)
        links, start = [(term[rows], term[firsts])], 0
        for each in self.sources.values():
            own = each.clusters if each.sandwich is None else each.sandwich.clusters
            if own is not None:
                terms, firsts = _to_first(own)
                links.append((start + terms, start + firsts))
            start += each.likelihood.n_terms
        clusters = _connected(n_terms, links)
        if clusters.max() < 2:
            raise ValueError(
                "The subjects and the fits' own groups leave fewer than 3 independent clusters, which is too few "
                "for a sandwich variance. Check by=, or pass conditional=True if one fit is conditional on the other."
            )
        return clusters

    def _rows_of_one_table(self) -> Iterator[tuple[Array, Array]]:
        """Yield links between two fits' rows, where their tables agree in every row and column that both have."""
        frames, places, start = {}, {}, 0
        for number, rows in enumerate(self.rows.each.values()):
            with suppress(ValueError):  # a table that has changed since its fit shows nothing
                if (frame := rows.frame()) is not None:
                    frames[number], places[number] = frame, np.full(len(frame), -1)
                    used = slice(None) if rows.positions is None else rows.positions
                    places[number][used] = start + np.arange(len(rows.labels))
            start += len(rows.labels)
        for i, j in combinations(frames, 2):
            responses = self.variables[i][0] | self.variables[j][0]
            left, right = _same_rows(frames[i], frames[j], responses)
            left, right = places[i][left], places[j][right]
            if (both := (left >= 0) & (right >= 0)).any():
                yield left[both], right[both]


def _same_rows(one: pd.DataFrame, other: pd.DataFrame, responses: set[str]) -> tuple[Array, Array]:
    """Return the positions in two tables of the rows that they share, which are none unless all evidence agrees."""
    nothing = np.empty(0, int), np.empty(0, int)
    columns = sorted((name for name in one.columns if name in other.columns), key=lambda name: name not in responses)
    if not columns or any((name in one.columns) != (name in other.columns) for name in responses):
        return nothing
    left = right = np.arange(len(one))
    if not one.index.equals(other.index):
        if not (one.index.is_unique and other.index.is_unique):
            return nothing
        right = other.index.to_flat_index().get_indexer(one.index.to_flat_index())
        left, right = left[right >= 0], right[right >= 0]
    some = slice(None, None, len(left) // _ROWS_COMPARED + 1)
    agree = one is other or all(one[name].iloc[left[some]].equals(other[name].iloc[right[some]]) for name in columns)
    return (left, right) if agree else nothing
