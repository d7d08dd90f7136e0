"""An Inspect task as loaded: its samples as items, and its scorers by name."""

import json
import random
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from inspect_ai._eval.loader import load_task_spec
from inspect_ai._eval.task.util import task_run_dir
from inspect_ai._util.registry import registry_params, registry_unqualified_name
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessage, ChatMessageUser
from inspect_ai.scorer import Scorer
from inspect_ai.scorer._scorer import scorer_metrics, unique_scorer_name
from pydantic_core import to_jsonable_python

from evaluators.suites.inspect.child.provider import our_message
from evaluators.suites.inspect.child.task_files import TaskFiles
from sweeps.core import InputError, Item, digest, first_line, short_list

_MOST_LEVELS = 50
"""A metadata key with more values than this is nothing to slice by."""
_OUR_COLUMNS = {"candidate", "suite", "judge", "step", "context", "metric", "value"}
_OUR_COLUMNS |= {"seed", "cluster", "item", "generation", "judge_pass"}


class LoadedTask:
    def __init__(self, name: str, arguments: Mapping[str, Any]) -> None:
        random.seed(0)  # a task that shuffles with no seed must give every process the same samples
        np.random.seed(0)
        modules_before = set(sys.modules)
        self.files = TaskFiles()
        self.name = name
        self.task = _load(name, arguments)
        self.task.model = None
        self.samples: dict[str, Sample] = {}
        for number, sample in enumerate(self.task.dataset, 1):
            sample.id = number if sample.id is None else sample.id
            if self.samples.setdefault(str(sample.id), sample) is not sample:
                raise InputError(f"two samples of {name} have the id {sample.id}.")
        self.scorers: dict[str, Scorer] = {}
        for scorer in self.task.scorer or ():
            self.scorers[unique_scorer_name(scorer, list(self.scorers))] = scorer
        if not self.scorers:
            raise InputError(f"{name} has no scorer.")
        self._sources = _source_files(name, sys.modules.keys() - modules_before)
        code = [file.read_text("utf-8") for file in self._sources]
        self._code = digest([version("inspect_ai"), self.task.name, self.task.version, dict(arguments), code])

    @property
    def sandboxes(self) -> set[str]:
        """The kinds of sandbox that it uses."""
        return {owner.sandbox.type for owner in (self.task, *self.samples.values()) if owner.sandbox}

    def items(self) -> list[Item]:
        factors = self._factors()
        cluster_key = self._cluster_key()
        items = []
        for name, sample in self.samples.items():
            metadata = sample.metadata or {}
            item = Item(
                id=name,
                messages=[our_message(message) for message in messages_of(sample)],
                cluster=str(metadata[cluster_key]) if cluster_key in metadata else None,
                factors={key: str(metadata[key]) for key in factors},
                reference=sample.target if isinstance(sample.target, str) else json.dumps(sample.target),
                payload=json.dumps({"sample": self._digest(sample)}),
            )
            items.append(item)
        return items

    def with_files(self, items: list[Item]) -> list[Item]:
        """The items, keyed also on the files that the task has read until now, and on those that each sample names."""
        folder = Path(task_run_dir(self.task))
        read = self.files.stop_watching(folder, self._sources, self.task.dataset.location)
        keyed = []
        for item in items:
            files = read | self.files.named_by(self.samples[item.id], self.task.sandbox, folder)
            payload = json.loads(item.payload)
            if files:
                payload["files"] = digest(sorted(files))
            keyed.append(replace(item, payload=json.dumps(payload)))
        return keyed

    def sample_of(self, item: Item) -> Sample:
        sample = self._by_digest.get(json.loads(item.payload)["sample"])
        if sample is None:
            raise InputError(f"{self.name} has changed since the plan was made, or gives other samples at each load.")
        return sample

    def declared(self, scorer: str) -> Iterator[tuple[str | None, list[Any]]]:
        """The metrics that the task computes from a scorer's value (under None), or from each key of its value."""
        given = self.task.metrics or scorer_metrics(self.scorers[scorer])
        entries = [given] if isinstance(given, dict) else given
        yield None, [entry for entry in entries if not isinstance(entry, dict)]
        for entry in entries:
            if isinstance(entry, dict):
                yield from entry.items()

    def _factors(self) -> list[str]:
        """The keys of the metadata that every sample has, with few enough values to slice by."""
        metadata = [sample.metadata or {} for sample in self.samples.values()]
        factors = []
        for key in metadata[0]:
            levels = [entries.get(key) for entries in metadata]
            is_plain = all(isinstance(level, str | int) for level in levels)
            if key.lower() not in _OUR_COLUMNS and is_plain and len(set(levels)) <= _MOST_LEVELS:
                factors.append(key)
        return factors

    def _cluster_key(self) -> Any:
        """The key of the metadata by which one of the task's metrics clusters samples, if any does."""
        for scorer in self.scorers:
            for _, metrics in self.declared(scorer):
                for metric in metrics:
                    if key := registry_params(metric).get("cluster"):
                        return key
        return None

    @cached_property
    def _by_digest(self) -> dict[str, Sample]:
        return {self._digest(sample): sample for sample in self.samples.values()}

    def _digest(self, sample: Sample) -> str:
        turns = [our_message(message) for message in messages_of(sample)]
        rest = to_jsonable_python(
            sample.model_dump(exclude={"input"}), fallback=lambda value: re.sub("0x[0-9a-f]+", "", repr(value))
        )
        return digest([self._code, turns, json.dumps(rest, sort_keys=True)])


def messages_of(sample: Sample) -> list[ChatMessage]:
    return [ChatMessageUser(content=sample.input)] if isinstance(sample.input, str) else list(sample.input)


def metric_name(metric: Any) -> str:
    return str(registry_unqualified_name(metric))


def _load(name: str, arguments: Mapping[str, Any]) -> Any:
    try:
        tasks = load_task_spec(name, dict(arguments))
    except Exception as error:
        raise InputError(f"Inspect cannot load {name}: {type(error).__name__}: {first_line(error)}") from error
    if not tasks:
        raise InputError(
            f"Inspect knows no task {name}. Name one as PACKAGE/TASK, with the package installed, or as FILE.py@TASK."
        )
    if len(tasks) > 1:
        raise InputError(
            f"{name} holds several tasks: {short_list([task.name for task in tasks], 10)}. Name one, as FILE.py@TASK."
        )
    return tasks[0]


def _source_files(name: str, imported: set[str]) -> list[Path]:
    """The task's file, with the modules that it imported from its folder. Or its package's modules."""
    files = {}
    for module in imported:
        if file := getattr(sys.modules[module], "__file__", None):
            files[module] = Path(file)
    location = Path(name.partition("@")[0])
    if location.exists():
        folder = location if location.is_dir() else location.parent
        sources = set(location.rglob("*.py")) if location.is_dir() else {location}
        for path in files.values():
            if path.is_relative_to(folder) and "site-packages" not in path.relative_to(folder).parts:
                sources.add(path)
    else:
        package = name.partition("/")[0]
        sources = {path for module, path in files.items() if module.partition(".")[0] == package}
    return sorted(path for path in sources if path.suffix == ".py")
