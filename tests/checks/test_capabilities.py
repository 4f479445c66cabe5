"""What a model declares changes the way to an answer, and not the answer."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import unitlik
from unitlik.api import source_of
from unitlik.likelihood.wrappers import Wrapper


@pytest.mark.parametrize("family", [sm.families.Gaussian(), sm.families.Poisson()])
def test_a_model_that_declares_nothing_gets_the_same_checks(family):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"site": np.arange(90) % 3, "x": rng.normal(size=90)})
    data["y"] = rng.poisson(np.exp(1 + 0.3 * data.x + 0.2 * data.site))
    fit, common, apart = (
        smf.glm(f"y ~ {each}", data, family=family).fit() for each in ("x", "x + C(site)", "x * C(site)")
    )
    source = source_of(fit)
    plain = unitlik.Fit(replace(source, likelihood=Wrapper(source.likelihood)))
    gaussian = isinstance(family, sm.families.Gaussian)
    ratio = 90 * np.log(common.deviance / apart.deviance) if gaussian else common.deviance - apart.deviance
    refits = [smf.glm("y ~ x", data[data.site != site], family=family).fit().params["x"] for site in range(3)]
    for each in (fit, plain):
        c = each.contributions("x", by="site")
        assert c.heterogeneity(n_sims=0).statistic == pytest.approx(ratio, rel=1e-5)
        np.testing.assert_allclose(c.leave_one_out(intervals=False)["estimate"], refits, rtol=1e-5)


def test_checks_and_results_import_no_model():
    root = Path(unitlik.__file__).parent
    lines = [
        line
        for part in ("checks", "results")
        for path in (root / part).rglob("*.py")
        for line in path.read_text("utf-8").splitlines()
    ]
    # These two make another likelihood from any given one, or return None.
    imported = {line.split()[-1] for line in lines if "from unitlik.models" in line}
    assert imported == {"conditional_source", "firth_penalty"}
