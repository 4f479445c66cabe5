"""Two foci of one fit: the state that a `Surface` and its pictures share."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from unitlik.checks.analysis import Analysis
from unitlik.checks.leave_out import QuadraticExpansion
from unitlik.checks.shifts import shifts
from unitlik.inference.curve import unit_blocks
from unitlik.inference.estimated import Estimated
from unitlik.inference.intervals import level_set, plotting_range
from unitlik.inference.pair_reference import PairReference, pair_reference
from unitlik.inference.penalty_curve import with_penalty
from unitlik.inference.profile import Profile
from unitlik.inference.solver.geometry import norms
from unitlik.inference.solver.subspace import subspace
from unitlik.inference.surface import SurfacePoints, SurfaceProfile
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.tolerances import NEGLIGIBLE

GRID_SIZE = 41
MAX_POINTS = 250_000
# How far from the first point the gradients are compared again, in standard errors.
_NUDGE = 0.01
# A grid goes at most this many times as far as a quadratic surface would need.
_FURTHEST = 5


@dataclass(frozen=True, eq=False)
class PairAnalysis:
    """Computes each part once, when it is first needed. The margins are each focus's own profile analysis."""

    margins: tuple[Analysis, Analysis]
    method: str = "profile"
    solve_for: tuple[str | None, str | None] = (None, None)
    size: int = GRID_SIZE
    """The number of values of a focus that has no given grid."""
    drawn_to: float | None = None
    """For a pair that is only drawn: the deepest drop in the picture. Its states are only as exact as that needs."""

    @property
    def labels(self) -> list[str]:
        return [each.focus.label for each in self.margins]

    @cached_property
    @quiet
    def profile(self) -> SurfaceProfile:
        first, second = (each.profile for each in self.margins)
        likelihood = first.likelihood
        # The second point keeps gradients that are parallel by chance from passing for one focus.
        nearby = likelihood.neutral + likelihood.basis @ np.cos(np.arange(likelihood.basis.shape[1])) * _NUDGE
        normals = np.array([each.focus.gradient(np.array([likelihood.neutral, nearby])) for each in (first, second)])
        normals = normals @ likelihood.basis
        normals /= norms(normals)[..., None]
        if (norms(normals[0] - normals[1] * (normals[0] * normals[1]).sum(axis=1, keepdims=True)) < NEGLIGIBLE).all():
            raise ValueError(
                f"The foci {self.labels[0]!r} and {self.labels[1]!r} determine each other, so they have a curve and "
                "no surface. Pass one of them alone, or two that can vary separately."
            )
        return SurfaceProfile(first, second)

    @cached_property
    @quiet
    def surface(self) -> SurfaceProfile:
        """The surface that is drawn."""
        if self.method == "profile":
            return self.profile
        first, second = self.profile.profiles
        names = first.likelihood.names
        moved = self.solve_for[0] or names[first.focus.uses[0]]
        others = [names[each] for each in second.focus.uses if names[each] != moved]
        if not others and self.solve_for[0] is None:
            moved, others = names[first.focus.uses[1]], [moved]
        if not others or moved == self.solve_for[1]:
            raise ValueError(f"solve_for must name a different parameter for each focus, and both have {moved!r}.")
        curves = Estimated(first, moved), Estimated(second, self.solve_for[1] or others[0])
        plane = subspace(curves[0].likelihood, first.peak_theta, np.c_[curves[0].direction, curves[1].direction])
        return SurfaceProfile(Profile(plane, first.focus), Profile(plane, second.focus))

    @cached_property
    def reference(self) -> PairReference:
        own = [each.model_reference for each in self.margins]
        return pair_reference(self.margins[0].source, self.profile.profiles, own)

    @property
    def deepest(self) -> float:
        """The drop that a picture shows: somewhat beyond the 95% region."""
        return self.drawn_to or max(5.5, self.reference.contour.drop_to_show())

    def grid_for(self, drop: float) -> list[Array]:
        """Return each focus's positions: those that were given, or enough to show this drop."""
        grids = []
        for k, margin in enumerate(self.margins):
            if margin.given_grid is not None:
                grids.append(margin.positions)
                continue
            grid, peak = np.linspace(*self._range(k, drop), self.size), margin.profile.peak
            if grid[0] < peak < grid[-1]:
                grid[1 + np.argmin(np.abs(grid[1:-1] - peak))] = peak
            grids.append(grid)
        return grids

    def _range(self, k: int, drop: float) -> tuple[float, float]:
        profile, drop = self.margins[k].profile, self.reference.drop_to_show(k, drop)
        may_branch = any(each.focus.may_branch for each in self.margins)
        if self.reference.margins[k].ratio <= 1 or not profile.is_regular or may_branch:
            return plotting_range(profile, drop)
        # Widened, a skewed surface can reach thousands of standard errors, and leave nothing to see near the estimate.
        reach = _FURTHEST * profile.step * np.sqrt(2 * drop)
        pieces = level_set(profile, drop, (profile.peak - reach, profile.peak + reach))
        return pieces[0][0].position, pieces[-1][1].position

    @cached_property
    def positions(self) -> list[Array]:
        return self.grid_for(self.deepest)

    def values(self, positions: list[Array]) -> list[Array]:
        """Return the values at positions from `grid_for`."""
        pairs = zip(self.margins, positions, strict=True)
        return [each.focus.axis.value(t) if each.given_grid is None else each.given_grid.copy() for each, t in pairs]

    @cached_property
    def states(self) -> Array:
        return self.surface.on_grid(self.positions[0], self.positions[1], self.drawn_to)

    def to_positions(self, points: Array, surface: SurfaceProfile) -> Array:
        found = np.array([each.to_positions(values) for each, values in zip(self.margins, points.T, strict=True)]).T
        found[(points == [each.estimate for each in self.margins]).all(axis=1)] = [
            each.peak for each in surface.profiles
        ]
        return found

    def visit(self, states: Any) -> SurfacePoints:
        return SurfacePoints(self.surface.likelihood, self.surface.peak_theta, states.reshape(-1, states.shape[-1]))

    @property
    def table(self) -> pd.DataFrame:
        """The rows of the data's units."""
        return self.full_table.iloc[: len(self.margins[0].units)]

    @cached_property
    @quiet
    def conflict(self) -> Array:
        """Each unit's highest point near the region, and then any separate penalty's."""
        # With many units each one's surface is nearly a plane, so a coarse grid finds its highest point.
        stride = max(self.size // 13, 1) if self.surface.likelihood.n_terms > 5000 else 1
        states = self.states[::stride, ::stride]
        shown = self.visit(states[states[..., -1] >= -self.deepest])
        surfaces, units = with_penalty(shown, self.margins[0].units)
        conflict = np.zeros(len(units))
        for which, values in unit_blocks(surfaces, units, shown.positions):
            conflict[which] = values.max(axis=0, initial=0)
        return conflict

    @property
    def shifts(self) -> Array:
        """How far the estimates move without each unit, (m, 2)."""
        if self.drawn_to is None:
            return np.transpose([each.table["shift"] for each in self.margins])
        # The margins' own tables would also follow each unit's curve to its peak, which is slow in a small sample.
        expansions = (QuadraticExpansion(each.profile, each.units) for each in self.margins)
        return np.transpose([shifts(each, self.margins[0].source.term_of_row, self.conflict) for each in expansions])

    @cached_property
    def full_table(self) -> pd.DataFrame:
        """A row for each unit, and then one for any separate penalty."""
        units = with_penalty(self.margins[0].profile, self.margins[0].units)[1]
        own = {
            f"{name}[{each.focus.label}]": each.full_table[name].to_numpy()
            for name in ("pull", "shift")
            for each in self.margins
        }
        return pd.DataFrame({"n": units.sizes, "conflict": self.conflict, **own}, index=units.labels)
