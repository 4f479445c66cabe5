"""A likelihood together with what its fit knows about the data and reports about the estimates."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unitlik.errors import suggestion
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.sandwich import Sandwich
from unitlik.numerics.arrays import Array


class DataRows:
    """The rows of the user's data that a fit used.

    Parameters
    ----------
    labels
        The index of the rows used.
    frame
        The user's data, if there is a table of it.
    positions
        Where the rows used are among the `n_original` that the user gave. None means all of them.
    """

    labelled = True
    """Whether `labels` are the user's own, and not positions made up for a fit from plain arrays."""
    responses: frozenset[Hashable] | None = None
    """The columns that the likelihood models, if that is known."""

    def __init__(
        self,
        labels: pd.Index,
        frame: pd.DataFrame | None = None,
        positions: Array | None = None,
        n_original: int | None = None,
    ) -> None:
        self.labels, self._frame, self.positions = labels, frame, positions
        self.n_original = n_original or (len(labels) if frame is None else len(frame))

    def frame(self) -> pd.DataFrame | None:
        """Return the user's data, with all of its original rows."""
        return self._frame

    def used(self, original: Any) -> Any:
        """Return the rows used, from a pandas object of the original length."""
        return original if self.positions is None else original.iloc[self.positions]

    def variables(self) -> dict[Hashable, pd.Series]:
        """Return the named index levels and the columns, for the rows used. Of two with one name, the last."""
        frame, labels = self.frame(), self.labels
        names = [name for name in labels.names if name is not None]
        levels = {name: labels.get_level_values(name).to_series() for name in names if names.count(name) == 1}
        if isinstance(labels, pd.DatetimeIndex | pd.PeriodIndex) and not names:
            levels = {"date": labels.to_series()}
        return levels | ({} if frame is None else dict(self.used(frame).items()))

    def column(self, name: Hashable) -> pd.Series:
        """Return a column or an index level of the user's data, for the rows used."""
        frame = self.frame()
        if frame is not None and name in frame.columns:
            if isinstance(frame[name], pd.DataFrame):
                raise ValueError(f"The data have several columns called {name!r}. Rename all but one.")
            return self.used(frame[name])
        if name in self.labels.names:
            return self.labels.get_level_values(name).to_series()
        if frame is None:
            raise ValueError(
                f"This fit was made from arrays, so it has no column {name!r}. Pass the values themselves."
            )
        raise ValueError(f"The data have no column {name!r}. {suggestion(name, frame.columns)}")


class Reported(NamedTuple):
    """Estimates and their covariance as the user's own fit prints them, for the first parameters."""

    params: Array
    covariance: Array
    df: float = np.inf
    """The degrees of freedom of its Wald intervals; infinite for the normal, and NaN if each focus has its own."""


class AsFitted(NamedTuple):
    likelihood: Likelihood | None
    """None if it is no likelihood that can be checked."""
    params: Array | None = None
    """The estimates in that likelihood's form, if that is not the fit's own."""


@dataclass(frozen=True, eq=False)
class Source:
    """All that contributions are computed from. Every entry point reduces its input to one of these."""

    likelihood: Likelihood
    rows: DataRows
    description: str
    """The model in a few words, such as "OLS: murder ~ poverty"."""
    natural_focus: Any = None
    """The focus when the user names none, in any form that a user could give it."""
    term_of_row: Array | None = None
    """The term that each row belongs to. None means one term per row."""
    term_labels: pd.Index | None = None
    """The terms' labels, where they are not the rows'."""
    reported: Reported | None = None
    robust: str | None = None
    """The name of the robust covariance in `reported`, which then also sets the width of intervals."""
    sandwich: Sandwich | None = None
    """How to make that covariance again from fewer rows."""
    quasi_scale: float = 1.0
    """The factor by which the variance exceeds the likelihood's own."""
    scale_is_estimated: bool = False
    """Whether a quasi-likelihood's scale came from the residuals, and not from the user."""
    is_reml: bool = False
    conditioned: bool = False
    """Whether the likelihood is the conditional one that stands in for a fit with a dummy for each stratum."""
    absorbed: float = 0.0
    """The residual degrees of freedom that the user removed by hand, as for effects absorbed by demeaning."""
    clusters: Array | None = None
    """For terms that are not independent: each one's cluster. Intervals then take a sandwich adjustment."""
    notes: tuple[str, ...] = ()
    """Whatever limits trust, in plain sentences, for the summary."""
    converged: bool = True
    unit_noun: str = "row"
    design: Any = None
    """For a regression, the `Design` that gives its predictors at other values of its variables."""
    named_foci: Mapping[str, Any] = field(default_factory=dict)
    """Further names for foci, such as "icer"."""
    regroup: Callable[..., Any] | None = None
    """For fits to the same subjects, whose intervals depend on the units: (source, by) -> (source, units)."""
    is_matched: bool = False
    """Whether the subjects of such fits have been matched."""
    parts: tuple[tuple[str, str], ...] = ()
    """The name and description of each fit in a product."""
    as_fitted: AsFitted | None = None
    """What the fit maximised, where an adapter knowingly departs from it."""
    alone: Callable[..., pd.DataFrame | None] | None = None
    """For units whose curves are not their own evidence: (`OwnEffects`, units) -> each one's own, or None."""
    own_prediction: Callable[..., Any] | None = None
    """For a model with covariates but no `design`: (source, new row) -> the focus that is its mean there."""
    own_reference: Callable[..., Any] | None = None
    """For a model with several dispersions or variances: (source, profile) -> its reference distribution."""
    own_curve: Callable[..., Any] | None = None
    """For a model with its own way to integrate: (profile, method, prior) -> a curve, or None to decline."""
    imputations: tuple["Source", ...] = ()
    """Where the likelihood is a mean over imputed data sets: the source of each."""

    @property
    def has_own_variance(self) -> bool:
        return self.robust is not None or self.clusters is not None or self.quasi_scale != 1

    def __getstate__(self) -> dict[str, Any]:
        # A formula cannot be pickled, and is needed only to name a new focus.
        return vars(self) | {"design": None}
