"""Candidates whose true scores are known, with the costs and the noise of the safety study."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product

import numpy as np
import pandas as pd

from sweeps.core import Metric
from sweeps.stats import Panel, Question, panel_of_frame
from sweeps.stats.constraints import Goal
from sweeps.stats.power.designs import ASSUMED_COSTS, Pricing, Size
from sweeps.stats.race import Race, Rules

CLUSTERS = 124
ROWS = 280
GENERATION_SD = 0.8
JUDGE_SD = 1.2
"""Of the score of one pass over all rows: the study's figures for its three metrics, through its harmonic mean."""
STUDY = (*np.linspace(76, 84, 15).tolist(), 86.0)
GOAL = Goal((None, "score"), Metric("score", low=None, high=None))


@dataclass
class World:
    """One draw of items. A seed's, generation's or pass's noise stays the same when more are added."""

    rng: np.random.Generator
    truths: Sequence[float] = STUDY
    seed_sds: Sequence[float] = (1.0,)
    """Repeated to the number of candidates, from the end."""
    item_sd: float = 0.0
    """Of a candidate's score on all rows, apart from what all candidates share. The study did not measure it."""
    _noise: dict[tuple[object, ...], np.ndarray] = field(default_factory=dict)

    @cached_property
    def names(self) -> list[str]:
        return [f"c{number}" for number in range(len(self.truths))]

    def truth(self, name: str | None) -> float:
        return self.truths[self.names.index(str(name))]

    def panel(self, sizes: dict[str, Size]) -> Panel:
        passes = []
        values = []
        for name, size in sizes.items():
            for repeat in product(range(size.seeds), range(size.generations), range(size.judge_passes)):
                passes.append((name, *repeat))
                values.append(self._scores(name, *repeat)[: size.clusters])
        frame = pd.DataFrame(passes, columns=["candidate", "seed", "generation", "judge_pass"])
        frame = frame.loc[frame.index.repeat([*map(len, values)])].reset_index(drop=True)
        items = np.concatenate([np.arange(len(scores)) for scores in values])
        return panel_of_frame(frame.assign(metric="score", item=items, value=np.concatenate(values)), Question())

    def looks(self, uniform: Size, **rules: float) -> Iterator[Race]:
        """The race after each look."""
        race = Race(self.names, Rules(GOAL, uniform, {None: (CLUSTERS, ROWS)}, frozenset(self.names), **rules))
        while not race.ending:
            race.analyze_round(self.panel({name: race.size(name) for name in self.names}), ASSUMED_COSTS)
            yield race

    def _scores(self, name: str, seed: int, generation: int, judge_pass: int) -> np.ndarray:
        seed_sd = self.seed_sds[::-1][self.names[::-1].index(name) % len(self.seed_sds)]
        by_item = self._draw(3.0) + self._draw(self.item_sd, name)
        by_generation = self._draw(GENERATION_SD, name, seed, generation)
        by_pass = by_generation + self._draw(JUDGE_SD, name, seed, generation, judge_pass)
        return self.truth(name) + self._draw(seed_sd, name, seed)[0] + CLUSTERS**0.5 * (by_item + by_pass)

    def _draw(self, sd: float, *key: object) -> np.ndarray:
        if key not in self._noise:
            self._noise[key] = self.rng.standard_normal(CLUSTERS)
        return sd * self._noise[key]


def cost_s(size: Size) -> float:
    """Of one candidate."""
    return Pricing(ASSUMED_COSTS, 1, 0, ROWS / CLUSTERS, 0, None).cost(size)
