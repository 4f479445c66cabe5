"""A simulated trial, and its likelihood and marginal means written out with scipy alone."""

import numpy as np
import pandas as pd
from scipy import optimize, special, stats


def simulated_trial(n=80, seed=0):
    rng = np.random.default_rng(seed)
    new, age = np.arange(n) % 2, rng.normal(60, 10, n)
    cost = rng.gamma(3, 1000 * np.exp(0.3 * new + 0.015 * (age - 60)))
    effect = 0.6 + 0.12 * new - 3e-5 * (cost - 3500) - 0.004 * (age - 60) + rng.normal(0, 0.12 + 0.05 * new, n)
    columns = {"arm": np.where(new, "new", "usual"), "age": age, "site": rng.choice(list("abcd"), n)}
    return pd.DataFrame(columns | {"cost": cost, "effect": effect, "ok": 1 * (rng.normal(effect, 0.15) > 0.65)})


def cost_distribution(family, eta, scale):
    if family == "normal":
        return stats.norm(eta, scale)
    if family == "gamma":
        return stats.gamma(1 / scale, scale=np.exp(eta) * scale)
    return stats.lognorm(scale, scale=np.exp(eta - scale**2 / 2))


class ByHand:
    """The model with age in both formulas, or in neither, at parameters named as the fit names them."""

    def __init__(self, data, family, binary):
        self.data, self.family, self.binary = data, family, binary
        self.age = (data["age"] - data["age"].mean()).to_numpy()
        self.cost_name = "cost" if family == "normal" else "log_mean_cost"
        self.effect_name, self.y = ("logit_effect", data["ok"]) if binary else ("effect", data["effect"])

    def arm(self, p, arm, age):
        """Return the cost's distribution, its mean, and the effect's linear predictor as a function of cost."""
        eta = p[f"{self.cost_name}[{arm}]"] + p.get(f"{self.cost_name}.age", 0) * age
        cost = cost_distribution(self.family, eta, p[f"cost_{'scale' if self.family == 'gamma' else 'sigma'}[{arm}]"])
        mean = eta if self.family == "normal" else np.exp(eta)
        centre = p[f"{self.effect_name}[{arm}]"] + p.get(f"{self.effect_name}.age", 0) * age
        slope = p["slope"] if "slope" in p else p[f"slope[{arm}]"]
        return cost, mean, lambda c: centre + slope * (c - mean)

    def effect_density(self, p, arm, y, eta):
        if self.binary:
            return special.expit((2 * y - 1) * eta)
        return stats.norm.pdf(y, eta, p[f"effect_sigma[{arm}]"])

    @staticmethod
    def over_costs(cost, function):
        """Integrate over the cost's quantiles, by a rule that is unlike the library's."""
        t = np.arange(-3, 3.01, 0.025)[:, None]
        u = special.expit(np.pi * np.sinh(t))
        return (function(cost.ppf(u)) * u * (1 - u) * np.pi * np.cosh(t) * 0.025).sum(axis=0)

    def terms(self, p):
        values = np.zeros(len(self.data))
        for arm in ("new", "usual"):
            rows = (self.data["arm"] == arm).to_numpy()
            c, y = self.data["cost"].to_numpy()[rows], self.y.to_numpy(float)[rows]
            cost, _, predictor = self.arm(p, arm, self.age[rows])
            density = self.effect_density(p, arm, y, predictor(c))
            if np.isnan(c).any():
                alone = self.over_costs(cost, lambda at: self.effect_density(p, arm, y, predictor(at)))  # noqa: B023
                density = np.where(np.isnan(c), alone, density)
            values[rows] = np.nan_to_num(cost.logpdf(c)) + np.where(np.isnan(y), 0, np.log(density))
        return values

    def increments(self, p):
        """Return the incremental effect and cost, each averaged over all the patients."""
        means = []
        for arm in ("new", "usual"):
            cost, mean, predictor = self.arm(p, arm, self.age)
            effect = self.over_costs(cost, lambda c: special.expit(predictor(c)) if self.binary else predictor(c))  # noqa: B023
            means.append([effect.mean(), mean.mean()])
        return np.subtract(*means)


def assert_constrained_maximum(by_hand, theta, errors, constraints, targets):
    """Check Lagrange's conditions at `theta`, by differences in the code above."""
    np.testing.assert_allclose(constraints(theta), targets, rtol=1e-6, atol=1e-7 * np.abs(targets).max())
    gradients = []
    for name in theta.index:
        up, down = (
            theta + pd.Series({name: sign * 1e-3 * errors[name]}).reindex(theta.index, fill_value=0) for sign in (1, -1)
        )
        gradients.append(
            [(f(dict(up)) - f(dict(down))) / 2e-3 for f in (lambda p: by_hand.terms(p).sum(), constraints)]
        )
    score, normals = np.array([g[0] for g in gradients]), np.array([np.atleast_1d(g[1]) for g in gradients])
    assert np.abs(score).max() > 0.3
    assert np.abs(score - normals @ np.linalg.lstsq(normals, score, rcond=None)[0]).max() < 2e-5


def behrens_fisher(first, second, difference):
    """Return the profile log-likelihood of mean(first) - mean(second), and how many ridges it has there."""

    def height(share):
        gap = difference - first.mean() + second.mean()
        parts = ((first, share * gap), (second, (1 - share) * gap))
        return sum(-len(y) / 2 * np.log1p(moved**2 / y.var()) for y, moved in parts)

    shares = special.expit(np.linspace(-25, 25, 5001))
    heights = height(shares)
    best = heights.argmax().clip(1, len(shares) - 2)
    found = optimize.minimize_scalar(
        lambda s: -height(s), bounds=shares[[best - 1, best + 1]], options={"xatol": 1e-13}
    )
    return -found.fun, int(((heights[1:-1] > heights[:-2] + 1e-10) & (heights[1:-1] >= heights[2:])).sum())
