"""The table of a trial's arms, as numbers and as text for a paper."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from unitlik.inference.intervals import Interval
from unitlik.wording import interval_text, number

Estimate = tuple[float, Interval]


@dataclass
class ArmRow:
    """None is a cell that does not apply to this arm, or that was not asked for."""

    arm: str
    n: int
    clusters: int | None
    cost: float
    effect: float
    status: str
    versus: str | None = None
    incremental_cost: Estimate | None = None
    incremental_effect: Estimate | None = None
    icer: Estimate | None = None
    best_other: str | None = None
    net_benefit: Estimate | None = None
    confidence: float | None = None


_ESTIMATES = ("incremental_cost", "incremental_effect", "icer", "net_benefit")


def _columns(rows: Sequence[ArmRow]) -> tuple[dict[str, list[Any]], pd.Index]:
    columns = {name: [getattr(row, name) for row in rows] for name in vars(rows[0])}
    unasked = ["clusters"] * (rows[0].clusters is None)
    unasked += ["best_other", "net_benefit", "confidence"] * (rows[0].net_benefit is None)
    return {name: each for name, each in columns.items() if name not in ("arm", *unasked)}, pd.Index(
        columns["arm"], name="arm"
    )


def as_numbers(rows: Sequence[ArmRow]) -> pd.DataFrame:
    """An estimate's limits are those of its set's hull, so they are infinite for an ICER's two rays."""
    columns, index = _columns(rows)
    table: dict[str, Any] = {}
    for name, cells in columns.items():
        if name in _ESTIMATES:
            numbers = np.array([(np.nan,) * 3 if cell is None else (cell[0], *cell[1]) for cell in cells])
            table |= dict(zip((name, f"{name}_lower", f"{name}_upper"), numbers.T, strict=True))
        else:
            table[name] = [np.nan if cell is None else cell for cell in cells]
    return pd.DataFrame(table, index)


def estimate_text(estimate: float, interval: Interval) -> str:
    value = number(estimate) if np.isfinite(estimate) else "not defined"
    return value if interval.lower == interval.upper else f"{value} {interval_text(interval.pieces)}"


def as_text(rows: Sequence[ArmRow], alpha: float, k: float | None) -> pd.DataFrame:
    (columns, index), level = _columns(rows), f"({100 * (1 - alpha):g}% CI)"
    headings = {
        "n": "Patients",
        "clusters": "Clusters",
        "cost": "Mean cost",
        "effect": "Mean effect",
        "status": "Status",
        "versus": "Compared with",
        "incremental_cost": f"Incremental cost {level}",
        "incremental_effect": f"Incremental effect {level}",
        "icer": f"ICER {level}",
        "best_other": "Best other arm",
        "net_benefit": f"Net benefit against it at {k or 0:,.10g} {level}",
        "confidence": "Confidence that the arm is best",
    }
    table = {}
    for name, cells in columns.items():
        if name in _ESTIMATES:
            cells = [cell and estimate_text(*cell) for cell in cells]
        elif name in ("cost", "effect", "n", "clusters"):
            cells = [number(cell) for cell in cells]
        elif name == "confidence":
            cells = ["< 0.001" if cell < 0.001 else "> 0.999" if cell > 0.999 else f"{cell:.3f}" for cell in cells]
        table[headings[name]] = [cell or "" for cell in cells]
    return pd.DataFrame(table, index)
