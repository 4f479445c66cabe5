"""A likelihood in which each group has its own value of the focus, and all share everything else."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from unitlik.arrays import ALL, Array, Rows
from unitlik.checks.leave_out import unit_sums
from unitlik.focus.base import Focus, Level
from unitlik.likelihood.base import Derivatives, Inequalities, Likelihood
from unitlik.likelihood.regressions.glm import GeneralisedLinear
from unitlik.likelihood.studies.pooled import Pooled
from unitlik.marginal.profile import Profile
from unitlik.marginal.solver.geometry import norms

_MOST_DESIGN_CELLS = 30_000_000


class Layout:
    """The split parameters: one of the whole's, the pivot, is replaced in place by one for each group.

    A group's pivot moves the whole's parameters along `direction`. For a focus on one parameter that is
    the parameter alone. Otherwise it is the profile's tangent among the parameters that the focus uses:
    the way of changing the focus that the data resist least.
    """

    def __init__(self, profile: Profile, n_groups: int) -> None:
        likelihood, focus = profile.likelihood, profile.focus
        span = np.c_[likelihood.basis, likelihood.aliased]
        reach = np.where(norms(span) > 0, norms(span), 1)
        direction = np.zeros(len(span))
        direction[focus.uses] = 1
        if len(focus.uses) > 1:
            spread = likelihood.basis @ profile.mode.spread if profile.is_regular else likelihood.basis
            centre = profile.peak_theta if profile.is_regular else likelihood.neutral
            direction *= spread @ (focus.gradient(centre[None])[0] @ spread)
        if span.shape[1] < len(span):  # linear constraints tie other parameters to these
            scaled = span / reach[:, None]
            direction = reach * (scaled @ np.linalg.lstsq(scaled, direction / reach, rcond=None)[0])
        sizes = np.abs(direction) / reach
        self.pivot, self.n_groups = int(np.argmax(sizes)), n_groups
        self.direction = np.where(sizes > 1e-10 * sizes.max(), direction / direction[self.pivot], 0)
        random = isinstance(likelihood, Pooled) and likelihood.is_random and not self.direction[-1]
        self.no_tau = random and n_groups == likelihood.n_terms and focus.parameter == 0
        """Whether each study gets its own effect, so that a last parameter, tau, is 0 and can go."""
        self.origin = np.r_[: self.pivot, np.full(n_groups, self.pivot), self.pivot + 1 : len(span) - self.no_tau]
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

    def split(self, whole: Likelihood, codes: Array, theta: Array) -> Likelihood:
        """Return the split likelihood of terms in these groups, started from the whole's `theta`."""
        pivot = whole.parameters[self.pivot]
        own = [replace(pivot, name=f"{pivot.name}[{group}]") for group in range(self.n_groups)]
        parameters = (*whole.parameters[: self.pivot], *own, *whole.parameters[self.pivot + 1 :])[: len(self.origin)]
        scale = whole.dispersion
        shared_scale = scale is None or not self.direction[scale]
        dispersion = None if scale is None or not shared_scale else int(np.argmax(self.origin == scale))
        if isinstance(whole, Pooled) and not self.direction[whole.width :].any():
            return Pooled(whole.studies, self._interaction(whole.design, codes), parameters)
        small = whole.n_terms * self.n_groups <= _MOST_DESIGN_CELLS
        if not (isinstance(whole, GeneralisedLinear) and shared_scale and small):
            split = Split(whole, codes, self)
            split.parameters, split.start, split.dispersion = parameters, self.common(theta), dispersion
            return split
        mean, *others = whole.predictors
        assert mean.design is not None
        design = self._interaction(mean.design, codes)
        width = design.shape[1]
        restrictions = whole.restrictions
        return replace(
            whole,
            predictors=[
                replace(mean, slots=slice(0, width), design=design),
                *(replace(each, slots=slice(width, width + 1)) for each in others),
            ],
            parameters=parameters,
            start=self.common(theta),
            restrictions=None if restrictions is None else restrictions[:, self.origin] * (self.origin != self.pivot),
            dispersion=dispersion,
            derived={},
        ).with_best_dispersion()

    def _interaction(self, design: Array, codes: Array) -> Array:
        """Split a linear predictor by its design, which keeps the model's own speed and its sense of aliasing."""
        wider = design[:, self.origin[: design.shape[1] + self.n_groups - 1]]
        wider[:, self.own] = 0
        wider[np.arange(len(codes)), self.pivot + codes] = design @ self.direction[: design.shape[1]]
        return wider


