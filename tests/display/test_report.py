"""The HTML report, as a file and in a browser."""

import html as markup
import re
import shutil

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import special

import unitlik
from unitlik import report_page

LABELS = ["<b>", "$5 or $6", "Zürich", "</script><script>window.hacked = 1</script>", 'id="unit-3" &amp;']


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    crime = sm.datasets.statecrime.load_pandas().data
    crime = crime.rename(
        index=dict(zip(["District of Columbia", "Maryland", "Alaska", "Texas", "Ohio"], LABELS, strict=True))
    )
    crime.loc["$5 or $6", "murder"] = 25
    fit = smf.ols("murder ~ poverty + urban + I(2 * urban)", crime).fit()
    settings, path = dict(mpl.rcParams), tmp_path_factory.mktemp("report") / "report.html"
    assert unitlik.report(fit, path) == path
    assert dict(mpl.rcParams) == settings and not plt.get_fignums()
    return path, fit


@pytest.fixture(scope="module")
def page(written):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        page, problems = browser.new_page(viewport={"width": 1300, "height": 2000}), []
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
        page.goto(written[0].as_uri())
        yield page
        assert not problems
        browser.close()


def test_the_page_stands_alone_and_says_what_was_found(written):
    path, fit = written
    html = path.read_text(encoding="utf-8")
    assert not re.search(r"(src|href)=\"(?!#|data:)", html) and "<b>" not in html
    assert (
        html.index('id="verdict"') < html.index('id="estimates"') < html.index('id="scan"') < html.index('id="focus-')
    )
    assert f"is {fit.params['poverty']:.4f}" in html and "<strong>urban</strong> is left out" in html
    named = fit.contributions("poverty").verdict.units
    refit = smf.ols("murder ~ poverty + urban", fit.model.data.frame.drop(named)).fit()
    assert set(named) >= set(LABELS[:2]) and f"the estimate is {refit.params['poverty']:.4f}" in html
    assert f"statsmodels {sm.__version__}" in html and "unitlik.report(" in html and str(path.parent) not in html


def test_labels_appear_as_typed(page):
    assert set(LABELS) <= set(page.locator("#focus-1 tbody th").all_text_contents())
    assert set(LABELS[:2]) <= set(page.locator("#focus-1 .curves svg text").all_text_contents())
    assert page.evaluate("window.hacked") is None


def test_pointing_at_a_curve_names_it_and_marks_its_row(page):
    unit = page.locator("#focus-1 tr", has_text="$5 or $6").get_attribute("data-unit")
    spot = page.locator(f'#focus-1 g[data-unit="{unit}"] path').evaluate(
        """path => {
            const {x, y} = path.getPointAtLength(path.getTotalLength() * 0.1).matrixTransform(path.getScreenCTM());
            return {x, y};
        }"""
    )
    page.mouse.move(spot["x"], spot["y"] + 1)
    assert page.locator("#tooltip").inner_text() == "$5 or $6"
    assert page.locator("tr.marked th").all_text_contents() == ["$5 or $6"]


def test_the_table_sorts_by_value(page, written):
    units = written[1].contributions("poverty").units
    for ascending in (False, True):
        page.locator("#focus-1 thead th", has_text="pull").click()
        assert page.locator("#focus-1 tbody th").all_text_contents() == list(
            units.sort_values("pull", ascending=ascending).index
        )


def test_it_prints_whole_tables_without_the_pointing_hints(page):
    page.emulate_media(media="print")
    assert not page.locator("#focus-1 .screen").first.is_visible()
    assert page.locator("#focus-1 .units").evaluate("box => box.scrollHeight <= box.clientHeight + 1")
    page.emulate_media(media="screen")


@pytest.fixture
def data():
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(size=(300, 4)), columns=["x", "z", "age", "y"])
    return data.assign(y=data["x"] - data["z"] + data["y"])


