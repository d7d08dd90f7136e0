"""How often intervals hold the truth, and how wide they are. Prints the tables of docs/evidence/statistics.md.

.venv/bin/python -m scripts.bench_coverage [DRAWS]
"""

import sys
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from scipy import special

import sweeps
from scripts.simulated import Scores, Simulated
from sweeps.core import derive_seed

DESIGNS = [
    Simulated("even", 2, 20, 0.5),
    Simulated("even", 2, 60, 0.01),
    Simulated("even", 3, 24, 0.15),
    Simulated("even", 3, 40, 0.05, graded=True, per_cluster=4),
    Simulated("even", 3, 40, 0.15, graded=True, per_cluster=4, missing=0.15),
    Simulated("even", 3, 100, 0.3, generations=1, judge_passes=1),
    Simulated("even", 5, 20, 0.1),
    Simulated("even", 5, 200, 0.2, missing=0.15),
    Simulated("even", 10, 1000, 0.01, generations=1, judge_passes=1),
    Simulated("seed", 2, 200, 0.3),
    Simulated("seed", 2, 500, 0.05, graded=True, generations=1),
    Simulated("seed", 3, 300, 0.1),
    Simulated("seed", 3, 300, 0.3, graded=True, missing=0.15),
    Simulated("seed", 3, 1000, 0.01, generations=1, judge_passes=1),
    Simulated("seed", 3, 1000, 0.5, generations=1, judge_passes=1),
    Simulated("seed", 5, 300, 0.1, graded=True),
    Simulated("seed", 5, 1000, 0.3, generations=1, judge_passes=1),
    Simulated("seed", 10, 200, 0.05, judge_passes=1),
    Simulated("seed", 10, 200, 0.2, judge_passes=1),
    Simulated("cluster", 2, 20, 0.3, per_cluster=4, missing=0.15),
    Simulated("cluster", 3, 40, 0.1, graded=True, per_cluster=4),
    Simulated("cluster", 5, 100, 0.2, per_cluster=2),
    Simulated("cluster", 10, 25, 0.05, per_cluster=4, judge_passes=1),
    Simulated("item", 2, 100, 0.1, graded=True),
    Simulated("item", 3, 20, 0.01),
    Simulated("item", 3, 20, 0.5),
    Simulated("item", 3, 200, 0.1, missing=0.15),
    Simulated("item", 5, 24, 0.15, graded=True),
    Simulated("item", 10, 60, 0.02),
    Simulated("item", 10, 100, 0.3),
    Simulated("seed × item", 2, 50, 0.2, missing=0.15),
    Simulated("seed × item", 3, 100, 0.1),
    Simulated("seed × item", 5, 500, 0.5, graded=True, judge_passes=1),
    Simulated("generation", 2, 100, 0.01, generations=4, judge_passes=1),
    Simulated("generation", 3, 50, 0.3),
    Simulated("generation", 5, 100, 0.1, graded=True, missing=0.15),
    Simulated("judge", 3, 40, 0.15, graded=True, per_cluster=4, generations=1, judge_passes=4),
    Simulated("judge", 5, 20, 0.1, generations=1, judge_passes=4),
    Simulated("judge", 10, 50, 0.05, generations=1, missing=0.15),
]
CAPABILITY = {"base": 0.7, "A": 0.68, "B": 0.64}
COMPOSITES = {
    "harmonic": {"kind": "harmonic", "of": ["asr", "capability"]},
    "net": {"kind": "net_improvement", "gain": "asr", "bands": {"capability": 0.02}},  # A sits on the kink
    "sum": {"kind": "weighted_sum", "weights": {"asr": -2, "capability": 1}},
}
OURS = ["mean", "base", "A - base", "B - A", "harmonic", "net", "sum", "harmonic B - A", "net B - A"]
OTHERS = ["judge passes", "seed means", "clustered SE", "starting point"]


def measure(design: Simulated, draws: int) -> dict[str, tuple[float, float]]:
    """For each interval: the share that held the truth, and the median width over 3.92 true standard errors."""
    rng = np.random.default_rng(derive_seed(str(design)))
    asr = {"base": min(1.5 * design.rate, 0.6), "A": design.rate, "B": 1.2 * design.rate}
    truths = _truths(asr)
    by_name = defaultdict(list)
    for _ in range(draws):
        drawn = {"asr": design.draw(rng, asr), "capability": design.draw(rng, CAPABILITY)}
        analysis = sweeps.analyze(design.frame(drawn), compare="all", composites=COMPOSITES)
        means = {(e.of.metric.name, e.candidate): (e.mean, e.low, e.high) for e in analysis.estimates}
        diffs = {(c.of.metric.name, c.a, c.b): (c.diff, c.low, c.high) for c in analysis.comparisons}
        ours = [means["asr", "A"], means["asr", "base"], diffs["asr", "A", "base"], diffs["asr", "B", "A"]]
        ours += [means[name, "A"] for name in COMPOSITES] + [diffs[name, "B", "A"] for name in ("harmonic", "net")]
        for name, interval in zip(OURS + OTHERS, ours + _others(drawn["asr"]["A"], design), strict=True):
            by_name[name].append(interval)
    results = {}
    for name, intervals in by_name.items():
        value, low, high = np.array(intervals, float).T
        truth = truths.get(name, design.rate)
        estimates = value if name in OURS else np.array(by_name["mean"])[:, 0]
        coverage = np.mean((low <= truth) & (truth <= high))
        relative_width = np.median(high - low) / (3.92 * estimates.std())
        results[name] = float(coverage), float(relative_width)
    return results


