"""Prompts from a table in any layout, for suites and recipes."""

from collections.abc import Sequence
from difflib import get_close_matches

from sweeps.data.markup import mark_of_prompt
from sweeps.data.tables.chat_table import ChatScan, ChatTable
from sweeps.data.tables.layouts import Conversation
from sweeps.data.tables.table import Row, within_row_limit
from sweeps.primitives.errors import InputError
from sweeps.primitives.text import counted


def read_prompts(
    table: ChatTable, columns: Sequence[str] = (), factors: Sequence[str] = ()
) -> list[tuple[Row, Conversation]]:
    """Each row of a table, with the turns that ask for a reply.

    A row's cells are `response`, and those of `columns` and `factors` that the table has. A missing factor gets a
    warning, or an error if it seems to be misspelt.
    """
    chat_scan = ChatScan(table, needs_reply=False, more_columns=[*factors, *columns])
    chat_scan.scan.is_held_in_memory = True
    rows, scan = list(within_row_limit(chat_scan.rows(), table.path)), chat_scan.scan
    for row, conversation in rows:
        if conversation.chat_template_kwargs:
            ignored = [*table.ignore_columns, "chat_template_kwargs", "enable_thinking"]
            raise row.error(
                "it has variables for the chat template, and only training rows can have their own. Give them to all "
                f"prompts in model.chat_template_kwargs. {scan.hints.add('ignore_columns', ignored, 'Then')}"
            )
    marks = [mark for _, turns in rows if (mark := mark_of_prompt(turns.messages[-1]["content"]))]
    if marks and not table.markup_is_text:
        scan.warn(
            f"{table.path}: in {len(marks):,} of {counted(len(rows), 'row')}, the prompt has chat markup such as "
            f"{marks[0]!r}. It is sent as text, inside the model's own chat template. "
            + scan.hints.add("markup_is_text", True, "If that is meant")
        )
    absent = [name for name in (*factors, *columns) if not scan.has(table.columns.get(name, name))]
    for name in (name for name in factors if name in absent):
        problem = f'{table.path} has no column "{name}", which factors names.'
        near = get_close_matches(name.lower(), map(str.lower, scan.headers), n=1, cutoff=0.75)
        if near:
            meant = [near[0] if factor == name else factor for factor in factors]
            raise InputError(f"{problem} Did you mean {near[0]}? {scan.hints.add('factors', meant, 'If so')}")
        scan.warn(f"{problem} Scores cannot be sliced by it.")
    return [
        (Row(row.location, row.number, {name: cell for name, cell in row.cells.items() if name not in absent}), turns)
        for row, turns in rows
    ]
