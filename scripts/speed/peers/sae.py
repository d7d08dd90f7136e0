"""SAELens's trainer, fed from memory."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sae_lens import StandardTrainingSAE, StandardTrainingSAEConfig, TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer

from scripts.speed.sae_sides import explained, held_out, run_side


def train(settings: dict[str, Any], data: Path, folder: Path, seeds: list[int]) -> tuple[float, list[float]]:
    rows, seconds, scores = torch.from_numpy(np.load(data / "trained_on.npy")), 0.0, []

    def batches() -> Iterator[torch.Tensor]:
        while True:
            yield rows[torch.randint(len(rows), (settings["batch_size"],))]

    shape = {"d_in": settings["width"], "d_sae": settings["atoms"], "decoder_init_norm": 1.0}
    config = SAETrainerConfig(
        settings["steps"] * settings["batch_size"],
        settings["batch_size"],
        lr=settings["lr"],
        lr_end=settings["lr"] / 10,
        lr_decay_steps=settings["steps"] // 5,
    )
    for seed in seeds:
        torch.manual_seed(seed)
        began = time.perf_counter()
        if "k" in settings:
            sae = TopKTrainingSAE(TopKTrainingSAEConfig(k=settings["k"], use_sparse_activations=True, **shape))
        else:
            sae = StandardTrainingSAE(StandardTrainingSAEConfig(l1_coefficient=settings["l1"], **shape))
        SAETrainer(config, sae, batches()).fit()
        seconds += time.perf_counter() - began
        with torch.no_grad():
            scores.append(explained(held_out(data), sae(held_out(data))))
    return seconds, scores


if __name__ == "__main__":
    run_side(train)
