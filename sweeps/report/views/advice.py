"""A power analysis, as a document."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from sweeps.core import InputError, counted
from sweeps.data.files import formats
from sweeps.importers.score_tables import read_scores
from sweeps.report.document import Document, Table
from sweeps.report.wording import duration, size_of_difference
from sweeps.results import Results, measured_costs, panel_of
from sweeps.stats import ASSUMED_COSTS, MAX_SEEDS, POWER, Costs, Measurand, Panel, Question, Size, panel_of_frame
from sweeps.stats.metric_names import stem_of
from sweeps.stats.power.advice import Advice

_CASES = {"low": "low", "measured": "as measured", "high": "high"}


@dataclass(frozen=True)
class Pilot:
    panel: Panel
    costs: Costs | None = None
    """The measured costs. None for scores that were made elsewhere."""
    objective: str | None = None
    clusters: Mapping[str, int] = field(default_factory=dict)
    """The number of clusters that each suite could give."""

    def unit(self, of: Measurand) -> str:
        """What is counted: items, or groups of them where several belong together."""
        all_cells = [scored.cells for scored in self.panel.scored[of].values() if scored.cells]
        is_grouped = any(len(cells.cluster_starts) < len(cells.items) for cells in all_cells)
        return "item group" if is_grouped else "item"

    @classmethod
    def open(cls, location: str, question: Question) -> Self:
        if formats.is_table(location) and not Path(location).is_dir():
            return cls(panel_of_frame(read_scores(location), question, source=location))
        results = Results.open(location)
        if results.scores.empty:
            raise InputError(f"{location} has no scores yet.")
        record = results.record
        objective = None if record.objective in record.composites else record.objective and stem_of(record.objective)
        return cls(panel_of(results, question), measured_costs(results), objective, record.clusters)


def advice_document(title: str, advice: Advice, pilot: Pilot) -> Document:
    metric = advice.of.metric
    pair = ["two models", "a fine-tune and the base", "two fine-tunes"][advice.trained]
    wanted = size_of_difference(metric, advice.resolve) + (" points" if metric.is_rate else "")
    facts = {
        "goal": f"an {POWER:.0%} chance to show {wanted} of {advice.of} between {pair}, at p < {advice.alpha:.3g}",
        "now": f"{_describe(advice.now, advice.trained, pilot.unit(advice.of))}: a chance of {advice.power_now:.0%}",
        "costs": ", ".join(f"{duration(seconds)} a {name}" for name, seconds in asdict(advice.costs).items()),
    }
    overrides = {case.name: _overrides(advice, case.size, pilot) for case in advice.scenarios if case.size}
    notes = _notes(advice, pilot)
    data: dict[str, Any] = asdict(advice) | advice.of.to_dict() | {"power": POWER, "notes": notes}
    del data["of"]
    for scenario in data["scenarios"]:
        scenario["overrides"] = overrides.get(scenario["name"])
    if "measured" in overrides:
        notes = [*notes, "As overrides:", "  " + " ".join(overrides["measured"])]
    return Document(title, data, [_designs_table(advice, pilot)], facts, notes=notes)


def _designs_table(advice: Advice, pilot: Pilot) -> Table:
    cases = advice.scenarios
    columns = []
    repeats = ["clusters", "generations", "judge_passes"]
    caption = ""
    if advice.trained:
        sds = [f"{_CASES[case.name]}: sd {size_of_difference(advice.of.metric, case.seed_sd)}" for case in cases]
        columns.append(("seed noise", sds))
        repeats.insert(0, "seeds")
        caption = "A few seeds say little about seed noise: its range here is an 80% interval."
    for name in repeats:
        counts = [f"{getattr(case.size, name):,}" if case.size else "n/a" for case in cases]
        columns.append((f"{pilot.unit(advice.of)}s" if name == "clusters" else name.replace("_", " "), counts))
    columns.append(("worker time", ["n/a" if case.cost_s is None else duration(case.cost_s) for case in cases]))
    return Table.of("The cheapest design", columns, {"seed noise"}, caption)


def _notes(advice: Advice, pilot: Pilot) -> list[str]:
    notes = []
    if left := advice.beyond_passes:
        causes = {"seeds": "training again gives another model", "items": "candidates differ more on some items"}
        why = " and ".join(f"{share:.0%} because {causes[name]}" for name, share in left.items() if share >= 0.005)
        notes.append(f"More generations or judge passes alone cannot detect this. Of the noise that stays, {why}.")
    measured = next(case for case in advice.scenarios if case.name == "measured")
    more_units = f"more {pilot.unit(advice.of)}"
    if measured.size is None:
        notes.append(f"Nor can {MAX_SEEDS:,} seeds on the items that there are. Ask about a larger difference.")
    elif measured.new_clusters:
        notes.append(f"The suite is too small: it needs {counted(measured.new_clusters, more_units)}.")
    elif advice.of.suite not in pilot.clusters and measured.size.clusters > advice.now.clusters:
        more = measured.size.clusters - advice.now.clusters
        notes.append(f"This needs {counted(more, more_units)} than these scores have.")
    if unseen := [{"generation": "generations", "judge": "judge passes"}[name] for name in advice.unseparated]:
        notes.append(f"The pilot did not repeat {' or '.join(unseen)}, so it cannot say whether more would help.")
    if advice.costs == ASSUMED_COSTS:
        notes.append("These costs are a guess. Give yours with --seed-cost, --reply-cost and --verdict-cost.")
    return notes


def _overrides(advice: Advice, size: Size, pilot: Pilot) -> list[str]:
    overrides = [f"repeats.seeds={size.seeds}"] if advice.trained else []
    overrides += [f"repeats.generations={size.generations}", f"repeats.judge_passes={size.judge_passes}"]
    if advice.of.suite in pilot.clusters:
        overrides.append(f"suites.{advice.of.suite}.limit={size.clusters}")
    return overrides


def _describe(size: Size, trained: int, unit: str) -> str:
    counts = {"seed": size.seeds} if trained else {}
    counts |= {unit: size.clusters, "generation": size.generations, "judge pass": size.judge_passes}
    return " × ".join(counted(count, noun) for noun, count in counts.items())
