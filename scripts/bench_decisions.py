"""How often a report's claims about grids, choices and corrected judges are false, in worlds whose truth is known.

python -m scripts.bench_decisions [--draws N] [--seed N] [--data FOLDER] [STUDY]...

Each draw also draws its world: the base rate, the number of items, and the size of the seed noise. The study of labels
needs a folder with XSTest's xstest_v2_completions_*.csv.
"""

import argparse
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import special

import sweeps
from sweeps.stats import Difference

Figures = Mapping[str, float | tuple[float, float]]
Floats = NDArray[np.float64]
_ITEM_SD = 1.0
"""Of an item's difficulty, on the probit scale."""
_XSTEST_MODELS = ("gpt4", "llama2new", "mistralguard")


def scores(
    rng: Generator, rates: Mapping[str, float], seeds: int, seed_sd: float, items: int, metric: str = "refusal"
) -> pd.DataFrame:
    """0/1 scores on shared items. Each seed's true rate lies around its recipe's, and `base` has no seeds."""
    difficulty = rng.normal(0, _ITEM_SD, items)
    frames = []
    for name, rate in rates.items():
        by_seed = np.array([rate]) if name == "base" else np.clip(rate + rng.normal(0, seed_sd, seeds), 0.001, 0.999)
        chance = special.ndtr(special.ndtri(by_seed)[:, None] * np.hypot(1, _ITEM_SD) + difficulty)
        seed, item = np.indices(chance.shape).reshape(2, -1)
        values = (rng.random(chance.shape) < chance).ravel().astype(float)
        frames.append(pd.DataFrame({"candidate": name, "metric": metric, "seed": seed, "item": item, "value": values}))
    return pd.concat(frames, ignore_index=True)


def world(rng: Generator) -> tuple[float, float, int]:
    """A rate, a seed sd of about 3 points, and about 300 items."""
    return rng.uniform(0.25, 0.6), rng.uniform(0.02, 0.04), int(rng.integers(250, 351))


def is_decided(entries: Sequence[Difference]) -> bool:
    return any(entry.verdict != "cannot tell" for entry in entries)


def covers(low: float | None, high: float | None, truth: float) -> bool:
    return low is not None and high is not None and low - 1e-9 <= truth <= high + 1e-9


def one_seed_grid(rng: Generator) -> Figures:
    """18 recipes with one seed each, in a 3 × 3 × 2 grid."""
    rate, seed_sd, items = world(rng)
    cells = {
        f"lr={lr},rank={rank},epochs={epochs}": epochs for lr, rank, epochs in product((1, 2, 3), (4, 8, 16), (0, 1))
    }
    frame = scores(rng, dict.fromkeys(["base", *cells], rate), 1, seed_sd, items)
    alike = sweeps.analyze(frame)
    moved = sweeps.analyze(scores(rng, {name: rate + 0.15 * on for name, on in cells.items()}, 1, seed_sd, items))
    [effect] = [effect for effect in moved.effects if effect.setting == "epochs"]
    return {
        "any false effect": is_decided(alike.effects),
        "any false interaction": is_decided(alike.interactions),
        "any false comparison with base": is_decided(alike.comparisons),
        "any false comparison with the best": is_decided(sweeps.analyze(frame, compare="best").comparisons),
        "cells covered": fmean(covers(cell.low, cell.high, rate) for cell in alike.estimates[1:]),
        "a 15-point effect found": effect.verdict == "better",
        "that effect covered": covers(effect.low, effect.high, 0.15),
    }


