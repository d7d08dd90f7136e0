"""The long table of scores: checked, sorted once, and split by measurand and candidate."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sweeps.core import InputError, Metric, short_list, suggest
from sweeps.data.files.sheets import plain_name
from sweeps.stats.entries import Measurand
from sweeps.stats.scores.columns import HUMAN, REQUIRED, Codes, Columns, Floats, Labels, combine, parse_number, rank
from sweeps.stats.scores.directions import is_loss
from sweeps.stats.scores.hidden_clusters import LEAST_GROUPS, hidden_grouping

_MEASURAND = ("suite", "metric", "judge", "context", "step")
_DESIGN = ("seed", "cluster", "item", "generation", "judge_pass")
_REPLY = ("candidate", "seed", "step", "context", "item", "generation")
COLUMNS = (*REQUIRED, *_MEASURAND, *_DESIGN)
MOST_LEVELS = 1000
_LONGEST_LABEL = 200
_MOST_METRICS_FOR_CLUSTERS = 12

Declare = Callable[[str | None, str, float, float], Metric]
"""Gives the metric for a suite, a name, and the least and greatest value under that name."""
MoreColumns = Mapping[str, Callable[[], pd.Series]]
"""By name, what makes a column that is read only when it is asked for. It changes no interval but a slice's."""


@dataclass(frozen=True)
class Rows:
    """One candidate's scores of one measurand, sorted by seed, item, generation and judge pass."""

    position: Codes
    """Each row's position in the table."""
    seed: Codes
    item: Codes
    cluster: Codes
    generation: Codes
    value: Floats

    def __getitem__(self, which: slice | NDArray[np.bool_] | Codes) -> "Rows":
        return Rows(**{name: column[which] for name, column in vars(self).items()})


