"""Runs as folders of TensorBoard's event files."""

import re
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorboardX.proto import event_pb2, plugin_hparams_pb2, summary_pb2
from tensorboardX.record_writer import RecordWriter
from tensorboardX.summary import text

from sweeps.tracking.client import Row, Summary, TrackedRun

_FILE_VERSION = "brain.Event:2"
"""In a file of an earlier version, a score at an earlier step would make TensorBoard drop the steps after it."""
_MOST_NAME_CHARS = 60


class TensorBoardClient:
    """A run's id is its folder, `EXPERIMENT/CANDIDATE/RUN`, so that TensorBoard can colour by candidate."""

    def __init__(self, folder: str, experiment: str) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._experiment = experiment

    def connect(self) -> Sequence[object]:
        return [str(self._folder)]

    def holds(self, run_id: str) -> bool:
        path = (self._folder / run_id).resolve()
        return path.is_relative_to(self._folder.resolve()) and path.is_dir()

    def open(self, run: TrackedRun, run_id: str | None, rows_sent: int) -> "_EventFile":
        if run_id:
            return _EventFile(self._folder, run_id)
        own_name = run.name.removeprefix(run.group).strip(" ,") or run.kind
        names = [self._experiment, run.group, own_name]
        file = _EventFile(self._folder, "/".join(map(_as_folder, names)) + f"-{secrets.token_hex(4)}")
        file.write(_hyperparameters(run), step=0)
        return file


class _EventFile:
    """Written directly, since a `SummaryWriter` starts a thread for each run and rewrites the names of metrics."""

    def __init__(self, root: Path, run_id: str) -> None:
        self.id = run_id
        folder = root / run_id
        folder.mkdir(parents=True, exist_ok=True)
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)  # TensorBoard reads files in the order of their names
        self._writer = RecordWriter(str(folder / f"events.out.tfevents.{seconds}.{nanoseconds:09}"))
        self._writer.write(event_pb2.Event(wall_time=time.time(), file_version=_FILE_VERSION).SerializeToString())

    def write(self, summary: Any, step: int) -> None:
        self._writer.write(event_pb2.Event(wall_time=time.time(), step=step, summary=summary).SerializeToString())

    def log(self, rows: Sequence[Row]) -> None:
        for row in rows:
            values = [{"tag": name, "simple_value": value} for name, value in row.values.items()]
            self.write(summary_pb2.Summary(value=values), row.step)
        self._writer.flush()

    def show(self, summary: Summary, step: int) -> None:
        self.write(text("table", summary.markdown), step)

    def close(self, *, failed: bool) -> None:
        self._writer.close()


def _hyperparameters(run: TrackedRun) -> Any:
    """The run's entry on the HParams page, which averages the runs of a group."""
    session = plugin_hparams_pb2.SessionStartInfo(group_name=f"{run.settings['sweep.experiment']}/{run.group}")
    for name, value in run.settings.items():
        if isinstance(value, bool):
            session.hparams[name].bool_value = value
        elif isinstance(value, str):
            session.hparams[name].string_value = value
        else:
            session.hparams[name].number_value = value
    content = plugin_hparams_pb2.HParamsPluginData(session_start_info=session).SerializeToString()
    metadata = {"plugin_data": {"plugin_name": "hparams", "content": content}}
    return summary_pb2.Summary(value=[{"tag": "_hparams_/session_start_info", "metadata": metadata}])


def _as_folder(name: str) -> str:
    return re.sub(r"[^\w=,.+-]+", "_", name).strip(".")[:_MOST_NAME_CHARS] or "_"
