"""The prior that the parameters' prior implies for the focus.

It is a change of variable where the focus is one parameter. Otherwise it is the prior's integral over each level set
or, where those are too complicated, a density estimate from quasi-random draws.
"""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from scipy.sparse import csgraph

from unitlik.errors import SearchError
from unitlik.focus.base import LinearFocus
from unitlik.inference.bayes.bayesian import PRIOR_SAMPLE, even_sample
from unitlik.inference.bayes.laplace import local_modes
from unitlik.inference.bayes.log_density import LocalDensity
from unitlik.inference.bayes.marginal import MarginalDensity
from unitlik.inference.bayes.propriety import FAR
from unitlik.inference.bayes.slices import Slice
from unitlik.inference.bayes.space import Space
from unitlik.inference.hypotheses import metric
from unitlik.inference.intervals import level_set
from unitlik.inference.profile import Profile
from unitlik.inference.solver.geometry import norms
from unitlik.numerics.arrays import Array, blocks, quiet
from unitlik.numerics.cubature import MOST_FOR_QUADRATURE
from unitlik.numerics.interpolant import ERROR, VALUE, Interpolant
from unitlik.numerics.quantiles import ImproperError
from unitlik.numerics.ranges import Range
from unitlik.numerics.tolerances import NEGLIGIBLE

_MOST_DISTORTION = 0.75  # in the log: it moves the end of an interval by about a third of a standard error
_GROSS_DISTORTION = 3.0  # such a prior is too spiked to estimate from draws
_FEW_DRAWS = 2**11  # enough to see that
_FURTHEST = 10  # in standard errors: how far distortion is looked for


