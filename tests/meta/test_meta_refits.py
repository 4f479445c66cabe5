"""Many refits of a random-effects meta-analysis share a table of its terms. The data are simulated."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import unitlik


def sparse_counts(size=12):
    rng = np.random.default_rng(0)
    n, risk = rng.integers(15, 300, size), rng.beta(1, 25, size)
    treated = rng.binomial(n, risk * rng.lognormal(-0.5, 0.8, size))
    events = {"control_events": rng.binomial(n, risk), "treated_events": treated}
    return pd.DataFrame({"study": range(size), "control_total": n, "treated_total": n, **events})


def quartiles(size=11):
    rng = np.random.default_rng(1)
    samples = rng.normal(rng.normal(10, 1, (size, 1)), 2, (size, 25))
    columns = dict(zip(["q1", "median", "q3"], np.quantile(samples, [0.25, 0.5, 0.75], axis=1), strict=True))
    return pd.DataFrame({"study": range(size), "n": 25, **columns})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fit", "data"), [(unitlik.meta.two_by_two, sparse_counts()), (unitlik.meta.summaries, quartiles())]
)
def test_leaving_out_each_study_gives_the_fresh_fits(fit, data):
    table = fit(data, effects="random").contributions().leave_one_out()
    for study in (0, 4, 9):
        fresh = fit(data.drop(study), effects="random").contributions()
        found = table[["estimate", "lower", "upper"]].iloc[study]
        assert_allclose(found, [fresh.estimate, *fresh.conf_int()], atol=1e-5)


def test_the_table_serves_a_resample_near_and_far_but_not_new_data():
    exact = unitlik.meta.two_by_two(sparse_counts(), effects="random").source.likelihood
    tabulated, rows = exact.for_many_refits(), np.array([7, 0, 0, 3, 11, 7])
    theta = np.array([(mean, tau) for mean in (-40, -2, -0.3, 1) for tau in (0, 1e-3, 0.4, 3, 500)])
    found, expected = (each.take(rows).derivatives(theta, np.eye(2), 2) for each in (tabulated, exact))
    for one, other, tolerance in zip(found, expected, (1e-6, 1e-5, 1e-3), strict=True):
        assert_allclose(one, other, atol=tolerance, rtol=tolerance)
    drawn = [each.simulate(exact.start, np.random.default_rng(0)).terms(theta) for each in (tabulated, exact)]
    assert_allclose(*drawn, atol=1e-12)
