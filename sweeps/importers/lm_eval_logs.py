"""The files that lm-eval writes with `--log_samples`: samples for each task, and a results file beside them.

Up to 0.4.2 they are `results.json` and `MODEL_ARGS_TASK.jsonl`, and later both have a time in their names. A sample
names its filter and its metrics from 0.4.7 on.
"""

import hashlib
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from sweeps.core import InputError, short_list
from sweeps.data.files import formats
from sweeps.data.files.formats import SourceFile
from sweeps.importers.logged_runs import LoggedRun
from sweeps.stats.scores.columns import parse_number

Json = Mapping[str, Any]
_TIME = r"\d{4}-\d\d-\d\dT[\d.-]*\d"
_SAMPLES = re.compile(rf"samples_(?P<task>.+)_(?P<time>{_TIME})\.jsonl(\.\w+)?")
_RESULTS = re.compile(rf".*_(?P<time>{_TIME})\.json(\.\w+)?")
_UNTIMED_RESULTS = "results.json"
_RENAMED = {"perplexity": "log_likelihood"}
"""Under "perplexity" lm-eval logs each item's log-likelihood."""
_NO_METRICS = {"doc_id", "doc", "target", "arguments", "resps", "filtered_resps", "filter", "metrics"}
_PAIRS = re.compile(r"f1|mcc|.*perplexity|bits_per_byte|brier_score")
"""Metrics whose list is a pair of unlike things, such as a label and a prediction."""


@dataclass(frozen=True)
class _Score:
    """What one document got in one metric, under one filter."""

    item: str
    prompt_hash: str
    value: Any


def is_lm_eval_samples(location: str, head: bytes) -> bool:
    opens_alike = re.match(rb'\W*\{\s*"doc_id"\s*:\s*\d+,\s*"doc"', head) and formats.format_of(location) == ".jsonl"
    return bool(opens_alike or _SAMPLES.fullmatch(Path(location).name))


def samples_beside(location: str) -> list[str] | None:
    """The samples of a results file, or None for any other file."""
    path = Path(location).expanduser()
    if path.name == _UNTIMED_RESULTS and path.is_file():
        return [str(file) for file in sorted(path.parent.glob("*.jsonl")) if _untimed_task(file)] or None
    named = _RESULTS.fullmatch(path.name)
    if not (named and path.name.startswith("results_") and path.is_file()):
        return None
    samples = sorted(path.parent.glob(f"samples_*_{named['time']}.jsonl*"))
    if not samples:
        raise InputError(f"{location} holds only means, and no samples lie beside it. Run lm-eval with --log_samples.")
    return list(map(str, samples))


def read_lm_eval_logs(files: Sequence[str]) -> list[LoggedRun]:
    """A run for each task or group. The files of one lm-eval call are read together, as a group's tasks are pooled."""
    calls: dict[Path, dict[str, str]] = defaultdict(dict)
    runs = []
    try:
        for file in files:
            task, results = _task_and_results(Path(file).expanduser())
            if results:
                calls[results][task] = file
            else:
                runs += _runs({task: file}, {})
        for results_file, files_by_task in calls.items():
            runs += _runs(files_by_task, formats.read_json(str(results_file)))
        return runs
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        problem = f"{type(error).__name__}: {error}"
        raise InputError(f"{short_list(files)}: not laid out as lm-eval's samples and results ({problem}).") from error


def _task_and_results(samples: Path) -> tuple[str, Path | None]:
    """The task of a file of samples, and the results file of its call. Each may be unknown."""
    if named := _SAMPLES.fullmatch(samples.name):
        beside = sorted(samples.parent.glob(f"*_{named['time']}.json*"))
        results = [path for path in beside if _RESULTS.fullmatch(path.name)]
        return named["task"], results[0] if results else None
    task = _untimed_task(samples)
    return task, samples.with_name(_UNTIMED_RESULTS) if task else None


