"""The probability of a recorded interval, ∫ f over y ± width / 2, for a density known only as a function.

Unlike the density, this likelihood is bounded (Lindsey 1999). Quadrature alone would step over a mixture component that
is far narrower than the interval. So intervals are cut at the parameters' own values, where such components usually
sit, and the density is checked to integrate to 1, which shows any that sit elsewhere.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from unitlik.errors import SearchError
from unitlik.numerics.arrays import Array, blocks, quiet
from unitlik.numerics.quadrature import integrate_intervals
from unitlik.numerics.tolerances import HUGE, TINY

AtValues = Callable[[Array, Array, Array], Array]
"""From parameters, positions of rows and a response for each, to a number for each."""
RowLogDensity = Callable[[Array, Array], Array]

_SPIKE_WINDOW = 1e-6  # of its distance from 0: a component 100 times narrower is lost in the rounding of its argument
_CANCELLED = 1e-3  # a difference of distribution functions that is a smaller share of them has lost too many digits
_CDF_ROUNDING = 1e-13  # the relative error of a distribution function
_CDF_MISMATCH = 1e-4  # in a log-probability: more shows that the distribution function is another density's
_MASS_TOLERANCE = 1e-6  # in the density's total mass
_SAME_PARAMETERS = 1e-3  # relative: parameters this close to the last ones checked need no new check of the mass
_CHECKED_ROWS = 3
_WHOLE_LINE_NODES = 25  # the panels of the whole line are long, and each round of splitting calls the user's function
_WAY_OUT = "Pass cdf=, a function like loglik that returns each row's distribution function."


class UnresolvedError(SearchError, ValueError):
    """The probability of an interval could not be found from the density alone."""


def _panels(cuts: Array, holes: Array) -> tuple[Array, Array, Array]:
    """Return the owners and ends of the intervals between each owner's cuts, leaving out the window round each hole."""
    cuts = np.sort(cuts, axis=1)
    lower, upper = cuts[:, :-1], cuts[:, 1:]
    in_hole = (np.abs((lower + upper)[..., None] / 2 - holes[:, None, :]) < _window(holes)[:, None, :]).any(axis=2)
    owner, place = np.nonzero((upper > lower) & ~in_hole)
    return owner, lower[owner, place], upper[owner, place]


def _window(centre: Array) -> Array:
    """Return the half-width of the window round a spike, which quadrature leaves out."""
    return _SPIKE_WINDOW * np.maximum(np.abs(centre), 1 / HUGE)


