"""Timing helpers. Each topic module has `rows()`, which checks its answers and then yields `Row`s."""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pandas as pd


class Row(NamedTuple):
    """One measurement and its yardstick, from the same run. The target is met if their ratio is at most it."""

    call: str
    size: str
    cost: float
    baseline: str
    baseline_cost: float
    target: float | None = None
    unit: str = "s"


def seconds(call: Callable[[], object], budget: float = 1.0) -> float:
    """Return the best time of as many calls as fit in the budget: at least 1, at most 30."""
    times: list[float] = []
    while not times or (sum(times) < budget and len(times) < 30):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def r_has(package: str) -> bool:
    if shutil.which("Rscript") is None:
        return False
    return subprocess.run(["Rscript", "-e", f"library({package})"], capture_output=True).returncode == 0


def run_r(code: str, data: pd.DataFrame) -> list[float]:
    """Run R code that sees the table as `d` and may call `seconds(function() ...)`; return the numbers it cats."""
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder) / "data.bin"
        data.to_numpy(float).T.tofile(table)
        names = ", ".join(f'"{name}"' for name in data.columns)
        prelude = f"""
        options(digits = 12)
        d <- as.data.frame(matrix(readBin("{table.as_posix()}", "double", {data.size}), {len(data)}))
        names(d) <- c({names})
        seconds <- function(call) {{
          times <- c()
          while (sum(times) < 1 && length(times) < 30) {{
            start <- Sys.time(); call(); times <- c(times, as.numeric(Sys.time() - start, units = "secs"))
          }}
          min(times)
        }}
        """
        script = Path(folder) / "script.R"
        script.write_text(prelude + code)
        done = subprocess.run(["Rscript", str(script)], capture_output=True, text=True, check=True)
    return [float(word) for word in done.stdout.split()]
