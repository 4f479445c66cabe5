"""The profile likelihood: at each position t of the focus, the maximum of l(θ) over all θ with the focus at t.

The maxima are followed by continuation from the estimate, and an interval's ends by Newton's method, much as in Venzon
and Moolgavkar (1988). If the likelihood may have several modes, or a level set several pieces, other branches are
looked for at a few distances, and the profile is the highest branch at each t.
"""

import copy
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from unitlik.errors import SearchError
from unitlik.focus.base import Focus, LinearFocus
from unitlik.inference.curve import Curve
from unitlik.inference.direct_ends import direct_ends
from unitlik.inference.intervals import level_set
from unitlik.inference.signed_root import signed_root_ends
from unitlik.inference.solver.continuation import SHORT_OF_LIMIT, Continuation, start_on_level
from unitlik.inference.solver.envelope import highest
from unitlik.inference.solver.geometry import in_frame, norms
from unitlik.inference.solver.modes import (
    BranchFinder,
    LevelSearch,
    climb_from,
    find_modes,
    modes_of,
    modes_on_levels,
    sampled,
    starts_towards,
    steeper_starts,
)
from unitlik.inference.solver.multistart import IRRELEVANT_DROP
from unitlik.inference.solver.trust_region import Maximum, TrustRegion
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import eliminated_levels
from unitlik.numerics.arrays import Array, quiet, scattered
from unitlik.numerics.chebyshev import Panel, approximate
from unitlik.numerics.tolerances import TIE

# Where, in steps from the anchor, to look for a higher branch than the one being followed.
_CHECKPOINTS = (1.0, 2.0, 3.5, 6.0, 12.0, 30.0, 100.0)
_MAX_BRANCHES = 6
# Under separation, the close search is given up beyond so many branches.
_MOST_CLOSE_BRANCHES = 40
# Checkpoints within so many steps are near the interval.
_NEAR = 4
# One further out that is this far below the peak is beyond every interval and picture.
_REMOTE_DROP = 10
ROUNDING = 1e-9
"""The error in an estimate, in standard errors."""
# The drops at which a profile with several branches is checked for jumps: a 95% interval's, and a picture's.
_CHECKED_DROPS = (1.920729410347062, 4.5)
_REMEMBERED_POINTS = 5000
# Moves off a point at which the focus may be undefined: in standard errors from a pole, and in natural lengths
# from the neutral point.
_OFF_POLE, _OFF_NEUTRAL = 1e-4, 1e-3
# Distances along the axis, in steps, that count as 0 and as infinite. Modes beyond `_DISTANT` are not followed.
_AT_ZERO, _INFINITE, _DISTANT = 1e-6, 1e6, 1e3
# The error of an interpolated path, in standard errors.
_PATH_ERROR = 1e-7
# Below this share of the estimate, a standard error is too small for Newton's method on the interval's ends.
_SMALLEST_ERROR = 1e-9
# A bound does not hold the focus if it leaves this share of the focus's standard error.
_FREE = 0.5
# A standard error of so many natural lengths comes from separation, or from data that all but have it.
_HUGE_ERROR = 100
# With one of so many in some direction, the likelihood allows fitted chances that are all but steps. In a few dozen
# rows it takes fewer, since a row's predictor has a standard error of about that length over √n.
_NEARLY_SEPARATED, _UNCERTAIN_PREDICTOR = 5, 0.5
# The factors by which such a fit's coefficients are shrunk, in turn.
_SHRINKINGS = np.geomspace(1, 1e-3, 40)
# With a standard error of about one step, an average is not on its way to a limit.
_USUAL_ERRORS = 0.1, 10


