"""The memory and the size of a fine-tune: for the plan's estimate, and for the budget of its micro-batches.

All of it is worked out from the model's config and the tokenized rows.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import psutil
import torch

from sweeps.core import DataSet, Estimate, Examples, Hardware, Model, Span, TokenizedRows
from sweeps.models.size import ModelSize, size_of
from sweeps.primitives.cards import ANY_GPU
from trainers.fine_tune import SHORT_ROW_TOKENS
from trainers.preference_settings import PreferenceTune

STACKED_COPIES = 6
"""The copies of its adapter that a run in a stack needs: the gradient, Adam's moments, and those that a pass makes."""
_USABLE_SHARE = 0.8
"""The part of the free memory that activations are given. The rest is for what the allocator cannot reuse."""
_CPU_ACTIVATION_BYTES = 2**30
"""On a CPU, larger micro-batches than this are no quicker."""
_CPU_LEAST_TOKENS = 512
_FOUR_BIT_BYTES = 0.516
"""The bytes of one NF4 weight, with its share of the quantized scales."""
_BLOCK_DIAGONAL_GROWTH = 1.5
"""How much larger an adapter is in a pass of fused layers, where zeros stand between its B matrices."""
_HOST_LAYER_S = {"fused": 1.0e-3, "plain": 2.5e-3}
"""The host's time for one layer of a step, however few its tokens, as `python -m scripts.bench host` measures it."""
_BUSY_MARGIN = 3
"""A GPU is taken to be busy once it needs this many times as long for a step as the host needs to queue it."""
_MOST_RUNS_PER_GPU = 32
_GUESSED_ROW_TOKENS = 256
"""The length of a row that a recipe has not built yet."""
_GPUS_OF_A_NODE = (2, 4, 8)
_SHORTER_ROW_TOKENS = (8192, 4096, 2048, 1024, 512)


