"""One model's scores on one task, as read from another tool's log, and whether such runs can be compared."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sweeps.core import InputError, counted, short_list
from sweeps.data.files.sheets import plain_name
from sweeps.primitives.text import clipped

RunLabels = dict[str, str]
"""A run's candidate, and perhaps its seed, step and generation."""


@dataclass
class LoggedRun:
    file: str
    model: str
    task: str
    rows: list[dict[str, Any]] = field(default_factory=list)
    """Scores, with the columns metric, item and value, and perhaps suite, generation, cluster and factors."""
    labels: RunLabels = field(default_factory=dict)
    task_arguments: dict[str, str] = field(default_factory=dict)
    questions: dict[str, str] = field(default_factory=dict)
    """What each item asks. Runs that disagree on this cannot be paired."""
    prompts: dict[str, str] = field(default_factory=dict)
    """How each item was put to the model. Runs may differ in this on purpose."""
    settings: dict[str, Any] | None = None
    """What else could change the scores, such as the token limit. None if the log does not say."""
    better: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def check_headline(self, metric: str, mean: float, headline_name: str, headline: object) -> None:
        """Warn if the figure that the tool reports is not the mean of the values that it logged."""
        if not isinstance(headline, int | float) or math.isnan(headline) or math.isnan(mean):
            return
        if not math.isclose(mean, headline, rel_tol=1e-5, abs_tol=1e-6):
            self.warnings.append(
                f"{self.file}: its headline, {headline_name} = {headline:.4g}, is not the mean of {metric}, which is "
                f"{mean:.4g}. The table shows that mean, so check what it stands for and which way is better."
            )


def name_task_variants(runs: Sequence[LoggedRun]) -> None:
    """Where one model ran a task with several arguments, as XSTest's two subsets, each is a suite of its own."""
    first_arguments: dict[tuple[str, str], dict[str, str]] = {}
    varied: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        earlier = first_arguments.setdefault((run.task, str(run.labels)), run.task_arguments)
        varied[run.task] |= {name for name, _ in earlier.items() ^ run.task_arguments.items()}
    for run in runs:
        if names := sorted(varied[run.task]):
            run.task += "".join(f",{plain_name(name)}={run.task_arguments.get(name)}" for name in names)
            run.rows = [row | {"suite": run.task} for row in run.rows]


def refuse_repeats(runs: Sequence[LoggedRun]) -> None:
    """Two logs of one candidate could be seeds, checkpoints or repeats. Logs of other items, as shards, add up."""
    runs_by_score: dict[tuple[str, str], dict[tuple[str, str], LoggedRun]] = defaultdict(dict)
    for run in runs:
        first_run_of = runs_by_score[run.task, str(sorted(run.labels.items()))]
        for row in run.rows:
            other = first_run_of.setdefault((row["metric"], row["item"]), run)
            if other is not run:
                raise InputError(
                    f"{other.file} and {run.file} are both runs of {run.labels['candidate']} on "
                    f"{run.task or 'one task'}. Leave one out, or say what tells them apart, as in "
                    "--runs '{candidate}/seed{seed}', or --runs '{generation}.eval' for repeats of one model."
                )


def refuse_other_questions(runs: Sequence[LoggedRun]) -> None:
    """Raise InputError where an id stands for two questions."""
    first_runs: dict[tuple[str, str], LoggedRun] = {}
    for run in runs:
        for item, question in run.questions.items():
            other = first_runs.setdefault((run.task, item), run)
            if other.questions[item] != question:
                raise InputError(
                    f"the items of {other.file} and {run.file} do not match: sample {item} has another input in each. "
                    "They used other data, or shuffled it before it had ids."
                )


def prompt_warnings(runs: Sequence[LoggedRun]) -> list[str]:
    """A warning for each task whose runs put the same items in other words."""
    first_runs: dict[tuple[str, str], LoggedRun] = {}
    warnings: dict[str, str] = {}
    for run in runs:
        disagreeing = []
        for item, prompt in run.prompts.items():
            other = first_runs.setdefault((run.task, item), run)
            if other.prompts[item] != prompt:
                disagreeing.append(other)
        if disagreeing:
            warnings.setdefault(
                run.task,
                f"{disagreeing[0].file} and {run.file} put {counted(len(disagreeing), 'item')} with other prompts, "
                "as under another chat template or other shots. Their difference includes that.",
            )
    return list(warnings.values())


def setting_warnings(runs: Sequence[LoggedRun]) -> list[str]:
    """A warning for each task whose runs differ in more than their model."""
    first_runs: dict[str, LoggedRun] = {}
    warnings: dict[str, str] = {}
    for run in runs:
        other = first_runs.setdefault(run.task, run)
        if other.settings is None or run.settings is None:
            continue
        differences = [
            f"{name} ({_shown(other.settings.get(name))} against {_shown(run.settings.get(name))})"
            for name in other.settings | run.settings
            if other.settings.get(name) != run.settings.get(name)
        ]
        if differences:
            warnings.setdefault(
                run.task,
                f"{other.file} and {run.file} ran with other settings: {short_list(differences, 8)}. "
                "Their difference includes that.",
            )
    return list(warnings.values())


def _shown(setting: object) -> str:
    return "none" if setting is None else clipped(" ".join(str(setting).split()), 60)
