"""A focus that reads the rows, such as an average effect, averaged over imputed data sets as well."""

from collections.abc import Sequence

import numpy as np

from unitlik.focus.base import Focus, Level, LinearFocus
from unitlik.numerics.arrays import Array


class _OverImputations(Focus):
    parts: Sequence[Focus]

    def take(self, rows: Array) -> Focus:
        taken = [part.take(rows) for part in self.parts]
        return self if all(new is old for new, old in zip(taken, self.parts, strict=True)) else mean_focus(taken)

    def contrast_at(self, t: float) -> Focus | None:
        contrasts = [each for part in self.parts if (each := part.contrast_at(t)) is not None]
        return mean_focus(contrasts) if contrasts else None


class _LinearMean(_OverImputations, LinearFocus):
    def __init__(self, parts: Sequence[LinearFocus]) -> None:
        first, self.parts, self.predicts = parts[0], parts, parts[0].predicts
        weights, offset = np.mean([part.weights for part in parts], axis=0), np.mean([part.offset for part in parts])
        sign = first.axis.sign
        LinearFocus.__init__(self, first.label, sign * weights, sign * float(offset), first.axis, _uses(parts))


class _Mean(_OverImputations):
    """The mean of the positions. A quotient, such as an ICER, is the mean numerator over the mean denominator."""

    def __init__(self, parts: Sequence[Focus]) -> None:
        first, self.parts, self.uses = parts[0], parts, _uses(parts)
        self.label, self.axis, self.limits = first.label, first.axis, first.limits
        self.predicts, self.averages_chances = first.predicts, first.averages_chances
        self.flat_levels = all(part.flat_levels for part in parts)
        self.may_branch = any(part.may_branch for part in parts)
        self.no_pole, self.connected_levels, self.saturates = first.no_pole, first.connected_levels, first.saturates
        merged = first.merged(parts[1:])
        self._summed = parts if merged is None else [merged]
        self._is_quotient = first.may_branch and not first.has_branches

    def position(self, theta: Array) -> Array:
        if not self._is_quotient:
            return np.mean([part.position(theta) for part in self._summed], axis=0)
        at_zero = self.level(theta, np.zeros(len(theta)))
        return at_zero.residual / at_zero.rate

    def gradient(self, theta: Array) -> Array:
        level = self.level(theta, self.position(theta) if self._is_quotient else np.zeros(len(theta)))
        return level.gradient / level.rate[:, None]

    def level(self, theta: Array, t: Array) -> Level:
        levels = [part.level(theta, t) for part in self._summed]
        return Level(*(np.mean(each, axis=0) for each in zip(*levels, strict=True)))

    def curvatures(self, theta: Array, t: Array, basis: Array, steps: Array) -> Array:
        return np.mean([part.curvatures(theta, t, basis, steps) for part in self._summed], axis=0)

    def check_limit(self, theta: Array, spread: Array, natural: Array) -> None:
        for part in self.parts:
            part.check_limit(theta, spread, natural)


def _uses(parts: Sequence[Focus]) -> Array:
    return np.array(list(dict.fromkeys(np.concatenate([part.uses for part in parts]).tolist())))


def mean_focus(parts: Sequence[Focus]) -> Focus:
    """Return the mean of each imputation's own version of one focus."""
    first = parts[0]
    for part in parts:
        if part.label != first.label or type(part.axis.link) is not type(first.axis.link):
            raise ValueError(
                f"The focus is {first.label!r} in one imputed data set, but has another name or scale in another "
                f"({part.label!r}). Give its values yourself, or write it as an expression in the parameters."
            )
    linear = [part for part in parts if isinstance(part, LinearFocus)]
    return _LinearMean(linear) if len(linear) == len(parts) else _Mean(parts)


def foci_of(focus: Focus, count: int = 1) -> Sequence[Focus]:
    """Return a focus's version in each imputation. One that reads only the parameters is the same in all `count`."""
    return focus.parts if isinstance(focus, _OverImputations) else [focus] * count
