"""Running one side of a pair in processes of its own, and watching its time and memory."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from scripts.speed.workloads import ROOT

Figures = dict[str, Any]
OURS, PEERS, VLLM = sys.executable, str(ROOT / ".venv-peers/bin/python"), str(ROOT / ".venv-vllm/bin/python")
TUNED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "4000000000", "MALLOC_TRIM_THRESHOLD_": "16000000000"}
"""It spares glibc from mapping every large tensor anew."""
_QUIET = {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


def run(python: str, module: str, *arguments: object, **environment: str) -> Figures:
    """Its `seconds` and `peak_gib`, and the JSON that it printed last, which may hold a truer `seconds`."""
    environment = os.environ | _QUIET | {"PYTHONPATH": str(ROOT)} | environment
    with (
        tempfile.TemporaryDirectory() as logs,
        Path(logs, "out").open("w+") as out,
        Path(logs, "err").open("w+") as err,
    ):
        began, peak = time.perf_counter(), 0
        process = psutil.Popen([python, "-m", module, *map(str, arguments)], env=environment, stdout=out, stderr=err)
        while process.poll() is None:
            peak = max(peak, _memory_bytes(process))
            with contextlib.suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                process.wait(2)
        figures = {"seconds": time.perf_counter() - began, "peak_gib": peak / 2**30}
        if process.returncode:
            sys.exit(f"{module} failed:\n{Path(err.name).read_text()[-3000:]}")
        printed = [line for line in Path(out.name).read_text().splitlines() if line.startswith('{"')]
    return figures | (json.loads(printed[-1]) if printed else {})


def _memory_bytes(process: psutil.Process) -> int:
    """Of all its processes, with shared pages counted once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for one in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += one.memory_full_info().pss
    return total
