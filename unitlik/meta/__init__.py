"""Meta-analysis by each study's own likelihood, from whatever it reported."""

from unitlik.meta.continuous import summaries
from unitlik.meta.counts import proportions, rates, two_by_two
from unitlik.meta.ready_estimates import estimates
from unitlik.meta.results import MetaFit
from unitlik.meta.small_studies import SmallStudyTest
from unitlik.meta.standardised import correlations, standardised_differences
from unitlik.meta.summaries_fit import SummariesFit

__all__ = [
    "MetaFit",
    "SmallStudyTest",
    "SummariesFit",
    "correlations",
    "estimates",
    "proportions",
    "rates",
    "standardised_differences",
    "summaries",
    "two_by_two",
]
