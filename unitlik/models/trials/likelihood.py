"""The likelihood of a trial's costs and effects: in each arm, the cost and then the effect given the cost.

The effect's linear predictor is α + γ'x + slope × (cost - E cost), as in Nixon and Thompson (2005).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from unitlik.likelihood.base import Likelihood, Parameter, SearchHints, Structure
from unitlik.likelihood.capabilities import Traits
from unitlik.models.product import CONCAVE_DROP, Part, Product
from unitlik.models.regressions.density import Columns, Density
from unitlik.models.regressions.regression import Regression
from unitlik.models.trials.densities import EFFECT_FAMILIES, CostAndEffect, CostFamily, EffectAlone
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.design import Predictor
from unitlik.numerics.tolerances import INVOLVED

_PERFECT_FIT = 1e-22
"""A residual variance below this share of the mean square is rounding error."""
Maximiser = Callable[[Likelihood], tuple[Array, float, Array]]
"""Returns a likelihood's maximum: the parameters, the value, and the steps along `basis` that run to infinity."""


class Places(NamedTuple):
    """Where each arm's parameters are: a row per arm. Coefficients are its intercept, then the covariates'."""

    cost: Array
    cost_scale: Array
    effect: Array
    slope: Array
    effect_scale: Array
    """It has no columns for a binary effect."""


class Outcome(NamedTuple):
    """One of a patient's two outcomes."""

    values: Array
    """NaN where it is missing."""
    designs: Array
    """(arms, n, 1 + k): a 1, then each patient's centred covariates as they would be in each arm."""
    covariates: tuple[str, ...]

    def take(self, rows: Array) -> "Outcome":
        return self._replace(values=self.values[rows], designs=self.designs[:, rows])


