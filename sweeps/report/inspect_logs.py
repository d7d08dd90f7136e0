"""Puts the samples of Inspect suites together as `.eval` logs, which Inspect's viewer opens."""

import io
import json
import math
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sweeps.core import digest
from sweeps.importers.inspect_logs import as_number, named_values
from sweeps.results import Results
from sweeps.store import DamagedError, Slot
from sweeps.store.layout import INSPECT_LOGS, REPLIES, VERDICT_LOG, VERDICTS

Json = dict[str, Any]


def save_inspect_logs(results: Results) -> None:
    """Write a log for each generation and judge pass of the current config, and remove those of earlier ones."""
    folder = results.run.folder
    written = set()
    for place, samples in _passes(results):
        name = "_".join(filter(None, [place.suite, _model(place), f"generation{place.generation}", place.judge]))
        if place.judge_pass:
            name += f"_pass{place.judge_pass}"
        path = f"{INSPECT_LOGS}/{re.sub(r'[^A-Za-z0-9_.=+-]', '-', name)[:200]}_{digest(name)[:6]}.eval"
        folder.write(path, _log(place, samples))
        written.add(path)
    for path in set(folder.files_below(INSPECT_LOGS)) - written:
        if path.endswith(".eval"):
            folder.delete(path)


def _passes(results: Results) -> Iterator[tuple[Slot, list[Json]]]:
    blocks = defaultdict(list)
    for slot in results.record.slots:
        if slot.suite and slot.kind in ("generate", "judge") and slot.key in results.manifests:
            blocks[replace(slot, key="", block=None, items=None)].append(slot)
    has_logs: dict[str | None, bool] = {}
    for place, slots in blocks.items():
        if place.kind == "judge" and has_logs.get(place.suite, True):
            graded = _stored(results, slots, VERDICTS, VERDICT_LOG)
            generated = blocks.get(replace(place, kind="generate", judge=None, judge_pass=None), [])
            if place.suite not in has_logs:  # its replies may all have been cut off, and so have no verdicts
                details = _stored(results, generated[:1], REPLIES, "details").values()
                has_logs[place.suite] = any(text.startswith('{"header"') for text in details)
            if has_logs[place.suite]:
                logs = _stored(results, generated, REPLIES, "details") | graded  # a failed sample has no verdict
                yield place, [json.loads(logs[item]) for item in sorted(logs)]


def _stored(results: Results, slots: Sequence[Slot], file: str, column: str) -> dict[str, str]:
    """The cells of one column that are not empty, by item."""
    cells: dict[str, str] = {}
    for slot in slots:
        try:
            content = results.done[slot.key].read(results.run.folder, results.manifests[slot.key], file)
        except DamagedError:
            continue
        rows = pq.ParquetFile(pa.BufferReader(content)).read(["item", column]).to_pylist()
        cells |= {row["item"]: row[column] for row in rows if row.get(column)}
    return cells


def _model(place: Slot) -> str:
    repeats = {"seed": place.seed, "step": place.step}
    return "-".join([place.candidate, *(f"{name}{value}" for name, value in repeats.items() if value is not None)])


def _log(place: Slot, logged: list[Json]) -> bytes:
    header = logged[0]["header"]
    samples = [entry["sample"] for entry in logged]
    name = digest([repr(place), [sample.get("uuid") for sample in samples]])[:22]
    header["eval"] |= {"model": f"steady/{_model(place)}", "eval_id": name, "run_id": name, "task_id": name}
    header["eval"]["dataset"] |= {"samples": len(samples), "sample_ids": [sample["id"] for sample in samples]}
    header["stats"]["model_usage"] = {}  # it would be that of one block
    header["results"] = {
        "total_samples": len(samples),
        "completed_samples": sum("error" not in sample for sample in samples),
        "scores": list(_means(samples)),
    }
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for sample in samples:
            archive.writestr(f"samples/{sample['id']}_epoch_1.json", json.dumps(sample))
        archive.writestr("summaries.json", json.dumps([entry["summary"] for entry in logged]))
        archive.writestr("header.json", json.dumps(header))
    return content.getvalue()


def _means(samples: list[Json]) -> Iterator[Json]:
    values = defaultdict(list)
    for sample in samples:
        for name, value in named_values(sample.get("scores") or {}):
            number = as_number(value)
            if number is not None and not math.isnan(number):
                values[name].append(number)
    for name, numbers in values.items():
        scorer, _, key = name.partition("/")
        yield {"name": key or scorer, "scorer": scorer, "metrics": {"mean": {"name": "mean", "value": fmean(numbers)}}}
