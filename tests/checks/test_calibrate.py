"""Calibration and the bootstrap: the right rates, one answer for one seed, and no hidden failures."""

import runpy
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import special, stats

import unitlik  # noqa: F401

FALSE_ALARMS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "false_alarms.py"))


@pytest.fixture(scope="module")
def crime():
    return smf.ols("murder ~ poverty + urban", sm.datasets.statecrime.load_pandas().data).fit()


@pytest.fixture(scope="module")
def logistic():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=150), "site": np.arange(150) % 15})
    data["y"] = rng.binomial(1, special.expit(data.x))
    return smf.logit("y ~ x", data).fit(disp=0).contributions("x", by="site")


@pytest.mark.slow
def test_pvalues_are_uniform_when_the_model_is_true():
    pvalues = []
    for family, layout in zip(
        ["Gaussian", "binary", "Poisson"], ["60 rows", "10 groups of 20", "200 rows"], strict=True
    ):
        for seed, (results, _) in enumerate(FALSE_ALARMS["trials"](family, layout, "nothing", 50)):
            c = results.contributions("x1", by=FALSE_ALARMS["LAYOUTS"][layout][1])
            pvalues.append(c.calibrate(39, seed).pvalue)
    assert stats.binomtest(sum(each <= 0.05 for each in pvalues), len(pvalues), 0.05).pvalue > 0.01
    assert stats.kstest(np.array(pvalues) - 1 / 80, "uniform").pvalue > 0.01


def test_known_variance_gives_the_closed_form():
    y = np.random.default_rng(3).normal(size=20)
    results = sm.OLS(y, np.ones(20)).fit(cov_type="fixed scale", cov_kwds={"scale": 1.0})
    units = results.contributions().calibrate(1500).units
    residuals = np.abs(y - y.mean())
    np.testing.assert_allclose(units["conflict"], residuals**2 / 2, rtol=0.03, atol=1e-3)
    alone = 2 * stats.norm.sf(residuals / np.sqrt(1 - 1 / 20))
    np.testing.assert_allclose(units["pvalue"], alone, atol=0.04)
    np.testing.assert_allclose(units["adjusted_pvalue"], 1 - (1 - alone) ** 20, atol=0.04)


def test_calibration_agrees_with_the_summary_and_the_verdict(crime, logistic):
    for c in (crime.contributions("poverty"), logistic):
        calibration = c.calibrate(199)
        assert calibration.unit == c.summary().table.index[0]
        assert calibration.pvalue == pytest.approx(c.verdict.pvalue, abs=0.12)


def answers(c, **options):
    return [
        c.calibrate(260, rng=5, **options).simulated,
        c.heterogeneity(n_sims=4, rng=5, **options).simulated,
        c.bootstrap(3, 4, rng=5, **options).curves,
        c.leave_one_out([0, 1], **options),
    ]


@pytest.mark.slow
def test_one_seed_gives_one_answer_on_any_number_of_workers(logistic):
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    for serial, parallel in zip(answers(logistic), answers(logistic, n_jobs=2), strict=True):
        np.testing.assert_allclose(serial, parallel, rtol=1e-12)
    assert not np.allclose(logistic.calibrate(20, rng=6).simulated, logistic.calibrate(20, rng=5).simulated)
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


def test_dask_gives_the_same_answer(logistic):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "processes": False}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster),
        joblib.parallel_config(backend="dask"),
    ):
        on_dask = answers(logistic)
        assert sum(worker.state.executed_count for worker in cluster.workers.values()) >= 10  # a task for each batch
    for serial, parallel in zip(answers(logistic), on_dask, strict=True):
        np.testing.assert_allclose(serial, parallel, rtol=1e-12)


def test_a_generator_may_return_responses_a_fit_or_contributions(crime):
    exog, sigma = crime.model.exog, np.sqrt(crime.ssr / crime.nobs)

    def responses(rng):
        return rng.normal(crime.fittedvalues, sigma)

    def fit(rng):
        return sm.OLS(responses(rng), pd.DataFrame(exog, columns=crime.params.index)).fit()

    c = crime.contributions("poverty")
    generators = [
        responses,
        fit,
        lambda rng: fit(rng).contributions("urban"),
        lambda params, rng: rng.normal(exog @ params.iloc[:3], params["sigma"]),
    ]
    for generator in generators:
        np.testing.assert_allclose(c.calibrate(9, simulate=generator).simulated, c.calibrate(9).simulated, rtol=1e-6)
    own = c.calibrate(9, simulate=responses, statistic=lambda each: each.estimate)
    assert own.statistic == c.estimate
    assert own.simulated.std() == pytest.approx(crime.bse["poverty"], rel=0.5)


