"""The scan, against regressions with the interaction written out. Data are simulated unless they are named."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from statsmodels.discrete.conditional_models import ConditionalLogit
from statsmodels.miscmodels.ordinal_model import OrderedModel

import unitlik
from unitlik.checks.scan.column_test import _tail_of_largest


def patients(n=600, seed=0, step=0.0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=n), "w": rng.normal(size=n), "age": rng.uniform(20, 80, n)})
    data = data.assign(sex=rng.choice(["F", "M"], n), site=rng.choice(list("ABCDEF"), n), noise=rng.normal(size=n))
    eta = data.x * (0.5 + step * (data.age > 60)) + 0.3 * data.w
    return data.assign(y=eta + data.noise, event=rng.binomial(1, special.expit(eta))).drop(columns="noise")


def scan(formula, data, columns=None, **fit):
    return smf.ols(formula, data).fit(**fit).contributions("x").scan(columns)


def test_a_step_is_found_placed_and_measured():
    data = patients(step=1).drop(columns="event")
    result = scan("y ~ x + w", data)
    best = result.table.iloc[0]
    assert result.found == ["age"] and best["where"].startswith("age ≤ ")
    cut = float(best["where"].split()[-1])
    apart = [smf.ols("y ~ x + w", side).fit().params["x"] for _, side in data.groupby(data.age > cut)]
    assert cut == pytest.approx(60, abs=2)
    assert [best["there"], best["elsewhere"]] == pytest.approx(apart, abs=0.04)
    assert best["where"] in result.text and result.text in " ".join(str(result.summary()).split())
    assert result.table["adjusted_pvalue"].is_monotonic_increasing


def test_the_nile_fell_after_1898():
    """Cobb (1978). R's strucchange::breakpoints(Nile ~ 1) gives the same year."""
    nile = sm.datasets.nile.load_pandas().data
    best = smf.ols("volume ~ 1", nile).fit().contributions("Intercept").scan().table.loc["year"]
    assert best["where"] == "year ≤ 1898"
    assert [best["there"], best["elsewhere"]] == pytest.approx(nile.groupby(nile.year > 1898).volume.mean().tolist())


def test_women_and_children_first():
    passengers = pd.read_csv(Path(__file__).parents[1] / "data" / "titanic.csv")
    result = smf.logit("survived ~ female", passengers).fit(disp=0).contributions("exp(female)").scan()
    assert result.found == ["travel_class", "age"]
    third = passengers.travel_class == "3rd"
    apart = smf.logit("survived ~ female", passengers[third]).fit(disp=0)
    assert result.table.loc["travel_class", "there"] == pytest.approx(np.exp(apart.params["female"]), rel=1e-3)
    assert result.table.loc["age", "there"] < 3 < 10 < result.table.loc["age", "elsewhere"]


