"""Models for categories, for shares and for heavy tails: MNLogit, OrderedModel, BetaModel and TLinearModel."""

from typing import Any

import numpy as np

from unitlik.adapters.common import design_matrix, make_source, own_copy, reported_by
from unitlik.adapters.formula import column_names
from unitlik.adapters.generic import generic_source
from unitlik.adapters.links import convert_link, distribution_link
from unitlik.likelihood.base import Parameter
from unitlik.likelihood.source import AsFitted, Source
from unitlik.models.regressions.categories import Multinomial, Ordered
from unitlik.models.regressions.compound import Block, compound
from unitlik.models.regressions.continuous import Beta, StudentT, share_columns
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.design import Predictor
from unitlik.numerics.tolerances import ROUNDING


def _label(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def multinomial_source(results: Any) -> Source:
    model, response = results.model, str(results.model.endog_names)
    if not (np.isin(model.wendog, (0, 1)).all() and (model.wendog.sum(axis=1) == 1).all()):
        raise ValueError("Each row of an MNLogit response must be in exactly one category. Give each its own row.")
    outcomes = [_label(model._ynames_map[place]) for place in range(model.J)]
    # A formula turns the level b of y into a column y[b].
    wrapped = all(str(each).startswith(f"{response}[") and each.endswith("]") for each in outcomes)
    outcomes = [each[len(response) + 1 : -1].removeprefix("T.") for each in outcomes] if wrapped else outcomes
    design, names = design_matrix(model), column_names(model)
    blocks = [Block.linear([f"{response}={outcome}:{name}" for name in names], design) for outcome in outcomes[1:]]
    data = {"y": np.array(model.endog, int)}
    likelihood = compound(Multinomial(outcomes), data, blocks, own_copy(results.params).ravel("F"))
    return make_source(results, likelihood, f"MNLogit, against {response}={outcomes[0]}")


def ordered_source(results: Any) -> Source:
    model, y = results.model, np.array(results.model.endog, int)
    if model.exog is None:  # only cuts, so there is no regression
        return generic_source(results)
    design = design_matrix(model)
    offset = None if model.offset is None else own_copy(model.offset)
    if offset is not None and len(offset) != len(y):
        raise ValueError("The offset still has rows that the fit dropped. Drop them from the data and fit again.")
    cuts = [Block([Parameter(str(name))]) for name in model.exog_names[design.shape[1] :]]
    outcomes = [_label(each) for each in np.asarray(model.labels).tolist()]
    density = Ordered(outcomes, distribution_link(model.distr))
    likelihood = compound(density, {"y": y}, [Block.linear(column_names(model), design, offset), *cuts], results.params)
    name = getattr(model.distr, "dist", model.distr).name
    title = "OrderedModel, " + {"norm": "probit", "logistic": "logit"}.get(name, name)
    return make_source(results, likelihood, title, natural_focus=likelihood.names[0])


def beta_source(results: Any) -> Source:
    model, names = results.model, column_names(results.model)
    y, design = own_copy(model.endog), own_copy(model.exog_precision).reshape(len(model.endog), -1)
    shared = design.shape[1] == 1 and (design == 1).all()
    precision = Block([Parameter(str(name)) for name in model.exog_names[len(names) :]], None if shared else design)
    density = Beta(convert_link(model.link), convert_link(model.link_precision))
    blocks = [Block.linear(names, design_matrix(model)), precision]
    _refuse_perfect_fit(density.link.predictor(y), blocks[0], "the precision is infinite")
    return make_source(results, compound(density, share_columns(y), blocks, results.params), "BetaModel")


@quiet
def student_source(results: Any) -> Source:
    model, start = results.model, own_copy(results.params)
    y, centre = own_copy(model.endog), Block.linear(column_names(model), design_matrix(model))
    residuals = np.abs(_refuse_perfect_fit(y, centre, "scale = 0"))
    known_df = None if model.fix_df is False else float(model.fix_df)
    # With fewer than p / (n - p) degrees of freedom, any exact fit to p rows has an infinite likelihood.
    width = len(centre.parameters)
    least_df = 2 * width / (len(y) - width)
    shapes = [Block([Parameter("df", least_df, is_scale=True)])] * (known_df is None)
    # statsmodels uses the size of the scale, and lets its sign wander.
    signs = np.r_[np.ones(len(start) - 1), np.copysign(1, start[-1])]
    density = StudentT(float(1.5 * np.median(residuals) or residuals.mean()), known_df)
    likelihood = compound(density, {"y": y}, [centre, *shapes, Block([Parameter.scale("scale")])], start * signs)
    reported = reported_by(results)
    if reported is not None:
        reported = reported._replace(params=start * signs, covariance=reported.covariance * np.outer(signs, signs))
    title = "TLinearModel" if known_df is None else f"TLinearModel, {known_df:g} degrees of freedom"
    return make_source(results, likelihood, title, reported=reported, as_fitted=AsFitted(likelihood, start * signs))


def _refuse_perfect_fit(target: Array, block: Block, sign: str) -> Array:
    """Return the least-squares residuals, unless they are all 0."""
    predictor = Predictor(slice(0, len(block.parameters)), block.design)
    residuals = target - block.design @ predictor.closest(target)
    if not np.abs(residuals).max() > ROUNDING * np.abs(target).max():
        raise ValueError(
            f"The model fits the data perfectly ({sign}), so the likelihood has no maximum. Fit fewer terms."
        )
    return residuals
