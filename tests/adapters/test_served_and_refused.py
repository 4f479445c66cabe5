"""The table in docs/models.md is true, and so is the vignette on clinics."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from model_oracle import quietly
from statsmodels.base._penalized import PenalizedMixin
from statsmodels.base.model import GenericLikelihoodModel
from statsmodels.discrete import conditional_models, truncated_model
from statsmodels.genmod.qif import QIF
from statsmodels.imputation import mice
from statsmodels.miscmodels.count import PoissonGMLE
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.miscmodels.tmodel import TLinearModel
from statsmodels.othermod.betareg import BetaModel
from statsmodels.regression.rolling import RollingOLS
from statsmodels.sandbox.regression import gmm
from statsmodels.sandbox.regression.penalized import TheilGLS

import unitlik
from unitlik.adapters.dispatch import SERVED

RNG = np.random.default_rng(1)
N = 300
x, GROUPS = RNG.normal(size=N), np.arange(N) // 30
X = sm.add_constant(x)
Y = x + RNG.standard_t(4, N) + np.sin(GROUPS)
EVENT, COUNT = (Y > 0) * 1, RNG.poisson(np.exp(1 + x / 3) * RNG.gamma(3, 1 / 3, N)) * (RNG.random(N) > 0.2)


class Penalized(PenalizedMixin, sm.Poisson):
    pass


class OnlyTotal(GenericLikelihoodModel):
    def loglike(self, params):
        return -np.sum((self.endog - self.exog @ params) ** 2)


def without_data():
    results = sm.OLS(Y, X).fit()
    results.remove_data()
    return results


def imputed():
    data = mice.MICEData(pd.DataFrame({"y": Y, "x": np.where(GROUPS, x, np.nan)}))
    return mice.MICE("y ~ x", sm.OLS, data, n_skip=1).fit(1, 2)


COUNTS = {
    name: getattr(sm, name, None) or getattr(truncated_model, name)
    for name in SERVED
    if re.search("^(?!Cond).*(Pois|Binom|Hurdle)", name)
}
FITS = {
    **{
        name: lambda name=name: getattr(sm, name)(Y, X).fit()
        for name in ("OLS", "WLS", "GLS", "GLM", "RLM", "QuantReg", "GLSAR", "RecursiveLS")
    },
    **{name: lambda name=name: getattr(sm, name)(EVENT, X).fit() for name in ("Logit", "Probit", "MNLogit")},
    **{name: lambda model=model: model(COUNT, X).fit() for name, model in COUNTS.items()},
    "OrderedModel": lambda: OrderedModel(np.minimum(COUNT, 2), x).fit(method="bfgs"),
    "BetaModel": lambda: BetaModel(1 / (1 + np.exp(Y / 3)), X).fit(),
    "TLinearModel": lambda: TLinearModel(Y, X).fit(),
    "MixedLM": lambda: sm.MixedLM(Y, X, GROUPS).fit(),
    "ConditionalLogit": lambda: conditional_models.ConditionalLogit(EVENT, x, groups=np.arange(N) // 4).fit(),
    "ConditionalPoisson": lambda: conditional_models.ConditionalPoisson(COUNT, x, groups=GROUPS).fit(),
    "GenericLikelihoodModel": lambda: PoissonGMLE(COUNT, X).fit(),
    "GEE": lambda: sm.GEE(Y, X, GROUPS).fit(),
    "OrdinalGEE": lambda: sm.OrdinalGEE(np.minimum(COUNT, 2), X[:, 1:], GROUPS).fit(),
    "NominalGEE": lambda: sm.NominalGEE(np.minimum(COUNT, 2), X, GROUPS).fit(),
    "QIF": lambda: QIF(Y, X, GROUPS).fit(maxiter=2),
    "BinomialBayesMixedGLM": lambda: sm.BinomialBayesMixedGLM(
        EVENT, X, np.eye(10)[GROUPS], np.zeros(10, int)
    ).fit_map(),
    "GLMGam": lambda: sm.gam.GLMGam(Y, X[:, :1], sm.gam.BSplines(x, df=[5], degree=[3]), alpha=1).fit(),
    "GLS with correlated errors": lambda: sm.GLS(Y, X, sigma=np.eye(N) + 0.1).fit(),
    "PHReg": lambda: sm.PHReg(np.exp(Y), x).fit(),
    "fit_regularized": lambda: sm.OLS(Y, X).fit_regularized(alpha=0.01, refit=True),
    "PenalizedMixin": lambda: Penalized(COUNT, X).fit(),
    "TheilGLS": lambda: TheilGLS(Y, X, np.eye(2)).fit(),
    "ARIMA": lambda: sm.tsa.ARIMA(Y).filter([0, 1]),
    "AutoReg": lambda: sm.tsa.AutoReg(Y, 1).fit(),
    "VAR": lambda: sm.tsa.VAR(np.c_[x, Y]).fit(1),
    "RollingOLS": lambda: RollingOLS(Y, X, 290).fit(),
    "IV2SLS": lambda: gmm.IV2SLS(Y, X, X).fit(),
    "LinearIVGMM": lambda: gmm.LinearIVGMM(Y, X, X).fit(maxiter=1),
    "ConditionalMNLogit": lambda: conditional_models.ConditionalMNLogit(
        EVENT[:30], X[:30, 1:], groups=np.arange(30) // 3
    ).fit(np.zeros(1)),
    "MICE": imputed,
    "OLS with several responses": lambda: sm.OLS(np.c_[Y, COUNT], X).fit(),
    "remove_data": without_data,
    "loglike without loglikeobs": lambda: OnlyTotal(Y, X).fit(),
}
NAMED_AS = {
    "GLS with correlated errors": "correlated errors",
    "fit_regularized": "regularized",
    "PenalizedMixin": "Penalized",
    "OLS with several responses": "several responses",
    "loglike without loglikeobs": "OnlyTotal",
}
PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text("utf-8")
TABLE = [
    (name, status, re.findall("`(.+?)`", advice))
    for names, status, advice in re.findall(r"^\| (.+) \| (served|refused) \| (.+) \|$", PAGE, re.MULTILINE)
    for name in re.findall("`(.+?)`", names)
]


def test_the_table_lists_exactly_the_models_that_are_served():
    assert {name for name, status, _ in TABLE if status == "served"} == {*SERVED, "GenericLikelihoodModel"}
    assert [name for name, _, _ in TABLE if name not in FITS] == []


@pytest.mark.parametrize(("name", "status", "advice"), TABLE, ids=[row[0] for row in TABLE])
def test_each_row_of_the_table(name, status, advice):
    results = quietly(FITS[name])
    if status == "served":
        c = results.contributions()
        assert c.conf_int().lower < c.estimate < c.conf_int().upper
        return
    with pytest.raises(unitlik.UnsupportedFitError, match=NAMED_AS.get(name, name)) as refusal:
        results.contributions()
    assert [words for words in advice if words not in str(refusal.value)] == []


def test_other_forms_of_a_penalty_are_refused():
    class Ridge(PoissonGMLE):
        def loglike(self, params):
            return self.loglikeobs(params).sum() - params @ params

    fits = (sm.Logit(EVENT, X).fit_regularized, lambda: sm.GLM(Y, X).fit_regularized(alpha=0.1), Ridge(COUNT, X).fit)
    for fit in fits:
        with pytest.raises(unitlik.UnsupportedFitError, match="penalty"):
            quietly(fit).contributions()


def test_the_clinics(run_vignette):
    found = quietly(lambda: run_vignette("03_glm_sites_separation.py"))
    results, trial, gain = found["results"], found["trial"], found["gain"]
    assert found["odds_ratio"].estimate == pytest.approx(np.exp(results.params["arm[T.cream]"]))
    assert found["odds_ratio"].heterogeneity().pvalue > 0.05
    assert all(1 in interval for interval in found["without"].values())
    assert found["separated"].conf_int() == pytest.approx((2.5, np.inf), abs=0.05)
    risks = [results.predict(trial.assign(arm=arm)) for arm in ("control", "cream")]
    assert gain.estimate == pytest.approx(np.average(risks[1] - risks[0], weights=trial.patients))
    assert np.round([gain.estimate, *gain.conf_int()], 2).tolist() == [0.13, 0.03, 0.23]
