"""Models beyond the GLM and response-scale foci, beside statsmodels' fit of the same simulated data."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from harness import Row, seconds
from scipy import special
from statsmodels.discrete import truncated_model
from statsmodels.miscmodels.count import PoissonGMLE
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.miscmodels.tmodel import TLinearModel
from statsmodels.othermod.betareg import BetaModel

import unitlik

BUDGET = 0.2
# Each model's class, the response that it is fitted to, and whether to time it on ten times the rows as well.
MODELS = {
    "Logit": (sm.Logit, "event", True),
    "Probit": (sm.Probit, "event", False),
    "Poisson": (sm.Poisson, "count", False),
    "NegativeBinomial": (sm.NegativeBinomial, "count", True),
    "NegativeBinomial, nb1": (lambda y, X: sm.NegativeBinomial(y, X, loglike_method="nb1"), "count", False),
    "NegativeBinomialP": (sm.NegativeBinomialP, "count", False),
    "GeneralizedPoisson": (sm.GeneralizedPoisson, "count", False),
    "ZeroInflatedPoisson": (sm.ZeroInflatedPoisson, "zeros", True),
    "ZeroInflatedNegativeBinomialP": (sm.ZeroInflatedNegativeBinomialP, "zeros", False),
    "TruncatedLFPoisson": (truncated_model.TruncatedLFPoisson, "count", False),
    "HurdleCountModel": (truncated_model.HurdleCountModel, "zeros", False),
    "MNLogit": (sm.MNLogit, "grade", True),
    "OrderedModel": (lambda y, X: OrderedModel(y, X[:, 1:]), "grade", False),
    "BetaModel": (BetaModel, "share", False),
    "TLinearModel": (TLinearModel, "heavy", False),
    "GenericLikelihoodModel": (PoissonGMLE, "count", False),
}


def simulated(n: int) -> tuple[np.ndarray, pd.DataFrame]:
    rng = np.random.default_rng(n)
    X = np.c_[np.ones(n), rng.normal(size=n), rng.exponential(size=n), rng.random(n) < 0.3, rng.uniform(size=n)]
    eta = X @ [0.2, 0.3, -0.2, 0.4, 0.3]
    d = pd.DataFrame(X[:, 1:], columns=["x", "u", "arm", "v"])
    d["event"] = rng.binomial(1, special.expit(eta - 1))
    d["count"] = rng.poisson(np.exp(eta + 0.7) * rng.gamma(2, 0.5, n))
    d["zeros"] = d["count"] * (rng.random(n) > 0.25)
    d["grade"] = np.digitize(eta + rng.normal(size=n), [-0.5, 0.3, 1.2])
    d["share"] = rng.beta(special.expit(eta) * 12, special.expit(-eta) * 12)
    d["heavy"] = eta + rng.standard_t(4, n)
    return X, d


def silently(call: Callable[[], object]) -> object:
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        return call()


def model_row(name: str, n: int) -> Row:
    (kind, response, _), (X, d) = MODELS[name], simulated(n)
    # Nelder-Mead, the default of generic models, would stop short and take longer.
    options = {"method": "bfgs"} if name in ("OrderedModel", "TLinearModel", "GenericLikelihoodModel") else {}
    model = silently(lambda: kind(d[response].to_numpy(), X))
    results = silently(lambda: model.fit(disp=0, **options))
    interval, place = results.contributions().conf_int(), {"OrderedModel": 0, "HurdleCountModel": 6}.get(name, 1)
    place += name.startswith("ZeroInflated")
    estimate, error = np.ravel(results.params, "F")[place], np.ravel(results.bse, "F")[place]
    np.testing.assert_allclose(interval, estimate + np.array([-1.96, 1.96]) * error, atol=0.1 * error)
    fit = seconds(lambda: silently(lambda: kind(d[response].to_numpy(), X).fit(disp=0, **options)), BUDGET)
    cost = seconds(lambda: results.contributions().conf_int(), BUDGET)
    return Row(f"{name} interval", f"{n:,} × 5", cost, "its fit", fit, 1.0)


def response_rows(n: int) -> Iterator[Row]:
    d, family = simulated(n)[1], sm.families.Binomial()
    results = smf.glm("event ~ x * arm + np.log(u) + v", d, family=family).fit()
    fit = seconds(lambda: smf.glm("event ~ x * arm + np.log(u) + v", d, family=family).fit(), BUDGET)
    control, treated = (results.predict(d.assign(arm=arm)).mean() for arm in (0, 1))
    moved = results.predict(d.assign(x=d.x + 1e-6)) - results.fittedvalues
    foci = {
        "prediction": (unitlik.prediction(d.iloc[0]), results.fittedvalues.iloc[0]),
        "slope": (unitlik.slope("x"), moved.mean() / 1e-6),
        "difference": (unitlik.difference("arm"), treated - control),
        "difference, as a ratio": (unitlik.difference("arm", ratio=True), treated / control),
    }
    for name, (focus, expected) in foci.items():
        np.testing.assert_allclose(results.contributions(focus).estimate, expected, rtol=1e-5)
        cost = seconds(lambda focus=focus: results.contributions(focus).conf_int(), BUDGET)
        yield Row(f"{name} with its interval", f"{n:,} × 6", cost, "the formula GLM fit", fit)


def rows() -> Iterator[Row]:
    for name, (_, _, larger) in MODELS.items():
        for n in (10_000, 100_000)[: 1 + larger]:
            yield model_row(name, n)
    for n in (10_000, 100_000):
        yield from response_rows(n)
