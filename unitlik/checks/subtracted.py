"""Some terms of a curve, on the path that all the terms found: a likelihood with the focus as its one parameter."""

import numpy as np

from unitlik.focus.base import Focus, LinearFocus
from unitlik.inference.curve import Curve
from unitlik.inference.penalty_curve import WithPenaltyTerm
from unitlik.likelihood.base import Derivatives, Likelihood, Parameter, TermDerivatives
from unitlik.likelihood.penalty_unit import SeparatelyPenalised, has_separate_penalty
from unitlik.likelihood.wrappers import Penalty
from unitlik.numerics.arrays import ALL, Array, Rows
from unitlik.numerics.differences import stencil_weights

# In standard errors. The path is solved only so finely, and shorter differences would show it.
_STEP = 0.01
_OFFSETS = np.arange(-2, 3)
_SLOPE, _CURVATURE = stencil_weights(_OFFSETS)[1:3]


class OnPath(Likelihood):
    """The parameter is the position on the focus's axis."""

    def __init__(self, curve: Curve, kept: Array) -> None:
        self.curve, self.kept, self.n_terms = curve, kept, len(kept)
        self.parameters = (Parameter(curve.focus.label, *curve.focus.limits),)
        self.start, self.basis = np.array([curve.anchor]), np.array([[curve.step]])
        self.counts = curve.likelihood.counts[kept]

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        return self.curve.terms(theta[:, 0])(self.kept[rows])

    def _stencil(self, t: float) -> tuple[Array, Array, Array]:
        """Return positions around t, and the weights that give the slope and the curvature at t from them."""
        lower, upper = self.curve.focus.limits
        step = _STEP * self.curve.step
        centre = np.clip(t, lower + 2 * step, upper - 2 * step)
        return (
            (centre + step * _OFFSETS)[:, None],
            _SLOPE / step + (t - centre) * _CURVATURE / step**2,
            _CURVATURE / step**2,
        )

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        slopes, curvatures = np.empty((2, len(theta)))
        for row, (around, slope, curvature) in enumerate(map(self._stencil, theta[:, 0])):
            slopes[row], curvatures[row] = np.array([slope, curvature]) @ self.loglik(around)
        return Derivatives(self.loglik(theta), slopes[:, None] * basis, curvatures[:, None, None] * (basis.T @ basis))

    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> TermDerivatives:
        around, slope, curvature = self._stencil(theta[0])
        values = self.terms(around, rows)
        design = np.broadcast_to(basis, (values.shape[1], *basis.shape))
        return TermDerivatives(design, (slope @ values)[:, None], -(curvature @ values)[:, None, None])

    def starts(self) -> Array:
        return np.array(self.curve.other_peaks).reshape(-1, 1)


class _PenaltyOnPath(Penalty):
    """A curve's separate penalty, which stays as it is whichever terms are subtracted."""

    def __init__(self, likelihood: Likelihood, curve: Curve) -> None:
        super().__init__(likelihood)
        self.curve, self._alone = curve, OnPath(WithPenaltyTerm(curve), np.array([curve.likelihood.n_terms]))

    def value(self, theta: Array) -> Array:
        return self._alone.loglik(theta)

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        return self._alone.derivatives(theta, basis, order)

    def on(self, likelihood: Likelihood, rows: Rows = ALL) -> Penalty:
        return _PenaltyOnPath(likelihood, self.curve)


def on_path(curve: Curve, kept: Array) -> Likelihood:
    """Return the kept terms on the curve's path, with any separate penalty."""
    terms = OnPath(curve, kept)
    return SeparatelyPenalised(_PenaltyOnPath(terms, curve)) if has_separate_penalty(curve.likelihood) else terms


def path_focus(whole: Focus) -> Focus:
    """Return the focus as a function of the one parameter of `on_path`."""
    focus = LinearFocus(whole.label, np.array([float(whole.axis.sign)]), axis=whole.axis)
    focus.limits = whole.limits
    return focus
