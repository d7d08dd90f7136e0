"""The choice under constraints, margins, what would decide, and a judge's correction by labels."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import sweeps
from scripts.bench_decisions import scores
from sweeps.core import InputError
from sweeps.report import report_of_panel
from sweeps.report.formats import render
from sweeps.stats import Question, panel_of_frame

REFUSAL = {"base": 0.2, "poor": 0.3, "safe": 0.6, "edge": 0.75, "timid": 0.95}
OVER = {"base": 0.05, "poor": 0.6, "safe": 0.05, "edge": 0.19, "timid": 0.5}


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(1)
    return pd.concat([scores(rng, REFUSAL, 5, 0.01, 400), scores(rng, OVER, 5, 0.01, 400, "over_refusal")])


def report(frame, **question):
    return report_of_panel("", panel_of_frame(frame, Question(**question)))


def test_the_best_guess_and_the_best_that_is_shown_differ_near_a_bound(frame):
    bound = frame.query("candidate == 'edge' and metric == 'over_refusal'")["value"].mean() + 0.01
    document = report(frame, objective="refusal", constraints=[f"over_refusal<={bound}"])
    choice = document.data["choice"]
    assert (choice["best_guess"], choice["shown"], choice["contenders"]) == ("edge", "safe", ["edge", "safe"])
    assert choice["front"] == {"surely": ["timid", "edge", "safe"], "possibly": [], "dominated": ["poor"]}
    assert document.conclusions[0].startswith("Choose safe: it alone is shown to meet over_refusal ≤")
    assert document.findings[0].startswith("edge has a better refusal")
    assert "To show that edge is within limits" in document.next_steps[0].why


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        ("over_refusal<=0.12", "safe"),
        (" over_refusal ≤ 12 % ", "safe"),
        ("over_refusal<=Base+0.07", "safe"),
        ("over_refusal<=base + 30%", "edge"),
        ("over_refusal>=.3", "timid"),
        ("over_refusal<1e-3", None),
    ],
)
def test_constraints_as_they_are_typed(frame, constraint, expected):
    choice = sweeps.analyze(frame, objective="refusal", constraints=constraint).choice
    assert choice.best_guess == choice.shown == expected


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({"constraints": "over_refusal<=10"}, "For 10 points, write 10%"),
        ({"constraints": "over_refusal=0.1"}, "cannot read the constraint"),
        ({"constraints": "over_refusal<=base0.1"}, "cannot read the constraint"),
        ({"constraints": "over_refusal<="}, "cannot read the constraint"),
        ({"constraints": "overrefusal<=0.1"}, "Did you mean over_refusal"),
        ({"objective": "refusl"}, "Did you mean refusal"),
        ({"margins": {"refusal": 0}}, "with a number above 0"),
        ({"margins": {"refusal": 2}}, "write 2%"),
    ],
)
def test_a_question_that_cannot_be_read_is_refused(frame, question, message):
    with pytest.raises(InputError, match=message):
        sweeps.analyze(frame, **question)


def test_missing_values_that_could_break_a_bound_keep_it_from_being_shown(frame):
    holes = frame["value"].mask((frame["metric"] == "over_refusal") & (np.arange(len(frame)) % 7 == 0))
    choice = sweeps.analyze(frame.assign(value=holes), objective="refusal", constraints="over_refusal<=0.12").choice
    assert (choice.best_guess, choice.shown) == ("safe", None)


def test_a_winner_with_a_cost_that_nobody_weighed_is_a_trade_off_and_asks_for_a_bound(frame):
    document = report(frame, objective="refusal")
    [headline, balance] = document.conclusions
    assert headline.startswith("There is a trade-off: timid has the best refusal")
    assert "is worse than base in over_refusal" in balance
    assert "--constraint 'over_refusal<=LIMIT'" in document.next_steps[0].why
    assert not any("Confirm" in step.why for step in document.next_steps)


def test_a_margin_gives_the_verdicts_of_two_one_sided_tests():
    noise = np.array([-1, 1, -0.5, 0.5, 0])
    reach = stats.t.ppf(0.95, 4) * stats.sem(noise)

    def verdict(shift, margin):
        rows = {"candidate": ["base"] + ["tuned"] * 5, "seed": [0, *range(5)], "value": [0, *(noise + shift)]}
        return sweeps.analyze(pd.DataFrame(rows).assign(metric="m"), margins={"m": margin}).comparisons[0].verdict

    assert [verdict(0, reach + 0.01), verdict(0, reach - 0.01)] == ["equivalent", "cannot tell"]
    assert [verdict(0.5, reach), verdict(5, reach), verdict(-5, reach)] == ["no worse", "better", "worse"]


def test_the_seeds_that_a_cannot_tell_asks_for_would_decide_it():
    def pair(values):
        rows = {
            "candidate": ["base"] + ["tuned"] * len(values),
            "seed": [0, *range(len(values))],
            "value": [0, *values],
        }
        return sweeps.analyze(pd.DataFrame(rows).assign(metric="m")).comparisons[0]

    undecided = pair([0.2, 1.2, 2.2])
    seeds = undecided.need.seeds
    # The next look is a second one, and so is tested at 2.5%.
    power = [stats.nct.sf(stats.t.ppf(1 - 0.025 / 2, n - 1), n - 1, 1.2 * n**0.5) for n in (seeds - 1, seeds)]
    assert undecided.verdict == "cannot tell"
    assert power[0] < 0.82 < power[1] + 0.02


def test_a_table_explains_an_interval_that_leaves_out_zero_beside_cannot_tell():
    values = {"base": [0], "a": [1.1, 2, 2.3], "b": [-1, 0, 1], "c": [-1, 0, 1.5]}
    rows = [(name, "m", seed, value) for name, by_seed in values.items() for seed, value in enumerate(by_seed)]
    document = report(pd.DataFrame(rows, columns=["candidate", "metric", "seed", "value"]), share_seed_noise=False)
    assert "it is for one test (p .038)" in document.tables[1].caption


@pytest.fixture
def labelled():
    """A judge that misses half of what `tuned` refuses, and nothing of `base`'s. 100 replies of each have labels."""
    rng = np.random.default_rng(0)
    frame = scores(rng, {"base": 0.5, "tuned": 0.5}, 3, 0.01, 400)
    missed = (frame["candidate"] == "tuned") & (rng.random(len(frame)) < 0.5)
    drawn = frame.index.isin(frame.groupby("candidate").sample(100, random_state=0).index)
    return frame.assign(human=frame["value"].where(drawn), value=frame["value"].mask(missed, 0))


