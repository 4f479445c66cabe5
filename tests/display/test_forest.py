"""Forest plots of studies, groups and coefficients, through their marks and their text."""

import pickle
from itertools import combinations

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import unitlik
from unitlik import meta
from unitlik.display.frames.forest_lines import estimate_texts

# Simulated.
STUDIES = pd.DataFrame(
    {
        "study": list("ABCDEF"),
        "estimate": [-0.9, 0.3, -0.2, -1.4, 0.1, -0.6],
        "se": [0.3, 0.2, 0.1, 0.5, 0.25, 0.15],
        "design": ["open", "blind", "blind", "open", "blind", "open"],
        "year": [1999, 1990, 2010, 1985, 2003, 2001],
    }
)
TABLES = pd.DataFrame(
    [["$a$", 3, 40, 9, 42], ["b", 0, 25, 4, 25], ["c", 0, 10, 0, 40], ["d", 1200, 5000, 1300, 5000]],
    columns=["study", "treated_events", "treated_total", "control_events", "control_total"],
)


def marks(ax, name):
    return next(each for each in ax.get_children() if each.get_gid() == name)


def intervals(ax):
    return np.array(marks(ax, "intervals").get_segments())[:, :, 0]


def rows(ax):
    """Each line's label and cells, from the top."""
    cells = [text for text in ax.texts if not text.get_in_layout()]
    return [
        [name.get_text().strip(), *(cell.get_text() for cell in cells if cell.get_position()[1] == y)]
        for name, y in zip(ax.get_yticklabels(), ax.get_yticks(), strict=True)
    ]


def names(ax):
    return [row[0] for row in rows(ax)]


def note(ax):
    return " ".join(marks(ax, "note").get_text().split())


def has_null(ax):
    return any(line.get_gid() == "null" for line in ax.lines)


@pytest.fixture(scope="module")
def trial():
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"site": rng.integers(4, size=600), "arm": rng.choice(["drug", "high", "control"], 600)})
    return data.assign(event=rng.binomial(1, np.where(data["arm"] == "drug", 0.25, 0.45)), north=data["site"] < 2)


@pytest.fixture
def table():
    numbers = [
        [9, 5, 20, 0.0],
        [2.5, 1.2, 5.2, 0.014],
        [np.inf, 3, np.inf, 1e-5],
        [np.nan] * 4,
        [0.985, 0.97, 0.998, 0.02],
    ]
    table = pd.DataFrame(numbers, ["Intercept", "a", "b", "c", "d"], ["estimate", "lower", "upper", "pvalue"])
    table.attrs.update(alpha=0.1, exponentiated=True)
    return table


@pytest.mark.parametrize("alpha", [0.05, 0.2])
def test_studies_have_confidence_intervals_and_inverse_variance_weights(alpha):
    fit = meta.estimates(STUDIES, effects="random")
    c = fit.contributions("exp(effect)")
    ax = c.plot_forest(alpha=alpha)
    y, se = STUDIES[["estimate", "se"]].to_numpy().T
    np.testing.assert_allclose(
        intervals(ax), np.exp(np.transpose(stats.norm.interval(1 - alpha, y, se))).clip(*ax.get_xlim())
    )
    weights = 1 / (se**2 + fit.params["tau"] ** 2)
    assert [row[-1] for row in rows(ax)[:-1]] == [f"{share:.1%}" for share in [*weights / weights.sum(), 1]]
    areas = marks(ax, "estimates").get_sizes()
    np.testing.assert_allclose(areas / areas.sum(), weights / weights.sum())
    lower, upper = c.conf_int(alpha)
    np.testing.assert_allclose(marks(ax, "total").get_xy()[:3, 0], [lower, c.estimate, upper])
    assert marks(ax, "null").get_xdata()[0] == 1 and ax.get_xscale() == "log"


def test_tables_show_their_counts_and_empty_cells():
    found = rows(meta.two_by_two(TABLES, effects="common").plot_forest(focus="odds_ratio"))
    assert found[0][:3] == [r"\$a\$", "3/40", "9/42"] and found[1][3].startswith("0 (0 to 0.")
    assert found[2] == ["c", "0/10", "0/40", "not estimable", "0.0%"]
    assert found[4][:3] == ["Overall", "1,203/5,075", "1,313/5,107"]


