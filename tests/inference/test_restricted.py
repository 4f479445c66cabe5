"""What a model declares of its normal linear form is what a numerical test of its likelihood finds."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import unitlik
from unitlik.inference.restricted import reml_penalty
from unitlik.likelihood.capabilities import linear_parameters_of
from unitlik.likelihood.wrappers import Wrapper

rng = np.random.default_rng(0)
DATA = pd.DataFrame({"x": rng.normal(size=48), "z": rng.normal(size=48), "g": np.arange(48) // 6})
DATA["y"] = DATA.x + rng.normal(size=8)[DATA.g] + rng.normal(size=48)
DATA["event"] = (DATA.x + rng.logistic(size=48) > 0) * 1


def with_other_half(second):
    return unitlik.joint({"a": smf.ols("y ~ x + z", DATA[:24]).fit(), "b": second}, ["x"])


MODELS = {
    "least squares": (lambda: smf.ols("y ~ x + z", DATA).fit(), True),
    "logistic": (lambda: smf.logit("event ~ x + z", DATA).fit(disp=0), False),
    "two linear fits": (lambda: with_other_half(smf.ols("y ~ x", DATA[24:]).fit()), True),
    "linear and logistic": (lambda: with_other_half(smf.logit("event ~ x", DATA[24:]).fit(disp=0)), False),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
def test_the_declared_form_is_the_one_found(name):
    make, is_normal = MODELS[name]
    profile = make().contributions("x", method="profile")._analysis.profile
    model, theta = profile.likelihood, profile.peak_theta
    assert linear_parameters_of(model).any() == is_normal
    # A wrapper declares nothing, and so is tested.
    declared, found = (reml_penalty(each, profile.focus, theta) for each in (model, Wrapper(model)))
    assert (declared is not None) == (found is not None) == is_normal
    if is_normal:
        assert declared.linear.tolist() == found.linear.tolist()
        assert declared.value(theta[None]) == pytest.approx(found.value(theta[None]))
