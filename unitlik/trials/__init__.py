"""Cost-effectiveness in a randomised trial."""

from unitlik.trials.fit import CostEffectiveness, cost_effectiveness
from unitlik.trials.foci import icer, incremental_cost, incremental_effect, nmb

__all__ = ["CostEffectiveness", "cost_effectiveness", "icer", "incremental_cost", "incremental_effect", "nmb"]
