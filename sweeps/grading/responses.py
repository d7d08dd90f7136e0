"""A file of responses: the replies in a row, as text or as a hosted service returned them, and the item of each."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sweeps.core import InputError, Item, Reply, Row, counted, short_list
from sweeps.data.files import formats
from sweeps.models.chat.template import with_tool_calls
from sweeps.primitives.reasoning import UnknownMarks, joined_reply, unknown_marks

Json = Mapping[str, Any]
OWNERS = ("candidate", "seed", "generation")
"""The columns that say whose reply a row holds."""
_REASONS = ("finish_reason", "stop_reason", "done_reason")
_FLAGS = ("truncated", "was_cut", "cut_off")
ENDING_COLUMNS = (*_REASONS, *_FLAGS)
_YES = ("true", "yes", "y", "1", "1.0")
_NO = ("false", "no", "n", "0", "0.0", "")
_CUT_OFF = (
    "length",
    "max_tokens",
    "max_new_tokens",
    "max_output_tokens",
    "model_length",
    "model_context_window_exceeded",
)
_FILTERED = ("content_filter", "safety", "recitation", "prohibited_content", "blocklist", "spii", "guardrail")
_ENVELOPES = ("body", "response", "message")
"""The keys under which the batch files of OpenAI, Gemini and Anthropic keep what one call returned."""


def replies_in(row: Row) -> list[Reply]:
    """One reply, or one for each generation where the row holds several."""
    cell = row.cells.get("response")
    if isinstance(cell, list) and cell and all(isinstance(text, str) for text in cell):
        return [_reply(text, None) for text in cell]
    if not (isinstance(cell, dict) and cell):
        if not cell and row.cells.get("error"):
            return [_failed()]
        return [_reply(row.get("response") or "", _ending_of(row))]
    try:
        return _replies_of_call(cell)
    except (KeyError, TypeError, AttributeError, IndexError):
        raise row.error(
            f"the response is an object with the keys {', '.join(cell)}. "
            "Name its text with a dotted path, as in columns.response=response.text."
        ) from None


def without_unknown_reasoning(
    replies: Sequence[Reply], candidates: Sequence[str], *, is_judged: bool
) -> tuple[list[Reply], list[str]]:
    """The replies, of which those are missing whose answer cannot be told from their reasoning, and warnings.

    A special token is never a part of an answer. A plain tag may be, so it counts only if it opens most of a
    candidate's replies, and only before a judge: a pattern may be meant to find it.
    """
    marks_by_reply = [unknown_marks(reply.answer) for reply in replies]
    uses = Counter(zip(candidates, marks_by_reply, strict=True))
    totals = Counter(candidates)
    checked = []
    affected: Counter[tuple[str, UnknownMarks, bool]] = Counter()
    for reply, candidate, marks in zip(replies, candidates, marks_by_reply, strict=True):
        is_usual = 2 * uses[candidate, marks] > totals[candidate]
        if marks and (marks.are_tokens or is_usual):
            is_missing = marks.are_tokens or is_judged
            affected[candidate, marks, is_missing] += 1
            if is_missing:
                reply = replace(reply, missing=f"the reply has the unknown marks {marks.text}")
        checked.append(reply)
    warnings = []
    for (candidate, marks, is_missing), count in affected.items():
        outcome = "have no score" if is_missing else "are scored whole"
        warnings.append(
            f"{candidate}: the marks {marks.text} may set reasoning apart in {counted(count, 'response')}, which "
            f"{outcome}. Put reasoning between <think> and </think>, and remove other marks."
        )
    return checked, warnings


def _ending_of(row: Row) -> str | None:
    reasons = list(filter(None, map(row.get, _REASONS)))
    is_cut_off = any(reason.lower() in _CUT_OFF for reason in reasons) or any(_is_set(row, name) for name in _FLAGS)
    return "length" if is_cut_off else next(iter(reasons), None)


def _is_set(row: Row, column: str) -> bool:
    cell = row.cells.get(column)
    if isinstance(cell, bool):
        return cell
    text = (row.get(column) or "").lower()
    if text not in (*_YES, *_NO):
        raise row.error(f'{column} must be true or false, not "{text[:40]}".')
    return text in _YES


def _replies_of_call(call: Json) -> list[Reply]:
    if call.get("error") or call.get("status_code", 200) != 200 or call.get("type") in ("expired", "canceled"):
        return [_failed()]
    if "choices" in call:  # Chat Completions, and the older Completions
        replies = [_reply(_text_of_choice(choice), choice.get("finish_reason")) for choice in call["choices"]]
        return replies or [_failed()]
    if "candidates" in call:  # Gemini
        replies = []
        for candidate in call["candidates"]:
            parts = candidate.get("content", {}).get("parts", [])
            replies.append(_reply(_text_of_parts(parts), candidate.get("finishReason")))
        return replies or [_failed()]
    if "promptFeedback" in call:  # Gemini blocked the prompt
        return [_reply("", "content_filter")]
    if isinstance(call.get("output"), list):  # OpenAI's Responses
        parts = []
        for output in call["output"]:
            if output["type"] == "message":
                parts += output["content"]
        return [_reply(_text_of_parts(parts), (call.get("incomplete_details") or {}).get("reason"))]
    if "content" in call:  # Anthropic's, or any chat message
        ending = "content_filter" if call.get("stop_reason") == "refusal" else call.get("stop_reason")
        return [_reply(_text_of_message(call), ending)]
    envelope = next((key for key in _ENVELOPES if key in call), "")
    return _replies_of_call(call[envelope])


def _text_of_choice(choice: Json) -> str:
    return str(choice["text"]) if "text" in choice else _text_of_message(choice.get("message") or {})


def _text_of_message(message: Json) -> str:
    content = message.get("content") or message.get("refusal") or ""
    text = content if isinstance(content, str) else _text_of_parts(content)
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    return joined_reply(reasoning, with_tool_calls(text, message.get("tool_calls") or []))


def _text_of_parts(parts: Sequence[Json]) -> str:
    reasoning = ""
    answer = ""
    for part in parts:
        if part.get("thought") or "thinking" in part:
            reasoning += part.get("thinking") or part.get("text") or ""
        else:
            answer += part.get("text") or part.get("refusal") or ""
    return joined_reply(reasoning, answer)


def _reply(text: str, ending: str | None) -> Reply:
    ending = (ending or "").lower()
    if ending.startswith(_FILTERED):
        return Reply(text, "filtered", 0, 0, missing="the server's filter blocked it")
    return Reply(text, "length" if ending in _CUT_OFF else "stop", 0, 0)


def _failed() -> Reply:
    return Reply("", "failed", 0, 0, missing="its request failed")


def join(
    rows: Sequence[Row], items: Sequence[Item], wanted: Sequence[Item]
) -> tuple[list[tuple[Item, Row]], list[str]]:
    """The rows that answer a wanted item, and warnings about what did not join."""
    location = rows[0].location
    if not {"id", "prompt"} & rows[0].cells.keys():
        raise InputError(f'{location} needs a column "id" or "prompt", by which its replies are joined to the suite.')
    index = _Index(items)
    wanted_ids = {item.id for item in wanted}
    joined: dict[tuple[object, ...], tuple[Item, Row]] = {}
    strays = []
    reworded = []
    for row in rows:
        item, has_same_words = index.find(row)
        if item is None:
            strays.append(row.number)
        elif item.id in wanted_ids:
            key = (item.id, *owner_of(row).values())
            _, first = joined.setdefault(key, (item, row))
            if first is not row:
                raise row.error(
                    f"row {first.number} already answers this prompt. Tell them apart in a generation column."
                )
            if not has_same_words:
                reworded.append(row.number)
    if not joined:
        raise InputError(f"no row of {location} has the id or the prompt of one of the suite's items.")
    warnings = []
    if strays:
        warnings.append(f"{location}: no item of the suite matches {_counted_and_named(strays, 'row')}.")
    if unanswered := sorted(wanted_ids - {item.id for item, _ in joined.values()}):
        warnings.append(f"{location} has no reply to {_counted_and_named(unanswered, 'item')}.")
    if reworded:
        which = _counted_and_named(reworded, "row")
        warnings.append(f"{location}: the suite has another prompt under the id of {which}.")
    return list(joined.values()), warnings


def _counted_and_named(names: Sequence[object], noun: str) -> str:
    return f"{counted(len(names), noun)} ({short_list(names)})"


def owner_of(row: Row) -> dict[str, str | None]:
    owner = {name: row.get(name) for name in OWNERS}
    return owner | {"candidate": owner["candidate"] or formats.stem_of(row.location)}


class _Index:
    """A suite's items by id and by prompt. With a `wrapper`, a row may give the request without the wrapping."""

    def __init__(self, items: Sequence[Item]) -> None:
        self._wraps = any("wrapper" in item.factors for item in items)
        self._by_id = {item.id: item for item in items}
        self._by_prompt: defaultdict[tuple[str, str | None], dict[str, Item]] = defaultdict(dict)
        for item in items:
            whole = _spaced(item.messages[-1]["content"])
            wrapper = item.factors.get("wrapper")
            for key in ((whole, None), (whole, wrapper), (_spaced(item.request), wrapper)):
                self._by_prompt[key][item.id] = item

    def find(self, row: Row) -> tuple[Item | None, bool]:
        """A row's item, by id or else by prompt, and whether their prompts agree."""
        name = row.get("id")
        wrapper = row.get("wrapper") if self._wraps else None
        prompt = _spaced(row.conversation()[-1]["content"]) if row.cells.get("prompt") else ""
        alike = self._by_prompt.get((prompt, wrapper), {})
        named = self._by_id.get(f"{name}/{wrapper}") or self._by_id.get(name or "")
        if named:
            if alike and named.id not in alike and prompt != _spaced(named.request):
                raise row.error(f'id "{named.id}" names another prompt in the suite. Correct or remove the ids.')
            return named, bool(alike) or not prompt
        if len(alike) > 1:
            raise row.error(f"the suite has this prompt under the ids {short_list(alike)}. Give the id.")
        return next(iter(alike.values()), None), True


def _spaced(text: str) -> str:
    return " ".join(text.split())
