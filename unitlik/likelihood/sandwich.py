"""A fit's robust covariance as a recipe, so that it can be made again from fewer rows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from unitlik.likelihood.base import TermDerivatives
from unitlik.numerics.arrays import Array
from unitlik.numerics.tolerances import NEGLIGIBLE


class Sandwich(ABC):
    clusters: Array | None
    """Each term's cluster, as a position in `cluster_labels`, if the recipe has one set of clusters."""
    cluster_labels: pd.Index | None
    """The user's own labels, sorted, and named after their column if it is known. `take` keeps them all."""
    independent: bool
    """Whether it takes its clusters, or else its rows, to be independent. A HAC or two-way covariance does not."""
    last_variances: Any = None
    """Where the clusters' leverages are kept once they are found, so that a table's coefficients share them."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"last_variances": None}  # workers refit, so they have no use for it

    @abstractmethod
    def degrees_of_freedom(self, n_terms: int) -> float:
        """Return those of a covariance that is not `independent`."""

    @abstractmethod
    def take(self, rows: Array) -> "Sandwich":
        """Return the recipe for the terms at these positions."""

    @abstractmethod
    def covariance(self, terms: TermDerivatives, counts: Array) -> tuple[Array, float | None]:
        """Return the covariance along the basis of `terms`, which must whiten their total information.

        The second result is the degrees of freedom, or None where they are the residuals'.
        """

    def of_scores(self, scores: Array, counts: Array) -> Array:
        """Return the covariance of the sum of some scores, (n, q), which need not be those at a maximum."""
        terms = TermDerivatives(scores[:, None], np.ones((len(scores), 1)), np.ones((len(scores), 1, 1)))
        return self.covariance(terms, counts)[0]


@dataclass(frozen=True, eq=False)
class ClusterSandwich(Sandwich):
    """Liang and Zeger's sandwich, or if `bias_reduced` Mancl and DeRouen's (2001), times a `factor`."""

    clusters: Array
    cluster_labels: pd.Index
    bias_reduced: bool = False
    factor: float | None = None
    """None stands for G / (G - 1), with G clusters."""
    independent: bool = True

    def degrees_of_freedom(self, n_terms: int) -> float:
        return len(np.unique(self.clusters)) - 1.0

    def take(self, rows: Array) -> Sandwich:
        return replace(self, clusters=self.clusters[rows])

    def covariance(self, terms: TermDerivatives, counts: Array) -> tuple[Array, float | None]:
        if not (df := self.degrees_of_freedom(len(counts))):
            raise ValueError("Only one cluster is left, so there is no clustered covariance. Drop fewer units.")
        scores = self._by_cluster(terms.gradients())
        if self.bias_reduced:
            # The information of the other clusters. It is singular along a cluster's own parameters.
            others = np.eye(scores.shape[1]) + self._by_cluster(terms.hessians())
            scores = (np.linalg.pinv(others, NEGLIGIBLE, hermitian=True) @ scores[:, :, None])[:, :, 0]
        return (self.factor or 1 + 1 / df) * scores.T @ scores, df

    def _by_cluster(self, values: Array) -> Array:
        totals = np.zeros((len(self.cluster_labels), *values.shape[1:]))
        np.add.at(totals, self.clusters, values)
        return totals
