"""How often a report finds what is there, and how often it claims what is not, in worlds whose truth is known.

python -m scripts.bench_answers [--draws N] [--seed N] [STUDY]...
"""

from collections.abc import Mapping, Sequence
from itertools import product
from statistics import fmean

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import special

import sweeps
from scripts.bench_decisions import Figures, Floats, covers, is_decided, run_studies
from sweeps.stats import Analysis

_ITEM_SD = 1.0
_OWN_ITEM_SD = 0.4
"""Of how much harder an item is for one candidate than for the others, on the probit scale."""
_GRID = [f"lr={lr},rank={rank}" for lr, rank in product((1e-4, 3e-4, 1e-3, 3e-3), (4, 16, 64))]


def table(rng: Generator, runs: Mapping[str, Floats], items: int, per_cluster: int = 1) -> pd.DataFrame:
    """The scores of runs with these true rates: 0 or 1 on shared items, or with no items the rates themselves."""
    owners = np.repeat(np.arange(len(runs)), [len(rates) for rates in runs.values()])
    seeds = np.concatenate([np.arange(len(rates)) for rates in runs.values()])
    values = np.concatenate(list(runs.values())).clip(0.001, 0.999)[:, None]
    if items:
        shared = rng.normal(0, _ITEM_SD, items // per_cluster).repeat(per_cluster)
        by_candidate = rng.normal(0, _OWN_ITEM_SD, (len(runs), items // per_cluster)).repeat(per_cluster, 1)
        latent = special.ndtri(values) * np.sqrt(1 + _ITEM_SD**2 + _OWN_ITEM_SD**2) + shared + by_candidate[owners]
        values = (rng.normal(size=latent.shape) < latent).astype(float)
    run, item = np.indices(values.shape).reshape(2, -1)
    candidate = pd.Categorical.from_codes(owners[run], list(runs))
    columns = {"candidate": candidate, "seed": seeds[run], "item": item, "value": values.ravel(), "metric": "accuracy"}
    return pd.DataFrame(columns)


def sweep(rng: Generator, base: float, rates: Mapping[str, float], seeds: int, seed_sd: float) -> dict[str, Floats]:
    return {"base": np.array([base])} | {name: rng.normal(rate, seed_sd, seeds) for name, rate in rates.items()}


def _named(count: int) -> list[str]:
    return [f"c{number}" for number in range(count)]


def _discoveries(title: str, analysis: Analysis, gains: Mapping[str, float]) -> dict[str, float]:
    decided = [pair for pair in analysis.comparisons if pair.verdict != "cannot tell"]
    false = [pair for pair in decided if pair.verdict == "worse" or not gains[pair.a]]
    return {
        f"{title}: found": (len(decided) - len(false)) / sum(map(bool, gains.values())),
        f"{title}: false among verdicts": len(false) / max(len(decided), 1),
    }


def power(rng: Generator) -> Figures:
    """12 candidates × 3 seeds, 500 items and a seed sd of 2 points. A third gain 10 points, or only one does."""
    rate = rng.uniform(0.25, 0.6)
    figures = {}
    for title, count in (("a third gain", 4), ("one gains", 1)):
        gains = dict(zip(_named(12), [0.1] * count + [0.0] * (12 - count), strict=True))
        runs = sweep(rng, rate, {name: rate + gain for name, gain in gains.items()}, 3, 0.02)
        figures |= _discoveries(title, sweeps.analyze(table(rng, runs, 500)), gains)
    return figures


def power_of_300(rng: Generator) -> Figures:
    """300 candidates × 3 seeds, 200 items and a seed sd of 2 points. Two thirds gain 10 to 30 points."""
    rate = rng.uniform(0.25, 0.5)
    gains = dict(zip(_named(300), [*rng.uniform(0.1, 0.3, 200), *[0.0] * 100], strict=True))
    runs = sweep(rng, rate, {name: rate + gain for name, gain in gains.items()}, 3, 0.02)
    return _discoveries("300 × 3", sweeps.analyze(table(rng, runs, 200)), gains)


def power_in_a_grid(rng: Generator) -> Figures:
    """A 4 × 3 grid, 300 items and a seed sd of 3 points. One rank gains 20 points, or only one cell does."""
    rate = rng.uniform(0.25, 0.5)
    figures = {}
    winners = {"one rank gains": _GRID[int(rng.integers(3)) :: 3], "one cell gains": [rng.choice(_GRID)]}
    for (title, names), seeds in product(winners.items(), (1, 2, 3)):
        gains = {name: 0.2 if name in names else 0.0 for name in _GRID}
        runs = sweep(rng, rate, {name: rate + gain for name, gain in gains.items()}, seeds, 0.03)
        analysis = sweeps.analyze(table(rng, runs, 300))
        figures |= _discoveries(f"{title}, {seeds} seeds", analysis, gains)
        cells = analysis.estimates[1:]
        figures[f"{title}, {seeds} seeds: covered"] = fmean(
            covers(cell.low, cell.high, rate + gains[cell.candidate]) for cell in cells
        )
    return figures


def _equal_runs(rng: Generator, kind: str, seeds: int) -> tuple[float, Floats]:
    """The true mean of 12 equal recipes, and their runs' rates."""
    noise = rng.normal(0, 0.015, (12, seeds))
    if kind == "heavy tails":
        noise = 0.015 * rng.standard_t(3, (12, seeds))
    elif kind == "a quarter have 10 times the variance":
        noise[3:6] *= 10**0.5
    elif kind == "one has 100 times the variance":
        noise[rng.integers(12)] *= 10
    elif kind == "one run in ten collapses":
        return 0.6, noise + np.where(rng.random((12, seeds)) < 0.1, 0.15, 0.65)
    return 0.5, noise + 0.5


def equal_recipes(rng: Generator, names: Sequence[str] = tuple(_named(12)), counts: Sequence[int] = (3,)) -> Figures:
    """Any false verdict among 12 recipes that equal the base, with 300 items or with none."""
    kinds = ["equal noise", "a quarter have 10 times the variance", "one has 100 times the variance", "heavy tails"]
    figures = {}
    for kind, seeds, items in product([*kinds, "one run in ten collapses"], counts, (0, 300)):
        truth, rates = _equal_runs(rng, kind, seeds)
        runs = {"base": np.array([truth])} | dict(zip(names, rates, strict=True))
        analysis = sweeps.analyze(table(rng, runs, items))
        figures[f"{kind}, {seeds} seeds, {items} items"] = is_decided(analysis.comparisons)
        if kind == kinds[1] and not items:
            noisy = [estimate for estimate in analysis.estimates if estimate.candidate in names[3:6]]
            covered = fmean(covers(estimate.low, estimate.high, truth) for estimate in noisy)
            figures[f"{kind}, {seeds} seeds: those are covered"] = covered
    return figures


def equal_cells(rng: Generator) -> Figures:
    """The same in a 4 × 3 grid, where the noisy quarter is one learning rate."""
    return equal_recipes(rng, _GRID, (1, 2, 3))


def winner(rng: Generator) -> Figures:
    """What the report says to expect of its winner: 3 seeds, 300 items and a seed sd of 3 points."""
    worlds = {
        "24 tie": np.zeros(24),
        "200 tie": np.zeros(200),
        "200 with a true sd of 3": rng.normal(0, 0.03, 200),
        "24, one of them 15 ahead": np.r_[0.15, np.zeros(23)],
    }
    rate = rng.uniform(0.35, 0.6)
    figures = {}
    for title, gains in worlds.items():
        rates = dict(zip(_named(len(gains)), rate + gains, strict=True))
        runs = {name: rng.normal(truth, 0.03, 3) for name, truth in rates.items()}
        pick = sweeps.analyze(table(rng, runs, 300), compare="best").winner
        assert pick is not None
        figures[f"{title}: covered"] = covers(pick.low, pick.high, rates[pick.candidate])
        figures[f"{title}: bias"] = pick.mean - rates[pick.candidate]
    return figures


def picks(rng: Generator) -> Figures:
    """Other picks among ties: of a one-seed grid, of 10 steps, of 12 categories, and of a recipe's 12 settings."""
    rate = rng.uniform(0.35, 0.6)
    cells = [f"lr={10**lr:g},rank={2**rank}" for lr, rank in product(range(-8, -2), range(6))]
    of_grid = sweeps.analyze(table(rng, {name: rng.normal(rate, 0.03, 1) for name in cells}, 300)).winner
    steps = table(rng, {str(step): rng.normal(rate, 0.03, 3) for step in range(1, 11)}, 300)
    of_steps = sweeps.analyze(steps.assign(step=steps["candidate"].astype(int), candidate="tuned")).winner
    lone = table(rng, {"tuned": rng.normal(rate, 0.01, 3)}, 480)
    [worst] = sweeps.analyze(lone.assign(category=lone["item"] % 12), by="category").worst
    assert of_grid is not None and of_steps is not None
    figures = {"the worst category: covered": covers(worst.low, worst.high, rate)}
    for title, pick in (("a one-seed grid", of_grid), ("the best step", of_steps)):
        figures |= {f"{title}: covered": covers(pick.low, pick.high, rate), f"{title}: bias": pick.mean - rate}
    peak = {f"B,lr={lr}": rate - drop for lr, drop in ((1, 0.1), (2, 0), (4, 0.1))}
    rivals = {
        "12 settings equal to B's best": (0.0, {f"A,lr={2**lr}": rate for lr in range(12)}),
        "a peak 10 points over B's": (0.1, {name.replace("B", "A"): truth + 0.1 for name, truth in peak.items()}),
    }
    for title, (gap, rates) in rivals.items():
        runs = {name: rng.normal(truth, 0.03, 3) for name, truth in (rates | peak).items()}
        [trailing] = [row for row in sweeps.analyze(table(rng, runs, 500)).tuned if row.verdict]
        sign = 1 if trailing.level == "A" else -1
        figures[f"{title}: covered"] = covers(trailing.diff_low, trailing.diff_high, sign * gap)
        figures[f"{title}: bias"] = sign * (trailing.diff or 0) - gap
        figures[f"{title}: B is called worse"] = trailing.level == "B" and trailing.verdict == "worse"
    return figures


def looks(rng: Generator) -> Figures:
    """Two equal fine-tunes, 500 items and a seed sd of 4 points, tested again as seeds are added; and 10 steps."""
    rate = rng.uniform(0.35, 0.6)
    frame = table(rng, {name: rng.normal(rate, 0.04, 10) for name in "AB"}, 500)
    first_p = sweeps.analyze(frame[frame["seed"] < 3]).comparisons[0].p
    figures = {}
    for schedule in ((3, 10), (3, 5, 10), tuple(range(3, 11))):
        is_false = (first_p or 1) < 0.05
        for look, seeds in enumerate(schedule[1:], start=1):
            is_false |= is_decided(sweeps.analyze(frame[frame["seed"] < seeds], earlier_looks=look).comparisons)
        figures[f"looks at {', '.join(map(str, schedule))} seeds: any false verdict"] = is_false
    steps = table(rng, {"base": np.array([rate])} | {str(n): rng.normal(rate, 0.03, 3) for n in range(1, 11)}, 300)
    is_base = steps["candidate"] == "base"
    steps = steps.assign(step=steps["candidate"].where(~is_base), candidate=np.where(is_base, "base", "tuned"))
    return figures | {"10 steps: any false verdict": is_decided(sweeps.analyze(steps).comparisons)}


def undeclared_clusters(rng: Generator) -> Figures:
    """Two equal recipes with 3 seeds, on 75 requests × 4 wrappers with running ids, or on 300 unrelated items."""
    rate = rng.uniform(0.35, 0.6)
    runs = {name: rng.normal(rate, 0.01, 3) for name in "AB"}
    grouped = sweeps.analyze(table(rng, runs, 300, per_cluster=4))
    return {
        "found": "score alike" in str(grouped.notes),
        "covered": fmean(covers(estimate.low, estimate.high, rate) for estimate in grouped.estimates),
        "a false verdict": is_decided(grouped.comparisons),
        "found among unrelated items": "score alike" in str(sweeps.analyze(table(rng, runs, 300)).notes),
    }


def valleys(rng: Generator) -> Figures:
    """A loss over 9 rates × 4 ranks with one seed a cell. Its valley is lopsided, and the highest rate diverges."""
    best = rng.uniform(2.5, 5.5)
    rows = []
    noise_sd = rng.uniform(0.002, 0.01)
    for place, rank in product(range(9), range(4)):
        distance = place - best
        truth = 2.5 - 0.01 * rank + 0.02 * distance**2 * (2 if distance > 0 else 1)
        value = rng.uniform(6, 9) if place == 8 else rng.normal(truth, noise_sd)
        rows.append((f"lr={3**place},rank={4**rank}", value, truth))
    frame = pd.DataFrame(rows, columns=["candidate", "value", "truth"])
    truths = frame.set_index("candidate")["truth"]
    analysis = sweeps.analyze(frame.drop(columns="truth").assign(metric="loss"))
    [rates] = [setting for setting in analysis.mattered if setting.setting == "lr"]
    sound = [cell for cell in analysis.estimates if cell.seeds]
    assert rates.best_range is not None and analysis.winner is not None
    return {
        "cells covered": fmean(covers(cell.low, cell.high, truths[cell.candidate]) for cell in sound),
        "the winner covered": covers(analysis.winner.low, analysis.winner.high, truths[analysis.winner.candidate]),
        "the range holds the optimum": covers(*rates.best_range, 3**best),
        "the best cell has a *": next(cell.near_best for cell in sound if cell.candidate == truths.idxmin()),
        "cells with a *": fmean(cell.near_best for cell in analysis.estimates),
        "just the diverged runs are found": len(sound) == 32,
    }


def skewed_seeds(rng: Generator) -> Figures:
    """One lognormal KL divergence a seed, whose log has an sd of 1."""
    figures = {}
    for seeds in (3, 10):
        frame = pd.DataFrame(
            {"candidate": "a", "metric": "kl", "seed": range(seeds), "value": rng.lognormal(size=seeds)}
        )
        [estimate] = sweeps.analyze(frame).estimates
        figures[f"{seeds} seeds: covered"] = covers(estimate.low, estimate.high, np.exp(0.5))
    return figures


STUDIES = [power, power_of_300, power_in_a_grid, equal_recipes, equal_cells, winner, picks, looks]
STUDIES += [undeclared_clusters, valleys, skewed_seeds]

if __name__ == "__main__":
    run_studies(__doc__, STUDIES)