class Profile(Curve):
    """The likelihood maximised over everything but the focus.

    Pass `modes` if they were found from starts that the likelihood does not know. Positions in `probes` are
    checked for a higher peak than those that the search finds by itself. `restarts` replace the likelihood's own.

    On one branch, each solved point is a start for the next. Among several, the start decides which branch is
    reached, so they are explored once and every call works on a copy of that state. Results then do not depend
    on the order of the calls.
    """

    method = "profile"
    _branches: list[Continuation]

    @quiet
    def __init__(
        self,
        likelihood: Likelihood,
        focus: Focus,
        modes: Sequence[Maximum] | None = None,
        probes: Array | None = None,
        restarts: Array | None = None,
    ) -> None:
        self.likelihood, self.focus = likelihood, focus
        self._own_starts, self._restarts = restarts is None, likelihood.starts() if restarts is None else restarts
        if modes is None:
            is_usual = restarts is None or likelihood.concave
            modes = modes_of(likelihood) if is_usual else find_modes(likelihood, self._restarts, own_starts=False)
        for _ in range(10):
            self._start_from(modes)
            higher = self._higher_point(probes)
            if higher is None:
                # Where branches lie close together, a long step may land on a lower one.
                self._several_branches = len(self._branches) > 1 or self._has_close_branches
                return
            modes = self._modes_with(higher)
        raise SearchError("The likelihood keeps rising and may be unbounded. Bound its parameters.")

    @property
    def has_one_ridge(self) -> bool:
        """Whether the search so far has found a single branch."""
        return len(self._branches) == 1

    @property
    def _may_have_other_modes(self) -> bool:
        return len(self._restarts) > 0 and self.top <= self.likelihood.hints.unimodal_above

    @property
    def _has_close_branches(self) -> bool:
        """Whether enough parameters are infinite for an average to have a branch for each row that can give way."""
        size, infinite = self.mode.flat.shape
        enough = infinite > 0 if self.focus.saturates else 2 * infinite > size
        # A perfect fit with covariates has them however many rows there are.
        is_curved = self.focus.predicts and not self.focus.flat_levels
        may_branch = self.focus.has_branches or (is_curved and self.mode.fits_perfectly and size > 2)
        return may_branch and enough and not eliminated_levels(self.likelihood)

    @property
    def _may_have_close_branches(self) -> bool:
        """Whether it has them, or is so near to separation that the ends of its intervals must be checked for them."""
        widest = min(_NEARLY_SEPARATED, _UNCERTAIN_PREDICTOR * np.sqrt(self.likelihood.n_terms))
        is_near = self.focus.averages_chances and norms(self.mode.finite_spread.T).max(initial=0) > widest
        may_branch = self.focus.has_branches and not eliminated_levels(self.likelihood)
        return (is_near and may_branch) or self._has_close_branches

    def _start_from(self, modes: Sequence[Maximum]) -> None:
        """Set the estimate, and the point from which the main branch is followed."""
        likelihood, focus = self.likelihood, self.focus
        self.modes, self.mode = modes, modes[0]
        self.peak_theta, self.top = self.mode.theta, self.mode.loglik
        self._check_bounds(self.mode)
        self.peak = self.anchor = float(focus.position(self.mode.theta[None])[0])
        self.is_flat = False
        self._panels: list[Panel] = []
        self._explored = {-1: 0, 1: 0}
        self._finder: BranchFinder | None = None
        self._several_branches = False
        self._explorations: dict[tuple[int, int], Profile] = {}
        self._searched: list[float] = []
        self._missed: dict[float, Maximum] = {}  # higher peaks, by where their ridges were found; copies share it
        self._remembered: dict[bytes, list[Maximum | None]] = {}
        gradient = focus.gradient(self.mode.theta[None])[0] @ likelihood.basis
        self.standard_error, natural_error = float(norms(gradient @ self.mode.spread)), float(norms(gradient))
        self.step = natural_error if self.mode.on_boundary else self.standard_error
        self.is_regular = not self.mode.on_boundary
        self.is_nearly_infinite = not self.standard_error < _HUGE_ERROR * natural_error
        if (
            self.is_regular
            and not self.mode.flat.size
            and not focus.may_branch
            and focus.limits[0] < 0 < focus.limits[1]
        ):
            # The sign of an estimate that is 0 but for rounding would depend on the order of the rows.
            self.peak = self.anchor = 0.0 if abs(self.peak) < ROUNDING * self.standard_error else self.peak
        origin = replace(self.mode, t=self.peak, slope=0.0)
        self._branches = []
        if self.mode.flat.size:
            focus.check_limit(self.mode.theta, likelihood.basis @ self.mode.spread, likelihood.basis)
        if self.mode.flat.size and (self.is_nearly_infinite or not focus.flat_levels):
            self._approach_from_neutral(origin)
        elif not (focus.may_branch and (self._approach_saturation() or self._approach_pole())):
            if np.isnan(self.peak):
                raise ValueError(f"The focus {focus.label!r} is not defined at the estimates. Choose another.")
            if not 0 < self.step < np.inf:
                self.step, self.is_regular = self._spread_around(self.mode.theta), False
            self._branches.append(Continuation(likelihood, focus, origin, self.step))
        others = [replace(mode, t=float(focus.position(mode.theta[None])[0])) for mode in modes[1:]]
        others = [mode for mode in others if abs(mode.t - self.anchor) < _DISTANT * self.step]
        self._branches += [Continuation(likelihood, focus, mode, self.step) for mode in others]
        self.other_peaks = tuple(mode.t for mode in others)

    def _check_bounds(self, mode: Maximum) -> None:
        if mode.on_boundary:
            for parameter, value in zip(self.likelihood.parameters, mode.theta, strict=True):
                parameter.check_estimate(value)

    def _approach_pole(self) -> bool:
        """If a pole of the focus is all but at the mode, follow the branch from a standard error away from it."""
        likelihood, focus, theta = self.likelihood, self.focus, self.mode.theta
        spread = likelihood.basis @ self.mode.spread
        if not spread.size:
            return False
        steepest = focus.gradient(theta + _OFF_POLE * scattered(1, spread.shape[1]) @ spread.T)[0] @ spread
        beside = theta + np.outer([1, -1], spread @ steepest / norms(steepest))
        positions, errors = focus.position(beside), norms(focus.gradient(beside) @ spread)
        if not (errors.min() > 0 and max(norms(steepest), np.nan_to_num(self.standard_error)) > 100 * errors.max()):
            return False
        nearer = int(np.argmax(np.sign(self.peak - positions.mean()) * positions))
        self.anchor, self.step = float(positions[nearer]), float(errors[nearer])
        distance = (self.peak - self.anchor) / self.step
        if not abs(distance) > 8:
            self.peak = self.anchor = self.anchor if np.isnan(distance) else self.peak
        elif abs(distance) > _INFINITE:
            self.peak = float(np.sign(distance) * np.inf)
        start = start_on_level(likelihood, focus, beside[nearer], self.anchor, self.mode.frame, None)[0]
        origin = TrustRegion(likelihood, theta if start is None else start, focus, self.anchor).run()
        self._branches, self.is_regular = [Continuation(likelihood, focus, origin, self.step)], False
        return True

    def _approach_saturation(self) -> bool:
        """If chances are so near 0 or 1 that the focus has no gradient to speak of, follow it from a gentler fit."""
        likelihood, focus = self.likelihood, self.focus
        if not self._may_have_close_branches:
            return False
        gentler = likelihood.neutral + np.outer(_SHRINKINGS, self.mode.theta - likelihood.neutral)
        t = focus.position(gentler)
        # If the gentlest fit within the interval is very many standard errors away, the standard error is no guide.
        last = np.flatnonzero(likelihood.loglik(gentler) > self.top - _CHECKED_DROPS[0])[-1]
        if not abs(t[last] - self.peak) >= _HUGE_ERROR * self.standard_error:
            return False
        chosen = max(last, np.argmax(np.abs(t - self.peak) > _AT_ZERO))  # further, if that fit is saturated too
        self.peak, self.anchor = float(np.clip(self.peak, *focus.limits)), float(t[chosen])
        self.step, self.is_regular = abs(self.anchor - self.peak), False
        origin = TrustRegion(likelihood, gentler[chosen], focus, self.anchor).run()
        self._branches = [Continuation(likelihood, focus, origin, self.step)]
        return True

    def _spread_around(self, theta: Array) -> float:
        """Return a step for a focus whose gradient gives none: its largest change along the basis."""
        moves = self.likelihood.basis.T
        change = np.abs(self.focus.position(np.r_[theta + moves, theta - moves]) - self.focus.position(theta[None]))
        step = change[np.isfinite(change)].max(initial=0)
        if not step > 0:
            raise ValueError(f"The focus {self.focus.label!r} does not vary near the estimates. Choose another.")
        return float(step)

    def _approach_from_neutral(self, limit: Maximum) -> None:
        """Where the maximum is at infinity, follow the branch from a moderate point and see where it leads."""
        likelihood, focus, theta = self.likelihood, self.focus, self.likelihood.neutral
        if not np.isfinite(focus.position(theta[None])[0]):
            theta = theta + (limit.theta - theta) * _OFF_NEUTRAL + _OFF_NEUTRAL * likelihood.basis.sum(axis=1)
        self.anchor = float(focus.position(theta[None])[0])
        self.step = float(norms(focus.gradient(theta[None])[0] @ likelihood.basis))
        if not 0 < self.step < np.inf:
            self.step = self._spread_around(theta)
        branch = Continuation(likelihood, focus, TrustRegion(likelihood, theta, focus, self.anchor).run(), self.step)
        self._branches, self.is_regular = [branch], False
        # With curved levels, the branch from the neutral point may go on below the one that leads to the maximum.
        branch.may_jump |= not focus.flat_levels

        # An average reaches a limit only at infinity, where it has no gradient, so searches stop short of it.
        within = np.add(focus.limits, np.array([1, -1]) * SHORT_OF_LIMIT * self.step * focus.has_branches)

        def stays_at_top(side: float) -> bool:
            if abs(self.peak - focus.limits[side > 0]) < _AT_ZERO * self.step:
                return True
            if has_usual_error and not on_plateau and not self._has_close_branches:
                return False
            # A concave profile that is at its top already need not be followed to wherever the search stopped.
            is_level_to_peak = on_plateau and likelihood.concave and focus.flat_levels
            past = 0.0 if is_level_to_peak else np.nan_to_num(abs(self.peak - self.anchor), posinf=0)
            # A curve that falls just beyond a finite estimate need not be followed to where searches are hard.
            beyond = past + self.step * np.array([1, 4] if past else [])
            for far in self.anchor + side * np.r_[beyond, 2 * past + 100 * self.step]:
                point = branch.solve(np.clip([far], *within))[0]
                if point is None or not point.loglik > self.top - TIE:
                    return False
            return True

        on_plateau = branch.origin.loglik > self.top - TIE
        has_usual_error = _USUAL_ERRORS[0] < self.standard_error / self.step < _USUAL_ERRORS[1]
        sides = [side for side in (-1, 1) if on_plateau or side == np.sign(self.peak - self.anchor)]
        sides = [side for side in sides if stays_at_top(side)]
        if len(sides) == 2:
            # Every value is a maximum. The one nearest to 0 stands for them all.
            point = branch.solve(np.clip([0.0], *focus.limits))[0] or branch.origin
            self.is_flat, self.peak, self.peak_theta = True, point.t, point.theta
        elif sides:
            self.peak = focus.limits[sides[0] > 0]
        elif 1 / _DISTANT < self.standard_error / self.step < _INFINITE and not on_plateau:
            self.anchor, self.step, self.is_regular = self.peak, self.standard_error, not limit.on_boundary
            self._branches = [Continuation(likelihood, focus, limit, self.step)]
            self._branches[0].may_jump |= focus.has_branches
            if not (focus.has_branches or len(self._restarts)):
                # The one ridge passes here, at no effect, which takes dozens of steps to reach from infinity.
                self._branches[0].known[branch.origin.t] = branch.origin

    def _higher_point(self, probes: Array | None) -> Maximum | None:
        """Return a point on the profile that beats the mode, if a few trial positions show one."""
        if self.likelihood.concave:
            return None
        t = self.anchor + self.step * np.array([-3.5, -2, -1, 1, 2, 3.5] if self._may_have_other_modes else [])
        points = self._envelope(t if probes is None else np.r_[t, probes], precise=True)
        best = max([self.mode, *self._missed.values(), *filter(None, points)], key=lambda point: point.loglik)
        return best if best.loglik > self.top + 10 * TIE else None

    def _modes_with(self, higher: Maximum) -> list[Maximum]:
        """Return the modes, searched for again with a start at a point that beats them all."""
        modes = find_modes(self.likelihood, [higher.theta, *(mode.theta for mode in self.modes)])
        if modes[0].loglik < higher.loglik - TIE:
            # The solver cannot resolve so narrow a spike, so the point itself is taken as the mode.
            modes.insert(0, replace(higher, spread=higher.frame))
        return modes

    def _explore(self, checkpoints: tuple[int, int]) -> None:
        """Look for higher branches at the first so many `_CHECKPOINTS` on each side."""
        if self.focus.has_branches and self._finder is None:
            centre = self._branches[0].origin
            theta, basis = centre.theta, self.likelihood.basis @ centre.frame
            if centre.flat.size:  # its rays would end so far out that rounding decides the focus
                theta, basis = self.likelihood.neutral, self.likelihood.basis
            self._finder = BranchFinder(self.focus, theta, basis)
        positions = self._at_likely_starts() if any(checkpoints) and not any(self._explored.values()) else []
        for side, wanted in zip((-1, 1), checkpoints, strict=True):
            positions += [self.anchor + side * each * self.step for each in _CHECKPOINTS[self._explored[side] : wanted]]
            self._explored[side] = max(self._explored[side], wanted)
        if positions := [t for t in positions if self.focus.limits[0] <= t <= self.focus.limits[1]]:
            self._look_for_branches(positions)

    def _at_likely_starts(self) -> list[float]:
        """Return the positions of the best starts that are high enough to be drawn. A short ridge may pass there."""
        if not self._may_have_other_modes:
            return []
        t, heights = self.focus.position(self._restarts), self.likelihood.loglik(self._restarts)
        distances = np.abs(t - self.anchor) / self.step
        likely = np.flatnonzero((heights > self.top - _CHECKED_DROPS[-1]) & (distances > 0.3) & (distances < _NEAR))
        return list(dict.fromkeys(t[likely[np.argsort(-heights[likely])[:2]]].tolist()))

    def _checkpoints_to(self, t: Array) -> tuple[int, int]:
        """Return how many checkpoints, below the anchor and above it, these positions need or have had."""
        counts = []
        for side in (-1, 1):
            furthest = np.max(side * (t[np.isfinite(t)] - self.anchor) / self.step, initial=0)
            wanted = (
                min(int(np.searchsorted(_CHECKPOINTS, furthest * 0.9)) + 1, len(_CHECKPOINTS)) if furthest > 0 else 0
            )
            counts.append(max(wanted, self._explored[side]))
        return counts[0], counts[1]

    def _working_copy(self) -> "Profile":
        """Return a profile that knows what this one does, and keeps to itself whatever it goes on to solve."""
        duplicate = copy.copy(self)
        duplicate._branches, duplicate._explored = [branch.copy() for branch in self._branches], dict(self._explored)
        duplicate._several_branches, duplicate._panels = False, []
        return duplicate

    def _exploration(self, t: Array) -> "Profile":
        """Return a profile whose branches have been explored as far out as these positions. Work on a copy of it."""
        if not self._explorations:
            self._explorations[0, 0] = first = self._working_copy()
            for drop in _CHECKED_DROPS:
                with suppress(SearchError):  # a call that needs those positions meets the failure itself
                    level_set(first, drop)
        first = self._explorations[0, 0]
        checkpoints = first._checkpoints_to(t)
        if checkpoints not in self._explorations:
            further = first._working_copy()
            if self.focus.has_branches or len(self._restarts):
                further._explore(checkpoints)
            self._explorations[checkpoints] = further
        return self._explorations[checkpoints]

    def _look_for_branches(self, positions: list[float]) -> None:
        """Maximise at some positions from other starts, and follow any branch that is higher or nearly as high."""
        if len(self._restarts) or self.likelihood.hints.cheap_hessian:
            self._best(np.array(positions), precise=True)  # together, which is quicker than each in its turn
        levels = list(filter(None, map(self._level_search, positions)))
        if len(self._branches) == 1 and self.is_regular and not (self.mode.flat.size or self.focus.has_branches):
            levels = [self._thinned(each, turn, positions) for turn, each in enumerate(levels)]
        count = len(self._branches)
        for level, maxima in zip(levels, modes_on_levels(self.likelihood, self.focus, levels), strict=True):
            t, known = level.t, level.known
            if len(self._branches) > count and (newer := self._best(np.array([t]), precise=True)[0]) is not known:
                # A branch that was found at an earlier position is the highest known here.
                assert newer is not None
                others = [each for each in maxima if abs(each.loglik - newer.loglik) > TIE]
                known, maxima = newer, sorted([newer, *others], key=lambda point: -point.loglik)
            if maxima == [known]:
                continue
            # Close branches may cross between checkpoints, so near the interval each is followed from here.
            close = len(self._branches) < _MAX_BRANCHES and abs(t - self.anchor) < _NEAR * self.step
            rivals = [point for point in maxima[:3] if close and point.loglik > maxima[0].loglik - 1]
            for point in rivals if len(rivals) > 1 else [point for point in maxima[:1] if point is not known]:
                self._branches.append(Continuation(self.likelihood, self.focus, point, self.step))
        if (new := [branch.origin for branch in self._branches[count:]]) and self._may_have_other_modes:
            # A ridge may lead to a peak that lies between the positions at which it is solved.
            best = climb_from(self.likelihood, [point.theta for point in new], self.modes)[0]
            if best.loglik > self.top + 10 * TIE:
                self._missed[max((point.t for point in new), key=lambda t: abs(t - self.anchor))] = best

    def _refuse_missed_peak(self) -> None:
        for t, peak in self._missed.items():
            self._check_bounds(peak)
            raise SearchError(
                f"A ridge of the likelihood through {self.focus.label} = {self.focus.axis.value(t):.8g} leads above "
                "the peak that was found. Include that value in grid= to take the estimate from that ridge."
            )

    def _thinned(self, level: LevelSearch, turn: int, positions: list[float]) -> LevelSearch:
        """Hold some starts back. A branch that rises above a lone maximum's shows best furthest out, so not there."""
        if level.t in (min(positions), max(positions)) and not level.is_remote:
            return level
        starts, first = np.array(level.starts), sampled(self.likelihood, len(level.starts), turn)
        return level._replace(starts=list(starts[first]), spare=list(starts[~first]))

    def _level_search(self, t: float) -> LevelSearch | None:
        """Return the starts from which to look for other branches at one position, if there may be any."""
        on_pieces = self._finder.starts(t) if self._finder else []
        if self._finder and self.mode.flat.size:
            # Rays from a mode at infinity miss the branches on which every parameter is finite.
            on_pieces.append(self.likelihood.neutral)
        may_steepen = self._finder and self.focus.saturates and not eliminated_levels(self.likelihood)
        if (
            len(on_pieces) < 2
            and not may_steepen
            and not len(self._restarts)
            and self.is_regular
            and not self.likelihood.hints.cheap_hessian
        ):
            return None  # the level set shows one piece, and that is being followed
        known = self._best(np.array([t]), precise=True)[0]
        best = -np.inf if known is None else known.loglik
        is_remote = known is not None and best < self.top - _REMOTE_DROP and abs(t - self.anchor) > _NEAR * self.step
        is_irrelevant = is_remote and best < self.top - IRRELEVANT_DROP
        restarts: Iterable[Array] = ()
        if len(self._restarts) and not (best > self.likelihood.hints.unimodal_above or is_irrelevant):
            restarts = self.likelihood.rivals(known.theta) if known and self._own_starts else self._restarts
        if may_steepen and best > self.top - _REMOTE_DROP:
            on_pieces += list(steeper_starts(self.likelihood, self.mode))
        return LevelSearch(t, [*restarts, *on_pieces], known, is_remote=is_remote)

    @quiet
    def repair_jump(self, high: float, low: float) -> bool:
        # A product can have a true jump at 0, which it nears as one factor runs to infinity. So can a risk difference.
        width = np.ptp(self.focus.limits)
        unit = width if self.focus.averages_chances and np.isfinite(width) else self.step
        if not self.likelihood.hints.smooth or abs(high) < _AT_ZERO * unit:
            return False
        if self._several_branches:
            # The exploration missed a branch, so the results kept from it are void.
            self._remembered.clear()
            self._explorations = {(0, 0): self._exploration(np.array([high, low]))}
            return self._explorations[0, 0].repair_jump(high, low)
        above, below = self._best(np.array([high, low]), precise=True)
        above = replace(self.mode, t=high) if high == self.peak else above
        if above and below:
            if abs(above.loglik - below.loglik) < TIE:
                return True  # the branch has mended the jump itself, since the caller saw it
            self._branches.append(Continuation(self.likelihood, self.focus, above, self.step))
            if self._best(np.array([low]), precise=True)[0] is below:
                del self._branches[-1]
            elif len(self._branches) <= (_MOST_CLOSE_BRANCHES if self._may_have_close_branches else 3 * _MAX_BRANCHES):
                return True
        if not self._may_have_close_branches or len(self._branches) > _MOST_CLOSE_BRANCHES:
            raise SearchError(
                f"The profile breaks off at {self.focus.label} = {self.focus.axis.value(high):.6g}, where a ridge of "
                "the likelihood was lost. Check that the focus is smooth, or simplify the model."
            )
        return False  # an average truly jumps where separation lets no more rows change sides for nothing

    @quiet
    def search_closely(self, t: Array) -> bool:
        if not self._may_have_close_branches:
            return False
        t = t[(self.focus.limits[0] < t) & (t < self.focus.limits[1]) & (t != self.peak)]
        t = t[np.abs(t[:, None] - self._searched).min(axis=1, initial=np.inf) > _AT_ZERO * self.step]
        if not len(t):
            return False
        own = self._exploration(t)._working_copy() if self._several_branches else self
        starts, known = list(starts_towards(self.likelihood, self.mode)), own._best(t, precise=True)
        starts += list(steeper_starts(self.likelihood, self.mode)) if self.focus.saturates else []
        levels = [LevelSearch(at, starts, point, is_remote=True) for at, point in zip(t.tolist(), known, strict=True)]
        count = len(own._branches)
        for level, maxima in zip(levels, modes_on_levels(self.likelihood, self.focus, levels), strict=True):
            if maxima and (level.known is None or maxima[0].loglik > level.known.loglik + 10 * TIE):
                own._branches.append(Continuation(self.likelihood, self.focus, maxima[0], self.step))
            else:
                self._searched.append(level.t)
        if len(own._branches) == count:
            return False
        if len(own._branches) > _MOST_CLOSE_BRANCHES:
            raise SearchError(
                f"The profile of {self.focus.label} has too many ridges to follow, since some estimates are infinite. "
                "Simplify the model."
            )
        if own is not self:
            self._remembered.clear()
            self._explorations = {(0, 0): own}
        return True

    def _best(self, t: Array, precise: bool) -> list[Maximum | None]:
        """Return the highest of the known branches at each position."""
        return highest(self._branches, t, precise, self.top - TIE if self.likelihood.concave else np.inf)

    def _envelope(self, t: Array, precise: bool) -> list[Maximum | None]:
        """Return the same, after looking for other branches if there may be any."""
        if self._several_branches and len(t):
            return self._solve_on_copy(t)
        # With branches the checkpoints come first, since one long step to a position may land on a lower branch.
        if not self.focus.has_branches:
            points = self._best(t, precise)
            lowest = min((-np.inf if point is None else point.loglik for point in points), default=np.inf)
            if not len(self._restarts) or lowest > self.likelihood.hints.unimodal_above:
                return points
        self._explore(self._checkpoints_to(t))
        return self._best(t, precise)

    def _solve_on_copy(self, t: Array) -> list[Maximum | None]:
        if (key := t.tobytes()) not in self._remembered:
            if len(self._remembered) * len(t) > _REMEMBERED_POINTS:
                self._remembered.clear()
            self._remembered[key] = self._exploration(t)._working_copy()._best(t, precise=True)
        return self._remembered[key]

    def _states(self, t: Array, precise: bool = True) -> Array:
        """Return each position's parameters, with the pooled curve as a last column."""
        states = np.full((len(t), len(self.peak_theta) + 1), np.nan)
        states[:, -1] = np.where(self.is_flat & np.isinf(t), 0, -np.inf)
        states[t == self.peak] = [*self.peak_theta, 0]
        rest = np.isfinite(t) & (t != self.peak)
        for panel in self._panels:
            inside = rest & panel.covers(t)
            states[inside], rest = panel(t[inside]), rest & ~inside
        for place, point in zip(np.flatnonzero(rest), self._envelope(t[rest], precise), strict=True):
            if point is not None:
                states[place, :-1], states[place, -1] = point.theta, point.loglik - self.top
        self._refuse_missed_peak()
        solved = np.isfinite(t) & (t != self.peak) & ~np.isnan(states[:, 0])
        if not self.likelihood.covariances:  # the least change in one entry can make a singular matrix invalid
            states[solved, :-1] = self.focus.snap(states[solved, :-1], t[solved])
        return states

    def in_standard_errors(self, states: Array) -> Array:
        """Return states, (B, p + 1), with their parameters as moves from the estimate that whiten the curvature."""
        moves = np.nan_to_num(states[:, :-1] - self.peak_theta)
        return np.c_[in_frame(self.likelihood, self.mode.frame, moves), states[:, -1]]

    def _interpolate(self, t: Array) -> None:
        """Where solving is costly and many positions are wanted, solve at a few and interpolate the path."""
        t = t[np.isfinite(t) & ~np.any([panel.covers(t) for panel in self._panels], axis=0)]
        smooth = self.is_regular and self.likelihood.hints.smooth is not False
        if (
            len(t) <= 17
            or self._several_branches
            or self.likelihood.hints.cheap_hessian
            or not smooth
            or np.ptp(t) == 0
        ):
            return

        def whitened(nodes: Array) -> Array:
            return self.in_standard_errors(self._states(nodes))

        sizes = (9, 17, 33) if len(t) > 50 else (9, 17)
        for panel in approximate(whitened, t.min(), t.max(), _PATH_ERROR, splits=0, sizes=sizes):
            if panel.resolved and len(self._branches) == 1:
                self._panels.append(replace(panel, values=self._states(panel.nodes)))

    @quiet
    def path(self, t: Array) -> Array:
        self._interpolate(t)
        return self._states(t)[:, :-1]

    @quiet
    def pooled(self, t: Array) -> Array:
        self._interpolate(t)
        return self._states(t, precise=False)[:, -1]

    @quiet
    def quick_ends(self, drop: float) -> tuple[float, float] | None:
        # Where only other parameters are on a bound, the focus still has a standard error.
        is_free = self.mode.on_boundary and not self.mode.flat.size and self.standard_error > _FREE * self.step
        is_free &= self.focus.flat_levels or self.focus.predicts
        if not (self.is_regular or (is_free and self.peak == self.anchor)):
            return None
        if self.other_peaks or not self.step > _SMALLEST_ERROR * abs(self.peak):
            return None

        def solve(_: Array, away: Array) -> Array:
            points = self._envelope(self.peak + away, precise=False)
            return np.transpose([(np.nan,) * 2 if at is None else (self.top - at.loglik, at.slope) for at in points])

        targets = np.sqrt(2 * drop) * np.array([-1.0, 1.0])
        away, error = np.full(2, np.nan), self.step if self.is_regular else self.standard_error
        if self.is_regular and isinstance(self.focus, LinearFocus):
            away = direct_ends(self.likelihood, self.mode, np.tile(self.focus.weights, (2, 1)), targets)
        if np.isnan(away).any():
            away = signed_root_ends(solve, targets, np.full(2, error), self.likelihood, self.mode.on_boundary)
        self._refuse_missed_peak()
        lower, upper = self.peak + away
        return None if np.isnan(lower + upper) else (lower, upper)
