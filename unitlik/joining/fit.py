"""`joint`: the product of several fits that share some parameters."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from unitlik.adapters.covariates import response_and_covariates
from unitlik.api import source_of
from unitlik.checks.reduced import portable
from unitlik.display.text import Summary
from unitlik.errors import suggestion
from unitlik.focus.base import LinearFocus
from unitlik.focus.parser import Node, parse
from unitlik.inference.default_reference import profile_reference
from unitlik.inference.profile import Profile
from unitlik.joining.reference import JointReference
from unitlik.joining.repeats import refuse_imputations
from unitlik.joining.rows import JointRows, stacked_labels
from unitlik.joining.subjects import Subjects
from unitlik.likelihood.base import Parameter
from unitlik.likelihood.source import Source
from unitlik.models.product import JointLikelihood, Part
from unitlik.numerics.arrays import Array, quiet
from unitlik.results.fit import Fit
from unitlik.wording import listing

Sources = Mapping[Hashable, Source]
Shared = dict[tuple[Hashable, str], str]
"""(fit, its name for a parameter) -> the common name."""


class JointFit(Fit):
    """A product of fits, made by :func:`unitlik.joint`."""

    @property
    @quiet
    def bse(self) -> pd.Series:
        """Standard errors that allow for matched subjects, and for the fits' own scales and robust covariances."""
        errors = super().bse
        if self.source.robust or self.source.clusters is not None:
            likelihood = self.source.likelihood
            for place in np.flatnonzero(np.isfinite(errors)):
                focus = LinearFocus(likelihood.names[place], np.eye(len(errors))[place])
                reference = profile_reference(self.source, Profile(likelihood, focus, [self._mode]))
                errors.iloc[place] *= np.sqrt(reference.variance_ratio)
        return errors

    def summary(self) -> Summary:
        """Return each fit's model, and the estimates and their standard errors."""
        plain = super().summary()
        return replace(plain, title="Joint fit", facts=[*plain.facts[:1], *self.source.parts, *plain.facts[1:]])


@quiet
def joint(
    fits: Mapping[Hashable, Any] | Sequence[Any],
    common: Any = (),
    *,
    by: Any = None,
    conditional: bool | None = None,
    independent: bool = False,
) -> JointFit:
    """Multiply the likelihoods of several fits, with some parameters common to them and the rest their own.

    A fit's own parameters are called ``"trial.age"`` and so on. Units are the rows, labelled (source, row), or
    with ``contributions(by="source")`` the fits themselves.

    Parameters
    ----------
    fits
        A dict from names to statsmodels results or unitlik's own fits, of any families. In a list, they are
        named "fit1", "fit2" and so on.
    common
        The names of the shared parameters. Where fits name one differently, pass a dict such as
        ``{"effect": {"trial": "arm", "cohort": "exposed"}}``.
    by
        For fits to the same subjects, the column that identifies them, or a dict with one for each fit.
        Subjects are then the default units, and intervals take the sandwich adjustment. Subjects given later,
        as ``contributions(by=...)``, do the same, and fits to the same rows of one table are matched by row.
    conditional
        Whether each fit to the same subjects is conditional on the other's response, so that the product is
        a true likelihood and needs no adjustment. The default reads this from the formulas.
    independent
        True says that the fits share no subjects, whatever their tables and units suggest.

    Returns
    -------
    JointFit

    Examples
    --------
    >>> import statsmodels.api as sm, statsmodels.formula.api as smf, unitlik
    >>> firms = sm.datasets.grunfeld.load_pandas().data.groupby("firm")
    >>> fits = {name: smf.ols("invest ~ value", firms.get_group(name)).fit() for name in ["IBM", "Chrysler"]}
    >>> both = unitlik.joint(fits, common=["value"])
    >>> list(both.params.index)
    ['value', 'IBM.Intercept', 'IBM.sigma', 'Chrysler.Intercept', 'Chrysler.sigma']
    >>> list(both.contributions("value", by="source").units.index)
    ['IBM', 'Chrysler']
    """
    if isinstance(fits, list | tuple):
        fits = {f"fit{number}": each for number, each in enumerate(fits, 1)}
    if not isinstance(fits, Mapping) or not fits:
        raise TypeError("joint takes a dict of one or more fits, such as {'trial': results1, 'cohort': results2}.")
    if independent and (by is not None or conditional is not None):
        raise ValueError("independent=True says that the fits share no subjects, so leave out by= and conditional=.")
    sources = {name: _source(name, each) for name, each in fits.items()}
    shared = _shared(sources, common)
    if shared and by is None and not independent:
        refuse_imputations(sources)
    parameters, parts = _parts(sources, shared)
    names = [each.name for each in parameters]
    derived = dict(_derived(parts, names))
    likelihood = JointLikelihood(parts, parameters, derived, np.zeros(len(names)))

    rows, common_names = JointRows(sources), list(dict.fromkeys(shared.values()))
    variables = [(set(), set()) if isinstance(each, Fit) else response_and_covariates(each) for each in fits.values()]
    subjects = Subjects(sources, variables, rows, by, conditional, bool(independent))
    nouns = {each.unit_noun for each in sources.values()}
    source = Source(
        likelihood,
        rows,
        f"Product of {listing([str(name) for name in sources])}, with {listing(common_names) or 'nothing'} in common",
        natural_focus=_natural_focus(parts[0], next(iter(sources.values())), names, common_names),
        robust="fits' own" if any(each.has_own_variance for each in sources.values()) else None,
        notes=tuple(_notes(sources, shared)),
        unit_noun=nouns.pop() if len(nouns) == 1 else "unit",
        regroup=subjects.grouped,
        parts=tuple((str(name), each.description) for name, each in sources.items()),
        own_reference=JointReference({name: portable(each) for name, each in sources.items()}),
        **_terms(sources, parts),
    )
    return JointFit(subjects.declared(source))


