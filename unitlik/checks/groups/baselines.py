"""What a group may have to itself in a model: its baselines, and the way in which its focus varies."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from unitlik.focus.base import Focus, LinearFocus
from unitlik.inference.profile import Profile
from unitlik.likelihood.base import Likelihood, Parameter
from unitlik.models.conditional import Conditional
from unitlik.models.mixed import Mixed
from unitlik.models.product import JointLikelihood, Product
from unitlik.models.regressions.categories import Multinomial, Ordered
from unitlik.models.regressions.dispersed import Gaussian
from unitlik.models.regressions.glm import GeneralisedLinear, glm
from unitlik.models.regressions.regression import Regression
from unitlik.models.studies.pooled import MetaAnalysis
from unitlik.numerics.arrays import ALL, Array
from unitlik.numerics.design import Predictor
from unitlik.numerics.links import Identity

_INTERCEPTS = ("intercept", "const", "baseline")


class Model(NamedTuple):
    """The model within which groups are compared."""

    likelihood: Likelihood
    codes: Array
    """Each term's group."""
    to_fit: Array
    """The matrix that gives the fit's parameters from this model's."""


def _coefficients_for(predictor: Predictor, target: Array) -> Array | None:
    """Return the coefficients whose design gives `target`, or None if none do."""
    assert predictor.design is not None
    found = predictor.closest(target if predictor.offset is None else target + predictor.offset)
    counts = slice(None) if predictor.weights is None else predictor.weights > 0
    if np.abs(predictor.design @ found - target)[counts].max() > 1e-6:
        return None
    return np.where(np.abs(found) * np.abs(predictor.design).max(axis=0) > 1e-7, found, 0)


def baselines(likelihood: Likelihood, uses: Array) -> list[Array]:
    """Return the directions of the parameters that raise all rows alike. `uses` are the focus's parameters."""
    axes = np.eye(len(likelihood.parameters))
    if isinstance(likelihood, Product):
        each_part = [
            [each @ axes[part.places] for each in baselines(part.likelihood, np.arange(len(part.places)))]
            for part in likelihood.parts
        ]
        if isinstance(likelihood, JointLikelihood):
            return list(np.unique([each for found in each_part for each in found], axis=0))
        # The parts are a trial's arms, and a site's level of an outcome is common to them.
        outcomes = range(max(map(len, each_part)))
        return [np.max([found[k] for found in each_part if len(found) > k], axis=0) for k in outcomes]
    if not isinstance(likelihood, Regression):
        return [axes[place] for place, name in enumerate(likelihood.names) if name.lower() in _INTERCEPTS]
    if isinstance(likelihood.density, Ordered):
        return [axes[likelihood.predictors[1].slots.start]]
    found = []
    for index, predictor in enumerate(likelihood.predictors):
        matters = not index or isinstance(likelihood.density, Multinomial) or axes[predictor.slots, uses].any()
        if matters and predictor.design is not None:
            coefficients = _coefficients_for(predictor, np.ones(likelihood.n_terms))
            found += [] if coefficients is None else [coefficients @ axes[predictor.slots]]
    return found


def knows_baselines(likelihood: Likelihood) -> bool:
    """Return whether a group's level can be told from its effect: by an intercept, or inside each term."""
    inside = isinstance(likelihood, MetaAnalysis | Conditional) or len(likelihood.parameters) == 1
    return inside or isinstance(likelihood, GeneralisedLinear) or bool(baselines(likelihood, np.arange(1)))


def is_level(focus: Focus, baseline: Array) -> bool:
    """Return whether the focus is itself a level, such as an intercept or a prediction, and not an effect."""
    if isinstance(focus, LinearFocus):
        return bool(abs(focus.weights @ baseline) > 1e-7 * np.abs(focus.weights) @ np.abs(baseline))
    is_prediction = hasattr(focus, "recipe") and focus.recipe.kind == "prediction"
    return (is_prediction or len(focus.uses) == 1) and bool(baseline[focus.uses].any())


