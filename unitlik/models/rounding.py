"""The probability of a recorded interval, for a density that is known only as a function.

Quadrature alone would step over a component that is far narrower than the interval. So intervals are cut
at the parameters' own values, where such components usually sit, and every density is checked to
integrate to 1, which shows any that sit elsewhere.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.polynomial import chebyshev
from scipy import special

from unitlik.errors import SearchError
from unitlik.numerics.arrays import Array, blocks, quiet
from unitlik.numerics.tolerances import TINY

AtValues = Callable[[Array, Array, Array], Array]
"""From parameters, positions of rows and a response for each, to a number for each."""
LogDensity = Callable[[Array, Array], Array]

_NODES = chebyshev.chebpts2(9)
_TO_COEFFICIENTS = np.linalg.inv(chebyshev.chebvander(_NODES, 8))
_WEIGHTS = np.diff(chebyshev.chebval([-1, 1], chebyshev.chebint(_TO_COEFFICIENTS)))[:, 0] / 2
# The last two coefficients overstate the rule's error by orders of magnitude where the density is smooth.
_TOLERANCE = 1e-9
_MAX_PANELS = 2000
_SPIKE = 1e-8  # of its distance from 0: a component narrower than this is lost in the rounding of its argument
_AUDITED_ROWS = 3
_WAY_OUT = "Pass cdf=, a function like loglik that returns each row's distribution function."


class UnresolvedError(SearchError, ValueError):
    """The probability of an interval could not be found from the density alone."""


def log_integrals(log_density: LogDensity, owner: Array, lower: Array, upper: Array, count: int) -> Array:
    """Return the log of the sum of each owner's integrals, of `log_density(owner, y)`. It is NaN if one fails."""
    total, doubt = np.full((2, count), -np.inf)
    while len(owner):
        y = lower[:, None] + (upper - lower)[:, None] * (_NODES + 1) / 2
        y[:, -1] = upper
        logs = log_density(np.repeat(owner, len(_NODES)), y.ravel()).reshape(y.shape)
        logs = np.where(logs < np.inf, logs, -np.inf)
        top = logs.max(axis=1).clip(-1e300)
        values, size = np.exp(logs - top[:, None]), top + np.log(upper - lower)
        area, error = values @ _WEIGHTS, np.abs(values @ _TO_COEFFICIENTS[-2:].T).sum(axis=1)
        rounding = 1e-15 * (np.abs(y).max(axis=1) / (upper - lower) * np.ptp(values, axis=1) + np.abs(top) * area)
        highest = np.full(count, -np.inf)
        np.maximum.at(highest, owner, size)
        negligible = size < highest[owner] - 60
        done = (
            negligible | (error <= _TOLERANCE * area + rounding) | (size + np.log(error) < total[owner] + np.log(1e-13))
        )
        done |= (np.bincount(owner, minlength=count) > _MAX_PANELS)[owner] | (upper - lower < TINY)
        np.logaddexp.at(total, owner[done], (size + np.log(area))[done])
        np.logaddexp.at(doubt, owner[done], (size + np.log(error))[done])
        owner, lower, upper = _divided(owner[~done], lower[~done], upper[~done])
    # Far enough out for rounding to blur the logarithm itself, only that logarithm's first digits matter.
    return np.where(doubt > total + np.log(1e-6 + 1e-12 * np.abs(total)), np.nan, total)


