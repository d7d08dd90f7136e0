"""Several sequences as one row of tokens, with no padding, and with a prefix that they share only once.

All but attention works token by token, so only attention needs to know where each sequence begins.
"""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface

from sweeps.models.device import to_device
from sweeps.models.self_check import passes_self_check, with_gradients

Attend = Callable[[Any, Sequence[Tensor], Mapping[str, Any]], Tensor]
"""From an attention module, its queries, keys and values (tokens × heads × width) and its options, to its output."""

_PREFIX = "steady_sweeps_"
_LEAST_SHARED = 0.05
"""The fraction of tokens that sharing prefixes must save, to pay for the copies that attention then needs."""
_GROUPED_QUERIES = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
"""torch 2.11 has no such argument."""
_SAMPLE_LENGTHS = (3, 17, 17, 40)
_SAMPLE_WINDOW = 8


def may_pack(network: Any) -> bool:
    """Whether a network says that its tokens meet only in causal attention, perhaps within a sliding window."""
    config = network.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    adapters = getattr(network, "peft_config", {}).values()
    return (
        network._supports_attention_backend
        and config._attn_implementation.removeprefix(_PREFIX) in ("sdpa", "eager")
        and layer_types <= {"full_attention", "sliding_attention"}
        and not any(adapter.is_prompt_learning for adapter in adapters)
    )


def run_packed(network: Any, tokens: Tensor, positions: Tensor, attend: Attend, **options: Any) -> Tensor:
    """The logits of a packed row, for a network that `may_pack`."""
    config = network.config.get_text_config()
    if not config._attn_implementation.startswith(_PREFIX):
        config._attn_implementation = _PREFIX + config._attn_implementation
    no_mask = torch.ones((1, 1, 1, 1), dtype=torch.bool, device=tokens.device)  # one that is ready is passed through
    inputs = {"input_ids": tokens[None], "position_ids": positions[None], "attention_mask": no_mask}
    logits: Tensor = network(**inputs, use_cache=False, attend=attend, **options).logits
    return logits.squeeze(0)  # the gradient of an index would be copied into zeros


class PackedBatch:
    """Sequences in one row, in the order given."""

    def __init__(self, sequences: Sequence[ArrayLike], device: torch.device, runs: Sequence[int] = ()) -> None:
        """`runs` gives a number for each sequence. Only those with equal numbers share a prefix."""
        rows = [np.asarray(sequence, np.int64) for sequence in sequences]
        lengths = np.array([len(row) for row in rows])
        self.starts = lengths.cumsum() - lengths
        """Where each sequence begins, if none shares a token."""
        all_places = np.arange(lengths.sum())
        sources = _first_occurrences(rows, self.starts, runs or [0] * len(rows))
        if (sources != all_places).mean() < _LEAST_SHARED:
            sources = all_places
        self.kept = np.flatnonzero(sources == all_places)
        """The tokens that stand in the packed row."""
        self.places = np.searchsorted(self.kept, sources)
        """Where each token of each sequence is in the packed row."""
        all_positions = all_places - self.starts.repeat(lengths)
        self.tokens = to_device(np.concatenate(rows)[self.kept], device)
        self.positions = to_device(all_positions[self.kept], device)
        self._attention = VarlenAttention(lengths.tolist(), device)
        self._shares_prefixes = len(self.kept) < len(all_places)
        if self._shares_prefixes:
            self._unpacking = to_device(self.places, device)
            self._repacking = to_device(self.kept, device)

    def attend(self, module: Any, qkv: Sequence[Tensor], options: Mapping[str, Any]) -> Tensor:
        if not self._shares_prefixes:
            return self._attention.attend(module, qkv, options)
        unpacked = [tensor.index_select(0, self._unpacking) for tensor in qkv]
        return self._attention.attend(module, unpacked, options).index_select(0, self._repacking)


def _first_occurrences(
    rows: Sequence[NDArray[np.int64]], starts: NDArray[np.int64], runs: Sequence[int]
) -> NDArray[np.int64]:
    """For each token, the one token that stands for all that end the same prefix."""
    sources = np.arange(starts[-1] + len(rows[-1]))
    # In sorted order, a sequence shares most with the one before it.
    order = sorted(range(len(rows)), key=lambda row: (runs[row], rows[row].tobytes()))
    for previous, row in pairwise(order):
        if runs[previous] == runs[row]:
            shorter = min(len(rows[previous]), len(rows[row]))
            is_equal = rows[previous][:shorter] == rows[row][:shorter]
            shared = np.append(is_equal, False).argmin()
            sources[starts[row] : starts[row] + shared] = sources[starts[previous] : starts[previous] + shared]
    return sources


