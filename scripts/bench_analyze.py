"""The time and memory of `analyze`, beside the least that anyone does with such a table: a pandas groupby mean.

.venv/bin/python -m scripts.bench_analyze
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd

import sweeps
from scripts.simulated import Simulated

_PEER = """
import sys, pandas
path = sys.argv[1]
if path.endswith(".jsonl"):
    frame = pandas.read_json(path, lines=True)
elif path.endswith(".parquet"):
    frame = pandas.read_parquet(path)
else:
    frame = pandas.read_csv(path)
frame.groupby(["candidate", "metric", "seed", "item"])["value"].mean()
"""


def scores(candidates: int, seeds: int, items: int) -> pd.DataFrame:
    """Two metrics, two generations and two judge passes. Names and ids are text, and every value is different."""
    rng = np.random.default_rng(0)
    design = Simulated("even", seeds, items // 4, 0.3, graded=True, per_cluster=4)
    rates = {f"lr={n + 1}e-5": 0.3 for n in range(candidates)}
    frame = design.frame({metric: design.draw(rng, rates) for metric in ("asr", "capability")})
    texts = {name: frame[name].astype("str") for name in ("candidate", "metric", "suite", "item", "cluster")}
    return frame.assign(**texts, value=0.99 * frame["value"] + 0.01 * rng.random(len(frame)))


def run(*command: str) -> tuple[float, float]:
    """The seconds and peak gigabytes of a process."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - started, usage.ru_maxrss / 2**20


def save(items: str, folder: str) -> None:
    frame = scores(10, 5, int(items))
    frame.to_parquet(f"{folder}/scores.parquet")
    frame.to_csv(f"{folder}/scores.csv", index=False)
    if len(frame) <= 1_000_000:
        frame.to_csv(f"{folder}/scores.csv.gz", index=False)
        frame.to_json(f"{folder}/scores.jsonl", orient="records", lines=True)


def main() -> None:
    small = scores(3, 3, 40)
    calls = (
        lambda: sweeps.analyze(small),
        lambda: small.groupby(["candidate", "metric", "seed", "item"])["value"].mean(),
    )
    ours, peer = (1000 * median(timeit.repeat(call, number=1, repeat=51)) for call in calls)
    figures = {"ms": round(ours, 1), "peer_ms": round(peer, 1), "ratio": round(ours / peer, 1)}
    print(json.dumps({"rows": len(small), **figures}))
    for items in (2500, 7500, 25_000):
        with tempfile.TemporaryDirectory() as folder:
            # In a process of its own, because a child's peak memory starts from its parent's.
            run("-c", "import sys, scripts.bench_analyze as b; b.save(*sys.argv[1:])", str(items), folder)
            for path in sorted(Path(folder).iterdir()):
                seconds, memory = run("-m", "sweeps", "analyze", str(path), "--format", "json")
                peer_seconds, peer_memory = run("-c", _PEER, str(path))
                figures = {"s": seconds, "gb": memory, "peer_s": peer_seconds, "peer_gb": peer_memory}
                figures["ratio"] = seconds / peer_seconds
                rounded = {name: round(figure, 2) for name, figure in figures.items()}
                print(json.dumps({"rows": 400 * items, "file": path.name.partition(".")[2], **rounded}), flush=True)


if __name__ == "__main__":
    main()
