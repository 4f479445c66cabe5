"""Foci on the scale of the response, which reach the parameters through the fit's own formula."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from unitlik.focus.averages import Averaging
from unitlik.focus.base import Focus, FocusRequest
from unitlik.likelihood.source import Source
from unitlik.models.regressions.density import Density
from unitlik.models.regressions.means import Mean
from unitlik.numerics.arrays import Array
from unitlik.numerics.design import Predictor
from unitlik.numerics.tolerances import ROUNDING

_LONGEST_LABEL = 70
_OUT_OF_RANGE = 1e-6  # a prediction may pass the limit of the response by this much, as a fit on a boundary does
_DIFFERENCE = 1e-5  # in standard deviations of a variable
_LEAST_SCALE = 1e-6  # in standard deviations: a positive variable's step shrinks with its value down to this
_JUMP_SHARE, _LEAST_JUMP = 0.1, 1e-3  # a design column that changes by this share of its size, plus this, has jumped
_STEEP_SHARE = 2e-4  # one that changes by this share may be infinitely steep


class Design(ABC):
    """How a fit's variables become its predictors. A source with a mean has one as its `design`."""

    density: Density
    weights: Array | None
    """How many observations, or members of the population, each row used stands for."""

    @abstractmethod
    def column(self, name: str) -> pd.Series:
        """Return a variable of the model in the rows used."""

    @abstractmethod
    def reference_level(self, name: str, levels: Sequence[Any]) -> Any:
        """Return the level against which the formula codes the others, or None if there is no such level."""

    @abstractmethod
    def with_values(self, name: str, values: Any) -> list[Predictor]:
        """Return the predictors of the rows used, with a variable set to one value or to a value for each."""

    @abstractmethod
    def at(self, row: Any, offset: float | None, exposure: float | None) -> tuple[list[Predictor], dict[str, Any]]:
        """Return the predictors of a new row, and the values that went into them."""


def _design_of(source: Source, call: str) -> Design:
    if source.design is None:
        raise ValueError(
            f"unitlik.{call} needs a regression with a mean that unitlik knows, and this fit "
            f"({source.description}) has none. Write the focus as an expression or a callable in its parameters."
        )
    return source.design


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float | np.floating) else str(value)


def _average(kind: Any, label: str, mean: Mean, settings: list[list[Predictor]], source: Source) -> Focus:
    weights = source.design.weights
    weights = np.ones(len(source.rows.labels)) if weights is None else weights
    recipe = Averaging(kind, label, mean, settings, weights, len(source.likelihood.names))
    if not any(
        recipe.change(index)[weights > 0].any() for index, each in enumerate(settings[0]) if each.design is not None
    ):
        raise ValueError(
            f"The model gives the {label} no way to vary: no term changes. "
            "Use unitlik.difference with two values that the formula tells apart."
        )
    return recipe.focus()


@dataclass(frozen=True, eq=False)
class Prediction(FocusRequest):
    row: Any
    offset: float | None
    exposure: float | None
    outcome: Any

    def resolve(self, source: Source) -> Focus:
        design, likelihood = _design_of(source, "prediction"), source.likelihood
        mean = Mean(design.density, self.outcome)
        predictors, values = design.at(self.row, self.offset, self.exposure)
        parts = [f"{name}={_shown(value)}" for name, value in values.items()]
        if len(", ".join(parts)) > _LONGEST_LABEL:
            parts = ["the new row", *(part for part in parts if part.startswith(("offset=", "exposure=")))]
        label = f"{mean.name} at {', '.join(parts)}" if parts else mean.name
        focus = Averaging("prediction", label, mean, [predictors], np.ones(1), len(likelihood.names)).focus()
        position = focus.position(likelihood.start[None])[0]
        if not focus.limits[0] - _OUT_OF_RANGE <= position <= focus.limits[1] + _OUT_OF_RANGE:
            raise ValueError(
                f"The fit puts the {label} outside the range of the response, since its link does not keep "
                "new rows inside. Choose a row nearer to the data, or a log or logit link."
            )
        return focus


