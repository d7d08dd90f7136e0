"""The cue finder on any table of scores: the factors, alone or crossed, that move a metric."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy

from sweeps.core import InputError, Metric, short_list
from sweeps.report.document import Document
from sweeps.report.table import Table
from sweeps.stats import Panel, resolve_metric
from sweeps.stats.checks.cues import FactorEffect, Survey, crossed_effects, factor_effects
from sweeps.stats.scores.columns import HUMAN, Columns, combine
from sweeps.stats.scores.score_table import COLUMNS

_FALSE_DISCOVERIES = 0.05
_LEAST_EFFECT = 0.05
"""In a rate. A smaller difference is no cue, however clear."""
_MOST_LEVELS = 30
_CAPTION = (
    "Nobody drew these factors at random, so a cue may only stand for something that goes with it. "
    "A crossed cue does more than its two factors add up to."
)


def with_cues(document: Document, scores: pd.DataFrame, panel: Panel, name: str) -> Document:
    """The document with each checkpoint's cues. The false discovery rate is controlled over all of them."""
    measured = {of.reference: of for of in reversed(panel.scored) if not of.slice}
    of = measured[resolve_metric(name, list(measured), "--cues")]
    tested: list[tuple[dict[str, Any], str, float, FactorEffect]] = []
    for checkpoint, survey in _surveys(scores, {"metric": of.metric.name, "suite": of.suite, "judge": of.judge}):
        tested += [(checkpoint, factor, effect.split.p, effect) for factor, effect in factor_effects(survey).items()]
        tested += [(checkpoint, factor, p, effect) for factor, (p, effect) in crossed_effects(survey).items()]
    if not tested:
        raise InputError(f"--cues needs a column with 2 to {_MOST_LEVELS} levels among a candidate's rows of {name}.")
    least, adjusted = _LEAST_EFFECT * of.metric.is_rate, scipy.stats.false_discovery_control([p for *_, p, _ in tested])
    cues: list[dict[str, Any]] = [
        checkpoint | {"factor": factor, "p_adjusted": float(p), "groups": _groups(effect, of.metric, least)}
        for (checkpoint, factor, _, effect), p in zip(tested, adjusted, strict=True)
        if p < _FALSE_DISCOVERIES and effect.split.effect >= least
    ]
    groups = [
        " | ".join(f"{short_list(g['levels'], 6)} ({of.metric.show(g['mean'])})" for g in cue["groups"]) for cue in cues
    ]
    columns = [(column, [cue[column] or "" for cue in cues]) for column in ("candidate", "seed", "step", "factor")]
    columns.append(("levels that act alike, the worst first", groups))
    table = Table.of(
        f"Cues of {name}", columns, {heading for heading, _ in columns}, _CAPTION if cues else "None was found."
    )
    return replace(document, data=document.data | {"logged_cues": cues}, tables=[*document.tables, table])


def _surveys(scores: pd.DataFrame, wanted: dict[str, str | None]) -> Iterator[tuple[dict[str, Any], Survey]]:
    columns = Columns(scores, "the table")
    values = columns.values()
    is_wanted = ~np.isnan(values)
    for column, label in wanted.items():
        if label in columns[column].labels:
            is_wanted &= columns[column].codes == columns[column].labels.index(label)
    factors = [name for name in columns.names if name == "context" or name not in (*COLUMNS, HUMAN)]
    owners = {name: columns[name] for name in ("candidate", "seed", "step")}
    checkpoints = combine(owners.values())
    named = columns["cluster"] if "cluster" in columns.names else columns["item"]
    clusters = np.where(named.empty, -1 - np.arange(len(values)), named.codes)
    for key in np.unique(checkpoints[is_wanted]):
        rows = np.flatnonzero(is_wanted & (checkpoints == key))
        codes = {name: columns[name].codes[rows] for name in factors}
        levels = {
            name: np.array([label or "none" for label in columns[name].labels])[own]
            for name, own in codes.items()
            if 1 < len(np.unique(own)) <= _MOST_LEVELS
        }
        yield (
            {name: own.at(rows[0]) for name, own in owners.items()},
            Survey(values[rows], clusters[rows].astype(str), levels),
        )


def _groups(effect: FactorEffect, metric: Metric, least: float) -> list[dict[str, Any]]:
    groups = effect.groups(_FALSE_DISCOVERIES, least)[:: metric.sign]
    return [
        {"levels": sorted(effect.names(group)), "mean": float(np.clip(effect.mean(group), *metric.bounds))}
        for group in groups
    ]
