"""What a group may have to itself in a model: its baselines, and the way in which its focus varies."""

import numpy as np

from unitlik.checks.shifts import Average
from unitlik.focus.base import Focus, LinearFocus
from unitlik.inference.profile import Profile
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import GroupModel, HasGroupModel, baselines_of, traits_of
from unitlik.numerics.arrays import Array
from unitlik.numerics.design import Predictor

# A sum below this share of the sizes of its parts is 0.
_CANCELLED = 1e-7


def is_level(focus: Focus, baseline: Array) -> bool:
    """Return whether the focus is itself a level, such as an intercept or a prediction, and not an effect."""
    if isinstance(focus, LinearFocus):
        return bool(abs(focus.weights @ baseline) > _CANCELLED * np.abs(focus.weights) @ np.abs(baseline))
    is_prediction = isinstance(focus, Average) and focus.recipe.kind == "prediction"
    return (is_prediction or len(focus.uses) == 1) and bool(baseline[focus.uses].any())


def focus_direction(profile: Profile) -> Array:
    """Return the direction in which the parameters move to give a group its own value of the focus."""
    likelihood, focus = profile.likelihood, profile.focus
    direction = np.zeros(len(likelihood.parameters))
    direction[focus.uses] = 1
    if len(focus.uses) == 1:
        return direction
    if levels := [each for each in baselines_of(likelihood, focus.uses) if is_level(focus, each)]:
        return levels[0]
    recipe = focus.recipe if isinstance(focus, Average) else None
    if recipe is not None and sum(each.design is not None for each in recipe.settings[0]) == 1:
        # The variable's effect changes alike in every row, so a group that never varies it cannot tell.
        change = recipe.change(0)
        return recipe.embedded(Predictor(slice(None), change).closest(np.ones(len(change))))
    # Otherwise the profile's tangent: the change in the focus that costs the least likelihood. Spreads stay shared.
    if not np.isin(focus.uses, spreads := list(likelihood.structure.dispersions)).all():
        direction[spreads] = 0
    spread = likelihood.basis @ profile.mode.spread if profile.is_regular else likelihood.basis
    centre = profile.peak_theta if profile.is_regular else likelihood.neutral
    return direction * (spread @ (focus.gradient(centre[None])[0] @ spread))


def knows_baselines(likelihood: Likelihood) -> bool:
    """Return whether a group's level can be told from its effect: by an intercept, or inside each term."""
    needs_none = traits_of(likelihood).separates_baselines or len(likelihood.parameters) == 1
    return needs_none or bool(baselines_of(likelihood, np.arange(1)))


def model_to_compare(likelihood: Likelihood, codes: Array, direction: Array) -> GroupModel:
    """Return the model within which groups are compared: the fit's own, unless it declares another."""
    other = likelihood.group_model(codes, direction) if isinstance(likelihood, HasGroupModel) else None
    return other or GroupModel(likelihood, codes, np.eye(len(likelihood.parameters)))