def _divided(owner: Array, lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """Cut panels in four, or ever finer towards a lower end at 0, where a density like the gamma may be infinite."""
    parts = []
    for chosen, shares in ((lower != 0, np.linspace(0, 1, 5)), (lower == 0, np.r_[0, 1.5 ** np.arange(-60.0, 1)])):
        cuts = lower[chosen, None] + (upper - lower)[chosen, None] * shares
        cuts[:, -1] = upper[chosen]
        parts.append((np.repeat(owner[chosen], len(shares) - 1), cuts[:, :-1].ravel(), cuts[:, 1:].ravel()))
    owner, lower, upper = map(np.concatenate, zip(*parts, strict=True))
    return owner[upper > lower], lower[upper > lower], upper[upper > lower]


def _panels(cuts: Array, holes: Array) -> tuple[Array, Array, Array]:
    """Return the owners and ends of the stretches between each owner's cuts, but for those around a hole."""
    cuts = np.sort(cuts, axis=1)
    lower, upper = cuts[:, :-1], cuts[:, 1:]
    in_hole = (np.abs((lower + upper)[..., None] / 2 - holes[:, None, :]) < _window(holes)[:, None, :]).any(axis=2)
    owner, place = np.nonzero((upper > lower) & ~in_hole)
    return owner, lower[owner, place], upper[owner, place]


def _window(centre: Array) -> Array:
    return 100 * _SPIKE * np.maximum(np.abs(centre), 1e-100)


@dataclass(eq=False)
class Rounded:
    """The rows' log-probabilities of `y ± width / 2`, as a function of parameters. Rows of width 0 keep their value."""

    log_density: AtValues
    cdf: AtValues | None
    y: Array
    width: Array
    alike: Array
    """A number for each row, the same for rows that differ only in their response."""
    _audited: Array = field(default_factory=lambda: np.empty(0), init=False)

    @quiet
    def __call__(self, theta: Array) -> Array:
        values, exact = np.empty(len(self.y)), np.flatnonzero(self.width == 0)
        if len(exact):
            values[exact] = self.log_density(theta, exact, self.y[exact])
        rounded = np.flatnonzero(self.width > 0)
        for rows in (rounded[some] for some in blocks(len(rounded), 1, 2**14)):
            values[rows] = self._integrated(theta, rows) if self.cdf is None else self._differenced(theta, rows)
        if self.cdf is None and len(rounded) and np.isfinite(values).all():
            self._audit(theta, rounded)
        return values

    def _ends(self, rows: Array) -> tuple[Array, Array]:
        return self.y[rows] - self.width[rows] / 2, self.y[rows] + self.width[rows] / 2

    def _of(self, theta: Array, rows: Array) -> LogDensity:
        return lambda owner, y: self.log_density(theta, rows[owner], y)

    def _differenced(self, theta: Array, rows: Array) -> Array:
        assert self.cdf is not None
        lower, upper = self._ends(rows)
        below, above = np.split(self.cdf(theta, np.tile(rows, 2), np.r_[lower, upper]), 2)
        values = np.log(above - below)
        # Where the difference has lost its digits, the density gives them back, if it has missed nothing.
        weak = np.flatnonzero(above - below <= 1e-3 * above)
        if len(weak):
            sharp = log_integrals(
                self._of(theta, rows[weak]), np.arange(len(weak)), lower[weak], upper[weak], len(weak)
            )
            agrees = np.abs(np.exp(sharp) - (above - below)[weak]) <= 1e-13 * above[weak] + TINY
            values[weak[agrees]] = sharp[agrees]
        return values

    def check_cdf(self, theta: Array) -> None:
        """Refuse a distribution function that does not go with the density."""
        rows = np.flatnonzero(self.width > 0)[:200]
        by_density = log_integrals(self._of(theta, rows), np.arange(len(rows)), *self._ends(rows), len(rows))
        if len(rows) and not (np.abs(self._differenced(theta, rows) - by_density) < 1e-4).mean() >= 0.5:
            raise ValueError(
                "cdf does not go with loglik: at the start, its differences are not the integrals of exp(loglik). "
                "Return the distribution function itself from cdf, and keep every constant in loglik."
            )

    def _spikes(self, theta: Array, rows: Array, marks: Array) -> Array:
        """Return the marks, (rows, k), at which a row's density has a spike too narrow to integrate, else NaN."""
        owner, place = np.nonzero(~np.isnan(marks))
        spikes = np.full(marks.shape, np.nan)
        if len(owner):
            around = marks[owner, place] + np.outer([0, -0.01, 0.01], _window(marks[owner, place]))
            at, left, right = self._of(theta, rows)(np.tile(owner, 3), around.ravel()).reshape(3, -1)
            narrow = (at > np.fmax(left, right) + 0.5) & (around[0] != 0)
            spikes[owner[narrow], place[narrow]] = around[0, narrow]
        return spikes

    def _integrated(self, theta: Array, rows: Array) -> Array:
        lower, upper = (each[:, None] for each in self._ends(rows))
        marks = np.unique(np.r_[theta, 0.0])
        marks = np.where((marks > lower - _window(marks)) & (marks < upper + _window(marks)), marks, np.nan)
        marks = np.sort(marks, axis=1)[:, : (~np.isnan(marks)).sum(axis=1).max()]
        spikes = self._spikes(theta, rows, marks)
        cuts = np.c_[lower, upper, np.c_[marks, spikes - _window(spikes), spikes + _window(spikes)].clip(lower, upper)]
        values = log_integrals(self._of(theta, rows), *_panels(cuts, spikes), len(rows))
        spiked = np.flatnonzero(~np.isnan(spikes).all(axis=1))
        if len(spiked):
            # A spike holds what the rest of the line lacks, and its height then tells its width.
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
        marks = np.tile(np.unique(np.r_[theta, 0.0]), (len(rows), 1))
        spikes = self._spikes(theta, rows, marks)
        reach = self.width[rows, None] * 3.0 ** np.arange(36)
        cuts = np.c_[
            self.y[rows, None] + np.c_[-reach, reach], marks, spikes - _window(spikes), spikes + _window(spikes)
        ]
        mass = np.exp(log_integrals(self._of(theta, rows), *_panels(cuts, spikes), len(rows)))
        return mass, (~np.isnan(spikes)).sum(axis=1)

    def _audit(self, theta: Array, rounded: Array) -> None:
        """Refuse a density whose mass is not all accounted for. A point next to the last one checked passes."""
        if self._audited.size and np.allclose(theta, self._audited, rtol=1e-3, atol=0):
            return
        distinct = rounded[np.unique(self.alike[rounded], return_index=True)[1]]
        mass, spikes = self._mass(
            theta, distinct[np.unique(np.linspace(0, len(distinct) - 1, _AUDITED_ROWS).astype(int))]
        )
        wrong = ~((np.abs(mass - 1) < 1e-6) | ((spikes > 0) & (mass < 1)))
        if wrong.any():
            raise UnresolvedError(
                "resolution= needs a density that integrates to 1, but at the parameters "
                f"{np.round(theta, 6).tolist()} exp(loglik) integrates to {mass[wrong][0]:.7g}. Keep every constant "
                "in loglik, and return -inf outside the response's range. If it does both, it has a component too "
                f"narrow to find. {_WAY_OUT}"
            )
        self._audited = theta.copy()
