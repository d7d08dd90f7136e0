"""Edits that change units' keys and no result but the random streams: a renamed data group, a longer context.

A folder goes on with the spelling that it has, and says so, since retraining is dear.
"""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sweeps.config import Setup, Sweep
from sweeps.core import DataSet, Examples, InputError, Model, Settings, TokenizedRows, Trainer
from sweeps.store import DamagedRunError, History, RunRecord
from sweeps.user_code import plug_ins_in

_OTHER_STREAMS = "A fresh folder would draw other random streams."


class ContextLengths:
    """Keys a unit by the `context_tokens` that the folder had before it was raised, if that cuts nothing."""

    def __init__(self, history: History, sweep: Sweep) -> None:
        self._history = history
        self._asked = {(model.revision, model.context_tokens) for model in (c.setup.model for c in sweep.candidates)}
        self.earlier = dict(history.last_record.earlier_contexts) if history.last_record else {}
        """The earlier length, by a model's revision and its present length."""
        self.notes: list[str] = []
        self._decided: set[str] = set()

    def keyed(self, model: Model, data: DataSet | None = None, trainer: Trainer | None = None) -> Model:
        """The model as a unit's key has it. Without `data` the unit generates, and so cuts nothing."""
        earlier = self._earlier_length(model)
        if earlier is None or (model.revision, earlier) in self._asked:
            return model
        shorter = model.model_copy(update={"context_tokens": earlier})
        limit = (trainer and trainer.traits.max_example_tokens) or sys.maxsize
        if data is not None and limit > earlier and _may_cut(data, shorter):
            return model
        if (
            note := f"model.context_tokens was {earlier:,}, and what that did not cut is kept. {_OTHER_STREAMS}"
        ) not in self.notes:
            self.notes.append(note)
        return shorter

    def _earlier_length(self, model: Model) -> int | None:
        name, now, last = f"{model.revision} {model.context_tokens}", model.context_tokens, self._history.last_record
        if last and name not in self.earlier and name not in self._decided:
            self._decided.add(name)
            shorter = [length for length in _lengths_in(last, model) if length and length < (now or sys.maxsize)]
            if shorter and not any(now in _lengths_in(record, model) for record in self._history.records()):
                self.earlier[name] = min(shorter)
        return self.earlier.get(name)


def with_earlier_group_names(sweep: Sweep, history: History) -> Sweep | None:
    """The sweep with its renamed data groups called as in the last run. None if none seems to be renamed."""
    if not (history.last_run and any(_groups_of(candidate.setup) for candidate in sweep.candidates)):
        return None
    try:
        stored = history.last_run.config["candidates"].values()
        before = {
            name: {**table} for setup in stored for name, table in (setup["data"] or {}).get("groups", {}).items()
        }
    except (DamagedRunError, KeyError, TypeError, AttributeError):  # the file is damaged, or a plug-in's groups differ
        return None
    now = {name: table for candidate in sweep.candidates for name, table in _groups_of(candidate.setup).items()}
    gone, names = {name: table for name, table in before.items() if name not in now}, {}
    for name, table in now.items():
        alike = [old for old in gone if gone[old].get("path") == table.get("path")] or list(gone)
        if name not in before and alike:
            names[name] = alike[0]
            del gone[alike[0]]
    if not names:
        return None
    try:
        candidates = [
            replace(candidate, setup=_setup_renamed(candidate.setup, names)) for candidate in sweep.candidates
        ]
    except InputError:
        return None
    notes = [
        f"The data group {new} was trained as {old}, and keeps that name here. {_OTHER_STREAMS}"
        for new, old in names.items()
    ]
    return replace(sweep, candidates=candidates, notes=sweep.notes + notes)


def _may_cut(data: DataSet, model: Model) -> bool:
    if not isinstance(data, Examples) or data.is_outline:
        return True
    rows = TokenizedRows(data, model, sys.maxsize)
    return bool(rows.dropped or rows.is_truncated.any())


def _lengths_in(record: RunRecord, model: Model) -> set[int | None]:
    of_model = (settings for settings in record.settings.values() if settings.get("model.revision") == model.revision)
    return {settings.get("model.context_tokens") for settings in of_model}


def _groups_of(setup: Setup) -> dict[str, Any]:
    """The tables of a candidate's data groups. None if the user's own code is involved, which may know their names."""
    if not (setup.data and isinstance(getattr(setup.data, "groups", None), dict)):
        return {}
    return {} if any(plug_ins_in([setup.data, setup.trainer])) else dict(setup.data.to_config()["groups"])


def _setup_renamed(setup: Setup, names: Mapping[str, str]) -> Setup:
    if not (setup.data and _groups_of(setup)):
        return setup
    groups = {names.get(name, name): table for name, table in dict(setup.data)["groups"].items()}
    data = setup.data.model_copy(update={"groups": groups})
    return setup.model_copy(update={"data": data, "trainer": _renamed(setup.trainer, names)})


def _renamed(value: Any, names: Mapping[str, str]) -> Any:
    """A trainer's settings with other keys in its mappings, which are by group: weights, shares and mixes."""
    if isinstance(value, Settings):
        return value.model_copy(update={name: _renamed(member, names) for name, member in value})
    if isinstance(value, dict):
        if stale := value.keys() & set(names.values()):
            raise InputError(f"{min(stale)} is no longer a group.")
        return {names.get(name, name): member for name, member in value.items()}
    return tuple(_renamed(member, names) for member in value) if isinstance(value, tuple) else value