def _untimed_task(samples: Path) -> str:
    """The task that `MODEL_ARGS_TASK.jsonl` is named for, by the `results.json` beside it. Empty for another file."""
    path = samples.with_name(_UNTIMED_RESULTS)
    results = formats.read_json(str(path)) if path.is_file() else None
    if not (isinstance(results, dict) and results.keys() >= {"results", "configs", "config"}):
        return ""
    tasks = [task for task in results["configs"] if samples.stem.endswith(f"_{task}")]
    arguments = re.sub("[/=]", "__", str(results["config"].get("model_args") or ""))
    return next((task for task in tasks if samples.stem == f"{arguments}_{task}"), "")


def _runs(files: Mapping[str, str], results: Json) -> list[LoggedRun]:
    runs: dict[str, LoggedRun] = {}
    pooled: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    meanless: dict[str, None] = {}
    headlines = results.get("results", {})
    for task, file in files.items():
        groups = [name for name in _groups_of(task, results) if _tasks_of(name, results) <= files.keys()]
        for (name, filter_name), scores in _scores(file, task, results).items():
            key = f"{name},{filter_name}"
            rows = _rows(name, scores, headlines.get(task, {}).get(key))
            if not rows:
                meanless[name] = None
                continue
            suite = next((group for group in groups if key in headlines.get(group, ())), task)
            metric = f"{_RENAMED.get(name, name)},{filter_name}".removesuffix(",none")
            shared = {"suite": suite or None, "metric": metric}
            setting_prefix = ""
            if suite != task:
                shared["task"] = task
                setting_prefix = f"{task}."
            run = runs.setdefault(suite, LoggedRun(file, _model_of(file, task, results), suite))
            run.rows += [shared | row for row in rows]
            run.prompts |= {score.item: score.prompt_hash for score in scores if score.prompt_hash}
            if "configs" in results:
                run.settings = (run.settings or {}) | _settings(task, results, setting_prefix)
            if name not in _RENAMED:
                pooled[suite, metric, key] += [row["value"] for row in rows if row["value"] is not None]
                is_higher = _is_higher_better(task, name, results)
                if is_higher is not None:
                    run.better[metric] = "higher" if is_higher else "lower"
    if not runs:
        raise InputError(f"{short_list(files.values())}: {short_list(meanless) or 'it'} has no mean over items.")
    for (suite, metric, key), values in pooled.items():
        if values:
            runs[suite].check_headline(metric, fmean(values), key, headlines.get(suite, {}).get(key))
    first = next(iter(runs.values()))
    if meanless:
        first.warnings.append(f"Left out, as they are no means over items: {short_list(meanless, 8)}.")
    if not results:
        first.notes.append(
            f"{first.file} has no results file beside it, so it is taken to be whole, and of {first.model}."
        )
    return list(runs.values())


def _model_of(file: str, task: str, results: Json) -> str:
    if results.get("model_name"):
        return str(results["model_name"])
    given = dict(re.findall(r"(\w+)=([^,]+)", str(results.get("config", {}).get("model_args"))))
    for name in ("peft", "delta", "pretrained", "model", "path", "engine"):  # the order in which later releases look
        if name in given:
            return str(given[name])
    return Path(file).resolve().parent.name if task else formats.stem_of(file)


def _settings(task: str, results: Json, prefix: str) -> dict[str, Any]:
    """What could change a task's scores, and shows in no prompt."""
    config = results["configs"].get(task, {})
    settings = dict(config.get("generation_kwargs") or {})
    settings["num_fewshot"] = config.get("num_fewshot") or 0
    settings["task_version"] = results.get("versions", {}).get(task)
    return {prefix + name: value for name, value in settings.items()}


def _is_higher_better(task: str, metric: str, results: Json) -> bool | None:
    listed = results.get("configs", {}).get(task, {}).get("metric_list") or ()
    declared = {entry["metric"]: entry.get("higher_is_better") for entry in listed}
    is_higher = (declared | results.get("higher_is_better", {}).get(task, {})).get(metric)
    return is_higher if isinstance(is_higher, bool) else None


