"""`fit`: maximum likelihood for a row log-likelihood that the user writes."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack, overload

import numpy as np
import pandas as pd

from unitlik.inference.solver.black_box_modes import set_up
from unitlik.likelihood.source import Source
from unitlik.models.black_box import BlackBox, RowFunction
from unitlik.models.limits import CertainAsZero
from unitlik.models.regressions.recorded import resolution_note
from unitlik.models.rounding import Rounded
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.progress import shows_progress
from unitlik.own.function import ParameterLayout, UnknownParameterError, UserFunction, check_start, data_rows, own_data
from unitlik.own.rounding import rounded
from unitlik.results.arguments import FocusLike, FocusPair, Options
from unitlik.results.contributions import Contributions
from unitlik.results.fit import Fit
from unitlik.results.surface import Surface
from unitlik.wording import counted

MAX_PARAMETERS = 500
_EQUALLY_HIGH = 1e-6  # the accuracy to which the log-likelihood at a maximum is found


@quiet
@shows_progress
def fit(
    loglik: Callable[..., Any],
    data: Any,
    start: Mapping[str, Any],
    bounds: Mapping[str, Any] | None = None,
    *,
    starts: Iterable[Mapping[str, Any]] = (),
    resolution: Any = None,
    cdf: Callable[..., Any] | None = None,
    simulate: Callable[..., Any] | None = None,
) -> "OwnFit":
    """Maximise your own log-likelihood. It needs no derivatives.

    Parameters
    ----------
    loglik
        ``loglik(params, data)`` returns one log-density for each row. ``params["mu"]`` is a parameter.
        It may return -inf or NaN where the parameters are impossible.
    data
        A DataFrame, a Series, an array or a dict of columns. `loglik` receives a copy of it.
    start
        A first guess for each parameter, by name. An array or a Series makes one name stand for
        many parameters, which results call ``"mu[0]"``, ``"mu[1]"`` and so on.
    bounds
        ``(lower, upper)`` for any of the names, with None or inf for no limit. A maximum may lie on one.
    starts
        More starting values, each a dict of the parameters that differ from `start`.
    resolution
        The width of the interval to which the response was recorded, such as 0.01 for two decimals. Each
        density is replaced by the probability of that interval. If `loglik` reads several columns,
        name the response: ``{"y": 0.01}``. The width may be a column's name or a number for each row.
    cdf
        With `resolution`, ``cdf(params, data)`` returns each row's distribution function at its response.
        Without it the density is integrated, and must integrate to 1.
    simulate
        ``simulate(params, data, rng)`` returns new data with the same rows, for ``calibrate()``.

    Returns
    -------
    Fit
        With ``params``, ``bse``, ``llf``, ``summary()`` and ``contributions()``.

    Examples
    --------
    >>> from scipy import stats
    >>> def loglik(params, x):
    ...     return stats.expon.logpdf(x, scale=params["mean"])
    >>> result = fit(loglik, [0.8, 2.1, 0.3, 4.6, 1.2], start={"mean": 1}, bounds={"mean": (0, None)})
    >>> result.params.round(4).to_dict()
    {'mean': 1.8}
    >>> result.contributions("mean").conf_int()
    (0.837491, 5.01951)
    """
    for name, function in {"loglik": loglik, "cdf": cdf, "simulate": simulate}.items():
        if not callable(function) and (function is not None or name == "loglik"):
            raise TypeError(f"{name} must be a function of params and data, not a {type(function).__name__}.")
    if cdf is not None and resolution is None:
        raise ValueError("cdf= has no effect without resolution=. Give the width of the recording interval as well.")
    layout, data = ParameterLayout(start, bounds), own_data(data)
    if len(layout.start) > MAX_PARAMETERS:
        raise ValueError(
            f"unitlik.fit takes up to {MAX_PARAMETERS} parameters, not {len(layout.start):,}. Maximise or "
            "integrate each group's own parameters inside loglik, or use a statsmodels regression."
        )
    model = _Model(UserFunction(loglik, layout), cdf and UserFunction(cdf, layout, "cdf"), resolution, simulate, data)
    values = model.loglik.checked(layout.start, data)
    rows = data_rows(data, len(values))
    # A density may be 0 or infinite at a rounded value, where the interval still has a probability.
    check_start(values if resolution is None else np.where(np.isinf(values), 0, values), data, rows)
    function = model.on(data, len(values))
    if resolution is not None:
        check_start(function(layout.start), data, rows)
    starts = [starts] if isinstance(starts, Mapping) else list(starts)
    given = np.array([layout.vector(each) for each in starts])
    steps = np.diag(np.where(layout.start == 0, 1, np.abs(layout.start)) / np.sqrt(len(values)))
    draw = None if simulate is None else model.draw
    blank = BlackBox(function, layout.parameters, layout.start, len(values), steps, layout.start, draw=draw)
    likelihood, others, searched = set_up(blank, given)
    notes = [resolution_note(function.width)] if isinstance(function, Rounded) else []
    name = getattr(loglik, "__name__", "")
    description = f"your log-likelihood{f' {name}()' * (name.isidentifier() and name != 'loglik')}"
    notes += _notes(likelihood, others, searched)
    description += f", {counted(len(layout.start), 'parameter')}"
    start, bounds, starts = copy.deepcopy((start, bounds, starts))
    refit = partial(fit, loglik, data, start, bounds, starts=starts, cdf=cdf, simulate=simulate)
    return OwnFit(Source(likelihood, rows, description, notes=tuple(notes)), refit)


class OwnFit(Fit):
    """The fit of a user's own log-likelihood."""

    def __init__(self, source: Source, refit: Callable[..., "OwnFit"]) -> None:
        super().__init__(source)
        self._refit = refit

    @overload
    def contributions(self, focus: FocusLike | None = None, **options: Unpack[Options]) -> Contributions: ...
    @overload
    def contributions(self, focus: FocusPair, **options: Unpack[Options]) -> Surface: ...
    @overload
    def contributions(self, focus: list[Any], **options: Unpack[Options]) -> Contributions | Surface: ...
    def contributions(
        self, focus: FocusLike | FocusPair | list[Any] | None = None, **options: Any
    ) -> Contributions | Surface:
        """Return each unit's curve for a focus. See :func:`unitlik.contributions`."""
        resolution = options.pop("resolution", None)
        if resolution is None:
            return super().contributions(focus, **options)
        return self._refit(resolution=resolution).contributions(focus, **options)

    @property
    def bse(self) -> pd.Series:
        """Standard errors from the observed information: inf for what the data do not determine, NaN on a boundary."""
        return super().bse.mask(self.source.likelihood.aliased.any(axis=1), np.inf)