@dataclass(frozen=True, eq=False)
class Trial:
    """The patients and the model. Every patient has at least one outcome."""

    arms: tuple[str, ...]
    arm: Array
    cost: Outcome
    effect: Outcome
    cost_family: CostFamily
    binary: bool
    common_slope: bool
    control: int
    treated: int

    @property
    def comparison(self) -> str:
        return f"{self.arms[self.treated]} vs {self.arms[self.control]}"

    def take(self, rows: Array) -> "Trial":
        return replace(self, arm=self.arm[rows], cost=self.cost.take(rows), effect=self.effect.take(rows))

    @cached_property
    def layout(self) -> tuple[tuple[Parameter, ...], Places]:
        parameters: list[Parameter] = []

        def add(names: list[str], scale: bool = False) -> Array:
            parameters.extend(Parameter.scale(name) if scale else Parameter(name) for name in names)
            return np.arange(len(parameters) - len(names), len(parameters))

        def per_arm(name: str, scale: bool = False) -> Array:
            return add([f"{name}[{arm}]" for arm in self.arms], scale)[:, None]

        def shared(names: list[str]) -> Array:
            return np.tile(add(names), (len(self.arms), 1))

        def coefficients(name: str, outcome: Outcome) -> Array:
            return np.c_[per_arm(name), shared([f"{name}.{each}" for each in outcome.covariates])]

        places = Places(
            coefficients("cost" if self.cost_family.is_normal else "log_mean_cost", self.cost),
            per_arm(f"cost_{self.cost_family.density.parameter_name}", scale=True),
            coefficients("logit_effect" if self.binary else "effect", self.effect),
            shared(["slope"]) if self.common_slope else per_arm("slope"),
            shared([]) if self.binary else per_arm("effect_sigma", scale=True),
        )
        return tuple(parameters), places

    def part(self, arm: int, density: Density, data: Columns, designs: list[Array], weights: Array | None) -> Part:
        """Return some rows of one arm, with no terms assigned. With only one design, they have only a cost."""
        parameters, places = self.layout
        blocks = [each[arm] for each in places[: 2 if len(designs) == 1 else 4 if self.binary else 5]]
        ends = np.cumsum([len(block) for block in blocks])
        predictors = [
            Predictor(slice(end - len(block), end), designs[k // 2] if k in (0, 2) else None)
            for k, (block, end) in enumerate(zip(blocks, ends, strict=True))
        ]
        own = np.concatenate(blocks)
        model = Regression(
            density, data, predictors, tuple(parameters[each] for each in own), np.ones(len(own)), weights
        )
        return Part(arm, model, own, np.empty(0, int))


class TrialLikelihood(Product):
    """A term per patient. Its parts are the patients of one arm who have the same outcomes recorded.

    It is maximised as it is built, so that real, reduced and simulated data are all checked for separation.
    """

    @quiet
    def __init__(self, trial: Trial, maximise: Maximiser) -> None:
        self._maximise = maximise
        self.trial, (parameters, self.places) = trial, trial.layout
        self.has_cost, self.has_effect = ~np.isnan(trial.cost.values), ~np.isnan(trial.effect.values)
        self._effect = EFFECT_FAMILIES["binary" if trial.binary else "normal"]
        self.complete = self.has_cost & self.has_effect
        self.arms = np.union1d(np.flatnonzero(np.bincount(trial.arm)), [trial.control, trial.treated])
        self.sizes = np.bincount(trial.arm[self.complete], minlength=len(trial.arms))
        self._refuse_small_arms()
        pattern = 4 * trial.arm + self.has_cost + 2 * self.has_effect
        groups = [np.flatnonzero(pattern == each) for each in np.flatnonzero(np.bincount(pattern))]
        super().__init__([self._part(rows, False) for rows in groups], parameters)
        if trial.cost_family.is_normal and not trial.binary:
            self.summed_parts = [self._part(rows, True) for rows in groups]
        work = sum(part.likelihood.n_terms for part in self.summed_parts) * len(parameters) ** 2
        self.hints = SearchHints(cheap_hessian=work < 200_000)
        # Slopes belong to the arms' covariances too, and a lognormal's sigma belongs to its mean.
        spreads = [self.places.slope, self.places.effect_scale]
        spreads += [self.places.cost_scale] * (trial.cost_family.name != "lognormal")
        self.structure = Structure(dispersions=tuple(np.unique(np.concatenate(spreads, axis=None)).tolist()))

        self.start = np.array([float(each.is_scale) for each in parameters])
        self._free: list[Array] = []
        self._unidentified: list[Array] = []
        self._misfit = 0.0  # what the arms would gain from coefficients of their own
        self._initialise_effects(self._initialise_costs())
        self.basis, self._aliased = np.concatenate(self._free, axis=1), np.concatenate(self._unidentified, axis=1)
        self._neutral = self.start
        self._start_at_maximum()

    def _refuse_small_arms(self) -> None:
        for arm in self.arms[self.sizes[self.arms] < 3]:
            raise ValueError(
                f"Arm {self.trial.arms[arm]!r} has {self.sizes[arm]} patients with both a cost and an effect, and "
                "its own variances need at least 3. Correct the label if it is misspelt, or leave the arm out."
            )

    def _part(self, rows: Array, condensed: bool) -> Part:
        trial, arm = self.trial, self.trial.arm[rows[0]]
        columns = [each.designs[arm, rows] for each in (trial.cost, trial.effect)]
        columns += [np.nan_to_num(each.values[rows, None]) for each in (trial.cost, trial.effect)]
        weights = None
        if condensed and len(rows) > 2 * sum(each.shape[1] for each in columns):
            columns, weights = _same_moments(columns)
        designs, cost, effect = columns[:2], columns[2][:, 0], columns[3][:, 0]
        family = self._effect
        if not self.has_effect[rows[0]]:
            density = trial.cost_family.density
            part = trial.part(arm, density, density.columns(cost), designs[:1], weights)
        else:
            kind = CostAndEffect if self.has_cost[rows[0]] else EffectAlone
            part = trial.part(arm, kind(trial.cost_family, family), family.columns(effect, cost=cost), designs, weights)
        return part._replace(terms=rows)

    def _design(self, outcome: Outcome) -> Array:
        """Return the rows' design for all of an outcome's coefficients: an intercept per arm, then covariates."""
        arm = self.trial.arm
        return np.c_[np.eye(len(self.trial.arms))[arm], outcome.designs[arm, np.arange(len(arm)), 1:]]

    def _per_arm(self, values: Array, rows: Array) -> Array:
        """Return each arm's mean of `values` among some rows, or 1 for an arm with no patients."""
        arm, size = self.trial.arm[rows], len(self.trial.arms)
        counts = np.bincount(arm, minlength=size)
        return np.where(counts > 0, np.bincount(arm, values[rows], size) / counts, 1.0)

    def _add_directions(self, places: Array, free: Array, unidentified: Array) -> None:
        for directions, found in ((free, self._free), (unidentified, self._unidentified)):
            found.append(np.zeros((len(self.parameters), directions.shape[1])))
            found[-1][places] = directions

    def _add_coefficient_directions(self, places: Array, design: Array, information: Array) -> None:
        factor = Predictor(slice(None), design, weights=information).factor
        self._add_directions(places, factor.whitening, factor.aliased)

    def _set_scales(self, places: Array, scales: Array) -> None:
        self.start[places] = scales
        steps, present = np.diag(scales / np.sqrt(2 * np.maximum(self.sizes, 1))), self.sizes > 0
        self._add_directions(places, steps[:, present], steps[:, ~present])

    def _least_squares(self, design: Array, y: Array, rows: Array, what: str) -> tuple[Array, Array]:
        """Return the coefficients and each arm's residual variance, and refuse an arm that can fit perfectly."""
        coefficients = Predictor(slice(None), design[rows]).closest(y[rows])
        variances = self._per_arm((y - design @ coefficients) ** 2, rows)
        for arm in self.arms:
            own = rows & (self.trial.arm == arm)
            alone = Predictor(slice(None), design[own][:, design[own].any(axis=0)])
            least = np.mean((y[own] - alone(alone.closest(y[own])[None], slice(None))[0]) ** 2)
            if not least > _PERFECT_FIT * np.mean(y[own] ** 2):
                raise ValueError(
                    f"The {what}s in arm {self.trial.arms[arm]!r} are all equal, or the model fits them perfectly, "
                    "so the likelihood has no maximum. Use fewer covariates, or check the column."
                )
            self._misfit += own.sum() / 2 * np.log(variances[arm] / least)
        return coefficients, variances

    def _initialise_costs(self) -> Array:
        """Set the costs' starting values and directions, and return each patient's cost less its expectation."""
        family, cost, arm = self.trial.cost_family, self.trial.cost.values, self.trial.arm
        design, places = self._design(self.trial.cost), np.unique(self.places.cost)
        y = cost if family.is_normal else np.log(cost)
        coefficients, variances = self._least_squares(design, y, self.has_cost, "cost")
        scales = np.sqrt(variances)
        if family.name == "lognormal":
            coefficients[: len(scales)] += variances / 2
        if family.name == "gamma":
            coefficients[: len(scales)] += np.log(self._per_arm(np.exp(y - design @ coefficients), self.has_cost))
            deviance = np.abs(2 * self._per_arm(design @ coefficients - y, self.has_cost))
            variances = scales = 2 * deviance / (1 + np.sqrt(1 + 2 * deviance / 3))
        self.start[places] = coefficients
        self._add_coefficient_directions(places, design, self.has_cost / variances[arm])
        self._set_scales(self.places.cost_scale[:, 0], scales)
        # On the scale of the mean itself, a log-link likelihood has a smaller concave region.
        skew_factor = 1.0 if family.is_normal else np.maximum(1, variances * (1 + variances / 2))
        self._concave_drop = CONCAVE_DROP * np.min((self.sizes / skew_factor)[self.arms])
        return np.nan_to_num(cost - family.mean(design @ coefficients)[0])

    def _initialise_effects(self, excess: Array) -> None:
        trial, effect, arm = self.trial, self.trial.effect.values, self.trial.arm
        design, places = self._design(trial.effect), np.unique(self.places.effect)
        self.level_arms = self.arms[self._per_arm(effect, self.complete)[self.arms] % 1 == 0] if trial.binary else []
        if trial.binary and np.ptp(effect[self.has_effect & np.isin(arm, [trial.control, trial.treated])]) == 0:
            raise ValueError(
                f"Every patient in the comparison {trial.comparison} has the same effect, so it has no model. "
                "Check the column, or compare the costs alone with a regression."
            )
        # An arm whose binary effects are all the same says nothing of how they go with cost: its slope stays at 0.
        slopes = np.unique(self.places.slope[np.setdiff1d(self.arms, self.level_arms).astype(int)])
        design = np.c_[design, (self.places.slope[arm] == slopes) * excess[:, None]]
        places = np.r_[places, slopes]
        if trial.binary:
            sizes = np.maximum(self.sizes, 1)
            share = (self._per_arm(effect, self.has_effect) * sizes + 0.5) / (sizes + 1)
            self.start[self.places.effect[:, 0]], variances = special.logit(share), 1 / (share * (1 - share))
        else:
            self.start[places], variances = self._least_squares(design, effect, self.complete, "effect")
            self._set_scales(self.places.effect_scale[:, 0], np.sqrt(variances))
        self._add_coefficient_directions(places, design, self.has_effect / variances[arm])

    def _start_at_maximum(self) -> None:
        theta, loglik, unbounded = self._maximise(self)
        running = np.linalg.norm(self.basis @ unbounded, axis=1) > INVOLVED * np.linalg.norm(self.basis, axis=1)
        for arm in self.arms[running[self.places.slope[self.arms, 0]]] if self.trial.binary else ():
            raise ValueError(
                f"In arm {self.trial.arms[arm]!r}, cost and covariates tell exactly who has the effect (separation), "
                f"so its slope is infinite. Use {'' if self.trial.common_slope else 'common_slope=True or '}"
                "effect_family='normal', which compares the plain proportions."
            )
        if not unbounded.size:
            self.start = self._neutral = theta
        self.hints = replace(self.hints, unimodal_above=loglik + self._misfit - self._concave_drop)

    def starts(self) -> Array:
        """Far from the estimate, the misfit may go to either arm, as a larger variance."""
        found = np.tile(self.start, (2, 1))
        for start, arm in zip(found, (self.trial.control, self.trial.treated), strict=True):
            start[np.r_[self.places.cost_scale[arm], self.places.effect_scale[arm]]] *= 5
        return found

    def rivals(self, theta: Array) -> Array:
        """Return the points with about the same increments as `theta`, at which only one arm has left its estimates."""
        trial, places, link = self.trial, self.places, self.trial.cost_family.density.link
        pair = np.array([trial.control, trial.treated])
        found, moves = np.tile(self.start, (2, 1)), []
        for intercepts, own in ((places.cost[pair, 0], link), (places.effect[pair, 0], self._effect.link)):
            best, present = own.mean(self.start[intercepts])[0], own.mean(theta[intercepts])[0]
            moves.append((present - best) - (present - best)[::-1])
            found[[0, 1], intercepts] = own.predictor(best + moves[-1])
        for start, arm, on_cost, on_effect in zip(found, pair, *moves, strict=True):
            scale, misfit = places.cost_scale[arm], start[places.cost[arm, 0]] - self.start[places.cost[arm, 0]]
            start[scale] = (
                start[scale] + misfit**2 if trial.cost_family.name == "gamma" else np.hypot(start[scale], misfit)
            )
            scale = places.effect_scale[arm]
            start[scale] = np.hypot(start[scale], on_effect - start[places.slope[arm]] * on_cost)
        return np.where(np.isfinite(found).all(axis=1, keepdims=True), found, self.starts())

    def take(self, rows: Array) -> Likelihood:
        return TrialLikelihood(self.trial.take(rows), self._maximise)

    @quiet
    def simulate(self, theta: Array, rng: np.random.Generator) -> Likelihood:
        trial, places, arm = self.trial, self.places, self.trial.arm
        eta = self._design(trial.cost) @ theta[np.unique(places.cost)]
        cost = trial.cost_family.draw(eta, theta[places.cost_scale[arm, 0]], rng)
        expected = self._design(trial.effect) @ theta[np.unique(places.effect)]
        expected += theta[places.slope[arm, 0]] * (cost - trial.cost_family.mean(eta)[0])
        effect: Any
        if trial.binary:
            effect = rng.binomial(1, special.expit(expected))
        else:
            effect = rng.normal(expected, theta[places.effect_scale[arm, 0]])
        costs = trial.cost._replace(values=np.where(self.has_cost, cost, np.nan))
        effects = trial.effect._replace(values=np.where(self.has_effect, effect, np.nan))
        return TrialLikelihood(replace(trial, cost=costs, effect=effects), self._maximise)

    @property
    def traits(self) -> Traits:
        return Traits(several_outcomes=True)

    def baselines(self, uses: Array) -> list[Array]:
        """Return a baseline for each outcome. A site's level of it is common to the arms."""
        by_part = self._baselines_by_part()
        outcomes = range(max(map(len, by_part)))
        return [np.max([found[k] for found in by_part if len(found) > k], axis=0) for k in outcomes]


def _same_moments(columns: list[Array]) -> tuple[list[Array], Array]:
    """Return a few weighted rows with the same sums and sums of products, which is all that a normal model reads."""
    table = np.concatenate(columns, axis=1)
    centre, (length, width) = table.mean(axis=0), table.shape
    root = np.linalg.qr(table - centre, mode="r") * np.sqrt(width / length)
    ends = np.cumsum([each.shape[1] for each in columns])[:-1]
    return np.split(centre + np.r_[root, -root], ends, axis=1), np.full(2 * width, length / (2 * width))
