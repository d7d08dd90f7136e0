"""Loading lm-eval's tasks, and their metrics as ours: means of items, and composites of such means."""

import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import product
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from sweeps.core import InputError, Metric, first_line, suggest

Task = Any  # one of lm-eval's
Group = Any
Kind = Literal["mean", "parts", "brier_score", "perplexity", "weighted_perplexity", "bits_per_byte"]
"""How lm-eval sums up a metric. `parts` is the mean over lists that are joined, and the last four are its own names."""
Values = dict[str, float | list[float] | None]

_RATE = re.compile(r"(^|_)(acc|accuracy|exact_match|em|math_verify)(_|$)|^pass[@_]")
_WEIGHTS = {"word_perplexity": "words", "byte_perplexity": "bytes", "bits_per_byte": "bytes"}
_INVALID = "[invalid]"
"""What lm-eval's filters give when they find no answer."""
_ABOUT_DATA = (
    "If its data cannot be downloaded, check the network and HF_TOKEN, or give include_path a task that names local "
    "files."
)


@dataclass(frozen=True)
class Loaded:
    tasks: dict[str, Task]
    groups: dict[str, Group]
    """The groups, each before its subgroups."""


def load(name: str, include_path: str | None) -> Loaded:
    try:
        import datasets
        from lm_eval.tasks import TaskManager
    except ImportError as error:
        raise InputError(f'suite=lm_eval needs lm-eval ({first_line(error)}). Run pip install ".[lm-eval]".') from error

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or even a local file is reported to Hugging Face
    # Indexing lm-eval's own tasks takes many seconds, and a user's single task needs none of them.
    manager = TaskManager(include_path=include_path, include_defaults=False)
    if name not in manager.all_subtasks:
        manager = TaskManager(include_path=include_path)
    if name not in manager.all_tasks:
        hint = suggest(name, manager.all_tasks)
        if not hint.endswith("?"):  # there are too many to choose from
            hint = "See: lm-eval ls tasks"
        raise InputError(f"lm-eval has no task {name}. {hint}")
    try:
        with seeded_as_in_lm_eval():
            loaded = manager.load([name])
    except Exception as error:  # a task is a program, and fails in any way
        cause = f"{type(error).__name__}: {first_line(error)}"
        advice = "Install what it names." if isinstance(error, ImportError) else _ABOUT_DATA
        raise InputError(f"lm-eval cannot load the task {name} ({cause}). {advice}") from error
    return Loaded(dict(loaded["tasks"]), dict(loaded["groups"]))


@contextmanager
def seeded_as_in_lm_eval() -> Iterator[None]:
    """Some tasks shuffle their choices with the global random streams, which lm-eval's command seeds like this."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(0)
    np.random.seed(1234)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@dataclass(frozen=True)
class _Entry:
    kind: Kind
    names: tuple[str, ...]
    """The metrics of ours that hold its values for one document."""


@dataclass
class MetricTable:
    """The metrics of a task or a group, and how a document's responses become their values."""

    tasks: dict[str, Task]
    metrics: dict[str, Metric] = field(default_factory=dict)
    composites: dict[str, dict[str, Any]] = field(default_factory=dict)
    refused: dict[str, None] = field(default_factory=dict)
    """The metrics that are no mean of items, and that we cannot compute."""
    _entries: dict[tuple[str, str, str], _Entry] = field(default_factory=dict)
    """By task, metric and filter."""

    @classmethod
    def of(cls, name: str, loaded: Loaded) -> "MetricTable":
        table = cls(loaded.tasks)
        averaged_parts: defaultdict[str, list[str]] = defaultdict(list)
        for task_name, task in loaded.tasks.items():
            filter_names = [ensemble.name for ensemble in _filters(task)]
            for metric, filter_name in product(_names(task), filter_names):
                kind = _kind_of(task.aggregation().get(metric))
                if kind is None:
                    table.refused[metric] = None
                    continue
                group = task_name
                pools_documents = True
                if kind in ("mean", "brier_score"):
                    group, pools_documents = _aggregating_group(loaded, task_name, metric, filter_name)
                owner = group if pools_documents else task_name
                spelling = _spelling(name, owner, filter_name)
                higher_is_better = task.higher_is_better().get(metric) is not False
                table._entries[task_name, metric, filter_name] = table._add(kind, metric, spelling, higher_is_better)
                if not pools_documents:
                    composite = _spelling(name, group, filter_name)(metric)
                    averaged_parts[composite].append(spelling(metric))
        for composite, parts in averaged_parts.items():
            table.composites[composite] = {
                "kind": "weighted_sum",
                "weights": {f"{{suite}}.{part}": 1 / len(parts) for part in parts},
                "better": table.metrics[parts[0]].better,
            }
        return table

    def values(self, task_name: str, doc: Any, responses: list[list[Any]]) -> Values:
        task = self.tasks[task_name]
        values: Values = {}
        for filter_name, filtered in _filtered(task, doc, responses):
            for metric, value in task.process_results(doc, filtered).items():
                if entry := self._entries.get((task_name, metric, filter_name)):
                    values |= zip(entry.names, _per_document(entry.kind, value), strict=True)
        return values

    def can_parse(self, task_name: str, doc: Any, responses: list[list[Any]]) -> bool:
        return any(filtered != [_INVALID] for _, filtered in _filtered(self.tasks[task_name], doc, responses))

    def _add(self, kind: Kind, metric: str, spelled: Callable[[str], str], higher_is_better: bool) -> _Entry:
        if kind in ("mean", "parts", "brier_score"):
            mean = Metric(spelled(metric), "higher" if higher_is_better else "lower", None, None)
            if _RATE.search(metric):
                mean = replace(mean, low=0, high=1)
            added = [mean]
        else:
            added = self._add_perplexity(kind, metric, spelled)
        names = tuple(part.name for part in added)
        self.metrics.update(zip(names, added, strict=True))
        return _Entry(kind, names)

    def _add_perplexity(self, kind: Kind, metric: str, spelled: Callable[[str], str]) -> list[Metric]:
        """Adds a composite, and returns its parts: the log-likelihood, and perhaps the words or bytes that it spans."""
        stem = "" if metric in (*_WEIGHTS, "perplexity") else f"{metric}_"
        log_likelihood = Metric(spelled(f"{stem}loglikelihood"), "higher", None, None)
        parts = [log_likelihood]
        ratio: dict[str, Any] = {"kind": "ratio", "of": f"{{suite}}.{log_likelihood.name}", "better": "lower"}
        if kind != "perplexity":
            weight = Metric(spelled(_WEIGHTS.get(metric, f"{stem}weight")), "higher", 0, None)
            parts.append(weight)
            ratio["per"] = f"{{suite}}.{weight.name}"
        if kind == "bits_per_byte":
            ratio["times"] = -1 / math.log(2)
        else:
            ratio |= {"times": -1, "exponential": True}
        self.composites[spelled(metric)] = ratio
        return parts


