"""The likelihood of any regression: a density for each row, and linear predictors that feed it.

With predictors ηₐ = Xₐβₐ and row log-densities ℓ, the score in βₐ is Xₐ' ∂ℓ/∂ηₐ, and the Hessian has the blocks
Xₐ' diag(∂²ℓ/∂ηₐ∂ηₑ) Xₑ, as for vector generalised linear models (Yee and Wild 1996).
"""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import linalg, optimize

from unitlik.likelihood.base import (
    Derivatives,
    Inequalities,
    Likelihood,
    Parameter,
    SearchHints,
    Structure,
    TermDerivatives,
    coordinates,
)
from unitlik.likelihood.interaction import MOST_INTERACTION_CELLS, GroupLayout
from unitlik.models.regressions.density import Columns, Density
from unitlik.numerics.arrays import ALL, Array, Rows, blocks, by_blocks, quiet, scattered
from unitlik.numerics.arrow import Arrow
from unitlik.numerics.design import WIDE, Predictor, hessian_along, hessians_along, is_wide
from unitlik.numerics.dual import Dual
from unitlik.numerics.levels import ByLevel
from unitlik.numerics.tolerances import TINY

_STEP_PENALTY = 1e-4
"""The weight of a step's length against its distance from the constraints, in looking for an interior point."""
# With more rows per parameter than this, a second local maximum is too rare to look for.
_ROWS_PER_PARAMETER_FOR_RESTARTS = 40
# With more than half as many, one has a wide basin, which these few starts find.
_FEW_STARTS = 3
# Eliminating a factor pays once the cube of its levels is this many times the numbers in the other columns.
_WORTH_ELIMINATING = 50
# A design spans the constant if it fits a column of 1 this closely, and smaller parts of that fit are rounding.
_SPANNED, _NO_PART = 1e-6, 1e-7


