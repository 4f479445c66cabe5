"""How far out each unit is, and the chance that the model would put some unit that far out.

A row's distance is its residual from the fit without it, weighted by leverage as in Cook's (1977) distance, but less
where it cannot move the focus. A group's is its standardised pull: the score test that it has its own focus.
The units are nearly independent, so their tail probabilities combine as in Šidák (1967). Those are the model's own
where it declares them, and otherwise come from one batch of simulated responses, with no refit.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from unitlik.checks.quick_fit import DOUBTFUL, Estimate
from unitlik.checks.replicates import monte_carlo_pvalue
from unitlik.checks.tolerances import NO_INFORMATION
from unitlik.focus.base import Focus
from unitlik.inference.solver.geometry import norms
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import (
    HasDesign,
    HasRowTails,
    HasScoreDraws,
    HasTermScores,
    LeftOut,
    LinearModel,
    has,
    paired,
    stand_in_for,
    term_scores_of,
    traits_of,
)
from unitlik.likelihood.units import Units
from unitlik.numerics.arrays import ALL, Array, blocks, membership, quiet, sorted_by
from unitlik.numerics.tolerances import TINY

# A row's squared weight is its leverage odds, times 0.4 if it cannot move the focus, plus 0.05 of the mean leverage.
# Neither is 0, so a gross outlier is found even where it leaves the estimate alone.
_OFF_FOCUS_PART, _EQUAL_PART = 0.4, 0.05
_MOST_LEVERAGE = 1 - 1e-6
# The numbers of simulated data sets, each of which has a p-value of exactly 0.05, and the observations in them all.
_SIMULATIONS, _SIMULATED_ROWS = (1999, 999, 399, 199, 99, 39), 50_000
_FIRST_SIMULATIONS = 399
# A p-value within so many of its standard errors of 0.05 is simulated again with so many times the observations,
# unless this share of the distance would still be beyond every simulated one.
_BORDERLINE, _CLOSER_LOOK, _FAR_BEYOND = 2.5, 10, 0.8
_COPIES_FOR_INFORMATION, _ROWS_FOR_INFORMATION = 50, 10_000
# With this many observations, or events, in the average group and rows in the smallest, pulls are normal.
_LARGE_GROUP = 100
# With more terms than this, a model may draw its scores as if the rest were known, and a slight leverage is none.
_MANY_TERMS, _SLIGHT_LEVERAGE = 5_000, 1e-3
_ELEMENTS = 2**16


class Outlyingness(NamedTuple):
    distances: Array
    chance: Callable[[float], float] | None = None
    """Gives the chance that some unit is at a distance or further. None if the model does not say."""
    least_chance: float = 0.0
    """The smallest that a simulation can give."""
    scales: Array | None = None
    """What turns the pulls into distances, where that was found by simulation."""
    rows: LeftOut | None = None


class Pulls(NamedTuple):
    """The units' scores along `direction`, in which the profile moves by one standard error."""

    direction: Array
    scores: Array
    information: Array
    absorbed: Array
    """The part of each score's variance that fitting the parameters removes."""

    def leverage(self, variances: Array) -> Array:
        whole = np.maximum(np.maximum(variances, np.abs(self.information)), TINY)
        return np.minimum(self.absorbed / whole, 1)


@quiet
def outlyingness(likelihood: Likelihood, focus: Focus, units: Units, fit: Estimate, simulate: bool) -> Outlyingness:
    """Return the units' distances. Unless asked to `simulate`, only a closed form gives their chance."""
    if (rows := _rows(likelihood, focus, units, fit)) is not None:
        return rows
    pulls = _pulls(likelihood, focus, units, fit)
    if simulate and not _is_normal(likelihood, focus, units):
        try:
            return _simulated(stand_in_for(likelihood), focus, units, fit, pulls)
        except ValueError:  # the model cannot draw data
            pass
    distances = _distances(likelihood, focus, units, fit, pulls)
    if not _is_normal(likelihood, focus, units):
        return Outlyingness(distances)
    # The pulls sum to 0, so two units make one test.
    tests = int(np.count_nonzero(distances))
    return Outlyingness(distances, partial(_normal_chance, _df(likelihood, focus, fit) - 1, 1 if tests < 3 else tests))