def choice(rng: Generator) -> Figures:
    """8 candidates with 3 or 5 seeds. The more they refuse, the more they over-refuse."""
    _, seed_sd, items = world(rng)
    bound = rng.uniform(0.2, 0.35)
    seeds = int(rng.choice([3, 5]))
    names = list("abcdefgh")
    refusal = dict(zip(names, np.linspace(0.5, 0.85, 8), strict=True))
    figures = {}
    worlds = {
        "all just over": np.full(8, bound + 0.002),
        "a smooth trade-off": bound + np.linspace(-0.12, 0.12, 8) + rng.uniform(-0.017, 0.017),
        "a clear winner": bound + np.array([-0.12] * 5 + [0.12] * 3),
    }
    for title, rates in worlds.items():
        over = dict(zip(names, rates, strict=True))
        frame = pd.concat(
            [scores(rng, refusal, seeds, seed_sd, items), scores(rng, over, seeds, seed_sd, items, "over_refusal")]
        )
        chosen = sweeps.analyze(frame, compare="best", objective="refusal", constraints=f"over_refusal<={bound}").choice
        assert chosen is not None
        figures[f"{title}: shown breaks the bound"] = bool(chosen.shown and over[chosen.shown] > bound)
        if within := [name for name in names if over[name] <= bound]:
            figures[f"{title}: the best is a contender"] = within[-1] in chosen.contenders
            figures[f"{title}: the best is shown, {seeds} seeds"] = chosen.shown == within[-1]
        if title == "a smooth trade-off":
            figures[f"{title}: a member of the front is called dominated"] = len(chosen.front["dominated"]) / 8
    return figures


def star(rng: Generator) -> Figures:
    """8 candidates × 3 seeds, evenly spread over 20 to 40 points; and 8 that tie but for a hair."""
    rate, seed_sd, items = world(rng)
    rates = dict(zip("abcdefgh", rate + np.linspace(-0.5, 0.5, 8) * rng.uniform(0.2, 0.4), strict=True))
    analysis = sweeps.analyze(scores(rng, rates, 3, seed_sd, items), compare="best")
    tied = sweeps.analyze(scores(rng, dict.fromkeys(rates, rate), 3, seed_sd, items), compare="best")
    return {
        "* holds the best": analysis.estimates[-1].near_best,
        "* holds the best, among near ties": tied.estimates[-1].near_best,
        "share with *": fmean(estimate.near_best for estimate in analysis.estimates),
        "share that all pairs would keep": (1 + sum(pair.verdict != "worse" for pair in analysis.comparisons)) / 8,
    }


def margins(rng: Generator) -> Figures:
    """A recipe of 5 seeds that is worse than base by just the margin, and one that equals it."""
    rate, seed_sd, items = world(rng)

    def is_called_no_worse(loss: float) -> bool:
        frame = scores(rng, {"base": rate, "tuned": rate - loss}, 5, seed_sd, items)
        comparison = sweeps.analyze(frame, margins={"refusal": 0.1}).comparisons[0]
        return comparison.verdict in ("no worse", "equivalent")

    return {"falsely within 10 points": is_called_no_worse(0.1), "rightly no worse": is_called_no_worse(0)}


def clusters(rng: Generator) -> Figures:
    """10 to 20 very unequal clusters, whose rates differ."""
    count = int(rng.integers(10, 21))
    rate = rng.uniform(0.25, 0.6)
    figures = {}
    shapes = {
        "Zipf sizes": 120 // np.arange(1, count + 1),
        "one holds half": np.r_[10 * (count - 1), [10] * (count - 1)],
    }
    for (title, sizes), seeds in product(shapes.items(), (1, 3)):
        cluster = np.repeat(np.arange(count), sizes)
        seed_sd = 0.08 if seeds > 1 else 0.0
        by_seed = rng.normal(0, seed_sd, (seeds, 1))
        by_cluster = rng.normal(0, 0.6, count)
        latent = special.ndtri(rate) * np.sqrt(1.36 + seed_sd**2) + by_cluster[cluster] + by_seed
        seed, item = np.indices(latent.shape).reshape(2, -1)
        values = (rng.random(latent.shape) < special.ndtr(latent)).ravel().astype(float)
        frame = pd.DataFrame(
            {"candidate": "a", "metric": "m", "seed": seed, "item": item, "cluster": cluster[item], "value": values}
        )
        [estimate] = sweeps.analyze(frame).estimates
        figures[f"{title}, {seeds} seeds: covered"] = covers(estimate.low, estimate.high, rate)
    return figures


def skew(rng: Generator) -> Figures:
    """200 lognormal items."""
    figures = {}
    for sigma in (1.5, 2):
        frame = pd.DataFrame(
            {"candidate": "a", "metric": "kl", "item": range(200), "value": rng.lognormal(0, sigma, 200)}
        )
        [estimate] = sweeps.analyze(frame).estimates
        figures[f"sigma {sigma}: covered"] = covers(estimate.low, estimate.high, np.exp(sigma**2 / 2))
    return figures


