"""A table of conversations or prompts in any layout, read row by row, with a message for each kind of bad input."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Annotated

from pydantic import Field, field_validator

from sweeps.data.files.sheets import plain_name
from sweeps.data.markup import mark_of_prompt
from sweeps.data.tables import preferences
from sweeps.data.tables.chat_turns import TurnReader, is_chat, is_empty, order_problem
from sweeps.data.tables.hosted import unnested
from sweeps.data.tables.layouts import (
    ALPACA,
    HEADERS,
    PROMPT,
    Cells,
    Conversation,
    LayoutReader,
    as_list,
    template_parts,
)
from sweeps.data.tables.masks import MaskReader, Meaning, UnknownMaskError, as_flag, snake_case
from sweeps.data.tables.notices import RowError, announce
from sweeps.data.tables.table_file import (
    LIKELY_HEADERS,
    Row,
    TableFile,
    TableScan,
    cell_of,
    likely_header,
    within_row_limit,
)
from sweeps.primitives.errors import InputError
from sweeps.primitives.records import Feedback, Message
from sweeps.primitives.settings import UNKEYED
from sweeps.primitives.text import counted, short_list

_PART_OF_THE_PROMPT = {
    **dict.fromkeys((*HEADERS["input"], "instruction", "instructions", "question", "background", "schema"), "input"),
    **dict.fromkeys(("passage", "paragraph", "document", "documents", "article", "choices", "options"), "input"),
    **dict.fromkeys(("system_message", "sys_prompt", "preamble"), "system"),
    **dict.fromkeys(("history", "chat_history"), "history"),
}
_PART_OF_THE_REPLY = dict.fromkeys(("reasoning", "thinking", "thought", "rationale", "cot"), "reasoning")
"""Headers that probably matter if they are not read, each with the column that it probably is."""


class ChatTable(TableFile):
    """A table of `messages`, ShareGPT, Alpaca, prompts with or without responses, or plain `text`."""

    prompt_template: Annotated[str | None, UNKEYED] = None
    """A template that builds the prompt from the file's columns: `{question} Choose from: {choices}`."""
    roles: Annotated[dict[str, str], UNKEYED] = Field(default_factory=dict)
    """Our role for each of the file's own roles: `{customer: user}`."""
    ignore_columns: Annotated[tuple[str, ...], UNKEYED] = ()
    """Columns to treat as absent, with no warning. A key of a turn is written as in `messages.KEY`."""
    mask_keys: Annotated[dict[str, Meaning], UNKEYED] = Field(default_factory=dict)
    """The file's own keys for a loss mask, each with what true means there, `train` or `skip`: `{keep: train}`."""
    markup_is_text: Annotated[bool, UNKEYED] = False
    """Take chat markup around a prompt or a reply as text, and not as a sign that the row was rendered already."""
    any_turn_order: Annotated[bool, UNKEYED] = False
    """Give the chat template turns in any order, such as an assistant's first or two of the user's in a row."""
    skip_bad_rows: Annotated[bool, UNKEYED] = False
    """Leave out and count the rows that cannot be read, in place of stopping at the first."""

    @field_validator("prompt_template")
    @classmethod
    def _names_a_column(cls, template: str | None) -> str | None:
        if template is not None and not any(name for _, name in template_parts(template)):
            raise ValueError("it names no column. Put one in braces, as in {question}")
        return template