@dataclass(eq=False)
class Rounded:
    """The rows' log-probabilities of `y ± width / 2`, as a function of parameters. Rows of width 0 keep their value."""

    log_density: AtValues
    cdf: AtValues | None
    y: Array
    width: Array
    alike: Array
    """A number for each row, the same for rows that differ only in their response."""
    _checked: Array = field(default_factory=lambda: np.empty(0), init=False)

    @quiet
    def __call__(self, theta: Array) -> Array:
        values, exact = np.empty(len(self.y)), np.flatnonzero(self.width == 0)
        if len(exact):
            values[exact] = self.log_density(theta, exact, self.y[exact])
        rounded = np.flatnonzero(self.width > 0)
        for rows in (rounded[some] for some in blocks(len(rounded), 1, 2**14)):
            values[rows] = self._integrated(theta, rows) if self.cdf is None else self._differenced(theta, rows)
        if self.cdf is None and len(rounded) and np.isfinite(values).all():
            self._check_mass(theta, rounded)
        return values

    def _ends(self, rows: Array) -> tuple[Array, Array]:
        return self.y[rows] - self.width[rows] / 2, self.y[rows] + self.width[rows] / 2

    def _log_integrand(self, theta: Array, rows: Array) -> RowLogDensity:
        return lambda y, owner: self.log_density(theta, rows[owner], y)

    def _differenced(self, theta: Array, rows: Array) -> Array:
        assert self.cdf is not None
        lower, upper = self._ends(rows)
        below, above = np.split(self.cdf(theta, np.tile(rows, 2), np.r_[lower, upper]), 2)
        values = np.log(above - below)
        # Where the difference has lost its digits, the integral replaces it, provided that the two agree.
        cancelled = np.flatnonzero(above - below <= _CANCELLED * above)
        if len(cancelled):
            by_density = integrate_intervals(
                self._log_integrand(theta, rows[cancelled]),
                np.arange(len(cancelled)),
                lower[cancelled],
                upper[cancelled],
                len(cancelled),
            )
            agrees = np.abs(np.exp(by_density) - (above - below)[cancelled]) <= _CDF_ROUNDING * above[cancelled] + TINY
            values[cancelled[agrees]] = by_density[agrees]
        return values

    def check_cdf(self, theta: Array) -> None:
        """Refuse a distribution function that does not go with the density."""
        rows = np.flatnonzero(self.width > 0)[:200]
        by_density = integrate_intervals(
            self._log_integrand(theta, rows), np.arange(len(rows)), *self._ends(rows), len(rows)
        )
        if len(rows) and not (np.abs(self._differenced(theta, rows) - by_density) < _CDF_MISMATCH).mean() >= 0.5:
            raise ValueError(
                "cdf does not go with loglik: at the start, its differences are not the integrals of exp(loglik). "
                "Return the distribution function itself from cdf, and keep every constant in loglik."
            )

    def _spikes(self, theta: Array, rows: Array, candidates: Array) -> Array:
        """Return the candidates, (rows, k), at which a row's density has a spike too narrow to integrate, else NaN."""
        owner, place = np.nonzero(~np.isnan(candidates))
        spikes = np.full(candidates.shape, np.nan)
        if len(owner):
            around = candidates[owner, place] + np.outer([0, -0.01, 0.01], _window(candidates[owner, place]))
            at, left, right = self._log_integrand(theta, rows)(around.ravel(), np.tile(owner, 3)).reshape(3, -1)
            narrow = (at > np.fmax(left, right) + 0.5) & (around[0] != 0)
            spikes[owner[narrow], place[narrow]] = around[0, narrow]
        return spikes

    def _integrated(self, theta: Array, rows: Array) -> Array:
        lower, upper = (each[:, None] for each in self._ends(rows))
        candidates = np.unique(np.r_[theta, 0.0])
        candidates = np.where(
            (candidates > lower - _window(candidates)) & (candidates < upper + _window(candidates)), candidates, np.nan
        )
        candidates = np.sort(candidates, axis=1)[:, : (~np.isnan(candidates)).sum(axis=1).max()]
        spikes = self._spikes(theta, rows, candidates)
        cuts = np.c_[
            lower, upper, np.c_[candidates, spikes - _window(spikes), spikes + _window(spikes)].clip(lower, upper)
        ]
        values = integrate_intervals(self._log_integrand(theta, rows), *_panels(cuts, spikes), len(rows))
        spiked = np.flatnonzero(~np.isnan(spikes).all(axis=1))
        if len(spiked):
            # A spike has the mass that the rest of the line lacks. It is taken as normal, so its height gives its sd.
            rest, count = self._mass(theta, rows[spiked])
            mass, centre = np.where(count == 1, 1 - rest, np.nan), np.nanmax(spikes[spiked], axis=1)
            spread = (mass * np.exp(-self.log_density(theta, rows[spiked], centre)) / np.sqrt(2 * np.pi)).clip(TINY)
            below, above = (special.ndtr((end[spiked, 0] - centre) / spread) for end in (lower, upper))
            # The rest of the density goes on beneath the spike.
            left, right = centre - _window(centre), centre + _window(centre)
            beneath = np.exp(self.log_density(theta, rows[spiked], right))
            overlap = right.clip(lower[spiked, 0], upper[spiked, 0]) - left.clip(lower[spiked, 0], upper[spiked, 0])
            inside = (mass - beneath * (right - left)).clip(0) * (above - below) + beneath * overlap
            values[spiked] = np.logaddexp(values[spiked], np.log(inside))
        if np.isnan(values).any():
            raise UnresolvedError(
                f"The density is too sharp to integrate over the interval around {self.y[rows][np.isnan(values)][0]:g} "
                f"at the parameters {np.round(theta, 6).tolist()}. {_WAY_OUT}"
            )
        return values

    def _mass(self, theta: Array, rows: Array) -> tuple[Array, Array]:
        """Return some rows' integrals over the whole line but for their spikes, and how many spikes each has."""
        candidates = np.tile(np.unique(np.r_[theta, 0.0]), (len(rows), 1))
        spikes = self._spikes(theta, rows, candidates)
        distances = self.width[rows, None] * 3.0 ** np.arange(36)
        cuts = np.c_[
            self.y[rows, None] + np.c_[-distances, distances],
            candidates,
            spikes - _window(spikes),
            spikes + _window(spikes),
        ]
        mass = np.exp(
            integrate_intervals(self._log_integrand(theta, rows), *_panels(cuts, spikes), len(rows), _WHOLE_LINE_NODES)
        )
        return mass, (~np.isnan(spikes)).sum(axis=1)

    def _check_mass(self, theta: Array, rounded: Array) -> None:
        """Refuse a density whose mass is not all accounted for. A point next to the last one checked passes."""
        if self._checked.size and np.allclose(theta, self._checked, rtol=_SAME_PARAMETERS, atol=0):
            return
        distinct = rounded[np.unique(self.alike[rounded], return_index=True)[1]]
        mass, spikes = self._mass(
            theta, distinct[np.unique(np.linspace(0, len(distinct) - 1, _CHECKED_ROWS).astype(int))]
        )
        wrong = ~((np.abs(mass - 1) < _MASS_TOLERANCE) | ((spikes > 0) & (mass < 1)))
        if wrong.any():
            raise UnresolvedError(
                "resolution= needs a density that integrates to 1, but at the parameters "
                f"{np.round(theta, 6).tolist()} exp(loglik) integrates to {mass[wrong][0]:.7g}. Keep every constant "
                "in loglik, and return -inf outside the response's range. If it does both, it has a component too "
                f"narrow to find. {_WAY_OUT}"
            )
        self._checked = theta.copy()
