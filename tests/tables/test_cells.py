"""Every entry point reads a typed cell in the same way."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from trial_data import simulated_trial

import unitlik
from unitlik.tables.cells import read_numbers


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(-(10**9), 10**9), st.sampled_from([",", " ", "\xa0", "'"]))
def test_thousands_separators_are_read_where_the_decimal_mark_is_plain(whole, separator):
    values, is_text = read_numbers(pd.Series([f" {whole:,}.25".replace(",", separator)]))
    assert values[0] == float(f"{whole}.25") and not is_text[0]


def test_words_are_numbers_only_where_the_caller_says_so():
    column = pd.Series(["N/A", True, "1,200", "5²", " ", None, "−3"], dtype=object)
    assert_array_equal(read_numbers(column)[1], [1, 1, 1, 1, 0, 0, 0])
    values, is_text = read_numbers(column, {"n/a": np.nan, "true": 1.0})
    assert_array_equal(is_text, [0, 0, 1, 1, 0, 0, 0])
    assert_array_equal(values[~is_text], [np.nan, 1, np.nan, np.nan, -3])


def test_a_trial_finds_its_columns_in_any_case_and_prefers_the_exact_name():
    trial = simulated_trial()
    expected = unitlik.cost_effectiveness(trial, control="usual").llf
    for typed in (trial.rename(columns=lambda name: f"{name.upper()} "), trial.assign(Cost=1.0)):
        assert unitlik.cost_effectiveness(typed, control="usual").llf == pytest.approx(expected)
    costs = trial["cost"].astype(object).mask(trial.index == 4, "n/a")
    with pytest.raises(ValueError, match="'n/a' in row 4"):
        unitlik.cost_effectiveness(trial.assign(cost=costs), control="usual")
