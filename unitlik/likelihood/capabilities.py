"""What a model may declare beyond the `Likelihood` interface, to make the checks faster or more exact.

All of it is optional: every check has a general way for a model that declares nothing. A model takes up a protocol
by having its members. Wrappers take up none, since they change what the declarations describe.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard, TypeVar, runtime_checkable

import numpy as np

from unitlik.likelihood.base import Derivatives, Likelihood, VarianceComponents
from unitlik.likelihood.interaction import GroupLayout
from unitlik.likelihood.wrappers import Penalised, Wrapper
from unitlik.numerics.arrays import Array, Rows
from unitlik.numerics.arrow import Arrow
from unitlik.numerics.links import Link

_INTERCEPTS = ("intercept", "const", "baseline")


Capability = TypeVar("Capability")


def has(likelihood: object, capability: Callable[..., Capability]) -> TypeGuard[Capability]:
    """Return `isinstance` for a protocol of methods. Unlike that, it is cached, so solvers and replicates can ask."""
    return issubclass(type(likelihood), capability)  # type: ignore[arg-type]


class Traits(NamedTuple):
    """Facts about a model's terms."""

    separates_baselines: bool = False
    """Groups can have their own baselines even with no intercept: each term removes its own, or one can be added."""
    profiled_terms: bool = False
    """Each term maximises parameters of its own, so its score need not have mean 0."""
    several_outcomes: bool = False
    """Each observation has several outcomes, with their own baselines, coefficients and variances."""
    shared_subjects: bool = False
    """Different terms describe one subject, and the model does not say how they go together."""
    estimates_level: bool = False
    """Its first parameter is a level, such as a rate, so that no value of it means no effect."""
    quasi: bool = False
    """It gives a mean and a variance, but no distribution."""
    binomial: bool = False
    """It is a regression of successes in trials."""
    linear_scores: bool = False
    """It is a GLM whose predictor may take any value, so the covariances of its scores have a closed form."""
    canonical: bool = False
    """It is a GLM with its family's canonical link, so the observed information is the expected."""


@runtime_checkable
class HasTraits(Protocol):
    @property
    def traits(self) -> Traits: ...


def traits_of(likelihood: Likelihood) -> Traits:
    return likelihood.traits if isinstance(likelihood, HasTraits) else Traits()


@runtime_checkable
class HasBaselines(Protocol):
    def baselines(self, uses: Array) -> list[Array]:
        """Return the directions, each (p,), that raise all rows alike. `uses` are the focus's parameters."""


def baselines_of(likelihood: Likelihood, uses: Array) -> list[Array]:
    """Return the baselines that a model declares, or else its parameters that are named as intercepts."""
    if isinstance(likelihood, HasBaselines):
        return likelihood.baselines(uses)
    axes = np.eye(len(likelihood.parameters))
    return [axes[place] for place, name in enumerate(likelihood.names) if name.lower() in _INTERCEPTS]


class GroupModel(NamedTuple):
    """The model within which groups are compared."""

    likelihood: Likelihood
    codes: Array
    """Each term's group."""
    to_fit: Array
    """The matrix that gives the fit's parameters from this model's."""


@runtime_checkable
class HasGroupModel(Protocol):
    def group_model(self, codes: Array, direction: Array) -> GroupModel | None:
        """Return the model in which to give each group its own place along `direction`, or None for this one.

        It may add an intercept, or remove the random effects that the groups' own values replace.
        """


@runtime_checkable
class HasOwnPoints(Protocol):
    def at_own_points(self, theta: Array, order: int) -> Derivatives:
        """Return each term at its own row of `theta`, (n, p), with its derivatives along `basis` up to `order`."""


@runtime_checkable
class HasPartialSums(Protocol):
    def partial_sum(self, rows: Array) -> Likelihood | None:
        """Return some terms, or None. Unlike `take`, they need not identify anything, and are only differentiated."""


def partial_sum_of(likelihood: Likelihood, rows: Array) -> Likelihood | None:
    return likelihood.partial_sum(rows) if has(likelihood, HasPartialSums) else None


