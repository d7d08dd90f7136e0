"""The panel: every candidate's seed × item cells for every metric, from which any estimate is computed."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from sweeps.contexts import SURVEY
from sweeps.core import InputError, Metric, counted, short_list, suggest
from sweeps.stats.design import Design, Question
from sweeps.stats.entries import Measurand
from sweeps.stats.inference.composites import Composite, NetImprovement
from sweeps.stats.inference.correction import Correction
from sweeps.stats.inference.influence import Spread
from sweeps.stats.inference.quantities import Loan, Mean, Quantity
from sweeps.stats.inference.seed_noise import loans_of
from sweeps.stats.lost_runs import LostRuns
from sweeps.stats.scores.cells import Cells
from sweeps.stats.scores.columns import Codes
from sweeps.stats.scores.score_table import Rows, ScoreTable

_MAX_SLICES = 1000


class NoCommonItemsError(InputError):
    """Candidates that cannot be paired."""


@dataclass(frozen=True)
class Scored:
    """One candidate's scores of one measurand. Without cells, they are all missing."""

    cells: Cells | None
    mean: Mean | None
    missing: int
    asked: Codes | None = None
    """If values are missing: the items that it has rows of, with a score or without."""
    diverged_mean: float | None = None
    """If every run diverged: what they scored."""


