"""What `nvidia-smi` says of one GPU: its driver, and how much of the time it is busy."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean

from scripts.bench.harness import Figures
from sweeps.primitives.runtime import every

_SAMPLE_EVERY_S = 0.5
"""Each reading is a mean over the last sixth of a second to one second, depending on the card."""
_ANSWER_WITHIN_S = 10
_PARTS = 10


def query(gpu: str | None, field: str) -> str | None:
    """One of `nvidia-smi`'s fields for the GPU with this UUID. None without a GPU, or without an answer."""
    if gpu is None:
        return None
    command = ["nvidia-smi", f"--id={gpu}", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_ANSWER_WITHIN_S)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()


@contextmanager
def sampling_use(gpu: str | None) -> Iterator[list[float]]:
    """A list that fills, during the block, with the share of each moment in which the GPU ran a kernel."""
    samples: list[float] = []

    def sample() -> None:
        percent = query(gpu, "utilization.gpu")
        if percent and percent.isdigit():  # a MIG slice gives [N/A]
            samples.append(int(percent) / 100)

    with every(_SAMPLE_EVERY_S, sample, "gpu-use"):
        yield samples


def busy_figures(samples: Sequence[float]) -> Figures:
    """The busy share in all, and in each tenth of the time, which shows when the GPU waited. Null with no samples."""
    by_tenth = None
    if len(samples) >= _PARTS:
        bounds = [len(samples) * part // _PARTS for part in range(_PARTS + 1)]
        by_tenth = [fmean(samples[bounds[part] : bounds[part + 1]]) for part in range(_PARTS)]
    return {"busy_share": fmean(samples) if samples else None, "busy_by_tenth": by_tenth, "samples": len(samples)}
