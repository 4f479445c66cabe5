"""GEE with an independence structure, whose equations are a GLM's score (Liang and Zeger 1986)."""

from typing import Any

import numpy as np
import pandas as pd
from statsmodels.genmod.cov_struct import Independence

from unitlik.adapters.common import total_offset, weights_of
from unitlik.adapters.formula import mentioned
from unitlik.adapters.linear import convert_family, regression_source
from unitlik.adapters.refusals import mixed_model_call
from unitlik.adapters.rows import ModelRows
from unitlik.errors import UnsupportedFitError
from unitlik.likelihood.sandwich import ClusterSandwich
from unitlik.likelihood.source import Source
from unitlik.models.regressions.dispersed import DispersedFamily, PowerVariance
from unitlik.numerics.arrays import Array, quiet


@quiet
def gee_source(results: Any) -> Source:
    model = results.model
    _check_servable(model)
    # statsmodels returns a scale that the user fixed as a 0-d array, and one that it estimated as a scalar.
    fixed, scale = isinstance(results.scale, np.ndarray), float(results.scale)
    family = convert_family(model.family, scale if fixed else None, scale)
    arrays = {"offset": total_offset(model), "precision": None if model.weights is None else weights_of(model.weights)}
    rows, kind, factor = (
        ModelRows(model, missing=_missing_rows(model)),
        results.cov_type.lower(),
        float(model.scaling_factor),
    )
    fields: dict[str, Any] = {"robust": None, "sandwich": None, "notes": []}
    if kind == "naive":
        fields["robust"] = None if factor == 1 else "scaled naive"
        fields["notes"].append('With cov_type="naive", the rows of a cluster are taken to be independent.')
    else:
        clusters, labels = _clusters(model, rows)
        fields["robust"] = "clustered" if kind == "robust" else "bias-reduced clustered"
        fields["sandwich"] = ClusterSandwich(clusters, labels, kind == "bias_reduced", factor)
    if isinstance(family, DispersedFamily):
        fields["scale_is_estimated"] = type(family) is PowerVariance and not fixed
    else:
        fields |= {"quasi_scale": scale, "scale_is_estimated": not fixed and scale != 1}
    names = type(model.family).__name__, type(model.family.link).__name__.lower()
    title = "GEE with independence, {} family, {} link".format(*names)
    return regression_source(results, family, title, arrays, rows=rows, absorbed=0.0, **fields)


def _check_servable(model: Any) -> None:
    if type(model.cov_struct) is not Independence:
        groups = ModelRows(model, missing=_missing_rows(model)).name_of(pd.Series(model.groups))
        raise UnsupportedFitError(
            f"GEE with the {type(model.cov_struct).__name__} structure solves estimating equations, and has no "
            "likelihood. Fit with cov_struct=Independence(), whose robust covariance allows for any correlation "
            f"within clusters, or use {mixed_model_call(model, groups)}."
        )
    if model.constraint is not None:
        raise UnsupportedFitError('This GEE fit has a constraint. Use GLM.fit_constrained with cov_type="cluster".')


def _missing_rows(model: Any) -> Array | None:
    """Return the positions of the rows that a formula left out, which GEE forgets."""
    frame = getattr(model.data, "frame", None)
    if not isinstance(frame, pd.DataFrame):
        return None
    if frame.index.is_unique:
        return np.flatnonzero(~frame.index.isin(model.data.row_labels))
    return np.flatnonzero(frame[mentioned(str(model.formula), frame.columns)].isna().any(axis=1))


def _clusters(model: Any, rows: ModelRows) -> tuple[Array, pd.Index]:
    """Read the clusters from the model's own lists, since its `groups` may be the user's array."""
    clusters = np.empty(len(model.endog), int)
    for number, label in enumerate(model.group_labels):
        clusters[model.group_indices[label]] = number
    labels = pd.Index(model.group_labels.tolist(), tupleize_cols=False)
    return clusters, labels.rename(rows.name_of(pd.Series(labels[clusters])))
