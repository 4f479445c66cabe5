"""The likelihood with an interaction: each group has its own place along one direction, and all share the rest."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np

from unitlik.checks.leave_out import unit_sums
from unitlik.focus.base import Focus, Level
from unitlik.inference.solver.geometry import norms
from unitlik.likelihood.base import (
    Derivatives,
    Inequalities,
    Likelihood,
    SearchHints,
    Structure,
    TermDerivatives,
    coordinates,
)
from unitlik.likelihood.capabilities import HasInteraction, HasOwnPoints, paired, partial_sum_of
from unitlik.likelihood.interaction import GroupLayout
from unitlik.numerics.arrays import ALL, Array, Rows
from unitlik.numerics.tolerances import INVOLVED, NEGLIGIBLE

# A parameter that is out of bounds by less than this many standard errors is on the bound.
_ON_BOUND = 1e-8


def split_likelihood(whole: Likelihood, layout: GroupLayout, codes: Array, theta: Array) -> Likelihood:
    """Return the split likelihood of terms in these groups, started from the whole's `theta`."""
    # A design with the interaction in it keeps the model's own speed, and shows which groups are aliased.
    own = whole.with_interaction(layout, codes, theta) if isinstance(whole, HasInteraction) else None
    return Split(whole, codes, layout, theta) if own is None else own


def split_without_aliases(whole: Likelihood, layout: GroupLayout, codes: Array) -> Likelihood:
    """Return the split likelihood, after narrowing `layout` to differences between groups that the model lacks.

    It may already have the groups as a factor.
    """
    split = split_likelihood(whole, layout, codes, whole.start)
    if not isinstance(split, Split):
        return split
    theta, basis = split.neutral, split.basis
    changes = np.r_[
        split.derivatives(theta[None], basis, 2).hessian[0], split.term_derivatives(theta, basis).gradients()
    ]
    _, sizes, moves = np.linalg.svd(np.nan_to_num(changes), full_matrices=False)
    idle = moves[sizes < NEGLIGIBLE * sizes[0]].T
    mixes, shares, order = np.linalg.svd(idle[whole.basis.shape[1] :])
    if count := int((shares > INVOLVED).sum()):
        aliased = basis @ idle @ order[:count].T
        layout.aliased = aliased * (np.abs(aliased) > INVOLVED * norms(basis)[:, None])
        layout.apart = layout.apart @ mixes[:, count:]
        del split.basis  # it was cached before the layout changed
    return split


