"""A fit's formula, whichever engine built it."""

from typing import Any

import numpy as np
import pandas as pd
import patsy

from unitlik.arrays import Array


def formula_spec(model: Any) -> Any:
    """Return the patsy or formulaic description of the right-hand side, or None for a fit from arrays."""
    return getattr(model.data, "model_spec", None) or getattr(model.data, "design_info", None)


def build_design(spec: Any, frame: pd.DataFrame) -> Array:
    """Return the design matrix of some rows, with the transformations and levels that the fit learnt."""
    if isinstance(spec, patsy.DesignInfo):
        return np.asarray(patsy.build_design_matrices([spec], frame, NA_action="raise")[0])
    return np.asarray(spec.get_model_matrix(frame.reset_index(drop=True), na_action="raise"), float)
