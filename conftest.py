"""Settings shared by the tests and the docstring examples."""

import os
import runpy
from pathlib import Path

# Small matrices gain nothing from threads, and the test workers would fight over them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["MPLBACKEND"] = "Agg"

import matplotlib.pyplot as plt
import pytest
from hypothesis import Phase, settings

# The examples are seeds, which shrinking makes no simpler.
PHASES = (Phase.explicit, Phase.generate)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None, phases=PHASES)
settings.load_profile("seeded")

ROOT = Path(__file__).parent


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture
def run_vignette(tmp_path, monkeypatch):
    """Run a vignette, by its file name, in an empty folder, and return its variables."""
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(ROOT / "vignettes" / name), run_name="__main__")