class Split(Likelihood):
    """The split of any likelihood, by the chain rule from each group's terms."""

    def __init__(self, whole: Likelihood, codes: Array, layout: GroupLayout, theta: Array) -> None:
        self.whole, self.codes, self.layout = whole, codes, layout
        self.n_terms, self.counts = whole.n_terms, whole.counts
        self.parameters, self.start = layout.parameters(whole), layout.common(theta)
        self.members = [np.flatnonzero(codes == group) for group in range(layout.n_groups)]
        self.maps = np.array([layout.to_group(group) for group in range(layout.n_groups)])
        self.models: Sequence[Likelihood] = [whole] * layout.n_groups
        """Where each group's terms are read. They differ only in simulated data."""
        if isinstance(whole, Split):
            self.models, self.maps = whole.models, whole.maps @ self.maps
            vars(self)["_group_sums"] = whole._group_sums
        self.concave = whole.concave and (
            whole.structure.dispersion is None or not layout.direction[whole.structure.dispersion]
        )
        shared = {place: layout.place(place) for place in np.flatnonzero(layout.direction == 0).tolist()}
        dispersions = tuple(shared[each] for each in whole.structure.dispersions if each in shared)
        self.structure = Structure(
            dispersion=layout.dispersion(whole),
            dispersion_exponent=whole.structure.dispersion_exponent,
            dispersions=dispersions,
        )
        if all(place in shared for slots in whole.covariances for place in slots.flat):
            self.covariances = tuple(np.vectorize(shared.get)(slots) for slots in whole.covariances)
        self.hints = SearchHints(
            transforms={shared[at]: link for at, link in whole.hints.transforms.items() if at in shared}
        )

    @cached_property
    def basis(self) -> Array:
        layout, whole = self.layout, self.whole
        length = 1 / norms(coordinates(whole, layout.direction)) * np.sqrt(layout.n_groups)
        return np.c_[layout.common(whole.basis.T).T, layout.apart * length]

    @cached_property
    def inequalities(self) -> Inequalities:
        normals, limits = self.models[0].inequalities
        rows = np.unique(np.concatenate([np.c_[normals @ each, limits] for each in self.maps]), axis=0)
        return Inequalities(rows[:, :-1], rows[:, -1])

    @property
    def aliased(self) -> Array:
        return np.c_[self.layout.common(self.whole.aliased.T).T, self.layout.aliased]

    @property
    def neutral(self) -> Array:
        return self.layout.common(self.whole.neutral)

    def _of_group(self, theta: Array, group: int | slice) -> tuple[Array, Array]:
        """Return a group's parameters, kept within their bounds, and whether they were so but for rounding."""
        own, model = theta @ self.maps[group].swapaxes(-1, -2), self.models[0]
        inside = np.clip(own, *model.bounds)
        return inside, (np.abs(own - inside) <= _ON_BOUND * norms(model.basis)).all(axis=-1)

    @property
    def _in_one_pass(self) -> bool:
        first = self.models[0]
        return isinstance(first, HasOwnPoints) and all(each is first for each in self.models)

    def _all_terms(self, theta: Array, order: int) -> Derivatives:
        """Return every term at one point, with derivatives along the model's basis, from one call of the model."""
        (own, valid), model = self._of_group(theta, ALL), self.models[0]
        assert isinstance(model, HasOwnPoints)
        found = model.at_own_points(own[self.codes], order)
        return found._replace(value=np.where(valid[self.codes], found.value, -np.inf))

    def _summed(self, theta: Array, chains: Array, order: int) -> tuple[float, Array, Array]:
        (value, gradient, hessian), flat = self._all_terms(theta, order), chains.reshape(-1, chains.shape[2])
        members = 1.0 * (self.codes == np.arange(len(chains))[:, None])
        curvature = flat.T @ (np.tensordot(members, hessian, 1) @ chains).reshape(flat.shape)
        return np.nan_to_num(value.sum(), nan=-np.inf, neginf=-np.inf), (members @ gradient).ravel() @ flat, curvature

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        if self._in_one_pass and len(theta) < len(self.maps):
            return np.reshape([self._all_terms(point, 0).value for point in theta], (-1, self.n_terms))[:, rows]
        chosen = np.arange(self.n_terms)[rows]
        values = np.empty((len(theta), len(chosen)))
        for group in np.unique(self.codes[chosen]):
            own, valid = self._of_group(theta, group)
            here = self.codes[chosen] == group
            values[:, here] = np.where(valid[:, None], self.models[group].terms(own, chosen[here]), -np.inf)
        return values

    @cached_property
    def _chains(self) -> Array:
        """For each group, the matrix that turns a move of the parameters into steps along the model's basis."""
        steps = coordinates(self.models[0], np.eye(len(self.maps[0]))).T
        return steps @ self.maps

    @cached_property
    def _group_sums(self) -> list[Any] | None:
        """Each group's terms as a model of their own, which takes a whole batch of points in one pass."""
        sums = [partial_sum_of(model, rows) for model, rows in zip(self.models, self.members, strict=True)]
        return None if any(each is None for each in sums) else sums

    def paired_with(self, replicates: Sequence["Split"]) -> "Split | None":
        sums = [each._group_sums for each in replicates if each._group_sums is not None]
        together = copy(self)
        together._chains, together._group_sums = (
            self._chains,
            [paired(some[0], some) for some in zip(*sums, strict=True)],
        )
        return together if sums and all(each is not None for each in together._group_sums) else None

    def _along(self, basis: Array) -> tuple[Array, Array]:
        """Return each group's moves along a basis as a product: a few directions of the model, and mixes of them.

        The directions keep the basis's lengths. Finite differences need those to see that a curvature is all but 0.
        """
        axes, lengths, mixes = np.linalg.svd(self._chains @ basis, full_matrices=False)
        return self.models[0].basis @ (axes * lengths[:, None]), mixes

    def _group_derivatives(self, theta: Array, group: int, directions: Array, rows: Array) -> TermDerivatives:
        return self.models[group].term_derivatives(self._of_group(theta, group)[0], directions, rows)

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        if self._in_one_pass:
            return Derivatives.stack(self._summed(point, self._chains @ basis, order) for point in theta)
        size = basis.shape[1]
        gradient, hessian = np.zeros((len(theta), size)), np.zeros((len(theta), size, size))
        if self._group_sums is not None:
            value, (own, valid) = np.zeros(len(theta)), self._of_group(theta, ALL)
            for model, points, chain in zip(self._group_sums, own, self._chains @ basis, strict=True):
                found = model.derivatives(points, self.models[0].basis, order)
                value, gradient = value + found.value, gradient + found.gradient @ chain
                hessian += chain.T @ found.hessian @ chain if order > 1 else 0
            return Derivatives(np.where(valid.all(axis=0), value, -np.inf), gradient, hessian)
        for group, (rows, directions, chain) in enumerate(zip(self.members, *self._along(basis), strict=True)):
            for place, point in enumerate(theta):
                slope, information = unit_sums(self._group_derivatives(point, group, directions, rows), 1)
                gradient[place] += slope[0] @ chain
                hessian[place] -= chain.T @ information[0] @ chain
        return Derivatives(self.loglik(theta), gradient, hessian)

    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> TermDerivatives:
        chosen, (directions, chains), parts = np.arange(self.n_terms)[rows], self._along(basis), []
        for group in np.unique(self.codes[chosen]):
            where = np.flatnonzero(self.codes[chosen] == group)
            found = self._group_derivatives(theta, group, directions[group], chosen[where])
            parts.append((where, found._replace(design=found.design @ chains[group])))
        depth = max(found.score.shape[1] for _, found in parts)
        return TermDerivatives.gathered(parts, (len(chosen), depth, basis.shape[1]))

    def simulate(self, theta: Array, rng: np.random.Generator) -> "Split":
        drawn = copy(self)
        drawn.models = [model.simulate(self._of_group(theta, g)[0], rng) for g, model in enumerate(self.models)]
        drawn.start, drawn._modes = theta, None
        for name in ("_chains", "_group_sums"):  # the new models have their own basis and rows
            vars(drawn).pop(name, None)
        return drawn


