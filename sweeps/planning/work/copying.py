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
from sweeps.jobs.outputs import GRADED, reply_of
from sweeps.jobs.reuse import Reuse, stored_rows
from sweeps.planning.units.graph import Graph
from sweeps.store import Attempt, Folder, Ledger, RunRecord, Unit, inputs_digest
from sweeps.store.layout import HEALTH, REPLIES, VERDICTS

_VARY_WITHIN_A_PASS = ("items", "decoding.max_new_tokens")


def passes_in(record: RunRecord) -> dict[str, str]:
    """For each block's unit, a name for the generation or judge pass that it is a part of. It holds across runs."""
    units, passes = {unit.key: unit for unit in record.units}, dict[str, str]()
    for slot in record.slots:
        unit, settings = units[slot.key], record.settings[units[slot.key].settings]
        if slot.block is not None and unit.key not in passes:
            shared = {name: value for name, value in settings.items() if name not in _VARY_WITHIN_A_PASS}
            inputs = {role: passes.get(key, key) for role, key in unit.inputs.items()}
            place = [slot.suite or slot.purpose, slot.context, slot.generation, slot.judge_pass]
            passes[unit.key] = digest([unit.kind, shared, inputs, place])
    return passes


class Copying:
    """Gives each block's job its `Reuse`."""

    def __init__(self, folder: Folder, *, retries_missing: bool) -> None:
        self._folder, self._retries_missing = folder, retries_missing
        self._blocks: defaultdict[str, dict[str, None]] = defaultdict(dict)

    def learn(self, record: RunRecord) -> dict[str, str]:
        """Note which blocks a run had in each pass, and return `passes_in` it."""
        passes = passes_in(record)
        for key, name in passes.items():
            self._blocks[name][key] = None
        return passes

    def assign(self, graph: Graph, record: RunRecord, ledger: Ledger, todo: Sequence[Unit]) -> set[str]:
        """Set the `reuse` of these units' jobs. Returns the keys of those that need no engine or judge at all."""
        passes, by_generation = self.learn(record), defaultdict(list)
        for unit in todo:
            if isinstance(graph.jobs[unit.key], Generate | Grade):
                by_generation[passes[unit.inputs.get("replies", unit.key)]].append(unit)
        whole = set()
        for units in by_generation.values():  # one generation's replies are in memory at a time
            generation = _Generation(self._folder, ledger, self._retries_missing)
            for unit in units:
                job, blocks = graph.jobs[unit.key], self._blocks[passes[unit.key]]
                assert isinstance(job, Generate | Grade)
                graph.jobs[unit.key] = job = generation.with_reuse(
                    unit, job, generation.stored(passes[unit.key], blocks)
                )
                if job.reuse.is_whole:
                    whole.add(unit.key)
        return whole


class _Generation:
    """The stored replies and verdicts of one checkpoint's pass over one suite."""

    def __init__(self, folder: Folder, ledger: Ledger, retries_missing: bool) -> None:
        self._ledger, self._retries_missing = ledger, retries_missing
        self._read = cache(partial(stored_rows, folder))
        self._by_item: dict[str, dict[str | None, list[Attempt]]] = {}
        self._copied_replies: dict[str, dict[str, Reply]] = {}

    def stored(self, name: str, blocks: Iterable[str]) -> dict[str | None, list[Attempt]]:
        """The attempts of a pass that hold each item, and under None all of its attempts."""
        if name not in self._by_item:
            by_item = self._by_item[name] = defaultdict(list)
            for attempt in (attempt for key in blocks for attempt in self._ledger.attempts_of(key)):
                by_item[None].append(attempt)
                file = HEALTH if HEALTH in self._ledger.files_of(attempt) else VERDICTS
                for row in self._read(attempt, file):
                    if file == HEALTH or GRADED in row:
                        by_item[row["item"]].append(attempt)
        return self._by_item[name]

    def with_reuse(
        self, unit: Unit, job: Generate | Grade, stored: dict[str | None, list[Attempt]]
    ) -> Generate | Grade:
        attempts = {attempt for item in job.items for attempt in stored.get(item.id, ())}
        if (own := self._ledger.to_replace.get(unit.key)) and self._ledger.is_ready(unit):
            attempts.add(own)
        job = replace(job, reuse=Reuse(tuple(sorted(attempts, key=lambda a: a.name)), self._retries_missing))
        is_whole = bool(stored) and (
            self._has_replies(unit, job) if isinstance(job, Generate) else self._has_verdicts(unit, job)
        )
        return replace(job, reuse=replace(job.reuse, is_whole=is_whole))

    def _has_replies(self, unit: Unit, job: Generate) -> bool:
        if not self._ledger.is_ready(unit):
            return False
        found = job.stored_replies(self._read, inputs_digest(unit, self._ledger.inputs_of(unit)))
        if len(found) == len(job.items):
            self._copied_replies[unit.key] = {item: reply_of(row) for item, (_, row) in found.items()}
        return unit.key in self._copied_replies

    def _has_verdicts(self, unit: Unit, job: Grade) -> bool:
        if "baseline" in unit.inputs:  # the job itself finds what it can copy
            return False
        replies = self._copied_replies.get(unit.inputs["replies"])
        if attempt := self._ledger.done.get(unit.inputs["replies"]):
            replies = {row["item"]: reply_of(row) for row in self._read(attempt, REPLIES)}
        return bool(replies and not job.unjudged(job.items, replies, job.stored_verdicts(self._read, replies)))
