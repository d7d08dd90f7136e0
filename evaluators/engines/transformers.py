"""Generation with transformers: any device, one adapter at a time."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Annotated

from pydantic import Field

from sweeps.core import (
    Adapter,
    ChatFormat,
    Decoding,
    Engine,
    Estimate,
    Hardware,
    LogProbability,
    Model,
    PendingReply,
    Reply,
    Request,
    TokenSequence,
    UnitError,
    Workload,
    derive_seed,
)

_GUESSED_CONTEXT_TOKENS = 512
"""The length of a judge's prompt, which is not known until there are replies."""
_SAMPLING_BYTES_PER_LOGIT = 16
_SCORED_TOKENS_PER_ROW = 128
"""Times `batch_size`, the tokens of a pass that scores continuations."""


class TransformersEngine(Engine):
    name = "transformers"
    supports = frozenset({"raw prompts", "stop strings", "top_k", "log-probabilities", "prefills", "tools"})
    restarts_in_place = True

    batch_size: Annotated[int, Field(ge=1)] = 64
    """The number of requests per batch. It changes floating-point rounding, and so can change replies."""

    def estimate_resources(self, model: Model, workload: Workload, hardware: Hardware) -> Estimate:
        """The memory with a full batch of the longest prompt, whose replies all reach their limit."""
        from sweeps.core.weights import size_of

        size = size_of(model)
        batch_tokens = self.batch_size * (workload.context_tokens or _GUESSED_CONTEXT_TOKENS)
        least = size.weight_bytes + size.runtime_bytes(on_gpu=hardware.gpu)
        sampling_bytes = _SAMPLING_BYTES_PER_LOGIT * self.batch_size * size.vocabulary
        peak = least + size.cache_bytes(batch_tokens) + size.working_bytes(batch_tokens) + sampling_bytes
        advice = "Use engine=vllm with a tensor_parallel that splits the model over GPUs, or a smaller model."
        return Estimate(peak, 0 if size.is_quantized else least, advice)

    def start(self, model: Model, workload: Workload) -> "RunningTransformers":
        return RunningTransformers(model, self.batch_size, workload.deterministic)


class RunningTransformers:
    """A loaded transformers model, which switches its adapter when a call asks for another."""

    def __init__(self, model: Model, batch_size: int, deterministic: bool) -> None:
        from sweeps.core.weights import load_network

        self._model = model
        self._batch_size = batch_size
        self._deterministic = deterministic
        self._chat = ChatFormat.of(model)
        self._network = load_network(model)
        self._adapter_digest: str | None = None

    def generate(self, requests: Sequence[Request], decoding: Decoding, adapter: Adapter | None = None) -> list[Reply]:
        from sweeps.models.decoding import decode_batch

        pending = [PendingReply(self._chat, request, decoding) for request in requests]
        self._switch_to(adapter)
        for batch in self._batches(requests, decoding):
            decode_batch(self._network, self._chat, pending[batch], decoding)
        return [reply.reply() for reply in pending]

    def log_probabilities(
        self, sequences: Sequence[TokenSequence], adapter: Adapter | None = None
    ) -> list[LogProbability]:
        """Neighbours share a pass, in which their common prefix stands once."""
        from sweeps.core.weights import TokenBatch

        for sequence in sequences:
            self._chat.check_fits(sequence)
        self._switch_to(adapter)
        scored = []
        for batch in self._batches_by_tokens([sequence for sequence in sequences if sequence.trained_tokens]):
            scored += TokenBatch(self._network, [batch]).log_probabilities()
        if any(math.isnan(log_probability.total) for log_probability in scored):
            raise UnitError("the model's output is NaN. Its weights have probably diverged.")
        remaining = iter(scored)
        certain = LogProbability(0.0, is_greedy=True)  # of a continuation with no tokens
        return [next(remaining) if sequence.trained_tokens else certain for sequence in sequences]

    def close(self) -> None:
        from sweeps.core.weights import unload_networks

        self._network = None
        unload_networks()

    def _switch_to(self, adapter: Adapter | None) -> None:
        from sweeps.core.weights import load_network

        adapter_digest = adapter.digest if adapter else None
        if adapter_digest != self._adapter_digest:
            self._network = load_network(self._model, adapter)
            self._adapter_digest = adapter_digest

    def _batches_by_tokens(self, sequences: Sequence[TokenSequence]) -> Iterator[list[TokenSequence]]:
        batch: list[TokenSequence] = []
        width = 0
        for sequence in sequences:
            width = max(width, len(sequence.tokens))
            if batch and width * (len(batch) + 1) > self._batch_size * _SCORED_TOKENS_PER_ROW:
                yield batch
                batch = []
                width = len(sequence.tokens)
            batch.append(sequence)
        if batch:
            yield batch

    def _batches(self, requests: Sequence[Request], decoding: Decoding) -> list[slice]:
        """Split the requests into batches in the order given, which differs for each pass.

        Greedy replies vary only with their batch. So for them the first batch has a random size: otherwise a suite
        that fits one batch would be batched alike in every pass, and show none of the noise that others will see.
        In float32 they hardly ever vary, and the extra batch would only cost time.
        """
        if not requests:
            return []
        first_size = self._batch_size
        could_vary = self._model.precision != "float32" and not self._deterministic
        if decoding.temperature == 0 and could_vary:
            largest = min(self._batch_size, len(requests))
            first_size = 1 + derive_seed(requests[0].seed, "first batch") % largest
        bounds = [0, *range(first_size, len(requests), self._batch_size), len(requests)]
        return [slice(start, end) for start, end in pairwise(bounds)]
