"""Grids with one seed a cell, what mattered in them, and seed noise that is shared."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import sweeps
from scripts.bench_decisions import scores
from sweeps.report import report_of_panel
from sweeps.report.charts import charts_of
from sweeps.report.formats import render
from sweeps.stats import Question, analyze_panel, panel_of_frame


def grid(value, seeds=1, **axes):
    """One unbounded value a seed, with normal noise."""
    rng = np.random.default_rng(0)
    rows = []
    for levels, seed in product(product(*axes.values()), range(seeds)):
        cell = dict(zip(axes, levels, strict=True))
        name = ",".join(f"{key}={level}" for key, level in cell.items())
        rows.append({"candidate": name, "metric": "score", "seed": seed, "value": value(**cell) + rng.normal()} | cell)
    return pd.DataFrame(rows)


def test_an_effect_of_one_seed_cells_is_the_paired_t_interval():
    frame = grid(lambda a, b: 5 * a + 100 * b, a=[0, 1], b=range(6))
    [effect] = [effect for effect in sweeps.analyze(frame).effects if effect.setting == "a"]
    paired = stats.ttest_rel(*(frame.query(f"a == {level}")["value"] for level in (1, 0)))
    assert (effect.low, effect.high) == pytest.approx(tuple(paired.confidence_interval()))


def test_cells_take_the_residual_of_a_smooth_surface_and_a_difference_keeps_its_degrees_of_freedom():
    frame = grid(lambda a, b: 5 * a + 100 * b, a=range(3), b=range(4))
    terms = np.column_stack([pd.get_dummies(frame["a"]), pd.get_dummies(frame["b"]), frame["a"] * frame["b"]])
    left = frame["value"] - terms @ np.linalg.lstsq(terms.astype(float), frame["value"])[0]
    half_width = stats.t.ppf(0.975, 5) * np.sqrt((left**2).sum() / 5)
    analysis = sweeps.analyze(frame)
    assert [estimate.high - estimate.mean for estimate in analysis.estimates] == pytest.approx([half_width] * 12)
    assert analysis.comparisons[0].high - analysis.comparisons[0].diff == pytest.approx(half_width * 2**0.5)
    assert {estimate.seed_noise for estimate in analysis.estimates} == {"grid"}
    assert not any("seed" in estimate.unmeasured for estimate in analysis.estimates)
    assert "another random seed in every cell" in str(analysis.notes)


def test_a_grid_is_found_in_columns_too():
    frame = grid(lambda a, b: 5 * a, a=range(3), b=range(3))
    by_column = sweeps.analyze(frame.assign(candidate=[f"run{n}" for n in range(9)]))
    by_name = sweeps.analyze(frame.drop(columns=["a", "b"]))
    assert by_column.effects == by_name.effects != []


def test_cells_that_share_a_checkpoint_are_no_replicates():
    panel = panel_of_frame(grid(lambda lr, top_k: 50 * lr, lr=range(3), top_k=range(4)), Question())
    panel.design = replace(panel.design, checkpoints={name: name[:4] for name in panel.design.candidates})
    analysis = analyze_panel(panel)
    assert {estimate.seed_noise for estimate in analysis.estimates} == {None}
    of_lr = [effect for effect in analysis.effects if effect.setting == "lr"]
    assert {(effect.verdict, effect.p) for effect in of_lr} == {("cannot tell", None)}


def test_with_nothing_to_borrow_from_a_verdict_is_about_checkpoints():
    frame = scores(np.random.default_rng(0), {"base": 0.3, "tuned": 0.6}, 1, 0, 300)
    document = report_of_panel("", panel_of_frame(frame, Question()))
    [pair] = document.data["comparisons"]
    assert (pair["verdict"], pair["about"]) == ("better", "checkpoints")
    assert np.hypot(1.96 * pair["undone_by_seed_sd"], pair["resolvable"]) == pytest.approx(pair["diff"])
    assert "better (one seed; not if seeds vary by " in render(document, "md")
    assert "holds for this checkpoint" in document.conclusions[1]


@pytest.mark.parametrize(("seeds", "others", "expected"), [(3, 1, 1), (1, 4, 1), (1, 1, 0)])
def test_an_interaction_needs_seeds_or_other_settings(seeds, others, expected):
    frame = grid(lambda a, b, c: 30 * a * b, seeds, a=[0, 1], b=[0, 1], c=range(others))
    interactions = sweeps.analyze(frame).to_dict()["interactions"]
    found = [interaction for interaction in interactions if interaction["settings"] == ["a", "b"]]
    assert len(found) == expected
    for interaction in found:
        assert interaction["verdict"] == "better"
        assert interaction["low"] < 30 < interaction["high"]


def test_an_interaction_of_one_seed_cells_is_no_part_of_their_noise():
    frame = grid(lambda a, b, c: 30 * a * b, a=range(3), b=range(3), c=range(2))
    found = [interaction for interaction in sweeps.analyze(frame).interactions if interaction.settings == ["a", "b"]]
    assert [interaction.diff for interaction in found] == pytest.approx([30, 60, 60, 120], abs=4)
    quantiles = [(interaction.high - interaction.diff) / interaction.se for interaction in found]
    assert quantiles == pytest.approx([stats.t.ppf(0.975, 9)] * 4)


def test_settings_are_ranked_and_a_reversed_effect_is_never_shown_alone():
    frame = grid(
        lambda small, lr, rank: 2 * small + lr * (30 if rank == 8 else -10), 3, small=[0, 1], lr=[1, 2], rank=[8, 64]
    )
    document = report_of_panel("", panel_of_frame(frame, Question()))
    assert [importance["setting"] for importance in document.data["mattered"]] == ["rank", "lr", "small"]
    effects = {effect["setting"]: effect["reversed_by"] for effect in document.data["effects"]}
    assert effects["lr"] == {"rank": pytest.approx({"8": 30, "64": -10}, abs=2)}
    assert effects["small"] == effects["rank"] == {}
    assert "depends on rank" in (text := render(document, "md"))
    assert "lr: 1 → 2 is reversed by rank: +" in text
    captions = {chart.title: chart.caption for chart in charts_of(document.subject)}
    assert "The two interact" in captions["score by rank and lr"]
    assert "band" in captions["score against lr"]


def test_candidates_share_seed_noise_by_default_and_none_gets_less_than_its_own():
    frame = grid(lambda a: 0, 3, a="abcdefghijkl")
    unshared = sweeps.analyze(frame, share_seed_noise=False)
    shared = sweeps.analyze(frame)
    widths = [np.mean([estimate.high - estimate.low for estimate in found.estimates]) for found in (unshared, shared)]
    assert widths[1] < 0.8 * widths[0]
    assert all(mine.se <= theirs.se + 1e-12 for mine, theirs in zip(unshared.estimates, shared.estimates, strict=True))
    assert {estimate.seed_noise for estimate in unshared.estimates} == {"own"}
    assert {estimate.seed_noise for estimate in shared.estimates} == {"shared"}
    assert {estimate.seed_noise for estimate in sweeps.analyze(frame.query("a < 'c'")).estimates} == {"own"}


def test_each_further_seed_narrows_a_grid_s_intervals():
    def width(seed, seeds):
        cells = {f"lr={lr},rank={rank}": 0.4 for lr, rank in product(range(1, 5), (4, 8, 16))}
        found = sweeps.analyze(scores(np.random.default_rng(seed), cells, seeds, 0.03, 100), compare="best")
        return np.mean([estimate.high - estimate.low for estimate in found.estimates])

    widths = {seeds: np.mean([width(seed, seeds) for seed in range(4)]) for seeds in (1, 2, 3)}
    assert widths[1] > widths[2] > widths[3]


def valley(best_lr, slope=0.0, diverges_from=99):
    """A loss over 9 rates × 5 batch sizes, with an sd of 0.002. The best rate rises with the size by `slope`."""
    rng = np.random.default_rng(1)
    rows = []
    for lr, size in product(range(9), range(5)):
        loss = 2 + 0.01 * (lr - best_lr - slope * (size - 2)) ** 2 + 0.001 * (size - 2) ** 2 + rng.normal(0, 0.002)
        rows.append((f"lr={2**lr},size={2**size}", rng.uniform(6, 8) if lr >= diverges_from else loss))
    return pd.DataFrame(rows, columns=["candidate", "value"]).assign(metric="eval/loss")


def setting(frame, name="lr"):
    mattered = sweeps.analyze(frame).to_dict()["mattered"]
    return next(importance for importance in mattered if importance["setting"] == name)


def test_the_optimum_is_a_range_and_the_rate_at_which_runs_diverge_is_named():
    found = setting(valley(4.8, diverges_from=6))
    assert (found["best_range"], found["at_edge"], found["diverges_at"]) == ([16, 32], None, 64)
    sharp = valley(4).assign(value=lambda rows: rows["value"] + 0.1 * ~rows["candidate"].str.startswith("lr=16,"))
    assert (setting(sharp)["best_level"], setting(sharp)["best_range"]) == ("16", [8, 32])


@pytest.mark.parametrize(("best", "edge", "beyond"), [(10, "high", "256,512,1024"), (-2, "low", None)])
def test_an_optimum_at_the_edge_comes_with_the_levels_that_extend_the_grid(best, edge, beyond):
    document = report_of_panel("", panel_of_frame(valley(best), Question()))
    [found] = [importance for importance in document.data["mattered"] if importance["setting"] == "lr"]
    assert found["at_edge"] == (edge if beyond else None)  # no whole number lies below 1
    assert beyond is None or beyond in document.next_steps[0].why


def test_a_ridge_is_shown_as_one_and_a_round_valley_is_not():
    ridge = setting(valley(4, slope=1))["ridge"]
    assert ridge["along"] == "size"
    assert [ridge["best_levels"][size] for size in "248"] == ["8", "16", "32"]
    assert "is a ridge" in str(report_of_panel("", panel_of_frame(valley(4, slope=1), Question())).findings)
    assert setting(valley(4))["ridge"] is None


def test_noise_comes_from_near_the_optimum_and_not_from_rough_slopes():
    frame = valley(3)
    is_steep = frame["candidate"].str.match("lr=(128|256),")
    frame.loc[is_steep, "value"] += np.random.default_rng(0).uniform(0, 0.4, is_steep.sum())
    found = {estimate.candidate: estimate for estimate in sweeps.analyze(frame).estimates}
    assert found["lr=8,size=4"].high - found["lr=8,size=4"].mean < 0.01
    assert not any(found[name].near_best for name in frame["candidate"][is_steep])


def test_recipes_are_compared_each_at_its_own_best_rate():
    peaks = {"lora": (4, 10), "full": (1, 0)}
    frame = grid(lambda recipe, lr: peaks[recipe][1] - 8 * abs(lr - peaks[recipe][0]), 3, recipe=peaks, lr=range(1, 5))
    analysis = sweeps.analyze(frame)
    tuned = {row.level: row for row in analysis.tuned}
    assert (tuned["lora"].candidate, tuned["full"].candidate) == ("recipe=lora,lr=4", "recipe=full,lr=1")
    assert (tuned["full"].against, tuned["full"].verdict) == ("lora", "worse")
    assert tuned["full"].diff_low < -10 < tuned["full"].diff_high


def test_unequal_clusters_get_the_jackknife_and_fewer_degrees_of_freedom():
    cluster = np.repeat(range(5), [20, 8, 4, 4, 4])
    values = np.random.default_rng(0).normal(cluster, 1)
    frame = pd.DataFrame({"candidate": "a", "metric": "score", "cluster": cluster, "item": range(40), "value": values})
    [found] = sweeps.analyze(frame).estimates
    without = np.array([values[cluster != left_out].mean() for left_out in range(5)])
    assert found.se == pytest.approx(np.sqrt(0.8 * ((without - values.mean()) ** 2).sum()))
    assert found.high - found.mean == pytest.approx(found.se * stats.t.ppf(0.975, 1 / 0.32 - 1))


def test_a_long_tail_stretches_the_interval_towards_it_and_is_warned_of():
    values = np.random.default_rng(0).lognormal(0, 2.5, 200)
    analysis = sweeps.analyze(pd.DataFrame({"candidate": "a", "metric": "kl", "item": range(200), "value": values}))
    [found] = analysis.estimates
    assert found.high - found.mean > 1.2 * (found.mean - found.low)
    assert "A few items dominate kl" in analysis.warnings[0]


def test_noisy_candidates_do_not_blunt_one_at_the_end_of_its_range(table, rng):
    noisy = {f"c{number}": rng.normal(0.6, 0.05, 3) for number in range(8)}
    analysis = sweeps.analyze(table("recovery", **noisy, perfect=[0.9997, 0.9998, 0.9999]))
    assert [estimate.candidate for estimate in analysis.estimates if estimate.near_best] == ["perfect"]
    assert analysis.winner.low > 0.95


def test_a_random_search_gets_its_noise_and_its_range_from_the_numbers_in_its_names(rng):
    rates = 10 ** rng.uniform(-5, -2, 40)
    optimizers = rng.choice(["adam", "sgd"], 40)
    names = [f"lr={lr:.3g},optimizer={optimizer}" for lr, optimizer in zip(rates, optimizers, strict=True)]
    losses = 2 + 0.2 * np.log10(rates / 3e-4) ** 2 + rng.normal(0, 0.003, 40)
    low, high = setting(pd.DataFrame({"candidate": names, "metric": "loss", "value": losses}))["best_range"]
    assert 1e-4 < low < 3e-4 < high < 1e-3


@pytest.mark.parametrize(
    ("name", "levels", "beyond"),
    [("dropout", [0.1, 0.3, 0.9], []), ("decay", [0, 0.01, 0.1], [1, 10]), ("epochs", [0.5, 0.75, 1], [1.25, 1.5])],
)
def test_a_grid_is_extended_at_its_own_spacing_and_only_to_levels_that_can_be(name, levels, beyond):
    frame = grid(lambda **cell: 50 * levels.index(cell[name]), 3, **{name: levels})
    assert setting(frame, name)["extend_to"] == beyond


def test_two_spellings_of_a_number_are_one_level(table):
    frame = table(**{"lr=1e-3,k=1": [1, 2], "lr=0.001,k=2": [5, 6]})
    assert [(effect.setting, abs(effect.diff)) for effect in sweeps.analyze(frame).effects] == [("k", 4)]