@dataclass(frozen=True, eq=False)
class _Model:
    loglik: UserFunction
    cdf: UserFunction | None
    resolution: Any
    simulate: Callable[..., Any] | None
    data: Any

    def on(self, data: Any, length: int) -> RowFunction:
        """Return the rows' values on some data, as a function of the parameters."""
        if self.resolution is None:
            return CertainAsZero(_Rows(self.loglik, data, length), self.loglik.layout.start)
        return rounded(self.loglik, self.cdf, data, data_rows(data, length), self.resolution)

    def draw(self, theta: Array, rng: np.random.Generator) -> RowFunction:
        assert self.simulate is not None
        data = self.simulate(self.loglik.layout.named(theta), own_data(self.data), rng)
        length = len(self.loglik(theta, self.data))
        if data is None or len(self.loglik.checked(theta, data := own_data(data))) != length:
            raise ValueError(f"simulate must return new data like the old, with the same {length:,} rows.")
        return self.on(data, length)


@dataclass(frozen=True, eq=False)
class _Rows:
    loglik: UserFunction
    data: Any
    length: int

    def __call__(self, theta: Array) -> Array:
        try:
            values = self.loglik(theta, self.data)
        except UnknownParameterError:
            raise
        except (ArithmeticError, ValueError):  # how math and linear algebra say that parameters are impossible
            return np.full(self.length, -np.inf)
        # A function may return a bare -inf for impossible parameters.
        return values if values.shape == (self.length,) else np.full(self.length, -np.inf)


def _notes(likelihood: BlackBox, others: list[BlackBox], searched: bool) -> list[str]:
    notes = []
    if others:
        top, second = likelihood.loglik(np.array([likelihood.start, others[0].start]))
        gap = "is as high" if top - second < _EQUALLY_HIGH else f"is {top - second:.3g} lower"
        notes.append(f"The likelihood has at least {len(others) + 1} separate maxima. The next best {gap}.")
    if not searched and not len(likelihood.starts()):
        notes.append(
            "At this size the search began only from the starts given. If there may be other maxima, add starts=."
        )
    if likelihood.hints.smooth is False:
        notes.append(
            "The likelihood has kinks, steps or an edge at its maximum, so it was maximised without derivatives. "
            "Standard errors are rough, and the chi-squared rule for intervals may not hold."
        )
    return notes