@runtime_checkable
class HasRandomBaselines(Protocol):
    def has_random_baselines(self) -> bool:
        """Return whether each term has a random intercept."""


@runtime_checkable
class HasInteraction(Protocol):
    def with_interaction(self, layout: GroupLayout, codes: Array, theta: Array) -> Likelihood | None:
        """Return the model with the groups in its design, started from `theta`, or None if no design holds them."""


@runtime_checkable
class LinearModel(Protocol):
    """A normal linear model. It is quadratic in its coefficients, so one Newton step leaves out a unit exactly."""

    def least_squares_estimate(self) -> Array:
        """Return the maximum, (p,), or a valid point if the coefficients are constrained."""


@runtime_checkable
class HasLevels(Protocol):
    """A model with a large factor. The first columns of its `basis` each move the terms of one level alone."""

    def eliminated_levels(self) -> int:
        """Return how many such columns are worth eliminating, which may be 0."""

    def eliminated_derivatives(self, theta: Array) -> tuple[float, Array, Arrow]:
        """Return the value, the gradient and the information along `basis` at one point, (p,)."""

    def level_totals(self, theta: Array) -> Array:
        """Return the sum of each level's terms, which is 0 where its outcomes are certain."""


def eliminated_levels(likelihood: Likelihood) -> int:
    return likelihood.eliminated_levels() if has(likelihood, HasLevels) else 0


@runtime_checkable
class HasBinaryOutcome(Protocol):
    def binary_outcome(self, uses: Array) -> tuple[Array, Array] | None:
        """Return each term's 0, 1 or NaN, and whether it is treated, if the parameters in `uses` concern them."""


@runtime_checkable
class HasBartlettTerms(Protocol):
    def bartlett_terms(self, theta: Array, codes: Array) -> Array:
        """Return each group's part of the term of order 1/n in the expected deviance, at a known scale."""

    def binary_trials(self) -> Array | None:
        """Return each term's number of trials, if the outcomes are binary."""


@runtime_checkable
class HasBartlettFactor(Protocol):
    def bartlett_factor(self, uses: Array) -> float:
        """Return the mean of the likelihood ratio for a focus of these parameters, beyond what F allows for."""


@runtime_checkable
class HasLeastSize(Protocol):
    def check_size(self) -> None:
        """Raise if the terms are too few for the model to be fitted by itself."""


@runtime_checkable
class HasResidualScale(Protocol):
    def residual_sums(self, theta: Array) -> Array:
        """Return Pearson's statistic and the deviance, (2,). Over the residual df, each estimates the scale."""


class Predictions(NamedTuple):
    """Observations beside what the fit without each predicts. One that the others cannot predict has residual 0."""

    residuals: Array
    """Studentised: over their standard deviations, which allow for the error of the prediction."""
    pearson: Array
    """Pearson's residuals from the whole fit, in units of the dispersion if that is known."""
    odds: Array
    """The variance of the prediction over that of the response."""
    observed: Array
    expected: Array


class LeftOut(Protocol):
    """Each observation beside the fit without it. On large data, ask about a block of rows at a time."""

    leverage: Array
    directions: Array
    """(p, r): moves of the parameters that whiten the expected information, up to a factor."""

    def at(self, rows: Rows) -> Predictions: ...

    def loadings(self, rows: Rows) -> Array:
        """Return the derivatives, (m, r), of some rows' standardised means along `directions`."""

    def alignments(self, gradient: Array) -> Array:
        """Return the squared cosine between each row's loadings and a gradient in the parameters."""

    def tail(self, sizes: Array | float, rows: Rows) -> Array:
        """Return some rows' chances of residuals of these sizes or more, on either side."""


@runtime_checkable
class HasRowTails(Protocol):
    def left_out(self, theta: Array, basis: Array) -> LeftOut | None:
        """Return the predictions at the maximum, (p,), whose free directions are `basis`, or None if it has none.

        Paired replicates with no dispersion take their maxima together, (B, p).
        """

    def has_possible_responses(self) -> bool:
        """Return whether the distribution can give these responses, as a Poisson cannot give 2.5."""


