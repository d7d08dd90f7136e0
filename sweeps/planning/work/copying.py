"""Which stored attempts a block of replies or verdicts can copy its items from.

Adding one row moves the boundary of every later block, and so changes its key. But a reply depends only on its own
item, so the new blocks are put together from the old ones. So are those of a higher token limit, but for the replies
that were cut off.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial

from sweeps.core import Reply, digest
from sweeps.jobs.generate import Generate
from sweeps.jobs.judge import Grade
from sweeps.jobs.outputs import reply_of
from sweeps.jobs.reuse import Reuse, stored_rows
from sweeps.planning.units.candidates import Plan
from sweeps.planning.work.edits import Edits
from sweeps.store import Attempt, Ledger, RunRecord, Unit, inputs_digest
from sweeps.store.layout import HEALTH, REPLIES, VERDICTS
from sweeps.user_code.plug_ins import PlugIn

_VARY_WITHIN_A_PASS = ("items", "decoding.max_new_tokens")


def passes_in(record: RunRecord) -> dict[str, str]:
    """For each block's unit, a name for the generation or judge pass that it is a part of. It holds across runs."""
    units = {unit.key: unit for unit in record.units}
    passes: dict[str, str] = {}
    for slot in record.slots:
        unit = units[slot.key]
        if slot.block is not None and unit.key not in passes:
            settings = record.settings[unit.settings]
            shared = {name: value for name, value in settings.items() if name not in _VARY_WITHIN_A_PASS}
            inputs = {role: passes.get(key, key) for role, key in unit.inputs.items()}
            place = [slot.suite or slot.purpose, slot.context, slot.generation, slot.judge_pass]
            passes[unit.key] = digest([unit.kind, shared, inputs, place])
    return passes


class Copying:
    """Gives each block's job its `Reuse`."""

    def __init__(self, *, retries_missing: bool) -> None:
        self._retries_missing = retries_missing
        self._unlearnt: list[RunRecord] = []
        self._blocks: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """The keys of the blocks that each pass has had, in any run."""

    def learn_later(self, record: RunRecord) -> None:
        """Have a run's blocks looked at when something is next to be copied."""
        self._unlearnt.append(record)

    def assign(self, plan: Plan, ledger: Ledger, edits: Edits, todo: Sequence[Unit]) -> set[str]:
        """Set the `reuse` of these units' jobs. Returns the keys of those that need no engine or judge at all."""
        while self._unlearnt:
            self._learn(self._unlearnt.pop())
        passes = self._learn(plan.record)
        jobs = plan.graph.jobs
        by_generation = defaultdict(list)
        for unit in todo:
            if isinstance(jobs[unit.key], Generate | Grade):
                by_generation[passes[unit.inputs.get("replies", unit.key)]].append(unit)
        whole = set()
        for units in by_generation.values():  # one generation's replies are in memory at a time
            generation = _Generation(ledger, edits, self._retries_missing)
            for unit in units:
                job = jobs[unit.key]
                assert isinstance(job, Generate | Grade)
                stored = generation.stored(passes[unit.key], self._blocks[passes[unit.key]])
                jobs[unit.key] = job = generation.with_reuse(unit, job, plan.graph.plug_ins[unit.key], stored)
                if job.reuse.is_whole:
                    whole.add(unit.key)
        return whole

    def _learn(self, record: RunRecord) -> dict[str, str]:
        passes = passes_in(record)
        for key, name in passes.items():
            self._blocks[name][key] = None
        return passes


class _Generation:
    """The stored replies and verdicts of one checkpoint's pass over one suite."""

    def __init__(self, ledger: Ledger, edits: Edits, retries_missing: bool) -> None:
        self._ledger = ledger
        self._edits = edits
        self._retries_missing = retries_missing
        self._read = cache(partial(stored_rows, ledger.listing.folder))
        self._by_item: dict[str, dict[str | None, list[Attempt]]] = {}
        self._copied_replies: dict[str, dict[str, Reply]] = {}

    def stored(self, name: str, blocks: Iterable[str]) -> dict[str | None, list[Attempt]]:
        """The attempts of a pass that hold each item, and under None all of its attempts."""
        if name in self._by_item:
            return self._by_item[name]
        by_item = self._by_item[name] = defaultdict(list)
        for key in blocks:
            for attempt in self._ledger.listing.attempts_of(key):
                by_item[None].append(attempt)
                for row in self._read(attempt, HEALTH if attempt.kind == Generate.kind else VERDICTS):
                    by_item[row["item"]].append(attempt)
        return by_item

    def with_reuse(
        self, unit: Unit, job: Generate | Grade, plug_ins: Sequence[PlugIn], stored: dict[str | None, list[Attempt]]
    ) -> Generate | Grade:
        if isinstance(job, Grade):  # a suite's own files decide its scores, and no verdict
            plug_ins = [plug_in for plug_in in plug_ins if plug_in.component is not job.grader.suite]

        def is_current(attempt: Attempt) -> bool:
            return not self._edits.changed(attempt, plug_ins)

        holding = {attempt for item in job.items for attempt in stored.get(item.id, ())}
        of_same_unit = list(filter(is_current, self._ledger.from_present_inputs(unit)))
        reuse = Reuse(
            attempts=tuple(sorted(filter(is_current, holding), key=lambda attempt: attempt.name)),
            of_same_unit=of_same_unit[0] if of_same_unit else None,
            plug_ins=tuple(plug_in.role for plug_in in plug_ins),
            retries_missing=self._retries_missing,
        )
        job = replace(job, reuse=reuse)
        if not stored:
            return job
        is_whole = self._has_replies(unit, job) if isinstance(job, Generate) else self._has_verdicts(unit, job)
        return replace(job, reuse=replace(reuse, is_whole=is_whole))

    def _has_replies(self, unit: Unit, job: Generate) -> bool:
        if not self._ledger.is_ready(unit):
            return False
        rows = job.stored_replies(self._read, inputs_digest(unit, self._ledger.inputs_of(unit)))
        if len(rows) == len(job.items):
            self._copied_replies[unit.key] = {item: reply_of(row) for item, (_, row) in rows.items()}
        return unit.key in self._copied_replies

    def _has_verdicts(self, unit: Unit, job: Grade) -> bool:
        replies = self._replies_of(unit.inputs["replies"])
        if "baseline" in unit.inputs:
            theirs = self._replies_of(unit.inputs["baseline"])
            if not theirs:
                return False
            job = job.against(theirs)
        return bool(replies and not job.unjudged(job.items, replies, job.stored_verdicts(self._read, replies)))

    def _replies_of(self, key: str) -> dict[str, Reply]:
        """The replies that a unit has, or will get by copying. Empty if they are not known yet."""
        if attempt := self._ledger.done.get(key):
            return {row["item"]: reply_of(row) for row in self._read(attempt, REPLIES)}
        return self._copied_replies.get(key, {})
