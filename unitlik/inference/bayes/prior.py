"""Every form of `prior`, reduced to a product of independent factors."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from scipy.sparse import csgraph

from unitlik.errors import suggestion
from unitlik.focus.base import Focus
from unitlik.focus.expression import expression_focus
from unitlik.inference.bayes.factors import JointDensity, Multivariate, OneParameter, PriorFactor, Univariate
from unitlik.inference.solver.geometry import norms
from unitlik.likelihood.base import Likelihood
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.ranges import Range

_VAST = 1e7  # standard errors


class Prior:
    """A prior for all of a likelihood's parameters. Those without a factor are flat, or flat in the log for a scale."""

    @quiet
    def __init__(self, given: Any, likelihood: Likelihood, focus: Focus) -> None:
        self.names, self.factors = likelihood.names, _factors(given, likelihood, focus)
        self.ranges = [Range(*map(float, ends)) for ends in zip(*likelihood.bounds, strict=True)]
        self.flat = np.ones(len(self.names), bool)
        self.doubtful = self.flat.copy()
        """The parameters whose prior is not known to be proper."""
        self.coupled = np.eye(len(self.names), dtype=bool)
        self._inner = likelihood.neutral
        for factor in self.factors:
            if not self.flat[factor.slots].all():
                name = self.names[factor.slots[np.argmin(self.flat[factor.slots])]]
                raise ValueError(f"The parameter {name!r} has two priors. Keep one of them.")
            self.flat[factor.slots], self.doubtful[factor.slots] = False, not factor.is_proper
            self.coupled[np.ix_(factor.slots, factor.slots)] = factor.coupling()
            for slot, support in zip(factor.slots, factor.ranges, strict=True):
                self.ranges[slot] = support
            if isinstance(factor, JointDensity):
                self._inner = factor.inner
        self.is_spread = np.array([each.is_scale for each in likelihood.parameters])
        self.log_flat = self.flat & self.is_spread
        self.is_spread[list(likelihood.structure.variance_parameters)] = True
        # A flat prior is proper on a finite range, unless the range is so vast that it only guards the arithmetic.
        confined = np.diff(self.ranges)[:, 0] < _VAST * norms(likelihood.basis)
        self.doubtful &= ~confined | self.log_flat | ~self.flat

    def block(self, slots: Array) -> Array:
        """Return a mask of these parameters and of all that are not independent of them."""
        labels = csgraph.connected_components(self.coupled, directed=False)[1]
        return np.isin(labels, labels[slots])

    def log_density(self, theta: Array, among: Array, power: float = 1.0) -> Array:
        """Return the log density of a block of parameters, given as a mask. The coefficients' is raised to `power`."""
        total = -np.log(theta[:, self.log_flat & among]).sum(axis=1)
        for factor in self.factors:
            inside = among[factor.slots]
            if inside.any():
                own = factor.log_density(theta if inside.all() else np.where(among, theta, self._inner))
                total += own if self.is_spread[factor.slots].all() else power * own
        return total

    def typical(self, theta: Array) -> tuple[Array, Array]:
        """Return the prior's centre and spread. Where it cannot be drawn from, they are `theta` and NaN."""
        return np.where(np.isnan(self._typical[0]), theta, self._typical[0]), self._typical[1]

    @cached_property
    def _typical(self) -> Array:
        centre, spread = both = np.full((2, len(self.names)), np.nan)
        for factor in self.factors:
            if isinstance(factor, JointDensity):
                centre[factor.slots] = factor.inner[factor.slots]
                continue
            shares = np.repeat(np.linspace(0.01, 0.99, 51)[:, None], len(factor.slots), axis=1)
            low, middle, high = np.quantile(factor.draw(shares, np.random.default_rng(0)), [0.16, 0.5, 0.84], axis=0)
            centre[factor.slots], spread[factor.slots] = middle, (high - low) / 2
        return both

    @quiet
    def draw(self, size: int, rng: np.random.Generator, among: Array, evenly: bool = False) -> Array:
        """Return parameter vectors in which a block is drawn from the prior, by Sobol' points if `evenly`."""
        if (improper := self.flat & self.doubtful & among).any():
            names = ", ".join(np.array(self.names)[improper][:6])
            raise ValueError(f"Parameters cannot be drawn from a flat prior. Give {names} a proper one.")
        theta, shares = np.tile(self._inner, (size, 1)), np.empty((size, len(among)))
        width = int(among.sum())
        shares[:, among] = stats.qmc.Sobol(width, rng=rng).random(size) if evenly else rng.random((size, width))
        for slot in np.flatnonzero(self.flat & among):
            lower, upper = self.ranges[slot]
            theta[:, slot] = lower + (upper - lower) * shares[:, slot]
        for factor in self.factors:
            if among[factor.slots].any():
                theta[:, factor.slots] = factor.draw(shares[:, factor.slots], rng)
        return theta

    def __str__(self) -> str:
        parts = [factor.text for factor in self.factors]
        return "; ".join([*parts[:6], f"and {len(parts) - 6} more"] if len(parts) > 7 else parts) or "flat"

    def notes(self, among: Array) -> tuple[str, ...]:
        """Return the sentence that says which parameters have no prior of their own."""
        parts = []
        for chosen, kind in ((self.flat & ~self.log_flat, "flat"), (self.log_flat, "flat in the log")):
            names = np.array(self.names)[chosen & among]
            if len(names):
                more = f" and {len(names) - 5:,} more" * (len(names) > 6)
                parts.append(f"{kind} for {', '.join(names[:5] if more else names)}{more}")
        return (f"Where no prior was given it is {'; '.join(parts)}.",) if parts else ()


def _factors(given: Any, likelihood: Likelihood, focus: Focus) -> list[PriorFactor]:
    if given is None:
        return []
    if isinstance(given, Mapping | pd.Series):
        return [_named(key, each, likelihood) for key, each in given.items() if each is not None]
    if getattr(given, "dim", 1) > 1:
        return [Multivariate(given, likelihood, list(range(len(likelihood.names))))]
    if hasattr(given, "cdf"):
        return [OneParameter(Univariate(focus.label, given), likelihood, focus.uses[0], focus)]
    if callable(given):
        return [JointDensity(given, likelihood)]
    raise TypeError(
        "prior must map parameter names to scipy.stats distributions, such as "
        f"{{{likelihood.names[0]!r}: scipy.stats.norm(0, 2.5)}}, or be a function that returns their joint "
        f"log-density, not {given!r}."
    )


def _named(key: Any, distribution: Any, likelihood: Likelihood) -> PriorFactor:
    names = likelihood.names
    if isinstance(key, tuple):
        return Multivariate(distribution, likelihood, [_slot(name, names) for name in key])
    if isinstance(key, str) and key not in names:
        try:
            through = expression_focus(key, likelihood)
        except ValueError:
            pass
        else:
            return OneParameter(Univariate(key, distribution), likelihood, through.uses[0], through)
    return OneParameter(Univariate(key, distribution), likelihood, _slot(key, names))


def _slot(name: Any, names: list[str]) -> int:
    if name not in names:
        raise ValueError(f"The prior names {name!r}, which is no parameter of the fit. {suggestion(name, names)}")
    if names.count(name) > 1:
        raise ValueError(f"Several parameters are called {name!r}. Rename the column and fit again.")
    return names.index(name)
