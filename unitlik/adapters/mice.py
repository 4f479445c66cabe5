"""The fits inside statsmodels' MICE and MI results."""

import copy
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.imputation.bayes_mi import MIResults
from statsmodels.imputation.mice import MICEResults

from unitlik.adapters.formula import mentioned
from unitlik.numerics.tolerances import NEGLIGIBLE


def fits_of(results: Any) -> Any:
    """Return the fit to each imputed data set, if these are pooled results, and otherwise the argument itself."""
    if isinstance(results, MIResults):
        if not results.results or not hasattr(results.results[0], "model"):
            raise ValueError("These MI results did not keep their fits. Use MI(...).fit(results_cb=lambda fit: fit).")
        return results.results
    if not isinstance(results, MICEResults):
        return results
    fits = results.model.results_list
    if not np.allclose(np.mean([each.params for each in fits], axis=0), results.params, NEGLIGIBLE, 0, equal_nan=True):
        raise ValueError("This MICE model has been fitted again, and keeps only its latest fits. Pass those results.")
    return [_with_own_frame(each._results, results.model.data) for each in fits]


def _with_own_frame(fit: Any, imputer: Any) -> Any:
    """Return a copy of a fit with the data that it saw. MICE overwrites one frame with each imputation.

    It imputes by predictive mean matching, so each imputed value is an observed one, and its own columns of the
    design say which. A value that they do not identify is left missing.
    """
    model, frame = fit.model, imputer.data.copy()
    design = pd.concat([pd.DataFrame(model.data.orig_endog), pd.DataFrame(model.data.orig_exog)], axis=1)
    # A factor's level may be spelled like a column.
    reads = [set(mentioned(str(name).partition("[")[0], frame.columns)) for name in design.columns]
    reads = [each if ":" not in str(name) else set() for each, name in zip(reads, design.columns, strict=True)]
    for name, missing in imputer.ix_miss.items():
        own, observed = design.loc[:, [each == {name} for each in reads]], imputer.ix_obs[name]
        if len(missing) and own.shape[1] and len(own) == len(frame):
            codes = own.groupby([column.to_numpy() for _, column in own.items()]).ngroup().to_numpy()
            values = frame[name].iloc[observed].groupby(codes[observed]).first()
            frame.loc[missing, name] = values.reindex(codes[missing]).to_numpy()
        elif len(missing):
            frame.loc[missing, name] = np.nan
    fit = copy.copy(fit)
    fit.model = copy.copy(model)
    fit.model.data = _shallow_copy(model.data)
    fit.model.data.frame = frame
    return fit


def _shallow_copy(data: Any) -> Any:
    """`copy.copy` would go through statsmodels' pickling, which builds the formula again."""
    twin = object.__new__(type(data))
    vars(twin).update(vars(data))
    return twin
