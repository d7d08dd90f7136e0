"""Files that hold replies which must not be taught: preference pairs, and replies with a label."""

from dataclasses import replace

from sweeps.data.files.sheets import plain_name
from sweeps.data.tables.chat_turns import is_chat
from sweeps.data.tables.layouts import TEXT, Cells, Conversation
from sweeps.data.tables.notices import Hints, RowError
from sweeps.primitives.text import clipped

_PAIRS = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("preferred_output", "non_preferred_output"),
)
_LONE_REJECTED = ("rejected_response", "rejected_messages", "rejected")
_UNORDERED_PAIRS = (("response_0", "response_1"), ("response_1", "response_2"), ("response_a", "response_b"))
_LABELS = ("label", "labels", "kto_tag")
_IS_DESIRABLE = dict.fromkeys(("true", "1", "1.0", "yes"), True) | dict.fromkeys(("false", "0", "0.0", "no"), False)
COLUMNS = ("chosen", "rejected", "label")
"""Those that `columns` may name."""
_FOR_PAIRS = "To learn from both sides, set trainer.loss=dpo."


def pair_problem(cells: Cells, hints: Hints) -> str | None:
    """Why a row of preference pairs is not trained, unless the user has named the column to learn from."""
    if cells.header("response") or {"messages", "text"} & cells.columns.keys():
        return None
    for chosen, rejected in _PAIRS:
        if chosen in cells.by_name and rejected in cells.by_name:
            setting = _column_for_side(cells.by_name[chosen], cells)
            offer = hints.add(f"columns.{setting}", chosen, "To train on the chosen side alone")
            return f"holds preference pairs ({chosen} and {rejected}), and this loss takes none. {_FOR_PAIRS} {offer}"
    for first, second in _UNORDERED_PAIRS:
        if first in cells.by_name and second in cells.by_name:
            return (
                f"holds pairs of replies ({first} and {second}), and does not say which is better. "
                "Save the better reply of each in a column called response, or the two as chosen and rejected."
            )
    return None


def _column_for_side(side: object, rest_of_row: Cells) -> str:
    """What a side of a pair is to its row. Without a prompt, it is a whole conversation or text."""
    if rest_of_row.header("prompt") or rest_of_row.header("messages"):
        return "response"
    return "messages" if is_chat(side) else "text"


def negative_label(cells: Cells, layout: str, filtered: set[str]) -> tuple[str, str] | None:
    """The column that marks this row's reply as undesirable, and what a desirable one has there."""
    for name in _LABELS:
        if name in cells.by_name and name not in filtered:
            label = str(cells.by_name[name]).strip().lower()
            if label == "false":
                return name, "true"
            if label in ("0", "0.0", "no") and layout != TEXT:  # beside plain text it is a class
                return name, {"0": "1", "0.0": "1.0", "no": "yes"}[label]
    return None


def pair_headers(cells: Cells) -> tuple[str, str] | None:
    """The headers of a row's chosen and rejected sides."""
    for usual_chosen, usual_rejected in _PAIRS:
        chosen = plain_name(cells.columns.get("chosen", usual_chosen))
        rejected = plain_name(cells.columns.get("rejected", usual_rejected))
        if {chosen, rejected} <= set(map(plain_name, cells.record)):
            return chosen, rejected
    return None


def lone_rejected_header(cells: Cells) -> str | None:
    """The header of the rejected side, where the chosen one is the row's own reply, as in ms-swift's files."""
    named = [plain_name(cells.columns["rejected"])] if "rejected" in cells.columns else _LONE_REJECTED
    return next((header for header in named if header in cells.by_name), None)


def as_sides(cells: Cells, headers: tuple[str, str]) -> list[Cells]:
    """The row twice, each time with one side as its reply."""
    for header in headers:
        if header not in cells.by_name:
            raise RowError(f"the {header} is empty.")
    columns = {ours: theirs for ours, theirs in cells.columns.items() if plain_name(theirs) not in headers}
    column = _column_for_side(cells.by_name[headers[0]], Cells(cells.record, columns))
    return [Cells(cells.record, columns | {column: header}, cells.read) for header in headers]


def as_pair(chosen: Conversation, rejected: Conversation) -> Conversation:
    """The chosen side with the rejected one beside it. The turns that they begin with alike are the prompt."""
    for first, second in zip(chosen.messages[:-1], rejected.messages[:-1], strict=False):
        if first != second:
            if first["role"] != "assistant":
                raise RowError("its two sides do not answer the same request.")
            break
        first.pop("train", None)
        second.pop("train", None)
    return replace(chosen, rejected=rejected)


def label_header(cells: Cells) -> str | None:
    named = [plain_name(cells.columns["label"])] if "label" in cells.columns else _LABELS
    return next((name for name in named if name in map(plain_name, cells.record)), None)


def is_desirable(cells: Cells, header: str) -> bool:
    cells.read.add(header)
    label = str(cells.by_name.get(header, "")).strip()
    if label.lower() not in _IS_DESIRABLE:
        raise RowError(f'the {header} is "{clipped(label, 30)}". It must be true for a desirable reply, or else false.')
    return _IS_DESIRABLE[label.lower()]
