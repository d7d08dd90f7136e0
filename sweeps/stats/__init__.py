"""Scores in, estimates out. Nothing here reads a file or knows how scores were made.

A `ScoreTable` is averaged into `Cells`; each gives an `Anova`; any function of means is a `Quantity`, whose `Noise`
gives intervals and p-values. A `Panel` holds it all, for `analyze_panel`, `advise` and `check_published`.
"""

from sweeps.stats.analysis.estimates import analyze_panel
from sweeps.stats.constraints import FAILED, Constraint, Goal, Limit, Standing
from sweeps.stats.design import Compare, Design, Question
from sweeps.stats.entries import (
    SOURCES,
    Analysis,
    Choice,
    Comparison,
    Difference,
    Effect,
    Estimate,
    Measurand,
    Winner,
    best_of,
    with_means,
)
from sweeps.stats.inference.composites import Composite, NetImprovement
from sweeps.stats.inference.intervals import POWER
from sweeps.stats.metric_names import Reference, resolve_inputs, resolve_metric
from sweeps.stats.outside_scores import design_of, panel_of_frame, parse_composites
from sweeps.stats.panel import Panel
from sweeps.stats.power.designs import ASSUMED_COSTS, MAX_SEEDS, Costs, Size
from sweeps.stats.scores.score_table import ScoreTable
