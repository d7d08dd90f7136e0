"""Replies with their verdicts, for people to read or to label."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from sweeps.core import InputError, suggest
from sweeps.data.examples import LazyRows
from sweeps.primitives.names import candidate_named
from sweeps.results.frames import REPLY_OWNERS, as_rows, reply_tables
from sweeps.results.reading import Results, as_frame
from sweeps.store.layout import SCORE_COLUMNS


@dataclass(frozen=True)
class Sample:
    owners: dict[str, Any]
    """The reply's candidate, suite, item and repeats: those of `REPLY_OWNERS` that it has."""
    prompt: str
    response: str
    was_cut: bool
    verdicts: list[dict[str, Any]]
    """The reply's scores, each with `metric`, `judge`, `judge_pass`, `value` and the item's `part`."""
    judges_disagree: bool
    generations_disagree: bool
    missing: str | None = None
    """Why the reply is missing, if it is."""

    @property
    def heading(self) -> str:
        named = (f"{name} {value}" for name, value in self.owners.items() if name not in ("candidate", "suite"))
        return ", ".join([f"{self.owners['candidate']} on {self.owners['suite']}", *named])

    @property
    def verdict_texts(self) -> list[str]:
        """The scores as text, such as "refusal by llm: 1, 0", with a value for each judge pass."""
        values = defaultdict(list)
        for verdict in self.verdicts:
            name = verdict["metric"] + (f" by {verdict['judge']}" if verdict["judge"] else "")
            values[name].append("missing" if verdict["value"] is None else f"{verdict['value']:.3g}")
        return [f"{name}: {', '.join(texts)}" for name, texts in values.items()]

    @property
    def flags(self) -> list[str]:
        flags = {"judges disagree": self.judges_disagree, "generations disagree": self.generations_disagree}
        flags |= {"cut off": self.was_cut, f"missing: {self.missing}": bool(self.missing)}
        return [name for name, is_so in flags.items() if is_so]


@dataclass(frozen=True)
class Filter:
    candidates: Sequence[str] = ()
    suites: Sequence[str] = ()
    items: Sequence[str] = ()
    contains: str = ""
    """Text to find in the prompt or the response, in any letter case."""
    scores: Mapping[str, float | None] = field(default_factory=dict)
    """Values that some verdict must have, by metric. None is a missing value."""
    disagree: bool = False


class Samples(LazyRows[Sample]):
    """The replies that pass a filter: first where judges disagree, then where generations do.

    An item's replies stay together. Filtering works on whole columns, and a `Sample` is made when it is asked for.
    """

    def __init__(self, results: Results, wanted: Filter) -> None:
        _check(results, wanted)
        names = [candidate.name for candidate in results.record.candidates]
        candidates = [candidate_named(name, names) for name in wanted.candidates]
        tables = list(reply_tables(results, candidates, wanted.suites, ["response", "finish_reason", "missing"]))
        self._replies = pd.DataFrame()
        if tables:
            replies = as_frame(tables)
            self._scores = _scores_of(replies, results.scores)
            replies = _with_disagreements(replies, self._scores)
            replies = _in_order(replies)
            self._replies = replies[self._passes(replies, wanted)]

    def __len__(self) -> int:
        return len(self._replies)

    def row(self, place: int) -> Sample:
        [row] = as_rows(self._replies.iloc[[place]])
        number = self._replies.index[place]
        start, end = self._scores["reply"].searchsorted([number, number + 1])
        return Sample(
            owners={name: row[name] for name in REPLY_OWNERS if row[name] is not None},
            prompt=row["prompt"],
            response=row["response"],
            was_cut=row["finish_reason"] == "length",
            verdicts=as_rows(self._scores.iloc[start:end][["metric", "judge", "judge_pass", "value", "part"]]),
            judges_disagree=bool(row["judges_disagree"]),
            generations_disagree=bool(row["generations_disagree"]),
            missing=row["missing"],
        )

    def answered(self) -> pd.DataFrame:
        """The owners and text of the replies that have any, by their place, and whether each `is_judged`."""
        if self._replies.empty:
            return pd.DataFrame(columns=[*REPLY_OWNERS, "response", "is_judged"])
        judged = self._replies.index.isin(self._scores["reply"][self._scores["judge"].notna()])
        replies = self._replies.assign(is_judged=judged).reset_index(drop=True)
        has_text = replies["response"].str.strip().ne("") & replies["missing"].isna()
        return replies.loc[has_text, [*REPLY_OWNERS, "response", "is_judged"]]

    def _passes(self, rows: pd.DataFrame, wanted: Filter) -> pd.Series:
        passes = pd.Series(True, rows.index)
        if wanted.items:
            passes &= rows["item"].isin(wanted.items)
        if wanted.contains:
            texts = (rows["prompt"] + "\n" + rows["response"]).str.casefold()
            passes &= texts.str.contains(wanted.contains.casefold(), regex=False)
        for metric, value in wanted.scores.items():
            has_value = self._scores["value"].isna() if value is None else self._scores["value"].eq(value)
            passes &= rows.index.isin(self._scores["reply"][has_value & self._scores["metric"].eq(metric)])
        if wanted.disagree:
            passes &= rows["judges_disagree"] | rows["generations_disagree"]
        return passes


