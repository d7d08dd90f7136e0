"""How values and candidates are spelled. A candidate has one name, and answers to any spelling of it."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from sweeps.primitives.errors import InputError
from sweeps.primitives.records import BASE
from sweeps.primitives.text import suggest

_LEARNING_RATE = re.compile(r"(^|[^a-z])(lr|eta|learning[ _-]?rate|step[ _-]?size)$", re.I)
_COMMA_BEFORE_KEY = re.compile(r",(?=[^,=\[\]]+=)")


def is_learning_rate(setting: str) -> bool:
    return bool(_LEARNING_RATE.search(setting))


def value_text(value: Any, setting: str = "") -> str:
    """A value as people write it: 1e-4, not 0.0001. A learning rate below 0.1 always has an exponent."""
    if isinstance(value, float):
        return _number_text(value, wants_exponent=is_learning_rate(setting) and value < 0.1)
    if isinstance(value, list):
        return f"[{','.join(map(value_text, value))}]"
    if isinstance(value, bool) or value is None:
        return {True: "true", False: "false", None: "null"}[value]
    return str(value)


def _number_text(number: float, *, wants_exponent: bool) -> str:
    decimal = f"{number:.12g}"
    if not 0 < abs(number) < 1:
        return decimal
    mantissa, _, exponent = f"{number:.11e}".partition("e")
    scientific = f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"
    return scientific if wants_exponent else min(decimal, scientific, key=len)


def parts_of(name: str) -> dict[str, str]:
    """The values in a name such as `balanced,lr=1e-4`, by their keys. A part without a key is under ""."""
    parts = {}
    for part in _COMMA_BEFORE_KEY.split(name):
        key, has_key, value = part.partition("=")
        parts[key.strip() if has_key else ""] = (value if has_key else key).strip()
    return parts


def meaning_of(name: str) -> frozenset[tuple[str, str | float]]:
    """What all spellings of a name share, whatever the order of its parts and however its numbers are written."""
    meaning: dict[str, str | float] = dict(parts_of(name))
    for key, value in meaning.items():
        with suppress(ValueError):
            meaning[key] = float(value) if key else value
    return frozenset(meaning.items())


def find_candidate(typed: str, names: Collection[str]) -> str | None:
    if typed in names:
        return typed
    meaning = meaning_of(typed)
    return next((name for name in names if meaning_of(name) == meaning), None)


def candidate_named(typed: str, names: Collection[str], also: Iterable[str] = ()) -> str:
    """The name that was meant. `also` holds other words that the user may give, for the message."""
    if found := find_candidate(typed, names):
        return found
    raise InputError(f"there is no candidate called {typed}. {suggest(typed, [*names, *also])}")


def set_against(baseline: str, names: Collection[str]) -> dict[str, str]:
    """Each candidate's baseline, if the user names one.

    The name of a candidate that is crossed with a grid sets each of the others against it at the same point.
    """
    if found := find_candidate(baseline, names):
        return {name: found for name in names if name != found}
    points = {name: meaning_of(name) - {("", parts_of(name).get("", ""))} for name in names}
    at_point = {points[name]: name for name in names if parts_of(name).get("") == baseline}
    if not at_point:
        raise InputError(f"there is no candidate called {baseline} to be the baseline. {suggest(baseline, names)}")
    unmatched = [name for name, point in points.items() if point not in at_point]
    if lone := [name for name in unmatched if parts_of(name).get("", "").rpartition("/")[2] != BASE]:
        raise InputError(
            f"the baseline {baseline} is crossed with a grid, and {lone[0]} is at no point of that. "
            f"Name one candidate as the baseline, such as {next(iter(at_point.values()))}."
        )
    return {name: at_point[point] for name, point in points.items() if at_point.get(point, name) != name}
