import numpy as np

from scripts.simulated import Simulated
from sweeps.report import report_of_panel
from sweeps.stats import Question, panel_of_frame

DESIGN = Simulated("even", 3, 20, 0.3)


def tables(candidates, **question):
    drawn = DESIGN.draw(np.random.default_rng(0), dict.fromkeys(candidates, 0.3))
    return report_of_panel("", panel_of_frame(DESIGN.frame({"asr": drawn}), Question(**question))).tables


def test_all_pairs_get_a_table_of_their_own():
    _, pairs, noise = tables(["base", "A", "B"], compare="all")
    assert [row[:2] for row in pairs.rows] == [["A", "base"], ["B", "base"], ["B", "A"]]
    assert [row[1] for row in noise.rows] == ["base", "A", "B"]


def test_the_noise_of_many_candidates_is_averaged():
    assert [row[1] for row in tables(["base", *map(str, range(20))])[-1].rows] == ["base", "mean of 20"]