def _scores_of(replies: pd.DataFrame, scores: pd.DataFrame) -> pd.DataFrame:
    """The scores of these replies, each with its `reply`'s number and in that order."""
    scores = scores.reindex(columns=list(SCORE_COLUMNS)).astype(dict(replies.dtypes[REPLY_OWNERS]))
    scores["part"] = scores["item"]
    is_part = ~scores["item"].isin(replies["item"].unique())
    scores.loc[is_part, "item"] = scores["item"][is_part].str.replace(r"#\d+$", "", regex=True)  # a part is ID#N
    numbered = replies[REPLY_OWNERS].rename_axis("reply").reset_index()
    return scores.merge(numbered, on=REPLY_OWNERS).sort_values("reply", kind="stable", ignore_index=True)


def _with_disagreements(replies: pd.DataFrame, scores: pd.DataFrame) -> pd.DataFrame:
    """`group` numbers the generations of one checkpoint on one item."""
    group = replies.groupby([name for name in REPLY_OWNERS if name != "generation"], dropna=False, sort=False).ngroup()
    known = scores.dropna(subset="value").astype({"value": float})
    by_reply = known.groupby(["reply", "metric", "part"], sort=False)["value"].agg(["min", "max", "mean"]).reset_index()
    by_reply["group"] = group.to_numpy()[by_reply["reply"]]
    by_group = by_reply.groupby(["group", "metric", "part"], sort=False)["mean"].agg(["min", "max"]).reset_index()
    return replies.assign(
        group=group,
        judges_disagree=replies.index.isin(by_reply["reply"][by_reply["min"] != by_reply["max"]]),
        generations_disagree=group.isin(by_group["group"][by_group["max"] - by_group["min"] > 1e-9]),
    )


def _in_order(replies: pd.DataFrame) -> pd.DataFrame:
    order = replies[["generations_disagree", "group"]].copy()
    order["judges_disagree"] = replies.groupby("group")["judges_disagree"].transform("any")
    order = order.sort_values(["judges_disagree", "generations_disagree", "group"], ascending=[False, False, True])
    return replies.loc[order.index]


def _check(results: Results, wanted: Filter) -> None:
    record = results.record
    known = {
        "suite": (list(record.clusters), wanted.suites),
        "metric": (list(dict.fromkeys(entry.metric.name for entry in record.metrics)), list(wanted.scores)),
    }
    for noun, (names, asked) in known.items():
        for name in asked:
            if name not in names:
                raise InputError(f"there is no {noun} called {name}. {suggest(name, names)}")
