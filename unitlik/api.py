"""`contributions`, the function and the method."""

from typing import Any, Unpack, cast, overload

from unitlik.adapters.dispatch import adapt
from unitlik.likelihood.source import Source
from unitlik.models.regressions.recorded import with_resolution
from unitlik.own.fit import OwnFit
from unitlik.results.arguments import By, FocusLike, FocusPair, Grid, Method, Options, PriorLike, Resolution
from unitlik.results.build import build
from unitlik.results.contributions import Contributions
from unitlik.results.fit import Fit
from unitlik.results.surface import Surface


def source_of(results: Any, resolution: Any = None) -> Source:
    """Return what stands behind a statsmodels result or one of unitlik's own fits."""
    source = results.source if isinstance(results, Fit) else adapt(results)
    return source if resolution is None else with_resolution(source, resolution)


@overload
def contributions(results: Any, focus: FocusLike | None = None, **options: Unpack[Options]) -> Contributions: ...
@overload
def contributions(results: Any, focus: FocusPair, **options: Unpack[Options]) -> Surface: ...
@overload
def contributions(results: Any, focus: list[Any], **options: Unpack[Options]) -> Contributions | Surface: ...
def contributions(
    results: Any,
    focus: FocusLike | FocusPair | list[Any] | None = None,
    *,
    by: By | None = None,
    method: Method | None = None,
    prior: PriorLike | None = None,
    grid: Grid | None = None,
    resolution: Resolution | None = None,
    **options: Any,
) -> Contributions | Surface:
    """Split a fit's log-likelihood for one quantity into a curve for each unit.

    After ``import unitlik`` this is also a method of every statsmodels result.

    Parameters
    ----------
    results
        A fitted model.
    focus
        A parameter's name as statsmodels prints it, an expression in such names, or a callable that
        takes the parameters by name; or :func:`prediction`, :func:`slope`, :func:`difference`, :func:`nmb`
        or :func:`icer`. A pair of these gives a :class:`Surface`. The default is the fit's natural focus,
        or else its first coefficient after the intercept.
    by
        A column name, a list of names, or a value for each row. The default is one unit per row, or per cluster
        if the fit's covariance has clusters.
    method
        "profile", "estimated", "conditional", "modified", or "integrated" (the default with a prior). The default
        is the profile, unless too little replication biases it: then it is "conditional" or "modified".
    prior
        A dict from parameters' names to scipy.stats distributions, or a joint log-density. A parameter
        without one is flat, or flat in the log if it is a scale.
    grid
        The values of the focus for ``curves`` and the plot. The default covers the interval.
        For a pair of foci, two lists of values, or how many of each.
    resolution
        For a continuous response, the width of the interval to which it was recorded, such as 0.1 for
        one decimal; or a column name, or a width for each row. The probability of that interval then
        replaces the density. It is on the scale of the response as the model has it.
    penalty
        "firth" adds Firth's penalty to a binomial or Poisson regression, which keeps estimates finite under
        separation. Its curve is one more unit, labelled "penalty".
    solve_for
        With "estimated", the parameter that moves an expression. The default is the first that it names.
    draws
        Posterior and prior draws that you already have: ArviZ data, or ``{"posterior": ..., "prior": ...}``.

    Returns
    -------
    Contributions or Surface

    Examples
    --------
    >>> import statsmodels.api as sm, statsmodels.formula.api as smf
    >>> crime = sm.datasets.statecrime.load_pandas().data
    >>> c = smf.ols("murder ~ poverty + urban", crime).fit().contributions("poverty")
    >>> c.conf_int()
    (0.476816, 0.98521)
    >>> c.units["conflict"].idxmax()
    'District of Columbia'
    """
    if isinstance(results, OwnFit):
        options |= {"by": by, "method": method, "prior": prior, "grid": grid}
        return results.contributions(cast(Any, focus), resolution=resolution, **options)
    source = source_of(results, resolution)
    return build(source, focus, by=by, method=method, prior=prior, grid=grid, **options)
