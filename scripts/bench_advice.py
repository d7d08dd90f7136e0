"""Whether the design that `advise` finds has the power that it promises, given the true components.

.venv/bin/python -m scripts.bench_advice [DRAWS]
"""

import sys
from dataclasses import replace

import numpy as np

import sweeps
from scripts.simulated import Simulated
from sweeps.stats import Question, panel_of_frame
from sweeps.stats.power.advice import pair_noise
from sweeps.stats.power.designs import Costs, Pricing, Size, cheapest

CASES = [
    # The noise, who A is compared with, the difference, and what a seed, a reply and a verdict cost.
    (Simulated("even", 0, 0, 0.3), "B", 0.08, Costs(600, 1, 0.5)),
    (Simulated("even", 0, 0, 0.1, graded=True, per_cluster=4), "B", 0.04, Costs(600, 1, 0.5)),
    (Simulated("even", 0, 0, 0.2), "base", 0.08, Costs(600, 1, 0.5)),
    (Simulated("seed", 0, 0, 0.3), "B", 0.12, Costs(60, 1, 0.5)),
    (Simulated("seed", 0, 0, 0.3, graded=True), "base", 0.15, Costs(3000, 1, 0.5)),
    (Simulated("item", 0, 0, 0.3), "B", 0.05, Costs(600, 1, 0.5)),
    (Simulated("generation", 0, 0, 0.2), "B", 0.05, Costs(600, 0.1, 1)),
    (Simulated("judge", 0, 0, 0.15, graded=True), "B", 0.03, Costs(600, 2, 0.1)),
]
_LARGE = Size(seeds=150, clusters=1500, generations=2, judge_passes=2)
"""A pilot this large stands for the true components."""


def reached(design: Simulated, other: str, difference: float, costs: Costs, draws: int) -> tuple[Size, float]:
    rng = np.random.default_rng(0)
    rates = {"A": design.rate - difference / 2, other: design.rate + difference / 2}
    pilot = _sized(design, _LARGE)
    panel = panel_of_frame(pilot.frame({"asr": pilot.draw(rng, rates)}), Question())
    noise = pair_noise(panel, panel.measurands[0], difference)
    pricing = Pricing(costs, noise.trained, 2 - noise.trained, design.per_cluster, 0, None)
    size = cheapest(noise, pricing, difference, 0.05, Size(2, 20, 1, 1), 3000)
    assert size is not None
    bought = _sized(design, size)
    shown = 0
    for _ in range(draws):
        [comparison] = sweeps.analyze(bought.frame({"asr": bought.draw(rng, rates)}), baseline=other).comparisons
        shown += comparison.verdict == "better"
    return size, shown / draws


def _sized(design: Simulated, size: Size) -> Simulated:
    return replace(design, **vars(size))


def main(draws: int) -> None:
    print("| noise | seeds | items | passes | rate | A against | difference | power |\n|" + " --- |" * 8)
    for design, other, difference, costs in CASES:
        size, power = reached(design, other, difference, costs, draws)
        print(f"| {_sized(design, size)} | {other} | {100 * difference:.0f} | {100 * power:.1f} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)
