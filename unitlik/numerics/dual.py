"""Forward-mode automatic differentiation to second order, so that a density is written only once.

A `Dual` is a hyper-dual number (Fike and Alonso 2011) that stores only the derivatives that are not 0. Every function
of them rests on one chain rule, `Dual.of`: for h = f(u₁, ..., uₖ),

    ∂ᵢh = Σₐ fₐ ∂ᵢuₐ        ∂ᵢⱼh = Σₐ fₐ ∂ᵢⱼuₐ + Σₐ Σₑ fₐₑ ∂ᵢuₐ ∂ⱼuₑ.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.polynomial import polynomial
from scipy import special

from unitlik.numerics.arrays import Array
from unitlik.numerics.tolerances import TINY

ScalarJet: TypeAlias = tuple[Any, Any, Any]
"""A function of one variable: its value, and its first and second derivatives if they were asked for."""
Operand: TypeAlias = "Dual | Array | float"
_ONE = 1.0


class Dual:
    """A value with its derivatives up to `order` in some numbered variables. A missing derivative is 0.

    `first` is keyed by a variable's number, and `second` by pairs (i, j) with i ≤ j. They broadcast against `value`.
    """

    __slots__ = ("first", "order", "second", "value")
    __array_ufunc__ = None  # so that array * dual comes here

    def __init__(self, value: Any, first: dict[int, Any], second: dict[tuple[int, int], Any], order: int) -> None:
        self.value, self.first, self.second, self.order = value, first, second, order

    @classmethod
    def variables(cls, values: Sequence[Array], order: int) -> list["Dual"]:
        return [cls(value, {index: _ONE} if order else {}, {}, order) for index, value in enumerate(values)]

    def linear(self, operation: Callable[[Any], Any]) -> "Dual":
        """Apply a linear operation to the value and to every derivative."""
        first = {key: operation(each) for key, each in self.first.items()}
        second = {key: operation(each) for key, each in self.second.items()}
        return Dual(operation(self.value), first, second, self.order)

    def of(self, *inner: "Dual") -> "Dual":
        """Apply the chain rule, where this value's variables are themselves the functions `inner` of others."""
        first: dict[int, Any] = {}
        second: dict[tuple[int, int], Any] = {}
        for a, slope in self.first.items():
            _accumulate(first, inner[a].first, slope)
            _accumulate(second, inner[a].second, slope)
        for (a, b), curvature in self.second.items() if self.order > 1 else ():
            left, right = _scaled(inner[a].first, curvature), inner[b].first
            _accumulate(second, _outer(left, right))
            if a != b:
                _accumulate(second, _outer(right, left))
        return Dual(self.value, first, second, self.order)

    def through(self, jet: ScalarJet) -> "Dual":
        """Return f(self), given f and its derivatives at this value."""
        if not self.order:
            return Dual(jet[0], {}, {}, 0)
        return Dual(jet[0], {0: jet[1]}, {(0, 0): jet[2]}, self.order).of(self)

    def __add__(self, other: Operand) -> "Dual":
        if not isinstance(other, Dual):
            return Dual(self.value + other, self.first, self.second, self.order)
        first, second = _added(self.first, other.first), _added(self.second, other.second)
        return Dual(self.value + other.value, first, second, self.order)

    def __mul__(self, other: Operand) -> "Dual":
        if not isinstance(other, Dual):
            return self.linear(lambda each: _times(each, other))
        first = _added(_scaled(self.first, other.value), _scaled(other.first, self.value))
        second = _added(_scaled(self.second, other.value), _scaled(other.second, self.value))
        if self.order > 1:
            second = _added(second, _added(_outer(self.first, other.first), _outer(other.first, self.first)))
        return Dual(self.value * other.value, first, second, self.order)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Dual":
        return self.linear(np.negative)

    def __sub__(self, other: Operand) -> "Dual":
        return self + -other

    def __rsub__(self, other: Operand) -> "Dual":
        return -self + other

    def reciprocal(self) -> "Dual":
        value = 1 / self.value
        return self.through((value, self.order and -value * value, self.order > 1 and 2 * value * value * value))


def _times(left: Any, right: Any) -> Any:
    return right if left is _ONE else left if right is _ONE else left * right


def _scaled(parts: dict[Any, Any], factor: Any) -> dict[Any, Any]:
    return {key: _times(each, factor) for key, each in parts.items()}


def _added(left: dict[Any, Any], right: dict[Any, Any]) -> dict[Any, Any]:
    return left | {key: left[key] + each if key in left else each for key, each in right.items()}


def _accumulate(total: dict[Any, Any], parts: dict[Any, Any], factor: Any = _ONE) -> None:
    for key, each in parts.items():
        term = _times(each, factor)
        total[key] = total[key] + term if key in total else term


def _outer(left: dict[int, Any], right: dict[int, Any]) -> dict[tuple[int, int], Any]:
    return {(i, j): _times(one, other) for i, one in left.items() for j, other in right.items() if i <= j}


def compose(outer: ScalarJet, inner: ScalarJet) -> ScalarJet:
    """Return f(g(x)), where f, `outer`, was evaluated at the value of g."""
    value, slope, curvature = inner
    composed = Dual(value, {0: slope}, {(0, 0): curvature}, 2).through(outer)
    return composed.value, composed.first[0], composed.second[0, 0]


def log_of(jet: ScalarJet) -> ScalarJet:
    """Return log f. Dividing by f first keeps the derivatives finite where 1 / f² would overflow."""
    value, first, second = jet
    slope = first / value
    return np.log(value), slope, second / value - slope * slope


