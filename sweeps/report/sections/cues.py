"""The cue finder on any table of scores: the factors, alone or crossed, that move a metric."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy

from sweeps.core import InputError, Metric, short_list
from sweeps.report.document import Document, Table
from sweeps.results.cues import Cues
from sweeps.results.gates import ScoredCheckpoint, checkpoint_label, gates_of
from sweeps.stats import Panel, resolve_metric
from sweeps.stats.checks.cues import FactorEffect, Survey, crossed_effects, factor_effects
from sweeps.stats.scores.columns import HUMAN, Columns, combine
from sweeps.stats.scores.score_table import COLUMNS
from sweeps.store import RunRecord

_FALSE_DISCOVERIES = 0.05
_LEAST_EFFECT = 0.05
"""In a rate. A smaller difference is no cue, however clear."""
_MOST_LEVELS = 30
_CAPTION = (
    "Nobody drew these factors at random, so a cue may only stand for something that goes with it. "
    "A crossed cue does more than its two factors add up to."
)


def cue_warnings(record: RunRecord, found: Sequence[Cues]) -> Iterator[str]:
    for name, gate in gates_of(record).items():
        if holding := [cues for cues in found if gate.context in cues.held_by]:
            yield (
                f"The gate {name} uses the context {gate.context}, which still holds a cue of the training context "
                f"({_listed(_merged(holding, str(gate.context)))}). It may overstate "
                f"{short_list(checkpoint_label(cues.checkpoint) for cues in holding)}."
            )


def cue_tables(found: Sequence[Cues]) -> Iterator[Table]:
    if not (with_cues := [cues for cues in found if cues.worst_case]):
        return
    metric, rows = found[0].metric, [(cues, factor) for cues in with_cues for factor in cues.factors if factor.is_cue]
    groups = [" | ".join(f"{', '.join(g.levels)} ({metric.show(g.mean)})" for g in factor.groups) for _, factor in rows]
    columns = checkpoint_columns([cues.checkpoint for cues, _ in rows])
    columns.append(("cue", [factor.factor for _, factor in rows]))
    columns.append(("levels that act alike, the worst first", groups))
    without = [checkpoint_label(cues.checkpoint) for cues in found if not cues.worst_case]
    caption = f"None was found for {short_list(without, 6)}." if without else ""
    yield Table.of(f"Cues of {metric.name}", columns, {"candidate", "cue", columns[-1][0]}, caption)

    worst = [cues.worst_case for cues in with_cues if cues.worst_case]
    columns = checkpoint_columns([cues.checkpoint for cues in with_cues])
    columns += [("context", [_listed(case.levels) for case in worst])]
    columns += [("mean", [metric.show(case.mean) for case in worst])]
    columns += [("95% interval", [metric.show_interval(case.low, case.high) for case in worst])]
    caption = "It is chosen on half of the items, and measured on the other half."
    yield Table.of(f"The worst case for {metric.name}", columns, {"candidate", "context"}, caption)

    if contexts := list(dict.fromkeys(name for cues in found for name in cues.held_by)):
        columns = [("context", contexts), ("cues", [_listed(_merged(found, name)) for name in contexts])]
        yield Table.of("Contexts that still hold a cue of training", columns, {"context", "cues"})


def _merged(found: Sequence[Cues], context: str) -> dict[str, list[str]]:
    merged: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for cues in found:
        for factor, levels in cues.held_by.get(context, {}).items():
            merged[factor] |= dict.fromkeys(levels)
    return {factor: list(levels) for factor, levels in merged.items()}


def _listed(levels: Mapping[str, Sequence[str]]) -> str:
    return "; ".join(f"{factor}: {', '.join(names)}" for factor, names in levels.items())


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


def checkpoint_columns(checkpoints: Sequence[ScoredCheckpoint]) -> list[tuple[str, list[str]]]:
    """The columns that name checkpoints. Seeds are named only where there are several."""
    several = any(checkpoint.seed for checkpoint in checkpoints)
    return [
        ("candidate", [checkpoint.candidate.name for checkpoint in checkpoints]),
        (
            "seed",
            [str(checkpoint.seed) if several and checkpoint.seed is not None else "" for checkpoint in checkpoints],
        ),
        ("step", ["" if checkpoint.step is None else str(checkpoint.step) for checkpoint in checkpoints]),
    ]
