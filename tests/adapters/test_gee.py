"""GEE with an independence structure, against its own covariances and the clustered GLM."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import unitlik
from unitlik.api import source_of

rng = np.random.default_rng(3)
DATA = pd.DataFrame({"site": rng.choice(list("abcdefghijkl"), 150), "x": rng.normal(size=150)})
DATA = DATA.assign(w=rng.uniform(0.5, 2, 150), years=rng.uniform(1, 3, 150))
DATA["count"] = rng.poisson(DATA["years"] * np.exp(0.3 * DATA["x"] + rng.normal(0, 0.4, 150)))
DATA = DATA.assign(event=(DATA["count"] > 1) * 1, y=DATA["count"] + rng.gamma(2, size=150))
FAMILIES = {"y": sm.families.Gaussian, "event": sm.families.Binomial, "count": sm.families.Poisson}


def gee(response, data=DATA, **options):
    exposure = {"exposure": data["years"]} if response == "count" else {}
    return smf.gee(f"{response} ~ x", "site", data, family=FAMILIES[response](), **exposure).fit(**options)


@pytest.mark.parametrize("response", FAMILIES)
def test_it_is_the_clustered_glm(response):
    family, offset = FAMILIES[response](), 0.1 * DATA["years"]
    own = smf.gee(f"{response} ~ x", "site", DATA, family=family, weights=DATA["w"], offset=offset).fit()
    twin = smf.glm(f"{response} ~ x", DATA, family=family, var_weights=DATA["w"], offset=offset)
    twin = twin.fit(cov_type="cluster", cov_kwds={"groups": DATA["site"].factorize()[0], "use_correction": False})
    for focus in ("x", unitlik.slope("x")):
        assert own.contributions(focus).conf_int() == pytest.approx(twin.contributions(focus).conf_int(), rel=1e-5)
    assert own.contributions("x").units.index.equals(pd.Index(list("abcdefghijkl"), name="site"))


@pytest.mark.parametrize("response", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [{}, {"cov_type": "bias_reduced"}, {"cov_type": "naive", "scale": "X2"}, {"scaling_factor": 3.0}, {"scale": 2.0}],
    ids=str,
)
def test_drop_gives_the_covariance_of_a_fresh_fit(response, options):
    dropped = gee(response, **options).contributions("x", by="site").drop("c")
    fresh = gee(response, DATA[DATA["site"] != "c"], **options)
    assert dropped._analysis.source.reported.covariance == pytest.approx(fresh.cov_params().to_numpy(), rel=1e-5)
    assert dropped.conf_int() == pytest.approx(fresh.contributions("x").conf_int(), rel=1e-5)
    assert np.ptp(dropped.conf_int()) > 0.99 * np.ptp(fresh.conf_int().loc["x"])


def test_the_naive_covariance_is_the_plain_glm():
    plain = smf.glm("event ~ x", DATA, family=sm.families.Binomial()).fit()
    assert gee("event", cov_type="naive").contributions("x").conf_int() == pytest.approx(
        plain.contributions("x").conf_int()
    )


@pytest.mark.parametrize("index", [DATA.index[::-1], DATA.index // 2], ids=["unique", "repeated"])
def test_missing_rows(index):
    holes = DATA.assign(x=DATA["x"].mask(DATA.index % 9 == 0)).set_axis(index)
    found, clean = (gee("event", each).contributions(unitlik.slope("x"), by="site") for each in (holes, holes.dropna()))
    pd.testing.assert_frame_equal(found.units, clean.units)


def test_other_structures_and_changed_data_are_refused():
    results = smf.gee("y ~ x", "site", DATA, cov_struct=sm.cov_struct.Exchangeable()).fit()
    with pytest.raises(unitlik.UnsupportedFitError, match=r"Exchangeable.*Independence\(\)"):
        results.contributions("x")
    y = DATA["y"].to_numpy(copy=True)
    results = sm.GEE(y, np.c_[np.ones(150), DATA["x"]], DATA["site"]).fit()
    y[0] += 1
    with pytest.raises(ValueError, match="changed since"):
        source_of(results)
