"""The marks, the verdicts, the ranges and the conclusion of one page agree."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

import sweeps
from scripts.bench_answers import table as scores_of
from sweeps.report import report_of_panel
from sweeps.report.formats.terminal import to_terminal
from sweeps.stats import Question, panel_of_frame


@st.composite
def sweeps_and_questions(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = draw(st.sampled_from([(2, 1), (4, 1), (3, 2), (4, 4)]))
    seeds = draw(st.integers(1, 3))
    items = draw(st.sampled_from([0, 40]))
    names = [f"lr={2**lr},rank={2**rank}" for lr, rank in product(*map(range, shape))]
    spread = draw(st.sampled_from([0.02, 0.1, 0.25]))
    has_base = draw(st.booleans())
    frames = []
    for metric in ("refusal", "over_refusal"):
        runs = {name: rng.normal(rng.normal(0.5, spread), rng.choice([0.005, 0.03]), seeds) for name in names}
        runs |= {"base": rng.uniform(0.1, 0.9, 1)} if has_base else {}
        frames.append(scores_of(rng, runs, items).assign(metric=metric))
    frame = pd.concat(frames, ignore_index=True)
    is_struck = (frame["candidate"] == rng.choice(names)) & (frame["seed"] == 0)
    frame = {
        "none": frame,
        "a collapse": frame.assign(value=frame["value"].mask(is_struck, 0)),
        "an absent seed": frame[~is_struck],
        "missing values": frame.assign(value=frame["value"].mask(rng.random(len(frame)) < 0.05)),
    }[draw(st.sampled_from(["none", "a collapse", "an absent seed", "missing values"]))]
    compare = draw(st.sampled_from([None, "best", "all"]))
    constraints = draw(st.sampled_from([(), (), ["over_refusal<=0.55"]]))
    return frame, Question(compare, objective="refusal", constraints=constraints)


@pytest.mark.slow
@settings(max_examples=200)
@given(sweeps_and_questions())
def test_no_page_contradicts_itself(case):
    document = report_of_panel("", panel_of_frame(*case), must_pair=False)
    data = document.data
    question = case[1]
    said = " ".join(document.conclusions + document.findings)
    found = {(estimate["metric"], estimate["candidate"]): estimate for estimate in data["estimates"]}
    starred = {key for key, estimate in found.items() if estimate["near_best"]}
    whole = {
        key for key, estimate in found.items() if estimate["seeds"] and not (estimate["diverged"] or estimate["absent"])
    }
    assert starred <= whole
    losers = set()
    for pair in data["comparisons"]:
        if pair["verdict"] in ("better", "worse"):
            ahead = pair["a"] if pair["verdict"] == "better" else pair["b"]
            behind = pair["b"] if pair["verdict"] == "better" else pair["a"]
            losers.add((pair["metric"], behind))
            assert (pair["metric"], ahead) in whole
            assert pair["low"] is None or not pair["low"] < 0 < pair["high"]
    assert not starred & losers
    if question.compare:
        assert whole - starred <= losers
    choice = data["choice"]
    winner = data["winner"]
    assert (winner is None) == bool(choice["no_winner"]) == said.startswith(str(choice["no_winner"]))
    assert winner or not said.startswith("Choose")
    for name in choice["front"].get("dominated", ()):
        assert not {(metric, name) for metric in choice["front_metrics"]} & starred
    for row in data["tuned"]:
        assert row["verdict"] != "worse" or (("refusal", row["candidate"]) not in starred and row["diff_high"] < 0)
    if winner is None:
        return
    name = winner["candidate"]
    mean = found["refusal", winner["candidate"]]["mean"]
    assert name in said
    assert name in choice["contenders"]
    assert ("refusal", name) in whole
    assert winner["mean"] <= mean + 1e-12
    assert winner["low"] is None or winner["low"] <= winner["mean"] <= winner["high"]
    if question.constraints:
        assert ("is not shown to meet" in said or "No candidate is shown to meet" in said) == (
            choice["within"][choice["best_guess"]] != "shown"
        )
        assert choice["within"][name] != "shown" or (found["over_refusal", name]["mean"] or 0) <= 0.55
        return
    starred_in_refusal = {candidate for metric, candidate in starred if metric == "refusal"}
    assert set(choice["contenders"]) == starred_in_refusal - {"base"}
    levels = dict(part.split("=") for part in name.split(","))
    for setting in data["mattered"]:
        if setting["metric"] == "refusal" and setting["best_range"]:
            assert setting["best_range"][0] <= float(levels[setting["setting"]]) <= setting["best_range"][1]


def test_a_row_that_is_shown_to_trail_the_base_has_no_star_and_is_no_winner(table, rng):
    runs = {name: rng.normal(0.5, 0.01, 3) for name in "ABCDEF"}
    analysis = sweeps.analyze(table(base=[0.6], **runs))
    assert [estimate.candidate for estimate in analysis.estimates if estimate.near_best] == ["base"]
    assert analysis.winner is None
    assert analysis.choice.no_winner.startswith("No candidate beats base in score: the nearest is ")


def test_the_best_of_many_that_tie_is_expected_to_fall_back_and_a_clear_winner_is_not(table, rng):
    runs = {f"c{number}": rng.normal(50, 3, 3) for number in range(60)}
    tied = sweeps.analyze(table(**runs))
    clear = sweeps.analyze(table(**runs, clear=[79, 80, 81]))
    assert max(estimate.mean for estimate in tied.estimates) > 53
    assert tied.winner.low < 50 < tied.winner.high
    assert tied.winner.mean == pytest.approx(50, abs=2)
    assert (clear.winner.candidate, clear.winner.mean) == ("clear", pytest.approx(80))


def test_with_one_seed_and_no_grid_nothing_is_promised_of_new_seeds(table, rng):
    winner = sweeps.analyze(table(A=rng.normal(5, size=(1, 30)), B=rng.normal(size=(1, 30)))).winner
    assert (winner.candidate, winner.low, winner.high) == ("A", None, None)


def test_a_metric_s_steps_are_one_family_and_the_best_step_is_a_pick(table, rng):
    steps = [table(A=rng.normal(5 * (step == 2), 1, 5)).assign(step=step) for step in range(1, 9)]
    analysis = sweeps.analyze(pd.concat([table(base=[0]), *steps]))
    clearest = min(analysis.comparisons, key=lambda pair: pair.p)
    assert clearest.p_adjusted == pytest.approx(8 * clearest.p)
    assert (analysis.winner.of.step, analysis.winner.among) == (2, 8)


def test_each_further_look_is_stricter(table):
    frame = table(base=[0], A=[1.1, 2, 2.3])  # p = .038
    found = [sweeps.analyze(frame, earlier_looks=looks).comparisons[0] for looks in (0, 1, 2, 7)]
    assert [pair.p_adjusted / pair.p for pair in found] == pytest.approx([1, 2, 5, 5])
    assert [pair.verdict for pair in found[:2]] == ["better", "cannot tell"]


def test_the_worst_category_s_interval_allows_for_its_bad_luck(table, rng):
    frame = table(A=rng.normal(size=(1, 360))).assign(category=lambda rows: rows["item"] % 12)
    analysis = sweeps.analyze(frame, by="category")
    [worst] = analysis.worst
    lowest = min((estimate for estimate in analysis.estimates if estimate.of.slice), key=lambda estimate: estimate.mean)
    assert (worst.of, worst.mean, worst.low) == (lowest.of, lowest.mean, lowest.low)
    assert worst.high > max(lowest.high, 0)


@pytest.mark.parametrize(("seeds", "expected"), [(2, "seeds"), (6, "items")])
def test_the_remedy_for_wide_intervals_counts_degrees_of_freedom_and_not_only_shares(table, rng, seeds, expected):
    chances = rng.beta(0.9, 0.4, 20)
    assert sweeps.analyze(table(A=rng.random((seeds, 20)) < chances)).narrowed_by == expected


@pytest.mark.slow
def test_a_sweep_of_1000_candidates_prints_one_screen(rng):
    cells = product(range(10), range(10), range(10))
    rates = {f"lr={2**lr},rank={2**rank},epochs={n + 1}": 0.6 - 0.01 * (lr - 5) ** 2 for lr, rank, n in cells}
    runs = {"base": np.array([0.2])} | {name: rng.normal(rate, 0.02, 3) for name, rate in rates.items()}
    document = report_of_panel("", panel_of_frame(scores_of(rng, runs, 0), Question()))
    console = Console(width=120)
    with console.capture() as screen:
        console.print(to_terminal(document))
    assert len(screen.get().splitlines()) <= 45
    assert all(text in screen.get() for text in ("The best lr lies between", "What mattered", "On new seeds, expect"))
    assert sum(pair["verdict"] == "better" for pair in document.data["comparisons"]) > 950


def at(table, rng, column, metric="score", **means):
    """Three seeds of each candidate at each of its steps or contexts."""
    cells = [(name, where, mean) for name, by_place in means.items() for where, mean in by_place.items()]
    return pd.concat(
        table(metric, **{name: rng.normal(mean, 0.005, 3)}).assign(**{column: where}) for name, where, mean in cells
    )


def test_a_constraint_that_all_meet_changes_no_winner_and_one_that_binds_holds_at_the_winner_s_step(table, rng):
    scores = at(table, rng, "step", a={100: 0.9, 200: 0.6}, b={400: 0.7})
    frame = pd.concat([scores, at(table, rng, "step", "asr", a={100: 0.3, 200: 0.1}, b={400: 0.1})])
    winners = [
        sweeps.analyze(frame, objective="score", constraints=limit).winner for limit in ((), "asr<=0.5", "asr<=0.2")
    ]
    assert [(winner.candidate, winner.of.step) for winner in winners] == [("a", 100), ("a", 100), ("b", 400)]


def test_the_winner_is_the_best_in_its_worst_context_and_cannot_win_by_lacking_one(table, rng):
    whole = {"a": {"p": 0.9, "q": 0.6}, "c": {"p": 0.7, "q": 0.65}}
    assert "Choose c: with each in its worst context, it has the best" in repr(
        sweeps.analyze(at(table, rng, "context", **whole))
    )
    lacking = sweeps.analyze(at(table, rng, "context", **whole, b={"p": 0.85}))
    assert lacking.choice.no_winner.endswith("b leads on the runs that it has, and lacks the context q.")
