"""The best fit in which several foci are equal, by sequential quadratic programming (SLSQP; Kraft 1988)."""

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

# The search ends when the log-likelihood gains less than this.
_ABSOLUTE_GAIN, _RELATIVE_GAIN = 1e-10, 1e-14
# Foci within this many standard errors are equal.
_EQUAL = 1e-6


def best_with_equal_foci(likelihood: Likelihood, foci: Sequence[Focus], starts: Sequence[Array]) -> float:
    """Return the highest log-likelihood at which all the foci take one value, whichever that is."""
    found = []
    for start in starts:
        with suppress(SearchError):
            found.append(_maximise(likelihood, foci, start))
    if not found:
        raise SearchError(
            f"No fit was found in which every group has the same {foci[0].label}. Name larger groups with by=, "
            "or compare the groups on a coefficient."
        )
    return max(found)


def _maximise(likelihood: Likelihood, foci: Sequence[Focus], start: Array) -> float:
    basis, constraints = likelihood.basis, LinearConstraints(likelihood)
    error = np.median([norms(focus.gradient(start[None])[0] @ basis) for focus in foci])

    def objective(steps: Array) -> tuple[float, Array]:
        value, gradient, _ = likelihood.derivatives((start + basis @ steps)[None], basis, 1)
        return -max(value[0], -HUGE), -np.nan_to_num(gradient[0])

    def differences(steps: Array) -> Array:
        return np.diff([focus.position((start + basis @ steps)[None])[0] for focus in foci]) / error

    def jacobian(steps: Array) -> Array:
        return np.diff([focus.gradient((start + basis @ steps)[None])[0] for focus in foci], axis=0) @ basis / error

    conditions = [optimize.NonlinearConstraint(differences, 0, 0, jacobian)]
    if len(constraints.limits):
        conditions.append(optimize.LinearConstraint(constraints.normals @ basis, -constraints.slack(start)))
    options = {"ftol": _ABSOLUTE_GAIN + _RELATIVE_GAIN * abs(objective(np.zeros(basis.shape[1]))[0]), "maxiter": 500}
    found = optimize.minimize(
        objective, np.zeros(basis.shape[1]), jac=True, method="SLSQP", constraints=conditions, options=options
    )
    if not (found.success and found.fun < HUGE and np.abs(differences(found.x)).max() < _EQUAL):
        raise SearchError(found.message)
    return -float(found.fun)
