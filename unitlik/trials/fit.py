"""`cost_effectiveness`, and the tables and pictures that health economists expect of it."""

import inspect
from collections import ChainMap
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from unitlik.checks.analysis import focus_values
from unitlik.display.text import Summary
from unitlik.errors import SearchError
from unitlik.focus.resolve import check_estimable
from unitlik.focus.trials import icer, incremental_cost, incremental_effect, nmb
from unitlik.inference.intervals import level_set
from unitlik.inference.profile import Profile
from unitlik.inference.reference import ReferenceDistribution
from unitlik.inference.shares import Share, combined_reference
from unitlik.inference.solver.modes import modes_of
from unitlik.inference.solver.trust_region import TrustRegion
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.source import Source
from unitlik.models.trials.densities import COST_FAMILIES, EFFECT_FAMILIES
from unitlik.models.trials.likelihood import Trial, TrialLikelihood
from unitlik.numerics.arrays import Array, quiet
from unitlik.results.fit import Fit
from unitlik.tables.cells import choose
from unitlik.tables.table import TableLike
from unitlik.trials.patient_table import MISSING, PatientTable
from unitlik.wording import counted, interval_text, listing, number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COST_ALIASES = {"gaussian": "normal", "log-normal": "lognormal"}
_EFFECT_ALIASES = {"continuous": "normal", "gaussian": "normal", "binomial": "binary", "bernoulli": "binary"}
_NAMED_FOCI = {"icer": icer(), "incremental_cost": incremental_cost(), "incremental_effect": incremental_effect()}
_MOST_VALUES = 10_000


@quiet
def cost_effectiveness(
    data: TableLike,
    cost: Hashable = "cost",
    effect: Hashable = "effect",
    arm: Hashable = "arm",
    control: Hashable | None = None,
    common_slope: bool = False,
    *,
    treated: Hashable | None = None,
    cost_family: str = "normal",
    effect_family: str | None = None,
    missing: str = "use",
) -> "CostEffectiveness":
    """Fit a trial's costs and effects together: in each arm the cost, and then the effect given the cost.

    Each arm has its own means, variances and slope of effect on cost. A unit is a patient's pair of outcomes.

    Parameters
    ----------
    data
        A table with a row per patient.
    cost, effect
        A column's name, or a formula with baseline covariates such as ``"cost ~ age + C(site)"``. The arm is
        always in the model. Covariates act alike in all arms unless the formula says ``arm * age``.
    arm
        The column with each patient's arm. Letter case and stray spaces do not count.
    control
        The arm that the other is compared with.
    common_slope
        Whether the arms share one slope of effect on cost.
    treated
        With more than two arms, the one to compare with `control`. The others stay in the fit.
    cost_family
        "normal", "gamma" or "lognormal". The last two have a log link, and need costs above 0.
    effect_family
        "normal" or "binary". The default is "binary" if every effect is 0 or 1.
    missing
        "use" keeps a patient who has only one outcome, taking the other to be missing at random. "drop" leaves
        out every patient with a missing value, and "raise" refuses them. Summaries name all such patients.

    Returns
    -------
    CostEffectiveness
        Its foci are :func:`nmb`, :func:`icer` (the default), :func:`incremental_cost` and
        :func:`incremental_effect`. All compare marginal means on the original scale.

    Examples
    --------
    >>> import pandas as pd, unitlik
    >>> trial = pd.DataFrame({
    ...     "arm": ["usual"] * 5 + ["new"] * 5,
    ...     "cost": [900, 1400, 1100, 700, 1900, 2100, 1700, 2600, 1500, 2100],
    ...     "qaly": [0.61, 0.55, 0.70, 0.66, 0.58, 0.74, 0.81, 0.69, 0.72, 0.79],
    ... })
    >>> fit = unitlik.cost_effectiveness(trial, cost="cost", effect="qaly", arm="arm", control="usual")
    >>> fit.contributions(unitlik.nmb(20_000))
    <Contributions of 10 units to net benefit at k = 20,000 (new vs usual) (profile): estimate 1800>
    >>> round(fit.contributions(unitlik.icer()).estimate)
    6154
    """
    family = COST_FAMILIES[choose(cost_family, "cost_family", COST_FAMILIES, _COST_ALIASES)]
    if not isinstance(common_slope, bool | np.bool_):
        raise ValueError(f"common_slope must be True or False, not {common_slope!r}.")
    # A formula may call the caller's own functions. The frame in between is that of `quiet`.
    caller: Any = inspect.currentframe()
    caller = caller.f_back.f_back
    missing = choose(missing, "missing", MISSING)
    table = PatientTable(data, cost, effect, arm, missing, ChainMap(caller.f_locals, caller.f_globals))
    first, second = table.comparison(control, treated)
    costs, effects = table.outcome("cost", first), table.outcome("effect", first)
    if not family.is_normal:
        way_out = "Use cost_family='normal', whose means need no such assumption."
        table.refuse(
            costs.values <= 0, f"A {family.name} cost must be above 0, but {table.names['cost']!r} is not", way_out
        )
    not_binary = (effects.values != 0) & (effects.values != 1) & ~np.isnan(effects.values)
    if effect_family is None:
        effect_family = "normal" if not_binary.any() else "binary"
    binary = choose(effect_family, "effect_family", EFFECT_FAMILIES, _EFFECT_ALIASES) == "binary"
    table.refuse(not_binary & binary, "A binary effect must be 0 or 1, but it is not", "Use effect_family='normal'.")

    trial = Trial(table.arms, table.arm, costs, effects, family, binary, bool(common_slope), first, second)
    likelihood = TrialLikelihood(trial, _maximum)
    if likelihood.aliased.size:
        for request in (incremental_cost(), incremental_effect()):
            check_estimable(request.of(trial), likelihood)
    notes = table.notes + [
        f"Every patient in arm {trial.arms[each]} has the same effect, so that arm says nothing of the slope on cost."
        for each in likelihood.level_arms
    ]
    written = {
        what: table.formulas[what].text if what in table.formulas else name for what, name in table.names.items()
    }
    description = (
        f"Cost-effectiveness, {trial.comparison}: {written['cost']} ({family.name}), and {written['effect']} "
        f"({'binary' if binary else 'normal'}) given cost, with {'one slope' if common_slope else 'a slope per arm'}"
    )
    options: dict[str, Any] = {"notes": tuple(notes), "unit_noun": "patient", "own_reference": _reference}
    return CostEffectiveness(Source(likelihood, table.rows, description, icer(), named_foci=_NAMED_FOCI, **options))