def _spelling(chosen: str, owner: str, filter_name: str) -> Callable[[str], str]:
    """A metric keeps lm-eval's name, after that of its task or subgroup if the suite has several."""
    prefix = "" if owner == chosen else f"{owner}/"
    suffix = "" if filter_name == "none" else f",{filter_name}"
    return lambda metric: f"{prefix}{metric}{suffix}"


def _aggregating_group(loaded: Loaded, task_name: str, metric: str, filter_name: str) -> tuple[str, bool]:
    """The outermost group that averages this metric of a task, or else the task; and if documents count alike."""
    for name, group in loaded.groups.items():
        for rule in group.aggregate_metric_list or ():
            applies = rule.metric == metric and filter_name in (rule.filter_list or [filter_name])
            if applies and loaded.tasks[task_name] in group.get_all_tasks():
                return name, bool(rule.weight_by_size)
    return task_name, True


def _filters(task: Task) -> list[Any]:
    from lm_eval.filters import build_filter_ensemble

    return list(getattr(task, "_filters", None) or [build_filter_ensemble("none", [("take_first", None)])])


def _filtered(task: Task, doc: Any, responses: list[list[Any]]) -> Iterator[tuple[str, list[Any]]]:
    instances = [SimpleNamespace(resps=repeats, doc=doc, filtered_resps={}) for repeats in responses]
    for ensemble in _filters(task):
        ensemble.apply(instances)
        yield ensemble.name, [instance.filtered_resps[ensemble.name] for instance in instances]


def _names(task: Task) -> list[str]:
    """A task's metrics. Some give several values, whose names show only once a reply has been scored."""
    names = list(task.aggregation())
    if task.OUTPUT_TYPE == "generate_until":
        with suppress(Exception):  # the made-up reply may be one that it cannot score
            doc = task.eval_docs[0]
            _, filtered = next(_filtered(task, doc, [["0"] * task.config.repeats]))
            given = list(task.process_results(doc, filtered))
            return list(dict.fromkeys([*given, *names])) if task.config.process_results else given
    return names


def _kind_of(aggregate: Callable[[Any], Any] | None) -> Kind | None:
    """Tasks bring functions of their own, so a mean is known by what it computes."""
    from lm_eval.api import metrics

    named: list[Kind] = ["brier_score", "perplexity", "weighted_perplexity", "bits_per_byte"]
    for name in named:
        if aggregate is getattr(metrics, name):
            return name
    if aggregate is None or (_gives(aggregate, [0.0, 1.0, 1.0, 0.25], 0.5625) and _gives(aggregate, [-1, 3, 700], 234)):
        return "mean"
    return "parts" if _gives(aggregate, [[True, False], [True], [False, False, False, True, False]], 0.375) else None


def _gives(aggregate: Callable[[Any], Any], values: Sequence[Any], expected: float) -> bool:
    with suppress(Exception):
        return math.isclose(aggregate(values), expected)
    return False


def _per_document(kind: Kind, value: Any) -> list[float | list[float]]:
    if kind == "parts":
        return [[float(part) for part in value]]
    if kind == "brier_score":
        gold, probabilities = value
        return [float(((probabilities - np.eye(len(probabilities))[gold]) ** 2).sum())]
    if kind in ("weighted_perplexity", "bits_per_byte"):
        return [float(value[0]), float(value[1])]
    return [round(float(value), 12)]  # a sum of probabilities may be a hair above 1
