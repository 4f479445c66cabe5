"""A likelihood averaged over normal random effects, by adaptive quadrature about their mode (Liu and Pierce 1994)."""

from collections.abc import Callable

import numpy as np

from unitlik.models.regressions.density import LOG_ROOT_2PI
from unitlik.numerics.arrays import Array
from unitlik.numerics.batched_newton import Jet
from unitlik.numerics.quadrature import integrate


def standardised(jet: Jet, z: Array, root: Array) -> Jet:
    """Add the log density of z, (d, E), to a jet whose first coordinates are the effects `root` z, (d, d, E).

    The result is a jet in z and the other coordinates. It reuses the arrays of the one given.
    """
    (value, gradient, hessian), size = jet, len(z)
    gradient[:size] = (root * gradient[:size, None]).sum(axis=0) - z
    hessian[:size] = (root[:, :, None] * hessian[:size, None]).sum(axis=0)
    hessian[:, :size] = (hessian[:, :size, None] * root).sum(axis=1)
    hessian[:size, :size] -= np.eye(size)[..., None]
    return Jet(value - (z * z).sum(axis=0) / 2, gradient, hessian)


def average_over_effect(
    conditional: Callable[[Array, Array], Jet],
    mean: Array,
    tau: Array,
    centre: Array,
    width: Array,
    breaks: Array | None = None,
) -> Jet:
    """Return the jet in (mean, tau, *others) of log ∫ exp ℓ(mean + tau z) φ(z) dz.

    `conditional(effect, which)` gives the jets of ℓ in (effect, *others), at effects (P, K) of the problems `which`.
    `centre` and `width` are roughly those of the integrand in z. `breaks` are the effects at which ℓ is not smooth.
    """

    def integrand(z: Array, which: Array) -> Jet:
        jet = conditional(mean[which, None] + tau[which, None] * z, which)
        return jet._replace(value=jet.value - z**2 / 2)

    found = integrate(integrand, centre, width, None if breaks is None else (breaks - mean[:, None]) / tau[:, None])
    z, (_, gradient, hessian) = found.nodes, found.jets
    # The mean and tau can be differentiated through the likelihood or through the normal density. The
    # first cancels badly where the study is the sharper of the two, and misses corners. The second
    # cancels badly where tau is small.
    sharp = (width < 0.7) | found.refined
    chosen = sharp[found.owner]
    coordinates = np.r_[0, np.arange(len(gradient))]
    score, curvature = gradient[coordinates], hessian[coordinates[:, None], coordinates]
    score[1] *= z
    curvature[1] *= z
    curvature[:, 1] *= z
    if chosen.any():
        u, inverse = z[chosen], 1 / tau[found.owner[chosen], None]
        score[0, chosen], score[1, chosen] = u * inverse, (u**2 - 1) * inverse
        curvature[:2, :, chosen] = curvature[:, :2, chosen] = 0
        curvature[0, 0, chosen], curvature[1, 1, chosen] = -(inverse**2), (1 - 3 * u**2) * inverse**2
        curvature[0, 1, chosen] = curvature[1, 0, chosen] = -2 * u * inverse**2
    expected = found.mean(score)
    score -= expected[:, found.owner, None]
    return Jet(found.log - LOG_ROOT_2PI, expected, found.mean(curvature + score * score[:, None]))
