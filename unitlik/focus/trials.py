"""The foci of a cost-effectiveness fit. Each compares two arms' marginal means, on the original scale.

Net monetary benefit is k ΔE - ΔC (Stinnett and Mullahy 1998). The ratio ΔC / ΔE is profiled through the constraint
ΔC - t ΔE = 0, as in Fieller's (1954) method.
"""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from unitlik.focus.base import Axis, Focus, FocusRequest, Level, LinearFocus
from unitlik.likelihood.base import Derivatives, Likelihood
from unitlik.likelihood.source import Source
from unitlik.models.product import Part
from unitlik.models.regressions.density import Density
from unitlik.models.trials.densities import Chance, ExpectedCost
from unitlik.models.trials.likelihood import TrialLikelihood
from unitlik.models.trials.trial import Trial
from unitlik.numerics.arrays import ALL, Array, Rows
from unitlik.numerics.links import Log
from unitlik.numerics.subsampling import subsample

_SHORT_OF_CERTAIN = 1e-7
"""How near to 1 or -1 a difference in probabilities is followed. No finite logits reach those."""
_ZERO_INCREMENT = 1e-9
"""In standard deviations of the outcome: an increment this small is rounding error."""
_DIFFERENCES: "WeakKeyDictionary[Trial, dict[tuple[bool, int], Increment]]" = WeakKeyDictionary()
_T = TypeVar("_T")


def _with(original: _T, **attributes: object) -> _T:
    """Return a copy with these attributes, or the original if it has them already."""
    if all(getattr(original, name) == value for name, value in attributes.items()):
        return original
    changed = copy(original)
    vars(changed).update(attributes)
    return changed


