"""The integrated likelihood from a sampler's output: the log posterior of the focus less its log prior.

By Bayes' theorem, log L(ψ) = log p(ψ | y) − log π(ψ) up to a constant (O'Rourke 2011).
"""

import copy
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from unitlik.errors import NoIntervalError, suggestion
from unitlik.inference.adjusted import Adjusted, find_peak
from unitlik.inference.bayes.bayesian import CurveWithPrior
from unitlik.inference.bayes.implied import ImpliedPrior
from unitlik.inference.bayes.log_density import LogDensity, supported
from unitlik.inference.bayes.prior import Prior
from unitlik.inference.bayes.space import Space
from unitlik.inference.intervals import Pieces
from unitlik.inference.profile import Profile
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.ranges import Range
from unitlik.numerics.tolerances import ROUNDING

FEWEST_DRAWS = 200
_AT_END = 1e-6  # a peak within this share of the range from one of its ends is on that end
# Names under which a sampler's vector is taken to hold the coefficients. Another may hold, say, their scales.
_COEFFICIENTS = re.compile(r"(b|beta|β|coeff?|coefficient|param|parameter|theta|slope|effect|fixef)s?", re.IGNORECASE)
_USE_PRIOR = "Take more draws, or pass prior= without draws= to integrate directly."


class FromDraws(Adjusted, CurveWithPrior):
    """A curve that is defined only where both sets of draws reach, and is NaN elsewhere."""

    @quiet
    def __init__(self, profile: Profile, draws: Any = None, prior: Any = None, prior_draws: Any = None) -> None:
        super().__init__(profile)
        posterior, prior_draws, prior = _posterior_and_prior(draws, prior_draws, prior)
        self._line = line = Range(*self.focus.limits)
        self._posterior_t = self._positions(_columns(posterior), "posterior")
        covered = supported(line.free(self._posterior_t))
        self._implied = self._prior_fit = None
        if prior_draws is None:
            known = Prior(prior, self.likelihood, self.focus)
            space = Space.of(known, self.likelihood)
            self._implied, self.prior_description = ImpliedPrior(space, profile), str(known)
            self.notes = tuple(known.notes(self._implied.block))
            self.confidence_refusal, self.holds_prior = self._implied.confidence_refusal, bool(self._implied.refusal)
        else:
            self._prior_columns = _columns(prior_draws)
            self._prior_t = self._positions(self._prior_columns, "prior")
            self.prior_description = f"{len(self._prior_t):,} draws"
            own = supported(line.free(self._prior_t))
            self._prior_fit, covered = LogDensity(line.free(self._prior_t), own), covered.within(own)
        places = line.free(self._posterior_t)
        if ((places > covered.lower) & (places < covered.upper)).mean() < 0.5 or np.isinf(
            self._free_prior(np.array(covered))
        ).any():
            raise ValueError(
                f"Most posterior draws of {self.focus.label} lie where the prior does not reach, so the two cannot "
                f"be compared there. Check that they belong together. {_USE_PRIOR}"
            )
        self._fit = LogDensity(places, covered, self._free_prior)
        self.integration = f"from {len(places):,} posterior draws"
        self.focus = copy.copy(self.focus)
        self.focus.limits = lower, upper = tuple(line.bounded(np.array(covered)))
        peak = find_peak(self._height, Range(lower, upper), [((lower + upper) / 2, (upper - lower) / 4)])
        ends = " to ".join(f"{value:.4g}" for value in self.focus.axis.value([lower, upper]))
        self._extent = f"The draws support {self.focus.label} from {ends}"
        if not lower + _AT_END * (upper - lower) < peak.position < upper - _AT_END * (upper - lower):
            raise ValueError(
                f"{self._extent}, and the likelihood peaks beyond that, in conflict with the prior. {_USE_PRIOR}"
            )
        self._settle(peak)
        self.step = min(self.step, (upper - lower) / 4)
        self.notes += (f"{self._extent}. The curves are not given beyond that.",)

    def _positions(self, columns: Mapping[str, Array], which: str) -> Array:
        names, focus = self.likelihood.names, self.focus
        needed = [names[slot] for slot in focus.uses]
        if all(name in columns for name in needed):
            values = _numbers(columns, needed, which)
            theta = np.tile(self.likelihood.start, (len(values), 1))
            theta[:, focus.uses] = values
            t = focus.position(theta)
        elif focus.label in columns:
            t = focus.axis.position(_numbers(columns, [focus.label], which)[:, 0])
        else:
            name = next(name for name in needed if name not in columns)
            if elements := [each for each in columns if each.endswith(f"[{name}]")]:
                raise ValueError(
                    f"The {which} draws have {' and '.join(elements[:4])}, and it is not clear that one of these is "
                    f"the fit's {name!r}. Keep the variable that holds the coefficients, and rename it 'beta'."
                )
            raise ValueError(
                f"The {which} draws have no {name!r}. Name them as the fit names its parameters. "
                f"{suggestion(name, columns)}"
            )
        if np.isnan(self._line.free(t)).any():
            raise ValueError(
                f"Some {which} draws give values that {focus.label} cannot take. Check that they are on the "
                "scale of the fit's parameters."
            )
        t = t[np.isfinite(self._line.free(t))]
        if len(np.unique(t)) < FEWEST_DRAWS:
            raise ValueError(
                f"There are {len(np.unique(t))} distinct {which} draws of {focus.label}, and a density needs at "
                f"least {FEWEST_DRAWS}. {_USE_PRIOR}"
            )
        return t

    def _free_prior(self, u: Array) -> Array:
        if self._prior_fit is not None:
            return self._prior_fit(u)
        assert self._implied is not None
        return self._implied(self._line.bounded(u)) + self._line.log_jacobian(u)

    def _covered(self, t: Array, values: Array) -> Array:
        return np.where((t >= self.focus.limits[0]) & (t <= self.focus.limits[1]), values, np.nan)

    def _height(self, t: Array) -> Array:
        return self._covered(t, self._fit(self._line.free(t)))

    @quiet
    def log_prior(self, t: Array) -> Array:
        u = self._line.free(t)
        values = self._free_prior(u) - self._line.log_jacobian(u)
        if self._prior_fit is None:
            return values
        return np.where(
            (u >= self._prior_fit.within.lower - ROUNDING) & (u <= self._prior_fit.within.upper + ROUNDING),
            values,
            np.nan,
        )

    @quiet
    def error(self, t: Array) -> Array:
        u, peak = self._line.free(t), float(self._line.free(self.peak))
        own = self._fit.error(u, peak)
        return self._covered(t, own if self._prior_fit is None else np.hypot(own, self._prior_fit.error(u, peak)))

    def posterior_quantile(self, shares: Array) -> Array:
        return np.quantile(self._posterior_t, shares)

    def also_show(self) -> tuple[float, ...]:
        return tuple(np.clip(super().also_show(), *self.focus.limits))

    def prior_sample(self) -> Array | None:
        return self._prior_t if self._implied is None else self._implied.sample()

    def draw_parameters(self, size: int, rng: np.random.Generator) -> Array:
        if self._implied is not None:
            return Space.of(self._implied.prior, self.likelihood).draw(size, rng)
        if missing := [name for name in self.likelihood.names if name not in self._prior_columns]:
            raise ValueError(f"The prior draws lack {', '.join(missing[:6])}, so they cannot generate data. Add them.")
        return rng.choice(_numbers(self._prior_columns, self.likelihood.names, "prior"), size)

    def drop_to_test(self, t: float) -> float:
        if self._implied is not None and self._implied.refusal:
            raise NoIntervalError(self._implied.refusal)
        return super().drop_to_test(t)

    def refusal(self, pieces: Pieces) -> str | None:
        if self._implied is not None and self._implied.refusal:
            return self._implied.refusal
        cut_short = any(end.reason != "crossed" for piece in pieces for end in piece)
        return f"{self._extent}, and this interval reaches beyond that. {_USE_PRIOR}" if cut_short else None


