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
from hydra.core.override_parser.types import IntervalSweep, Quote, QuotedString, Transformer
from hydra.errors import HydraException

from sweeps.core import InputError, first_line
from sweeps.primitives.text import clipped

MAX_CANDIDATES = 10_000
MOST_NESTING = 32
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
_NOW = re.compile(r"\$\{now:([^}]*)\}")


PATHS = ("out", "responses", "labels", "suite.path", "checkpoint", "confirm")
"""The keys that are never swept, so that a comma, a space or an equals sign in them is only text."""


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
    if (name := key.lstrip("+")) in PATHS:
        return [Change(name, value.replace("${", r"\${"))]
    check_override(text)
    try:
        override = _parser().parse_override(text)
    except (HydraException, ValueError) as error:
        raise InputError(
            f"cannot read the override {clipped(text, 200)!r} ({first_line(error)}). "
            "Write KEY=VALUE, with quotes inside the shell's around unusual text: \"key='a (b), c'\"."
        ) from None
    key = override.key_or_group
    if override.package is not None:
        key = f"{'+' if override.is_add() else ''}{key}@{override.package}"
    if override.is_delete():
        return [Change(key, remove=True)]
    if not override.is_sweep_override():
        return [Change(key, override.value())]
    if isinstance(sweep := override.value(), IntervalSweep):
        return _interval(key, sweep, text)
    if not override.is_discrete_sweep() or not (override.is_choice_sweep() or override.is_range_sweep()):
        raise InputError(f"{text}: a grid needs values that can be listed, as in a,b or range(start,stop,step).")
    return _axis(key, override.sweep_iterator(_plain_value), text)


def single_changes(arguments: Sequence[str], rule: str = "this command takes one") -> list[Change]:
    """Overrides that must sweep nothing. `rule` ends the error for one that does."""
    axes = [parse_override(text) for text in arguments]
    if swept := [axis[0].key for axis in axes if len(axis) > 1]:
        raise InputError(f"{swept[0]} has several values, and {rule}.")
    return [axis[0] for axis in axes]


def grid_axis(key: str, values: Any) -> Axis:
    """The axis of one entry of `grid`."""
    if isinstance(values, str):
        return parse_override(f"{key}={values}")
    return _axis(key, iter(values if isinstance(values, list) else [values]), f"grid.{key}")


def candidate_changes(name: str, overrides: Mapping[str, Any] | list[str] | None) -> list[Change]:
    """The changes of one entry of `candidates`."""
    if not isinstance(overrides, list):
        return [Change(key, value) for key, value in (overrides or {}).items()]
    return single_changes(overrides, f"candidates.{name} takes one. Put it under grid instead")


def value_text(value: Any) -> str:
    """A value as people write it: 1e-4, not 0.0001."""
    if isinstance(value, float):
        mantissa, _, exponent = f"{value:.11e}".partition("e")
        scientific = f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}" if exponent else mantissa
        return min(f"{value:.12g}", scientific, key=len) if abs(value) < 1 else f"{value:.12g}"
    if isinstance(value, list):
        return f"[{','.join(map(value_text, value))}]"
    if isinstance(value, bool) or value is None:
        return {True: "true", False: "false", None: "null"}[value]
    return str(value)


def _interval(key: str, sweep: IntervalSweep, source: str) -> Interval:
    interval = Interval([Change(key, sweep.start), Change(key, sweep.end)])
    interval.is_log = "log" in sweep.tags
    if unknown := sweep.tags - {"log"}:
        raise InputError(f"{source}: {min(unknown)} is not a tag that we know. The only one is log.")
    if not (0 if interval.is_log else -math.inf) < interval[0].value < interval[1].value < math.inf:
        raise InputError(f"{source}: an interval goes from a lower number to a higher one, above 0 if it is log.")
    return interval


def _axis(key: str, values: Iterator[Any], source: str) -> Axis:
    listed = list(islice(values, MAX_CANDIDATES + 1))
    if not listed:
        raise InputError(f"{source} has no values.")
    if len(listed) > MAX_CANDIDATES:
        raise InputError(f"{source} has more than {MAX_CANDIDATES:,} values, the most that a sweep may have.")
    texts = [value_text(value) for value in listed]
    if len(set(texts)) < len(texts):
        raise InputError(f"{source} lists {max(texts, key=texts.count)} twice.")
    return [Change(key, value) for value in listed]


def _plain_value(element: Any) -> Any:
    if isinstance(element, list):
        return [_plain_value(member) for member in element]
    if isinstance(element, dict):
        return {key: _plain_value(member) for key, member in element.items()}
    return Transformer.encode(element) if element is not None else None


@cache
def _parser() -> OverridesParser:
    return OverridesParser.create()


_PLAIN_KEY = re.compile(r"[\w-]+", re.ASCII)
_PLAIN_TEXT = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z/][\w./-]*", re.ASCII | re.IGNORECASE)


def overrides_of(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """An override for each value. Nested and dotted keys mean the same, and a list is one value, not a grid."""
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and value and all(_PLAIN_KEY.fullmatch(str(inner)) for inner in value):
            yield from overrides_of(value, f"{key}.")
        elif key not in PATHS:
            yield f"{key}={spelled(value)}"
        elif value is not None:
            yield f"{key}={value}"


def spelled(value: Any) -> str:
    """A value in Hydra's grammar. Text stays text, whatever it holds."""
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's and pandas'
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        quoted: str = QuotedString(text.replace("${", r"\${"), Quote.double).with_quotes()
        return text if _PLAIN_TEXT.fullmatch(text) else quoted
    if isinstance(value, Mapping):
        keys = [re.sub(r"[\\()\[\]{}:=, ]", r"\\\g<0>", str(key)) for key in value]
        return f"{{{','.join(f'{key}:{spelled(member)}' for key, member in zip(keys, value.values(), strict=True))}}}"
    if isinstance(value, list | tuple | range):
        return f"[{','.join(map(spelled, value))}]"
    if isinstance(value, float):
        return repr(value)
    if isinstance(value, int | None):
        return value_text(value)
    raise InputError(f"a setting cannot hold a {type(value).__name__}. Write data to a file, and name a class as text.")


def without_hydra_keys(arguments: Sequence[str]) -> list[str]:
    """The overrides, with `out` in place of Hydra's folders."""
    kept = []
    for text in arguments:
        key, _, value = text.lstrip("+").partition("=")
        if key in ("hydra.run.dir", "hydra.sweep.dir"):
            kept.append(f"out={_NOW.sub(lambda found: datetime.now().strftime(found[1]), value)}")
        elif not key.startswith(("hydra.", "hydra/")):
            kept.append(text)
        elif key != "hydra.mode":  # every command is a multirun
            raise InputError(
                f"{key} has no effect here. Ray launches the work (see cluster), search takes a sweeper's place, "
                "and of Hydra's own keys only hydra.run.dir and hydra.sweep.dir are read."
            )
    return kept


def check_override(text: str) -> None:
    key, _, value = text.partition("=")
    depth = deepest = 0
    for char in _QUOTED.sub("", value):
        depth += (char in "[{(") - (char in "]})")
        deepest = max(deepest, depth)
    if key.count(".") + deepest > MOST_NESTING:
        raise InputError(f"the override {clipped(text, 40)} is nested more than {MOST_NESTING} deep, the limit.")
