"""What a typed heading says that its column holds: "Placebo, mean (SD)" is the control arm's mean and sd."""

import re
import unicodedata
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple

from unitlik.tables.cells import tidy

ARMS = ("treated", "control")
_RATIOS = {
    "odds_ratio": "or, odds ratio, aor, adjusted or",
    "risk_ratio": "rr, risk ratio, relative risk",
    "hazard_ratio": "hr, hazard ratio, ahr, adjusted hr",
    "rate_ratio": "irr, rate ratio, incidence rate ratio",
    "ratio": "ratio",
}
_QUANTITIES = {
    "n": "n, total, sample size, samplesize, size, participants, patients, subjects",
    "events": "events, event, cases",
    "nonevents": "nonevents, non events, non event, non cases, noncases",
    "time": "time, person time, person years, patient years, person months, person days, patient days, py, pyears",
    "mean": "mean, means, average, avg",
    "sd": "sd, s d, sds, std, stdev, stddev, stdv, st dev, std dev, stand dev, standard dev, std deviation, "
    "standard deviation",
    "se": "se, s e, sem, s e m, stderr, std err, std error, standard error",
    "variance": "variance, var",
    "min": "min, minimum, lowest",
    "q1": "q 1, p 25, q 25, 25 th, 25 th percentile, lq, lower quartile, first quartile, 1 st quartile, quartile 1",
    "median": "median, med, mdn, p 50, q 2",
    "q3": "q 3, p 75, q 75, 75 th, 75 th percentile, uq, upper quartile, third quartile, 3 rd quartile, quartile 3",
    "max": "max, maximum, highest",
    "iqr": "iqr, interquartile range, inter quartile range, quartiles",
    "range": "range",
    "ci": "ci, confidence interval, confidence limits, conf int, cl",
    "lower": "lower, low, lb, ll, lcl, lci, ci start, conf low",
    "upper": "upper, high, ub, ul, ucl, uci, ci end, conf high",
    "estimate": "estimate, effect, effect size, effect estimate, md, mean difference, std mean difference, smd",
    "o_minus_e": "o e, o minus e",
    "correlation": "correlation, r, corr, cor, pearson r, pearson s r, correlation coefficient",
    "d": "d, cohen s d, cohens d, cohen d",
    "g": "g, hedges g, hedges s g",
    "percent": "percent",
}
_OTHER_WORDS = {
    "treated": "treated, treatment, experimental, intervention, active, exposed, exp, trt, treat, t, e",
    "control": "control, controls, placebo, comparator, comparison, unexposed, usual care, ctrl, ctl, con, c",
    "first": "1",
    "second": "2",
    "log": "log, ln",
    "": "of, the, in, no, number, group, arm, limit, bound, value, and, to",
}
_MEANINGS = {
    tuple(phrase.split()): meaning
    for meaning, phrases in (_RATIOS | _QUANTITIES | _OTHER_WORDS).items()
    for phrase in phrases.split(", ")
}
_LONG_NAMES = {"".join(words): name for words, name in _MEANINGS.items() if name in _QUANTITIES}
_ENDS = {"iqr": ("q1", "q3"), "range": ("min", "max"), "ci": ("lower", "upper")}
_LEVEL = re.compile(r"(?<![\d.])(80|90|95|97\.5|99)(?!\d)\s*%?")


class Heading(NamedTuple):
    quantities: tuple[str, ...]
    """In the order in which a cell lists them."""
    arm: str = ""
    """"treated" or "control"; or "first" or "second" for an arm that is only numbered."""
    unknown: tuple[str, ...] = ()
    """The words that were not understood. With any, the column may be about something else, as "Mean age" is."""
    ratio: str = ""
    """The kind of ratio that an estimate is, such as "hazard_ratio"."""
    is_log: bool = False
    level: float | None = None
    """That of a confidence interval."""

    @property
    def misspelt(self) -> str | None:
        """The quantity that a heading of unknown words is nearly the name of."""
        word = "".join(self.unknown)
        close = [] if self.quantities or len(word) < 4 else get_close_matches(word, _LONG_NAMES, 1, 0.8)
        return _LONG_NAMES[close[0]] if close else None


def read_heading(name: Any) -> Heading:
    return _read(tidy(unicodedata.normalize("NFKC", str(name))))


@lru_cache(maxsize=1024)
def _read(text: str) -> Heading:
    text = re.sub(r"(?<![^\W_])n ?/ ?N(?![^\W_])", "events/total", text, flags=re.IGNORECASE)
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold()
    text = re.sub(r"^(log|ln)(?=[orh]r\b)", r"\1 ", re.sub(r"\bn ?\( ?% ?\)", "events (%)", text))
    level = _LEVEL.search(text)
    meanings, unknown = _look_up(re.findall(r"[^\W\d_]+|\d+", _LEVEL.sub(" ", text).replace("%", " percent ")))
    arms = [*dict.fromkeys(each for each in meanings if each in (*ARMS, "first", "second"))]
    named = ["estimate" if each in _RATIOS else each for each in meanings if each in _RATIOS or each in _QUANTITIES]
    quantities, is_clear = _as_listed([*dict.fromkeys(named)], bool(re.search(r"[(\[/±,;+–-]", text)))
    if not is_clear or len(arms) > 1:
        unknown.append(text)
    ratio = next((each for each in meanings if each in _RATIOS), "")
    if "log" in meanings and not ratio:
        unknown.append("log")
    return Heading(
        quantities, "".join(arms[:1]), tuple(unknown), ratio, "log" in meanings, level and float(level[1]) / 100
    )


def _look_up(words: list[str]) -> tuple[list[str], list[str]]:
    """Return the meanings of the longest phrases that have one, and the other words."""
    meanings, unknown = [], []
    while words:
        length = next((length for length in (3, 2, 1) if tuple(words[:length]) in _MEANINGS), 0)
        if length:
            meanings.append(_MEANINGS[tuple(words[:length])])
        else:
            unknown.append(words[0])
        words = words[length or 1 :]
    return meanings, unknown


def _as_listed(named: list[str], is_punctuated: bool) -> tuple[tuple[str, ...], bool]:
    """Tell a list, as in "mean (SE)", from words that qualify each other, as in "SE of the mean" or "lower CI"."""
    sides = [side for side, end in enumerate(_ENDS["ci"]) if end in named]
    if len(sides) == 1:
        return (next((_ENDS[each] for each in named if each in _ENDS), _ENDS["ci"])[sides[0]],), True
    if len(named) == 2:
        if named[0] == "n" and named[1] in ("events", "time"):
            return (named[1],), True
        for qualified in ("se", "variance", "events", "time"):
            if qualified in named and (not is_punctuated or named[0] == qualified != "events"):
                return (qualified,), True
    listed = tuple(dict.fromkeys(end for each in named for end in _ENDS.get(each, (each,))))
    return listed, is_punctuated or len(named) < 2 or named[-1] in _ENDS