def test_a_proportion_has_no_null():
    fit = meta.proportions({"events": [9, 15, 20], "total": [30, 30, 30]}, effects="common")
    ax = fit.plot_forest(focus="logit")
    assert not has_null(ax) and rows(ax)[0][1] == "9/30"


def test_every_study_is_drawn():
    rng = np.random.default_rng(0)
    y = rng.normal(size=136)
    ax = meta.estimates({"estimate": y, "se": rng.uniform(0.5, 1, 136)}, effects="common").plot_forest()
    np.testing.assert_allclose(marks(ax, "estimates").get_offsets()[:, 0], y)


def test_a_subtotal_is_the_fit_to_its_subgroup():
    ax = meta.estimates(STUDIES, effects="common").plot_forest(subgroups="design", sort="year")
    assert names(ax) == ["blind", "B", "E", "C", "Subtotal", "open", "D", "A", "F", "Subtotal", "Overall"]
    weights = STUDIES["se"] ** -2
    totals = weights.groupby(STUDIES["design"]).sum()
    means = (weights * STUDIES["estimate"]).groupby(STUDIES["design"]).sum() / totals
    diamonds = np.array([each.get_xy()[:3, 0] for each in ax.patches if each.get_gid() == "subtotal"])
    np.testing.assert_allclose(diamonds.T, np.array(means) + np.outer([-1, 0, 1], stats.norm.isf(0.025) / totals**0.5))
    assert stats.chi2.sf(np.ptp(means) ** 2 / (1 / totals).sum(), 1) < 1e-4 and "subgroups: p < 0.00" in note(ax)


@pytest.mark.parametrize(
    ("sort", "order"),
    [("estimate", "DAFCEB"), ("weight", "CFBEAD"), ("precision", "CFBEAD"), ([6, 5, 4, 3, 2, 1], "FEDCBA")],
)
def test_sorting(sort, order):
    assert names(meta.estimates(STUDIES, effects="random").plot_forest(sort=sort))[:-2] == list(order)


def test_dropping_and_pickling_keep_each_study_with_its_numbers():
    c = pickle.loads(pickle.dumps(meta.two_by_two(TABLES, effects="common").contributions("odds_ratio")))
    fresh = meta.two_by_two(TABLES[1:], effects="common").plot_forest(focus="odds_ratio")
    assert rows(c.drop("$a$").plot_forest()) == rows(fresh)


def test_a_meta_regression_marks_the_fitted_effects():
    fit = meta.estimates(STUDIES, effects="common", moderators="year")
    fitted = np.polyval(np.polyfit(STUDIES["year"], STUDIES["estimate"], 1, w=1 / STUDIES["se"]), STUDIES["year"])
    assert marks(fit.plot_forest(), "fitted").get_offsets()[:, 0].tolist() == pytest.approx(np.sort(fitted))
    assert names(fit.plot_forest(subgroups="design", sort="label")) == ["blind", *"BCE", "open", *"ADF"]


def test_groups_count_the_two_arms_that_are_compared(trial):
    c = smf.logit("event ~ arm", trial).fit(disp=0).contributions("exp(arm[T.drug])", by="site")
    ax, counts = c.plot_forest(), trial.groupby(["site", "arm"])["event"].agg(["sum", "size"])
    for site, row in enumerate(rows(ax)[:-1]):
        assert row[1:3] == ["{}/{}".format(*counts.loc[site, arm]) for arm in ("drug", "control")] and len(row) == 4
    np.testing.assert_allclose(intervals(ax), c.heterogeneity().groups[["lower", "upper"]])
    north = smf.logit("event ~ arm", trial[trial["north"]]).fit(disp=0)
    for subgroups in ("north", {0: True, 1: True, 2: False, 3: False}):
        subtotal = rows(c.plot_forest(subgroups=subgroups))[-2]
        assert subtotal[3].startswith(f"{np.exp(north.params['arm[T.drug]']):.2f} (")


def test_a_risk_difference_counts_its_arms_too(trial):
    two = trial[trial["arm"] != "high"]
    ax = smf.logit("event ~ arm", two).fit(disp=0).contributions(unitlik.difference("arm"), by="site").plot_forest()
    counts = two.groupby("arm")["event"].agg(["sum", "size"])
    assert rows(ax)[-1][1:3] == ["{}/{}".format(*counts.loc[arm]) for arm in ("drug", "control")]
    assert ax.get_xlabel().startswith("risk difference") and has_null(ax)


