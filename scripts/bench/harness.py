"""Runs one side of a row in a new process, and watches its time and memory.

Each side so starts with an empty device and with libraries that no other has patched, and may have a venv of its own.
"""

import contextlib
import json
import math
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

Figures = dict[str, Any]

ROOT = Path(__file__).parents[2]
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TQDM_DISABLE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}
_TUNED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "4000000000", "MALLOC_TRIM_THRESHOLD_": "16000000000"}
"""It spares glibc from mapping every large tensor anew."""
_POLL_S = 2
_SHOWN_CHARS = 3000


class SideError(Exception):
    """A side's process failed. The message ends with its last output."""


@dataclass(frozen=True)
class Python:
    """An interpreter, and the environment variables that its processes get."""

    executable: str
    variables: Mapping[str, str] = field(default_factory=dict)
    limit_s: float = math.inf
    """A process that takes longer is killed, with its children."""

    def with_variables(self, **variables: str) -> "Python":
        return replace(self, variables={**self.variables, **variables})

    def call(self, function: str, *arguments: Any, **options: Any) -> Figures:
        """The figures that `module.function` of this package returns."""
        return self._call(function, arguments, options)[0]

    def measure(self, function: str, *arguments: Any) -> Figures:
        """As `call`, with the process's `seconds` and `peak_gib` unless the function gives truer ones."""
        returned, usage = self._call(function, arguments, {})
        return usage | returned

    def run(self, module: str, *arguments: object) -> Figures:
        """Run a module as a command, and return its `seconds` and `peak_gib`."""
        python_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        variables = {**os.environ, **_OFFLINE, "PYTHONPATH": python_path, **self.variables}
        command = [self.executable, "-m", module, *map(str, arguments)]
        with tempfile.TemporaryFile("w+") as output:
            began = time.perf_counter()
            process = psutil.Popen(command, env=variables, stdout=output, stderr=subprocess.STDOUT)
            peak_bytes = _peak_bytes(process, began + self.limit_s)
            seconds = time.perf_counter() - began
            if process.returncode:
                output.seek(0)
                ending = f"was killed after {self.limit_s:.0f} s" if seconds > self.limit_s else "failed"
                raise SideError(f"{module} {ending}:\n{_last_lines(output.read())}")
        return {"seconds": seconds, "peak_gib": peak_bytes / 2**30}

    def _call(self, function: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Figures, Figures]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "arguments").write_bytes(pickle.dumps((arguments, options)))
            usage = self.run(__name__, function, folder)
            return json.loads(Path(folder, "figures").read_bytes()), usage


OURS = Python(sys.executable)
PEERS = Python(str(ROOT / ".venv-peers/bin/python"), _TUNED_MALLOC)
VLLM = Python(str(ROOT / ".venv-vllm/bin/python"))


def _last_lines(output: str) -> str:
    """Whole lines, since a path or a secret that is cut in two would not be known for one."""
    if len(output) > _SHOWN_CHARS:
        output = output[-_SHOWN_CHARS:].partition("\n")[2]
    return output.strip()


def _peak_bytes(process: psutil.Popen, deadline: float) -> int:
    """Wait for a process, and return the most memory that it and its children held, with shared pages counted once."""
    peak = 0
    while process.poll() is None:
        total = 0
        with contextlib.suppress(psutil.Error):
            is_overdue = time.perf_counter() > deadline
            for member in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    if is_overdue:
                        member.kill()
                    total += member.memory_full_info().pss
        peak = max(peak, total)
        with contextlib.suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
            process.wait(_POLL_S)
    return peak


def _answer_call(function: str, folder: Path) -> None:
    """The other end of `Python.call`."""
    module, name = function.split(".")
    arguments, options = pickle.loads((folder / "arguments").read_bytes())
    figures = getattr(import_module(f"scripts.bench.{module}"), name)(*arguments, **options)
    (folder / "figures").write_text(json.dumps(figures or {}))


if __name__ == "__main__":
    _answer_call(sys.argv[1], Path(sys.argv[2]))
