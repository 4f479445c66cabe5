"""`MetaFit`: a fit whose units are studies."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from unitlik.checks.forest import OwnEffects
from unitlik.checks.unit_table import SUPPORT
from unitlik.inference.reference import ReferenceDistribution
from unitlik.likelihood.source import Source
from unitlik.likelihood.units import Units
from unitlik.likelihood.wrappers import Penalised
from unitlik.meta.forests import on_scale_of, study_counts
from unitlik.meta.model import studies_alone
from unitlik.meta.study_table import StudyTable
from unitlik.models.studies.pooled import MetaAnalysis
from unitlik.models.studies.reporting import Chance, ReportingChance
from unitlik.numerics.arrays import Array, quiet
from unitlik.results.arguments import FocusLike
from unitlik.results.contributions import Contributions
from unitlik.results.fit import Fit
from unitlik.tables.cells import folded

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_STUDY_CURVES = 26
_SELECTED = "Each study's likelihood is multiplied by the chance of its report that you assumed."


def report_rows(study_table: StudyTable, clean: pd.DataFrame) -> list[dict[Any, Any]]:
    """Return each row for a user's function: its cells under the user's names, and the clean ones under ours."""
    names = list(study_table.cells.columns)
    return [
        {**dict(zip([*map(folded, names), *names], cells * 2, strict=True)), **cleaned}
        for cells, cleaned in zip(study_table.cells.to_numpy(object).tolist(), clean.to_dict("records"), strict=True)
    ]


class MetaFit(Fit):
    """A meta-analysis. Its ``params`` are ``effect``, any moderators' coefficients, and ``tau`` if it is random."""

    def __init__(self, source: Source, reports: pd.DataFrame) -> None:
        super().__init__(replace(source, alone=self._own_effects))
        self._reports = reports

    @property
    def _pooled(self) -> MetaAnalysis:
        likelihood = self.source.likelihood
        pooled = likelihood.whole if isinstance(likelihood, Penalised) else likelihood
        assert isinstance(pooled, MetaAnalysis)
        return pooled

    @property
    def _study_table(self) -> StudyTable:
        assert isinstance(self.source.rows, StudyTable)
        return self.source.rows

    def studies(self, alpha: float | None = None) -> pd.DataFrame:
        """Return what each study says alone: the ``peak`` of its own likelihood, and ``lower`` and ``upper``.

        They are on the scale of ``effect``. The interval is the 2-unit support, or with `alpha` the
        likelihood-ratio confidence interval. A study with a flat likelihood has no peak.
        """
        drop = SUPPORT if alpha is None else ReferenceDistribution().drop(alpha)
        return studies_alone(self._pooled.studies, self._study_table.studies.copy(), drop)

    def plot(self, ax: "Axes | None" = None, *, focus: FocusLike | None = None, **options: Any) -> "Axes":
        """Draw the studies' curves. This is short for ``contributions(focus).plot(ax, **options)``."""
        return self.contributions(focus).plot(ax, **options)

    def plot_forest(self, ax: "Axes | None" = None, *, focus: FocusLike | None = None, **options: Any) -> "Axes":
        """Draw each study alone, above the pooled interval, or with moderators beside its fitted effect.

        The options are those of :meth:`Contributions.plot_forest`.
        """
        from unitlik.display.frames.forests import Choices, plot_fitted

        pooled = self._pooled
        if focus is not None or pooled.names[: pooled.width] == ["effect"]:
            return self.contributions(focus).plot_forest(ax, **options)
        if "kind" in options:
            raise TypeError("With moderators, kind needs a focus. Pass focus=, or leave it out.")
        choices, fitted = Choices(**options), pooled.design @ self._mode.theta[: pooled.width]
        name = next(
            (name for name, text in pooled.derived.items() if text == "effect" and name != "Intercept"), "effect"
        )
        studies = self._with_counts(self.studies(choices.alpha).to_numpy())
        return plot_fitted(self.contributions()._analysis, studies, fitted, name.replace("_", " "), choices, ax)

    def _own_effects(self, wanted: OwnEffects, units: Units) -> pd.DataFrame | None:
        """Return each study's own effect and its counts, if the focus is the effect and the units are studies."""
        is_moderated = self._pooled.names[: self._pooled.width] != ["effect"]
        if is_moderated or wanted.focus.parameter != 0 or units.codes is not None:
            return None
        effects = self.studies(wanted.alpha).to_numpy()
        return self._with_counts(on_scale_of(wanted.focus, effects, len(self._mode.theta)))

    def _with_counts(self, effects: Array) -> pd.DataFrame:
        table = pd.DataFrame(effects, self._study_table.studies, ["estimate", "lower", "upper"])
        for name, counts in study_counts(self._reports, self._study_table.codes).items():
            table[name] = counts
        return table

    def with_reporting(self, chance: Chance | None) -> "MetaFit":
        """Return the fit in which each study's likelihood is multiplied by the chance that it reported this.

        Parameters
        ----------
        chance
            ``chance(summary, params)`` returns a probability. `summary` maps the table's columns to one
            study's values, or for a study of two rows maps "control" and "treated" to such rows. `params` maps
            the names in :attr:`params` to numbers. A chance that ignores `params` changes no curve.

        Examples
        --------
        >>> from scipy.special import expit
        >>> import unitlik
        >>> table = {"study": ["A", "B"], "estimate": [0.5, 0.3], "se": [0.2, 0.2]}
        >>> fit = unitlik.meta.estimates(table, effects="common")
        >>> moved = fit.with_reporting(lambda summary, params: expit(5 * (summary["estimate"] - params["effect"])))
        >>> print(round(fit.params["effect"], 3), round(moved.params["effect"], 3))
        0.4 0.319
        """
        notes = tuple(note for note in self.source.notes if note != _SELECTED)
        source = replace(self.source, likelihood=self._pooled, notes=notes)
        if chance is not None:
            if not callable(chance):
                raise TypeError(f"The chance of reporting must be a function of (summary, params), not {chance!r}.")
            selected = Penalised(ReportingChance(self._pooled, self._summaries(), chance))
            impossible = np.isinf(selected.penalty.terms(selected.start[None])[0])
            if impossible.any():
                raise ValueError(
                    f"The chance of reporting is 0 for study {self._study_table.studies[impossible].tolist()[0]!r} "
                    "near the estimates, yet the study did report this. Use a smooth function that stays above 0."
                )
            source = replace(source, likelihood=selected, notes=(*notes, _SELECTED))
        return type(self)(source, self._reports)

    def _summaries(self) -> list[tuple[Any, Any]]:
        study_table = self._study_table
        rows = report_rows(study_table, self._reports)
        if len(rows) == len(study_table.studies):
            return list(zip(study_table.studies.tolist(), rows, strict=True))
        arms: list[dict[str, Any]] = [{} for _ in study_table.studies]
        for study, row in zip(study_table.codes, rows, strict=True):
            arms[study][row["arm"]] = row
        return list(zip(study_table.studies.tolist(), arms, strict=True))

    def _scenarios(
        self, chances: "Chance | Mapping[str, Chance | MetaFit]", focus: FocusLike | None
    ) -> dict[str, Contributions]:
        named = chances if isinstance(chances, Mapping) else {"selective": chances}
        fits = {name: each if isinstance(each, MetaFit) else self.with_reporting(each) for name, each in named.items()}
        return {str(name): fit.contributions(focus) for name, fit in {"as reported": self, **fits}.items()}

    def sensitivity(
        self, chances: "Chance | Mapping[str, Chance | MetaFit]", focus: FocusLike | None = None, alpha: float = 0.05
    ) -> pd.DataFrame:
        """Return the estimate and interval as reported, and under each named chance of reporting or other fit."""
        found = {name: (each.estimate, *each.conf_int(alpha)) for name, each in self._scenarios(chances, focus).items()}
        return pd.DataFrame.from_dict(found, orient="index", columns=["estimate", "lower", "upper"])

    @quiet
    def plot_sensitivity(
        self,
        chances: "Chance | Mapping[str, Chance | MetaFit]",
        focus: FocusLike | None = None,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Draw how the pooled curve, and the studies' if they are few, move in each case of :meth:`sensitivity`."""
        from unitlik.display.studies import draw_sensitivity

        scenarios = self._scenarios(chances, focus)
        values = np.unique(np.concatenate([each.grid for each in scenarios.values()]))
        values = np.linspace(values[0], values[-1], 121)
        frames = []
        for name, each in scenarios.items():
            curves = each.at(values).to_numpy()
            shown = curves.sum(axis=0)[None] + SUPPORT
            if len(curves) * len(scenarios) <= _MOST_STUDY_CURVES:
                shown = np.r_[shown, curves + SUPPORT / len(curves)]
            long = {"line": np.arange(len(shown)).repeat(len(values)), "value": np.tile(values, len(shown))}
            frames.append(pd.DataFrame({"scenario": name, **long, "loglik": shown.ravel()}))
        return draw_sensitivity(pd.concat(frames, ignore_index=True), scenarios["as reported"].focus, ax)
