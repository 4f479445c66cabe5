"""The fit of reported summaries, with its Monte Carlo error and its tests of the family's fit."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from unitlik.meta.model import studies_alone
from unitlik.meta.results import MetaFit
from unitlik.meta.summaries_reference import study_shares
from unitlik.models.studies.pooled import MetaAnalysis
from unitlik.models.summaries.arm import Arm, SelectedArm
from unitlik.models.summaries.monte_carlo import MonteCarlo
from unitlik.models.summaries.studies import Arms, Summaries
from unitlik.numerics.arrays import Array, quiet
from unitlik.wording import listing

CONFLICT_LEVEL = 1e-3
_REFITS = 4
_TOO_FEW_DRAWS = 30


def _without_selection(arm: Arm) -> Arm:
    return arm.arm if isinstance(arm, SelectedArm) else arm


class SummariesFit(MetaFit):
    """A meta-analysis of reported summaries."""

    @property
    def _studies(self) -> Summaries:
        assert isinstance(self._pooled.studies, Summaries)
        return self._pooled.studies

    def _index(self) -> pd.Index:
        studies = self._study_table.studies
        if self._studies.arms.per_study == 1:
            return studies.copy()
        return pd.MultiIndex.from_product([studies, ["control", "treated"]], names=["study", "arm"])

    def studies(self, alpha: float | None = None) -> pd.DataFrame:
        """Return what each study says alone: the ``peak`` of its own likelihood, and ``lower`` and ``upper``.

        They are on the scale of ``effect``. The interval is the 2-unit support, or with `alpha` the
        confidence interval, which allows for the study's estimated spreads as a t interval does.
        """
        if alpha is None:
            return super().studies()
        drops: Any = np.array([share.reference.drop(alpha) for share in study_shares(self._studies)])
        return studies_alone(self._studies, self._study_table.studies.copy(), drops)

    @property
    @quiet
    def arms(self) -> pd.DataFrame:
        """A row per arm: its ``family``, the summaries ``used``, the ``likelihood`` of them, and a ``pvalue``.

        The p-value is for the hypothesis that the family, at any parameters, produced the summary. It is
        approximate, and NaN where the arm has no more summaries than parameters.
        """
        arms, reports = self._studies.arms, self._studies.reports
        spare = np.array([len(report.used) - 1 - report.family.has_spread for report in reports])
        testable, pvalues = np.flatnonzero(spare > 0), np.full(len(reports), np.nan)
        for arm, m, s in zip(testable, *arms.own_best(testable), strict=True):
            pvalues[arm] = special.chdtrc(spare[arm], arms.arms[arm].misfit(m, s))
        rows = [(each.n, each.family.name, ", ".join(each.used), each.method) for each in reports]
        return pd.DataFrame(rows, self._index(), ["n", "family", "used", "likelihood"]).assign(pvalue=pvalues)

    @property
    def conflicts(self) -> pd.DataFrame:
        """The rows of :attr:`arms` whose summary the family could hardly produce: p below 0.001."""
        arms = self.arms
        return arms[arms["pvalue"] < CONFLICT_LEVEL]

    @quiet
    def _relevant_parameters(self) -> dict[int, Array]:
        """Return each simulated arm's (m, s), (2, 3), at the estimates and with the effects 2.5 errors each way."""
        pooled, studies, theta = self._single, self._studies, self._mode.theta
        simulated = [
            place for place, arm in enumerate(studies.arms.arms) if isinstance(_without_selection(arm), MonteCarlo)
        ]
        if not simulated:
            return {}
        errors = np.linalg.norm(pooled.design @ (pooled.basis @ self._mode.spread)[: pooled.width], axis=1)
        everyone, points = np.arange(pooled.n_terms), []
        for side in (0, -2.5, 2.5):
            effect = pooled.design @ theta[: pooled.width] + side * np.minimum(errors, 1e3 * studies.guess[1])
            if pooled.is_random:
                # The slope, times the variance, is how far a study's own effect is expected to be from the mean.
                jet, own = studies.random(effect, np.full(len(effect), theta[-1]), everyone)
                effect = effect + theta[-1] ** 2 * jet.gradient[0]
            else:
                own = studies.common(effect, everyone)[1]
            points.append(studies.arm_parameters(effect, own)[1:])
        return {place: np.array(points)[:, :, place].T for place in simulated}

    @property
    @quiet
    def monte_carlo(self) -> pd.DataFrame:
        """A row per simulated arm: its ``draws``, effective sample size ``ess``, and log-likelihood's ``error``.

        They are the worst of those at the estimate and 2.5 standard errors to each side of it.
        """
        relevant, rows = self._relevant_parameters(), []
        for place, points in relevant.items():
            arm = _without_selection(self._studies.arms.arms[place])
            assert isinstance(arm, MonteCarlo)
            _, effective, error = arm.precision(*points)
            rows.append((arm.size, np.nanmin(effective), np.nanmax(error)))
        return pd.DataFrame(rows, self._index()[list(relevant)], ["draws", "ess", "error"])

    def _better_covered(self) -> MetaAnalysis | None:
        """Return the likelihood with more samples where the fit has taken an arm too far from its own."""
        studies = self._studies
        arms = list(studies.arms.arms)
        for place, points in self._relevant_parameters().items():
            arm, plain = arms[place], _without_selection(arms[place])
            assert isinstance(plain, MonteCarlo)
            if (wider := plain.covering(points.T)) is not plain:
                arms[place] = SelectedArm(wider, arm.chance, arm.whose) if isinstance(arm, SelectedArm) else wider
        if arms == studies.arms.arms:
            return None
        covered = Arms(arms, studies.arms.per_study, studies.arms.separate)
        return replace(self._single, studies=replace(studies, arms=covered))

    def _cautions(self) -> list[str]:
        names = pd.Series([report.whose for report in self._studies.reports], self._index())
        conflicts, simulated, notes = self.conflicts, self.monte_carlo, []
        for family, rows in conflicts.groupby("family"):
            named = [f"{names[arm]} (p = {pvalue:.1g})" for arm, pvalue in rows["pvalue"].items()]
            notes.append(
                f"Conflict: the {family} family could hardly produce the summary of {listing(named)}. "
                "Check the numbers, or try another family."
            )
        if len(simulated):
            notes.append(
                f"The likelihood of {listing(names[simulated.index].tolist())} is by Monte Carlo. The pooled curve's "
                f"error is about {np.linalg.norm(simulated['error']):.2g}, and the least effective sample size is "
                f"{simulated['ess'].min():.0f}."
                + " That is too few to trust: raise draws=."
                * bool(simulated["ess"].min() < _TOO_FEW_DRAWS)
            )
        return notes


@quiet
def fit_summaries(fit: SummariesFit) -> SummariesFit:
    """Draw more samples wherever the fit needs them, and note what limits trust."""
    for _ in range(_REFITS):
        if (likelihood := fit._better_covered()) is None:
            break
        fit = fit._with_source(replace(fit.source, likelihood=likelihood))
    fit.source = replace(fit.source, notes=(*fit._cautions(), *fit.source.notes))
    return fit
