"""Scores made elsewhere: what can be read off a bare table, and what its owner may add."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from numbers import Real
from typing import Any, get_args

import numpy as np
import pandas as pd
from pydantic import TypeAdapter, ValidationError

from sweeps.core import InputError, Metric, suggest
from sweeps.primitives.names import find_candidate
from sweeps.primitives.records import BASE
from sweeps.stats.design import Compare, Design, Question
from sweeps.stats.inference.composites import KINDS, Composite, Harmonic, NetImprovement
from sweeps.stats.panel import Panel
from sweeps.stats.scores.columns import Columns, combine, natural_order, parse_number, rank
from sweeps.stats.scores.directions import direction_of, is_unbounded
from sweeps.stats.scores.score_table import COLUMNS, ScoreTable

_SIZE_COLUMNS = ("parameters", "params", "model_size")
_COMPOSITES: TypeAdapter[dict[str, Composite]] = TypeAdapter(dict[str, Composite])


def panel_of_frame(
    frame: pd.DataFrame,
    question: Question,
    baseline: str | None = None,
    better: Mapping[str, str] | None = None,
    ranges: Mapping[str, tuple[float | None, float | None]] | None = None,
    composites: Mapping[str, Any] | None = None,
    source: str = "the table",
) -> Panel:
    better = better or {}
    ranges = ranges or {}
    if not (isinstance(better, Mapping) and isinstance(ranges, Mapping) and all(map(_is_range, ranges.values()))):
        raise InputError('give directions as {"asr": "lower"}, and ranges as {"rating": (1, 5)}, within ±1e100.')
    if not isinstance(question.earlier_looks, int) or question.earlier_looks < 0:
        raise InputError(f"the number of earlier looks must be 0 or more, not {question.earlier_looks!r}.")
    if question.compare not in (None, *get_args(Compare)):
        raise InputError(f"compare is {question.compare!r}. {suggest(str(question.compare), get_args(Compare))}")

    undirected: set[str] = set()

    @cache
    def declare(suite: str | None, name: str, least: float, most: float) -> Metric:
        stem = name.partition(",")[0]
        direction = better.get(name, better.get(stem, direction_of(stem)))
        if direction is None:
            undirected.add(name)
            direction = "higher"
        low, high = ranges.get(name, ranges.get(stem, _usual_range(stem, least, most)))
        if direction not in ("higher", "lower"):
            raise InputError(f"{name} must be better when higher or when lower, not {direction!r}.")
        if low is not None and high is not None and not low < high:
            raise InputError(f"the range of {name} must go from low to high, not from {low} to {high}.")
        return Metric(name, "lower" if direction == "lower" else "higher", low, high)

    table = ScoreTable(_scorings_apart(frame, source), declare, source, labelled=True)
    metrics = {name: None for of in table.rows for name in (of.metric.name, of.metric.name.partition(",")[0])}
    for name in (*better, *ranges):
        if name not in metrics:
            raise InputError(f"{source} has no metric called {name}. {suggest(name, metrics)}")
    design = design_of(table, baseline, parse_composites(composites or {}))
    for name, composite in design.composites.items():
        inputs = {part for reference in composite.inputs for part in (reference, reference.partition(".")[2])}
        if isinstance(composite, Harmonic | NetImprovement) and inputs & undirected:
            undirected.add(name)
    return Panel(table, replace(design, undirected=frozenset(undirected)), question)


def _usual_range(name: str, least: float, most: float) -> tuple[float | None, float | None]:
    if is_unbounded(name):
        is_a_cost = least >= 0 and direction_of(name) == "lower"
        return (0, None) if is_a_cost else (None, None)
    return (0, 1) if least >= 0 and most <= 1 else (None, None)


def _scorings_apart(frame: pd.DataFrame, source: str) -> pd.DataFrame:
    """Where a reply is scored under several filters or scorers, each is a metric of its own, as `METRIC,FILTER`."""
    columns = Columns(frame, source)
    headers = dict(zip(columns.names, frame.columns, strict=True))
    for name in ("scorer", "filter"):
        if name not in headers:
            continue
        reply = [columns[column] for column in dict.fromkeys(COLUMNS) if column != "value"]
        if rank(combine([*reply, columns[name]])).max() > rank(combine(reply)).max():
            endings = np.array(["" if label in (None, "none") else f",{label}" for label in columns[name].labels])
            metric = frame[headers["metric"]].astype("string").str.strip() + endings[columns[name].codes]
            frame = frame.assign(**{headers["metric"]: metric}).drop(columns=headers[name])
    return frame


def _is_range(ends: object) -> bool:
    if not isinstance(ends, tuple | list) or len(ends) != 2:
        return False
    return all(end is None or (isinstance(end, Real) and abs(float(end)) <= 1e100) for end in ends)


def parse_composites(given: Mapping[str, Any]) -> dict[str, Composite]:
    try:
        return _COMPOSITES.validate_python(given)
    except ValidationError as error:
        problem = error.errors()[0]
    key = ".".join(["composites", *map(str, problem["loc"][:1] + problem["loc"][2:])])
    if problem["type"].startswith("union_tag"):
        raise InputError(f"{key}.kind must be {KINDS}.")
    raise InputError(f"{key}: {problem['msg'][0].lower()}{problem['msg'][1:]}.")


def design_of(
    table: ScoreTable, baseline: str | None = None, composites: Mapping[str, Composite] | None = None
) -> Design:
    settings = table.settings()
    if baseline is not None and not find_candidate(baseline, settings):
        raise InputError(f"{table.source} has no candidate called {baseline}. {suggest(baseline, settings)}")
    is_named = baseline is not None
    untrained = [name for name in settings if name.lower().partition(",")[0] == BASE]
    baseline = (
        find_candidate(baseline, settings)
        if baseline
        else next((name for name in untrained if name.lower() == BASE), None)
    )
    settings = {name: _named_settings(name) | levels for name, levels in settings.items()}
    sizes = _sizes(settings)
    settings |= {name: {} for name in untrained}
    names = sorted(settings, key=lambda name: (name != baseline, list(map(natural_order, settings[name].values()))))
    baselines = {name: baseline for name in names if name != baseline} if baseline else {}
    return Design(
        candidates=names,
        baselines=baselines,
        set_against=baselines if is_named else {},
        untrained=frozenset(untrained),
        settings=settings,
        composites=composites or {},
        sizes=sizes,
    )


def _sizes(settings: Mapping[str, Mapping[str, str]]) -> dict[str, float]:
    """The models' sizes, if a column or a part of the candidates' names gives them as numbers."""
    sizes = {}
    for name, levels in settings.items():
        for key in _SIZE_COLUMNS:
            if (size := parse_number(levels.get(key, ""))) and 0 < size < math.inf:
                sizes[name] = size
    return sizes if len(set(sizes.values())) > 1 else {}


def _named_settings(candidate: str) -> dict[str, str]:
    """The settings in a name such as `lr=1e-4,rank=8`. A bare part, as in `A,lr=1e-4`, is the `name`."""
    parts = [part.rpartition("=") for part in candidate.split(",")]
    return {key.strip() or "name": level.strip() for key, _, level in parts} if "=" in candidate else {}
