"""The likelihood of a trial's costs and effects: in each arm, the cost and then the effect given the cost.

The effect's linear predictor is α + γ'x + slope × (cost - E cost), as in Nixon and Thompson (2005).
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import linalg, special

from unitlik.likelihood.base import Likelihood, SearchHints, Structure, TermDerivatives, coordinates
from unitlik.likelihood.capabilities import Centring, Traits
from unitlik.models.product import CONCAVE_DROP, Part, Product
from unitlik.models.trials.pearson import excessive_scales
from unitlik.models.trials.trial import Trial
from unitlik.numerics.arrays import ALL, Array, Rows, quiet, scattered
from unitlik.numerics.design import Predictor
from unitlik.numerics.tolerances import INVOLVED
from unitlik.wording import counted

_PERFECT_FIT = 1e-22
"""A residual variance below this share of the mean square is rounding error."""
# With up to so many patients in an arm its ridge is curved, and with a quarter as many there may be several maxima.
_SMALL_ARM = 200
# The number of scattered starts, and their spreads in standard errors.
_SCATTERED, _SPREADS = 48, (2, 4, 8)
_DRAWN_DROP = 4.5
Maximiser = Callable[[Likelihood, Array, Array], Sequence[Any]]
"""Returns the distinct maxima, best first, from a likelihood's `start` and others that differ in some parameters."""


