"""The ways to remove nuisance parameters, by name."""

from collections.abc import Mapping
from typing import Any

from unitlik.errors import suggestion
from unitlik.inference.bayes.draws import FromDraws
from unitlik.inference.bayes.integrated import Integrated
from unitlik.inference.curve import Curve
from unitlik.inference.estimated import Estimated
from unitlik.inference.modified import Modified
from unitlik.inference.profile import Profile
from unitlik.likelihood.source import Source

# Each method, with the keyword arguments that it takes.
OPTIONS: Mapping[str, tuple[str, ...]] = {
    "estimated": ("solve_for",),
    "profile": (),
    "conditional": (),
    "modified": (),
    "integrated": ("prior", "draws", "prior_draws"),
}


def choose_method(method: str | None, options: Mapping[str, Any]) -> str:
    """Return the method that is meant, and refuse options that it would ignore."""
    if method is None:
        method = "integrated" if options.keys() & OPTIONS["integrated"] else "profile"
    if not isinstance(method, str) or method not in OPTIONS:
        raise ValueError(f"There is no method {method!r}. {suggestion(method, OPTIONS)}")
    for name in options:
        owners = [each for each, taken in OPTIONS.items() if name in taken]
        if not owners:
            raise TypeError(f"contributions() got an unexpected keyword argument {name!r}.")
        if method not in owners:
            raise ValueError(f"{name}= has no effect with method={method!r}. Use method={owners[0]!r}.")
    return method


def make_curve(
    source: Source, profile: Profile, method: str, options: Mapping[str, Any], variance_ratio: float = 1.0
) -> Curve:
    if method == "profile":
        return profile
    if method == "estimated":
        return Estimated(profile, **options)
    prior = options.get("prior")
    if "draws" in options or "prior_draws" in options:
        if source.has_own_variance:
            raise ValueError(
                "Posterior draws take the model's likelihood as it is, but this fit has a robust covariance or a "
                "quasi-likelihood scale. Pass prior= without draws=, or use the fit that the sampler had."
            )
        return FromDraws(profile, **options)
    own = source.own_curve and source.own_curve(profile, method, prior)
    return own or (Modified(profile) if method == "modified" else Integrated(profile, prior, variance_ratio))
