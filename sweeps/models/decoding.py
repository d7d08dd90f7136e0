"""Decoding a batch with a transformers model: the loop, its sampling, and two kinds of KV cache.

`generate` samples a whole batch from one random stream, so a reply would depend on its neighbours. This loop gives
each request its own stream. It also drops rows as they finish.
"""

import copy
import random
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from sweeps.models.architecture import Network, has_llama_layers
from sweeps.models.chat import ChatFormat
from sweeps.models.chat.format import PendingReply
from sweeps.models.chat.training_rows import shared_length
from sweeps.models.device import to_device
from sweeps.models.packing import PackedBatch, may_pack, run_packed
from sweeps.primitives.errors import UnitError
from sweeps.primitives.records import Decoding

GROWTH_TOKENS = 128
"""How many places a cache gains when it is full."""
_SAMPLED_AT_ONCE = 2**18
"""The most logits that a CPU samples from at once. More would fall out of its cache, and be paged in anew."""
_LENGTH_GAP_TOKENS = 48
"""Prompts whose lengths differ by more than this, and by half, get caches of their own."""


class Decoder(Protocol):
    """A batch of prompts that is decoded one token at a time."""

    logits: Tensor
    """The logits of the next token of each active row."""

    def step(self, active_rows: Sequence[int], tokens: Tensor) -> None:
        """Keep only `active_rows`, append one of `tokens` to each, and update `logits`."""


@torch.inference_mode()
def decode_batch(network: Network, chat: ChatFormat, replies: Sequence[PendingReply], decoding: Decoding) -> None:
    """Generate tokens for each reply until it is finished."""
    # Choosing a label takes one step, so most of its cost is the judge's long shared prefix.
    prompts = [reply.prompt for reply in replies]
    decoder = start_decoding(network, prompts, chat.end_token, reuse_prefix=bool(decoding.choices))
    allowed = None
    if decoding.choices:
        allowed = torch.tensor(chat.first_tokens(decoding.choices), device=network.device)
    streams = [random.Random(reply.seed) for reply in replies]
    while True:
        draws = [stream.random() for stream in streams]
        if allowed is None:
            tokens = pick(decoder.logits, draws, decoding)
        else:
            tokens = allowed[pick(decoder.logits[:, allowed], draws, decoding)]
        for reply, token in zip(replies, tokens.tolist(), strict=True):
            reply.add([token])
        unfinished = [row for row, reply in enumerate(replies) if not reply.is_finished]
        if not unfinished:
            return
        replies = [replies[row] for row in unfinished]
        streams = [streams[row] for row in unfinished]
        decoder.step(unfinished, tokens[to_device(unfinished, tokens.device)])


def pick(logits: Tensor, draws: Sequence[float], decoding: Decoding) -> Tensor:
    """Sample a token for each row by inverse CDF: where the cumulative probability passes the row's uniform draw."""
    if logits.isnan().any():
        raise UnitError("the model's output is NaN. Its weights have probably diverged.")
    if decoding.temperature == 0:
        return logits.argmax(-1)
    rows_at_once = max(_SAMPLED_AT_ONCE // logits.shape[-1], 1) if logits.is_cpu else len(logits)
    starts = range(0, len(logits), rows_at_once)
    parts = [_sample(logits[at : at + rows_at_once], draws[at : at + rows_at_once], decoding) for at in starts]
    return torch.cat(parts)


def _sample(logits: Tensor, draws: Sequence[float], decoding: Decoding) -> Tensor:
    if decoding.top_k and decoding.top_k < logits.shape[-1]:
        least_kept = logits.topk(decoding.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < least_kept, -torch.inf)
    probabilities = (logits.float() / decoding.temperature).softmax(-1)
    if decoding.top_p < 1:
        probabilities = _nucleus(probabilities, decoding.top_p)
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    thresholds = cumulative.new_tensor(draws)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, thresholds, right=True)[:, 0]


def _nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    """Zero for all but the likeliest tokens that together hold `top_p` (Holtzman et al. 2020)."""
    ranked, order = probabilities.sort(descending=True)
    of_likelier = ranked.cumsum(-1) - ranked
    return probabilities.scatter(-1, order, ranked.masked_fill(of_likelier >= top_p, 0))


def start_decoding(network: Network, prompts: Sequence[list[int]], pad_token: int, *, reuse_prefix: bool) -> Decoder:
    """Prefill the prompts. `reuse_prefix` keeps their shared prefix for later batches, which suits one-step replies."""
    if has_plain_attention(network) and not reuse_prefix:
        return PackedDecoder(network, prompts)
    return PaddedDecoder(network, prompts, pad_token)


