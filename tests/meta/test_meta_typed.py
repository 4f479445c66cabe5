"""Tables as reviewers keep them: arms side by side, several numbers in a cell, and headings in their own words."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unitlik import meta
from unitlik.tables.compound import split_cell
from unitlik.tables.headings import read_heading


def read(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


def common(entry, text, header=0, **options):
    return entry(read(text, header=header), effects="common", **options)


ROWS = "A,12,50,20,52\nB,30,1200,45,1180\nC,4,90,17,88\n"
FRACTIONS = "A,12/50,20/52\nB,30 / 1200,45 of 1180\nC,4/90 (4.4%),17/88\n"
COUNTS = "study,treated_events,treated_total,control_events,control_total\n" + ROWS


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("Study or Subgroup,Events,Total,Events,Total\n" + ROWS, {}),
        ("Name,Events 1,Total 1,Events 2,Total 2\n" + ROWS, {}),
        ("Study,Experimental cases,Experimental N,Control cases,Control N\n" + ROWS, {}),
        ("Study,Aspirin events,Aspirin total,Placebo events,Placebo total\n" + ROWS, {}),
        ("study,event.e,n.e,event.c,n.c\n" + ROWS, {}),
        (",Experimental,,Control,\nStudy,Events,Total,Events,Total\n" + ROWS, {"header": [0, 1]}),
        ("Study,Treatment n/N,Control n/N\n" + FRACTIONS, {}),
        ("Study,Aspirin (n/N),Placebo (n/N)\n" + FRACTIONS, {}),
        ("Study,Intervention,Placebo\n" + FRACTIONS.replace("30 / 1200", '"30/1,200"'), {}),
        ("study,treated_events,control_events\n" + FRACTIONS, {}),
        ("Study,Stent,Surgery\n" + FRACTIONS, {"treated_events": "Stent", "control_events": "Surgery"}),
        (
            "study,treated events,treated non-events,control events,control non-events\n"
            "A,12,38,20,32\nB,30,1170,45,1135\nC,4,86,17,71",
            {},
        ),
    ],
)
def test_counts_in_any_layout(text, options):
    pd.testing.assert_frame_equal(
        common(meta.two_by_two, text, **options).table(), common(meta.two_by_two, COUNTS).table()
    )


LONG = """study,arm,n,mean,sd,q1,median,q3
A,treated,25,12.9,2.5,,,
A,control,16,10.2,2,,,
B,treated,21,,,8,11,13.5
B,control,17,,,-1,9.5,12
"""
WIDE = "A,25,12.9,2.5,,16,10.2,2,\nB,21,,,11 (8-13.5),17,,,9.5 [−1 to 12]\n"


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (
            "Study,"
            + ",".join(f"{a} {b}" for a in ("Treated", "Control") for b in ("N", "Mean", "SD", "Median (IQR)"))
            + "\n"
            + WIDE,
            {},
        ),
        ("Study or Subgroup" + ",Total,Mean,SD,Median (IQR)" * 2 + "\n" + WIDE, {}),
        (
            "study,a,b,c,median (IQR) drug,d,e,f,median (IQR) sham\n" + WIDE,
            {
                "n": ("a", "d"),
                "mean": ("b", "e"),
                "sd": ("c", "f"),
                "median": ("median (IQR) drug", "median (IQR) sham"),
            },
        ),
        (
            "Study,Arm,N,Mean,Median (IQR)\nA,treated,25,12.9 ± 2.5,\nA,control,16,10.2+/-2,NR\n"
            "B,treated,21,,11 (8–13.5)\nB,control,17,,9.5 (-1; 12)",
            {},
        ),
        (
            "Study,Arm,N,Mean (SEM),Median\nA,treated,25,12.9 (0.5),\nA,control,16,10.2 ± 0.5,\n"
            "B,treated,21,,11 (IQR 8-13.5)\nB,control,17,,9.5 (IQR: -1-12)",
            {},
        ),
        (
            "Study,Arm,Sample size,Mean,Std Dev,Median,IQR\nA,treated,25,12.9,2.5,,\nA,control,16,10.2,2,,\n"
            "B,treated,21,,,11,8 to 13.5\nB,control,17,,,9.5,-1 to 12",
            {},
        ),
    ],
)
def test_summaries_in_any_layout(text, options):
    found, expected = common(meta.summaries, text, **options), common(meta.summaries, LONG)
    assert found.llf == pytest.approx(expected.llf) and found.params["effect"] == pytest.approx(
        expected.params["effect"]
    )
    pd.testing.assert_frame_equal(found.arms, expected.arms)


def test_arms_side_by_side_keep_their_other_columns():
    data = read(
        "Study or Subgroup"
        + ",Total,Mean,SD" * 2
        + ",site\nA,25,12.9,2.5,16,10.2,2,x\nB,21,11,3,17,9,3,y\nC,30,8,3,31,9,3,x"
    )
    fit = meta.summaries(data, effects="common")
    assert fit.contributions(by="site").units["n"].to_dict() == {"x": 4, "y": 2}
    assert fit.table().loc["B"].iloc[:6].tolist() == [21, 11, 3, 17, 9, 3]
    assert "first arm is taken to be treated" in str(fit.summary())


@pytest.mark.parametrize(
    ("heading", "cell", "numbers"),
    [
        ("Mean (SD)", "-10.2 (2.1)", {"mean": -10.2, "sd": 2.1}),
        ("Mean (SD)", "10,2 ± 2,1", {"mean": 10.2, "sd": 2.1}),
        ("Mean ± SD (range)", "10 ± 2 (3-18)", {"mean": 10, "sd": 2, "min": 3, "max": 18}),
        ("Median (min-max)", "-5 (-8--3)", {"median": -5, "min": -8, "max": -3}),
        ("Median [Q1, Q3]", "5 [3,8]", {"median": 5, "q1": 3, "q3": 8}),
        ("HR (95% CI)", "0.82 (0.61 to 1.10)", {"estimate": 0.82, "lower": 0.61, "upper": 1.1}),
        ("n (%)", "12 (24)", {"events": 12, "percent": 24}),
        ("Median", "5 (3-8)", None),
        ("Mean", "10.2 (2.1)", None),
        ("Mean (SD)", "3-8", None),
        ("Mean (SD)", "10,2", None),
        ("Mean (SD)", "1,200 (300)", None),
        ("Mean (SD)", "10 (24%)", None),
        ("Mean (SD)", "10.2 (2.1)²", None),
        ("Median (IQR)", "5 (3)", None),
        ("Median (IQR)", "5,5 (3)", None),
        ("Median (IQR)", "5 ± 3", None),
        ("Events/Total", "12/5/2020", None),
    ],
)
def test_cells_are_split_only_as_their_heading_says(heading, cell, numbers):
    assert split_cell(cell, read_heading(heading).quantities) == numbers


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(-9999, 9999), min_size=3, max_size=3),
    st.sampled_from(["{} ({}-{})", "{}({} - {})", "{} [{}, {}]", "{} ({} to {})", "{} ({}–{})", "{} ({}; {})"]),
)
def test_any_three_numbers_come_back(hundredths, form):
    numbers = [each / 100 for each in hundredths]
    assert list(split_cell(form.format(*numbers), ("median", "q1", "q3")).values()) == numbers


@pytest.mark.parametrize(
    ("entry", "text", "message"),
    [
        (meta.summaries, "study,n,median\nA,20,5 (3-8)", r"'A'.*does not say what they are.*Median \(IQR\)"),
        (meta.summaries, "study,n,median (IQR)\nA,20,5 (3)", "does not hold the median, q1 and q3"),
        (meta.summaries, "study,n,mean (sd),Average\nA,20,5 (3),6", "both seem to hold the mean"),
        (
            meta.summaries,
            "study,n1,mean1,sd1,n2,mean2,sd2\nA,20,5,3,20,6,3",
            r"n=\('treated', 'control'\).*'n1' or 'n2'",
        ),
        (meta.two_by_two, "study,events,total,events,total\n" + ROWS, "treated_events=.*does not make that sure"),
        (meta.two_by_two, "Study,Treated,Control\nA,12/50,20\nB,3/40,5/41", "'Control': the cell '20'"),
        (meta.two_by_two, "Study,Treated,Control\nA,62/50,20/52", "above the total"),
        (meta.two_by_two, "Table 2. Deaths\n" + COUNTS, "title.*header=1"),
        (meta.two_by_two, "Table 2. Deaths,,,,\n,,,,\n" + COUNTS, "title.*header=2"),
        (meta.estimates, "Effect of the dose,,\nstudy,estimate,se\nA,1,1", "title.*header=1"),
        (meta.two_by_two, ",Experimental,,Control,\nStudy,Events,Total,Events,Total\n" + ROWS, r"header=\[0, 1\]"),
    ],
)
def test_what_is_ambiguous_is_named(entry, text, message):
    with pytest.raises(ValueError, match=message):
        common(entry, text)


@pytest.mark.parametrize("heading", ["SD (days)", "Standard devation", "sd_change", "IQR width", "95% CI"])
def test_a_column_that_looks_meant_for_us_is_not_passed_over(heading):
    text = f"study,n,min,mean,max,{heading}\nA,20,1,5,9,2"
    with pytest.warns(UserWarning, match="was not used") as caught:
        fit = common(meta.summaries, text)
    assert heading in str(caught[0].message) and caught[0].filename == __file__ and "not used" in str(fit.summary())


@pytest.mark.filterwarnings("error")
def test_other_columns_pass_quietly():
    text = "study,n,q1,median,q3,mean_age,Median age,Year\nA,20,3,5,9,61,60,1999\nB,25,2,4,7,55,54,2003"
    assert common(meta.summaries, text, moderators="mean_age").arms["used"].tolist() == ["q1, median, q3"] * 2


def by_dose(doses, formula="dose"):
    data = {"estimate": [0.1, 0.5, 0.4, 1.3], "se": [0.2] * 4, "dose": doses}
    return meta.estimates(data, effects="common", moderators=formula)


def test_a_moderator_with_a_unit_is_a_number():
    fit = by_dose(["10 mg", "20mg", "20 MG", 40])
    assert fit.params["dose"] == pytest.approx(np.polyfit([10, 20, 20, 40], [0.1, 0.5, 0.4, 1.3], 1)[0])
    assert "read as a number, in mg" in str(fit.summary())
    assert len(by_dose(["10 mg", "1 g", "1 g", "none"], "C(dose)").params) == 3
    assert len(by_dose(["1st line", "2nd line", "2nd line", "3rd line"]).params) == 3


@pytest.mark.parametrize("odd", ["1 g", "5-10 mg", "<5 mg", "placebo"])
def test_a_moderator_that_is_neither_is_refused(odd):
    with pytest.raises(ValueError, match=rf"'{odd}'.*C\(dose\)"):
        by_dose(["10 mg", "20 mg", odd, "40 mg"])