@runtime_checkable
class HasScoreDraws(Protocol):
    def score_draws(self, theta: Array, direction: Array, rng: np.random.Generator) -> Iterator[Array] | None:
        """For large data: return the terms' slopes along a direction in one simulated data set after another."""


@runtime_checkable
class HasStandIn(Protocol):
    def stand_in(self) -> Likelihood:
        """Return a model of the same parameters whose terms' scores vary alike, and which is quicker to simulate."""


def stand_in_for(likelihood: Likelihood) -> Likelihood:
    return likelihood.stand_in() if isinstance(likelihood, HasStandIn) else likelihood


@runtime_checkable
class HasEvents(Protocol):
    def events(self) -> tuple[Array, Array, bool] | None:
        """Return each row's events, its trials or else its repeats, and whether they are trials. None for no counts."""


@runtime_checkable
class HasRiskSets(Protocol):
    """Its terms are coupled through a baseline hazard that is maximised out, as in Cox's model."""

    def with_baseline_held(self, theta: Array) -> Likelihood:
        """Return independent terms that have the same maximum, `theta`, with an intercept as a first parameter."""

    def by_event(self) -> tuple[Likelihood, Array, Array]:
        """Return the same likelihood with a term for each event, and the term and the time of each."""


class Centring(NamedTuple):
    """The positions of intercepts α, slopes β and predictors η, in terms α + β (x - m) where m is η's mean."""

    intercepts: Array
    slopes: Array
    predictors: Array
    link: Link


@runtime_checkable
class HasCentring(Protocol):
    def centring(self) -> Centring | None:
        """Return the intercepts that are centred on an estimated mean, if the solvers would gain by knowing."""


@runtime_checkable
class HasResponse(Protocol):
    def with_response(self, y: Array) -> Likelihood:
        """Return the model of other responses, one for each term."""


@runtime_checkable
class HasPairing(Protocol):
    """It can serve many simulated data sets in one pass over the rows."""

    def paired_with(self, replicates: Sequence[Any]) -> Any:
        """Return a model that takes the k-th point of a batch to the k-th of its replicates, or None if it cannot.

        They must differ from it only in their responses. Only `derivatives` and `term_scores` may be asked of it.
        """


@runtime_checkable
class HasTermScores(Protocol):
    def term_scores(self, theta: Array, directions: Array) -> Array:
        """Return the terms' slopes, (B, n), at each point along a direction of its own, (B, p)."""


def paired(model: Likelihood, replicates: Sequence[Likelihood]) -> Any:
    """Return `paired_with`, or None. Least squares is quicker from each data set's sufficient statistics."""
    can_pair = len(replicates) > 1 and has(model, HasPairing) and not has(model, LinearModel)
    return model.paired_with(replicates) if can_pair else None  # type: ignore[attr-defined]


def term_scores_of(likelihood: Likelihood, theta: Array, direction: Array) -> Array:
    """Return the terms' slopes, (n,), at one point along one direction."""
    if isinstance(likelihood, HasTermScores):
        return likelihood.term_scores(theta[None], direction[None])[0]
    return likelihood.term_derivatives(theta, direction[:, None]).gradients()[:, 0]


@runtime_checkable
class HasDesign(Protocol):
    def effective_observations(self) -> float:
        """Return the number of observations, or of the rarer outcome if that is fewer."""

    def design_columns(self) -> Mapping[int, Array]:
        """Return the column of each parameter, by position, that informs just the terms where it is not 0."""


@runtime_checkable
class HasFrequencyWeights(Protocol):
    @property
    def repeats(self) -> Array | None:
        """How many identical observations each term stands for. None means one."""


@runtime_checkable
class HasLinearParameters(Protocol):
    def linear_parameters(self) -> Array | None:
        """Return a mask of the coefficients of a normal model's linear mean, if the other parameters set variances.

        It is all false for any other model. None says that the model does not know.
        """


