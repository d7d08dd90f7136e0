"""The rows of hosted services' fine-tuning files, with what they nest brought up into columns."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from sweeps.data.files.sheets import plain_name
from sweeps.data.tables.chat_turns import as_data
from sweeps.data.tables.layouts import as_list
from sweeps.data.tables.notices import RowError

_REQUESTS = ("input", "body", "request")
_CHATS = ("messages", "contents")


def unnested(record: Mapping[str, Any], named: Collection[str]) -> tuple[dict[str, Any], set[str]]:
    """A row with flat columns, and the headers that were read for them. `named` holds those that a setting names."""
    flat = dict(record)
    read: set[str] = set()
    for header, cell in record.items():
        name = plain_name(header)
        if name in _REQUESTS and (request := _request_in(cell)):  # OpenAI's pairs, and files of batches
            del flat[header]
            flat = request | flat
            if name in named:
                flat[header] = next(request[key] for key in _CHATS if key in request)
            read.add(name)
        elif name == "completions" and _are_objects_with(replies := as_list(cell) or [], "completion"):  # Vertex's
            flat |= _pair([one["completion"] for one in replies], [one.get("score") for one in replies], 1, 0)
            read.add(name)
        elif name == "messages" and _are_objects_with((turns := as_list(cell) or [])[-1:], "candidates"):  # Bedrock's
            flat[header] = turns[:-1]
            flat |= _pair_of_candidates(turns[-1]["candidates"])
    return flat, read


def _request_in(cell: Any) -> dict[str, Any] | None:
    if isinstance(cell, str) and cell.startswith("{") and any(key in cell for key in _CHATS):
        with suppress(RowError):
            cell = as_data(cell, "request")
    is_request = isinstance(cell, dict) and any(isinstance(cell.get(key), list) for key in _CHATS)
    return cell if is_request else None


def _are_objects_with(cell: Any, key: str) -> bool:
    return isinstance(cell, list) and bool(cell) and all(isinstance(one, dict) and one.get(key) for one in cell)


def _pair_of_candidates(candidates: Any) -> dict[str, Any]:
    if not _are_objects_with(candidates, "content"):
        raise RowError("each of the last turn's candidates needs a content.")
    replies = [{"role": "assistant", "content": one["content"]} for one in candidates]
    return _pair(replies, [one.get("preferenceLabel") for one in candidates], "preferred", "non-preferred")


def _pair(replies: list[Any], labels: list[Any], better: object, worse: object) -> dict[str, Any]:
    if labels not in ([better, worse], [worse, better]):
        raise RowError(f"it needs two replies, one marked {better} and one marked {worse}.")
    return {"chosen": replies[labels.index(better)], "rejected": replies[labels.index(worse)]}
