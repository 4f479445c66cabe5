"""Slow, plain likelihoods for the models beyond the GLM, and a generator of awkward fits. No code is shared."""

import contextlib
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import statsmodels.api as sm
from scipy import optimize, special, stats
from statsmodels.discrete import truncated_model
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.miscmodels.tmodel import TLinearModel
from statsmodels.othermod.betareg import BetaModel

DROP = stats.chi2.ppf(0.95, 1) / 2


def quietly(call):
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"), contextlib.redirect_stdout(io.StringIO()):
        return call()


def poisson(y, eta):
    return y * eta - np.exp(eta) - special.gammaln(y + 1)


def negbin(y, eta, alpha, power=2):
    """The product form, one factor at a time."""
    mean = np.exp(eta)
    spread = max(alpha, 1e-100) * mean ** (power - 2)
    steps = np.arange(np.max(y))[:, None]
    rising = np.where(steps < y, np.log1p(steps * spread), 0).sum(axis=0)
    return rising + y * eta - (y + 1 / spread) * np.log1p(spread * mean) - special.gammaln(y + 1)


def genpoisson(y, eta, alpha):
    """Consul's form."""
    rate, growth = np.exp(eta) / (1 + alpha), alpha / (1 + alpha)
    return np.log(rate) + (y - 1) * np.log(rate + growth * y) - rate - growth * y - special.gammaln(y + 1)


def positive(law, y, *at):
    return law(y, *at) - np.log(-np.expm1(law(0 * y, *at)))


def inflated(y, zeta, counts):
    return np.logaddexp(np.where(y == 0, special.log_expit(zeta), -np.inf), special.log_expit(-zeta) + counts)


def hurdle(y, zeta, counts):
    return np.where(y == 0, -np.exp(zeta), np.log(-np.expm1(-np.exp(zeta))) + counts)


def multinomial(y, X, theta):
    return special.log_softmax(np.c_[0 * y, X @ theta.reshape(-1, X.shape[1]).T], axis=1)[np.arange(len(y)), y]


def ordered(y, X, theta, log_cdf):
    width = X.shape[1] - 1
    cuts = np.r_[-np.inf, np.cumsum([theta[width], *np.exp(theta[width + 1 :])]), np.inf]
    lower, upper = (cuts[each] - X[:, 1:] @ theta[:width] for each in (y, y + 1))
    lower, upper = np.where(lower > 0, [-upper, -lower], [lower, upper])
    return log_cdf(upper) + np.log(-np.expm1(log_cdf(lower) - log_cdf(upper)))


def beta(y, eta, zeta):
    return stats.beta._logpdf(y, special.expit(eta) * np.exp(zeta), special.expit(-eta) * np.exp(zeta))


def student(y, centre, df, scale):
    normaliser = np.log(special.poch(df / 2, 0.5)) - np.log(df * np.pi * scale**2) / 2
    return normaliser - (df + 1) / 2 * np.log1p(((y - centre) / scale) ** 2 / df)


def overdispersed(rng, eta):
    alpha = rng.choice([1e-6, 0.3, 1.5])
    return rng.poisson(np.exp(eta) * rng.gamma(1 / alpha, alpha, len(eta)))


def with_zeros(rng, eta):
    return overdispersed(rng, eta + 0.5) * (rng.random(len(eta)) > rng.choice([0, 0.3]))


def categories(rng, eta):
    return np.unique(np.digitize(2 * eta + rng.logistic(size=len(eta)), [-0.5, 1, 2.5]), return_inverse=True)[1]


@dataclass
class Kind:
    """How to build a model, draw its response, and get its rows from (y, X, theta, number of columns)."""

    model: Callable
    draw: Callable
    rows: Callable
    neutral: Callable = lambda k, size: np.r_[np.zeros(k), np.full(size - k, 0.5)]


