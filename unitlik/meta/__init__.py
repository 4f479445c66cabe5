"""Meta-analysis by each study's own likelihood, from whatever it reported."""

from unitlik.meta.continuous import summaries
from unitlik.meta.counts import estimates, proportions, two_by_two
from unitlik.meta.results import MetaFit
from unitlik.meta.summaries_fit import SummariesFit

__all__ = ["MetaFit", "SummariesFit", "estimates", "proportions", "summaries", "two_by_two"]
