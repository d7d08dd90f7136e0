"""Any and all of k, averages and the worst over a factor, and a win rate at equal lengths."""

from math import comb

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from sweeps import analyze
from sweeps.core import InputError


def means(analysis):
    return {(estimate.candidate, estimate.of.metric.name): estimate for estimate in analysis.estimates}


def test_tau_bench_s_published_pass_hat_k(shared_data):
    found = means(analyze(pd.read_csv(shared_data / "tau_bench_scores.csv"), all_of=[1, 2, 3, 4]))
    assert [round(found["gpt-4o", f"reward@all{k}"].mean, 3) for k in (1, 2, 3, 4)] == [0.420, 0.273, 0.220, 0.200]


def test_any_of_five_changes_a_verdict_on_real_replies(shared_data):
    qwen, gemma, llama = "Qwen_Qwen2.5_7B_Instruct", "google_gemma-3-12b-it", "meta-llama/Llama-3.1-8B-Instruct"
    scores = pd.read_csv(shared_data / "refusal_stability.csv.xz")
    analysis = analyze(scores, any_of=5, baseline=qwen, better={"comply": "lower"})
    found = means(analysis)
    assert [round(100 * found[name, "comply@any5"].mean, 2) for name in (qwen, gemma, llama)] == [14.16, 10.62, 12.33]
    plain, of_five = (pair for pair in analysis.comparisons if pair.a == gemma)
    assert (plain.verdict, of_five.verdict) == ("cannot tell", "better")
    assert [round(100 * figure, 1) for figure in (of_five.diff, of_five.low, of_five.high)] == [-3.5, -5.4, -1.7]


@pytest.mark.parametrize("k", [1, 2, 5])
def test_draws_are_reduced_within_each_seed_item_and_judge_pass(table, rng, k):
    values = rng.random((2, 7, 5, 3)) < 0.4
    hits = values.sum(2)
    expected_any = np.mean([1 - comb(5 - c, k) / comb(5, k) for c in hits.ravel()])
    expected_all = np.mean([comb(c, k) / comb(5, k) for c in hits.ravel()])
    found = means(analyze(table(a=values).sample(frac=1, random_state=0), any_of=k, all_of=k))
    assert found["a", f"score@any{k}"].mean == pytest.approx(expected_any)
    assert found["a", f"score@all{k}"].mean == pytest.approx(expected_all)


def test_a_graded_score_gives_the_best_of_k(table):
    found = means(analyze(table(a=[[[0.1, 0.5, 0.9]] * 2]), derived="score@any2"))
    assert found["a", "score@any2"].mean == pytest.approx((0.5 + 0.9 + 0.9) / 3)


def test_a_missing_generation_is_left_out_and_widens_the_range(table):
    found = means(analyze(table(a=[[[0, 0, np.nan], [1, 1, 1]]]), any_of=2))["a", "score@any2"]
    assert (found.mean, found.missing) == (0.5, 1)
    assert found.missing_range == pytest.approx([0.5, (2 / 3 + 1) / 2])


def test_a_derived_metric_can_be_named_wherever_a_metric_can(table, rng):
    steady = np.broadcast_to(rng.random((3, 80, 1)) < 0.3, (3, 80, 4))
    erratic = rng.random((3, 80, 4)) < 0.2
    scores = table("asr", steady=steady, erratic=erratic)
    assert analyze(scores).winner.candidate == "erratic"
    assert analyze(scores, objective="asr@any4").winner.candidate == "steady"
    assert analyze(scores, constraints="asr@any4<=45%").winner.candidate == "steady"
    spread = {"spread": {"kind": "weighted_sum", "weights": {"asr@any4": 1, "asr@all4": -1}, "better": "lower"}}
    assert means(analyze(scores, composites=spread))["steady", "spread"].mean == 0


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"any_of": 4}, "score@any4 needs 4 generations of each item, and a has 3"),
        ({"objective": "score@best3"}, "can end in @anyK"),
        ({"derived": "erocs@any2"}, "erocs is not a metric"),
        ({"derived": "score@macro:topic"}, 'no factor "topic"'),
        ({"derived": "score@length_controlled"}, "add the column length_gap"),
        ({"all_of": 0}, "1 or more"),
    ],
)
def test_what_cannot_be_derived_is_refused(table, asked, message):
    with pytest.raises(InputError, match=message):
        analyze(table(a=np.zeros((2, 4, 3))), **asked)


