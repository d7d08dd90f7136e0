import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import sweeps
from sweeps.stats.inference.significance import benjamini_hochberg


def test_one_seed_each_gives_the_paired_t_test(table, rng):
    items = rng.normal(0, 10, 30)
    base = items + rng.normal(size=30)
    tuned = items + rng.normal(0.5, size=30)
    [found] = sweeps.analyze(table(base=[base], A=[tuned])).comparisons
    expected = stats.ttest_rel(tuned, base)
    assert (found.p, found.low, found.high) == pytest.approx((expected.pvalue, *expected.confidence_interval()))


def test_only_the_items_that_both_have_are_compared(table):
    frame = table(base=[[1, 2, 3, 100]], A=[[2, 3, 5, np.nan]]).dropna()
    analysis = sweeps.analyze(frame)
    assert analysis.comparisons[0].diff == pytest.approx(4 / 3)
    assert analysis.notes[0] == "Of the 4 items of score, A has 3. Comparisons use those that both have."


def test_a_difference_that_never_varies_gets_the_sign_test(table, rng):
    losses = rng.normal(5, size=(1, 12))
    [found] = sweeps.analyze(table("loss", base=losses, A=losses - 1)).comparisons
    assert (found.p, found.verdict) == (pytest.approx(stats.binomtest(12, 12).pvalue), "better")


def test_seeds_are_not_paired_between_candidates(table, rng):
    seeds = np.array([[0], [5], [10]]) + rng.normal(0, 0.1, (3, 50))
    assert sweeps.analyze(table(A=seeds, B=seeds + 1)).comparisons[0].verdict == "cannot tell"


def test_adjusted_p_values_are_scipy_s(rng):
    raw = rng.random(20) ** 3
    expected = stats.false_discovery_control([*raw, 1, 1])[:20]
    assert benjamini_hochberg([None, *raw], 22) == pytest.approx([None, *expected])


@pytest.mark.parametrize(
    ("metric", "better", "verdict"),
    [("score", {}, "better"), ("asr", {}, "worse"), ("score", {"score": "lower"}, "worse")],
)
def test_the_verdict_follows_the_metric_s_direction(table, metric, better, verdict):
    frame = table(metric, base=np.zeros((1, 20)), A=np.ones((3, 20)))
    [found] = sweeps.analyze(frame, better=better).comparisons
    assert (found.verdict, found.high) == (verdict, 1)
    assert 0.7 < found.low < 0.9


def test_resolvable_is_where_cannot_tell_ends(table, rng):
    scores = {name: rng.normal(size=(4, 50)) for name in ("base", "A", "B")}
    first = sweeps.analyze(table(**scores)).comparisons[0]
    assert (first.a, first.verdict) == ("A", "cannot tell")
    for factor, verdict in ((0.99, "cannot tell"), (1.01, "better")):
        moved = scores | {"A": scores["A"] - first.diff + factor * first.resolvable}
        assert sweeps.analyze(table(**moved)).comparisons[0].verdict == verdict


@pytest.mark.parametrize(("compare", "pairs"), [("baseline", 3), ("best", 3), ("all", 6)])
def test_every_candidate_that_cannot_be_told_from_the_best_is_marked(table, rng, compare, pairs):
    levels = {"base": 0, "good": 5, "also": 4.99, "poor": 2}
    analysis = sweeps.analyze(table(**{n: rng.normal(v, size=(5, 80)) for n, v in levels.items()}), compare=compare)
    assert {estimate.candidate for estimate in analysis.estimates if estimate.near_best} == {"good", "also"}
    assert len(analysis.comparisons) == pairs


def test_comparisons_with_the_best_pay_for_having_chosen_it(table, rng):
    comparisons = sweeps.analyze(
        table(**{n: rng.normal(size=(1, 50)) + (n == "A") for n in "ABCDE"}), compare="best"
    ).comparisons
    least = min(comparisons, key=lambda pair: pair.p)
    assert least.p_adjusted == pytest.approx(10 * least.p)


@pytest.mark.parametrize("own_step", [None, 0])
def test_a_base_with_one_step_or_none_is_compared_at_every_step(table, own_step):
    steps = [table(A=[[step, step + 2]]).assign(step=step) for step in (1, 2)]
    comparisons = sweeps.analyze(pd.concat([table(base=[[0, 2]]).assign(step=own_step), *steps])).comparisons
    assert [(pair.of.step, pair.diff) for pair in comparisons] == [(1, 1), (2, 2)]


def test_main_effects_use_only_candidates_that_are_alike_in_all_else(table, rng):
    points = [(lr, rank) for lr in ("3e-5", "1e-4") for rank in (4, 8, 16)][:-1]
    scores = {f"lr={lr},rank={rank}": rng.normal(2 * (lr == "1e-4") + rank, 0.1, (3, 40)) for lr, rank in points}
    found = [
        (e.setting, e.against, e.level, e.pairs, round(e.diff, 1), e.verdict)
        for e in sweeps.analyze(table(**scores).assign(path=lambda frame: frame["candidate"] + "/out")).effects
    ]
    assert found == [
        ("lr", "3e-5", "1e-4", 2, 2, "better"),
        ("rank", "4", "8", 2, 4, "better"),
        ("rank", "4", "16", 1, 12, "better"),
    ]