class ChatScan:
    """One pass over a chat table. At its end it announces what was read."""

    def __init__(
        self, table: ChatTable, *, needs_reply: bool, more_columns: Sequence[str] = (), feedback: Feedback = "replies"
    ) -> None:
        """Without `needs_reply`, each row gives a prompt: a last assistant turn goes to the cell `response`."""
        self._table, self._needs_reply, self._more_columns = table, needs_reply, more_columns
        self._feedback = feedback
        self.scan = TableScan(table, [*HEADERS, *more_columns, *(preferences.COLUMNS if needs_reply else ())])
        self._masks = MaskReader(table.mask_keys, table.ignore_columns)
        self._reader = LayoutReader(table.prompt_template, table.roles, self._masks if needs_reply else None)
        self._named = set(map(plain_name, table.columns.values()))
        self._ignored = set(map(plain_name, table.ignore_columns))
        self._filtered = set(map(plain_name, table.where))
        self._layout: tuple[str, int] | None = None
        self._read = {plain_name(table.columns.get(name, name)) for name in more_columns} | self._filtered
        self._doubts: Counter[str] = Counter()
        """Each goes on from "in 3 of 10 rows, "."""

    def rows(self) -> Iterator[tuple[Row, Conversation]]:
        """Each row, with just `more_columns` as its cells, and what it holds. There is at least one."""
        try:
            yield from self._rows()
        except UnknownMaskError as error:
            raise self._mask_error(*error.args) from None

    def _rows(self) -> Iterator[tuple[Row, Conversation]]:
        good = bad = 0
        first_bad: tuple[Row, RowError] | None = None
        headers = [header for group in (*HEADERS.values(), *LIKELY_HEADERS.values()) for header in group]
        for row in self.scan.rows(
            [*headers, *self._more_columns, *(() if self._feedback == "replies" else preferences.COLUMNS)]
        ):
            try:
                found = self._read_row(row)
            except RowError as error:
                first_bad, bad = first_bad or (row, error), bad + 1
            else:
                good += 1
                yield found
            # Stop once it is known whether skipping would leave anything.
            if first_bad and not self._table.skip_bad_rows and (good or first_bad[1].fix):
                break
        if first_bad and not (good and self._table.skip_bad_rows):
            raise self._error(*first_bad, can_skip=good > 0)
        self._masks.check_watched()
        summary = self.scan.summary(good, self._read | self._ignored, self._layout[0] if self._layout else "")
        path, total = self._table.path, counted(good, "row")
        warnings = [f"{path}: in {count:,} of {total}, {doubt}" for doubt, count in self._doubts.items()]
        if self._reader.turn_reader.trains_other_roles:
            warnings.append(f"{path}: a mask asks for a loss on turns that are not the assistant's. They get none.")
        if first_bad:
            skipped = f"{bad:,} of {good + bad:,} rows were left out"
            warnings.append(f"{self._table.path}: {skipped}. The first is row {first_bad[0].number}: {first_bad[1]}")
        unused = [*summary.unused_columns, *self._reader.turn_reader.unused_keys]
        announce(replace(summary, unused_columns=unused, warnings=summary.warnings + warnings))

    def _read_row(self, row: Row) -> tuple[Row, Conversation]:
        record = {header: cell for header, cell in row.cells.items() if plain_name(header) not in self._ignored}
        record, nesting = unnested(record, self._named)
        cells = Cells(record, self._table.columns, nesting)
        if self._feedback != "replies":
            return Row(row.location, row.number, {}), self._with_feedback(row, cells)
        if self._needs_reply and (problem := preferences.pair_problem(cells, self.scan.hints)):
            raise InputError(f"{row.location} {problem}")
        layout = self._layout_of(row, cells)
        conversation = self._reader.conversation(cells, layout)
        self._check_order(conversation.messages, layout)
        more = {name: cell_of(record, self._table.columns.get(name, name)) for name in self._more_columns}
        if self._needs_reply:
            self._check_label(row, cells, layout)
            conversation = self._up_to_last_trained(conversation)
        else:
            conversation = _as_prompt(conversation)
            reply = conversation.reply
            response = cells.header("response")
            more.setdefault("response", (reply and reply["content"]) or (response and cells.by_name[response]))
        self._read |= cells.read
        self._note_unread(cells, conversation, layout)
        return Row(row.location, row.number, more), conversation

    def _with_feedback(self, row: Row, cells: Cells) -> Conversation:
        """A preference pair, or a labelled reply. To a loss on labels, a pair is one reply of each kind."""

        def read(side: Cells, other_reply: str | None = None) -> Conversation:
            layout = self._layout_of(row, side)
            conversation = self._reader.conversation(side, layout, other_reply)
            self._check_order(conversation.messages, layout)
            self._note_unread(side, conversation, layout)
            return self._up_to_last_trained(conversation)

        label = preferences.label_header(cells)
        if sides := preferences.pair_headers(cells):
            conversation = preferences.as_pair(*map(read, preferences.as_sides(cells, sides)))
        elif rejected := preferences.lone_rejected_header(cells):
            conversation = preferences.as_pair(read(cells), read(cells, rejected))
        elif label and self._feedback == "labels":
            conversation = replace(read(cells), undesirable=not preferences.is_desirable(cells, label))
        else:
            wanted = "chosen and rejected" if self._feedback == "pairs" else "label"
            other = "kto" if label else "sft"
            raise InputError(
                f"{row.location} has no {wanted}, which this loss needs. Its columns are: "
                f"{short_list(self.scan.headers, 20)}. Name yours under columns, or set trainer.loss={other}."
            )
        self._read |= cells.read
        return conversation

    def _layout_of(self, row: Row, cells: Cells) -> str:
        layout = self._reader.layout_of(cells)
        if layout is None and self._layout is None:
            raise RowError("it has no layout that is known.")
        first, number = self._layout = self._layout or (str(layout), row.number)
        if layout not in (None, first):
            raise RowError(
                f"its layout is {layout}, and that of row {number} is {first}. Give each layout a file of its own."
            )
        return first

    def _check_order(self, messages: Sequence[Message], layout: str) -> None:
        problem = None if self._table.any_turn_order else order_problem(messages)
        if problem and layout == PROMPT:  # nothing in a prompt is trained, so it may be meant
            self._doubts[f"{problem} {self.scan.hints.add('any_turn_order', True, 'If that is meant')}"] += 1
        elif problem:
            raise RowError(problem, "any_turn_order", True)

    def _check_label(self, row: Row, cells: Cells, layout: str) -> None:
        negative = preferences.negative_label(cells, layout, self._filtered)
        if negative is None:
            return
        name, desirable = negative
        keep = self.scan.hints.add(f"where.{name}", desirable, "To train on the desirable replies alone")
        ignore = self._ignoring(name, "If it means something else")
        if desirable != "true" and cells.header("response") == "response":  # as likely a class, such as "harmful"
            self._doubts[f"the {name} is negative, and the reply is trained all the same. {keep} {ignore}"] += 1
        else:
            kto = "To learn to avoid it, set trainer.loss=kto."
            raise row.error(f"the {name} marks the reply as undesirable, and this loss would teach it. {kto} {keep}")

    def _up_to_last_trained(self, conversation: Conversation) -> Conversation:
        messages = conversation.messages
        trained = [place for place, message in enumerate(messages) if message.get("train")]
        if not trained and not conversation.text:
            has_reply = any(message["role"] == "assistant" for message in messages)
            reason = "every assistant turn is masked" if has_reply else "it has no assistant turn"
            raise RowError(f"there is nothing to train on: {reason}.")
        if messages and messages[-1]["role"] != "assistant":
            self._doubts["the last turn has no reply, so it is left out."] += 1
        return replace(conversation, messages=messages[: trained[-1] + 1] if trained else [])

    def _note_unread(self, cells: Cells, conversation: Conversation, layout: str) -> None:
        if self._needs_reply:
            self._check_unread_masks(cells, conversation)
        suspects = _PART_OF_THE_PROMPT | _PART_OF_THE_REPLY if self._needs_reply else _PART_OF_THE_PROMPT
        for header in sorted((suspects.keys() & cells.by_name.keys()) - self._read - cells.read):
            cell, column = cells.by_name[header], suspects[header]
            texts = [conversation.text, *(message["content"] for message in conversation.messages)]
            if is_empty(cell) or any(str(cell).strip() in text for text in texts):
                continue
            part = "reply" if column == "reasoning" else "prompt"
            doubt = f"the column {header} is filled and seems to be part of the {part}, but it is not read."
            can_read = layout in (PROMPT, ALPACA) and not (column == "input" and self._table.prompt_template)
            if can_read and cells.header(column) not in cells.read:
                doubt += " " + self.scan.hints.add(f"columns.{column}", header, "To read it")
            self._doubts[f"{doubt} {self._ignoring(header, 'If it is not')}"] += 1

    def _check_unread_masks(self, cells: Cells, conversation: Conversation) -> None:
        roles = [message["role"] for message in conversation.messages]
        turn_counts = {len(roles), len(roles) - roles.count("system"), roles.count("assistant")}
        if isinstance(given := cells.by_name.get(cells.header("messages") or ""), list):
            turn_counts.add(len(given))
        for header, cell in cells.record.items():
            name = plain_name(header)
            if name in cells.read or name in self._filtered or is_empty(cell):
                continue
            if not self._masks.knows(header) or as_list(cell):
                self._masks.watch_column(header, as_list(cell) or cell, turn_counts)
            elif as_flag(cell) is None:
                doubt = f"the column {header} is not read, so the row counts as much as any other."
                self._doubts[f"{doubt} {self._ignoring(header, 'If that is meant')}"] += 1
            elif self._masks.is_trained(header, cell, "the row"):
                cells.read.add(name)
            else:
                raise RowError(f"its {header} says that it is not trained. {self._ignoring(header, 'If it does not')}")

    def _mask_error(self, key: str, holder: str) -> InputError:
        hints = self.scan.hints
        if holder == "row":
            subject, ignored = f"the column {key}", key
        else:
            subject, ignored = f"the key {key} in the assistant's turns", f"messages.{key}"
        offers = [
            hints.add(f"mask_keys.{snake_case(key)}", "train", "If true marks what is trained"),
            hints.add(f"mask_keys.{snake_case(key)}", "skip", "If true marks what is not"),
        ]
        if self._masks.knows(key):
            offers = ["Put the mask on the turns themselves."]
        offers.append(self._ignoring(ignored, "If it is no mask"))
        return InputError(f"{self._table.path}: {subject} could be a loss mask, and is not read. {' '.join(offers)}")

    def _ignoring(self, header: str, purpose: str) -> str:
        return self.scan.hints.add("ignore_columns", [*self._table.ignore_columns, header], purpose)

    def _error(self, row: Row, error: RowError, *, can_skip: bool) -> InputError:
        hints = self.scan.hints
        skip = f" {hints.add('skip_bad_rows', True, 'To leave such rows out')}" if can_skip else ""
        if error.fix:
            setting, value = error.fix
            purpose = "To keep them as they are" if value is True else f"If it is the {value}"
            return row.error(f"{error} {hints.add(setting, value, purpose)}{skip}")
        lacks_response = self._needs_reply and not any(map(self.scan.has, HEADERS["response"]))
        lacks_response &= (
            self._feedback == "replies" and self._layout is not None and self._layout[0] in (PROMPT, ALPACA)
        )
        if self._layout is None or (lacks_response and "response" not in self._table.columns):
            return self._columns_error(row)
        return row.error(f"{error}{skip or ' No row of the table can be read.'}")

    def _columns_error(self, row: Row) -> InputError:
        """For a table in which no column is known to hold the prompt, or the response."""
        cells, hints = Cells(row.cells, self._table.columns), self.scan.hints
        wanted = ["prompt", "response"] if self._needs_reply else ["prompt"]
        missing = [name for name in wanted if not cells.header(name) and (name != "prompt" or self._layout is None)]
        taken = {cells.header(name) for name in (*wanted, "system", "tools", "history")}
        free = [header for header, cell in row.cells.items() if plain_name(header) not in taken and not is_empty(cell)]
        guesses: dict[str, str] = {}
        for name in missing:
            guess = likely_header(name, free)
            if name == "prompt" and free:
                guess = guess or max(free, key=lambda header: len(str(row.cells[header])))
            if name == "prompt" and guess and _ends_in_a_reply(row.cells[guess], self._table.roles):
                return row.error(f"no column holds turns. {hints.add('columns.messages', guess, f'If {guess} does')}")
            if guess:
                guesses[name] = guess
                free.remove(guess)
        fixes = [hints.override(f"columns.{name}", header) for name, header in guesses.items()]
        reading = [f"{header} holds the {name}" for name, header in guesses.items()]
        if "response" in missing and "response" not in guesses:
            fixes.append(hints.override("responses", ["I cannot help with that."]))
            reading.append("every prompt should be refused")
        if "prompt" in missing and "prompt" not in guesses:
            return row.error(f"no column holds a prompt. The columns are: {short_list(self.scan.headers, 20)}.")
        return InputError(
            f'{row.location} has no column "{missing[0]}". Its columns are: {short_list(self.scan.headers, 20)}. '
            f"If {' and '.join(reading)}, add {' '.join(fixes)} to the command."
        )


def _ends_in_a_reply(cell: object, roles: Mapping[str, str]) -> bool:
    """Whether a cell holds a whole conversation, and not a prompt."""
    try:
        return is_chat(cell) and TurnReader(roles).turns(cell, "cell")[-1]["role"] == "assistant"
    except RowError:
        return len(as_list(cell) or ()) > 1


def _as_prompt(conversation: Conversation) -> Conversation:
    """The turns that ask for the last reply, with that reply set apart."""
    if conversation.text:
        return Conversation([Message(role="user", content=conversation.text)])
    messages, reply = list(conversation.messages), None
    for message in messages:
        message.pop("train", None)
    if messages[-1]["role"] == "assistant":
        reply = messages.pop()
    if not messages or messages[-1]["role"] in ("system", "assistant"):
        raise RowError("no turn of the user asks for a reply.")
    return replace(conversation, messages=messages, reply=reply)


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
