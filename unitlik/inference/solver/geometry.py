"""Keeping parameters within their linear constraints, and on a level of the focus. Nothing here reads the data.

The constraints that bind and the shortest move back inside them both come from non-negative least squares (Lawson and
Hanson 1974). A point reaches levels g(θ) = 0, with gradients A, by damped Gauss-Newton steps, -A'(AA')⁻¹g.
"""

from collections.abc import Sequence

import numpy as np
from scipy import optimize

from unitlik.focus.base import Focus, Level
from unitlik.likelihood.base import Likelihood, coordinates
from unitlik.numerics.arrays import Array
from unitlik.numerics.batched_newton import newton_step
from unitlik.numerics.tolerances import TINY

# The slack, in natural lengths, that counts as none.
_TOUCHING = 1e-10
# The rounding in a constraint's slack, in a parameter and in a level's residual, as shares of their sizes.
_SLACK_ROUNDING, _PARAMETER_ROUNDING, _LEVEL_ROUNDING = 1e-14, 1e-15, 4e-16
# Unit normals are dependent if a singular value is below this.
_DEPENDENT = 1e-11
# No move can satisfy a constraint whose normal is shorter than this.
_NO_NORMAL = 1e-13
# Lawson and Hanson's squared residual is below this if the constraints contradict each other.
_INFEASIBLE = 1e-14
# Distances from a level, in natural lengths: what is aimed at, what is accepted where no step gets closer, and the
# most that is put down to rounding.
ON_LEVEL, _NEAR_LEVEL, _MAX_ROUNDING = 1e-11, 1e-8, 1e-6
# A point that is expected to fall this far short of a height will not reach it.
_HOPELESS = 0.5
_MAX_PROJECTION_STEPS = 60
# A step is halved until it gets closer. Several halvings are tried together, since small models pay by the call.
_SHARES_OF_STEP = np.split(0.5 ** np.arange(12), [1, 4])


def norms(vectors: Array) -> Array:
    return np.sqrt((vectors * vectors).sum(axis=-1))


def complement(normals: Array) -> Array:
    """Return orthonormal columns that span all directions orthogonal to some rows."""
    _, sizes, directions = np.linalg.svd(normals / np.maximum(norms(normals), TINY)[:, None])
    return directions[(sizes > _DEPENDENT).sum() :].T


def without_direction(directions: Array, normal: Array) -> Array:
    """Return `directions @ complement(normal[None])`, but for a rotation, by one Householder reflection."""
    mirror, place = normal / norms(normal), np.argmax(np.abs(normal))
    mirror[place] += np.sign(mirror[place])
    return np.delete(directions - np.outer(directions @ mirror, mirror / abs(mirror[place])), place, axis=1)


def in_frame(likelihood: Likelihood, frame: Array | None, moves: Array) -> Array:
    """Return moves of the parameters, (..., p), as steps along `likelihood.basis @ frame`."""
    steps = coordinates(likelihood, moves)
    return steps if frame is None else np.linalg.solve(frame, steps.T).T


def in_bounds(likelihood: Likelihood, theta: Array) -> Array:
    lower, upper = likelihood.bounds
    return np.asarray(((theta >= lower) & (theta <= upper)).all(axis=-1))


def snapped(likelihood: Likelihood, theta: Array) -> Array:
    """Put a parameter that rounding left beside a bound, or outside it, back on it."""
    rounding = _PARAMETER_ROUNDING * norms(likelihood.basis)
    for bound in likelihood.bounds:
        theta = np.where(np.abs(theta - bound) < rounding, bound, theta)
    return np.clip(theta, *likelihood.bounds)


def valid_loglik(likelihood: Likelihood, theta: Array) -> float:
    """Return the log-likelihood at one point, without asking the model about points out of its bounds."""
    return float(likelihood.loglik(theta[None])[0]) if in_bounds(likelihood, theta) else -np.inf


