"""A user's table, whose columns are found in any letter case and spacing."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import pandas as pd

from unitlik.errors import suggestion
from unitlik.likelihood.source import DataRows
from unitlik.numerics.arrays import Array
from unitlik.tables.cells import folded
from unitlik.tables.header import misplaced_header


class HasColumns(Protocol):
    """A data frame of another library, such as polars."""

    @property
    def columns(self) -> Any: ...

    def __getitem__(self, name: Any, /) -> Any: ...


TableLike: TypeAlias = pd.DataFrame | HasColumns | Mapping[Any, Any] | Sequence[Mapping[Any, Any]]
"""A data frame, a dict of columns, or a list of rows."""


def copy_as_frame(data: Any) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame | Mapping | list):
        return pd.DataFrame(dict(data) if isinstance(data, Mapping) else data).copy()
    if hasattr(data, "columns"):
        return pd.DataFrame({name: data[name] for name in data.columns})
    raise TypeError(
        f"data must be a table, such as a pandas DataFrame or a dict of columns, not {type(data).__name__}. "
        "Read a file with pandas.read_csv or pandas.read_excel."
    )


class Table(DataRows):
    """The rows of a frame at `positions`, or all of them."""

    def __init__(self, frame: pd.DataFrame, positions: Array | None = None) -> None:
        self._whole, self.cells = frame, frame if positions is None else frame.iloc[positions]
        super().__init__(self.cells.index, frame, positions)

    def find(self, name: Hashable, keyword: str | None = None, required: bool = True) -> pd.Series | None:
        """Return the column with this name in any letter case and spacing."""
        places = [place for place, each in enumerate(self.cells.columns) if folded(each) == folded(name)]
        if len(places) > 1:
            both = " and ".join(repr(self.cells.columns[place]) for place in places)
            raise ValueError(f"The columns {both} have the same name. Remove or rename all but one.")
        if places:
            return self.cells.iloc[:, places[0]]
        for level in self.labels.names:
            if level is not None and folded(level) == folded(name):
                return self.labels.get_level_values(level).to_series()
        if not required:
            return None
        raise self.no_column(name, f" Name the column with {keyword}=." if keyword else "")

    def no_column(self, name: Hashable, way_out: str) -> ValueError:
        if cause := misplaced_header(self._whole):
            return ValueError(f"The table has no column {name!r}. {cause}")
        if self.cells.shape[1] == 1 or sum(str(each).startswith("Unnamed") for each in self.cells.columns) > 1:
            way_out += " If the table was read from a file, check its separator (sep=) and header row (skiprows=)."
        return ValueError(f"The table has no column {name!r}. {suggestion(name, self.cells.columns)}{way_out}")

    def require(self, name: Hashable, keyword: str | None = None) -> pd.Series:
        column = self.find(name, keyword)
        assert column is not None
        return column