def test_heterogeneity_draws_its_own_groups(trial):
    found = smf.ols("event ~ arm", trial).fit().contributions("arm[T.drug]").heterogeneity("site")
    ax = found.plot(sort="estimate")
    assert names(ax)[:-1] == [str(site) for site in found.groups.sort_values("estimate").index]
    assert "Heterogeneity: p" in note(ax) and has_null(ax)


def test_rows_get_pulls():
    c = smf.ols("murder ~ poverty", sm.datasets.statecrime.load_pandas().data).fit().contributions()
    pulls = [bar.get_width() for bar in c.plot_forest().patches]
    assert (pulls[0], pulls[-1]) == (c.units["pull"].max(), c.units["pull"].min())


def test_bad_arrangements_are_named(trial):
    c = smf.ols("event ~ arm", trial).fit().contributions("arm[T.drug]", by="site")
    with pytest.raises(ValueError, match="subgroups varies within a group"):
        c.plot_forest(subgroups="arm")
    with pytest.raises(ValueError, match="subgroups has no value for '1'"):
        c.plot_forest(subgroups={0: "a"})
    with pytest.raises(ValueError, match=r"no column 'size'.*sort also takes"):
        c.plot_forest(sort="size")
    with pytest.raises(ValueError, match="Pulls are drawn in order"):
        c.plot_forest(kind="pull", sort="estimate")


@pytest.mark.parametrize("layout", ["own", None, "constrained"])
def test_the_text_stays_in_the_figure_and_apart(layout):
    ax = None if layout == "own" else plt.subplots(layout=layout)[1]
    ax = meta.two_by_two(TABLES, effects="common").plot_forest(ax, focus="odds_ratio")
    ax.figure.canvas.draw()
    boxes = [text.get_window_extent() for text in [*ax.texts, *ax.get_yticklabels()] if text.get_text()]
    assert all(ax.figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))


def test_a_table_of_coefficients(table):
    ax = unitlik.plot_table(table)
    assert rows(ax) == [
        ["a", "2.50 (1.20 to 5.20)", "0.014"],
        ["b", "∞ (3.00 to ∞)", "<0.001"],
        ["c", "not estimable"],
        ["d", "0.985 (0.970 to 0.998)", "0.020"],
    ]
    assert "Estimate (90% CI)" in [text.get_text() for text in ax.texts] and ax.get_xscale() == "log"
    np.testing.assert_allclose(intervals(ax)[1], [3, ax.get_xlim()[1]])
    assert names(unitlik.plot_table(table, intercept=True, sort="estimate")) == ["d", "a", "Intercept", "b", "c"]
    assert names(unitlik.plot_table(table, subgroups={"b": "B", "d": "B"})) == ["Other", "a", "c", "B", "b", "d"]


def test_a_slice_or_a_renamed_copy_of_the_table(table):
    assert names(unitlik.plot_table(table.loc[["d", "a"]].rename(index={"a": "Age"}))) == ["d", "Age"]
    assert rows(unitlik.plot_table(table.loc[["c"], ["estimate", "lower", "upper"]])) == [["c", "not estimable"]]
    table.attrs.clear()
    with pytest.raises(ValueError, match="exponentiated=True or False"):
        unitlik.plot_table(table)
    assert unitlik.plot_table(table.convert_dtypes(), exponentiated=False).get_xscale() == "linear"


def test_a_dispersion_is_not_drawn_as_a_ratio(trial):
    counts = trial.assign(y=np.random.default_rng(0).negative_binomial(2, 0.3, len(trial)))
    fit = smf.negativebinomial("y ~ site", counts).fit(disp=0)
    ax = unitlik.plot_table(unitlik.table(fit, exponentiate=True))
    assert names(ax) == ["site"] and "not drawn: alpha" in note(ax)
    assert marks(ax, "estimates").get_offsets()[0, 0] == pytest.approx(np.exp(fit.params["site"]), rel=1e-4)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.floats(-50, 50), st.floats(0.01, 3), st.integers(-6, 5))
def test_the_text_of_an_interval_is_close_to_it(centre, half, power):
    values = np.array([centre, centre - half, centre + half]) * 10.0**power
    line = pd.DataFrame([values], columns=["estimate", "lower", "upper"]).assign(kind="unit")
    text = estimate_texts(line, False)[0].translate(str.maketrans("−", "-", "(),to"))
    np.testing.assert_allclose(np.array(text.split(), float), values, rtol=0, atol=0.05 * half * 10.0**power)
