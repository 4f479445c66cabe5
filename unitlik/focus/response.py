"""Foci on the scale of the response, which reach the parameters through the fit's own formula."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from unitlik.focus.averages import Averaging, MeanOrZero
from unitlik.focus.base import Focus, FocusRequest
from unitlik.focus.population import Population
from unitlik.focus.survival_averages import survival_mean
from unitlik.likelihood.source import Source
from unitlik.models.regressions.density import Density
from unitlik.models.regressions.means import Mean
from unitlik.models.survival.failure_times import FailureTime, TimeSummary
from unitlik.models.survival.hazard import RelativeHazard
from unitlik.numerics.arrays import Array
from unitlik.numerics.design import Predictor
from unitlik.numerics.tolerances import ROUNDING

_LONGEST_LABEL = 70
_OUT_OF_RANGE = 1e-6  # a prediction may pass the limit of the response by this much, as a fit on a boundary does
_DIFFERENCE = 1e-5  # in standard deviations of a variable
_LEAST_SCALE = 1e-6  # in standard deviations: a positive variable's step shrinks with its value down to this
_JUMP_SHARE, _LEAST_JUMP = 0.1, 1e-3  # a design column that changes by this share of its size, plus this, has jumped
_STEEP_SHARE = 2e-4  # one that changes by this share may be infinitely steep
_LOGGED = re.compile(r"(?:I\()?(?:\w+\.)?log(?:2|10|1p)?\(")


class NoContrastError(ValueError):
    """No term of the model differs between the settings that are compared."""


class Design(ABC):
    """How a fit's variables become its predictors. A source with a mean has one as its `design`."""

    density: Density
    weights: Array | None
    """How many observations, or members of the population, each row used stands for."""
    response: str
    """The response, as the fit names it."""

    @property
    @abstractmethod
    def is_binary(self) -> bool:
        """Whether the mean is the chance of an event."""

    @abstractmethod
    def column(self, name: str) -> pd.Series:
        """Return a variable of the model in the rows used."""

    @abstractmethod
    def reference_level(self, name: str, levels: Sequence[Any]) -> Any:
        """Return the level against which the formula codes the others, or None if there is no such level."""

    @abstractmethod
    def with_values(self, values: Mapping[str, Any]) -> list[Predictor]:
        """Return the predictors of the rows used, with some variables each set to one value or to one per row."""

    @abstractmethod
    def at(self, row: Any, offset: float | None, exposure: float | None) -> tuple[list[Predictor], dict[str, Any]]:
        """Return the predictors of a new row, and the values that went into them."""


def design_of(source: Source, call: str) -> Design:
    if source.design is None:
        raise ValueError(
            f"unitlik.{call} needs a regression with a mean that unitlik knows, and this fit "
            f"({source.description}) has none. Write the focus as an expression or a callable in its parameters."
        )
    return source.design


def mean_of(design: Design, outcome: Any) -> tuple[Mean, type[Averaging]]:
    """Return what each row predicts, and the way in which rows are averaged."""
    if isinstance(design.density, FailureTime | RelativeHazard):
        return survival_mean(design.density, outcome)
    if isinstance(outcome, TimeSummary):
        raise ValueError(f"The {outcome} is a focus of a model fitted with unitlik.survival, which this fit is not.")
    return MeanOrZero(design.density, outcome), Averaging


def shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float | np.floating) else str(value)


def describe_settings(at: Mapping[str, Any]) -> str:
    return " at " * bool(at) + ", ".join(f"{name}={shown(value)}" for name, value in at.items())


def _average(
    kind: Any, label: str, outcome: Any, settings: list[list[Predictor]], source: Source, population: Population
) -> Focus:
    weights, label = population.row_weights(source.rows, source.design.weights), label + population.describe()
    mean, averaging = mean_of(source.design, outcome)
    recipe = averaging(kind, label, mean, settings, weights, len(source.likelihood.names))
    if kind == "prediction":
        return _within_range(recipe.focus(), source)
    if not any(
        recipe.change(index)[weights > 0].any() for index, each in enumerate(settings[0]) if each.design is not None
    ):
        raise NoContrastError(
            f"The model gives the {label} no way to vary: no term changes. "
            "Use unitlik.difference with two values that the formula tells apart."
        )
    return recipe.focus()


def _within_range(focus: Focus, source: Source) -> Focus:
    position = focus.position(source.likelihood.start[None])[0]
    if not focus.limits[0] - _OUT_OF_RANGE <= position <= focus.limits[1] + _OUT_OF_RANGE:
        raise ValueError(
            f"The fit puts the {focus.label} outside the range of the response, since its link does not keep "
            "new rows inside. Choose values nearer to the data, or a log or logit link."
        )
    return focus


