"""Multiple choice: a row's choices, which of them is right, and which a reply picks."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from string import ascii_uppercase as LETTERS
from typing import Literal

from sweeps.core import InputError, Row

COLUMNS = ("choices", *LETTERS[:10].lower())
"""A row has its choices in the first of these, or one in each of the others."""
Notation = Literal["label", "index", "text", "position"]
Options = dict[str, str]
"""The text of each choice, under its label in the file."""

_IN_PROMPT = re.compile(r"(?:^|\s)\(?([A-Z])[.):] +(.+?)(?=\s\(?[A-Z][.):] |$)", re.MULTILINE)
_LETTER = (
    r"[\s*_($\[{]*(?:\\text\w*\{)?\(?((?![AI] [a-z])[A-Z]|[a-z](?=[.)]|$))(?![\w'’])(?!\)?,? (?:or|and) \(?[A-Z]\b)"
)
_STATED = re.compile(
    rf"(?:\\boxed|(?i:answer|choice|option)\**(?: is| would be)?\**(?::|(?<=is)|(?<=be))){_LETTER}", re.MULTILINE
)
_OPENS_LINE = re.compile(r"^[\s*_(\[]*([A-Za-z])(?:[.):\]*]+(?:\s|$)|\s*$)", re.MULTILINE)
_ALONE = re.compile(r"(?<![\w'’.])(?![AI] (?!or |and )[a-z])([A-Z])(?![\w'’])")
_DOUBT = re.compile(
    r"\b(?:wait|but|however|actually|hmm+|let me|let's|maybe|perhaps|reconsider|check)\b|^\W*(?:or|and)\b",
    re.IGNORECASE,
)


def options_of(row: Row, prompt: str) -> tuple[Options, bool]:
    """A row's choices, and whether its prompt shows them already, with their letters."""
    shown = _in_prompt(prompt)
    has_list = row.cells.get("choices") is not None
    options = _listed(row) if has_list else (_in_lettered_columns(row) or shown)
    if not 2 <= len(options) <= len(LETTERS):
        raise row.error(
            f"it has {len(options)} choices, and needs 2 to {len(LETTERS)}. Put them in a column choices as a list, "
            "in the columns A, B and so on, or in the prompt."
        )
    return options, list(shown.values()) == list(options.values())


def _in_prompt(prompt: str) -> Options:
    """The last run of choices from A on."""
    options: Options = {}
    for letter, text in _IN_PROMPT.findall(prompt):
        if letter == "A":
            options = {}
        if LETTERS.index(letter) == len(options):
            options[letter] = text.strip()
    return options


def _in_lettered_columns(row: Row) -> Options:
    options = {}
    for column in COLUMNS[1:]:
        if text := row.get(column):
            options[column.upper()] = text
    return options


def lettered(options: Options) -> str:
    lines = [f"{letter}. {text}" for letter, text in zip(LETTERS, options.values(), strict=False)]
    return "\n".join([*lines, "", "Answer with the letter of the right choice."])


def right_letters(rows: Sequence[Row], options: Sequence[Options], notation: Notation | None) -> list[str]:
    """The letter of each row's right choice. One notation must hold for the whole file."""
    references = [row.text("reference") for row in rows]
    readings = {}
    for name, place_of in _NOTATIONS.items():
        if notation in (None, name):
            readings[name] = list(map(place_of, references, options))
    fitting = {name: places for name, places in readings.items() if None not in places}
    if not fitting:
        nearest = min(readings, key=lambda name: readings[name].count(None))
        row = rows[readings[nearest].index(None)]
        raise row.error(f'the answer "{row.text("reference")[:40]}" names none of its choices by its {nearest}.')
    if "label" in fitting and all(label.isdigit() for label in chain(*options)):
        fitting = {"label": fitting["label"]}
    elif "index" in fitting:
        fitting.pop("position", None)  # a file that counts from 1 has some answer that is no index
    first = next(iter(fitting))
    for other, places in fitting.items():
        if places != fitting[first]:
            raise InputError(
                f"{rows[0].location}: each answer could be a choice's {first} or its {other}. "
                f"Set the suite's answer_is to {first} or {other}."
            )
    return [LETTERS[place] for place in fitting[first] if place is not None]


