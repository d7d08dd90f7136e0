"""The training loop of a chat fine-tune."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch

from sweeps.core import TrainingRun, UnitError, derive_seed
from sweeps.core.weights import Network, completion_losses
from trainers.encoding import Encoded
from trainers.fine_tune import FineTune


def fit(network: Network, rows: Sequence[Encoded], settings: FineTune, run: TrainingRun) -> None:
    """Train the parameters of `network` that require a gradient."""
    if settings.gradient_checkpointing:
        network.gradient_checkpointing_enable({"use_reentrant": False})
    network.train()
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=settings.lr, weight_decay=settings.weight_decay, fused=True)
    weights = settings.group_weights(Counter(row.group for row in rows))
    batches = list(_batches(rows, settings, run.seed))
    weight_so_far = dict.fromkeys(weights, 0.0)

    for step, batch in enumerate(batches, 1):
        lr = settings.lr * lr_factor(step, len(batches), settings.warmup_share)
        optimizer.param_groups[0]["lr"] = lr
        losses = _accumulate(network, batch, weights, settings.micro_batch_size)
        loss = sum(weights[group] * sum(values) for group, values in losses.items()) / len(batch)
        norm = torch.nn.utils.clip_grad_norm_(parameters, settings.max_grad_norm or math.inf).item()
        if not math.isfinite(loss + norm):
            what = f"loss became {loss}" if not math.isfinite(loss) else f"gradient became {norm}"
            raise UnitError(f"the {what} at step {step} of {len(batches)}. Try a lower trainer.lr.")
        optimizer.step()
        optimizer.zero_grad()

        entry = {"step": step, "steps": len(batches), "lr": lr, "loss": loss, "grad_norm": norm}
        for group, values in losses.items():
            entry[f"loss/{group}"] = sum(values) / len(values)
            weight_so_far[group] += weights[group] * len(values)
        total = sum(weight_so_far.values())
        run.log(entry | {f"gradient_share/{group}": weight / total for group, weight in weight_so_far.items()})
    if not all(parameter.isfinite().all() for parameter in parameters):
        raise UnitError("the weights overflowed in the last step. Try a lower trainer.lr.")


def lr_factor(step: int, steps: int, warmup_share: float) -> float:
    """A linear rise, then half a cosine. `step` counts from 1, and no step has a rate of zero."""
    warmup = math.ceil(warmup_share * steps)
    if step <= warmup:
        return step / warmup
    return (1 + math.cos(math.pi * (step - warmup - 1) / (steps - warmup))) / 2


def _batches(rows: Sequence[Encoded], settings: FineTune, seed: int) -> Iterator[list[Encoded]]:
    for epoch in range(settings.epochs):
        order = random.Random(derive_seed(seed, "order", epoch)).sample(rows, len(rows))
        for start in range(0, len(order), settings.batch_size):
            yield order[start : start + settings.batch_size]


def _accumulate(
    network: Network, batch: list[Encoded], weights: Mapping[str, float], micro_batch_size: int
) -> dict[str, list[float]]:
    """Add the batch's gradient, and return each example's loss by group."""
    by_group = defaultdict(list)
    by_length = sorted(batch, key=len)  # less padding
    for start in range(0, len(batch), micro_batch_size):
        rows = by_length[start : start + micro_batch_size]
        with torch.autocast(network.device.type, torch.bfloat16, enabled=network.dtype == torch.bfloat16):
            losses = completion_losses(network, [(row.prompt, row.completion) for row in rows])
        (losses @ losses.new_tensor([weights[row.group] for row in rows]) / len(batch)).backward()
        for row, loss in zip(rows, losses.tolist(), strict=True):
            by_group[row.group].append(loss)
    return dict(sorted(by_group.items()))
