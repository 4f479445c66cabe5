"""`Fit`: a likelihood that unitlik itself has maximised."""

from functools import cached_property
from typing import Any, Unpack, overload

import numpy as np
import pandas as pd

from unitlik.display.text import Summary
from unitlik.inference.solver.geometry import norms
from unitlik.inference.solver.modes import modes_of
from unitlik.likelihood.capabilities import constant_of
from unitlik.likelihood.source import Source
from unitlik.numerics.progress import shows_progress
from unitlik.numerics.tolerances import INVOLVED, NEGLIGIBLE
from unitlik.results.arguments import FocusLike, FocusPair, Options
from unitlik.results.build import build
from unitlik.results.contributions import Contributions
from unitlik.results.surface import Surface
from unitlik.wording import counted, number


class Fit:
    """A maximum-likelihood fit, with the same ``contributions()`` as a statsmodels result."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._mode = modes_of(source.likelihood)[0]

    @property
    def params(self) -> pd.Series:
        """The maximum-likelihood estimates."""
        return pd.Series(self._mode.theta, self.source.likelihood.names, copy=True)

    @property
    def bse(self) -> pd.Series:
        """Standard errors from the observed information: inf where it is 0, and NaN on a boundary."""
        basis = self.source.likelihood.basis
        errors = norms(basis @ self._mode.spread)
        errors[norms(basis @ self._mode.flat) > INVOLVED * norms(basis)] = np.inf
        return pd.Series(np.where(errors > NEGLIGIBLE * norms(basis), errors, np.nan), self.source.likelihood.names)

    @cached_property
    def llf(self) -> float:
        """The log-likelihood at the estimates."""
        return self._mode.loglik + constant_of(self.source.likelihood)

    @overload
    def contributions(self, focus: FocusLike | None = None, **options: Unpack[Options]) -> Contributions: ...
    @overload
    def contributions(self, focus: FocusPair, **options: Unpack[Options]) -> Surface: ...
    @overload
    def contributions(self, focus: list[Any], **options: Unpack[Options]) -> Contributions | Surface: ...
    def contributions(
        self, focus: FocusLike | FocusPair | list[Any] | None = None, **options: Any
    ) -> Contributions | Surface:
        """Return each unit's curve for a focus. See :func:`unitlik.contributions`."""
        return build(self.source, focus, **options)

    @shows_progress
    def summary(self) -> Summary:
        """Return the estimates and their standard errors. For intervals, use :meth:`contributions`."""
        source, table = self.source, pd.DataFrame({"estimate": self.params, "std err": self.bse})
        notes = list(source.notes)
        if np.isinf(table["std err"]).any():
            notes.append(
                "An infinite standard error marks a parameter with no finite estimate: its value is arbitrary."
            )
        if self._mode.on_boundary:
            notes.append("The maximum is on the boundary of the valid parameters, where standard errors mislead.")
        facts = [
            ("Model", source.description),
            ("Units", counted(source.likelihood.n_terms, source.unit_noun)),
            ("Log-likelihood", number(self.llf, 0.1)),
        ]
        return Summary("Maximum-likelihood fit", facts, table, notes)

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    def __repr__(self) -> str:
        return f"<Fit: {self.source.description}>"