@dataclass(frozen=True, eq=False)
class Prediction(FocusRequest):
    row: Any
    offset: float | None
    exposure: float | None
    outcome: Any

    def resolve(self, source: Source) -> Focus:
        if source.own_prediction is not None and all(
            each is None for each in (self.offset, self.exposure, self.outcome)
        ):
            return source.own_prediction(source, self.row)
        design, likelihood = design_of(source, "prediction"), source.likelihood
        mean, averaging = mean_of(design, self.outcome)
        predictors, values = design.at(self.row, self.offset, self.exposure)
        parts = [f"{name}={shown(value)}" for name, value in values.items()]
        if len(", ".join(parts)) > _LONGEST_LABEL:
            parts = ["the new row", *(part for part in parts if part.startswith(("offset=", "exposure=")))]
        label = f"{mean.name} at {', '.join(parts)}" if parts else mean.name
        recipe = averaging("prediction", label, mean, [[], predictors], np.ones(1), len(likelihood.names))
        return _within_range(recipe.focus(), source)


@dataclass(frozen=True, eq=False)
class StandardisedMean(FocusRequest):
    at: Mapping[str, Any]
    outcome: Any
    population: Population

    def resolve(self, source: Source) -> Focus:
        design = design_of(source, "mean")
        mean = mean_of(design, self.outcome)[0]
        label = f"standardised {mean.name}{describe_settings(self.at)}" if self.at else f"overall {mean.name}"
        return _average("prediction", label, self.outcome, [[], design.with_values(self.at)], source, self.population)


@dataclass(frozen=True, eq=False)
class Slope(FocusRequest):
    variable: str
    outcome: Any
    population: Population

    def resolve(self, source: Source) -> Focus:
        design = design_of(source, "slope")
        mean, column = mean_of(design, self.outcome)[0], design.column(self.variable)
        if is_factor(design, self.variable):
            raise ValueError(f"{self.variable!r} is a factor, so it has no slope. {self._instead}")
        x = column.to_numpy(float)
        steps = _steps(x)
        here, *near = (design.with_values({self.variable: x + step}) for step in (0, *steps))
        rates = [self._rate(steps, *each) for each in zip(here, *near, strict=True)]
        label = f"average slope {'' if mean.name == 'mean' else f'of {mean.name} '}in {self.variable}"
        return _average("slope", label, self.outcome, [here, rates], source, self.population)

    @property
    def _instead(self) -> str:
        return f"Use unitlik.difference({self.variable!r}) to compare two of its values."

    def _rate(self, steps: Array, here: Predictor, *near: Predictor) -> Predictor:
        """Differentiate a design by the parabola through each row and its two neighbours."""
        if here.design is None:
            return here
        designs = [np.asarray(each.design) for each in near]
        moved = np.any([(each != here.design).any(axis=0) for each in designs], axis=0)
        changes = np.array([each[:, moved] - here.design[:, moved] for each in designs])
        (first, second), (a, b) = changes / steps[:, :, None], steps[:, :, None]
        size = np.abs(here.design[:, moved]).max(axis=0)
        jumps = np.abs(changes).max(axis=0) > _JUMP_SHARE * size + _LEAST_JUMP
        # A term such as sqrt(x) at x = 0 shows itself by a one-sided slope that grows as the step shrinks.
        vertical = (a * b > 0) & (np.abs(changes[0]) > _STEEP_SHARE * size) & (np.abs(first) > 1.05 * np.abs(second))
        if (jumps | vertical).any():
            raise ValueError(f"A term jumps, or is infinitely steep, at a value of {self.variable!r}. {self._instead}")
        rates = np.zeros(here.design.shape)
        rates[:, moved] = first + (first - second) * (a / (b - a))
        return Predictor(here.slots, rates)


def _steps(x: Array) -> Array:
    """Return two small moves for each value, (2, n). They stay in the data's range, which a spline may not leave."""
    spread = x.std() or np.abs(x).max() or 1.0
    # The log or root of a positive variable bends on the scale of the value itself.
    size = _DIFFERENCE * (np.clip(x, _LEAST_SCALE * spread, spread) if x.min() >= 0 else spread)
    size = np.maximum(np.where(x == 0, _DIFFERENCE * spread, size), ROUNDING * np.abs(x))
    moves = np.select([x - size < x.min(), x + size > x.max()], [[[1], [2]], [[-1], [-2]]], [[1], [-1]])
    return (x + moves * size) - x


def levels_of(column: pd.Series) -> list[Any]:
    return pd.factorize(column, sort=True)[1].tolist()


def is_factor(design: Design, name: str) -> bool:
    """Return whether the model knows a variable only at its levels."""
    column = design.column(name)
    return column.dtype.kind not in "fiu" or design.reference_level(name, levels_of(column)[:1000]) is not None


