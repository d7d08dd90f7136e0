"""Public grids, read as a researcher would read them."""

import pandas as pd
import pytest

import sweeps
from scripts.bench_real_grids import names_of, step_law


@pytest.mark.slow
def test_step_law_s_diverged_runs_are_found_and_few_cells_could_be_the_best(shared_data):
    """Reads step_law_runs.csv."""
    stars, half_width, found, falsely_found = step_law(None, shared_data).values()
    assert (found, falsely_found) == (1, 0)
    assert stars <= 0.25
    assert half_width <= 0.03


def test_the_optimum_of_qwen3_8b_lies_in_a_corner_and_rank_matters_only_at_a_high_rate(shared_data):
    """Reads tinker_lora_sweep.csv."""
    grid = pd.read_csv(shared_data / "tinker_lora_sweep.csv").query("model == 'Qwen/Qwen3-8B'")
    frame = pd.DataFrame({"candidate": names_of(grid, "lr", "rank"), "value": grid["nll"], "metric": "nll"})
    analysis = sweeps.analyze(frame.assign(seed=frame.groupby("candidate").cumcount()))
    assert analysis.winner.candidate == "lr=0.001,rank=128"
    assert [(importance.setting, importance.at_edge, importance.decided) for importance in analysis.mattered] == [
        ("lr", "high", True),
        ("rank", "high", True),
    ]
    corners = [interaction for interaction in analysis.interactions if interaction.level == ["0.001", "128"]]
    assert [(interaction.effects, interaction.verdict) for interaction in corners] == [
        (pytest.approx([-0.0003, -0.0092]), "better")
    ]
    assert analysis.warnings == []
