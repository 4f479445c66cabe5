"""Units: the sets of terms whose curves are shown, and the many forms of `by` that name them."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from unitlik.errors import suggestion
from unitlik.likelihood.quantile_groups import is_measurement, quantile_groups
from unitlik.likelihood.source import DataRows, Source
from unitlik.numerics.arrays import Array


class LiveRows(DataRows, ABC):
    """Rows of a frame that is still the user's own object, and so may have changed since the fit."""

    @abstractmethod
    def is_out_of_order(self, values: pd.Series) -> bool:
        """Return whether values matched to the rows used are a column of the data, in another order than the fit's."""


@dataclass(frozen=True, eq=False)
class Units:
    """A partition of a likelihood's terms."""

    labels: pd.Index
    codes: Array | None
    """Each term's unit. None means that every term is its own."""
    sizes: Array
    """The number of data rows in each unit."""
    noun: str

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def of_term(self) -> Array:
        return np.arange(len(self)) if self.codes is None else self.codes

    def total(self, per_term: Array) -> Array:
        """Sum one number per term within units."""
        return per_term if self.codes is None else np.bincount(self.codes, per_term, len(self))

    def of_row(self, term_of_row: Array | None) -> Array:
        """Return the unit of each row of the data, where a term may have several rows."""
        return self.of_term if term_of_row is None else self.of_term[term_of_row]

    def find(self, wanted: Any) -> Array:
        """Return the positions of the units with a label, or with any of a list of labels."""
        several = pd.api.types.is_list_like(wanted) and not isinstance(wanted, tuple)
        if isinstance(wanted, tuple) and not isinstance(self.labels, pd.MultiIndex):
            several = wanted not in self.labels
        found = [np.empty(0, int)]
        for label in wanted if several else [wanted]:
            if label not in self.labels:
                raise ValueError(f"There is no unit {label!r}. {suggestion(label, self.labels[:10_000])}")
            place = self.labels.get_loc(label)
            found.append(np.array([place]) if isinstance(place, int) else np.arange(len(self))[place].ravel())
        return pd.unique(np.concatenate(found))


def make_units(source: Source, by: Any) -> Units:
    """Reduce any form of `by` to a partition of the terms."""
    term_of_row, n_terms = source.term_of_row, source.likelihood.n_terms
    if by is None:
        labels = source.rows.labels if source.term_labels is None else source.term_labels
        sizes = np.broadcast_to(1, n_terms) if term_of_row is None else np.bincount(term_of_row, minlength=n_terms)
        return Units(labels, None, sizes, source.unit_noun)
    codes, labels = _partition(source.rows, [_grouped(key, term_of_row) for key in _keys(source.rows, by, "by")], "by")
    sizes = np.bincount(codes, minlength=len(labels))
    if term_of_row is not None:
        per_term = constant_within(codes, term_of_row, n_terms)
        if per_term is None:
            raise ValueError(
                f"by splits the rows of one {source.unit_noun}, but this likelihood has a single term for each "
                f"{source.unit_noun}. Leave by out, or use a grouping that keeps each {source.unit_noun} whole."
            )
        codes = per_term
    return Units(labels, codes, sizes, "group")


def constant_within(values: Array, groups: Array, n_groups: int) -> Array | None:
    """Return each group's one value, or None if some group has several."""
    per_group = np.zeros(n_groups, values.dtype)
    per_group[groups] = values
    return per_group if (per_group[groups] == values).all() else None


def group_rows(rows: DataRows, by: Any, argument: str) -> tuple[Array, pd.Index]:
    """Return the group of each row used, and the groups' labels in sorted order."""
    return _partition(rows, _keys(rows, by, argument), argument)


def _keys(rows: DataRows, by: Any, argument: str) -> list[pd.Series]:
    return [aligned(rows, key, argument) for key in _split(rows, by, argument)]


def _grouped(key: pd.Series, term_of_row: Array | None) -> pd.Series:
    return quantile_groups(key) if is_measurement(key, term_of_row) else key