class ScoreTable:
    def __init__(
        self,
        frame: pd.DataFrame,
        declare: Declare,
        source: str = "the table",
        *,
        labelled: bool = False,
        more_columns: MoreColumns | None = None,
    ) -> None:
        """With `labelled`, a column `human` holds human labels."""
        columns = Columns(frame, source)
        self._index = frame.index
        self._more_columns = more_columns or {}
        self._columns = columns
        self.source = source
        self.human = columns.human_labels() if labelled else None
        reserved = COLUMNS if self.human is None else (*COLUMNS, HUMAN)
        self.factors = [name for name in columns.names if name not in reserved]
        self.seed_names = columns["seed"].labels
        self.notes: list[str] = []
        self.warnings: list[str] = []
        for name in ("candidate", "metric"):
            if columns[name].labels[0] is None:
                raise columns.error(columns[name].empty.argmax(), f"the {name} is empty.")
            self.warnings += _look_alikes(name, columns[name])
        is_of_loss = np.array([is_loss(str(name)) for name in columns["metric"].labels])
        values = columns.values(may_overflow=is_of_loss[columns["metric"].codes])
        item, cluster, order = self._arrange(values)
        rows = Rows(
            position=order,
            seed=columns["seed"].codes[order],
            item=item[order],
            cluster=cluster[order],
            generation=columns["generation"].codes[order],
            value=values[order],
        )
        self.rows = self._split(rows, declare, _extremes(columns["metric"], values))

    def slices(self, factor: str, measurands: Sequence[Measurand]) -> Iterator[tuple[Measurand, dict[str, Rows]]]:
        """Each measurand's rows at each level of a factor, or of `A*B`. Rows that lack the factor are in no slice."""
        column = reduce(Labels.crossed, [self._slicing_column(name) for name in factor.split("*")])
        for of in measurands:
            if of.is_named(factor):
                continue
            codes = {name: column.codes[rows.position] for name, rows in self.rows[of].items()}
            for code in np.unique(np.concatenate(list(codes.values()))):
                level = column.labels[code]
                if level is not None:
                    parts = {name: rows[codes[name] == code] for name, rows in self.rows[of].items()}
                    parts = {name: rows for name, rows in parts.items() if len(rows.value)}
                    yield replace(of, slice=(factor, level)), parts

    def numbers(self, name: str) -> Floats | None:
        """A column of numbers, with NaN for any other cell. None if there is no such column."""
        if name not in self._more_columns and name not in self.factors:
            return None
        column = self._more_column(name) if name in self._more_columns else self._columns[name]
        return np.asarray(np.array([parse_number(label or "") for label in column.labels], float)[column.codes])

    def _more_column(self, name: str) -> Labels:
        return Labels.of(self._more_columns[name]().loc[self._index])

    def settings(self) -> dict[str, dict[str, str]]:
        """Each candidate's settings: the factors that never vary within a candidate."""
        candidate = self._columns["candidate"]
        row_of_candidate = np.zeros(len(candidate.labels), np.int64)
        row_of_candidate[candidate.codes] = np.arange(len(candidate.codes))
        settings: dict[str, dict[str, str]] = {str(name): {} for name in candidate.labels}
        for factor in filter(self._could_be_a_setting, self.factors):
            column = self._columns[factor]
            if (column.codes == column.codes[row_of_candidate][candidate.codes]).all():
                for name, row in zip(settings, row_of_candidate, strict=True):
                    if level := column.at(row):
                        settings[name][factor] = level
        return settings

    def _split(
        self, rows: Rows, declare: Declare, extremes: dict[str, tuple[float, float]]
    ) -> dict[Measurand, dict[str, Rows]]:
        """The sorted rows, by measurand and candidate. Raises InputError for a value outside its metric's range."""
        columns = self._columns
        owners = combine(columns[name] for name in (*_MEASURAND, "candidate"))[rows.position]
        changes = np.flatnonzero(owners[1:] != owners[:-1]) + 1
        by_measurand: dict[Measurand, dict[str, Rows]] = {}
        for start, end in pairwise([0, *changes.tolist(), len(owners)]):
            part = rows[start:end]
            first = part.position[0]
            suite, name, judge, context, step = (columns[column].at(first) for column in _MEASURAND)
            metric = declare(suite, str(name), *extremes[str(name)])
            self._refuse_empty_cells(part.position)
            low, high = metric.bounds
            outside = (part.value < low) | (part.value > high)
            if outside.any():
                problem = f"{name} is {part.value[outside][0]:g}, outside its range of {metric.low} to {metric.high}."
                raise columns.error(part.position[outside][0], problem)
            of = Measurand(metric, suite, judge, int(step) if step and step.isdecimal() else step, context)
            by_measurand.setdefault(of, {})[str(columns["candidate"].at(first))] = part
        suites = Counter(name for _, name in {of.reference for of in by_measurand})
        return {replace(of, has_namesake=suites[of.metric.name] > 1): rows for of, rows in by_measurand.items()}

    def _slicing_column(self, name: str) -> Labels:
        """A factor; or a metric of 0 or 1, as what each row's reply scored in it under the first judge that did."""
        named = [of for of in self.rows if of.is_named(name)]
        if plain_name(name) in self._more_columns and not named:
            return self._more_column(plain_name(name))
        if plain_name(name) in self.factors:
            return self._columns[plain_name(name)]
        if not named:
            known = [*self.factors, *self._more_columns, *dict.fromkeys(of.metric.name for of in self.rows)]
            raise InputError(f'{self.source} has no factor "{name}" to slice by. {suggest(name, known)}')
        if len({of.suite for of in named}) > 1:
            raise InputError(f"several suites give {name}. Name one, as in {named[0].suite}.{name}.")
        parts = [rows for of in named if of.judge == named[0].judge for rows in self.rows[of].values()]
        places = np.concatenate([rows.position for rows in parts])
        values = np.concatenate([rows.value for rows in parts])
        if not np.isin(values[~np.isnan(values)], (0, 1)).all():
            raise InputError(f"{name} has values other than 0 and 1, so replies cannot be sliced by it.")
        reply = rank(combine(self._columns[column] for column in _REPLY))
        scored = pd.Series(values).groupby(reply[places]).mean().round()
        return Labels.of(scored.reindex(reply), counts=True)

    def _refuse_empty_cells(self, positions: Codes) -> None:
        """Raise InputError for an empty cell among filled ones, which would pass for another repeat."""
        for name in ("seed", "item", "generation", "judge_pass"):
            column = self._columns[name]
            if column.labels[0] is None and len(column.labels) > 1:
                empty = column.codes[positions] == 0
                if empty.any() and not empty.all():
                    problem = f"the {name} is empty, but other rows of this candidate and metric have one."
                    raise self._columns.error(positions[empty].min(), problem)

    def _could_be_a_setting(self, factor: str) -> bool:
        """Whether a factor is constant in the first rows. This cheap test spares reading long texts."""
        by_candidate = next(iter(self.rows.values()))
        rows = next(iter(by_candidate.values()))
        return self._columns.is_constant(factor, rows.position[:1000])

    def _arrange(self, values: Floats) -> tuple[Codes, Codes, Codes]:
        """Each row's item and cluster, and the order of rows."""
        item, cluster, order, repeated = self._sorted([], self._columns["cluster"])
        if repeated.any():
            # One id under each level of a factor, such as a request under four wrappers, is a cluster of items.
            widest = np.diff(np.flatnonzero(np.r_[True, ~repeated, True])).max()
            crossed = [name for name in self.factors if self._varies(name, order, repeated, widest)]
            if not crossed or repeated.mean() < 1 / 3:
                raise self._duplicate(order, repeated)
            item, cluster, order, repeated = self._sorted(crossed, self._columns["cluster"])
            if repeated.any():
                raise self._duplicate(order, repeated)
            self.notes.append(f"Each item recurs under the levels of {short_list(crossed)}, so it counts as a cluster.")
        elif hidden := self._hidden_clusters(item, cluster, values):
            item, cluster, order, _ = self._sorted([], hidden)
        return item, cluster, order

    def _hidden_clusters(self, item: Codes, cluster: Codes, values: Floats) -> Labels | None:
        """The clusters, with any that the scores reveal in a suite that declares none. None if they reveal none."""
        columns = self._columns
        row_of_item = np.zeros(item.max() + 1, np.int64)
        row_of_item[item] = np.arange(len(item))
        clusters = cluster[row_of_item].astype(np.int64)
        suites = columns["suite"].codes[row_of_item]
        unclustered = {}
        for code, suite in enumerate(columns["suite"].labels):
            items = np.flatnonzero(suites == code)
            if len(items) >= 2 * LEAST_GROUPS and len(np.unique(clusters[items])) == len(items):
                unclustered[suite] = items[columns["item"].codes[row_of_item[items]].argsort(kind="stable")]
        if not unclustered:
            return None
        metric_means = _item_means(item, columns["metric"], values)
        factors = {name: columns[name].codes[row_of_item] for name in self.factors if self._could_group(name)}
        has_found = False
        for suite, items in unclustered.items():
            ids = [str(columns["item"].at(row)) for row in row_of_item[items]]
            scored = [means[items] for means in metric_means if np.isnan(means[items]).mean() < 0.5]
            levels = [np.nan_to_num(means, nan=np.nanmean(means)) for means in scored]
            if grouping := hidden_grouping(ids, {name: codes[items] for name, codes in factors.items()}, levels):
                clusters[items] = clusters.max() + 1 + grouping.groups
                has_found = True
                whose = f"Items of {suite}" if suite else "Items"
                self.notes.append(
                    f"{whose} {grouping.description} score alike, so each such group "
                    "counts as one cluster. To group them otherwise, give them a column called cluster."
                )
        return Labels(clusters[item], [""] * (clusters.max() + 1)) if has_found else None

    def _could_group(self, factor: str) -> bool:
        """Whether a factor's first cells are short enough to be labels. This cheap test spares reading long texts."""
        return self._columns.longest_of_first(factor) <= _LONGEST_LABEL

    def _sorted(self, crossed: list[str], named: Labels) -> tuple[Codes, Codes, Codes, NDArray[np.bool_]]:
        """Each row's item and cluster, the order of rows, and whether each row in that order repeats the one before.

        `crossed` are the factors that tell items of one id apart, and `named` holds the clusters' names.
        """
        columns = self._columns
        suite = columns["suite"]
        item_ids = columns["item"]
        item = rank(combine([suite, named, item_ids, *(columns[name] for name in crossed)])).astype(np.int32)
        cluster = item
        if crossed or named.labels != [None]:
            alone = Labels(np.where(named.empty, item_ids.codes, 0), item_ids.labels)
            cluster = rank(combine([suite, named, alone])).astype(np.int32)
        levels = [columns[name] for name in (*_MEASURAND, "candidate", "seed")]
        key = combine([*levels, Labels(item, [None] * (item.max() + 1)), columns["generation"], columns["judge_pass"]])
        order = key.argsort(kind="stable")
        key = key[order]
        return item, cluster, order, key[1:] == key[:-1]

    def _varies(self, factor: str, order: Codes, repeated: NDArray[np.bool_], most_levels: int) -> bool:
        column = self._columns[factor]
        return len(column.labels) <= most_levels + 1 and bool(np.diff(column.codes[order])[repeated].any())

    def _duplicate(self, order: Codes, repeated: NDArray[np.bool_]) -> InputError:
        columns = self._columns
        originals = order[:-1][repeated]
        duplicates = order[1:][repeated]
        first = originals[duplicates.argmin()]
        second = duplicates.min()
        labels = {name: columns[name].at(first) for name in COLUMNS if name != "value"}
        same = ", ".join(f"{name} {label}" for name, label in labels.items() if label)
        return columns.error(
            second,
            f"this is a duplicate of {columns.row(first)} ({same}). "
            "Remove one, or tell them apart in a seed, item, generation or judge_pass column.",
        )


