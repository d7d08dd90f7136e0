"""Files and folders of logs and tables, as one table of scores."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import pandas as pd

from sweeps.core import InputError, short_list, suggest
from sweeps.data.files import formats, locations
from sweeps.data.files.formats import SourceFile
from sweeps.data.files.sheets import plain_name
from sweeps.importers import logged_runs, mt_bench
from sweeps.importers.column_mapping import ColumnMapping, columns_in_words
from sweeps.importers.inspect_logs import is_inspect_log, read_inspect_log
from sweeps.importers.lm_eval_logs import is_lm_eval_samples, read_lm_eval_logs, samples_beside
from sweeps.importers.logged_runs import LoggedRun, RunLabels
from sweeps.importers.score_tables import likely_codes, read_table, with_one_number_a_row, without_codes
from sweeps.stats.scores.columns import REQUIRED, Labels

_HEAD_BYTES = 4096
_NAME = r"[^/]+"
_NUMBER = r"(?<!\d)\d+"
_RUN_FIELDS = {"candidate": _NAME, "seed": _NUMBER, "step": _NUMBER, "generation": _NAME}


@dataclass
class Collected:
    frame: pd.DataFrame = field(default_factory=pd.DataFrame)
    better: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    likely_codes: dict[str, float] = field(default_factory=dict)
    """By metric, a value that seems to stand for "no score" in another tool's table."""


class RunPattern:
    """`--runs`: a pattern such as `{candidate}-seed{seed}`, in which `*` stands for any text without a slash."""

    def __init__(self, text: str) -> None:
        self.text = text
        parts = re.split(r"\{(\w*)\}", text)
        literals = parts[0::2]
        fields = parts[1::2]
        for name in fields:
            if name not in _RUN_FIELDS:
                raise InputError(f"--runs has the field {{{name}}}. {suggest(name, _RUN_FIELDS)}")
        if not fields or len(set(fields)) < len(fields):
            raise InputError(f"--runs {text} must name one field or more, each once, as in '{{candidate}}-s{{seed}}'.")
        parts[0::2] = ["[^/]*?".join(map(re.escape, literal.split("*"))) for literal in literals]
        parts[1::2] = [f"(?P<{name}>{_RUN_FIELDS[name]})" for name in fields]
        # It matches whole parts of a path, and the last such parts.
        self._regex = re.compile(rf"(?:.*/)?{''.join(parts)}(?:/.*)?")

    def match(self, model: str | None, file: str) -> RunLabels:
        """The fields in the model's name, or else in the file's path, with or without its ending. Empty if none."""
        path = Path(file)
        without_ending = path.parent / formats.stem_of(file)
        for name in (model or "", without_ending.as_posix(), path.as_posix()):
            if match := self._regex.fullmatch(name):
                return match.groupdict()
        return {}


def collect(
    paths: Sequence[str], columns: Sequence[str] = (), runs: str | None = None, missing: Sequence[str] = ()
) -> Collected:
    """The scores under these paths. The other arguments are the flags of `sweeps analyze`."""
    collected = _collect(paths, columns, runs)
    if missing:
        collected.frame = without_codes(collected.frame, missing)
    if columns:
        collected.likely_codes = likely_codes(collected.frame)
    collected.notes = list(dict.fromkeys(collected.notes))
    collected.warnings = list(dict.fromkeys(collected.warnings))
    return collected


def _collect(paths: Sequence[str], columns: Sequence[str], runs: str | None) -> Collected:
    mapping = ColumnMapping.parse(columns)
    pattern = RunPattern(runs) if runs else None
    collected = Collected()
    files = _files(paths, collected.notes)
    tables = [file for file, kind in files.items() if kind == "table"]
    if columns and not tables:
        raise InputError("--columns is for tables, and these are all logs.")
    frames = {file: read_table(file, mapping.headers) for file in tables}
    is_one_table = len(files) == len(tables) == 1
    if is_one_table and not columns and not pattern and _has_our_columns(frames[tables[0]]):
        return Collected(with_one_number_a_row(frames[tables[0]]))

    logs = [read_inspect_log(file) for file, kind in files.items() if kind == "inspect"]
    logs += read_lm_eval_logs([file for file, kind in files.items() if kind == "lm-eval"])
    sources = [(run.model, run.file) for run in logs] + [(None, file) for file in tables]
    all_labels = _labels(sources, pattern, collected.notes)
    for run, labels in zip(logs, all_labels[: len(logs)], strict=True):
        run.labels = {"candidate": run.model} | labels
    parts = _scores_of_logs(logs, collected)
    for file, labels in zip(tables, all_labels[len(logs) :], strict=True):
        parts.append((file, _scores_of_table(frames.pop(file), file, mapping, labels, collected)))
    if len(parts) > 1:
        parts = [(file, _with_file_in_index(part, file)) for file, part in parts]
    collected.frame = pd.concat([part.astype(object) for _, part in parts])
    return collected