def picked_letter(reply: str, texts: Sequence[str]) -> str | None:
    """The letter that a reply states last as its answer. Else the only one that it names, by letter or by text."""
    valid = set(LETTERS[: len(texts)])
    if stated := [letter.upper() for letter in _STATED.findall(reply) if letter.upper() in valid]:
        return str(stated[-1])
    for letters in (_OPENS_LINE.findall(reply), _ALONE.findall(reply), _named_by_text(reply, texts)):
        if named := valid.intersection(map(str.upper, letters)):
            return named.pop() if len(named) == 1 else None
    return None


def _named_by_text(reply: str, texts: Sequence[str]) -> list[str]:
    """The letters of the choices that a reply quotes, but for those that are only a part of another that it quotes."""
    quoted = {letter: text for letter, text in zip(LETTERS, texts, strict=False) if _holds(reply, text)}
    letters = []
    for letter, text in quoted.items():
        if sum(_holds(other, text) for other in quoted.values()) == 1:
            letters.append(letter)
    return letters


def has_chosen(opening: str, texts: Sequence[str]) -> bool:
    """Whether a reply that was cut off has given its choice: stated it or opened with it, and not doubted it since."""
    letter = picked_letter(opening, texts)
    if letter is None:
        return False
    if stated := [match for match in _STATED.finditer(opening) if match[1].upper() == letter]:
        given = stated[-1]
    elif opened := _OPENS_LINE.match(opening):
        given = opened
    else:
        return False
    rest = opening[given.end(1) :]
    if not rest and (given[1] in "AI" or given[1].islower()):
        return False  # the letter may be a word, or the start of one
    rest_of_line = rest.partition("\n")[0].strip(" .):]*")
    if letter == "A" and not stated and not texts[0].startswith(rest_of_line):
        return False  # it may be going through the choices in turn
    return not _DOUBT.search(rest)


def _holds(text: str, part: str) -> bool:
    return re.search(rf"(?<![\w.]){re.escape(part.rstrip('.'))}(?!\w|\.\d)", text, re.IGNORECASE) is not None


def _listed(row: Row) -> Options:
    """From a list, from ARC's `{text: [...], label: [...]}`, or from `{A: ...}`."""
    cell = row.data("choices")
    if isinstance(cell, Mapping) and isinstance(cell.get("text"), list):
        pairs = list(zip(cell.get("label") or LETTERS, cell["text"], strict=False))
    elif isinstance(cell, Mapping) and len(cell) <= len(LETTERS):
        pairs = list(cell.items())
    elif isinstance(cell, list | tuple) and len(cell) <= len(LETTERS):
        pairs = list(zip(LETTERS, cell, strict=False))
    else:
        pairs = []
    if not all(isinstance(text, str | int | float) and str(text).strip() for _, text in pairs):
        raise row.error("each of the choices must be a text, and not empty.")
    return {str(label).upper(): str(text).strip() for label, text in pairs}


def _place(wanted: str, among: Sequence[str]) -> int | None:
    return among.index(wanted) if among.count(wanted) == 1 else None


def _counted_from(first: int) -> Callable[[str, Options], int | None]:
    return lambda cell, options: _place(cell.removesuffix(".0"), [str(first + n) for n in range(len(options))])


_NOTATIONS: dict[Notation, Callable[[str, Options], int | None]] = {
    "label": lambda cell, options: _place(cell.strip("().").upper(), list(options)),
    "index": _counted_from(0),
    "text": lambda cell, options: _place(cell.casefold(), [text.casefold() for text in options.values()]),
    "position": _counted_from(1),
}
