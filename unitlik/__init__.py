"""Each unit's own log-likelihood curve, and how the curves add up to the inference.

Importing unitlik gives every statsmodels result a ``contributions()`` method.
"""

from unitlik import meta
from unitlik.adapters.dispatch import attach
from unitlik.api import contributions
from unitlik.errors import NoIntervalError, SearchError, UnsupportedFitError
from unitlik.focus.response import difference, mean, prediction, slope
from unitlik.focus.survival import median_survival, restricted_mean, survival_at
from unitlik.focus.terms import term
from unitlik.generalised_mixed import GLMMFit, glmm
from unitlik.imputation.fit import ImputedFit, imputed
from unitlik.inference.intervals import Interval
from unitlik.joining.fit import JointFit, joint
from unitlik.own.fit import fit
from unitlik.replication_check import replication
from unitlik.reporting import report
from unitlik.results.contributions import Contributions
from unitlik.results.fit import Fit
from unitlik.results.surface import Surface
from unitlik.standardisation import dose_response, nnt
from unitlik.survival_fit import survival
from unitlik.table_plot import plot_table
from unitlik.trials import CostEffectiveness, cost_effectiveness, icer, incremental_cost, incremental_effect, nmb
from unitlik.whole_model import anova, table

__version__ = "0.1.0"
__all__ = [
    "Contributions",
    "CostEffectiveness",
    "Fit",
    "GLMMFit",
    "ImputedFit",
    "Interval",
    "JointFit",
    "NoIntervalError",
    "SearchError",
    "Surface",
    "UnsupportedFitError",
    "anova",
    "contributions",
    "cost_effectiveness",
    "difference",
    "dose_response",
    "fit",
    "glmm",
    "icer",
    "imputed",
    "incremental_cost",
    "incremental_effect",
    "joint",
    "mean",
    "median_survival",
    "meta",
    "nmb",
    "nnt",
    "plot_table",
    "prediction",
    "replication",
    "report",
    "restricted_mean",
    "slope",
    "survival",
    "survival_at",
    "table",
    "term",
]

attach(contributions)
