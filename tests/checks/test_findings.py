"""The sentences of a summary."""

import pandas as pd
import pytest

import unitlik


def notes(errors):
    studies = pd.DataFrame(
        {"study": ["Ames", "Bath", "Cork", "Derry"], "estimate": [0.1, 0.9, 0.4, -0.3], "se": errors}
    )
    return [
        " ".join(unitlik.meta.estimates(each, effects="common").contributions().summary().notes)
        for each in (studies, studies[::-1])
    ]


@pytest.mark.parametrize(
    ("errors", "forwards", "backwards"),
    [
        ([2, 1, 2, 2], "Most informative: Bath, with 57%", "Most informative: Bath, with 57%"),
        (
            [2, 1, 1, 2],
            "Most informative: Bath and Cork, each with 40%",
            "Most informative: Cork and Bath, each with 40%",
        ),
        ([1, 1, 1, 1], "Every study is equally informative, with 25%", "Every study is equally informative, with 25%"),
    ],
)
def test_units_that_tie_for_information_are_all_named(errors, forwards, backwards):
    first, second = notes(errors)
    assert forwards in first and backwards in second
