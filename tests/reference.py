"""Compare contributions with values that were computed without unitlik. Each case names its source."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats

DROP = stats.chi2.ppf(0.95, 1) / 2


def cases(file, *kinds):
    """Parametrise a test over the cases in tests/data/<file>.json, or those of some kinds."""
    found = json.loads((Path(__file__).parent / "data" / f"{file}.json").read_text(encoding="utf-8"))
    found = [case | {"data": pd.DataFrame(case["data"])} for case in found if not kinds or case["kind"] in kinds]
    return pytest.mark.parametrize("case", found, ids=[case["name"] for case in found])


def fit_regression(case):
    data, options = case["data"], case["options"]
    columns = ("weights", "offset", "exposure", "freq_weights", "var_weights")
    arguments = {key: data[options[key]] for key in columns if key in options}
    if options["model"] == "glm":
        arguments["family"] = getattr(sm.families, options["family"])(getattr(sm.families.links, options["link"])())
    model = getattr(smf, options["model"])(options["formula"], data, **arguments)
    return model.fit(disp=0) if options["model"] in ("logit", "poisson") else model.fit()


def assert_agrees(result, case, labels=None):
    """Locations are compared in half-widths of the interval, and curves as differences from their first value."""
    want, tolerance = case["expected"], case["tolerance"]

    def same_place(got, expected):
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.ptp(want["interval"]) / 2)

    def same_curve(got, expected):
        gap = np.asarray(got, float) - np.asarray(expected, float)
        assert np.abs(gap - gap[..., :1]).max() <= tolerance

    units = result.at(want["at"])
    same_place(result.estimate, want["estimate"])
    same_place(result.support(DROP), want["interval"])
    same_curve(units.sum(skipna=False), want["pooled"])
    if "units" in want:
        same_curve(units.loc[list(want.get("labels", labels))], want["units"])
    if "credible" in want:
        same_curve(result.log_prior(want["at"]), want["prior"])
        same_curve(result.log_posterior(want["at"]), want["posterior"])
        same_place(result.credible_int(), want["credible"])
