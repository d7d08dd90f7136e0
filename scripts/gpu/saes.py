"""One TopK SAE's training step on rows that are already on the device: ours, sparsify's and SAELens's."""

import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from scripts.gpu.workloads import DEVICE, peak_bytes, precision, wait

_LR, _BATCHES = 1e-3, 8


def ours(width: int, atoms: int, k: int, batch_size: int, steps: int) -> dict[str, Any]:
    from pathlib import Path
    from tempfile import TemporaryDirectory

    from sweeps.core import TrainingRun, write_activations
    from sweeps.core.weights import self_check_notes
    from sweeps.models.model import NO_MODEL
    from trainers.sae.architectures import TopKSae
    from trainers.sae.fitting import Member, StackTraining

    settings = {"expansion": atoms / width, "steps": 10**6, "lr": _LR, "precision": precision()}
    with TemporaryDirectory() as folder, torch.inference_mode():
        rows = _rows(width, batch_size)[0].cpu().numpy()
        write_activations(Path(folder), [rows], len(rows))
        run = TrainingRun(NO_MODEL, Path(folder), 0, Path(folder), lambda _: None)
        training = StackTraining([Member(TopKSae(k=k, batch_size=batch_size, **settings), run)])
        timed = _timed(lambda rows: training.step(training.rows.normalized(rows[None])), width, batch_size, steps)
    return timed | {"stepped_aside": self_check_notes()}


def sparsify(width: int, atoms: int, k: int, batch_size: int, steps: int) -> dict[str, Any]:
    """Its trainer needs a language model, so this takes that trainer's step, with fused Adam."""
    os.environ["SPARSIFY_DISABLE_TRITON"] = "1" if DEVICE == "cpu" else "0"
    from sparsify import SaeConfig, SparseCoder

    torch.set_float32_matmul_precision("high")
    sae = SparseCoder(width, SaeConfig(num_latents=atoms, k=k), DEVICE, torch.float32)
    optimizer = torch.optim.Adam(sae.parameters(), _LR, fused=True)

    def step(rows: Tensor) -> None:
        sae.set_decoder_norm_to_unit_norm()
        sae(rows).fvu.backward()
        sae.remove_gradient_parallel_to_decoder_directions()
        optimizer.step()
        optimizer.zero_grad()

    return _timed(step, width, batch_size, steps)


def sae_lens(width: int, atoms: int, k: int, batch_size: int, steps: int, *, sparse: bool) -> dict[str, Any]:
    from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    batches, marks = _rows(width, batch_size), []

    def provide() -> Iterator[Tensor]:
        for step in range(2 * steps + 1):
            if step in (steps, 2 * steps):
                wait()
                marks.append(time.perf_counter())
            yield batches[step % _BATCHES]

    config = TopKTrainingSAEConfig(d_in=width, d_sae=atoms, k=k, use_sparse_activations=sparse, device=DEVICE)
    options = {"device": DEVICE, "autocast": precision() == "bfloat16", "lr": _LR, "lr_end": _LR}
    trainer_config = SAETrainerConfig((2 * steps + 1) * batch_size, batch_size, **options)
    SAETrainer(trainer_config, TopKTrainingSAE(config), provide()).fit()
    return {"rows_per_s": steps * batch_size / (marks[1] - marks[0]), "peak_gib": peak_bytes() / 2**30}


def _rows(width: int, batch_size: int) -> Tensor:
    torch.manual_seed(0)
    return torch.randn(_BATCHES, batch_size, width, device=DEVICE) / width**0.5


def _timed(step: Callable[[Tensor], None], width: int, batch_size: int, steps: int) -> dict[str, Any]:
    """The speed of `steps` steps, after as many to warm up."""
    batches, began = _rows(width, batch_size), 0.0
    for number in range(2 * steps):
        if number == steps:
            wait()
            began = time.perf_counter()
        step(batches[number % _BATCHES])
    wait()
    return {"rows_per_s": steps * batch_size / (time.perf_counter() - began), "peak_gib": peak_bytes() / 2**30}