class VarlenAttention:
    """Causal attention over sequences that lie end to end. Queries, keys and values are tokens × heads × width."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self._lengths = list(lengths)
        self._device = device

    def attend(self, module: Any, qkv: Sequence[Tensor], options: Mapping[str, Any]) -> Tensor:
        """The output of an attention module, given what it passes to transformers' attention interface."""
        qkv = [tensor.to(qkv[-1].dtype) for tensor in qkv]  # under autocast, rotation may widen queries and keys
        if _may_use_flash(module, qkv, options):
            return self.flash(module, qkv, options)
        return self.by_length(module, qkv, options)

    def flash(self, module: Any, qkv: Sequence[Tensor], options: Mapping[str, Any]) -> Tensor:
        """All sequences in one call of torch's variable-length flash attention."""
        window = options.get("sliding_window")
        longest = max(self._lengths)
        tokens_behind = window - 1 if window and window < longest else -1
        attend: Callable[..., Any] = varlen_attn
        output: Tensor = attend(
            *(tensor.contiguous() for tensor in qkv),
            self._boundaries,
            self._boundaries,
            longest,
            longest,
            scale=options.get("scaling"),
            window_size=(tokens_behind, 0),
            **_GROUPED_QUERIES,
        )
        return output

    def by_length(self, module: Any, qkv: Sequence[Tensor], options: Mapping[str, Any]) -> Tensor:
        """The model's own attention, with its soft cap or sinks, on each batch of neighbours of one length."""
        shapes = [(len(list(neighbours)), length) for length, neighbours in groupby(self._lengths)]
        sizes = [count * length for count, length in shapes]
        batches = zip(*(tensor.split(sizes) for tensor in qkv), strict=True)
        outputs = []
        for (count, length), batch in zip(shapes, batches, strict=True):
            mask = _causal_mask(module, length, options.get("sliding_window"), like=qkv[0])
            heads_first = [tensor.unflatten(0, (count, length)).transpose(1, 2) for tensor in batch]
            output, _ = _plain_attention(module, *heads_first, mask, **options)
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    @cached_property
    def _boundaries(self) -> Tensor:
        return to_device([0, *accumulate(self._lengths)], self._device, torch.int32)


def has_flash_attention(queries: Tensor) -> bool:
    return queries.is_cuda and queries.element_size() == 2 and queries.shape[-1] <= 256


def _may_use_flash(module: Any, qkv: Sequence[Tensor], options: Mapping[str, Any]) -> bool:
    if not has_flash_attention(qkv[0]) or not _is_sdpa(module) or options.get("dropout"):
        return False
    shapes = tuple(tensor.shape[1:] for tensor in qkv)
    case = (shapes, qkv[0].dtype, bool(options.get("sliding_window")))
    flash_sample = partial(_sample, VarlenAttention.flash, module, qkv, options)
    plain_sample = partial(_sample, VarlenAttention.by_length, module, qkv, options)
    return passes_self_check("flash attention", case, flash_sample, plain_sample)


def _sample(
    method: Callable[..., Tensor], module: Any, like: Sequence[Tensor], options: Mapping[str, Any]
) -> list[Tensor]:
    """The output and gradients of one of the two ways to attend, on a few random sequences."""
    qkv = [torch.randn(sum(_SAMPLE_LENGTHS), *tensor.shape[1:]).to(tensor).requires_grad_() for tensor in like]
    window = _SAMPLE_WINDOW if options.get("sliding_window") else None
    attention = VarlenAttention(_SAMPLE_LENGTHS, like[0].device)
    output = method(attention, module, qkv, {"scaling": options.get("scaling"), "sliding_window": window})
    return with_gradients(output, qkv)


def _causal_mask(module: Any, length: int, window: int | None, like: Tensor) -> Tensor | None:
    """The additive mask of one sequence. sdpa needs none to be causal."""
    if window and window >= length:
        window = None
    if _is_sdpa(module) and not window:
        return None
    hidden = like.new_full((1, 1, length, length), torch.finfo(like.dtype).min)
    return hidden.triu(1) + hidden.tril(-window) if window else hidden.triu(1)


def _is_sdpa(module: Any) -> bool:
    return bool(module.config._attn_implementation.endswith("sdpa"))


def _plain_attention(module: Any, *arguments: Any, **options: Any) -> Any:
    """The attention that the module had before it was packed."""
    if _is_sdpa(module):
        return AttentionInterface()["sdpa"](module, *arguments, **options)
    return sys.modules[type(module).__module__].eager_attention_forward(module, *arguments, **options)


def _attention(module: Any, queries: Tensor, keys: Tensor, values: Tensor, *mask: Any, **options: Any) -> Any:
    """What transformers calls in a network that has been packed. Without `attend`, it is the plain attention."""
    attend = options.pop("attend", None)
    if attend is None:
        return _plain_attention(module, queries, keys, values, *mask, **options)
    options.pop("attention_mask", None)
    qkv = [tensor.squeeze(0).transpose(0, 1) for tensor in (queries, keys, values)]
    return attend(module, qkv, options)[None], None


for _plain in ("sdpa", "eager"):
    AttentionInterface.register(_PREFIX + _plain, _attention)
    AttentionMaskInterface.register(_PREFIX + _plain, AttentionMaskInterface()[_plain])