@dataclass(frozen=True)
class Slope(FocusRequest):
    variable: str
    outcome: Any

    def resolve(self, source: Source) -> Focus:
        design = _design_of(source, "slope")
        mean, column = Mean(design.density, self.outcome), design.column(self.variable)
        if column.dtype.kind not in "fiu" or design.reference_level(self.variable, _levels(column)[:1000]) is not None:
            raise ValueError(f"{self.variable!r} is a factor, so it has no slope. {self._instead}")
        x = column.to_numpy(float)
        steps = _steps(x)
        here, *near = (design.with_values(self.variable, x + step) for step in (0, *steps))
        rates = [self._rate(steps, *each) for each in zip(here, *near, strict=True)]
        label = f"average slope {'' if mean.name == 'mean' else f'of {mean.name} '}in {self.variable}"
        return _average("slope", label, mean, [here, rates], source)

    @property
    def _instead(self) -> str:
        return f"Use unitlik.difference({self.variable!r}) to compare two of its values."

    def _rate(self, steps: Array, here: Predictor, *near: Predictor) -> Predictor:
        """Differentiate a design by the parabola through each row and its two neighbours."""
        if here.design is None:
            return here
        changes = np.array([each.design - here.design for each in near])
        (first, second), (a, b) = changes / steps[:, :, None], steps[:, :, None]
        size = np.abs(here.design).max(axis=0)
        jumps = np.abs(changes).max(axis=0) > _JUMP_SHARE * size + _LEAST_JUMP
        # A term such as sqrt(x) at x = 0 shows itself by a one-sided slope that grows as the step shrinks.
        vertical = (a * b > 0) & (np.abs(changes[0]) > _STEEP_SHARE * size) & (np.abs(first) > 1.05 * np.abs(second))
        if (jumps | vertical).any():
            raise ValueError(f"A term jumps, or is infinitely steep, at a value of {self.variable!r}. {self._instead}")
        return Predictor(here.slots, first + (first - second) * (a / (b - a)))


def _steps(x: Array) -> Array:
    """Return two small moves for each value, (2, n). They stay in the data's range, which a spline may not leave."""
    spread = x.std() or np.abs(x).max() or 1.0
    # The log or root of a positive variable bends on the scale of the value itself.
    size = _DIFFERENCE * (np.clip(x, _LEAST_SCALE * spread, spread) if x.min() >= 0 else spread)
    size = np.maximum(np.where(x == 0, _DIFFERENCE * spread, size), ROUNDING * np.abs(x))
    moves = np.select([x - size < x.min(), x + size > x.max()], [[[1], [2]], [[-1], [-2]]], [[1], [-1]])
    return (x + moves * size) - x


def _levels(column: pd.Series) -> list[Any]:
    return pd.factorize(column, sort=True)[1].tolist()


@dataclass(frozen=True)
class Difference(FocusRequest):
    variable: str
    level: Any
    reference: Any
    ratio: bool
    outcome: Any

    def resolve(self, source: Source) -> Focus:
        design = _design_of(source, "difference")
        mean, (reference, level) = Mean(design.density, self.outcome), self._compared(design)
        settings = [design.with_values(self.variable, value) for value in (reference, level)]
        kind = "ratio" if self.ratio else "difference"
        label = f"{mean.name} {kind}, {self.variable}: {_shown(level)} vs {_shown(reference)}"
        return _average(kind, label, mean, settings, source)

    def _compared(self, design: Design) -> tuple[Any, Any]:
        column, reference, level = design.column(self.variable), self.reference, self.level
        levels = _levels(column)
        if reference is None:
            reference = design.reference_level(self.variable, levels[:1000])
            if reference is None and (len(levels) == 2 or column.dtype.kind not in "fiu"):
                reference = levels[0]
            if len(levels) == 2 and level == reference:
                reference = levels[levels[0] == level]
        if level is None and len(levels) == 2:
            level = levels[levels[0] == reference]
        if level is None or reference is None:
            listed = ", ".join(map(repr, levels[:8])) + ", ..." * (len(levels) > 8)
            raise ValueError(
                f"{self.variable!r} has {len(levels)} values ({listed}). Say which two to compare, as in "
                f"unitlik.difference({self.variable!r}, level={levels[-1]!r}, reference={levels[0]!r})."
            )
        if level == reference:
            raise ValueError(f"level and reference are both {level!r}. Name two different values of {self.variable!r}.")
        return reference, level