KINDS = {
    "nb2": Kind(sm.NegativeBinomial, overdispersed, lambda y, X, t, k: negbin(y, X @ t[:k], t[k])),
    "nb1": Kind(
        lambda y, X: sm.NegativeBinomial(y, X, loglike_method="nb1"),
        overdispersed,
        lambda y, X, t, k: negbin(y, X @ t[:k], t[k], 1),
    ),
    "nbp": Kind(
        lambda y, X: sm.NegativeBinomialP(y, X, p=1.5),
        overdispersed,
        lambda y, X, t, k: negbin(y, X @ t[:k], t[k], 1.5),
    ),
    "genpoisson": Kind(
        sm.GeneralizedPoisson,
        lambda rng, eta: overdispersed(rng, eta + 1),
        lambda y, X, t, k: genpoisson(y, X @ t[:k], t[k]),
    ),
    "zip": Kind(sm.ZeroInflatedPoisson, with_zeros, lambda y, X, t, k: inflated(y, t[0], poisson(y, X @ t[1:]))),
    "zip with covariate": Kind(
        lambda y, X: sm.ZeroInflatedPoisson(y, X, exog_infl=X[:, :2]),
        with_zeros,
        lambda y, X, t, k: inflated(y, X[:, :2] @ t[:2], poisson(y, X @ t[2:])),
    ),
    "zinb": Kind(
        sm.ZeroInflatedNegativeBinomialP,
        with_zeros,
        lambda y, X, t, k: inflated(y, t[0], negbin(y, X @ t[1:-1], t[-1])),
    ),
    "truncated poisson": Kind(
        truncated_model.TruncatedLFPoisson,
        lambda rng, eta: 1 + overdispersed(rng, eta - 1),
        lambda y, X, t, k: positive(poisson, y, X @ t),
    ),
    "truncated negbin": Kind(
        truncated_model.TruncatedLFNegativeBinomialP,
        lambda rng, eta: 1 + overdispersed(rng, eta),
        lambda y, X, t, k: positive(negbin, y, X @ t[:k], t[k]),
    ),
    "hurdle": Kind(
        truncated_model.HurdleCountModel,
        with_zeros,
        lambda y, X, t, k: hurdle(y, X @ t[:k], positive(poisson, y, X @ t[k:])),
    ),
    "hurdle negbin": Kind(
        lambda y, X: truncated_model.HurdleCountModel(y, X, dist="negbin"),
        with_zeros,
        lambda y, X, t, k: hurdle(y, X @ t[:k], positive(negbin, y, X @ t[k:-1], t[-1])),
    ),
    "mnlogit": Kind(sm.MNLogit, categories, lambda y, X, t, k: multinomial(y, X, t)),
    "ordered logit": Kind(
        lambda y, X: OrderedModel(y, X[:, 1:], distr="logit"),
        categories,
        lambda y, X, t, k: ordered(y, X, t, special.log_expit),
    ),
    "ordered probit": Kind(
        lambda y, X: OrderedModel(y, X[:, 1:]), categories, lambda y, X, t, k: ordered(y, X, t, special.log_ndtr)
    ),
    "beta": Kind(
        BetaModel,
        lambda rng, eta: rng.beta(special.expit(eta) * 8, special.expit(-eta) * 8).clip(1e-6, 1 - 1e-6),
        lambda y, X, t, k: beta(y, X @ t[:k], t[k]),
    ),
    "t": Kind(
        TLinearModel,
        lambda rng, eta: eta + rng.standard_t(rng.choice([2, 5, 100]), len(eta)),
        lambda y, X, t, k: student(y, X @ t[:k], t[k], t[k + 1]),
        lambda k, size: np.r_[np.zeros(k), 5, 1],
    ),
}


