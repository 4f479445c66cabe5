"""From a parsed expression to the simplest kind of focus that it is."""

import numpy as np

from unitlik.focus.base import Axis, Focus, Level, LinearFocus, ScaleFocus
from unitlik.focus.parser import Node, evaluate, mentions, number, parse
from unitlik.likelihood.base import Likelihood
from unitlik.numerics.arrays import Array
from unitlik.numerics.differences import complex_step
from unitlik.numerics.dual import ScalarJet
from unitlik.numerics.links import Link, Log, Logit, Probit


class _Odds(Link):
    domain = (0.0, np.inf)

    def mean(self, eta: Array) -> ScalarJet:
        rest = 1 / (1 + eta)
        return np.where(eta < 1, eta * rest, 1 - rest), rest**2, -2 * rest**3

    def predictor(self, mean: Array) -> Array:
        return np.where((mean < 0) | (mean > 1), np.nan, mean / (1 - mean))


_MONOTONE: dict[str, Link] = {"exp": Log(), "expit": Logit(), "ndtr": Probit(), "from_odds": _Odds()}
_ONE = number(1)


class ExpressionFocus(Focus):
    """Any expression. It is held as a fraction, whose level sets pass smoothly through its poles."""

    may_branch = is_formula = True

    def __init__(self, label: str, node: Node, size: int, axis: Axis | None = None) -> None:
        self.label, self.axis = label, axis or Axis()
        self.node = node if self.axis.sign > 0 else Node("*", (number(-1), node))
        self.uses = np.array(mentions(node))
        self.fraction = _as_fraction(self.node)
        self.flat_levels = all(_as_linear(part, size) is not None for part in self.fraction)

    def position(self, theta: Array) -> Array:
        return evaluate(self.node, theta)

    def gradient(self, theta: Array) -> Array:
        return self._with_gradient(self.node, theta)[1]

    def level(self, theta: Array, t: Array) -> Level:
        if self.node.kind == "sqrt":
            # A root has no derivative at 0, but what is under it does.
            inner, gradient = self._with_gradient(self.node.arguments[0], theta)
            return Level(inner - t * np.abs(t), gradient, 2 * np.abs(t))
        (top, on_top), (bottom, on_bottom) = (self._with_gradient(part, theta) for part in self.fraction)
        return Level(top - t * bottom, on_top - t[:, None] * on_bottom, bottom)

    def _with_gradient(self, node: Node, theta: Array) -> tuple[Array, Array]:
        gradient = np.zeros(theta.shape)
        gradient[:, self.uses] = complex_step(lambda points: evaluate(node, points), theta, self.uses)
        return evaluate(node, theta) * np.ones(len(theta)), gradient


def expression_focus(text: str, likelihood: Likelihood, label: str | None = None) -> Focus:
    """Return the focus that a parameter's name, or an expression in such names, stands for."""
    names, label = likelihood.names, label or text.strip()
    node = (
        Node("parameter", (names.index(text),)) if text in names else parse(text, names, likelihood.structure.derived)
    )
    uses = np.array(mentions(node), int)
    if not len(uses):
        raise ValueError(f"The focus {text!r} names no parameter. The fit has {', '.join(names[:12])}.")
    for name in {names[each] for each in uses}:
        if names.count(name) > 1:
            raise ValueError(f"Several parameters are called {name!r}. Rename the column and fit again.")
    if len(uses) == 1 and likelihood.parameters[uses[0]].is_scale and (power := _power_of_parameter(node)):
        return ScaleFocus(label, int(uses[0]), power)
    axis, inner = _split_axis(node)
    linear = _as_linear(inner, len(names))
    if linear is not None and not np.isfinite(linear).all():
        raise ValueError(f"The focus {text!r} is not finite: check it for a division by 0.")
    focus = (
        ExpressionFocus(label, inner, len(names), axis)
        if linear is None
        else LinearFocus(label, linear[:-1], linear[-1], axis, uses)
    )
    lower, upper = sorted(axis.sign * end for end in axis.link.domain)
    if isinstance(focus, LinearFocus) and focus.parameter is not None:
        ends = np.array([bound[focus.parameter] for bound in likelihood.bounds])
        lower, upper = np.sort(ends * focus.weights[focus.parameter] + focus.offset).clip(lower, upper)
    focus.limits = lower, upper
    return focus