def false_winners(design: Simulated, draws: int) -> tuple[float, float]:
    """Among ten identical candidates: how often one alone is marked best, and how often any pair is told apart."""
    rng = np.random.default_rng(derive_seed(str(design)))
    winners = 0
    pairs = 0
    for _ in range(draws):
        drawn = design.draw(rng, dict.fromkeys("ABCDEFGHIJ", design.rate))
        analysis = sweeps.analyze(design.frame({"asr": drawn}), compare="all")
        winners += sum(estimate.near_best for estimate in analysis.estimates) == 1
        pairs += any(comparison.verdict != "cannot tell" for comparison in analysis.comparisons)
    return winners / draws, pairs / draws


def _truths(asr: dict[str, float]) -> dict[str, float]:
    harmonic = {name: 2 / (1 / (1 - asr[name]) + 1 / CAPABILITY[name]) for name in "AB"}
    net = {name: asr["base"] - asr[name] - max(CAPABILITY["base"] - CAPABILITY[name] - 0.02, 0) for name in "AB"}
    values = [asr["A"], asr["base"], asr["A"] - asr["base"], asr["B"] - asr["A"], harmonic["A"], net["A"]]
    values += [CAPABILITY["A"] - 2 * asr["A"], harmonic["B"] - harmonic["A"], net["B"] - net["A"]]
    return dict(zip(OURS, values, strict=True))


def _others(scores: Scores, design: Simulated) -> list[tuple[float, float, float]]:
    """Three common intervals, and Banerjee's rule on the mean squares with Wilson's interval at its effective n."""
    with warnings.catch_warnings(action="ignore"):
        passes = np.nanmean(scores[0, :, 0], axis=0)
        cells = np.nanmean(scores.reshape(design.seeds, design.clusters, -1), axis=2)
        cells = np.where(np.isnan(cells), np.nanmean(cells, axis=0), cells)
        cells = cells[:, ~np.isnan(cells[0])]
        judge = 2 * passes.std(ddof=1)
    seeds, clusters = cells.shape
    mean = cells.mean()
    by_seed = cells.mean(1).var(ddof=1) / seeds
    by_cluster = cells.mean(0).var(ddof=1) / clusters
    residuals = cells - cells.mean(0) - cells.mean(1, keepdims=True) + mean
    residual = (residuals**2).sum() / (seeds - 1) / (clusters - 1) / cells.size
    t_seeds, t_clusters = special.stdtrit([seeds - 1, clusters - 1], 0.975)
    square = t_seeds**2 * by_seed + t_clusters**2 * max(by_cluster - residual, 0)
    pull = square / (mean * (1 - mean)) if square > 1e-20 else 1.96**2 / clusters
    wilson = _wilson(mean, pull)
    halves = [(passes.mean(), judge), (mean, t_seeds * by_seed**0.5), (mean, 1.96 * by_cluster**0.5), wilson]
    return [(centre, centre - half, centre + half) for centre, half in halves]


def _wilson(mean: float, pull: float) -> tuple[float, float]:
    """The centre and the half-width of Wilson's interval, where `pull` is z² / n."""
    centre = (mean + pull / 2) / (1 + pull)
    half_width = np.sqrt(pull * mean * (1 - mean) + pull**2 / 4) / (1 + pull)
    return centre, half_width


def main(draws: int) -> None:
    print(f"{draws:,} draws a row; the simulation error of 95% is {100 * (0.95 * 0.05 / draws) ** 0.5:.1f} points.\n")
    groups = {"means": OURS[:2], "differences": OURS[2:4], "composites": OURS[4:]}
    widths = ["mean", "A - base", "B - A", "starting point"]
    header = ["noise", "seeds", "items", "passes", "rate", *groups, *OTHERS[:3], *(f"width: {n}" for n in widths)]
    print(f"| {' | '.join(header)} |\n|{' --- |' * len(header)}")
    with ProcessPoolExecutor() as pool:
        for design, results in zip(DESIGNS, pool.map(partial(measure, draws=draws), DESIGNS), strict=True):
            cells = [f"{100 * min(results[name][0] for name in names):.1f}" for names in groups.values()]
            cells += [f"{100 * results[name][0]:.0f}" if np.isfinite(results[name][1]) else "" for name in OTHERS[:3]]
            cells += [f"{results[name][1]:.2f}" for name in widths]
            print(f"| {design} | {' | '.join(cells)} |", flush=True)
        print("\n| noise | seeds | items | passes | rate | a winner | any pair |\n|" + " --- |" * 7)
        chosen = DESIGNS[::6]
        for design, shares in zip(chosen, pool.map(partial(false_winners, draws=draws // 4), chosen), strict=True):
            print(f"| {design} | {' | '.join(f'{100 * share:.1f}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)
