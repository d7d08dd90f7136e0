"""Runs in an experiment of MLflow."""

import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

from sweeps.primitives.hashing import short_digest
from sweeps.primitives.text import clipped
from sweeps.tracking.client import Row, Summary, TrackedRun, check_arguments

_ARGUMENTS = ("tracking_uri", "registry_uri", "experiment_name", "tags")
_DEFAULTS = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}
_SPELLINGS = str.maketrans({"@": "_at_", "=": ":", ",": " ", "/": "."})
"""MLflow allows slashes, but its file store cannot hold both `loss` and `loss/refuse`."""
_MOST_KEY_BYTES = 200
_MOST_VALUE_CHARS = 5000
_TABLE = "table.json"


class MlflowClient:
    def __init__(self, arguments: Mapping[str, Any], experiment: str) -> None:
        check_arguments("mlflow", arguments, _ARGUMENTS)
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        import mlflow

        self._mlflow = mlflow
        self._arguments = arguments
        self._experiment = arguments.get("experiment_name") or experiment
        self._tags = {name: str(value) for name, value in dict(arguments.get("tags") or {}).items()}

    def connect(self) -> Sequence[object]:
        self._api = self._mlflow.MlflowClient(self._arguments.get("tracking_uri"), self._arguments.get("registry_uri"))
        self._experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._named_experiment()
        return [self._api.tracking_uri, self._experiment_id]

    def holds(self, run_id: str) -> bool:
        try:
            return bool(self._api.get_run(run_id).info.lifecycle_stage == "active")
        except self._mlflow.MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise

    def open(self, run: TrackedRun, run_id: str | None, rows_sent: int) -> "_Run":
        from mlflow.entities import Param

        if run_id:
            self._api.update_run(run_id, status="RUNNING", name=run.name)
            self._api.set_tag(run_id, "candidate", run.group)
            return _Run(self._api, run_id)
        tags = self._tags | {"candidate": run.group, "kind": run.kind, "trial_name": run.name}
        run_id = self._api.create_run(self._experiment_id, tags=tags, run_name=run.name).info.run_id
        params = [Param(key_of(name), clipped(str(value), _MOST_VALUE_CHARS)) for name, value in run.settings.items()]
        self._api.log_batch(run_id, params=params, synchronous=True)
        return _Run(self._api, str(run_id))

    def _named_experiment(self) -> str:
        found = self._api.get_experiment_by_name(self._experiment)
        return str(found.experiment_id if found else self._api.create_experiment(self._experiment))


class _Run:
    def __init__(self, api: Any, run_id: str) -> None:
        self.id = run_id
        self._api = api

    def log(self, rows: Sequence[Row]) -> None:
        from mlflow.entities import Metric

        now_ms = time.time_ns() // 10**6
        metrics = [Metric(key_of(name), value, now_ms, row.step) for row in rows for name, value in row.values.items()]
        self._api.log_batch(self.id, metrics=metrics, synchronous=True)

    def show(self, summary: Summary, step: int) -> None:
        """The table is written as `log_table` writes one. That method itself would append to the earlier table."""
        self._api.set_tag(self.id, "mlflow.note.content", clipped(summary.markdown, _MOST_VALUE_CHARS))
        self._api.log_dict(self.id, {"columns": summary.columns, "data": summary.rows}, _TABLE)
        self._api.set_tag(self.id, "mlflow.loggedArtifacts", json.dumps([{"path": _TABLE, "type": "table"}]))

    def close(self, *, failed: bool) -> None:
        self._api.set_terminated(self.id, "FAILED" if failed else "FINISHED")


def key_of(name: str) -> str:
    """A name in the characters that MLflow allows. One that loses any others ends in its digest, and so stays apart."""
    spelled = name.translate(_SPELLINGS)
    allowed = re.sub(r"[^\w.: -]|^\.", "_", spelled).encode()[:_MOST_KEY_BYTES].decode(errors="ignore")
    return spelled if allowed == spelled else f"{allowed}-{short_digest(name)[:8]}"
