"""From a table of estimates to the lines of a forest plot: their order, their text and the range in view."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from unitlik.display.forest import Forest
from unitlik.display.style import shortened
from unitlik.numerics.arrays import Array, quiet
from unitlik.wording import label

MOST_LINES = 2000
_LONGEST_LABEL = 48
_ENDS = ["estimate", "lower", "upper"]


def level_text(alpha: float) -> str:
    return f"{100 * (1 - alpha):g}%"


@quiet
def unit_lines(table: pd.DataFrame, is_ratio: bool) -> pd.DataFrame:
    """Return a line for each row of estimates, with the `precision` that its interval implies."""
    if len(table) > MOST_LINES:
        raise ValueError(f"A forest plot holds up to {MOST_LINES:,} lines, not {len(table):,}. Draw a part at a time.")
    ends = table[["lower", "upper"]].to_numpy(float)
    width = np.diff(np.log(ends) if is_ratio else ends)[:, 0]
    precision = np.nan_to_num(width**-2.0, posinf=0)
    labels = [shortened(label(each), _LONGEST_LABEL) for each in table.index]
    return table.reset_index(drop=True).assign(kind="unit", label=labels, precision=precision)


def in_order(lines: pd.DataFrame, key: Any, descending: bool = False) -> pd.DataFrame:
    """Sort by one value for each line, with missing values last."""
    order = pd.Series(key).reset_index(drop=True).sort_values(ascending=not descending, kind="stable").index
    return lines.iloc[order]


def under_headings(lines: pd.DataFrame, headings: Sequence[str], subtotals: Mapping[int, Any]) -> pd.DataFrame:
    """Gather the lines by their `subgroup`, a position in `headings`, each above its subtotal if it has one."""
    rows: list[Any] = []
    for code, members in lines.groupby("subgroup"):
        rows.append({"kind": "heading", "label": shortened(headings[code], _LONGEST_LABEL)})
        rows += [
            *members.assign(label="  " + members["label"]).to_dict("records"),
            *filter(None, [subtotals.get(code)]),
        ]
    return pd.DataFrame(rows)


@quiet
def estimate_texts(lines: pd.DataFrame, is_ratio: bool) -> list[str]:
    """Write "0.41 (0.13 to 1.26)", with the decimals that most lines need, or more where one needs more."""
    values = lines[_ENDS].to_numpy(float)
    sizes = np.where(np.isfinite(values) & (values != 0), np.abs(values), np.nan)
    width = values[:, 2] - values[:, 1]
    width = np.where(np.isfinite(width) & (width > 0), width, np.fmax.reduce(sizes, axis=1))
    needed = np.nan_to_num(np.ceil(0.7 - np.log10(width)), nan=0)
    usual = np.ceil(np.median(needed[~np.isnan(width)])) + 1 if (~np.isnan(width)).any() else 0
    # Ratios have two decimals by convention, which is too few for rates that are all small.
    least = 2 if is_ratio and (sizes[:, 0] >= 0.1).any() else np.minimum(usual, needed + 2)
    decimals = np.maximum(needed, least).clip(0).astype(int)
    texts = []
    for line, places in zip(lines.to_dict("records"), decimals, strict=True):
        pieces = line["pieces"] if isinstance(line.get("pieces"), list) else [(line["lower"], line["upper"])]
        spans = [
            " to ".join(_rounded(end, places, is_ratio) for end in each) for each in pieces if not np.isnan(each).any()
        ]
        if line["kind"] == "prediction":
            texts.append(f"({spans[0]})")
        elif line["kind"] == "heading" or np.isnan(line["estimate"]):
            texts.append("not estimable" * (line["kind"] != "heading"))
        else:
            texts.append(_rounded(line["estimate"], places, is_ratio) + f" ({', '.join(spans)})" * bool(spans))
    return texts


def _rounded(value: float, decimals: int, is_ratio: bool) -> str:
    if np.isinf(value) or (is_ratio and value == 0):
        text = f"{value + 0.0:g}".replace("inf", "∞")
    elif abs(value) >= 1e9 or (decimals > 7 and abs(value) < 1e-4):
        text = f"{value:.2e}"
    elif is_ratio and value < 10.0**-decimals:
        text = np.format_float_positional(value, 1, fractional=False) if value >= 1e-6 else f"{value:.1g}"
    else:
        text = f"{value:,.{0 if is_ratio and value >= 100 and decimals == 2 else decimals}f}"
    return text.replace("-", "−")


@quiet
def _limits(lines: pd.DataFrame, is_ratio: bool, null: float) -> tuple[float, float]:
    """Return a range with every estimate and pooled interval, and the null unless it is far from them all."""

    def positions(values: Any) -> Array:
        found = np.ravel(np.log(np.asarray(values, float)) if is_ratio else np.asarray(values, float))
        return found[np.isfinite(found)]

    marks = positions(lines[_ENDS])
    if not len(marks):
        marks = np.array([-1.0, 1.0])
    # One very wide interval must not squeeze all the others, but every interval has a part in view.
    quartiles = np.percentile(marks, [25, 75])
    fences = quartiles + 2.5 * np.ptp(quartiles) * np.array([-1, 1])
    at_limit = np.isinf(lines["estimate"]) | (is_ratio & (lines["estimate"] == 0))
    always = [
        lines.filter(["estimate", "fitted"]),
        lines.loc[at_limit | lines["kind"].isin(["total", "prediction"]), _ENDS],
    ]
    marks = np.concatenate([np.clip(marks, *fences), *map(positions, always)])
    zero = positions([null])
    marks = np.r_[marks, zero[np.abs(zero - np.median(marks)) < 10 * np.ptp(marks)]]
    limits = np.array([marks.min(), marks.max()]) + 0.05 * (np.ptp(marks) or abs(marks[0]) or 1) * np.array([-1, 1])
    low, high = np.exp(limits.clip(-300, 300)) if is_ratio else limits
    return float(low), float(high)


def forest_of(
    lines: pd.DataFrame,
    *,
    title: str,
    x_label: str,
    alpha: float,
    is_ratio: bool,
    null: float,
    counts: Sequence[str] = (),
    after: Mapping[str, Sequence[str]] = {},
    notes: Sequence[str] = (),
) -> Forest:
    """Return the picture of finished lines. `counts` names their columns of text, and `after` is further text."""
    lines = lines.reset_index(drop=True)
    lines["named"] = lines["named"].eq(True) if "named" in lines else False
    right = {f"Estimate ({level_text(alpha)} CI)": estimate_texts(lines, is_ratio), **after}
    if "weight" in lines and lines["weight"].notna().any():
        right["Weight"] = [_percent(share) for share in lines["weight"]]
    left = {name: list(lines[name].fillna("")) for name in counts}
    return Forest(lines, title, left, right, x_label, _limits(lines, is_ratio, null), is_ratio, null, notes)


def _percent(share: float) -> str:
    return "" if np.isnan(share) else "<0.1%" if 1e-9 < share < 0.0005 else f"{share:.1%}"


def pvalue_cell(pvalue: float) -> str:
    return "" if np.isnan(pvalue) else "<0.001" if pvalue < 0.001 else f"{pvalue:.{3 if pvalue < 0.1 else 2}f}"
