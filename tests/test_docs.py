"""The manual's examples run and print what it shows, and the first vignette says what is true."""

import re
import runpy
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
import statsmodels.formula.api as smf

ROOT = Path(__file__).parents[1]
run_examples = runpy.run_path(str(ROOT / "docs" / "refresh.py"))["run_examples"]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]
WITHOUT_OUTPUT = {"README.md", "architecture.md"}
NUMBER = re.compile(r"(-?\d+\.\d+(?:e[-+]\d+)?)")


def agree(shown, printed):
    """Words and whole numbers must match. A decimal may differ by 1 in its last digit, or by 1 part in 100,000."""
    first, second = NUMBER.split(shown), NUMBER.split(printed)
    if [text.split() for text in first[::2]] != [text.split() for text in second[::2]]:
        return False
    return all(
        abs(a - b) <= max(Decimal(10) ** min(a.as_tuple().exponent, b.as_tuple().exponent), abs(a) / 100_000)
        for a, b in zip(map(Decimal, first[1::2]), map(Decimal, second[1::2]), strict=True)
    )


def test_outputs_may_differ_only_by_rounding():
    assert agree("p = 0.012  (-0.000, 3)", "p = 0.013 (0.000, 3)")
    assert not any(agree("p = 0.012, 3", other) for other in ["p = 0.014, 3", "p = 0.012, 4", "q = 0.012, 3", ""])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_print_what_is_shown(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "import unitlik" in page.read_text("utf-8"), "a page's examples must stand alone"
    for example, printed, figure in run_examples(page):
        if page.name not in WITHOUT_OUTPUT and not agree(example["shown"] or "", printed):
            assert printed == example["shown"], f"if this is right, run: python docs/refresh.py docs/{page.name}"
        if example["picture"]:
            assert figure is not None
            assert (page.parent / example["picture"]).exists()


def test_every_vignette_is_run_by_some_test():
    tests = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    assert [path.name for path in ROOT.glob("vignettes/*.py") if f'run_vignette("{path.name}")' not in tests] == []


def test_the_voters(run_vignette):
    found = run_vignette("01_voters.py")
    assert found["scan"].found[0] == "gap"
    apart = smf.logit("vote ~ 0 + sees + sees:ideology + age", found["voters"]).fit(disp=0)
    assert sorted(np.exp(apart.params.filter(like="ideology")).round(1)) == [0.4, 2.7, 7.5]
    assert "No row stands out" in Path("voters.txt").read_text("utf-8")
    assert Path("voters.png").stat().st_size > 10_000
