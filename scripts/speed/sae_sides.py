"""What the two sides of an SAE pair share: one process for each core, and one way to score a dictionary."""

import multiprocessing
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scripts.speed.workloads import CORES, SAES, answer

Train = Callable[[dict[str, Any], Path, Path, list[int]], tuple[float, list[float]]]
"""From the settings, the data's folder, a free folder and seeds to seconds of training and explained variances."""


def explained(rows: torch.Tensor, rebuilt: torch.Tensor) -> float:
    return float(1 - (rebuilt - rows).square().sum() / (rows - rows.mean(0)).square().sum())


def held_out(data: Path) -> torch.Tensor:
    return torch.from_numpy(np.load(data / "scored.npy"))


def run_side(train: Train, flops_per_row: Callable[[dict[str, Any]], int] = lambda _: 0) -> None:
    folder, data, settings = Path(sys.argv[1]), Path(sys.argv[2]), SAES[sys.argv[3]]
    shares = [(settings, data, folder, list(range(core, settings["count"], CORES))) for core in range(CORES)]
    with multiprocessing.get_context("spawn").Pool(CORES, torch.set_num_threads, [1]) as pool:
        seconds, scores = zip(*pool.starmap(train, shares, 1), strict=True)
    amount = settings["count"] * settings["steps"] * settings["batch_size"]
    score = float(np.mean(np.concatenate(scores)))
    answer(seconds=max(seconds), amount=amount, explained_variance=score, flops=amount * flops_per_row(settings))