@dataclass(frozen=True, eq=False)
class Difference(FocusRequest):
    variable: str
    level: Any
    reference: Any
    ratio: bool
    outcome: Any
    population: Population
    at: Mapping[str, Any] = field(default_factory=dict)
    """The values of other variables, which are set alike on both sides."""

    def resolve(self, source: Source) -> Focus:
        design = design_of(source, "difference")
        if self.ratio and _LOGGED.match(design.response):
            raise ValueError(
                f"The response is {design.response}, so ratio=True would divide two mean logs. For the ratio of "
                "geometric means, leave ratio out and take the antilog of the estimate and its limits. For the "
                "ratio of means, fit a GLM with a log link to the response itself."
            )
        mean, (reference, level) = mean_of(design, self.outcome)[0], self._compared(design)
        settings = [design.with_values({self.variable: value, **self.at}) for value in (reference, level)]
        kind = "ratio" if self.ratio else "difference"
        label = f"{mean.name} {kind}, {self.variable}: {shown(level)} vs {shown(reference)}{describe_settings(self.at)}"
        return _average(kind, label, self.outcome, settings, source, self.population)

    def _compared(self, design: Design) -> tuple[Any, Any]:
        """Return the reference and the level."""
        column, reference, level = design.column(self.variable), self.reference, self.level
        levels = levels_of(column)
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
        For :func:`survival`: :func:`survival_at`, :func:`median_survival` or :func:`restricted_mean`.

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


def mean(
    at: Mapping[str, Any] | None = None, *, subset: Any = None, weights: Any = None, outcome: Any = None
) -> FocusRequest:
    """Focus on the standardised mean: the average prediction, with some variables set alike in every row.

    For a binary response this is the adjusted risk.

    Parameters
    ----------
    at
        A dict with one value for each variable to set. The other variables keep each row's own values.
    subset
        The rows to average over: a query such as ``"arm == 'new'"``, a column of True and False, or a mask.
        The model is still fitted to all the rows.
    weights
        Each row's weight in the average, in place of any that the fit has: a column, or a value for each row.
    outcome
        For MNLogit and OrderedModel, the category whose probability is averaged.
        For :func:`survival`: :func:`survival_at`, :func:`median_survival` or :func:`restricted_mean`.

    Examples
    --------
    >>> import statsmodels.api as sm, statsmodels.formula.api as smf, unitlik
    >>> fit = smf.logit("GRADE ~ GPA + PSI", sm.datasets.spector.load_pandas().data).fit(disp=0)
    >>> c = fit.contributions(unitlik.mean(at={"PSI": 1}))
    >>> c.focus, round(c.estimate, 3)
    ('standardised mean at PSI=1', 0.545)
    """
    return StandardisedMean(checked_settings(at), outcome, Population(subset, weights))


def checked_settings(at: Any) -> dict[str, Any]:
    if not isinstance(at, Mapping | pd.Series | None):
        raise TypeError(f"at is a dict of variables and values, such as {{'arm': 'new'}}, not a {type(at).__name__}.")
    values = {} if at is None else {variable_name(name): value for name, value in at.items()}
    for name, value in values.items():
        if pd.api.types.is_list_like(value) or pd.isna(value):
            raise ValueError(f"at needs one value of {name!r}, not {value!r}. For several, use unitlik.dose_response.")
    return values


def slope(variable: str, *, subset: Any = None, weights: Any = None, outcome: Any = None) -> FocusRequest:
    """Focus on the average marginal effect: the derivative of the mean in a variable, averaged over the rows.

    Parameters
    ----------
    variable
        A numeric column of the data. Every term that uses it moves with it.
    subset, weights
        The population to average over, as for :func:`mean`.
    outcome
        For MNLogit and OrderedModel, the category whose probability is differentiated.
        For :func:`survival`: :func:`survival_at`, :func:`median_survival` or :func:`restricted_mean`.

    Examples
    --------
    >>> import statsmodels.api as sm, statsmodels.formula.api as smf, unitlik
    >>> fit = smf.logit("GRADE ~ GPA + PSI", sm.datasets.spector.load_pandas().data).fit(disp=0)
    >>> round(fit.contributions(unitlik.slope("GPA")).estimate, 3)
    0.399
    """
    return Slope(variable_name(variable), outcome, Population(subset, weights))


def difference(
    variable: str,
    level: Any = None,
    reference: Any = None,
    *,
    ratio: bool = False,
    subset: Any = None,
    weights: Any = None,
    outcome: Any = None,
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
    subset, weights
        The population to average over, as for :func:`mean`.
    outcome
        For MNLogit and OrderedModel, the category whose probability is compared.
        For :func:`survival`: :func:`survival_at`, :func:`median_survival` or :func:`restricted_mean`.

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
    return Difference(variable_name(variable), level, reference, bool(ratio), outcome, Population(subset, weights))


def variable_name(variable: Any) -> str:
    if not isinstance(variable, str):
        raise TypeError(f"Name the variable with a string, such as 'age', not with a {type(variable).__name__}.")
    return variable
