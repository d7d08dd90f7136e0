"""Hydra's override grammar: parsed into changes and the axes of a grid, and written from Python values."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from itertools import islice
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, Quote, QuotedString
from hydra.errors import HydraException

from sweeps.config.secrets import remember_in_settings
from sweeps.core import InputError, first_line
from sweeps.primitives.names import value_text
from sweeps.primitives.secrets import redacted
from sweeps.primitives.text import clipped

MAX_CANDIDATES = 10_000
MOST_NESTING = 32

_NEVER_SWEPT = ("out", "responses", "labels", "suite.path", "checkpoint", "confirm")
"""The keys in whose values a comma, a space or an equals sign is only text, with or without Hydra's quotes."""
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
_IN_HYDRAS_SPELLING = re.compile(r"""^['"]|\\[,= ()\[\]{}:]""")
_NOW = re.compile(r"\$\{now:([^}]*)\}")
_PLAIN_KEY = re.compile(r"[\w-]+", re.ASCII)
_PLAIN_TEXT = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z/][\w./-]*", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class Change:
    key: str
    """The dotted key. A config group may carry a leading `+` and an `@package`, as in Hydra."""
    value: Any = None
    remove: bool = False

    @property
    def path(self) -> str:
        """The key in the composed config that the change sets."""
        return self.key.lstrip("+").rpartition("@")[2]

    @property
    def section(self) -> str:
        return self.path.partition(".")[0]


Axis = list[Change]
"""The values that one key takes across a grid."""


class Interval(Axis):
    """Any number between its two values, which only a search can take."""

    is_log = False


def parse_override(text: str) -> Axis:
    """One change for each value: a single one, unless `text` is a sweep."""
    key, _, value = text.partition("=")
    key = key.lstrip("+")
    if key in _NEVER_SWEPT:
        return [Change(key, escaped(_one_text(key, value)))]
    axis = _axis_of_override(_parse(text), text)
    for change in axis:  # even one that a later override replaces is in the stored command line
        remember_in_settings({change.path: change.value})
    return axis


def single_changes(arguments: Sequence[str], rule: str = "this command takes one") -> list[Change]:
    """Overrides that must sweep nothing. `rule` ends the error for one that does."""
    changes = []
    for text in arguments:
        first, *others = parse_override(text)
        if others:
            raise InputError(f"{first.key} has several values, and {rule}.")
        changes.append(first)
    return changes


def last_value(changes: Sequence[Change], key: str) -> str:
    """The text that the last of these changes gives a key. Empty if none sets it."""
    values = [str(change.value) for change in changes if change.key == key]
    return values[-1] if values else ""


def grid_axis(key: str, values: Any) -> Axis:
    """The axis of one entry of `grid`."""
    if isinstance(values, str):
        return parse_override(f"{key}={values}")
    listed = values if isinstance(values, list) else [values]
    return _listed_axis(key, iter(listed), f"grid.{key}")


def candidate_changes(name: str, overrides: Mapping[str, Any] | list[str] | None) -> list[Change]:
    """The changes of one entry of `candidates`."""
    if not isinstance(overrides, list):
        return [Change(key, value) for key, value in (overrides or {}).items()]
    return single_changes(overrides, f"candidates.{name} takes one. Put it under grid instead")


def without_hydra_keys(arguments: Sequence[str]) -> list[str]:
    """The overrides, with `out` in place of Hydra's folders."""
    kept = []
    for text in arguments:
        key, _, value = text.lstrip("+").partition("=")
        if key in ("hydra.run.dir", "hydra.sweep.dir"):
            folder = _NOW.sub(lambda match: datetime.now().strftime(match[1]), value)
            kept.append(f"out={folder}")
        elif not key.startswith(("hydra.", "hydra/")):
            kept.append(text)
        elif key != "hydra.mode":  # every command is a multirun
            raise InputError(
                f"{key} has no effect here. Ray launches the work (see cluster), search takes a sweeper's place, "
                "and of Hydra's own keys only hydra.run.dir and hydra.sweep.dir are read."
            )
    return kept