def _posterior_and_prior(draws: Any, prior_draws: Any, prior: Any) -> tuple[Any, Any, Any]:
    """Return the posterior draws, and either the prior's draws or the prior itself."""
    if draws is None:
        raise ValueError("prior_draws= needs the posterior's draws too. Pass them as draws=.")
    within = None
    if isinstance(draws, tuple | list) and len(draws) == 2:
        draws, within = draws
    elif not hasattr(draws, "columns") and hasattr(draws, "keys") and "posterior" in draws:
        draws, within = draws["posterior"], draws["prior"] if "prior" in draws else None  # noqa: SIM401
    if hasattr(prior, "columns") or hasattr(prior, "data_vars"):
        prior_draws, prior = prior, None
    if prior is not None and prior_draws is not None:
        raise ValueError("The prior was given both as prior= and as prior_draws=. Keep one of them.")
    prior_draws = within if prior_draws is None and prior is None else prior_draws
    if prior is None and prior_draws is None:
        raise ValueError(
            'The likelihood is the posterior less the prior, so the prior is needed too. Pass draws={"posterior": ..., '
            '"prior": ...}, or prior= with its distributions, or prior={} if it was flat.'
        )
    return draws, prior_draws, prior


def _columns(table: Any) -> dict[str, Array]:
    """Return a copy of each quantity's draws, chain after chain."""
    if hasattr(table, "data_vars"):
        return _array_columns(table.data_vars)
    if not (hasattr(table, "columns") or isinstance(table, Mapping)):
        raise TypeError(
            "Draws must be a DataFrame with a column for each parameter, or ArviZ data with posterior and prior "
            f"groups, not {type(table).__name__}."
        )
    names = list(table if isinstance(table, Mapping) else table.columns)
    if len(set(names)) < len(names):
        raise ValueError("Several columns of the draws have the same name. Rename all but one.")
    return {str(name): np.array(table[name]).ravel() for name in names}


def _array_columns(variables: Mapping[Any, Any]) -> dict[str, Array]:
    """Split each variable of an xarray Dataset. An element answers to "g[a]" and "g[T.a]", and "beta[x]" to "x"."""
    columns, aliases = {}, {}
    for name, variable in variables.items():
        own = [dim for dim in variable.dims if dim not in ("chain", "draw", "sample")]
        values = np.array(variable.transpose(*own, ...))
        if not own:
            columns[str(name)] = values.ravel()
        for label, each in zip(variable[own[0]].values, values, strict=True) if len(own) == 1 else ():
            columns[f"{name}[{label}]"] = aliases[f"{name}[T.{label}]"] = each.ravel()
            if _COEFFICIENTS.fullmatch(str(name)):
                # A bare label that two variables share is ambiguous.
                aliases[str(label)] = None if str(label) in aliases else each.ravel()
    return {name: each for name, each in aliases.items() if each is not None} | columns


def _numbers(columns: Mapping[str, Array], names: list[str], which: str) -> Array:
    """Return some columns as floats, without the draws in which one is missing."""
    try:
        return pd.DataFrame({name: columns[name] for name in names}).dropna().to_numpy(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The {which} draws of {', '.join(names[:6])} must be equally many numbers.") from error
