"""What a Cox model predicts: hazards relative to one another, and nothing on an absolute scale."""

from collections.abc import Sequence

from unitlik.models.regressions.density import Columns, Density
from unitlik.numerics.arrays import Array
from unitlik.numerics.links import Log


class RelativeHazard(Density):
    link, mean_name, mean_label = Log(), "hazard", "hazard"

    def log_density(self, data: Columns, predictors: Sequence[Array]) -> Array:
        raise NotImplementedError("A row has no density without the risk sets.")
