"""What the Python functions return: data frames, a short repr, and a view for notebooks."""

import html
import io
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd
from rich.console import Console, RenderableType

from sweeps.core import counted
from sweeps.primitives.text import clipped
from sweeps.report.document import Document
from sweeps.report.formats import render
from sweeps.report.views.preview import Preview
from sweeps.report.views.progress import Progress
from sweeps.results import Results, frames, levels_of
from sweeps.results.checkpoints import checkpoint_paths
from sweeps.stats import Analysis

_REPR_CHARS = 400


class Reported:
    """A table with its intervals. A notebook shows it as the report's page."""

    def __init__(self, document: Document) -> None:
        self._document = document

    def to_dict(self) -> dict[str, Any]:
        """What `--format json` prints."""
        return self._document.data

    def to_frame(self, part: str = "estimates") -> pd.DataFrame:
        """A list of the JSON report, such as `comparisons` or `effects`, as a data frame."""
        return pd.DataFrame(self.to_dict()[part])

    @property
    def estimates(self) -> pd.DataFrame:
        return self.to_frame()

    @property
    def comparisons(self) -> pd.DataFrame:
        return self.to_frame("comparisons")

    @property
    def table(self) -> pd.DataFrame:
        """The ablation table, as text. A verdict follows its interval, and a difference is named for its metric."""
        if not self.to_dict()["estimates"]:
            return pd.DataFrame()
        table = self._document.tables[0]
        columns: dict[str, list[str]] = {}
        for place, heading in enumerate(table.header):
            cells = [row[place] for row in table.rows]
            if not heading:
                heading = list(columns)[-1]
                cells = [f"{figure} {verdict}" for figure, verdict in zip(columns[heading], cells, strict=True)]
            elif table.qualifies(place):
                heading = f"{table.header[place - 1]} {heading}"
            columns[heading] = [cell.strip() for cell in cells]
        return pd.DataFrame(columns)

    def __repr__(self) -> str:
        document = self._document
        about = [self._title]
        if document.lacking:
            about.append("incomplete")
        if document.warnings:
            about.append(counted(len(document.warnings), "warning"))
        conclusion = clipped(" ".join(document.conclusions) or "no scores yet", _REPR_CHARS)
        return f"<{', '.join(about)}: {conclusion}>"

    @property
    def _title(self) -> str:
        return self._document.title

    def _repr_html_(self) -> str:
        page = html.escape(render(self._document, "html"))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 40rem; border: 0"></iframe>'


class Loaded(Reported):
    """The current config's results in a folder."""

    def __init__(self, results: Results, document: Document) -> None:
        super().__init__(document)
        self._results = results

    @property
    def folder(self) -> str:
        return self._results.run.folder.absolute

    @property
    def checkpoints(self) -> pd.DataFrame:
        """A row for each stored checkpoint: `candidate`, `seed`, `step` and the `path` to read it from."""
        return pd.DataFrame(checkpoint_paths(self._results), columns=["candidate", "seed", "step", "path"])

    @property
    def scores(self) -> pd.DataFrame:
        """The long table, which `sweeps.analyze` takes."""
        return self._results.scores.copy()

    @property
    def candidates(self) -> pd.DataFrame:
        """A row for each candidate, with a column for each setting that was swept."""
        candidates = self._results.record.candidates
        return pd.DataFrame([{"candidate": entry.name} | levels_of(entry.overrides) for entry in candidates])

    @property
    def replies(self) -> pd.DataFrame:
        """A row for each reply, with its prompt. Replies may be harmful."""
        return frames.replies(self._results)

    @property
    def training(self) -> pd.DataFrame:
        """A row for each logged step of each seed."""
        return frames.training_logs(self._results)

    @property
    def _title(self) -> str:
        return self._results.run.folder.location


@dataclass(frozen=True, repr=False)
class Analyzed(Analysis):
    """An analysis of scores from anywhere. Its fields are lists of records, and `to_frame` gives data frames."""

    _report: Callable[[], Document] = field(kw_only=True, compare=False)

    def to_frame(self, part: str = "estimates") -> pd.DataFrame:
        """A list of `to_dict()`, such as `comparisons` or `effects`, as a data frame."""
        return pd.DataFrame(self.to_dict()[part])

    @property
    def table(self) -> pd.DataFrame:
        """The ablation table, as text."""
        return self._reported.table

    def __repr__(self) -> str:
        return repr(self._reported)

    def _repr_html_(self) -> str:
        return self._reported._repr_html_()

    @cached_property
    def _reported(self) -> Reported:
        return Reported(self._report())


class Planned:
    """What a run would compute, and what that would take."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def to_dict(self) -> dict[str, Any]:
        """What `sweeps plan --format json` prints."""
        return self._progress.to_dict()

    @property
    def estimate(self) -> dict[str, Any]:
        return dict(self._progress.estimate or {})

    @property
    def units(self) -> pd.DataFrame:
        """A row for each kind of unit, with the numbers that are `done` and `todo`."""
        return pd.DataFrame([{"kind": kind} | counts for kind, counts in self.to_dict()["units"].items()])

    def __repr__(self) -> str:
        todo = counted(int(self.units["todo"].sum()), "unit")
        hours = self.estimate["device_hours"]
        time = f", about {hours:,.3g} device-hours" if hours else ""
        return f"<plan of {self._progress.record.experiment}: {todo} to compute{time}>"

    def _repr_html_(self) -> str:
        return _as_html(self._progress.to_terminal())


class Previewed:
    """Training rows and prompts, as the model gets them."""

    def __init__(self, preview: Preview) -> None:
        self._preview = preview

    def to_dict(self) -> dict[str, Any]:
        """What `sweeps preview --format json` prints."""
        return self._preview.to_dict()

    @property
    def examples(self) -> pd.DataFrame:
        return pd.DataFrame(self.to_dict()["examples"])

    @property
    def prompts(self) -> pd.DataFrame:
        return pd.DataFrame(self.to_dict()["prompts"])

    def __repr__(self) -> str:
        rows = counted(len(self._preview.examples), "row")
        prompts = counted(len(self._preview.prompts), "prompt")
        return f"<preview of {self._preview.candidate}: {rows}, {prompts}>"

    def _repr_html_(self) -> str:
        return _as_html(self._preview.to_terminal(has_colour=True))


def _as_html(view: RenderableType) -> str:
    console = Console(file=io.StringIO(), record=True, width=120, force_jupyter=False)
    console.print(view)
    return console.export_html(inline_styles=True, code_format="<pre>{code}</pre>")
