"""`glmm`: random effects for binary and count outcomes, by maximum likelihood."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from unitlik.adapters.glmm import ONE_GROUPING, checked_offset, glmm_source, row_values
from unitlik.adapters.own_formula import plain_frame
from unitlik.errors import UnsupportedFitError
from unitlik.inference.solver.modes import modes_of
from unitlik.likelihood.source import DataRows, Source
from unitlik.models.glmm.build import ACCURACY, centred
from unitlik.models.glmm.likelihood import GeneralisedMixed, require_accuracy
from unitlik.models.glmm.means import PopulationAveraged, variance_design
from unitlik.numerics.arrays import ALL, Array, quiet
from unitlik.numerics.progress import shows_progress
from unitlik.results.fit import Fit


class GLMMFit(Fit):
    """A generalised linear mixed model, fitted by :func:`unitlik.glmm`."""

    def __init__(self, source: Source, columns: dict[str, str | None]) -> None:
        super().__init__(source)
        assert isinstance(source.likelihood, GeneralisedMixed)
        self._model, self._columns = source.likelihood, columns
        if self._model.covariances:  # one effect alone can always be integrated
            require_accuracy(self._model.integration_error(self._mode.theta), 10 * ACCURACY)

    @property
    def fe_params(self) -> pd.Series:
        """The coefficients of the formula."""
        return self.params.iloc[self._model.fixed.predictors[0].slots]

    @property
    def _effect_names(self) -> list[str]:
        return [self._model.names[place].rpartition(" Var")[0] for place in self._model.slots.diagonal()]

    @property
    def cov_re(self) -> pd.DataFrame:
        """The covariance matrix of the random effects."""
        return pd.DataFrame(self._mode.theta[self._model.slots], self._effect_names, self._effect_names)

    @property
    def random_effects(self) -> pd.DataFrame:
        """Each group's predicted effects: their most likely values given its rows, as in lme4's ``ranef``."""
        effects = self._model.predicted_effects(self._mode.theta)[0]
        return pd.DataFrame(effects + 0.0, self.source.term_labels, self._effect_names)

    @property
    def random_effects_se(self) -> pd.DataFrame:
        """The standard deviations of the effects given a group's rows. They take ``params`` as known."""
        covariances = self._model.predicted_effects(self._mode.theta)[1]
        return pd.DataFrame(np.sqrt(covariances.diagonal(0, 1, 2)), self.source.term_labels, self._effect_names)

    @quiet
    def predict(
        self,
        data: Any = None,
        effects: Literal["average", "group", "zero"] = "average",
        *,
        groups: Any = None,
        offset: Any = None,
        exposure: Any = None,
    ) -> pd.Series:
        """Return each row's mean: a risk, or an expected count. For an interval, use :func:`unitlik.prediction`.

        Parameters
        ----------
        data
            New rows. The default is those of the fit. A row with a missing value gets NaN.
        effects
            "average" averages over the random effects, as for a new group. "group" uses the predicted effects of the
            row's own group, and the average if the fit did not see that group. "zero" sets them to 0.
        groups, offset, exposure
            Those of the new rows, if the fit's were not named as columns or the new rows lack those columns.
        """
        if effects not in ("average", "group", "zero"):
            raise ValueError(f'effects must be "average", "group" or "zero", not {effects!r}.')
        model, theta, codes = self._model, self._mode.theta, self.source.term_of_row
        given = {"offset": offset, "exposure": exposure} | ({"groups": groups} if effects == "group" else {})
        if data is None:
            if any(each is not None for each in (groups, offset, exposure)):
                raise ValueError("groups=, offset= and exposure= describe new rows. Pass those rows as well.")
            index, random = self.source.rows.labels, model.random
            complete, eta = np.ones(len(index), bool), model.fixed.predictors[0](theta[None], ALL)[0]
        else:
            frame = plain_frame(data)
            index, (complete, eta, random, codes) = frame.index, self._new_rows(frame, given)
        variance = variance_design(random) @ theta[list(model.structure.dispersions)] * (effects != "zero")
        if effects == "group":
            assert codes is not None
            eta = eta + (codes >= 0) * (random * self.random_effects.to_numpy()[codes]).sum(axis=1)
            variance = variance * (codes < 0)
        means = np.full(len(index), np.nan)
        means[complete] = np.exp(PopulationAveraged(model.fixed.density).log_expected([eta, variance], 0).value)
        return pd.Series(means, index)

    def _new_rows(self, frame: pd.DataFrame, given: dict[str, Any]) -> tuple[Array, Array, Array, Array | None]:
        """Return which rows are complete, and for those x'β, the random effects' design and the groups' positions."""
        design, rows, values = self.source.design, DataRows(frame.index, frame), {}
        if design is None:
            raise ValueError("A formula cannot be pickled, so this fit cannot predict new rows. Fit again.")
        for name, value in given.items():
            if value is None and name in self._columns and (value := self._columns[name]) not in frame.columns:
                raise ValueError(f"The fit has {name}=, so the new rows need that too. Pass {name}= to predict().")
            if value is not None:
                values[name] = row_values(rows, value, name)
        columns = [*map(rows.column, design.variables), *values.values()]
        complete = np.logical_and.reduce([np.ones(len(frame), bool), *(each.notna() for each in columns)])
        fixed, random = design.matrices(frame[complete])
        eta = fixed @ self.fe_params.to_numpy()
        eta += sum(checked_offset(name, values[name][complete]) for name in ("offset", "exposure") if name in values)
        assert self.source.term_labels is not None
        codes = self.source.term_labels.get_indexer(values["groups"][complete]) if "groups" in values else None
        return complete, eta, random, codes