class ImpliedPrior:
    """The log density of the focus's position, from the parameters that the focus depends on a priori."""

    @quiet
    def __init__(self, space: Space, profile: Profile) -> None:
        self.prior, self.focus = space.prior, profile.focus
        self._profile, self._variance_ratio = profile, space.variance_ratio
        tied = space.tied_to(self.focus)
        labels = csgraph.connected_components(space.coupled, directed=False)[1]
        self.space = replace(space.only(np.isin(labels, labels[tied])), likelihood=None, variance_ratio=1.0)
        self.block = self.space.moving
        self.held = self.focus.invertible and bool(self.block.sum() == 1)
        """Whether the focus is one parameter with a prior of its own."""
        inner = self.focus.position(self.prior.typical(profile.likelihood.neutral)[0][None])[0]
        self._starts = [(profile.anchor, profile.step), (inner, profile.step)]
        self.domain = self._domain()
        self.refusal: str | None = None
        """Why there is no likelihood interval, where a flat prior stands in for the implied one."""
        self.confidence_refusal = ""
        """Why there is no confidence interval, where the implied prior is kept but bends the curve."""
        self._interpolant: Interpolant | None = None
        flat = (self.prior.flat & self.prior.doubtful)[self.space.free]
        self.is_flat = bool(flat.any())
        """Whether the prior is known to be improper, or is taken as flat."""
        spreads_evenly = flat & ~np.isin(np.arange(len(flat)), self.space.bounded) & self.space.tied_to(self.focus)
        if self.held or (isinstance(self.focus, LinearFocus) and spreads_evenly.any()):
            return
        try:
            self._interpolant = self._integrated()
        except (ImproperError, SearchError):
            if not self.prior.doubtful[self.block].any():
                raise
            self._take_as_flat(
                f"Improper priors on the parameters of {self.focus.label} imply no density for it",
                "proper priors, which would tell prior from likelihood",
            )
        else:
            distortion = self._distortion(self._interpolant)
            cause = (
                f"The prior implied for {self.focus.label} is shaped by parameters that the data rule out, as when "
                "vague priors put many risks near 0 or 1"
            )
            if np.isnan(distortion):
                self.confidence_refusal = (
                    f"The profile of {self.focus.label} could not be followed, and without it the integrated "
                    "likelihood cannot be checked for a confidence interval or test. Use credible_int()."
                )
            elif distortion > _GROSS_DISTORTION:
                self._take_as_flat(cause, "leave out the prior for a confidence interval")
            elif distortion > _MOST_DISTORTION:
                self.confidence_refusal = (
                    f"{cause}. That bends the integrated likelihood too much for a confidence interval or test. "
                    "Use credible_int(), or leave out the prior."
                )
            elif self._is_curved_average and profile.mode.flat.size:
                self.confidence_refusal = (
                    f"Under separation the prior alone shapes part of the integrated likelihood of {self.focus.label}, "
                    "so it gives no confidence interval or test. Use credible_int()."
                )

    @property
    def _is_curved_average(self) -> bool:
        return not (self.focus.is_formula or self.focus.flat_levels)

    def _take_as_flat(self, cause: str, remedy: str) -> None:
        self.is_flat, self._interpolant = True, None
        self.refusal = (
            f"{cause}, so it is taken as flat and the curve is the marginal posterior, which gives no confidence "
            f"interval or test. Use credible_int(), or {remedy}."
        )

    @cached_property
    def _along_path(self) -> tuple[Array, Array, Array]:
        """Positions across the profile's interval, with the logs of the focus's gradient and the prior on its path."""
        profile, reach = self._profile, _FURTHEST * self._profile.step * np.sqrt(self._variance_ratio)
        pieces = level_set(profile, 2 * self._variance_ratio, (profile.anchor - reach, profile.anchor + reach))
        around = np.linspace(pieces[0][0].position, pieces[-1][1].position, 10)
        t = np.r_[profile.anchor, around, np.clip(0, around[0], around[-1])]
        if not len(t := t[(self.domain.lower < t) & (t < self.domain.upper)]):
            return t, t, t
        theta = profile.path(t)
        rates = norms(self.focus.gradient(theta) @ metric(profile.likelihood))
        return t, np.log(rates), self.prior.log_density(theta, self.block)

    def _distortion(self, density: Interpolant) -> float:
        """Return how far an average's implied log prior, within its interval, varies beyond what the posterior feels.

        The posterior feels the change of variable, and at most the prior's own change along the profile's path.
        Dividing it by anything more would move an interval, or cut a hole at 0. It is NaN if that path is lost.
        """
        if not self._is_curved_average:
            return 0.0
        try:
            t, log_rates, on_path = self._along_path
        except SearchError:
            return np.nan  # the posterior needs no profile
        implied, own = (each - each[:1] for each in (density(t)[:, VALUE] + log_rates, on_path))
        excess = np.abs(implied - np.clip(implied, np.minimum(own, 0), np.maximum(own, 0)))
        return float(np.nan_to_num(excess[np.isfinite(own)], nan=np.inf).max(initial=0))

    def _domain(self) -> Range:
        """Return the focus's limits, narrowed to 0 or 1 if no test point passes them, as for a square or a share."""
        limits = Range(*self.focus.limits)
        if self.held:
            return limits
        if isinstance(self.focus, LinearFocus):
            used = self.focus.uses
            ends = np.sort(np.array(self.prior.ranges)[used] * self.focus.weights[used, None], axis=1)
            return limits.within(Range(*ends.sum(axis=0) + self.focus.offset))
        u, steps = self.space.place(self._profile.likelihood.neutral)
        sizes = np.geomspace(0.1, 1e6, 2048 if self.focus.is_formula else 256)[:, None] * steps
        sizes[:, self.space.bounded] = np.minimum(sizes[:, self.space.bounded], 10)
        theta = self.space.theta(u + sizes * np.random.default_rng(0).standard_normal(sizes.shape))
        lowest, highest = np.inf, -np.inf
        for nearest_first in np.split(theta, 1 if self.focus.is_formula else 16):
            t = self.focus.position(nearest_first)
            lowest, highest = np.nanmin(t, initial=lowest), np.nanmax(t, initial=highest)
            if lowest < 0 and highest > 1:
                break  # the furthest points are the slowest
        upper = 0.0 if highest <= 0 else 1.0 if 0.999 < highest <= 1 else np.inf
        return limits.within(Range(0.0 if lowest >= 0 else -np.inf, upper))

    def _integrated(self) -> Interpolant:
        space, profile = self.space, self._profile
        neutral = profile.likelihood.neutral
        centre, spread = self.prior.typical(neutral if profile.mode.flat.size else profile.mode.theta)
        space = replace(space, steps=np.where(np.isfinite(spread[space.free]), spread[space.free], space.steps))
        u, steps = space.place(centre)
        flat = (self.prior.flat & self.prior.doubtful)[space.free]
        if flat.sum() > 1 or (flat.any() and self._levels_off(space, u, steps * flat)):
            raise ImproperError
        piece = Slice(space)
        modes = local_modes(piece, [u[None]], steps)
        if not modes:
            raise SearchError("The prior is 0 at its own centre. Check its parameters.")
        if self.prior.doubtful[self.block].any():
            # An improper prior may have no mode. The data's estimates and standard errors then stand in.
            laplace = modes[0].laplace
            usable = (
                np.isfinite(laplace.root).all()
                and (np.abs(laplace.root).max(axis=1) < steps / NEGLIGIBLE).all()
                and not flat.any()
            )
            modes = (
                modes if usable else [modes[0]._replace(u=u, laplace=laplace._replace(centre=u, root=np.diag(steps)))]
            )
        marginal = MarginalDensity(space, self.focus, modes)
        # A focus such as an average effect reads every row for each draw.
        rows = 1 if self.focus.is_formula else profile.likelihood.n_terms
        size = 2 ** int(np.clip(np.log2(3e7 / (rows + 20 * len(space.base))), 14, 18))
        if not _integrates_quickly(marginal) and (rough := self._from_draws(_FEW_DRAWS)):
            is_gross = self._distortion(rough) > _GROSS_DISTORTION
            return rough if is_gross else self._from_draws(size) or rough
        top = marginal.laplace(profile.anchor)
        marginal.depth = partial(_depth, top)
        interpolant = Interpolant(marginal.along, self.domain, profile.anchor, profile.step)
        interpolant(np.array([profile.anchor]))
        return interpolant

    def _levels_off(self, space: Space, u: Array, step: Array) -> bool:
        """Return whether an average tends to a value within its range along a line, as a risk difference tends to 0.

        A flat prior on that line puts infinite mass there.
        """
        if not self._is_curved_average:
            return False
        near, far = self.focus.position(space.theta(u + np.outer(np.outer(FAR, [-1, 1]), step))).reshape(2, 2)
        tolerance = NEGLIGIBLE * self._profile.step
        is_inside = (self.domain.lower + tolerance < far) & (far < self.domain.upper - tolerance)
        return bool((is_inside & (np.abs(far - near) < tolerance)).any())

    def _from_draws(self, size: int) -> Interpolant | None:
        draws = self._draws(size)
        if draws is None:
            return None
        return Interpolant(partial(map, LocalDensity(draws)), self.domain, self._profile.anchor, self._profile.step)

    @quiet
    def __call__(self, t: Array) -> Array:
        values, finite = np.full(len(t), -np.inf), np.isfinite(t) & (t >= self.focus.limits[0])
        finite &= t <= self.focus.limits[1]
        if self._interpolant is not None:
            values[finite] = self._interpolant(t[finite])[:, VALUE]
        elif not self.held:
            values[finite] = 0
        elif finite.any():
            theta, slot = np.tile(self.space.base, (finite.sum(), 1)), self.focus.uses[0]
            theta[:, slot] = self.focus.parameter_at(t[finite])
            rates = np.abs(self.focus.gradient(theta)[:, slot])
            values[finite] = self.prior.log_density(theta, self.block) - np.log(rates)
        return np.where(np.isnan(values), -np.inf, values)

    def error(self, t: Array) -> Array:
        if self._interpolant is None:
            return np.zeros(len(t))
        values = self._interpolant(t)
        return np.hypot(values[:, ERROR], values[:, -1] if isinstance(self._interpolant.function, LocalDensity) else 0)

    @quiet
    def sample(self) -> Array | None:
        """Return equally likely positions, or None if the prior is improper."""
        if self.is_flat:
            return None
        draws = self._draws(PRIOR_SAMPLE)
        return even_sample(self, self.domain, self._starts) if draws is None else draws

    def _draws(self, size: int) -> Array | None:
        try:
            theta = self.space.draw(size, np.random.default_rng(0), evenly=True)
        except ValueError:  # the prior is a log-density, which cannot be sampled
            return None
        t = np.concatenate([self.focus.position(theta[some]) for some in blocks(size, 8)])
        return t[np.isfinite(t)]


def _depth(top: float, t: float, laplace: float) -> float:
    """The likelihood needs the prior even far out in its tail, so little accuracy can be given up there."""
    return min(top - laplace, 10.0) if np.isfinite(top) else 0.0


def _integrates_quickly(marginal: MarginalDensity) -> bool:
    """Return whether the levels are so simple that integrating over them is quicker than estimating from draws."""
    focus = marginal.focus
    if isinstance(focus, LinearFocus) or not marginal.size:
        return True
    simple = all(dependent.unique for dependent in marginal.dependents) or marginal.size == 1
    return focus.is_formula and simple and marginal.size <= MOST_FOR_QUADRATURE