def _look_alikes(name: str, column: Labels) -> Iterator[str]:
    first: dict[str, str] = {}
    for label in filter(None, column.labels):
        plain = "".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".")
        if first.setdefault(plain, label) != label:
            yield f'"{first[plain]}" and "{label}" count as different {name}s. If they are one, spell them alike.'


def _item_means(item: Codes, metric: Labels, values: Floats) -> list[Floats]:
    """For each of the first metrics: every item's mean over candidates and seeds, or NaN where it has none."""
    means = []
    is_scored = ~np.isnan(values)
    items = item.max() + 1
    for code in range(min(len(metric.labels), _MOST_METRICS_FOR_CLUSTERS)):
        rows = np.flatnonzero(is_scored & (metric.codes == code))
        counts = np.bincount(item[rows], minlength=items)
        means.append(np.bincount(item[rows], values[rows], items) / np.where(counts, counts, np.nan))
    return means


def _extremes(metric: Labels, values: Floats) -> dict[str, tuple[float, float]]:
    least = np.full(len(metric.labels), np.inf)
    most = np.full(len(metric.labels), -np.inf)
    np.fmin.at(least, metric.codes, values)
    np.fmax.at(most, metric.codes, values)
    return {str(name): (low, high) for name, low, high in zip(metric.labels, least, most, strict=True)}
