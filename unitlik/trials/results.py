"""A fitted trial, with the tables and pictures that health economists expect of it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from unitlik.checks.analysis import focus_values
from unitlik.display.sampling import sampled_for_drawing
from unitlik.display.text import Summary
from unitlik.focus.trials import Comparison, Increment, icer, incremental_cost, incremental_effect, nmb
from unitlik.inference.intervals import Interval
from unitlik.models.trials.trial import Trial
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.progress import counting, shows_progress
from unitlik.results.fit import Fit
from unitlik.trials.arm_table import ArmRow, as_numbers, as_text, estimate_text
from unitlik.trials.arms import EFFICIENT, Contest, frontier
from unitlik.trials.clusters import clusters_per_arm
from unitlik.trials.misfit import misfit_notes
from unitlik.trials.net_benefit import NetBenefits
from unitlik.trials.patient_table import find_arm
from unitlik.wording import counted, interval_text, listing, number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_VALUES = 10_000
_MOST_ARMS_DRAWN = 8
_UNSEEN = 1e-3
"""An error in a confidence that a picture cannot show."""
_LIMITS = ["estimate", "lower", "upper"]


class CostEffectiveness(Fit):
    """A trial's costs and effects, fitted by :func:`unitlik.cost_effectiveness`."""

    @property
    def comparison(self) -> str:
        """Which arm is compared with which, such as "new vs usual care", or all the arms if none was chosen."""
        return self._trial.comparison

    @property
    def bse(self) -> pd.Series:
        """Standard errors: from the observed information, or with clusters from the sandwich."""
        plain = super().bse
        if self.source.sandwich is None or self.source.reported is None:
            return plain
        return plain.mask(np.isfinite(plain), np.sqrt(self.source.reported.covariance.diagonal()))

    @property
    def _sources(self) -> Sequence[Any]:
        return self.source.imputations or [self.source]

    @property
    def _trial(self) -> Trial:
        return self._sources[0].likelihood.trial

    @cached_property
    def _pairs(self) -> dict[tuple[int, int], "CostEffectiveness"]:
        return {}

    def compare(self, treated: Hashable, control: Hashable | None = None) -> "CostEffectiveness":
        """Return the same fit for one arm against another, which by default is the control.

        Its foci, tables and pictures are those of the two arms. The others stay in the fit.
        """
        arms = self._trial.arms
        first = self._trial.control if control is None else find_arm(arms, control, "control")
        return self._pair(find_arm(arms, treated, "treated", first), first)

    def _pair(self, treated: int, control: int) -> "CostEffectiveness":
        if (treated, control) == (self._trial.treated, self._trial.control):
            return self
        if (treated, control) not in self._pairs:
            self._pairs[treated, control] = self._comparing(treated, control)
        return self._pairs[treated, control]

    def _comparing(self, treated: int, control: int) -> "CostEffectiveness":
        likelihood = self._sources[0].likelihood.comparing(treated, control)
        description = self.source.description.replace(f", {self.comparison}:", f", {likelihood.trial.comparison}:", 1)
        return CostEffectiveness(replace(self.source, likelihood=likelihood, description=description))

    def _contest(self, k: Array) -> Contest:
        pairs = counting(list(combinations(range(len(self._trial.arms)), 2)), "pairs of arms")
        return Contest({pair: NetBenefits(self._pair(*pair).source, k) for pair in pairs})

    @cached_property
    def _means(self) -> tuple[Array, Array]:
        """Each arm's mean cost and mean effect. Arms that differ only by rounding get the same."""
        found, theta = [], self._mode.theta[None]
        for of_cost in (True, False):
            each = [
                [Increment(source.likelihood.trial, of_cost, [(arm, 1.0)]) for source in self._sources]
                for arm in range(len(self._trial.arms))
            ]
            means = np.array([np.mean([one.value(theta) for one in arm]) for arm in each])
            found.append(means[(np.abs(means - means[:, None]) <= each[0][0].rounding).argmax(axis=1)])
        return found[0], found[1]

    def _estimated(self, request: Comparison, alpha: float) -> tuple[float, Interval]:
        """Return an estimate and its confidence set, which is one point if fixed costs leave no doubt."""
        extra = float(np.subtract(*self._trial.fixed_cost[list(self._trial.pair)]))
        if (request == incremental_cost() and not np.isnan(extra)) or (request == icer() and extra == 0):
            return extra, Interval([(extra, extra)], ("boundary", "boundary"))
        found = self.contributions(request)
        means = {incremental_cost(): self._means[0], incremental_effect(): self._means[1]}.get(request)
        is_tie = means is not None and np.ptp(means[self._trial.compared]) == 0
        return 0.0 if is_tie else found.estimate, found.conf_int(alpha)

    @quiet
    @shows_progress
    def table(
        self, k: float | None = None, alpha: float = 0.05, *, versus: Hashable | None = None, text: bool = False
    ) -> pd.DataFrame:
        """Return a row for each arm: its means, whether it is dominated, its increments and ICER, and its net benefit.

        Parameters
        ----------
        k
            What one unit of effect is worth. It adds each arm's net benefit against the best of the others, and the
            confidence that the arm is the best. A negative k says that the effect is a harm.
        versus
            The arm to take the increments from. By default it is the control if there are two arms. More arms are put
            in order of cost, and each is compared with the efficient arm before it.
        text
            Whether to write the table for a paper, with each estimate and its interval in one cell.
        """
        trial, worth = self._trial, None if k is None else nmb(k).on_effect
        base = find_arm(trial.arms, versus, "versus") if versus is not None else None
        base = trial.control if base is None and len(trial.arms) == 2 else base
        rows = self._rows(alpha, base, worth is not None and worth < 0)
        if worth is not None:
            contest = self._contest(np.array([worth]))
            ((rivals,), (limits,)), (chances,) = contest.against_best_other(alpha), contest.chances_of_best()
            for arm, row in rows.items():
                row.best_other, row.confidence = trial.arms[rivals[arm]], chances[arm]
                row.net_benefit = limits[arm, 0], Interval([tuple(limits[arm, 1:])], ("crossed", "crossed"))
        return as_text(list(rows.values()), alpha, worth) if text else as_numbers(list(rows.values()))

    def _rows(self, alpha: float, base: int | None = None, is_harm: bool = False) -> dict[int, ArmRow]:
        """Return the arms in the table's order, each against `base` or else against the efficient arm before it."""
        trial, (costs, effects), sandwich = self._trial, self._means, self._sources[0].sandwich
        order, status = frontier(costs, -effects if is_harm else effects)
        sizes, rows, before = np.bincount(trial.arm).tolist(), {}, base
        for arm in counting((order if base is None else np.r_[base, order[order != base]]).tolist(), "arms"):
            clusters = sandwich and int(clusters_per_arm(trial, sandwich.clusters)[arm])
            row = rows[arm] = ArmRow(trial.arms[arm], sizes[arm], clusters, costs[arm], effects[arm], status[arm])
            if before is not None and before != arm:
                pair, row.versus = self._pair(arm, before), trial.arms[before]
                row.incremental_cost = pair._estimated(incremental_cost(), alpha)
                row.incremental_effect = pair._estimated(incremental_effect(), alpha)
                row.icer = pair._estimated(icer(), alpha) if base is not None or row.status == EFFICIENT else None
            before = arm if base is None and row.status == EFFICIENT else before
        return rows

    def _thresholds(self, k: ArrayLike | None) -> pd.Index:
        values = np.linspace(0, self._natural_k(), 41) if k is None else focus_values(k, "k")
        if not 0 < len(values) <= _MOST_VALUES or not np.isfinite(values).all():
            raise ValueError(
                f"k must be from 1 to {_MOST_VALUES:,} finite numbers, such as numpy.linspace(0, 50_000, 51)."
            )
        return pd.Index(values, name="k")

    def _natural_k(self) -> float:
        """Return a round value of k that is well past the point where effects start to outweigh costs."""
        trial, reaches = self._trial, []
        for means, outcome in zip(self._means, (trial.cost, trial.effect), strict=True):
            each = [outcome.values[(trial.arm == arm) & ~np.isnan(outcome.values)] for arm in trial.compared]
            error = np.sqrt(2 * np.mean([own.var() / len(own) for own in each]))
            reaches.append(np.hypot(np.ptp(means[trial.compared]), error) or 1.0)
        k = 3 * reaches[0] / reaches[1]
        unit = 10 ** np.floor(np.log10(k))
        return float(np.ceil(k / unit) * unit)

    @quiet
    @shows_progress
    def net_benefit(self, k: ArrayLike | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """Return incremental net benefit at each k, with the columns ``estimate``, ``lower`` and ``upper``.

        If no one comparison was chosen, each k has a row for each arm, against the arm named in ``best_other``.
        """
        index, arms = self._thresholds(k), pd.Index(self._trial.arms, name="arm")
        if self._trial.treated is not None:
            found = NetBenefits(self.source, index.to_numpy())
            columns = pd.Index(_LIMITS, name=self.comparison)
            return pd.DataFrame(np.c_[found.estimates, found.intervals(alpha)], index, columns)
        rivals, limits = self._contest(index.to_numpy()).against_best_other(alpha)
        table = pd.DataFrame(limits.reshape(-1, 3), pd.MultiIndex.from_product([index, arms]), _LIMITS)
        return table.assign(best_other=arms[rivals.ravel()])

    @shows_progress
    def acceptability(self, k: ArrayLike | None = None) -> Any:
        """Return a Series of the confidence that net benefit is above 0 at each k: 1 minus the one-sided p-value.

        If no one comparison was chosen, it is a table of the confidence that each arm is the best.
        """
        return self._acceptability(self._thresholds(k), 0.0)

    @quiet
    def _acceptability(self, k: pd.Index, error: float) -> Any:
        if self._trial.treated is not None:
            confidence = NetBenefits(self.source, k.to_numpy()).confidences(error)
            return pd.Series(confidence, k, name=f"acceptability ({self.comparison})")
        return pd.DataFrame(
            self._contest(k.to_numpy()).chances_of_best(error), k, pd.Index(self._trial.arms, name="arm")
        )

    @quiet
    def _drawn(self, function: Callable[[Array], Any], k: ArrayLike | None, size: int) -> tuple[Any, float | None]:
        """Return a function of k at the user's values, or at up to so many in a range, and the value to mark."""
        self._refuse_crowds()
        values = np.unique(self._thresholds(0 if k is None else k))
        if len(values) > 2:
            return function(values), None
        lower, upper = values if len(values) == 2 else sorted([0.0, 2 * values[0] or self._natural_k()])
        marked = None if k is None or len(values) == 2 else float(values[0])
        return sampled_for_drawing(function, np.linspace(lower, upper, size)), marked

    def _refuse_crowds(self) -> None:
        if len(self._trial.compared) > _MOST_ARMS_DRAWN:
            raise ValueError(
                f"A picture can show up to {_MOST_ARMS_DRAWN} arms, and the trial has {len(self._trial.arms)}. "
                "Use table(), or draw two arms with compare()."
            )

    @shows_progress
    def plot_net_benefit(self, k: ArrayLike | None = None, ax: "Axes | None" = None, *, alpha: float = 0.05) -> "Axes":
        """Draw net benefit and its interval against k. The three lines cross 0 at the ICER and its limits.

        `k` is the values to draw, the two ends of their range, or one value to mark. If no one comparison was
        chosen, each arm is drawn against the best of the others.
        """
        from unitlik.display.decision import draw_arms_net_benefit, draw_net_benefit

        table, marked = self._drawn(lambda values: self.net_benefit(values, alpha), k, 41)
        if self._trial.treated is None:
            return draw_arms_net_benefit(table, alpha, marked, ax)
        ratio, interval = self._estimated(icer(), alpha)
        return draw_net_benefit(table, ratio, interval.pieces, alpha, marked, ax)

    @shows_progress
    def plot_acceptability(self, k: ArrayLike | None = None, ax: "Axes | None" = None) -> "Axes":
        """Draw the cost-effectiveness acceptability curve, or each arm's. `k` is as for :meth:`plot_net_benefit`."""
        from unitlik.display.decision import draw_acceptability, draw_arms_acceptability

        curves, marked = self._drawn(lambda values: self._acceptability(self._thresholds(values), _UNSEEN), k, 81)
        if self._trial.treated is None:
            return draw_arms_acceptability(curves, marked, ax)
        return draw_acceptability(curves, self.comparison, marked, ax)

    @shows_progress
    def plot_plane(
        self,
        k: ArrayLike | None = None,
        ax: "Axes | None" = None,
        *,
        alpha: float = 0.05,
        highlight: Hashable | Iterable[Hashable] = False,
    ) -> "Axes":
        """Draw the cost-effectiveness plane, with the joint confidence regions of incremental effect and cost.

        If no one comparison was chosen, it has each arm's region against the control, and the efficiency frontier.

        Parameters
        ----------
        k
            One or more values, each drawn as a line. Below it, the treated arm is worth its cost. With several arms
            it goes through the best.
        alpha
            The shaded region has confidence 1 - alpha.
        highlight
            Units to show at where the estimate would move without them, or True for those in most conflict.
        """
        from unitlik.display.decision import draw_arms_plane, draw_plane

        self._refuse_crowds()
        trial, slopes = self._trial, [] if k is None else list(self._thresholds(k))
        if trial.treated is not None:
            return draw_plane(self._picture(alpha, highlight), slopes, ax)
        if highlight is not False:
            raise ValueError("highlight needs one comparison. Choose it with compare(), and draw that.")
        costs, effects = (means - means[trial.control] for means in self._means)
        order, status = frontier(costs, -effects if slopes and max(slopes) < 0 else effects)
        arms = pd.DataFrame({"effect": effects, "cost": costs, "status": status}, pd.Index(trial.arms))
        others = [arm for arm in trial.compared if arm != trial.control]
        # Two fixed costs have a known difference, and so no region.
        others = [arm for arm in others if np.isnan(trial.fixed_cost[[arm, trial.control]]).any()]
        regions = {trial.arms[arm]: self._pair(arm, trial.control)._picture(alpha, False) for arm in others}
        return draw_arms_plane(arms, order, trial.arms[trial.control], regions, slopes, ax)

    def _picture(self, alpha: float, highlight: Any) -> Any:
        from unitlik.display.frames.surfaces import BEYOND_REGION, contour_picture

        if not np.isnan(self._trial.fixed_cost[self._trial.compared]).any():
            raise ValueError(
                f"The costs of {self.comparison} are both fixed, so the plane has no region. Use plot_net_benefit()."
            )
        pair = self.contributions((incremental_effect(), incremental_cost()))._pair
        pair = replace(pair, drawn_to=BEYOND_REGION * pair.reference.contour.drop(alpha))
        named = None if isinstance(highlight, bool) else highlight
        return contour_picture(pair, alpha, named, highlight is True or named is not None)

    @shows_progress
    def summary(self, alpha: float = 0.05) -> Summary:
        """Return the incremental cost, the incremental effect and the ICER with their intervals, and the parameters.

        If no one comparison was chosen, it has those of each step along the efficiency frontier.
        """
        plain, trial = super().summary(), self._trial
        facts = [("Comparison", self.comparison), ("Model", self.source.description)]
        facts.append(("Units", self._counted(np.bincount(trial.arm), len(trial.arm), "patient")))
        if (sandwich := self._sources[0].sandwich) is not None:
            counts = clusters_per_arm(trial, sandwich.clusters)
            facts.append(("Clusters", self._counted(counts, len(sandwich.cluster_labels), "cluster")))
        more, notes = self._of_frontier(alpha) if trial.treated is None else self._of_pair(alpha)
        notes += [] if self.source.imputations else misfit_notes(trial, self._mode.theta)
        return Summary("Cost-effectiveness", [*facts, *plain.facts[2:], *more], plain.table, [*notes, *plain.notes])

    def _counted(self, sizes: Array, total: int, noun: str) -> str:
        each = [f"{size:,} in {name}" for name, size in zip(self._trial.arms, sizes, strict=True)]
        return f"{counted(total, noun)}: {listing(each, 20)}"

    def _of_pair(self, alpha: float) -> tuple[list[tuple[str, str]], list[str]]:
        named = {"Incremental cost": incremental_cost(), "Incremental effect": incremental_effect(), "ICER": icer()}
        found = {name: self._estimated(request, alpha) for name, request in named.items()}
        (cost, _), (effect, _), (_, ratios) = found.values()
        facts = []
        for name, (estimate, interval) in found.items():
            value = "not defined" if name == "ICER" and effect == 0 else number(estimate)
            facts.append((name, f"{value}, {100 * (1 - alpha):g}% interval {interval_text(interval.pieces)}"))
        dearer, better = (("the same", "higher", "lower")[int(np.sign(each))] for each in (cost, effect))
        treated = self._trial.arms[self._trial.pair[0]]
        notes = [f"By the estimates, mean cost is {dearer} and mean effect is {better} in {treated}."]
        if "unbounded" in ratios.reasons:
            notes.append("The effects may be equal, so the ICER's confidence set is unbounded. Report net benefit.")
        return facts, notes

    def _of_frontier(self, alpha: float) -> tuple[list[tuple[str, str]], list[str]]:
        facts = []
        for row in self._rows(alpha).values():
            step = "" if row.icer is None else f"; ICER {estimate_text(*row.icer)} against {row.versus}"
            means = f"mean cost {number(row.cost)} and effect {number(row.effect)}"
            facts.append((f"Arm {row.arm}", f"{means}; {row.status}{step}"))
        return facts, [
            f"Dominance goes by the estimates, with more effect taken as better. The ICERs have {100 * (1 - alpha):g}% "
            "intervals. table(k) adds net benefit, and compare() gives one arm against another."
        ]