def escaped(text: str) -> str:
    """Text in which OmegaConf will not take `${` for an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def unescaped(text: str) -> str:
    """The inverse of `escaped`."""
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", text)


def overrides_of(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """An override for each value. Nested and dotted keys mean the same, and a list is one value, not a grid."""
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and value and all(_PLAIN_KEY.fullmatch(str(inner)) for inner in value):
            yield from overrides_of(value, f"{key}.")
        elif key not in _NEVER_SWEPT:
            yield f"{key}={spelled(value)}"
        elif value is not None:
            text = str(value)
            yield f"{key}={spelled(text) if _IN_HYDRAS_SPELLING.search(text) else text}"


def spelled(value: Any) -> str:
    """A value in Hydra's grammar. Text stays text, whatever it holds."""
    if hasattr(value, "tolist"):  # NumPy's and pandas'
        value = value.tolist()
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        quoted: str = QuotedString(escaped(text), Quote.double).with_quotes()
        return text if _PLAIN_TEXT.fullmatch(text) else quoted
    if isinstance(value, Mapping):
        entries = [f"{_spelled_key(key)}:{spelled(member)}" for key, member in value.items()]
        return f"{{{','.join(entries)}}}"
    if isinstance(value, list | tuple | range):
        return f"[{','.join(map(spelled, value))}]"
    if isinstance(value, float):
        return repr(value)
    if isinstance(value, int | None):
        return value_text(value)
    raise InputError(f"a setting cannot hold a {type(value).__name__}. Write data to a file, and name a class as text.")


def _spelled_key(key: object) -> str:
    return re.sub(r"[\\()\[\]{}:=, ]", r"\\\g<0>", str(key))


def _one_text(key: str, typed: str) -> str:
    """The value of a key that is never swept: as it was typed, less any of Hydra's quotes or escapes."""
    if not _IN_HYDRAS_SPELLING.search(typed):
        return typed
    override = _parse(f"{key}={typed}")
    if override.is_sweep_override():
        raise InputError(f"{key} has several values, and takes one.")
    return unescaped(str(override.value()))


def _parse(text: str) -> Override:
    _check_nesting(text)
    try:
        return _parser().parse_override(text)
    except (HydraException, ValueError) as error:
        reason = first_line(error)
    key, _, value = text.partition("=")
    remember_in_settings({key.lstrip("+"): value})
    shown = redacted(text)
    if shown != text:
        reason = "a secret is best given as ${oc.env:NAME}"  # Hydra's own reason quotes a piece of it
    raise InputError(
        f"cannot read the override {clipped(shown, 200)!r} ({reason}). "
        "Write KEY=VALUE, with quotes inside the shell's around unusual text: \"key='a (b), c'\"."
    )


@cache
def _parser() -> OverridesParser:
    return OverridesParser.create()


def _check_nesting(text: str) -> None:
    key, _, value = text.partition("=")
    depth = 0
    deepest = 0
    for char in _QUOTED.sub("", value):
        if char in "[{(":
            depth += 1
        elif char in "]})":
            depth -= 1
        deepest = max(deepest, depth)
    if key.count(".") + deepest > MOST_NESTING:
        raise InputError(f"the override {clipped(text, 40)} is nested more than {MOST_NESTING} deep, the limit.")


def _axis_of_override(override: Override, text: str) -> Axis:
    key = override.key_or_group
    if override.package is not None:
        plus = "+" if override.is_add() else ""
        key = f"{plus}{key}@{override.package}"
    if override.is_delete():
        return [Change(key, remove=True)]
    value = override.value()
    if not override.is_sweep_override():
        return [Change(key, value)]
    if isinstance(value, IntervalSweep):
        return _interval(key, value, text)
    if not override.is_discrete_sweep() or not (override.is_choice_sweep() or override.is_range_sweep()):
        raise InputError(f"{text}: a grid needs values that can be listed, as in a,b or range(start,stop,step).")
    return _listed_axis(key, override.sweep_iterator(_plain_value), text)


def _interval(key: str, sweep: IntervalSweep, source: str) -> Interval:
    if unknown := sweep.tags - {"log"}:
        raise InputError(f"{source}: {min(unknown)} is not a tag that we know. The only one is log.")
    interval = Interval([Change(key, sweep.start), Change(key, sweep.end)])
    interval.is_log = "log" in sweep.tags
    floor = 0 if interval.is_log else -math.inf
    if not floor < interval[0].value < interval[1].value < math.inf:
        raise InputError(f"{source}: an interval goes from a lower number to a higher one, above 0 if it is log.")
    return interval


def _listed_axis(key: str, values: Iterator[Any], source: str) -> Axis:
    listed = list(islice(values, MAX_CANDIDATES + 1))
    if not listed:
        raise InputError(f"{source} has no values.")
    if len(listed) > MAX_CANDIDATES:
        raise InputError(f"{source} has more than {MAX_CANDIDATES:,} values, the most that a sweep may have.")
    texts = [value_text(value) for value in listed]
    if len(set(texts)) < len(texts):
        remember_in_settings({key: listed})
        raise InputError(f"{source} lists {max(texts, key=texts.count)} twice.")
    return [Change(key, value) for value in listed]


def _plain_value(element: Any) -> Any:
    """One value of a sweep. Hydra would keep its quotes, as it goes on to parse it again."""
    if isinstance(element, list):
        return [_plain_value(member) for member in element]
    if isinstance(element, dict):
        return {key: _plain_value(member) for key, member in element.items()}
    return element.text if isinstance(element, QuotedString) else element
