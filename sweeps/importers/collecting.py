"""Files and folders of logs and tables, as one table of scores."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from sweeps.core import InputError, counted, short_list
from sweeps.data.files import formats, locations
from sweeps.data.files.sheets import plain_name
from sweeps.data.tables.sources import SourceFile
from sweeps.importers import mt_bench
from sweeps.importers.column_mapping import ColumnMapping, columns_in_words
from sweeps.importers.inspect_logs import is_inspect_log, read_inspect_log
from sweeps.importers.lm_eval_logs import is_lm_eval_samples, read_lm_eval_logs, samples_beside
from sweeps.importers.logged_runs import LoggedRun
from sweeps.importers.missing_codes import likely_codes, without_codes
from sweeps.importers.run_pattern import RunPattern
from sweeps.importers.score_tables import read_table, with_one_number_a_row
from sweeps.primitives.text import clipped
from sweeps.stats.scores.columns import REQUIRED
from sweeps.stats.scores.columns import Labels as ColumnLabels

Labels = dict[str, str]
"""A run's candidate, and perhaps its seed, step and generation."""
_HEAD_BYTES = 4096


@dataclass
class Collected:
    frame: pd.DataFrame = field(default_factory=pd.DataFrame)
    better: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    likely_codes: dict[str, float] = field(default_factory=dict)
    """By metric, a value that seems to stand for "no score" in another tool's table."""


def collect(
    paths: Sequence[str], columns: Sequence[str] = (), runs: str | None = None, missing: Sequence[str] = ()
) -> Collected:
    """The scores under these paths. The other arguments are the flags of `sweeps analyze`."""
    found = _collect(paths, columns, runs)
    if missing:
        found.frame = without_codes(found.frame, missing)
    if columns:
        found.likely_codes = likely_codes(found.frame)
    found.notes = list(dict.fromkeys(found.notes))
    found.warnings = list(dict.fromkeys(found.warnings))
    return found


def _collect(paths: Sequence[str], columns: Sequence[str], runs: str | None) -> Collected:
    mapping = ColumnMapping.parse(columns)
    pattern = RunPattern(runs) if runs else None
    found = Collected()
    files = _files(paths, found.notes)
    tables = [file for file, kind in files.items() if kind == "table"]
    if columns and not tables:
        raise InputError("--columns is for tables, and these are all logs.")
    frames = {file: read_table(file, mapping.headers) for file in tables}
    if len(files) == len(tables) == 1 and not columns and not pattern and _has_our_columns(frames[tables[0]]):
        return Collected(with_one_number_a_row(frames[tables[0]]))
    logs = [read_inspect_log(file) for file, kind in files.items() if kind == "inspect"]
    logs += read_lm_eval_logs([file for file, kind in files.items() if kind == "lm-eval"])
    sources = [(run.model, run.file) for run in logs] + [(None, file) for file in tables]
    labels = _labels(sources, pattern, found.notes)
    log_labels = [{"candidate": run.model} | own for run, own in zip(logs, labels, strict=False)]
    _name_task_variants(logs, log_labels)
    _refuse_repeats(logs, log_labels)
    found.warnings += _check_same_items(logs) + _other_settings(logs)
    parts = []
    for run, own in zip(logs, log_labels, strict=True):
        parts.append((run.file, _labelled(pd.DataFrame(run.rows, range(1, len(run.rows) + 1), dtype=object), own)))
        found.better |= run.better
        found.notes += run.notes
        found.warnings += run.warnings
    for file, own in zip(tables, labels[len(logs) :], strict=True):
        parts.append((file, _scores_of_table(frames.pop(file), file, mapping, own, found)))
    if len(parts) > 1:
        parts = [(file, part.set_axis([f"{row} of {file}" for row in part.index])) for file, part in parts]
    found.frame = pd.concat([part.astype(object) for _, part in parts])
    return found


def _has_our_columns(frame: pd.DataFrame) -> bool:
    return {plain_name(str(name)) for name in frame.columns}.issuperset(REQUIRED)


def _scores_of_table(
    frame: pd.DataFrame, file: str, mapping: ColumnMapping, labels: Labels, found: Collected
) -> pd.DataFrame:
    """Adds to the notes and directions of `found`."""
    is_higher_better = False
    if mt_bench.is_judgments(frame):
        frame, usual = mt_bench.scores_of(frame, found.notes)
        mapping = ColumnMapping(usual | mapping.theirs)
        is_higher_better = mapping.theirs["value"] == usual["value"]
    table = _labelled(mapping.apply(frame, file, found.notes), labels)
    if lacking := [name for name in ("value", "metric") if name not in table]:
        fix = f"Say which holds it, as in --columns {lacking[0]}=NAME. {columns_in_words(frame)}"
        raise InputError(f'{file} has no column "{lacking[0]}". {fix}')
    if is_higher_better:
        found.better |= {metric: "higher" for metric in ColumnLabels.of(table["metric"]).labels if metric}
    if "candidate" not in table:
        found.notes.append("A table without a candidate column is named after its file.")
        table = table.assign(candidate=formats.stem_of(file))
    return table


