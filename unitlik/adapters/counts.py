"""Count models with a dispersion, extra zeros, a hurdle or truncation."""

from dataclasses import replace
from typing import Any

import numpy as np

from unitlik.adapters.agreement import data_changed
from unitlik.adapters.common import design_matrix, first_slope, make_source, own_copy, total_offset
from unitlik.adapters.formula import column_names
from unitlik.adapters.linear import regression_source
from unitlik.adapters.rows import ModelRows
from unitlik.errors import UnsupportedFitError
from unitlik.likelihood.source import AsFitted, Source
from unitlik.models.regressions import counts, families
from unitlik.models.regressions.compound import Block, Compound, compound
from unitlik.models.regressions.count_laws import CountLaw, GeneralizedPoissonLaw, NegativeBinomialLaw, PoissonLaw
from unitlik.models.regressions.glm import check_response
from unitlik.numerics.arrays import Array
from unitlik.numerics.links import Log, Logit, Probit


def _law(model: Any) -> CountLaw:
    match type(model).__name__:
        case "NegativeBinomial":
            return NegativeBinomialLaw(float(model.loglike_method[-1]))
        case "NegativeBinomialP":
            return NegativeBinomialLaw(float(model.parameterization))
        case "GeneralizedPoisson":
            return GeneralizedPoissonLaw(float(model.parameterization + 1))
    return PoissonLaw()


def _response(model: Any) -> Array:
    y = own_copy(model.endog)
    check_response(families.Poisson(Log()), y)
    return y


def _blocks(law: CountLaw, names: list[str], design: Array, offset: Array | None, prefix: str = "") -> list[Block]:
    shapes = [Block([replace(shape, name=prefix + shape.name)]) for shape in law.shapes]
    return [Block.linear(names, design, offset), *shapes]


def _main_blocks(model: Any, law: CountLaw) -> list[Block]:
    return _blocks(law, column_names(model), design_matrix(model), total_offset(model))


def _source(results: Any, likelihood: Compound, title: str = "", **overrides: Any) -> Source:
    focus = first_slope(results.model, likelihood.names[likelihood.predictors[0].slots])
    return make_source(results, likelihood, title or type(results.model).__name__, natural_focus=focus, **overrides)


def count_source(results: Any) -> Source:
    """NegativeBinomial, NegativeBinomialP and GeneralizedPoisson."""
    model, method = results.model, getattr(results.model, "loglike_method", None)
    title = f"NegativeBinomial ({method})" if method else ""
    if method == "geometric":
        family = families.FixedNegativeBinomial(Log(), 1.0)
        return regression_source(results, family, title, {"offset": total_offset(model)})
    law, y = _law(model), _response(model)
    likelihood = compound(counts.Counts(law, y), counts.count_columns(y), _main_blocks(model, law), results.params)
    return _source(results, likelihood, title)


def zero_inflated_source(results: Any) -> Source:
    model = results.model
    law, y = _law(model.model_main), _response(model)
    density = counts.ZeroInflated(law, y, Logit() if model.inflation == "logit" else Probit())
    inflation = Block.linear(model.exog_names[: model.k_inflate], own_copy(model.exog_infl).reshape(len(y), -1))
    blocks = [*_main_blocks(model, law), inflation]
    order = np.roll(np.arange(len(blocks)), 1).tolist()
    return _source(results, compound(density, counts.count_columns(y), blocks, results.params, order))


def truncated_source(results: Any) -> Source:
    model = results.model
    law, y, limit = _law(model.model_main), _response(model), int(model.truncation)
    density = counts.Counts(law, y) if limit < 0 else counts.Truncated(law, y, limit)
    likelihood = compound(density, counts.count_columns(y), _main_blocks(model, law), results.params)
    kept = model.data.endog > limit
    if not np.array_equal(model.data.endog[kept], y):
        raise data_changed("the response is not what the model was given")
    notes = [f"The model leaves out {(~kept).sum():,} rows with a count of {limit} or less."] * (not kept.all())
    overrides: dict[str, Any] = {"rows": ModelRows(model, kept)}
    if hasattr(model, "exposure") and not np.array_equal(model.exposure, model.model_main.exposure):
        remedy = "Fit with offset=log(exposure) in its place."
        if results.cov_type != "nonrobust":
            raise UnsupportedFitError(f"statsmodels takes the log of a truncated model's exposure twice. {remedy}")
        notes.append(f"statsmodels took the log of the exposure twice, so its estimates are not these. {remedy}")
        overrides |= {"reported": None, "converged": True, "as_fitted": AsFitted(None)}
    return _source(results, likelihood, notes=notes, **overrides)


def hurdle_source(results: Any) -> Source:
    model = results.model
    law, zero_law, y = _law(model.model2.model_main), _law(model.model1.model_main), _response(model)
    design, width = design_matrix(model), model.exog.shape[1]
    # statsmodels forgets the columns' names, and prints const, x1, x2, ... and the same after "zm_".
    printed = [str(name) for name in model.exog_names]
    zero_names, names = printed[:width], printed[width + len(zero_law.shapes) :][:width]
    blocks = _blocks(law, names, design, None)
    first, blocks = len(blocks), blocks + _blocks(zero_law, zero_names, design, None, "zm_")
    order = np.roll(np.arange(len(blocks)), -first).tolist()
    likelihood = compound(counts.Hurdle(law, y, zero_law), counts.count_columns(y), blocks, results.params, order)

    own = column_names(model)
    meanings = dict(zip([*own, *(f"zm_{name}" for name in own)], names + zero_names, strict=True))
    derived = {name: f"`{meant}`" for name, meant in meanings.items() if name not in likelihood.names}
    misleading = [
        f"{meant} is {name}" for name, meant in zip(own, names, strict=True) if meant != name and meant in own
    ]
    notes = [f"statsmodels renames this model's columns, and its names hold here: {', '.join(misleading)}."]
    focus = first_slope(model, [name if name in derived else meanings[name] for name in own])
    title, likelihood = "HurdleCountModel", replace(likelihood, derived=derived)
    return make_source(results, likelihood, title, natural_focus=focus, notes=notes if misleading else ())
