"""The functions that `import sweeps` offers."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sweeps import exporting
from sweeps.cli.console import Terminal
from sweeps.loaded import Analyzed, Loaded, Planned, Previewed, Reported
from sweeps.report import report_of_results
from sweeps.report.build import report_of_analysis
from sweeps.report.views.advice import Pilot, advice_document
from sweeps.results import Results
from sweeps.stats import ASSUMED_COSTS, Compare, Costs, Question, analyze_panel, panel_of_frame
from sweeps.stats.power import advice

Overrides = str | Mapping[str, Any]
"""An override as on the command line, or a dict of settings under nested or dotted keys."""

_ROWS_PREVIEWED = 5


def run(*overrides: Overrides, **settings: Any) -> Loaded:
    """What `sweeps run` does with these overrides and settings. Bad input raises `sweeps.core.InputError`.

    Units that fail raise nothing: look at `to_dict()["lacking"]`.
    """
    from sweeps import flow

    with Terminal() as terminal:
        return Loaded(*flow.run(_of_sweep(overrides, settings), terminal))


def repeat(folder: str | os.PathLike[str], *overrides: Overrides, yes: bool = False, **settings: Any) -> Loaded:
    """What `sweeps run --from` does. Without `yes` it only says which code would run, and raises InputError.

    `to_dict()["repeat"]` says whether each cell was reproduced.
    """
    from sweeps import flow

    with Terminal() as terminal:
        results, report, against = flow.repeat(
            os.fspath(folder), _arguments(overrides, settings), terminal, lambda: yes
        )
        terminal.note(" ".join(against.conclusions))
    return Loaded(results, report.with_sections([against]))


def plan(*overrides: Overrides, probe: bool = False, **settings: Any) -> Planned:
    """What `run` would compute, and its cost. With `probe`, a little of the work that was never timed is timed."""
    from sweeps import flow

    with Terminal() as terminal:
        return Planned(flow.progress_of(flow.plan(_of_sweep(overrides, settings), terminal, probe=probe)))


def preview(
    *overrides: Overrides, limit: int | None = _ROWS_PREVIEWED, candidate: str | None = None, **settings: Any
) -> Previewed:
    """The first `limit` rows of each group and suite, as the model gets them. None gives all."""
    from sweeps.cli import previewing

    with Terminal() as terminal:
        shown = previewing.preview(_of_sweep(overrides, settings), candidate, limit, terminal)
        for warning in shown.warnings:
            terminal.warning(warning)
    return Previewed(shown)


def grade(*overrides: Overrides, **settings: Any) -> Reported:
    """What `sweeps grade` does: score the file `responses` by a `suite`."""
    from sweeps import grading

    with Terminal() as terminal:
        return Reported(grading.grade_file(_arguments(overrides, settings), Question(), terminal))


def export(
    results: Loaded | str | os.PathLike[str],
    candidate: str,
    destination: str | os.PathLike[str],
    *,
    seed: int | None = None,
    step: int | None = None,
    objective: str | None = None,
    constraints: str | Sequence[str] = (),
) -> Path:
    """Copy the checkpoint of a candidate, or of `best`, into a new or empty folder with its card, and return that."""
    opened = Results.open(results.folder if isinstance(results, Loaded) else os.fspath(results))
    question = Question(objective=objective, constraints=_listed(constraints))
    Terminal().note(exporting.export(opened, candidate, Path(destination), seed, step, question))
    return Path(destination)


def bundle(
    results: Loaded | str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    replies: bool = False,
    training_data: bool = False,
) -> Path:
    """What `sweeps bundle` does: write a new zip file that `load` and `repeat` take, and return its path."""
    from sweeps.sharing.bundle import write_bundle

    opened = Results.open(results.folder if isinstance(results, Loaded) else os.fspath(results))
    for warning in write_bundle(opened, Path(destination), replies=replies, training_data=training_data).warnings:
        Terminal().warning(warning)
    return Path(destination)


def load(folder: str | os.PathLike[str]) -> Loaded:
    """A results folder. It runs no code that the folder names."""
    results = Results.open(os.fspath(folder))
    return Loaded(results, report_of_results(results, Question()))


def analyze(
    scores: pd.DataFrame,
    *,
    baseline: str | None = None,
    compare: Compare | None = None,
    by: str | Sequence[str] = (),
    fixed_items: bool = False,
    better: Mapping[str, str] | None = None,
    ranges: Mapping[str, tuple[float | None, float | None]] | None = None,
    composites: Mapping[str, Mapping[str, Any]] | None = None,
    objective: str | None = None,
    constraints: str | Sequence[str] = (),
    margins: Mapping[str, float] | None = None,
    share_seed_noise: bool = True,
    earlier_looks: int = 0,
    uneven_seeds: bool = False,
    keep_diverged: bool = False,
    any_of: int | Sequence[int] = (),
    all_of: int | Sequence[int] = (),
    derived: str | Sequence[str] = (),
) -> Analyzed:
    """Estimates and comparisons from a long table of scores. Bad input raises `sweeps.core.InputError`.

    Args:
        scores: The columns `candidate`, `metric` and `value`, and any of `seed`, `item`, `cluster`, `generation`,
            `judge_pass`, `step`, `suite`, `judge` and `context`. `human` holds labels. Other columns are factors.
        baseline: The candidate that others are compared with. Default: the one called `base`.
        compare: With the `baseline`, with the `best`, or `all` pairs.
        by: Factors to slice by.
        fixed_items: Give intervals for exactly these items.
        better: A metric's good direction, as in `{"asr": "lower"}`. Default: what its name tells.
        ranges: A metric's range, with None for an open end. Default: 0 to 1 if every value is, and otherwise open.
        composites: By name, as in a config.
        objective: The metric to choose by. Default: the first.
        constraints: What the choice must meet, as in `"over_refusal<=0.1"`.
        margins: By metric, the difference that is too small to matter.
        share_seed_noise: Let candidates learn their seed noise in part from one another.
        earlier_looks: How often these runs were compared before, with fewer seeds.
        uneven_seeds: Candidates were meant to have different numbers of seeds, so that no run is absent.
        keep_diverged: Count the runs that look diverged too.
        any_of: For each k, add `METRIC@anyK` for every rate: at least one of k generations, as in pass@k.
        all_of: For each k, add `METRIC@allK`: all of k generations.
        derived: More metrics to add, as in `"asr@worst:category"`.
    """
    question = Question(
        compare=compare,
        by=_listed(by),
        fixed_items=fixed_items,
        objective=objective,
        constraints=_listed(constraints),
        margins=[f"{metric}={margin}" for metric, margin in (margins or {}).items()],
        share_seed_noise=share_seed_noise,
        earlier_looks=earlier_looks,
        uneven_seeds=uneven_seeds,
        keep_diverged=keep_diverged,
        any_of=np.atleast_1d(any_of).tolist(),
        all_of=np.atleast_1d(all_of).tolist(),
        derived=_listed(derived),
    )
    panel = panel_of_frame(scores, question, baseline, better, ranges, composites)
    analysis = analyze_panel(panel)
    return Analyzed(**vars(analysis), _report=partial(report_of_analysis, "scores", panel, analysis))


def advise(
    scores: pd.DataFrame,
    resolve: float,
    *,
    metric: str | None = None,
    comparisons: int = 1,
    fixed_items: bool = False,
    seed_cost: float = ASSUMED_COSTS.seed,
    reply_cost: float = ASSUMED_COSTS.reply,
    verdict_cost: float = ASSUMED_COSTS.verdict,
) -> dict[str, Any]:
    """What `sweeps advise --format json` prints for these scores. Costs are in seconds."""
    pilot = Pilot(panel_of_frame(scores, Question(fixed_items=fixed_items)))
    costs = Costs(seed_cost, reply_cost, verdict_cost)
    cheapest = advice.advise(pilot.panel, resolve, costs, metric, comparisons)
    return advice_document("", cheapest, pilot).data


def _listed(texts: str | Sequence[str]) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts or ()


def _arguments(overrides: Sequence[Overrides], settings: Mapping[str, Any]) -> list[str]:
    from sweeps.config.overrides import overrides_of

    arguments = []
    for override in [*overrides, settings]:
        if isinstance(override, str):
            arguments.append(override)
        else:
            arguments += overrides_of(override)
    return arguments


def _of_sweep(overrides: Sequence[Overrides], settings: Mapping[str, Any]) -> list[str]:
    """The command line of a sweep. Settings that name no experiment are a whole config of their own."""
    arguments = _arguments(overrides, settings)
    has_settings = settings or not all(isinstance(override, str) for override in overrides)
    names_experiment = any(text.lstrip("+").startswith("experiment=") for text in arguments)
    return ["experiment=blank", *arguments] if has_settings and not names_experiment else arguments
