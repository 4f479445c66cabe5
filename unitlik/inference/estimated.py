"""The estimated likelihood: one parameter moves the focus, and the rest stay at their estimates.

A unit's curve is ℓᵢ(ψ, λ), with λ held at its maximum-likelihood estimate (O'Rourke 2011).
"""

import numpy as np

from unitlik.errors import suggestion
from unitlik.inference.curve import Curve
from unitlik.inference.profile import Profile
from unitlik.inference.solver.geometry import in_bounds, norms, project
from unitlik.likelihood.capabilities import frozen_at
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.tolerances import INVOLVED


class Estimated(Curve):
    method = "estimated"
    notes = (
        "The curves hold the other parameters at their estimates, so they are too narrow. "
        "The interval and tests are the profile likelihood's.",
    )

    @quiet
    def __init__(self, profile: Profile, solve_for: str | None = None) -> None:
        likelihood, focus = profile.likelihood, profile.focus
        self.likelihood, self.focus = frozen_at(likelihood, profile.peak_theta), focus
        self.peak, self.peak_theta, self.anchor = profile.peak, profile.peak_theta, profile.anchor
        self.top = self.likelihood.loglik(self.peak_theta[None])[0]
        used = [likelihood.names[each] for each in focus.uses]
        if solve_for is not None and solve_for not in used:
            raise ValueError(f"solve_for={solve_for!r} is not a parameter of the focus. {suggestion(solve_for, used)}")
        moved = likelihood.names.index(solve_for or used[0])

        # Under linear constraints, the parameters tied to the moving one must move with it.
        span = np.c_[likelihood.basis, likelihood.aliased]
        reach = np.where(norms(span) > 0, norms(span), 1)
        scaled = span / reach[:, None]
        self.direction = np.eye(len(span))[:, [moved]] * reach[moved]
        if span.shape[1] < len(span):
            self.direction = reach[:, None] * (scaled @ np.linalg.pinv(scaled)[:, [moved]])
        self._refuse_infinite_nuisance(profile, moved)

        information = -self.likelihood.derivatives(self.peak_theta[None], self.direction, 2).hessian.item()
        step = abs(focus.gradient(self.peak_theta[None])[0] @ self.direction[:, 0]) / np.sqrt(information)
        self.step = float(step) if profile.is_regular and 0 < step < np.inf else profile.step

    def _refuse_infinite_nuisance(self, profile: Profile, moved: int) -> None:
        flat, basis = profile.mode.flat, profile.likelihood.basis
        infinite = norms(basis @ flat) > INVOLVED * norms(basis)
        if infinite[moved] and infinite.sum() > 1:
            raise ValueError(
                'method="estimated" holds the other parameters at their estimates, but some of those are '
                'infinite along with the focus. Use method="profile".'
            )

    @quiet
    def path(self, t: Array) -> Array:
        theta = np.tile(self.peak_theta, (len(t), 1))
        theta, arrived = project(self.focus, theta, t, self.direction, self.direction)
        theta[~(arrived & in_bounds(self.likelihood, theta))] = np.nan
        theta[t == self.peak] = self.peak_theta
        return theta

    @quiet
    def pooled(self, t: Array) -> Array:
        theta, values = self.path(t), np.full(len(t), -np.inf)
        possible = ~np.isnan(theta).any(axis=1)
        if possible.any():
            values[possible] = self.likelihood.loglik(theta[possible]) - self.top
        return values
