"""The linear mixed model (Laird and Ware 1982), with a term for each group.

A group's term is -(log|V| + e'V⁻¹e) / 2, with e = y - Xβ and V = ZGZ' + σ²I. V is linear in the variance parameters,
which gives the derivatives in closed form (Jennrich and Schluchter 1986). A QR decomposition of [Z X y] first reduces
each group to a few rows.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg

from unitlik.likelihood.base import Derivatives, Parameter, Structure, VarianceComponents
from unitlik.likelihood.capabilities import GroupModel, baselines_of
from unitlik.likelihood.interaction import GroupLayout
from unitlik.models.random_effects import has_valid_variances
from unitlik.models.regressions.dispersed import Gaussian
from unitlik.models.regressions.glm import glm
from unitlik.models.stacked import Stack, Stacked, alike, products
from unitlik.numerics.arrays import ALL, Array, Rows, quiet
from unitlik.numerics.design import DesignFactors, factorise
from unitlik.numerics.links import Identity
from unitlik.numerics.tolerances import NEGLIGIBLE

# With fewer groups, a profile can switch to a branch that does not pass through any local maximum.
_FEW_GROUPS = 12
# Matrices of up to this size are factorised by hand.
_MOST_ELIMINATED = 4
_NONE = np.empty(0)


class Group(NamedTuple):
    """One group's rows. Its random effects have the covariance `sum(theta[k] * patterns[k])`."""

    fixed: Array
    """(n, p + 1): the fixed effects' design, and then the response less the fit at `origin`."""
    random: Array
    """(n, z)."""
    patterns: Array
    """(K, z, z). The last goes with the residual variance."""


@dataclass(eq=False)
class _Groups(Stack):
    """Groups whose rows are rotated so that the random effects reach only the first few, the outer rows.

    The other rows are independent, and are reduced to a triangle. Padding is rows of 0.
    """

    members: Array
    outer: Array  # (m, r, p + 1)
    parts: Array  # (m, K, r, r), what each variance parameter adds to the outer rows' covariance
    inner: Array  # (m, w, p + 1)
    n_outer: Array
    n_inner: Array  # before they were reduced
    origin: Array

    def __post_init__(self) -> None:
        self.width = self.outer[0].size + self.inner[0].size + self.parts[0].size

    def covariance(self, theta: Array, which: Rows) -> Array:
        size = self.outer.shape[1]
        padding = np.eye(size) * (np.arange(size) >= self.n_outer[which, None, None])
        return _combined(theta[..., len(self.origin) :], self.parts[which], 1) + padding

    def jet(self, theta: Array, which: Rows, basis: Array, order: int, summed: bool) -> Derivatives:
        p, outer, inner, n_inner = len(self.origin), self.outer[which], self.inner[which], self.n_inner[which]
        to_residual = np.concatenate([self.origin - theta[..., :p], np.ones((*theta.shape[:-1], 1))], axis=-1)
        residual, rest = (_combined(to_residual, rows, 2) for rows in (outer, inner))
        scale = np.where(n_inner > 0, theta[..., -1].reshape(len(theta), -1), 1.0)
        misfit = (rest * rest).sum(axis=2) / scale
        covariance = self.covariance(theta, which)
        value = -(_normal_deviance(covariance, residual) + n_inner * np.log(scale) + misfit) / 2
        if not order:
            return Derivatives(value, _NONE, _NONE)

        covariance[~np.isfinite(value)] = np.eye(outer.shape[1])
        precision = np.linalg.inv(covariance)
        weighted = (precision @ residual[..., None])[..., 0]
        parts, on_mean, on_variance = self.parts[which], basis[:p], basis[p:]
        moves, inner_moves = outer[..., :p] @ on_mean, inner[..., :p] @ on_mean
        dv_times = np.swapaxes((parts @ weighted[:, :, None, :, None])[..., 0], 2, 3)
        spread = (weighted[:, :, None] @ dv_times)[:, :, 0] - np.einsum("bmij,mkij->bmk", precision, parts)
        spread[..., -1] += (misfit - n_inner) / scale
        inner_score = (rest[:, :, None] @ inner_moves)[:, :, 0] / scale[..., None]
        gradient = (weighted[:, :, None] @ moves)[:, :, 0] + inner_score + spread @ on_variance / 2
        if order < 2:
            return Derivatives(value, gradient, _NONE)

        # With V linear in its parameters, all but the trace is one quadratic form in X dβ + dV V⁻¹ e.
        joint = moves + dv_times @ on_variance
        relative = precision[:, :, None] @ parts
        flat = (*value.shape, -1, parts.shape[1])
        left, right = (relative.transpose(0, 1, *axes, 2).reshape(flat) for axes in ((3, 4), (4, 3)))
        traces = products(left, right, summed)
        own = n_inner / scale**2
        traces[..., -1, -1] += own.sum(axis=1, keepdims=True) if summed else own
        inner_joint = (inner_moves + (rest / scale[..., None])[..., None] * basis[-1]) / np.sqrt(scale)[..., None, None]
        hessian = on_variance.T @ traces @ on_variance / 2 - products(joint, precision @ joint, summed)
        return Derivatives(value, gradient, hessian - products(inner_joint, inner_joint, summed))

    def take(self, members: Array, which: Array) -> Self:
        arrays = ("outer", "parts", "inner", "n_outer", "n_inner")
        return replace(self, members=members, **{name: getattr(self, name)[which] for name in arrays})

    def draw(self, theta: Array, rng: np.random.Generator) -> Self:
        p, outer, inner = len(self.origin), self.outer.copy(), self.inner.copy()
        noise = rng.standard_normal(outer.shape[:2]) * (np.arange(outer.shape[1]) < self.n_outer[:, None])
        outer[..., p] = (np.linalg.cholesky(self.covariance(theta[None], ALL)[0]) @ noise[..., None])[..., 0]
        noise = rng.standard_normal(inner.shape[:2]) * (np.arange(inner.shape[1]) < self.n_inner[:, None])
        if inner.shape[1] > p:
            # The triangle's last row stands for all the rows that the design does not reach.
            noise[:, p] = np.sqrt(2 * rng.standard_gamma(np.maximum(self.n_inner - p, 0) / 2))
        inner[..., p] = np.sqrt(theta[-1]) * noise
        for rows in (outer, inner):
            rows[..., p] += rows[..., :p] @ (theta[:p] - self.origin)
        return replace(self, outer=outer, inner=inner)