@quiet
def distances_in(
    replicates: Sequence[Likelihood], focus: Focus, units: Units, fits: Sequence[Estimate], scales: Array | None
) -> list[Array]:
    """Return the distances in other data sets of one design, measured as those with these `scales` were."""
    pairs = list(zip(replicates, fits, strict=True))
    together, theta = paired(replicates[0], replicates), np.array([fit.theta for fit in fits])
    if scales is None:
        if has(replicates[0], HasRowTails) and together is not None and _are_regular(together, fits):
            rows = _left_out(together, units, theta, together.basis)
            if rows is not None:
                return list(map(units.total, _weighted_residuals(rows, together, focus, theta)[1]))
        return [outlyingness(each, focus, units, fit, simulate=False).distances for each, fit in pairs]
    directions = [np.matmul(*_tangent(each, focus, fit)) for each, fit in pairs]
    if isinstance(together, HasTermScores):
        scores = list(together.term_scores(theta, np.array(directions)))
    else:
        scores = [term_scores_of(each, fit.theta, along) for (each, fit), along in zip(pairs, directions, strict=True)]
    return [np.abs(units.total(each)) * scales for each in scores]


def _are_regular(likelihood: Likelihood, fits: Sequence[Estimate]) -> bool:
    """Return whether the fits have no dispersion, are free to move in every direction, and have information in each."""
    if likelihood.structure.dispersion is not None:
        return False
    if len(likelihood.inequalities[1]) or any(fit.spread.shape != likelihood.basis.shape for fit in fits):
        return False
    return bool((norms(np.array([fit.spread for fit in fits])) <= DOUBTFUL * norms(likelihood.basis)).all())


def _left_out(likelihood: Likelihood, units: Units, theta: Array, basis: Array) -> LeftOut | None:
    single = len(units) == likelihood.n_terms
    return likelihood.left_out(theta, basis) if single and has(likelihood, HasRowTails) else None


def _weighted_residuals(rows: LeftOut, likelihood: Likelihood, focus: Focus, theta: Array) -> tuple[Array, Array]:
    """Return each row's weight and distance, at one fit (p,) or at those of paired replicates (B, p)."""
    counts, rank = likelihood.counts, rows.directions.shape[-1]
    equal = likelihood.structure.dispersion in focus.uses or not rank
    weights = rows.alignments(focus.gradient(np.atleast_2d(theta)).reshape(theta.shape))
    least, distances = _EQUAL_PART * rank / counts.sum(), np.empty(weights.shape)
    for some in blocks(len(counts)):
        found = rows.at(some)
        # A random direction has a squared cosine of 1 / q with the focus's. Half of that earns the full weight.
        share = _OFF_FOCUS_PART + (1 - _OFF_FOCUS_PART) * np.minimum(2 * rank * weights[..., some], 1)
        weights[..., some] = 1 if equal else np.sqrt(found.odds * share + least)
        distances[..., some] = np.abs(found.residuals)
    weights /= np.sqrt(np.einsum("...n,...n,n->...", weights, weights, counts) / counts.sum())[..., None]
    distances *= weights
    return weights, distances


def _rows(likelihood: Likelihood, focus: Focus, units: Units, fit: Estimate) -> Outlyingness | None:
    if (rows := _left_out(likelihood, units, fit.theta, fit.spread)) is None:
        return None
    counts, (weights, distances) = likelihood.counts, _weighted_residuals(rows, likelihood, focus, fit.theta)

    def chance(distance: float) -> float:
        return _any_of((rows.tail(distance / weights[some], some), counts[some]) for some in blocks(len(counts)))

    return Outlyingness(units.total(distances), chance, rows=rows)


@quiet
def _any_of(tests: Iterable[tuple[Any, Any]]) -> float:
    """Return the chance that any of some independent events occurs, from their chances and their numbers."""
    return float(-np.expm1(sum(special.xlog1py(counts, -chances).sum() for chances, counts in tests))) + 0.0


def _normal_chance(df: float, tests: int, distance: float) -> float:
    return _any_of([(2 * special.stdtr(df, -distance), tests)])


def _tangent(likelihood: Likelihood, focus: Focus, fit: Estimate) -> tuple[Array, Array]:
    """Return the fit's spread with any free dispersion held still, and the profile's direction along it."""
    along = focus.gradient(fit.theta[None])[0] @ fit.spread
    dispersion, spread, length = likelihood.structure.dispersion, fit.spread, np.sqrt(along @ along)
    if dispersion is not None and dispersion not in focus.uses:
        spread = spread * (np.arange(len(spread)) != dispersion)[:, None]
    return spread, along / length if 0 < length < np.inf else np.zeros(len(along))


