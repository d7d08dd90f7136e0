"""A results folder's logs and replies, as data frames. Only the current config's, and each file verified."""

import json
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa

from sweeps.core import InputError
from sweeps.results.reading import Results, as_frame, with_owners
from sweeps.store import DamagedError, Slot
from sweeps.store.layout import REPLIES, TRAINING_LOG
from sweeps.store.ledger import mark_damaged

REPLY_OWNERS = ["candidate", "suite", "context", "step", "seed", "generation", "item"]
_STORED_COLUMNS = ["response", "finish_reason", "new_tokens", "messages", "missing"]
_REPLY_COLUMNS = [*REPLY_OWNERS, "prompt", *_STORED_COLUMNS]


def training_logs(results: Results, candidates: Collection[str] | None = None) -> pd.DataFrame:
    """A row for each logged step, with `candidate` and `seed`."""
    rows = []
    for slot in results.record.slots:
        is_wanted = slot.kind == "train" and not slot.purpose and (candidates is None or slot.candidate in candidates)
        if is_wanted and slot.rung in (None, 1) and (log := training_log(results, slot)):
            rows += [json.loads(line) | {"candidate": slot.candidate, "seed": slot.seed} for line in log.splitlines()]
    return pd.DataFrame(rows)


def replies(results: Results, candidates: Collection[str] = (), suites: Collection[str] = ()) -> pd.DataFrame:
    """A row for each reply to a suite. `prompt` is the last of its `messages`. No names means all."""
    tables = list(reply_tables(results, candidates, suites, _STORED_COLUMNS))
    if not tables:
        return pd.DataFrame(columns=_REPLY_COLUMNS).astype({"seed": "Int64"})
    return as_frame(tables)[_REPLY_COLUMNS]


def reply_tables(
    results: Results, candidates: Collection[str], suites: Collection[str], columns: Sequence[str]
) -> Iterator[pa.Table]:
    """Each block's replies, in the order of their items: its owners, `prompt`, and these stored columns."""
    for slot in results.record.slots:
        is_wanted = (not candidates or slot.candidate in candidates) and (not suites or slot.suite in suites)
        if slot.kind == "generate" and slot.suite and is_wanted and slot.key in results.done:
            stored = stored_replies(results, slot.key)
            turns = stored["messages"].combine_chunks()
            prompts = turns.values.field("content").take(turns.offsets.to_numpy()[1:] - 1)
            table = stored.select(["item", *(name for name in columns if name in stored.column_names)])
            if "missing" not in table.column_names:
                table = table.append_column("missing", pa.nulls(len(table)))
            yield with_owners(table.append_column("prompt", prompts), slot, REPLY_OWNERS[:-1])


def stored_replies(results: Results, key: str, file: str = REPLIES) -> pa.Table:
    """The replies of a unit that is done, or another file with a row for each, in the order of their items."""
    attempt = results.done[key]
    folder = results.run.folder
    try:
        manifest = results.manifests.get(key) or attempt.manifest(folder)
        if file not in manifest.files:
            raise InputError(f"{folder.location} is a bundle without replies. sweeps bundle --replies adds them.")
        return attempt.table(folder, manifest, file).sort_by("item")
    except DamagedError as error:
        mark_damaged(folder, attempt, str(error))
        raise InputError(f"{error} Run the sweep again, which computes it anew.") from None


def as_rows(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """A data frame as a list of dicts, with None for an empty cell."""
    return [{name: None if _is_empty(cell) else cell for name, cell in row.items()} for row in frame.to_dict("records")]


def _is_empty(cell: Any) -> bool:
    return cell is pd.NA or (isinstance(cell, float) and math.isnan(cell))


def training_log(results: Results, slot: Slot) -> bytes | None:
    """None if the trainer logged nothing, or the log was deleted with its checkpoint."""
    manifest = results.manifests.get(slot.key)
    try:
        return results.done[slot.key].read(results.run.folder, manifest, TRAINING_LOG) if manifest else None
    except DamagedError:
        return None
