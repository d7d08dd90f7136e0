"""Inspect's `.eval` and `.json` logs. Reading them needs no Inspect."""

import json
import math
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

import pandas as pd

from sweeps.core import InputError, counted, first_line, short_list
from sweeps.data.files import formats, locations, size_limits
from sweeps.data.files.sheets import plain_name
from sweeps.importers.logged_runs import LoggedRun
from sweeps.stats.scores.columns import parse_number
from sweeps.stats.scores.directions import direction_of
from sweeps.stats.scores.score_table import COLUMNS

if sys.version_info >= (3, 14):
    import zipfile

    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError, zipfile

Json = Mapping[str, Any]
_LETTERS = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_WORDS = {"yes": 1.0, "no": 0.0}
_EVAL_OBJECT = re.compile(rb'\A\W*\{.*"eval"\s*:\s*\{.*"(task|eval_id|run_id)"', re.DOTALL)
_COMPARED_CHARS = 500
"""Summaries cut long inputs, and `.json` logs do not."""
_RETRY = "Finish it with `inspect eval-retry`, or leave it out."
_LIMITS = ("message_limit", "token_limit", "turn_limit", "time_limit", "working_limit", "cost_limit", "score_on_error")
_SECRET = re.compile(r"(api_?key|secret|password|token)$", re.IGNORECASE)
_NO_EFFECT = re.compile(r"seed|cache.*|batch|.*(connections|retries|timeout|headers|logprobs)")
"""Options of generation that say how requests are sent, or that differ between the repeats of any run."""


def is_inspect_log(location: str, head: bytes) -> bool:
    if formats.suffix_of(location) == ".eval":
        return True
    return formats.format_of(location) == ".json" and bool(_EVAL_OBJECT.match(head))


def read_inspect_log(location: str) -> LoggedRun:
    try:
        header, samples = _read_zip(location) if formats.suffix_of(location) == ".eval" else _read_json(location)
        _check_finished(location, header, samples)
        return _run_of(location, header, samples)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{location} is not laid out as an Inspect log ({type(error).__name__}: {error}).") from error


