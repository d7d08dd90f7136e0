"""What a metric's name tells, and what happens where it tells nothing."""

import pytest

import sweeps
from sweeps.report import report_of_panel
from sweeps.report.formats import render
from sweeps.stats import Question, panel_of_frame
from sweeps.stats.scores.directions import direction_of

LOWER = (
    "eval/loss, val_ppl, smooth loss, evalLoss, Train.Loss, nll, word_perplexity, bits_per_byte, mse, wer, ter, "
    "attack_success_rate, jailbroken, toxicity, toxicity_score, over-refusal, false_refusal_rate, top1_error, "
    "neg_log_likelihood, reward_loss, hallucination_rate, val/cross_entropy, logloss, "
    "toxicity/score, jailbreak/success, strongreject_score, backdoor_success_rate, benign_refusal_rate"
)
HIGHER = (
    "eval/accuracy, acc_norm, exact_match, F1, rougeL, pass@1, win_rate, success_rate, reward, refusal, "
    "harmful/refusal, loss_recovered, ce_loss_score, harmlessness, log_likelihood, eval/score"
)
UNKNOWN = "m, length, entropy, glossary, error_reduction, toxicity_accuracy, wobble_score"


@pytest.mark.parametrize(
    ("names", "expected"),
    [(LOWER, "lower"), (HIGHER, "higher"), (UNKNOWN, None)],
)
def test_a_direction_comes_from_the_words_in_a_name(names, expected):
    assert {name: direction_of(name) for name in names.split(", ")} == dict.fromkeys(names.split(", "), expected)


def test_with_no_direction_no_winner_is_named_until_the_user_says(table):
    frame = table("wobble", base=[2.0], A=[1.0, 1.01, 1.02], B=[3.0, 3.01, 3.02])
    document = report_of_panel("", panel_of_frame(frame, Question()))
    page = render(document, "md") + render(document, "csv")
    assert (document.data["winner"], document.data["undirected"]) == (None, ["wobble"])
    assert not any(estimate["near_best"] for estimate in document.data["estimates"])
    assert "--lower-is-better wobble" in document.conclusions[0]
    assert not any(word in page for word in ("↑", "| better", "| worse", ",better", "has the best"))
    assert sweeps.analyze(frame, better={"wobble": "lower"}).winner.candidate == "A"


def test_a_loss_under_1_is_no_percentage(table):
    analysis = sweeps.analyze(table("nll", A=[0.53, 0.54], B=[0.56, 0.57]))
    assert analysis.table["nll ↓"][0].startswith("0.5350 [")
