"""Each unit's own log-likelihood curve, and how the curves add up to the inference.

Importing unitlik gives every statsmodels result a ``contributions()`` method.
"""

from unitlik.adapters.dispatch import attach
from unitlik.api import contributions
from unitlik.errors import SearchError, UnsupportedFitError
from unitlik.marginal.intervals import Interval
from unitlik.results.contributions import Contributions
from unitlik.results.fit import Fit

__version__ = "0.1.0"
__all__ = ["Contributions", "Fit", "Interval", "SearchError", "UnsupportedFitError", "contributions"]

attach(contributions)
