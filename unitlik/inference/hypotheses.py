"""Linear hypotheses about several coefficients at once: C θ = 0, for a matrix of contrasts C."""

from collections.abc import Sequence

import numpy as np
from scipy import linalg

from unitlik.errors import SearchError
from unitlik.inference.solver.geometry import complement, norms, valid_loglik
from unitlik.inference.solver.modes import modes_of
from unitlik.inference.solver.subspace import confined
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.wrappers import Transform, Wrapper
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.tolerances import NEGLIGIBLE, TINY

# A combination of coefficients that is this near to being aliased, or fixed by a constraint, is taken to be.
_RANK = 1e-7


def estimable_contrasts(likelihood: Likelihood, places: Sequence[int]) -> Array:
    """Return independent contrasts, (k, p), that are all 0 just when the model can do without these coefficients."""
    aliased = likelihood.aliased
    reach = np.maximum(norms(np.c_[likelihood.basis, aliased / norms(aliased.T).clip(TINY)]), TINY)
    chosen = (np.eye(len(reach)) / reach)[list(places)]
    if aliased.size:
        scaled = aliased / reach[:, None]
        left, sizes, _ = np.linalg.svd((scaled / norms(scaled.T))[list(places)])
        chosen = left[:, (sizes > _RANK).sum() :].T @ chosen
    chosen = chosen / norms(chosen @ likelihood.basis).clip(NEGLIGIBLE)[:, None]
    left, sizes, _ = np.linalg.svd(chosen @ likelihood.basis, full_matrices=False)
    return (left / sizes.clip(TINY))[:, sizes > _RANK].T @ chosen


def metric(likelihood: Likelihood) -> Array:
    """Return a root of the estimates' covariance, (p, q), or of a rough one if the maximum is not regular."""
    mode = modes_of(likelihood)[0]
    return likelihood.basis if mode.flat.size or mode.on_boundary else likelihood.basis @ mode.spread


def whitened(contrasts: Array, root: Array, given: Array | None = None) -> Array:
    """Return combinations of the contrasts that have unit covariance, and none with the contrasts `given`."""
    if given is not None and len(given):
        given = whitened(given, root)
        contrasts = contrasts - (contrasts @ root) @ (given @ root).T @ given
    left, sizes, _ = np.linalg.svd(contrasts @ root, full_matrices=False)
    kept = sizes > _RANK * sizes.max(initial=1)
    return (left[:, kept] / sizes[kept]).T @ contrasts


class _OntoHypothesis(Transform):
    """The hypothesis needs no new coordinates, but starting values must be moved onto it."""

    def __init__(self, contrasts: Array, root: Array) -> None:
        self.contrasts, self.back = contrasts, root @ np.linalg.pinv(contrasts @ root)

    def inverse(self, theta: Array) -> Array:
        return theta - (theta @ self.contrasts.T) @ self.back.T


def _free_directions(likelihood: Likelihood, contrasts: Array) -> Array:
    # Only the columns that a contrast ties are mixed, so that the solver's own coordinates for the rest still apply.
    across = contrasts @ likelihood.basis
    tied = across.any(axis=0)
    return np.c_[likelihood.basis[:, tied] @ complement(across[:, tied]), likelihood.basis[:, ~tied]]


@quiet
def null_drop(likelihood: Likelihood, contrasts: Array) -> float:
    """Return how far the maximum under the hypothesis lies below the likelihood's own."""
    if not len(contrasts):
        return 0.0
    mode, moving = modes_of(likelihood)[0], np.asarray(contrasts.any(axis=0))
    # The variances stay as they are, since a long step could take them out of their range.
    roots = [root * ~_is_bounded(likelihood, moving)[:, None] for root in (metric(likelihood), likelihood.basis)]
    onto = _OntoHypothesis(contrasts, roots[1])
    starts = [onto.inverse(likelihood.neutral[None])[0]]
    if not mode.flat.size:
        starts.append(_OntoHypothesis(contrasts, roots[0]).inverse(mode.theta[None])[0])
    heights = [valid_loglik(likelihood, each) for each in starts]
    if not np.isfinite(max(heights)):
        raise SearchError(
            "No valid parameters were found for the model without this term. Fit that model, and compare."
        )
    start, basis = starts[int(np.argmax(heights))], _free_directions(likelihood, contrasts)
    top = modes_of(confined(likelihood, onto, start, basis))[0].loglik if basis.size else max(heights)
    return max(mode.loglik - top, 0.0)


def _is_bounded(likelihood: Likelihood, moving: Array) -> Array:
    bounded = np.asarray(np.isfinite(likelihood.bounds).any(axis=0))
    bounded[list(likelihood.structure.variance_parameters)] = True
    return bounded & ~moving


class AlongEstimate(Wrapper):
    """The likelihood with some coefficients held in proportion to their estimates.

    New data give new estimates, unless some are `given`.
    """

    def __init__(self, whole: Likelihood, places: Sequence[int], given: Array | None = None) -> None:
        self.places, self.contrasts, self._given = places, estimable_contrasts(whole, places), given
        self._estimate = theta = modes_of(whole)[0].theta if given is None else given
        held = linalg.null_space((self.contrasts @ theta)[None]).T @ self.contrasts if len(self.contrasts) else []
        self._onto = _OntoHypothesis(np.reshape(held, (-1, len(theta))), whole.basis)
        basis = _free_directions(whole, self._onto.contrasts) if len(held) else whole.basis
        super().__init__(whole, start=theta if given is None else self._onto.inverse(whole.start[None])[0], basis=basis)

    def _around(self, whole: Likelihood) -> Likelihood:
        return AlongEstimate(whole, self.places, self._given)

    @property
    def neutral(self) -> Array:
        return self._onto.inverse(self.whole.neutral[None])[0]

    def starts(self) -> Array:
        return self._onto.inverse(self.whole.starts())

    def rivals(self, theta: Array) -> Array:
        return self._onto.inverse(self.whole.rivals(theta))


def in_proportions_of(fitted: Likelihood, other: Likelihood) -> Likelihood:
    """Return other data held to any proportions that a fit has, as are then all that are taken or drawn from them."""
    if isinstance(fitted, AlongEstimate) and isinstance(other, AlongEstimate):
        return AlongEstimate(other.whole, other.places, fitted._estimate)
    return other
