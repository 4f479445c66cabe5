"""One rule for an estimate that draws on several sources, each of which has a rule of its own."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unitlik.inference.reference import ReferenceDistribution


class Share(NamedTuple):
    weight: float
    """In proportion to the source's part in the likelihood's variance of the focus."""
    reference: ReferenceDistribution


def combined_reference(shares: Sequence[Share]) -> ReferenceDistribution:
    """Add up the variances that the sources claim, with Satterthwaite's degrees of freedom.

    With one source this is its own rule. With two samples the interval is close to Welch's.
    """
    weights = np.array([share.weight for share in shares]) / sum(share.weight for share in shares)
    fields = ("observations", "residual_df", "df", "ratio", "variance_ratio", "truncation", "floor")
    table = np.array([[getattr(rule, name) for _, rule in shares] for name in fields], float)
    observations, residual_df, df, ratios, variance_ratios, truncations, floors = table
    unbiased = weights * np.divide(observations, residual_df, out=np.ones(len(shares)), where=residual_df < np.inf)
    claimed = unbiased * ratios
    # This many observations give one free dispersion's profile the same fourth derivative as theirs.
    effective = _reciprocal(np.sum(weights**2 / observations))
    return ReferenceDistribution(
        effective,
        effective / float(unbiased.sum()),
        _reciprocal(np.sum((claimed / claimed.sum()) ** 2 / df)),
        float(claimed.sum() / unbiased.sum()),
        tuple(dict.fromkeys(note for _, rule in shares for note in rule.notes)),
        float(np.average(variance_ratios, weights=unbiased)),
        float(weights**2 @ truncations),
        float(weights @ floors),
        "Satterthwaite" if (weights > 1e-9).sum() > 1 else shares[int(weights.argmax())].reference.origin,
        next((rule.refusal for _, rule in shares if rule.refusal), ""),
    )


def _reciprocal(value: float) -> float:
    return float(1 / value) if value > 1e-14 else np.inf