class TrialLikelihood(Product):
    """A term per patient. Its parts are the patients of one arm who have the same outcomes recorded.

    It is maximised as it is built, so that real, reduced and simulated data are all checked for separation.
    """

    _last_derivatives: tuple[bytes, TermDerivatives] | None = None

    @quiet
    def __init__(self, trial: Trial, maximise: Maximiser, known: Array | None = None) -> None:
        """`known` are the several maxima of the fit that drew these data. They take the place of a wide search."""
        self._maximise = maximise
        self.trial, (parameters, self.places) = trial, trial.layout
        self.has_cost, self.has_effect = ~np.isnan(trial.cost.values), ~np.isnan(trial.effect.values)
        fixed, zero = ~np.isnan(trial.fixed_cost)[trial.arm], trial.two_part[trial.arm] & (trial.cost.values == 0)
        self.complete, self._in_family = (self.has_cost | fixed) & self.has_effect, self.has_cost & ~fixed & ~zero
        self.arms = np.union1d(np.flatnonzero(np.bincount(trial.arm)), trial.compared)
        self.sizes, self.cost_sizes = self._count(self.complete), self._count(self._in_family)
        self._refuse_small_arms()
        pattern = 8 * trial.arm + np.where(fixed, 0, self.has_cost + 2 * self.has_effect + 4 * zero)
        groups = [np.flatnonzero(pattern == each) for each in np.flatnonzero(np.bincount(pattern))]
        super().__init__([self._part(rows, False) for rows in groups], parameters)
        if trial.cost_family.is_normal and not trial.binary:
            self.summed_parts = [self._part(rows, True) for rows in groups]
        work = sum(part.likelihood.n_terms for part in self.summed_parts) * len(parameters) ** 2
        self.hints = SearchHints(cheap_hessian=work < 200_000)
        # Slopes belong to the arms' covariances too, and a lognormal's sigma belongs to its mean.
        spreads = ["slope", "effect_scale"] + ["cost_scale"] * (trial.cost_family.name != "lognormal")
        self.structure = Structure(dispersions=tuple(self._all(*spreads).tolist()))

        self.start = np.array([float(each.is_scale) for each in parameters])
        self._free: list[Array] = []
        self._unidentified: list[Array] = []
        self._misfit = 0.0  # what the arms would gain from coefficients of their own
        self._concave_drop = CONCAVE_DROP * self.sizes[self.arms].min()
        if self._in_family.any():
            self._initialise_costs()
        self._initialise_zeros()
        self._initialise_effects(np.nan_to_num(trial.cost.values - self._expected_costs(self.start)))
        self.basis, self._aliased = np.concatenate(self._free, axis=1), np.concatenate(self._unidentified, axis=1)
        self._neutral = self.start
        self._start_at_maximum(known)

    def _count(self, rows: Array) -> Array:
        return np.bincount(self.trial.arm[rows], minlength=len(self.trial.arms))

    def _refuse_small_arms(self) -> None:
        for arm in self.arms[self.sizes[self.arms] < 3]:
            raise ValueError(
                f"Arm {self.trial.arms[arm]!r} has {self.sizes[arm]} patients with both a cost and an effect, and "
                "its own variances need at least 3. Correct the label if it is misspelt, or leave the arm out."
            )
        for arm in self.arms[(self.trial.two_part & (self.cost_sizes < 3))[self.arms]]:
            raise ValueError(
                f"Arm {self.trial.arms[arm]!r} has {counted(self.cost_sizes[arm], 'cost')} above 0, and their "
                f"{self.trial.cost_family.name} distribution needs at least 3. Use cost_family='normal'."
            )

    def _part(self, rows: Array, condensed: bool) -> Part:
        trial, arm = self.trial, self.trial.arm[rows[0]]
        has_effect = self.has_effect[rows]
        columns = [each.designs[arm, rows] for each in (trial.cost, trial.effect)]
        columns += [np.nan_to_num(each.values[rows, None]) for each in (trial.cost, trial.effect)]
        # Where the cost is fixed, a patient with no effect has a term of 0.
        weights = None if has_effect.all() or len(self.places[arm].cost) else has_effect * 1.0
        if condensed and weights is None and len(rows) > 2 * sum(each.shape[1] for each in columns):
            columns, weights = _same_moments(columns)
        designs, cost, effect = columns[:2], columns[2][:, 0], columns[3][:, 0]
        density = trial.density(arm, trial.cost.values[rows[0]], bool(has_effect.any()))
        if has_effect.any():
            part = trial.part(arm, density, trial.effect_family.columns(effect, cost=cost), designs, weights)
        else:
            part = trial.part(arm, density, trial.cost_family.density.columns(cost), designs[:1], weights)
        return part._replace(terms=rows)

    def _all(self, *kinds: str) -> Array:
        """Return the positions of all the arms' parameters of some kinds."""
        return np.unique(np.concatenate([getattr(own, kind) for own in self.places for kind in kinds]))

    def _firsts(self, kind: str) -> tuple[Array, Array]:
        """Return the arms that have parameters of a kind, and the position of each one's first."""
        found = [(arm, block[0]) for arm, own in enumerate(self.places) if len(block := getattr(own, kind))]
        arms, places = np.array(found, int).reshape(-1, 2).T
        return arms, places

    def _design(self, kind: str) -> Array:
        """Return the rows' design for `_all` the parameters of a kind. It is 0 in an arm that has none."""
        trial, places = self.trial, self._all(kind)
        outcome = {"cost": trial.cost, "any_cost": trial.cost, "effect": trial.effect}.get(kind)
        design = np.zeros((len(trial.arm), len(places)))
        for arm in self._firsts(kind)[0]:
            rows, columns = np.flatnonzero(trial.arm == arm), np.searchsorted(places, getattr(self.places[arm], kind))
            design[rows[:, None], columns] = 1 if outcome is None else outcome.designs[arm, rows]
        return design

    def _predictor(self, kind: str, theta: Array) -> Array:
        return self._design(kind) @ theta[self._all(kind)]

    def _chances_of_cost(self, theta: Array) -> Array:
        return np.where(self.trial.two_part[self.trial.arm], special.expit(self._predictor("any_cost", theta)), 1.0)

    def _expected_costs(self, theta: Array) -> Array:
        fixed = self.trial.fixed_cost[self.trial.arm]
        means = self._chances_of_cost(theta) * self.trial.cost_family.mean(self._predictor("cost", theta))[0]
        return np.where(np.isnan(fixed), means, fixed)

    def _per_arm(self, values: Array, rows: Array) -> Array:
        """Return each arm's mean of `values` among some rows, or 1 for an arm with no patients."""
        counts = self._count(rows)
        return np.where(counts > 0, np.bincount(self.trial.arm[rows], values[rows], len(counts)) / counts, 1.0)

    def _add_directions(self, places: Array, free: Array, unidentified: Array) -> None:
        for directions, found in ((free, self._free), (unidentified, self._unidentified)):
            found.append(np.zeros((len(self.parameters), directions.shape[1])))
            found[-1][places] = directions

    def _add_coefficient_directions(self, places: Array, design: Array, information: Array) -> None:
        factor = Predictor(slice(None), design, weights=information).factor
        self._add_directions(places, factor.whitening, factor.aliased)

    def _set_scales(self, kind: str, scales: Array, sizes: Array) -> None:
        arms, places = self._firsts(kind)
        self.start[places] = scales[arms]
        steps, present = np.diag((scales / np.sqrt(2 * np.maximum(sizes, 1)))[arms]), sizes[arms] > 0
        self._add_directions(places, steps[:, present], steps[:, ~present])

    def _set_logits(self, kind: str, happened: Array, known: Array) -> Array:
        """Start each arm's logit at its share of events, and return the variance of a logit from one patient."""
        (arms, places), sizes = self._firsts(kind), np.maximum(self._count(known), 1)
        share = (self._per_arm(happened, known) * sizes + 0.5) / (sizes + 1)
        self.start[places] = special.logit(share[arms])
        return 1 / (share * (1 - share))

    def _least_squares(self, design: Array, y: Array, rows: Array, what: str) -> tuple[Array, Array]:
        """Return the coefficients and each arm's residual variance, and refuse an arm that can fit perfectly."""
        coefficients = Predictor(slice(None), design[rows]).closest(y[rows])
        variances = self._per_arm((y - design @ coefficients) ** 2, rows)
        for arm in np.flatnonzero(self._count(rows)):
            own = rows & (self.trial.arm == arm)
            alone = Predictor(slice(None), design[own][:, design[own].any(axis=0)])
            least = np.mean((y[own] - alone(alone.closest(y[own])[None], slice(None))[0]) ** 2)
            if not least > _PERFECT_FIT * np.mean(y[own] ** 2):
                is_price, way_out = what == "cost" and bool(self.trial.two_part[arm]), " or cost_family='normal'"
                raise ValueError(
                    f"The {what}s{' above 0' * is_price} in arm {self.trial.arms[arm]!r} are all equal, or the model "
                    "fits them perfectly, so the likelihood has no maximum. Use fewer covariates"
                    f"{way_out * is_price}, or check the column."
                )
            self._misfit += own.sum() / 2 * np.log(variances[arm] / least)
        return coefficients, variances

    def _initialise_costs(self) -> None:
        family, cost, rows = self.trial.cost_family, self.trial.cost.values, self._in_family
        design, places, arms = self._design("cost"), self._all("cost"), self._firsts("cost")[0]
        y = cost if family.is_normal else np.log(cost)
        coefficients, variances = self._least_squares(design, y, rows, "cost")
        scales = np.sqrt(variances)
        if family.name == "lognormal":
            coefficients[: len(arms)] += variances[arms] / 2
        if family.name == "gamma":
            coefficients[: len(arms)] += np.log(self._per_arm(np.exp(y - design @ coefficients), rows)[arms])
            deviance = np.abs(2 * self._per_arm(design @ coefficients - y, rows))
            variances = scales = 2 * deviance / (1 + np.sqrt(1 + 2 * deviance / 3))
        self.start[places] = coefficients
        self._add_coefficient_directions(places, design, rows / variances[self.trial.arm])
        self._set_scales("cost_scale", scales, self.cost_sizes)
        # On the scale of the mean itself, a log-link likelihood has a smaller concave region.
        skew_factor = 1.0 if family.is_normal else np.maximum(1, variances * (1 + variances / 2))
        sizes = np.where(self.cost_sizes > 0, np.minimum(self.sizes, self.cost_sizes) / skew_factor, self.sizes)
        self._concave_drop = CONCAVE_DROP * np.min(sizes[self.arms])

    def _initialise_zeros(self) -> None:
        if self.trial.two_part.any():
            variances = self._set_logits("any_cost", self._in_family, self.has_cost)[self.trial.arm]
            self._add_coefficient_directions(self._all("any_cost"), self._design("any_cost"), self.has_cost / variances)

    def _initialise_effects(self, excess: Array) -> None:
        trial, effect, arm = self.trial, self.trial.effect.values, self.trial.arm
        same = self._per_arm(effect, self.complete)[self.arms] % 1 == 0
        self.level_arms = self.arms[same & np.isnan(trial.fixed_cost[self.arms]) & trial.binary]
        if trial.binary and np.ptp(effect[self.has_effect & np.isin(arm, trial.compared)]) == 0:
            raise ValueError(
                f"Every patient in the comparison {trial.comparison} has the same effect, so it has no model. "
                "Check the column, or compare the costs alone with a regression."
            )
        # An arm whose binary effects are all the same says nothing of how they go with cost: its slope stays at 0.
        slopes = [place for each in np.setdiff1d(self.arms, self.level_arms) for place in self.places[each].slope]
        free = np.isin(self._all("slope"), slopes)
        design = np.c_[self._design("effect"), self._design("slope")[:, free] * excess[:, None]]
        places = np.r_[self._all("effect"), self._all("slope")[free]]
        if trial.binary:
            variances = self._set_logits("effect", effect, self.has_effect)
        else:
            self.start[places], variances = self._least_squares(design, effect, self.complete, "effect")
            self._set_scales("effect_scale", np.sqrt(variances), self.sizes)
        self._add_coefficient_directions(places, design, self.has_effect / variances[arm])

    def _scattered_starts(self) -> Array:
        """A slope multiplies the expected cost, so a worse model of cost can buy a better one of the effect.

        With no covariates of cost the intercept absorbs that product, and normal regressions seldom gain by it.
        Only the coefficients of cost are scattered, since the rest have one maximum given those.
        """
        trial = self.trial
        is_curved = trial.cost.covariates and (trial.binary or not trial.cost_family.is_normal)
        count = _SCATTERED if is_curved and 4 * self.sizes[self.arms].min() <= _SMALL_ARM else 0
        moves = scattered(count, self.basis.shape[1]) * np.resize(_SPREADS, (count, 1)) @ self.basis.T
        return self.start + moves * np.isin(np.arange(len(self.start)), self._all("cost"))

    def _start_at_maximum(self, known: Array | None) -> None:
        starts = known if known is not None and known.shape[1] == len(self.start) else self._scattered_starts()
        starts = self.start + coordinates(self, starts - self.start) @ self.basis.T if len(starts) else starts
        if self.trial.binary and len(starts):
            # Where the plain fit is separated, a search only climbs other slopes, and slowly.
            self._refuse_separation(self._maximise(self, starts[:0], self._all("cost"))[0])
        best, *others = self._maximise(self, starts.clip(*self.bounds), self._all("cost"))
        self._maxima = np.array([each.theta for each in (best, *others)])[: None if others else 0]
        theta, loglik, unbounded = best.theta, best.loglik, best.flat
        self._other_modes = [each.theta for each in others if each.loglik > loglik - _DRAWN_DROP]
        self._refuse_separation(best)
        self.certain_costs = bool(self._infinite(best)[self._all("any_cost")].any())
        """Whether covariates tell exactly who has a cost, for some patients. Their chances are held at 0 or 1."""
        if self.certain_costs:
            unbounded = self._hold_certain_costs(theta, unbounded)
        if not unbounded.size:
            self.start = self._neutral = theta
        unimodal_above = np.inf if self._other_modes else loglik + self._misfit - self._concave_drop
        self.hints = replace(self.hints, unimodal_above=unimodal_above)

    def _infinite(self, maximum: Any) -> Array:
        return np.linalg.norm(self.basis @ maximum.flat, axis=1) > INVOLVED * np.linalg.norm(self.basis, axis=1)

    def _refuse_separation(self, maximum: Any) -> None:
        infinite = self._infinite(maximum)
        for place in self._all("slope") if self.trial.binary else ():
            slope = self.parameters[place]
            slope.check_estimate(slope.upper if infinite[place] else maximum.theta[place])

    def _hold_certain_costs(self, theta: Array, unbounded: Array) -> Array:
        """Leave the logits of any cost where they have run to, and return the other steps that run to infinity."""
        places = self._all("any_cost")
        own = self.basis[places].any(axis=0)
        axes, sizes, _ = np.linalg.svd(unbounded[own], full_matrices=False)
        free = self.basis[:, own] @ linalg.null_space(axes[:, sizes > INVOLVED].T)
        self.basis, self.start[places] = np.c_[self.basis[:, ~own], free], theta[places]
        return unbounded[:, (sizes > INVOLVED).sum() :]

    def centring(self) -> Centring | None:
        places = [self.places[arm] for arm in self.arms if self.sizes[arm] <= _SMALL_ARM]
        found = [(own.effect[0], own.slope[0], own.cost[0]) for own in places if len(own.slope)]
        intercepts, slopes, costs = np.reshape(found, (-1, 3)).T
        return Centring(intercepts, slopes, costs, self.trial.cost_family.density.link) if found else None

    def starts(self) -> Array:
        """Far from the estimate, the misfit may go to either arm, as a larger variance."""
        found = np.tile(self.start, (len(self.trial.compared), 1))
        for start, arm in zip(found, self.trial.compared, strict=True):
            start[np.r_[self.places[arm].cost_scale, self.places[arm].effect_scale]] *= 5
        return np.array([*found, *self._other_modes])

    @quiet
    def rivals(self, theta: Array) -> Array:
        """Return the points with about the same increments as `theta`, at which only one arm has left its estimates."""
        trial, found = self.trial, self.starts()
        if trial.treated is None:
            return found
        cost_link, effect_link = trial.cost_family.density.link, trial.effect_family.link
        both, pair = np.array([self.start, theta]), [self.places[arm] for arm in trial.compared]
        # A product over no columns is 1, and a sum is 0: an arm may have no chance of zero, or no model of cost.
        chances = [special.expit(both[:, own.any_cost[:1]]).prod(axis=1) for own in pair]
        costs = np.array([cost_link.mean(both[:, own.cost[:1]])[0].sum(axis=1) for own in pair]) * chances
        effects = np.array([effect_link.mean(both[:, own.effect[0]])[0] for own in pair])
        for arm, own in enumerate(pair):
            on_cost, on_effect = (np.diff(means[arm] - means[1 - arm])[0] for means in (costs, effects))
            start = self.start.copy()
            start[own.cost[:1]] = cost_link.predictor((costs[arm, 0] + on_cost) / chances[arm][0])
            start[own.effect[0]] = effect_link.predictor(effects[arm, 0] + on_effect)
            scale, misfit = start[own.cost_scale], (start - self.start)[own.cost[:1]]
            start[own.cost_scale] = scale + misfit**2 if trial.cost_family.name == "gamma" else np.hypot(scale, misfit)
            start[own.effect_scale] = np.hypot(start[own.effect_scale], on_effect - start[own.slope].sum() * on_cost)
            found[arm] = start if np.isfinite(start).all() else found[arm]
        return found

    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> TermDerivatives:
        """A clustered variance asks for the same at every value of k, so the last is kept."""
        if rows is not ALL:
            return super().term_derivatives(theta, basis, rows)
        key = theta.tobytes() + basis.tobytes()
        if self._last_derivatives is None or self._last_derivatives[0] != key:
            self._last_derivatives = key, super().term_derivatives(theta, basis)
        return TermDerivatives(*map(np.copy, self._last_derivatives[1]))

    def excess_variance(self, theta: Array) -> float:
        return max((each.excess for each in excessive_scales(self.trial, theta)), default=1.0)

    def comparing(self, treated: int, control: int) -> "TrialLikelihood":
        """Return the same maximised likelihood, for a comparison of other arms."""
        other = copy.copy(self)
        other.trial = replace(self.trial, treated=treated, control=control)
        return other

    def of(self, trial: Trial) -> "TrialLikelihood":
        return TrialLikelihood(trial, self._maximise, self._maxima)

    def take(self, rows: Array) -> Likelihood:
        """Losing even one patient can raise a new maximum, so these are searched as a fresh trial is."""
        return TrialLikelihood(self.trial.take(rows), self._maximise)

    @quiet
    def simulate(self, theta: Array, rng: np.random.Generator) -> Likelihood:
        trial, fixed = self.trial, self.trial.fixed_cost[self.trial.arm]
        cost = trial.cost_family.draw(self._predictor("cost", theta), self._predictor("cost_scale", theta), rng)
        if trial.two_part.any():
            cost *= rng.random(len(cost)) < self._chances_of_cost(theta)
        cost = np.where(np.isnan(fixed), cost, fixed)
        expected = self._predictor("effect", theta)
        expected += self._predictor("slope", theta) * (cost - self._expected_costs(theta))
        effect: Any
        if trial.binary:
            effect = rng.binomial(1, special.expit(expected))
        else:
            effect = rng.normal(expected, self._predictor("effect_scale", theta))
        costs = trial.cost._replace(values=np.where(self.has_cost, cost, np.nan))
        effects = trial.effect._replace(values=np.where(self.has_effect, effect, np.nan))
        return self.of(replace(trial, cost=costs, effect=effects))

    @property
    def traits(self) -> Traits:
        return Traits(several_outcomes=True)

    def binary_outcome(self, uses: Array) -> tuple[Array, Array] | None:
        trial = self.trial
        effects = np.where(np.isin(trial.arm, trial.compared), trial.effect.values, np.nan)
        return (
            (effects, trial.arm != trial.control) if trial.binary and np.isin(self._all("effect"), uses).any() else None
        )

    def baselines(self, uses: Array) -> list[Array]:
        """Return a baseline for each outcome. A site's level of it is common to the arms."""
        axes = np.eye(len(self.parameters))
        return [axes[self._firsts(kind)[1]].sum(axis=0) for kind in ("cost", "effect")]


def _same_moments(columns: list[Array]) -> tuple[list[Array], Array]:
    """Return a few weighted rows with the same sums and sums of products, which is all that a normal model reads."""
    table = np.concatenate(columns, axis=1)
    centre, (length, width) = table.mean(axis=0), table.shape
    root = np.linalg.qr(table - centre, mode="r") * np.sqrt(width / length)
    ends = np.cumsum([each.shape[1] for each in columns])[:-1]
    return np.split(centre + np.r_[root, -root], ends, axis=1), np.full(2 * width, length / (2 * width))
