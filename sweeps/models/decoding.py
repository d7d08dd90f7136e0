"""Decoders give a batch's next-token logits, step by step, from a KV cache: one for any model, and a quicker one."""

import copy
import random
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from sweeps.models.architecture import Network
from sweeps.models.chat import ChatFormat
from sweeps.models.chat.format import PendingReply
from sweeps.models.packing import PackedBatch, may_pack, run_packed
from sweeps.primitives.errors import UnitError
from sweeps.primitives.records import Decoding

_PLAIN_MODELS = ("llama", "mistral", "qwen2", "qwen3")
"""The model types that `PackedDecoder` serves. A test checks each one's results."""
_GROWTH_TOKENS = 128
_LENGTH_GAP_TOKENS = 48
"""Prompts whose lengths differ by more than this, and by half, get caches of their own."""


class Decoder(Protocol):
    """A batch of prompts that is decoded one token at a time."""

    logits: Tensor
    """The logits of the next token of each active row."""

    def step(self, active_rows: Sequence[int], tokens: Tensor) -> None:
        """Keep only `active_rows`, append one of `tokens` to each, and update `logits`."""


def start_decoding(network: Network, prompts: Sequence[list[int]], pad_token: int, *, reuse_prefix: bool) -> Decoder:
    """Prefill the prompts. `reuse_prefix` keeps their shared prefix for later batches, which suits one-step replies."""
    if has_plain_attention(network) and not reuse_prefix:
        return PackedDecoder(network, prompts)
    return PaddedDecoder(network, prompts, pad_token)


def has_plain_attention(network: Network) -> bool:
    config = network.config
    has_window = getattr(config, "sliding_window", None)
    return config.model_type in _PLAIN_MODELS and not has_window and may_pack(network)


class PaddedDecoder:
    """A decoder on transformers' cache. It prefills equal prompts once, and a shared prefix once for many batches."""

    def __init__(self, network: Network, prompts: Sequence[list[int]], padding: int) -> None:
        distinct = {prompt: place for place, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        self._network, self._cache = network, DynamicCache(config=network.config)
        if shared := _shared_prefix_length(list(distinct), self._cache):
            self._cache = copy.deepcopy(_prefix_cache(network, tuple(prompts[0][:shared])))
            self._cache.reorder_cache(torch.zeros(len(distinct), dtype=torch.long, device=network.device))
        width = max(map(len, prompts))
        tokens = [[padding] * (width - len(prompt)) + list(prompt[shared:]) for prompt in distinct]
        mask = [[1] * shared + [0] * (width - len(prompt)) + [1] * (len(prompt) - shared) for prompt in distinct]
        self._mask = torch.tensor(mask, device=network.device)
        self._places = torch.tensor([distinct[tuple(prompt)] for prompt in prompts], device=network.device)
        self._forward(torch.tensor(tokens, device=network.device))

    def step(self, active_rows: Sequence[int], tokens: Tensor) -> None:
        if not len(active_rows) == len(self._places) == len(self._mask):
            kept = self._places[list(active_rows)]
            self._cache.reorder_cache(kept)
            self._mask, self._places = self._mask[kept], torch.arange(len(active_rows), device=kept.device)
        self._mask = pad(self._mask, (0, 1), value=1)
        self._forward(tokens[:, None])

    def _forward(self, tokens: Tensor) -> None:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        inputs = {"input_ids": tokens, "attention_mask": self._mask, "position_ids": positions}
        self.logits = self._network(**inputs, past_key_values=self._cache, logits_to_keep=1).logits[self._places, -1]


class PackedDecoder:
    """A decoder that prefills without padding, and never copies its cache for a new token or a finished row."""

    def __init__(self, network: Network, prompts: Sequence[list[int]]) -> None:
        self._network, device = network, network.device
        packing, lengths = PackedBatch(prompts, device), [len(prompt) for prompt in prompts]
        self._positions = torch.tensor(lengths, device=device) - 1
        self._caches = [_KVCache(rows, lengths[rows[-1]], device) for rows in _group_by_length(lengths)]

        def places_of(cache: _KVCache) -> Tensor:
            """Rows × positions. Past its end a row repeats its last token, which the cache's mask hides."""
            rows = cache.rows.tolist()
            positions = np.minimum(np.arange(cache.width), np.array(lengths)[rows, None] - 1)
            return torch.tensor(packing.places[packing.starts[rows, None] + positions], device=device)

        places = [places_of(cache) for cache in self._caches]

        def attend(module: Any, parts: Sequence[Tensor], options: Mapping[str, Any]) -> Tensor:
            keys_and_values = torch.stack(list(parts[1:]), 1)
            for cache, own in zip(self._caches, places, strict=True):
                cache.layers.append(keys_and_values[own].permute(0, 2, 3, 1, 4).contiguous())
            return packing.attend(module, parts, options)

        last = torch.tensor(packing.places[packing.starts + lengths - 1], device=device)
        self.logits = run_packed(network, packing.tokens, packing.positions, attend, logits_to_keep=last)

    def step(self, active_rows: Sequence[int], tokens: Tensor) -> None:
        if len(active_rows) < len(self._positions):
            renumbered = {old: new for new, old in enumerate(active_rows)}
            self._caches = [cache for cache in self._caches if cache.keep(renumbered)]
        self._positions = self._positions[list(active_rows)] + 1
        for cache in self._caches:
            cache.prepare(self._positions)
        self.logits = run_packed(self._network, tokens, self._positions, self._attend)

    def _attend(self, module: Any, parts: Sequence[Tensor], options: Mapping[str, Any]) -> Tensor:
        queries, layer, scale = parts[0], module.layer_idx, options.get("scaling")
        outputs, keys_and_values = torch.empty_like(queries), torch.stack(list(parts[1:]), 1)
        for cache in self._caches:
            outputs[cache.rows] = cache.attend(layer, queries[cache.rows], keys_and_values[cache.rows], scale)
        return outputs


class _KVCache:
    """The cache of some rows of a batch: each layer's rows × (keys, values) × heads × positions × width."""

    def __init__(self, rows: list[int], width: int, device: torch.device) -> None:
        self.rows, self.width = torch.tensor(rows, device=device), width
        self.layers: list[Tensor] = []

    def keep(self, renumbered: dict[int, int]) -> bool:
        """Drop finished rows, by moving the last row into each gap. Returns whether any row is left."""
        rows = self.rows.tolist()
        for place in reversed([place for place, row in enumerate(rows) if row not in renumbered]):
            for layer in self.layers:
                layer[place] = layer[len(rows) - 1]
            rows[place] = rows[-1]
            rows.pop()
        self.rows = self.rows.new_tensor([renumbered[row] for row in rows])
        return bool(rows)

    def prepare(self, positions: Tensor) -> None:
        self._positions, self._places = positions[self.rows], torch.arange(len(self.rows), device=positions.device)
        self.width = int(self._positions.max()) + 1
        if self.width > self.layers[0].shape[3]:
            for number, layer in enumerate(self.layers):
                self.layers[number] = pad(layer[: len(self.rows)], (0, 0, 0, _GROWTH_TOKENS))
        self._mask = torch.arange(self.width, device=positions.device) <= self._positions.view(-1, 1, 1, 1)

    def attend(self, layer: int, queries: Tensor, keys_and_values: Tensor, scale: float | None) -> Tensor:
        self.layers[layer][self._places, :, :, self._positions] = keys_and_values
        keys, values = self.layers[layer][: len(queries), :, :, : self.width].unbind(1)
        grouped = queries.unflatten(1, (keys.shape[1], -1))  # the heads that share keys read them once
        return scaled_dot_product_attention(grouped, keys, values, self._mask, scale=scale).flatten(1, 2)


def forget_prefixes() -> None:
    """Drop the cached prefixes, which hold on to their networks."""
    _prefix_cache.cache_clear()


def _group_by_length(lengths: Sequence[int]) -> list[list[int]]:
    groups: list[list[int]] = []
    for row in sorted(range(len(lengths)), key=lengths.__getitem__):
        if not groups or lengths[row] > max(1.5 * lengths[groups[-1][0]], lengths[groups[-1][0]] + _LENGTH_GAP_TOKENS):
            groups.append([])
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
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))


