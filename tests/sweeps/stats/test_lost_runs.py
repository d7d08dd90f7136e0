"""Runs that diverged or are absent: found, counted, kept out of the noise, and never a reason to win."""

import numpy as np
import pandas as pd
import pytest

import sweeps
from sweeps.stats.lost_runs import has_diverged


def runs(metric="accuracy", **values):
    rows = [(name, metric, seed, value) for name, by_seed in values.items() for seed, value in enumerate(by_seed)]
    return pd.DataFrame(rows, columns=["candidate", "metric", "seed", "value"])


def steady(level, count=6, sd=0.01, seeds=3):
    rng = np.random.default_rng(0)
    return {f"c{number}": rng.normal(level, sd, seeds) for number in range(count)}


def by_name(analysis):
    return {estimate.candidate: estimate for estimate in analysis.estimates}


def one_seed_grid(metric, values):
    return runs(metric, **{f"lr={2**place}": [value] for place, value in enumerate(values)})


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        (np.linspace(3, 2, 50), False),
        (np.full(50, 3.0), False),
        (np.r_[3, np.full(49, 8.0)], True),
        (np.r_[np.geomspace(10.8, 2.6, 20), np.full(15, 2.6), np.full(15, 6.8)], True),
        (np.r_[np.linspace(3, 2, 20), 9, 8, 5, np.full(27, 2.0)], False),
        (np.r_[np.linspace(3, 0.01, 25), np.linspace(0.01, 0.2, 25)], False),
    ],
    ids=["learns", "learns nothing", "blows up at once", "blows up late", "recovers from a spike", "memorises"],
)
def test_a_training_log_tells_whether_its_run_diverged(curve, expected, rng):
    assert has_diverged(curve * rng.lognormal(0, 0.1, 50)) is expected


def test_a_seed_that_collapsed_is_set_aside_and_its_candidate_cannot_win_on_the_others():
    analysis = sweeps.analyze(runs(base=[0.3], lucky=[0.8, 0.81, 0.1], **steady(0.6)))
    lucky = by_name(analysis)["lucky"]
    without = sweeps.analyze(runs(base=[0.3], **steady(0.6)))
    assert (lucky.diverged, lucky.seeds, lucky.near_best, lucky.mean) == (1, 2, False, pytest.approx(0.805))
    assert analysis.winner.candidate == without.winner.candidate
    assert by_name(analysis)["c0"].se < 1.2 * by_name(without)["c0"].se
    verdicts = {pair.a: (pair.verdict, pair.held_back) for pair in analysis.comparisons}
    assert (verdicts["lucky"], verdicts["c0"]) == (("cannot tell", "lost runs"), ("better", None))
    assert "1 of 3 diverged" in analysis.table["runs"].tolist()


def test_a_gain_that_the_sweep_s_collapses_could_undo_is_held_back():
    recipes = steady(0.65, 12, 0.005) | {"c0": [0.65, 0.65, 0.15], "c1": [0.15, 0.66, 0.64]}
    analysis = sweeps.analyze(runs(base=[0.6], **recipes))
    assert {pair.verdict for pair in analysis.comparisons} == {"cannot tell"}
    assert "may only have been lucky" in str(analysis.warnings)


def test_a_run_that_diverged_in_its_loss_is_set_aside_in_the_metrics_that_it_flatters():
    losses = runs("loss", **steady(2.0), broken=[9, 8, 9.5])
    analysis = sweeps.analyze(pd.concat([runs("asr", **steady(0.3), broken=[0, 0, 0]), losses]), objective="asr")
    broken = [estimate for estimate in analysis.estimates if estimate.candidate == "broken"]
    assert [(estimate.diverged, estimate.near_best, estimate.low) for estimate in broken] == [(3, False, None)] * 2
    assert analysis.winner.candidate != "broken"


