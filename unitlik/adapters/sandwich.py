"""Robust covariances made again by statsmodels itself, so that each type keeps its small-sample corrections."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.base.model import LikelihoodModel, LikelihoodModelResults
from statsmodels.regression.linear_model import OLS, RegressionModel
from statsmodels.stats.sandwich_covariance import weights_bartlett

from unitlik.adapters.rows import ModelRows
from unitlik.likelihood.base import TermDerivatives
from unitlik.likelihood.sandwich import Sandwich
from unitlik.numerics.arrays import Array

_SETTINGS = ("maxlags", "weights_func", "use_correction", "scaling_factor")


class _Scores(LikelihoodModel):
    """All that a sandwich reads from a model: the rows' scores, in coordinates where the information is 1."""

    def __init__(self, scores: Array, counts: Array) -> None:
        super().__init__(counts, scores, hasconst=False)
        self.freq_weights = np.where(counts > 0, counts, 1)

    def score_obs(self, params: Array) -> Array:
        return self.exog.copy()

    def hessian(self, params: Array) -> Array:
        return -np.eye(len(params))


@dataclass(frozen=True, eq=False)
class _StatsmodelsSandwich(Sandwich):
    cov_type: str
    settings: dict[str, Any]
    per_row: dict[str, Array]
    least_squares: bool
    cluster_labels: pd.Index | None
    absorbed: float

    @property
    def clusters(self) -> Array | None:  # type: ignore[override]
        groups = self.per_row.get("groups")
        return groups if groups is not None and groups.ndim == 1 else None

    @property
    def independent(self) -> bool:  # type: ignore[override]
        kind = self.cov_type.lower()
        return kind.startswith("hc") or (kind == "cluster" and self.clusters is not None)

    def degrees_of_freedom(self, n_terms: int) -> float:
        if self.cov_type.lower() == "cluster":
            return min(len(np.unique(each)) for each in self.per_row["groups"].reshape(n_terms, -1).T) - 1.0
        periods = len(np.unique(self.per_row["time"])) if "groupsum" in self.cov_type.lower() else n_terms
        # A lag window w gives n / Σ w² over all lags (Blackman and Tukey 1958).
        weights = self.settings.get("weights_func", weights_bartlett)(self.settings.get("maxlags", 0))
        return periods / (2 * np.sum(np.square(weights)) - 1)

    def take(self, rows: Array) -> Sandwich:
        return replace(self, per_row={name: values[rows] for name, values in self.per_row.items()})

    def covariance(self, terms: TermDerivatives, counts: Array) -> tuple[Array, float | None]:
        if self.clusters is not None and (self.clusters == self.clusters[0]).all():
            raise ValueError("Only one cluster is left, so there is no clustered covariance. Drop fewer units.")
        options = {"cov_type": self.cov_type, "cov_kwds": self.settings | self.per_row}
        if self.least_squares:
            root = np.sqrt(terms.information[:, 0, 0])
            residuals = terms.score[:, 0] / np.where(root > 0, root, 1)
            model = OLS(residuals, terms.design[:, 0] * root[:, None], hasconst=False)
            if self.absorbed:  # HC1 reads it
                model.df_resid -= self.absorbed
            results = model.fit(**options)
        else:
            scores = terms.gradients()
            results = LikelihoodModelResults(_Scores(scores, counts), np.zeros(scores.shape[1]), **options)
        return np.atleast_2d(results.cov_params_default), getattr(results, "df_resid_inference", None)

    def of_scores(self, scores: Array, counts: Array) -> Array:
        # Least squares would first regress the scores' own sum out of them.
        return Sandwich.of_scores(replace(self, least_squares=False), scores, counts)


def sandwich_of(results: Any, rows: ModelRows, absorbed: float) -> Sandwich | None:
    """Return the means to compute a fit's robust covariance again, or None if it has none."""
    cov_type, given = getattr(results, "cov_type", "nonrobust"), getattr(results, "cov_kwds", None) or {}
    if not cov_type.lower().startswith(("hc", "hac", "cluster", "nw-")):
        return None
    settings = {name: given[name] for name in _SETTINGS if given.get(name) is not None}
    per_row, labels = {}, None
    if given.get("time") is not None:
        per_row["time"] = np.array(_in_rows_used(given["time"], rows)).ravel()
    if given.get("groups") is not None:
        groups = _in_rows_used(given["groups"], rows)
        codes, levels = zip(
            *(pd.factorize(each, sort=True, use_na_sentinel=False) for _, each in groups.items()), strict=True
        )
        per_row["groups"] = np.column_stack(codes)
        if len(codes) == 1:
            name = getattr(given["groups"], "name", None)
            name = rows.name_of(groups.iloc[:, 0]) if name is None else name
            per_row["groups"], labels = codes[0], pd.Index(levels[0], name=name, tupleize_cols=False)
    if per_row:
        settings["df_correction"] = given.get("adjust_df", True)
    return _StatsmodelsSandwich(
        cov_type, settings, per_row, isinstance(results.model, RegressionModel), labels, absorbed
    )


def _in_rows_used(values: Any, rows: ModelRows) -> pd.DataFrame:
    """Return the columns of a covariance's argument, which statsmodels matches to the rows by position."""
    table = pd.DataFrame(values if isinstance(values, pd.Series | pd.Categorical) else np.asarray(values))
    if len(table) not in (len(rows.labels), rows.n_original):
        raise ValueError(
            f"cov_kwds has {len(table):,} values, but the fit used {len(rows.labels):,} rows. "
            "Give one for each row, and fit again."
        )
    return table if len(table) == len(rows.labels) else rows.used(table)
