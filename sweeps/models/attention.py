"""Causal attention over sequences that lie end to end, with no padding."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from sweeps.models.device import to_device
from sweeps.models.self_check import passes_self_check, with_gradients

_GROUPED_QUERIES = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
"""torch 2.11 has no such argument."""
_CHECKED_LENGTHS, _CHECKED_WINDOW = (3, 17, 17, 40), 8


class Sequences:
    """The lengths of sequences that lie end to end. Their queries, keys and values are tokens × heads × width."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self._lengths, self._device = list(lengths), device

    def attend(self, module: Any, parts: Sequence[Tensor], options: Mapping[str, Any]) -> Tensor:
        """The output of an attention module, given what it passes to transformers' attention interface."""
        parts = [part.to(parts[-1].dtype) for part in parts]  # under autocast, rotation may widen queries and keys
        if has_flash_attention(parts[0]) and _is_sdpa(module) and not options.get("dropout"):
            shapes, has_window = tuple(part.shape[1:] for part in parts), bool(options.get("sliding_window"))
            fast, plain = (
                partial(_sample, way, module, parts, options) for way in (Sequences.flash, Sequences.by_length)
            )
            if passes_self_check("flash attention", (shapes, parts[0].dtype, has_window), fast, plain):
                return self.flash(module, parts, options)
        return self.by_length(module, parts, options)

    def flash(self, module: Any, parts: Sequence[Tensor], options: Mapping[str, Any]) -> Tensor:
        """All sequences in one call of torch's variable-length flash attention."""
        window, longest = options.get("sliding_window"), max(self._lengths)
        reach = (window - 1 if window and window < longest else -1, 0)
        queries, keys, values = (part.contiguous() for part in parts)
        ends = (self._ends, self._ends, longest, longest)
        attend: Callable[..., Any] = varlen_attn
        output: Tensor = attend(
            queries, keys, values, *ends, scale=options.get("scaling"), window_size=reach, **_GROUPED_QUERIES
        )
        return output

    def by_length(self, module: Any, parts: Sequence[Tensor], options: Mapping[str, Any]) -> Tensor:
        """The model's own attention, with its soft cap or sinks, on each run of sequences of one length."""
        runs = [(len(list(run)), length) for length, run in groupby(self._lengths)]
        pieces = zip(*(part.split([count * length for count, length in runs]) for part in parts), strict=True)
        outputs = []
        for (count, length), piece in zip(runs, pieces, strict=True):
            mask = _mask(module, length, options.get("sliding_window"), parts[0])
            heads_first = (part.unflatten(0, (count, length)).transpose(1, 2) for part in piece)
            outputs.append(plain_attention(module, *heads_first, mask, **options)[0].flatten(0, 1))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    @cached_property
    def _ends(self) -> Tensor:
        return to_device([0, *accumulate(self._lengths)], self._device, torch.int32)


def has_flash_attention(queries: Tensor) -> bool:
    return queries.is_cuda and queries.element_size() == 2 and queries.shape[-1] <= 256


def plain_attention(module: Any, *arguments: Any, **options: Any) -> Any:
    """The attention that the module had before it was packed."""
    if _is_sdpa(module):
        return AttentionInterface()["sdpa"](module, *arguments, **options)
    return sys.modules[type(module).__module__].eager_attention_forward(module, *arguments, **options)


def _is_sdpa(module: Any) -> bool:
    return bool(module.config._attn_implementation.endswith("sdpa"))


def _mask(module: Any, length: int, window: int | None, like: Tensor) -> Tensor | None:
    """The additive mask of one sequence. sdpa needs none to be causal."""
    is_cut = window is not None and window < length
    if _is_sdpa(module) and not is_cut:
        return None
    hidden = like.new_full((1, 1, length, length), torch.finfo(like.dtype).min)
    return hidden.triu(1) + hidden.tril(-window) if window and is_cut else hidden.triu(1)


def _sample(
    way: Callable[..., Tensor], module: Any, like: Sequence[Tensor], options: Mapping[str, Any]
) -> list[Tensor]:
    """The output and gradients of one way to attend, on a few random sequences."""
    parts = [torch.randn(sum(_CHECKED_LENGTHS), *part.shape[1:]).to(part).requires_grad_() for part in like]
    options = {"scaling": options.get("scaling"), "sliding_window": options.get("sliding_window") and _CHECKED_WINDOW}
    return with_gradients(way(Sequences(_CHECKED_LENGTHS, like[0].device), module, parts, options), parts)