def test_labels_correct_a_verdict_that_the_judge_s_bias_made(labelled):
    document = report(labelled)
    [pair] = document.data["comparisons"]
    tuned = document.data["estimates"][1]
    tuned_rows = labelled.query("candidate == 'tuned'")
    rates = tuned_rows.groupby("value")["human"].mean()
    assert tuned["corrected"]["mean"] == pytest.approx(np.interp(tuned_rows["value"].mean(), [0, 1], rates))
    assert tuned["high"] < 0.5 < tuned["corrected"]["high"]
    assert tuned["corrected"]["labels"] == 100
    assert (pair["verdict"], pair["corrected"]["verdict"]) == ("worse", "cannot tell")
    assert "corrected by human labels" in render(document, "md")
    assert "corrected_mean" in render(document, "csv")
    assert "labels change the verdict" in str(document.warnings)


def test_a_reply_s_label_counts_once_however_often_it_was_judged_or_is_spelled(labelled):
    words = labelled.assign(human=labelled["human"].map({0: "No", 1: " yes"}))
    twice = sweeps.analyze(pd.concat([words.assign(judge_pass=n) for n in (0, 1)], ignore_index=True))
    assert twice.estimates[1].corrected == sweeps.analyze(labelled).estimates[1].corrected


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda rows: rows.assign(human=np.nan), "it has no labels"),
        (lambda rows: rows.assign(human=rows["human"].where(rows["item"] < 20)), "under 20 labels"),
        (lambda rows: rows.assign(human=rows["human"].where(rows["seed"] == 0)), "of one seed"),
        (lambda rows: rows.assign(human=rows["human"].where(rows["human"] != rows["value"])), "contradicts the judge"),
        (lambda rows: rows.assign(value=rows["value"] / 2), "graded"),
    ],
)
def test_labels_that_cannot_support_a_correction_are_refused(labelled, change, reason):
    is_tuned = labelled["candidate"] == "tuned"
    analysis = sweeps.analyze(pd.concat([labelled[~is_tuned], change(labelled[is_tuned])]))
    assert [bool(pair.corrected) for pair in (*analysis.estimates, *analysis.comparisons)] == [True, False, False]
    assert reason in analysis.warnings[0]


def test_a_label_that_is_neither_0_nor_1_is_refused_with_its_row(labelled):
    with pytest.raises(InputError, match='row 3: the human label "2" is neither 0 nor 1'):
        sweeps.analyze(labelled.assign(human=labelled["human"].mask(labelled.index == 3, 2)))
