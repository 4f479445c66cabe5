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
        ("control_total", "enrolled", "no column 'control_total'.*control_total="),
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


TRIALS = pd.DataFrame(
    [[12, 50, 20, 52], [30, 1200, 45, 1180], [4, 90, 17, 88], [7, 60, 9, 60], [2, 40, 5, 40]],
    columns=["treated_events", "treated_total", "control_events", "control_total"],
)


def with_totals(rows, layout, total=pd.DataFrame.sum):
    """Lay out rows by position. A list of positions stands for their total."""
    laid = [total(rows.iloc[each]) if isinstance(each, list) else rows.iloc[each] for each in layout]
    return pd.DataFrame(laid).reset_index(drop=True)


def pooled_arms(rows):
    return pd.Series({"n": rows.n.sum(), "mean": round(np.average(rows["mean"], weights=rows.n), 1), "sd": 2.2})


def pooled_estimates(rows):
    weights = rows.se**-2
    return pd.Series({"estimate": np.average(rows.estimate, weights=weights), "se": weights.sum() ** -0.5}).round(3)


ENTRIES = [
    (meta.two_by_two, TRIALS, pd.DataFrame.sum),
    (meta.proportions, TRIALS.iloc[:, :2].set_axis(["events", "total"], axis=1), pd.DataFrame.sum),
    (
        meta.summaries,
        pd.DataFrame({"n": [20, 31, 25, 44, 18], "mean": [9.1, 11.4, 10.2, 8.8, 12], "sd": 2}),
        pooled_arms,
    ),
    (
        meta.estimates,
        pd.DataFrame({"estimate": [0.1, 0.9, 0.4, -0.3, 1.4], "se": [0.2, 0.3, 0.15, 0.25, 0.3]}),
        pooled_estimates,
    ),
]
ALL_FIVE = [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("entry", "rows", "total"), ENTRIES)
@pytest.mark.parametrize(
    "layout",
    [
        [*ALL_FIVE, ALL_FIVE],
        [ALL_FIVE, *ALL_FIVE],
        [0, 1, ALL_FIVE, 2, 3, 4],
        [0, 2, [0, 2]],
        [0, 1, 2, [0, 1, 2], 3, 4],
        [0, 1, 2, [0, 1, 2], 3, 4, [3, 4], ALL_FIVE],
        [[0, 1], 0, 1, [2, 3, 4], 2, 3, 4],
    ],
)
def test_a_total_is_known_by_its_numbers(entry, rows, total, layout):
    typed = with_totals(rows, layout, total)
    with pytest.raises(ValueError, match="are the total of"):
        entry(typed, effects="common")
    assert entry(typed, effects="common", check_totals=False).source.likelihood.n_terms == len(layout)
    assert entry(rows, effects="common").source.likelihood.n_terms == 5


def test_a_total_of_two_arms_and_a_random_effects_total():
    arms = pd.DataFrame({"study": list("AABBCCΣΣ"), "arm": [0, 1] * 4, "n": [20, 22, 17, 25, 29, 33, 66, 80], "sd": 2})
    with pytest.raises(ValueError, match=r"'Σ'.* total of all"):
        meta.summaries(arms.assign(mean=[10, 12, 9, 11, 11, 14, 10.2, 12.5]), effects="common")
    # Equal errors of 0.2 give a mean of 0.5, whose DerSimonian-Laird error is the sample's: 0.4 / √3.
    with pytest.raises(ValueError, match="total of all"):
        meta.estimates({"estimate": [0.1, 0.5, 0.9, 0.5], "se": [0.2, 0.2, 0.2, 0.231]}, effects="random")


@pytest.mark.parametrize("label", ["Subtotal (95% CI)", "RE Model", "overall"])
def test_labels_are_checked_under_any_name(label):
    labelled = TRIALS.assign(Trial=[*"ABCD", label])
    for typed in (labelled, labelled.set_index("Trial")):
        with pytest.raises(ValueError, match="looks like a total"):
            counts(typed)
    with pytest.raises(ValueError, match="'B' and its whole row repeat"):
        counts(labelled.iloc[[0, 1, 2, 3, 1]].reset_index(drop=True))


def test_accidents_are_not_totals():
    assert len(meta.proportions({"events": [1, 0, 1], "total": [10, 10, 20]}, effects="common").studies()) == 3
    assert len(counts(TRIALS.assign(therapy=["drug", "combined", "drug", "talk", "combined"])).studies()) == 5
