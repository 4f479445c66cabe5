import numpy as np
import pandas as pd
import pytest

import unitlik  # noqa: F401 - gives statsmodels results their method


@pytest.fixture
def data():
    """60 simulated rows, with a response of each kind."""
    rng = np.random.default_rng(7)
    x, z = rng.normal(size=(2, 60))
    columns = {
        "x": x,
        "z": z,
        "w": rng.integers(1, 4, 60),
        "site": rng.choice(list("ABCDEF"), 60),
        "y": 1 + x + 0.4 * z + rng.normal(size=60),
        "event": (rng.random(60) < 1 / (1 + np.exp(-x))) * 1,
        "visits": rng.poisson(np.exp(1 + 0.3 * x)),
        "cost": rng.gamma(5, np.exp(1 + 0.2 * x) / 5),
    }
    return pd.DataFrame(columns)
