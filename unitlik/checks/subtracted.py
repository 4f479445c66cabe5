"""Some terms of a curve, on the path that all the terms found: a likelihood with the focus as its one parameter."""

import numpy as np

from unitlik.focus.base import Focus, LinearFocus
from unitlik.inference.curve import Curve
from unitlik.likelihood.base import Derivatives, Likelihood, Parameter, TermDerivatives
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

    @property
    def focus(self) -> Focus:
        whole = self.curve.focus
        focus = LinearFocus(whole.label, np.array([float(whole.axis.sign)]), axis=whole.axis)
        focus.limits = whole.limits
        return focus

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
