"""The test of whether small studies find other effects than large ones, as they do when results go unpublished.

Egger's test regresses estimates on their standard errors. But the standard error of an odds ratio, a proportion or a
standardised difference depends on the estimate, which alone tilts the line. So the regression is on a study's size
(Peters et al. 2006; Pustejovsky and Rodgers 2019), by its own likelihood and with random effects.
"""

from collections.abc import Hashable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from unitlik.likelihood.base import Parameter
from unitlik.likelihood.source import Source
from unitlik.meta.columns import Columns
from unitlik.meta.study_table import StudyTable
from unitlik.models.studies.multilevel import Multilevel
from unitlik.models.studies.pooled import MetaAnalysis
from unitlik.numerics.arrays import Array
from unitlik.results.build import build
from unitlik.results.contributions import Contributions
from unitlik.wording import counted, pvalue_text

_SLOPE = "small-study slope"
_FEW_STUDIES = 10


class SmallStudyTest(NamedTuple):
    """The result of :meth:`MetaFit.small_study_test`."""

    slope: float
    """How much higher ``effect`` is in the smallest study than in the largest."""
    statistic: float
    pvalue: float
    regressor: str
    """What the effects were regressed on: "size" or, in Egger's test, "standard error"."""
    n_studies: int

    def __str__(self) -> str:
        text = f"Small-study test, on {self.regressor}: {pvalue_text(self.pvalue)}."
        return text + f" With {self.n_studies} studies it has little power." * (self.n_studies < _FEW_STUDIES)


def read_sizes(study_table: StudyTable, size: Hashable | None) -> pd.DataFrame:
    """Return the sizes of the studies, or of their arms, that a table of ready estimates has in full."""
    columns = Columns(copy(study_table), {"n": size})
    if size is not None:
        return pd.DataFrame({"n": columns.table.positive(columns.require("n"))})
    for keys in (["treated_n", "control_n"], ["n"]):
        with suppress(ValueError):
            return pd.DataFrame({key: columns.table.positive(columns.require(key)) for key in keys})
    return pd.DataFrame()


def smallness(counts: pd.DataFrame) -> Array | None:
    """Return what each study's standard error would be in proportion to if only its arms' sizes mattered."""
    sizes = counts[[name for name in counts if name.rpartition("_")[2] in ("total", "time", "n")]]
    return np.sqrt((1 / sizes.to_numpy(float)).sum(axis=1)) if sizes.shape[1] else None


def small_study_test(source: Source, pooled: MetaAnalysis | Multilevel, scale: Array | None) -> SmallStudyTest:
    """Add `scale`, or else the standard error, to the moderators of a random-effects fit, and test its slope."""
    studies, informative = pooled.studies, ~pooled.studies.uninformative
    regressor, scale = ("standard error", studies.guess[1]) if scale is None else ("size", scale)
    design = np.c_[pooled.design, (scale - scale.min()) / (np.ptp(scale) or 1)]
    rank, count = np.linalg.matrix_rank(design[informative]), min(pooled.n_terms, int(informative.sum()))
    if count <= rank or studies.all_one_sided:
        raise ValueError(
            f"The small-study test needs {counted(max(rank, 2) + 1, 'study')} or more with a finite estimate."
        )
    if rank == np.linalg.matrix_rank(pooled.design[informative]):
        raise ValueError(f"The studies do not differ in {regressor}, apart from any moderators, so there is no test.")
    if not pooled.structure.dispersions:
        assert isinstance(pooled, MetaAnalysis)
        pooled = replace(pooled, parameters=(*pooled.parameters, Parameter("tau", lower=0.0)))
    model = pooled.with_design(design, tuple(map(Parameter, [*pooled.names[: pooled.width], _SLOPE])))
    slope = build(replace(source, likelihood=model, own_reference=None), _SLOPE, method="profile")
    assert isinstance(slope, Contributions)
    return SmallStudyTest(slope.estimate, *slope.test(0), regressor, count)
