"""The product of several likelihoods, each of which has some of the parameters and some of the terms."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from unitlik.likelihood.base import (
    Derivatives,
    Inequalities,
    Likelihood,
    Parameter,
    SearchHints,
    Structure,
    TermDerivatives,
)
from unitlik.likelihood.capabilities import (
    HasRestrictedLikelihood,
    Traits,
    baselines_of,
    constant_of,
    frozen_at,
    linear_parameters_of,
    paired,
    partial_sum_of,
)
from unitlik.numerics.arrays import ALL, Array, Rows, quiet
from unitlik.numerics.tolerances import NEGLIGIBLE

_RANK_CUTOFF = 1e-10
"""The relative singular value below which an equality between copies is redundant."""
_NEARLY_FIXED = 1e-4
"""How far a part that is held may move, relative to the others."""
_COPIES_AGREE = 1e-4
"""In standard errors: copies of a parameter that are this close are equal."""
_ZERO_SCORE = 1e-5
"""A score below this share of the common parameter's is 0."""
# With a free dispersion, a log-likelihood is concave until it has dropped log(2) / 2 per observation.
CONCAVE_DROP = 0.3
_MOST_STARTS = 6


class Part(NamedTuple):
    """A factor of a product."""

    name: Hashable
    likelihood: Likelihood
    places: Array
    """The product's position of each of its parameters."""
    terms: Array
    """The product's position of each of its terms."""

    def along(self, basis: Array) -> tuple[Array, Array | None]:
        """Return few directions that span how `basis` moves this part, and the map back, if they are fewer."""
        moves = basis[self.places]
        if moves.shape[1] <= 2 * len(moves) + 4:
            return moves, None
        back, directions = np.linalg.qr(moves.T)
        return directions.T, back.T


def sum_derivatives(parts: Sequence[Part], theta: Array, basis: Array, order: int) -> Derivatives:
    """Differentiate the sum of some parts along the columns of `basis`."""
    batch, size = len(theta), basis.shape[1]
    value, gradient = np.zeros(batch), np.zeros((batch, size))
    hessian = np.zeros((batch, size, size) if order > 1 else 0)
    for part in parts:
        moves, back = part.along(basis)
        own = part.likelihood.derivatives(theta[:, part.places], moves, order)
        value += own.value
        gradient += own.gradient if back is None else own.gradient @ back
        if order > 1:
            hessian += own.hessian if back is None else back.T @ own.hessian @ back
    return Derivatives(value, gradient, hessian)


class Product(Likelihood):
    """The terms of all its parts. A subclass says where to start and which directions are free."""

    _aliased: Array
    _neutral: Array

    def __init__(self, parts: Sequence[Part], parameters: tuple[Parameter, ...]) -> None:
        self.parts = self.summed_parts = parts
        self.parameters, self.n_terms = parameters, sum(len(part.terms) for part in parts)
        self.owner, self.own_term = np.empty((2, self.n_terms), int)
        for number, part in enumerate(parts):
            self.owner[part.terms], self.own_term[part.terms] = number, np.arange(len(part.terms))

    def _split(self, rows: Rows) -> Iterator[tuple[Part, Array, Array]]:
        """Yield each part that has some of these terms, where they are among them, and which of its own they are."""
        owner, own_term = self.owner[rows], self.own_term[rows]
        for number in np.flatnonzero(np.bincount(owner)).tolist():
            where = np.flatnonzero(owner == number)
            yield self.parts[number], where, own_term[where]

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        values = np.empty((len(theta), len(self.owner[rows])))
        for part, where, own in self._split(rows):
            values[:, where] = part.likelihood.terms(theta[:, part.places], own)
        return values

    def loglik(self, theta: Array) -> Array:
        return np.sum([part.likelihood.loglik(theta[:, part.places]) for part in self.summed_parts], axis=0)

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        return sum_derivatives(self.summed_parts, theta, basis, order)

    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> TermDerivatives:
        def of(part: Part, own: Rows) -> TermDerivatives:
            moves, back = part.along(basis)
            found = part.likelihood.term_derivatives(theta[part.places], moves, own)
            return found if back is None else found._replace(design=found.design @ back)

        # Callers stack blocks of terms, so every block is as deep as the deepest part.
        depth, count = max(of(part, slice(1)).score.shape[1] for part in self.parts), len(self.owner[rows])
        parts = ((where, of(part, own)) for part, where, own in self._split(rows))
        return TermDerivatives.gathered(parts, (count, depth, basis.shape[1]))

    def partial_sum(self, rows: Array) -> "Product | None":
        parts = []
        for part, where, own in self._split(rows):
            if (some := partial_sum_of(part.likelihood, own)) is None:
                return None
            parts.append(part._replace(likelihood=some, terms=where))
        return Product(parts, self.parameters)

    def paired_with(self, replicates: Sequence["Product"]) -> "Product | None":
        first = replicates[0]
        if first.summed_parts is not first.parts or any((each.owner != first.owner).any() for each in replicates):
            return None
        alike = zip(*(each.parts for each in replicates), strict=True)
        models = [paired(some[0].likelihood, [each.likelihood for each in some]) for some in alike]
        if any(model is None for model in models):
            return None
        together = copy(first)
        together.summed_parts = [part._replace(likelihood=own) for part, own in zip(first.parts, models, strict=True)]
        return together

    @property
    def aliased(self) -> Array:
        return self._aliased

    @property
    def neutral(self) -> Array:
        return self._neutral

    @property
    def constant(self) -> float:
        return sum(constant_of(part.likelihood) for part in self.parts)

    @cached_property
    def counts(self) -> Array:
        counts = np.empty(self.n_terms)
        for part in self.parts:
            counts[part.terms] = part.likelihood.counts
        return counts

    def _baselines_by_part(self) -> list[list[Array]]:
        axes = np.eye(len(self.parameters))
        return [
            [each @ axes[part.places] for each in baselines_of(part.likelihood, np.arange(len(part.places)))]
            for part in self.parts
        ]


