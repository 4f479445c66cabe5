"""The report on MASS's birthwt, beside one saved plot for each focus. R supplies the data."""

import io
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from harness import Row, r_has, run_r, seconds
from matplotlib import pyplot as plt

import unitlik


def rows() -> Iterator[Row]:
    if not r_has("MASS"):
        return
    columns = ["low", "age", "lwt", "race", "smoke", "ptl", "ht", "ui", "ftv", "bwt"]
    numbers = run_r("cat(t(MASS::birthwt))", pd.DataFrame({"unused": [0.0]}))
    births = pd.DataFrame(np.reshape(numbers, (189, len(columns))).astype(int), columns=columns)
    results = smf.logit("low ~ age + lwt + C(race) + smoke + ht + ui", births).fit(disp=0)
    names, size = list(results.params.index), "birthwt, 189 × 8"

    def saved_plots() -> None:
        for name in names:
            unitlik.contributions(results, name).plot().figure.savefig(io.BytesIO())
            plt.close()

    plots = seconds(saved_plots)
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder) / "report.html"
        for call, focus in {"report()": None, "report(), a section for each focus": names}.items():
            cost = seconds(lambda focus=focus: unitlik.report(results, page, focus))
            yield Row(call, size, cost, "a saved plot() for each focus", plots, 2)
            yield Row(call, size, page.stat().st_size / 1e6, "1 MB", 1, 1, "MB")
