"""The rows of several fits, one fit after another."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from unitlik.errors import suggestion
from unitlik.likelihood.source import DataRows, Source
from unitlik.likelihood.units import group_rows
from unitlik.numerics.arrays import Array

SOURCE = "source"


def stacked_labels(labels: Mapping[Hashable, pd.Index]) -> pd.MultiIndex:
    """Return (source, own label) for each entry."""
    first, *others = (each.to_flat_index() for each in labels.values())
    codes, own = pd.factorize(first.append(others), use_na_sentinel=False)
    names = pd.Index(list(labels), tupleize_cols=False)
    sources = np.repeat(np.arange(len(names)), [len(each) for each in labels.values()])
    return pd.MultiIndex([names, own], [sources, codes], names=[SOURCE, "row"])


class JointRows(DataRows):
    """A column is that of the same name in every fit's data, and "source" says which fit a row is in."""

    def __init__(self, sources: Mapping[Hashable, Source]) -> None:
        self.each = {name: source.rows for name, source in sources.items()}
        firsts = np.cumsum([0, *(rows.n_original for rows in self.each.values())])
        positions = [
            first + (np.arange(len(rows.labels)) if rows.positions is None else rows.positions)
            for first, rows in zip(firsts, self.each.values(), strict=False)
        ]
        labels = stacked_labels({name: rows.labels for name, rows in self.each.items()})
        super().__init__(labels, None, np.concatenate(positions), int(firsts[-1]))
        self.fit_of_row: Array = np.repeat(np.arange(len(positions)), [len(each) for each in positions])

    @property
    def responses(self) -> frozenset[Hashable] | None:  # type: ignore[override]
        known = [rows.responses for rows in self.each.values() if rows.responses is not None]
        return frozenset().union(*known) if len(known) == len(self.each) else None

    def variables(self) -> dict[Hashable, pd.Series]:
        tables = [rows.variables() for rows in self.each.values()]
        shared = [name for name in tables[0] if all(name in table for table in tables)]
        stacked = {name: pd.concat([table[name] for table in tables], ignore_index=True) for name in shared}
        return stacked | {SOURCE: self.column(SOURCE)}

    def column(self, name: Hashable) -> pd.Series:
        if name == SOURCE:
            return pd.Series(pd.Categorical.from_codes(self.fit_of_row, self.labels.levels[0]), self.labels)
        return self.gathered(dict.fromkeys(self.each, name))

    def gathered(self, keys: Mapping[Hashable, Any]) -> pd.Series:
        """Return a value per row, given a column's name or the values themselves for each fit."""
        for name in keys.keys() ^ self.each.keys():
            problem = f"has no entry for the fit {name!r}." if name in self.each else f"names no fit in {name!r}."
            raise ValueError(f"by {problem} {suggestion(name, self.each) * (name not in self.each)}".strip())
        parts = []
        for name, rows in self.each.items():
            try:
                codes, levels = group_rows(rows, keys[name], "by")
            except ValueError as error:
                raise ValueError(f"In the fit {name!r}: {error} For the fits themselves, say {SOURCE!r}.") from error
            parts.append(pd.Series(levels.to_flat_index()[codes]))
        names = [key if isinstance(key, str) else None for key in keys.values()]
        return pd.concat(parts).set_axis(self.labels).rename(names[0] if len(set(names)) == 1 else None)
