"""From a trial's table, as people keep it, to the patients that the likelihood reads."""

import unicodedata
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from unitlik.adapters.covariates import Formula
from unitlik.errors import suggestion
from unitlik.likelihood.source import DataRows
from unitlik.models.trials.trial import Outcome
from unitlik.numerics.arrays import Array
from unitlik.tables.cells import blanks, read_numbers, tidy
from unitlik.tables.table import Table, TableLike, copy_as_frame
from unitlik.wording import counted, label, listing

_MOST_ARMS = 20
_LARGE_CLUSTER = 5
"""Beside clusters of this size, one of a single patient may be a slip."""
_TRUTH_VALUES = {"true": 1.0, "false": 0.0}
MISSING = ("use", "drop", "raise")


def _spelling(value: Any) -> str:
    """Return text in one form, however its spaces and accents were typed, and with no final full stop."""
    return tidy(unicodedata.normalize("NFKC", str(value))).rstrip(".")


def _key(value: Any) -> str:
    """Return an arm's label in one form, whatever its case too, and whether 1 is 1.0, "1" or True."""
    try:
        return repr(float(value))
    except (TypeError, ValueError):
        return _spelling(value).casefold()


def find_arm(arms: Sequence[str], name: Any, argument: str, other: int | None = None) -> int:
    """Return the position of the arm that an argument names, which must not be the `other`."""
    keys = [_key(_TRUTH_VALUES.get(each.casefold(), each)) for each in arms]
    key = _key(_TRUTH_VALUES.get(str(name).casefold(), name))
    if key not in keys:
        raise ValueError(f"{argument}={name!r} is not an arm of the trial. {suggestion(name, arms)}")
    if keys.index(key) == other:
        raise ValueError(f"treated and control are both {arms[other]!r}. Name two different arms.")
    return keys.index(key)


def _cluster_key(value: Any) -> str:
    """Unlike an arm's, a cluster's label is no amount: "1.1" and "1.10" are two practices of one district."""
    return _spelling(label(value)).casefold()