@dataclass
class Problem:
    kind: str
    X: np.ndarray
    y: np.ndarray

    def fit(self):
        """Fit with statsmodels, or stop it at once where its iterations break down. None if even that fails."""
        for options in ({}, {"method": "nm", "maxiter": 2}):
            with contextlib.suppress(ValueError, np.linalg.LinAlgError):
                return quietly(lambda options=options: KINDS[self.kind].model(self.y, self.X).fit(disp=0, **options))
        return None

    def rows(self, theta):
        return quietly(lambda: KINDS[self.kind].rows(self.y, self.X, theta, self.X.shape[1]))

    def best(self, names, starts, fixed=None):
        """The highest log-likelihood that a general optimiser finds, with parameter `fixed` as in the last start."""
        n, k = self.X.shape
        limits = {"alpha": (-0.99 if self.kind == "genpoisson" else 0, 1e9), "scale": (1e-9, None)}
        limits["df"] = (2 * k / (n - k), 1e9)
        bounds = [limits.get(name, (-200, 200)) for name in names]
        if fixed is not None:
            bounds[fixed] = (starts[-1][fixed],) * 2

        def loss(theta):
            total = KINDS[self.kind].rows(self.y, self.X, theta, k).sum()
            return -total if np.isfinite(total) else 1e12

        options = {"ftol": 1e-13, "maxiter": 100}
        runs = (lambda s=s: optimize.minimize(loss, s, method="SLSQP", bounds=bounds, options=options) for s in starts)
        return max(-quietly(lambda run=run: loss(run().x)) for run in runs)


def random_problem(seed, sizes=(8, 60)):
    """A small fit, often with rare events, leverage or a rare binary covariate."""
    rng = np.random.default_rng(seed)
    kind = list(KINDS)[seed % len(KINDS)]
    n = round(np.exp(rng.uniform(*np.log(sizes))))
    columns = [
        lambda: rng.normal(size=n),
        lambda: rng.standard_t(2, n).clip(-8, 8),
        lambda: rng.permutation(np.arange(n) < rng.integers(2, n // 2 + 1)) * 1.0,
    ]
    X = np.column_stack([np.ones(n), columns[rng.integers(3)](), *[rng.exponential(size=n)] * rng.integers(2)])
    eta = 0.4 + (X[:, 1:] @ rng.normal(size=X.shape[1] - 1) / 1.5).clip(-2, 2)
    return Problem(kind, X, KINDS[kind].draw(rng, eta))


def check(problem, results, focus, names):
    """Assert that each point that unitlik reports has the height that it claims, and that the oracle cannot beat it."""
    c = results.contributions(focus, method="profile")
    interval, place = c.conf_int(rule="chi2"), names.index(focus)
    assert interval[0] <= c.estimate <= interval[1]
    crossed = [end for end, reason in zip(interval, interval.reasons, strict=True) if reason == "crossed"]
    inner = c.grid[[25, 75]] if np.isinf(c.estimate) or len(crossed) < 2 else [c.estimate]
    on_grid = results.contributions(focus, method="profile", grid=[*inner, *crossed])
    pooled, curves = on_grid.pooled.to_numpy(), on_grid.curves.to_numpy()
    np.testing.assert_allclose(pooled[len(inner) :], -DROP, atol=1e-6, err_msg="an end is not at the cut")

    thetas = np.insert(on_grid.path.to_numpy(), place, on_grid.grid, axis=1)
    rows = np.array([problem.rows(theta) for theta in thetas]).T
    np.testing.assert_allclose(curves - curves[:, :1], rows - rows[:, :1], atol=1e-6, err_msg="the rows differ")
    top, neutral = rows[:, 0].sum() - pooled[0], KINDS[problem.kind].neutral(problem.X.shape[1], len(names))
    gain = problem.best(names, [neutral, thetas[0]]) - top
    assert gain < 1e-6, f"a maximum is higher by {gain:.2g}"
    for theta, height in zip(thetas, pooled, strict=True):
        gain = problem.best(names, [neutral, theta], place) - top - height
        assert gain < 1e-6, f"a ridge is higher by {gain:.2g}"
    for side, reason in zip((-1, 1), interval.reasons, strict=True):
        if reason == "unbounded":
            assert c.at(c.grid[50] + side * 20 * np.ptp(c.grid)).to_numpy().sum() > -DROP, "an open end closes"
    return c
