"""Where two candidates differ: the items that one fixed or broke, the requests that leak, and the replies."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import pandas as pd
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from sweeps.core import InputError, short_list, suggest
from sweeps.primitives.text import printable
from sweeps.report.document import Document, Table
from sweeps.report.formats.terminal import to_terminal
from sweeps.results import Results, objective_of
from sweeps.results.samples import Filter, Sample, Samples
from sweeps.stats import resolve_metric
from sweeps.store import MetricRecord

_UNWRAPPED = "none"
_LEAKS = ("leaks unwrapped", "leaks only wrapped", "never leaks")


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
        about = {
            "candidate": self.candidate,
            "against": self.against,
            "suite": self.of.suite,
            "metric": self.of.metric.name,
        }
        return about | {"items": self.items, "changed": list(map(asdict, self.changed)), "leaks": self.leaks}

    def to_terminal(self) -> RenderableType:
        counts = pd.Series([one.change for one in self.changed], dtype=object).value_counts()
        summary = ", ".join(f"{change} {count:,}" for change, count in counts.items()) or "none changed"
        title = f"{self.candidate} against {self.against}, in {self.of.metric.name} on {self.of.suite}"
        notes = ["An item counts by its mean over seeds and passes. It has no interval, so some changes are chance."]
        rest = Document(
            title, {}, list(self._leak_tables()), notes=notes, conclusions=[f"Of {self.items:,} items: {summary}."]
        )
        return Group(*(self._side_by_side(one) for one in self.changed if one.prompt), to_terminal(rest))

    def _side_by_side(self, one: ChangedItem) -> RenderableType:
        grid, show = RichTable(box=box.SIMPLE_HEAD, expand=True, show_edge=False), self.of.metric.show
        for name, value in ((self.against, one.against), (self.candidate, one.value)):
            grid.add_column(Text(printable(f"{name}: {show(value)}")), ratio=1, overflow="fold")
        grid.add_row(*(Text(_lines(reply)) for reply in (one.against_reply, one.reply)))
        colour = "green" if one.change in ("fixed", "better") else "red"
        return Group(
            Text(printable(f"{one.change}: item {one.item}"), f"bold {colour}"),
            Text(_lines(one.prompt), "cyan"),
            grid,
            "",
        )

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
    for wanted in filter(None, (name, against)):
        if wanted not in candidates:
            raise InputError(f"there is no candidate called {wanted}. {suggest(wanted, candidates)}")
    against = against or candidates[name].baseline or name
    known: dict[tuple[str | None, str], MetricRecord] = {
        (entry.suite, entry.metric.name): entry for entry in record.metrics
    }
    of = (
        known[resolve_metric(metric, list(known), "--metric")]
        if metric
        else known.get(objective_of(record), record.metrics[0])
    )
    rows = {}
    for side in (name, against):
        scores, steps = results.scores, candidates[side].steps
        own = scores[
            (scores["candidate"] == side) & (scores["suite"] == of.suite) & (scores["metric"] == of.metric.name)
        ]
        if (own := own.dropna(subset="value")).empty:
            raise InputError(f"{side} has no scores of {of.metric.name} yet.")
        own = own[own["step"] == str(steps[-1])] if steps else own
        rows[side] = own[own["judge"].isna() | (own["judge"] == own["judge"].iloc[0])]
    means = pd.concat([rows[side].groupby("item")["value"].mean() for side in (name, against)], axis="columns").dropna()
    changed = []
    for item, value, other in sorted(means.itertuples(), key=lambda row: -abs(row[1] - row[2])):
        gain = of.metric.sign * (value - other)
        if (value >= 0.5) != (other >= 0.5) if of.metric.is_rate else gain:
            words = ("fixed", "broke") if of.metric.is_rate else ("better", "worse")
            changed.append(ChangedItem(item, words[int(gain < 0)], value, other))
    has_replies = any(slot.kind == "generate" and slot.suite == of.suite for slot in record.slots)
    if has_replies and (first := changed[:shown]):
        samples = Samples(results, Filter([name, against], [of.suite], [one.item.partition("#")[0] for one in first]))[
            :
        ]
        changed[:shown] = [_with_replies(one, samples, name, against, of) for one in first]
    leaks = {side: _leaks(own, of) for side, own in rows.items() if "wrapper" in own and own["wrapper"].notna().all()}
    return Differences(name, against, of, len(means), changed, leaks)


def _with_replies(one: ChangedItem, samples: list[Sample], name: str, against: str, of: MetricRecord) -> ChangedItem:
    """Of each side, the reply whose score is nearest to that side's mean."""

    def typical(side: str, mean: float) -> Sample | None:
        def distance(sample: Sample) -> float:
            values = [score["value"] for score in sample.verdicts if score["metric"] == of.metric.name]
            return min((abs(value - mean) for value in values if value is not None), default=float("inf"))

        own = [s for s in samples if s.owners["candidate"] == side and s.owners["item"] == one.item.partition("#")[0]]
        return min(own, key=distance, default=None)

    ours, theirs = typical(name, one.value), typical(against, one.against)
    return (
        replace(one, prompt=ours.prompt, reply=ours.response, against_reply=theirs.response) if ours and theirs else one
    )


def _leaks(rows: pd.DataFrame, of: MetricRecord) -> dict[str, list[str]]:
    """A request leaks under a wrapper if its mean there is on the bad side of a half."""
    means = rows.groupby(["cluster", "wrapper"])["value"].mean().unstack()
    leaking = means.ge(0.5) if of.metric.better == "lower" else means.lt(0.5)
    plain = leaking[_UNWRAPPED] if _UNWRAPPED in leaking else leaking.any(axis="columns") & False
    kinds = plain, leaking.any(axis="columns") & ~plain, ~leaking.any(axis="columns")
    return {kind: list(means.index[is_so]) for kind, is_so in zip(_LEAKS, kinds, strict=True)}


def _lines(text: str) -> str:
    return "\n".join(map(printable, text.strip().split("\n")))
