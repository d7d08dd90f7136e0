"""The output layer and the cross-entropy in chunks of tokens, so that a batch's logits never exist at once."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from sweeps.models.size import chunk_tokens


def logits_of(network: Any, hidden: Tensor) -> Tensor:
    """The output layer's logits, with the scale or soft cap that the network's config names."""
    scale, cap = _scale_and_cap(network)
    logits: Tensor = network.get_output_embeddings()(hidden)
    logits = logits if scale == 1 else logits * scale
    return torch.tanh(logits / cap) * cap if cap else logits


def chunked_losses(network: Any, hidden: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy of each target, given the output layer's input for it."""
    layer = network.get_output_embeddings()
    chunks = math.ceil(len(hidden) / chunk_tokens(len(layer.weight), on_gpu=hidden.is_cuda))
    is_bare = type(layer) is nn.Linear and layer.bias is None and _scale_and_cap(network) == (1, None)
    if is_bare and hidden.requires_grad and not layer.weight.requires_grad:
        losses: Tensor = FrozenLayerLoss.apply(hidden.to(layer.weight.dtype), layer.weight, targets, chunks)
        return losses

    def of_chunk(hidden: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(logits_of(network, hidden).float(), targets, reduction="none")

    recomputed = partial(checkpoint, of_chunk, use_reentrant=False) if chunks > 1 else of_chunk
    return torch.cat([recomputed(*pair) for pair in zip(hidden.chunk(chunks), targets.chunk(chunks), strict=True)])


class FrozenLayerLoss(torch.autograd.Function):
    """Each chunk's gradient is found along with its loss, so its logits are neither kept nor computed again."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, targets: Tensor, chunks: int) -> Tensor:
        losses, gradient = [], torch.empty_like(hidden)
        room = hidden.new_empty(math.ceil(len(hidden) / chunks), len(weight))
        for states, wanted, slope in zip(*(part.chunk(chunks) for part in (hidden, targets, gradient)), strict=True):
            logits = torch.mm(states, weight.T, out=room[: len(states)])
            logs = logits.float()  # in float32 it is the same tensor, and all that follows is in place
            torch.log_softmax(logs, 1, out=logs)
            losses.append(-logs.gather(1, wanted[:, None])[:, 0])
            errors = logs.exp_().scatter_(1, wanted[:, None], torch.expm1(-losses[-1])[:, None])
            torch.mm(errors if errors is logits else logits.copy_(errors), weight, out=slope)
        context.save_for_backward(gradient)
        return torch.cat(losses)

    @staticmethod
    def backward(context: Any, weights: Tensor) -> tuple[Tensor, None, None, None]:
        [gradient] = context.saved_tensors
        return (gradient * weights[:, None]).to(gradient.dtype), None, None, None


def _scale_and_cap(network: Any) -> tuple[float, float | None]:
    config = network.config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    return scale, getattr(config, "final_logit_softcapping", None)
