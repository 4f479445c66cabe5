"""The margin of a density: its integral over each level of the focus."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy import stats

from unitlik.arrays import Array
from unitlik.errors import SearchError
from unitlik.focus.base import Focus, LinearFocus, ScaleFocus
from unitlik.marginal.bayesian import improper
from unitlik.marginal.centring import Summit, summits
from unitlik.marginal.cubature import MOST_FOR_QUADRATURE, integrate
from unitlik.marginal.geometry import norms
from unitlik.marginal.slices import Level, Pivot, Slice, Space

LAPLACE = 3
"""The column after those that a `Table` reads."""
_WORST_ERROR = 0.3


def parameter_at(focus: Focus, t: Array) -> Array:
    """Return the one parameter of a linear or scale focus at positions."""
    if isinstance(focus, ScaleFocus):
        return np.exp(t / focus.power)
    assert isinstance(focus, LinearFocus)
    return (t - focus.offset) / focus.weights[focus.uses[0]]


class Margin:
    """Maps a position to the log integral there, its error, the error allowed, and Laplace's approximation.

    Parameters
    ----------
    modes
        The tops of the density over the whole space.
    held
        Whether the focus is one parameter that is independent of the rest a priori. Its own prior is then
        left out, and the integral is the integrated likelihood itself.
    path
        More parameter vectors to climb from at a position, for a density that may have several ridges.
    """

    def __init__(
        self,
        space: Space,
        focus: Focus,
        modes: Sequence[Summit],
        held: bool = False,
        path: Callable[[Array], Array] | None = None,
    ) -> None:
        self.space, self.focus, self.modes, self.path = space, focus, modes, path
        self.size = len(space.free) - 1
        self.tolerance = 2e-4 if self.size <= MOST_FOR_QUADRATURE else 1e-3
        self.depth: Callable[[float, float], float] = lambda t, laplace: 0.0
        """How far below what matters a value is. Far down, less accuracy will do."""
        centre, self._steps = modes[0].u, np.linalg.norm(np.linalg.inv(modes[0].bump.root), axis=0) ** -1
        self._others = ~space.tied_to(focus) if held else np.ones(len(space.free), bool)
        self._pivot = None if held else Pivot.choose(space, focus, centre, norms(modes[0].bump.root))
        rows = 0 if space.likelihood is None else space.likelihood.n_terms
        self.most_points = int(np.clip(4e7 / (rows + 30 * len(space.base)), 2**12, 2**17))

    def spread(self, mode: Summit) -> tuple[float, float, Array]:
        """Return the position at a mode, its standard deviation, and how the coordinates go with it."""
        moves = 1e-3 * mode.bump.root.T
        t = self.focus.position(self.space.theta(mode.u + np.r_[0 * moves[:1], moves, -moves]))
        rates = np.subtract(*np.split(t[1:], 2)) / 2e-3
        return float(t[0]), float(norms(rates)), mode.bump.root @ rates / (rates @ rates)

    def _slice(self, t: float) -> Slice:
        if self._pivot is not None:
            return Level(self.space, self.focus, self._pivot, t)
        base = self.space.base.copy()
        base[self.focus.uses] = parameter_at(self.focus, np.array(t))
        return Slice(replace(self.space.only(self._others), base=base))

    def _summits(self, piece: Slice, t: float) -> list[Summit]:
        groups = []
        for mode in self.modes:
            at, _, tangent = self.spread(mode)
            groups.append(mode.u + np.outer([0, 0.1, 0.5, 1], np.nan_to_num((t - at) * tangent)))
        if self._pivot is not None and not self._pivot.unique:
            # Each sheet of the level may have a top of its own.
            groups += [np.r_[each[None], each[None]] for each in piece.enter(groups[0][:1])[1:3]]
        if self.path is not None:
            groups += [self.space.place(theta)[0][None] for theta in self.path(np.array([t]))]
        steps = self._steps[self._others]
        found = summits(piece, [group[:, self._others] for group in groups], steps)
        if found or not self.size:
            return found
        mode = self.modes[0]
        scatter = stats.norm.ppf(np.random.default_rng(0).random((128, len(mode.u)))) * norms(mode.bump.root)
        return summits(piece, [(mode.u + scatter * np.geomspace(1, 200, 128)[:, None])[:, self._others]], steps)

    def laplace(self, t: float) -> float:
        piece = self._slice(t)
        return self._laplace(piece, self._summits(piece, t))

    def _laplace(self, piece: Slice, found: list[Summit]) -> float:
        if not found:
            return -np.inf
        bump = found[0].bump
        # On a level, the integrand has a Jacobian that the density lacks.
        height = piece.log_integrand(bump.centre[None])[0] if self._pivot is not None else bump.height
        return bump.log_mass + (height - bump.height if np.isfinite(height) else 0)

    def __call__(self, t: float) -> Array:
        inside = self.focus.limits[0] <= t <= self.focus.limits[1]
        piece = self._slice(t)
        found = self._summits(piece, t) if inside else []
        if not found:
            return np.array([-np.inf, 0, 0, -np.inf])
        laplace = self._laplace(piece, found)
        depth = max(self.depth(t, laplace), 0)
        tolerance = self.tolerance * (1 + depth / 2 + max(depth - 12, 0) ** 1.5 / 10)
        value, error = integrate(piece.log_integrand, [each.bump for each in found], tolerance, self.most_points)
        if depth > 500 and not (np.isfinite(value + error) and error < 1):
            value, error = laplace, float(self.size)  # so deep that rounding hides the shape
        names = [self.space.prior.names[slot] for slot in self.space.free if self.space.prior.doubtful[slot]]
        if error == np.inf and names:
            raise improper(names)
        if not error < _WORST_ERROR + depth / 20:
            raise SearchError(
                f"The integral over {self.size} other parameters at {self.focus.label} = "
                f"{self.focus.axis.value(t):.6g} did not settle (error {error:.2g}). Give the parameters with "
                "little data firmer priors, or run a sampler and pass its draws=."
            )
        return np.array([value, error, tolerance / 2, laplace])
