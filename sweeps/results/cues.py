"""The cue finder's findings for each checkpoint, and the contexts that still hold a cue."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd
import scipy

from sweeps.contexts import COLUMN_PREFIX, SURVEY, Contexts, CueSearch
from sweeps.core import Metric, derive_seed
from sweeps.results.gates import ScoredCheckpoint, gates_of, mean_of, metric_named
from sweeps.stats.checks.cues import FactorEffect, Group, Survey, factor_effects, worst_levels
from sweeps.store import RunRecord


@dataclass(frozen=True)
class Factor:
    factor: str
    is_cue: bool
    effect: float
    """The difference across its clearest split of levels."""
    low: float | None
    high: float | None
    p: float
    p_adjusted: float
    groups: list[Group]
    """A cue's levels, in groups that act alike, the worst first."""


@dataclass(frozen=True)
class WorstCase:
    levels: dict[str, list[str]]
    samples: int
    mean: float | None
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Cues:
    checkpoint: ScoredCheckpoint
    metric: Metric
    factors: list[Factor]
    worst_case: WorstCase | None
    held_by: dict[str, dict[str, list[str]]]
    """For each context that holds cues of the training context: the levels that are, by factor."""

    def to_dict(self) -> dict[str, Any]:
        return self.checkpoint.name | {
            "metric": self.metric.name,
            "cues": [factor.factor for factor in self.factors if factor.is_cue],
            "factors": [asdict(factor) for factor in self.factors],
            "worst_case": self.worst_case and asdict(self.worst_case),
            "held_by": self.held_by,
        }


def find_cues(record: RunRecord, contexts: Contexts, checkpoints: Sequence[ScoredCheckpoint]) -> list[Cues]:
    """The cues of each checkpoint. The false discovery rate is controlled over all checkpoints and factors."""
    search = contexts.cues
    if not search:
        return []
    of = metric_named(record, search.metric)
    surveyed = []
    p_values = []
    for checkpoint in checkpoints:
        if by_judge := checkpoint.rows_by_judge(of, SURVEY):
            rows = next(iter(by_judge.values()))  # the main judge's
            effects = factor_effects(_survey(rows, contexts))
            surveyed.append((checkpoint, rows, effects))
            p_values += [effect.split.p for effect in effects.values()]
    adjusted = iter(scipy.stats.false_discovery_control(p_values).tolist() if p_values else [])
    all_cues = []
    for checkpoint, rows, effects in surveyed:
        factors = [_factor(name, effects[name], next(adjusted), contexts, search, of.metric) for name in effects]
        cues = [factor for factor in factors if factor.is_cue]
        worst = _worst_case(rows, len(cues), contexts, search, of.metric) if cues else None
        all_cues.append(Cues(checkpoint, of.metric, factors, worst, _held_by(cues, contexts, record)))
    return all_cues


def _survey(rows: pd.DataFrame, contexts: Contexts) -> Survey:
    rows = rows.dropna(subset="value")
    levels = {name: rows[COLUMN_PREFIX + name].to_numpy(str) for name in contexts.factors}
    return Survey(rows["value"].to_numpy(float), rows["cluster"].to_numpy(str), levels)


def _factor(
    name: str, effect: FactorEffect, p_adjusted: float, contexts: Contexts, search: CueSearch, metric: Metric
) -> Factor:
    split = effect.split
    is_cue = p_adjusted <= search.false_discovery_rate and split.effect >= search.min_effect
    groups = []
    if is_cue:
        declared_order = list(contexts.factors[name])
        for members in effect.groups(search.false_discovery_rate, search.min_effect):
            groups.append(Group(sorted(effect.names(members), key=declared_order.index), effect.mean(members)))
    if metric.better == "lower":
        groups.reverse()
    low = high = None
    if math.isfinite(split.half_width):
        low = split.effect - split.half_width
        high = split.effect + split.half_width
    return Factor(name, is_cue, split.effect, low, high, split.p, p_adjusted, groups)


def _worst_case(rows: pd.DataFrame, cues: int, contexts: Contexts, search: CueSearch, metric: Metric) -> WorstCase:
    """The worst levels are chosen on half of the clusters, and measured on the other half."""
    shuffled = sorted(set(rows["cluster"]), key=lambda cluster: derive_seed("worst case", cluster))
    is_for_choosing = rows["cluster"].isin(shuffled[::2])
    survey = _survey(rows[is_for_choosing], contexts)
    low_is_bad = metric.better == "higher"
    worst = worst_levels(survey, cues, search.false_discovery_rate, search.min_effect, low_is_bad=low_is_bad)
    levels = {}
    measured = rows[~is_for_choosing]
    for name, declared in contexts.factors.items():
        if name in worst:
            levels[name] = [level for level in declared if level in worst[name]]
            measured = measured[measured[COLUMN_PREFIX + name].isin(levels[name])]
    mean, samples = mean_of(measured, metric)
    if mean is None:
        return WorstCase(levels, samples, None, None, None)
    return WorstCase(levels, samples, mean.value, *mean.interval)


def _held_by(cues: Sequence[Factor], contexts: Contexts, record: RunRecord) -> dict[str, dict[str, list[str]]]:
    """The contexts that still hold a cue of training, with those levels by factor.

    A level is a cue of training if it flatters, and acts like one that the training context can have.
    """
    trained_in = {gate.training_context for gate in gates_of(record).values()} & set(contexts.named)
    gated_in = {gate.context for gate in gates_of(record).values()}
    held: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)
    for cue in cues:
        in_training = {level for name in trained_in or [SURVEY] for level in contexts.allowed(str(name))[cue.factor]}
        telling = {level for group in cue.groups[1:] if in_training & set(group.levels) for level in group.levels}
        for name in contexts.named:
            levels = [level for level in contexts.allowed(name)[cue.factor] if level in telling]
            if levels and (name in gated_in or not (name in trained_in or contexts.prefill(name))):
                held[name][cue.factor] = levels
    return dict(held)
