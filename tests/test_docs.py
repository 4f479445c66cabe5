"""Every example in the README and the manual runs, and the first vignette says what is true."""

import re
from pathlib import Path

import pytest
import statsmodels.formula.api as smf

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if EXAMPLE.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in EXAMPLE.findall(page.read_text("utf-8")):
        exec(compile(example, page.name, "exec"), namespace)
    assert "unitlik" in namespace, "a page's examples must stand alone"


def test_every_vignette_is_run_by_some_test():
    tests = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/test_*.py"))
    assert [path.name for path in ROOT.glob("vignettes/*.py") if f'run_vignette("{path.name}")' not in tests] == []


def test_the_states(run_vignette):
    found = run_vignette("01_states.py")
    refit = smf.ols("murder ~ poverty + urban", found["crime"].drop("District of Columbia")).fit()
    assert found["without"].conf_int() == pytest.approx(tuple(refit.conf_int().loc["poverty"]))
    assert found["without"].estimate / found["c"].estimate == pytest.approx(0.75, abs=0.02)
    assert "In most conflict: District of Columbia" in Path("states.txt").read_text("utf-8")
    assert Path("states.png").stat().st_size > 10_000
