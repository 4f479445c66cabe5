"""The CPU seconds of every public call on simulated trials of 50, 500 and 5,000 patients.

Run `python benchmarks/trials_calls.py [kinds of trial] [sizes]`.
"""

import sys
import time

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from trials import K, trial

import unitlik
from unitlik import icer, incremental_cost, incremental_effect, nmb


def fit(data, **options):
    return unitlik.cost_effectiveness(data, control="usual", **options)


def pooled(data):
    rng, lost = np.random.default_rng(0), data.index % 5 == 0
    return unitlik.imputed(
        [fit(data.assign(cost=data["cost"].mask(lost, rng.permutation(data["cost"])))) for _ in range(20)]
    )


KINDS = {
    "normal": fit,
    "gamma": lambda data: fit(data, cost="cost ~ age", effect="effect ~ age", cost_family="gamma"),
    "two-part": lambda data: fit(data.assign(cost=data["cost"] * (data.index % 5 > 0)), cost_family="gamma"),
    "binary": lambda data: fit(data, effect="ok", cost_family="gamma"),
    "clusters": lambda data: fit(data, cluster=["arm", "site"]),
    "arms": lambda data: fit(data.assign(arm=data["arm"].mask(data.index % 3 == 0, "third"))),
    "imputed": pooled,
}
OF_FIT = {
    "summary": lambda f: f.summary(),
    "table": lambda f: f.table(K),
    "net_benefit": lambda f: f.net_benefit(),
    "acceptability": lambda f: f.acceptability(),
    "plot_net_benefit": lambda f: f.plot_net_benefit(K),
    "plot_acceptability": lambda f: f.plot_acceptability(K),
    "plot_plane": lambda f: f.plot_plane(K),
}
OF_PAIR = {
    "plot_plane(highlight)": lambda f: f.plot_plane(K, highlight=True),
    "surface.path": lambda f: f.contributions((incremental_effect(), incremental_cost())).path,
    "ICER summary": lambda f: f.contributions(icer()).summary(),
    "heterogeneity": lambda f: f.contributions(nmb(K), by=f.source.rows.column("site") % 2).heterogeneity(rng=0),
}
OF_RESULT = {
    "conf_int": lambda c: c.conf_int(),
    "units": lambda c: c.units,
    "verdict": lambda c: c.verdict,
    "c.summary": lambda c: c.summary(),
    "c.plot": lambda c: c.plot(),
    "drop": lambda c: c.drop(c.units.index[0]).conf_int(),
    "leave_one_out(10)": lambda c: c.leave_one_out(list(c.units.index[:10]), progress=False),
    "fragility": lambda c: c.fragility(progress=False),
    "most_influential(3)": lambda c: c.most_influential(3, progress=False),
    "scan": lambda c: c.scan(),
    "calibrate(19)": lambda c: c.calibrate(19, rng=0, progress=False),
    "bootstrap(19)": lambda c: c.bootstrap(c.units.index[0], 19, rng=0, progress=False),
}


def timed(call, argument):
    """Return the time, or NaN where the call is refused for this kind of fit."""
    start = time.process_time()
    try:
        call(argument)
    except ValueError as error:
        print(f"refused: {error}"[:150], file=sys.stderr)
        return np.nan
    plt.close("all")
    return time.process_time() - start


def column(kind, size):
    """The calls on one result share its curves, in this order, as a user's would."""
    data = trial(size, seed=7)
    times, whole = {"fit": timed(KINDS[kind], data)}, KINDS[kind](data)
    times |= {name: timed(call, whole) for name, call in OF_FIT.items()}
    times |= {name: timed(call, whole.compare("new")) for name, call in OF_PAIR.items()}
    result = whole.compare("new").contributions(nmb(K))
    return times | {name: timed(call, result) for name, call in OF_RESULT.items()}


if __name__ == "__main__":
    kinds = [word for word in sys.argv[1:] if word in KINDS] or KINDS
    sizes = [int(word) for word in sys.argv[1:] if word.isdigit()] or (50, 500, 5000)
    fit(trial(200)).plot_plane()
    print(pd.DataFrame({(kind, size): column(kind, size) for kind in kinds for size in sizes}).round(2).to_string())
