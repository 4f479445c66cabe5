"""How many of the 83 standard analyses in R's metadat 1.2 run directly, and agree with metafor.

Run it as a script: `python benchmarks/metadat.py [data set ...]`. It needs R with metadat and metafor.

Each analysis is the one on the data set's help page: its rows, measure, and kind of model. It counts if the fit, its
interval and its table come from the data set's own columns, with nothing computed first, and if

- where metafor can fit the same model by maximum likelihood, every parameter is within 0.02 standard errors of its;
- elsewhere, where metafor takes the estimates for normal and we do not, our estimate is inside its 95% interval.
"""

import io
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import unitlik
from unitlik import meta

ALL_ANALYSES = 83
SAME = 0.02


class Analysis(NamedTuple):
    entry: Callable[..., meta.MetaFit]
    columns: dict[str, Any]
    """Our keywords that name columns."""
    options: dict[str, Any]
    metafor: str
    is_same_model: bool
    rows: str = "TRUE"
    """The R expression that chooses the rows."""


def method(effects: str) -> str:
    return f"data = d, method = '{'ML' if effects == 'random' else 'EE'}'"


def tables(measure: str, effects: str, cells: str = "ai n1i ci n2i", rows: str = "TRUE", totals: bool = True):
    """metafor has no exact model for risk ratios or differences. Its odds ratio here is our conditional=False."""
    second, names = ("total", "ai n1i ci n2i") if totals else ("nonevents", "ai bi ci di")
    keywords = [f"{arm}_{each}" for arm in ("treated", "control") for each in ("events", second)]
    theirs = ", ".join(map("{} = {}".format, names.split(), cells.split()))
    call = "rma.glmm(model = 'UM.FS', coding = 1, " if measure == "OR" else "rma("
    options = {"measure": measure, "effects": effects} | ({"conditional": False} if measure == "OR" else {})
    code = f"{call}measure = '{measure}', {theirs}, {method(effects)})"
    return Analysis(
        meta.two_by_two, dict(zip(keywords, cells.split(), strict=True)), options, code, measure == "OR", rows
    )


def proportions():
    code = f"rma.glmm(measure = 'PLO', xi = xi, ni = ni, nAGQ = 25, {method('random')})"
    return Analysis(meta.proportions, {"events": "xi", "total": "ni"}, {"effects": "random"}, code, True)


def means(measure: str, effects: str = "random", cells: str = "n1i m1i sd1i n2i m2i sd2i"):
    names = cells.split()
    columns = {key: (names[place], names[place + 3]) for place, key in enumerate(("n", "mean", "sd"))}
    theirs = ", ".join(map("{} = {}".format, ["n1i", "m1i", "sd1i", "n2i", "m2i", "sd2i"], names))
    entry = meta.standardised_differences if measure == "SMD" else meta.summaries
    options = {"effects": effects} | ({"scale": "log"} if measure == "ROM" else {})
    return Analysis(entry, columns, options, f"rma(measure = '{measure}', {theirs}, {method(effects)})", False)


def estimates(estimate: str = "yi", rows: str = "TRUE", **spread: str):
    spread = spread or {"variance": "vi"}
    code = f"rma({estimate}, {spread.get('variance') or spread['se'] + '^2'}, {method('random')})"
    return Analysis(meta.estimates, {"estimate": estimate, **spread}, {"effects": "random"}, code, True, rows)


def correlations(r: str = "ri", n: str = "ni", rows: str = "TRUE"):
    code = f"rma(measure = 'ZCOR', ri = {r}, ni = {n}, {method('random')})"
    return Analysis(meta.correlations, {"correlation": r, "n": n}, {"effects": "random"}, code, False, rows)


def rates():
    columns = {"treated_events": "x1i", "treated_time": "t1i", "control_events": "x2i", "control_time": "t2i"}
    code = f"rma.glmm(measure = 'IRR', x1i = x1i, t1i = t1i, x2i = x2i, t2i = t2i, model = 'CM.EL', {method('random')})"
    return Analysis(meta.rates, columns, {"effects": "random"}, code, True)