def _with_file_in_index(scores: pd.DataFrame, file: str) -> pd.DataFrame:
    return scores.set_axis([f"{row} of {file}" for row in scores.index])


def _scores_of_logs(logs: Sequence[LoggedRun], collected: Collected) -> list[tuple[str, pd.DataFrame]]:
    """Each log's file and scores. Adds to the notes, warnings and directions of `collected`."""
    logged_runs.name_task_variants(logs)
    logged_runs.refuse_repeats(logs)
    logged_runs.refuse_other_questions(logs)
    collected.warnings += logged_runs.prompt_warnings(logs)
    collected.warnings += logged_runs.setting_warnings(logs)
    parts = []
    for run in logs:
        scores = pd.DataFrame(run.rows, range(1, len(run.rows) + 1), dtype=object)
        parts.append((run.file, _labelled(scores, run.labels)))
        collected.better |= run.better
        collected.notes += run.notes
        collected.warnings += run.warnings
    return parts


def _has_our_columns(frame: pd.DataFrame) -> bool:
    return {plain_name(str(name)) for name in frame.columns}.issuperset(REQUIRED)


def _scores_of_table(
    frame: pd.DataFrame, file: str, mapping: ColumnMapping, labels: RunLabels, collected: Collected
) -> pd.DataFrame:
    """Adds to the notes and directions of `collected`."""
    is_higher_better = False
    if mt_bench.is_judgments(frame):
        frame, usual = mt_bench.scores_of(frame, collected.notes)
        mapping = ColumnMapping(usual | mapping.theirs)
        is_higher_better = mapping.theirs["value"] == usual["value"]
    table = _labelled(mapping.apply(frame, file, collected.notes), labels)
    if lacking := [name for name in ("value", "metric") if name not in table]:
        fix = f"Say which holds it, as in --columns {lacking[0]}=NAME. {columns_in_words(frame)}"
        raise InputError(f'{file} has no column "{lacking[0]}". {fix}')
    if is_higher_better:
        collected.better |= {metric: "higher" for metric in Labels.of(table["metric"]).labels if metric}
    if "candidate" not in table:
        collected.notes.append("A table without a candidate column is named after its file.")
        table = table.assign(candidate=formats.stem_of(file))
    return table


def _files(paths: Sequence[str], notes: list[str]) -> dict[str, str]:
    """Each file once, with its kind."""
    by_real_path: dict[str, tuple[str, str]] = {}
    for path in paths:
        if locations.is_local(path) and Path(path).expanduser().is_dir():
            kinds = _files_in_folder(path, notes)
        else:
            kinds = {file: _kind(file) for file in samples_beside(path) or [path]}
        for file, kind in kinds.items():
            by_real_path[os.path.realpath(file)] = (file, kind)
    return dict(by_real_path.values())


def _files_in_folder(folder: str, notes: list[str]) -> dict[str, str]:
    """A folder's logs or, if it has none, its tables, each with its kind."""
    kinds = {file: _kind(file) for file in _readable_files(Path(folder).expanduser())}
    if not kinds:
        raise InputError(f"{folder} holds no Inspect log, no samples of lm-eval and no table.")
    logs = {file: kind for file, kind in kinds.items() if kind != "table"}
    if not logs:
        return kinds
    if unread := [file for file in kinds if file not in logs and formats.format_of(file) != ".json"]:
        notes.append(f"Only the logs in {folder} were read, and not {short_list(unread)}.")
    return logs


def _is_hidden(relative_path: Path) -> bool:
    return any(part.startswith((".", "~")) for part in relative_path.parts)


def _readable_files(folder: Path) -> list[str]:
    visible = (path for path in folder.rglob("*") if not _is_hidden(path.relative_to(folder)))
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


def _labels(sources: Sequence[tuple[str | None, str]], pattern: RunPattern | None, notes: list[str]) -> list[RunLabels]:
    """What `--runs` reads in each source, which is a model's name, if it has one, and a file."""
    if pattern is None:
        return [{} for _ in sources]
    matches = [pattern.match(model, file) for model, file in sources]
    if not any(matches):
        names = dict.fromkeys(filter(None, chain(*sources)))
        raise InputError(f"--runs {pattern.text} matches no model's name and no path among: {short_list(names, 6)}.")
    unmatched = dict.fromkeys(model or file for (model, file), match in zip(sources, matches, strict=True) if not match)
    if unmatched:
        notes.append(f"These do not match --runs, so they keep their own names: {short_list(unmatched, 6)}.")
    return matches


def _labelled(table: pd.DataFrame, labels: RunLabels) -> pd.DataFrame:
    labelled = table.assign(**labels)
    if "generation" in labels and "generation" in table:  # each log has its own epochs
        epochs = table["generation"].astype(object).map(str)
        labelled = labelled.assign(generation=labels["generation"] + "-" + epochs)
    return labelled
