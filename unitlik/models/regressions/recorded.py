"""Regressions whose continuous response was recorded to a finite precision.

A row's likelihood is the probability of its interval, F(y + width / 2) − F(y − width / 2) (Heitjan 1989).
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from unitlik.likelihood.source import DataRows, Source
from unitlik.likelihood.units import aligned
from unitlik.models.regressions.density import Columns, Density
from unitlik.models.regressions.regression import Regression
from unitlik.models.regressions.tails import ContinuousDensity
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.quadrature_rules import gauss_legendre

_NODES, _WEIGHTS = gauss_legendre(4, -0.5, 0.5)
# Four nodes are exact enough where the log density's first and second differences across an interval are below these.
_GENTLE_SLOPE, _GENTLE_CURVATURE = 0.1, 1e-4
_DIFFERENCE = 2e-4  # in a predictor, in standard errors of one row or relative to a positive parameter


def interval_widths(resolution: Any, rows: DataRows) -> Array:
    """Return the width of each row's interval, from one number, a column's name or a number for each row."""
    given = resolution
    if isinstance(resolution, str) or pd.api.types.is_list_like(resolution):
        given = aligned(rows, resolution, "resolution")
    widths = pd.to_numeric(pd.Series(given).to_numpy(), errors="coerce")
    if widths.dtype.kind not in "fiu" or not (np.isfinite(widths).all() and widths.min() >= 0 and widths.max() > 0):
        raise ValueError(
            "resolution must be the positive width of the recording interval, such as 0.01 for two decimals, "
            "or a width for each row, with 0 for a row that is exact and none missing."
        )
    return np.broadcast_to(widths, len(rows.labels)).astype(float)


class Recorded(Density):
    """The probability of the interval around each response, whose width is the column "width"."""

    def __init__(self, exact: ContinuousDensity, steps: Sequence[float]) -> None:
        self.exact, self.steps, self.link = exact, steps, exact.link
        self.concave = exact.concave_when_rounded

    def _at(self, data: Columns, predictors: Sequence[Array], y: Array) -> Array:
        moved = self.exact.with_response(data, y)
        return self.exact.log_density(moved, predictors) + self.exact.constant(moved)

    def log_density(self, data: Columns, predictors: Sequence[Array]) -> Array:
        y, width = data["y"], data["width"]
        logs = np.array([self._at(data, predictors, y + node * width) for node in _NODES])
        values = logs[0] + np.log(np.tensordot(_WEIGHTS, np.exp(logs - logs[0]), 1) * np.where(width > 0, width, 1))
        # Where the density hardly changes across the interval, a difference of tails would cancel, so quadrature stays.
        gentle = (np.abs(logs[0] - logs[3]) < _GENTLE_SLOPE) & (
            np.abs(logs[0] + logs[3] - logs[1] - logs[2]) < _GENTLE_CURVATURE
        )
        batch, rows = np.nonzero(~gentle & (width > 0))
        some = {name: column[rows] for name, column in data.items()}
        inputs = [np.broadcast_to(each, values.shape)[batch, rows] for each in predictors]
        ends = (self.exact.log_tails(some, inputs, y[rows] + side * width[rows] / 2) for side in (-1, 1))
        (below_lower, above_lower), (below_upper, above_upper) = ends
        larger = np.minimum(below_upper, above_lower)
        smaller = np.where(below_upper < above_lower, below_lower, above_upper)
        by_tails = larger + np.log(-np.expm1(smaller - larger))
        # Where the tails underflow, quadrature still gives a finite value, with a slope that leads a search back.
        values[batch, rows] = np.where(np.isfinite(by_tails), by_tails, values[batch, rows])
        return values

    def difference_step(self, index: int, predictor: Array) -> Array | float:
        return self.steps[index] or _DIFFERENCE * np.abs(predictor)

    def predictor_range(self, index: int) -> tuple[float, float]:
        return self.exact.predictor_range(index)

    def typical_information(self, data: Columns, predictors: Sequence[Array]) -> Sequence[float]:
        return self.exact.typical_information(data, predictors)

    def neutral_predictor(self, data: Columns, index: int) -> Array | None:
        return self.exact.neutral_predictor(data, index)

    def sample(self, data: Columns, predictors: Sequence[Array], repeats: Array, rng: np.random.Generator) -> Columns:
        drawn, y, width = self.exact.sample(data, predictors, repeats, rng)["y"], data["y"], data["width"]
        return self.exact.with_response(data, np.where(width > 0, y + width * np.round((drawn - y) / width), drawn))


@quiet
def with_resolution(source: Source, resolution: Any) -> Source:
    """Return the source with each row's density replaced by the probability of its interval."""
    likelihood = source.likelihood
    if not isinstance(likelihood, Regression) or not isinstance(likelihood.density, ContinuousDensity):
        raise ValueError(
            "resolution= is for a continuous response with a term for each row: OLS, WLS, a Gaussian, Gamma or "
            f"inverse Gaussian GLM, BetaModel or TLinearModel. This fit ({source.description}) is none of these. "
            "Leave it out, or give it to unitlik.fit with your own density."
        )
    if isinstance(resolution, Mapping):
        raise TypeError("Here the response is known, so give resolution as a number, a column name or an array.")
    widths, exact = interval_widths(resolution, source.rows), likelihood.density
    inputs = [predictor(likelihood.start[None], slice(None)) for predictor in likelihood.predictors]
    # A step of 0 stands for one in proportion to a positive parameter.
    steps = [
        0.0 if predictor.design is None else _DIFFERENCE / np.sqrt(information)
        for predictor, information in zip(
            likelihood.predictors, exact.typical_information(likelihood.data, inputs), strict=True
        )
    ]
    fields: dict[str, Any] = vars(likelihood) | {
        "density": Recorded(exact, steps),
        "data": {**likelihood.data, "width": widths},
    }
    recorded = Regression(**{name: fields[name] for name in Regression.__dataclass_fields__})
    note = f"{resolution_note(widths)} The likelihood is maximised afresh, so its estimates differ from the fit's."
    return replace(source, likelihood=recorded, notes=(*source.notes, note))


def resolution_note(widths: Array) -> str:
    least, most = widths[widths > 0].min(), widths.max()
    span = f"±{most / 2:g}" if least == most else f"±{least / 2:g} to ±{most / 2:g}"
    return f"Each term is the probability of the recorded interval ({span}), in place of a density."
