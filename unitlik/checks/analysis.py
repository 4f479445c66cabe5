"""One focus of one fit, by one method: the state that a `Contributions` and its methods share."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from unitlik.checks.leave_out import QuadraticExpansion
from unitlik.checks.replication import Distortion, distortion
from unitlik.checks.selection import IdenticalCurves
from unitlik.checks.tolerances import PLATEAU_DROP
from unitlik.checks.unit_table import unit_table
from unitlik.errors import NoIntervalError
from unitlik.focus.base import Focus
from unitlik.inference.curve import Curve
from unitlik.inference.default_reference import concerns_variances, profile_reference
from unitlik.inference.fieller import FiellerCurve, ratio_reference
from unitlik.inference.intervals import Interval, level_set, plotting_range
from unitlik.inference.methods import make_curve
from unitlik.inference.profile import Profile
from unitlik.inference.reference import ReferenceDistribution, check_rule
from unitlik.inference.rescaled import rescaled
from unitlik.inference.robust import RobustRatio, pearson_excess
from unitlik.inference.separation import separation_refusal
from unitlik.inference.solver.geometry import norms
from unitlik.inference.solver.modes import modes_of
from unitlik.likelihood.penalty_unit import has_separate_penalty
from unitlik.likelihood.source import Source
from unitlik.likelihood.units import Units
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.tolerances import INVOLVED, ROUNDING

GRID_SIZE = 101
MAX_CELLS = 50_000_000
# A parameter is held by a boundary if its standard error is below this share of a rough one.
_ON_BOUNDARY = 1e-6
# A plateau is looked for at this share of the way to each end of the interval.
_BESIDE_ESTIMATE = 0.1


@dataclass(frozen=True, eq=False)
class Analysis:
    """Computes each part once, when it is first needed. Nothing that it holds is handed to users uncopied."""

    source: Source
    focus: Focus
    units: Units
    method: str = "profile"
    options: Mapping[str, Any] = field(default_factory=dict)
    """The method's own arguments, such as `prior` or `solve_for`."""
    given_grid: Array | None = None
    restarts: Array | None = None
    """Starts for other modes in place of the likelihood's own, for a refit whose numbers are not reported."""

    @cached_property
    def profile(self) -> Profile:
        probes = None if self.given_grid is None else self.focus.axis.position(self.given_grid)
        return Profile(self.source.likelihood, self.focus, probes=probes, restarts=self.restarts)

    @cached_property
    def model_curve(self) -> Curve:
        """The method's curve, on the model's own scale."""
        ratio = self.model_reference.ratio if self.method == "integrated" else 1.0
        return make_curve(self.source, self.profile, self.method, self.options, ratio)

    @cached_property
    def model_reference(self) -> ReferenceDistribution:
        """The reference distribution of drops on the model's own scale."""
        if self.separation_refusal:
            return ReferenceDistribution(refusal=self.separation_refusal)
        if self._is_pointwise:
            reference = ratio_reference(self.source, self.profile)
        else:
            reference = profile_reference(self.source, self.profile)
        if self.method in ("profile", "estimated"):
            return reference
        if self.method == "integrated" and not self.source.has_own_variance and pearson_excess(self.profile) > 1:
            # A mean cost's likelihood falls so slowly that tails of a few df on top would leave no proper posterior.
            reference = reference.with_light_tails()
        if concerns_variances(self.profile):
            return replace(reference, observations=np.inf, residual_df=np.inf, df=np.inf)
        return reference.restricted()

    @cached_property
    def separation_refusal(self) -> str:
        if self.method == "integrated":
            return ""
        likelihood = self.source.likelihood
        # Under separation an average's profile is slow to build, and a concave likelihood's mode does not need it.
        mode = modes_of(likelihood)[0] if likelihood.concave else self.profile.mode
        return separation_refusal(likelihood, self.focus, mode)

    @cached_property
    def _is_pointwise(self) -> bool:
        """Whether the focus is a ratio, each of whose values is tested with a variance of its own."""
        is_ratio = self.focus.contrast_at(0.0) is not None
        return is_ratio and (self.source.has_own_variance or pearson_excess(self.profile) > 1)

    @cached_property
    def _is_rescaled(self) -> bool:
        return self.source.has_own_variance or (self.method == "integrated" and "draws" not in self.options)

    @property
    def variance_ratio(self) -> float:
        return self.model_reference.variance_ratio if self.source.has_own_variance else 1.0

    @cached_property
    def reference(self) -> ReferenceDistribution:
        """The reference distribution of drops in `tested`."""
        refusal = self.model_curve.confidence_refusal if self.method == "integrated" else ""
        return replace(self.model_reference.rescaled(), refusal=self.model_reference.refusal or refusal)

    @cached_property
    def curve(self) -> Curve:
        """The curve that is drawn."""
        return rescaled(self.model_curve, self.model_reference) if self._is_rescaled else self.model_curve

    @property
    def inferential(self) -> Curve:
        """The curve that intervals and tests are read from, on the model's own scale."""
        return self.profile if self.method == "estimated" else self.model_curve

    @cached_property
    def tested(self) -> Curve:
        """The curve whose drops are referred to `reference`."""
        if self._is_pointwise and self.inferential is self.profile:
            return rescaled(FiellerCurve(self.source, self.profile, self.model_reference), self.model_reference)
        is_ratio = self.focus.flat_levels and self.focus.may_branch and np.isfinite(self.profile.peak)
        if is_ratio and self.source.robust and self.source.reported and self.inferential is self.profile:
            return rescaled(RobustRatio(self.source, self.profile), self.model_reference)
        return rescaled(self.profile, self.model_reference) if self.method == "estimated" else self.curve

    def named_reference(self, name: str | None) -> ReferenceDistribution:
        """Return the reference distribution that the user's `rule` names, or raise if it can give no answer."""
        check_rule(name)
        if name is None and self.reference.refusal:
            raise NoIntervalError(self.reference.refusal)
        return self.reference if name is None else ReferenceDistribution(numerator_df=self.reference.numerator_df)

    @cached_property
    def _intervals(self) -> dict[tuple[str, float], Interval]:
        return {}

    def interval(self, curve: Curve, drop: float) -> Interval:
        if (curve.method, drop) not in self._intervals:
            pieces = level_set(curve, drop)
            if reason := curve.refusal(pieces):
                raise NoIntervalError(reason)
            self._intervals[curve.method, drop] = Interval.on_axis(pieces, self.focus.axis)
        found = self._intervals[curve.method, drop]
        return Interval(found.pieces, found.reasons)

    def conf_int(self, alpha: float, rule: str | None = None) -> Interval:
        return self.interval(self.tested, self.named_reference(rule).drop(alpha))

    def pieces(self, alpha: float) -> list[tuple[float, float]]:
        """Return the pieces of the confidence set to show: none, if the curve gives no interval."""
        try:
            return self.conf_int(alpha).pieces
        except NoIntervalError:
            return []

    @property
    def method_name(self) -> str:
        return "conditional" if self.source.conditioned and self.method == "profile" else self.method

    @property
    def estimate(self) -> float:
        return float(self.focus.axis.value(self.curve.peak))

    @property
    def is_flat(self) -> bool:
        """Whether every value of the focus fits equally well, so that the estimate is only a stand-in."""
        return self.inferential is self.profile and self.profile.is_flat

    @cached_property
    @quiet
    def is_undetermined(self) -> bool:
        """Whether separation leaves an average with no estimate to show, mostly since a range of values fits best."""
        profile = self.profile
        if self.is_flat or not (profile.mode.flat.size and self.focus.has_branches and self.inferential is profile):
            return self.is_flat
        if self.separation_refusal:
            return True
        ends = np.ravel(self.pieces(0.05))
        beside = self.estimate + _BESIDE_ESTIMATE * (ends[~np.isclose(ends, self.estimate, atol=0)] - self.estimate)
        return bool((profile.pooled(self.to_positions(beside[np.isfinite(beside)])) > -PLATEAU_DROP).any())

    @cached_property
    def span(self) -> tuple[float, float]:
        """The positions that a picture needs: a little beyond both the support and the interval."""
        beyond_interval = 0.0 if self.reference.refusal else self.reference.drop_to_show()
        lower, upper = plotting_range(self.tested, max(4.5, beyond_interval))
        if self.given_grid is not None and not upper - lower > ROUNDING * abs(upper):
            # The curve is a spike at one of the user's values, so the user's grid sets the range.
            given = self.positions[np.isfinite(self.positions)]
            return float(given.min()), float(given.max())
        also = self.curve.also_show()
        return min([lower, *also]), max([upper, *also])

    @cached_property
    def positions(self) -> Array:
        """The grid, on the focus's axis."""
        if self.given_grid is not None:
            return self.to_positions(self.given_grid)
        grid = np.linspace(*self.span, GRID_SIZE)
        if self.span[0] < self.curve.peak < self.span[1]:
            grid[1 + np.argmin(np.abs(grid[1:-1] - self.curve.peak))] = self.curve.peak
        return grid

    @cached_property
    def grid(self) -> Array:
        return self.focus.axis.value(self.positions) if self.given_grid is None else self.given_grid

    def to_positions(self, values: Array) -> Array:
        return np.where(values == self.estimate, self.curve.peak, self.focus.axis.position(values))

    @cached_property
    def expansion(self) -> QuadraticExpansion:
        return QuadraticExpansion(self.profile, self.units)

    @cached_property
    def full_table(self) -> pd.DataFrame:
        """A row for each unit, and then one for any separate penalty."""
        return unit_table(self.curve, self.expansion, self.span, self.source.term_of_row)

    @cached_property
    def table(self) -> pd.DataFrame:
        """The rows of the data's units."""
        return (
            self.full_table.iloc[: len(self.units)].set_axis(self.units.labels)
            if self.is_penalised
            else self.full_table
        )

    @property
    def is_penalised(self) -> bool:
        return has_separate_penalty(self.source.likelihood)

    @cached_property
    def identical(self) -> IdenticalCurves:
        return IdenticalCurves.of(self.curve, self.units, self.span)

    @cached_property
    def distortion(self) -> Distortion | None:
        """How too little replication makes the drawn curve mislead, if it does."""
        return distortion(self.source, self.profile) if self.method in ("profile", "estimated") else None

    def reusing(self, **parts: Any) -> Self:
        """Give a new analysis some parts that are computed already, by the names of their cached properties."""
        vars(self).update(parts)
        return self

    def with_source(self, source: Source) -> Self:
        """Return the analysis of a source that has the same likelihood, and so the same profile."""
        return replace(self, source=source).reusing(profile=self.profile)

    def with_method(self, method: str, options: Mapping[str, Any]) -> Self:
        return replace(self, method=method, options=options).reusing(profile=self.profile)

    def on_grid(self, grid: Array) -> Self:
        new = replace(self, given_grid=grid)
        return new.reusing(
            profile=self.profile, model_curve=self.model_curve, curve=self.curve, full_table=self.full_table
        )

    def shared_grid(self, ends: list[float], anchor: Any) -> Array:
        """Return the user's grid, or values that cover some positions and the anchor, for panels on one scale."""
        if self.given_grid is not None:
            return self.given_grid
        t = np.r_[ends, [] if anchor is None else self.to_positions(focus_values(anchor, "anchor"))]
        return self.focus.axis.value(np.linspace(t[np.isfinite(t)].min(), t[np.isfinite(t)].max(), GRID_SIZE))

    @quiet
    def standardised_path(self, t: Array) -> Array:
        """Return how far the parameters move, in standard errors, or in rough ones where there are none."""
        basis, mode = self.profile.likelihood.basis, self.profile.mode
        rough, errors = norms(basis), norms(basis @ mode.spread)
        infinite = norms(basis @ mode.flat) > INVOLVED * rough
        change = self.curve.path(t) - self.curve.path(np.array([self.curve.anchor]))
        path = change / np.where(infinite | (errors < _ON_BOUNDARY * rough), rough, errors)
        # A parameter that is infinite all along the path has no movement to show.
        return np.where(infinite & self.profile.is_regular, 0, path)


def focus_values(values: Any, argument: str) -> Array:
    """Return a number or a sequence of numbers as a new flat array."""
    try:
        array = np.array(values, float, ndmin=1)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{argument} must be values of the focus, such as [0.1, 0.5], not {values!r}.") from error
    if array.ndim > 1 or np.isnan(array).any():
        raise ValueError(f"{argument} must be a number or a flat list of numbers, with none missing.")
    return array


def check_cells(n_units: int, n_values: int) -> None:
    if n_units * n_values > MAX_CELLS:
        raise ValueError(
            f"The curves of {n_units:,} units at {n_values:,} values would be more than {MAX_CELLS:,} numbers. "
            "Use .units, .pooled or .plot(), which hold no such array, or at(values, units=...) for a few "
            "values or units, or group the rows with by=."
        )
