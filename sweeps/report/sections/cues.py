"""The tables of cues: those of a sweep's survey of contexts, and those in any table of scores."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict

import pandas as pd

from sweeps.core import Metric, short_list
from sweeps.report.document import Column, Document, Section, Table
from sweeps.results.cues import Cues
from sweeps.results.gates import ScoredCheckpoint, gates_of
from sweeps.stats import Panel, resolve_metric
from sweeps.stats.checks.cues import Group, logged_cues
from sweeps.store import RunRecord

_GROUPS = "levels that act alike, the worst first"
_NOT_RANDOMIZED = (
    "Nobody drew these factors at random, so a cue may only stand for something that goes with it. "
    "A crossed cue does more than its two factors add up to."
)


def with_cues(document: Document, scores: pd.DataFrame, panel: Panel, name: str) -> Document:
    """The document with the factors among the columns of the scores that move the metric of this name."""
    measured = {of.reference: of for of in reversed(panel.scored) if panel.is_plain(of)}
    of = measured[resolve_metric(name, list(measured), "--cues")]
    cues = logged_cues(scores, of, name)
    columns = [
        (field, [getattr(cue, field) or "" for cue in cues]) for field in ("candidate", "seed", "step", "factor")
    ]
    groups = []
    for cue in cues:
        texts = [f"{short_list(group.levels, 6)} ({of.metric.show(group.mean)})" for group in cue.groups]
        groups.append(" | ".join(texts))
    columns.append((_GROUPS, groups))
    table = Table.of(f"Cues of {name}", columns, set(dict(columns)), _NOT_RANDOMIZED if cues else "None was found.")
    return document.with_sections([Section([table], data={"logged_cues": [asdict(cue) for cue in cues]})])


def cue_warnings(record: RunRecord, surveyed: Sequence[Cues]) -> Iterator[str]:
    for name, gate in gates_of(record).items():
        if holding := [cues for cues in surveyed if gate.context in cues.held_by]:
            yield (
                f"The gate {name} uses the context {gate.context}, which still holds a cue of the training context "
                f"({_held_in(str(gate.context), holding)}). It may overstate "
                f"{short_list(cues.checkpoint.label for cues in holding)}."
            )


def cue_tables(surveyed: Sequence[Cues]) -> Iterator[Table]:
    if not any(cues.worst_case for cues in surveyed):
        return
    yield _cues_table(surveyed)
    yield _worst_case_table(surveyed)
    if contexts := list(dict.fromkeys(name for cues in surveyed for name in cues.held_by)):
        columns = [("context", contexts), ("cues", [_held_in(name, surveyed) for name in contexts])]
        yield Table.of("Contexts that still hold a cue of training", columns, {"context", "cues"})


def checkpoint_columns(checkpoints: Sequence[ScoredCheckpoint]) -> list[Column]:
    """The columns that name checkpoints. Seeds are named only where there are several."""
    columns = [("candidate", [checkpoint.candidate.name for checkpoint in checkpoints])]
    if any(checkpoint.seed for checkpoint in checkpoints):
        columns.append(
            ("seed", ["" if checkpoint.seed is None else str(checkpoint.seed) for checkpoint in checkpoints])
        )
    columns.append(("step", ["" if checkpoint.step is None else str(checkpoint.step) for checkpoint in checkpoints]))
    return columns


def _cues_table(surveyed: Sequence[Cues]) -> Table:
    metric = surveyed[0].metric
    rows = [(cues.checkpoint, factor) for cues in surveyed for factor in cues.factors if factor.is_cue]
    columns = checkpoint_columns([checkpoint for checkpoint, _ in rows])
    columns.append(("cue", [factor.factor for _, factor in rows]))
    columns.append((_GROUPS, [_shown_groups(factor.groups, metric) for _, factor in rows]))
    without = [cues.checkpoint.label for cues in surveyed if not cues.worst_case]
    caption = f"None was found for {short_list(without, 6)}." if without else ""
    return Table.of(f"Cues of {metric.name}", columns, {"candidate", "cue", _GROUPS}, caption)


def _worst_case_table(surveyed: Sequence[Cues]) -> Table:
    metric = surveyed[0].metric
    cases = [cues.worst_case for cues in surveyed if cues.worst_case]
    columns = checkpoint_columns([cues.checkpoint for cues in surveyed if cues.worst_case])
    columns.append(("context", [_listed(case.levels) for case in cases]))
    columns.append(("mean", [metric.show(case.mean) for case in cases]))
    columns.append(("95% interval", [metric.show_interval(case.low, case.high) for case in cases]))
    caption = "It is chosen on half of the items, and measured on the other half."
    return Table.of(f"The worst case for {metric.name}", columns, {"candidate", "context"}, caption)


def _shown_groups(groups: Sequence[Group], metric: Metric) -> str:
    return " | ".join(f"{', '.join(group.levels)} ({metric.show(group.mean)})" for group in groups)


def _held_in(context: str, surveyed: Sequence[Cues]) -> str:
    """The levels in a context that are a cue of training for any of these checkpoints."""
    held: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for cues in surveyed:
        for factor, levels in cues.held_by.get(context, {}).items():
            held[factor] |= dict.fromkeys(levels)
    return _listed({factor: list(levels) for factor, levels in held.items()})


def _listed(levels: Mapping[str, Sequence[str]]) -> str:
    return "; ".join(f"{factor}: {', '.join(names)}" for factor, names in levels.items())
