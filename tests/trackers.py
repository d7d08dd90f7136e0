"""Reading back what TensorBoard, MLflow and W&B were sent, from their own files."""

import json
import struct
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import pytest

_BLOCK_BYTES = 32768
_HEADER_BYTES = 7


@dataclass
class Seen:
    """One run of a tracker."""

    group: str = ""
    seed: int | None = None
    points: dict = field(default_factory=lambda: defaultdict(list))
    """Each metric's steps and values. A slash in its name is a dot here, as in MLflow."""
    table: list = field(default_factory=list)
    text: str = ""
    failed: bool = False

    def add(self, name, step, value):
        self.points[name.replace("/", ".")].append((step, pytest.approx(value, abs=1e-6)))


def read_tensorboard(folder):
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

    board = EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload()
    runs = []
    for name, tags in board.Runs().items():
        [content] = board.GetAccumulator(name).PluginTagToContent("hparams").values()
        settings = parse_session_start_info_plugin_data(content).hparams
        run = Seen(name.split("/")[1], int(settings["sweep.seed"].number_value) if "sweep.seed" in settings else None)
        for tag in tags["scalars"]:
            for event in board.Scalars(name, tag):
                run.add(tag, event.step, event.value)
        if "table/text_summary" in tags["tensors"]:
            run.text = board.Tensors(name, "table/text_summary")[-1].tensor_proto.string_val[0].decode()
        runs.append(run)
    return runs


def read_mlflow(folder):
    from mlflow import MlflowClient

    client = MlflowClient(Path(folder).absolute().as_uri())
    runs = []
    for stored in client.search_runs([client.get_experiment_by_name("tiny").experiment_id]):
        seed = stored.data.params.get("sweep.seed")
        run = Seen(stored.data.tags["candidate"], seed and int(seed), failed=stored.info.status != "FINISHED")
        for name in stored.data.metrics:
            for metric in client.get_metric_history(stored.info.run_id, name):
                run.add(name, metric.step, metric.value)
        if text := stored.data.tags.get("mlflow.note.content"):
            run.text = text
            run.table = _rows(Path(stored.info.artifact_uri.removeprefix("file://"), "table.json"))
        runs.append(run)
    return runs


def read_wandb(folder):
    """Offline, a run has a folder for each time that it was opened. W&B keeps only rows whose own step has gone up."""
    runs = defaultdict(Seen)
    last_row = defaultdict(lambda: -1)
    for file in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns):
        run = runs[file.stem]
        for record in _wandb_records(file):
            if record.HasField("run"):
                config = {item.key: json.loads(item.value_json) for item in record.run.config.update}
                run.group = record.run.run_group or run.group
                run.seed = config.get("sweep.seed", run.seed)
                run.text = record.run.notes or run.text
            if record.HasField("exit"):
                run.failed = bool(record.exit.exit_code)
            if record.HasField("history"):
                row = {
                    item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item
                }
                assert row["_step"] > last_row[file.stem]
                last_row[file.stem] = row["_step"]
                for name, value in row.items():
                    if not name.startswith(("_", "step", "table")):
                        run.add(name, row["step"], value)
        for table in file.parent.glob("files/media/table/*.json"):
            run.table = _rows(table)
    return list(runs.values())


def _rows(file):
    table = json.loads(file.read_text())
    return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def _wandb_records(file):
    """The file is a log in LevelDB's format, after a header of its own."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = file.read_bytes()
    place = _HEADER_BYTES
    parts = b""
    while place + _HEADER_BYTES <= len(content):
        left = _BLOCK_BYTES - place % _BLOCK_BYTES
        if left < _HEADER_BYTES:
            place += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, place)
        place += _HEADER_BYTES + length
        parts += content[place - length : place]
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(parts)
            parts = b""