def _pulls(likelihood: Likelihood, focus: Focus, units: Units, fit: Estimate) -> Pulls:
    spread, along = _tangent(likelihood, focus, fit)
    scores, moved = np.empty(likelihood.n_terms), np.zeros((len(units), len(along)))
    # A block of rows is added to every group, so it has at least as many rows as there are groups.
    for rows in blocks(likelihood.n_terms, len(along), max(_ELEMENTS, 0 if units.codes is None else moved.size)):
        terms = likelihood.term_derivatives(fit.theta, spread, rows)
        loadings = terms.design @ along
        scores[rows] = np.einsum("nk,nk->n", terms.score, loadings)
        own = np.einsum("nk,nkq->nq", np.einsum("nkl,nl->nk", terms.information, loadings), terms.design)
        if units.codes is None:
            moved[rows] = own
        else:
            moved += membership(units.codes[rows], len(units)) @ own
    return Pulls(spread @ along, units.total(scores), moved @ along, np.einsum("mq,mq->m", moved, moved))


def _is_normal(likelihood: Likelihood, focus: Focus, units: Units) -> bool:
    if isinstance(likelihood, LinearModel) and likelihood.structure.dispersion not in focus.uses:
        return True
    large = isinstance(likelihood, HasDesign) and likelihood.effective_observations() >= _LARGE_GROUP * len(units)
    return large and units.total(likelihood.counts).min() >= _LARGE_GROUP


def _df(likelihood: Likelihood, focus: Focus, fit: Estimate) -> float:
    """Return the degrees of freedom of a dispersion that scales every pull."""
    dispersion = likelihood.structure.dispersion
    return (
        np.inf if dispersion is None or dispersion in focus.uses else likelihood.counts.sum() - fit.spread.shape[1] + 1
    )


def _scales(units: Units, leverage: Array, variances: Array) -> Array:
    """Return what turns pulls into distances: it is 0 for a unit that cannot be compared with the others."""
    if units.noun == "row":
        return np.where(leverage < _MOST_LEVERAGE, np.sqrt(len(units)) / (1 - leverage), 0)
    judged = (leverage < _MOST_LEVERAGE) & (variances > NO_INFORMATION / len(units))
    return np.where(judged, (variances * (1 - leverage)) ** -0.5, 0)


def _distances(likelihood: Likelihood, focus: Focus, units: Units, fit: Estimate, pulls: Pulls) -> Array:
    """Return the distances that the observed information gives, with no simulation."""
    normal = _is_normal(likelihood, focus, units)
    variances = pulls.information if normal else np.maximum(pulls.information, 1 / len(units))
    distances = np.nan_to_num(np.abs(pulls.scores) * _scales(units, pulls.leverage(variances), variances))
    df = _df(likelihood, focus, fit)
    if not normal or np.isinf(df):
        return distances
    # Studentise by the dispersion that remains once the unit has its own focus.
    explained = distances**2 / likelihood.counts.sum()
    return np.sqrt(max(df - 1, 0) * explained / np.maximum(1 - explained, TINY))


