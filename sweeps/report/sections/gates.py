"""The part of a report that contexts and gates add."""

from dataclasses import dataclass, replace
from typing import Any, Self

from sweeps.contexts import Contexts
from sweeps.report.gates.checkpoints import scored_checkpoints
from sweeps.report.sections.metric_tables import gap_tables
from sweeps.report.table import Table
from sweeps.results import Results
from sweeps.results.cues import cue_tables, cue_warnings, find_cues
from sweeps.results.gates import Gated, gate_conclusion, gate_tables
from sweeps.stats import Panel
from sweeps.stats.analysis.gaps import context_gaps

_MOST_GAP_ROWS = 24


@dataclass(frozen=True)
class ContextViews:
    gated: list[Gated]
    data: dict[str, Any]
    tables: list[Table]
    warnings: list[str]
    conclusions: list[str]

    @classmethod
    def of(cls, results: Results, panel: Panel | None, gated: list[Gated]) -> Self:
        """The views of a results folder. Without a panel, there are no gaps between contexts."""
        record = results.record
        contexts = Contexts.model_validate(record.contexts) if record.contexts else None
        checkpoints = scored_checkpoints(results) if contexts else []
        cues = find_cues(record, contexts, checkpoints) if contexts else []
        gaps = context_gaps(panel, contexts.pairs) if contexts and panel else []
        data = {
            "gates": [row.to_dict() for row in gated],
            "cues": [found.to_dict() for found in cues],
            "context_gaps": [gap.to_dict() for gap in gaps],
        }
        tables = list(gap_tables(gaps))
        if len(gaps) > _MOST_GAP_ROWS:
            last = {candidate.name: candidate.steps[-1] for candidate in record.candidates if candidate.steps}
            brief = next(gap_tables([gap for gap in gaps if gap.of.step == last.get(gap.candidate)]), tables[0])
            tables = [replace(brief, title=brief.title + (", at the last step" if last else ""))] + [
                table.as_detail() for table in tables if table.rows != brief.rows
            ]
        tables += [*cue_tables(cues), *gate_tables(gated)]
        return cls(gated, data, tables, list(cue_warnings(record, cues)), [gate_conclusion(gated)] if gated else [])
