"""`report`: one self-contained HTML page on a fit."""

import os
import platform
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from unitlik.api import source_of
from unitlik.display.text import render
from unitlik.errors import SearchError
from unitlik.focus.resolve import resolve_focus
from unitlik.likelihood.capabilities import baselines_of
from unitlik.likelihood.source import Source
from unitlik.numerics.progress import counting, shows_progress
from unitlik.results.arguments import By, FocusLike
from unitlik.results.build import build
from unitlik.results.contributions import Contributions
from unitlik.results.fit import Fit
from unitlik.results.surface import Surface

MOST_FOCI = 30


@shows_progress
def report(
    results: Any,
    path: str | os.PathLike[str] = "report.html",
    focus: FocusLike | Sequence[FocusLike] | None = None,
    *,
    by: By | None = None,
    alpha: float = 0.05,
    title: str | None = None,
    **options: Any,
) -> Path:
    """Write a page with the verdict, the estimates, what the scan found, and the detail behind any finding.

    Parameters
    ----------
    results
        A fit, or a :class:`Contributions`.
    path
        The file to write. One that exists is replaced.
    focus
        A focus, or a list of them for a section each. The default is the first 30 coefficients, with a
        section only where there is something to see.
    by, **options
        As for :func:`contributions`.
    alpha
        One minus the level of the intervals.
    title
        The page's heading. The default describes the model.

    Returns
    -------
    pathlib.Path
        The file written.
    """
    # Imported here so that `import unitlik` loads no plotting library.
    from unitlik.report_page import Page

    path = Path(path)
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"The report cannot be written to {str(path)!r}. Name a file in a folder that exists.")
    arguments = {"focus": focus, "by": by, **options}
    skipped, left_out = [], 0
    if isinstance(results, Surface):
        raise TypeError("A report has no page for a Surface. Pass the fit, with the two foci as a list.")
    if isinstance(results, Contributions):
        if any(value is not None for value in arguments.values()):
            raise ValueError("A Contributions already has its focus, units and method. Pass the fit to choose others.")
        source, page = results._analysis.source, Page(1, 0, alpha, were_asked_for=True)
        page.add(results)
    else:
        # A statsmodels fit is read once for all the foci.
        source = source_of(results, options.pop("resolution", None) if not isinstance(results, Fit) else None)
        contributions: Callable[..., Any] = (
            results.contributions if isinstance(results, Fit) else partial(build, source)
        )
        foci = _coefficients(source) if focus is None else list(focus) if isinstance(focus, list | tuple) else [focus]
        if not foci or (focus is not None and len(foci) > MOST_FOCI):
            raise ValueError(f"A report covers 1 to {MOST_FOCI} foci, and {len(foci)} were given.")
        foci, left_out = foci[:MOST_FOCI], max(len(foci) - MOST_FOCI, 0)
        intercepts = _intercepts(source) if focus is None and len(foci) > 1 else []
        are_intercepts = [each in intercepts for each in foci]
        page = Page(len(foci), sum(are_intercepts), alpha, were_asked_for=focus is not None)
        for each, intercept in zip(counting(foci, "report"), are_intercepts, strict=True):
            try:
                page.add(contributions(each, by=by, **options), intercept)
            except (ValueError, SearchError) as error:
                # One inestimable coefficient must not cost the user the others.
                skipped.append((each, error))
        if skipped and (focus is not None or not page.lines):
            raise skipped[0][1]

    given = arguments | {"alpha": None if alpha == 0.05 else alpha, "title": title}
    keywords = [f"{name}={_brief(value)}" for name, value in given.items() if value is not None]
    first = repr(results) if isinstance(results, Contributions) else f"<{source.description}>"
    html = render(
        "report.html",
        title=title or source.description,
        page=page,
        skipped=skipped,
        left_out=left_out,
        level=f"{100 * (1 - alpha):g}%",
        call=f"unitlik.report({', '.join([first, repr(path.name), *keywords])})",
        versions={"Python": platform.python_version()}
        | {name: version(name) for name in ("unitlik", "statsmodels", "numpy", "scipy", "pandas", "matplotlib")},
    )
    path.write_text(html, encoding="utf-8")
    return path


def _coefficients(source: Source) -> list[Any]:
    """Return the fit's natural focus, then its other coefficients, with any before that one (the intercept) last."""
    likelihood, natural = source.likelihood, source.natural_focus
    names = [each.name for each in likelihood.parameters if not each.is_scale] or likelihood.names
    if isinstance(natural, str) and natural in names:
        return names[names.index(natural) :] + names[: names.index(natural)]
    if natural is None or source.named_foci:
        return list(source.named_foci or names)
    covered = resolve_focus(natural, source).parameter
    return [natural, *(name for name in names if likelihood.names.index(name) != covered)]


def _intercepts(source: Source) -> list[str]:
    """Return the parameters that by themselves raise all rows alike, and any cuts between categories."""
    likelihood = source.likelihood
    baselines = baselines_of(likelihood, np.arange(len(likelihood.names)))
    places = [int(each.argmax()) for each in baselines if np.count_nonzero(each) == 1]
    return [likelihood.names[place] for place in (*places, *likelihood.structure.cuts)]


def _brief(value: Any) -> str:
    """Write an argument as it was typed, where that is short and holds no data."""
    if isinstance(value, list | tuple) and len(value) <= MOST_FOCI:
        return f"[{', '.join(map(_brief, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {_brief(each)}' for key, each in value.items())}}}"
    if hasattr(value, "dist"):  # a frozen scipy.stats distribution
        arguments = [*map(repr, value.args), *(f"{name}={each!r}" for name, each in value.kwds.items())]
        return f"{value.dist.name}({', '.join(arguments)})"
    if hasattr(value, "shape") or isinstance(value, list | tuple) or " at 0x" in repr(value):
        return f"<{getattr(value, '__name__', type(value).__name__).strip('<>')}>"
    return repr(value)
