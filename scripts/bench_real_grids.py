"""What a report makes of four public sets of grids, against what their other runs show.

python -m scripts.bench_real_grids --data FOLDER [--draws N] [--seed N] [STUDY]...

The folder has step_law_runs.csv, tinker_lora_sweep.csv, bert_grids.csv.xz and translation_grid.csv.xz.
"""

from functools import cache
from itertools import combinations
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
from numpy.random import Generator

import sweeps
from scripts.bench_decisions import Figures, covers, is_decided, run_studies

_LARGE_GAP = 0.15
_DIVERGED_LOSS = 4
_read = cache(pd.read_csv)


def names_of(rows: pd.DataFrame, *settings: str) -> list[str]:
    return [",".join(f"{key}={row[key]}" for key in settings) for row in rows[list(settings)].to_dict("records")]


def step_law(_: Generator, data: Path) -> Figures:
    """Eight grids of learning rate × batch size, with one run a cell. Nothing is drawn."""
    cells = []
    half_widths = []
    for _, grid in _read(data / "step_law_runs.csv").groupby(["N", "D"]):
        frame = pd.DataFrame({"candidate": names_of(grid, "lr", "bs"), "value": grid["smooth loss"]})
        estimates = sweeps.analyze(frame.assign(metric="smooth loss")).estimates
        best = min(estimates, key=lambda estimate: estimate.mean or 0)
        half_widths.append(((best.high or 0) - (best.low or 0)) / 2)
        cells += estimates
    return {
        "cells with a *": fmean(cell.near_best for cell in cells),
        "the best cell's half-width, at most, in hundredths": max(half_widths),
        "diverged runs found": fmean(cell.diverged for cell in cells if (cell.mean or 0) > _DIVERGED_LOSS),
        "other runs called diverged": fmean(cell.diverged for cell in cells if (cell.mean or 0) <= _DIVERGED_LOSS),
    }


def tinker(_: Generator, data: Path) -> Figures:
    """35 grids of LoRA rate × rank. Nothing is drawn."""
    at_edge = []
    stars = []
    for _, grid in _read(data / "tinker_lora_sweep.csv").groupby("model"):
        frame = pd.DataFrame({"candidate": names_of(grid, "lr", "rank"), "value": grid["nll"], "metric": "nll"})
        analysis = sweeps.analyze(frame.assign(seed=frame.groupby("candidate").cumcount()), uneven_seeds=True)
        at_edge.append(any(setting.setting == "rank" and setting.at_edge == "high" for setting in analysis.mattered))
        stars += [estimate.near_best for estimate in analysis.estimates]
    return {"models whose best rank may lie above the grid": fmean(at_edge), "cells with a *": fmean(stars)}


def bert(rng: Generator, data: Path) -> Figures:
    """A task's 18 cells, with runs drawn from each cell's 50. The truth is the mean of all 50."""
    rows = _read(data / "bert_grids.csv.xz")
    grid = rows[rows["task"] == rng.choice(rows["task"].unique())]
    names = names_of(grid, "pretrain", "m", "n")
    pools = grid.iloc[:, 5:].to_numpy() / grid[["n"]].to_numpy()
    truths = dict(zip(names, pools.mean(1), strict=True))
    large = sum(abs(first - second) > _LARGE_GAP for first, second in combinations(truths.values(), 2))

    def drawn(owners: list[str], pools: np.ndarray, seeds: int) -> pd.DataFrame:
        values = np.take_along_axis(pools, rng.integers(50, size=(len(pools), seeds)), 1)
        columns = {"candidate": np.repeat(owners, seeds), "seed": np.tile(range(seeds), len(owners))}
        return pd.DataFrame(columns | {"metric": "accuracy", "value": values.ravel()})

    figures = {}
    for seeds in (1, 2, 3, 5):
        analysis = sweeps.analyze(drawn(names, pools, seeds), compare="all")
        decided = [pair for pair in analysis.comparisons if pair.verdict != "cannot tell"]
        gaps = [(truths[pair.a] - truths[pair.b], pair) for pair in decided]
        shown = sum(abs(gap) > _LARGE_GAP and gap * pair.diff > 0 for gap, pair in gaps)
        has_wrong_sign = [gap * pair.diff < 0 for gap, pair in gaps]
        cells = [cell for cell in analysis.estimates if cell.seeds]
        best = max(truths, key=truths.__getitem__)
        covered = fmean(covers(cell.low, cell.high, truths[cell.candidate]) for cell in cells)
        figures[f"{seeds} seeds: covered"] = covered
        figures[f"{seeds} seeds: verdicts of the wrong sign"] = fmean(has_wrong_sign or [0])
        figures[f"{seeds} seeds: gaps over 15 points shown"] = (shown, large)
        figures[f"{seeds} seeds: the best has a *"] = any(cell.near_best for cell in cells if cell.candidate == best)
        if winner := analysis.winner:
            figures[f"{seeds} seeds: the winner covered"] = covers(winner.low, winner.high, truths[winner.candidate])
            figures[f"{seeds} seeds: the winner's bias"] = winner.mean - truths[winner.candidate]
    equal = (pools - pools.mean(1, keepdims=True) + 0.5).clip(0, 1)
    base = pd.DataFrame({"candidate": ["base"], "seed": 0, "metric": "accuracy", "value": 0.5})
    for seeds in (2, 3):
        analysis = sweeps.analyze(pd.concat([base, drawn(names, equal, seeds)], ignore_index=True))
        figures[f"{seeds} seeds, each cell moved to one mean: any false verdict"] = is_decided(analysis.comparisons)
    return figures


def translation(rng: Generator, data: Path) -> Figures:
    """108 cells with one seed, on 300 sentences. Their other seeds, on all sentences, stand in for the truth.

    That is noisy too, so each cell's interval is widened by the noise of a mean of two more runs.
    """
    wide = _read(data / "translation_grid.csv.xz").iloc[:, 1:]
    values = wide.to_numpy(float).T.reshape(-1, 3, len(wide))
    names = [column.partition("|")[0] for column in wide.columns[::3]]
    chosen = rng.integers(3, size=len(names))
    means = values.mean(2)
    others = (means.sum(1) - means[np.arange(len(names)), chosen]) / 2
    their_half_width = 1.96 * np.sqrt(means.var(1, ddof=1).mean() / 2)
    scores = values[np.arange(len(names)), chosen][:, rng.integers(len(wide), size=300)]
    frame = pd.DataFrame({"candidate": np.repeat(names, 300), "item": np.tile(range(300), len(names))})
    analysis = sweeps.analyze(frame.assign(metric="ter", value=scores.ravel()))
    truths = dict(zip(names, others, strict=True))

    def holds(name: str, mean: float | None, low: float | None, high: float | None) -> bool:
        assert mean is not None and low is not None and high is not None
        reach = high - mean if truths[name] > mean else mean - low
        return abs(truths[name] - mean) <= np.hypot(reach, their_half_width)

    winner = analysis.winner
    assert winner is not None
    return {
        "covered": fmean(holds(cell.candidate, cell.mean, cell.low, cell.high) for cell in analysis.estimates),
        "cells with a *": fmean(cell.near_best for cell in analysis.estimates),
        "the winner covered": holds(winner.candidate, winner.mean, winner.low, winner.high),
        "the winner's bias, in points of TER": (winner.mean - truths[winner.candidate]) / 100,
    }


if __name__ == "__main__":
    run_studies(__doc__, [step_law, tinker, bert, translation])
