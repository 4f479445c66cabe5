"""Run the manual's examples, and write what they print and draw back into the pages.

    python docs/refresh.py [docs/page.md ...]

An example is a ```python block. What it prints goes in a ```text block directly after it. If a picture
in _static comes next, that is the last figure the example drew. tests/test_docs.py compares the printed text.
"""

import contextlib
import io
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.figure import Figure
from PIL import Image

DOCS = Path(__file__).resolve().parent
EXAMPLE = re.compile(
    r"^```python\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<shown>.*?)^```\n)?"
    r"(?P<image>\n!\[[^\]]*\]\((?P<picture>_static/[\w-]+\.png)\)\n)?",
    re.DOTALL | re.MULTILINE,
)


def run_examples(page: Path) -> Iterator[tuple[re.Match[str], str, Figure | None]]:
    """Each example of a page in turn, with what it printed and the last figure it drew."""
    namespace = {"__name__": "__main__"}
    for example in EXAMPLE.finditer(page.read_text("utf-8")):
        # pandas would otherwise fit its tables to the terminal.
        layout = pd.option_context("display.max_columns", 20, "display.width", 100)
        with layout, contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(example["code"], page.name, "exec"), namespace)
        printed = "".join(f"{line.rstrip()}\n" for line in output.getvalue().splitlines())
        yield example, printed, plt.gcf() if plt.get_fignums() else None
        plt.close("all")


def save_small(figure: Figure, path: Path) -> None:
    """Save with a palette, which takes a third of the space."""
    buffer = io.BytesIO()
    figure.savefig(buffer, dpi=100)
    Image.open(buffer).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1).save(path, optimize=True)


def refresh(page: Path) -> None:
    blocks = []
    for example, printed, figure in run_examples(page):
        if example["picture"]:
            if figure is None:
                raise ValueError(f"{page.name}: the example before {example['picture']} draws nothing")
            save_small(figure, DOCS / example["picture"])
        output = f"\n```text\n{printed}```\n" if printed else ""
        blocks.append(f"```python\n{example['code']}```\n{output}{example['image'] or ''}")
    page.write_text(EXAMPLE.sub(lambda _: blocks.pop(0), page.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    pages = [Path(name).resolve() for name in sys.argv[1:]] or sorted(
        set(DOCS.glob("*.md")) - {DOCS / "architecture.md"}
    )
    plt.switch_backend("agg")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for page in pages:
            refresh(page)
