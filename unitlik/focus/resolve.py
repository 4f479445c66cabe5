"""Every form of `focus`, reduced to a `Focus` that the data can estimate."""

from typing import Any

import numpy as np

from unitlik.focus.base import Focus, FocusRequest
from unitlik.focus.expression import expression_focus
from unitlik.focus.function import FunctionFocus
from unitlik.focus.imputations import mean_focus
from unitlik.focus.variances import recognise
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.source import Source
from unitlik.numerics.arrays import quiet
from unitlik.numerics.tolerances import NEGLIGIBLE

_NEARBY = 1e-2  # in standard errors
_ALIASED = 1e-7  # a gradient with a larger relative part along an aliased direction is not estimable
_LEAST_STEP = 1e-5  # of the longest natural step: it stands in for that of a parameter that constraints fix


@quiet
def resolve_focus(request: Any, source: Source) -> Focus:
    """Reduce a name, an expression, a callable, a request or None to an estimable focus."""
    likelihood = source.likelihood
    if request is None:
        request = likelihood.names[0] if source.natural_focus is None else source.natural_focus
    if isinstance(request, Focus):
        focus = request
    elif isinstance(request, FocusRequest):
        each = [request.resolve(one) for one in source.imputations]
        focus = mean_focus(each) if each else request.resolve(source)
    elif isinstance(request, str):
        focus = expression_focus(request, likelihood)
    elif callable(request):
        focus = FunctionFocus(request, likelihood)
    else:
        raise TypeError(
            f"A focus is a parameter's name, an expression in such names, or a callable, not {request!r}. "
            f"The parameters are {', '.join(likelihood.names[:12])}."
        )
    check_estimable(focus, likelihood)
    return recognise(focus, likelihood)


def check_estimable(focus: Focus, likelihood: Likelihood) -> None:
    """Refuse a focus that the data cannot determine, or that cannot vary."""
    if not len(focus.uses):
        raise ValueError(f"The focus {focus.label!r} depends on no parameter. Name one that the fit estimates.")
    if not focus.has_contrast:
        raise ValueError(f"The focus {focus.label!r} is not estimable: the rows lack one side of its comparison.")
    basis, aliased = likelihood.basis, likelihood.aliased
    if not aliased.size and basis.shape[0] == basis.shape[1]:
        return
    # The second point keeps a gradient that is 0 by chance from passing for a constant.
    nearby = likelihood.start + basis @ np.cos(np.arange(basis.shape[1])) * _NEARBY
    gradient = np.nan_to_num(focus.gradient(np.array([likelihood.start, nearby])))
    moved = (np.abs(gradient @ aliased) > _ALIASED * (np.abs(gradient) @ np.abs(aliased))).any(axis=0)
    if moved.any():
        involved = [likelihood.names[each] for each in np.flatnonzero(aliased[:, np.argmax(moved)])]
        cause = (
            f"the columns of {', '.join(involved[:6])}{', ...' * (len(involved) > 6)} are aliased (collinear)"
            if len(involved) > 1
            else f"the column of {involved[0]} is all 0 in the rows used"
        )
        raise ValueError(
            f"The focus {focus.label!r} is not estimable: {cause}. Remove a redundant term and fit again, or "
            "choose a combination of parameters that the data determine."
        )
    steps = np.linalg.norm(basis, axis=1)
    if not (
        np.linalg.norm(gradient @ basis, axis=1)
        > NEGLIGIBLE * (np.abs(gradient) @ np.maximum(steps, _LEAST_STEP * steps.max(initial=0)))
    ).any():
        raise ValueError(
            f"The focus {focus.label!r} is fixed by the fit's constraints, so it has no likelihood curve. "
            "Choose another focus, or fit without that constraint."
        )
