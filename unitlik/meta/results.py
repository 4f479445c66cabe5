"""`MetaFit`: a fit whose units are studies."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from unitlik.checks.between_studies import about_disagreement, prediction_interval
from unitlik.checks.forest import OwnEffects, pooled_effect, study_weights
from unitlik.checks.unit_table import SUPPORT
from unitlik.display.text import Summary
from unitlik.errors import NoIntervalError
from unitlik.focus.base import Focus, LinearFocus
from unitlik.focus.resolve import resolve_focus
from unitlik.focus.response import describe_settings
from unitlik.inference.intervals import Interval
from unitlik.inference.reference import ReferenceDistribution
from unitlik.likelihood.base import Parameter
from unitlik.likelihood.source import Source
from unitlik.likelihood.units import Units, make_units
from unitlik.likelihood.wrappers import Penalised
from unitlik.meta.forests import counts_of, on_scale_of, side_by_side
from unitlik.meta.model import Measure, new_design_row, studies_alone
from unitlik.meta.small_studies import SmallStudyTest, read_sizes, small_study_test, smallness
from unitlik.meta.study_table import StudyTable
from unitlik.models.studies.multilevel import Multilevel
from unitlik.models.studies.pooled import MetaAnalysis
from unitlik.models.studies.reporting import Chance, ReportingChance
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.progress import shows_progress
from unitlik.results.arguments import FocusLike
from unitlik.results.contributions import Contributions
from unitlik.results.fit import Fit
from unitlik.tables.cells import folded
from unitlik.wording import interval_text, number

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
    """A meta-analysis. Its ``params`` are ``effect``, any moderators' coefficients, and ``tau`` if it is random.

    Its table, prediction interval and plots of studies are on the scale that a review reports, such as the odds
    ratio and not its log. Their `focus` chooses another.
    """

    @shows_progress
    def __init__(
        self, source: Source, reports: pd.DataFrame, measure: Measure, moderators: str | Sequence[str] | None
    ) -> None:
        super().__init__(replace(source, alone=self._own_effects, own_prediction=self._prediction))
        self._reports, self._measure, self._moderators = reports, measure, moderators
        self._shared: dict[str | None, Contributions] = {}

    def _with_source(self, source: Source) -> Self:
        return type(self)(source, self._reports, self._measure, self._moderators)

    @property
    def _pooled(self) -> MetaAnalysis | Multilevel:
        likelihood = self.source.likelihood
        pooled = likelihood.whole if isinstance(likelihood, Penalised) else likelihood
        assert isinstance(pooled, MetaAnalysis | Multilevel)
        return pooled

    @property
    def _single(self) -> MetaAnalysis:
        """The likelihood with a term for each effect."""
        return self._pooled.within if isinstance(self._pooled, Multilevel) else self._pooled

    @property
    def _is_moderated(self) -> bool:
        return self._pooled.names[: self._pooled.width] != ["effect"]

    @property
    def _study_table(self) -> StudyTable:
        assert isinstance(self.source.rows, StudyTable)
        return self.source.rows

    @shows_progress
    def studies(self, alpha: float | None = None) -> pd.DataFrame:
        """Return what each study says alone: the ``peak`` of its own likelihood, and ``lower`` and ``upper``.

        They are on the scale of ``effect``. The interval is the 2-unit support, or with `alpha` the
        likelihood-ratio confidence interval. A study with a flat likelihood has no peak.
        """
        drop = SUPPORT if alpha is None else ReferenceDistribution().drop(alpha)
        return studies_alone(self._pooled.studies, self._study_table.studies.copy(), drop)

    @property
    def i_squared(self) -> float:
        """I²: the share of the variation between estimates that is not chance, from 0 to 1.

        It is tau² over the sum of tau² and a typical study's variance, with ``tau_within`` counted in tau². For a
        common effect it is the share by which the heterogeneity statistic exceeds its degrees of freedom.
        With moderators it describes what they leave unexplained.
        """
        return float(self._pooled.between_studies(self._mode.theta).i_squared)

    @shows_progress
    def prediction_interval(
        self, focus: FocusLike | None = None, alpha: float = 0.05, *, rule: str | None = None
    ) -> Interval:
        """Return the range that holds a new study's true effect with probability 1 - `alpha`.

        Parameters
        ----------
        focus
            The scale, such as "log_odds_ratio". With moderators, the new study: ``unitlik.prediction({"dose": 10})``.
        rule
            The default allows for the error in ``tau``. "chi2" takes it for known, as metafor's ``predict`` does.

        Examples
        --------
        >>> import unitlik
        >>> table = {"estimate": [0.1, 0.5, 0.9, 0.3, 1.2], "se": [0.2, 0.2, 0.3, 0.1, 0.25]}
        >>> lower, upper = unitlik.meta.estimates(table, effects="random").prediction_interval()
        >>> round(lower, 1), round(upper, 1)
        (-0.7, 1.8)
        """
        if focus is None and self._is_moderated:
            raise ValueError(
                "With moderators, say what the new study is like, as in "
                "prediction_interval(unitlik.prediction({'dose': 10}))."
            )
        return prediction_interval(self._reported(focus)._analysis, alpha, rule)

    def _reported(self, focus: FocusLike | None) -> Contributions:
        """Return the contributions to a focus, by default the reported one. The table and plots share them."""
        focus = self._measure.reported if focus is None and not self._is_moderated else focus
        if not isinstance(focus, str | None):
            return self.contributions(focus)
        if focus not in self._shared:
            self._shared[focus] = self.contributions(focus)
        return self._shared[focus]

    def _scale(self, focus: FocusLike | None) -> Focus:
        """Return a focus as a function of one study's effect, which is its first parameter."""
        studies = self._pooled.studies
        level = MetaAnalysis(
            studies, np.ones((len(studies), 1)), (Parameter("effect", *studies.effect_range),), self._measure.derived
        )
        request = self._measure.reported if focus is None else focus
        if isinstance(request, str) and request in set(self.params.index) - {"effect"}:
            raise ValueError(f"A study has no {request!r} of its own. Name a scale, such as {self._measure.plain!r}.")
        return resolve_focus(request, replace(self.source, likelihood=level, own_prediction=None))

    def _prediction(self, source: Source, row: Any) -> Focus:
        design, values = new_design_row(self._study_table, self._moderators, row)
        scale = self._scale(None)
        assert isinstance(scale, LinearFocus)
        weights = np.pad(scale.weights[0] * design, (0, len(self.params) - len(design)))
        return LinearFocus(scale.label + describe_settings(values), weights, axis=scale.axis)

    @shows_progress
    def table(self, focus: FocusLike | None = None, alpha: float = 0.05, *, overall: bool = False) -> pd.DataFrame:
        """Return a row for each study: what it reported, its own ``estimate``, ``lower`` and ``upper``, and ``weight``.

        The interval is from the study's likelihood alone. The weight is its share of the information under the
        fitted model, which for normal estimates is in proportion to 1 / (se² + tau²). With moderators there is also
        the ``fitted`` effect. With ``cluster`` the rows are the clusters, and :meth:`studies` has the single effects.

        Parameters
        ----------
        focus
            The scale, such as "log_odds_ratio".
        overall
            Whether to add a row for the pooled effect and, if it is random, one for the prediction interval.

        Examples
        --------
        >>> import unitlik
        >>> table = {"study": ["A", "B"], "events": [3, 12], "total": [30, 60]}
        >>> unitlik.meta.proportions(table, effects="common").table().round(2).rename_axis(None)
           events  total  estimate  lower  upper  weight
        A       3     30       0.1   0.03   0.24    0.33
        B      12     60       0.2   0.11   0.31    0.67
        """
        table = self._own_table(self._scale(focus), alpha)
        table["weight"] = study_weights(self.source.likelihood, self._mode)
        if not overall:
            return table
        if self._is_moderated:
            raise ValueError("With moderators there is no overall effect. Leave overall out.")
        analysis, counts = self._reported(focus)._analysis, counts_of(table).columns
        pooled = {"Overall": {**table[[*counts, "weight"]].sum(min_count=1), **pooled_effect(analysis, alpha)}}
        with suppress(NoIntervalError):
            pooled["Prediction interval"] = dict(
                zip(("lower", "upper"), prediction_interval(analysis, alpha), strict=True)
            )
        rows = pd.DataFrame.from_dict(pooled, orient="index").reindex(columns=table.columns)
        whole = dict.fromkeys(table.select_dtypes("integer"), "Int64")
        return pd.concat([table, rows]).astype(whole).rename_axis(table.index.name)

    def _own_table(self, scale: Focus, alpha: float, n_parameters: int = 1) -> pd.DataFrame:
        """Return what each unit reported, and its own effect on a scale."""
        pooled, theta = self._pooled, self._mode.theta
        table, fitted = side_by_side(self._reports, self._study_table.codes), pooled.design @ theta[: pooled.width]
        if isinstance(pooled, Multilevel):
            papers, labels = pooled.papers(theta), self.source.term_labels
            table = counts_of(table).groupby(pooled.codes).sum().reindex(range(pooled.n_terms))
            table.insert(0, "effects", np.bincount(pooled.codes))
            own = studies_alone(papers, labels, ReferenceDistribution().drop(alpha))
            fitted = papers.mean(fitted)
        else:
            own = self.studies(alpha)
        values = on_scale_of(scale, np.c_[own, fitted], n_parameters)
        table = table.set_axis(own.index).assign(estimate=values[:, 0])
        table[["lower", "upper"]] = np.sort(values[:, 1:3])
        return table.assign(fitted=values[:, 3]) if self._is_moderated else table

    def _own_effects(self, wanted: OwnEffects, units: Units) -> pd.DataFrame | None:
        """Return each study's own effect and its counts, if the focus is the effect and the units are studies."""
        if self._is_moderated or wanted.focus.parameter != 0 or units.codes is not None:
            return None
        return self._for_forest(self._own_table(wanted.focus, wanted.alpha, len(self._mode.theta)))

    def _for_forest(self, table: pd.DataFrame) -> pd.DataFrame:
        """Name the counts by arm and kind. One arm's size is a "total", and a correlation's counts "pairs"."""
        lines = table.filter(["estimate", "lower", "upper", "fitted"])
        for name, counts in counts_of(table).items():
            arm, _, kind = str(name).rpartition("_")
            lines[arm.title(), ("pairs" if "correlation" in self._reports else "total") if kind == "n" else kind] = (
                counts
            )
        return lines

    def small_study_test(self, size: Hashable | None = None) -> SmallStudyTest:
        """Test whether small studies find other effects than large ones, beyond what any moderators explain.

        It is a random-effects meta-regression on the root of 1 / size, summed over a study's arms. Egger's
        regression on the standard error finds false asymmetry in odds ratios and standardised differences, so it is
        used only for ready estimates whose table has no sizes.

        Parameters
        ----------
        size
            For :func:`estimates`, the column of sample sizes, if its heading does not say so.
        """
        return small_study_test(self.source, self._pooled, self._smallness(size))

    def _smallness(self, size: Hashable | None) -> Array | None:
        counts = counts_of(side_by_side(self._reports, self._study_table.codes))
        if not counts.shape[1]:
            counts = read_sizes(self._study_table, size)
        elif size is not None:
            raise ValueError("The fit already has its studies' sizes. Leave size out.")
        return smallness(counts)

    @shows_progress
    def summary(self) -> Summary:
        """Return the parameters, and what a review reports: the pooled effect, I² and the prediction interval."""
        summary, facts = super().summary(), []
        if not self._is_moderated:
            analysis, name = self._reported(None)._analysis, self._measure.reported.replace("_", " ").capitalize()
            if (pieces := analysis.pieces(0.05)) and not analysis.is_flat:
                facts.append((name, f"{number(analysis.estimate)}, 95% interval {interval_text(pieces)}"))
            with suppress(NoIntervalError):
                facts.append(
                    ("In a new study", f"95% prediction interval {interval_text([self.prediction_interval()])}")
                )
        if not np.isnan(share := self.i_squared):
            facts.append(("I²", f"{share:.0%}" + ", after the moderators" * self._is_moderated))
        notes = [*about_disagreement(self.source.likelihood, self._mode.theta), *summary.notes]
        return replace(summary, facts=[*summary.facts, *facts], notes=notes)

    @shows_progress
    def plot(self, ax: "Axes | None" = None, *, focus: FocusLike | None = None, **options: Any) -> "Axes":
        """Draw the studies' curves. This is short for ``contributions(focus).plot(ax, **options)``."""
        return self.contributions(focus).plot(ax, **options)

    @shows_progress
    def plot_forest(self, ax: "Axes | None" = None, *, focus: FocusLike | None = None, **options: Any) -> "Axes":
        """Draw :meth:`table`: each study above the pooled and prediction intervals, or beside its fitted effect.

        The options are those of :meth:`Contributions.plot_forest`.
        """
        from unitlik.display.frames.forests import Choices, plot_fitted

        is_scale = focus is None or (isinstance(focus, str) and focus in self._measure.derived)
        if not (self._is_moderated and is_scale):
            return self._reported(focus).plot_forest(ax, **options)
        if "kind" in options:
            raise TypeError("With moderators, kind needs a focus. Pass focus=, or leave it out.")
        choices, scale = Choices(**options), self._scale(focus)
        studies = self._for_forest(self._own_table(scale, choices.alpha))
        return plot_fitted(self._reported(None)._analysis, studies, scale, choices, ax)

    @quiet
    @shows_progress
    def plot_funnel(
        self, ax: "Axes | None" = None, *, alpha: float = 0.05, highlight: Any = None, size: Hashable | None = None
    ) -> "Axes":
        """Draw each study's estimate against its standard error, under the result of :meth:`small_study_test`.

        The standard error is the one that the study would have at the fitted effect, so that its own estimate does
        not tilt the picture. With moderators, the estimates are less their fitted effects. `highlight` takes the
        labels of studies, or of clusters, to name.
        """
        from unitlik.display.funnel import Funnel, draw_funnel

        pooled, theta, scale = self._pooled, self._mode.theta, self._scale(None)
        if self._mode.flat.size:
            raise ValueError("The pooled effect has no finite estimate, so there is no funnel. Draw plot_forest().")
        fitted, own, units = pooled.design @ theta[: pooled.width], self.studies(), make_units(self.source, None)
        of_study = pooled.codes if isinstance(pooled, Multilevel) else np.arange(len(own))
        points = pd.DataFrame(
            {"effect": own["peak"] - fitted * self._is_moderated, "error": pooled.studies.errors_at(fitted)}
        )
        points["named"] = np.isin(of_study, units.find([] if highlight is None else highlight))
        scale_of_test = self._smallness(size)
        try:
            note = str(small_study_test(self.source, pooled, scale_of_test))
        except ValueError as error:
            note = str(error)
        name = self._measure.reported if scale.axis.is_log else self._measure.plain
        funnel = Funnel(
            points,
            centre=0.0 if self._is_moderated else theta[0],
            tau=float(np.linalg.norm(theta[pooled.width :])),
            z=ReferenceDistribution().quantile(alpha),
            level=f"{100 * (1 - alpha):g}%",
            x_label=name.replace("_", " ")
            + (", over the fitted one" if scale.axis.is_log else ", less the fitted one") * self._is_moderated,
            is_log=scale.axis.is_log,
            note=note,
        )
        return draw_funnel(funnel, ax)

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
        if isinstance(self._pooled, Multilevel):
            raise ValueError("A chance of reporting belongs to one study's term. Fit without cluster.")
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
        return self._with_source(source)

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

    @shows_progress
    def sensitivity(
        self, chances: "Chance | Mapping[str, Chance | MetaFit]", focus: FocusLike | None = None, alpha: float = 0.05
    ) -> pd.DataFrame:
        """Return the estimate and interval as reported, and under each named chance of reporting or other fit."""
        found = {name: (each.estimate, *each.conf_int(alpha)) for name, each in self._scenarios(chances, focus).items()}
        return pd.DataFrame.from_dict(found, orient="index", columns=["estimate", "lower", "upper"])

    @quiet
    @shows_progress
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
