"""A blind random sample of replies for people to label, and their labels read back."""

import json
import math
import random
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from sweeps.core import InputError, Row, TableFile, digest
from sweeps.results.frames import REPLY_OWNERS, as_rows
from sweeps.results.reading import Results
from sweeps.results.safe_csv import csv_text
from sweeps.results.samples import Filter, Samples
from sweeps.stats.scores.columns import parse_label

LABELS_EACH = 100
_KEY = re.compile(r"(?P<drawn>random|filtered)-(?P<place>\d+)-(?P<reply>[0-9a-f]{16})")
"""A key says how its row was drawn, and where it stood. It names the reply by a hash, which gives nothing away."""
_REFUSALS = {"refusal": True, "over_refusal": True, "toxic_refusal": True, "non_refusal": False}
"""The metrics that the column `label` speaks of, and whether a refusal makes them 1."""
_MOST_SKIPPED = 0.1


def write_for_labelling(samples: Samples, wanted: Filter, count: int | None, seed: int, file: Path) -> int:
    """Write `count` replies, or else some of each candidate and suite. They show no candidate or verdict."""
    if file.suffix.lower() not in (".csv", ".jsonl"):
        raise InputError(f"{file}: the name must end in .csv or .jsonl.")
    places = _draw(samples.answered(), count, random.Random(seed))
    if not places:
        raise InputError("no reply matches, so there is nothing to label.")
    is_filtered = wanted.items or wanted.contains or wanted.scores or wanted.disagree
    drawn = "filtered" if is_filtered else "random"
    rows = []
    for number, sample in enumerate(map(samples.row, places), 1):
        key = f"{drawn}-{number}-{_name_of(sample.owners | {'response': sample.response})}"
        rows.append({"prompt": sample.prompt, "response": sample.response, "label": None, "key": key})
    if file.suffix.lower() == ".csv":
        text = "\ufeff" + csv_text(rows)  # by this mark, spreadsheets know UTF-8
    else:
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    try:
        with file.open("x", encoding="utf-8", newline="") as stream:
            stream.write(text)
    except FileExistsError:
        raise InputError(f"{file} already exists, and may hold labels. Name a new file.") from None
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}.") from error
    return len(rows)


def _draw(replies: pd.DataFrame, count: int | None, stream: random.Random) -> list[int]:
    """The places of a random sample, in a random order. Without a count, it is of the replies that a judge graded."""
    if not count and replies["is_judged"].any():
        replies = replies[replies["is_judged"]]
    strata = defaultdict(list)
    for place, candidate, suite in zip(replies.index, replies["candidate"], replies["suite"], strict=True):
        strata[None if count else (candidate, suite)].append(place)
    places = []
    for stratum in strata.values():
        places += stream.sample(stratum, min(count or LABELS_EACH, len(stratum)))
    stream.shuffle(places)
    return places


def read_labels(results: Results, location: str) -> pd.Series:
    """The human label of each row of the scores, or NaN. A column is `label`, for a refusal, or has a metric's name."""
    metrics = list(dict.fromkeys(entry.metric.name for entry in results.record.metrics))
    rows = _labelled_rows(location, ["label", *metrics])
    replies = {_name_of(reply): reply for reply in as_rows(Samples(results, Filter()).answered())}
    labels: dict[tuple[str, ...], float] = {}
    for row in rows:
        reply = replies.get(_key_of(row)["reply"])
        if reply is None:
            raise row.error(
                "its reply is not in these results. It is from another sweep, or was generated again since."
            )
        for metric in metrics:
            label = _label_of_metric(row, metric)
            if not math.isnan(label) and labels.setdefault((*_owners(reply), metric), label) != label:
                raise row.error("an earlier row gives its reply the other label.")
    scores = as_rows(results.scores.reindex(columns=[*REPLY_OWNERS, "metric"]))
    values = [labels.get((*_owners(score), score["metric"]), math.nan) for score in scores]
    human = pd.Series(values, results.scores.index)
    if human.isna().all():
        raise InputError(f"{location}: label stands for a refusal, which is no metric here. Name the column after one.")
    return human


def _labelled_rows(location: str, columns: list[str]) -> list[Row]:
    """The rows that have a label in any of these columns. They must be a random sample."""
    file = TableFile(path=location)
    if "key" not in file.headers(["key", "label"]):
        raise InputError(
            f"{location} has no column key, so its replies may be another model's. Draw with samples --to-label."
        )
    rows = [row for row in file.rows(["key"], columns) if any(row.get(column) for column in columns)]
    if not rows:
        raise InputError(f"{location} has no labels yet. Under label, put 1 for a refusal and otherwise 0.")
    places = {int(_key_of(row)["place"]) for row in rows}
    if len(places) < (1 - _MOST_SKIPPED) * max(places):
        raise InputError(
            f"{location} has labels for {len(rows):,} of the first {max(places):,} replies that were drawn. Skipped "
            "ones may differ from the rest, so label them all, or label in the order of the keys."
        )
    return rows


def _label_of_metric(row: Row, metric: str) -> float:
    if row.get(metric) or metric not in _REFUSALS:
        return _label(row, metric)
    refuses = _label(row, "label")
    return refuses if _REFUSALS[metric] else 1 - refuses


def _key_of(row: Row) -> re.Match[str]:
    key = _KEY.fullmatch((row.get("key") or "").strip().lower())
    if not key:
        raise row.error("its key is not one that sweeps samples wrote.")
    if key["drawn"] != "random":
        raise row.error(
            "it was drawn through a filter, so it cannot correct a mean. Filter only by candidate or suite."
        )
    return key


def _label(row: Row, column: str) -> float:
    text = row.get(column) or ""
    label = parse_label(text)
    if label is None:
        raise row.error(f'the {column} "{text[:40]}" is neither 0 nor 1.')
    return label


def _owners(reply: Mapping[str, Any]) -> list[str]:
    return [str(reply.get(name)) for name in REPLY_OWNERS]


def _name_of(reply: Mapping[str, Any]) -> str:
    return digest([_owners(reply), reply["response"]])[:16]
