"""Why a unit would run: what differs from the unit that had its place in the last run."""

from collections import Counter
from dataclasses import replace
from functools import cache
from typing import Any

from sweeps.core import short_list
from sweeps.planning.units.candidates import Plan
from sweeps.planning.work.finder import Work
from sweeps.primitives.names import value_text
from sweeps.primitives.text import clipped
from sweeps.store import History, RunRecord, Slot, Unit
from sweeps.store.carried_over import carried_over

_CONTENT = {
    "data": "the data changed",
    "adapter": "the adapter's files changed",
    "truth": "the truth changed",
    "items": "the items changed",
    "rubric": "the rubric changed",
}
_LEVELS = {
    "candidate": "a new candidate",
    "seed": "a new seed",
    "step": "a new checkpoint",
    "suite": "a new suite",
    "context": "a new context",
    "purpose": "a new step before training",
    "generation": "a new generation",
    "block": "more items",
    "judge_pass": "a new judge pass",
}


def reasons_to_run(plan: Plan, history: History, work: Work) -> dict[str, Counter[str]]:
    """For each reason, how many units of each kind it causes."""
    if not work.todo:
        return {}
    now = plan.record
    left_behind = carried_over(work.ledger.listing.folder).left_behind
    differences = _Differences(now, history.last_record) if history.last_record else None

    @cache
    def edited_modules(name: str) -> list[str]:
        earlier = history.before_edit(name, now.plug_ins[name])
        return now.plug_ins[name].edited_code(earlier) if earlier else []

    causes: dict[str, str] = {}
    reasons: dict[str, Counter[str]] = {}
    for unit in work.todo:
        if unit.key in work.copies:
            continue
        plug_ins = plan.graph.plug_ins[unit.key]
        if cause := work.redone.get(unit.key) or left_behind.get(unit.key):
            reason = causes[unit.key] = cause.removesuffix(".")
        elif not work.ledger.listing.attempts_of(unit.key):
            reason = differences.reason(unit, plan.graph.slots[unit.key]) if differences else "the first run"
        elif files := [file for plug_in in plug_ins for file in edited_modules(plug_in.name)]:
            reason = causes[unit.key] = f"{short_list(dict.fromkeys(files), 5)} changed"
        elif inherited := [causes[key] for key in unit.inputs.values() if key in causes]:
            reason = causes[unit.key] = inherited[0]
        elif unit.code and work.ledger.is_ready(unit):
            reason = f"{short_list(plug_in.name for plug_in in plug_ins)} or an input has changed"
        else:
            reason = "an input was replaced, or is still to be made"
        reasons.setdefault(reason, Counter())[unit.kind] += 1
    return reasons


class _Differences:
    """What differs between a plan and the last run's."""

    def __init__(self, now: RunRecord, before: RunRecord) -> None:
        self._settings = now.settings | before.settings
        self._units = {unit.key: unit for unit in (*now.units, *before.units)}
        self._planned = {unit.key for unit in before.units}
        self._key_at = {_place(slot, judge): slot.key for slot in before.slots for judge in (slot.judge, None)}
        self._levels = {_levels(slot)[:depth] for slot in before.slots for depth in range(1, len(_LEVELS) + 1)}

    def reason(self, unit: Unit, slot: Slot) -> str:
        if unit.key in self._planned:
            return "not finished in the last run"
        if old := self._key_at.get(_place(slot, slot.judge)) or self._key_at.get(_place(slot, None)):
            return "; ".join(dict.fromkeys(self._changes(self._units[old], unit))) or "a secret setting changed"
        levels = _levels(slot)
        new = (text for depth, text in enumerate(_LEVELS.values(), 1) if levels[:depth] not in self._levels)
        return next(new, "a new step for this candidate")

    def _changes(self, old: Unit, new: Unit) -> list[str]:
        """The settings that differ between two units, and between their inputs."""
        was = self._settings[old.settings]
        now = self._settings[new.settings]
        names = [name for name in was | now if was.get(name) != now.get(name)]
        for swapped in [name for name in names if name.endswith("._target_")]:  # its other settings go without saying
            names = [name for name in names if name == swapped or not name.startswith(swapped.removesuffix("_target_"))]
        changes = [
            _CONTENT.get(name) or f"{name}: {_short(was.get(name, 'default'))} → {_short(now.get(name, 'default'))}"
            for name in names
        ]
        for role in old.inputs | new.inputs:
            if role not in old.inputs or role not in new.inputs:
                changes.append(_other_input(role))
            elif old.inputs[role] != new.inputs[role]:
                changes = self._changes(self._units[old.inputs[role]], self._units[new.inputs[role]]) + changes
        return changes


def _other_input(role: str) -> str:
    if "#" in role:
        return "other seeds"
    return "other probes" if " " in role else f"another {role}"


def _place(slot: Slot, judge: str | None) -> Slot:
    return replace(slot, key="", judge=judge, items=None)


def _levels(slot: Slot) -> tuple[object, ...]:
    return tuple(getattr(slot, name) for name in _LEVELS)


def _short(value: Any) -> str:
    return clipped(" ".join(value_text(value).split()), 60)
