"""Adaptive quadrature of many integrals at once, on the log scale, to nearly full precision.

Each routine computes log ∫ exp f. `integrate` is for a peaked integrand on the real line, and `integrate_intervals` for
short finite intervals: both split any panel whose error estimate is too large (Piessens et al. 1983). For a smooth
concave f in up to three dimensions, `integrate_concave` first tries Gauss-Hermite rules, which need fewer nodes.

SciPy's `quad_vec` makes all its integrals share their panels, and `tanhsinh` does not subdivide at a kink or a jump.
For one rough integral of a costly function in any dimension, see `cubature`.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from unitlik.numerics.arrays import Array, blocks
from unitlik.numerics.chebyshev import to_coefficients
from unitlik.numerics.jet import Jet
from unitlik.numerics.quadrature_rules import QuadratureRule, clenshaw_curtis, gauss_hermite_product, sinh_trapezoid
from unitlik.numerics.tolerances import ROUNDING, TINY

_SIZE = 41
_FIRST_HALF_WIDTH = 14.5  # of the first panel, in widths of the peak
_VANISHED = 1e-11  # of its maximum: an integrand that is lower at the end of a panel needs no panel beyond
_LOG_ROUNDING = 1e-13  # the relative rounding error of a log integrand
_ON_END = 1e-9  # of a panel's half-width: a break that is closer to its end is on it
_MOST_ROUNDS = 40
_LOG_ZERO = -1e300  # finite, so that subtracting it from -inf gives no NaN

# The sizes of the Gauss-Hermite rules on one axis. In one, two and three dimensions they end at these rungs.
# Odd and even sizes alternate, since two even rules would agree on any step near the mode.
_RUNGS = np.array([3, 6, 9, 12, 15, 20, 27, 38, 53, 74, 103, 144, 201, 282, 395])
_LAST_RUNG = (9, 14, 10)
_LAST_USUAL_RUNG = 4
_FASTEST_GAIN = 300
_NODES_AT_ONCE = 2**17

# The last two Chebyshev coefficients overstate the error by orders of magnitude where the integrand is smooth.
_INTERVAL_TOLERANCE = 1e-9
_WORST_ERROR = 1e-6  # relative: an integral that cannot be refined to this has failed
_NEGLIGIBLE_ERROR = 1e-13  # a panel's error, relative to the whole integral
_NEGLIGIBLE_LOG = 60  # a panel this far below the largest adds nothing
_VALUE_ROUNDING = 1e-15  # the relative rounding error of one node or value
_MOST_PANELS = 2000


class _EmbeddedPair(NamedTuple):
    """A rule on (-1, 1) and a coarser one on every other node, which must agree to `tolerance`."""

    nodes: Array
    fine: Array
    coarse: Array
    tolerance: float


def _embed(fine: QuadratureRule, coarse: QuadratureRule, tolerance: float) -> _EmbeddedPair:
    padded = np.zeros(len(fine.nodes))
    padded[::2] = coarse.weights
    # The end nodes lie just inside, so that each side of a jump sees its own value.
    return _EmbeddedPair(fine.nodes.clip(ROUNDING - 1, 1 - ROUNDING), fine.weights, padded, tolerance)


# One trapezoid panel is enough for a nearly normal integrand. Its parts do not vanish at their ends, and need a rule
# that does not assume so.
_WHOLE = _embed(sinh_trapezoid(_SIZE, 2), sinh_trapezoid(_SIZE // 2 + 1, 2), 2e-5)
_PIECE = _embed(clenshaw_curtis(_SIZE), clenshaw_curtis(_SIZE // 2 + 1), 1e-8)


class Integrals(NamedTuple):
    """Integrals, with the panels of nodes behind them, which give expectations under each integrand."""

    log: Array
    refined: Array
    """Whether each integrand was too far from a normal density for one panel."""
    owner: Array
    """The integral that each panel belongs to, in order."""
    nodes: Array
    """(panels, nodes), with the dimensions before them if the integrand takes them so."""
    weights: Array
    """(panels, nodes), summing to 1 within each integral."""
    jets: Jet
    error: Array | float = 0.0
    """Of the logarithm, where no rule was fine enough for the tolerance."""

    def mean(self, values: Array) -> Array:
        """Return the expectations, (..., E), of values (..., panels, nodes)."""
        return self.total(np.einsum("...pk,pk->...p", values, self.weights))

    def total(self, sums: Array) -> Array:
        """Add up one number for each panel, (..., panels), within each integral."""
        if len(self.owner) == len(self.log):
            return sums
        return np.add.reduceat(sums, np.searchsorted(self.owner, np.arange(len(self.log))), axis=-1)


def integrate(
    log_integrand: Callable[[Array, Array], Jet],
    mode: Array,
    width: Array,
    breaks: Array | None = None,
    tolerance: float = 0.0,
) -> Integrals:
    """Integrate exp(`log_integrand(x, which).value`) for nodes x, (P, K), of the problems `which`, (P,).

    `mode` and `width` need only be rough: the range grows until its ends are negligible, and is split
    wherever two rules disagree. It is also split at `breaks`, (E, k), where it is known not to be smooth.
    A relative `tolerance` stops both sooner.
    """
    count, rule, negligible = len(mode), _WHOLE, max(_VANISHED, tolerance / 100)
    owner, middle, half = np.arange(count), mode, _FIRST_HALF_WIDTH * width
    outer = np.ones((2, count), bool)
    top, refined = np.full(count, _LOG_ZERO), np.zeros(count, bool)
    kept = []
    for round_ in range(_MOST_ROUNDS):
        x = middle[:, None] + half[:, None] * rule.nodes
        jets = log_integrand(x, owner)
        jets.value[np.isnan(jets.value)] = -np.inf
        np.maximum.at(top, owner, jets.value.max(axis=1))
        height = np.exp(jets.value - top[owner, None])
        mass = height @ rule.fine * half
        if rule is _WHOLE:
            scale = mass
        # More nodes cannot cure the rounding in a huge log integrand.
        allowed = (max(rule.tolerance, tolerance) + _LOG_ROUNDING * np.abs(top[owner])) * scale[owner]
        unfinished = outer & (height[:, [0, -1]] > negligible).T
        rough = np.abs(mass - height @ rule.coarse * half) > allowed
        rough |= unfinished.any(axis=0) & (rule is _WHOLE)
        cut = np.zeros(len(owner))
        if breaks is not None:
            offsets = (breaks[owner] - middle[:, None]) / half[:, None]
            nearest = np.take_along_axis(offsets, np.argsort(np.abs(offsets), axis=1)[:, :1], axis=1)[:, 0]
            broken = np.abs(nearest) < 1 - _ON_END
            rough, cut = rough | broken, np.where(broken, nearest, 0)
        if round_ == _MOST_ROUNDS - 1 or len(owner) > 64 * count:
            rough[:] = unfinished[:] = False
        panels = owner, x, half[:, None] * rule.fine, jets
        if not (rough.any() or unfinished.any()):
            kept.append(panels)
            break
        kept.append((owner[~rough], x[~rough], panels[2][~rough], jets.at(~rough)))
        refined[owner[rough]] = True
        # The new panels: both parts of each rough one, and a longer one beyond each unfinished end.
        parents = np.concatenate([np.flatnonzero(each) for each in (rough, rough, *unfinished)])
        kind = np.repeat(np.arange(4), [rough.sum(), rough.sum(), *unfinished.sum(axis=1)])
        lower, upper = (np.choose(kind, ends) for ends in ([-1, cut[parents], -5, 1], [cut[parents], 1, -1, 5]))
        owner, middle = owner[parents], middle[parents] + half[parents] * (lower + upper) / 2
        half, outer, rule = half[parents] * (upper - lower) / 2, np.array([kind == 2, kind == 3]), _PIECE
    return _gather(kept, top, refined)


def _gather(kept: list[tuple[Array, Array, Array, Jet]], top: Array, refined: Array) -> Integrals:
    owner, x, weights, jets = kept[0]
    if len(kept) > 1:
        owners, xs, all_weights, all_jets = zip(*kept, strict=True)
        order = np.argsort(np.concatenate(owners), kind="stable")
        owner, x, weights = (np.concatenate(each)[order] for each in (owners, xs, all_weights))
        jets = Jet(*(np.concatenate(each, axis=-2) for each in zip(*all_jets, strict=True))).at(order)
    weights = weights * np.exp(jets.value - top[owner, None])
    total = np.bincount(owner, weights.sum(axis=1), len(top))
    jets = _without_empty_nodes(jets, weights)
    return Integrals(top + np.log(total), refined, owner, x, weights / total[owner, None], jets)


def _without_empty_nodes(jets: Jet, weights: Array) -> Jet:
    """A node with no weight may have derivatives that overflow."""
    if not jets.gradient.size or weights.all():
        return jets
    return Jet(jets.value, *(np.where(weights == 0, 0, each) for each in jets[1:]))


def integrate_nearly_normal(
    log_integrand: Callable[[Array, Array], Jet], mode: Array, axes: Array, sizes: tuple[int, ...], which: Array
) -> Integrals:
    """Integrate exp(`log_integrand(x, which).value`), for nodes x (d, P, K), by one Gauss-Hermite rule, unchecked.

    The rule is in y, where x = `mode` + `axes` y and the integrand is roughly a standard normal density (Naylor and
    Smith 1982). `mode` is (d, E), and `axes` (d, d, E).
    """
    y, log_weights = gauss_hermite_product(sizes)
    turns = axes[..., which].transpose(2, 0, 1)
    x = mode[:, which, None] + turns.swapaxes(0, 1) @ y
    jets = log_integrand(x, which)
    logs = np.fmax(jets.value + log_weights, -np.inf)
    top = logs.max(axis=1).clip(_LOG_ZERO)
    weights = np.exp(logs - top[:, None])
    total = weights.sum(axis=1)
    log = top + np.log(total * np.abs(turns[:, 0, 0] if len(sizes) == 1 else np.linalg.det(turns)))
    jets = _without_empty_nodes(jets, weights)
    return Integrals(log, np.zeros(len(which), bool), np.arange(len(which)), x, weights / total[:, None], jets)


def integrate_concave(
    log_integrand: Callable[[Array, Array], Jet], mode: Array, axes: Array, tolerance: Array
) -> Iterator[tuple[Array, Integrals]]:
    """Do the same by rules that grow until two in a row agree to `tolerance`, (E,).

    Yield some of the problems at a time, with their integrals.
    """
    size, count = mode.shape
    # A rule gives about one digit for every two nodes, if the integrand is fairly near to normal.
    usual = int(np.searchsorted(_RUNGS, -1.6 * np.log10(tolerance.min())).clip(1, _LAST_USUAL_RUNG))
    rungs = np.full((count, 1), usual) if size == 1 else _first_rungs(log_integrand, mode, axes, tolerance, usual + 3)
    previous, last_gap = np.full(count, np.inf), np.zeros(count)
    left, too_rough = np.ones(count, bool), np.zeros(count, bool)
    while left.any():
        first = rungs[np.argmax(left)].copy()
        alike, is_last = np.flatnonzero(left & (rungs == first).all(axis=1)), first.max() == _LAST_RUNG[size - 1]
        for which in (alike[some] for some in blocks(len(alike), _RUNGS[first].prod(), _NODES_AT_ONCE)):
            found = integrate_nearly_normal(log_integrand, mode, axes, tuple(_RUNGS[first].tolist()), which)
            gap, previous[which] = np.abs(found.log - previous[which]), found.log
            # Two rules may agree by chance, so a gap is not believed to have shrunk faster than it usually can.
            rough = np.maximum(gap, last_gap[which] / _FASTEST_GAIN) > tolerance[which]
            last_gap[which] = np.nan_to_num(gap, posinf=0)
            if is_last and size > 1:
                yield which, found._replace(error=np.where(rough, gap, 0))
            elif not rough.all():
                yield which[~rough], _chosen(found, ~rough)
            left[which], too_rough[which] = rough & (not is_last), rough & is_last
        rungs[alike] += 1
    if size == 1 and too_rough.any():
        rest = np.flatnonzero(too_rough)
        centre, width, least = mode[0, rest], np.abs(axes[0, 0, rest]), tolerance[rest].min()
        found = integrate(lambda x, which: log_integrand(x[None], rest[which]), centre, width, tolerance=least)
        yield rest, found._replace(nodes=found.nodes[None])


def _chosen(found: Integrals, kept: Array) -> Integrals:
    """Return some of the integrals of a rule with one panel for each."""
    if kept.all():
        return found
    log, refined, owner, nodes, weights, jets, _ = found
    return Integrals(log[kept], refined[kept], owner[: kept.sum()], nodes[:, kept], weights[kept], jets.at(kept))


def _first_rungs(
    log_integrand: Callable[[Array, Array], Jet], mode: Array, axes: Array, tolerance: Array, count: int
) -> Array:
    """Return the smallest rule, (E, d), that suffices along each axis through the mode. Easy axes stay cheap."""
    rules = [gauss_hermite_product((each,)) for each in _RUNGS[:count].tolist()]
    y, log_weights = (np.concatenate(each, axis=-1) for each in zip(*rules, strict=True))
    x = mode[..., None, None] + axes.swapaxes(1, 2)[..., None] * y
    logs = log_integrand(x.reshape(*mode.shape, -1), np.arange(mode.shape[1])).value
    logs = logs.reshape(*mode.shape[::-1], -1) + log_weights
    heights = np.nan_to_num(np.exp(logs - logs.max(axis=2, keepdims=True)))
    totals = np.add.reduceat(heights, np.r_[0, np.cumsum(_RUNGS[: count - 1])], axis=2)
    rough = np.abs(totals / totals[..., -1:] - 1) > tolerance[:, None, None]
    return (rough * np.arange(1, count + 1)).max(axis=2)


def integrate_intervals(
    log_integrand: Callable[[Array, Array], Array], owner: Array, lower: Array, upper: Array, count: int, size: int = 9
) -> Array:
    """Return `count` log integrals of exp(`log_integrand(x, owner)`), with NaN for any that does not converge.

    Each is the sum over the intervals that it owns, by the Clenshaw-Curtis rule of `size` nodes on each panel.
    """
    nodes, weights = clenshaw_curtis(size)
    total, total_error = np.full((2, count), -np.inf)
    while len(owner):
        width = upper - lower
        x = lower[:, None] + width[:, None] * (nodes + 1) / 2
        x[:, -1] = upper
        logs = log_integrand(x.ravel(), np.repeat(owner, size)).reshape(x.shape)
        logs = np.where(logs < np.inf, logs, -np.inf)
        top = logs.max(axis=1).clip(_LOG_ZERO)
        values, log_scale = np.exp(logs - top[:, None]), top + np.log(width)
        area, error = values @ weights / 2, np.abs(values @ to_coefficients(size)[-2:].T).sum(axis=1)
        log_area, log_error = log_scale + np.log(area), log_scale + np.log(error)
        rounding = _VALUE_ROUNDING * (np.abs(x).max(axis=1) / width * np.ptp(values, axis=1) + np.abs(top) * area)
        largest = np.full(count, -np.inf)
        np.maximum.at(largest, owner, log_scale)
        done = (error <= _INTERVAL_TOLERANCE * area + rounding) | (log_scale < largest[owner] - _NEGLIGIBLE_LOG)
        np.logaddexp.at(total, owner[done], log_area[done])
        left_rough = (np.bincount(owner, minlength=count) > _MOST_PANELS)[owner] | (width < TINY)
        left_rough = ~done & (left_rough | (log_error < total[owner] + np.log(_NEGLIGIBLE_ERROR)))
        np.logaddexp.at(total, owner[left_rough], log_area[left_rough])
        done |= left_rough
        np.logaddexp.at(total_error, owner[done], log_error[done])
        if done.all():
            break
        owner, lower, upper = _subdivide(owner[~done], lower[~done], upper[~done])
    # Where the logarithm is huge, its own rounding limits the accuracy.
    return np.where(total_error > total + np.log(_WORST_ERROR + ROUNDING * np.abs(total)), np.nan, total)


def _subdivide(owner: Array, lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """Cut panels in four, or geometrically towards a lower end at 0, where an integrand is most often infinite."""
    parts = []
    for chosen, shares in ((lower != 0, np.linspace(0, 1, 5)), (lower == 0, np.r_[0, 1.5 ** np.arange(-60.0, 1)])):
        cuts = lower[chosen, None] + (upper - lower)[chosen, None] * shares
        cuts[:, -1] = upper[chosen]
        parts.append((np.repeat(owner[chosen], len(shares) - 1), cuts[:, :-1].ravel(), cuts[:, 1:].ravel()))
    owner, lower, upper = map(np.concatenate, zip(*parts, strict=True))
    return owner[upper > lower], lower[upper > lower], upper[upper > lower]
