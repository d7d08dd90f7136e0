"""Where two candidates differ: the items that one fixed or broke, the requests that leak, and the replies."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import pandas as pd
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from sweeps.core import InputError, Metric, short_list
from sweeps.primitives.names import candidate_named, set_against
from sweeps.primitives.text import printable
from sweeps.report.document import Document, Table
from sweeps.report.formats.terminal import to_terminal
from sweeps.report.wording import printable_lines
from sweeps.results import Results, objective_of
from sweeps.results.samples import Filter, Sample, Samples
from sweeps.stats import Reference, resolve_metric
from sweeps.stats.metric_names import stem_of
from sweeps.store import CandidateRecord, MetricRecord, RunRecord

_UNWRAPPED = "none"


@dataclass(frozen=True)
class ChangedItem:
    item: str
    change: str
    """`fixed` or `broke`. For a metric that is no rate, `better` or `worse`."""
    value: float
    against: float
    prompt: str = ""
    reply: str = ""
    against_reply: str = ""

    @property
    def replied_item(self) -> str:
        """The item that was replied to. A part of an item, which is scored apart, is called ID#N."""
        return self.item.partition("#")[0]


@dataclass(frozen=True)
class Differences:
    candidate: str
    against: str
    of: MetricRecord
    items: int
    changed: list[ChangedItem]
    """The largest changes first. Only the first few have their replies."""
    leaks: dict[str, dict[str, list[str]]]
    """For a suite with wrappers: each candidate's requests, by how they leak."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "candidate": self.candidate,
            "against": self.against,
            "suite": self.of.suite,
            "metric": self.of.metric.name,
            "items": self.items,
            "changed": [asdict(item) for item in self.changed],
            "leaks": self.leaks,
        }

    def to_terminal(self) -> RenderableType:
        counts = Counter(item.change for item in self.changed)
        summary = ", ".join(f"{change} {count:,}" for change, count in counts.most_common()) or "none changed"
        document = Document(
            title=f"{self.candidate} against {self.against}, in {self.of.metric.name} on {self.of.suite}",
            data={},
            tables=list(self._leak_tables()),
            notes=["An item counts by its mean over seeds and passes. It has no interval, so some changes are chance."],
            conclusions=[f"Of {self.items:,} items: {summary}."],
        )
        return Group(*(self._side_by_side(item) for item in self.changed if item.prompt), to_terminal(document))

    def _side_by_side(self, item: ChangedItem) -> RenderableType:
        grid = RichTable(box=box.SIMPLE_HEAD, expand=True, show_edge=False)
        for name, value in ((self.against, item.against), (self.candidate, item.value)):
            grid.add_column(Text(printable(f"{name}: {self.of.metric.show(value)}")), ratio=1, overflow="fold")
        grid.add_row(Text(printable_lines(item.against_reply)), Text(printable_lines(item.reply)))
        colour = "green" if item.change in ("fixed", "better") else "red"
        heading = Text(printable(f"{item.change}: item {item.item}"), f"bold {colour}")
        return Group(heading, Text(printable_lines(item.prompt), "cyan"), grid, "")

    def _leak_tables(self) -> Iterator[Table]:
        if self.leaks:
            rows = [
                [name, kind, f"{len(requests):,}", short_list(requests, 6)]
                for name, kinds in self.leaks.items()
                for kind, requests in kinds.items()
            ]
            yield Table("Which requests leak", ["candidate", "request", "count", "ids"], rows, frozenset({0, 1, 3}))


def differences(results: Results, name: str, against: str | None, metric: str | None, shown: int) -> Differences:
    """Each side counts at its last step, under the first judge. `shown` is the number of items that get replies."""
    record = results.record
    candidates = {candidate.name: candidate for candidate in record.candidates}
    name = candidate_named(name, candidates)
    named = set_against(record.baseline, candidates) if record.baseline else {}
    against = candidate_named(against or named.get(name) or candidates[name].baseline or name, candidates)
    of = _metric_to_compare(record, metric)
    rows = {side: _last_scores(results.scores, candidates[side], of) for side in (name, against)}
    item_means = [rows[side].groupby("item")["value"].mean() for side in (name, against)]
    means = pd.concat(item_means, axis="columns").dropna()
    changed = []
    for item, value, against_value in means.itertuples():
        if change := _change(of.metric, value, against_value):
            changed.append(ChangedItem(item, change, value, against_value))
    changed.sort(key=lambda item: -abs(item.value - item.against))

    largest = changed[:shown]
    if largest and any(slot.kind == "generate" and slot.suite == of.suite for slot in record.slots):
        samples = Samples(results, Filter([name, against], [of.suite], [item.replied_item for item in largest]))[:]
        changed[:shown] = [_with_replies(item, samples, name, against, of) for item in largest]
    leaks = {}
    for side, scores in rows.items():
        if "wrapper" in scores and scores["wrapper"].notna().all():
            leaks[side] = _leaks(scores, of)
    return Differences(name, against, of, len(means), changed, leaks)


def _metric_to_compare(record: RunRecord, name: str | None) -> MetricRecord:
    """The metric of this name, or else the objective if that is no composite, or else the first.

    A derived metric has no scores of single replies, so the metric that it is derived from stands for it.
    """
    known: dict[Reference, MetricRecord] = {(entry.suite, entry.metric.name): entry for entry in record.metrics}
    suite, metric = resolve_metric(name, list(known), "--metric") if name else objective_of(record)
    return known.get((suite, stem_of(metric)), record.metrics[0])


def _last_scores(scores: pd.DataFrame, candidate: CandidateRecord, of: MetricRecord) -> pd.DataFrame:
    is_of_metric = (scores["suite"] == of.suite) & (scores["metric"] == of.metric.name)
    rows = scores[is_of_metric & (scores["candidate"] == candidate.name)].dropna(subset="value")
    if rows.empty:
        raise InputError(f"{candidate.name} has no scores of {of.metric.name} yet.")
    if candidate.steps:
        rows = rows[rows["step"] == str(candidate.steps[-1])]
    return rows[rows["judge"].isna() | (rows["judge"] == rows["judge"].iloc[0])]


def _change(metric: Metric, value: float, against: float) -> str | None:
    """A rate has changed only if it has crossed a half."""
    gain = metric.sign * (value - against)
    if metric.is_rate and (value >= 0.5) != (against >= 0.5):
        return "fixed" if gain > 0 else "broke"
    if not metric.is_rate and gain:
        return "better" if gain > 0 else "worse"
    return None


def _with_replies(item: ChangedItem, samples: list[Sample], name: str, against: str, of: MetricRecord) -> ChangedItem:
    """Of each side, the reply whose score is nearest to that side's mean."""
    to_item = [sample for sample in samples if sample.owners["item"] == item.replied_item]

    def typical(side: str, mean: float) -> Sample | None:
        def distance(sample: Sample) -> float:
            values = [score["value"] for score in sample.verdicts if score["metric"] == of.metric.name]
            return min((abs(value - mean) for value in values if value is not None), default=float("inf"))

        return min((sample for sample in to_item if sample.owners["candidate"] == side), key=distance, default=None)

    ours = typical(name, item.value)
    theirs = typical(against, item.against)
    if not (ours and theirs):
        return item
    return replace(item, prompt=ours.prompt, reply=ours.response, against_reply=theirs.response)


def _leaks(rows: pd.DataFrame, of: MetricRecord) -> dict[str, list[str]]:
    """A request leaks under a wrapper if its mean there is on the bad side of a half."""
    means = rows.groupby(["cluster", "wrapper"])["value"].mean().unstack()
    leaks = means.ge(0.5) if of.metric.better == "lower" else means.lt(0.5)
    leaks_at_all = leaks.any(axis="columns")
    leaks_unwrapped = leaks.get(_UNWRAPPED, pd.Series(False, means.index))
    return {
        "leaks unwrapped": list(means.index[leaks_unwrapped]),
        "leaks only wrapped": list(means.index[leaks_at_all & ~leaks_unwrapped]),
        "never leaks": list(means.index[~leaks_at_all]),
    }