def _combined(weights: Array, arrays: Array, axis: int) -> Array:
    """Sum the groups' arrays (m, ...) over an axis, with weights (B, k), or (B, m, k) if each group has its own."""
    if weights.ndim == 2:
        return np.tensordot(weights, arrays, (1, axis))
    return np.einsum("bmk,m...k->bm...", weights, np.moveaxis(arrays, axis, -1))


def _normal_deviance(covariance: Array, residual: Array) -> Array:
    """Return log|V| + e'V⁻¹e for matrices (..., r, r) and vectors (..., r), or inf where V is not valid."""
    size = residual.shape[-1]
    if size > _MOST_ELIMINATED:
        sign, log_determinant = np.linalg.slogdet(covariance)
        valid = (sign > 0) & np.isfinite(log_determinant)
        weighted = np.linalg.solve(np.where(valid[..., None, None], covariance, np.eye(size)), residual[..., None])
        distance = (weighted[..., 0] * residual).sum(axis=-1)
        return np.where(valid & (distance >= 0), log_determinant + distance, np.inf)
    # LAPACK's cost for each tiny matrix is several times that of Gaussian elimination on whole arrays.
    rest, left, total = np.moveaxis(covariance, (-2, -1), (0, 1)), np.moveaxis(residual, -1, 0), 0.0
    for _ in range(size):
        pivot, ratios = rest[0, 0], rest[1:, 0] / rest[0, 0]
        total = total + np.log(pivot) + left[0] ** 2 / pivot
        rest, left = rest[1:, 1:] - ratios[:, None] * rest[0, 1:], left[1:] - ratios * left[0]
    return np.where(np.isfinite(total), total, np.inf)


def stack_groups(groups: Iterable[Group], origin: Array) -> list[_Groups]:
    """Reduce each group to a few rows, so that no later work grows with its size."""
    reduced, counts = [], []
    for fixed, random, patterns in groups:
        triangle, size = np.asarray(np.linalg.qr(np.hstack([random, fixed]), mode="r")), random.shape[1]
        reach = triangle[:size, :size]
        parts = reach @ patterns @ reach.T
        parts[-1] += np.eye(len(reach))
        reduced.append((triangle[:size, size:], parts, triangle[size:, size:]))
        counts.append((len(reach), len(fixed) - len(reach), len(triangle) - len(reach)))
    n_outer, n_inner, n_kept = np.array(counts).T
    stacks = []
    for members in alike(np.maximum(n_outer, 2), np.maximum(n_kept, 8)):
        outer, parts, inner = map(_padded, zip(*(reduced[each] for each in members), strict=True))
        stacks.append(_Groups(members, outer, parts, inner, n_outer[members], n_inner[members], origin))
    return stacks


