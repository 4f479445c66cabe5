"""A slow, plain profile likelihood for small GLMs, and a generator of awkward ones. It shares no code with unitlik."""

import warnings
from dataclasses import dataclass

import numpy as np
import statsmodels.api as sm
from scipy import optimize, special, stats

MEANS = {
    "Identity": lambda eta: eta,
    "Log": np.exp,
    "LogC": lambda eta: -np.expm1(eta),
    "Sqrt": lambda eta: np.where(eta >= -1e-9, eta**2, np.nan),
    "InversePower": lambda eta: 1 / eta,
    "InverseSquared": lambda eta: eta**-0.5,
}
TAILS = {
    "Logit": lambda eta: (-np.logaddexp(0, -eta), -np.logaddexp(0, eta)),
    "Probit": lambda eta: (special.log_ndtr(eta), special.log_ndtr(-eta)),
    "Cauchy": lambda eta: (np.log(np.arctan2(1, -eta) / np.pi), np.log(np.arctan2(1, eta) / np.pi)),
    "CLogLog": lambda eta: (np.where(eta < -40, eta, np.log(-np.expm1(-np.exp(eta)))), -np.exp(eta)),
    "LogLog": lambda eta: (-np.exp(-eta), np.where(eta > 40, -eta, np.log(-np.expm1(-np.exp(-eta))))),
}
# A typical predictor, and how far from it the rows spread.
MODELS = {
    **{("Binomial", link): (-1.0, 1.5) for link in TAILS},
    ("Binomial", "Log"): (-1.0, 0.5),
    ("Binomial", "LogC"): (-0.7, 0.4),
    ("Binomial", "Identity"): (0.4, 0.2),
    ("Poisson", "Log"): (-0.5, 1.0),
    ("Poisson", "Identity"): (1.5, 0.8),
    ("Poisson", "Sqrt"): (1.2, 0.5),
    ("NegativeBinomial", "Log"): (0.0, 1.0),
    ("NegativeBinomial", "Identity"): (3.0, 1.0),
    ("Gaussian", "Identity"): (0.0, 1.0),
    ("Gaussian", "Log"): (1.0, 0.4),
    ("Gaussian", "InversePower"): (0.4, 0.08),
    ("Gamma", "Log"): (0.0, 0.7),
    ("Gamma", "InversePower"): (1.0, 0.3),
    ("Gamma", "Identity"): (3.0, 0.8),
    ("InverseGaussian", "Log"): (0.0, 0.4),
    ("InverseGaussian", "InverseSquared"): (1.0, 0.3),
    ("Tweedie", "Log"): (0.0, 0.7),
}
# The closed range of the predictor, where a maximum can lie on its limit.
RANGES = {
    ("Binomial", "Log"): (-np.inf, 0),
    ("Binomial", "LogC"): (-np.inf, 0),
    ("Binomial", "Identity"): (0, 1),
    ("Poisson", "Identity"): (0, np.inf),
    ("Poisson", "Sqrt"): (0, np.inf),
    ("NegativeBinomial", "Identity"): (0, np.inf),
}
DISPERSED = ("Gaussian", "Gamma", "InverseGaussian", "Tweedie")


@dataclass
class Problem:
    family: str
    link: str
    X: np.ndarray
    y: np.ndarray

    def fit(self):
        """Fit with statsmodels, or stop it at once where its iterations break down. None if even that fails."""
        options = {"Tweedie": {"var_power": 1.5}, "NegativeBinomial": {"alpha": 0.7}}.get(self.family, {})
        start = np.eye(self.X.shape[1])[0] * MODELS[self.family, self.link][0]
        with warnings.catch_warnings(action="ignore"):
            family = getattr(sm.families, self.family)(link=getattr(sm.families.links, self.link)(), **options)
            for arguments in ({}, {"start_params": start, "maxiter": 1}):
                try:
                    return sm.GLM(self.y, self.X, family=family).fit(**arguments)
                except (ValueError, np.linalg.LinAlgError):
                    continue
        return None

    def rows(self, theta):
        """Row log-likelihoods of the coefficients, followed by the log scale if there is one."""
        y, eta, scale = self.y, self.X @ theta[: self.X.shape[1]], np.exp(theta[-1])
        lower, upper = RANGES.get((self.family, self.link), (-np.inf, np.inf))
        eta = np.where((eta > lower - 1e-9) & (eta < upper + 1e-9), np.clip(eta, lower, upper), np.nan)
        if self.link in TAILS:
            return np.where(y == 1, *TAILS[self.link](eta))
        mean = MEANS[self.link](eta)
        match self.family:
            case "Binomial":
                return np.log(np.where(y == 1, mean, 1 - mean))
            case "Poisson":
                return special.xlogy(y, mean) - mean
            case "NegativeBinomial":
                return special.xlogy(y, mean) - (y + 1 / 0.7) * np.log1p(0.7 * mean)
            case "Gaussian":
                return -0.5 * (y - mean) ** 2 / scale - 0.5 * np.log(scale)
            case "Gamma":
                return np.log(y / (mean * scale)) / scale - y / (mean * scale) - special.gammaln(1 / scale)
            case "InverseGaussian":
                return np.where(mean > 0, -0.5 * (y / mean - 1) ** 2 / (y * scale) - 0.5 * np.log(scale), np.nan)
        # With power 1.5 a Tweedie variable is a Poisson number of exponential amounts.
        rate, size = 2 * np.sqrt(mean) / scale, scale * np.sqrt(mean) / 2
        root = 2 * np.sqrt(rate * y / size)
        return np.where(y == 0, -rate, np.log(root * special.ive(1, root)) + root - rate - y / size)

    def loglik(self, theta):
        total = self.rows(theta).sum()
        return total if np.isfinite(total) else -1e12

    def best(self, starts, slope=None):
        """The highest log-likelihood that a general optimiser finds from these starts, with coefficient 1 fixed."""
        free = np.arange(len(starts[0])) != (1 if slope is not None else -1)
        lower, upper = RANGES.get((self.family, self.link), (-np.inf, np.inf))

        def whole(part):
            theta = np.full(len(free), slope, float)
            theta[free] = part
            return theta

        def room(part):
            eta = self.X @ whole(part)[: self.X.shape[1]]
            return np.minimum(np.r_[eta - lower, upper - eta], 1e6)

        walls = [{"type": "ineq", "fun": room}] if (self.family, self.link) in RANGES else []
        found = -np.inf
        for start in starts:
            options = {"ftol": 1e-13, "maxiter": 150}
            part = optimize.minimize(
                lambda part: -self.loglik(whole(part)), start[free], method="SLSQP", constraints=walls, options=options
            ).x
            found = max(found, self.loglik(whole(part)))
        return found


