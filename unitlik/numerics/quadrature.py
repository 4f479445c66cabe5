"""Many integrals over the real line at once, each centred on its mode, in logs, and refined until it is right."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from unitlik.numerics.arrays import Array
from unitlik.numerics.batched_newton import Jet

_SIZE = 41
_NEGLIGIBLE = 1e-11
_ROUNDS = 40


class _Rule(NamedTuple):
    """Nodes on (-1, 1) with two sets of weights. Where they agree to `tolerance`, the finer is far closer still."""

    nodes: Array
    fine: Array
    coarse: Array
    tolerance: float


def _stretched_trapezoid() -> _Rule:
    u, spacing = np.linspace(-2, 2, _SIZE, retstep=True)
    weights = spacing * np.cosh(u) / np.sinh(2)
    return _Rule(np.sinh(u) / np.sinh(2), weights, np.where(np.arange(_SIZE) % 2, 0, 2 * weights), 2e-5)


def _clenshaw_curtis() -> _Rule:
    def weights(size: int) -> Array:
        to_coefficients = np.linalg.inv(chebyshev.chebvander(chebyshev.chebpts2(size), size - 1))
        return np.asarray(chebyshev.chebval(1, chebyshev.chebint(to_coefficients, lbnd=-1)))

    coarse = np.zeros(_SIZE)
    coarse[::2] = weights(_SIZE // 2 + 1)
    # The end nodes lie just inside, so that each side of a jump sees its own value.
    return _Rule(chebyshev.chebpts2(_SIZE) * (1 - 1e-12), weights(_SIZE), coarse, 1e-8)


_WHOLE, _PIECE = _stretched_trapezoid(), _clenshaw_curtis()
_WIDTHS = 14.5  # how far the first nodes reach from the mode


class Integrals(NamedTuple):
    """Integrals, with the panels of nodes behind them, which give expectations under each integrand."""

    log: Array
    refined: Array
    """Whether each integrand was too far from a bell for one panel."""
    owner: Array
    """The integral that each panel belongs to, in order."""
    nodes: Array
    weights: Array
    """(panels, nodes), summing to 1 within each integral."""
    jets: Jet

    def mean(self, values: Array) -> Array:
        """Return the expectations, (..., E), of values (..., panels, nodes)."""
        sums = np.einsum("...pk,pk->...p", values, self.weights)
        if len(self.owner) == len(self.log):
            return sums
        return np.add.reduceat(sums, np.searchsorted(self.owner, np.arange(len(self.log))), axis=-1)


def integrate(
    log_integrand: Callable[[Array, Array], Jet], mode: Array, width: Array, breaks: Array | None = None
) -> Integrals:
    """Integrate exp(`log_integrand(x, which).value`) for nodes x, (P, K), of the problems `which`, (P,).

    `mode` and `width` need only be rough: the range grows until its ends are negligible, and is split
    wherever two rules disagree. It is also split at `breaks`, (E, k), where it is known not to be smooth.
    """
    count, rule = len(mode), _WHOLE
    owner, middle, half = np.arange(count), mode, _WIDTHS * width
    outer = np.ones((2, count), bool)
    top, refined = np.full(count, -1e300), np.zeros(count, bool)
    kept = []
    for round_ in range(_ROUNDS):
        x = middle[:, None] + half[:, None] * rule.nodes
        jets = log_integrand(x, owner)
        jets.value[np.isnan(jets.value)] = -np.inf
        np.maximum.at(top, owner, jets.value.max(axis=1))
        height = np.exp(jets.value - top[owner, None])
        mass = height @ rule.fine * half
        if rule is _WHOLE:
            scale = mass
        # Rounding in a huge log-likelihood is not something that more nodes can cure.
        allowed = (rule.tolerance + 1e-13 * np.abs(top[owner])) * scale[owner]
        unfinished = outer & (height[:, [0, -1]].T > _NEGLIGIBLE)
        rough = np.abs(mass - height @ rule.coarse * half) > allowed
        rough |= unfinished.any(axis=0) & (rule is _WHOLE)
        cut = np.zeros(len(owner))
        if breaks is not None:
            offsets = (breaks[owner] - middle[:, None]) / half[:, None]
            nearest = np.take_along_axis(offsets, np.argsort(np.abs(offsets), axis=1)[:, :1], axis=1)[:, 0]
            broken = np.abs(nearest) < 1 - 1e-9
            rough, cut = rough | broken, np.where(broken, nearest, 0)
        if round_ == _ROUNDS - 1 or len(owner) > 64 * count:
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
    if not weights.all():
        empty = weights == 0
        jets = Jet(jets.value, np.where(empty, 0, jets.gradient), np.where(empty, 0, jets.hessian))
    return Integrals(top + np.log(total), refined, owner, x, weights / total[owner, None], jets)
