"""`sweeps analyze` on FastChat's judgments."""

import pandas as pd
import pytest

from sweeps.importers.collecting import collect
from tests.sweeps.importers.analyzing import means, report

RATINGS = {"base": [8, 6, 4, 10, 7, 7], "tuned": [9, -1, 5, 9, 8, 9]}
JUDGMENTS = [
    {
        "question_id": 81 + place // 2,
        "model": model,
        "judge": ["gpt-4", ("single-math-v1" if place < 2 else "single-v1") + "-multi-turn" * (place % 2)],
        "score": score,
        "turn": place % 2 + 1,
    }
    for model, scores in RATINGS.items()
    for place, score in enumerate(scores)
]
NAMED = "candidate=model,item=question_id,value=score"


@pytest.mark.parametrize("flags", [(), ("--columns", NAMED), ("--columns", f"{NAMED},judge=", "--range", "score=1:10")])
def test_the_mean_is_over_both_turns_and_without_unread_verdicts(write, flags):
    analysis = report(write("gpt-4_single.jsonl", JUDGMENTS), *flags)
    assert len(analysis["estimates"]) == 2
    assert means(analysis) == pytest.approx({("base", "score"): 7, ("tuned", "score"): 8})


def test_a_higher_rating_is_better_under_any_name(write):
    file = write("a.jsonl", [row | {"category": "writing", "tstamp": 1} for row in JUDGMENTS])
    assert collect([str(file)]).better == {"score": "higher"}
    assert collect([str(file)], ["metric=category"]).better == {"writing": "higher"}
    assert collect([str(file)], ["value=tstamp"]).better == {}


def test_judgments_may_be_saved_as_csv_or_made_twice(write):
    file = write("a.csv", pd.DataFrame(JUDGMENTS * 2).to_csv(index=False))
    assert means(report(file)) == pytest.approx({("base", "score"): 7, ("tuned", "score"): 8})


def test_a_pairwise_win_needs_both_orders(write):
    outcomes = [("model_1", "model_1"), ("model_1", "model_1"), ("model_1", "model_2"), ("model_2", "model_2")]
    outcomes += [("tie", "tie"), ("error", "model_1")]
    rows = [
        {"question_id": place // 2, "turn": place % 2 + 1, "judge": ["gpt-4", "pair-v2"]}
        | {"model_1": "tuned", "model_2": "base", "g1_winner": first, "g2_winner": second}
        for place, (first, second) in enumerate(outcomes)
    ]
    assert means(report(write("gpt-4_pair.jsonl", rows))) == {("tuned", "win_rate_adjusted"): pytest.approx(3 / 5)}
