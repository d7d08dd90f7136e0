"""Replies and verdicts that other attempts already hold, so that a block pays only for its new or missing items."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

from sweeps.core import UnitError
from sweeps.primitives.records import is_transient
from sweeps.store import Attempt, DamagedError, Folder, Manifest
from sweeps.store.layout import HEALTH, REPLIES, TOKEN_LIMIT, VERDICTS
from sweeps.user_code.inputs import joined

StoredRow = dict[str, Any]
ReadRows = Callable[[Attempt, str], list[StoredRow]]


@dataclass(frozen=True)
class Reuse:
    """Where a block's job may copy items from."""

    attempts: tuple[Attempt, ...] = ()
    of_same_unit: Attempt | None = None
    """An earlier attempt of this very unit, which was made from the present inputs."""
    plug_ins: tuple[str, ...] = ()
    """The roles of the user's components that gave the items."""
    retries_missing: bool = False
    """Whether an item that is missing there is asked for again. One that an outage left missing always is."""
    is_whole: bool = False
    """Whether every item can be copied. The job then needs no engine, and runs on the driver."""

    def find(
        self,
        read: ReadRows,
        file: str,
        wanted: Mapping[Hashable, str],
        identity: Callable[[StoredRow], Hashable],
    ) -> dict[str, tuple[Attempt, StoredRow]]:
        """A stored row for each item that has one. `wanted` maps all that decides an item's row to the item's id."""
        rows: dict[str, tuple[Attempt, StoredRow]] = {}
        for attempt in self.attempts:
            for row in read(attempt, file):
                item = wanted.get(identity(row))
                reason = _why_missing(row)
                if item is None or (reason and (self.retries_missing or is_transient(reason))):
                    continue
                if item not in rows or (_why_missing(rows[item][1]) and not reason):
                    rows[item] = attempt, row
        return rows

    def rows_of_same_unit(
        self, read: ReadRows, file: str, items: Iterable[str]
    ) -> dict[str, tuple[Attempt, StoredRow]]:
        """The rows that `of_same_unit` has for these items. Its key and its inputs vouch for them."""
        if self.of_same_unit is None:
            return {}
        wanted: dict[Hashable, str] = {item: item for item in items}
        return replace(self, attempts=(self.of_same_unit,)).find(read, file, wanted, itemgetter("item"))

    def check_can_compute(self) -> None:
        if self.is_whole:
            raise UnitError("what it was to be copied from has changed since the plan. Run the same command again.")


def stored_rows(folder: Folder, attempt: Attempt, file: str) -> list[StoredRow]:
    """The rows of one of an attempt's tables. A damaged one has none, so its items are computed again."""
    try:
        manifest = attempt.manifest(folder)
        rows: list[StoredRow] = attempt.table(folder, manifest, file).to_pylist()
    except DamagedError:
        return []
    if file == REPLIES:
        for row in rows:
            row.setdefault(TOKEN_LIMIT, manifest.settings.get("decoding.max_new_tokens", 0))
    return rows


def with_copied(manifest: Manifest, copied: Mapping[Attempt, int], reuse: Reuse, folder: Folder) -> Manifest:
    """The manifest with what its copied items were made with and from, and with their share of tokens and cost."""
    facts = defaultdict(set, {name: set(values) for name, values in manifest.made_with.items()})
    usage = defaultdict(float, manifest.usage)
    reads = dict(manifest.reads)
    for attempt, count in copied.items():
        source = attempt.manifest(folder)
        for name, values in source.made_with.items():
            facts[name].update(values)
        for plug_in in source.reads.keys() & set(reuse.plug_ins):
            reads[plug_in] = joined(source.reads[plug_in], reads.get(plug_in, {}))
        items = len(stored_rows(folder, attempt, HEALTH if HEALTH in source.files else VERDICTS))
        for name, amount in source.usage.items():
            usage[name] += amount * count / max(items, count)
    made_with = {name: sorted(values) for name, values in facts.items()}
    return replace(manifest, made_with=made_with, usage=dict(usage), reads=reads, copied=sum(copied.values()))


def _why_missing(row: StoredRow) -> str | None:
    return row.get("missing") or row.get("reason")