def words(fit, tmp_path, **options):
    """The page, and the text of each of its parts."""
    html = unitlik.report(fit, tmp_path / "page.html", **options).read_text(encoding="utf-8")
    parts = re.findall(r'<section[^>]*id="([\w-]+)">(.*?)</section>', html, re.DOTALL)
    return html, {name: markup.unescape(" ".join(re.sub("<[^>]*>", " ", part).split())) for name, part in parts}


def test_a_clean_fit_gets_a_short_page_with_its_odds_ratios(data, tmp_path):
    data["y"] = np.random.default_rng(2).binomial(1, special.expit(data["x"] - data["z"]))
    fit = smf.logit("y ~ x + z", data).fit(disp=0)
    html, parts = words(fit, tmp_path)
    assert list(parts) == ["verdict", "estimates", "scan"] and len(html) < 30_000
    assert "No row stands out" in parts["verdict"] and "no clear sign" in parts["verdict"]
    assert "Odds ratio (95% CI)" in parts["estimates"] and f" {np.exp(fit.params['x']):.2f} (" in parts["estimates"]


def test_one_outlier_gets_one_section_even_with_no_leverage(data, tmp_path):
    data.loc[7] = [0, 0, 0, 8]
    _, parts = words(smf.ols("y ~ x + z", data).fit(), tmp_path)
    assert "row 7 stands out" in parts["verdict"] and len(parts) <= 4


def test_separation_leads_the_verdict(data, tmp_path):
    data = data.assign(y=(data["age"] > 0) * 1, rare=(data["age"] > 1.5) * 1)
    _, parts = words(smf.glm("y ~ x + rare", data, family=sm.families.Binomial()).fit(), tmp_path)
    assert parts["verdict"].startswith("Verdict There is no finite estimate for rare.")


def test_a_finding_of_the_scan_is_drawn(data, tmp_path):
    data["y"] += 1.5 * data["x"] * (data["age"] > 0)
    html, parts = words(smf.ols("y ~ x + z", data).fit(), tmp_path)
    assert "for x differs with age" in parts["verdict"] and 'aria-label="x along age"' in html


def test_it_says_what_was_not_tested(data, tmp_path, monkeypatch):
    monkeypatch.setattr(report_page, "MOST_SCANNED_ROWS", len(data))
    _, parts = words(smf.ols("y ~ x + z", data).fit(cov_type="HC3"), tmp_path)
    assert "No row is tested" in parts["verdict"] and "stands out" not in parts["verdict"]
    assert "the estimate for x differs" in parts["verdict"] and "Not scanned: z." in parts["scan"]
    fit = unitlik.meta.estimates({"estimate": [0.1, 0.5, 0.9], "se": [0.2] * 3}, effects="common")
    html, parts = words(fit, tmp_path)
    assert "was not tested" in parts["verdict"] and "Forest plot of effect" in html


def test_many_rows_make_a_small_page(tmp_path):
    rng = np.random.default_rng(0)
    X = sm.add_constant(rng.normal(size=100_000))
    path = unitlik.report(sm.OLS(rng.normal(size=len(X)), X).fit().contributions(), tmp_path / "large.html")
    assert path.stat().st_size < 300_000 and "of 100,000 rows" in path.read_text(encoding="utf-8")


def test_bad_arguments_are_named(written, tmp_path):
    fit = written[1]
    with pytest.raises(ValueError, match="Did you mean 'poverty'"):
        unitlik.report(fit, tmp_path / "a.html", focus="povrty")
    with pytest.raises(ValueError, match="no column 'region'"):
        unitlik.report(fit, tmp_path / "a.html", by="region")
    with pytest.raises(ValueError, match="folder that exists"):
        unitlik.report(fit, tmp_path / "missing" / "a.html")
    with pytest.raises(ValueError, match="already has its focus"):
        unitlik.report(fit.contributions(), tmp_path / "a.html", focus="urban")
    assert not list(tmp_path.iterdir())
