"""unitlik.fit with an interval, beside iminuit's migrad and minos on the same function."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from harness import Row, seconds
from iminuit import Minuit
from scipy import special, stats

import unitlik

START, POSITIVE = {"a": 0.0, "b": 0.0, "c": 0.0, "d": 0.0}, (1e-6, None)


def table(n: int) -> pd.DataFrame:
    rng = np.random.default_rng(n)
    u = rng.gamma(3, 0.4, n)
    data = pd.DataFrame({"u": u, "v": 0.6 * u + rng.normal(size=n), "w": 1.0 * (rng.random(n) < 0.2)})
    eta = 0.5 + 0.4 * data.u - 0.3 * data.v + 0.2 * data.w
    return data.assign(
        y=eta + 1.5 * rng.standard_t(5, n),
        time=np.exp(eta) * rng.weibull(1.4, n),
        visits=1.0 * rng.negative_binomial(3, 3 / (3 + np.exp(eta))),
    )


def predictor(p, d):
    return p["a"] + p["b"] * d["u"] + p["c"] * d["v"] + p["d"] * d["w"]


def student(p, d):
    return stats.t.logpdf(d["y"], 5, predictor(p, d), p["k"])


def weibull(p, d):
    z = p["k"] * (np.log(d["time"]) - predictor(p, d))
    return np.log(p["k"]) + z - np.exp(z)


def negative_binomial(p, d):
    return stats.nbinom.logpmf(d["visits"], p["k"], special.expit(np.log(p["k"]) - predictor(p, d)))


def ours(loglik, data):
    return unitlik.fit(loglik, data, START | {"k": 1.0}, {"k": POSITIVE}).contributions("b").conf_int()


def minos(loglik, data):
    names = [*START, "k"]
    minuit = Minuit(lambda v: -loglik(dict(zip(names, v, strict=True)), data).sum(), [*START.values(), 1.0], name=names)
    minuit.errordef, minuit.limits["k"] = Minuit.LIKELIHOOD, POSITIVE
    errors = minuit.migrad().minos("b", cl=0.95).merrors["b"]
    return minuit.values["b"] + np.array([errors.lower, errors.upper])


def calls(method, loglik, data) -> int:
    made = []
    method(lambda p, d: made.append(1) or loglik(p, d), data)
    return len(made)


def against_minuit(title: str, loglik, data, n: int) -> Iterator[Row]:
    interval, size, peer = ours(loglik, data), f"{n:,} × 5", "migrad and minos"
    np.testing.assert_allclose(interval, minos(loglik, data), atol=0.01 * np.ptp(interval))
    times = [seconds(lambda method=method: method(loglik, data), 0.5) for method in (ours, minos)]
    yield Row(f"fit and interval: {title}", size, times[0], peer, times[1], 0.5)


def rows() -> Iterator[Row]:
    for n in (10_000, 100_000):
        data = table(n)
        for loglik in (student, weibull, negative_binomial):
            title = loglik.__name__.replace("_", " ")
            yield from against_minuit(title, loglik, data, n)
            if n == 10_000:
                counts = [calls(method, loglik, data) for method in (ours, minos)]
                yield Row(
                    f"calls of loglik: {title}", f"{n:,} × 5", counts[0], "migrad and minos", counts[1], 0.5, "calls"
                )
        yield from against_minuit("weibull on bare arrays", weibull, {name: data[name].to_numpy() for name in data}, n)

        results = smf.ols("y ~ u + v + w", data.round(1)).fit()
        cost = seconds(lambda results=results: results.contributions("u", resolution=0.1).conf_int(), 0.5)
        baseline = seconds(lambda data=data: smf.ols("y ~ u + v + w", data).fit(), 0.5)
        yield Row("OLS interval with resolution=", f"{n:,} × 4", cost, "the formula fit", baseline)
