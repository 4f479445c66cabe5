"""Each unit's own log-likelihood curve, and how the curves add up to the inference.

Importing unitlik gives every statsmodels result a ``contributions()`` method.
"""

from unitlik import meta
from unitlik.adapters.dispatch import attach
from unitlik.api import contributions
from unitlik.errors import SearchError, UnsupportedFitError
from unitlik.focus.response import difference, prediction, slope
from unitlik.joint_fit import joint
from unitlik.marginal.intervals import Interval
from unitlik.replication_check import replication
from unitlik.reporting import report
from unitlik.results.contributions import Contributions
from unitlik.results.fit import Fit
from unitlik.trials import cost_effectiveness, icer, nmb
from unitlik.user_fit import fit

__version__ = "0.1.0"
__all__ = [
    "Contributions",
    "Fit",
    "Interval",
    "SearchError",
    "UnsupportedFitError",
    "contributions",
    "cost_effectiveness",
    "difference",
    "fit",
    "icer",
    "joint",
    "meta",
    "nmb",
    "prediction",
    "replication",
    "report",
    "slope",
]

attach(contributions)
