"""`table` and `anova`: every coefficient and every term of a fit."""

from typing import Any, Literal

import pandas as pd

from unitlik.api import source_of
from unitlik.checks.coefficients import coefficient_table
from unitlik.checks.terms import anova_table
from unitlik.inference.reference import ReferenceDistribution, check_rule
from unitlik.numerics.progress import shows_progress
from unitlik.results.arguments import By
from unitlik.results.build import with_units


@shows_progress
def table(
    results: Any,
    exponentiate: bool = False,
    by: By | None = None,
    *,
    alpha: float = 0.05,
    rule: str | None = None,
    method: Literal["profile", "modified"] | None = None,
    penalty: str | None = None,
) -> pd.DataFrame:
    """Return a row for each coefficient, with its likelihood interval and test, as R's ``confint`` does.

    Parameters
    ----------
    results
        A fitted model.
    exponentiate
        Whether to give odds, rate or risk ratios. A dispersion such as ``alpha``, and an ordinal model's cuts,
        stay as they are and have no p-value.
    by, method, penalty
        As for :func:`unitlik.contributions`.
    alpha, rule
        As for :meth:`Contributions.conf_int`.

    Returns
    -------
    DataFrame
        ``estimate``, ``lower``, ``upper`` and the ``pvalue`` of no effect; the ``unit`` whose removal moves the
        estimate most, and that ``shift``; and a ``note`` on any row that is infinite, inestimable or repaired.

    Examples
    --------
    >>> import statsmodels.api as sm, statsmodels.formula.api as smf, unitlik
    >>> fit = smf.ols("murder ~ poverty + urban", sm.datasets.statecrime.load_pandas().data).fit()
    >>> row = unitlik.table(fit).loc["poverty"]
    >>> print(f"{row.lower:.3f} to {row.upper:.3f}", row.unit)
    0.477 to 0.985 District of Columbia
    """
    check_rule(rule)
    ReferenceDistribution().quantile(alpha)
    if method not in (None, "profile", "modified"):
        raise ValueError(f'table() takes method="profile" or "modified", not {method!r}. Use contributions() for that.')
    source, units, by = with_units(source_of(results), by, penalty, method or "profile")
    return coefficient_table(source, units, by, alpha, rule, method, bool(exponentiate))


@shows_progress
def anova(results: Any, *, rule: str | None = None, method: Literal["profile"] | None = None) -> pd.DataFrame:
    """Return a type II likelihood-ratio test of each term, as R's ``car::Anova`` does.

    A term is tested in the model that lacks the interactions that contain it, so the coding does not matter.
    `rule` and `method` are as for :func:`table`.

    Returns
    -------
    DataFrame
        ``statistic``, ``df``, ``df_denom``, ``pvalue`` and ``note``. The statistic is F, or χ² where ``df_denom``
        is infinite, as it always is with ``rule="chi2"``.

    Examples
    --------
    >>> import statsmodels.api as sm, statsmodels.formula.api as smf, unitlik
    >>> fit = smf.ols("invest ~ value + firm", sm.datasets.grunfeld.load_pandas().data).fit()
    >>> unitlik.anova(fit)["df"].to_dict()
    {'firm': 10, 'value': 1}
    """
    check_rule(rule)
    if method not in (None, "profile"):
        raise ValueError(f'anova() takes method="profile", or None for the default, not {method!r}.')
    source, units, _ = with_units(source_of(results), None, None, "profile")
    return anova_table(source, units, rule, repair=method is None)
