"""Cost-effectiveness in a randomised trial."""

from unitlik.focus.trials import icer, incremental_cost, incremental_effect, nmb
from unitlik.trials.fit import cost_effectiveness
from unitlik.trials.results import CostEffectiveness

__all__ = ["CostEffectiveness", "cost_effectiveness", "icer", "incremental_cost", "incremental_effect", "nmb"]
