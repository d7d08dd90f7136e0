import numpy as np

from scripts.simulated import Simulated
from sweeps.report import report_of_panel
from sweeps.report.document import Table
from sweeps.stats import Question, panel_of_frame

DESIGN = Simulated("even", 3, 20, 0.3)


def tables(candidates, **question):
    drawn = DESIGN.draw(np.random.default_rng(0), dict.fromkeys(candidates, 0.3))
    return report_of_panel("", panel_of_frame(DESIGN.frame({"asr": drawn}), Question(**question))).tables[1:]


def test_all_pairs_get_a_table_of_their_own():
    _, pairs, noise = tables(["base", "A", "B"], compare="all")
    assert [row[:2] for row in pairs.rows] == [["A", "base"], ["B", "base"], ["B", "A"]]
    assert [row[1] for row in noise.rows] == ["base", "A", "B"]


def test_the_noise_of_many_candidates_is_averaged():
    assert [row[1] for row in tables(["base", *map(str, range(20))])[-1].rows] == ["base", "mean of 20"]


def test_a_wide_table_is_cut_into_parts_that_each_name_their_rows():
    table = Table("T", ["name", "first", "second", "third"], [["a", "1", "2", "3"]], caption="C", naming_columns=1)
    assert [(part.title, part.rows, part.caption) for part in table.within(21)] == [
        ("T", [["a", "1", "2"]], ""),
        ("T, continued", [["a", "3"]], "C"),
    ]
    assert table.within(28) == [table]
