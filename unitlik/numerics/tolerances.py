"""The tolerances that many parts share. One that belongs to a single algorithm is named at the top of its module."""

TINY = 1e-300
"""Keeps a divisor, or the argument of a logarithm, from being 0."""
HUGE = 1e100
"""Stands in for infinity where its square must still be finite."""
ROUNDING = 1e-12
"""A relative difference that rounding alone can leave after some sums and products."""
NEGLIGIBLE = 1e-9
"""A share of a length or a singular value below which a direction counts as absent."""
TIE = 1e-7
"""Log-likelihoods that differ by less are equal."""
INVOLVED = 1e-3
"""The share of a parameter's step above which it takes part in a direction, such as one that runs to infinity."""
