"""The integrated likelihood from a user's draws, in a normal model where the answer is known."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import signal, stats

import unitlik  # noqa: F401

AT = np.array([0.55, 0.8, 1.3])


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(4)
    data = pd.DataFrame({"x": rng.normal(size=30)})
    data["y"] = data.x + rng.normal(size=30)
    results = smf.ols("y ~ x - 1", data).fit(cov_type="fixed scale", cov_kwds={"scale": 1.0})
    estimate, error = results.params["x"], results.bse["x"]
    precision = error**-2 + 1 / 0.7**2
    posterior = stats.norm(estimate / error**2 / precision, precision**-0.5)
    draws = {"posterior": posterior.rvs(8000, rng), "prior": rng.normal(0, 0.7, 8000)}
    return results, {name: pd.DataFrame({"x": values}) for name, values in draws.items()}, posterior


def assert_recovers(c, results):
    truth = -0.5 * ((AT - results.params["x"]) / results.bse["x"]) ** 2
    assert np.abs(c.at(AT).sum() - truth).max() < 3 * c.integration_error < 0.5
    assert c.estimate == pytest.approx(results.params["x"], abs=0.1 * results.bse["x"])


def test_every_form_recovers_the_likelihood(model):
    results, draws, _ = model
    forms = [
        {"draws": draws},
        {"draws": (draws["posterior"], draws["prior"])},
        {"draws": draws["posterior"], "prior_draws": draws["prior"]},
        {"draws": draws["posterior"], "prior": draws["prior"]},
        {"draws": draws["posterior"], "prior": {"x": stats.norm(0, 0.7)}},
    ]
    for form in forms:
        assert_recovers(results.contributions("x", **form), results)


def test_arviz_groups_are_read_by_coordinate(model):
    results, draws, _ = model

    class Variable:
        """The part of an xarray DataArray that is read, so that the tests need no xarray."""

        dims = ("chain", "draw", "term")

        def __init__(self, frame):
            self.values = np.stack([np.zeros((4, 2000)), frame.x.to_numpy().reshape(4, -1)])

        def transpose(self, *dims):
            assert dims == ("term", ...)
            return self.values

        def __getitem__(self, dim):
            return SimpleNamespace(values=["other", "x"])

    groups = {name: SimpleNamespace(data_vars={"beta": Variable(frame)}) for name, frame in draws.items()}
    assert results.contributions("x", draws=groups).estimate == results.contributions("x", draws=draws).estimate

    # A non-centred model has standardised coefficients along the same coordinates.
    for name, frame in draws.items():
        groups[name].data_vars["beta_z"] = Variable(frame / 0.7)
    assert results.contributions("x", draws=groups).estimate == results.contributions("x", draws=draws).estimate
    for name in ("prior", "posterior"):
        del groups[name].data_vars["beta"]
        with pytest.raises(ValueError, match=rf"{name} draws have beta_z\[x\]"):
            results.contributions("x", draws=groups)


def test_nothing_is_claimed_beyond_the_draws(model):
    results, draws, posterior = model
    c = results.contributions("x", draws=draws)
    assert c.at([-1, 3]).isna().all(axis=None)
    assert draws["posterior"].x.min() < c.grid[0] < c.grid[-1] < draws["posterior"].x.max()
    assert np.isfinite(c.curves).all(axis=None)
    with pytest.raises(ValueError, match="reaches beyond"):
        c.support(12)
    np.testing.assert_allclose(c.credible_int(), posterior.ppf([0.025, 0.975]), atol=0.02)
    np.testing.assert_allclose(c.log_posterior(AT), c.log_prior(AT) + c.at(AT).sum(), atol=1e-9)
    np.testing.assert_allclose(c.log_prior(AT), stats.norm(0, 0.7).logpdf(AT), atol=0.08)
    assert "The draws support x from" in str(c.summary())
    assert {"prior", "posterior"} <= {line.get_gid() for line in c.plot().lines}


def test_a_function_of_the_draws_and_a_column_of_the_focus(model):
    results, draws, _ = model
    plain = results.contributions("x", draws=draws).estimate
    own = {name: pd.DataFrame({"exp(x)": np.exp(frame.x)}) for name, frame in draws.items()}
    for each in (draws, own):
        assert results.contributions("exp(x)", draws=each).estimate == pytest.approx(np.exp(plain))


def test_autocorrelation_raises_the_error(model):
    results, draws, posterior = model
    noise = signal.lfilter([np.sqrt(1 - 0.9**2)], [1, -0.9], np.random.default_rng(0).normal(size=8000))
    sticky = pd.DataFrame({"x": posterior.mean() + posterior.std() * noise})
    errors = [
        results.contributions("x", draws=each, prior=stats.norm(0, 0.7)).split(AT[0])["error"].item()
        for each in (draws["posterior"], sticky)
    ]
    assert 3 < errors[1] / errors[0] < 8


def test_bad_draws_are_named(model):
    results, draws, _ = model
    posterior, prior = draws.values()
    for given, message in [
        (posterior, "prior is needed too"),
        ((posterior.rename(columns={"x": "X"}), prior), "Did you mean 'X'"),
        ((posterior[:50], prior), "at least 200"),
        ((posterior + 9, prior), "where the prior does not reach"),
        ((posterior.to_numpy(), prior), "must be a DataFrame"),
        ((posterior.assign(x="a"), prior), "must be equally many numbers"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            results.contributions("x", draws=given)
