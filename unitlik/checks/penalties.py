"""`penalty="firth"`: from a source to the penalised one and back, and how much of an answer is the penalty."""

from dataclasses import replace
from typing import Any, NoReturn

from unitlik.checks.reduced import refreshed
from unitlik.errors import UnsupportedFitError
from unitlik.focus.base import LinearFocus
from unitlik.inference.default_reference import profile_reference
from unitlik.inference.profile import Profile
from unitlik.inference.reference import ReferenceDistribution
from unitlik.inference.rubin import pooled_estimates
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.penalty_unit import SeparatelyPenalised, data_part
from unitlik.likelihood.source import Source
from unitlik.models.firth import firth_penalty

_TITLE = ", with Firth's penalty"
ONLY_PROFILE = (
    'Firth\'s penalty is itself a prior and a correction of bias, so it takes only method="profile" or '
    '"estimated", and no prior=. Leave out penalty=, or the other.'
)


def penalised(source: Source, penalty: str | None) -> Source:
    """Return the source with the named penalty. Its terms are still the data's, and its total has the penalty."""
    if penalty is None:
        return source
    if not isinstance(penalty, str) or penalty.lower() != "firth":
        raise ValueError(f'penalty must be "firth" or None, not {penalty!r}. For other shrinkage, use prior=.')
    found = firth_penalty(source.likelihood)
    if found is None:
        raise UnsupportedFitError(
            "Firth's penalty serves binomial regressions with a logit, probit, cloglog, loglog or Cauchy link, Poisson "
            f"regressions with a log link, and Cox's model. This fit ({source.description}) is none. Use prior=."
        )
    new = replace(source, description=source.description + _TITLE, own_curve=_only_profile)
    if source.imputations:
        new = replace(new, imputations=tuple(penalised(each, penalty) for each in source.imputations))
    elif source.has_own_variance:
        if source.robust is not None and source.sandwich is None:
            raise UnsupportedFitError(
                f"The fit's {source.robust} covariance cannot be made again at Firth's estimates. Fit with cov_type=."
            )
        new = replace(new, own_reference=_never_narrower)
    return _at_own_maximum(new, SeparatelyPenalised(found))


def unpenalised(source: Source) -> Source:
    """Undo `penalised`."""
    new = replace(source, description=source.description.replace(_TITLE, ""), own_curve=None)
    if source.imputations:
        new = replace(new, imputations=tuple(map(unpenalised, source.imputations)))
    else:
        new = replace(new, own_reference=None)
    return _at_own_maximum(new, data_part(source.likelihood))


def _at_own_maximum(source: Source, likelihood: Likelihood) -> Source:
    """Give a source another likelihood of the same data, with the estimates and covariance that belong to it."""
    new = replace(source, likelihood=likelihood, converged=True)
    if source.imputations:
        return replace(new, reported=pooled_estimates(source.imputations))
    if not source.has_own_variance:
        return replace(new, reported=None)
    profile = Profile(likelihood, LinearFocus("any estimable direction", likelihood.basis[:, 0]))
    return refreshed(new, source, profile, lambda: 1.0)


def _only_profile(*_: Any) -> NoReturn:
    raise ValueError(ONLY_PROFILE)


def _never_narrower(source: Source, profile: Profile) -> ReferenceDistribution:
    """Let a sandwich or a scale widen the interval, but not narrow it: separated rows leave almost no residuals."""
    rule = profile_reference(replace(source, own_reference=None), profile)
    if rule.variance_ratio >= 1:
        return rule
    note = "The fit's own variance is below the model's, as it is wherever rows are separated, so the model's stands."
    return replace(rule, ratio=max(rule.ratio, 1.0), variance_ratio=1.0, notes=(*rule.notes, note))