def _rows(metric: str, scores: Sequence[_Score], headline: object) -> list[dict[str, Any]]:
    """A row for each document, or for each member of its list. There are none for a metric that is no mean."""
    if all(isinstance(score.value, int | float | None) for score in scores):
        return [{"item": score.item, "value": score.value} for score in scores]
    if not _is_mean_of_members(metric, [score.value for score in scores], headline):
        return []
    rows = []
    for score in scores:
        for place, member in enumerate(score.value):
            rows.append({"item": f"{score.item}#{place}", "cluster": score.item, "value": member})
    return rows


def _is_mean_of_members(metric: str, values: Sequence[Any], headline: object) -> bool:
    """Whether a metric joins its documents' lists and takes their mean, as IFEval does over instructions."""
    if _PAIRS.fullmatch(metric) or not all(isinstance(value, list) for value in values):
        return False
    members = list(chain.from_iterable(values))
    if not members or not all(isinstance(member, int | float) for member in members):
        return False
    if isinstance(headline, int | float):
        return math.isclose(fmean(members), headline, rel_tol=1e-5, abs_tol=1e-6)
    return all(isinstance(member, bool) for member in members) or len(set(map(len, values))) > 1


def _scores(file: str, task: str, results: Json) -> dict[tuple[str, str], list[_Score]]:
    """By metric and filter. An item is the document's hash, numbered where a task repeats a document."""
    scores: dict[tuple[str, str], list[_Score]] = defaultdict(list)
    seen: Counter[tuple[str, str]] = Counter()
    headline_keys = results.get("results", {}).get(task, ())
    reported = list(dict.fromkeys(key.partition(",")[2] for key in headline_keys if "," in key))
    filter_list = results.get("configs", {}).get(task, {}).get("filter_list") or ()
    configured = [entry["name"] for entry in filter_list]
    for filter_name, line in _lines_with_filters(file, configured or reported):
        document = line.get("doc_hash") or _hash_of(line["doc"])
        seen[filter_name, document] += 1
        item = f"{task}/{document[:16]}/{seen[filter_name, document]}"
        names = line.get("metrics") or [key for key in line if key not in _NO_METRICS and not key.endswith("_hash")]
        for name in names:
            scores[name, filter_name].append(_Score(item, line.get("prompt_hash", ""), _as_logged(line[name])))
    counts = Counter(filter_name for filter_name, _ in seen.elements())
    fewest = min((counts[name] for name in reported or counts), default=0)
    expected = results.get("n-samples", {}).get(task, {}).get("effective") or max(counts.values(), default=1)
    if fewest < expected:
        raise InputError(f"{file} is cut off: it holds {fewest:,} of {expected:,} documents.")
    return scores


def _lines_with_filters(file: str, filters: Sequence[str]) -> Iterator[tuple[str, Json]]:
    """Where lines name no filter, a document has one for each of the task's filters, in their order."""
    names = filters or ["none"]
    times_seen: Counter[int] = Counter()
    for number, line in SourceFile.at(file).records():
        if "filter" in line:
            yield line["filter"], line
            continue
        place = times_seen[line["doc_id"]]
        times_seen[line["doc_id"]] += 1
        if place >= len(names):
            raise InputError(
                f"{file}, row {number}: document {line['doc_id']} is scored once more, under a filter that has no "
                "name here. Put the results file of the same run beside it."
            )
        yield names[place], line


def _hash_of(document: Json) -> str:
    """The `doc_hash` that later releases log, so that their runs pair with earlier ones."""
    text = json.dumps(document, indent=2, ensure_ascii=False)
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _as_logged(value: Any) -> Any:
    """lm-eval writes NumPy's truth values and short floats as text."""
    if isinstance(value, list):
        return list(map(_as_logged, value))
    if value in ("True", "False"):
        return value == "True"
    number = parse_number(value) if isinstance(value, str) and value else None
    return value if number is None else number


def _groups_of(name: str, results: Json) -> list[str]:
    """The groups that hold a task, from the outermost."""
    parent = next((group for group, members in results.get("group_subtasks", {}).items() if name in members), None)
    return [*_groups_of(parent, results), parent] if parent and parent != name else []


def _tasks_of(name: str, results: Json) -> set[str]:
    members = [member for member in results["group_subtasks"].get(name, ()) if member != name]
    return set().union(*(_tasks_of(member, results) for member in members)) or {name}
