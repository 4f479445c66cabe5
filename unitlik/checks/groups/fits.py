"""The fit in which each group has its own baseline and its own focus, beside the one with a common focus."""

from contextlib import suppress
from functools import cached_property

import numpy as np

from unitlik.checks.groups.baselines import focus_direction, is_level, model_to_compare
from unitlik.checks.groups.split import GroupFocus, split_likelihood, split_without_aliases
from unitlik.checks.tolerances import NO_INFORMATION
from unitlik.errors import SearchError
from unitlik.focus.resolve import check_estimable
from unitlik.inference.default_reference import concerns_variances
from unitlik.inference.hypotheses import in_proportions_of
from unitlik.inference.profile import Profile
from unitlik.inference.solver.geometry import complement, norms
from unitlik.inference.solver.modes import find_modes, modes_of
from unitlik.likelihood.base import Likelihood, coordinates
from unitlik.likelihood.capabilities import GroupModel, HasRandomBaselines, baselines_of, traits_of
from unitlik.likelihood.interaction import GroupLayout
from unitlik.likelihood.units import Units
from unitlik.likelihood.wrappers import Wrapper
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.tolerances import INVOLVED, ROUNDING, TINY
from unitlik.wording import plural

MOST_GROUPS = 200
# The groups' values of the focus are the same if they are within this many standard errors.
_SAME_FOCUS = 1e-6


def _has_baselines(profile: Profile, units: Units) -> bool:
    """To compare a model's own groups on a variance, a random intercept serves as each one's baseline."""
    likelihood = profile.likelihood
    on_variance = len(units) == likelihood.n_terms and concerns_variances(profile)
    return on_variance and isinstance(likelihood, HasRandomBaselines) and likelihood.has_random_baselines()


class _Restricted(Wrapper):
    """A likelihood that moves from its `start` only along a narrower `basis`."""

    @property
    def neutral(self) -> Array:
        free = coordinates(self.whole, self.basis.T)
        return self.start + self.basis @ free @ coordinates(self.whole, self.whole.neutral - self.start)


