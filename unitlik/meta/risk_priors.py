"""Priors on the two risks, under which each two-by-two table has its own integrated likelihood.

Independent priors on the risks imply a prior for the effect and, given the effect, one for the control risk.
Each study averages its two binomials over the second. The first enters the posterior once.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import special, stats

from unitlik.focus.base import LinearFocus
from unitlik.inference.adjusted import Adjusted
from unitlik.inference.bayes.bayesian import CurveWithPrior
from unitlik.inference.bayes.factors import Univariate
from unitlik.inference.curve import Terms
from unitlik.inference.profile import Profile
from unitlik.models.studies.pooled import MetaAnalysis
from unitlik.models.studies.tables import Tables
from unitlik.numerics.arrays import Array, Rows, blocks, quiet
from unitlik.numerics.batched_newton import maximise
from unitlik.numerics.differences import first_difference, second_difference
from unitlik.numerics.jet import Jet
from unitlik.numerics.quadrature import integrate

_RISKS = ("treated_risk", "control_risk")
# Beyond these logs of a risk and of its complement, a density is continued as the power that it is there.
_TAILS = np.log(2.0) * np.array([[-400, -500], [-27, -45]])
_MOST_CACHED = 2**22
_DIFFERENCE = 0.01  # on a logit-like scale
_MODE_TOLERANCE = 1e-2  # in the log integrand: quadrature needs only a rough mode


def risk_curve(profile: Profile, method: str, prior: Any) -> "RiskIntegrated | None":
    """Return the curve under priors on the risks, or None if the prior is about something else."""
    if method != "integrated" or not isinstance(prior, Mapping) or not prior.keys() & set(_RISKS):
        return None
    likelihood = profile.likelihood
    if prior.keys() - set(_RISKS):
        raise ValueError(
            "Priors on the two risks already imply one for the effect. Give only 'control_risk' and 'treated_risk'."
        )
    if not isinstance(likelihood, MetaAnalysis) or likelihood.names != ["effect"]:
        raise ValueError(
            "Priors on the two risks describe one effect that all studies share. Fit with effects='common' and no "
            "moderators or selective reporting, or put the priors on 'effect' and 'tau'."
        )
    if not isinstance(profile.focus, LinearFocus):
        raise ValueError("With priors on the two risks, the focus must be 'effect' or its exponential.")
    return RiskIntegrated(profile, [_RiskPrior(name, prior.get(name, stats.uniform())) for name in _RISKS])


class _RiskPrior(Univariate):
    @quiet
    def __init__(self, name: str, distribution: Any) -> None:
        super().__init__(name, distribution)
        if self.support.lower < 0 or self.support.upper > 1:
            raise ValueError(
                f"The prior for {name!r}, {self}, must lie within 0 and 1, as scipy.stats.beta(1, 1) does."
            )
        at_tails = self.logpdf(np.array([np.exp(_TAILS[0]), -np.expm1(_TAILS[1])]))
        self.powers = np.nan_to_num(np.diff(at_tails) / np.diff(_TAILS), nan=0, posinf=0, neginf=0)[:, 0]

    def log_density(self, logs: Array) -> Array:
        """Return the log density, given the logs of the risk and of its complement."""
        beyond = [np.minimum(each - tail, 0) for each, tail in zip(logs, _TAILS[:, 0], strict=True)]
        risk = np.clip(np.exp(logs[0]), np.exp(_TAILS[0, 0]), -np.expm1(_TAILS[1, 0]))
        return self.logpdf(np.clip(risk, *self.support)) + self.powers[0] * beyond[0] + self.powers[1] * beyond[1]


class RiskIntegrated(Adjusted, CurveWithPrior):
    method = "integrated"
    integration = "quadrature, study by study"
    notes = (
        "Each study is integrated on its own, over the prior for its control risk given the effect. Even a study "
        "with no events then has a curve, which comes from the priors and the sizes of its arms.",
    )

    @quiet
    def __init__(self, profile: Profile, priors: list[_RiskPrior]) -> None:
        super().__init__(profile)
        assert isinstance(self.likelihood, MetaAnalysis) and isinstance(self.likelihood.studies, Tables)
        assert isinstance(self.focus, LinearFocus)
        self.tables, self.priors = self.likelihood.studies, priors
        self.weight, self.offset = self.focus.weights[0], self.focus.offset
        self.prior_description = "; ".join(f"{name} ~ {each}" for name, each in zip(_RISKS, priors, strict=True))
        treated, n_treated, control, n_control = self.tables.cells(slice(None))
        counts = np.c_[treated, n_treated - treated, control, n_control - control]
        # Identical tables are integrated once. A table of no patients, which sorts first, gives the prior itself.
        self.counts, which = np.unique(np.r_[np.zeros((1, 4)), counts], axis=0, return_inverse=True)
        self.table_of_study = which.ravel()[1:]
        self._known: dict[float, Array] = {}
        # The prior's own integrand, at an effect of 0, must fall off in both tails.
        far = self._log_integrand(np.array([[-2e4, -1e4, 1e4, 2e4]]), np.zeros((1, 1)), np.zeros((4, 1, 1)))[0]
        if far[0] > far[1] - 1 or far[3] > far[2] - 1:
            raise ValueError(
                "These priors give no effect at all an infinite density on this scale, so the integrated likelihood "
                "collapses there. Use the odds ratio, or priors such as scipy.stats.beta(1, 1)."
            )
        starts = [(self.weight * self._effect_of_medians() + self.offset, profile.step)]
        self._settle(self._find_peak(starts))
        self._reference = self._studies(self.peak_theta * self.weight + self.offset)[0]

    def _effect_of_medians(self) -> float:
        return float(np.subtract(*self.tables.link(np.array([prior.ppf(0.5) for prior in self.priors]))))

    def _log_integrand(self, u: Array, effect: Array, counts: Array) -> Array:
        """Return the log of likelihood × prior, in the effect and a variable u that sweeps the risks that it allows."""
        lower, upper = self.tables.nuisance_range(effect, *(prior.support for prior in self.priors))
        # A softened clip maps the whole line into the range that the priors allow.
        x = np.clip(u, lower, upper) + np.log1p(np.exp(-np.abs(u - lower))) - np.log1p(np.exp(-np.abs(u - upper)))
        log_slope = special.log_expit(u - lower) + special.log_expit(upper - u) + np.log(-np.expm1(lower - upper))
        logs, log_jacobian = self.tables.log_risks(x, effect)
        density = self.priors[0].log_density(logs[:2]) + self.priors[1].log_density(logs[2:])
        return np.fmax((counts * logs).sum(axis=0) + density + log_jacobian + log_slope, -np.inf)

    def _log_integrals(self, effects: Array, counts: Array) -> Array:
        """Return the log of each table's integral at each effect, (effects, tables)."""
        effect, cells = effects.repeat(len(counts)), np.tile(counts.T, len(effects))
        found = np.empty(len(effect))
        for some in blocks(len(effect), 1, 1024):
            found[some] = self._integrate(effect[some], cells[:, some])
        return found.reshape(len(effects), -1)

    def _integrate(self, effect: Array, cells: Array) -> Array:
        def integrand(u: Array, which: Array) -> Jet:
            return Jet.zeros(0, u.shape)._replace(
                value=self._log_integrand(u, effect[which, None], cells[:, which, None])
            )

        def differences(u: Array, which: Array) -> Jet:
            below, middle, above = integrand(u.T + _DIFFERENCE * np.array([-1, 0, 1]), which).value.T
            slope = first_difference(below, above, _DIFFERENCE)
            return Jet.scalar(middle, slope, second_difference(below, middle, above, _DIFFERENCE))

        start = np.log((cells[0] + cells[2] + 0.5) / (cells[1] + cells[3] + 0.5))[None]
        mode, jet, _ = maximise(differences, start, np.full(start.shape, 2.0), _MODE_TOLERANCE, 40)
        return integrate(integrand, mode[0], np.fmax(-jet.hessian[0, 0], 0.1) ** -0.5).log

    @quiet
    def _studies(self, t: Array) -> Array:
        """Return the studies' log integrated likelihoods, (B, m)."""
        known = self._known if len(self._known) * len(self.counts) < _MOST_CACHED else {}
        new = [each for each in dict.fromkeys(t.tolist()) if each not in known and np.isfinite(each)]
        if new:
            logs = self._log_integrals((np.array(new) - self.offset) / self.weight, self.counts)
            known.update(zip(new, np.where(logs[:, :1] > -np.inf, logs - logs[:, :1], -np.inf), strict=True))
        impossible = np.full(len(self.counts), -np.inf)
        rows = [known.get(each, impossible) for each in t.tolist()]
        return np.reshape(rows, (len(t), len(self.counts)))[:, self.table_of_study]

    def _height(self, t: Array) -> Array:
        return self._studies(t).sum(axis=1)

    @quiet
    def terms(self, t: Array) -> Terms:
        values = np.where((t == self.peak)[:, None], 0, self._studies(t) - self._reference)

        def evaluate(rows: Rows) -> Array:
            return values[:, rows].copy()

        return evaluate

    @quiet
    def log_prior(self, t: Array) -> Array:
        values, finite = np.full(len(t), -np.inf), np.isfinite(t)
        if finite.any():
            values[finite] = self._log_integrals((t[finite] - self.offset) / self.weight, self.counts[:1])[:, 0]
        return values - np.log(abs(self.weight))

    def draw_parameters(self, size: int, rng: np.random.Generator) -> Array:
        return np.subtract(*self.tables.link(np.array([prior.ppf(rng.random((size, 1))) for prior in self.priors])))