@torch.inference_mode()
def decode_batch(network: Network, chat: ChatFormat, replies: Sequence[PendingReply], decoding: Decoding) -> None:
    """Generate tokens for each reply until it is finished."""
    # Choosing a label takes one step, so most of its cost is the judge's long shared prefix.
    prompts = [reply.prompt for reply in replies]
    decoder = start_decoding(network, prompts, chat.end_token, reuse_prefix=bool(decoding.choices))
    allowed = torch.tensor(chat.first_tokens(decoding.choices), device=network.device) if decoding.choices else None
    active = [(reply, random.Random(reply.seed)) for reply in replies]
    while True:
        logits, draws = decoder.logits, [stream.random() for _, stream in active]
        if allowed is None:
            tokens = pick(logits, draws, decoding)
        else:
            tokens = allowed[pick(logits[:, allowed], draws, decoding)]
        for (reply, _), token in zip(active, tokens.tolist(), strict=True):
            reply.add([token])
        unfinished = [row for row, (reply, _) in enumerate(active) if not reply.is_finished]
        if not unfinished:
            return
        active = [active[row] for row in unfinished]
        decoder.step(unfinished, tokens[unfinished])


def pick(logits: torch.Tensor, draws: Sequence[float], decoding: Decoding) -> torch.Tensor:
    """Sample a token for each row by inverse CDF: where the cumulative probability passes the row's uniform draw."""
    if logits.isnan().any():
        raise UnitError("the model's output is NaN. Its weights have probably diverged.")
    if decoding.temperature == 0:
        return logits.argmax(-1)
    if decoding.top_k and decoding.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(decoding.top_k).values[:, -1:], -torch.inf)
    probabilities = (logits.float() / decoding.temperature).softmax(-1)
    if decoding.top_p < 1:
        ranked, order = probabilities.sort(descending=True)
        ranked = ranked * (ranked.cumsum(-1) - ranked < decoding.top_p)
        probabilities = probabilities.scatter(-1, order, ranked)
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(cumulative, cumulative.new_tensor(draws)[:, None] * cumulative[:, -1:], right=True)[:, 0]
