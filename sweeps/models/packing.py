"""Several sequences as one row of tokens, with no padding, and with a prefix that they share only once.

All but attention works token by token, so only attention needs to know where each sequence begins.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from sweeps.models.attention import Sequences, plain_attention
from sweeps.models.device import to_device

Attend = Callable[[Any, Sequence[Tensor], Mapping[str, Any]], Tensor]
"""From an attention module, its queries, keys and values (tokens × heads × width) and its options, to its output."""

_PREFIX = "steady_sweeps_"
_LEAST_SHARED = 0.05
"""The fraction of tokens that sharing prefixes must save, to pay for the copies that attention then needs."""


class PackedBatch:
    """Sequences in one row, in the order given."""

    def __init__(self, sequences: Sequence[ArrayLike], device: torch.device, runs: Sequence[int] = ()) -> None:
        """`runs` gives a number for each sequence. Only those with equal numbers share a prefix."""
        rows = [np.asarray(sequence, np.int64) for sequence in sequences]
        lengths = np.array([len(row) for row in rows])
        self.starts = lengths.cumsum() - lengths
        """Where each sequence begins, if none shares a token."""
        everywhere = np.arange(lengths.sum())
        source = _first_occurrences(rows, self.starts, runs or [0] * len(rows))
        if (source != everywhere).mean() < _LEAST_SHARED:
            source = everywhere
        self.kept = np.flatnonzero(source == everywhere)
        """The tokens that stand in the packed row."""
        self.places = np.searchsorted(self.kept, source)
        """Where each token of each sequence is in the packed row."""
        self.tokens = to_device(np.concatenate(rows)[self.kept], device)
        self.positions = to_device((everywhere - self.starts.repeat(lengths))[self.kept], device)
        self._sequences = Sequences(lengths.tolist(), device)
        is_shared = len(self.kept) < len(everywhere)
        self._unpacking = (to_device(self.places, device), to_device(self.kept, device)) if is_shared else None

    def attend(self, module: Any, parts: Sequence[Tensor], options: Mapping[str, Any]) -> Tensor:
        if self._unpacking is None:
            return self._sequences.attend(module, parts, options)
        places, kept = self._unpacking
        unpacked = [part.index_select(0, places) for part in parts]
        return self._sequences.attend(module, unpacked, options).index_select(0, kept)


def may_pack(network: Any) -> bool:
    """Whether a network says that its tokens meet only in causal attention, perhaps within a sliding window."""
    config = network.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    adapters = getattr(network, "peft_config", {}).values()
    return (
        network._supports_attention_backend
        and config._attn_implementation.removeprefix(_PREFIX) in ("sdpa", "eager")
        and kinds <= {"full_attention", "sliding_attention"}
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


def _first_occurrences(
    rows: Sequence[NDArray[np.int64]], starts: NDArray[np.int64], runs: Sequence[int]
) -> NDArray[np.int64]:
    """For each token, the one token that stands for all that end the same prefix."""
    source = np.arange(starts[-1] + len(rows[-1]))
    # In sorted order, a sequence shares most with the one before it.
    for before, row in pairwise(sorted(range(len(rows)), key=lambda row: (runs[row], rows[row].tobytes()))):
        if runs[before] == runs[row]:
            both = min(len(rows[before]), len(rows[row]))
            shared = np.append(rows[before][:both] == rows[row][:both], False).argmin()
            source[starts[row] : starts[row] + shared] = source[starts[before] : starts[before] + shared]
    return source


def _attention(module: Any, queries: Tensor, keys: Tensor, values: Tensor, *mask: Any, **options: Any) -> Any:
    if (attend := options.pop("attend", None)) is None:
        return plain_attention(module, queries, keys, values, *mask, **options)
    options.pop("attention_mask", None)
    parts = [tensor.squeeze(0).transpose(0, 1) for tensor in (queries, keys, values)]
    return attend(module, parts, options)[None], None


for _plain in ("sdpa", "eager"):
    AttentionInterface.register(_PREFIX + _plain, _attention)
    AttentionMaskInterface.register(_PREFIX + _plain, AttentionMaskInterface()[_plain])
