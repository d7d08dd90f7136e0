"""Log-probabilities from vLLM, with a context that sequences share computed once."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from sweeps.core import LogProbability, TokenSequence

Outputs = Callable[[list[int], Any], AsyncIterator[Any]]
"""Sends vLLM a prompt and its sampling parameters, and yields the request's outputs."""


class Scorer:
    """Scores sequences under one adapter. `config` is the engine's `VllmConfig`."""

    def __init__(self, outputs: Outputs, config: Any) -> None:
        self._outputs = outputs
        self._block_tokens: int = config.cache_config.block_size
        # After a preemption between two chunks, the first model runner would not tell which rows it never filled.
        self._knows_cached_rows = config.use_v2_model_runner or not config.scheduler_config.enable_chunked_prefill

    async def score(self, sequences: Sequence[TokenSequence]) -> list[LogProbability]:
        """The one-token spans after one context share a request. Any other sequence has its own."""
        options: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        for sequence in sequences:
            if sequence.trained_tokens == 1:
                context, token = _context_and_token(sequence)
                options[context].add(token)
        longer = [sequence for sequence in sequences if sequence.trained_tokens > 1]
        of_contexts, of_longer = await asyncio.gather(
            asyncio.gather(*(self._next_tokens(list(context), sorted(tokens)) for context, tokens in options.items())),
            asyncio.gather(*(self._score_spans(sequence) for sequence in longer)),
        )
        by_context = dict(zip(options, of_contexts, strict=True))
        remaining = iter(of_longer)
        scored = []
        for sequence in sequences:
            if sequence.trained_tokens == 0:
                scored.append(LogProbability(0.0, is_greedy=True))
            elif sequence.trained_tokens == 1:
                context, token = _context_and_token(sequence)
                scored.append(by_context[context][token])
            else:
                scored.append(next(remaining))
        return scored

    async def _next_tokens(self, context: list[int], tokens: list[int]) -> dict[int, LogProbability]:
        """How likely each of these tokens is to follow the context."""
        from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS

        scored = {}
        for start in range(0, len(tokens), MAX_LOGPROB_TOKEN_IDS):
            asked = tokens[start : start + MAX_LOGPROB_TOKEN_IDS]
            output = await self._request(context, logprob_token_ids=asked)
            [greedy] = output.outputs[0].token_ids
            [row] = output.outputs[0].logprobs  # its ranks are only places in the list that was asked for
            for token in asked:
                scored[token] = LogProbability(row[token].logprob, is_greedy=token == greedy)
        return scored

    async def _score_spans(self, sequence: TokenSequence) -> LogProbability:
        """The prefix cache holds no logits, so where it reaches into a span, those tokens are asked for again."""
        tokens = sequence.tokens
        positions = _scored_positions(sequence)
        reads_cache = self._knows_cached_rows and positions[0] > self._block_tokens
        scored = await self._prompt_tokens(tokens, positions, reads_cache=reads_cache)
        cached = [position for position in positions if position not in scored]
        if len(cached) * self._block_tokens > len(tokens):  # a request for one token computes up to a block
            scored = await self._prompt_tokens(tokens, positions, reads_cache=False)
        else:
            for position in cached:
                token = tokens[position]
                following = await self._next_tokens(tokens[:position], [token])
                scored[position] = following[token]
        total = sum(scored[position].total for position in positions)
        return LogProbability(total, is_greedy=all(scored[position].is_greedy for position in positions))

    async def _prompt_tokens(
        self, tokens: list[int], positions: list[int], *, reads_cache: bool
    ) -> dict[int, LogProbability]:
        """The log-probability of the token at each of these positions, unless the one before it came from the cache.

        For such tokens, vLLM's first model runner gives rows of uninitialised memory, and its second gives no rows.
        So rows are counted from the end.
        """
        output = await self._request(tokens, prompt_logprobs=0, skip_reading_prefix_cache=not reads_cache)
        rows = output.prompt_logprobs
        last_unscored = max(output.num_cached_tokens, len(tokens) - len(rows))
        scored = {}
        for position in positions:
            if position > last_unscored:
                entry = rows[position - len(tokens)][tokens[position]]
                scored[position] = LogProbability(entry.logprob, is_greedy=entry.rank == 1)
        return scored

    async def _request(self, prompt: list[int], **parameters: Any) -> Any:
        """The output of a request for one greedy token."""
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, max_tokens=1, detokenize=False, **parameters)
        outputs = [output async for output in self._outputs(prompt, sampling)]
        return outputs[-1]


def _scored_positions(sequence: TokenSequence) -> list[int]:
    return [position for start, end in sequence.spans for position in range(start, end)]


def _context_and_token(sequence: TokenSequence) -> tuple[tuple[int, ...], int]:
    """The tokens before a sequence's only scored token, and that token."""
    [position] = _scored_positions(sequence)
    return tuple(sequence.tokens[:position]), sequence.tokens[position]