def test_failed_replicates_are_counted_and_reported(crime):
    failed = []

    def unreliable(rng):
        if rng.random() < 0.3:
            failed.append(1)
            raise np.linalg.LinAlgError("no luck")
        return rng.normal(size=51)

    with pytest.warns(UserWarning, match="of 50 replicates failed"):
        calibration = crime.contributions("poverty").calibrate(50, simulate=unreliable)
    assert calibration.failures == {"LinAlgError: no luck": len(failed)}
    assert len(calibration.simulated) + calibration.n_failed == calibration.n_sims == 50
    assert calibration.pvalue == 1 / (51 - len(failed))
    assert f"{len(failed)} of 50 replicates failed" in repr(calibration)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_sims": 0}, ValueError, "n_sims must be"),
        ({"simulate": "prior"}, TypeError, "simulate must be"),
        ({"n_sims": 3, "simulate": lambda rng: np.zeros(5)}, ValueError, "51 new responses"),
        ({"statistic": lambda c: c.conf_int()}, ValueError, "one number"),
    ],
)
def test_bad_arguments_are_named(crime, options, error, message):
    with pytest.raises(error, match=message):
        crime.contributions("poverty").calibrate(**options)


def test_a_quasi_likelihood_is_not_simulated_as_poisson():
    results = sm.GLM([0, 9, 1, 14, 2, 0, 7], np.ones(7), sm.families.Poisson()).fit(scale="X2")
    with pytest.raises(ValueError, match="simulate="):
        results.contributions().calibrate()


def test_only_long_runs_show_a_bar(crime, capsys, monkeypatch):
    c = crime.contributions("poverty")
    c.calibrate(5)
    monkeypatch.setattr("unitlik.numerics.progress._SECONDS_BEFORE_BAR", 0)
    c.calibrate(39, progress=False).envelope()
    assert capsys.readouterr().err == ""
    c.calibrate(5)
    assert "simulations" in capsys.readouterr().err
    crime.contributions("urban").summary()
    assert "working" in capsys.readouterr().err


def test_the_envelope_is_of_the_curves_as_plotted():
    y = np.random.default_rng(3).normal(size=20)
    c = sm.OLS(y, np.ones(20)).fit(cov_type="fixed scale", cov_kwds={"scale": 1.0}).contributions()
    calibration = c.calibrate(199)
    envelope = calibration.envelope(0.2)
    # A curve is r d - d² / 2 at a distance d, and the largest residual's 90th percentile is known.
    distance, residual = envelope.index - y.mean(), stats.norm.ppf(0.9 ** (1 / 20)) * np.sqrt(19 / 20)
    np.testing.assert_allclose(envelope["upper"] + distance**2 / 2, residual * np.abs(distance), rtol=0.08, atol=1e-6)
    np.testing.assert_allclose(envelope["lower"] + distance**2 / 2, -residual * np.abs(distance), rtol=0.08, atol=1e-6)
    edges = [line.get_ydata() for line in calibration.plot(alpha=0.2).lines if line.get_gid() == "envelope"]
    np.testing.assert_allclose(edges, envelope.T + 2 / 20)


def test_the_lineup_hides_the_real_data_among_19(crime):
    calibration = crime.contributions("poverty").calibrate(19)
    axes = calibration.lineup().axes
    assert [ax.get_title() for ax in axes] == [str(number) for number in range(1, 21)]
    assert len({ax.get_ylim() for ax in axes}) == 1
    assert np.argmax([ax.lines[-1].get_ydata().max() for ax in axes]) + 1 == calibration.lineup_position


def test_the_bootstrap_of_unequal_clusters_keeps_the_variance_ratio():
    rng, grid = np.random.default_rng(0), [0.5, 1.0, 1.5]
    x, groups = rng.normal(size=40), np.repeat(np.arange(6), [2, 3, 5, 7, 10, 13])
    model = sm.OLS(x + rng.normal(size=40) + rng.normal(size=6)[groups] * x, sm.add_constant(x))
    plain = model.fit().contributions("x1", by=groups, grid=grid)
    clustered = model.fit(cov_type="cluster", cov_kwds={"groups": groups}).contributions("x1", grid=grid)
    assert clustered.variance_ratio > 2
    np.testing.assert_allclose(
        clustered.bootstrap(2, 9).curves * clustered.variance_ratio, plain.bootstrap(2, 9).curves
    )


