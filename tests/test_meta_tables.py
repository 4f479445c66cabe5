"""Tables as they come from spreadsheets give the clean result, or an error that names the cell."""

import io

import numpy as np
import pandas as pd
import pytest

from unitlik import meta

COUNTS = """study,treated_events,treated_total,control_events,control_total,dose,site
Müller 2001,3,1200,9,1150,1,north
O'Brien,0,25,2,25,2,south
Lee,5,60,11,58,4,north
Diaz,7,90,8,95,3,south
"""
ARMS = """study,arm,n,mean,sd,min,median,max,dose
A,control,20,10.2,2.1,,,,1
A,treated,22,12.9,2.4,,,,1
B,control,17,,,6.3,9.9,13.1,2
B,treated,25,,,5.9,9.4,14.0,
"""


def read(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


def counts(data, **options):
    return meta.two_by_two(data, effects="common", **options)


def arms(data, **options):
    return meta.summaries(data, effects="common", **options)


@pytest.mark.parametrize(
    "data",
    [
        read(COUNTS).rename(columns=lambda name: f" {name.replace('_', ' ').title()}\xa0"),
        read(COUNTS, dtype=str),
        read(COUNTS.replace("1200", "1 200").replace(",9,", ", 9 ,").replace("4,north", "4,North ")),
        read(COUNTS.replace("Lee", ",,,,,,\n , ,,,,,\nLee") + ",,,,,,\n"),
        read(COUNTS).convert_dtypes(),
        read(COUNTS).astype("category"),
        read(COUNTS).set_index("study"),
        read(COUNTS).set_axis([7, 7, 3, 3]),
        read(COUNTS).to_dict("list"),
    ],
    ids=["header", "text", "spaces", "empty rows", "nullable", "categories", "index", "repeated index", "dict"],
)
def test_messy_counts_give_the_clean_result(data):
    before = pd.DataFrame(data).copy()
    clean, fit = (counts(each, moderators="site") for each in (read(COUNTS), data))
    pd.testing.assert_series_equal(fit.params, clean.params)
    assert fit.contributions().curves.index.tolist() == ["Müller 2001", "O'Brien", "Lee", "Diaz"]
    assert fit.contributions(by="site").curves.index.tolist() == ["north", "south"]
    pd.testing.assert_frame_equal(pd.DataFrame(data), before)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (ARMS.replace("A,control", "a , CONTROL").replace("B,treated", "B,Treated "), {}),
        (ARMS.replace(",,,,1", ",NR,-, ,1"), {}),
        (ARMS.replace("control", "Placebo").replace("B,treated", "B,aspirin"), {}),
        (ARMS.replace("control", "usual care"), {"control": "Usual Care"}),
        (ARMS.replace("min,", "Minimum,").replace("sd,", "spread,"), {"sd": "spread"}),
    ],
)
def test_messy_arms_give_the_clean_result(text, options):
    expected = arms(read(ARMS), moderators="dose").params.to_numpy()
    assert arms(read(text).iloc[[1, 2, 0, 3]], moderators="dose", **options).params.to_numpy() == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("5,60", "65,60", r"row 2 \(study 'Lee'\), column 'treated_events': the cell 65 is above the total, 60"),
        ("5,60", "5.5,60", "'Lee'.*'treated_events'.*whole number"),
        ("5,60", "-5,60", "'Lee'.*'treated_events'.*whole number"),
        ("5,60", "5*,60", r"'Lee'.*'treated_events': the cell '5\*' is not a number"),
        ("5,60", "5²,60", "'Lee'.*is not a number"),
        ("1200", '"1,200"', "'Müller 2001'.*decimals or thousands"),
        ("11,58", ",", "'Lee'.*'control_events'.*is missing"),
        ("Lee", "DIAZ", "row 3.*repeats an earlier study"),
        ("Lee", "", "row 2, column 'study': the cell is empty"),
        ("Diaz", "Total", "looks like a total"),
        ("Diaz", "Subtotal (95% CI)", "looks like a total"),
        ("Diaz", "Total events", "looks like a total"),
        ("control_total", "control_n", "no column 'control_total'.*control_total="),
        ("dose", "Treated Events", "have the same name"),
        ("4,north", "four,north", "'Lee'.*'dose': the cell 'four' is not a number"),
        ("4,north", ",north", "'Lee'.*'dose'.*is missing"),
    ],
)
def test_bad_counts_are_named(old, new, message):
    with pytest.raises(ValueError, match=message):
        counts(read(COUNTS.replace(old, new)), moderators="dose")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("9.9", "19.9", r"row 2 \(study 'B'\), column 'median': the cell 19.9 is outside the range.*'max', 13.1"),
        ("B,treated,25,,,5.9,9.4,14.0,\n", "", "study 'B'.*no treated arm"),
        ("B,control", "B,contrl", "study 'B'.*no 'control' arm"),
        ("B,control,17", "A,drug,5,1,1,,,,1\nB,control,17", "study 'A'.*one arm too many"),
        ("control", "sham", "Say which is the control arm"),
        ("2.4", "-1", "'sd'.*cannot be negative"),
        ("17,,", "17,9.8,4.4", "'sd'.*more than the range allows"),
        ("12.9,2.4", ",", "study 'A'.*has no summary"),
        ("17,,", "17,6.4,", "'mean'.*too near an end"),
        ("14.0,", "14.0,3", "'dose'.*differs from the study's other arm"),
    ],
)
def test_bad_arms_are_named(old, new, message):
    with pytest.raises(ValueError, match=message):
        arms(read(ARMS.replace(old, new)), moderators="dose")


def test_bad_arguments_name_the_way_out():
    with pytest.raises(TypeError, match="effects"):
        meta.two_by_two(read(COUNTS))
    with pytest.raises(ValueError, match="Did you mean 'random'"):
        meta.two_by_two(read(COUNTS), effects="randon")
    with pytest.raises(ValueError, match="more studies than coefficients"):
        meta.two_by_two(read(COUNTS)[:1], effects="random")
    with pytest.raises(ValueError, match="Only the odds ratio"):
        counts(read(COUNTS), measure="risk_ratio", conditional=True)
    with pytest.raises(ValueError, match="Did you mean 'dose'"):
        counts(read(COUNTS), moderators="dos")
    with pytest.raises(ValueError, match="not estimable"):
        counts(read(COUNTS), moderators="dose + I(2 * dose)").contributions("dose")
    with pytest.raises(ValueError, match="sep="):
        counts(read(COUNTS.replace(",", ";")))
    with pytest.raises(ValueError, match="must be above 0 for this family"):
        arms(read(ARMS.replace("6.3", "0")), family="lognormal")
    with pytest.raises(ValueError, match="or a distribution such as"):
        arms(read(ARMS), family=len)


def test_results_do_not_follow_later_changes_to_the_table():
    data = pd.DataFrame({"estimate": [0.1, 0.5], "variance": [0.04, 0.04], "site": ["a", "b"]})
    fit = meta.estimates(data, effects="common", variance="variance")
    data.loc[:, ["estimate", "site"]] = [9.0, "c"]
    c = fit.contributions(by="site")
    assert c.conf_int() == pytest.approx(0.3 + 1.959964 * np.sqrt(0.02) * np.array([-1, 1]))
    assert c.curves.index.tolist() == ["a", "b"]


def test_a_study_may_be_called_total_something():
    assert "TOTAL 2015" in counts(read(COUNTS.replace("Diaz", "TOTAL 2015"))).contributions().units.index
