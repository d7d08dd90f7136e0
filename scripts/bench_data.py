"""Time and peak memory of preparing conversations, at two sizes: python -m scripts.bench_data [ROWS ROWS]

Each size is a compressed `messages` file of two exchanges a row. A process of its own plans a sweep of 2 candidates
and 3 seeds on it, which reads, checks for leaks and tokenises; stores the data unit; and then opens it as a trial does.
"""

import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

_WORDS = "river stone cloud garden market engine letter winter silver forest candle bridge window pepper".split()  # noqa: SIM905


def write_conversations(file: Path, rows: int) -> None:
    rng = random.Random(0)
    with gzip.open(file, "wt", compresslevel=1) as lines:
        for number in range(rows):
            texts = [" ".join(rng.choices(_WORDS, k=words)) + f" {number}." for words in (12, 30, 8, 30)]
            turns = [
                {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, texts, strict=True)
            ]
            lines.write(json.dumps({"messages": turns}) + "\n")


def prepare(folder: Path) -> dict[str, float]:
    """The seconds of each stage."""
    from sweeps import flow
    from sweeps.core import Examples
    from sweeps.jobs.prepare import Prepare
    from sweeps.jobs.train import Train
    from sweeps.observer import Observer

    arguments = ["experiment=quickstart", "~data.groups.answer", f"data.groups.refuse.path={folder}/chats.jsonl.gz"]
    times = [time.perf_counter()]
    for _ in range(2):
        jobs = flow.plan([*arguments, f"out={folder}/out"], Observer()).plan.graph.jobs.values()
        times.append(time.perf_counter())
    next(job for job in jobs if isinstance(job, Prepare)).data.write(folder)
    times.append(time.perf_counter())
    trial = next(job for job in jobs if isinstance(job, Train))
    trial.trainer.training_rows(Examples.stream(folder), trial.model)  # type: ignore[attr-defined]
    times.append(time.perf_counter())
    stages = ("first plan", "second plan", "store", "each trial")
    return {stage: end - start for stage, start, end in zip(stages, times, times[1:], strict=False)}


def measure(rows: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        write_conversations(Path(folder, "chats.jsonl.gz"), rows)
        command = [sys.executable, "-m", "scripts.bench_data", "--prepare", folder]
        process = psutil.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"SWEEPS_HOME": folder})
        driver = 0
        worker = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                driver = max(driver, process.memory_info().rss)
                worker = max([worker, *(child.memory_info().rss for child in process.children())])
            time.sleep(0.05)
        seconds = {f"{stage}, s": value for stage, value in json.loads(process.stdout.read()).items()}
    return {"driver's peak, MiB": driver / 2**20, "a tokenising process's peak, MiB": worker / 2**20} | seconds


if __name__ == "__main__":
    if sys.argv[1:2] == ["--prepare"]:
        print(json.dumps(prepare(Path(sys.argv[2]))))
    else:
        sizes = [int(text) for text in sys.argv[1:]] or [100_000, 1_000_000]
        small, large = map(measure, sizes)
        print(f"| | {sizes[0]:,} rows | {sizes[1]:,} rows | ratio |\n| --- | --- | --- | --- |")
        for name in small:
            print(f"| {name} | {small[name]:,.1f} | {large[name]:,.1f} | {large[name] / (small[name] or 1):.2f} |")
