"""What a kind of study must declare, and how its own nuisance parameters and its random effect are removed.

With a common effect δ, a study's term is the maximum of ℓ(δ, λ) over its own parameters λ. With a random effect it is
the maximum over λ of log ∫ exp ℓ(μ + τz, λ) φ(z) dz (Stijnen, Hamza and Özdemir 2010).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import special

from unitlik.errors import SearchError
from unitlik.models.random_effects import average_over_effect, standardised
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.batched_newton import maximise
from unitlik.numerics.jet import Jet, eliminate
from unitlik.numerics.tolerances import NEGLIGIBLE

PLATEAU = 60
"""This far from its rough estimate, on a log scale, a likelihood that peaks at infinity has reached its limit."""
ROUGH_MODE = 1e-3
"""The Newton decrement that is close enough for centring a quadrature rule."""
_ONE_STEP_AWAY = 1.0
"""That from which one more step, unchecked, is close enough for an integral that is split at its breaks."""
_CONVERGED = 1e-8
"""The Newton decrement for maximising an integral, which is itself less precise than a closed form."""
_SAME_MODE = 0.01
"""In squared standard errors: starts that come this close lead to one maximum."""
_CLEARLY_HIGHER = 1e-9
"""A second mode replaces the first only if it is higher by this much."""
_HUGE_TAU = 1e3
"""Against a random effect this wide, a likelihood that peaks at infinity is a step, to about 1e-6."""


@dataclass(frozen=True, eq=False)
class Studies(ABC):
    """Studies of one kind. Each has a log-likelihood in its effect and in `n_own` parameters of its own.

    Every field that is an array has one entry per study. Methods work on flat batches of problems, in which
    `study` says whose data each problem has.
    """

    n_own = 0
    concave = True
    """Whether each study's profile log-likelihood for its effect is concave."""
    is_normal = False
    """Whether each study's log-likelihood is quadratic in its effect."""
    is_level = False
    """Whether the effect is one arm's rate or proportion, which has no null value."""
    effect_range = (-np.inf, np.inf)
    profiles_in_jet = False
    """Whether `jet` itself maximises a nuisance parameter, which `holding` can then fix."""

    @abstractmethod
    def jet(self, effect: Array, own: Array, study: Array) -> Jet:
        """Return the log-likelihood and its derivatives in (effect, *own).

        `effect` is (E,) or (E, K). `study` and each row of `own` are then (E,) or (E, 1).
        """

    @abstractmethod
    def rough(self) -> tuple[Array, Array]:
        """Return a finite estimate and standard error for each study. They only start searches."""

    @abstractmethod
    def draw(self, effect: Array, own: Array, rng: np.random.Generator) -> Self:
        """Return the same studies with new data."""

    @cached_property
    def guess(self) -> tuple[Array, Array]:
        return self.rough()

    def errors_at(self, effect: Array) -> Array:
        """Return the standard error that each study's estimate would have if these effects were true."""
        return self.guess[1]

    def __len__(self) -> int:
        return len(self.guess[0])

    @property
    def constant(self) -> float:
        return 0.0

    @cached_property
    def uninformative(self) -> Array:
        """Whether each study's likelihood is 1 at every effect, once its own parameters are maximised."""
        return np.zeros(len(self), bool)

    @property
    def sizes(self) -> Array:
        """For studies that are not concave, the n for which each curve falls like -n log |effect| far out."""
        raise NotImplementedError

    @property
    def has_corner(self) -> bool:
        """Whether the likelihood has a corner at no effect, where a search must start if it is to end there."""
        return False

    @property
    def slopes_at_corner(self) -> Array:
        """Each study's slope just below and just above no effect, (2, m), if the likelihood `has_corner`."""
        raise NotImplementedError

    def with_round_corners(self) -> Self:
        """Return the studies in a form whose corners Newton's method can find in several dimensions."""
        return self

    def on_corner(self, effect: Array, study: Array) -> Array:
        """Return whether each study is at its own peak, and that is a corner."""
        return np.zeros(len(study), bool)

    @property
    def breaks(self) -> Array | None:
        """The effects, (m, k) with NaN for none, at which each study's log-likelihood is not smooth."""
        return None

    def known_peaks(self) -> Array:
        """Return the peak of each study that needs no search, as at an end of the range, and else NaN."""
        return np.full(len(self), np.nan)

    @cached_property
    @quiet
    def all_one_sided(self) -> bool:
        """Whether some studies peak at an infinite effect, and none at a finite one."""
        peaks = self.known_peaks()[~self.uninformative]
        return len(peaks) > 0 and bool(np.isinf(peaks).all())

    def own_start(self, effect: Array, study: Array) -> tuple[Array, Array]:
        """Return own parameters, (n_own, E), that suit these effects, and a long step in each."""
        return np.empty((0, len(study))), np.empty((0, len(study)))

    def second_start(self, effect: Array, study: Array) -> tuple[Array, Array] | None:
        """Return the same for a second mode of the own parameters, if there can be one at a fixed effect."""
        return None

    def may_be_bimodal(self, mean: Array, study: Array) -> Array:
        """Return whether a study might fit a distant mean through its own parameters, and so have a second mode."""
        return np.zeros(len(study), bool)

    def holding(self, effect: Array) -> Self:
        """Return the studies with whatever `jet` itself maximises held at its value for these effects."""
        return self

    def stand_in(self) -> "Studies":
        """Return studies with nearly the same curves, from which new data are quick to draw and to evaluate."""
        return self

    def take(self, rows: Array) -> Self:
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: each[rows] for name, each in columns.items() if isinstance(each, np.ndarray)})

    def common(self, effect: Array, study: Array, held: Array | None = None) -> tuple[Jet, Array]:
        """Return the jet in the effect with the own parameters maximised, or else `held`, and those parameters."""
        own, max_step = self.own_start(effect, study)
        if held is not None or not self.n_own:
            own = own if held is None else held
            return self.jet(effect, own, study).leading(1), own
        owners, doubtful = np.arange(len(study)), np.flatnonzero(self.may_be_bimodal(effect, study))
        if len(doubtful) and (second := self.second_start(effect[doubtful], study[doubtful])):
            owners, own, max_step = np.r_[owners, doubtful], np.c_[own, second[0]], np.c_[max_step, second[1]]
            effect, study = effect[owners], study[owners]
        own, jet, converged = maximise(lambda at, which: self.jet(effect[which], at, study[which]), own, max_step)
        _require_converged(converged)
        return _highest(eliminate(jet, 1), own, owners)

    def random(self, mean: Array, tau: Array, study: Array, held: Array | None = None) -> tuple[Jet, Array]:
        """Return the same in (mean, tau), for an effect drawn from a normal distribution."""
        jet, own = Jet.zeros(2, mean.shape), np.empty((self.n_own, len(mean)))
        spread = tau > NEGLIGIBLE * self.guess[1][study]
        huge = (tau > _HUGE_TAU) & (held is None and self.all_one_sided)
        for which, method in (
            (~spread, self._random_near_zero),
            (spread & ~huge, self._random_by_quadrature),
            (huge, self._random_step_function),
        ):
            if which.any():
                found, own[:, which] = method(mean[which], tau[which], study[which], _some(held, which))
                jet.put(which, found)
        return jet, own

    def _random_near_zero(self, mean: Array, tau: Array, study: Array, held: Array | None) -> tuple[Jet, Array]:
        """Expand about tau = 0. The slope there is exactly 0, so a search can stay where that is a maximum."""
        common, own = self.common(mean, study, held)
        partial = self.jet(mean, own, study) if self.n_own else common
        excess, zero = partial.hessian[0, 0] + partial.gradient[0] ** 2, np.zeros(len(mean))
        hessian = np.array([[common.hessian[0, 0], zero], [zero, excess]])
        return Jet(common.value, np.array([common.gradient[0], tau * excess]), hessian), own

    @cached_property
    def _step_functions(self) -> tuple[Array, Array, Array, Array]:
        """Return which way each one-sided study rises, where, to what height, and its own parameters there."""
        study, estimate, side = np.flatnonzero(~self.uninformative), self.guess[0], np.sign(self.known_peaks())
        place, height, own = estimate.copy(), np.zeros(len(self)), np.zeros((self.n_own, len(self)))
        top, own[:, study] = self.common((estimate + PLATEAU * side)[study], study)
        average = self._random_by_quadrature(estimate[study], np.full(len(study), _HUGE_TAU), study, None)[0]
        place[study] -= side[study] * _HUGE_TAU * special.ndtri_exp(average.value - top.value)
        height[study] = top.value
        return side, place, height, own

    def _random_step_function(self, mean: Array, tau: Array, study: Array, held: Array | None) -> tuple[Jet, Array]:
        """Average a step in closed form, so that a search can follow tau to infinity.

        Beyond `_HUGE_TAU`, the standard deviation is taken to grow exponentially in the parameter tau. That changes
        no profile, and lets a search reach the limit in a few steps.
        """
        side, place, height, own = (each[..., study] for each in self._step_functions)
        rate = side * np.exp(1 - tau / _HUGE_TAU) / _HUGE_TAU
        z = rate * (mean - place)
        slope = np.sqrt(2 / np.pi) / special.erfcx(-z / np.sqrt(2))
        moves = np.array([rate, -z / _HUGE_TAU])
        curvatures = -np.array([[0 * z, rate], moves]) / _HUGE_TAU
        hessian = slope * (curvatures - (z + slope) * moves * moves[:, None])
        return Jet(height + special.log_ndtr(z), slope * moves, hessian), own

    def _random_by_quadrature(self, mean: Array, tau: Array, study: Array, held: Array | None) -> tuple[Jet, Array]:
        estimate, error = (each[study] for each in self.guess)
        z = tau * (estimate - mean) / (tau**2 + error**2)
        starts, doubtful = [self.own_start(mean + tau * z, study)], np.flatnonzero(self.may_be_bimodal(mean, study))
        if len(doubtful) and held is None:
            # The study's effect may instead be near the mean, with its own parameters absorbing the misfit.
            at = mean[doubtful], study[doubtful]
            starts += filter(None, (self.own_start(*at), self.second_start(*at)))
        owners = np.r_[np.arange(len(z)), np.tile(doubtful, len(starts) - 1)]
        own, max_step = (np.concatenate(each, axis=1) for each in zip(*starts, strict=True))
        z = np.r_[z, np.zeros(len(owners) - len(z))]
        return self._random_from(z, own, max_step, owners, mean[owners], tau[owners], study[owners], held)

    def _random_from(
        self, z: Array, own: Array, max_step: Array, owners: Array, mean: Array, tau: Array, study: Array, held: Any
    ) -> tuple[Jet, Array]:
        """Find the joint mode of the standardised effect z and the own parameters, and integrate about it.

        Each start belongs to one of the `owners`, which first have one each, in order. Each gets its highest.
        """
        free, pinned = self.n_own if held is None else 0, np.zeros(len(z), bool)
        if self.has_corner:
            # Newton's method cannot settle on a corner, but the slopes on its two sides say if the mode is there.
            (below, above), corner = tau * self.slopes_at_corner[:, study], -mean / tau
            pinned = (above < corner) & (corner < below)
            z = np.where(pinned, corner, z)

        def joint(at: Array, which: Array) -> Jet:
            others = at[1:] if held is None else held[:, which]
            jet = self.jet(mean[which] + tau[which] * at[0], others, study[which]).leading(1 + free)
            jet = standardised(jet, at[:1], tau[which][None, None])
            jet.gradient[0, pinned[which]] = 0
            return jet

        max_step_in_z = 3 / np.hypot(1, tau / self.guess[1][study])
        tolerance = ROUGH_MODE if self.breaks is None else _ONE_STEP_AWAY
        mode, jet, _ = maximise(
            joint, np.r_[z[None], own[:free]], np.r_[max_step_in_z[None], max_step[:free]], tolerance, 60
        )
        width = 1 / np.sqrt(np.fmax(-jet.hessian[0, 0], 1))
        if pinned.any():
            width[pinned] = 1 / np.hypot(1, np.minimum(below - corner, corner - above)[pinned] / 2)
        if not free:
            own = own if held is None else held
            centre = mode[0] + np.nan_to_num(jet.gradient[0] * width**2).clip(-width, width)
            return self._averaged(mean, tau, own, study, centre, width).leading(2), own
        # The mode in z follows the own parameters as they move.
        drift = np.nan_to_num(jet.hessian[0, 1:] * width**2)
        apart = mode - mode[:, owners]
        is_repeat = np.abs(np.einsum("ie,ije,je->e", apart, jet.hessian[:, :, owners], apart)) < _SAME_MODE
        distinct = np.flatnonzero(~is_repeat | (owners == np.arange(len(owners))))

        def averaged(at: Array, some: Array) -> Jet:
            which = distinct[some]
            centre = mode[0, which] + (drift[:, which] * (at - mode[1:, which])).sum(axis=0)
            return self._averaged(mean[which], tau[which], at, study[which], centre, width[which])

        own, jet, converged = maximise(averaged, mode[1:, distinct], max_step[:, distinct], _CONVERGED)
        _require_converged(converged)
        return _highest(eliminate(jet, 2), own, owners[distinct])

    def _averaged(self, mean: Array, tau: Array, own: Array, study: Array, centre: Array, width: Array) -> Jet:
        """Return the jet in (mean, tau, *own) of the log of the likelihood's average over the random effect."""

        def conditional(effect: Array, which: Array) -> Jet:
            return self.jet(effect, own[:, which, None], study[which, None])

        breaks = None if self.breaks is None else self.breaks[study]
        return average_over_effect(conditional, mean, tau, centre, width, breaks)


def _highest(jet: Jet, own: Array, owners: Array) -> tuple[Jet, Array]:
    """Return each owner's first solution, unless a later one is clearly higher."""
    count = owners.max(initial=-1) + 1
    if count == len(owners):
        return jet, own
    heights = np.fmax(jet.value - _CLEARLY_HIGHER * (np.arange(len(owners)) >= count), -np.inf)
    order = np.lexsort((-heights, owners))
    best = order[np.searchsorted(owners[order], np.arange(count))]
    return jet.at(best), own[:, best]


def _some(held: Array | None, which: Array) -> Array | None:
    return None if held is None else held[:, which]


def _require_converged(converged: Array) -> None:
    if not converged.all():
        raise SearchError(
            "The search for one study's own parameters did not converge. Ask for values nearer to the estimate, "
            "or check that study's numbers."
        )