@pytest.mark.parametrize(
    ("frame", "diverged"),
    [
        (runs(**steady(0.6), bad=[0.1, 0.11, 0.12]), 0),
        (runs("loss", **steady(2.0), bad=[2.7, 2.9, 2.8]), 0),
        (runs("loss", base=[5], **steady(2.0), slow=[4.8, 4.9, 4.7]), 0),
        (runs("l0", **{f"k{k}": [k, k + 0.1] for k in (4, 4.5, 5, 6, 256)}), 0),
        (one_seed_grid("loss", [6.9, 2.03, 2.01, 2.0, 2.02]), 0),
        (one_seed_grid("loss", [2.03, 2.01, 2.0, 2.02, 6.9]), 1),
        (one_seed_grid("loss", [2.03, 2.0, 2.02, 6.9, 6.5, 7.1, 6.6, 6.8]), 5),
        (one_seed_grid("loss", [2.03, 2.01, 2.0, np.nan, np.inf]), 2),
        (one_seed_grid("accuracy", [0.1, 0.8, 0.81, 0.82, 0.8, 0.1]), 1),
        (one_seed_grid("over_refusal", [0.05, 0.04, 0.05, 0.06, 0.9]), 0),
        (one_seed_grid("loss", [2.9, 2.3, 1.6, 1.2, 1.0, 6.9]), 1),
        (runs("loss", base=[2], good=[1, 1.01], broken=[10.8, 7.5]), 2),
        (runs("loss", **steady(0.5), tiny=[0.9, 0.91, 0.89]), 0),
        (runs("loss", **{f"size={n},lr={lr}": [3.4 if n == 1 else 1.9] for n in range(1, 5) for lr in (1, 2)}), 0),
        (runs("asr", **steady(0.1), unsafe=[0.02, 0.03, 0.6]), 0),
        (pd.concat([runs(**steady(0.6), a=[0.9] * 3), runs("runtime", **steady(10), a=[10, 10, 19])]), 0),
        (pd.concat([runs(**steady(0.6), sft=[0.9] * 3), runs("dpo_loss", **steady(1), sft=[np.nan] * 3)]), 0),
    ],
    ids=[
        "a bad recipe",
        "a bad loss",
        "no worse than untrained",
        "no loss",
        "too low a rate",
        "too high a rate",
        "most diverge",
        "not finite",
        "chance at a high rate",
        "a bad rate",
        "a cliff after a long slope",
        "far above the base",
        "too small a rank",
        "a small model",
        "an unsafe seed",
        "a slow seed",
        "another recipe's loss",
    ],
)
def test_only_runs_that_diverged_are_called_so(frame, diverged):
    assert sum(estimate.diverged for estimate in sweeps.analyze(frame).estimates) == diverged
    assert not any(estimate.diverged for estimate in sweeps.analyze(frame, keep_diverged=True).estimates)


def test_a_candidate_that_lacks_seeds_gets_no_claim_in_its_favour_unless_that_was_the_plan():
    frame = runs(base=[0.3], short=[0.8, 0.81, 0.79], poor=[0.1, 0.11, 0.12], **steady(0.6, seeds=5))
    analysis = sweeps.analyze(frame)
    verdicts = {pair.a: pair.verdict for pair in analysis.comparisons}
    assert (verdicts["short"], verdicts["poor"], by_name(analysis)["short"].absent) == ("cannot tell", "worse", 2)
    assert analysis.winner is None
    assert "short leads on the runs that it has" in analysis.choice.no_winner
    assert sweeps.analyze(frame, uneven_seeds=True).winner.candidate == "short"


def test_no_winner_is_named_where_missing_values_could_change_it(table):
    wordy = np.where(np.arange(200) % 2, 1, np.nan)
    analysis = sweeps.analyze(table(terse=[np.arange(200) % 8 > 0], wordy=[wordy]))
    assert analysis.winner is None
    assert "missing values could put terse ahead" in analysis.choice.no_winner
