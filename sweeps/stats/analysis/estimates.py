"""From a panel of scores to a whole analysis."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Literal

from sweeps.stats.analysis import caveats
from sweeps.stats.analysis.choice import choose
from sweeps.stats.analysis.comparisons import Mode, OnUnpaired, compare, could_be_best, mode_of
from sweeps.stats.analysis.effects import GridAnalysis
from sweeps.stats.analysis.optimum import tuned_levels
from sweeps.stats.constraints import Limit
from sweeps.stats.entries import (
    SOURCES,
    Analysis,
    Comparison,
    CorrectedMean,
    Estimate,
    Estimates,
    Measurand,
    WorstSlice,
)
from sweeps.stats.inference.components import components, shares
from sweeps.stats.inference.correction import Correction
from sweeps.stats.inference.quantities import Quantity
from sweeps.stats.inference.winners_curse import Expectation
from sweeps.stats.panel import NoCommonItemsError, Panel, measurands_named
from sweeps.stats.scores.cells import Cells

_MOST_FOR_REMEDY = 24


def analyze_panel(panel: Panel, *, must_pair: bool = True) -> Analysis:
    """The estimates, comparisons, effects and choice of a panel.

    Candidates with no items in common are an InputError if `must_pair`, and otherwise a warning.
    """
    warnings = [*panel.warnings, *caveats.long_tails(panel), *caveats.uncorrected_warnings(panel)]

    def on_unpaired(error: NoCommonItemsError) -> None:
        if must_pair:
            raise error
        warnings.append(str(error))

    unmarked = {}
    for of in panel.measurands:
        unmarked[of] = [_estimate(panel, of, name, on_unpaired) for name in panel.candidates(of)]
    comparisons = _comparisons(panel, unmarked, mode_of(panel), on_unpaired)
    all_pairs = [pair for of in unmarked for pair in comparisons[of]]
    against_base = _against_base(panel, unmarked, all_pairs, on_unpaired)
    estimates = {of: _with_best_marked(panel, unmarked[of], comparisons[of]) for of in unmarked}
    choice, winner = choose(panel, estimates, against_base)
    grids = [GridAnalysis(panel, of, estimates[of]) for of in estimates if not of.slice]
    tuned = []
    if choice and choice.of.metric.name not in panel.design.undirected:
        tuned = list(tuned_levels(panel, choice.of, estimates[choice.of]))

    all_estimates = [estimate for by_name in estimates.values() for estimate in by_name.values()]
    whole = [estimate for estimate in all_estimates if not estimate.of.slice]
    pairs = [pair for pair in all_pairs if not pair.of.slice]
    warnings += caveats.lost_run_warnings(panel, whole, pairs)
    warnings += caveats.confound_warnings(panel, pairs)
    warnings += caveats.correction_warnings(pairs)
    warnings += caveats.missing_warnings(whole, pairs)
    return Analysis(
        estimates=all_estimates,
        comparisons=all_pairs,
        effects=[effect for grid in grids for effect in grid.effects],
        warnings=list(dict.fromkeys(warnings)),
        notes=[*panel.notes, *caveats.method_notes(panel, whole), *caveats.notes_on(whole, _not_held(panel, whole))],
        interactions=[interaction for grid in grids for interaction in grid.interactions],
        mattered=[setting for grid in grids for setting in grid.mattered],
        choice=choice,
        winner=winner,
        tuned=tuned,
        worst=list(_worst_slices(panel, estimates)),
        undirected=sorted(panel.design.undirected),
        against_base=against_base,
        narrowed_by=_narrowed_by(panel, list(estimates[choice.of].values())) if choice else None,
    )


def _with_best_marked(
    panel: Panel, estimates: Sequence[Estimate], comparisons: Sequence[Comparison]
) -> dict[str, Estimate]:
    by_name = {estimate.candidate: estimate for estimate in estimates}
    for name in could_be_best(panel, estimates, comparisons):
        by_name[name] = replace(by_name[name], near_best=True)
    return by_name


def _against_base(
    panel: Panel, estimates: dict[Measurand, list[Estimate]], asked: Sequence[Comparison], on_unpaired: OnUnpaired
) -> list[Comparison]:
    """What each candidate gains and loses. Where the tables have the same pair, theirs is the verdict that counts."""
    if mode_of(panel) == panel.design.baselines:
        return [pair for pair in asked if not pair.of.slice]
    whole = {of: of_measurand for of, of_measurand in estimates.items() if not of.slice}
    in_tables = {(pair.of, pair.a, pair.b): pair for both in asked for pair in (both, both.reversed)}
    by_measurand = _comparisons(panel, whole, panel.design.baselines, on_unpaired)
    return [in_tables.get((of, pair.a, pair.b), pair) for of, pairs in by_measurand.items() for pair in pairs]


def _comparisons(
    panel: Panel, estimates: dict[Measurand, list[Estimate]], mode: Mode, on_unpaired: OnUnpaired
) -> defaultdict[Measurand, list[Comparison]]:
    """Each measurand's comparisons. A metric's steps are one family, and so are the levels of a factor."""
    families: defaultdict[Measurand, list[Estimate]] = defaultdict(list)
    for of, of_measurand in estimates.items():
        families[replace(of, step=None, slice=of.slice and (of.slice[0], ""))] += of_measurand
    margins = _margins(panel)
    comparisons = defaultdict(list)
    for family in filter(None, families.values()):
        for pair in compare(panel, family, mode, margins.get(family[0].of), on_unpaired):
            comparisons[pair.of].append(pair)
    return comparisons


def _not_held(panel: Panel, estimates: Sequence[Estimate]) -> list[str] | None:
    """The candidates whose items could not be held fixed. None if that was not asked."""
    if not panel.question.fixed_items:
        return None
    names = []
    for estimate in estimates:
        value = panel.quantity(estimate.of, estimate.candidate) if estimate.seeds else None
        if value and not value.holds_items:
            names.append(estimate.candidate)
    return list(dict.fromkeys(names))


def _worst_slices(panel: Panel, estimates: Estimates) -> Iterator[WorstSlice]:
    by_factor: defaultdict[tuple[Measurand, str, str], list[Estimate]] = defaultdict(list)
    for of, by_name in estimates.items():
        if of.slice and of.metric.name not in panel.design.undirected:
            factor, _ = of.slice
            for name, estimate in by_name.items():
                if estimate.seeds:
                    by_factor[of.whole, factor, name].append(estimate)
    for (whole, _, name), slices in by_factor.items():
        slices.sort(key=lambda estimate: estimate.gain)
        values = _values_of(panel, slices)
        if len(values) > 1:
            expected = Expectation.of(values, -whole.metric.sign)
            yield WorstSlice(slices[0].of, name, values[0].value, expected.low, expected.high)


def _values_of(panel: Panel, estimates: Sequence[Estimate]) -> list[Quantity]:
    return list(filter(None, (panel.quantity(estimate.of, estimate.candidate) for estimate in estimates)))


def _narrowed_by(panel: Panel, estimates: Sequence[Estimate]) -> Literal["seeds", "items"] | None:
    seeded = [estimate for estimate in estimates if estimate.seeds > 1 and estimate.items > 1]
    values = [value for value in _values_of(panel, seeded[:_MOST_FOR_REMEDY]) if value.is_known]

    def width(seeds: int, items: int) -> float:
        return fmean(value.noise(side).grown(seeds, items).half_width(side) for value in values for side in (-1, 1))

    if not values or panel.question.fixed_items:
        return None
    return "seeds" if width(2, 1) < width(1, 2) else "items"


def _margins(panel: Panel) -> dict[Measurand, float]:
    """The margins that were given, and those that constraints such as `acc>=base-0.02` imply."""
    margins = {}
    for limit in map(Limit.parse, panel.question.constraints):
        if not limit.from_base:
            continue
        for of in measurands_named(panel, limit.metric, "a constraint"):
            allows_a_loss = limit.side == -of.metric.sign and limit.side * limit.amount > 0
            if allows_a_loss:
                margins[of] = abs(limit.amount)
    for limit in map(Limit.parse_margin, panel.question.margins):
        for of in measurands_named(panel, limit.metric, "a margin"):
            limit.check(of.metric)
            margins[of] = limit.amount
    return margins


def _estimate(panel: Panel, of: Measurand, name: str, on_unpaired: OnUnpaired) -> Estimate:
    inputs = panel.inputs(of, name)
    missing = sum(scored.missing for scored in inputs)
    diverged = panel.diverged(of, name)
    absent = panel.absent(of, name)
    is_composite = of not in panel.scored
    try:
        quantity = panel.quantity(of, name)
    except NoCommonItemsError as error:
        on_unpaired(error)
        quantity = None
    if quantity is None:
        mean = None if is_composite else inputs[0].diverged_mean
        return Estimate(of, name, mean, missing=missing, diverged=diverged, absent=absent)

    all_cells = [scored.cells for scored in inputs if scored.cells]
    seed_counts = [len(cells.seeds) for cells in all_cells]
    variances = dict.fromkeys(SOURCES) if is_composite else components(all_cells[0])
    borrows_all = min(seed_counts) == 1 and quantity.borrowed  # its own sources are then only a part of its noise
    if is_composite or borrows_all:
        variance_shares = dict.fromkeys(SOURCES)
    else:
        variance_shares = shares(all_cells[0], variances, items_held=quantity.holds_items)
    is_trained = name not in panel.design.untrained
    unmeasured = [source for cells in all_cells for source in _unmeasured(cells, is_trained)]
    if quantity.borrowed:  # borrowed seed noise holds that of passes too
        unmeasured = [source for source in unmeasured if source in ("cluster", "item")]
    low, high = quantity.interval
    return Estimate(
        of=of,
        candidate=name,
        mean=quantity.value,
        se=quantity.se,
        low=low,
        high=high,
        missing=missing,
        missing_range=quantity.missing_range,
        components=variances,
        shares=variance_shares,
        unmeasured=list(dict.fromkeys(unmeasured)),
        seeds=min(seed_counts),
        diverged=diverged,
        absent=absent,
        items=sum(len(cells.items) for cells in all_cells),
        seed_noise=_source_of_seed_noise(quantity, max(seed_counts)),
        corrected=_corrected(panel, of, name),
    )


def _source_of_seed_noise(quantity: Quantity, seeds: int) -> Literal["own", "grid", "shared"] | None:
    if seeds == 1 and any(variance.grid_df for variance in quantity.borrowed):
        return "grid"
    if quantity.borrowed:
        return "shared"
    return "own" if seeds > 1 else None


def _corrected(panel: Panel, of: Measurand, name: str) -> CorrectedMean | None:
    quantity = panel.corrected.quantity(of, name) if panel.is_labelled(of) else None
    if not quantity:
        return None
    low, high = quantity.interval
    corrections = [panel.corrections[mean.of][mean.candidate] for mean in quantity.up if mean.labelled]
    labels = sum(correction.count for correction in corrections if isinstance(correction, Correction))
    return CorrectedMean(quantity.value, low, high, labels)


def _unmeasured(cells: Cells, is_trained: bool) -> list[str]:
    """The sources of noise that an interval leaves out.

    Several seeds or items each get passes of their own, so pass noise is left out only from a single cell.
    """
    seeds, items = cells.values.shape
    lone_reply = cells.values.size == 1 and cells.passes.generation is None
    left_out = {
        "seed": seeds == 1 and is_trained,
        "cluster": len(cells.cluster_starts) == 1 < items,
        "item": items == 1,
        "generation": lone_reply,
        "judge": lone_reply and cells.passes.judge is None,
    }
    return [source for source, is_left_out in left_out.items() if is_left_out]