def _read_zip(location: str) -> tuple[Json, list[Json]]:
    """The header of an `.eval` log, and the summaries of its samples."""
    if locations.is_local(location):
        file = locations.open_file(Path(location).expanduser())
    else:
        file = BytesIO(locations.read_bytes(location))
    try:
        with file, zipfile.ZipFile(file) as archive:
            return _read_archive(archive, location)
    except (zipfile.BadZipFile, ZstdError, zlib.error, EOFError, OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{location} is cut off or damaged ({first_line(error)}).") from error


def _read_archive(archive: zipfile.ZipFile, location: str) -> tuple[Json, list[Json]]:
    def member(name: str) -> Any:
        size_bytes = archive.getinfo(name).file_size
        size_limits.check_bytes(size_bytes, size_limits.MOST_LOADED_BYTES, f"{name} in {location}")
        return size_limits.load_json(archive.read(name).decode())

    names = archive.namelist()
    if "header.json" not in names:
        raise InputError(f"{location} is cut off: it has no header, which Inspect writes last. {_RETRY}")
    header = member("header.json")
    summaries = member("summaries.json") if "summaries.json" in names else []
    if header.get("invalidated"):  # only the whole samples say which
        sample_names = [name for name in names if name.startswith("samples/") and name.endswith(".json")]
        marks = {(sample["id"], sample["epoch"]): sample.get("invalidation") for sample in map(member, sample_names)}
        for summary in summaries:
            summary["invalidation"] = marks[summary["id"], summary["epoch"]]
    return header, summaries


def _read_json(location: str) -> tuple[Json, list[Json]]:
    log = formats.read_json(location)
    return log, log.get("samples") or []


def _check_finished(location: str, header: Json, samples: list[Json]) -> None:
    if header["status"] != "success":
        raise InputError(f'{location} is cut off: its status is "{header["status"]}". {_RETRY}')
    if not samples:
        raise InputError(f"{location} holds no samples. Run the task again without --no-log-samples.")
    results = header.get("results") or {}
    if len(samples) < results.get("total_samples", 0) and not results.get("early_stopping"):
        raise InputError(f"{location} is cut off: it holds {len(samples):,} of {results['total_samples']:,} samples.")


def _run_of(location: str, header: Json, samples: list[Json]) -> LoggedRun:
    spec = header["eval"]
    reported = (header.get("results") or {}).get("scores") or []
    run = LoggedRun(location, spec["model"], spec["task"].rpartition("/")[2])
    run.task_arguments = {name: str(value) for name, value in (spec.get("task_args") or {}).items()}
    run.questions = {str(sample["id"]): _question(sample["input"]) for sample in samples}
    run.settings = _settings(header)
    values = _values(run, samples)
    _add_rows(run, samples, values, _cluster_key(reported))
    _note_lost_samples(run, samples)
    item_means = values.groupby([str(sample["id"]) for sample in samples]).mean()
    accuracies = _graded_metrics(samples)
    accuracies |= _check_headlines(run, reported, item_means.mean())
    run.better = {metric.strip(): "higher" for metric in values if metric in accuracies and _is_good_accuracy(metric)}
    return run


def _add_rows(run: LoggedRun, samples: list[Json], values: pd.DataFrame, cluster_key: str | None) -> None:
    valid = values.copy()
    valid.loc[[bool(sample.get("invalidation")) for sample in samples]] = math.nan
    for sample, scores in zip(samples, valid.to_dict("records"), strict=True):
        metadata = sample.get("metadata") or {}
        row = _factors(metadata) | {"suite": run.task, "item": str(sample["id"]), "generation": sample["epoch"]}
        if cluster_key:
            row["cluster"] = metadata.get(cluster_key)
        run.rows += [row | {"metric": metric, "value": value} for metric, value in scores.items()]


def _note_lost_samples(run: LoggedRun, samples: list[Json]) -> None:
    failed = [sample for sample in samples if sample.get("error")]
    if unscored := sum(not sample.get("scores") for sample in failed):
        run.notes.append(f"{run.file}: {counted(unscored, 'sample')} failed, so their scores are missing.")
    if scored := len(failed) - unscored:
        run.notes.append(f"{run.file}: {counted(scored, 'sample')} failed, and count as Inspect scored them.")
    if invalidated := sum(bool(sample.get("invalidation")) for sample in samples):
        run.warnings.append(
            f"{run.file} marks {counted(invalidated, 'sample')} as invalidated, so their scores are missing. "
            "Inspect's own headline still counts them."
        )


def _check_headlines(run: LoggedRun, reported: list[Json], means: pd.Series) -> set[str]:
    """Set each metric's first reported figure against its mean. Returns the metrics that Inspect calls accuracies."""
    checked = set()
    accuracies = set()
    for entry in reported:
        metric = entry["scorer"] if entry["scorer"] in means else f"{entry['scorer']}/{entry['name']}"
        headlines = [figure for figure in entry["metrics"].values() if "std" not in figure["name"]]
        if metric in means and metric not in checked and headlines:
            checked.add(metric)
            run.check_headline(metric, means[metric], headlines[0]["name"], headlines[0]["value"])
        if any(figure["name"].rpartition("/")[2] == "accuracy" for figure in headlines):
            accuracies.add(metric)
    return accuracies


def _graded_metrics(samples: list[Json]) -> set[str]:
    """The metrics whose values are all grades, such as C for correct and I for incorrect."""
    graded = set()
    others = set()
    for sample in samples:
        for metric, value in named_values(sample.get("scores") or {}):
            if isinstance(value, str) and value in _LETTERS:
                graded.add(metric)
            elif not _is_missing(value):
                others.add(metric)
    return graded - others


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _is_good_accuracy(metric: str) -> bool:
    """Whether no word of the name says otherwise. Inspect also calls the rate of `jailbreak_match` an accuracy."""
    return direction_of(f"accuracy of {metric}") == "higher"


def _settings(header: Json) -> dict[str, Any]:
    """All but the model that could change a run's scores."""
    spec = header["eval"]
    plan = header.get("plan") or {}
    generation = (spec.get("model_generate_config") or {}) | (plan.get("config") or {})
    settings = {name: value for name, value in generation.items() if not _NO_EFFECT.fullmatch(name)}
    settings |= {name: (spec.get("config") or {}).get(name) or None for name in _LIMITS}
    settings["task_version"] = spec.get("task_version") or None
    settings |= {f"task_args.{name}": value for name, value in (spec.get("task_args") or {}).items()}
    settings["solver"] = ", ".join(step["solver"] for step in plan.get("steps") or ()) or None
    for step in plan.get("steps") or ():
        for name, value in (step.get("params") or {}).items():
            key = f"{step['solver']}.{name}"
            settings[key] = [settings[key], value] if key in settings else value  # a solver may stand twice
    for scorer in spec.get("scorers") or ():
        settings |= {f"{scorer['name']}.{name}": value for name, value in (scorer.get("options") or {}).items()}
    for role, given in (spec.get("model_roles") or {}).items():
        models = given if isinstance(given, list) else [given]
        settings[f"model_roles.{role}"] = [model["model"] for model in models]
    return {name: value for name, value in settings.items() if not _SECRET.search(name)}


def _values(run: LoggedRun, samples: list[Json]) -> pd.DataFrame:
    """A row for each sample, and a column for each scorer or each key of its values. A failed one may have some."""
    unread: dict[str, dict[str, None]] = {}
    rows: list[dict[str, float | None]] = []
    for sample in samples:
        row = {}
        for metric, value in named_values(sample.get("scores") or {}):
            row[metric] = as_number(value)
            if row[metric] is None:
                spelling = json.dumps(value)[:30]
                unread.setdefault(metric, {})[spelling] = None
        rows.append(row)
    for metric, spellings in unread.items():
        run.warnings.append(
            f"{run.file}: {metric} has values that are no numbers, so missing: {short_list(spellings)}."
        )
    values = pd.DataFrame(rows, dtype=float).dropna(axis="columns", how="all")
    if values.empty:
        raise InputError(" ".join([f"{run.file} holds no scores that are numbers.", *run.warnings]))
    return values


def named_values(scores: Json) -> Iterator[tuple[str, Any]]:
    """Each scorer's value under its name, or each key of its value as SCORER/KEY."""
    for scorer, score in scores.items():
        value = score["value"]
        if isinstance(value, dict):
            yield from ((f"{scorer}/{key}", member) for key, member in value.items())
        else:
            yield scorer, value


def as_number(value: object) -> float | None:
    """A score's value by Inspect's rules. It is None for other text and for lists, which Inspect counts as 0."""
    if value is None:
        return math.nan
    if isinstance(value, int | float):
        return float(value)
    if not isinstance(value, str):
        return None
    if value in _LETTERS:
        return _LETTERS[value]
    return _WORDS.get(value.lower(), parse_number(value))


def _question(given: Any) -> str:
    if not isinstance(given, str):
        contents = (turn["content"] for turn in given if turn["role"] == "user")
        content = next(contents, "")
        given = content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)
    return "".join(given.split())[:_COMPARED_CHARS]


def _factors(metadata: Json) -> dict[str, Any]:
    plain = {plain_name(name): value for name, value in metadata.items() if isinstance(value, str | int)}
    return {name: value for name, value in plain.items() if name not in (*COLUMNS, "filter", "scorer")}


def _cluster_key(reported: list[Json]) -> str | None:
    """The metadata key by which the task clusters its standard error."""
    for entry in reported:
        for metric in entry["metrics"].values():
            if key := (metric.get("params") or {}).get("cluster"):
                return str(key)
    return None