@shows_progress
def glmm(
    formula: str,
    data: Any,
    re_formula: str | None = None,
    vc_formula: None = None,
    subset: Any = None,
    *,
    groups: Any,
    family: Any,
    offset: Any = None,
    exposure: Any = None,
    missing: Literal["drop", "raise"] = "drop",
) -> GLMMFit:
    """Fit a regression of a binary or count response with normal random effects, by maximum likelihood.

    The effects are integrated out by adaptive quadrature, until the log-likelihood is good to 1e-6.
    Each group is one unit.

    Parameters
    ----------
    formula
        The response and the fixed effects. A binomial response is 0 or 1, True for an event, or counts written
        as ``"events + non_events ~ ..."``.
    data
        A DataFrame. The fit keeps its own copy.
    re_formula
        The random effects, such as ``"~time"`` for an intercept and a correlated slope. The default is an
        intercept. There may be three in all.
    vc_formula
        Refused: crossed and nested groupings are not supported.
    subset
        The rows to fit: a mask, or labels of the index.
    groups
        A column name, or each row's group.
    family
        ``sm.families.Binomial()`` with a logit, probit, cloglog or loglog link; ``Poisson()``; or
        ``NegativeBinomial()``, whose alpha is estimated.
    offset, exposure
        A column name, or a value for each row. The offset, and the log of the exposure, add to the linear predictor.
    missing
        "drop" leaves out rows with a missing value, and the summary counts them. "raise" refuses them.

    Examples
    --------
    >>> import statsmodels.api as sm, unitlik
    >>> schools = sm.datasets.star98.load_pandas().data.assign(district=range(303))
    >>> fit = unitlik.glmm("NABOVE + NBELOW ~ LOWINC", schools, groups="district", family=sm.families.Binomial())
    >>> fit.params.round(3).to_dict()
    {'Intercept': 1.173, 'LOWINC': -0.035, 'district Var': 0.198}
    """
    if vc_formula is not None:
        raise UnsupportedFitError(f"vc_formula is not taken: {ONE_GROUPING}")
    by_row = {"groups": groups, "offset": offset, "exposure": exposure}
    source = glmm_source(formula, data, re_formula, subset, family, missing, **by_row)
    model = source.likelihood
    assert isinstance(model, GeneralisedMixed)
    modes = modes_of(model)
    source = replace(source, likelihood=centred(model, modes[0].theta, not modes[0].flat.size, len(modes)))
    named = {name: each if isinstance(each, str) else None for name, each in by_row.items() if each is not None}
    return GLMMFit(source, named)