def focus_direction(profile: Profile) -> Array:
    """Return the direction in which the parameters move to give a group its own value of the focus."""
    likelihood, focus = profile.likelihood, profile.focus
    direction = np.zeros(len(likelihood.parameters))
    direction[focus.uses] = 1
    if len(focus.uses) == 1:
        return direction
    if levels := [each for each in baselines(likelihood, focus.uses) if is_level(focus, each)]:
        return levels[0]
    recipe = getattr(focus, "recipe", None)
    if recipe is not None and sum(each.design is not None for each in recipe.settings[0]) == 1:
        # The variable's effect changes alike in every row, so a group that never varies it cannot tell.
        change = recipe.change(0)
        return recipe.embedded(Predictor(slice(None), change).closest(np.ones(len(change))))
    # Otherwise the profile's tangent: the way of changing the focus that the data resist least.
    spread = likelihood.basis @ profile.mode.spread if profile.is_regular else likelihood.basis
    centre = profile.peak_theta if profile.is_regular else likelihood.neutral
    return direction * (spread @ (focus.gradient(centre[None])[0] @ spread))


def model_to_compare(likelihood: Likelihood, codes: Array, direction: Array) -> Model:
    """Return the fit's model with an intercept, and without the random effects that the groups' own values replace."""
    size, one_each = len(likelihood.parameters), codes.max() + 1 == likelihood.n_terms
    if isinstance(likelihood, MetaAnalysis) and likelihood.is_random and one_each and not direction[-1]:
        common = MetaAnalysis(likelihood.studies, likelihood.design, likelihood.parameters[:-1])
        return Model(common, codes, np.eye(size)[:, :-1])
    if isinstance(likelihood, Mixed) and one_each and not direction[likelihood.n_fixed :].any():
        own = np.array([direction, *baselines(likelihood, np.arange(0))]).T[: likelihood.n_fixed]
        return _least_squares(likelihood, codes, _not_absorbed(likelihood, own))
    if isinstance(likelihood, GeneralisedLinear) and not baselines(likelihood, np.arange(0)):
        return Model(_with_intercept(likelihood), codes, np.eye(size + 1)[1:])
    return Model(likelihood, codes, np.eye(size))


def _with_intercept(likelihood: GeneralisedLinear) -> GeneralisedLinear:
    mean, *others = likelihood.predictors
    ties, width = likelihood.restrictions, mean.slots.stop + 1
    return replace(
        likelihood,
        predictors=[
            replace(mean, slots=slice(0, width), design=np.c_[np.ones(likelihood.n_terms), mean.design]),
            *(replace(each, slots=slice(width, width + 1)) for each in others),
        ],
        parameters=(Parameter("baseline"), *likelihood.parameters),
        start=np.r_[0, likelihood.start],
        restrictions=None if ties is None else np.pad(ties, [(0, 0), (1, 0)]),
        dispersion=None if likelihood.structure.dispersion is None else width,
        derived={},
    ).with_best_dispersion()


def _not_absorbed(likelihood: Mixed, own: Array) -> Array:
    """Return the fit's parameters, with 0 for the variances that a group's own coefficients, (p, k), absorb."""
    left = whole = np.zeros(len(likelihood.moderate))
    for stack in likelihood.stacks:
        rows = np.concatenate([stack.outer, stack.inner], axis=1)[..., :-1] @ own
        rest = (np.eye(rows.shape[1]) - rows @ np.linalg.pinv(rows, 1e-9))[:, None, :, : stack.outer.shape[1]]
        left = left + np.abs(rest @ stack.parts @ rest.swapaxes(2, 3)).sum(axis=(0, 2, 3))
        whole = whole + np.abs(stack.parts).sum(axis=(0, 2, 3))
    return likelihood.start * np.r_[np.ones(likelihood.n_fixed), left[:-1] > 1e-9 * whole[:-1], 1]


def _least_squares(likelihood: Mixed, codes: Array, theta: Array) -> Model:
    """Return a mixed model as generalised least squares, at these variances. Rows of 0 make up each group's number."""
    p, firsts = likelihood.n_fixed, np.r_[0, np.cumsum(likelihood.counts)].astype(int)
    rows = np.zeros((firsts[-1], p + 1))
    for stack in likelihood.stacks:
        outer = np.linalg.solve(np.linalg.cholesky(stack.covariance(theta[None], ALL)[0] / theta[-1]), stack.outer)
        for place, member in enumerate(stack.members):
            own = np.r_[outer[place, : stack.n_outer[place]], stack.inner[place, : stack.n_inner[place]]]
            rows[firsts[member] : firsts[member] + len(own)] = own
    y = rows[:, p] + rows[:, :p] @ likelihood.stacks[0].origin
    to_fit = np.eye(len(likelihood.parameters), p + 1)
    to_fit[p:] = 0
    return Model(glm(Gaussian(Identity()), y, rows[:, :p], likelihood.names[:p]), codes.repeat(np.diff(firsts)), to_fit)