def clustered(single: Analysis, cluster: str, within: str = "random", moderator: str | None = None):
    """metafor's multilevel model takes the normal estimates that its single-level model made."""
    effects = single.metafor.replace("rma.glmm(model = 'UM.FS', coding = 1, ", "rma(").replace("'ML'", "'EE'")
    random = f"~ 1 | {cluster}" + " / row" * (within == "random")
    model = f"mods = ~ {moderator or 1}, random = {random}, sparse = TRUE, {method('random')}"
    code = f"{{e <- {effects}; rma.mv(c(e$yi), e$vi, {model})}}"
    options = {key: value for key, value in single.options.items() if key != "conditional"} | {"within": within}
    columns = single.columns | {"cluster": cluster} | ({"moderators": moderator} if moderator else {})
    return Analysis(single.entry, columns, options, code, single.entry is meta.estimates, single.rows)


BCG = tables("RR", "random", "tpos tneg cpos cneg", totals=False)
BESSON = means("SMD", cells="exp_n exp_mean exp_se*sqrt(exp_n) con_n con_mean con_se*sqrt(con_n)")
BESSON = BESSON._replace(columns={key: (f"exp_{key}", f"con_{key}") for key in ("n", "mean", "se")})
ANALYSES = {
    "anand1999": tables("OR", "common", rows="intensity == 'high' & asp.t == 0 & asp.c == 0"),
    "axfors2021": tables(
        "OR", "random", "hcq_arm_event hcq_arm_total control_arm_event control_arm_total", "hcq_cq == 'hcq'"
    ),
    "bcg": BCG,
    "bourassa1996": tables("OR", "random", "lh.le lh.re rh.le rh.re", "sex == 'combined'", totals=False),
    "cannon2006": tables("OR", "common", "ep1t nt ep1c nc"),
    "colditz1994": BCG,
    "collins1985a": tables("OR", "common", "b.xti nti b.xci nci"),
    "collins1985b": tables("OR", "common", "pre.xti pre.nti pre.xci pre.nci"),
    "damico2009": tables("OR", "common", "xt nt xc nc"),
    "dorn2007": tables("RR", "random", "x.a n.a x.p n.p"),
    "egger2001": tables("OR", "common"),
    "frank2008": tables("OR", "random", "bc.ins.del bc.ins.ins ct.ins.del ct.ins.ins", totals=False),
    "graves2010": tables("RR", "common"),
    "hahn2001": tables("OR", "common"),
    "hartmannboyce2018": tables("RR", "common", "x.nrt n.nrt x.ctrl n.ctrl"),
    "hine1989": tables("RD", "random"),
    "landenberger2005": tables("OR", "random", "n.cbt.non n.cbt.rec n.ctrl.non n.ctrl.rec", totals=False),
    "laopaiboon2015": tables("RR", "common"),
    "lau1992": tables("OR", "common"),
    "lee2004": tables("RR", "random"),
    "li2007": tables("OR", "common", rows="-14"),
    "linde2005": tables("RR", "random", rows="-c(5, 6, 26)"),
    "nielweise2007": tables("OR", "random"),
    "vanhowe1999": tables("OR", "random", "non.pos non.neg cir.pos cir.neg", totals=False),
    "viechtbauer2021": tables("OR", "random", "xTi nTi xCi nCi"),
    "yusuf1985": tables("OR", "common", rows="table == '6'"),
    "debruin2009": proportions(),
    "hannum2020": proportions(),
    "pritz1997": proportions(),
    "curtis1998": means("ROM"),
    "michael2013": means("MD", cells="Brain_n Brain_m Brain_s No_brain_n No_brain_m No_brain_s"),
    "normand1999": means("MD"),
    "bangertdrowns2004": estimates(),
    "baskerville2012": estimates("smd", se="se"),
    "hackshaw1998": Analysis(
        meta.estimates,
        {"estimate": "or", "lower": "or.lb", "upper": "or.ub"},
        {"effects": "random", "ratio": True},
        f"rma(log(or), sei = log(or.ub / or.lb) / (2 * qnorm(0.975)), {method('random')})",
        True,
    ),
    "lehmann2018": estimates(rows="Gender == 'Males'"),
    "pignon2000": Analysis(
        meta.estimates,
        {"o_minus_e": "OmE", "variance": "V"},
        {"effects": "common"},
        f"rma(OmE / V, 1 / V, {method('common')})",
        True,
    ),
    "raudenbush1985": estimates(),
    "riley2003": estimates(rows="outcome == 'DFS'", se="sei"),
    "aloe2013": Analysis(
        meta.correlations,
        {"t": "tval", "n": "n", "predictors": "preds"},
        {"effects": "random"},
        f"rma(measure = 'ZPCOR', ti = tval, ni = n, mi = preds, {method('random')})",
        False,
    ),
    "cohen1981": correlations(),
    "crede2010": correlations(rows="criterion == 'grade'"),
    "mcdaniel1994": correlations(),
    "molloy2014": correlations(),
    "gibson2002": means("SMD", "common"),
    "hart1999": rates(),
    "nielweise2008": rates(),
    "assink2016": clustered(estimates(), "study"),
    "bakdash2021": clustered(estimates("es.z", variance="vi.z"), "SampleID"),
    "begg1989": clustered(estimates(), "study", "common", "trt"),
    "besson2016": clustered(BESSON, "study_ID"),
    "bornmann2007": clustered(tables("OR", "random", "waward wtotal maward mtotal"), "study"),
    "knapp2017": clustered(estimates(), "study"),
    "konstantopoulos2011": clustered(estimates(), "district"),
    "nakagawa2007": clustered(correlations("Correlation", "SampleSize"), "StudyID", "common"),
    "white2020": clustered(correlations("r", "n"), "study_id"),
}