def _source(name: Hashable, results: Any) -> Source:
    try:
        return source_of(results)
    except (TypeError, ValueError) as error:
        raise type(error)(f"In the fit {name!r}: {error}") from error


def _shared(sources: Sources, common: Any) -> Shared:
    shared: Shared = {}
    for name in [common] if isinstance(common, str) else () if common is None else common:
        if isinstance(common, Mapping):
            if not isinstance(common[name], Mapping):
                raise TypeError(f"common[{name!r}] must be a dict from each fit's name to its own name for {name}.")
            owners = dict(common[name])
        else:
            owners = {fit: name for fit, source in sources.items() if name in source.likelihood.names}
            if len(owners) < min(2, len(sources)):
                owners = dict.fromkeys(sources, name)
        for fit, own in owners.items():
            if fit not in sources:
                raise ValueError(f"common names a fit {fit!r} that is not there. {suggestion(fit, sources)}")
            known = sources[fit].likelihood.names
            if own not in known:
                raise ValueError(
                    f"The fit {fit!r} has no parameter {own!r} to share. {suggestion(own, known)} If the fits name it "
                    f"differently, pass common={{{name!r}: {{{fit!r}: ..., ...}}}}."
                )
            if known.count(own) > 1 or shared.get((fit, own), name) != name:
                raise ValueError(f"In the fit {fit!r}, {own!r} stands for two parameters. Give each its own name.")
            shared[fit, own] = str(name)
    return shared


def _parts(sources: Sources, shared: Shared) -> tuple[tuple[Parameter, ...], list[Part]]:
    """Return the parameters, with the common ones first, and each fit as a part of the product."""
    common = list(dict.fromkeys(shared.values()))
    parameters, parts, n_terms = [Parameter(name) for name in common], [], 0
    for fit, source in sources.items():
        places = []
        for own in source.likelihood.parameters:
            if (fit, own.name) in shared:
                places.append(common.index(shared[fit, own.name]))
                old = parameters[places[-1]]
                parameters[places[-1]] = Parameter(
                    old.name, max(old.lower, own.lower), min(old.upper, own.upper), old.is_scale or own.is_scale
                )
            else:
                places.append(len(parameters))
                parameters.append(replace(own, name=f"{fit}.{own.name}"))
        parts.append(Part(fit, source.likelihood, np.array(places), n_terms + np.arange(source.likelihood.n_terms)))
        n_terms += source.likelihood.n_terms
    for each in parameters[: len(common)]:
        if not each.lower < each.upper:
            raise ValueError(f"The fits' bounds leave {each.name!r} no room to be common. Widen them.")
    return tuple(parameters), parts


def _derived(parts: list[Part], names: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each fit's further names, such as its "scale", in terms of the joint parameters."""

    def written(node: Node, places: Array) -> str:
        if node.kind in ("number", "parameter"):
            return f"({node.arguments[0]!r})" if node.kind == "number" else f"`{names[places[node.arguments[0]]]}`"
        inner = [written(each, places) for each in node.arguments]
        return f"({inner[0]} {node.kind} {inner[1]})" if len(inner) == 2 else f"{node.kind}({inner[0]})"

    for part in parts:
        for name, text in part.likelihood.structure.derived.items():
            yield f"{part.name}.{name}", written(parse(text, part.likelihood.names, {}), part.places)


def _natural_focus(first: Part, source: Source, names: list[str], common: list[str]) -> str:
    """Return the first common parameter that is no intercept, or else the first fit's own focus."""
    own = first.likelihood.names
    fallback = names[first.places[own.index(source.natural_focus) if source.natural_focus in own else 0]]
    return next((name for name in common if name not in ("Intercept", "const")), common[0] if common else fallback)


def _notes(sources: Sources, shared: Shared) -> Iterator[str]:
    for name in dict.fromkeys(shared.values()):
        owners = {fit for (fit, _), each in shared.items() if each == name}
        if others := [str(fit) for fit in sources if fit not in owners]:
            yield f"The common parameter {name} is not in {listing(others)}."
    for fit, source in sources.items():
        yield from (f"{fit}: {note}" for note in source.notes)


def _terms(sources: Sources, parts: list[Part]) -> dict[str, Any]:
    """Return how rows make terms, if in some fit they do not one for one."""
    if all(each.term_of_row is None and each.term_labels is None for each in sources.values()):
        return {}
    pairs = zip(parts, sources.values(), strict=True)
    of_row = [part.terms if each.term_of_row is None else part.terms[each.term_of_row] for part, each in pairs]
    labels = {fit: each.rows.labels if each.term_labels is None else each.term_labels for fit, each in sources.items()}
    return {"term_of_row": np.concatenate(of_row), "term_labels": stacked_labels(labels)}
