"""The pictures, through their line data, and the summary."""

import subprocess
import sys
from itertools import combinations

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

PENA = pd.DataFrame({"x": [*range(1, 11), 17, 17, 17], "y": [*range(1, 11), 25, 25, 25]})


def lines(ax, prefix):
    return [line for line in ax.lines if (line.get_gid() or "").startswith(prefix)]


def heights(ax, prefix):
    return np.array([line.get_ydata() for line in lines(ax, prefix)])


def labels(ax):
    return [text.get_text() for text in ax.texts if text.get_text()]


@pytest.fixture(scope="module")
def firms():
    fit = smf.ols("invest ~ value + capital", sm.datasets.grunfeld.load_pandas().data).fit()
    return fit.contributions("value", by="firm")


def test_import_loads_no_plotting_library():
    code = "import sys, unitlik; assert not {'matplotlib', 'seaborn'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_units_stand_at_their_share_and_add_up_to_the_pooled_curve(firms):
    settings = dict(mpl.rcParams)
    given = plt.subplots()[1]
    ax = firms.plot(ax=given)
    assert ax is given and dict(mpl.rcParams) == settings and len(plt.get_fignums()) == 1
    (pooled,) = lines(ax, "pooled")
    np.testing.assert_allclose(
        heights(ax, "unit-"),
        firms.at(pooled.get_xdata()).iloc[[int(line.get_gid()[5:]) for line in lines(ax, "unit-")]] + 2 / 11,
        atol=1e-8,
    )
    np.testing.assert_allclose(heights(ax, "unit-").sum(axis=0), pooled.get_ydata(), atol=1e-8)
    np.testing.assert_allclose(np.interp(firms.support(), *pooled.get_data()), 0, atol=2e-3)
    assert pooled.get_linestyle() == "--" and labels(ax) == ["US Steel", "General Electric"]
    (band,) = (patch for patch in ax.patches if patch.get_gid() == "interval")
    np.testing.assert_allclose([band.get_x(), band.get_x() + band.get_width()], firms.conf_int())


def test_anchor_pins_every_curve_and_rows_add_up_to_their_groups(firms):
    ax = firms.plot(anchor=0.09, rows=True, highlight="IBM")
    x = lines(ax, "pooled")[0].get_xdata()
    np.testing.assert_allclose(heights(ax, "unit-")[:, x == 0.09], np.zeros((11, 1)), atol=1e-12)
    np.testing.assert_allclose(heights(ax, "row").sum(axis=0), heights(ax, "pooled")[0], atol=1e-8)
    assert labels(ax) == ["IBM"]


def test_identical_curves_are_drawn_once_and_labels_do_not_overlap():
    ax = smf.ols("y ~ 0 + x", PENA).fit().contributions(method="estimated").plot(highlight=[5, 6, 7, 8, 9, 10])
    ax.figure.canvas.draw()
    assert len(lines(ax, "unit-")) == 11 and "rows 10, 11, 12  ×3" in labels(ax)
    boxes = [text.get_window_extent() for text in ax.texts if text.get_text()]
    assert len(boxes) == 6 and not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert "too narrow" in ax.get_title(loc="left")


@pytest.mark.parametrize("size", [6, 25])
def test_planted_outliers_are_named_among_many_rows_and_what_is_drawn_adds_up(size):
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 100_000))
    x[[5, 777, 42_000]], noise[[5, 777, 42_000]] = [4, -4, 4], [-size, -size, size * 1.1]
    ax = sm.OLS(x + noise, sm.add_constant(x)).fit().contributions().plot()
    assert sorted(labels(ax)) == ["row 42000", "row 5", "row 777"] and len(ax.lines) < 30
    drawn = heights(ax, "unit-").sum(axis=0) + heights(ax, "rest")[0]
    np.testing.assert_allclose(drawn, heights(ax, "pooled")[0], atol=1e-8)
    assert len(ax.child_axes) == (size == 6)  # magnified only where they would be hard to see


def test_hue_colours_by_a_column_and_females_say_nothing_about_the_male_slope(data):
    data["sex"] = np.resize(["_female", "$male$"], len(data))
    ax = smf.ols("y ~ 0 + sex + sex:x", data).fit().contributions("sex[$male$]:x", method="estimated").plot(hue="sex")
    assert {r"\$male\$", "_female"} <= {text.get_text() for text in ax.get_legend().get_texts()}
    flat = [line for line in lines(ax, "unit-") if np.ptp(line.get_ydata()) < 1e-9]
    assert len(flat) == 1 and labels(ax) == ["×30"]
    assert sum(line.get_color() == flat[0].get_color() for line in lines(ax, "unit-")) == 1


def test_a_legend_of_long_names_stays_inside_the_axes(data):
    data["site"] = np.resize([f"Royal Infirmary of site {letter}" for letter in "ABCDEF"], len(data))
    ax = smf.ols("y ~ x", data).fit().contributions().plot(hue="site")
    ax.figure.canvas.draw()
    assert all(ax.bbox.contains(*corner) for corner in ax.get_legend().get_window_extent().corners())


def test_path(firms):
    assert sorted(labels(firms.plot_path())) == ["Intercept", "capital", "sigma"]
    x, y = firms.plot_path(parameters="capital").lines[0].get_data()
    np.testing.assert_allclose(np.interp(firms.grid, x, y), firms.path["capital"], rtol=1e-7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"highlight": "IMB"}, "no unit 'IMB'.*'IBM'"),
        ({"hue": "year"}, "varies within a unit"),
        ({"hue": "Firm"}, "Did you mean 'firm'"),
        ({"anchor": np.inf}, "anchor must be"),
    ],
)
def test_bad_plot_options_are_named(firms, options, message):
    with pytest.raises(ValueError, match=message):
        firms.plot(**options)


def test_the_summary_keeps_labels_as_text(data):
    data.loc[0, "y"] = 30
    c = smf.ols("y ~ x", data.rename(index={0: "<b>$5 & Zürich"})).fit().contributions()
    assert "In most conflict: row <b>$5 & Zürich" in str(c.summary())
    assert "&lt;b&gt;$5 &amp; Zürich" in c._repr_html_() and "<b>" not in c._repr_html_()


def test_few_degrees_of_freedom_do_not_shrink_the_interval_in_its_picture():
    results = smf.ols("y ~ 1", pd.DataFrame({"y": [1.0, 3.0]})).fit()
    result = results.contributions("Intercept")
    assert np.ptp(result.grid) == pytest.approx(np.sqrt(1.8) * np.ptp(results.conf_int().to_numpy()))


def test_the_key_of_many_rows_accounts_for_every_one():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=600)}).assign(y=lambda d: d.x + rng.uniform(size=600))
    texts = [
        text.get_text() for text in smf.ols("y ~ x", data).fit().contributions("x").plot().get_legend().get_texts()
    ]
    drawn, rest = (next(text for text in texts if words in text) for words in ("extreme rows", "range of the other"))
    assert int(drawn.split()[0]) + int(rest.split()[-1]) == 600