class Split(Likelihood):
    """The split of any likelihood, by the chain rule from each group's terms."""

    def __init__(self, whole: Likelihood, codes: Array, layout: Layout) -> None:
        self.whole, self.codes, self.layout = whole, codes, layout
        self.n_terms, self.counts, self.dispersion_exponent = whole.n_terms, whole.counts, whole.dispersion_exponent
        self.members = [np.flatnonzero(codes == group) for group in range(layout.n_groups)]
        self.maps = [layout.to_group(group) for group in range(layout.n_groups)]
        self.concave = whole.concave and (whole.dispersion is None or not layout.direction[whole.dispersion])

    @cached_property
    def basis(self) -> Array:
        layout, whole = self.layout, self.whole
        length = 1 / norms(whole.coordinates(layout.direction)) * np.sqrt(layout.n_groups)
        apart = np.eye(len(layout.origin))[:, layout.own][:, 1:] * length
        return np.c_[layout.common(whole.basis.T).T, apart]

    @cached_property
    def inequalities(self) -> Inequalities:
        normals, limits = self.whole.inequalities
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
        own = theta @ self.maps[group].T
        inside = np.clip(own, *self.whole.bounds)
        return inside, (np.abs(own - inside) <= 1e-8 * norms(self.whole.basis)).all(axis=-1)

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        chosen = np.arange(self.n_terms)[rows]
        values = np.empty((len(theta), len(chosen)))
        for group in np.unique(self.codes[chosen]):
            own, valid = self._of_group(theta, group)
            here = self.codes[chosen] == group
            values[:, here] = np.where(valid[:, None], self.whole.terms(own, chosen[here]), -np.inf)
        return values

    @cached_property
    def _steps(self) -> Array:
        """The matrix that turns a move of the whole's parameters into steps along its basis, (p, q)."""
        return self.whole.coordinates(np.eye(len(self.whole.parameters)))

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        size = basis.shape[1]
        gradient, hessian = np.zeros((len(theta), size)), np.zeros((len(theta), size, size))
        for group, rows in enumerate(self.members):
            chain = self._steps.T @ self.maps[group] @ basis
            for place, own in enumerate(self._of_group(theta, group)[0]):
                slope, information = unit_sums(self.whole.term_derivatives(own, self.whole.basis, rows), 1)
                gradient[place] += slope[0] @ chain
                hessian[place] -= chain.T @ information[0] @ chain
        return Derivatives(self.loglik(theta), gradient, hessian)


class GroupFocus(Focus):
    """One group's value of the focus, in the split parameters."""

    def __init__(self, whole: Focus, layout: Layout, group: int) -> None:
        self.whole, self.matrix = whole, layout.to_group(group)
        self.label, self.axis, self.limits = whole.label, whole.axis, whole.limits
        self.flat_levels, self.may_fold = whole.flat_levels, whole.may_fold
        self.uses = np.flatnonzero(self.matrix[whole.uses].any(axis=0))

    def position(self, theta: Array) -> Array:
        return self.whole.position(theta @ self.matrix.T)

    def gradient(self, theta: Array) -> Array:
        return self.whole.gradient(theta @ self.matrix.T) @ self.matrix

    def level(self, theta: Array, t: Array) -> Level:
        level = self.whole.level(theta @ self.matrix.T, t)
        return level._replace(gradient=level.gradient @ self.matrix)
