"""What `advise` starts from: scores, and what the work behind them cost."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from sweeps.core import InputError
from sweeps.data.files import formats
from sweeps.importers.score_tables import read_scores
from sweeps.results import Results, measured_costs, panel_of
from sweeps.stats import Costs, Panel, Question, panel_of_frame


@dataclass(frozen=True)
class Pilot:
    panel: Panel
    costs: Costs | None = None
    """The measured costs. None for scores that were made elsewhere."""
    objective: str | None = None
    clusters: Mapping[str, int] = field(default_factory=dict)
    """The number of clusters that each suite could give."""

    @classmethod
    def open(cls, location: str, question: Question) -> Self:
        if formats.is_table(location) and not Path(location).is_dir():
            return cls(panel_of_frame(read_scores(location), question, source=location))
        results = Results.open(location)
        if results.scores.empty:
            raise InputError(f"{location} has no scores yet.")
        record = results.record
        objective = None if record.objective in record.composites else record.objective
        return cls(panel_of(results, question), measured_costs(results), objective, record.clusters)