def from_metafor(name: str, analysis: Analysis) -> tuple[pd.DataFrame, np.ndarray, float]:
    """Return the analysis's complete rows and its columns, metafor's parameters, and the first's standard error."""
    names = dict.fromkeys(each for value in analysis.columns.values() for each in np.ravel(value).tolist())
    code = f"""
    suppressMessages(library(metafor)); options(digits = 12, warn = -1)
    d <- as.data.frame(dat.{name}); d <- na.omit(d[with(d, {analysis.rows}), c({", ".join(map(repr, names))})])
    write.csv(d, stdout(), row.names = FALSE); d$row <- seq_len(nrow(d))
    f <- {analysis.metafor}
    cat(f$se[1], f$beta, if (f$method == "ML") sqrt(if (inherits(f, "rma.mv")) f$sigma2 else f$tau2))
    """
    done = subprocess.run(["Rscript", "-"], input=code, capture_output=True, text=True, check=True)
    table, _, last = done.stdout.rpartition("\n")
    error, *parameters = map(float, last.split())
    return pd.read_csv(io.StringIO(table)), np.array(parameters), error


def compare(name: str, analysis: Analysis) -> bool:
    data, theirs, error = from_metafor(name, analysis)
    start = time.process_time()
    try:
        fit = analysis.entry(data, **analysis.columns, **analysis.options)
        fit.contributions().conf_int(), fit.table()
    except (ValueError, unitlik.SearchError) as failure:
        print(f"| {name} | {len(data)} | {failure} | | | | | no |", flush=True)
        return False
    gaps = np.abs(fit.params.to_numpy() - theirs) / error
    gap = gaps.max() if analysis.is_same_model else gaps[0]
    agrees = gap < (SAME if analysis.is_same_model else 1.96)
    cells = [name, len(data), "same" if analysis.is_same_model else "exact", f"{fit.params.iloc[0]:.4f}"]
    cells += [f"{theirs[0]:.4f}", f"{gap:.4f}", f"{time.process_time() - start:.1f}", "yes" if agrees else "no"]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return bool(agrees)


def main(wanted: list[str]) -> None:
    warnings.simplefilter("ignore")
    print("| Data | Rows | Model | Ours | metafor | Gap, in standard errors | Seconds | Counts |")
    print("|---|--:|---|--:|--:|--:|--:|---|")
    count = sum(compare(name, ANALYSES[name]) for name in wanted or ANALYSES)
    print(f"\n{count} of {len(wanted) or ALL_ANALYSES} analyses run directly and agree with metafor.")


if __name__ == "__main__":
    main(sys.argv[1:])
