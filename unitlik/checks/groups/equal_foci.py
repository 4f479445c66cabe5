"""The best fit in which several foci are equal."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from scipy import optimize

from unitlik.errors import SearchError
from unitlik.focus.base import Focus
from unitlik.inference.solver.geometry import LinearConstraints, norms
from unitlik.likelihood.base import Likelihood
from unitlik.numerics.arrays import Array
from unitlik.numerics.tolerances import HUGE


def best_with_equal_foci(likelihood: Likelihood, foci: Sequence[Focus], starts: Sequence[Array]) -> float:
    """Return the highest log-likelihood at which all the foci take one value, whichever that is."""
    found = []
    for start in starts:
        with suppress(SearchError):
            found.append(_climb(likelihood, foci, start))
    if not found:
        raise SearchError(
            f"No fit was found in which every group has the same {foci[0].label}. Name larger groups with by=, "
            "or compare the groups on a coefficient."
        )
    return max(found)


def _climb(likelihood: Likelihood, foci: Sequence[Focus], start: Array) -> float:
    basis, walls = likelihood.basis, LinearConstraints(likelihood)
    error = np.median([norms(focus.gradient(start[None])[0] @ basis) for focus in foci])

    def depth(steps: Array) -> tuple[float, Array]:
        value, gradient, _ = likelihood.derivatives((start + basis @ steps)[None], basis, 1)
        return -max(value[0], -HUGE), -np.nan_to_num(gradient[0])

    def gaps(steps: Array) -> Array:
        return np.diff([focus.position((start + basis @ steps)[None])[0] for focus in foci]) / error

    def gap_slopes(steps: Array) -> Array:
        return np.diff([focus.gradient((start + basis @ steps)[None])[0] for focus in foci], axis=0) @ basis / error

    limits = [optimize.NonlinearConstraint(gaps, 0, 0, gap_slopes)]
    if len(walls.limits):
        limits.append(optimize.LinearConstraint(walls.normals @ basis, -walls.slack(start)))
    options = {"ftol": 1e-10 + 1e-14 * abs(depth(np.zeros(basis.shape[1]))[0]), "maxiter": 500}
    found = optimize.minimize(
        depth, np.zeros(basis.shape[1]), jac=True, method="SLSQP", constraints=limits, options=options
    )
    if not (found.success and found.fun < HUGE and np.abs(gaps(found.x)).max() < 1e-6):
        raise SearchError(found.message)
    return -float(found.fun)
