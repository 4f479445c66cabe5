"""Cox's model by brute force, one risk set at a time, and simulated follow-up to try it on."""

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from scipy import optimize, special


def follow_up(seed, size=40, ties=False, late=False, strata=1, effect=0.5):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {"arm": np.arange(size) % 2, "x": rng.normal(size=size), "site": rng.integers(strata, size=size)}
    )
    data["entry"] = rng.exponential(0.5, size) * late
    event = rng.exponential(size=size) / np.exp(effect * (data.arm + data.x) + 0.3 * data.site)
    end = rng.uniform(0, 3, size)
    data["time"], data["died"] = data.entry + np.minimum(event, end), (event < end).astype(int)
    if ties:
        data["entry"], data["time"] = np.floor(4 * data.entry), np.ceil(4 * data.time)
    return data.assign(shift=0.0)


def phreg(data, formula="time ~ arm + x", ties="efron", groups=None):
    model = smf.phreg(formula, data, status="died", entry="entry", strata="site", offset="shift", ties=ties)
    return model.fit(groups=groups)


def steps(data, ties):
    """Yield each step's weights for the rows, and which rows have their event at its time."""
    time, entry, site, died = (data[name].to_numpy() for name in ("time", "entry", "site", "died"))
    for stratum, at in set(zip(site[died == 1], time[died == 1], strict=True)):
        at_risk, cases = (site == stratum) & (entry < at) & (time >= at), (site == stratum) & (time == at) & (died == 1)
        for k in range(cases.sum()):
            yield at_risk - cases * k / cases.sum() * (ties == "efron"), cases


class BruteCox:
    def __init__(self, data, ties="efron", columns=("arm", "x"), firth=False):
        self.x, self.shift, self.firth = data[list(columns)].to_numpy(float), data["shift"].to_numpy(), firth
        self.weights, cases = map(np.array, zip(*steps(data, ties), strict=True))
        self.shares = cases / cases.sum(axis=1, keepdims=True)

    def _parts(self, beta):
        eta = self.x @ beta + self.shift
        logs = np.where(self.weights > 0, eta + np.log(np.maximum(self.weights, 1e-300)), -np.inf)
        return eta, special.logsumexp(logs, axis=1), special.softmax(logs, axis=1)

    def terms(self, beta):
        eta, totals, chances = self._parts(beta)
        return self.shares.sum(axis=0) * eta - totals @ self.shares - chances.sum(axis=0)

    def information(self, beta):
        chances = self._parts(beta)[2]
        departures = self.x - (chances @ self.x)[:, None]
        return np.einsum("kn,kna,knb->ab", chances, departures, departures)

    def loglik(self, beta):
        return self.terms(beta).sum() + (np.linalg.slogdet(self.information(beta))[1] / 2 if self.firth else 0)

    def best(self, first=None):
        """Return the maximum, with the first coefficient held if it is given."""
        held = [] if first is None else [first]
        start = np.zeros(self.x.shape[1] - len(held))
        return np.r_[held, optimize.minimize(lambda b: -self.loglik(np.r_[held, b]), start, jac="3-point", tol=1e-9).x]

    def drop(self, first):
        return self.loglik(self.best()) - self.loglik(self.best(first))
