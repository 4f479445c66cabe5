"""One integral in any dimension of a costly function that is roughly a normal density, with an estimate of its error.

This is for posteriors, where a few digits are enough, the tails may be heavy and the peaks several. `quadrature` does
the other job: thousands of cheap integrals at once, to the precision that a search for a maximum needs.

The variables are standardised by a Laplace approximation, x = centre + root z (Naylor and Smith 1982). Up to three
dimensions then take the trapezoid rule on a body-centred lattice after a sinh map. More take importance sampling from
a split t distribution (Geweke 1989) by scrambled Sobol' points (Owen 1995), and so do three if a few points are enough.
Both refine until the error is small, and both give the same answer on every call.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from scipy import interpolate, linalg, special, stats

from unitlik.numerics.arrays import Array
from unitlik.numerics.differences import first_difference, second_difference
from unitlik.numerics.quadrature_rules import sinh_map

MOST_FOR_QUADRATURE = 3
_REPLICATES = 8  # independent scramblings, whose spread estimates the error
_DIVERGENT = 3e-3  # an integral with a larger share on the rim of the widest lattice is taken to be infinite
_FEW_POINTS = 128
_SPLIT_AT = 3.0  # in standard deviations: where each side's width is measured, and over what length the two merge
# In standard deviations: the values of a scale at which the other variables are probed, and the distance of the probes.
_SCALE_KNOTS, _PROBE = np.array([-6.0, -3, 0, 3, 6, 10]), 1.5
_PROBINGS = 2
LogFunction = Callable[[Array], Array]


class LaplaceApproximation(NamedTuple):
    """A normal approximation: its centre, a lower triangular root of its covariance, and its log height."""

    centre: Array
    root: Array
    height: float

    @property
    def log_volume(self) -> float:
        return float(np.log(self.root.diagonal()).sum())

    @property
    def log_mass(self) -> float:
        return self.height + self.log_volume + len(self.centre) / 2 * np.log(2 * np.pi)

    def squared_distances(self, points: Array) -> Array:
        """Return the squared Mahalanobis distances from the centre."""
        z = linalg.solve_triangular(self.root, (points - self.centre).T, lower=True, check_finite=False)
        return (z**2).sum(axis=0)


class Integral(NamedTuple):
    log_value: float
    error: float
    """Of the logarithm. It is infinite if the integral seems to be."""


def integrate(
    function: LogFunction, peaks: Sequence[LaplaceApproximation], tolerance: float, most_points: int, scales: int = 0
) -> Integral:
    """Return the log of the integral of `exp(function)`, which has its mass around the `peaks`.

    The first so many variables are `scales`, which may set the widths of the others.
    """
    size = len(peaks[0].centre)
    if not size:
        return Integral(float(function(np.empty((1, 0)))[0]), 0.0)
    method = _trapezoid if size <= MOST_FOR_QUADRATURE else partial(_sampled, scales=scales)
    if size == MOST_FOR_QUADRATURE and len(peaks) == 1:
        # On large data the function is so nearly normal that a tenth of the lattice's points will do.
        quick = _importance_sampling(function, peaks[0], tolerance, _FEW_POINTS)
        if np.isfinite(quick.log_value) and quick.error < tolerance / 2:
            return quick
    if len(peaks) == 1:
        return method(function, peaks[0], tolerance, most_points)

    def shared(which: int, points: Array) -> Array:
        # A partition of unity, from t densities at the peaks, gives each peak the part of the function near it.
        log_shares = np.array(
            [peak.height - (size + 6) / 2 * np.log1p(peak.squared_distances(points) / 6) for peak in peaks]
        )
        return function(points) + special.log_softmax(log_shares, axis=0)[which]

    allowed = tolerance / np.maximum(special.softmax([peak.log_mass for peak in peaks]) * len(peaks), 0.05)
    parts = [method(partial(shared, which), peak, allowed[which], most_points) for which, peak in enumerate(peaks)]
    return sum_integrals(parts)


def sum_integrals(parts: Sequence[Integral]) -> Integral:
    """Return the sum of some integrals."""
    if len(parts) == 1:
        return parts[0]
    logs, errors = np.array(parts).T
    return Integral(float(special.logsumexp(logs)), float(np.nansum(special.softmax(logs) * errors)))


def _relaxation(effort: float) -> float:
    """Return how far to relax a tolerance. Where refining is slow, each digit costs more than it is worth."""
    return max(1.0, effort / 128) ** 0.5


def _apply_rule(function: LogFunction, peak: LaplaceApproximation, z: Array, log_weights: Array) -> tuple[Array, float]:
    """Return the nodes' shares of the integral, and its logarithm."""
    logs = function(peak.centre + z @ peak.root.T) + log_weights
    top = logs.max()
    shares = np.exp(logs - top) if np.isfinite(top) else np.ones(len(z))
    return shares / shares.sum(), float(top + np.log(shares.sum()) + peak.log_volume)


