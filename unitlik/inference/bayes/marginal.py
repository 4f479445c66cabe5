"""The marginal density of the focus: the integral of a density over each of its level sets.

At each position the level set's modes are found, and cubature is centred on their Laplace approximations
(Naylor and Smith 1982). `slices` has the integrand.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy import special, stats

from unitlik.errors import SearchError
from unitlik.focus.base import Focus, LinearFocus
from unitlik.inference.bayes.bayesian import improper
from unitlik.inference.bayes.laplace import LocalMode, local_modes, with_measured_widths
from unitlik.inference.bayes.propriety import has_light_tails
from unitlik.inference.bayes.slices import (
    Dependent,
    LevelSet,
    Slice,
    choose_dependents,
    dependent_at,
    steeper_dependent,
)
from unitlik.inference.bayes.space import Shear, Space
from unitlik.inference.bayes.tempering import untempered_parts
from unitlik.inference.solver.continuation import start_on_level
from unitlik.inference.solver.geometry import LinearConstraints, norms
from unitlik.inference.solver.modes import BranchFinder
from unitlik.likelihood.capabilities import HasRoughForm
from unitlik.numerics.arrays import Array, scattered
from unitlik.numerics.cubature import MOST_FOR_QUADRATURE, integrate, sum_integrals
from unitlik.numerics.differences import WHITENED_STEP, jacobian

LAPLACE, PRIOR = 3, 4
"""The columns after those that an `Interpolant` reads."""
_WORST_ERROR = 0.3  # in a log integral near the peak: more is a failure
_QUADRATURE_TOLERANCE, _SAMPLING_TOLERANCE = 2e-4, 1e-3  # in a log integral near the peak
_NESTED_TOLERANCE = 3e-3  # for sampling a likelihood that is itself an integral
_CALLED_TOLERANCE = 5e-3  # for a user's function, which is called once for each point
# A likelihood that is itself an integral evaluates each observation so often, and each integral costs so many more.
_INNER_NODES, _PER_INTEGRAL = 10, 700
_DEEP = 25  # in logs below the peak
_PATH_REACH = 1000  # in standard deviations
_NEGLIGIBLE_RATIO = 1e7  # a slice with this many times less mass than the whole is left out
_TEST_POINTS, _TEST_WIDTHS = 240, (1, 2, 3)  # at which an average from fewer rows must match; in standard deviations
_CHECKED_POINTS = 8  # about each mode of a level set


def _around(mode: LocalMode) -> Array:
    moves = scattered(_TEST_POINTS, len(mode.u)) * np.resize(_TEST_WIDTHS, (_TEST_POINTS, 1))
    return mode.u + moves @ mode.laplace.root.T


class MarginalDensity:
    """Maps a position to the log integral there, its error, the error allowed, Laplace's approximation and `PRIOR`.

    Parameters
    ----------
    modes
        The modes of the density over the whole space.
    held
        Whether the focus is one parameter that is independent of the rest a priori. Its own prior is then
        left out, and the integral is the integrated likelihood itself.
    path
        The profile's path, for starting values far out, or where there may be several local maxima.
    """

    def __init__(
        self,
        space: Space,
        focus: Focus,
        modes: Sequence[LocalMode],
        held: bool = False,
        path: Callable[[Array], Array] | None = None,
    ) -> None:
        self._exact_focus = focus
        if space.likelihood is not None and not focus.flat_levels:
            focus = focus.near(space.theta(np.concatenate([_around(mode) for mode in modes])))
        self.space, self.focus, self.modes, self.path = space, focus, modes, path
        self.size = len(space.free) - 1
        is_quick = self.size <= MOST_FOR_QUADRATURE and (focus.flat_levels or not focus.predicts)
        self.tolerance = _QUADRATURE_TOLERANCE if is_quick else _SAMPLING_TOLERANCE
        self.depth: Callable[[float, float], float] = lambda t, laplace: 0.0
        """How far a value is below the peak, in logs. Far below it, less accuracy will do."""
        self._others = ~space.tied_to(focus) if held else np.ones(len(space.free), bool)
        self.dependents: list[Dependent] = []
        if focus.predicts and not focus.flat_levels and space.likelihood is not None and not held:
            self._shear()
        space, modes = self.space, self.modes
        if not (held or self.dependents):
            self.dependents = choose_dependents(space, focus, modes[0].u, norms(modes[0].laplace.root))
        centre, self._steps = modes[0].u, np.linalg.norm(np.linalg.inv(modes[0].laplace.root), axis=0) ** -1
        if self.size > MOST_FOR_QUADRATURE and len(self.dependents) > 1:
            self.tolerance *= 5  # a level set split among several coordinates is far from normal, and slow to sample
        self.spreads = [self._spread(mode) for mode in modes]
        theta = space.theta(centre + np.r_[[0 * centre], WHITENED_STEP * modes[0].laplace.root.T])
        self._root = (theta[1:] - theta[0]).T / WHITENED_STEP
        self._branch_starts = BranchFinder(focus, theta[0], self._root) if focus.has_branches else None
        likelihood = space.likelihood
        rows = 0.0 if likelihood is None else likelihood.n_terms
        if likelihood is not None and isinstance(likelihood, HasRoughForm):
            rows = _INNER_NODES * likelihood.counts.sum() + _PER_INTEGRAL * likelihood.n_terms
            self.tolerance = max(self.tolerance, _NESTED_TOLERANCE if self.size > MOST_FOR_QUADRATURE else 0)
        if likelihood is not None and likelihood.hints.smooth is None and self.size >= MOST_FOR_QUADRATURE:
            self.tolerance = max(self.tolerance, _CALLED_TOLERANCE)
        self.most_points = int(np.clip(4e7 / (rows + 30 * len(space.base)), 2**12, 2**17))

    def _shear(self) -> None:
        """Solve for the focus along the regression of all the coordinates on it.

        A coefficient that moves alone soon takes every fitted mean to its limit, where an average turns back.
        """
        mode, space = self.modes[0], self.space
        tangent, places = self._spread(mode)[2] * space.tied_to(self.focus), np.arange(len(mode.u))
        place = int(np.argmax(np.abs(tangent) / norms(mode.laplace.root) * ~space.prior.is_spread[space.free]))
        limits, lead = space.prior.ranges[space.free[place]], mode.u[place]
        rates = tangent / tangent[place] * ~np.isin(places, [place, *space.bounded])
        shear = Shear(place, float(limits.bounded(lead)), rates / np.exp(limits.log_jacobian(lead)), limits)
        if not np.isfinite(shear.rates).all():
            return
        modes = []
        for each in self.modes:
            u, root = shear.moved(each.u, -1), each.laplace.root - np.outer(rates, each.laplace.root[place])
            modes.append(LocalMode(u, each.laplace._replace(centre=u, root=np.linalg.cholesky(root @ root.T))))
        self.space, self.modes = replace(space, shear=shear), modes
        self.dependents = [dependent_at(self.space, self.focus, place, modes[0].u, modes[0].laplace.root)]

    def _spread(self, mode: LocalMode) -> tuple[float, float, Array]:
        """Return the position at a mode, its standard deviation, and the coordinates' regression on it."""

        def position(u: Array) -> Array:
            return self.focus.position(self.space.theta(u))

        rates = jacobian(position, mode.u, mode.laplace.root.T)
        return float(position(mode.u[None])[0]), float(norms(rates)), mode.laplace.root @ rates / (rates @ rates)

    def _pieces(self, t: float, focus: Focus) -> list[tuple[Slice, list[LocalMode]]]:
        """Return the slices whose integrals add up to the density at t, each with its modes."""
        if not self.focus.limits[0] <= t <= self.focus.limits[1]:
            return []
        on_path = self._on_path(t)
        pieces: list[Slice] = [LevelSet(self.space, focus, each, t) for each in self._dependents_near(t, on_path)]
        if not pieces:
            base = self.space.base.copy()
            base[self.focus.uses] = self.focus.parameter_at(np.array(t))
            pieces = [Slice(replace(self.space.only(self._others), base=base))]
        with_modes = [(piece, found) for piece in pieces if (found := self._modes_at(piece, t, on_path))]
        for piece, found in with_modes:
            if isinstance(piece, LevelSet):
                piece.start_on_tangent(found[0].u, found[0].laplace.root)
        return with_modes

    def _is_far(self, t: float) -> bool:
        at, spread, _ = self.spreads[0]
        return abs(t - at) > spread * (12 if self.focus.flat_levels else 2.5)

    def _within_reach(self, t: Array) -> Array:
        """Very far out the profile crawls along curved levels. A slice lies on its level, so a nearer start will do."""
        at, spread, _ = self.spreads[0]
        return t if self.focus.flat_levels else t.clip(at - _PATH_REACH * spread, at + _PATH_REACH * spread)

    def _on_path(self, t: float) -> Array | None:
        """Return the profile's point at t, (1, k), where the posterior's modes may be no guide."""
        likelihood = self.space.likelihood
        # An average may turn back along the shear before it reaches t.
        may_mislead = self._is_far(t) or (self.space.shear is not None and not self.dependents[0].unique)
        if self.path is not None and likelihood is not None and (not likelihood.concave or may_mislead):
            with suppress(SearchError):
                return self.space.place(self.path(self._within_reach(np.array([t])))[0])[0][None]
        return None

    def _within_constraints(self, t: float) -> Array | None:
        """Return a point at t, (1, k), clear of any constraints, such as those on risks under an identity link."""
        likelihood = self.space.likelihood
        if likelihood is None or not len(likelihood.inequalities.limits):
            return None
        frame = np.eye(likelihood.basis.shape[1])
        theta = start_on_level(
            likelihood, self.focus, likelihood.neutral, t, frame, LinearConstraints(likelihood)
        ).theta
        return None if theta is None else self.space.place(theta)[0][None]

    def _dependents_near(self, t: float, u: Array | None) -> list[Dependent]:
        """Far out, one coordinate may carry the focus. Solving for another would leave a thin, curved ridge."""
        is_plain = len(self.dependents) == 1 and self.space.shear is None and not isinstance(self.focus, LinearFocus)
        if u is None or not (is_plain and self._is_far(t) and np.isfinite(u).all()):
            return self.dependents
        return [steeper_dependent(self.space, self.focus, self.dependents[0], u[0], norms(self.modes[0].laplace.root))]

    def _modes_at(self, piece: Slice, t: float, on_path: Array | None) -> list[LocalMode]:
        groups = [
            mode.u + np.outer([0, 0.1, 0.5, 1], np.nan_to_num((t - at) * tangent))
            for mode, (at, _, tangent) in zip(self.modes, self.spreads, strict=True)
        ]
        if on_path is not None and (likelihood := self.space.likelihood) is not None:
            groups = [np.r_[groups[0], on_path], *groups[1:]] if likelihood.concave else [*groups, on_path]
        if self._branch_starts and len(branches := self._branch_starts.starts(t)) > 1:
            nearest, *others = (self.space.place(theta)[0][None] for theta in branches)
            # Cubature on one branch also covers any other that is within a few standard deviations.
            from_nearest = self.modes[0].laplace._replace(centre=nearest[0])
            if apart := [each for each in others if from_nearest.squared_distances(each)[0] > 16]:
                groups += [nearest, *apart]
        steps = self._steps[self._others]
        found = local_modes(piece, [group[:, self._others] for group in groups], steps)
        if not found and (inside := self._within_constraints(t)) is not None:
            found = local_modes(piece, [inside[:, self._others]], steps)
        if found or not self.size:
            return found
        mode = self.modes[0]
        scatter = stats.norm.ppf(np.random.default_rng(0).random((128, len(mode.u)))) * norms(mode.laplace.root)
        # A small level set, such as a² + b² = 0.01, is usually near 0, so some starts shrink towards it.
        shrunk = (mode.u + scatter[0]) * np.geomspace(0.3, 1e-12, 24)[:, None] ** self.space.tied_to(self.focus)
        starts = np.r_[mode.u + scatter * np.geomspace(1, 200, 128)[:, None], shrunk]
        return local_modes(piece, [starts[:, self._others]], steps)

    def laplace(self, t: float) -> float:
        pieces = self._pieces(t, self.focus)
        masses = np.array([self._laplace(*each) for each in pieces])
        return float(np.logaddexp.reduce(masses) + self._prior_parts(t, pieces, masses)[0])

    def _prior_parts(self, t: float, pieces: list[tuple[Slice, list[LocalMode]]], masses: Array) -> Array:
        """Return the mean over the slices' modes of their `untempered_parts`."""
        if self.space.variance_ratio == 1 or not (pieces and self.dependents):
            return np.zeros(2)
        modes = self.space.theta(np.array([found[0].u for _, found in pieces]))
        parts = np.array([untempered_parts(self.space, self.focus, t, theta, self._root) for theta in modes])
        return special.softmax(masses) @ parts

    def _laplace(self, piece: Slice, found: list[LocalMode]) -> float:
        log_jacobian = piece.log_derivative(found[0].u[None])[0] if isinstance(piece, LevelSet) else 0.0
        return found[0].laplace.log_mass - (log_jacobian if np.isfinite(log_jacobian) else 0)

    def _misplacement(self, t: float, pieces: list[tuple[Slice, list[LocalMode]]]) -> float:
        """Return how far, in standard deviations, a subsample of the rows has moved the level about its modes."""
        moves = scattered(_CHECKED_POINTS, self.size)
        points = [
            piece.follow(mode.laplace.centre + moves @ mode.laplace.root.T, mode.u)
            for piece, found in pieces
            for mode in found
        ]
        theta = self.space.theta(np.concatenate([*points, [found[0].u for _, found in pieces]]))
        theta = theta[np.isfinite(theta).all(axis=1)]
        rates = norms(self.focus.level(theta, np.full(len(theta), t)).gradient @ self._root)
        return float(np.mean(np.abs(self._exact_focus.residual(theta, t)) / rates))

    def along(self, t: Array) -> Iterator[Array]:
        if self.path is not None and self.space.likelihood is not None and not self.space.likelihood.concave:
            with suppress(SearchError):
                self.path(self._within_reach(t))  # the profile solves them more quickly together, and remembers them
        return map(self, t.tolist())

    def __call__(self, t: float, exactly: bool = False) -> Array:
        focus = self._exact_focus if exactly else self.focus
        pieces = self._pieces(t, focus)
        if not pieces:
            return np.array([-np.inf, 0, 0, -np.inf, 0])
        masses = np.array([self._laplace(*each) for each in pieces])
        laplace = float(np.logaddexp.reduce(masses))
        added, prior = self._prior_parts(t, pieces, masses)
        depth = max(self.depth(t, laplace + added), 0)
        # The errors are divided by the variance ratio too.
        ratio = max(self.space.variance_ratio, 1)
        tolerance = self.tolerance * (ratio + depth / 2 + max(depth - 12, 0) ** 1.5 / 10)
        if focus is not self._exact_focus and not self._misplacement(t, pieces) * np.sqrt(1 + 2 * depth) < tolerance:
            return self(t, exactly=True)
        most_points = self.most_points // (1 if depth < 6 else 6 if depth < 20 else 32)
        parts = [
            integrate(
                piece.log_integrand,
                [with_measured_widths(piece, each) for each in found],
                tolerance * min(slack, 30),
                most_points,
                int(np.isin(piece.kept, piece.space.bounded).sum()),
            )
            for (piece, found), slack in zip(pieces, np.exp(laplace - masses), strict=True)
            if slack < _NEGLIGIBLE_RATIO
        ]
        value, error = sum_integrals(parts)
        if depth > _DEEP and not (np.isfinite(value) and error < 1):
            value, error = laplace, 1.0  # this deep, a rough value changes no result
        names = [self.space.prior.names[slot] for slot in self.space.free if self.space.prior.doubtful[slot]]
        if error == np.inf and names and not has_light_tails(self.space.likelihood):
            raise improper(names)
        if not error < ratio * _WORST_ERROR + depth / 20:
            raise SearchError(
                f"The integral over {self.size} other parameters at {self.focus.label} = "
                f"{self.focus.axis.value(t):.6g} did not settle (error {error:.2g}). Give the parameters with "
                "little data firmer priors, or run a sampler and pass its draws=."
            )
        return np.array([value + added, error, tolerance, laplace + added, prior])