class GroupFocus(Focus):
    """One group's value of the focus. `matrix` gives the focus's parameters from the split ones."""

    def __init__(self, whole: Focus, matrix: Array) -> None:
        self.whole, self.matrix = whole, matrix
        self.label, self.axis, self.limits = whole.label, whole.axis, whole.limits
        self.flat_levels, self.may_branch = whole.flat_levels, whole.may_branch
        self.has_contrast, self.saturates = whole.has_contrast, whole.saturates
        self.uses = np.flatnonzero(self.matrix[whole.uses].any(axis=0))

    def position(self, theta: Array) -> Array:
        return self.whole.position(theta @ self.matrix.T)

    def gradient(self, theta: Array) -> Array:
        return self.whole.gradient(theta @ self.matrix.T) @ self.matrix

    def level(self, theta: Array, t: Array) -> Level:
        level = self.whole.level(theta @ self.matrix.T, t)
        return level._replace(gradient=level.gradient @ self.matrix)

    def check_limit(self, theta: Array, spread: Array, natural: Array) -> None:
        self.whole.check_limit(self.matrix @ theta, self.matrix @ spread, self.matrix @ natural)

    def curvatures(self, theta: Array, t: Array, basis: Array, steps: Array) -> Array:
        return self.whole.curvatures(theta @ self.matrix.T, t, self.matrix @ basis, np.abs(self.matrix) @ steps)
