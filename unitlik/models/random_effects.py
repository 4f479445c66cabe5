"""A likelihood averaged over normal random effects: log ∫ exp ℓ(Rz) φ(z) dz, where RR' is their covariance.

The integral is by adaptive quadrature about the mode in z (Liu and Pierce 1994). Its gradient is the expected score
given the data, and its Hessian the expected curvature plus the variance of the score (Louis 1982). Meta-analyses and
generalised linear mixed models differ only in their ℓ, and in how they name the parameters.
"""

from collections.abc import Callable, Iterator

import numpy as np

from unitlik.likelihood.base import Likelihood
from unitlik.models.regressions.density import LOG_ROOT_2PI
from unitlik.numerics.arrays import Array
from unitlik.numerics.jet import Jet
from unitlik.numerics.quadrature import Integrals, integrate, integrate_concave, integrate_nearly_normal
from unitlik.numerics.tolerances import TINY

_ZERO_EIGENVALUE = 1e-13
"""Rounding may take an eigenvalue of a singular correlation matrix this far below 0."""


def has_valid_variances(likelihood: Likelihood, theta: Array) -> Array:
    """Return which parameter vectors are within their bounds, with every covariance matrix positive semi-definite."""
    valid = np.asarray((np.isfinite(theta) & (theta >= likelihood.bounds[0])).all(axis=1))
    for slots in likelihood.covariances:
        matrices = np.where(valid[:, None, None], theta[:, slots], 0)
        spreads = np.sqrt(np.diagonal(matrices, axis1=1, axis2=2)).clip(np.sqrt(TINY))
        correlations = (matrices / spreads[:, :, None] / spreads[:, None, :]).clip(-2, 2)
        valid &= np.linalg.eigvalsh(correlations)[:, 0] > -_ZERO_EIGENVALUE
    return valid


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


def integrate_effects(
    conditional: Callable[[Array, Array], Jet],
    root: Array,
    centre: Array,
    axes: Array,
    tolerance: Array | None = None,
    breaks: Array | None = None,
    nodes: int | None = None,
) -> Iterator[tuple[Array, Integrals]]:
    """Yield some of the problems and their integrals, whose nodes, (d, panels, K), are values of z.

    `conditional(effects, which)` gives ℓ at effects (d, P, K). `centre` and `axes` are roughly the mode in z and a
    root of the covariance there. A `tolerance` declares that ℓ is smooth and concave. Any other ℓ must have one
    effect, and may have `breaks` in z. A caller that knows how many Gauss-Hermite `nodes` suffice can spare the check.
    """

    def integrand(z: Array, which: Array) -> Jet:
        jet = conditional((root[..., which, None] * z).sum(axis=1), which)
        return jet._replace(value=jet.value - (z * z).sum(axis=0) / 2 - len(z) * LOG_ROOT_2PI)

    every = np.arange(centre.shape[1])
    if nodes is not None:
        yield every, integrate_nearly_normal(integrand, centre, axes, (nodes,) * len(centre), every)
    elif tolerance is not None:
        yield from integrate_concave(integrand, centre, axes, tolerance)
    else:
        found = integrate(lambda z, which: integrand(z[None], which), centre[0], axes[0, 0], breaks)
        yield every, found._replace(nodes=found.nodes[None])


def marginal_jet(found: Integrals, score: Array, curvature: Array) -> Jet:
    """Return the jets of the log integrals, by Louis's identity.

    `score`, (q, panels, K), is the log integrand's. `curvature`, (q, q, panels), is weighted and summed over the nodes.
    """
    expected = found.mean(score)
    centred = (score - expected[:, found.owner, None]).transpose(1, 0, 2)
    spread = (centred * found.weights[:, None]) @ centred.swapaxes(1, 2)
    return Jet(found.log, expected, found.total(curvature + spread.transpose(1, 2, 0)))


def covariance_derivatives(found: Integrals, changes: Array) -> tuple[Array, Array]:
    """Return the score and curvature, as `marginal_jet` takes them, of the normal density of the effects.

    `changes`, (panels, q, d, d), are moves dG of the covariance, standardised to A = R⁻¹ dG R⁻ᵀ. The score is then
    (z'Az - tr A) / 2, and the curvature along A and B is tr(AB) / 2 - z'ABz.
    """
    z, (panels, count, size, _) = found.nodes, changes.shape
    identity = np.eye(size)[..., None, None]
    squares, flat = z * z[:, None], changes.reshape(panels, count, -1)
    score = flat @ (squares - identity).reshape(size * size, panels, -1).swapaxes(0, 1) / 2
    moments = np.einsum("ijpk,pk->pij", identity / 2 - squares, found.weights)
    curvature = (changes @ moments[:, None]).reshape(flat.shape) @ flat.swapaxes(1, 2)
    return score.swapaxes(0, 1), curvature.transpose(1, 2, 0)


def average_over_effect(
    conditional: Callable[[Array, Array], Jet],
    mean: Array,
    tau: Array,
    centre: Array,
    width: Array,
    breaks: Array | None = None,
    nodes: int | None = None,
) -> Jet:
    """Return the jet in (mean, tau, *others) of log ∫ exp ℓ(mean + tau z) φ(z) dz.

    `conditional(effect, which)` gives the jets of ℓ in (effect, *others), at effects (P, K) of the problems `which`.
    `centre` and `width` are roughly those of the integrand in z. `breaks` are the effects at which ℓ is not smooth.
    """
    ((_, found),) = integrate_effects(
        lambda effects, which: conditional(mean[which, None] + effects[0], which),
        tau[None, None],
        centre[None],
        width[None, None],
        breaks=None if breaks is None else (breaks - mean[:, None]) / tau[:, None],
        nodes=nodes,
    )
    z, (_, gradient, hessian) = found.nodes[0], found.jets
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
    return marginal_jet(found, score, np.einsum("ijpk,pk->ijp", curvature, found.weights))
