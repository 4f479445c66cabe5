"""Regressions beyond the GLM: densities with shape parameters or several linear predictors."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from unitlik.likelihood.base import Parameter
from unitlik.models.regressions.density import Columns, Density
from unitlik.models.regressions.glm import unused_name
from unitlik.models.regressions.regression import Regression
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.design import Predictor
from unitlik.numerics.dual import Dual, ScalarJet
from unitlik.numerics.links import Link


@dataclass(frozen=True)
class LogAbove(Link):
    """A search coordinate that is the parameter itself just above `lower`, and its logarithm from `unit` further on."""

    lower: float
    unit: float

    def mean(self, eta: Array) -> ScalarJet:
        excess = np.expm1((eta - self.lower) / self.unit)
        return self.lower + self.unit * excess, 1 + excess, (1 + excess) / self.unit

    def predictor(self, mean: Array) -> Array:
        return self.lower + self.unit * np.log1p((mean - self.lower) / self.unit)


class CompoundDensity(Density):
    """A density that is written in dual numbers, which give it exact derivatives."""

    shapes: Sequence[int] = ()
    """The predictors that set the spread of the response, and not its centre."""
    has_cuts = False
    """Whether the parameters that all rows share place the cuts between ordered categories."""
    restarts = 9
    """From how many places to look for other modes in a small sample."""

    @abstractmethod
    def jet(self, data: Columns, predictors: Sequence[Array], order: int) -> Dual:
        """Return the rows' log-densities, with derivatives up to `order` in the predictors."""

    @abstractmethod
    def neutral_predictor(self, data: Columns, index: int) -> Array:
        """Return moderate values of a predictor: one for each row, or one for all."""

    def trial_values(self, index: int) -> Sequence[float]:
        """Return values of a shared parameter from which to look for other modes."""
        return ()

    def search_transform(self, index: int, parameter: Parameter) -> Link | None:
        """Return the coordinate in which to search a shared parameter, if not its own."""
        return None

    def log_density(self, data: Columns, predictors: Sequence[Array]) -> Array:
        return self.jet(data, predictors, 0).value


class Compound(Regression):
    """A regression whose density knows moderate values for its shared parameters as well."""

    density: CompoundDensity

    def __post_init__(self) -> None:
        super().__post_init__()
        shared = {each.slots.start: index for index, each in enumerate(self.predictors) if each.design is None}
        links = {place: self.density.search_transform(index, self.parameters[place]) for place, index in shared.items()}
        self.hints = replace(self.hints, transforms={place: link for place, link in links.items() if link is not None})
        places = range(len(self.parameters))
        shapes = tuple(place for index in self.density.shapes for place in places[self.predictors[index].slots])
        self.structure = replace(self.structure, shapes=shapes, cuts=tuple(shared) * self.density.has_cuts)

    @cached_property
    @quiet
    def neutral(self) -> Array:
        theta = self._fitted_to_targets(lambda target: target)
        # A least-squares line through the targets can leave a link's range. Their mean cannot.
        return theta if np.isfinite(self.loglik(theta[None])[0]) else self._fitted_to_targets(np.mean)

    def _fitted_to_targets(self, summarise: Callable[[Array], Any]) -> Array:
        theta = np.empty(len(self.parameters))
        for index, predictor in enumerate(self.predictors):
            target = summarise(self.density.neutral_predictor(self.data, index))
            if predictor.design is None:
                theta[predictor.slots] = np.mean(target)
            else:
                theta[predictor.slots] = predictor.closest(np.broadcast_to(target, self.n_terms))
        return np.clip(theta, *self.bounds)

    def starts(self) -> Array:
        starts = super().starts()[: self.density.restarts].copy()
        for index, predictor in enumerate(self.predictors):
            if predictor.design is None and len(values := self.density.trial_values(index)):
                starts[:, predictor.slots] = np.resize(values, (len(starts), 1))
        return np.clip(starts, *self.bounds)


class Block(NamedTuple):
    """The parameters of one predictor. With no design, it is one parameter that all rows share."""

    parameters: Sequence[Parameter]
    design: Array | None = None
    offset: Array | None = None

    @classmethod
    def linear(cls, names: Sequence[str], design: Array, offset: Array | None = None) -> "Block":
        return cls([Parameter(name) for name in names], design, offset)


@quiet
def compound(
    density: CompoundDensity, data: Columns, blocks: Sequence[Block], start: Array, order: Sequence[int] | None = None
) -> Compound:
    """Build a likelihood from a block for each of the density's predictors. It keeps the arrays.

    `order` lists the blocks as their parameters come in `start`. A name that the first block or an
    earlier one already has gains an underscore. A start that is not valid is replaced.
    """
    named: list[list[Parameter]] = []
    taken: list[str] = []
    for block in blocks:
        named.append([replace(each, name=unused_name(each.name, taken)) for each in block.parameters])
        taken += [each.name for each in named[-1]]
    parameters: list[Parameter] = []
    predictors = {}
    for index in range(len(blocks)) if order is None else order:
        slots = slice(len(parameters), len(parameters) + len(named[index]))
        predictors[index] = Predictor(slots, blocks[index].design, blocks[index].offset)
        parameters += named[index]
    likelihood = Compound(density, data, [predictors[index] for index in range(len(blocks))], tuple(parameters), start)
    candidates = np.array([np.clip(start, *likelihood.bounds), likelihood.neutral])
    # A fit that failed can stop anywhere, even far below a guess.
    return replace(likelihood, start=candidates[np.argmax(likelihood.loglik(candidates))])