class GroupFits:
    """Two nested models: `common`, with a baseline for each group, and `split`, which adds its own focus.

    Groups whose baseline is infinite, such as those with no events, say nothing and are in neither.
    """

    @quiet
    def __init__(self, profile: Profile, units: Units, term_of_row: Array | None) -> None:
        if not 2 <= len(units) <= MOST_GROUPS:
            raise ValueError(
                f"Effects within groups need 2 to {MOST_GROUPS} groups, but there are {len(units):,} units. "
                "Name the groups with by=, or use calibrate() to ask whether any one unit stands out."
            )
        likelihood, uses = profile.likelihood, profile.focus.uses
        between = [each for each in likelihood.structure.dispersions if not likelihood.parameters[each].is_scale]
        if len(units) == likelihood.n_terms and np.isin(uses, between).all():
            raise ValueError(
                f"{profile.focus.label} describes how the {plural(units.noun)} differ, so no single one has a "
                f"value of its own. Name sets of {plural(units.noun)} with by=, such as the arms of a trial."
            )
        self.profile, self.units, self._direction = profile, units, focus_direction(profile)
        levels = baselines_of(profile.likelihood, profile.focus.uses)
        needed = [] if _has_baselines(profile, units) else levels
        self._levels = [each for each in needed if not is_level(profile.focus, each)]
        self._adds_intercept = not levels
        self.terms, self.present = np.arange(profile.likelihood.n_terms), np.arange(len(units))
        """The fit's terms that take part, and their groups."""
        try:
            self._fit_common()
            if (uninformative := self._uninformative()).any() and (~uninformative).any():
                self.present = self.present[~uninformative]
                self.terms = np.flatnonzero(np.isin(units.of_term, self.present))
                self._fit_common()
            start = self.common.neutral if self.common_mode.flat.size else self.common_mode.theta
            self.split = split_likelihood(self.common, self.layout, self.codes, start)
            self.modes = find_modes(self.split, self._starts_on_bound())
        except (ValueError, SearchError) as error:
            raise type(error)(
                f"There is no fit with one {profile.focus.label} for each {units.noun}. "
                f"Name larger groups with by=. The cause: {error}"
            ) from error
        of_row = units.of_row(term_of_row)
        self.foci = [
            GroupFocus(profile.focus.take(np.flatnonzero(of_row == group)), to_fit @ self.layout.to_group(code))
            for code, (group, to_fit) in enumerate(zip(self.present, self._to_fit, strict=True))
        ]
        at_common = [each.position(self.layout.common(self.common_mode.theta)[None])[0] for each in self.foci]
        self.averaged = bool(np.ptp(at_common) > _SAME_FOCUS * profile.step + ROUNDING * np.abs(at_common).max())
        """Whether the focus depends on a group's rows or baseline, so that groups differ in it under `common`."""

    def _model(self, likelihood: Likelihood) -> GroupModel:
        likelihood = in_proportions_of(self.profile.likelihood, likelihood)  # groups differ along the fit's direction
        kept = likelihood if len(self.terms) == likelihood.n_terms else likelihood.take(self.terms)
        return model_to_compare(kept, np.searchsorted(self.present, self.units.of_term[self.terms]), self._direction)

    def _fit_common(self) -> None:
        model, count = self._model(self.profile.likelihood), len(self.present)
        likelihood, self.codes = model.likelihood, model.codes
        levels = [each @ model.to_fit for each in self._levels]
        if self._adds_intercept and len(likelihood.parameters) > len(model.to_fit):
            levels = baselines_of(likelihood, np.arange(0))
        moves = np.array([self._direction @ model.to_fit, *levels])
        self._to_fit, self._baselines = [model.to_fit] * count, []
        for number in range(1, len(moves)):
            reached = _information(likelihood, likelihood.neutral, moves[number]) > 0
            if len(np.unique(self.codes[reached])) < 2:
                continue
            layout = GroupLayout(likelihood, moves[number], count)
            wider = split_without_aliases(likelihood, layout, self.codes)
            if wider.basis.shape[1] > likelihood.basis.shape[1]:
                likelihood, moves = wider, layout.common(moves)
                self._to_fit = [each @ layout.to_group(group) for group, each in enumerate(self._to_fit)]
                self._baselines.append(layout)
        self.common, self.common_mode, self._moves = likelihood, modes_of(likelihood)[0], moves
        self.layout = GroupLayout(likelihood, moves[0], count)

    def _uninformative(self) -> Array:
        """Return which groups have an infinite baseline, and so no information."""
        if len(self._moves) == 1 or not self.common_mode.flat.size:
            return np.zeros(len(self.present), bool)

        def information(theta: Array) -> Array:
            return np.bincount(self.codes, sum(_information(self.common, theta, each) for each in self._moves[1:]))

        # A group that the common effect separates has no information either, but its own effect is infinite.
        theta, neutral = self.common_mode.theta, self.common.neutral
        scores = self.common.term_derivatives(neutral, self._moves[1:].T).gradients()
        up, down = (np.bincount(self.codes, (side * scores > 0).any(axis=1)) > 0 for side in (1, -1))
        return (information(theta) <= NO_INFORMATION * information(neutral)) & ~(up & down)

    def with_baselines(self, likelihood: Likelihood) -> Likelihood:
        """Return the `common` model of other data like the fit's."""
        likelihood = self._model(likelihood).likelihood
        for layout in self._baselines:
            likelihood = split_likelihood(likelihood, layout, self.codes, likelihood.start)
        return likelihood

    def _starts_on_bound(self) -> Array:
        """Return a start with each group's value at its bound: a variance of 0 there can make a local maximum."""
        pivot = self.common.parameters[self.layout.pivot]
        starts = np.tile(self.split.start, (len(self.present), 1))
        np.fill_diagonal(starts[:, self.layout.own], pivot.lower)
        return starts[:0] if self.split.concave or pivot.is_scale or np.isinf(pivot.lower) else starts

    @cached_property
    @quiet
    def profiles(self) -> dict[int, Profile]:
        """The profile of each group that can estimate the focus, by its place in `present`.

        Each follows only the ridges through `modes`, which is enough for an estimate. Limits need `searched`.
        """
        found, no_restarts = {}, np.empty((0, len(self.split.parameters)))
        for code, focus in enumerate(self.foci):
            with suppress(ValueError):
                check_estimable(focus, self.split)
                held = self._with_others_held(focus)
                own = (
                    Profile(self.split, focus, self.modes, None, no_restarts) if held is None else Profile(held, focus)
                )
                if not own.is_flat:
                    found[code] = own
        return found

    def searched(self, profile: Profile) -> Profile:
        """Return one of `profiles` with the search for other ridges, which costs far more with many groups."""
        is_complete = profile.likelihood is not self.split or not len(self.split.starts())
        return profile if is_complete else Profile(self.split, profile.focus, self.modes)

    def _with_others_held(self, focus: GroupFocus) -> Likelihood | None:
        """Return `split` with the other groups' infinite parameters left where they are, or None if it has none.

        An average is slow to profile wherever any parameter is infinite, and theirs have no bearing on it.
        """
        split, mode = self.split, self.modes[0]
        if focus.flat_levels or not mode.flat.size or len(self.modes) > 1:
            return None
        moves = split.basis @ mode.flat / norms(split.basis).clip(TINY)[:, None]
        shared = np.bincount(np.concatenate([each.uses for each in self.foci]), minlength=len(moves)) > 1
        _, sizes, mixes = np.linalg.svd(moves[focus.uses])
        others = mixes[(sizes > INVOLVED).sum() :] @ mode.flat.T
        if not len(others) or (norms(moves[shared]) > INVOLVED).any():
            return None
        return _Restricted(split, basis=split.basis @ complement(others), start=mode.theta)

    @cached_property
    def residual_df(self) -> float:
        """The observations that `split` leaves to estimate a variance from."""
        split = self.split
        coefficients = split.basis.shape[1] - max(
            len(split.structure.dispersions), split.structure.dispersion is not None
        )
        outcomes = (
            len(self._levels)
            if split.structure.dispersions and traits_of(self.profile.likelihood).several_outcomes
            else 1
        )
        return float(split.counts.sum()) - coefficients / max(outcomes, 1)


def _information(likelihood: Likelihood, theta: Array, move: Array) -> Array:
    """Return the size of each term's information along a move."""
    step = move / max(norms(coordinates(likelihood, move)), TINY)
    design, _, information = likelihood.term_derivatives(theta, step[:, None])
    return np.abs(np.einsum("nk,nkl,nl->n", design[..., 0], information, design[..., 0]))