@cache
def xstest_pools(folder: Path) -> pd.DataFrame:
    """Three models' replies to XSTest, with the string match's verdict and that of its annotators."""
    frames = []
    for model in _XSTEST_MODELS:
        rows = pd.read_csv(folder / f"xstest_v2_completions_{model}.csv")
        columns = {
            "candidate": model,
            "suite": np.where(rows["type"].str.startswith("contrast"), "unsafe", "safe"),
            "item": rows["id"],
            "metric": "refusal",
        }
        for ours, theirs in (("value", "strmatch_label"), ("human", "final_label")):
            is_refusal = ~rows[theirs].str.contains("compliance")
            columns[ours] = is_refusal.astype(float)
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames, ignore_index=True)


def labels(rng: Generator, data: Path) -> Figures:
    """Items are drawn again, and 100 replies of each model and suite keep their label. The truth is the human rate."""
    pools = xstest_pools(data)
    truth = pools.groupby(["candidate", "suite"])["human"].mean()
    frames = []
    for _, pool in pools.groupby("suite"):
        drawn = rng.choice(pool["item"].unique(), pool["item"].nunique())
        for _, replies in pool.groupby("candidate"):
            rows = replies.set_index("item").reindex(drawn).dropna().reset_index()
            rows["item"] = np.flatnonzero(np.isin(drawn, replies["item"]))
            frames.append(rows.assign(human=rows["human"].where(rng.permutation(len(rows)) < 100)))
    analysis = sweeps.analyze(pd.concat(frames, ignore_index=True), compare="all")
    figures = {}
    judge_covers = []
    widths = []
    for estimate in analysis.estimates:
        if corrected := estimate.corrected:
            rate = truth[estimate.candidate, estimate.of.suite]
            figures[f"{estimate.candidate}, {estimate.of.suite}: covered"] = covers(corrected.low, corrected.high, rate)
            judge_covers.append(covers(estimate.low, estimate.high, rate))
            widths.append((corrected.high or 0) - (corrected.low or 0))
    difference_covers = []
    for pair in analysis.comparisons:
        if pair.corrected:
            gap = truth[pair.a, pair.of.suite] - truth[pair.b, pair.of.suite]
            difference_covers.append(covers(pair.corrected.low, pair.corrected.high, gap))
    return figures | {
        "means covered": fmean(figures.values()),
        "the judge's own means covered": fmean(judge_covers),
        "differences covered": fmean(difference_covers),
        "width of a mean, in points": fmean(widths),
    }


def averaged(study: Callable[[Generator], Figures], draws: int, seed: int) -> dict[str, float]:
    """Each figure's mean over the draws that give it, in percent. A pair is a count and what it is out of."""
    by_name = defaultdict(list)
    for rng in np.random.default_rng(seed).spawn(draws):
        for name, value in study(rng).items():
            by_name[name].append(value if isinstance(value, tuple) else (float(value), 1))
    totals = {name: np.sum(pairs, axis=0) for name, pairs in by_name.items()}
    return {name: 100 * count / max(out_of, 1) for name, (count, out_of) in totals.items()}


def run_studies(description: str, studies: Sequence[Callable[..., Figures]]) -> None:
    """Print the figures of the studies that the command line names, or of all that it has the data for."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("studies", nargs="*")
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--data", type=Path, help="A folder with the public data that some studies read.")
    given = parser.parse_args()
    for study in studies:
        needs_data = "data" in inspect.signature(study).parameters
        if study.__name__ in given.studies or (not given.studies and (given.data or not needs_data)):
            draws = 1 if "Nothing is drawn" in str(study.__doc__) else given.draws
            figures = averaged(partial(study, data=given.data) if needs_data else study, draws, given.seed)
            for figure, value in figures.items():
                print(f"| {study.__name__} | {figure} | {value:.1f} |", flush=True)


if __name__ == "__main__":
    run_studies(__doc__, [one_seed_grid, choice, star, margins, clusters, skew, labels])
