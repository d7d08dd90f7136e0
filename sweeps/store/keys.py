"""A unit's key, and its random stream. Both are digests of its settings, its inputs and its repeat."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sweeps.primitives.hashing import derive_seed, short_digest
from sweeps.store.layout import PAUSED, REFERENCE

KeyedSettings = dict[str, Any]
"""The settings that decide a unit's result, under their dotted config keys."""

_IN_NO_STREAM = ("model.context_tokens", "decoding.max_new_tokens", "trainer.checkpoints")
"""The ends of the names of settings that are in keys, and that feed no random stream.

They say how much of a result is kept, so what is kept under both of two values should be the same.
"""
_DERIVED_INPUTS = (PAUSED, REFERENCE)
"""The roles of inputs that follow from a unit's other inputs."""


def flattened(settings: Mapping[str, Any]) -> KeyedSettings:
    return dict(_dotted(settings, ""))


def key_of(kind: str, settings: str, inputs: Mapping[str, str], repeat: int) -> str:
    """A unit's key. `settings` is the `short_digest` of its keyed settings, and `inputs` holds its inputs' keys."""
    return short_digest([kind, settings, inputs, repeat])


def without_group_names(settings: KeyedSettings, groups: Sequence[str]) -> KeyedSettings:
    """A trainer's settings with each group's place in `groups` for its name, as in `trainer.weights.#0`."""
    places = {group: f"#{place}" for place, group in enumerate(groups)}

    def unnamed(value: Any, depth: int) -> Any:
        if isinstance(value, list):
            return [unnamed(member, depth) for member in value]
        if not isinstance(value, dict):
            return value
        new_names = places if depth else {}
        return {new_names.get(name, name): unnamed(member, depth + 1) for name, member in value.items()}

    renamed = {}
    for name, value in settings.items():
        owner, _, within = name.partition(".")
        setting, _, group = within.partition(".")
        if owner != "trainer":
            renamed[name] = value
        elif group in places:
            renamed[f"{owner}.{setting}.{places[group]}"] = value
        else:
            renamed[name] = unnamed(value, depth=0)
    return renamed


class Streams:
    """Names the random streams of a plan. Streams with different names are independent."""

    def __init__(self, pinned: Mapping[str, int]) -> None:
        """`pinned` holds the seeds that a results folder has fixed, by their streams' names."""
        self._pinned = pinned
        self._of_unit: dict[str, str] = {}

    def name(self, kind: str, settings: KeyedSettings, inputs: Mapping[str, str], repeat: int) -> str:
        """The name of a unit's stream. It is as its key, but for the settings that feed no stream."""
        fed = {name: value for name, value in settings.items() if not name.endswith(_IN_NO_STREAM)}
        parents = {role: self._of_unit[key] for role, key in inputs.items() if role not in _DERIVED_INPUTS}
        return short_digest([kind, fed, parents, repeat])

    def add(self, key: str, name: str) -> None:
        """Have the streams of the units that read this one descend from `name`."""
        self._of_unit.setdefault(key, name)

    def of_training(self, settings: KeyedSettings, inputs: Mapping[str, str], seed: int) -> str:
        """The stream of a whole run. Its rungs share it, so a run in rungs ends with the same weights."""
        return self.name("train", _without(settings, "rung"), inputs, seed)

    def of_generation(self, settings: KeyedSettings, inputs: Mapping[str, str], generation: int) -> str:
        """The stream that a generation's blocks share. Each item draws from it by its id."""
        return self.name("generate", _without(settings, "items"), inputs, generation)

    def of_judge_pass(self, settings: KeyedSettings, generation_stream: str, judge_pass: int) -> str:
        """The stream that a judge pass's blocks share. The suite's way of scoring does not feed it."""
        judging = {name: value for name, value in settings.items() if name.partition(".")[0] in ("judge", "rubric")}
        return short_digest([generation_stream, self.name("judge", judging, {}, judge_pass)])

    def seed(self, name: str) -> int:
        return self._pinned.get(name) or derive_seed(name)


def _without(settings: KeyedSettings, left_out: str) -> KeyedSettings:
    return {name: value for name, value in settings.items() if name != left_out}


def _dotted(settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
