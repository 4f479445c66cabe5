"""A likelihood in which each group has its own place along one direction, and all share everything else."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np

from unitlik.checks.leave_out import unit_sums
from unitlik.focus.base import Focus, Level
from unitlik.inference.solver.geometry import norms
from unitlik.likelihood.base import (
    Derivatives,
    Inequalities,
    Likelihood,
    Parameter,
    SearchHints,
    Structure,
    TermDerivatives,
)
from unitlik.models.mixed import Mixed
from unitlik.models.regressions.glm import GeneralisedLinear
from unitlik.models.regressions.regression import Regression
from unitlik.models.studies.pooled import MetaAnalysis
from unitlik.numerics.arrays import ALL, Array, Rows
from unitlik.numerics.design import Predictor

_MOST_DESIGN_CELLS = 30_000_000


class GroupLayout:
    """The split parameters: one of the whole's, the pivot, is replaced in place by one for each group.

    A group's pivot moves the whole's parameters along `direction`.
    """

    def __init__(self, likelihood: Likelihood, direction: Array, n_groups: int) -> None:
        span = np.c_[likelihood.basis, likelihood.aliased]
        reach = np.where(norms(span) > 0, norms(span), 1)
        if span.shape[1] < len(span):  # linear constraints tie other parameters to these
            scaled = span / reach[:, None]
            direction = reach * (scaled @ np.linalg.lstsq(scaled, direction / reach, rcond=None)[0])
        sizes = np.abs(direction) / reach
        self.pivot, self.n_groups = int(np.argmax(sizes)), n_groups
        self.direction = np.where(sizes > 1e-10 * sizes.max(), direction / direction[self.pivot], 0)
        self.origin = np.r_[: self.pivot, np.full(n_groups, self.pivot), self.pivot + 1 : len(span)]
        """The whole's parameter behind each split one."""
        self.own = slice(self.pivot, self.pivot + n_groups)

    def common(self, theta: Array) -> Array:
        """Return the split parameters, (..., P), at which every group has these of the whole, (..., p)."""
        split = (theta - theta[..., [self.pivot]] * self.direction)[..., self.origin]
        split[..., self.own] = theta[..., [self.pivot]]
        return split

    def to_group(self, group: int) -> Array:
        """Return the matrix, (p, P), that gives a group's parameters of the whole."""
        matrix = np.eye(len(self.direction))[:, self.origin]
        matrix[:, self.own] = 0
        matrix[:, self.pivot + group] = self.direction
        return matrix

    def place(self, old: int) -> int:
        """Return where one of the whole's parameters stands among the split ones; for the pivot, the first."""
        return old + (self.n_groups - 1) * (old > self.pivot)

    def split(self, whole: Likelihood, codes: Array, theta: Array) -> Likelihood:
        """Return the split likelihood of terms in these groups, started from the whole's `theta`."""
        pivot = whole.parameters[self.pivot]
        own = [replace(pivot, name=f"{pivot.name}[{group}]") for group in range(self.n_groups)]
        parameters = (*whole.parameters[: self.pivot], *own, *whole.parameters[self.pivot + 1 :])
        scale, start, moved = whole.structure.dispersion, self.common(theta), np.flatnonzero(self.direction)
        dispersion = None if scale is None or self.direction[scale] else self.place(scale)
        # A split design keeps the model's own speed, and its sense of aliasing.
        if isinstance(whole, MetaAnalysis) and moved.max() < whole.width:
            return MetaAnalysis(whole.studies, self._interaction(whole.design, codes), parameters)
        if isinstance(whole, Mixed) and moved.max() < whole.n_fixed:
            return self._split_mixed(whole, codes, parameters, start)
        if isinstance(whole, Regression) and whole.n_terms * self.n_groups <= _MOST_DESIGN_CELLS:
            host = next(each for each in whole.predictors if each.slots.start <= self.pivot < each.slots.stop)
            if host.design is not None and host.slots.start <= moved.min() and moved.max() < host.slots.stop:
                ties = whole.restrictions
                found = replace(
                    whole,
                    predictors=[self._split_predictor(each, codes, each is host) for each in whole.predictors],
                    parameters=parameters,
                    start=start,
                    restrictions=None if ties is None else ties[:, self.origin] * (self.origin != self.pivot),
                    dispersion=dispersion,
                    derived={},
                )
                return found.with_best_dispersion() if isinstance(found, GeneralisedLinear) else found
        split = Split(whole, codes, self)
        split.parameters, split.start = parameters, start
        split.structure = replace(split.structure, dispersion=dispersion)
        return split

    def _split_predictor(self, predictor: Predictor, codes: Array, is_host: bool) -> Predictor:
        slots = slice(self.place(predictor.slots.start), self.place(predictor.slots.stop))
        if not is_host or predictor.design is None:
            return replace(predictor, slots=slots)
        return replace(predictor, slots=slots, design=self._interaction(predictor.design, codes, slots.start))

    def _split_mixed(self, whole: Mixed, codes: Array, parameters: tuple[Parameter, ...], start: Array) -> Mixed:
        p, width = whole.n_fixed, whole.n_fixed + self.n_groups - 1

        def wider(rows: Array, members: Array) -> Array:
            flat = rows.reshape(-1, p + 1)
            design = self._interaction(flat[:, :p], np.repeat(codes[members], rows.shape[1]))
            return np.c_[design, flat[:, p]].reshape(*rows.shape[:2], width + 1)

        stacks = []
        for stack in whole.stacks:
            # Simulation needs a row for each column that a group's data could fill.
            missing = max(min(width + 1, stack.n_inner.max()) - stack.inner.shape[1], 0)
            inner = np.pad(wider(stack.inner, stack.members), [(0, 0), (0, missing), (0, 0)])
            origin = self.common(np.r_[stack.origin, whole.moderate])[:width]
            stacks.append(replace(stack, outer=wider(stack.outer, stack.members), inner=inner, origin=origin))
        covariances = tuple(slots + self.n_groups - 1 for slots in whole.covariances)
        return replace(whole, stacks=stacks, parameters=parameters, start=start, covariances=covariances, derived={})

    def _interaction(self, design: Array, codes: Array, first: int = 0) -> Array:
        """Split a design whose columns go with the parameters from `first` on."""
        width, pivot = design.shape[1], self.pivot - first
        wider = design[:, self.origin[first : first + width + self.n_groups - 1] - first]
        wider[:, pivot : pivot + self.n_groups] = 0
        wider[np.arange(len(codes)), pivot + codes] = design @ self.direction[first : first + width]
        return wider