def where(condition: Array, chosen: Dual, other: Dual) -> Dual:
    def pick(left: dict[Any, Any], right: dict[Any, Any]) -> dict[Any, Any]:
        return {key: np.where(condition, left.get(key, 0.0), right.get(key, 0.0)) for key in left | right}

    value = np.where(condition, chosen.value, other.value)
    return Dual(value, pick(chosen.first, other.first), pick(chosen.second, other.second), chosen.order)


def exp(x: Dual) -> Dual:
    value = np.exp(x.value)
    return x.through((value, value, value))


def log_by_ratios(x: Dual) -> Dual:
    """Return log x. Dividing by x first keeps the derivatives finite where it is tiny."""
    size = np.maximum(x.value, TINY)
    return x.linear(lambda each: each / size).through((np.log(size), 1.0, -1.0))


def log(x: Dual) -> Dual:
    slope = x.order and 1 / x.value
    return x.through((np.log(x.value), slope, x.order > 1 and -slope * slope))


def log1p(x: Dual) -> Dual:
    slope = x.order and 1 / (1 + x.value)
    return x.through((np.log1p(x.value), slope, x.order > 1 and -slope * slope))


def log1mexp(x: Dual) -> Dual:
    """Return log(1 - exp(x)), for x below 0, in the form that keeps its digits (Mächler 2012)."""
    chance, rest = np.exp(x.value), -np.expm1(x.value)
    odds = chance / rest
    return x.through((np.where(chance < 0.5, np.log1p(-chance), np.log(rest)), -odds, x.order > 1 and -odds / rest))


def logaddexp(a: Dual, b: Dual) -> Dual:
    gap = a.value - b.value
    odds = np.exp(-np.abs(gap))
    value = np.maximum(a.value, b.value) + np.log1p(odds)
    if not a.order:
        return Dual(value, {}, {}, 0)
    larger = 1 / (1 + odds)
    smaller, ahead = odds * larger, gap > 0
    on_a, on_b = np.where(ahead, larger, smaller), np.where(ahead, smaller, larger)
    second = _added(_scaled(a.second, on_a), _scaled(b.second, on_b))
    if a.order > 1:
        apart = _added(a.first, _scaled(b.first, -1.0))
        second = _added(second, _outer(_scaled(apart, on_a * on_b), apart))
    return Dual(value, _added(_scaled(a.first, on_a), _scaled(b.first, on_b)), second, a.order)


def gammaln(x: Dual) -> Dual:
    return x.through(_log_gamma(x.value, x.order))


def _log_gamma(z: Array, order: int) -> ScalarJet:
    return special.gammaln(z), order and special.digamma(z), order > 1 and _trigamma(z)


def _trigamma(z: Array) -> Array:
    """Eight steps of the recurrence and then the asymptotic series: several times quicker than scipy's zeta."""
    far = 1 / (z + 8)
    series = polynomial.polyval(far * far, [1, 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730])
    return sum((1 / np.square(z + step) for step in range(8)), far * (series + far / 2))


def _with_derivatives(coefficients: Any) -> Array:
    """Return a power series and its first two derivatives as columns, so that one pass sums all three."""
    return np.transpose([np.pad(polynomial.polyder(coefficients, order), (0, order)) for order in range(3)])


_LOG1P_RATIO = _with_derivatives([(-1) ** power / (power + 1) for power in range(9)])
_STIRLING = _with_derivatives([0, 1 / 12, 0, -1 / 360, 0, 1 / 1260, 0, -1 / 1680, 0, 1 / 1188, 0, -691 / 360360])


def _series_near_zero(x: Dual, limit: float, series: Array, direct: Callable[[Array], ScalarJet]) -> Dual:
    """Return a function that has a direct form, which cancels near 0, and a power series there."""
    small = np.abs(x.value) < limit
    if not small.any():
        return x.through(direct(x.value))
    near, large = polynomial.polyval(x.value[small], series[:, : x.order + 1]), ~small
    jet: Any = [np.empty(small.shape) if order <= x.order else None for order in range(3)]
    for part, summed, far in zip(jet, near, direct(x.value[large]) if large.any() else (0, 0, 0), strict=False):
        part[small], part[large] = summed, far
    return x.through(jet)


def log1p_ratio(x: Dual) -> Dual:
    """Return log(1 + x) / x, which is 1 at 0."""

    def direct(z: Array) -> ScalarJet:
        value = np.log1p(z) / z
        if not x.order:
            return value, None, None
        shrink = 1 / (1 + z)
        slope = (shrink - value) / z
        return value, slope, x.order > 1 and -(shrink * shrink + 2 * slope) / z

    return _series_near_zero(x, 0.01, _LOG1P_RATIO, direct)


def stirling_error(inverse: Dual) -> Dual:
    """Return log Γ(z) minus Stirling's formula for it, as a function of 1 / z. It is 0 at 0 (Loader 2000)."""

    def direct(w: Array) -> ScalarJet:
        z, log_w = 1 / w, np.log(w)
        value, first, second = _log_gamma(z, inverse.order)
        slope = first + log_w + w / 2
        return (
            value + (z - 0.5) * log_w + z - 0.5 * np.log(2 * np.pi),
            inverse.order and -slope * z * z,
            inverse.order > 1 and z * z * z * (z * (second - w - w * w / 2) + 2 * slope),
        )

    return _series_near_zero(inverse, 0.08, _STIRLING, direct)
