"""What `advise` starts from: scores, and what the work behind them cost."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from sweeps.core import InputError, formats
from sweeps.report.build import panel_of
from sweeps.report.results import Results
from sweeps.report.score_files import read_scores
from sweeps.stats import Panel, Question, panel_of_frame
from sweeps.stats.purchase import Costs
from sweeps.store import Manifest


@dataclass(frozen=True)
class Pilot:
    panel: Panel
    costs: Costs | None = None
    """None for scores that were made elsewhere."""
    objective: str | None = None
    clusters: Mapping[str, int] = field(default_factory=dict)
    """How many each suite could give."""

    @classmethod
    def open(cls, location: str, question: Question) -> Self:
        if formats.suffix_of(location) in formats.SUFFIXES and not Path(location).is_dir():
            return cls(panel_of_frame(read_scores(location), question, source=location))
        results = Results.open(location)
        if results.scores.empty:
            raise InputError(f"{location} has no scores yet.")
        record = results.record
        objective = None if record.objective in record.composites else record.objective
        return cls(panel_of(results, question), measured_costs(results), objective, record.clusters)


def measured_costs(results: Results) -> Costs:
    def each(*kinds: str) -> float:
        """Seconds for one item, or for one unit where there are no items."""
        slots = {slot.key: slot for slot in results.record.slots if slot.kind in kinds and not slot.purpose}
        slots = {key: slot for key, slot in slots.items() if key in results.manifests}
        manifests = [results.manifests[key] for key in slots]
        amount = sum(slot.items or measured.get(slot.suite, 1) for slot in slots.values())
        return busy_seconds(manifests) / amount if amount else 0.0

    measured = results.scores.groupby("suite")["item"].nunique().to_dict()
    return Costs(each("train"), each("generate", "measure"), each("judge"))


def busy_seconds(manifests: Iterable[Manifest]) -> float:
    """Time in which a worker computed several units at once, as vLLM does, counts once."""
    busy_until: defaultdict[str, float] = defaultdict(float)
    total = 0.0
    for one in sorted(manifests, key=lambda manifest: manifest.started_at):
        total += max(one.finished_at - max(one.started_at, busy_until[one.worker]), 0)
        busy_until[one.worker] = max(busy_until[one.worker], one.finished_at)
    return total