def _partition(rows: DataRows, keys: list[pd.Series], argument: str) -> tuple[Array, pd.Index]:
    factorised = [pd.factorize(key, sort=True) for key in keys]
    for key, (codes, _) in zip(keys, factorised, strict=True):
        if codes.min() < 0:
            raise ValueError(
                f"{argument}{'' if key.name is None else f'={key.name!r}'} is missing for {(codes < 0).sum()} "
                f"of the rows that the fit used, first at {rows.labels[[np.argmin(codes)]].tolist()[0]!r}. "
                "Fill these in, for example with fillna('unknown'), or leave the rows out of the fit."
            )
    if len(keys) == 1:
        return factorised[0][0], pd.Index(factorised[0][1], name=keys[0].name, tupleize_cols=False)
    combined = np.zeros(len(rows.labels), int)
    for codes, levels in factorised:
        combined = pd.factorize(combined * len(levels) + codes, sort=True)[0]
    first = np.unique(combined, return_index=True)[1]
    return combined, pd.MultiIndex.from_arrays([key.iloc[first] for key in keys])


def _split(rows: DataRows, by: Any, argument: str) -> list[Any]:
    """Return the separate keys in `by`: column names, or arrays of values."""
    if isinstance(by, pd.DataFrame):
        return [column for _, column in by.items()]
    if isinstance(by, pd.MultiIndex):
        return [by.get_level_values(level) for level in range(by.nlevels)]
    if callable(by) or isinstance(by, dict | set):
        raise TypeError(f"{argument} must be a column name, a list of names, or one value per row.")
    if not isinstance(by, list | tuple):
        return [by]
    if not by:
        raise ValueError(f"{argument} is empty. Name a column, or leave it out.")
    if any(hasattr(key, "shape") and np.ndim(key) == 1 for key in by[:10]):
        return list(by)
    if len(by) not in (len(rows.labels), rows.n_original):
        return list(by) if len(by) <= 10 and all(isinstance(key, str) for key in by) else [pd.Index(by)]
    return [pd.Index(by, tupleize_cols=False)]


def aligned(rows: DataRows, key: Any, argument: str) -> pd.Series:
    """Return one key's value for each row used."""
    if isinstance(key, Hashable) and not pd.api.types.is_list_like(key):
        return rows.column(key).rename(key)
    if np.ndim(key) != 1:
        raise ValueError(f"{argument} must have one value per row, but its shape is {np.shape(key)}.")
    values = _aligned_series(rows, key, argument) if isinstance(key, pd.Series) else _by_position(rows, key, argument)
    if isinstance(rows, LiveRows) and rows.is_out_of_order(values):
        raise ValueError(
            f"{argument} is a column of the data, but in another order than the fit's rows: the data were sorted or "
            "changed since the fit. Fit again on the data as they are now."
        )
    return values


def _by_position(rows: DataRows, key: Any, argument: str) -> pd.Series:
    values = pd.Series(key if isinstance(key, pd.Index | pd.api.extensions.ExtensionArray) else np.asarray(key))
    if len(values) == len(rows.labels):
        return values
    if len(values) == rows.n_original:
        return rows.used(values)
    # After subset=, only the labels say where the rows were. Trust them if a column bears them out.
    frame, labels = rows.frame(), rows.labels
    if frame is not None and labels.dtype.kind == "i" and 0 <= labels.min() <= labels.max() < len(values):
        picked = values.iloc[labels.to_numpy()]
        if any(picked.tolist() == column.tolist() for _, column in rows.used(frame).items()):
            return picked
    raise ValueError(
        f"{argument} has {len(values)} values, but the fit used {len(labels)} rows of {rows.n_original}. "
        "Give one value for each, a column name, or a Series with the data's index."
    )


def _aligned_series(rows: DataRows, key: pd.Series, argument: str) -> pd.Series:
    labels = rows.labels
    if key.index.equals(labels):
        return key
    if len(key) == rows.n_original and rows.used(key).index.equals(labels):
        return rows.used(key)
    unlabelled = key.index.equals(pd.RangeIndex(len(key)))
    by_position = len(key) in (len(labels), rows.n_original) and (unlabelled or not rows.labelled)
    if rows.labelled and key.index.is_unique and key.index.nlevels == labels.nlevels:
        places = key.index.get_indexer(labels)
        if places.min() >= 0 and not (by_position and key.name is None):
            return key.iloc[places]
        if places.min() >= 0:
            raise ValueError(
                f"{argument} is a Series whose default index puts its values in another order than the data's "
                "rows. Pass .to_numpy() to match by position, or give it a name to match by label."
            )
    if by_position:
        return _by_position(rows, key.array, argument).rename(key.name)
    raise ValueError(
        f"The index of {argument} does not identify the {len(labels)} rows that the fit used. "
        "Give a column name, or pass .to_numpy() to match by position."
    )