def _match_moments(peak: LaplaceApproximation, z: Array, shares: Array) -> LaplaceApproximation:
    """Return the approximation with the nodes' weighted moments, shrunk where their effective number is small."""
    size, effective = z.shape[1], 1 / (shares @ shares)
    z = np.clip(z, -6, 6)
    mean = shares @ z
    covariance = ((z - mean).T * shares) @ (z - mean)
    if size > MOST_FOR_QUADRATURE:
        mean = mean * effective / (effective + size)
        trust, trust_diagonal = effective / (effective + 3 * size**2), effective / (effective + 3 * size)
        variances = 1 + trust_diagonal * (covariance.diagonal() - 1)
        covariance = trust * covariance + (1 - trust) * np.diag(variances)
    else:
        covariance += np.eye(size) * 0.05 / effective
    return LaplaceApproximation(peak.centre + peak.root @ mean, peak.root @ np.linalg.cholesky(covariance), peak.height)


@lru_cache(maxsize=24)
def _lattice(size: int, spacing: float, radius: float) -> tuple[Array, Array, Array, Array]:
    """Return the nodes of two interlaced lattices, their log weights, which lattice each is in, and the rim."""
    count = int(radius / spacing) + 1
    corners = np.indices((2 * count + 1,) * size).reshape(size, -1).T - count
    s, second = np.r_[corners, corners + 0.5] * spacing, np.repeat([False, True], len(corners))
    lengths = np.linalg.norm(s, axis=1)
    s, second, lengths = s[lengths <= radius], second[lengths <= radius], lengths[lengths <= radius]
    z, jacobian = sinh_map(s, 2.0)
    log_weights = np.log(jacobian).sum(axis=1) + np.log(spacing**size / 2)
    return z, log_weights, second, lengths > radius - 0.6


def _trapezoid(function: LogFunction, peak: LaplaceApproximation, tolerance: float, most_points: int) -> Integral:
    size = len(peak.centre)
    most_points = min(most_points, (2**14, 2**16, 2**18)[size - 1])
    spacing, radius, previous, refits = (0.3, 0.6, 0.85)[size - 1], 4.8, None, int(size > 1)
    while True:
        z, log_weights, second, rim = _lattice(size, spacing, radius)
        shares, value = _apply_rule(function, peak, z, log_weights)
        if not np.isfinite(value):
            return Integral(value, 0.0 if value < 0 else np.inf)
        # The two lattices err in opposite directions, so their mean is far better than half their gap.
        error, outer = abs(2 * shares[second].sum() - 1), shares[rim].sum()
        error = max(error, abs(value - previous) / 4) if previous is not None else error
        if outer > tolerance / 4 and radius < 40 and spacing < 3:
            spacing *= max(1.0, (len(z) * 1.4**size / most_points) ** (1 / size))
            radius *= 1.4
        elif error < tolerance * _relaxation(len(z) / 4**size) or 4 * len(z) > most_points:
            return Integral(value, np.inf if outer > _DIVERGENT and radius >= 40 else error + outer)
        elif refits and (error > 30 * tolerance or shares.max() > 0.3):
            peak, refits = _match_moments(peak, z, shares), 0
        else:
            spacing, previous = spacing / (3, 1.7, 1.45)[size - 1], value


