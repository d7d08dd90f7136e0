"""What a fine-tune will take, worked out at plan time from the model's config and the tokenized rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sweeps.core import DataSet, Estimate, Examples, Hardware, Model
from sweeps.core.weights import size_of
from trainers.fine_tune import SHORT_ROW_TOKENS
from trainers.fine_tuning.memory_use import USABLE_SHARE, Memory
from trainers.loop_trainer import LoopTrainer

_BUSY_WORK = 5e11
"""Tokens × a layer's parameters at which a GPU takes longer over a layer than the host takes to queue it.

It is arithmetic: 4 FLOPs for each at 400 TFLOP/s make 5 ms, where queueing a layer's two passes takes about 3.
"""
_MOST_RUNS_PER_GPU = 32
_GUESSED_ROW_TOKENS = 256
"""The length of a row that a recipe has not built yet."""
_GPUS_OF_A_NODE = (2, 4, 8)


@dataclass(frozen=True)
class _Lengths:
    """Numbers of tokens in a run."""

    mean_step: float
    largest_step: int
    longest_sequence: int
    mean_row: float
    row_deviation: float
    total: int | None = None
    steps: int | None = None
    rows: int | None = None


def estimate_run(trainer: LoopTrainer, model: Model, data: DataSet, hardware: Hardware) -> Estimate | None:
    """The estimate of one run. None for a checkpoint that is stored quantized, whose size the config does not give."""
    if size_of(model).is_quantized:
        return None
    lengths = _lengths_of(trainer, model, Examples.require(data, type(trainer).__name__))
    longest, memory_bytes = lengths.longest_sequence, hardware.memory_bytes
    memory = Memory.of(trainer, model, longest, on_gpu=hardware.gpu)
    budget = trainer.micro_batch_tokens or memory.tokens_within(memory_bytes - memory.frozen - 4 * memory.trained)
    budget = min(budget, (trainer.micro_batch_size or budget) * longest)
    step = math.ceil(lengths.largest_step / trainer.processes)
    in_whole_rows = round(budget - budget % lengths.mean_row + 2 * lengths.row_deviation)
    peak = memory.peak(max(min(budget, in_whole_rows, step), longest), accumulates=step > budget)
    least = memory.peak(longest, accumulates=step > longest)

    busy = int(_BUSY_WORK / (lengths.mean_step * memory.size.layer_parameters)) if trainer.processes == 1 else 1
    can_stack = trainer.can_stack(model)
    if can_stack:  # half of the device is left to activations
        fitting = int((memory_bytes / 2 - memory.frozen) // (6 * memory.trained))
    else:
        fitting = 1 if trainer.is_stacked else int(USABLE_SHARE * memory_bytes // peak)
    runs_per_gpu = max(min(busy, fitting, _MOST_RUNS_PER_GPU), 1)
    advice = _advice(trainer, model, longest, hardware) if least > memory_bytes else ""
    checkpoint_bytes = memory.size.weight_bytes if trainer.adapter_rank is None else memory.trained
    return Estimate(
        max(peak, least) if advice else peak,
        min(least, peak),
        advice,
        runs_per_gpu,
        lengths.total,
        lengths.steps,
        rows=lengths.rows,
        disk_bytes=checkpoint_bytes * (1 + len(trainer.earlier_steps)),
        runs_per_stack=runs_per_gpu if can_stack and hardware.gpu else 1,  # one run fills a CPU
        shared_bytes=min(least, peak) - 4 * memory.trained,
    )


def _lengths_of(trainer: LoopTrainer, model: Model, examples: Examples) -> _Lengths:
    size = trainer.batch_size
    if examples.is_outline:
        longest = trainer.max_tokens or SHORT_ROW_TOKENS
        step = size * min(_GUESSED_ROW_TOKENS, longest)
        return _Lengths(step, max(2 * step, longest), longest, step / size, step / size, steps=trainer.last_step)
    rows, _ = trainer.training_rows(examples, model)
    counts, steps = rows.token_counts, trainer.total_steps(len(rows))
    if trainer.phases:
        means = {name: counts[rows.groups == number].mean() for number, name in enumerate(rows.group_names)}
        total = size * sum(
            phase.steps * np.average([means[name] for name in phase.mix], weights=list(phase.mix.values()))
            for phase in trainer.phases
        )
    else:
        total = steps * size * counts.mean() if trainer.steps else trainer.epochs * counts.sum()
    rows_a_step = size if trainer.last_step else min(size, len(rows))
    read = steps * size if trainer.last_step else round(trainer.epochs * len(rows))
    # The largest of n normal draws is about sqrt(2 ln n) standard deviations above their mean.
    spread = counts.std() * math.sqrt(2 * math.log(steps) * rows_a_step * max(1 - rows_a_step / len(rows), 0))
    largest = round(rows_a_step * counts.mean() + spread)
    return _Lengths(
        total / steps, largest, rows.longest_sequence, counts.mean(), counts.std(), round(total), steps, read
    )


def _advice(trainer: LoopTrainer, model: Model, longest: int, hardware: Hardware) -> str:
    """Up to three sets of settings with which the run would fit, each with as few changes as it needs."""
    fitting: list[dict[str, Any]] = []
    for changes in sorted(_changes(trainer, longest, hardware), key=len):
        update = dict(changes)
        if gpus := update.pop("resources.gpus", None):
            update["resources"] = trainer.resources.model_copy(update={"gpus": gpus})
        cut = changes.get("max_tokens", longest)
        needed = Memory.of(trainer.model_copy(update=update), model, cut, on_gpu=hardware.gpu).peak(cut)
        if needed <= 0.95 * hardware.memory_bytes and not any(known.keys() <= changes.keys() for known in fitting):
            fitting.append(changes)
    ways = [" ".join(f"trainer.{name}={str(value).lower()}" for name, value in each.items()) for each in fitting[:3]]
    if ways:
        return f"It would fit with {', or with '.join(ways)}."
    return "Use trainer=lora, or a smaller model." if trainer.trains_own_weights else "Use a smaller model."


def _changes(trainer: LoopTrainer, longest: int, hardware: Hardware) -> Iterator[dict[str, Any]]:
    """Settings that save memory, those that leave the result as it is first."""
    checkpointing = [{}] if trainer.gradient_checkpointing else [{}, {"gradient_checkpointing": True}]
    others: list[dict[str, Any]] = [{}]
    others += [{"resources.gpus": gpus} for gpus in _GPUS_OF_A_NODE if hardware.gpu and gpus > trainer.processes]
    others += [{"load_in_4bit": True}] if trainer.can_quantize and not trainer.is_quantized else []
    others += [{"max_tokens": tokens} for tokens in (8192, 4096, 2048, 1024, 512) if tokens < longest]
    yield from (first | other for other in others for first in checkpointing if first or other)
