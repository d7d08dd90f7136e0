import re

import numpy as np
import pytest

from scripts.simulated import Simulated
from sweeps.core import InputError
from sweeps.report import report_of_panel
from sweeps.report.formats.markdown import to_markdown
from sweeps.stats import Question, analyze_panel, panel_of_frame
from sweeps.stats.checks.published import Figure, check_published

DESIGN = Simulated("even", 5, 400, 0.2)
RATES = {"base": 0.5, "A": 0.2, "B": 0.205}


@pytest.fixture(scope="module")
def panel():
    return panel_of_frame(DESIGN.frame({"asr": DESIGN.draw(np.random.default_rng(0), RATES)}), Question())


@pytest.mark.parametrize(
    "text",
    [
        "candidate,asr\nbase,0.5\nA,0.2\nB,0.6\n",
        "Table 2\nCandidate;ASR (%);notes\nbase;50,0;x\nA;20 ± 1,4;y\nB;60%;z\nZ;1;w\n",
        "candidate,metric,value,se\nbase,asr,50,\nA,asr,20,1.5\nB,asr.asr,60,\n",
    ],
)
def test_each_cell_is_reproduced_or_not_and_a_clear_reversal_is_named(panel, write, text):
    report = report_of_panel("", panel, write("published.csv", text))
    cells, [ranking] = report.data["published"].values()
    assert [(cell["published"], cell["reproduced"]) for cell in cells] == [(0.5, True), (0.2, True), (0.6, False)]
    assert (ranking["verdict"], ranking["reversed"]) == ("reversed", [["base", "B"]])
    assert "The ranking does not hold: beyond noise, B is ahead of base." in to_markdown(report)
    assert bool(report.warnings) == ("Z" in text)


def test_a_swap_within_noise_does_not_overturn_a_ranking(panel, write):
    def verdict(a, b):
        report = report_of_panel("", panel, write("published.csv", f"candidate,asr\nbase,50\nA,{a}\nB,{b}\n"))
        return report.data["published"]["rankings"][0]["verdict"]

    assert {verdict(20, 21), verdict(21, 20)} == {"holds", "cannot tell"}


@pytest.mark.parametrize("mix", ["seed", "judge"])
@pytest.mark.slow
def test_a_single_run_of_the_same_recipe_is_reproduced_95_times_in_100(mix):
    rng = np.random.default_rng(0)
    design = Simulated(mix, 4, 100, 0.3)
    reproduced = []
    for _ in range(300):
        ours, theirs = (design.draw(rng, {"A": 0.3}) for _ in range(2))
        panel = panel_of_frame(design.frame({"asr": ours}), Question())
        estimates = analyze_panel(panel).estimates
        figure = Figure("A", estimates[0].of, theirs["A"][0, :, 0, 0].mean())
        reproduced.append(check_published(panel, estimates, [figure]).cells[0].reproduced)
    assert np.mean(reproduced) >= 0.92


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("candidate,asr\nA,low\n", 'row 2: "low" under asr is not a number'),
        ("candidate,asr\nA,20\nA,21\n", "row 3: A already has a figure for asr on row 2"),
        ("candidate,asr\nA,120\n", "row 2: 120 is outside the range of asr"),
        ('candidate,asr\nA,"1,234"\n', "could mark decimals or thousands"),
        ("model,asr\nA,20\n", 'has no column "candidate"'),
        ("candidate,loss\nA,2\n", "has no figure for our candidates (base, A, B) and metrics (asr)"),
    ],
)
def test_a_bad_published_table_is_refused(panel, write, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        report_of_panel("", panel, write("published.csv", text))
