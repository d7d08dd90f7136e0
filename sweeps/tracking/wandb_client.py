"""Runs in a project of Weights & Biases."""

import os
import re
import secrets
from collections.abc import Mapping, Sequence
from inspect import signature
from pathlib import Path
from typing import Any

from sweeps.core import InputError
from sweeps.primitives.hashing import short_digest
from sweeps.tracking.client import Row, Summary, TrackedRun, check_arguments

_OWN_ARGUMENTS = ("api_key_file", "excludes", "upload_timeout")
_RESERVED = ("id", "reinit", "resume", "resume_from", "fork_from")
"""The arguments of `wandb.init` that say which run is meant."""
_SETTINGS = {
    "silent": True,
    "console": "off",
    "disable_git": True,
    "disable_code": True,
    "disable_job_creation": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}
"""By default W&B uploads the command line, the terminal's output and the code, which may all hold a secret."""
_UPLOAD_TIMEOUT_S = 100
_MOST_NAME_CHARS = {"group": 128, "job_type": 64, "project": 128}


class WandbClient:
    def __init__(self, arguments: Mapping[str, Any], experiment: str) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        of_init = [name for name in signature(wandb.init).parameters if name not in _RESERVED]
        check_arguments("wandb", arguments, [*of_init, *_OWN_ARGUMENTS])
        if key_file := arguments.get("api_key_file"):
            os.environ["WANDB_API_KEY"] = Path(key_file).expanduser().read_text().strip()
        self._wandb = wandb
        self._excluded = set(arguments.get("excludes") or ())
        self._arguments = {name: value for name, value in arguments.items() if name in of_init and value is not None}
        own_project = _shortened(re.sub(r"[/\\#?%:]", "_", experiment), "project")
        self._arguments.setdefault("project", os.environ.get("WANDB_PROJECT") or own_project)
        timeout = {"finish_timeout": arguments.get("upload_timeout", _UPLOAD_TIMEOUT_S), "finish_timeout_raises": True}
        self._settings = _SETTINGS | timeout | self._arguments.pop("settings", {})
        wandb.Settings(**self._settings)  # it refuses a setting that it does not know

    def connect(self) -> Sequence[object]:
        defaults = self._wandb.setup().settings
        given = self._settings | self._arguments
        mode = given.get("mode", defaults.mode)
        is_online = mode not in ("offline", "dryrun", "disabled")
        # Without a key, `init` would ask for one in the midst of the progress bars.
        if is_online and "base_url" not in given and not self._wandb.login(prompt=False, verify=False):
            raise InputError("it has no API key. Run wandb login, or set WANDB_API_KEY")
        server = given.get("base_url", defaults.base_url)
        return [server, given.get("entity", defaults.entity), given["project"], mode == "disabled"]

    def holds(self, run_id: str) -> bool:
        return True

    def open(self, run: TrackedRun, run_id: str | None, rows_sent: int) -> "_Run":
        if group := self._arguments.get("group") or os.environ.get("WANDB_RUN_GROUP"):
            grouping = {"group": group, "job_type": _shortened(run.group, "job_type")}
        else:
            grouping = {"group": _shortened(run.group, "group"), "job_type": run.kind}
        arguments: dict[str, Any] = {"name": run.name, "allow_val_change": True, **grouping, **self._arguments}
        config = {name: value for name, value in run.settings.items() if name not in self._excluded}
        arguments["config"] = config | self._arguments.get("config", {})
        opened = self._wandb.init(
            id=run_id or secrets.token_hex(8),
            resume="allow" if run_id else None,
            reinit="create_new",
            settings=self._settings,
            **arguments,
        )
        return _Run(self._wandb, opened, rows_sent, self._excluded)


class _Run:
    """W&B's own step only goes up, so it counts the rows, and charts are drawn over our `step`."""

    def __init__(self, wandb: Any, opened: Any, rows_sent: int, excluded: set[str]) -> None:
        self.id: str = opened.id
        self._wandb = wandb
        self._run = opened
        self._excluded = excluded
        self._next_row = max(rows_sent, opened.step)  # an offline run does not know how far it had got
        opened.define_metric("*", step_metric="step")

    def log(self, rows: Sequence[Row]) -> None:
        for row in rows:
            values = {name: value for name, value in row.values.items() if name not in self._excluded}
            self._run.log(values | {"step": row.step}, step=self._next_row, commit=True)
            self._next_row += 1

    def show(self, summary: Summary, step: int) -> None:
        """The table joins the next row."""
        table = self._wandb.Table(columns=summary.columns, data=summary.rows)
        self._run.log({"table": table}, step=self._next_row, commit=False)
        self._run.notes = summary.markdown

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def _shortened(name: str, field: str) -> str:
    most = _MOST_NAME_CHARS[field]
    return name if len(name) <= most else f"{name[: most - 9]}-{short_digest(name)[:8]}"
