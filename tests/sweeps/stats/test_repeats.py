"""Whether a repeat gives a table again."""

from itertools import pairwise

import numpy as np
import pandas as pd

from sweeps.stats import Question, panel_of_frame
from sweeps.stats.checks.repeats import check_repeat

ITEMS = 40
DIFFICULTY = np.random.default_rng(0).normal(size=ITEMS)


def panel(stream, *, seeds=3, candidates=6, seed_sd=0.3, noise=1.0, shift=0.0):
    """Scores of the same items. `shift` moves those of the first candidate."""
    random = np.random.default_rng(stream)
    rows = []
    for candidate in range(candidates):
        for seed in range(seeds):
            values = DIFFICULTY + random.normal(0, seed_sd) + random.normal(0, noise, ITEMS) + shift * (candidate == 0)
            rows += [(f"c{candidate}", "reward", seed, item, value) for item, value in enumerate(values)]
    return panel_of_frame(pd.DataFrame(rows, columns=["candidate", "metric", "seed", "item", "value"]), Question())


def verdicts(original, repeat):
    return [cell.verdict for cell in check_repeat(original, repeat)]


def test_an_honest_repeat_seldom_has_any_cell_that_is_not_reproduced():
    panels = [panel(stream) for stream in range(41)]
    alarms = sum("not reproduced" in verdicts(*pair) for pair in pairwise(panels))
    assert alarms <= 2


def test_a_cell_that_moved_is_found_and_the_others_are_identical():
    assert verdicts(panel(1), panel(1, shift=2.5)) == ["not reproduced"] + ["identical"] * 5


def test_a_slight_shift_of_every_score_is_within_noise_however_sure_it_is():
    exact = {"seed_sd": 0, "noise": 0, "candidates": 1}
    assert verdicts(panel(1, **exact), panel(1, shift=1e-4, **exact)) == ["within noise"]


def test_with_one_seed_a_difference_may_be_the_seed_s_and_a_cell_that_is_gone_is_missing():
    original = panel(1, seeds=1, candidates=2)
    assert verdicts(original, panel(1, seeds=1, candidates=1, shift=3)) == ["cannot tell", "missing"]
