"""`replication`: how much data stands behind each parameter."""

from typing import Any

import pandas as pd

from unitlik.api import source_of
from unitlik.checks.replication import replication_table
from unitlik.likelihood.units import make_units
from unitlik.results.arguments import By


def replication(results: Any, by: By | None = None) -> pd.DataFrame:
    """Count the observations and units that inform each parameter.

    A parameter that only a few observations inform cannot be estimated well, however large the study.
    Many such parameters make the profile likelihood of the others mislead.

    Parameters
    ----------
    results
        A fitted model.
    by
        The units, as for :func:`unitlik.contributions`. The default is one unit per row, or per group
        where the likelihood has only groups.

    Returns
    -------
    DataFrame
        A row per parameter. ``observations`` and ``units`` count those whose likelihood depends on it.
        ``scope`` is "common", "few units" (under ten, and under a quarter of all), "one unit", or "none"
        for a parameter that is aliased or fixed. ``unit`` names the one unit that it belongs to.

    Examples
    --------
    >>> import pandas as pd, statsmodels.formula.api as smf
    >>> data = pd.DataFrame({"pair": list("aabbcc"), "y": [1.0, 1.4, 3.1, 2.5, 2.0, 2.2]})
    >>> replication(smf.ols("y ~ 0 + pair", data).fit(), by="pair")  # doctest: +NORMALIZE_WHITESPACE
               observations  units     scope  unit
    parameter
    pair[a]               2      1  one unit     a
    pair[b]               2      1  one unit     b
    pair[c]               2      1  one unit     c
    sigma                 6      3    common  None
    """
    source = source_of(results)
    return replication_table(source.likelihood, make_units(source, by))