def _maximum(likelihood: Likelihood) -> tuple[Array, float, Array]:
    try:
        mode = TrustRegion(likelihood, likelihood.start).run()
    except SearchError as error:
        raise SearchError(f"{error} Here, try fewer covariates or common_slope=True.") from error
    return mode.theta, mode.loglik, mode.flat


def _reference(source: Source, profile: Profile) -> ReferenceDistribution:
    """Allow for the arms' estimated variances. All foci share it, so that the ICER agrees with net benefit."""
    likelihood = profile.likelihood
    assert isinstance(likelihood, TrialLikelihood)
    trial = likelihood.trial
    sizes = likelihood.sizes[[trial.control, trial.treated]]
    covariates = max(len(trial.cost.covariates), len(trial.effect.covariates))
    left = np.maximum(sizes - 1 - covariates * sizes / likelihood.sizes.sum(), 1)
    return combined_reference(
        [Share(1 / size, ReferenceDistribution(size, df, df)) for size, df in zip(sizes, left, strict=True)]
    )


class CostEffectiveness(Fit):
    """A trial's costs and effects, fitted by :func:`unitlik.cost_effectiveness`."""

    @property
    def comparison(self) -> str:
        """Which arm is compared with which, such as "new vs usual care"."""
        return self._likelihood.trial.comparison

    @property
    def _likelihood(self) -> TrialLikelihood:
        assert isinstance(self.source.likelihood, TrialLikelihood)
        return self.source.likelihood

    def _profiles(self, k: Array) -> list[Profile]:
        modes = modes_of(self._likelihood)
        return [Profile(self._likelihood, nmb(each).resolve(self.source), modes) for each in k]

    def _thresholds(self, k: ArrayLike | None) -> pd.Index:
        values = np.linspace(0, self._natural_k(), 41) if k is None else focus_values(k, "k")
        if not 0 < len(values) <= _MOST_VALUES or not np.isfinite(values).all():
            raise ValueError(
                f"k must be from 1 to {_MOST_VALUES:,} finite numbers, such as numpy.linspace(0, 50_000, 51)."
            )
        return pd.Index(values, name="k")

    def _natural_k(self) -> float:
        """Return a round value of k that is well past the point where effects start to outweigh costs."""
        cost, effect = (
            self.contributions(each)._analysis.profile for each in (incremental_cost(), incremental_effect())
        )
        k = 3 * np.hypot(cost.peak, cost.step) / np.hypot(effect.peak, effect.step)
        unit = 10 ** np.floor(np.log10(k))
        return float(np.ceil(k / unit) * unit)

    @quiet
    def net_benefit(self, k: ArrayLike | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """Return incremental net benefit at each k, with the columns ``estimate``, ``lower`` and ``upper``."""
        index, rows = self._thresholds(k), []
        for profile in self._profiles(index.to_numpy()):
            pieces = level_set(profile, _reference(self.source, profile).drop(alpha))
            rows.append((profile.peak, pieces[0][0].position, pieces[-1][1].position))
        return pd.DataFrame(rows, index, pd.Index(["estimate", "lower", "upper"], name=self.comparison))

    @quiet
    def acceptability(self, k: ArrayLike | None = None) -> pd.Series:
        """Return the confidence that net benefit is above 0 at each k: 1 minus the one-sided p-value."""
        index, confidence = self._thresholds(k), []
        for profile in self._profiles(index.to_numpy()):
            tail = _reference(self.source, profile).test(-profile.pooled(np.zeros(1))[0]).pvalue / 2
            confidence.append(1 - tail if profile.peak > 0 else tail)
        return pd.Series(confidence, index, name=f"acceptability ({self.comparison})")

    def _drawn_range(self, k: ArrayLike | None, size: int) -> tuple[Array, float | None]:
        """Return the values of k to draw, and the one to mark."""
        values = np.unique(self._thresholds(0 if k is None else k))
        if len(values) > 2:
            return values, None
        if len(values) == 2:
            return np.linspace(values[0], values[1], size), None
        ends = sorted([0.0, 2 * values[0] or self._natural_k()])
        return np.linspace(ends[0], ends[1], size), None if k is None else float(values[0])

    def plot_net_benefit(self, k: ArrayLike | None = None, ax: "Axes | None" = None, *, alpha: float = 0.05) -> "Axes":
        """Draw net benefit and its interval against k. The three lines cross 0 at the ICER and its limits.

        `k` is the values to draw, the two ends of their range, or one value to mark.
        """
        from unitlik.display.decision import draw_net_benefit

        values, marked = self._drawn_range(k, 41)
        ratio = self.contributions(icer())
        return draw_net_benefit(
            self.net_benefit(values, alpha), ratio.estimate, ratio.conf_int(alpha).pieces, alpha, marked, ax
        )

    def plot_acceptability(self, k: ArrayLike | None = None, ax: "Axes | None" = None) -> "Axes":
        """Draw the cost-effectiveness acceptability curve. `k` is as for :meth:`plot_net_benefit`."""
        from unitlik.display.decision import draw_acceptability

        values, marked = self._drawn_range(k, 81)
        return draw_acceptability(self.acceptability(values), self.comparison, marked, ax)

    def plot_plane(
        self,
        k: ArrayLike | None = None,
        ax: "Axes | None" = None,
        *,
        alpha: float = 0.05,
        highlight: Hashable | Iterable[Hashable] = False,
    ) -> "Axes":
        """Draw the cost-effectiveness plane, with the joint confidence regions of incremental effect and cost.

        Parameters
        ----------
        k
            One or more values, each drawn as a line. Below it, the treated arm is worth its cost.
        alpha
            The shaded region has confidence 1 - alpha.
        highlight
            Patients to show at where the estimate would move without them, or True for those in most conflict.
        """
        from unitlik.display.decision import draw_plane
        from unitlik.display.frames.surfaces import contour_picture

        pair = self.contributions((incremental_effect(), incremental_cost()))._pair
        slopes = [] if k is None else list(self._thresholds(k))
        named = None if isinstance(highlight, bool) else highlight
        return draw_plane(contour_picture(pair, alpha, named, highlight is True or named is not None), slopes, ax)

    def summary(self, alpha: float = 0.05) -> Summary:
        """Return the incremental cost, the incremental effect and the ICER with their intervals, and the parameters."""
        plain, trial = super().summary(), self._likelihood.trial
        sizes = [f"{size:,} in {name}" for name, size in zip(trial.arms, np.bincount(trial.arm), strict=True)]
        facts = [("Comparison", self.comparison), ("Model", self.source.description)]
        facts += [("Units", f"{counted(len(trial.arm), 'patient')}: {listing(sizes, 20)}"), *plain.facts[2:]]
        named = {"Incremental cost": incremental_cost(), "Incremental effect": incremental_effect(), "ICER": icer()}
        found = {name: self.contributions(request) for name, request in named.items()}
        cost, effect = found["Incremental cost"].estimate, found["Incremental effect"].estimate
        for name, each in found.items():
            estimate = "not defined" if name == "ICER" and effect == 0 else number(each.estimate)
            facts.append(
                (name, f"{estimate}, {100 * (1 - alpha):g}% interval {interval_text(each.conf_int(alpha).pieces)}")
            )
        dearer, better = (("the same", "higher", "lower")[int(np.sign(each))] for each in (cost, effect))
        notes = [f"By the estimates, mean cost is {dearer} and mean effect is {better} in {trial.arms[trial.treated]}."]
        if "unbounded" in found["ICER"].conf_int(alpha).reasons:
            notes.append("The effects may be equal, so the ICER's confidence set is unbounded. Report net benefit.")
        return Summary("Cost-effectiveness", facts, plain.table, [*notes, *plain.notes])
