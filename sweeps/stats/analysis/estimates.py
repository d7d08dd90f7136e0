"""From a panel of scores to a whole analysis."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Literal

from sweeps.core import short_list
from sweeps.stats.analysis import caveats
from sweeps.stats.analysis.choice import choose
from sweeps.stats.analysis.comparisons import OnUnpaired, compare, could_be_best, mode_of
from sweeps.stats.analysis.effects import GridAnalysis
from sweeps.stats.analysis.optimum import tuned_levels
from sweeps.stats.constraints import Limit
from sweeps.stats.entries import Analysis, Comparison, CorrectedMean, Estimate, Estimates, Measurand, Worst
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
    warnings = [*panel.warnings, *caveats.long_tails(panel), *_uncorrected(panel)]

    def on_unpaired(error: NoCommonItemsError) -> None:
        if must_pair:
            raise error
        warnings.append(str(error))

    found = {of: [_estimate(panel, of, name, on_unpaired) for name in panel.candidates(of)] for of in panel.measurands}
    comparisons = _comparisons(panel, found, on_unpaired)
    estimates: dict[Measurand, dict[str, Estimate]] = {}
    for of, own in found.items():
        best = could_be_best(panel, own, comparisons[of])
        estimates[of] = {one.candidate: replace(one, near_best=one.candidate in best) for one in own}
    choice, winner = choose(panel, estimates, [pair for pairs in comparisons.values() for pair in pairs])
    is_directed = choice is not None and choice.of.metric.name not in panel.design.undirected
    grids = [GridAnalysis(panel, of, own) for of, own in estimates.items() if not of.slice]

    whole = [estimate for of, own in estimates.items() if not of.slice for estimate in own.values()]
    pairs = [pair for of in estimates if not of.slice for pair in comparisons[of]]
    warnings += caveats.lost_run_warnings(panel, whole, pairs)
    warnings += caveats.confound_warnings(panel, pairs)
    warnings += caveats.correction_warnings(pairs)
    warnings += caveats.missing_warnings(whole, pairs)
    return Analysis(
        estimates=[estimate for own in estimates.values() for estimate in own.values()],
        comparisons=[pair for of in estimates for pair in comparisons[of]],
        effects=[effect for grid in grids for effect in grid.effects],
        warnings=list(dict.fromkeys(warnings)),
        notes=[*panel.notes, *caveats.method_notes(panel, whole), *caveats.notes_on(whole, _not_held(panel, whole))],
        interactions=[interaction for grid in grids for interaction in grid.interactions],
        mattered=[setting for grid in grids for setting in grid.mattered],
        choice=choice,
        winner=winner,
        tuned=list(tuned_levels(panel, choice.of, estimates[choice.of])) if choice and is_directed else [],
        worst=list(_worst_slices(panel, estimates)),
        undirected=sorted(panel.design.undirected),
        narrowed_by=_narrowed_by(panel, list(estimates[choice.of].values())) if choice else None,
    )


def _comparisons(
    panel: Panel, estimates: dict[Measurand, list[Estimate]], on_unpaired: OnUnpaired
) -> defaultdict[Measurand, list[Comparison]]:
    """Each measurand's comparisons. A metric's steps are one family, and so are the levels of a factor."""
    families: defaultdict[Measurand, list[Estimate]] = defaultdict(list)
    for of, own in estimates.items():
        families[replace(of, step=None, slice=of.slice and (of.slice[0], ""))] += own
    mode = mode_of(panel)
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
    values = ((one.candidate, panel.quantity(one.of, one.candidate)) for one in estimates if one.seeds)
    return list(dict.fromkeys(name for name, value in values if value and not value.holds_items))


def _worst_slices(panel: Panel, estimates: Estimates) -> Iterator[Worst]:
    by_factor: defaultdict[tuple[Measurand, str], list[Estimate]] = defaultdict(list)
    for of, own in estimates.items():
        if of.slice and of.metric.name not in panel.design.undirected:
            for estimate in filter(lambda one: one.seeds, own.values()):
                by_factor[replace(of, slice=(of.slice[0], "")), estimate.candidate].append(estimate)
    for (factor, name), levels in by_factor.items():
        sign = factor.metric.sign
        levels.sort(key=lambda estimate: sign * (estimate.mean or 0))
        values = [value for estimate in levels if (value := panel.quantity(estimate.of, name))]
        if len(values) > 1:
            expected = Expectation.of(values, -sign)
            yield Worst(levels[0].of, name, values[0].value, expected.low, expected.high)


def _narrowed_by(panel: Panel, estimates: Sequence[Estimate]) -> Literal["seeds", "items"] | None:
    seeded = [one for one in estimates if one.seeds > 1 and one.items > 1][:_MOST_FOR_REMEDY]
    values = [value for one in seeded if (value := panel.quantity(one.of, one.candidate)) and value.is_known]

    def width(seeds: int, items: int) -> float:
        return fmean(value.noise(side).grown(seeds, items).half_width(side) for value in values for side in (-1, 1))

    if not values or panel.question.fixed_items:
        return None
    return "seeds" if width(2, 1) < width(1, 2) else "items"


def _margins(panel: Panel) -> dict[Measurand, float]:
    """The margins that were given, and those that constraints such as `acc>=base-0.02` imply."""
    margins = {}
    for limit in map(Limit.parse, panel.question.constraints):
        for of in measurands_named(panel, limit.metric, "a constraint") if limit.from_base else ():
            if limit.side == -of.metric.sign and limit.side * limit.amount > 0:
                margins[of] = abs(limit.amount)
    for limit in map(Limit.parse_margin, panel.question.margins):
        for of in measurands_named(panel, limit.metric, "a margin"):
            limit.check(of.metric)
            margins[of] = limit.amount
    return margins


def _uncorrected(panel: Panel) -> Iterator[str]:
    for of, by_name in panel.corrections.items():
        for reason in dict.fromkeys(found for found in by_name.values() if isinstance(found, str)):
            names = short_list(name for name, found in by_name.items() if found == reason)
            yield f"The labels cannot correct {of} for {names}: {reason}."


def _estimate(panel: Panel, of: Measurand, name: str, on_unpaired: OnUnpaired) -> Estimate:
    inputs = panel.inputs(of, name)
    missing = sum(scored.missing for scored in inputs)
    estimate = Estimate(of, name, missing=missing, diverged=panel.diverged(of, name), absent=panel.absent(of, name))
    try:
        quantity = panel.quantity(of, name)
    except NoCommonItemsError as error:
        on_unpaired(error)
        quantity = None
    if quantity is None:
        return replace(estimate, mean=inputs[0].diverged_mean) if of in panel.scored else estimate
    cells = [scored.cells for scored in inputs if scored.cells]
    seeds = min(len(grid.seeds) for grid in cells)
    borrows_all = seeds == 1 and bool(quantity.loans)
    if of in panel.scored:
        found = components(cells[0])
        estimate = replace(estimate, components=found)
        if not borrows_all:  # its own sources are then only a part
            estimate = replace(estimate, shares=shares(cells[0], found, items_held=quantity.holds_items))
    unmeasured = [source for grid in cells for source in _unmeasured(grid, name not in panel.design.untrained)]
    if quantity.loans:  # borrowed seed noise holds that of passes too
        unmeasured = [source for source in unmeasured if source in ("cluster", "item")]
    low, high = quantity.interval
    return replace(
        estimate,
        mean=quantity.value,
        se=quantity.se,
        low=low,
        high=high,
        missing_range=quantity.missing_range,
        unmeasured=list(dict.fromkeys(unmeasured)),
        seed_noise=_source_of_seed_noise(quantity, max(len(grid.seeds) for grid in cells)),
        corrected=_corrected(panel, of, name),
        seeds=seeds,
        items=sum(len(grid.items) for grid in cells),
    )


def _source_of_seed_noise(quantity: Quantity, seeds: int) -> Literal["own", "grid", "shared"] | None:
    if seeds == 1 and any(loan.grid_df for loan in quantity.loans):
        return "grid"
    if quantity.loans:
        return "shared"
    return "own" if seeds > 1 else None


def _corrected(panel: Panel, of: Measurand, name: str) -> CorrectedMean | None:
    if not (panel.is_labelled(of) and (quantity := panel.corrected.quantity(of, name))):
        return None
    low, high = quantity.interval
    used = (panel.corrections[mean.of][mean.candidate] for mean in quantity.up if mean.labelled)
    return CorrectedMean(quantity.value, low, high, sum(one.count for one in used if isinstance(one, Correction)))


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
