"""Decoding one batch with a transformers model.

`generate` draws a whole batch from one random stream, so a reply would depend on its neighbours. This loop gives
each request its own. It also reads a prefix that all prompts share only once, and drops rows as they finish.
"""

import random
from collections.abc import Sequence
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
    cache = DynamicCache(config=network.config)
    shared = _shared_length(prompts, cache)
    if shared:
        network(input_ids=torch.tensor([prompts[0][:shared]], device=device), past_key_values=cache, logits_to_keep=1)
        cache.reorder_cache(torch.zeros(len(prompts), dtype=torch.long, device=device))
    width = max(map(len, prompts))
    tokens = torch.tensor([[chat.end_token] * (width - len(p)) + p[shared:] for p in prompts], device=device)
    mask = torch.tensor(
        [[1] * shared + [0] * (width - len(p)) + [1] * (len(p) - shared) for p in prompts], device=device
    )

    allowed = torch.tensor(chat.first_tokens(decoding.choices), device=device) if decoding.choices else None
    streams = [random.Random(seed) for seed in seeds]
    completions: list[list[int]] = [[] for _ in prompts]
    rows = list(range(len(prompts)))
    for _ in range(1 if decoding.choices else decoding.max_new_tokens):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        logits = network(
            input_ids=tokens, attention_mask=mask, position_ids=positions, past_key_values=cache, logits_to_keep=1
        ).logits[:, -1]
        draws = [streams[row].random() for row in rows]
        picked = (
            pick(logits, draws, decoding) if allowed is None else allowed[pick(logits[:, allowed], draws, decoding)]
        )
        for row, token in zip(rows, picked.tolist(), strict=True):
            completions[row].append(token)
        going = [index for index, row in enumerate(rows) if completions[row][-1] not in chat.stop_tokens]
        if not going:
            break
        if len(going) < len(rows):
            keep = torch.tensor(going, device=device)
            cache.reorder_cache(keep)
            rows, picked, mask = [rows[index] for index in going], picked[keep], mask[keep]
        tokens, mask = picked[:, None], torch.nn.functional.pad(mask, (0, 1), value=1)
    return completions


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


def _shared_length(prompts: Sequence[list[int]], cache: DynamicCache) -> int:
    """Padding goes between the prefix and the rest, which only full attention is blind to."""
    if len(prompts) == 1 or any(type(layer) is not DynamicLayer for layer in cache.layers):
        return 0
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))
