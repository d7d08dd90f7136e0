"""The values of Inspect's scores as numbers, and what a task says about them."""

import math
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from inspect_ai._util.registry import registry_params
from inspect_ai.scorer import Score, value_to_float

from evaluators.suites.inspect.child.task import LoadedTask, metric_name

_GRADES = ("C", "P", "I", "N")
_WORDS = ("yes", "no", "true", "false")


def named_values(scores: Mapping[str, Score]) -> dict[str, Any]:
    """Each scorer's value under its name, or each key of its value as SCORER/KEY."""
    named: dict[str, Any] = {}
    for scorer, score in scores.items():
        if isinstance(score.value, Mapping):
            named |= {f"{scorer}/{key}": value for key, value in score.value.items()}
        else:
            named[scorer] = score.value
    return named


def as_number(value: Any) -> float | None:
    """None for NaN, and for lists and unknown text, which Inspect would count as 0."""
    if _is_grade(value):
        return float(value_to_float()(value))
    with suppress(TypeError, ValueError):
        return float(value) if math.isfinite(float(value)) else None
    return None


def describe_scores(loaded: LoadedTask, tried: Mapping[str, Score]) -> tuple[dict[str, bool], list[str]]:
    """Whether each score is a rate, and notes on the task's headlines. `tried` holds the scores of the trial."""
    is_rate = {}
    notes = []
    seen = named_values(tried)
    for scorer in loaded.scorers:
        declared = dict(loaded.declared(scorer))
        keys = [name.removeprefix(f"{scorer}/") for name in seen if name.startswith(f"{scorer}/")]
        keys += [key for key in declared if key and key not in keys and not set(key) & set("*?[")]
        for key in keys or [""]:
            name = f"{scorer}/{key}" if key else scorer
            headline = _headline(declared, key)
            kind = metric_name(headline) if headline else "mean"
            value = seen.get(name)
            is_rate[name] = _is_grade(value) or (kind == "accuracy" and 0 <= (as_number(value) or 0) <= 1)
            if headline and (kind not in ("accuracy", "mean") or registry_params(headline)):
                notes.append(f"{name} is the mean of the scorer's values, which may differ from the task's own {kind}.")
    return is_rate, notes


def _headline(declared: Mapping[str | None, list[Any]], key: str) -> Any:
    """The first metric of a scorer's value, or of this key of it, that is no standard error or deviation."""
    patterns = [pattern for pattern in declared if key and pattern and fnmatchcase(key, pattern)]
    metrics = declared[patterns[0] if patterns else None]
    return next((metric for metric in metrics if "std" not in metric_name(metric)), None)


def _is_grade(value: Any) -> bool:
    return isinstance(value, bool) or (isinstance(value, str) and (value in _GRADES or value.lower() in _WORDS))
