"""The files in which jobs keep replies, verdicts and scores."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sweeps.core import Item, Reply, Request, UnitError, Verdict
from sweeps.primitives.hashing import short_digest
from sweeps.primitives.secrets import redacted, restored
from sweeps.store.layout import HEALTH, REPLIES, SCORES, TOKEN_LIMIT, VERDICT_LOG, VERDICTS

GRADED = "graded_digest"
_WINDOW_CHARS = 40
_TEXT_COLUMNS = ("messages", "prefill", "response", "details", "served_by")
_REDACTED = "redacted"


def write_replies(
    items: Sequence[Item], requests: Sequence[Request], limits: Sequence[int], replies: Sequence[Reply], folder: Path
) -> None:
    rows = [
        {"item": item.id, "messages": request.messages, "prefill": request.prefill, "sampling_seed": request.seed}
        | {"tools_digest": tools_digest(request), TOKEN_LIMIT: limit}
        | {"response" if name == "text" else name: value for name, value in asdict(reply).items()}
        for item, request, limit, reply in zip(items, requests, limits, replies, strict=True)
    ]
    pq.write_table(pa.Table.from_pylist(_without_secrets(rows)), folder / REPLIES)
    # In a file of its own, so that a report need not read every text.
    health = [
        {
            "item": item.id,
            "digest": short_digest(reply.text),
            "new_tokens": reply.new_tokens,
            "answer_chars": len(reply.answer),
            "cut": reply.finish_reason == "length",
            "empty": not reply.answer,
            "looping": is_looping(reply.text),
            "missing": bool(reply.missing),
        }
        for item, reply in zip(items, replies, strict=True)
    ]
    pq.write_table(pa.Table.from_pylist(health), folder / HEALTH)


def _without_secrets(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The rows as they are stored. One that held a secret is marked, so that a judge can be given the true reply."""
    cleaned = redacted([{name: row[name] for name in _TEXT_COLUMNS} for row in rows])
    stored = [row | texts for row, texts in zip(rows, cleaned, strict=True)]
    marks = [reply_of(new) != reply_of(row) for row, new in zip(rows, stored, strict=True)]
    if not any(marks):
        return stored
    return [row | {_REDACTED: mark} for row, mark in zip(stored, marks, strict=True)]


def is_looping(text: str) -> bool:
    """Whether a reply repeats itself: some span of 40 characters occurs twice."""
    first_seen: dict[str, int] = {}
    starts = range(len(text) - _WINDOW_CHARS + 1)
    return any(at - first_seen.setdefault(text[at : at + _WINDOW_CHARS], at) >= _WINDOW_CHARS for at in starts)


def tools_digest(request: Request) -> str | None:
    return short_digest(request.tools) if request.tools else None


def read_replies(folder: Path) -> dict[str, Reply]:
    return {row["item"]: reply_of(row) for row in pq.ParquetFile(folder / REPLIES).read().to_pylist()}


def reply_of(row: Mapping[str, Any]) -> Reply:
    if row.get(_REDACTED):  # in any other row, a placeholder is the model's own text
        row = restored(row)
    fields = row["response"], row["finish_reason"], row["prompt_tokens"], row["new_tokens"]
    return Reply(*fields, row.get("missing"), row.get("served_by", ""), row.get("details", ""))


def write_verdicts(
    verdicts: Mapping[str, Verdict], graded: Mapping[str, str], names: Collection[str], folder: Path
) -> None:
    """`graded` holds a digest of all that each item's verdict was made from."""
    rows = [
        {"item": item, **{name: verdict.values.get(name) for name in sorted(names)}}
        | {"reason": verdict.reason, GRADED: graded[item], VERDICT_LOG: verdict.log}
        for item, verdict in verdicts.items()
    ]
    pq.write_table(pa.Table.from_pylist(rows), folder / VERDICTS)


def read_verdicts(folder: Path) -> dict[str, Verdict]:
    return {row["item"]: verdict_of(row) for row in pq.ParquetFile(folder / VERDICTS).read().to_pylist()}


def verdict_of(row: Mapping[str, Any]) -> Verdict:
    values = {name: value for name, value in row.items() if name not in ("item", "reason", GRADED, VERDICT_LOG)}
    return Verdict(
        {name: value for name, value in values.items() if value is not None}, row["reason"], row.get(VERDICT_LOG, "")
    )


def write_scores(rows: list[dict[str, Any]], folder: Path) -> None:
    if not rows:
        raise UnitError("no scores were given.")
    schema = pa.schema([(name, {"value": pa.float64(), "seed": pa.int64()}.get(name, pa.string())) for name in rows[0]])
    pq.write_table(pa.Table.from_pylist(rows, schema), folder / SCORES)
