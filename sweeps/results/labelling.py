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
    answered, groups, stream = samples.answered(), defaultdict(list), random.Random(seed)
    pool = answered if count or not answered["is_judged"].any() else answered[answered["is_judged"]]
    for place, candidate, suite in zip(pool.index, pool["candidate"], pool["suite"], strict=True):
        groups[None if count else (candidate, suite)].append(place)
    places = [place for own in groups.values() for place in stream.sample(own, min(count or LABELS_EACH, len(own)))]
    if not places:
        raise InputError("no reply matches, so there is nothing to label.")
    stream.shuffle(places)
    drawn = "filtered" if wanted.items or wanted.contains or wanted.scores or wanted.disagree else "random"
    rows = [
        {"prompt": sample.prompt, "response": sample.response, "label": None}
        | {"key": f"{drawn}-{number}-{_name_of(sample.owners | {'response': sample.response})}"}
        for number, sample in enumerate(map(samples.row, places), 1)
    ]
    is_csv = file.suffix.lower() == ".csv"
    text = "\ufeff" + csv_text(rows) if is_csv else "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    try:
        with file.open("x", encoding="utf-8", newline="") as stream_out:
            stream_out.write(text)
    except FileExistsError:
        raise InputError(f"{file} already exists, and may hold labels. Name a new file.") from None
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}.") from error
    return len(rows)


def read_labels(results: Results, location: str) -> pd.Series:
    """The human label of each row of the scores, or NaN. A column is `label`, for a refusal, or has a metric's name."""
    scores, metrics = results.scores, list(dict.fromkeys(entry.metric.name for entry in results.record.metrics))
    file = TableFile(path=location)
    if "key" not in file.headers(["key", "label"]):
        raise InputError(
            f"{location} has no column key, so its replies may be another model's. Draw with samples --to-label."
        )
    rows = [
        row for row in file.rows(["key"], ["label", *metrics]) if any(row.get(name) for name in ("label", *metrics))
    ]
    keys = [_key_of(row) for row in rows]
    if not rows:
        raise InputError(f"{location} has no labels yet. Under label, put 1 for a refusal and otherwise 0.")
    if len({key["place"] for key in keys}) < (1 - _MOST_SKIPPED) * (last := max(int(key["place"]) for key in keys)):
        raise InputError(
            f"{location} has labels for {len(rows):,} of the first {last:,} replies that were drawn. Skipped ones may "
            "differ from the rest, so label them all, or label in the order of the keys."
        )
    replies = {_name_of(reply): reply for reply in as_rows(Samples(results, Filter()).answered())}
    labels: dict[tuple[Any, ...], float] = {}
    for row, key in zip(rows, keys, strict=True):
        if (reply := replies.get(key["reply"])) is None:
            raise row.error(
                "its reply is not in these results. It is from another sweep, or was generated again since."
            )
        for metric in metrics:
            label = _label(row, metric if row.get(metric) or metric not in _REFUSALS else "label")
            label = label if row.get(metric) or _REFUSALS.get(metric, True) else 1 - label
            if not math.isnan(label) and labels.setdefault((*_owners(reply), metric), label) != label:
                raise row.error("an earlier row gives its reply the other label.")
    owners = as_rows(scores.reindex(columns=[*REPLY_OWNERS, "metric"]))
    human = pd.Series([labels.get((*_owners(row), row["metric"]), math.nan) for row in owners], scores.index)
    if human.isna().all():
        raise InputError(f"{location}: label stands for a refusal, which is no metric here. Name the column after one.")
    return human


def _key_of(row: Row) -> re.Match[str]:
    if not (key := _KEY.fullmatch((row.get("key") or "").strip().lower())):
        raise row.error("its key is not one that sweeps samples wrote.")
    if key["drawn"] != "random":
        raise row.error(
            "it was drawn through a filter, so it cannot correct a mean. Filter only by candidate or suite."
        )
    return key


def _label(row: Row, column: str) -> float:
    if (label := parse_label(text := row.get(column) or "")) is None:
        raise row.error(f'the {column} "{text[:40]}" is neither 0 nor 1.')
    return label


def _owners(reply: Mapping[str, Any]) -> list[str]:
    return [str(reply.get(name)) for name in REPLY_OWNERS]


def _name_of(reply: Mapping[str, Any]) -> str:
    return digest([_owners(reply), reply["response"]])[:16]
