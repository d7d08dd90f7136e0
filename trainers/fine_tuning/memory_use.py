"""The memory of a fine-tune: for the plan, and for the size of its micro-batches."""

import math
from dataclasses import dataclass
from typing import Self

import psutil
import torch

from sweeps.core import Model
from sweeps.core.weights import ModelSize, size_of
from trainers.loop_trainer import LoopTrainer

USABLE_SHARE = 0.8
"""The part of the free memory that activations are given. The rest is for what the allocator cannot reuse."""
_CPU_ACTIVATION_BYTES, _CPU_LEAST_TOKENS = 2**30, 512
"""On a CPU, larger micro-batches than this are no quicker."""
_FOUR_BIT_BYTES = 0.516
"""The bytes of one NF4 weight, with its share of the quantized scales."""


@dataclass(frozen=True)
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
    kept: int
    """The activations of one token that are kept for the backward pass."""
    working: int
    """What the backward pass makes and drops again for one token. The logits are gone by then."""
    logit_copies: int

    @classmethod
    def of(cls, trainer: LoopTrainer, model: Model, longest: int, *, on_gpu: bool) -> Self:
        """`longest` is the number of tokens in the longest sequence."""
        size, count, gpus = size_of(model), trainer.trained_parameter_count(model), trainer.processes
        trains_all, in_layers = trainer.trains_own_weights, size.layers * size.layer_parameters
        frozen = (size.parameters - count * trains_all) * size.value_bytes
        copies = 0 if size.value_bytes == 4 else count * size.value_bytes
        if trainer.is_quantized:
            frozen -= round(in_layers * (size.value_bytes - _FOUR_BIT_BYTES))
            copies += 2 * size.inner_width * size.width * size.value_bytes
        elif gpus > 1:
            gathered = 2 * size.layer_parameters + size.parameters - in_layers
            frozen, count = frozen // gpus, count // gpus if trains_all else count
            copies = gathered * (2 * size.value_bytes + 4) if trains_all else copies + gathered * size.value_bytes
        kept, working = _token_bytes(trainer, model, longest)
        logit_copies = 3 if trains_all and not trainer.last_layers else 1
        return cls(
            size, on_gpu, frozen + size.runtime_bytes(on_gpu=on_gpu), 4 * count, copies, kept, working, logit_copies
        )

    def peak(self, tokens: int, *, accumulates: bool = True) -> int:
        """The peak with micro-batches of this many tokens. Unless gradients accumulate, they grow as activations go."""
        activations = tokens * self.kept + max(tokens * self.working, self._logits(tokens)) + self.copies
        with_gradients = activations + self.trained if accumulates else max(activations, self.trained)
        return self.frozen + 3 * self.trained + with_gradients

    def tokens_within(self, free_bytes: float) -> int:
        """The budget of a micro-batch, given the memory that is free of weights, gradients and Adam's moments."""
        token = self.kept + self.working
        fitting = max(int((USABLE_SHARE * free_bytes - self._logits(10**9) - self.copies) / token), 1)
        if self.on_gpu:
            return fitting
        quick = max(_CPU_ACTIVATION_BYTES // token, _CPU_LEAST_TOKENS)
        return quick if quick <= fitting else 2 ** int(math.log2(fitting))

    def tokens_now(self, unallocated_bytes: int) -> int:
        """The budget for this process, whose weights are loaded, and which will still allocate so many bytes."""
        if not self.on_gpu:
            return self.tokens_within(psutil.virtual_memory().available - unallocated_bytes)
        free, total = torch.cuda.mem_get_info()
        if torch.are_deterministic_algorithms_enabled():  # the budget must not depend on what else is running
            return self.tokens_within(total - self.frozen - 4 * self.trained)
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return self.tokens_within(free + cached - unallocated_bytes)

    def _logits(self, tokens: int) -> int:
        return self.logit_copies * self.size.logit_bytes(tokens, on_gpu=self.on_gpu)


def _token_bytes(trainer: LoopTrainer, model: Model, longest: int) -> tuple[int, int]:
    """The activations that the backward pass needs of one token, and those that it makes on its way."""
    size = size_of(model)
    width, inner = size.width, size.inner_width
    values = size.normed_width + 2 * width + 3 * size.query_width + 2 * size.key_width + 2 * inner
    if size.active_experts:  # experts have no lean form
        values += inner + size.active_experts * width
    if trainer.trains_own_weights:  # the MLP's product; under autocast, wider norms and a copy for each projection
        values += inner + (5 * width if size.value_bytes == 2 else 0)
    if trainer.has_dropout:  # a mask and a masked copy for each projection, and the MLP's product
        values += 2 * (4 * width + inner) + size.query_width
    layer = values * size.value_bytes
    if size.has_eager_attention:
        layer += size.heads * longest * (4 + 2 * size.value_bytes)
    layers = min(trainer.last_layers or size.layers, size.layers)
    if trainer.gradient_checkpointing:
        return layers * width * size.value_bytes, layer + size.working_bytes(1)
    return layers * layer, size.working_bytes(1)