@lru_cache(maxsize=16)
def _sample(size: int, count: int, df: float, widening: float) -> tuple[Array, Array]:
    """Return antithetic draws from a t distribution, replicate by replicate, and their log weights.

    The weights are scaled so that each replicate integrates the standard normal exactly. What is left to integrate
    lies mostly in the tails, so the squared radius is raised by `widening`, and stratified.
    """
    engines = [stats.qmc.Sobol(size + 1, rng=seed) for seed in range(_REPLICATES)]
    uniform = np.array([engine.random(count // (2 * _REPLICATES)) for engine in engines]) + 2.0**-31
    z, ratios = special.ndtri(uniform[..., 1:]), np.tile(special.fdtri(size, df, uniform[..., 0]), 2)
    squared_distances = (size + widening) * ratios
    z = np.concatenate([z, -z], axis=1)
    z *= np.sqrt(squared_distances / (z * z).sum(axis=-1))[..., None]
    log_weights = (df + size) / 2 * np.log1p(size * ratios / df)
    log_weights -= special.logsumexp(log_weights - squared_distances / 2, axis=1, keepdims=True)
    return z.reshape(-1, size), log_weights.ravel() + size / 2 * np.log(2 * np.pi) - np.log(_REPLICATES)


def _unskewed(function: LogFunction, peak: LaplaceApproximation) -> LogFunction:
    """Return a function with the same integral that is nearer to the standard normal density.

    Each axis is stretched by a factor on either side, as a variance with few groups needs.
    """
    heights = function(peak.centre + _SPLIT_AT * np.r_[0 * peak.root[:1], -peak.root.T, peak.root.T])
    widths = np.nan_to_num(_SPLIT_AT / np.sqrt(2 * (heights[0] - heights[1:]).clip(0)), nan=1.0)
    below, above = widths.clip(0.5, 3).reshape(2, -1)
    middle, skew = (above + below) / 2, (above - below) / 2 * np.sqrt(2)
    skew = skew.clip(-0.8 * middle, 0.8 * middle)  # so that the map keeps rising

    def unskewed(z: Array) -> Array:
        z = z + 2 * skew / middle / _SPLIT_AT  # the map's own slope moves the mode about so far
        share = z / np.hypot(z, _SPLIT_AT)
        slopes = middle + skew * share * (2 - share**2)
        values = function(peak.centre + (z * (middle + skew * share)) @ peak.root.T)
        return values + np.log(slopes).sum(axis=1) + peak.log_volume

    return unskewed


def _noncentred(function: LogFunction, peak: LaplaceApproximation, scales: int) -> LogFunction:
    """Return a function with the same integral in which the others' centres and widths hardly depend on the scales.

    With few groups, coefficients spread out as a variance grows. That funnel is what makes sampling slow
    (Papaspiliopoulos, Roberts and Sköld 2007). Here it is measured along each scale, by parabolas through three points.
    """
    size = len(peak.centre)
    knots = (np.eye(size)[:scales, None] * _SCALE_KNOTS[:, None]).reshape(-1, 1, size)
    probes = _PROBE * np.r_[np.zeros((1, size)), -np.eye(size)[scales:], np.eye(size)[scales:]]
    widths = np.ones(knots.shape)
    for _ in range(_PROBINGS):
        heights = function(peak.centre + (knots + widths * probes).reshape(-1, size) @ peak.root.T)
        heights = heights.reshape(len(knots), 1, -1)
        below, above = np.split(heights[..., 1:] - heights[..., :1], 2, axis=2)
        slopes = np.nan_to_num(first_difference(below, above, _PROBE), posinf=0, neginf=0)
        curvatures = np.nan_to_num(-second_difference(below, 0, above, _PROBE), nan=1, posinf=1).clip(1 / 9, 9)
        knots[..., scales:] += widths[..., scales:] * (slopes / curvatures).clip(-3, 3)
        widths[..., scales:] /= np.sqrt(curvatures)
    found = np.c_[knots[:, 0, scales:], np.log(widths[:, 0, scales:])].reshape(scales, len(_SCALE_KNOTS), -1)
    at_peak = found[0, _SCALE_KNOTS == 0]
    changes = [interpolate.PchipInterpolator(_SCALE_KNOTS, each - at_peak) for each in found]

    def noncentred(z: Array) -> Array:
        along = z[:, :scales].clip(*_SCALE_KNOTS[[0, -1]]).T
        centres, log_widths = np.hsplit(at_peak + sum(each(x) for each, x in zip(changes, along, strict=True)), 2)
        z = np.c_[z[:, :scales], centres + np.exp(log_widths) * z[:, scales:]]
        return function(peak.centre + z @ peak.root.T) + log_widths.sum(axis=1) + peak.log_volume

    return noncentred


def _standard(peak: LaplaceApproximation) -> LaplaceApproximation:
    return LaplaceApproximation(np.zeros(len(peak.centre)), np.eye(len(peak.centre)), peak.height)


def _sampled(
    function: LogFunction, peak: LaplaceApproximation, tolerance: float, most_points: int, scales: int
) -> Integral:
    """Sample, and first straighten any funnel if a few points are not enough and many can be afforded."""
    others = len(peak.centre) - scales
    if 0 < scales * others * 2 * len(_SCALE_KNOTS) * _PROBINGS < most_points / 4:
        quick = _importance_sampling(function, peak, tolerance, _FEW_POINTS)
        if quick.error < tolerance or not np.isfinite(quick.log_value):
            return quick
        function, peak = _noncentred(function, peak, scales), _standard(peak)
    return _importance_sampling(function, peak, tolerance, most_points)


def _importance_sampling(
    function: LogFunction, peak: LaplaceApproximation, tolerance: float, most_points: int
) -> Integral:
    size = len(peak.centre)
    function, peak = _unskewed(function, peak), _standard(peak)
    count, df, widening = _FEW_POINTS // (1 if tolerance < 0.012 else 2), 20.0 + 5 * size, 4.0
    while True:
        z, log_weights = _sample(size, count, df, widening)
        shares, value = _apply_rule(function, peak, z, log_weights)
        if not np.isfinite(value):
            return Integral(value, 0.0 if value < 0 else np.inf)
        error = float(shares.reshape(_REPLICATES, -1).sum(axis=1).std(ddof=1) * np.sqrt(_REPLICATES))
        target = tolerance * _relaxation(count / 16)
        if error < target or 2 * count > most_points:
            return Integral(value, error)
        if_normal = special.softmax(log_weights - (z * z).sum(axis=1) / 2)
        if count > _FEW_POINTS and if_normal @ if_normal < 0.8 * shares @ shares:
            peak, df, widening = _match_moments(peak, z, shares), 4.0 + size, 2.0
        count *= 4 if error > 3 * target and 4 * count <= most_points else 2
