"""One reference distribution for an estimate from several sources, each with its own (Satterthwaite 1946).

A sum of variances v, each on ν degrees of freedom, has (Σ v)² / Σ (v² / ν).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unitlik.inference.reference import ReferenceDistribution
from unitlik.numerics.tolerances import NEGLIGIBLE

# Degrees of freedom above this are infinite.
_INFINITE_DF = 1e14


class Share(NamedTuple):
    weight: float
    """In proportion to the source's part in the likelihood's variance of the focus."""
    reference: ReferenceDistribution


def combined_reference(shares: Sequence[Share]) -> ReferenceDistribution:
    """Add up the variances of the sources, with Satterthwaite's degrees of freedom.

    With one source this is its own reference. With two samples the interval is close to Welch's.
    """
    weights = np.array([share.weight for share in shares]) / sum(share.weight for share in shares)
    fields = ("observations", "residual_df", "df", "ratio", "variance_ratio", "truncation", "floor")
    table = np.array([[getattr(reference, name) for _, reference in shares] for name in fields], float)
    observations, residual_df, df, ratios, variance_ratios, truncations, floors = table
    unbiased = weights * np.divide(observations, residual_df, out=np.ones(len(shares)), where=residual_df < np.inf)
    variances = unbiased * ratios
    # The size of the one normal sample whose profile has the same fourth derivative as the sum of the sources'.
    effective = _reciprocal(np.sum(weights**2 / observations))
    return ReferenceDistribution(
        effective,
        effective / float(unbiased.sum()),
        _reciprocal(np.sum((variances / variances.sum()) ** 2 / df)),
        float(variances.sum() / unbiased.sum()),
        tuple(dict.fromkeys(note for _, reference in shares for note in reference.notes)),
        float(np.average(variance_ratios, weights=unbiased)),
        float(weights**2 @ truncations),
        float(weights @ floors),
        "Satterthwaite" if (weights > NEGLIGIBLE).sum() > 1 else shares[int(weights.argmax())].reference.origin,
        next((reference.refusal for _, reference in shares if reference.refusal), ""),
    )


def _reciprocal(value: float) -> float:
    return float(1 / value) if value > 1 / _INFINITE_DF else np.inf
