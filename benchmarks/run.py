"""Run the benchmarks, or those of the topics named, and print one Markdown table of ratios for each."""

import importlib
import os
import platform
import sys
import warnings
from importlib.metadata import version

import matplotlib as mpl
from harness import Row

TOPICS = {
    "regression": "OLS and GLM",
    "wide": "Hundreds of dummies",
    "tables": "The table of coefficients",
    "models": "Other models and response-scale foci",
    "grouped": "Mixed and conditional models",
    "glmm": "Random effects for binary and count outcomes",
    "survival": "Survival",
    "own_likelihood": "Your own likelihood",
    "trials": "Cost-effectiveness, joint fits and surfaces",
    "priors": "Integrated and modified likelihoods",
    "meta_analysis": "Meta-analysis",
    "firth": "Firth's penalty and multiple imputation",
    "checks": "Checks",
    "cliffs": "Small fits and simulations",
    "scan": "The scan",
    "reports": "The report",
}


def amount(value: float, unit: str) -> str:
    return f"{value * 1000:.3g} ms" if unit == "s" and value < 0.9995 else f"{value:.3g} {unit}"


def line(row: Row) -> str:
    ratio = row.cost / row.baseline_cost
    verdict = "" if row.target is None else f"{row.target:.3g}" + ("" if ratio <= row.target else " **missed**")
    cells = [
        row.call,
        row.size,
        amount(row.cost, row.unit),
        row.baseline,
        f"{ratio:,.0f}" if ratio > 100 else f"{ratio:.2g}" if ratio < 10 else f"{ratio:.0f}",
        verdict,
    ]
    return f"| {' | '.join(cells)} |"


def main(topics: list[str]) -> None:
    mpl.use("Agg")
    warnings.simplefilter("ignore")
    libraries = ", ".join(f"{name} {version(name)}" for name in ("statsmodels", "numpy", "scipy", "pandas"))
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}, {libraries}")
    for topic in topics or TOPICS:
        print(f"\n## {TOPICS[topic]}\n\n| Call | Size | Cost | Beside | Ratio | Target |\n|---|---|--:|---|--:|--:|")
        for row in importlib.import_module(topic).rows():
            print(line(row), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