def prediction(
    new_row: Any, *, offset: float | None = None, exposure: float | None = None, outcome: Any = None
) -> FocusRequest:
    """Focus on the mean response at given values of the model's variables.

    Parameters
    ----------
    new_row
        A dict, a Series or a one-row DataFrame with each variable of the formula. For a fit from
        arrays, its columns by name, or a whole row of the design.
    offset, exposure
        The row's own. If the fit has one and you give none, it is read from the row's value of the
        column that the fit used. A row with only the formula's variables gets 0 or 1, for a rate.
        The label says which.
    outcome
        For MNLogit and OrderedModel, the category whose probability is predicted.

    Examples
    --------
    >>> import statsmodels.api as sm, statsmodels.formula.api as smf, unitlik
    >>> fit = smf.logit("GRADE ~ GPA + PSI", sm.datasets.spector.load_pandas().data).fit(disp=0)
    >>> c = fit.contributions(unitlik.prediction({"GPA": 3.5, "PSI": 1}))
    >>> c.focus, round(c.estimate, 3)
    ('mean at GPA=3.5, PSI=1', 0.811)
    """
    return Prediction(_one_row(new_row), offset, exposure, outcome)


def _one_row(row: Any) -> dict[Any, Any] | Array:
    """Reduce the forms of a new row to a dict of scalars, or a flat array."""
    if hasattr(row, "columns"):
        row = {name: list(row[name]) for name in row.columns}
    if isinstance(row, Mapping | pd.Series):
        listed = {name: list(each) if np.ndim(each) else [each] for name, each in row.items()}
        if all(len(each) == 1 for each in listed.values()):
            return {name: each[0] for name, each in listed.items()}
    elif not pd.api.types.is_list_like(row):
        raise TypeError(f"A new row is a dict, a Series or a one-row DataFrame, such as {{'x': 1.5}}, not {row!r}.")
    elif np.ndim(row) == 1 or np.shape(row)[:-1] == (1,):
        flat = np.array(row).ravel()
        return _one_row(flat[0]) if len(flat) == 1 and isinstance(flat[0], Mapping) else flat
    raise ValueError("A prediction is for exactly one row. Call contributions() once for each row.")


def slope(variable: str, *, outcome: Any = None) -> FocusRequest:
    """Focus on the average marginal effect: the derivative of the mean in a variable, averaged over the rows.

    Parameters
    ----------
    variable
        A numeric column of the data. Every term that uses it moves with it.
    outcome
        For MNLogit and OrderedModel, the category whose probability is differentiated.

    Examples
    --------
    >>> import statsmodels.api as sm, statsmodels.formula.api as smf, unitlik
    >>> fit = smf.logit("GRADE ~ GPA + PSI", sm.datasets.spector.load_pandas().data).fit(disp=0)
    >>> round(fit.contributions(unitlik.slope("GPA")).estimate, 3)
    0.399
    """
    return Slope(_name(variable), outcome)


def difference(
    variable: str, level: Any = None, reference: Any = None, *, ratio: bool = False, outcome: Any = None
) -> FocusRequest:
    """Focus on the average mean with every row at `level`, minus that with every row at `reference`.

    For a binary response this is the standardised risk difference, or with ``ratio=True`` the risk ratio.

    Parameters
    ----------
    variable
        A column of the data.
    level, reference
        The two values. With two levels neither is needed. `reference` defaults to the formula's own.
    ratio
        Divide the two averages, in place of subtracting them.
    outcome
        For MNLogit and OrderedModel, the category whose probability is compared.

    Examples
    --------
    >>> import statsmodels.api as sm, statsmodels.formula.api as smf, unitlik
    >>> fit = smf.logit("GRADE ~ GPA + PSI", sm.datasets.spector.load_pandas().data).fit(disp=0)
    >>> c = fit.contributions(unitlik.difference("PSI"))
    >>> c.focus, round(c.estimate, 3)
    ('mean difference, PSI: 1 vs 0', 0.365)
    """
    if pd.api.types.is_list_like(level) or pd.api.types.is_list_like(reference):
        raise TypeError("level and reference are one value each, as in difference('arm', level='b', reference='a').")
    return Difference(_name(variable), level, reference, bool(ratio), outcome)


def _name(variable: Any) -> str:
    if not isinstance(variable, str):
        raise TypeError(f"Name the variable with a string, such as 'age', not with a {type(variable).__name__}.")
    return variable
