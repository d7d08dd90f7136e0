"""How long units take, learnt from earlier units that did like work, or from the probe of `sweeps plan --probe`."""

import os
import socket
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import cache
from itertools import islice
from operator import add
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from sweeps.config.cluster import Cluster
from sweeps.data.files.locations import home, write_whole
from sweeps.jobs.train import Train
from sweeps.planning.units.graph import Graph
from sweeps.primitives.hashing import short_digest
from sweeps.store import History, Run, Unit

_FILE = "timings.json"
_MOST_KEPT = 2000
_IDLE_SETTINGS = {"seed", "items", "step", "rung", "trainer.rank", "trainer.k"}
"""Settings that hardly change a pace. Nor does any fraction, such as a learning rate."""
_LENGTHS = {"trainer.epochs", "trainer.steps", "trainer.tokens"}

_STEPS, _LEAST_SHARE, _SHARE_OF_UNKNOWN = 12, 0.02, 0.1


@dataclass(frozen=True)
class Pace:
    """What an amount of work took. The amount is in tokens for training, in items for a block, and else in units."""

    amount: float
    seconds: float
    """A worker's time. Units that it computed at once share it."""
    device_seconds: float
    disk_bytes: float = 0
    prompt_tokens: float = 0
    new_tokens: float = 0

    def __add__(self, other: "Pace") -> "Pace":
        return Pace(*map(add, astuple(self), astuple(other)))

    def scaled_to(self, amount: float) -> "Pace":
        return Pace(*(value * amount / self.amount for value in vars(self).values()))


@dataclass(frozen=True)
class Labour:
    """The kind and the amount of one unit's work."""

    same: str
    """A digest that it shares with the units that differ only in their seed, repeat or block."""
    alike: str
    """A digest that it also shares with other candidates' units, where their settings cost about the same."""
    amount: float


_PACES = TypeAdapter(dict[str, Pace])


class Timings:
    """Paces, by the digests of `Labour`."""

    def __init__(self, paces: Mapping[str, Pace] = {}) -> None:
        self.paces = dict(paces)

    @classmethod
    def known(cls, history: History, cluster: Cluster) -> "Timings":
        """The paces of a folder's runs, and where those have none, the paces of this machine's other folders."""
        own = cls()
        for run in history.runs():
            with suppress(FileNotFoundError, ValidationError):
                for name, pace in _PACES.validate_json(run.folder.read(f"{run.path}/{_FILE}")).items():
                    own._add(name, pace)
        return cls(_read_machine(cluster) | own.paces)

    def of(self, labour: Labour) -> Pace | None:
        """What this work should take. None if nothing like it was timed."""
        pace = self.paces.get(labour.same) or self.paces.get(labour.alike)
        return pace.scaled_to(labour.amount) if pace and pace.amount > 0 else None

    def learn(self, labour: Labour, pace: Pace) -> None:
        for name in (labour.same, labour.alike):
            self._add(name, pace)

    def save_in(self, run: Run) -> None:
        run.write(_FILE, _PACES.dump_json(self.paces))

    def save_on_machine(self, cluster: Cluster) -> None:
        """Keep these paces for other folders, in place of older ones."""
        older = {name: pace for name, pace in _read_machine(cluster).items() if name not in self.paces}
        kept = dict(islice((self.paces | older).items(), _MOST_KEPT))
        with suppress(OSError):  # a home may be read-only
            write_whole(_machine_file(cluster), _PACES.dump_json(kept))

    def _add(self, name: str, pace: Pace) -> None:
        self.paces[name] = self.paces[name] + pace if name in self.paces else pace


def labour_of(graph: Graph, units: Iterable[Unit]) -> dict[str, Labour]:
    """The labour of each unit that a worker computes, by the unit's key. The driver's units take next to no time."""

    @cache
    def digests(settings: str, candidate: str, is_in_tokens: bool, *rest: str | None) -> tuple[str, str]:
        every = {name: value for name, value in graph.settings[settings].items() if name != "items"}
        idle = _IDLE_SETTINGS | _LENGTHS if is_in_tokens else _IDLE_SETTINGS
        costly = {name: value for name, value in every.items() if name not in idle and not _is_fraction(value)}
        return short_digest([every, candidate, rest]), short_digest([costly, rest])

    found = {}
    for unit in units:
        job, slot, estimate = graph.jobs[unit.key], graph.slots[unit.key], graph.estimates.get(unit.key)
        needs = job.needs
        if needs.resources or needs.service:
            tokens = estimate.tokens if estimate and needs.trains else None
            is_any_text = tokens and getattr(getattr(job, "trainer", None), "tunes_model", False)
            data = None if is_any_text else unit.inputs.get("data")
            share = None if tokens else str(slot.rung)
            about = (unit.kind, unit.code, slot.suite or slot.purpose, data, share)
            same, alike = digests(unit.settings, slot.candidate, bool(tokens), *about)
            found[unit.key] = Labour(same, alike, tokens or slot.items or 1)
    return found


def _is_fraction(value: Any) -> bool:
    return any(map(_is_fraction, value)) if isinstance(value, list) else isinstance(value, float) and abs(value) < 1


def _machine_file(cluster: Cluster) -> Path:
    """Machines may share a home, so each has a file of its own, and one for each cluster that it joins."""
    machine = [socket.gethostname(), os.environ.get("RAY_ADDRESS"), cluster.gpus == 0, cluster.schedule == "inline"]
    return home() / "timings" / f"{short_digest(machine)}.json"


def _read_machine(cluster: Cluster) -> dict[str, Pace]:
    try:
        return _PACES.validate_json(_machine_file(cluster).read_bytes())
    except (OSError, ValidationError):
        return {}


def probe_units(graph: Graph, wanted: Collection[str]) -> list[Unit]:
    """One unit for each wanted `Labour.alike`, with all that it needs. Their training is cut to a few steps."""
    chosen: set[str] = set()

    def choose(key: str) -> None:
        if key not in chosen:
            chosen.add(key)
            for needed in graph.units[key].inputs.values():
                choose(needed)

    labour = labour_of(graph, graph.units.values())
    first_of = {each.alike: key for key, each in reversed(labour.items()) if each.alike in wanted}
    for key in first_of.values():
        choose(key)
    for key in chosen:
        job, steps = graph.jobs[key], getattr(graph.estimates.get(key), "steps", None)
        share = max(_STEPS / steps, _LEAST_SHARE) if steps else _SHARE_OF_UNKNOWN
        if isinstance(job, Train) and job.trainer.pauses and not job.rung and share < 1:
            graph.jobs[key] = replace(job, rung=share)
    return [unit for key, unit in graph.units.items() if key in chosen]
