"""The derived metrics that a sweep names, such as `asr@any5`, and whether its units can give them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from sweeps.config import Sweep
from sweeps.contexts import COLUMN_PREFIX
from sweeps.core import InputError, Item, Metric, counted, suggest
from sweeps.data.files.sheets import plain_name
from sweeps.planning.units.builder import PlanBuilder
from sweeps.stats import resolve_metric
from sweeps.stats.metric_names import Derivation, derived_references, renamed, stem_of
from sweeps.stats.scores.score_table import MOST_LEVELS

Metrics = Mapping[tuple[str, str], Metric]


def derived_metrics(sweep: Sweep, metrics: Metrics) -> dict[tuple[str, str], Metric]:
    names = [*sweep.question.metrics_named, *filter(None, [sweep.objective])]
    names += [name for composite in sweep.composites.values() for name in composite.inputs]
    names += [name for gate in sweep.gates.values() for name in gate.bounds]
    names += sweep.search.constraints if sweep.search else ()
    derived = {}
    for suite, name in derived_references(names, list(metrics), sweep.composites):
        derived[str(suite), name] = renamed(metrics[str(suite), stem_of(name)], name)
    for name in sweep.question.derived:
        resolve_metric(name, [*metrics, *derived], "derived")
    return derived


def check_derived(builder: PlanBuilder, derived: Metrics) -> None:
    """Raise InputError for a derived metric that the planned units cannot give."""
    for (suite, name), metric in derived.items():
        derivation = Derivation.of(name)
        assert derivation
        slots = [slot for slot in builder.slots if slot.suite == suite]
        if derivation.draws:
            replies = {(slot.candidate, slot.generation or 0) for slot in slots}
            _check_draws(name, derivation.k, min(Counter(candidate for candidate, _ in replies).values()))
        is_compared = any("baseline" in builder.graph.units[slot.key].inputs for slot in slots)
        if derivation.controls_length and not (is_compared and metric.is_rate):
            raise InputError(f"{name}: only a win rate can be controlled for length. judge=pairwise gives one.")
        if derivation.over and not builder.guesses:
            _check_levels(builder, name, suite, derivation.factor)


def _check_draws(name: str, k: int, generations: int) -> None:
    if k > generations:
        raise InputError(
            f"{name} needs {k} generations of each item, and the sweep has {counted(generations, 'generation')}. "
            f"Set repeats.generations={k}, with a temperature above 0."
        )


def _check_levels(builder: PlanBuilder, name: str, suite: str, factor: str) -> None:
    contexts = builder.contexts
    of_contexts = [COLUMN_PREFIX + key for key in contexts.factors] if contexts and contexts.covers(suite) else []
    if factor in of_contexts:
        return
    items = builder.items.get(suite, {}).values()
    columns = _by_level((item.id, {**item.columns, **item.factors}) for item in items)
    levels = columns.get(plain_name(factor))
    if not levels:
        offer = suggest(factor, [*columns, *of_contexts])
        raise InputError(f"{name}: the items of {suite} have no column {factor}. {offer}")
    if lone := [level for level, ids in levels.items() if len(ids) == 1]:
        raise InputError(
            f"{name}: only one item of {suite} has the {factor} {lone[0]}, so its noise cannot be measured. "
            "Merge it with another level, or raise the suite's limit."
        )


def item_columns(items: Mapping[str, Mapping[str, Item]]) -> dict[str, dict[str, dict[str, list[str]]]]:
    """By suite, the columns that a report could slice by: those in which some items share a level."""
    by_suite = {}
    for suite, by_id in items.items():
        unkept = ((item.id, _without(item.columns, item.factors)) for item in by_id.values())
        columns = _by_level(unkept)
        by_suite[suite] = {name: levels for name, levels in columns.items() if _groups_items(levels)}
    return {suite: columns for suite, columns in by_suite.items() if columns}


def _without(columns: Mapping[str, str], factors: Iterable[str]) -> dict[str, str]:
    """Factors are in the table of scores already."""
    kept = set(map(plain_name, factors))
    return {name: level for name, level in columns.items() if name not in kept}


def _groups_items(levels: Mapping[str, list[str]]) -> bool:
    return len(levels) <= MOST_LEVELS and any(len(ids) > 1 for ids in levels.values())


def _by_level(rows: Iterable[tuple[str, Mapping[str, str]]]) -> dict[str, dict[str, list[str]]]:
    """By column and level, the ids of the items that have it."""
    columns: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)
    for item, cells in rows:
        for name, level in cells.items():
            if level:
                columns[plain_name(name)].setdefault(level, []).append(item)
    return columns