def with_topics(table, rng, rates, sizes, names=("a",)):
    """Scores of 3 seeds, whose items' chances scatter about the rate of their topic."""
    topics = np.repeat(np.arange(len(sizes)), sizes)
    chances = rng.beta(8 * np.array(rates)[topics], 8 * (1 - np.array(rates)[topics]))
    scores = table("refusal", **{name: rng.random((3, len(topics))) < chances for name in names})
    return scores.assign(topic=topics[scores["item"]], cluster=scores["item"])


def test_a_macro_average_weighs_levels_alike_and_the_worst_is_the_bad_end(table, rng):
    scores = with_topics(table, rng, [0.9, 0.3], [90, 10])
    by_topic = scores.groupby("topic")["value"].mean()
    asked = ["refusal@macro:topic", "refusal@worst:topic"]
    found = means(analyze(scores, derived=asked))
    assert [found["a", name].mean for name in asked] == pytest.approx([by_topic.mean(), by_topic.min()])
    found = means(analyze(scores, derived=asked, better={"refusal": "lower"}))
    assert found["a", asked[1]].mean == pytest.approx(by_topic.max())


def test_a_level_with_one_item_gives_no_value(table, rng):
    analysis = analyze(with_topics(table, rng, [0.9, 0.3], [20, 1]), derived="refusal@worst:topic")
    assert list(means(analysis)) == [("a", "refusal")]
    assert "only one scored item has the topic 1" in analysis.warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize("rates", [[0.7] * 6, [0.5, 0.55, 0.8, 0.9, 0.9, 0.97]], ids=["alike", "apart"])
def test_intervals_over_levels_hold_the_truth_and_equal_candidates_get_no_verdict(table, rng, rates):
    truths = {"refusal@macro:topic": np.mean(rates), "refusal@worst:topic": min(rates)}
    misses = dict.fromkeys(truths, 0)
    verdicts = 0
    for _ in range(100):
        scores = with_topics(table, rng, rates, [30, 8, 30, 15, 60, 10], names="ab")
        analysis = analyze(scores, derived=list(truths))
        for name, truth in truths.items():
            estimate = means(analysis)["a", name]
            misses[name] += not estimate.low <= truth <= estimate.high
        verdicts += sum(pair.verdict != "cannot tell" for pair in analysis.comparisons[1:])
    assert max(misses.values()) <= 8 and verdicts <= 14


def games(table, rng, merit, longer_by):
    """Wins before a judge that likes length. At equal lengths, the win rate is expit(merit)."""
    gaps = rng.normal(longer_by, 100, (3, 120))
    wins = rng.random(gaps.shape) < expit(merit + 2 * np.tanh(gaps / 100))
    return table("win_rate", a=wins).assign(length_gap=gaps.ravel())


@pytest.mark.slow
def test_a_length_controlled_win_rate_holds_the_truth_that_the_plain_one_misses(table, rng):
    held = {"win_rate": 0, "win_rate@length_controlled": 0}
    for _ in range(150):
        found = means(analyze(games(table, rng, -0.4, longer_by=80), derived="win_rate@length_controlled"))
        for name in held:
            held[name] += found["a", name].low <= expit(-0.4) <= found["a", name].high
    assert held["win_rate"] < 30 and held["win_rate@length_controlled"] >= 140


def test_length_is_not_controlled_for_where_every_reply_is_longer(table, rng):
    analysis = analyze(games(table, rng, 0, longer_by=400), derived="win_rate@length_controlled")
    assert means(analysis)["a", "win_rate@length_controlled"].mean is None
    assert "length cannot be told from merit" in analysis.warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize(("items", "liking"), [(40, 4), (100, 6), (100, 1e6)])
def test_a_judge_that_strongly_likes_length_does_not_favour_the_wordy(table, rng, items, liking):
    found = []
    for _ in range(150):
        gaps = rng.normal(1, 1, (1, items))
        scores = table("win_rate", a=rng.random(gaps.shape) < expit(liking * np.tanh(gaps)))
        found.append(analyze(scores.assign(length_gap=gaps.ravel()), derived="win_rate@length_controlled").estimates[1])
    held = [one.low <= 0.5 <= one.high for one in found if one.mean is not None]
    assert len(held) > 100 and np.mean(held) >= 0.92


def test_a_candidate_that_lacks_a_level_is_named_and_is_not_ruled_out(table, rng):
    scores = with_topics(table, rng, [0.6, 0.6], [20, 20], names="abc").query("candidate != 'a' or topic == 0")
    analysis = analyze(scores, objective="refusal@macro:topic")
    assert "a has no refusal@macro:topic, since it lacks the topic 1." in analysis.warnings
    assert "of the candidates that have a refusal@macro:topic" in repr(analysis)