class Panel:
    def __init__(self, table: ScoreTable, design: Design, question: Question) -> None:
        self.design, self.question = design, question
        self.notes, self.warnings = list(table.notes), list(table.warnings)
        place = {pair: index for index, pair in enumerate(design.metrics)}
        contexts: dict[str | None, int] = {name: index for index, name in enumerate(design.contexts)}

        def order(of: Measurand) -> tuple[int, int]:
            return place.get(of.reference, len(place)), contexts.get(of.context, len(contexts))

        whole = sorted(table.rows.items(), key=lambda pair: order(pair[0]))
        self._lost = LostRuns(table, design, question)
        self._loans: dict[Measurand, dict[str, Loan]] = {}
        self.scored = {of: self._score(of, rows) for of, rows in whole}
        self.corrections: dict[Measurand, dict[str, Correction | str]] = {}
        """For each measurand with human labels: each candidate's correction, or why it has none."""
        self._is_corrected = False
        for of, by_name in whole:
            if (human := table.human) is not None and any(
                (~np.isnan(human[rows.position])).any() for rows in by_name.values()
            ):
                self.corrections[of] = {
                    name: Correction.of(sound, human[sound.position])
                    for name, rows in by_name.items()
                    if len((sound := self._lost.sound_rows(of, name, rows)).value)
                }
        self._composites: dict[Measurand, tuple[Composite, dict[str, Measurand]]] = {}
        for name, composite in design.composites.items():
            self._add_composite(name, composite, [of for of, _ in whole])
        self.measurands = [*self.scored, *self._composites]
        for factor in dict.fromkeys([*question.by, *(factor for of, _ in whole for factor in of.metric.by)]):
            sliced = [of for of, _ in whole if factor in question.by or factor in of.metric.by]
            for count, (of, rows) in enumerate(table.slices(factor, sliced)):
                if count == _MAX_SLICES:
                    raise InputError(f"{factor} gives more than {_MAX_SLICES:,} slices. Slice by a coarser factor.")
                self.scored[of] = self._score(of, rows)
                self.measurands.append(of)

    @cached_property
    def corrected(self) -> "Panel":
        """The panel in which labelled measurands are corrected. A candidate with no correction has no value there."""
        panel = copy(self)
        panel._is_corrected = True
        panel._loans = {}
        return panel

    def is_labelled(self, of: Measurand) -> bool:
        """Whether it has human labels, and so has all that a judge gave of what it is made from."""
        labelled = {part: part in self.corrections for part in self._inputs_of(of).values()}
        return any(labelled.values()) and all(has_labels or not part.judge for part, has_labels in labelled.items())

    def candidates(self, of: Measurand) -> list[str]:
        """The candidates that have scores of it. A net improvement leaves out the baseline itself."""
        if of in self.scored:
            return list(self.scored[of])
        composite, inputs = self._composites[of]
        names = [name for name in self.design.candidates if all(name in self.scored[part] for part in inputs.values())]
        return [name for name in names if name in self.design.baselines or not isinstance(composite, NetImprovement)]

    def inputs(self, of: Measurand, candidate: str) -> list[Scored]:
        """The scores that a candidate's value is made from."""
        return list(filter(None, (self._find(part, candidate) for part in self._inputs_of(of).values())))

    def is_gain(self, of: Measurand) -> bool:
        """Whether the measurand is already a difference from the baseline."""
        return of in self._composites and isinstance(self._composites[of][0], NetImprovement)

    def diverged(self, of: Measurand, name: str) -> int:
        return len(self._lost.diverged(of, name))

    def absent(self, of: Measurand, name: str) -> int:
        return max(self._lost.absent(replace(part, slice=None), name) for part in self._inputs_of(of).values())

    def has_all_runs(self, of: Measurand, name: str) -> bool:
        """Whether no run of a candidate diverged or is absent. Otherwise its mean is that of the survivors."""
        return not (self.diverged(of, name) or self.absent(of, name))

    def quantity(self, of: Measurand, name: str) -> Quantity | None:
        found = self.quantities(of, [name])
        return found[0] if found else None

    def quantities(self, of: Measurand, names: Sequence[str]) -> list[Quantity] | None:
        """Each candidate's value on the items that they all have. None if one of them has no score."""
        if (values := self._without_loans(of, names)) is None:
            return None
        loans = self.loans(of)
        return [
            replace(value, loans={loans[name]: 1.0}) if name in loans else value
            for name, value in zip(names, values, strict=True)
        ]

    def loans(self, of: Measurand) -> dict[str, Loan]:
        """The seed noise that each candidate takes from the others."""
        if of not in self._loans:
            values = {}
            for name in self.candidates(of):
                with suppress(NoCommonItemsError):
                    if name not in self.design.untrained and (found := self._without_loans(of, [name])):
                        values[name] = found[0]
            runs = {name: self.design.run_of(name) for name in values}
            grid = self.design.grid.only(name for name in values if self.has_all_runs(of, name))
            self._loans[of] = loans_of(values, runs, of.metric, grid, shares=self.question.share_seed_noise)
        return self._loans[of]

    def _without_loans(self, of: Measurand, names: Sequence[str]) -> list[Quantity] | None:
        inputs = self._inputs_of(of)
        baseline = {name: self.design.baselines.get(name, name) if self.is_gain(of) else name for name in names}
        means = {}
        for reference, part in inputs.items():
            if (paired := self._paired(part, list(dict.fromkeys([*names, *baseline.values()])))) is None:
                return None
            means[reference] = {name: Quantity.of(mean) for name, mean in paired.items()}
        if of not in self._composites:
            return [means[""][name] for name in names]
        composite, metrics = self._composites[of][0], {reference: part.metric for reference, part in inputs.items()}

        def value(name: str) -> Quantity:
            values = {reference: means[reference][name] for reference in inputs}
            base = {reference: means[reference][baseline[name]] for reference in inputs}
            if self.is_gain(of) and baseline[name] == name:
                return Quantity(0.0, {}, {}, (0, 0))
            return replace(composite.quantity(values, base, metrics), bounds=of.metric.bounds)

        return [value(name) for name in names]

    def _inputs_of(self, of: Measurand) -> Mapping[str, Measurand]:
        return self._composites[of][1] if of in self._composites else {"": of}

    def _find(self, of: Measurand, candidate: str) -> Scored | None:
        """A candidate's scores of a measurand. A model without steps, or a baseline with one, counts at every step."""
        found = self.scored[of].get(candidate) or self.scored.get(replace(of, step=None), {}).get(candidate)
        if found is None and candidate in self.design.baselines.values():
            at_any_step = [by_name for other, by_name in self.scored.items() if replace(other, step=of.step) == of]
            steps = [by_name for by_name in at_any_step if candidate in by_name]
            return steps[0][candidate] if len(steps) == 1 else None
        return found

    def _paired(self, of: Measurand, names: list[str]) -> dict[str, Mean] | None:
        found = {}
        asked = []
        for name in names:
            scored = self._find(of, name)
            if not (scored and scored.cells and scored.mean):
                return None
            found[name] = scored.cells, scored.mean
            asked.append(scored.cells.items if scored.asked is None else scored.asked)
        shared = reduce(
            lambda first, second: first if np.array_equal(first, second) else np.intersect1d(first, second, True),
            (cells.items for cells, _ in found.values()),
        )
        if not len(shared):
            raise NoCommonItemsError(
                f"{' and '.join(names) if len(names) == 2 else short_list(names, 4)} have no items in common for {of}, "
                "so they cannot be compared. Comparisons pair scores by item, within its cluster."
            )
        means = {name: mean for name, (_, mean) in found.items()}
        for name, (cells, mean) in found.items():
            if len(shared) < len(cells.items):
                were_asked_alike = all(np.array_equal(items, asked[0]) for items in asked)
                means[name] = _on_fewer_items(mean, cells.on(shared), are_lost=were_asked_alike)
        for name, mean in means.items() if self._is_corrected and of in self.corrections else ():
            if not isinstance(correction := self.corrections.get(mean.of, {}).get(name), Correction):
                return None
            means[name] = correction.applied_to(mean)
        return means

    def _score(self, of: Measurand, by_candidate: Mapping[str, Rows]) -> dict[str, Scored]:
        sound = {name: self._lost.sound_rows(of, name, rows) for name, rows in by_candidate.items()}
        risks = self._lost.collapse_risks(of)
        has_trained = not self.design.untrained.issuperset(by_candidate)
        scored = {}
        for name in self.design.candidates:
            if name in sound and len(sound[name].value):
                scored[name] = self._scored(of, name, sound, risks.get(name, 0.0))
            elif name in sound:
                values = by_candidate[name].value
                known = values[~np.isnan(values)]
                scored[name] = Scored(
                    None, None, len(values) - len(known), diverged_mean=float(known.mean()) if len(known) else None
                )
            elif self.diverged(of, name) and not of.slice and (has_trained or of.step is None):
                scored[name] = Scored(None, None, 0)
        items = {name: scores.cells.items for name, scores in scored.items() if scores.cells}
        total = len(reduce(_union, items.values())) if items else 0
        short = [f"{name} has {len(codes):,}" for name, codes in items.items() if len(codes) < total]
        if short and not of.slice:
            counts = f"Of the {total:,} items of {of}, {short_list(short)}."
            self.notes.append(f"{counts} Comparisons use those that both have.")
        return scored

    def _scored(self, of: Measurand, name: str, by_candidate: Mapping[str, Rows], collapse_risk: float) -> Scored:
        rows = by_candidate[name]
        is_missing = np.isnan(rows.value)
        cells = Cells.of(rows)
        if cells and len(thin := cells.thin_seeds):
            cells = Cells.of(rows[~np.isin(rows.seed, thin)])
            left_out = f"{counted(len(thin), 'seed')} with too few scores of {of}"
            if not of.slice:
                self.warnings.append(f"{name} has {left_out}, left out of its mean.")
        if not cells:
            return Scored(None, None, int(is_missing.sum()))
        ends = _possible(of.metric, by_candidate.values()) if is_missing.any() else []
        filled = filter(None, (Cells.of(replace(rows, value=np.where(is_missing, end, rows.value))) for end in ends))
        down, up = [extreme.fit.mean - cells.fit.mean for extreme in filled] or [0.0, 0.0]
        missing = min(down, 0), max(up, 0)
        run = self.design.run_of(name)
        mean = Mean(name, of, Spread.of(cells), self.question.fixed_items, missing, run, collapse_risk)
        mean = replace(mean, made_with=self.design.facts_behind(of, name))
        return Scored(cells, mean, int(is_missing.sum()), np.unique(rows.item) if is_missing.any() else None)

    def _add_composite(self, name: str, composite: Composite, measured: list[Measurand]) -> None:
        """One measurand for each judge, step and context under which all of its inputs were measured."""
        if isinstance(composite, NetImprovement) and not self.design.baselines:
            raise InputError(f"composites.{name}: a net improvement needs a baseline, and there is none.")
        pairs = list(dict.fromkeys(of.reference for of in measured))
        known = [*self.design.metrics, *(pair for pair in pairs if pair not in self.design.metrics)]
        wanted = resolve_inputs(name, composite, known)
        options = {r: [of for of in measured if of.reference == pair] for r, pair in wanted.items()}
        conditions = dict.fromkeys((of.judge, of.step, of.context) for found in options.values() for of in found)
        for judge, step, context in conditions:
            inputs = {
                reference: of
                for reference, found in options.items()
                for of in found
                if of.step == step and of.judge in (judge, None) and of.context in (context, None)
            }
            if len(inputs) == len(options):
                metric = composite.metric(name, {reference: of.metric for reference, of in inputs.items()})
                self._composites[Measurand(metric, None, judge, step, context)] = composite, inputs