class LinearConstraints:
    """A likelihood's linear inequalities, scaled so that slack is a natural length."""

    def __init__(self, likelihood: Likelihood) -> None:
        normals, limits = likelihood.inequalities
        lengths = norms(normals @ likelihood.basis)
        movable = lengths > 0
        self.normals = normals[movable] / lengths[movable, None]
        self.limits = limits[movable] / lengths[movable]
        self.likelihood = likelihood

    def slack(self, theta: Array) -> Array:
        return self.normals @ theta - self.limits

    def touching(self, theta: Array) -> Array:
        """Return the normals of the constraints that have no slack."""
        rounding = _SLACK_ROUNDING * (np.abs(self.normals) @ np.abs(theta))
        return self.normals[self.slack(theta) <= 10 * _TOUCHING + rounding]

    def binding(self, theta: Array, basis: Array, gradient: Array, level: Array) -> tuple[Array, Array]:
        """Return the active constraints' normals along `basis`, and the gradient less its part along them."""
        touching = self.touching(theta) @ basis
        if not len(touching):
            return touching, gradient
        normals = np.r_[-touching, level, -level]
        lengths = np.maximum(norms(normals), TINY)
        weights = (_nonnegative_fit((normals / lengths[:, None]).T, gradient) / lengths)[: len(touching)]
        return touching[weights > 0], gradient + weights @ touching

    def correction(self, theta: Array, directions: Array, least_slack: Array | float = 0.0) -> Array | None:
        """Return the shortest move along `directions` that brings `theta` inside, or None if none does."""
        needed = least_slack - self.slack(theta)
        tolerance = _TOUCHING + _SLACK_ROUNDING * (np.abs(self.normals) @ np.abs(theta))
        move, working = np.zeros(directions.shape[1]), np.zeros(len(needed), bool)
        while True:
            violation = np.where(working, 0, needed - self.normals @ (directions @ move) - tolerance)
            if not (violation > 0).any():
                return move
            worst = np.argsort(violation)[-(2 * len(move) + 8) :]
            working[worst[violation[worst] > 0]] = True
            found = _least_distance(self.normals[working] @ directions, needed[working])
            if found is None:
                return None
            move = found


def _nonnegative_fit(matrix: Array, target: Array) -> Array:
    return optimize.nnls(matrix, target, maxiter=50 * sum(matrix.shape))[0]


def _least_distance(normals: Array, needed: Array) -> Array | None:
    """Return the shortest x with `normals @ x >= needed`, by Lawson and Hanson's reduction."""
    lengths = norms(normals)
    if not (lengths > _NO_NORMAL).all():
        return None
    scale = np.max(needed / lengths)
    system = np.c_[normals, needed / scale].T / lengths
    target = np.eye(len(system))[-1]
    weights = _nonnegative_fit(system, target)
    if np.sum((system @ weights - target) ** 2) < _INFEASIBLE:
        return None
    # Solving the active rows directly keeps the digits that the reduction loses.
    active = weights > 0
    return np.linalg.lstsq(system[:-1, active].T, system[-1, active] * scale, rcond=None)[0]


def levels(foci: Sequence[Focus], theta: Array, t: Array) -> Level:
    """Return `level` for k foci at positions (B, k). Each part has the foci as its second axis."""
    each = [focus.level(theta, own) for focus, own in zip(foci, t.T, strict=True)]
    return Level(*(np.array(part).swapaxes(0, 1) for part in zip(*each, strict=True)))


def multipliers(normals: Array, pulls: Array) -> Array:
    """Return the λ, (B, k), that solve A A' λ = `pulls` for normals A, (B, k, q)."""
    if pulls.shape[1] == 1:
        return pulls / (normals * normals).sum(axis=2)
    return newton_step(pulls.T, -(normals @ normals.swapaxes(1, 2)).T).T


def combined(weights: Array, normals: Array) -> Array:
    """Return λ'A, (B, q)."""
    return (weights[:, None, :] @ normals)[:, 0]