@dataclass(eq=False)
class Regression(Likelihood):
    """Rows that are independent given their predictors. The predictors' slots cover the parameters."""

    density: Density
    data: Columns
    predictors: Sequence[Predictor]
    parameters: tuple[Parameter, ...]
    start: Array
    weights: Array | None = None
    """Multipliers of the rows' log-densities."""
    repeats: Array | None = None
    """How many observations each row stands for. This is already part of `weights`."""
    restrictions: Array | None = None
    """(r, p): the parameters keep `restrictions @ theta` as it is at `start`."""
    dispersion: int | None = None
    dispersion_exponent: int = 1
    derived: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.n_terms, self.concave = len(self.data["y"]), self.density.concave
        self.structure = Structure(self.derived, self.dispersion, self.dispersion_exponent)
        self.hints = SearchHints(cheap_hessian=self.n_terms * len(self.parameters) ** 2 <= 200_000)

    @cached_property
    def counts(self) -> Array:
        return np.broadcast_to(1.0, self.n_terms) if self.repeats is None else self.repeats

    @property
    @quiet
    def constant(self) -> float:
        return float(self._weighted(np.broadcast_to(self.density.constant(self.data), self.n_terms), ALL).sum())

    def linear_parameters(self) -> Array:
        linear = np.zeros(len(self.parameters), bool)
        linear[self.predictors[0].slots] = self.density.is_linear_normal
        return linear

    @property
    def _depth(self) -> int:
        """About how many times the arrays of one predictor a jet holds. Blocks that outgrow the cache are slow."""
        return len(self.predictors) ** 2

    def _inputs(self, theta: Array, rows: Rows) -> tuple[Columns, list[Array]]:
        data = {name: column[..., rows] for name, column in self.data.items()}
        return data, [predictor(theta, rows) for predictor in self.predictors]

    def _weighted(self, values: Any, rows: Rows, shape: tuple[int, ...] | None = None) -> Array:
        if self.weights is not None:
            values = values * self.weights[rows]
        return values if shape is None or np.shape(values) == shape else np.broadcast_to(values, shape)

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        return self._weighted(self.density.log_density(*self._inputs(theta, rows)), rows)

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        batch, size = len(theta), basis.shape[1]
        is_paired = self.data["y"].ndim > 1
        if order > 1 and is_wide(self.n_terms, size) and not is_paired:
            return Derivatives.stack(self._wide_derivatives(point, basis) for point in theta)
        value, gradient = np.zeros(batch), np.zeros(theta.shape)
        hessian = np.zeros((batch, size, size) if order > 1 else 0)
        width = batch * max(min(size, 128) // 4, 1) if order > 1 else max(batch * self._depth, min(size, 32) // 4)
        for rows in blocks(self.n_terms, width):
            jet = self.density.jet(*self._inputs(theta, rows), order)
            shape = jet.value.shape
            value += self._weighted(jet.value, rows).sum(axis=1)
            for index, first in jet.first.items():
                predictor = self.predictors[index]
                gradient[:, predictor.slots] += predictor.summed(self._weighted(first, rows, shape), rows)
            if order > 1:
                second = {pair: self._weighted(each, rows, shape) for pair, each in jet.second.items()}
                hessian += hessians_along(self.predictors, second, basis, rows)
        value[np.isnan(value)] = -np.inf
        return Derivatives(value, gradient @ basis, hessian)

    def _row_derivatives(self, theta: Array) -> tuple[float, dict[int, Array], dict[tuple[int, int], Array]]:
        """Return the value at one point, and each row's derivatives in the predictors."""
        jet = self.density.jet(*self._inputs(theta[None], ALL), 2)
        first = {index: self._weighted(each, ALL, jet.value.shape)[0] for index, each in jet.first.items()}
        second = {pair: self._weighted(each, ALL, jet.value.shape)[0] for pair, each in jet.second.items()}
        value = float(self._weighted(jet.value, ALL).sum())
        return -np.inf if np.isnan(value) else value, first, second

    def _wide_derivatives(self, theta: Array, basis: Array) -> tuple[float, Array, Array]:
        value, first, second = self._row_derivatives(theta)
        gradient = np.zeros(len(theta))
        for index, rows in first.items():
            gradient[self.predictors[index].slots] += self.predictors[index].summed(rows[None], ALL)[0]
        return value, gradient @ basis, hessian_along(self.predictors, second, basis)

    def eliminated_levels(self) -> int:
        first = self.predictors[0]
        if first.dummies is None or self.restrictions is not None:
            return 0
        levels = first.factor.levels
        others = max(self.basis.shape[1] - levels, 1)
        return levels if levels**3 > _WORTH_ELIMINATING * self.n_terms * others else 0

    @cached_property
    def by_level(self) -> ByLevel:
        return ByLevel(self.predictors, self.basis)

    def eliminated_derivatives(self, theta: Array) -> tuple[float, Array, Arrow]:
        value, first, second = self._row_derivatives(theta)
        information = self.by_level.information({pair: -rows for pair, rows in second.items()})
        return value, self.by_level.gradient(first), information

    def level_totals(self, theta: Array) -> Array:
        return self.by_level.members @ self.terms(theta[None])[0]

    def _partials(self, theta: Array, basis: Array, rows: Rows, order: int) -> tuple[list[int], Dual]:
        """Return the predictors that a basis moves, and the rows' derivatives in them."""
        moving = [i for i, predictor in enumerate(self.predictors) if basis[predictor.slots].any()]
        return moving, self.density.partials(*self._inputs(theta, rows), order, moving)

    def term_scores(self, theta: Array, directions: Array) -> Array:
        def scores(rows: slice) -> Array:
            moving, jet = self._partials(theta, directions.T, rows, 1)
            parts = (jet.first.get(i, 0.0) * self.predictors[i].along(directions.T, rows).T for i in moving)
            return self._weighted(sum(parts), rows)

        return by_blocks(scores, (len(theta), self.n_terms), len(theta) * self._depth)

    def paired_with(self, replicates: Sequence[Self]) -> Self | None:
        alike = all(each.data.keys() == replicates[0].data.keys() for each in replicates)
        if not (alike and self.density.takes_many_responses and len(self.parameters) < WIDE):
            return None
        paired = copy(self)
        paired.data = {name: np.array([each.data[name] for each in replicates]) for name in replicates[0].data}
        return paired

    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> TermDerivatives:
        # A predictor that the basis does not move would only make every small matrix larger.
        moving, jet = self._partials(theta[None], basis, rows, 2)
        shape = jet.value.shape
        design = np.empty((shape[1], len(moving), basis.shape[1]))
        score, information = np.empty(design.shape[:2]), np.empty((shape[1], len(moving), len(moving)))
        for a, i in enumerate(moving):
            design[:, a] = self.predictors[i].along(basis, rows)
            score[:, a] = self._weighted(jet.first.get(i, 0.0), rows, shape)[0]
            for b, j in enumerate(moving):
                second = jet.second.get((min(i, j), max(i, j)), 0.0)
                information[:, a, b] = -self._weighted(second, rows, shape)[0]
        return TermDerivatives(design, score, information)

    @cached_property
    @quiet
    def _directions(self) -> tuple[Array, Array]:
        """Return the estimable directions and the aliased ones."""
        total = self.n_terms if self.weights is None else self.weights.sum()
        typical = self.density.typical_information(self.data, self._inputs(self.start[None], slice(1))[1])
        free, aliased = [], []
        for predictor, information in zip(self.predictors, typical, strict=True):
            if predictor.design is None:
                moves, own_aliased = np.full((1, 1), 1 / np.sqrt(total * information)), np.empty((1, 0))
            else:
                own_total = self.n_terms if predictor.weights is None else predictor.weights.sum()
                moves = predictor.factor.whitening * np.sqrt(own_total / (total * information))
                own_aliased = predictor.factor.aliased
            free.append(self._embed(moves, predictor.slots))
            aliased.append(self._embed(own_aliased, predictor.slots))
        basis, null = np.concatenate(free, axis=1), np.concatenate(aliased, axis=1)
        if self.restrictions is None:
            return basis, null
        # A restriction that aliased directions can satisfy costs nothing. Each other one removes a free direction.
        absorbed = self.restrictions @ null
        basis = basis - null @ np.linalg.pinv(absorbed) @ self.restrictions @ basis
        binding = linalg.null_space(absorbed.T).T @ self.restrictions @ basis
        binding /= np.maximum(np.linalg.norm(binding, axis=1, keepdims=True), TINY)
        return basis @ linalg.null_space(binding), null @ linalg.null_space(absorbed)

    def _embed(self, directions: Array, slots: slice) -> Array:
        full = np.zeros((len(self.parameters), directions.shape[1]))
        full[slots] = directions
        return full

    @cached_property
    def basis(self) -> Array:
        return self._directions[0]

    @property
    def aliased(self) -> Array:
        return self._directions[1]

    @cached_property
    def inequalities(self) -> Inequalities:
        parts = [super().inequalities]
        for index, predictor in enumerate(self.predictors):
            for sign, limit in zip((1, -1), self.density.predictor_range(index), strict=True):
                if predictor.design is not None and np.isfinite(limit):
                    offset = np.zeros(self.n_terms) if predictor.offset is None else predictor.offset
                    normals = self._embed(sign * predictor.design.T, predictor.slots).T
                    parts.append(Inequalities(normals, sign * (limit - offset)))
        return Inequalities(*map(np.concatenate, zip(*parts, strict=True)))

    @cached_property
    @quiet
    def _neutral(self) -> Array:
        theta = self.start.copy()
        for index, predictor in enumerate(self.predictors):
            target = self.density.neutral_predictor(self.data, index)
            if target is not None and predictor.design is not None:
                theta[predictor.slots] = predictor.closest(target)
        if self.restrictions is not None:
            theta = self.start + self.basis @ coordinates(self, theta - self.start)
        return self._well_inside(theta)

    @property
    def neutral(self) -> Array:
        return self._neutral

    def _well_inside(self, theta: Array) -> Array:
        """Return `theta` if it is strictly valid, or else a point as far inside as a few steps allow."""
        normals, limits = self.inequalities
        slack = normals @ theta - limits
        if (slack > 0).all():
            return theta
        moves = normals @ self.basis
        lengths = np.linalg.norm(moves, axis=1)
        size = moves.shape[1]
        # A Chebyshev centre: maximise the distance to the nearest constraint, less a small L1 penalty on the step.
        found = optimize.linprog(
            np.r_[np.full(2 * size, _STEP_PENALTY / size), -1],
            A_ub=np.c_[-moves, moves, lengths],
            b_ub=slack,
            bounds=[(0, None)] * (2 * size) + [(0, 1)],
        )
        if not found.success:
            raise ValueError(
                "No coefficients keep every row's mean in the family's range with this link. "
                "Add an intercept, or use the family's default link."
            )
        return theta + self.basis @ (found.x[:size] - found.x[size:-1])

    def starts(self) -> Array:
        size = self.basis.shape[1]
        if self.density.concave or self.n_terms > _ROWS_PER_PARAMETER_FOR_RESTARTS * size:
            return super().starts()
        spread = scattered(8, size)
        # One step of the basis moves the predictors by about 1 / sqrt(n) of their own spread.
        moves = spread @ self.basis.T * np.sqrt(self.n_terms / size) * np.resize([0.7, 2.0], (8, 1))
        moves[:, [each.is_scale for each in self.parameters]] = 0
        starts = np.r_[self.neutral[None], self.neutral + moves]
        return starts[:_FEW_STARTS] if 2 * self.n_terms > _ROWS_PER_PARAMETER_FOR_RESTARTS * size else starts

    def take(self, rows: Array) -> Self:
        return replace(
            self,
            data={name: column[rows] for name, column in self.data.items()},
            predictors=[predictor.take(rows) for predictor in self.predictors],
            weights=None if self.weights is None else self.weights[rows],
            repeats=None if self.repeats is None else self.repeats[rows],
        )

    def partial_sum(self, rows: Array) -> Self:
        return self.take(rows)

    @quiet
    def simulate(self, theta: Array, rng: np.random.Generator) -> Self:
        data, predictors = self._inputs(theta[None], ALL)
        each_row = [np.broadcast_to(predictor[0], self.n_terms) for predictor in predictors]
        return replace(self, data=self.density.sample(data, each_row, self.counts, rng), start=theta)

    def baselines(self, uses: Array) -> list[Array]:
        """Return the intercept of each predictor that sets the response's level, or holds a part of the focus."""
        axes, found = np.eye(len(self.parameters)), []
        levels = self.density.level_predictors(len(self.predictors))
        for index, predictor in enumerate(self.predictors):
            if predictor.design is None:
                found += [axes[predictor.slots.start]] * (index in levels)
            elif index in levels or axes[predictor.slots, uses].any():
                coefficients = _intercept(predictor)
                found += [] if coefficients is None else [coefficients @ axes[predictor.slots]]
        return found

    def with_interaction(self, layout: GroupLayout, codes: Array, theta: Array) -> Self | None:
        host = next(each for each in self.predictors if each.slots.start <= layout.pivot < each.slots.stop)
        within_host = host.slots.start <= layout.moved.min() and layout.moved.max() < host.slots.stop
        if host.design is None or not within_host or self.n_terms * layout.n_groups > MOST_INTERACTION_CELLS:
            return None
        design, ties = layout.interaction(host.design, codes, host.slots), self.restrictions
        predictors = [
            replace(
                each,
                slots=slice(layout.place(each.slots.start), layout.place(each.slots.stop)),
                design=design if each is host else each.design,
            )
            for each in self.predictors
        ]
        return replace(
            self,
            predictors=predictors,
            parameters=layout.parameters(self),
            start=layout.common(theta),
            restrictions=None if ties is None else ties[:, layout.origin] * (layout.origin != layout.pivot),
            dispersion=layout.dispersion(self),
            derived={},
        )

    def effective_observations(self) -> float:
        return float(self.counts.sum())

    def design_columns(self) -> Mapping[int, Array]:
        mean, *others = self.predictors
        if mean.design is None or len(others) != (self.dispersion is not None):
            return {}
        return dict(enumerate(mean.design.T, mean.slots.start))


def _intercept(predictor: Predictor) -> Array | None:
    """Return the coefficients whose design gives 1 in every row, or None if none do."""
    assert predictor.design is not None
    ones = np.ones(len(predictor.design))
    found = predictor.closest(ones if predictor.offset is None else ones + predictor.offset)
    counted = slice(None) if predictor.weights is None else predictor.weights > 0
    if np.abs(predictor.design @ found - 1)[counted].max() > _SPANNED:
        return None
    sizes = np.maximum(predictor.design.max(axis=0), -predictor.design.min(axis=0))  # abs() would copy the design
    return np.where(np.abs(found) * sizes > _NO_PART, found, 0)