def deciding(panel: Panel, measurands: Sequence[Measurand], *, every_step: bool = False) -> list[Measurand]:
    """Of each metric, the measurands that count in a choice: the main judge's at the last step, in each context."""
    whole = [of for of in measurands if not of.slice]
    counting = []
    for reference in dict.fromkeys(of.reference for of in whole):
        found = [of for of in whole if of.reference == reference]
        # Only some checkpoints are surveyed, so the survey does not count beside other contexts.
        found = [of for of in found if of.context != SURVEY] or found
        judge = panel.design.judge if any(of.judge == panel.design.judge for of in found) else found[0].judge
        found = [of for of in found if of.judge == judge]
        last = max(found, key=lambda of: of.progress).step
        counting += [of for of in found if every_step or of.step == last]
    return counting


def measurands_named(panel: Panel, name: str, owner: str) -> list[Measurand]:
    """All measurands of the metric that `name` or `suite.name` refers to, slices too. `owner` is for errors."""
    known = [*panel.design.metrics, *((None, composite) for composite in panel.design.composites)]
    reference = resolve_metric(name, list(dict.fromkeys([*known, *(of.reference for of in panel.measurands)])), owner)
    return [of for of in panel.measurands if of.reference == reference]


def resolve_inputs(
    name: str, composite: Composite, metrics: Sequence[tuple[str | None, str]]
) -> dict[str, tuple[str | None, str]]:
    """The suite and metric that each of a composite's references stands for."""
    if name in (metric for _, metric in metrics):
        raise InputError(f"composites.{name}: a metric already has this name.")
    return {reference: resolve_metric(reference, metrics, f"composites.{name}") for reference in composite.inputs}


