"""Likelihoods with two normal bumps, whose profile is the higher of two parabolas."""

from dataclasses import replace

import numpy as np
import pytest

import unitlik
from unitlik.errors import SearchError
from unitlik.inference.intervals import level_set
from unitlik.inference.profile import Profile
from unitlik.inference.solver.continuation import Continuation
from unitlik.inference.solver.envelope import highest
from unitlik.inference.solver.modes import find_modes
from unitlik.numerics.arrays import quiet


def two_bumps(height, centre, precision=1):
    """Return a likelihood with bumps at (0, 0) and (`centre`, 20), the focus on `a`, and the maximum on each."""

    def loglik(p, data):
        second = height - (precision * (p["a"] - centre) ** 2 + (p["b"] - 20) ** 2) / 2
        return data * np.logaddexp(-(p["a"] ** 2 + p["b"] ** 2) / 2, second)

    analysis = unitlik.fit(loglik, np.full(4, 0.25), {"a": 0.1, "b": 0.1}).contributions("a")._analysis
    likelihood = analysis.source.likelihood
    modes = find_modes(likelihood, np.array([[0, 0], [centre, 20.0]]), own_starts=False)
    return likelihood, analysis.focus, sorted(modes, key=lambda mode: mode.theta[1])


def test_a_higher_peak_that_is_found_late_stops_that_call_and_later_ones():
    likelihood, focus, modes = two_bumps(1, 9)
    profile = Profile(likelihood, focus, modes[:1], restarts=np.array([[0, 20.0]]))
    for call in (lambda: profile.pooled(np.array([6.0])), lambda: level_set(profile, 1.92)):
        with pytest.raises(SearchError, match="leads above the peak"):
            call()


@pytest.mark.parametrize(("height", "centre", "precision"), [(-1, 2, 1), (-0.5, 1.1, 100), (-9, 0, 0.1)])
def test_a_lesser_ridge_is_solved_only_where_it_may_be_the_highest(height, centre, precision):
    likelihood, focus, modes = two_bumps(height, centre, precision)
    branches = [Continuation(likelihood, focus, replace(mode, t=mode.theta[0], slope=0.0), 1.0) for mode in modes]
    t = np.linspace(-5, 5, 401)
    found = [point.loglik for point in quiet(highest)(branches, t, True, np.inf)]
    assert found == pytest.approx(np.maximum(-(t**2) / 2, height - precision * (t - centre) ** 2 / 2), abs=1e-6)
    assert len(branches[1].known) < 0.6 * len(t)