class PatientTable:
    """The user's table. It settles which rows are patients, and keeps notes on what it did with the others."""

    def __init__(
        self,
        data: TableLike,
        cost: Hashable,
        effect: Hashable,
        arm: Hashable,
        clusters: Sequence[Hashable],
        missing: str,
        namespace: Mapping[str, Any],
    ) -> None:
        self.frame = copy_as_frame(data)
        self.whole = Table(self.frame)
        self.notes: list[str] = []
        self.arm_name = self._column_name(arm, "arm")
        self.cluster_names = [self._column_name(name, "cluster") for name in clusters]
        self.formulas: dict[str, Formula] = {}
        self.columns_of: dict[str, dict[str, Hashable]] = {}
        """For each formula, the column behind each of its variables, in whatever case and spacing it has."""
        self.names = {
            what: self._outcome_name(given, what, namespace) for what, given in [("cost", cost), ("effect", effect)]
        }
        if len({self.arm_name, *self.names.values()}) < 3:
            raise ValueError("cost, effect and arm must be three different columns.")
        for name in set(self.cluster_names) & set(self.names.values()):
            raise ValueError(f"cluster={name!r} is an outcome. Name the column that holds each patient's cluster.")
        self.values = {what: self._numbers(name) for what, name in self.names.items()}
        self.covariates = [name for name in self.frame.columns if self._is_covariate(name)]
        self.kept = np.flatnonzero(self._patients(missing))
        everyone = len(self.kept) == len(self.frame)
        self.rows = self.whole if everyone else DataRows(self.frame.index[self.kept], self.frame, self.kept)
        self.rows.responses = frozenset(self.names.values())
        self._read_arms()

    def _column_name(self, name: Any, argument: str) -> Hashable:
        if not isinstance(name, Hashable) or name is None:
            raise TypeError(f"{argument} must be the name of a column of data. Put the values in a column first.")
        found = name if name in self.frame.columns else self.whole.require(name, argument).name
        self.whole.column(found)  # refuses two columns of one name
        return found

    def _outcome_name(self, given: Any, what: str, namespace: Mapping[str, Any]) -> Hashable:
        if not isinstance(given, str) or "~" not in given or given in self.frame.columns:
            return self._column_name(given, what)
        formula = self.formulas[what] = Formula(given, namespace, what)
        if formula.outcome is None:
            raise ValueError(
                f"The {what} formula must have one plain column on its left, as in '{what} ~ age', as arms are "
                "compared on the original scale. For skewed costs, use cost_family='gamma' or 'lognormal'."
            )
        self.columns_of[what] = {
            name: self._column_name(name, what)
            for name in sorted(formula.variables)
            if name in self.frame.columns
            or name in formula.factors
            or (name not in namespace and self.whole.find(name, required=False) is not None)
        }
        return self._column_name(formula.outcome, what)

    def _is_covariate(self, name: Hashable) -> bool:
        used = [what for what, columns in self.columns_of.items() if name in columns.values()]
        if used and name in self.names.values():
            raise ValueError(
                f"The {used[0]} formula has the outcome {name!r} on its right, where only baseline covariates belong. "
                "Leave it out: the effect is always modelled given the cost."
            )
        return bool(used) and name != self.arm_name

    def _where(self, marked: Array) -> str:
        """Return some rows of the whole table in words."""
        found = np.flatnonzero(marked)
        words = [label(each) for each in self.frame.index[found[:5]]]
        rest = [f"{len(found) - 5:,} more"] * (len(found) > 5)
        return f"row{'s' * (len(found) > 1)} {listing(words + rest)}"

    def _numbers(self, name: Hashable) -> Array:
        column = self.whole.column(name)
        values, is_text = read_numbers(column, _TRUTH_VALUES)
        if (wrong := is_text | np.isinf(values)).any():
            raise ValueError(
                f"The column {name!r} must hold numbers, not the likes of {str(column[wrong].iloc[0])!r} in "
                f"{self._where(wrong)}. Write plain numbers such as 1234.5 (0 and 1 for a binary effect), and leave "
                "missing values empty."
            )
        return values

    def _patients(self, missing: str) -> Array:
        """Return which rows to fit."""
        no_cost, no_effect = (np.isnan(values) for values in self.values.values())
        neither, one, no_arm = no_cost & no_effect, no_cost ^ no_effect, blanks(self.whole.column(self.arm_name))
        kept = ~neither
        if missing == "raise" and (lacking := one | (neither & ~no_arm)).any():
            raise ValueError(
                f"A cost or an effect is missing in {self._where(lacking)}. Pass missing='use' to keep the outcome "
                "that a patient has, or missing='drop' to leave such patients out."
            )
        self._note(neither & ~no_arm, "Left out, with neither a cost nor an effect")
        if missing == "drop":
            self._note(one, "Left out, with only one of the two outcomes")
            kept &= ~one
        for name in (self.arm_name, *self.covariates, *self.cluster_names):
            lacking = kept & (no_arm if name == self.arm_name else blanks(self.whole.column(name)))
            if name in self.cluster_names and lacking.any():
                if (lacking == kept).all():
                    raise ValueError(f"The column {name!r} is empty, so it gives no clusters. Leave cluster= out.")
                # An arm in which no patient has a cluster was not treated in groups.
                arms = self.whole.column(self.arm_name).astype(object).map(_key).to_numpy()
                lacking &= pd.Series(arms).isin(arms[kept & ~lacking]).to_numpy()
            if lacking.any() and missing != "drop":
                raise ValueError(
                    f"{name!r} is missing in {self._where(lacking)}, where an outcome is recorded. "
                    "Fill it in, or pass missing='drop' to leave out every patient with a missing value."
                )
            self._note(lacking, f"Left out, with {name} missing")
            kept &= ~lacking
        self._note(kept & no_effect, "Kept, with a cost but no effect (taken to be missing at random)")
        self._note(kept & no_cost, "Kept, with an effect but no cost (taken to be missing at random)")
        if not kept.any():
            raise ValueError("The data have no patient with an arm and an outcome. Check the columns that were named.")
        return kept

    def _note(self, marked: Array, what: str) -> None:
        if marked.any():
            self.notes.append(f"{what}: {counted(int(marked.sum()), 'patient')}, in {self._where(marked)}.")

    def _merged(self, name: Hashable, key: Callable[[Any], str]) -> tuple[Array, dict[str, Any]]:
        """Return each patient's level of a column, and each level's commonest label by its key, in order."""
        codes, typed = pd.factorize(self.rows.column(name), use_na_sentinel=False)
        forms: dict[str, list[Any]] = {}
        for code in np.argsort(-np.bincount(codes), kind="stable"):
            forms.setdefault(key(typed[code]), []).append(typed[code])
        for labels in forms.values():
            note = f"In {name}, the labels {listing([repr(str(each)) for each in labels])} are read as one."
            self.notes += [note] * (len(labels) > 1 and note not in self.notes)
        keys = pd.Index(sorted(forms))
        return keys.get_indexer([key(each) for each in typed])[codes], {each: forms[each][0] for each in keys}

    def _read_arms(self) -> None:
        self.arm, forms = self._merged(self.arm_name, _key)
        if len(forms) > _MOST_ARMS:
            raise ValueError(
                f"The column {self.arm_name!r} has {len(forms):,} different values, and a trial may have at most "
                f"{_MOST_ARMS} arms. Name the column that holds each patient's arm."
            )
        self.levels = list(forms.values())
        self.arms = tuple(f"{each:.15g}" if isinstance(each, float) else str(each).strip() for each in self.levels)

    def clusters(self) -> tuple[Array, pd.Index]:
        """Return each patient's cluster and the clusters' labels. A patient who has none is one alone."""
        merged = [self._merged(name, _cluster_key) for name in self.cluster_names]
        parts = [np.array(list(forms.values()), object)[codes] for codes, forms in merged]
        values = parts[0] if len(parts) == 1 else np.array([label(each) for each in zip(*parts, strict=True)], object)
        alone = np.any([blanks(self.rows.column(name)) for name in self.cluster_names], axis=0)
        patients = self.rows.labels if self.rows.labels.is_unique else self.kept
        values[alone] = [f"patient {label(each)}" for each in patients[alone]]
        codes, labels = pd.factorize(values)
        if ungrouped := [self.arms[each] for each in np.unique(self.arm[alone])]:
            self.notes.append(f"The patients in {listing(ungrouped)} have no cluster, and are taken as independent.")
        sizes = np.bincount(codes)[codes][~alone]
        if np.median(sizes) >= _LARGE_CLUSTER and (lone := [repr(label(each)) for each in values[~alone][sizes == 1]]):
            self.notes.append(f"Check the spelling of each cluster that has only one patient: {listing(lone)}.")
        name = self.cluster_names[0] if len(parts) == 1 else label(tuple(self.cluster_names))
        return codes, pd.Index(labels.tolist(), name=name, tupleize_cols=False)

    def comparison(self, control: Any, treated: Any) -> tuple[int, int | None]:
        """Return the control arm, and the arm that is compared with it unless there is a choice."""
        sizes = listing(
            [f"{name!r} ({size:,})" for name, size in zip(self.arms, np.bincount(self.arm), strict=True)], 12
        )
        if len(self.arms) < 2:
            raise ValueError(f"The column {self.arm_name!r} has only the arm {sizes}. A comparison needs two.")
        if control is None:
            raise ValueError(f"Say which arm the other is compared with, as control=. The arms are {sizes}.")
        first = find_arm(self.arms, control, "control")
        if treated is None:
            return first, 1 - first if len(self.arms) == 2 else None
        return first, find_arm(self.arms, treated, "treated", first)

    def refuse(self, marked: Array, problem: str, way_out: str) -> None:
        """Raise an error if any patient is marked."""
        if marked.any():
            rows = np.zeros(len(self.frame), bool)
            rows[self.kept[marked]] = True
            raise ValueError(f"{problem} in {self._where(rows)}. {way_out}")

    def outcome(self, what: str, control: int) -> Outcome:
        values, shape = self.values[what][self.kept], (len(self.arms), len(self.kept))
        formula = self.formulas.get(what)
        if formula is None or not formula.factors:
            return Outcome(values, np.ones((*shape, 1)), ())
        of_arm = [name for name, column in self.columns_of[what].items() if column == self.arm_name]
        covariates = {
            name: self._covariate(column, name in formula.factors)
            for name, column in self.columns_of[what].items()
            if name not in of_arm
        }
        frame = pd.DataFrame(covariates, range(shape[1]))

        def in_arms(arm: Array) -> pd.DataFrame:
            version = frame.copy()
            for name in of_arm:
                version[name] = self._arm_column(arm, control)
            return version

        own = in_arms(self.arm)
        designs, names = formula.designs(
            own, [in_arms(np.full(shape[1], a)) if of_arm else own for a in range(shape[0])]
        )
        self.refuse(
            ~np.isfinite(designs.sum(axis=(0, 2))),
            f"The {what} formula is not finite",
            "Check its columns and functions.",
        )
        # Centred in each arm, an arm's intercept is its marginal mean, and terms in the arm alone vanish.
        varying = np.flatnonzero(np.ptp(designs, axis=1).any(axis=0))
        centred = designs[:, :, varying] - designs[:, :, varying].mean(axis=1, keepdims=True)
        return Outcome(
            values, np.concatenate([np.ones((*shape, 1)), centred], axis=2), tuple(names[k] for k in varying)
        )

    def _arm_column(self, arm: Array, control: int) -> pd.Categorical:
        numeric = self.whole.column(self.arm_name).dtype.kind in "fiub"
        levels = pd.Index(self.levels if numeric else self.arms, dtype=object)
        return pd.Categorical(levels[arm], levels[np.argsort(np.arange(len(levels)) != control, kind="stable")])

    def _covariate(self, name: Hashable, is_bare: bool) -> Any:
        """Return a covariate's values. A bare one is a term by itself, and so must plainly be numbers or labels."""
        column = self.rows.column(name)
        if isinstance(column.dtype, pd.CategoricalDtype):
            return column.cat.remove_unused_categories().array
        if column.dtype.kind in "fiub":
            return column.to_numpy(getattr(column.dtype, "numpy_dtype", None))
        values = column.to_numpy(object)
        numbers, is_text = read_numbers(column)
        if is_text.any():
            # A few words among many numbers are slips, not the levels of a factor.
            if is_bare and is_text.mean() < 0.5 and len(set(numbers[~is_text])) > 2:
                self.refuse(
                    is_text,
                    f"The covariate {name!r} is not a number",
                    f"Correct or empty those cells. If it holds labels, write C({name}) in the formula.",
                )
            return self._text_covariate(name) if pd.api.types.infer_dtype(values) == "string" else values
        if is_bare and any(isinstance(each, str) for each in values) and len(set(numbers)) > 2:
            raise ValueError(
                f"The covariate {name!r} holds numbers as text, which may be amounts or labels. "
                f"Convert it with pandas.to_numeric, or write C({name}) in the formula."
            )
        # Whole numbers stay whole, so that C(site) names its levels 1 and 2.
        return numbers.astype(int) if (numbers % 1 == 0).all() and np.abs(numbers).max() < 2**53 else numbers

    def _text_covariate(self, name: Hashable) -> Array:
        codes, forms = self._merged(name, _spelling)
        # Unlike arms, levels such as the genotypes "Aa" and "aa" may differ by case on purpose.
        alike = [
            repr(each) for each in np.array(list(forms))[pd.Index(forms).str.casefold().duplicated(False)].tolist()
        ]
        if alike:
            raise ValueError(
                f"The covariate {name!r} has the labels {listing(alike)}, which differ only in case. "
                "Correct them, or if they are meant to differ, convert the column with astype('category')."
            )
        return np.array(list(forms.values()), object)[codes]
