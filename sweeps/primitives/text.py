"""The wording of messages: suggestions, short lists and counts."""

from collections.abc import Iterable
from difflib import get_close_matches

_IN_WORDS = "\u00a0\u2009\u202f\u3000\u200c\u200d"
"""Spaces and joiners that ordinary text has."""


def suggest(wrong: str, valid: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the nearest valid name, or all of them when none is near."""
    names = list(valid)
    longer = [name for name in names if wrong and name.endswith(f"_{wrong}")]
    near = longer or get_close_matches(wrong, names, n=1)
    if near:
        return f"Did you mean {prefix}{near[0]}?"
    return f"Choose from: {short_list(names, 60)}." if names else "There are none."


def short_list(names: Iterable[object], limit: int = 3) -> str:
    """The first few names, and how many more there are."""
    texts = [str(name) for name in names]
    shown = texts[:limit]
    separator = "; " if any("," in text for text in shown) else ", "
    listed = separator.join(shown)
    return f"{listed} and {len(texts) - limit:,} more" if len(texts) > limit else listed


def counted(number: int, noun: str) -> str:
    """A number with its noun: "1 seed", "2 judge passes"."""
    if number == 1:
        return f"{number:,} {noun}"
    plural_ending = "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{plural_ending}"


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def gibibytes(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:,.1f} GiB"


def printable(text: str) -> str:
    """One line, in which control characters are spelled out and so cannot act on a terminal."""
    return "".join(c if c.isprintable() or c in _IN_WORDS else c.encode("unicode_escape").decode() for c in text)
