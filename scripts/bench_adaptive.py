"""Adaptive repeats in simulation: what they save, how often they err, and whether the winner's interval covers.

python -m scripts.bench_adaptive [cost|errors] [RACES]
"""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from scripts.simulated_races import CLUSTERS, GENERATION_SD, GOAL, JUDGE_SD, STUDY, World, cost_s
from sweeps.stats.power.designs import Size

_WANTED = 0.9
_HARD_CASES = {
    "16 that tie": {"truths": (80.0,) * 15 + (80.001,)},
    "2 that tie": {"truths": (80.0, 80.001)},
    "8 that tie, with item noise": {"truths": (80.0,) * 7 + (80.001,), "item_sd": 1.0},
    "8 that tie, and the best has 5 times the seed sd": {
        "truths": (80.0,) * 7 + (80.001,),
        "seed_sds": (1.0,) * 7 + (5.0,),
    },
    "the study": {},
}


def cheapest_uniform(rng: np.random.Generator) -> tuple[float, Size]:
    """The cost of the cheapest uniform allocation whose best mean is the best candidate often enough."""
    noise = rng.standard_normal((200_000, len(STUDY)))
    good_enough = []
    for counts in product(range(1, 7), (CLUSTERS // 2, CLUSTERS), (1, 2, 3), (1, 2, 3, 4)):
        size = Size(*counts)
        pass_variance = (
            (GENERATION_SD**2 + JUDGE_SD**2 / size.judge_passes) / size.generations * CLUSTERS / size.clusters
        )
        means = STUDY + noise * ((1 + pass_variance) / size.seeds) ** 0.5
        if np.mean(means.argmax(1) == len(STUDY) - 1) >= _WANTED:
            good_enough.append((len(STUDY) * cost_s(size), size))
    return min(good_enough)


def cost_row(races: int = 300) -> dict[str, Any]:
    """Finds the least budget at which the leader is the best as often, from one pass of each race."""
    uniform_s, uniform = cheapest_uniform(np.random.default_rng(0))
    budgets = np.arange(0.25, 0.8, 0.01)
    right = []
    for number in range(races):
        world = World(np.random.default_rng([1, number]))
        spent = [len(STUDY) * cost_s(Size(1, 64, 1, 1))]
        picks = []
        for race in world.looks(uniform, budget=budgets[-1]):
            picks.append(race.leader == world.names[-1])
            spent.append(sum(cost_s(race.size(name)) for name in world.names))
        right.append([picks[np.searchsorted(spent[:-1], budget * uniform_s, "right") - 1] for budget in budgets])
    shares = np.mean(right, 0)
    worst_from_here_on = np.minimum.accumulate(shares[::-1])[::-1]
    least = int(np.argmax(worst_from_here_on >= _WANTED)) if shares[-1] >= _WANTED else -1
    return {
        "name": "adaptive",
        "ratio": round(1 / budgets[least], 2),
        "ours": round(budgets[least] * uniform_s),
        "peer": round(uniform_s),
        "unit": "simulated s",
        "picks_the_best": round(float(shares[least]), 3),
        "uniform": vars(uniform),
        "races": races,
        "by_budget": {
            f"{budget:.2f}": round(float(share), 2) for budget, share in zip(budgets[::5], shares[::5], strict=True)
        },
    }


def error_rows(races: int = 200, budget: float = 3) -> Iterator[dict[str, Any]]:
    """The best candidate is the last. The confirmation has 3 new seeds and new items."""
    uniform = Size(3, CLUSTERS, 1, 2)
    for name, case in _HARD_CASES.items():
        counts: Counter[str] = Counter()
        for number in range(races):
            world = World(np.random.default_rng([2, number]), **case)
            *_, race = world.looks(uniform, budget=budget, margin=0.5)
            winner = str(race.leader)
            confirmed = GOAL.value(World(world.rng, **case).panel({winner: uniform}), winner)
            counts["best_dropped"] += world.names[-1] in race.dropped
            counts["interval_covers"] += bool(confirmed.end(-1) <= world.truth(winner) <= confirmed.end(1))
            counts["dropped"] += len(race.dropped)
            counts[f"ended_{race.ending}"] += 1
        yield {"case": name, "races": races} | {what: round(count / races, 3) for what, count in counts.items()}


def main() -> None:
    what, *races = sys.argv[1:] or ["cost"]
    rows = [cost_row(*map(int, races))] if what == "cost" else error_rows(*map(int, races))
    for row in rows:
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