def linear_parameters_of(likelihood: Likelihood) -> Array | None:
    return likelihood.linear_parameters() if isinstance(likelihood, HasLinearParameters) else None


@runtime_checkable
class HasRestrictedLikelihood(Protocol):
    def restriction(self, theta: Array, directions: Array, basis: Array) -> tuple[float, Array, Array]:
        """Return what REML adds, -log|X'V⁻¹X| / 2 along `directions`, with its derivatives along `basis`."""


@runtime_checkable
class HasVarianceComponents(Protocol):
    def variance_components(self, theta: Array) -> VarianceComponents | None:
        """Return the expected information at one point, (p,), if there are variances both in and between terms."""


@runtime_checkable
class HasExcessVariance(Protocol):
    def excess_variance(self, theta: Array) -> float:
        """Return by what factor the residuals at the maximum, (p,), plainly exceed what a free dispersion says."""


@runtime_checkable
class HasConstant(Protocol):
    @property
    def constant(self) -> float:
        """What `terms` leave out of the full log-likelihood because it holds no parameter."""


@runtime_checkable
class HasRoughForm(Protocol):
    def roughly(self, error: float) -> Likelihood:
        """Return a quicker form of a likelihood that is itself an integral, with a total that is good to `error`."""


@runtime_checkable
class SharesRefits(Protocol):
    def for_many_refits(self) -> Likelihood:
        """Return the same terms, to 1e-6, in a form that is slow at first and then quick for all that is taken."""


@runtime_checkable
class HasInnerMaxima(Protocol):
    def frozen(self, theta: Array) -> Likelihood:
        """Return the likelihood with whatever it maximises inside its terms held at its value for `theta`, (p,)."""


def frozen_at(likelihood: Likelihood, theta: Array) -> Likelihood:
    """Return `frozen`, inside the same wrappers. A likelihood with nothing to hold is returned as it is."""
    if isinstance(likelihood, HasInnerMaxima):
        return likelihood.frozen(theta)
    if not isinstance(likelihood, Wrapper):
        return likelihood
    frozen = frozen_at(likelihood.whole, likelihood._natural(theta))
    return likelihood if frozen is likelihood.whole else likelihood._around(frozen)


class BetweenStudies(NamedTuple):
    """How the studies of a meta-analysis differ."""

    information: Array
    """What each term says about its studies' mean effect. Their weights are in proportion."""
    i_squared: float
    typical_variance: float
    """That of one study's estimate."""
    together: Array
    """The move of the parameters, (p,), that raises every study's effect by 1. It is 0 if there is none."""
    counts: tuple[int, ...] = ()
    """For each of the model's `dispersions`, about how many random effects show it."""
    disagreement: tuple[float, int, float] | None = None
    """For a common effect: the likelihood ratio against an effect for each study, its df, and a p-value."""


@runtime_checkable
class PoolsStudies(Protocol):
    def between_studies(self, theta: Array) -> BetweenStudies:
        """Describe the studies at the maximum, (p,)."""


def _unpenalised(likelihood: Likelihood) -> Likelihood:
    """A penalty leaves the constant and the variances of the data as they are."""
    return _unpenalised(likelihood.whole) if isinstance(likelihood, Penalised) else likelihood


def constant_of(likelihood: Likelihood) -> float:
    model = _unpenalised(likelihood)
    return model.constant if isinstance(model, HasConstant) else 0.0


def variance_components_of(likelihood: Likelihood, theta: Array) -> VarianceComponents | None:
    model = _unpenalised(likelihood)
    return model.variance_components(theta) if isinstance(model, HasVarianceComponents) else None


def between_studies_of(likelihood: Likelihood, theta: Array) -> BetweenStudies | None:
    model = _unpenalised(likelihood)
    return model.between_studies(theta) if isinstance(model, PoolsStudies) else None


def excess_variance_of(likelihood: Likelihood, theta: Array) -> float:
    model = _unpenalised(likelihood)
    return model.excess_variance(theta) if isinstance(model, HasExcessVariance) else 1.0
