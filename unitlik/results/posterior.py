"""The methods of a `Contributions` that concern priors and adjusted likelihoods."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from unitlik.checks import method_notes
from unitlik.checks.analysis import Analysis, focus_values
from unitlik.checks.posterior import holds_prior, laplace_split, per_value
from unitlik.checks.verdict import judgement_of
from unitlik.errors import NoIntervalError
from unitlik.inference.bayes.bayesian import CurveWithPrior
from unitlik.inference.intervals import Interval
from unitlik.inference.methods import OPTIONS, choose_method
from unitlik.numerics.arrays import Array
from unitlik.numerics.progress import shows_progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class PosteriorMethods:
    _analysis: Analysis

    def _with_prior(self, call: str) -> CurveWithPrior:
        curve = self._analysis.curve
        if not isinstance(curve, CurveWithPrior):
            raise ValueError(
                f"{call} needs a prior, and these curves are the {curve.method} likelihood. Pass prior= to "
                'contributions(), or method="integrated" for a flat one.'
            )
        return curve

    def _values_and_positions(self, values: Any) -> tuple[pd.Index, Array]:
        analysis = self._analysis
        given = analysis.grid if values is None else focus_values(values, "values")
        positions = analysis.positions if values is None else analysis.to_positions(given)
        return pd.Index(given, name=analysis.focus.label, copy=True), positions

    def log_prior(self, values: Any = None) -> pd.Series:
        """Return the log density that the prior implies for the focus, at `values` or on the grid.

        It is normalised where the prior is given by proper distributions.

        Examples
        --------
        >>> import statsmodels.api as sm, statsmodels.formula.api as smf
        >>> from scipy import stats
        >>> crime = sm.datasets.statecrime.load_pandas().data
        >>> c = smf.ols("murder ~ poverty", crime).fit().contributions("poverty", prior={"poverty": stats.norm(0, 1)})
        >>> c.log_prior([0, 1]).round(3).tolist()
        [-0.919, -1.419]
        """
        index, t = self._values_and_positions(values)
        return pd.Series(
            per_value(self._analysis.focus.axis, self._with_prior("log_prior()").log_prior(t), t),
            index,
            name="log_prior",
        )

    def log_posterior(self, values: Any = None) -> pd.Series:
        """Return :meth:`log_prior` plus the pooled curve: the log posterior density, up to a constant."""
        index, t = self._values_and_positions(values)
        density = self._with_prior("log_posterior()").log_posterior(t)
        return pd.Series(per_value(self._analysis.focus.axis, density, t), index, name="log_posterior")

    @shows_progress
    def credible_int(self, alpha: float = 0.05) -> Interval:
        """Return the interval that leaves `alpha` / 2 of the posterior in each tail."""
        curve = self._with_prior("credible_int()")
        reference = self._analysis.model_reference
        reference.quantile(alpha)  # refuses an alpha that is no probability
        if reference.refusal:
            raise NoIntervalError(reference.refusal)
        lower, upper = curve.focus.axis.value(curve.posterior_quantile(np.array([alpha / 2, 1 - alpha / 2])))
        return Interval([(float(lower), float(upper))], ("crossed", "crossed"))

    @property
    def prior_conflict(self) -> float:
        """The two-sided p-value of the estimate among those that the prior predicts. It is NaN if the prior is flat."""
        conflict = self._with_prior("prior_conflict").conflict
        return np.nan if conflict is None else conflict

    @property
    def integration_error(self) -> float:
        """The largest estimated error of the integrated curve within 3 of its peak, in log-likelihood units."""
        return method_notes.largest_error(self._analysis, self._with_prior("integration_error"))

    @shows_progress
    def split(self, values: Any = None) -> pd.DataFrame:
        """Return the integrated curve as ``profile`` + ``laplace`` + ``remainder``, with its ``error``.

        The Laplace term is what a normal approximation to the integral adds to the profile, and the
        remainder is what that approximation misses. Each is 0 at the estimate. From ``draws=`` there
        is no Laplace term, and the remainder is the whole difference.
        """
        curve, (index, t) = self._with_prior("split()"), self._values_and_positions(values)
        return laplace_split(curve, self._analysis.profile, t).set_axis(index)

    @shows_progress
    def plot_methods(
        self, methods: Sequence[str] | None = None, *, prior: Any = None, axes: Any = None, **options: Any
    ) -> "Figure":
        """Draw the estimated, profile and integrated curves side by side, on shared axes.

        Parameters
        ----------
        methods
            The methods to draw, in order. "modified" may be among them. The default leaves out
            "estimated" under separation, where there are no estimates to hold.
        prior
            The prior of the integrated panel. The default is this result's own, or else flat.
        axes
            One matplotlib Axes for each method. The default is a new figure.
        **options
            Any of :meth:`plot`'s, such as `anchor`, `highlight` or `hue`.
        """
        from unitlik.display.frames.curves import interval_name
        from unitlik.display.panels import side_by_side

        if methods is None:
            methods = ["estimated"] * (not np.isinf(self._analysis.profile.peak)) + ["profile", "integrated"]
        methods = list(dict.fromkeys([methods] if isinstance(methods, str) else methods))
        if not methods or (axes is not None and np.size(axes) != len(methods)):
            raise ValueError("plot_methods() needs one or more methods, and as many axes if axes= is given.")
        if prior is not None and "integrated" not in methods:
            raise ValueError('prior= has no effect without "integrated" among the methods.')
        analyses = [self._by_method(choose_method(method, {}), prior) for method in methods]
        # A flat curve has no range of its own to show.
        spans = [end for each in [each for each in analyses if not each.is_flat] or analyses for end in each.span]
        grid = self._analysis.shared_grid(spans, options.get("anchor"))
        legend, panels = options.pop("legend", True), {}
        if options.get("highlight") is None and options.get("hue") is None:
            # The same units are named in every panel, so that they can be followed across.
            named = judgement_of(self._analysis, options.get("alpha", 0.05)).named
            options["highlight"] = self._analysis.units.labels[named].tolist()[::-1]
        for each in analyses:
            shown: Any = type(self)(each.on_grid(grid))  # type: ignore[call-arg]
            title = each.method + " (too narrow)" * (each.method == "estimated")
            title += " (misleads)" * (each.method == "profile" and each.distortion is not None)
            title += ", prior included" * holds_prior(each.curve)
            panels[title] = partial(shown.plot, legend=False, **options)
        axes = None if axes is None else list(np.ravel(axes))
        pooled = "pooled" if any(holds_prior(each.curve) for each in analyses) else "pooled likelihood"
        interval = interval_name(options.get("alpha", 0.05))
        return side_by_side(panels, pooled, interval, axes, legend, options.get("hue") is not None)

    def _by_method(self, method: str, prior: Any) -> Analysis:
        analysis = self._analysis
        if method == "integrated" and prior is not None:
            return analysis.with_method(method, {"prior": prior})
        options = {name: value for name, value in analysis.options.items() if name in OPTIONS[method]}
        return analysis if method == analysis.method else analysis.with_method(method, options)