@dataclass(frozen=True, kw_only=True)
class Memory:
    """What one run holds on each of its devices, in bytes."""

    size: ModelSize
    on_gpu: bool
    frozen: int
    """The frozen weights and the runtime, which a stack's runs share."""
    trained: int
    """The trained weights, in float32. Their gradients and each of Adam's two moments take as much."""
    copies: int
    """What a pass holds whatever its tokens: weights in the precision of the pass, and gathered shards."""
    gathering: int
    """What the end of a backward pass holds, where a flat adapter's gradient is put together."""
    kept: int
    """The activations of one token that are kept for the backward pass."""
    working: int
    """What the backward pass makes and drops again for one token. The logits are gone by then."""
    logit_copies: int

    @classmethod
    def of(cls, trainer: PreferenceTune, model: Model, longest: int, *, on_gpu: bool) -> Self:
        """`longest` is the number of tokens in the longest sequence."""
        size = size_of(model)
        trained_count = trainer.trained_parameter_count(model)
        layers_count = size.layers * size.layer_parameters
        frozen_count = size.parameters - trained_count if trainer.trains_own_weights else size.parameters
        frozen = frozen_count * size.value_bytes
        copies = 0 if size.value_bytes == 4 else trained_count * size.value_bytes
        is_flat = size.has_fused_layers and trainer.can_stack(model)
        if is_flat:
            copies = round(_BLOCK_DIAGONAL_GROWTH * trained_count * size.value_bytes)
        if trainer.is_quantized:
            frozen -= round(layers_count * (size.value_bytes - _FOUR_BIT_BYTES))
            copies += 2 * size.inner_width * size.width * size.value_bytes
        elif trainer.processes > 1:
            frozen //= trainer.processes
            gathered_count = 2 * size.layer_parameters + size.parameters - layers_count
            if trainer.trains_own_weights:
                trained_count //= trainer.processes
                copies = gathered_count * (2 * size.value_bytes + 4)
            else:
                copies += gathered_count * size.value_bytes
        kept, working = _token_bytes(trainer, size, longest)
        trains_output_layer = trainer.trains_own_weights and not trainer.last_layers
        return cls(
            size=size,
            on_gpu=on_gpu,
            frozen=frozen + size.runtime_bytes(on_gpu=on_gpu),
            trained=4 * trained_count,
            copies=copies,
            gathering=copies + 2 * 4 * trained_count if is_flat else 0,
            kept=kept,
            working=working,
            logit_copies=3 if trains_output_layer else 1,
        )

    @property
    def state(self) -> int:
        """All weights, the gradients and Adam's moments."""
        return self.frozen + 4 * self.trained

    def peak(self, tokens: int, *, accumulates: bool = True) -> int:
        """The peak with micro-batches of this many tokens. Unless gradients accumulate, they grow as activations go."""
        activations = tokens * self.kept + max(tokens * self.working, self._logits(tokens)) + self.copies
        activations = max(activations, self.gathering)
        with_gradients = activations + self.trained if accumulates else max(activations, self.trained)
        return self.frozen + 3 * self.trained + with_gradients

    def tokens_within(self, free_bytes: float) -> int:
        """The budget of a micro-batch, given the memory that is free of weights, gradients and Adam's moments."""
        token_bytes = self.kept + self.working
        activation_bytes = _USABLE_SHARE * free_bytes - self._logits(10**9) - self.copies
        fitting_tokens = max(int(activation_bytes / token_bytes), 1)
        if self.on_gpu:
            return fitting_tokens
        quick_tokens = max(_CPU_ACTIVATION_BYTES // token_bytes, _CPU_LEAST_TOKENS)
        return quick_tokens if quick_tokens <= fitting_tokens else 2 ** int(math.log2(fitting_tokens))

    def tokens_now(self, unallocated_bytes: int) -> int:
        """The budget for this process, whose weights are loaded, and which will still allocate so many bytes."""
        if not self.on_gpu:
            return self.tokens_within(psutil.virtual_memory().available - unallocated_bytes)
        free, total = torch.cuda.mem_get_info()
        if torch.are_deterministic_algorithms_enabled():  # the budget must not depend on what else is running
            return self.tokens_within(total - self.state)
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return self.tokens_within(free + cached - unallocated_bytes)

    def _logits(self, tokens: int) -> int:
        return self.logit_copies * self.size.logit_bytes(tokens, on_gpu=self.on_gpu)


def _token_bytes(trainer: PreferenceTune, size: ModelSize, longest: int) -> tuple[int, int]:
    """The activations that the backward pass needs of one token, and those that it makes on its way."""
    values = size.normed_width + 2 * size.width + 3 * size.query_width + 2 * size.key_width + 2 * size.inner_width
    if size.active_experts:  # experts have no lean form
        values += size.inner_width + size.active_experts * size.width
    if trainer.trains_own_weights:
        values += size.inner_width  # the MLP's product
        if size.value_bytes == 2:  # under autocast, wider norms and a copy for each projection
            values += 5 * size.width
    if trainer.has_dropout:  # a mask and a masked copy for each projection, and the MLP's product
        values += 2 * (4 * size.width + size.inner_width) + size.query_width
    layer_bytes = values * size.value_bytes
    if size.has_eager_attention:
        layer_bytes += size.heads * longest * (4 + 2 * size.value_bytes)
    layers = min(trainer.last_layers or size.layers, size.layers)
    if trainer.gradient_checkpointing:
        return layers * size.width * size.value_bytes, layer_bytes + size.working_bytes(1)
    return layers * layer_bytes, size.working_bytes(1)


@dataclass(frozen=True, kw_only=True)
class _Lengths:
    """Numbers of tokens in a run, and of its steps and of the rows that it reads."""

    mean_step: float
    largest_step: int
    longest_sequence: int
    mean_row: float
    row_deviation: float
    total: int | None = None
    steps: int | None = None
    rows: int | None = None


def estimate_run(trainer: PreferenceTune, model: Model, data: DataSet, hardware: Hardware) -> Estimate | None:
    """The estimate of one run. None for a checkpoint that is stored quantized, whose size the config does not give."""
    if size_of(model).is_quantized:
        return None
    examples = Examples.require(data, type(trainer).__name__)
    if examples.is_outline:
        lengths = _guessed_lengths(trainer)
    else:
        rows, _ = trainer.training_rows(examples, model)
        lengths = _lengths_of(trainer, rows)
    longest = lengths.longest_sequence
    memory = Memory.of(trainer, model, longest, on_gpu=hardware.gpu)

    budget = trainer.micro_batch_tokens or memory.tokens_within(hardware.memory_bytes - memory.state)
    if trainer.micro_batch_size:
        budget = min(budget, trainer.micro_batch_size * longest)
    step_tokens = math.ceil(lengths.largest_step / trainer.processes)
    in_whole_rows = round(budget - budget % lengths.mean_row + 2 * lengths.row_deviation)
    micro_batch_tokens = max(min(budget, in_whole_rows, step_tokens), longest)
    peak = memory.peak(micro_batch_tokens, accumulates=step_tokens > budget)
    one_row_peak = memory.peak(longest, accumulates=step_tokens > longest)
    least = min(one_row_peak, peak)
    advice = _advice(trainer, model, longest, hardware) if one_row_peak > hardware.memory_bytes else ""

    can_stack = trainer.can_stack(model)
    if can_stack:  # half of the device is left to activations
        fitting_runs = int((hardware.memory_bytes / 2 - memory.frozen) // (STACKED_COPIES * memory.trained))
    elif trainer.is_stacked or trainer.processes > 1:
        fitting_runs = 1
    else:
        fitting_runs = int(_USABLE_SHARE * hardware.memory_bytes // peak)
    is_fused = can_stack and memory.size.has_fused_layers
    host_s = memory.size.layers * _HOST_LAYER_S["fused" if is_fused else "plain"] / lengths.mean_step
    device_s = memory.size.forward_seconds(hardware.rates).times(_passes(trainer, memory.size) / trainer.processes)
    gpu_s = memory.size.forward_seconds(hardware.card or ANY_GPU).least * _passes(trainer, memory.size)
    runs_per_gpu = max(min(int(_BUSY_MARGIN * host_s / gpu_s), fitting_runs, _MOST_RUNS_PER_GPU), 1)

    checkpoint_bytes = memory.size.weight_bytes if trainer.adapter_rank is None else memory.trained
    return Estimate(
        peak_bytes=max(peak, one_row_peak) if advice else peak,
        least_bytes=least,
        advice=advice,
        runs_per_gpu=runs_per_gpu,
        tokens=lengths.total,
        steps=lengths.steps,
        rows=lengths.rows,
        disk_bytes=checkpoint_bytes * (1 + len(trainer.earlier_steps)),
        runs_per_stack=runs_per_gpu if can_stack and hardware.gpu else 1,  # one run fills a CPU
        shared_bytes=least - 4 * memory.trained,
        state_bytes=3 * 4 * trainer.trained_parameter_count(model),
        token_seconds=Span(max(device_s.least, host_s / runs_per_gpu), device_s.most + host_s),
    )


def _passes(trainer: PreferenceTune, size: ModelSize) -> float:
    """The work of a training step, in forward passes."""
    trained_share = min(trainer.last_layers or size.layers, size.layers) / size.layers
    backward_passes = 2 if trainer.trains_own_weights else 1
    return 1 + trained_share * (backward_passes + trainer.gradient_checkpointing)


def _guessed_lengths(trainer: PreferenceTune) -> _Lengths:
    longest = trainer.max_tokens or SHORT_ROW_TOKENS
    row_tokens = min(_GUESSED_ROW_TOKENS, longest)
    step_tokens = trainer.batch_size * row_tokens
    return _Lengths(
        mean_step=step_tokens,
        largest_step=max(2 * step_tokens, longest),
        longest_sequence=longest,
        mean_row=row_tokens,
        row_deviation=row_tokens,
        steps=trainer.last_step,
    )


def _lengths_of(trainer: PreferenceTune, rows: TokenizedRows) -> _Lengths:
    row_tokens = rows.token_counts
    steps = trainer.total_steps(len(rows))
    if trainer.last_step:
        step_rows = trainer.batch_size
        rows_read = steps * step_rows
    else:
        step_rows = min(trainer.batch_size, len(rows))
        rows_read = trainer.epochs * len(rows)
    if trainer.phases:
        group_means = {name: row_tokens[rows.groups == number].mean() for number, name in enumerate(rows.group_names)}
        total = 0.0
        for phase in trainer.phases:
            mix = {name: proportion for name, proportion in phase.mix.items() if name in group_means}
            mean_row = np.average([group_means[name] for name in mix], weights=list(mix.values()))
            total += phase.steps * step_rows * mean_row
    else:
        total = rows_read * row_tokens.mean()
    # The largest of n normal draws is about sqrt(2 ln n) standard deviations above their mean.
    spread = row_tokens.std() * math.sqrt(2 * math.log(steps) * step_rows * max(1 - step_rows / len(rows), 0))
    return _Lengths(
        mean_step=total / steps,
        largest_step=round(step_rows * row_tokens.mean() + spread),
        longest_sequence=rows.longest_sequence,
        mean_row=row_tokens.mean(),
        row_deviation=row_tokens.std(),
        total=round(total),
        steps=steps,
        rows=rows_read,
    )


def _advice(trainer: PreferenceTune, model: Model, longest: int, hardware: Hardware) -> str:
    """Up to three sets of settings with which the run would fit, each with as few changes as it needs."""
    remedies: list[dict[str, Any]] = []
    for changes in sorted(_savings(trainer, longest, hardware), key=len):
        if any(remedy.keys() <= changes.keys() for remedy in remedies):
            continue
        row_tokens = changes.get("max_tokens", longest)
        memory = Memory.of(_changed(trainer, changes), model, row_tokens, on_gpu=hardware.gpu)
        if memory.peak(row_tokens) <= 0.95 * hardware.memory_bytes:
            remedies.append(changes)
    if remedies:
        return f"It would fit with {', or with '.join(map(_as_overrides, remedies[:3]))}."
    return "Use trainer=lora, or a smaller model." if trainer.trains_own_weights else "Use a smaller model."


def _savings(trainer: PreferenceTune, longest: int, hardware: Hardware) -> list[dict[str, Any]]:
    """Changes of settings that save memory, those that leave the result as it is first."""
    single: list[dict[str, Any]] = []
    if hardware.gpu:
        single += [{"resources.gpus": gpus} for gpus in _GPUS_OF_A_NODE if gpus > trainer.processes]
    if trainer.can_quantize and not trainer.is_quantized:
        single.append({"load_in_4bit": True})
    single += [{"max_tokens": tokens} for tokens in _SHORTER_ROW_TOKENS if tokens < longest]
    if trainer.gradient_checkpointing:
        return single
    checkpointing = {"gradient_checkpointing": True}
    return [checkpointing, *single, *(checkpointing | change for change in single)]


def _changed(trainer: PreferenceTune, changes: dict[str, Any]) -> PreferenceTune:
    update = dict(changes)
    if gpus := update.pop("resources.gpus", None):
        update["resources"] = trainer.resources.model_copy(update={"gpus": gpus})
    return trainer.model_copy(update=update)


def _as_overrides(changes: dict[str, Any]) -> str:
    return " ".join(f"trainer.{name}={str(value).lower()}" for name, value in changes.items())