class Split(Likelihood):
    """The split of any likelihood, by the chain rule from each group's terms."""

    def __init__(self, whole: Likelihood, codes: Array, layout: GroupLayout) -> None:
        self.whole, self.codes, self.layout = whole, codes, layout
        self.n_terms, self.counts = whole.n_terms, whole.counts
        self.members = [np.flatnonzero(codes == group) for group in range(layout.n_groups)]
        self.maps = [layout.to_group(group) for group in range(layout.n_groups)]
        self.models: Sequence[Likelihood] = [whole] * layout.n_groups
        """Where each group's terms are read. They differ only in simulated data."""
        if isinstance(whole, Split):
            self.models, self.maps = whole.models, [a @ b for a, b in zip(whole.maps, self.maps, strict=True)]
        self.concave = whole.concave and (
            whole.structure.dispersion is None or not layout.direction[whole.structure.dispersion]
        )
        shared = {place: layout.place(place) for place in np.flatnonzero(layout.direction == 0).tolist()}
        dispersions = tuple(shared[each] for each in whole.structure.dispersions if each in shared)
        self.structure = Structure(dispersion_exponent=whole.structure.dispersion_exponent, dispersions=dispersions)
        self.hints = SearchHints(
            transforms={shared[at]: link for at, link in whole.hints.transforms.items() if at in shared}
        )

    @cached_property
    def basis(self) -> Array:
        layout, whole = self.layout, self.whole
        length = 1 / norms(whole.coordinates(layout.direction)) * np.sqrt(layout.n_groups)
        apart = np.eye(len(layout.origin))[:, layout.own][:, 1:] * length
        return np.c_[layout.common(whole.basis.T).T, apart]

    @cached_property
    def inequalities(self) -> Inequalities:
        normals, limits = self.models[0].inequalities
        rows = np.unique(np.concatenate([np.c_[normals @ each, limits] for each in self.maps]), axis=0)
        return Inequalities(rows[:, :-1], rows[:, -1])

    @property
    def aliased(self) -> Array:
        return self.layout.common(self.whole.aliased.T).T

    @property
    def neutral(self) -> Array:
        return self.layout.common(self.whole.neutral)

    def _of_group(self, theta: Array, group: int) -> tuple[Array, Array]:
        """Return a group's parameters, kept within their bounds, and whether they were so but for rounding."""
        own, model = theta @ self.maps[group].T, self.models[0]
        inside = np.clip(own, *model.bounds)
        return inside, (np.abs(own - inside) <= 1e-8 * norms(model.basis)).all(axis=-1)

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        chosen = np.arange(self.n_terms)[rows]
        values = np.empty((len(theta), len(chosen)))
        for group in np.unique(self.codes[chosen]):
            own, valid = self._of_group(theta, group)
            here = self.codes[chosen] == group
            values[:, here] = np.where(valid[:, None], self.models[group].terms(own, chosen[here]), -np.inf)
        return values

    @cached_property
    def _chains(self) -> list[Array]:
        """For each group, the matrix that turns a move of the parameters into steps along the model's basis."""
        steps = self.models[0].coordinates(np.eye(len(self.maps[0]))).T
        return [steps @ each for each in self.maps]

    def _group_derivatives(self, theta: Array, group: int, rows: Array) -> TermDerivatives:
        return self.models[group].term_derivatives(self._of_group(theta, group)[0], self.models[0].basis, rows)

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        size = basis.shape[1]
        gradient, hessian = np.zeros((len(theta), size)), np.zeros((len(theta), size, size))
        for group, rows in enumerate(self.members):
            chain = self._chains[group] @ basis
            for place, point in enumerate(theta):
                slope, information = unit_sums(self._group_derivatives(point, group, rows), 1)
                gradient[place] += slope[0] @ chain
                hessian[place] -= chain.T @ information[0] @ chain
        return Derivatives(self.loglik(theta), gradient, hessian)

    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> TermDerivatives:
        chosen, parts = np.arange(self.n_terms)[rows], []
        for group in np.unique(self.codes[chosen]):
            found = self._group_derivatives(theta, group, chosen[self.codes[chosen] == group])
            parts.append(found._replace(design=found.design @ (self._chains[group] @ basis)))
        back = np.argsort(np.argsort(self.codes[chosen], kind="stable"))
        return TermDerivatives(*(np.concatenate(each)[back] for each in zip(*parts, strict=True)))

    def simulate(self, theta: Array, rng: np.random.Generator) -> "Split":
        drawn = copy(self)
        drawn.models = [model.simulate(self._of_group(theta, g)[0], rng) for g, model in enumerate(self.models)]
        drawn.start, drawn._modes = theta, None
        return drawn


class GroupFocus(Focus):
    """One group's value of the focus. `matrix` gives the focus's parameters from the split ones."""

    def __init__(self, whole: Focus, matrix: Array) -> None:
        self.whole, self.matrix = whole, matrix
        self.label, self.axis, self.limits = whole.label, whole.axis, whole.limits
        self.flat_levels, self.may_branch = whole.flat_levels, whole.may_branch
        self.uses = np.flatnonzero(self.matrix[whole.uses].any(axis=0))

    def position(self, theta: Array) -> Array:
        return self.whole.position(theta @ self.matrix.T)

    def gradient(self, theta: Array) -> Array:
        return self.whole.gradient(theta @ self.matrix.T) @ self.matrix

    def level(self, theta: Array, t: Array) -> Level:
        level = self.whole.level(theta @ self.matrix.T, t)
        return level._replace(gradient=level.gradient @ self.matrix)
