"""Decoding one batch with a transformers model.

`generate` draws a whole batch from one random stream, so a reply would depend on its neighbours. This loop gives
each request its own. It also reads equal prompts and a shared prefix only once, and drops rows as they finish.
"""

import copy
import random
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from sweeps.core import ChatFormat, Decoding, UnitError
from sweeps.core.weights import Network


@torch.inference_mode()
def decode_batch(
    network: Network, chat: ChatFormat, prompts: Sequence[list[int]], seeds: Sequence[int], decoding: Decoding
) -> list[list[int]]:
    """The new tokens of each prompt, with the stop token if it came."""
    device = network.device
    distinct = {prompt: place for place, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
    tokens, mask, cache = _opening(network, list(distinct), chat.end_token)
    places = torch.tensor([distinct[tuple(prompt)] for prompt in prompts], device=device)

    allowed = torch.tensor(chat.first_tokens(decoding.choices), device=device) if decoding.choices else None
    streams = [random.Random(seed) for seed in seeds]
    completions: list[list[int]] = [[] for _ in prompts]
    rows = list(range(len(prompts)))
    for _ in range(decoding.max_new_tokens):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        logits = network(
            input_ids=tokens, attention_mask=mask, position_ids=positions, past_key_values=cache, logits_to_keep=1
        ).logits[places, -1]
        draws = [streams[row].random() for row in rows]
        picked = (
            pick(logits, draws, decoding) if allowed is None else allowed[pick(logits[:, allowed], draws, decoding)]
        )
        for row, token in zip(rows, picked.tolist(), strict=True):
            completions[row].append(token)
        going = [index for index, row in enumerate(rows) if completions[row][-1] not in chat.stop_tokens]
        if not going or decoding.choices:
            break
        if not len(going) == len(rows) == len(mask):
            cache.reorder_cache(places[going])
            rows, picked, mask = [rows[index] for index in going], picked[going], mask[places[going]]
            places = torch.arange(len(rows), device=device)
        tokens, mask = picked[:, None], torch.nn.functional.pad(mask, (0, 1), value=1)
    return completions


def forget_prefixes() -> None:
    """Let go of the networks that have been used."""
    _read_prefix.cache_clear()


def pick(logits: torch.Tensor, draws: Sequence[float], decoding: Decoding) -> torch.Tensor:
    """For each row, the token at which the cumulative probability passes its uniform draw."""
    if logits.isnan().any():
        raise UnitError("the model's output is NaN. Its weights have probably diverged.")
    if decoding.temperature == 0:
        return logits.argmax(-1)
    probabilities = (logits.float() / decoding.temperature).softmax(-1)
    if decoding.top_p < 1:
        ranked, order = probabilities.sort(descending=True)
        ranked = ranked * (ranked.cumsum(-1) - ranked < decoding.top_p)
        probabilities = probabilities.scatter(-1, order, ranked)
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(cumulative, cumulative.new_tensor(draws)[:, None] * cumulative[:, -1:], right=True)[:, 0]


def _opening(
    network: Network, prompts: Sequence[tuple[int, ...]], padding: int
) -> tuple[torch.Tensor, torch.Tensor, DynamicCache]:
    """The tokens still to read, the mask of all tokens, and a cache that holds the prefix that the prompts share."""
    cache = DynamicCache(config=network.config)
    if shared := _shared_length(prompts, cache):
        cache = copy.deepcopy(_read_prefix(network, prompts[0][:shared]))
        cache.reorder_cache(torch.zeros(len(prompts), dtype=torch.long, device=network.device))
    width = max(map(len, prompts))
    tokens = [[padding] * (width - len(prompt)) + list(prompt[shared:]) for prompt in prompts]
    mask = [[1] * shared + [0] * (width - len(prompt)) + [1] * (len(prompt) - shared) for prompt in prompts]
    return torch.tensor(tokens, device=network.device), torch.tensor(mask, device=network.device), cache


@lru_cache(maxsize=2)
def _read_prefix(network: Network, prefix: tuple[int, ...]) -> DynamicCache:
    """Kept between batches, because a judge's examples are far longer than the replies that it grades."""
    cache = DynamicCache(config=network.config)
    network(input_ids=torch.tensor([prefix], device=network.device), past_key_values=cache, logits_to_keep=1)
    return cache


def _shared_length(prompts: Sequence[tuple[int, ...]], cache: DynamicCache) -> int:
    """Padding goes between the prefix and the rest, which only full attention is blind to."""
    if len(prompts) == 1 or any(type(layer) is not DynamicLayer for layer in cache.layers):
        return 0
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))
