"""Firth's penalty beside the firthmodels package, and pooled imputations beside the fits that they pool."""

from collections.abc import Iterator

import numpy as np
import statsmodels.api as sm
from firthmodels import FirthLogisticRegression
from harness import Row, seconds
from scipy import special

import unitlik


def simulated(size: int, width: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    design = np.c_[np.ones(size), rng.normal(size=(size, width - 1))]
    return rng.binomial(1, special.expit(design @ np.linspace(-1, 0.5, width) / 2)), design


def firth_rows(size: int, width: int, target: float | None) -> Iterator[Row]:
    y, design = simulated(size, width, np.random.default_rng(0))

    def theirs() -> list[float]:
        model = FirthLogisticRegression().fit(design[:, 1:], y)
        return [model.coef_[0], *model.conf_int(method="pl", features=[0])[0]]

    def ours(results: object) -> list[float]:
        c = unitlik.contributions(results, "x1", penalty="firth")
        return [c.estimate, *c.conf_int()]

    results, label = sm.Logit(y, design).fit(disp=0), f"{size:,} × {width}"
    np.testing.assert_allclose(ours(results), theirs(), atol=1e-4)
    baseline = "firthmodels", seconds(theirs)
    yield Row("Firth's estimate and one interval", label, seconds(lambda: ours(results)), *baseline, target)
    with_fit = seconds(lambda: ours(sm.Logit(y, design).fit(disp=0)))
    yield Row("The same, with `Logit.fit`", label, with_fit, *baseline)


def imputed_rows(size: int, width: int, count: int) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    y, design = simulated(size, width, rng)
    designs = [design.copy() for _ in range(count)]
    for each in designs:
        each[: size // 4, 1] = rng.normal(size=size // 4)

    def fit_all() -> list[object]:
        return [sm.GLM(y, each, sm.families.Binomial()).fit() for each in designs]

    fits = fit_all()
    cost = seconds(lambda: unitlik.imputed(fits).contributions("x1").conf_int())
    yield Row(
        f"`imputed` and one interval, {count} imputations", f"{size:,} × {width}", cost, "the fits", seconds(fit_all)
    )


def rows() -> Iterator[Row]:
    yield from firth_rows(12_000, 16, 0.5)
    yield from firth_rows(300, 6, None)
    yield from imputed_rows(12_000, 16, 20)
    yield from imputed_rows(300, 6, 20)