def _power_of_parameter(node: Node) -> float | None:
    match node:
        case Node("parameter", _):
            return 1.0
        case Node("**", (inner, Node("number", (power,)))) if power > 0:
            return (found := _power_of_parameter(inner)) and found * power
        case Node("sqrt", (inner,)):
            return (found := _power_of_parameter(inner)) and found / 2
    return None


def _split_axis(node: Node) -> tuple[Axis, Node]:
    """Split `a + b * f(inner)`, with f monotone and bounded on some side, into an axis and the inner part."""
    shift, factor, rest = 0.0, 1.0, node
    while factor != 0:
        match rest:
            case Node(kind, (inner,)) if kind in _MONOTONE:
                return Axis(_MONOTONE[kind], shift, factor), inner
            case Node("expm1", (inner,)):
                return Axis(Log(), shift - factor, factor), inner
            case Node("**", (Node("number", (base,)), inner)) if base > 0:
                return Axis(Log(), shift, factor), Node("*", (number(np.log(base)), inner))
            case Node("*" | "/" as kind, (Node("exp", (left,)), Node("exp", (right,)))):
                return Axis(Log(), shift, factor), Node("+" if kind == "*" else "-", (left, right))
            case Node("/", (Node("number", (top,)), Node("exp", (inner,)))) if top != 0:
                return Axis(Log(), shift, factor * top), Node("*", (number(-1.0), inner))
            case Node("*", (Node("number", (by,)), inner) | (inner, Node("number", (by,)))):
                factor *= by
            case Node("/", (inner, Node("number", (by,)))) if by != 0:
                factor /= by
            case Node("+", (Node("number", (by,)), inner) | (inner, Node("number", (by,)))):
                shift += factor * by
            case Node("-", (inner, Node("number", (by,)))):
                shift -= factor * by
            case Node("-", (Node("number", (by,)), inner)):
                shift, factor = shift + factor * by, -factor
            case _:
                break
        rest = inner
    return Axis(), node


def _as_linear(node: Node, size: int) -> Array | None:
    """Return the weights of a linear expression, with its constant last, or None if it is not linear."""
    if node.kind in ("number", "parameter"):
        linear = np.zeros(size + 1)
        linear[-1 if node.kind == "number" else node.arguments[0]] = node.arguments[0] if node.kind == "number" else 1
        return linear
    if node.kind not in ("+", "-", "*", "/"):
        return None
    left, right = (_as_linear(each, size) for each in node.arguments)
    if left is None or right is None:
        return None
    if node.kind in "+-":
        return left + right if node.kind == "+" else left - right
    if not right[:-1].any():
        return left * right[-1] if node.kind == "*" else left / right[-1]
    return right * left[-1] if node.kind == "*" and not left[:-1].any() else None


def _as_fraction(node: Node) -> tuple[Node, Node]:
    """Return a numerator and a denominator, for a ratio that is at most scaled and shifted."""
    if node.kind == "/":
        return node.arguments[0], node.arguments[1]
    if node.kind in ("+", "-", "*"):
        left, right = node.arguments
        (a, b), (c, d) = _as_fraction(left), _as_fraction(right)
        if node.kind != "*" and b == d != _ONE:
            return Node(node.kind, (a, c)), b
        if (b == _ONE) != (d == _ONE):
            bottom = d if b == _ONE else b
            parts = (a, c) if node.kind == "*" else (Node("*", (a, d)), Node("*", (c, b)))
            return Node(node.kind, parts), bottom
    return node, _ONE