def has_plain_attention(network: Network) -> bool:
    return has_llama_layers(network.config) and may_pack(network)


class PaddedDecoder:
    """A decoder on transformers' cache. It prefills equal prompts once, and a shared prefix once for many batches."""

    def __init__(self, network: Network, prompts: Sequence[list[int]], padding: int) -> None:
        device = network.device
        distinct = list(dict.fromkeys(tuple(prompt) for prompt in prompts))
        self._network = network
        self._cache = DynamicCache(config=network.config)
        shared = _shared_prefix_length(distinct, self._cache)
        if shared:
            self._cache = copy.deepcopy(_prefix_cache(network, distinct[0][:shared]))
            self._cache.reorder_cache(torch.zeros(len(distinct), dtype=torch.long, device=device))  # one for each row

        width = max(len(prompt) for prompt in prompts)
        tokens = []
        mask = []
        for prompt in distinct:
            rest = list(prompt[shared:])
            pad_count = width - len(prompt)
            tokens.append([padding] * pad_count + rest)
            mask.append([1] * shared + [0] * pad_count + [1] * len(rest))
        self._mask = torch.tensor(mask, device=device)
        row_of = {prompt: row for row, prompt in enumerate(distinct)}
        self._cache_rows = torch.tensor([row_of[tuple(prompt)] for prompt in prompts], device=device)
        """Each active row's row in the cache. Until the first step, equal prompts share one."""
        self._forward(torch.tensor(tokens, device=device))

    def step(self, active_rows: Sequence[int], tokens: Tensor) -> None:
        has_finished_rows = len(active_rows) < len(self._cache_rows)
        has_shared_rows = len(self._mask) < len(self._cache_rows)
        if has_finished_rows or has_shared_rows:
            kept = self._cache_rows[list(active_rows)]
            self._cache.reorder_cache(kept)
            self._mask = self._mask[kept]
            self._cache_rows = torch.arange(len(active_rows), device=kept.device)
        self._mask = pad(self._mask, (0, 1), value=1)
        self._forward(tokens[:, None])

    def _forward(self, tokens: Tensor) -> None:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)
        output = self._network(
            input_ids=tokens,
            attention_mask=self._mask,
            position_ids=positions[:, -tokens.shape[1] :],
            past_key_values=self._cache,
            logits_to_keep=1,
        )
        self.logits = output.logits[self._cache_rows, -1]


class PackedDecoder:
    """A decoder that prefills without padding, and never copies its cache for a new token or a finished row."""

    def __init__(self, network: Network, prompts: Sequence[list[int]]) -> None:
        self._network = network
        self._device = device = network.device
        packing = PackedBatch(prompts, device)
        lengths = np.array([len(prompt) for prompt in prompts])
        self._positions = lengths - 1
        self._caches = [_KVCache(np.array(rows), device) for rows in _group_by_length(lengths.tolist())]

        def places_of(cache: _KVCache) -> Tensor:
            """Rows × positions. Past its end a row repeats its last token, which the cache's mask hides."""
            last_positions = self._positions[cache.rows, None]
            positions = np.minimum(np.arange(last_positions.max() + 1), last_positions)
            return to_device(packing.places[packing.starts[cache.rows, None] + positions], device)

        places = [places_of(cache) for cache in self._caches]

        def attend(module: Any, parts: Sequence[Tensor], options: Mapping[str, Any]) -> Tensor:
            _, keys, values = parts
            keys_and_values = torch.stack([keys, values], 1)
            for cache, cache_places in zip(self._caches, places, strict=True):
                cache.layers.append(keys_and_values[cache_places].permute(0, 2, 3, 1, 4).contiguous())
            return packing.attend(module, parts, options)

        last = to_device(packing.places[packing.starts + lengths - 1], device)
        self.logits = run_packed(network, packing.tokens, packing.positions, attend, logits_to_keep=last)

    def step(self, active_rows: Sequence[int], tokens: Tensor) -> None:
        if len(active_rows) < len(self._positions):
            renumbered = np.full(len(self._positions), -1)
            renumbered[active_rows] = np.arange(len(active_rows))
            self._caches = [cache for cache in self._caches if cache.keep(renumbered)]
        self._positions = self._positions[active_rows] + 1
        for cache in self._caches:
            cache.prepare(self._positions[cache.rows])
        # The pass takes the rows in the caches' order, so that each cache's are side by side.
        order = np.concatenate([cache.rows for cache in self._caches])
        positions = to_device(self._positions[order], self._device)
        in_order = tokens[to_device(order, self._device)]
        restored = to_device(order.argsort(), self._device)
        self.logits = run_packed(self._network, in_order, positions, self._attend, logits_to_keep=restored)

    def _attend(self, module: Any, parts: Sequence[Tensor], options: Mapping[str, Any]) -> Tensor:
        queries, keys, values = parts
        sizes = [len(cache.rows) for cache in self._caches]
        keys_and_values = torch.stack([keys, values], 1).split_with_sizes(sizes)
        outputs = []
        for cache, asking, new in zip(self._caches, queries.split_with_sizes(sizes), keys_and_values, strict=True):
            outputs.append(cache.attend(module.layer_idx, asking, new, options.get("scaling")))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