def _files(paths: Sequence[str], notes: list[str]) -> dict[str, str]:
    """Each file once, with its kind. A folder gives its logs or, if it has none, its tables."""
    files: dict[str, tuple[str, str]] = {}
    for path in paths:
        if locations.is_local(path) and (folder := Path(path).expanduser()).is_dir():
            kinds = {file: _kind(file) for file in _readable_files(folder)}
            chosen = {file: kind for file, kind in kinds.items() if kind != "table"} or kinds
            if not chosen:
                raise InputError(f"{path} holds no Inspect log, no samples of lm-eval and no table.")
            if others := [file for file in kinds if file not in chosen and formats.format_of(file) != ".json"]:
                notes.append(f"Only the logs in {path} were read, and not {short_list(others)}.")
        else:
            chosen = {file: _kind(file) for file in samples_beside(path) or [path]}
        files |= {os.path.realpath(file): (file, kind) for file, kind in chosen.items()}
    return dict(files.values())


def _readable_files(folder: Path) -> list[str]:
    visible = (path for path in folder.rglob("*") if not any(p[0] in ".~" for p in path.relative_to(folder).parts))
    files = sorted(str(path) for path in visible if path.is_file())
    for file in files:
        samples_beside(file)  # raises for a run that logged none, which would otherwise go unnoticed
    return [file for file in files if formats.is_table(file) or formats.suffix_of(file) == ".eval"]


def _kind(location: str) -> str:
    head = b""
    if locations.is_local(location) and Path(location).expanduser().is_file():
        with SourceFile.at(location).opened() as file:
            head = file.read(_HEAD_BYTES)
    if is_inspect_log(location, head):
        return "inspect"
    return "lm-eval" if is_lm_eval_samples(location, head) else "table"


def _labels(sources: Sequence[tuple[str | None, str]], pattern: RunPattern | None, notes: list[str]) -> list[Labels]:
    if pattern is None:
        return [{} for _ in sources]
    matches = [pattern.match(model, file) for model, file in sources]
    unmatched = dict.fromkeys(model or file for (model, file), own in zip(sources, matches, strict=True) if not own)
    if not any(matches):
        names = short_list(dict.fromkeys(name for source in sources for name in source if name), 6)
        raise InputError(f"--runs {pattern.text} matches no model's name and no path among: {names}.")
    if unmatched:
        notes.append(f"These do not match --runs, so they keep their own names: {short_list(unmatched, 6)}.")
    return [own or {} for own in matches]


def _labelled(table: pd.DataFrame, labels: Labels) -> pd.DataFrame:
    if "generation" in labels and "generation" in table:  # each log has its own epochs
        return table.assign(
            **labels | {"generation": labels["generation"] + "-" + table["generation"].astype(object).map(str)}
        )
    return table.assign(**labels)


def _name_task_variants(logs: Sequence[LoggedRun], labels: Sequence[Labels]) -> None:
    """Where one model ran a task with several arguments, as XSTest's two subsets, each is a suite of its own."""
    first: dict[tuple[str, str], dict[str, str]] = {}
    varied: dict[str, set[str]] = defaultdict(set)
    for run, own in zip(logs, labels, strict=True):
        earlier = first.setdefault((run.task, str(own)), run.task_arguments)
        varied[run.task] |= {name for name, _ in earlier.items() ^ run.task_arguments.items()}
    for run in logs:
        if names := sorted(varied[run.task]):
            run.task += "".join(f",{plain_name(name)}={run.task_arguments.get(name)}" for name in names)
            run.rows = [row | {"suite": run.task} for row in run.rows]


def _refuse_repeats(logs: Sequence[LoggedRun], labels: Sequence[Labels]) -> None:
    """Two logs of one candidate could be seeds, checkpoints or repeats. Logs of other items, as shards, add up."""
    owners: dict[tuple[str, str], dict[tuple[str, str], LoggedRun]] = defaultdict(dict)
    for run, own in zip(logs, labels, strict=True):
        owner = owners[run.task, str(sorted(own.items()))]
        for row in run.rows:
            if (other := owner.setdefault((row["metric"], row["item"]), run)) is not run:
                raise InputError(
                    f"{other.file} and {run.file} are both runs of {own['candidate']} on {run.task or 'one task'}. "
                    "Leave one out, or say what tells them apart, as in --runs '{candidate}/seed{seed}', "
                    "or --runs '{generation}.eval' for repeats of one model."
                )


def _check_same_items(logs: Sequence[LoggedRun]) -> list[str]:
    """Raise InputError where an id stands for two questions. Return warnings about prompts that differ."""
    asked: dict[tuple[str, str], LoggedRun] = {}
    put: dict[tuple[str, str], LoggedRun] = {}
    warnings: dict[str, str] = {}
    for run in logs:
        for item, question in run.questions.items():
            if (other := asked.setdefault((run.task, item), run)).questions[item] != question:
                raise InputError(
                    f"the items of {other.file} and {run.file} do not match: sample {item} has another input in each. "
                    "They used other data, or shuffled it before it had ids."
                )
        earlier = [put.setdefault((run.task, item), run) for item in run.prompts]
        unlike = [
            one for one, (item, text) in zip(earlier, run.prompts.items(), strict=True) if one.prompts[item] != text
        ]
        if unlike:
            warnings.setdefault(
                run.task,
                f"{unlike[0].file} and {run.file} put {counted(len(unlike), 'item')} with other prompts, as under "
                "another chat template or other shots. Their difference includes that.",
            )
    return list(warnings.values())


def _other_settings(logs: Sequence[LoggedRun]) -> list[str]:
    """A warning for each task whose runs differ in more than their model."""
    first: dict[str, LoggedRun] = {}
    warnings: dict[str, str] = {}
    for run in logs:
        other = first.setdefault(run.task, run)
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