def test_the_bootstrap_resamples_the_others_and_keeps_the_unit():
    x, y = np.array([0.0, 1, 2, 5]), np.array([0.3, 0.7, 2.9, 3.0])
    results = sm.OLS(y, sm.add_constant(x)).fit(cov_type="fixed scale", cov_kwds={"scale": 1.0})
    c = results.contributions("x1", grid=[0.0, 0.4, 1.0])
    bootstrap, slopes = c.bootstrap(3, 60), np.r_[c.grid, c.estimate]
    possible = []
    for others in np.ndindex(3, 3, 3):
        offsets = y[[*others, 3], None] - x[[*others, 3], None] * slopes
        curve = -((offsets[-1] - offsets.mean(axis=0)) ** 2) / 2
        possible.append(curve[:-1] - curve[-1])
    gaps = np.abs(bootstrap.curves.to_numpy()[:, None] - possible).max(axis=2)
    assert gaps.min(axis=1).max() < 1e-7
    assert len(set(gaps.argmin(axis=1))) > 6
    np.testing.assert_allclose(bootstrap.band["curve"], c.curves.loc[3])
    np.testing.assert_allclose(bootstrap.plot().lines[-1].get_ydata(), c.curves.loc[3])


def test_with_no_other_parameter_the_band_is_the_curve():
    c = sm.GLM([2, 5, 3, 4, 9], np.ones(5), sm.families.Poisson()).fit().contributions()
    band = c.bootstrap(4, 5).band
    np.testing.assert_allclose(band[["lower", "upper"]].T, [band["curve"]] * 2, atol=1e-8)


def test_resamples_that_lose_the_focus_are_counted():
    data = pd.DataFrame({"x": np.arange(10) == 0, "y": np.sin(np.arange(10))})
    with pytest.warns(UserWarning, match="not estimable"):
        bootstrap = smf.ols("y ~ x", data).fit().contributions().bootstrap(5, 20)
    assert 0 < bootstrap.n_failed == 20 - len(bootstrap.curves)


def test_a_prior_makes_the_data_prior_predictive():
    results = sm.GLM([3, 5, 4, 2, 6], np.ones(5), sm.families.Poisson()).fit()
    c = results.contributions("const", prior={"const": stats.norm(3, 0.5)})
    drawn = []

    def record(params, rng):
        drawn.append(params["const"])
        return rng.poisson(np.exp(params["const"]), 5)

    c.calibrate(100, simulate=record)
    assert stats.kstest(drawn, stats.norm(3, 0.5).cdf).pvalue > 0.01
    assert "from the prior predictive" in repr(c.calibrate(3))
    assert "from the fitted model" in repr(c.calibrate(3, simulate="fitted"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "prior",
    [
        {"x1": stats.Normal(mu=0.4, sigma=0.1)},
        {"x1": stats.norm(0.4, 0.1), "const": None},
        {"exp(x1)": stats.lognorm(0.1, scale=np.exp(0.4))},
        pd.Series({"x1": stats.norm(0.4, 0.1)}),
        stats.Normal(mu=0.4, sigma=0.1),
    ],
)
def test_parameters_without_a_prior_are_held_at_their_estimates(prior):
    design, drawn = sm.add_constant(np.linspace(-1, 1, 6)), []
    results = sm.GLM([3, 5, 4, 2, 6, 7], design, sm.families.Poisson()).fit()

    def record(params, rng):
        drawn.append(params)
        return rng.poisson(np.exp(design @ params))

    results.contributions("x1", prior=prior).calibrate(60, simulate=record)
    const, slope = np.transpose(drawn)
    assert const == pytest.approx(results.params[0])
    assert stats.kstest(slope, stats.norm(0.4, 0.1).cdf).pvalue > 0.001


def test_the_prevalidation_vignette(run_vignette):
    found = run_vignette("08_prevalidation.py")
    assert found["naive"].pvalue < 0.05 < found["calibration"].pvalue
    assert 0.12 < found["false_alarms"] < 0.3
    assert found["heterogeneity"].pvalue > 0.05
    assert found["calibration"].n_failed == found["heterogeneity"].n_failed == 0