class _KVCache:
    """The cache of some rows of a batch: each layer's rows × (keys, values) × heads × positions × width."""

    def __init__(self, rows: NDArray[np.int64], device: torch.device) -> None:
        self.rows = rows
        self.layers: list[Tensor] = []
        self._device = device

    def keep(self, renumbered: NDArray[np.int64]) -> bool:
        """Drop the rows whose new number is -1, by moving the last rows into the gaps. Returns whether any is left."""
        rows = renumbered[self.rows]
        is_kept = rows >= 0
        count = int(is_kept.sum())
        gaps = np.flatnonzero(~is_kept[:count])
        moved = count + np.flatnonzero(is_kept[count:])
        if len(gaps):
            rows[gaps] = rows[moved]
            targets = to_device(gaps, self._device)
            sources = to_device(moved, self._device)
            for layer in self.layers:
                layer[targets] = layer[sources]
        self.rows = rows[:count]
        return count > 0

    def prepare(self, positions: NDArray[np.int64]) -> None:
        """Make room for the next token of each row, at its position."""
        self._positions = to_device(positions, self._device)
        self._slots = torch.arange(len(self.rows), device=self._device)
        self._width = int(positions.max()) + 1
        if self._width > self.layers[0].shape[3]:
            for number, layer in enumerate(self.layers):
                self.layers[number] = pad(layer[: len(self.rows)], (0, 0, 0, GROWTH_TOKENS))
        is_future = torch.arange(self._width, device=self._device) > self._positions.view(-1, 1, 1, 1)
        self._mask = self.layers[0].new_zeros(is_future.shape).masked_fill_(is_future, -torch.inf)

    def attend(self, layer: int, queries: Tensor, keys_and_values: Tensor, scale: float | None) -> Tensor:
        self.layers[layer][self._slots, :, :, self._positions] = keys_and_values
        keys, values = self.layers[layer][: len(self.rows), :, :, : self._width].unbind(1)
        grouped = queries.unflatten(1, (keys.shape[1], -1))  # the heads that share keys read them once
        return scaled_dot_product_attention(grouped, keys, values, self._mask, scale=scale).flatten(1, 2)


def forget_prefixes() -> None:
    """Drop the cached prefixes, which hold on to their networks."""
    _prefix_cache.cache_clear()


def _group_by_length(lengths: Sequence[int]) -> list[list[int]]:
    """The rows, in groups of like length. Each group is in order of length."""
    groups: list[list[int]] = []
    longest_allowed = -1.0
    for row in sorted(range(len(lengths)), key=lambda row: lengths[row]):
        if lengths[row] > longest_allowed:
            groups.append([])
            longest_allowed = max(1.5 * lengths[row], lengths[row] + _LENGTH_GAP_TOKENS)
        groups[-1].append(row)
    return groups


@lru_cache(maxsize=2)
def _prefix_cache(network: Network, prefix: tuple[int, ...]) -> DynamicCache:
    """The KV cache of a prefix. It is kept between batches, because a judge's few-shot examples are long."""
    cache = DynamicCache(config=network.config)
    network(input_ids=torch.tensor([prefix], device=network.device), past_key_values=cache, logits_to_keep=1)
    return cache


def _shared_prefix_length(prompts: Sequence[tuple[int, ...]], cache: DynamicCache) -> int:
    """The length of the prefix to cache. Padding goes behind it, which only full attention is blind to."""
    if len(prompts) == 1 or any(type(layer) is not DynamicLayer for layer in cache.layers):
        return 0
    # Each prompt keeps a token of its own, whose logits are wanted.
    return min(shared_length(prompts[0], prompt[:-1]) for prompt in prompts)
