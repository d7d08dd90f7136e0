"""The graph of units: their keys, their jobs, and the checks that stand before them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sweeps.core import Estimate, Hardware, InputError, Settings, short_list
from sweeps.jobs.base import Job
from sweeps.primitives.errors import UnreachableError
from sweeps.primitives.hashing import short_digest
from sweeps.primitives.secrets import redacted
from sweeps.store import Slot, Unit
from sweeps.user_code import PlugIn

Estimator = Callable[[Hardware], Estimate | None]


@dataclass
class _Check:
    run: Callable[[], list[str] | None]
    guarded: list[str] = field(default_factory=list)


class Graph:
    def __init__(self) -> None:
        self.units: dict[str, Unit] = {}
        """The units by key, each after its inputs."""
        self.jobs: dict[str, Job] = {}
        self.slots: dict[str, Slot] = {}
        """The first slot that each unit fills."""
        self.seeds: dict[str, int] = {}
        """The first seed that needs each unit. Work is done in this order, so that every candidate has some early."""
        self.settings: dict[str, dict[str, Any]] = {}
        """The keyed settings by their digest, as they are stored: under dotted keys, and without secrets."""
        self.plug_ins: dict[str, Sequence[PlugIn]] = {}
        """The user's components that compute each unit."""
        self.estimates: dict[str, Estimate] = {}
        """What the units that are still to do will take, where their components say."""
        self._estimators: dict[str, tuple[tuple[object, ...], Estimator]] = {}
        self._keyed: dict[str, dict[str, Any]] = {}
        self._checks: dict[tuple[str, ...], _Check] = {}

    def keyed(self, **parts: Any) -> str:
        """Register the settings that decide a unit's result, and return their digest."""
        configs = {name: part.to_config(keyed_only=True) for name, part in parts.items() if isinstance(part, Settings)}
        plain = parts | configs
        settings = short_digest(plain)
        if settings not in self.settings:
            self._keyed[settings] = dict(_flatten(plain))
            self.settings[settings] = redacted(self._keyed[settings])
        return settings

    def extended(self, settings: str, **more: Any) -> str:
        """`keyed`, for settings that are already registered and some more."""
        return self.keyed(**self._keyed[settings], **more)

    def add(self, unit: Unit, job: Job, plug_ins: Sequence[PlugIn], slot: Slot) -> None:
        """Add a unit unless an equal one is there."""
        seed = max([slot.seed or 0, *(self.seeds[key] for key in unit.inputs.values())])
        self.seeds[unit.key] = min(self.seeds.get(unit.key, seed), seed)
        self.slots.setdefault(unit.key, slot)
        if unit.key not in self.units:
            self.units[unit.key], self.jobs[unit.key], self.plug_ins[unit.key] = unit, job, plug_ins
        elif self.units[unit.key].code != unit.code and (unit.inputs or unit.kind != "prepare"):
            names = short_list(plug_in.name for plug_in in (*self.plug_ins[unit.key], *plug_ins))
            raise InputError(f"{names} read different files under equal keyed settings. Remove UNKEYED from the path.")

    def require_check(self, key: str, signature: tuple[str, ...], check: Callable[[], list[str] | None]) -> None:
        """Require a check before the unit runs. Checks with one signature are one check."""
        self._checks.setdefault(signature, _Check(check)).guarded.append(key)

    def check(self, todo: Collection[str], *, may_skip: bool = False) -> list[str]:
        """Run the checks of these units, and return their notes. They load tokenizers, so done units skip them.

        With `may_skip`, a model that cannot be downloaded ends the checks with a note.
        """
        notes = []
        try:
            for check in self._checks.values():
                if any(key in todo for key in check.guarded):
                    notes += check.run() or []
        except UnreachableError as error:
            if not may_skip:
                raise
            notes.append(f"{error} Prompts and settings were not checked against it.")
        return list(dict.fromkeys(notes))

    def offer_estimate(self, key: str, signature: tuple[object, ...], estimator: Estimator) -> None:
        """Say how to estimate a unit. Estimators with one signature give one estimate."""
        self._estimators.setdefault(key, (signature, estimator))

    def estimate(self, todo: Iterable[str], hardware: Callable[[], Hardware]) -> None:
        """Fill `estimates` for these units, whose checks have passed. `hardware` is called only if it is needed."""
        found: dict[tuple[object, ...], Estimate | None] = {}
        for key in (key for key in todo if key in self._estimators):
            signature, estimator = self._estimators[key]
            if signature not in found:
                found[signature] = None
                with suppress(UnreachableError):  # its checks have said so
                    found[signature] = estimator(hardware())
            if estimate := found[signature]:
                self.estimates[key] = estimate


def key_of(kind: str, settings: str, inputs: dict[str, str], repeat: int) -> str:
    """A unit's key: a digest of all that decides its result."""
    return short_digest([kind, settings, inputs, repeat])


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
