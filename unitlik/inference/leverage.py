"""Each cluster's leverages, from which the bias-reduced sandwich variances are made.

Along a basis in which the whole information is I, a cluster has a score s and an information H, whose eigenvalues
are its leverages. Fitting shrinks s, so its pull on a focus with gradient g is taken to be g'(I - H)⁻ᵃ s, and the
variance is the sum of the squared pulls. With a = 1/2 this is CR2 (Bell and McCaffrey 2002), or HC2 if each row is
a cluster. With a = 1 it is the jackknife, or HC3 (MacKinnon and White 1985).
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unitlik.likelihood.base import Likelihood, TermDerivatives
from unitlik.models.stacked import alike
from unitlik.numerics.arrays import Array

# A cluster with all but this share of the information in some direction leaves no residual there.
_NO_RESIDUAL = 1e-6
_ELEMENTS = 2**17


class ClusterLeverages(NamedTuple):
    """Some clusters, each along the r eigenvectors of its information."""

    axes: Array
    """(m, r, q): the eigenvectors."""
    leverages: Array
    """(m, r)."""
    scores: Array
    """(m, r)."""
    repeats: Array
    """(m,): how many identical clusters each stands for."""

    @property
    def inflation(self) -> Array:
        """1 / (1 - leverage), or 0 along a cluster's own parameter, where it has no residual."""
        return np.where(self.leverages < 1 - _NO_RESIDUAL, 1 / np.maximum(1 - self.leverages, _NO_RESIDUAL), 0)

    @property
    def checked(self) -> Array:
        """The leverages, with 0 for a cluster's own parameter."""
        return self.leverages * (self.inflation > 0)

    def covariance(self, gradients: Array, power: float = 0.5) -> Array:
        """Return their part of the sandwich covariance of foci with these gradients, (G, q)."""
        pulls = np.einsum("mrq,mr->mq", self.axes, self.scores * self.inflation**power) @ gradients.T
        return (pulls.T * self.repeats) @ pulls


def sandwich_df(parts: Sequence[ClusterLeverages], gradients: Array) -> float:
    """Return the degrees of freedom of the CR2 covariance of foci whose gradients, (G, q), are orthonormal.

    They match the total variance of its elements, under the model, to a Wishart's (Pustejovsky and Tipton 2018).
    For one focus that is Satterthwaite's rule. The work grows as the clusters times (G q)².
    """
    # With U for `informed`, the pulls of clusters m and n have the covariance -UₘUₙ', plus `own` if m is n.
    (count, size), total = gradients.shape, 0.0
    products = np.zeros((gradients.size,) * 2)
    for part in parts:
        along = np.tensordot(part.axes, gradients, (2, 1)) * np.sqrt(part.inflation)[..., None]
        weighted = along * part.leverages[..., None]
        informed, own = (np.einsum("mrg,mrq->mgq", weighted, each) for each in (part.axes, along))
        rest = own - 2 * np.einsum("mgq,mhq->mgh", informed, informed)
        total += part.repeats @ (np.einsum("mgh,mgh->m", own, rest) + np.einsum("mgg,mhh->m", own, rest))
        informed = informed.reshape(len(informed), -1)
        products += (informed.T * part.repeats) @ informed
    by_focus = products.reshape(count, size, count, size)
    total += np.sum(by_focus * (by_focus + by_focus.swapaxes(0, 2)))
    return float(np.divide(count * (count + 1), max(total, 0)))


def cluster_codes(likelihood: Likelihood, clusters: Array | None) -> tuple[Array, Array]:
    """Return each term's cluster, and how often each cluster repeats. None makes each observation a cluster."""
    if clusters is None:
        return np.arange(likelihood.n_terms), np.maximum(likelihood.counts, 1)
    codes = np.unique(clusters, return_inverse=True)[1]
    return codes, np.ones(codes.max() + 1)


def whitened_again(terms: Iterable[TermDerivatives]) -> tuple[Array, Array]:
    """Return matrices that take a basis, and moves along it, to one along which the terms' information adds up to I.

    Only there has a cluster's own parameter a leverage of exactly 1.
    """
    total = sum(np.tensordot(each.design, each.information @ each.design, ((0, 1), (0, 1))) for each in terms)
    sizes, axes = np.linalg.eigh(total)
    roots = np.sqrt(sizes.clip(min=_NO_RESIDUAL))
    return axes / roots, axes * roots


def cluster_leverages(
    terms: Callable[[Array], TermDerivatives], size: int, codes: Array, repeats: Array
) -> Iterator[ClusterLeverages]:
    """Yield the clusters in batches. `terms` differentiates some terms along a whitening basis of `size` columns."""
    order, lengths = np.argsort(codes, kind="stable"), np.bincount(codes)
    firsts = np.cumsum(lengths) - lengths
    for similar in alike(lengths):
        n_batches = min(len(similar), 1 + lengths[similar].sum() * size // _ELEMENTS)
        for members in np.array_split(similar, n_batches):
            real = np.arange(lengths[members].max()) < lengths[members, None]
            which, place = np.nonzero(real)
            design, score, information = (_padded(each, real) for each in terms(order[firsts[members][which] + place]))
            # A cluster of few rows moves few directions, and needs only an eigenproblem of that size.
            span, root = np.linalg.qr(design.reshape(len(members), -1, size).swapaxes(1, 2))
            reduced = root.swapaxes(1, 2)
            weighted = (information @ reduced.reshape(*score.shape, -1)).reshape(reduced.shape)
            leverages, vectors = np.linalg.eigh(root @ weighted)
            scores = (score.reshape(len(members), 1, -1) @ reduced @ vectors)[:, 0]
            copies = repeats[members]
            yield ClusterLeverages(
                (span @ vectors).swapaxes(1, 2), leverages / copies[:, None], scores / copies[:, None], copies
            )


def _padded(values: Array, real: Array) -> Array:
    """Lay the terms' values out by cluster and place, with zeros where `real` is false."""
    padded = np.zeros(real.shape + values.shape[1:])
    padded[real] = values
    return padded