@pytest.mark.parametrize("clustered", [False, True])
def test_two_levels_give_the_robust_score_test_of_the_interaction(clustered):
    data = patients(6000, 3).assign(ward=np.arange(6000) // 10)
    data["y"] += 0.08 * data.x * (data.sex == "M")
    null = smf.ols("y ~ x + sex", data).fit()
    added = smf.ols("I(x * (sex == 'M')) ~ x + sex", data).fit().resid
    parts = (added * null.resid).groupby(data.ward if clustered else data.index).sum()
    options = {"cov_type": "cluster", "cov_kwds": {"groups": data.ward}} if clustered else {}
    pvalue = scan("y ~ x", data, "sex", **options).table["pvalue"].item()
    assert stats.norm.isf(pvalue / 2) == pytest.approx(abs(parts.sum()) / np.linalg.norm(parts), rel=0.01)


def test_odds_ratios_on_the_two_sides_are_those_of_the_tables():
    data = patients(2000).assign(x=lambda d: 1 * (d.x > 0))
    risk = special.expit(np.where(data.sex == "M", 2.5 * data.x - 2, 0.5))
    data["event"] = np.random.default_rng(1).binomial(1, risk)
    best = smf.logit("event ~ x", data).fit(disp=0).contributions("exp(x)").scan("sex").table.iloc[0]
    ratios = [sm.stats.Table2x2(pd.crosstab(own.x, own.event).to_numpy()).oddsratio for _, own in data.groupby("sex")]
    assert [best["there"], best["elsewhere"]] == pytest.approx(ratios, rel=1e-3)


@pytest.mark.parametrize("size", [1.5, 3.0, 7.0])
def test_the_tail_of_the_largest_deviate_matches_an_integral(size):
    common = np.linspace(-12, 12, 4001)
    beyond = sum(special.ndtr((sign * np.sqrt(0.7) * common - size) / np.sqrt(0.3)) for sign in (1, -1))
    exact = (stats.norm.pdf(common) * (1 - (1 - beyond) ** 9)).sum() * (common[1] - common[0])
    assert _tail_of_largest(size, 0.7 + 0.3 * np.eye(9)) == pytest.approx(exact, rel=0.03)


@pytest.mark.parametrize("shape", [np.positive, np.square, np.sign])
@pytest.mark.parametrize("family", ["normal", "logistic", "poisson"])
def test_a_confounder_that_only_predicts_the_outcome_is_no_finding(family, shape):
    rng = np.random.default_rng(11)
    z = rng.uniform(-1.5, 1.5, 8000)
    x = z + rng.normal(size=len(z))
    eta = 0.5 * x + 1.2 * shape(z) - 0.5
    y, kind = {
        "normal": (rng.normal(eta, np.exp(z)), sm.families.Gaussian()),
        "logistic": (rng.binomial(1, special.expit(eta)), sm.families.Binomial()),
        "poisson": (rng.poisson(np.exp(eta)), sm.families.Poisson()),
    }[family]
    fit = smf.glm("y ~ x", pd.DataFrame({"x": x, "y": y, "z": z}), family=kind).fit()
    assert fit.contributions("x").scan("z").table["pvalue"].item() > 0.005


def test_a_change_in_another_coefficient_is_no_finding():
    data = patients(4000).assign(w=lambda d: d.w + d.x)
    data["y"] += 0.5 * data.w * (data.sex == "M")
    fit = smf.ols("y ~ x + w", data).fit()
    assert (fit.contributions("x").scan("sex").found, fit.contributions("w").scan("sex").found) == ([], ["sex"])


def test_a_bend_in_the_exposure_is_found_along_itself():
    data = patients().assign(y=lambda d: d.y + d.x.clip(lower=0))
    best = scan("y ~ x + w", data, "x").table.iloc[0]
    cut = float(data.x[data.x <= float(best["where"].split()[-1])].max())
    broken = smf.ols(f"y ~ x + I(np.maximum(x, {cut})) + w", data).fit().params
    assert best["pvalue"] < 1e-4
    assert [best["there"], best["elsewhere"]] == pytest.approx([broken["x"], broken.iloc[1:3].sum()])


def test_clusters_are_honoured():
    rng = np.random.default_rng(2)
    data = patients(4000).assign(ward=np.arange(4000) // 100)[["x", "y", "ward"]]
    data["y"] += data.x * rng.normal(size=40)[data.ward]
    columns = pd.DataFrame(rng.normal(size=(40, 8))[data.ward])
    assert len(scan("y ~ x", data, columns).found) > 4
    assert scan("y ~ x", data, columns, cov_type="cluster", cov_kwds={"groups": data.ward}).found == []


DAYS = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(600), "D")
LATE = np.arange(600) >= 400
KINDS = {
    "date": (DAYS, "z is up to 2021-0"),
    "zoned": (DAYS.tz_localize("UTC"), "z is up to 2021-0"),
    "date as text": (DAYS.strftime("%Y-%m-%d"), "z is up to 2021-0"),
    "date objects": (DAYS.date, "z is up to 2021-0"),
    "month": (DAYS.to_period("M"), "z is up to 2021-0"),
    "duration": (DAYS - DAYS[0], "z ≤ "),
    "nullable": (pd.array(np.where(np.arange(600) % 9, np.arange(600) // 20, None), "Int64"), "z ≤ 19"),
    "infinite": (np.r_[-np.inf, np.linspace(0, 1, 598), np.inf], "z ≤ 0.6"),
    "missing": (np.where(LATE, np.nan, np.cos(np.arange(600))), "z is missing"),
    "blank": (np.where(LATE, " ", np.resize(["a", "é"], 600)), "z is missing"),
    "flag": (pd.array(LATE, "boolean"), "z = False"),
    "levels": (np.where(LATE, np.resize(["B", "E"], 600), np.resize(list("ACDF"), 600)), "z = B or E"),
    "middle code": (np.where(LATE, 2, np.resize([1, 3], 600)), "z = 2"),
    "ordered": (pd.cut(np.arange(600), 6, labels=list("uvwxyz")), "z ≤ x"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_column(kind):
    values, where = KINDS[kind]
    data = patients().assign(z=values, y=lambda d: d.y + 2 * d.x * LATE)
    c = smf.ols("y ~ x", data).fit().contributions("x")
    result = c.scan()
    assert result.found[0] == "z" and result.table["where"].iat[0].startswith(where)
    c.plot_along("z").figure.canvas.draw()


def test_what_is_skipped_and_why():
    data = patients(200).assign(y=lambda d: np.exp(d.y), row=np.arange(200.0), one=1, nothing=np.nan)
    data = data.assign(high=data.y > 1, name=[f"P{each}" for each in range(200)], patient_id=np.arange(200) ** 2)
    result = scan("np.log(y) ~ x", data.assign(lists=[[1]] * 200, day=np.arange(200)))
    assert result.skipped == {
        "y": "it is the response",
        "high": "it is the response in another form",
        **dict.fromkeys(["row", "name", "patient_id"], "it is an identifier"),
        **dict.fromkeys(["one", "nothing"], "it never varies"),
        "lists": "it holds lists or the like",
    }
    assert "Skipped row, name and patient_id" in str(result.summary())
    assert list(scan("np.log(y) ~ x", data, "row").table.index) == ["row"]


@given(st.integers(0, 1000))
def test_row_order_units_and_dropped_rows_change_nothing(seed):
    data = patients(120, seed, 0.5)
    messy = pd.concat([data, data.head(5).assign(y=np.nan)]).sample(frac=1, random_state=seed)
    first, second = (scan("y ~ x + w", each).table for each in (data, messy.assign(y=1000 * messy.y + 7)))
    pd.testing.assert_frame_equal(first.iloc[:, :3], second.iloc[:, :3], rtol=5e-3)


def test_frequency_weights_are_repeated_rows():
    cells = patients(3000).assign(x=lambda d: 1 * (d.x > 0))[["x", "event", "site"]]
    counted = cells.value_counts().reset_index(name="n")
    fits = [
        smf.glm("event ~ x", each, family=sm.families.Binomial(), freq_weights=each.get("n")).fit()
        for each in (cells, counted)
    ]
    long, short = (fit.contributions("x").scan("site").table["pvalue"].item() for fit in fits)
    assert short == pytest.approx(long, rel=0.02)


def with_groups():
    data = patients(1200, 5).assign(group=np.arange(1200) // 30)
    rng, later = np.random.default_rng(6), data.group % 2
    eta = data.x * (0.1 + 1.2 * later) + rng.normal(0, 0.7, 40)[data.group]
    data = data.assign(later=later, y=rng.normal(eta), event=rng.binomial(1, special.expit(eta)), arm=1 * (data.x > 0))
    data = data.assign(visits=rng.negative_binomial(3, 3 / (3 + np.exp(eta / 2))), cost=rng.gamma(4, 25, 1200))
    return data.assign(grade=pd.qcut(data.y, 3, labels=False))


def own_fit(data):
    def loglik(p, data):
        return stats.norm.logpdf(data["y"], p["intercept"] + p["b"] * data["x"])

    return unitlik.fit(loglik, data, start={"intercept": 0, "b": 0}).contributions("b")


def joined(data):
    fits = {name: smf.ols("y ~ x", part).fit() for name, part in data.groupby("sex")}
    return unitlik.joint(fits, common=["x"]).contributions("x")


MODELS = {
    "no intercept": lambda d: smf.ols("y ~ 0 + x", d).fit().contributions("x"),
    "HAC": lambda d: smf.ols("y ~ x", d).fit(cov_type="HAC", cov_kwds={"maxlags": 3}).contributions("x"),
    "GEE": lambda d: smf.gee("y ~ x", "group", d).fit().contributions("x"),
    "sigma": lambda d: smf.ols("y ~ x", d.assign(y=d.w * (1 + 3 * d.later))).fit().contributions("sigma"),
    "dropped": lambda d: smf.ols("y ~ x", d).fit().contributions("x").drop([3, 4]),
    "prior": lambda d: smf.ols("y ~ x", d).fit().contributions("x", prior={"x": stats.norm(0, 2)}),
    "risk difference": lambda d: smf.logit("event ~ arm + w", d).fit(disp=0).contributions(unitlik.difference("arm")),
    "negative binomial": lambda d: smf.negativebinomial("visits ~ x", d).fit(disp=0).contributions("exp(x)"),
    "multinomial": lambda d: smf.mnlogit("grade ~ x", d).fit(disp=0).contributions("grade=2:x"),
    "ordered": lambda d: OrderedModel.from_formula("grade ~ x", d).fit(disp=0, method="bfgs").contributions("x"),
    "mixed": lambda d: smf.mixedlm("y ~ x", d, groups="group").fit(method="powell").contributions("x"),
    "conditional": lambda d: ConditionalLogit.from_formula("event ~ 0 + x", d, groups="group").fit().contributions("x"),
    "own": own_fit,
    "joint": joined,
    "net benefit": lambda d: unitlik.cost_effectiveness(d, cost="cost", effect="y", arm="arm", control=0).contributions(
        unitlik.nmb(500)
    ),
}


@pytest.mark.filterwarnings("ignore:Dropped")
@pytest.mark.parametrize("name", MODELS)
def test_every_model_finds_the_column_that_matters(name):
    c = MODELS[name](with_groups())
    result = c.scan(["site", "later", "age"])
    assert result.found == ["later"]
    assert result.table["there"].iat[0] < c.estimate < result.table["elsewhere"].iat[0]
    if name in ("mixed", "conditional"):
        assert result.skipped.keys() == {"site", "age"} and "varies within" in str(result.summary())
    if name != "own":
        assert "later" in c.scan().found and "it is the response" in c.scan().skipped.values()
    c.plot_along("later").figure.canvas.draw()


def test_a_meta_analysis_scans_its_moderators():
    rng = np.random.default_rng(0)
    studies = pd.DataFrame({"study": [f"S{each}" for each in range(40)], "year": rng.integers(1980, 2020, 40)})
    studies = studies.assign(se=rng.uniform(0.1, 0.3, 40), blind=np.resize(["yes", "no", "Yes", "no"], 40))
    studies["estimate"] = rng.normal(0.6 * (studies.blind == "no"), studies.se)
    result = unitlik.meta.estimates(studies, effects="random").contributions().scan()
    assert result.found == ["blind"] and result.skipped.keys() == {"study", "estimate", "se"}


def test_refusals_name_the_way_out():
    data = patients(60)
    c = smf.ols("y ~ x", data).fit().contributions("x")
    for call, message in [
        (lambda: c.scan("agee"), "no column 'agee'"),
        (lambda: c.scan([]), "columns is empty"),
        (lambda: c.scan(alpha=5), "alpha"),
        (lambda: c.plot_along("y"), "it is the response"),
        (lambda: c.plot_along(["age", "w"]), "takes one column"),
        (lambda: c.drop(0, refit=False).scan(), "only subtracted"),
        (lambda: own_fit(data).scan(), "Name the others"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_pictures_colour_only_findings_and_draw_each_level():
    data = patients(step=1.5).drop(columns="event")
    c = smf.ols("y ~ x", data).fit().contributions("x")
    assert [each.get_text() for each in c.scan().plot().texts] == [c.scan().table["where"].iat[0]]
    quiet, found = c.plot_along("site"), c.plot_along("age")
    slopes = [smf.ols("y ~ x", own).fit().params["x"] for _, own in data.groupby("site")]
    assert np.asarray(quiet.collections[-1].get_offsets())[:, 1] == pytest.approx(slopes)
    assert [len(each.get_legend().get_texts()) for each in (quiet, found)] == [3, 4]


def test_by_cuts_a_measurement_at_its_quartiles():
    data = patients(200)
    fit = smf.ols("y ~ x", data).fit()
    c, by_hand = fit.contributions("x", by="age"), fit.contributions("x", by=pd.qcut(data.age, 4))
    np.testing.assert_allclose(c.units, by_hand.units)
    ends = np.array([each.split(" to ") for each in c.units.index], float)
    np.testing.assert_allclose(
        ends, data.age.groupby(pd.qcut(data.age, 4), observed=True).agg(["min", "max"]), atol=0.05
    )
    assert c.heterogeneity().df == 3 and len(c.drop(c.units.index[0]).units) == 3
    assert len(fit.contributions("x", by=["age", "sex"]).units) == 8


@pytest.mark.parametrize(
    "labels",
    [
        np.arange(200.0),
        np.arange(200) // 5 + 0.1,
        np.arange(200) % 20 / 4,
        pd.Series(np.arange(200) + 0.1, name="visit_id"),
        pd.Categorical(np.arange(200) + 0.1),
    ],
)
def test_by_keeps_labels_that_are_stored_as_floats(labels):
    c = smf.ols("y ~ x", patients(200)).fit().contributions("x", by=labels)
    assert list(c.units.index) == sorted(set(labels))


def test_clusters_with_fractional_labels_stay_the_units():
    data = patients(200).assign(ward=np.minimum(np.arange(200), 40 + np.arange(200) % 10) + 0.5)
    fit = smf.ols("y ~ x", data).fit(cov_type="cluster", cov_kwds={"groups": data.ward})
    assert list(fit.contributions("x").units.index) == sorted(set(data.ward))
