"""Collects a plan's units, slots and notes while candidates are added to it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from sweeps.config import Setup, Sweep
from sweeps.core import DataSet, Item, Model, Settings, Source, Trainer, digest
from sweeps.jobs.base import Job
from sweeps.jobs.context import Weights
from sweeps.jobs.prepare import Prepare
from sweeps.planning.respelling import ContextLengths
from sweeps.planning.units.graph import Graph, key_of
from sweeps.planning.user_code import UserCode
from sweeps.primitives.errors import UnreachableError
from sweeps.store import History, Slot, Unit
from sweeps.user_code import is_built_in

T = TypeVar("T")


class PlanBuilder:
    def __init__(self, sweep: Sweep, history: History, user_code: UserCode, *, may_guess: bool) -> None:
        """With `may_guess`, what cannot be downloaded is guessed at. Such a plan can be shown, but not run."""
        self.contexts, self.given_items = sweep.contexts, sweep.items
        self.user_code, self.context_lengths = user_code, ContextLengths(history, sweep)
        self.evaluated: dict[str, list[Item]] = {}
        """Each suite's items, before they are put in contexts."""
        self.baselines: dict[str, tuple[str, Setup, Weights]] = {}
        """For each candidate: the name, settings and weights of its baseline. Without one, its own."""
        self.graph = Graph()
        self.slots: list[Slot] = []
        self.notes: list[str] = []
        self.warnings: list[str] = []
        """What is dropped or cut of the data."""
        self.guesses: list[str] = []
        self._may_guess = may_guess
        self._read: dict[str, Any] = {}

    def add(
        self,
        slot: Slot,
        settings: str,
        inputs: dict[str, str],
        job: Job,
        repeat: int = 0,
        *,
        made_by: Sequence[Settings | None] = (),
    ) -> str:
        """Fill a slot with the unit that `job` computes, and return the unit's key.

        `settings` comes from `Graph.keyed`. `made_by` holds the components whose code the job runs.
        """
        key, plug_ins = key_of(job.kind, settings, inputs, repeat), self.user_code.plug_ins(*made_by)
        unit = Unit(job.kind, key, _unit_name(slot), inputs, settings, self.user_code.digest(plug_ins))
        self.graph.add(unit, job, plug_ins, slot)
        self.slots.append(replace(slot, kind=job.kind, key=key))
        return key

    def prepare(self, slot: Slot, name: str, data: DataSet, subfolder: str, source: Source | None = None) -> str:
        """Add the unit that stores data which the driver has read, and return its key."""
        settings = self.graph.keyed(**{name: data.digest})
        writes_itself = not is_built_in(type(data))  # otherwise its digest says all
        return self.add(slot, settings, {}, Prepare(data, subfolder), made_by=[source] if writes_itself else [])

    def keyed_model(self, model: Model, user: Settings, data: DataSet | None = None) -> Model:
        """The model as it counts in the key of a unit in which the component `user` runs it."""
        if self.user_code.mentions("context_tokens", user):
            return model
        return self.context_lengths.keyed(model, data, user if isinstance(user, Trainer) else None)

    def once(self, identity: Settings | str, read: Callable[[], T], guess: Callable[[], T] | None = None) -> T:
        """The result of `read`, cached by `identity`, so that all candidates see the same content.

        `guess` stands in for what cannot be downloaded, where guesses are allowed.
        """
        name = identity if isinstance(identity, str) else digest(identity.to_config())
        if name not in self._read:
            try:
                self._read[name] = read()
            except UnreachableError as error:
                if not (self._may_guess and guess):
                    raise
                self.guesses.append(f"{error} The units that need it are counted by a guess.")
                self._read[name] = guess()
        result: T = self._read[name]
        return result


def _unit_name(slot: Slot) -> str:
    repeats = {"generation": slot.generation, "block": slot.block or None, "judge pass": slot.judge_pass}
    parts = [slot.candidate, None if slot.seed is None else f"seed {slot.seed}", slot.step and f"step {slot.step}"]
    parts += [slot.suite or slot.purpose, slot.context, f"to {slot.rung:.0%}" if slot.rung else None]
    parts += [f"{word} {n}" for word, n in repeats.items() if n is not None]
    return " ".join(str(part) for part in parts if part)