class _Averages:
    """One average over the patients, at the parameters of each of some arms. They share each pass over the rows."""

    def __init__(self, model: Likelihood, shares: Array, on_rows: Callable[[Rows, Array], Part]) -> None:
        self.model, self.shares, self.on_rows = model, shares, on_rows
        self.places, self.signs = np.empty((0, len(model.parameters)), int), np.empty(0)
        self._last: tuple[bytes, Derivatives] | None = None
        self._values: dict[bytes, Array] = {}

    def add(self, places: Array, sign: float) -> None:
        self.places, self.signs = np.r_[self.places, places[None]], np.r_[self.signs, sign]

    def _points(self, theta: Array) -> Array:
        return theta[:, self.places].swapaxes(0, 1).reshape(-1, self.places.shape[1])

    def near(self, theta: Array) -> "_Averages":
        found = subsample(len(self.shares), lambda: self.model.terms(self._points(theta)))
        if found is None:
            return self
        rows, factors = found
        return _with(self, model=self.on_rows(rows, self.shares[rows] * factors).likelihood, _last=None, _values={})

    def value(self, theta: Array) -> Array:
        """A search along one coefficient moves only one arm, so the last values of each are kept."""
        by_arm, known = theta[:, self.places].swapaxes(0, 1), self._values
        keys = [each.tobytes() for each in by_arm]
        if moved := [arm for arm, key in enumerate(keys) if key not in known]:
            found = self.model.terms(np.concatenate(by_arm[moved])).sum(axis=1).reshape(len(moved), -1)
            known = known | {keys[arm]: each for arm, each in zip(moved, found, strict=True)}
        self._values = {key: known[key] for key in keys}
        return self.signs @ [known[key] for key in keys]

    def derivatives(self, theta: Array, order: int) -> Derivatives:
        """Return those of each arm's average in its own parameters. Solvers ask for a curvature and then its level."""
        last = self._last
        if last is None or last[0] != theta.tobytes() or (order > 1 and not last[1].hessian.size):
            found = self.model.derivatives(self._points(theta), np.eye(self.places.shape[1]), order)
            by_arm = (each.reshape(len(self.signs), len(each) // len(self.signs), *each.shape[1:]) for each in found)
            self._last = last = theta.tobytes(), Derivatives(*by_arm)
        return last[1]


def _averaged_rows(
    trial: Trial, arm: int, mean: Density, designs: Sequence[Array], effect: float, rows: Rows, shares: Array
) -> Part:
    data = trial.effect_family.columns(np.full(len(shares), effect))
    return trial.part(arm, mean, data, [each[rows] for each in designs], shares)


class Increment:
    """A sum of the means that an outcome would have if all the patients were in one arm, over (arm, sign) pairs.

    With `short_of` 1 or -1, it is the distance of a difference in probabilities from that limit, without cancellation.
    """

    def __init__(self, trial: Trial, of_cost: bool, arms: Iterable[tuple[int, float]], short_of: int = 0) -> None:
        parameters, places = trial.layout
        outcome = trial.cost if of_cost else trial.effect
        self.weights, self.offset = np.zeros(len(parameters)), 0.0
        self.parts: list[_Averages] = []
        described: dict[object, _Averages] = {}
        linear, intercepts = trial.cost_family.is_normal if of_cost else not trial.binary, []
        for arm, sign in arms:
            coefficients = places[arm].cost if of_cost else places[arm].effect
            intercepts.append(coefficients[:1])
            if not len(coefficients):
                self.offset += sign * trial.fixed_cost[arm]
                continue
            if linear:
                self.weights[coefficients] += sign * outcome.designs[arm].mean(axis=0)
                continue
            designs = [trial.cost.designs[arm]] + [trial.effect.designs[arm]] * (not of_cost)
            rows = np.ascontiguousarray(np.concatenate(designs, axis=1))
            _, first, counts = np.unique(rows.view(f"V{rows[0].nbytes}"), return_index=True, return_counts=True)
            distinct = rows[first]
            designs = np.split(distinct, [designs[0].shape[1]], axis=1)[: len(designs)]
            mean = ExpectedCost() if of_cost else Chance(trial.density(arm, np.nan, True))
            on_rows = partial(_averaged_rows, trial, arm, mean, designs, float(sign != short_of))
            part = on_rows(ALL, shares := counts / counts.sum())
            form = rows.tobytes(), len(part.places), trial.two_part[arm], sign != short_of
            if form not in described:
                described[form] = _Averages(part.likelihood, shares, on_rows)
                self.parts.append(described[form])
            described[form].add(part.places, 1 if short_of else sign)
        averaged = [each for part in self.parts for each in part.places]
        used = [np.concatenate(intercepts)[:1], np.flatnonzero(self.weights), *averaged]
        self.uses = _in_order(used)
        self.rounding = _ZERO_INCREMENT * float(np.nanstd(outcome.values))
        """An increment this small is 0: its sign would depend on the order of the rows."""

    def value(self, theta: Array) -> Array:
        return sum((part.value(theta) for part in self.parts), theta @ self.weights + self.offset)

    def near(self, theta: Array) -> "Increment":
        return _with(self, parts=[part.near(theta) for part in self.parts])

    def rounded(self, theta: Array) -> Array:
        value = self.value(theta)
        return np.where(np.abs(value) < self.rounding, 0.0, value)

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        count, size = len(theta), basis.shape[1]
        value, gradient = theta @ self.weights + self.offset, np.tile(self.weights @ basis, (count, 1))
        hessian = np.zeros((count, size, size) if order > 1 else 0)
        for part in self.parts:
            own, moves = part.derivatives(theta, order), basis[part.places]
            signed = part.signs[:, None, None] * moves
            value, gradient = value + part.signs @ own.value, gradient + (own.gradient @ signed).sum(axis=0)
            if order > 1:
                hessian += (moves.swapaxes(1, 2)[:, None] @ own.hessian @ signed[:, None]).sum(axis=0)
        return Derivatives(value, gradient, hessian)


def _in_order(places: list[Array]) -> Array:
    return np.array(list(dict.fromkeys(np.concatenate(places).tolist())), int)


def _difference(trial: Trial, of_cost: bool, short_of: int = 0) -> Increment:
    """Return the treated arm's mean less the control's. Each value of k asks for it, so it is built only once."""
    known = _DIFFERENCES.setdefault(trial, {})
    if (of_cost, short_of) not in known:
        known[of_cost, short_of] = Increment(trial, of_cost, zip(trial.pair, (1.0, -1.0), strict=True), short_of)
    return known[of_cost, short_of]


def _raw_difference(trial: Trial) -> float:
    treated, control = (np.nanmean(trial.effect.values[trial.arm == arm]) for arm in trial.pair)
    return float(treated - control)


class _OfTrial(Focus):
    request: "Comparison"
    trial: Trial

    def take(self, rows: Array) -> Focus:
        return self.request.of(self.trial.take(rows))

    def merged(self, others: Sequence[Any]) -> Focus | None:
        return self.request.of(self.trial.then(tuple(each.trial for each in others)))


class _LinearContrast(_OfTrial, LinearFocus):
    pass


class _Contrast(_OfTrial):
    """A weighted sum of the increments."""

    def __init__(self, label: str, increments: list[tuple[float, Increment]]) -> None:
        self.label, self.increments = label, increments
        self.uses = _in_order([each.uses for _, each in increments])

    def near(self, theta: Array) -> Focus:
        return _with(self, increments=[(weight, each.near(theta)) for weight, each in self.increments])

    def position(self, theta: Array) -> Array:
        return np.sum([weight * each.value(theta) for weight, each in self.increments], axis=0)

    def gradient(self, theta: Array) -> Array:
        return self.level(theta, np.zeros(len(theta))).gradient

    def level(self, theta: Array, t: Array) -> Level:
        residual, gradient = -t, np.zeros(theta.shape)
        for weight, each in self.increments:
            found = each.derivatives(theta, np.eye(theta.shape[1]), 1)
            residual, gradient = residual + weight * found.value, gradient + weight * found.gradient
        return Level(residual, gradient, np.ones(len(theta)))

    def curvatures(self, theta: Array, t: Array, basis: Array, steps: Array) -> Array:
        return np.sum([weight * each.derivatives(theta, basis, 2).hessian for weight, each in self.increments], axis=0)


class _NearCertain(_OfTrial):
    """The difference in chances where one arm all had the effect and the other none: 1 or -1 is at infinity."""

    def __init__(self, label: str, trial: Trial, side: int) -> None:
        self.label, self.gap, self.axis = label, _difference(trial, False, side), Axis(Log(), side, -side)
        self.uses, opposite = self.gap.uses, float(self.axis.position(-0.999 * side))
        self.limits = (opposite, np.inf) if side > 0 else (-np.inf, opposite)

    def position(self, theta: Array) -> Array:
        return self.axis.sign * np.log(self.gap.value(theta))

    def gradient(self, theta: Array) -> Array:
        gap = self.gap.derivatives(theta, np.eye(theta.shape[1]), 1)
        return self.axis.sign * gap.gradient / gap.value[:, None]

    def curvatures(self, theta: Array, t: Array, basis: Array, steps: Array) -> Array:
        gap, gradient, hessian = self.gap.derivatives(theta, basis, 2)
        relative = gradient / gap[:, None]
        return self.axis.sign * (hessian / gap[:, None, None] - relative[:, :, None] * relative[:, None, :])


class _Ratio(_OfTrial):
    """The ratio is at t where net benefit at k = t is 0, which stays smooth where the effects are equal."""

    may_branch = connected_levels = True

    def __init__(self, label: str, cost: Increment, effect: Increment) -> None:
        self.label, self.cost, self.effect = label, cost, effect
        self.uses, self.flat_levels = _in_order([cost.uses, effect.uses]), not (cost.parts or effect.parts)

    def near(self, theta: Array) -> Focus:
        return _with(self, cost=self.cost.near(theta), effect=self.effect.near(theta))

    def position(self, theta: Array) -> Array:
        cost = self.cost.rounded(theta)
        return np.where(cost == 0, 0.0, cost / self.effect.rounded(theta))

    def gradient(self, theta: Array) -> Array:
        level = self.level(theta, self.position(theta))
        return level.gradient / level.rate[:, None]

    def residual(self, theta: Array, t: float) -> Array:
        return self.cost.value(theta) - t * self.effect.value(theta)

    def level(self, theta: Array, t: Array) -> Level:
        cost, effect = (each.derivatives(theta, np.eye(theta.shape[1]), 1) for each in (self.cost, self.effect))
        return Level(cost.value - t * effect.value, cost.gradient - t[:, None] * effect.gradient, effect.value)

    def curvatures(self, theta: Array, t: Array, basis: Array, steps: Array) -> Array:
        cost, effect = (each.derivatives(theta, basis, 2).hessian for each in (self.cost, self.effect))
        return cost - t[:, None, None] * effect

    def contrast_at(self, t: float) -> Focus:
        return (incremental_effect() if np.isinf(t) else nmb(t)).of(self.trial)


@dataclass(frozen=True)
class Comparison(FocusRequest):
    """`on_effect` × incremental effect + `on_cost` × incremental cost, or with neither weight their ratio."""

    name: str
    on_effect: float = 0.0
    on_cost: float = 0.0

    def resolve(self, source: Source) -> Focus:
        if not isinstance(source.likelihood, TrialLikelihood):
            raise ValueError(
                f"The focus {self.name!r} needs both the costs and the effects of a trial, and this fit is "
                f"{source.description!r}. Fit with unitlik.cost_effectiveness."
            )
        return self.of(source.likelihood.trial)

    def of(self, trial: Trial) -> Focus:
        label = f"{self.name} ({trial.comparison})"
        weighted = ((self.on_effect, False), (self.on_cost, True))
        increments = [(weight, _difference(trial, of_cost)) for weight, of_cost in weighted if weight]
        focus: _OfTrial
        if not increments:
            focus = _Ratio(label, _difference(trial, True), _difference(trial, False))
        elif trial.binary and not self.on_cost and abs(side := _raw_difference(trial)) == 1:
            focus = _NearCertain(label, trial, int(side))
        elif any(each.parts for _, each in increments):
            focus = _Contrast(label, increments)
            if not self.on_cost:
                focus.limits = (-1 + _SHORT_OF_CERTAIN, 1 - _SHORT_OF_CERTAIN)
        else:
            weights = np.sum([weight * each.weights for weight, each in increments], axis=0)
            offset = sum(weight * each.offset for weight, each in increments)
            focus = _LinearContrast(label, weights, offset, uses=_in_order([each.uses for _, each in increments]))
        focus.request, focus.trial = self, trial
        focus.has_contrast = all((trial.arm == arm).any() for arm in trial.pair)
        return focus


def nmb(k: float) -> Comparison:
    """Return the focus on incremental net monetary benefit: k × incremental effect − incremental cost.

    Parameters
    ----------
    k
        What one unit of effect is worth, in the costs' currency. If the effect is a harm, make it negative.

    See Also
    --------
    cost_effectiveness : Has an example.
    """
    if isinstance(k, bool) or not isinstance(k, Real) or not np.isfinite(float(k)):
        raise ValueError(
            f"k must be one finite number, the worth of a unit of effect, such as 20000, not {k!r}. "
            "For several values, use the fit's net_benefit()."
        )
    return Comparison(f"net benefit at k = {float(k):,.10g}", float(k), -1.0)


def icer() -> Comparison:
    """Return the focus on the incremental cost-effectiveness ratio: incremental cost / incremental effect.

    Its confidence set is the values of k at which net benefit may be 0. If the effects may be equal, that is
    two rays or the whole line, and ``conf_int().pieces`` says which.
    """
    return Comparison("ICER")


def incremental_cost() -> Comparison:
    """Return the focus on the treated arm's mean cost less the control arm's."""
    return Comparison("incremental cost", on_cost=1.0)


def incremental_effect() -> Comparison:
    """Return the focus on the treated arm's mean effect less the control arm's."""
    return Comparison("incremental effect", on_effect=1.0)