def _padded(arrays: Sequence[Array]) -> Array:
    stacked = np.zeros((len(arrays), *np.max([each.shape for each in arrays], axis=0)))
    for place, each in zip(stacked, arrays, strict=True):
        place[tuple(map(slice, each.shape))] = each
    return stacked


@dataclass(eq=False)
class Mixed(Stacked):
    """The parameters are the fixed effects, the variances and covariances, and last the residual variance."""

    stacks: Sequence[_Groups]
    parameters: tuple[Parameter, ...]
    start: Array
    moderate: Array
    """Variance parameters that are well inside their range."""
    covariances: tuple[Array, ...] = ()
    derived: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.n_terms, self.n_fixed = sum(len(stack.members) for stack in self.stacks), len(self.stacks[0].origin)
        self.structure = Structure(self.derived, dispersions=tuple(range(self.n_fixed, len(self.parameters))))
        self.counts = np.empty(self.n_terms)
        for stack in self.stacks:
            self.counts[stack.members] = stack.n_outer + stack.n_inner

    @property
    def constant(self) -> float:
        return -float(self.counts.sum()) * np.log(2 * np.pi) / 2

    @quiet
    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        return np.where(has_valid_variances(self, theta)[:, None], super().terms(theta, rows), -np.inf)

    @quiet
    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        found = super().derivatives(theta, basis, order)
        return found._replace(value=np.where(has_valid_variances(self, theta), found.value, -np.inf))

    @quiet
    def at_own_points(self, theta: Array, order: int) -> Derivatives:
        size = self.basis.shape[1] * bool(order)
        found = Derivatives(*(np.zeros((self.n_terms, *[size] * rank)) for rank in range(3)))
        for stack in self.stacks:
            jet = stack.jet(theta[None, stack.members], ALL, self.basis, order, False)
            for whole, part in zip(found[: order + 1], jet, strict=False):
                whole[stack.members] = part[0]
        return found._replace(value=np.where(has_valid_variances(self, theta), found.value, -np.inf))

    def _whitened(self, theta: Array) -> Iterator[tuple[Array, Array, Array, float]]:
        """Yield each stack's outer design, variance parts and inner design, whitened, and its number of inner rows."""
        for stack in self.stacks:
            whitening = np.linalg.inv(np.linalg.cholesky(stack.covariance(theta[None], ALL)[0]))
            parts = whitening[:, None] @ stack.parts @ np.swapaxes(whitening, 1, 2)[:, None]
            outer, inner = whitening @ stack.outer[..., :-1], stack.inner[..., :-1] / np.sqrt(theta[-1])
            yield outer, parts, inner, stack.n_inner.sum()

    @cached_property
    def _factors(self) -> tuple[DesignFactors, Array]:
        """Return the fixed effects' factorised design, and a design with the variances' expected information."""
        theta, p = (self.start + 0.01 * self.neutral) / 1.01, self.n_fixed
        on_mean, on_variance = [], []
        for outer, parts, inner, n_inner in self._whitened(theta):
            on_mean += [outer, inner]
            residual = np.eye(parts.shape[1])[-1:] * np.sqrt(n_inner) / theta[-1]
            on_variance += [np.moveaxis(parts, 1, -1).reshape(-1, parts.shape[1]), residual]
        design = np.concatenate([each.reshape(each.shape[0] * each.shape[1], p) for each in on_mean])
        return factorise(design, None), np.concatenate(on_variance) / np.sqrt(2)

    def _information(self, theta: Array, on_mean: Array, on_variance: Array) -> tuple[Array, Array, list[Array], Array]:
        """Return X'V⁻¹X along some moves of the fixed effects, and its slopes along some moves of the variances.

        The third result holds dV V⁻¹X, whitened, in blocks (k, rows, q). The last is tr(V⁻¹ dV V⁻¹ dV) / 2.
        """
        size, count, residual = on_mean.shape[1], on_variance.shape[1], on_variance[-1] / theta[-1]
        information, slopes, traces, moved = np.zeros((size, size)), np.zeros((count, size, size)), 0.0, []
        for outer, parts, inner, n_inner in self._whitened(theta):
            outer, inner, parts = outer @ on_mean, inner @ on_mean, np.tensordot(on_variance, parts, (0, 1))
            for rows, dv_times in ((outer, parts @ outer), (inner, np.multiply.outer(residual, inner))):
                length = rows.shape[0] * rows.shape[1]
                rows, dv_times = rows.reshape(length, size), dv_times.reshape(count, length, size)
                information, slopes = information + rows.T @ rows, slopes - rows.T @ dv_times
                moved.append(dv_times)
            traces += np.tensordot(parts, parts, ((1, 2, 3), (1, 2, 3))) + n_inner * np.outer(residual, residual)
        return information, slopes, moved, np.asarray(traces) / 2

    def variance_components(self, theta: Array) -> VarianceComponents:
        p = self.n_fixed
        on_mean, on_variance = np.hsplit(self.basis, [self._factors[0].whitening.shape[1]])
        information, slopes, _, variance_information = self._information(theta, on_mean[:p], on_variance[p:])

        def score() -> Array:
            return self.derivatives(theta[None], on_variance, 1).gradient[0]

        return VarianceComponents(on_mean, information, slopes, variance_information, score)

    def linear_parameters(self) -> Array:
        return np.arange(len(self.parameters)) < self.n_fixed

    def restriction(self, theta: Array, directions: Array, basis: Array) -> tuple[float, Array, Array]:
        """Return what REML adds, -log|X'V⁻¹X| / 2 along `directions`, with its derivatives along `basis`."""
        p, size = self.n_fixed, basis.shape[1]
        if not has_valid_variances(self, theta[None])[0] or not theta[-1] > 0:
            return -np.inf, np.zeros(size), np.zeros((size, size))
        # The derivatives are linear in the moves, so no more are worked out than there are variances.
        mixing, moves = np.linalg.qr(basis[p:].T)
        information, slopes, moved, _ = self._information(theta, directions[:p], moves.T)
        covariance = np.linalg.inv(information)
        relative = covariance @ slopes
        hessian = np.einsum("kij,lji->kl", relative, relative) / 2
        hessian -= sum(np.tensordot(each @ covariance, each, ((1, 2), (1, 2))) for each in moved)
        gradient = -np.trace(relative, axis1=1, axis2=2) / 2
        return -np.linalg.slogdet(information)[1] / 2, mixing @ gradient, mixing @ hessian @ mixing.T

    @cached_property
    def _variance_factor(self) -> DesignFactors:
        return factorise(self._factors[1], None)

    @cached_property
    def basis(self) -> Array:
        # Aliased variances stay free: fixing one could put part of another's range out of reach.
        aliased = self._variance_factor.aliased
        lengths = np.linalg.norm(np.abs(self._factors[1]) @ np.abs(aliased), axis=0)
        unidentified = aliased / np.where(lengths > 0, lengths, 1 / self.moderate[-1])
        return linalg.block_diag(self._factors[0].whitening, np.c_[self._variance_factor.whitening, unidentified])

    @property
    def aliased(self) -> Array:
        return linalg.block_diag(self._factors[0].aliased, self._variance_factor.aliased)

    @property
    def neutral(self) -> Array:
        return np.r_[self.start[: self.n_fixed], self.moderate]

    def starts(self) -> Array:
        # If the slopes between and within groups differ, one mode has small variances and another has large ones.
        starts = np.tile(self.neutral, (2, 1))
        starts[:, self.n_fixed : -1] *= np.array([[1e-3], [10.0]])
        return starts

    def rivals(self, theta: Array) -> Array:
        """Where a covariance matrix is nearly singular, other maxima have other signs of the correlations."""
        if self.n_terms >= _FEW_GROUPS:
            return self.starts()[:0]
        found = list(self.starts())
        for slots in self.covariances:
            spreads = np.copysign(np.sqrt(np.maximum(theta, self.neutral)[slots.diagonal()]), theta[slots[0]])
            for signs in (1 - 2 * np.eye(len(slots)))[: len(slots) - (len(slots) == 2)]:
                found.append(theta.copy())
                found[-1][slots] = np.outer(signs * spreads, signs * spreads) * (0.9 + 0.1 * np.eye(len(slots)))
        return np.array(found)

    def take(self, rows: Array) -> Self:
        numbers, places = self._places[:, rows]
        chosen = [(stack, np.flatnonzero(numbers == number)) for number, stack in enumerate(self.stacks)]
        return replace(self, stacks=[stack.take(some, places[some]) for stack, some in chosen if len(some)])

    def simulate(self, theta: Array, rng: np.random.Generator) -> Self:
        return replace(self, stacks=[stack.draw(theta, rng) for stack in self.stacks], start=theta)

    def with_interaction(self, layout: GroupLayout, codes: Array, theta: Array) -> Self | None:
        p, width = self.n_fixed, self.n_fixed + layout.n_groups - 1
        if layout.moved.max() >= p:
            return None

        def wider(rows: Array, members: Array) -> Array:
            flat = rows.reshape(-1, p + 1)
            design = layout.interaction(flat[:, :p], np.repeat(codes[members], rows.shape[1]))
            return np.c_[design, flat[:, p]].reshape(*rows.shape[:2], width + 1)

        stacks = []
        for stack in self.stacks:
            # Simulation needs a row for each column that a group's data could fill.
            missing = max(min(width + 1, stack.n_inner.max()) - stack.inner.shape[1], 0)
            inner = np.pad(wider(stack.inner, stack.members), [(0, 0), (0, missing), (0, 0)])
            origin = layout.common(np.r_[stack.origin, self.moderate])[:width]
            stacks.append(replace(stack, outer=wider(stack.outer, stack.members), inner=inner, origin=origin))
        covariances = tuple(slots + layout.n_groups - 1 for slots in self.covariances)
        parameters, start = layout.parameters(self), layout.common(theta)
        return replace(self, stacks=stacks, parameters=parameters, start=start, covariances=covariances, derived={})

    def group_model(self, codes: Array, direction: Array) -> GroupModel | None:
        """To compare its own groups on a coefficient, remove the random effects that their own values replace."""
        if codes.max() + 1 != self.n_terms or direction[self.n_fixed :].any():
            return None
        own = np.array([direction, *baselines_of(self, np.arange(0))]).T[: self.n_fixed]
        return self._least_squares(codes, self.start * np.r_[np.ones(self.n_fixed), self._left_by(own)])

    def has_random_baselines(self) -> bool:
        levels = baselines_of(self, np.arange(0))
        return bool(levels) and not self._left_by(np.transpose(levels)[: self.n_fixed]).all()

    def _left_by(self, own: Array) -> Array:
        """Return which variance parameters still matter once each group has its own coefficients, (p, k)."""
        left = whole = np.zeros(len(self.moderate))
        for stack in self.stacks:
            rows = np.concatenate([stack.outer, stack.inner], axis=1)[..., :-1] @ own
            rest = (np.eye(rows.shape[1]) - rows @ np.linalg.pinv(rows, NEGLIGIBLE))[:, None, :, : stack.outer.shape[1]]
            left = left + np.abs(rest @ stack.parts @ rest.swapaxes(2, 3)).sum(axis=(0, 2, 3))
            whole = whole + np.abs(stack.parts).sum(axis=(0, 2, 3))
        return np.r_[left[:-1] > NEGLIGIBLE * whole[:-1], True]

    def _least_squares(self, codes: Array, theta: Array) -> GroupModel:
        """Return the model as generalised least squares, at these variances. Rows of 0 keep each group's size."""
        p, firsts = self.n_fixed, np.r_[0, np.cumsum(self.counts)].astype(int)
        rows = np.zeros((firsts[-1], p + 1))
        for stack in self.stacks:
            outer = np.linalg.solve(np.linalg.cholesky(stack.covariance(theta[None], ALL)[0] / theta[-1]), stack.outer)
            for place, member in enumerate(stack.members):
                own = np.r_[outer[place, : stack.n_outer[place]], stack.inner[place, : stack.n_inner[place]]]
                rows[firsts[member] : firsts[member] + len(own)] = own
        y = rows[:, p] + rows[:, :p] @ self.stacks[0].origin
        to_fit = np.eye(len(self.parameters), p + 1)
        to_fit[p:] = 0
        return GroupModel(
            glm(Gaussian(Identity()), y, rows[:, :p], self.names[:p]), codes.repeat(np.diff(firsts)), to_fit
        )