def resolve_metric(reference: str, metrics: Sequence[tuple[str | None, str]], owner: str) -> tuple[str | None, str]:
    """The suite and name of the metric that `name` or `suite.name` refers to. `owner` is for errors."""
    found = [(suite, name) for suite, name in metrics if reference in (name, f"{suite}.{name}")]
    if not found:
        raise InputError(f"{owner}: {reference} is not a metric. {suggest(reference, {n: 0 for _, n in metrics})}")
    if len(found) > 1:
        choices = short_list(f"{suite}.{name}" for suite, name in found)
        raise InputError(f"{owner}: several suites give {reference}. Name one of: {choices}.")
    return found[0]


def _on_fewer_items(mean: Mean, cells: Cells, *, are_lost: bool) -> Mean:
    """If the other items `are_lost` only to another candidate's missing values, its range is still that over all."""
    spread = Spread.of(cells)
    shift = mean.spread.mean - spread.mean if are_lost else 0
    down, up = mean.missing
    return replace(mean, spread=spread, missing=(down + shift, up + shift))


def _possible(metric: Metric, rows: Iterable[Rows]) -> list[float]:
    """The ends of the metric's range. Where it has none, the most extreme value that any candidate got."""
    if metric.low is not None and metric.high is not None:
        return [metric.low, metric.high]
    values = np.concatenate([part.value for part in rows])
    low, high = metric.bounds
    return [low if np.isfinite(low) else np.nanmin(values), high if np.isfinite(high) else np.nanmax(values)]


def _union(first: Codes, second: Codes) -> Codes:
    return first if np.array_equal(first, second) else np.union1d(first, second)