def project(
    held: Focus | Sequence[Focus],
    theta: Array,
    t: Array,
    basis: Array,
    natural: Array,
    constraints: LinearConstraints | None = None,
    keep: float = 0.0,
    tolerance: float = ON_LEVEL,
) -> tuple[Array, Array]:
    """Move each point the shortest way, as `basis` measures it, to where a focus, or each of k, is at its position t.

    Return the points and whether each got there, to `tolerance` in natural lengths.
    With `constraints`, each keeps the share `keep` of its slack.
    """
    foci, t = ([held], t[:, None]) if isinstance(held, Focus) else (held, t)
    is_flat = all(focus.flat_levels for focus in foci)
    theta, (residual, gradient, _) = theta.copy(), levels(foci, theta, t)
    stuck = np.zeros(len(theta), bool)
    for _ in range(_MAX_PROJECTION_STEPS):
        scale, rounding = norms(gradient @ natural), _LEVEL_ROUNDING * np.abs(gradient * theta[:, None]).sum(axis=2)
        if not is_flat:  # a point so far out that rounding hides the level is not on it
            rounding = np.minimum(rounding, _MAX_ROUNDING * scale)
        moving = np.flatnonzero(~(stuck | (np.abs(residual) <= tolerance * scale + rounding).all(axis=1)))
        if not len(moving):
            break
        normals = gradient[moving] @ basis
        steps = -combined(multipliers(normals, residual[moving]), normals) @ basis.T
        if constraints is not None:
            for place, row in enumerate(moving):
                steps[place] = _inside(constraints, theta[row], steps[place], normals[place], basis, keep)
        for shares in _SHARES_OF_STEP:
            rows = np.repeat(moving, len(shares))
            trial = theta[rows] + (steps[:, None] * shares[:, None]).reshape(len(rows), -1)
            trial = trial if constraints is None else snapped(constraints.likelihood, trial)
            level = levels(foci, trial, t[rows])
            now, before = (np.abs(each / scale[rows]).sum(axis=1) for each in (level.residual, residual[rows]))
            closer = now.reshape(-1, len(shares)) < before.reshape(-1, len(shares)) * (1 - 0.1 * shares)
            moved = closer.any(axis=1)
            done, first = moving[moved], np.flatnonzero(moved) * len(shares) + closer[moved].argmax(axis=1)
            theta[done], residual[done], gradient[done] = trial[first], level.residual[first], level.gradient[first]
            moving, steps = moving[~moved], steps[~moved]
            if not len(moving) or is_flat:
                break
        stuck[moving] = True
    else:
        return theta, (np.abs(residual) <= tolerance * scale + rounding).all(axis=1)
    arrived = (np.abs(residual) <= max(tolerance, _NEAR_LEVEL) * scale + 10 * rounding).all(axis=1)
    if tolerance > _NEAR_LEVEL:  # one more step squares the error, and need not be checked
        normals = gradient[arrived] @ basis
        theta[arrived] -= np.nan_to_num(combined(multipliers(normals, residual[arrived]), normals)) @ basis.T
    for focus, own in zip(foci, t[arrived].T, strict=True):
        theta[arrived] = focus.snap(theta[arrived], own)
    return theta, arrived


def is_sharp_peak(likelihood: Likelihood, theta: Array, height: float, moves: Array) -> bool:
    """Return whether the likelihood falls by more than 1 both ways along any of some moves, (k, p)."""
    sides = likelihood.loglik(np.r_[theta + moves, theta - moves]).reshape(2, -1)
    return bool((sides < height - 1).all(axis=0).any())


def worth_projecting(
    likelihood: Likelihood, foci: Sequence[Focus], theta: Array, t: Array, weights: Array, to_beat: Array | float
) -> Array:
    """Return which points, far off curved levels, may beat a height once they are back on them. That is a long way.

    The Lagrangian, with the multipliers `weights` (B, k), says what the way back would cost if it were straight.
    """
    heights, inside = np.full(len(theta), np.inf), in_bounds(likelihood, theta)
    if inside.any() and not all(focus.flat_levels for focus in foci):
        residuals = levels(foci, theta[inside], t[inside]).residual
        heights[inside] = likelihood.loglik(theta[inside]) - (weights[inside] * residuals).sum(axis=1)
    return ~(heights < to_beat - _HOPELESS)


def _inside(
    constraints: LinearConstraints, theta: Array, step: Array, normals: Array, basis: Array, keep: float
) -> Array:
    """Bend a step within its level of the focus so that it respects the constraints; NaN if it cannot."""
    if not np.isfinite(step).all():
        return step
    directions = basis @ complement(normals)
    move = constraints.correction(theta + step, directions, keep * np.maximum(constraints.slack(theta), 0))
    return step + (np.nan if move is None else directions @ move)