def random_problem(seed, sizes=(8, 60)):
    """A small fit, often with rare events, leverage, or a rare binary covariate."""
    rng = np.random.default_rng(seed)
    family, link = list(MODELS)[seed % len(MODELS)]
    centre, spread = MODELS[family, link]
    n, width = round(np.exp(rng.uniform(*np.log(sizes)))), rng.integers(2, 5)
    kinds = [
        lambda: rng.normal(size=n),
        lambda: rng.standard_t(2, n).clip(-12, 12),
        lambda: rng.exponential(size=n),
        lambda: rng.permutation(np.arange(n) < rng.integers(2, n // 2 + 1)) * 1.0,
    ]
    X = np.column_stack([np.ones(n), *(kinds[rng.integers(4)]() for _ in range(width - 1))])
    if np.linalg.matrix_rank(X) < width:
        X = X[:, :2]
    eta = centre + spread * (X[:, 1:] @ rng.normal(size=X.shape[1] - 1) / 1.5).clip(-2.5, 2.5)
    with np.errstate(all="ignore"):
        mean = np.exp(TAILS[link](eta)[0]) if link in TAILS else np.nan_to_num(MEANS[link](eta), nan=0.05)
    positive = mean.clip(0.02)
    y = {
        "Binomial": lambda: rng.random(n) < mean,
        "Poisson": lambda: rng.poisson(positive),
        "NegativeBinomial": lambda: rng.poisson(positive * rng.gamma(1 / 0.7, 0.7, n)),
        "Gaussian": lambda: np.abs(rng.normal(mean, 0.6)),
        "Gamma": lambda: rng.gamma(2.5, positive / 2.5),
        "InverseGaussian": lambda: rng.wald(positive, 3.0),
        "Tweedie": lambda: rng.gamma(rng.poisson(2 * np.sqrt(positive)), np.sqrt(positive) / 2),
    }[family]()
    return Problem(family, link, X, y.astype(float))


def check(problem, contributions):
    """Assert that the estimate, the interval and the curves are right, given `contributions(grid)` for x1.

    Each point that unitlik reports must be valid, have the height that it claims, and not be beaten by the oracle.
    """
    c = contributions(None)
    drop = stats.chi2.ppf(0.95, 1) / 2
    support = c.support(drop)
    assert not np.isnan([c.estimate, *support, *c.conf_int()]).any()
    assert support[0] <= c.estimate <= support[1]
    crossed = [end for end, reason in zip(support, support.reasons, strict=True) if reason == "crossed"]
    inner = c.grid[[25, 75]] if np.isinf(c.estimate) or len(crossed) < 2 else [c.estimate]
    on_grid = contributions(np.array([*inner, *crossed]))
    path, pooled, curves = on_grid.path, on_grid.pooled.to_numpy(), on_grid.curves.to_numpy()
    np.testing.assert_allclose(pooled[len(inner) :], -drop, atol=1e-6)

    thetas = np.insert(path.to_numpy(), 1, on_grid.grid, axis=1)
    neutral = np.eye(thetas.shape[1])[0] * MODELS[problem.family, problem.link][0]
    if problem.family in DISPERSED:
        thetas[:, -1] = np.log(thetas[:, -1]) * (2 if problem.family == "Gaussian" else 1)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        rows = np.array([problem.rows(theta) for theta in thetas]).T
        np.testing.assert_allclose(curves - curves[:, :1], rows - rows[:, :1], atol=1e-6)
        top = rows[:, 0].sum() - pooled[0]
        assert problem.best([neutral, thetas[0]]) < top + 1e-6, "a higher maximum exists"
        for theta, height in zip(thetas, pooled, strict=True):
            assert problem.best([neutral, theta], theta[1]) < top + height + 1e-6, "a higher ridge exists"
        for side, end, reason in zip((-1, 1), support, support.reasons, strict=True):
            if reason == "unbounded":
                far = c.grid[50] + side * 20 * np.ptp(c.grid)
                assert c.at(far).to_numpy().sum() > -drop, "an open end closes"
            if reason == "boundary":
                assert problem.best([neutral, thetas[0]], end + side * 1e-3) < top - drop, "a boundary is none"
    return c