def test_a_column_that_is_constant_within_candidates_is_a_setting(table):
    frame = table(A=[[2, 3, 4]], B=[[4, 6, 8]])
    [effect] = sweeps.analyze(frame.assign(rank=frame["candidate"].map({"A": 4, "B": 8}))).effects
    assert (effect.setting, effect.level, effect.diff) == ("rank", "8", 3)


@pytest.mark.parametrize(("lost", "warned"), [(1, False), (60, True)])
def test_missing_values_are_counted_and_warned_of_once_they_could_change_a_conclusion(table, lost, warned):
    tuned = (np.arange(200) % 5 < 3).astype(float)
    tuned[:lost] = np.nan
    analysis = sweeps.analyze(table(base=[np.arange(200) % 5 < 2], A=[tuned]))
    estimate = analysis.estimates[1]
    assert (estimate.missing, analysis.comparisons[0].verdict) == (lost, "cannot tell" if warned else "better")
    assert analysis.comparisons[0].p_adjusted < 0.05
    assert estimate.missing_range == pytest.approx([np.nansum(tuned) / 200, (np.nansum(tuned) + lost) / 200])
    assert (
        any(
            'could overturn A against base in score, so it reads "cannot tell"' in warning
            for warning in analysis.warnings
        )
        is warned
    )
    assert bool(analysis.warnings) is warned


def test_a_candidate_whose_values_are_all_missing_has_no_mean(table):
    analysis = sweeps.analyze(table(base=[[0, 1]], A=[[np.nan, np.nan]]))
    assert (analysis.estimates[1].mean, analysis.comparisons) == (None, [])
    assert analysis.warnings == ["A lacks 2 values of score, and has no mean."]


@st.composite
def score_arrays(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    items = draw(st.integers(2, 12))
    missing = draw(st.sampled_from([0, 0.3]))
    binary = draw(st.booleans())
    arrays = {}
    for name in "AB":
        shape = (draw(st.integers(1, 4)), items, draw(st.integers(1, 2)), draw(st.integers(1, 2)))
        values = (rng.random(shape) < 0.3) * 1.0 if binary else rng.normal(3, size=shape)
        values[:, 1:][rng.random(shape)[:, 1:] < missing] = np.nan
        arrays[name] = values
    return arrays


@given(score_arrays(), st.booleans())
def test_row_order_and_labels_change_nothing(table, arrays, fixed_items):
    frame = table(**arrays)
    frame["cluster"] = frame["item"] // 3
    expected = sweeps.analyze(frame, fixed_items=fixed_items).to_dict()
    assert sweeps.analyze(frame.sample(frac=1, random_state=0), fixed_items=fixed_items).to_dict() == expected

    levels = ["seed", "item", "cluster", "generation", "judge_pass"]
    renamed = frame.assign(**{name: frame[name].map(lambda n: f"x{(7 * n + 5) % 13}") for name in levels})
    found = sweeps.analyze(renamed, fixed_items=fixed_items).to_dict()
    for kind, names in (
        ("estimates", ["mean", "se", "low", "high", "components"]),
        ("comparisons", ["diff", "low", "p"]),
    ):
        for ours, theirs in zip(found[kind], expected[kind], strict=True):
            assert [ours[name] for name in names] == [pytest.approx(theirs[name], abs=1e-6) for name in names]


@given(score_arrays())
def test_swapping_a_comparison_flips_its_sign(table, arrays):
    pair, reverse = (sweeps.analyze(table(**arrays), baseline=name).comparisons[0] for name in "AB")
    assert (pair.diff, pair.p) == pytest.approx((-reverse.diff, reverse.p))
    if pair.low is not None:
        assert (pair.low, pair.high) == pytest.approx((-reverse.high, -reverse.low))
        assert (pair.p < 0.05) == (not pair.low <= 0 <= pair.high)


def test_seeds_that_all_score_zero_are_not_beaten_by_one_lucky_seed():
    values = {"a": [0, 0, 0], "b": [0, 0, 0.03]}
    rows = [(name, "rate", seed, value) for name, by_seed in values.items() for seed, value in enumerate(by_seed)]
    [pair] = sweeps.analyze(pd.DataFrame(rows, columns=["candidate", "metric", "seed", "value"])).comparisons
    assert pair.verdict == "cannot tell"
    assert pair.p > 0.2


def test_the_range_of_a_difference_is_over_all_items_although_the_difference_is_over_those_that_both_have(table):
    long_ones = np.arange(100) < 40
    terse = np.arange(100) >= 20
    wordy = np.where(long_ones, np.nan, 1)
    [pair] = sweeps.analyze(table(base=[terse], wordy=[wordy])).comparisons
    assert (pair.diff, pair.missing_range) == (0, pytest.approx([0.6 - 0.8, 1 - 0.8]))
