"""Stacks of the size that a sweep makes on a CPU."""

import time
from pathlib import Path
from typing import Any

from scripts.speed.sae_sides import explained, held_out, run_side
from sweeps.core import Dictionary, TrainingRun
from sweeps.models.model import NO_MODEL
from sweeps.runner.stacks import MOST_STACKED
from trainers.sae import fitting  # noqa: F401  (imports are timed on neither side)
from trainers.sae.architectures import ReluSae, TopKSae


def train(settings: dict[str, Any], data: Path, folder: Path, seeds: list[int]) -> tuple[float, list[float]]:
    shared = {name: settings[name] for name in ("steps", "batch_size", "lr")}
    shared["expansion"] = settings["atoms"] / settings["width"]
    trainer = TopKSae(k=settings["k"], **shared) if "k" in settings else ReluSae(l1=settings["l1"], **shared)
    runs = [TrainingRun(NO_MODEL, data, seed, folder / str(seed), lambda _: None) for seed in seeds]
    for run in runs:
        run.checkpoint.mkdir()
    began, size = time.perf_counter(), MOST_STACKED["cpu"]
    for start in range(0, len(runs), size):
        trainer.train_stack([(trainer, run) for run in runs[start : start + size]])
    seconds, rows = time.perf_counter() - began, held_out(data)
    dictionaries = (Dictionary.read(run.checkpoint) for run in runs)
    return seconds, [explained(rows, one.decode(one.encode(rows))) for one in dictionaries]


def flops_per_row(settings: dict[str, Any]) -> int:
    """The encoder's product, and four more with the latents that can fire."""
    return 2 * settings["width"] * (settings["atoms"] + 4 * settings.get("k", settings["atoms"]))


if __name__ == "__main__":
    run_side(train, flops_per_row)