class JointLikelihood(Product):
    """A product of whole models, which must agree on the parameters that they share.

    It is built in a stacked space, where each part has its own copy of every parameter.
    """

    dependent = False
    """Whether the parts share subjects, so that drawing each by itself would not give data like the real."""

    @quiet
    def __init__(
        self, parts: Sequence[Part], parameters: tuple[Parameter, ...], derived: Mapping[str, str], held: Array
    ) -> None:
        """`held` gives the values of parameters that belong to no part, because theirs has been dropped."""
        super().__init__(parts, parameters)
        self._held = held
        models = [part.likelihood for part in parts]
        self.concave = all(
            model.concave and (model.structure.dispersion is None or len(parts) == 1) for model in models
        )
        scales = [part.places[each] for part in parts for each in _dispersions(part.likelihood)]
        self.structure = Structure(derived, dispersions=tuple(sorted(set(scales))))
        self.covariances = _covariances(parts)
        places = np.concatenate([part.places for part in parts])
        self._present, self._first = np.unique(places, return_index=True)
        self._copies = np.setdiff1d(np.arange(len(places)), self._first)
        self._originals = self._first[np.searchsorted(self._present, places[self._copies])]
        self._free = linalg.block_diag(*(model.basis for model in models))
        self._unidentified = linalg.block_diag(*(model.aliased for model in models))
        self._own_starts = np.concatenate([model.start for model in models])
        self._directions()
        self._neutral = self._consensus(np.concatenate([model.neutral for model in models]))
        self.start = self._best_start()

    def _unstacked(self, stacked: Array) -> Array:
        full = np.zeros((len(self.parameters), *stacked.shape[1:]))
        full[self._present] = stacked[self._first]
        return full

    def _disagreement(self, stacked: Array) -> Array:
        """Return by how much each copy differs from the first, in about standard errors."""
        reach = np.linalg.norm(self._free[self._copies] - self._free[self._originals], axis=1)
        return ((stacked[self._copies] - stacked[self._originals]).T / np.where(reach > 0, reach, 1)).T

    def _directions(self) -> None:
        # Copies that a part cannot estimate are made equal at no cost. Each other equality removes a direction.
        lengths = np.linalg.norm(self._disagreement(self._unidentified), axis=0)
        self._unidentified = self._unidentified / np.where(lengths > 0, lengths, 1)
        absorbed = self._disagreement(self._unidentified)
        self._absorb = self._unidentified @ np.linalg.pinv(absorbed, _RANK_CUTOFF)
        free = self._free - self._absorb @ self._disagreement(self._free)
        self.basis = self._unstacked(free @ _null_space(self._disagreement(free)))
        absent = np.delete(np.eye(len(self.parameters)), self._present, axis=1)
        self._aliased = np.c_[self._unstacked(self._unidentified @ _null_space(absorbed)), absent]

    def _consensus(self, stacked: Array, fixed: int | None = None) -> Array:
        """Project onto the parameters whose copies are equal, by least squares. The part `fixed` hardly moves."""
        freedom = [
            np.full(part.likelihood.basis.shape[1], _NEARLY_FIXED if i == fixed else 1.0)
            for i, part in enumerate(self.parts)
        ]
        free = (self._free - self._absorb @ self._disagreement(self._free)) * np.concatenate(freedom)
        moved = stacked - self._absorb @ self._disagreement(stacked)
        moved = moved - free @ np.linalg.pinv(self._disagreement(free), _RANK_CUTOFF) @ self._disagreement(moved)
        if np.abs(self._disagreement(moved)).max(initial=0) > _COPIES_AGREE * (
            1 + np.abs(self._disagreement(stacked)).max(initial=0)
        ):
            raise ValueError("The fits' constraints give a common parameter different values. Leave it out of common=.")
        theta = self._held.copy()
        theta[self._present] = moved[self._first]
        theta = np.clip(theta, *self.bounds)
        for part in self.parts:
            model = part.likelihood
            if model.structure.dispersion is not None:
                # A part that was moved fits worse, and its dispersion grows to match.
                own = np.array([model.start, theta[part.places]])
                own[0, model.structure.dispersion] = own[1, model.structure.dispersion]
                loss = np.nan_to_num(np.subtract(*model.loglik(own)), posinf=0).clip(min=0) / model.counts.sum()
                theta[part.places[model.structure.dispersion]] *= (1 + 2 * loss) ** (
                    1 / model.structure.dispersion_exponent
                )
        return theta

    @cached_property
    @quiet
    def _starts_by_part(self) -> Array:
        """Return starts with the shared parameters at one part's estimates, for the parts that disagree most."""
        furthest = np.argsort(self._losses(self._consensus(self._own_starts)))[-_MOST_STARTS:]
        return np.array([self._consensus(self._own_starts, fixed) for fixed in furthest])

    def _losses(self, theta: Array) -> Array:
        """Return how far each part is below its own start."""
        pairs = (part.likelihood.loglik(np.array([part.likelihood.start, theta[part.places]])) for part in self.parts)
        return np.array([own - here for own, here in pairs])

    def _best_start(self) -> Array:
        start = self._consensus(self._own_starts)
        values = self.loglik(np.array([start, self._neutral]))
        if np.isfinite(values).all():
            return start if values[0] >= values[1] else self._neutral
        # Some part is invalid there, so try each part's own estimates, and halfway from those to the neutral point.
        tried = np.concatenate(
            [[start, self._neutral], self._starts_by_part, (self._starts_by_part + self._neutral) / 2]
        )
        values = self.loglik(tried)
        if not np.isfinite(values).any():
            raise ValueError(
                "No values of the common parameters were found that are valid in all the fits. "
                "Share fewer parameters, or use links that keep every mean in its range."
            )
        best = tried[np.argmax(values)]
        self._neutral = self._neutral if np.isfinite(values[1]) else best
        return best

    @cached_property
    def inequalities(self) -> Inequalities:
        normals, limits = [], []
        for part in self.parts:
            own = part.likelihood.inequalities
            normals.append(np.zeros((len(own.limits), len(self.parameters))))
            normals[-1][:, part.places] = own.normals
            limits.append(own.limits)
        return Inequalities(np.concatenate(normals), np.concatenate(limits))

    @cached_property
    @quiet
    def hints(self) -> SearchHints:  # type: ignore[override]
        each = [(part.places, part.likelihood.hints) for part in self.parts]
        return SearchHints(
            all(hints.cheap_hessian for _, hints in each),
            min((hints.smooth for _, hints in each), key=[False, None, True].index),
            self._unimodal_above(),
            {int(places[k]): link for places, hints in each for k, link in hints.transforms.items()},
        )

    def _unimodal_above(self) -> float:
        models = [part.likelihood for part in self.parts]
        if self.concave or not all(model.concave for model in models):
            return np.inf
        fewest = min(model.counts.sum() for model in models if model.structure.dispersion is not None)
        # A second mode needs one part to leave its concave region, and the others can regain only what they now lose.
        regained = np.sort(self._losses(self.start))[-3:].sum()
        return float(self.loglik(self.start[None])[0] + regained - CONCAVE_DROP * fewest)

    @quiet
    def starts(self) -> Array:
        if self.concave:
            return super().starts()
        found, first = list(self._starts_by_part) if len(self._copies) else [], 0
        for number, part in enumerate(self.parts):
            for own in part.likelihood.starts()[:_MOST_STARTS]:
                stacked = self._own_starts.copy()
                stacked[first : first + len(own)] = own
                found.append(self._consensus(stacked, number))
            first += len(part.places)
        return np.reshape(found, (-1, len(self.parameters)))

    @quiet
    def rivals(self, theta: Array) -> Array:
        # If only the common parameter has a score, it is the focus. Given it, each part has a single maximum.
        common = np.unique(np.concatenate([part.places for part in self.parts])[self._copies])
        if len(common) == 1 and self.hints.unimodal_above < np.inf:
            lengths = np.diag(np.linalg.norm(self.basis, axis=1))
            slopes = np.abs(self.derivatives(theta[None], lengths, 1).gradient[0])
            if np.delete(slopes, common).max(initial=0) < _ZERO_SCORE * slopes[common[0]]:
                return np.empty((0, len(theta)))
        return self.starts()

    def _with(self, parts: Sequence[Part]) -> "JointLikelihood":
        other = JointLikelihood(parts, self.parameters, self.structure.derived, self.start)
        other.dependent = self.dependent
        return other

    def linear_parameters(self) -> Array | None:
        """A product has the form if every part has it, and no part's coefficient sets another's variance."""
        linear, others = np.zeros((2, len(self.parameters)), bool)
        all_normal = True
        for part in self.parts:
            if (own := linear_parameters_of(part.likelihood)) is None:
                return None
            linear[part.places[own]] = others[part.places[~own]] = True
            # A mixed part's closed form does not carry over, and differences would be slower than doing without REML.
            all_normal &= bool(own.any()) and not isinstance(part.likelihood, HasRestrictedLikelihood)
        return linear & (all_normal and not (linear & others).any())

    def frozen(self, theta: Array) -> Likelihood:
        models = [frozen_at(part.likelihood, theta[part.places]) for part in self.parts]
        if all(model is part.likelihood for model, part in zip(models, self.parts, strict=True)):
            return self
        return self._with([part._replace(likelihood=model) for model, part in zip(models, self.parts, strict=True)])

    def take(self, rows: Array) -> Likelihood:
        def kept(model: Likelihood, own: Array) -> Likelihood:
            return model if np.array_equal(own, np.arange(model.n_terms)) else model.take(own)

        split = self._split(rows)
        return self._with([part._replace(likelihood=kept(part.likelihood, own), terms=at) for part, at, own in split])

    def simulate(self, theta: Array, rng: np.random.Generator) -> Likelihood:
        if self.dependent:
            raise ValueError(
                "The fits share subjects, and their product does not say how one subject's outcomes go together, "
                "so it cannot draw new data. Pass your own generator as simulate=, or check each fit by itself."
            )
        drawn = [part._replace(likelihood=part.likelihood.simulate(theta[part.places], rng)) for part in self.parts]
        return self._with(drawn)

    @property
    def traits(self) -> Traits:
        return Traits(shared_subjects=self.dependent)

    def baselines(self, uses: Array) -> list[Array]:
        return list(np.unique([each for found in self._baselines_by_part() for each in found], axis=0))


def _dispersions(model: Likelihood) -> tuple[int, ...]:
    structure = model.structure
    return structure.dispersions if structure.dispersion is None else (structure.dispersion,)


def _covariances(parts: Sequence[Part]) -> tuple[Array, ...]:
    matrices = {part.places[own].tobytes(): part.places[own] for part in parts for own in part.likelihood.covariances}
    entries = [place for each in matrices.values() for place in np.unique(each)]
    if len(set(entries)) < len(entries):
        raise ValueError("The fits would share only part of a covariance matrix. Make all of it common, or none.")
    return tuple(matrices.values())


def _null_space(rows: Array) -> Array:
    """Return the directions that rows of about unit length leave free, mixing only columns that a row ties."""
    tied = (rows != 0).astype(float)
    count, groups = sparse.csgraph.connected_components(tied.T @ tied)
    found = [np.empty((rows.shape[1], 0))]
    for group in range(count):
        own = rows[:, groups == group]
        _, sizes, directions = np.linalg.svd(own[own.any(axis=1)])
        free = directions[(sizes > NEGLIGIBLE).sum() :].T
        found.append(np.zeros((rows.shape[1], free.shape[1])))
        found[-1][groups == group] = free
    return np.concatenate(found, axis=1)
