"""The terms of a formula, read from the names of its coefficients, and `term`, which names one as a focus."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unitlik.errors import suggestion
from unitlik.focus.base import Focus, FocusRequest
from unitlik.likelihood.source import Source

_INTERCEPT = re.compile(r"(.*[._])?(Intercept|const)|effect")
# The category of a multinomial coefficient, as in "y=2:x".
_CATEGORY = re.compile(r"[^:(\[]*=[^:]*:")
# A level or a spline's column, as in "[T.b]" or "[0]". It ends at the bracket that closes its factor.
_LEVEL = re.compile(r"""\[(?!['"]).*?\](?=:|$)""")
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")


class ModelTerm(NamedTuple):
    factors: tuple[str, ...]
    places: list[int]
    """The positions of its coefficients."""

    @property
    def name(self) -> str:
        return ":".join(self.factors)

    def contains(self, other: "ModelTerm") -> bool:
        """Return whether this is an interaction that has all the other's factors."""
        return set(other.factors) < set(self.factors)


def factors_of(name: str) -> tuple[str, ...]:
    """Return the factors in a coefficient's name, without their levels.

    >>> factors_of("C(age, Treatment('a:b'))[T.(40, 60]]:bs(x, df=3)[0]")
    ("C(age, Treatment('a:b'))", 'bs(x, df=3)')
    """
    category = _CATEGORY.match(name)
    factors, depth, place = [""], 0, category.end() if category else 0
    while place < len(name):
        level = None if depth else _LEVEL.match(name, place)
        quoted = _QUOTED.match(name, place)
        text = name[place] if (whole := level or quoted) is None else whole.group()
        depth += (text == "(") - (text == ")")
        if text == ":" and not depth:
            factors.append("")
        elif level is None:
            factors[-1] += text
        place += len(text)
    return tuple(factors)


def model_terms(source: Source) -> list[ModelTerm]:
    """Return the terms in the order of their coefficients, without intercepts, cut points and variances."""
    likelihood, found = source.likelihood, dict[tuple[str, ...], list[int]]()
    places = range(len(likelihood.parameters))
    others = set(likelihood.structure.variance_parameters)
    if source.design is not None:
        others |= {place for each in source.design.predictors if each.design is None for place in places[each.slots]}
    for place, parameter in enumerate(likelihood.parameters):
        factors = factors_of(parameter.name)
        if place not in others and not parameter.is_scale and not _INTERCEPT.fullmatch(":".join(factors)):
            found.setdefault(factors, []).append(place)
    return [ModelTerm(*each) for each in found.items()]


def find_term(name: str, source: Source) -> ModelTerm | None:
    """Return the term with this name, or else the terms of these variables together, as in C(race) or bs(age)."""
    wanted, terms = [_squeezed(each) for each in factors_of(name)], model_terms(source)
    for term in terms:
        if sorted(map(_squeezed, term.factors)) == sorted(wanted):
            return term
    reads = [re.compile(rf"(?<![\w.]){re.escape(each.strip())}(?![\w.(])") for each in factors_of(name)]
    found = [
        term
        for term in terms
        if len(term.factors) == len(reads)
        and all(any(read.search(factor) for factor in term.factors) for read in reads)
        and all(any(read.search(factor) for read in reads) for factor in term.factors)
    ]
    return found[0] if len(found) == 1 else _together(found) if found else None


def bare_term(text: str, source: Source) -> ModelTerm | None:
    """Return the term that some text names, unless it is a parameter, or a variable inside a parameter's name."""
    likelihood = source.likelihood
    if text.strip() in (*likelihood.names, *likelihood.structure.derived):
        return None
    if "]" in text and any(name.endswith("]") and name in text for name in likelihood.names):
        return None  # an expression in levels, such as g[T.b] - g[T.c]
    term = find_term(text, source)
    # "age" does not stand for np.log(age), but it does for the levels of C(age) or the columns of bs(age).
    has_levels = term is not None and all(
        likelihood.names[each].endswith("]") or ":" in term.name for each in term.places
    )
    return term if has_levels else None


def _squeezed(factor: str) -> str:
    return "".join(factor.split())


def _together(terms: Sequence[ModelTerm]) -> ModelTerm:
    places = sorted({place for each in terms for place in each.places})
    return ModelTerm((" + ".join(each.name for each in terms),), places)


@dataclass(frozen=True)
class TermRequest(FocusRequest):
    names: tuple[str, ...]

    def find(self, source: Source) -> ModelTerm:
        names, found = source.likelihood.names, []
        for name in self.names:
            term = ModelTerm((name,), [names.index(name)]) if name in names else find_term(name, source)
            if term is None:
                known = [each.name for each in model_terms(source)]
                raise ValueError(f"The model has no term {name!r}. {suggestion(name, known)}")
            found.append(term)
        return found[0] if len(found) == 1 else _together(found)

    def resolve(self, source: Source) -> Focus:
        raise ValueError("A whole term cannot be one of a pair of foci. Ask for it alone, or name one coefficient.")


def term(name: str | Sequence[str]) -> FocusRequest:
    """Focus on a whole factor, spline or interaction.

    Its coefficients are t times their estimates, and the rest are profiled. So the estimate is 1, and t = 0 is the
    model without the term: ``at([0])`` splits minus half the likelihood ratio among the units, and ``test(0)`` has
    the term's degrees of freedom.

    Parameters
    ----------
    name
        The term as the formula has it, such as ``"C(race)"`` or ``"arm:site"``, or only its variable. A list of
        terms or coefficients takes them together, as for the dummies of a fit from arrays.

    Examples
    --------
    >>> import statsmodels.api as sm, statsmodels.formula.api as smf, unitlik
    >>> fit = smf.ols("invest ~ value + firm", sm.datasets.grunfeld.load_pandas().data).fit()
    >>> c = fit.contributions(unitlik.term("firm"))
    >>> round(c.estimate, 6), round(c.test(0).statistic, 2)
    (1.0, 15.83)
    """
    names = (name,) if isinstance(name, str) else tuple(name) if isinstance(name, Sequence) else ()
    if not names or not all(isinstance(each, str) for each in names):
        raise TypeError(f"Name the term with a string, such as 'race', or with a list of them, not {name!r}.")
    return TermRequest(names)
