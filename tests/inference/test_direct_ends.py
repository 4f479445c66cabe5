"""Venzon and Moolgavkar's ends, against refits by statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st

from unitlik.api import source_of
from unitlik.inference.direct_ends import direct_ends
from unitlik.inference.solver.modes import modes_of


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 10_000), st.sampled_from([sm.families.Binomial(), sm.families.Poisson()]))
def test_a_refit_at_each_end_has_lost_the_squared_root(seed, family):
    rng, roots = np.random.default_rng(seed), np.array([-1.96, 1.96, 0.5])
    design, y = sm.add_constant(rng.normal(size=(80, 2))), 1.0 * (rng.random(80) < 0.4)
    results = sm.GLM(y, design, family).fit(tol=1e-12)
    likelihood = source_of(results).likelihood
    away = direct_ends(likelihood, modes_of(likelihood)[0], np.tile([0.0, 0, 1], (3, 1)), roots)
    for root, distance in zip(roots, away, strict=True):
        refit = sm.GLM(y, design[:, :2], family, offset=(results.params[2] + distance) * design[:, 2]).fit(tol=1e-12)
        assert np.sign(distance) * np.sqrt(refit.deviance - results.deviance) == pytest.approx(root, abs=1e-8)
