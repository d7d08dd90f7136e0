"""Why a unit would run: what differs from the unit that had its place in the last run."""

from collections import Counter
from dataclasses import replace
from functools import cache
from typing import Any

from sweeps.config.overrides import value_text
from sweeps.core import short_list
from sweeps.planning.units.candidates import Plan
from sweeps.planning.work.finder import Work
from sweeps.primitives.text import clipped
from sweeps.store import History, RunRecord, Slot, Unit

_CONTENT = {
    "data": "the data changed",
    "adapter": "the adapter's files changed",
    "truth": "the truth changed",
    "items": "the items changed",
    "rubric": "the rubric changed",
    "corrections": "an earlier release ran this model, or read these rows, wrongly",
    "engine.reads_filter_causes": "an earlier release kept replies that the server's filter had cut",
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
    now, before = plan.record, history.last_record
    differences = before and _Differences(now, before)
    first_slot = {slot.key: slot for slot in reversed(now.slots)}

    @cache
    def edited_files(name: str) -> list[str]:
        state = (now.plug_ins or {})[name]
        earlier = history.before_edit(name, state)
        return state.edited_since(earlier) if earlier else []

    causes: dict[str, str] = {}
    reasons: dict[str, Counter[str]] = {}
    for unit in (unit for unit in work.todo if unit.key not in work.copies):
        if unit.key in work.redone:
            reason = causes[unit.key] = work.redone[unit.key].removesuffix(".")
        elif not work.ledger.was_attempted(unit):
            reason = differences.reason(unit, first_slot[unit.key]) if differences else "the first run"
        elif files := [file for plug_in in plan.graph.plug_ins[unit.key] for file in edited_files(plug_in.name)]:
            reason = causes[unit.key] = f"{short_list(dict.fromkeys(files), 5)} changed"
        elif inherited := [causes[key] for key in unit.inputs.values() if key in causes]:
            reason = causes[unit.key] = inherited[0]
        elif unit.code and work.ledger.is_ready(unit):
            reason = f"{short_list(each.name for each in plan.graph.plug_ins[unit.key])} or an input has changed"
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
        was, now = self._settings[old.settings], self._settings[new.settings]
        names = [name for name in was | now if was.get(name) != now.get(name)]
        for swapped in [name for name in names if name.endswith("._target_")]:  # its other settings go without saying
            names = [name for name in names if name == swapped or not name.startswith(swapped.removesuffix("_target_"))]
        changes = [
            _CONTENT.get(name) or f"{name}: {_short(was.get(name, 'default'))} → {_short(now.get(name, 'default'))}"
            for name in names
        ]
        for role in old.inputs | new.inputs:
            if role not in old.inputs or role not in new.inputs:
                changes.append("other seeds" if "#" in role else "other probes" if " " in role else f"another {role}")
            elif old.inputs[role] != new.inputs[role]:
                changes = self._changes(self._units[old.inputs[role]], self._units[new.inputs[role]]) + changes
        return changes


def _place(slot: Slot, judge: str | None) -> Slot:
    return replace(slot, key="", judge=judge, items=None)


def _levels(slot: Slot) -> tuple[object, ...]:
    return tuple(getattr(slot, name) for name in _LEVELS)


def _short(value: Any) -> str:
    return clipped(" ".join(value_text(value).split()), 60)
