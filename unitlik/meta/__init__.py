"""Meta-analysis by each study's own likelihood, from whatever it reported."""

from unitlik.meta.counts import estimates, proportions, two_by_two
from unitlik.meta.results import MetaFit

__all__ = ["MetaFit", "estimates", "proportions", "two_by_two"]
