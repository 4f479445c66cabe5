"""Where simulated data come from: the fitted model, the prior predictive, or the user's own generator."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from unitlik.checks.analysis import Analysis
from unitlik.checks.quick_fit import SharedDesign
from unitlik.checks.reduced import is_quasi
from unitlik.checks.replicates import Replicates
from unitlik.inference.bayes.bayesian import CurveWithPrior
from unitlik.inference.bayes.prior import Prior
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import HasResponse
from unitlik.likelihood.penalty_unit import data_part, penalised_like
from unitlik.numerics.arrays import Array

# Parameters are drawn from a prior all at once, in a stream that no replicate has.
_PRIOR_STREAM = 2**31
_PRIOR_DRAWS = 4096


@dataclass(frozen=True, eq=False)
class Simulator:
    """Draws the likelihood of one new data set."""

    likelihood: Likelihood
    parameters: Array
    """(K, p): each data set is drawn at one of these, chosen at random."""
    description: str
    design: SharedDesign | None = None
    own: Callable[..., Any] | None = None
    focus_name: str = ""
    """A parameter that a user's fit can be asked about, to get at its likelihood."""

    def __call__(self, rng: np.random.Generator) -> Likelihood:
        theta = self.parameters[rng.integers(len(self.parameters)) if len(self.parameters) > 1 else 0]
        if self.own is None:
            return self.likelihood.simulate(theta, rng)
        given = [pd.Series(theta, self.likelihood.names, copy=True)] if _required_arguments(self.own) == 2 else []
        return penalised_like(self.likelihood, self._likelihood_of(self.own(*given, rng)))

    def _likelihood_of(self, drawn: Any) -> Likelihood:
        old = data_part(self.likelihood)
        # The user's generator may return a fit of any class, or its Contributions, or an array.
        if hasattr(drawn, "contributions"):
            drawn = drawn.contributions(self.focus_name)
        if hasattr(drawn, "_analysis"):
            new: Likelihood = drawn._analysis.source.likelihood
            if new.names != old.names or new.n_terms != old.n_terms:
                raise ValueError(
                    f"simulate= must return a fit like the real one, with the parameters {', '.join(old.names[:8])} "
                    f"and {old.n_terms:,} terms. It has {', '.join(new.names[:8])} and {new.n_terms:,}."
                )
            return new
        if not isinstance(old, HasResponse) or np.shape(drawn) != (old.n_terms,):
            response = f", or {old.n_terms:,} new responses" * isinstance(old, HasResponse)
            raise TypeError(
                f"simulate= must return the model fitted to new data{response}. "
                f"It returned a {type(drawn).__name__} of shape {np.shape(drawn)}."
            )
        return old.with_response(np.array(drawn, float))


def _required_arguments(function: Callable[..., Any]) -> int:
    arguments = inspect.signature(function).parameters.values()
    return sum(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in arguments)


def make_simulator(analysis: Analysis, simulate: Any, replicates: Replicates, use_prior: bool) -> Simulator:
    """Reduce `simulate` to a simulator, or raise a ValueError if the model cannot draw data and none is given."""
    if analysis.source.imputations:
        raise ValueError(
            "calibrate() cannot serve pooled imputations: new data would have to be imputed again. "
            "Ask it of the fit to each imputed data set."
        )
    likelihood, fitted = analysis.source.likelihood, isinstance(simulate, str) and simulate == "fitted"
    if not (simulate is None or fitted or (callable(simulate) and _required_arguments(simulate) <= 2)):
        raise TypeError(f'simulate must be a function of rng, or of params and rng, or "fitted", not {simulate!r}.')
    parameters, description = analysis.profile.peak_theta[None], "the fitted model"
    if use_prior and not fitted and isinstance(analysis.curve, CurveWithPrior):
        parameters, description = _from_prior(analysis, replicates.generator(_PRIOR_STREAM))
    if callable(simulate):
        focus_name = likelihood.names[analysis.focus.uses[0]]
        return Simulator(likelihood, parameters, "your own generator", own=simulate, focus_name=focus_name)
    if is_quasi(analysis.source):
        raise ValueError(
            "A quasi-likelihood fit has no distribution to draw new data from. Pass your own generator as "
            "simulate=, or fit a model with the extra variance in it, such as the negative binomial."
        )
    likelihood.simulate(analysis.profile.peak_theta, replicates.generator(_PRIOR_STREAM))
    mode = analysis.profile.mode
    design = SharedDesign(likelihood, None if mode.flat.size else mode.frame, len(analysis.profile.modes) == 1)
    return Simulator(likelihood, parameters, description, design)


def _from_prior(analysis: Analysis, rng: np.random.Generator) -> tuple[Array, str]:
    curve, likelihood = analysis.curve, analysis.source.likelihood
    assert isinstance(curve, CurveWithPrior)
    with suppress(ValueError):
        return curve.draw_parameters(_PRIOR_DRAWS, rng), "the prior predictive"
    estimates = analysis.profile.peak_theta[None]
    constrained = likelihood.basis.shape[1] + likelihood.aliased.shape[1] < estimates.size
    with suppress(ValueError, TypeError):  # a joint log-density, or a sampler's draws
        prior = Prior(analysis.options.get("prior"), likelihood, analysis.focus)
        if prior.factors and not constrained:
            parameters = np.where(prior.flat, estimates, prior.draw(_PRIOR_DRAWS, rng, ~prior.flat))
            return parameters, "the prior predictive, with the parameters that have no prior at their estimates"
    return estimates, "the fitted model, since the prior cannot be drawn from"