def _expected(likelihood: Likelihood, focus: Focus, units: Units, fit: Estimate, rng: np.random.Generator) -> Pulls:
    """Return the units' expected information. The observed one is largest for just the units that are far out."""
    copies = int(np.clip(_ROWS_FOR_INFORMATION // likelihood.counts.sum(), 1, _COPIES_FOR_INFORMATION))
    if copies > 1:
        terms = np.tile(np.arange(likelihood.n_terms), copies)
        likelihood, units = likelihood.take(terms), replace(units, codes=units.of_term[terms])
    found = _pulls(likelihood.simulate(fit.theta, rng), focus, units, fit)
    return found._replace(information=found.information / copies, absorbed=found.absorbed / copies**2)


def _drawn_scores(
    likelihood: Likelihood, fit: Estimate, direction: Array, copies: int, rng: np.random.Generator
) -> Iterator[Array]:
    """Yield the terms' scores in one new data set after another. They are drawn so many copies at a time."""
    if likelihood.n_terms > _MANY_TERMS and isinstance(likelihood, HasScoreDraws):
        yield from likelihood.score_draws(fit.theta, direction, rng) or ()
    stacked = likelihood if copies == 1 else likelihood.take(np.tile(np.arange(likelihood.n_terms), copies))
    while True:
        scores = term_scores_of(stacked.simulate(fit.theta, rng), fit.theta, direction)
        yield from np.nan_to_num(scores).reshape(copies, likelihood.n_terms)


def _in_order_of_pull(likelihood: Likelihood, units: Units, fit: Estimate, pulls: Pulls) -> tuple[Likelihood, Units]:
    """Sort the terms by their units' pulls and then their own heights, so that their draws do not follow the rows."""
    order = sorted_by(pulls.scores[units.of_term], likelihood.terms(fit.theta[None])[0])
    return likelihood.take(order), replace(units, codes=units.of_term[order])


def _simulated(likelihood: Likelihood, focus: Focus, units: Units, fit: Estimate, pulls: Pulls) -> Outlyingness:
    """Simulate a few data sets, and many more if luck could decide whether the furthest unit stands out."""
    # The data give the seed. One seed for all would repeat its Monte Carlo error, and so miss the level, in every fit.
    seed = np.rint(100 * np.sort(np.abs(np.nan_to_num(pulls.scores, posinf=0, neginf=0)))[-8:]) % 2**32
    n_terms, rng = likelihood.n_terms, np.random.default_rng(seed.astype(np.uint32))
    if n_terms <= _MANY_TERMS:
        likelihood, units = _in_order_of_pull(likelihood, units, fit, pulls)
    size = max(n_terms, min(likelihood.counts.sum(), 20 * n_terms))
    first, second = (
        next((each for each in _SIMULATIONS if each * size <= rows), _SIMULATIONS[-1])
        for rows in (_SIMULATED_ROWS, _CLOSER_LOOK * _SIMULATED_ROWS)
    )
    first = min(first, _FIRST_SIMULATIONS)
    copies = int(np.clip(_SIMULATED_ROWS // size, 1, first))
    from_sets = partial(_from_simulated_sets, likelihood, focus, units, fit, pulls, rng, copies)
    found = from_sets(first)
    assert found.chance is not None
    furthest = found.distances.max()
    is_close = abs(found.chance(furthest) - 0.05) < _BORDERLINE * np.sqrt(0.05 * 0.95 / first)
    is_close &= found.chance(_FAR_BEYOND * furthest) > found.least_chance
    return from_sets(second) if is_close and second > first else found


def _from_simulated_sets(
    likelihood: Likelihood,
    focus: Focus,
    units: Units,
    fit: Estimate,
    pulls: Pulls,
    rng: np.random.Generator,
    copies: int,
    n_sims: int,
) -> Outlyingness:
    scores = _drawn_scores(likelihood, fit, pulls.direction, copies, rng)
    drawn = np.array([units.total(each) for each in islice(scores, n_sims)])
    are_many = len(units) > _MANY_TERMS
    is_expected = traits_of(likelihood).canonical and likelihood.structure.dispersion is None
    # A row's information sets only its leverage, which among very many is slight whether expected or observed.
    as_observed = are_many and (is_expected or units.noun == "row")
    expected = pulls if as_observed else _expected(likelihood, focus, units, fit, rng)
    variances = np.einsum("sm,sm->m", drawn, drawn) / n_sims
    # The information is the steadier estimate, but is not the variance where a term maximises parameters of its own.
    variances = np.where(np.abs(expected.information / variances - 1) < 0.5, expected.information, variances)
    leverage = expected.leverage(variances)
    scales = _scales(units, leverage, variances)
    # A refit would take back a share of the unit's own pull, and add the error of all the others.
    refitted = np.flatnonzero(leverage > _SLIGHT_LEVERAGE) if are_many else ALL
    errors = np.sqrt(variances * leverage * (1 - leverage))[refitted]
    noise = rng.standard_normal((n_sims, len(errors)))[:, sorted_by(pulls.scores[refitted]).argsort()]
    drawn[:, refitted] = drawn[:, refitted] * (1 - leverage[refitted]) + noise * errors
    furthest = np.abs(drawn * scales)[:, : 1 if len(units) == 2 else None].max(axis=1)
    return Outlyingness(
        np.nan_to_num(np.abs(pulls.scores) * scales),
        lambda distance: float(monte_carlo_pvalue(furthest, distance)),
        1 / (n_sims + 1),
        scales,
    )
