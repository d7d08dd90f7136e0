"""Generation with transformers: any device, one adapter at a time."""

import gc
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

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
    torch_device,
)

if TYPE_CHECKING:
    from sweeps.core.weights import ModelSize

_GUESSED_CONTEXT_TOKENS = 512
"""The length of a judge's prompt, which is not known until there are replies."""
_SAMPLING_BYTES_PER_LOGIT = 16
_SCORED_TOKENS_PER_ROW = 128
"""Times `batch_size`, the tokens of a pass that scores continuations."""
_FIXED_BATCH_SIZE = 64
"""What stands for the default `batch_size` where the memory has no say."""
_MOST_ROWS = 1024
_CPU_BATCH_BYTES = 2 * 2**30
"""It does not depend on the free memory, so that a CPU gives the same replies twice."""
_USABLE_SHARE = 0.8
_HOST_LAYER_S = {"fused": 0.3e-3, "plain": 0.8e-3}
"""The host's time for one layer of a decoding step, with an adapter."""


class TransformersEngine(Engine):
    name = "transformers"
    supports = frozenset({"raw prompts", "stop strings", "top_k", "log-probabilities", "prefills", "tools"})
    restarts_in_place = True
    joins_blocks = True

    batch_size: Annotated[int, Field(ge=1)] | None = None
    """The most requests per batch. It changes floating-point rounding, and so can change replies. Default: what a GPU's
    free memory holds, or 2 GiB on a CPU, and 64 if `deterministic`. It is halved if memory runs out."""

    def to_config(self, *, keyed_only: bool = False) -> dict[str, Any]:
        """The size that the memory gives differs from one machine to the next, so the default has one fixed key."""
        config = super().to_config(keyed_only=keyed_only)
        return {**config, "batch_size": self.batch_size or _FIXED_BATCH_SIZE} if keyed_only else config

    def estimate_resources(self, model: Model, workload: Workload, hardware: Hardware) -> Estimate:
        """The memory with a full batch of the longest prompt, whose replies all reach their limit."""
        from sweeps.core.weights import size_of

        size = size_of(model)
        tokens = workload.context_tokens or _GUESSED_CONTEXT_TOKENS
        least = size.weight_bytes + size.runtime_bytes(on_gpu=hardware.gpu)
        row_bytes = _row_bytes(size, tokens, tokens)
        room_bytes = _USABLE_SHARE * (hardware.memory_bytes - least) if hardware.gpu else _CPU_BATCH_BYTES
        rows = self._fixed_rows(workload) or _rows_within(room_bytes, row_bytes)
        advice = "Use engine=vllm with a tensor_parallel that splits the model over GPUs, or a smaller model."
        host_s = size.layers * _HOST_LAYER_S["fused" if size.has_fused_layers else "plain"]
        return Estimate(
            peak_bytes=least + rows * row_bytes,
            least_bytes=0 if size.is_quantized else least,
            advice=advice,
            token_seconds=size.decoding_seconds(hardware.rates, rows, tokens, host_s),
            prompt_token_seconds=size.forward_seconds(hardware.rates),
        )

    def start(self, model: Model, workload: Workload) -> "RunningTransformers":
        gpu_share = min(self.resources.gpus or 1, 1)
        return RunningTransformers(model, self._fixed_rows(workload), workload.deterministic, gpu_share)

    def _fixed_rows(self, workload: Workload) -> int | None:
        return self.batch_size or (_FIXED_BATCH_SIZE if workload.deterministic else None)


def _row_bytes(size: "ModelSize", prompt_tokens: int, cached_tokens: int) -> int:
    """The memory of one request in a batch: its cache, its prefill, and the sampling of its next token."""
    sampling_bytes = _SAMPLING_BYTES_PER_LOGIT * size.vocabulary
    return size.cache_bytes(cached_tokens) + size.working_bytes(prompt_tokens) + sampling_bytes


def _rows_within(room_bytes: float, row_bytes: int) -> int:
    return max(min(int(room_bytes // row_bytes), _MOST_ROWS), 1)


class RunningTransformers:
    """A loaded transformers model, which switches its adapter when a call asks for another."""

    def __init__(self, model: Model, batch_size: int | None, deterministic: bool, gpu_share: float) -> None:
        self._model = model
        self._batch_size = batch_size
        self._deterministic = deterministic
        self._gpu_share = gpu_share
        self._most_bytes = math.inf
        """The size of a batch that is known to be safe, once one has run out of memory."""
        self._chat = ChatFormat.of(model)
        self._load(None)

    def generate(self, requests: Sequence[Request], decoding: Decoding, adapter: Adapter | None = None) -> list[Reply]:
        pending = [PendingReply(self._chat, request, decoding) for request in requests]
        self._switch_to(adapter)
        if not pending:
            return []
        row_bytes = self._bytes_of_longest(pending, decoding)
        start = 0
        while start < len(pending):
            rows = self._batch_size or _rows_within(self._room_bytes(), row_bytes)
            if rows * row_bytes > self._most_bytes:
                rows = _rows_within(self._most_bytes, row_bytes)
            if start == 0:
                rows = self._first_size(requests, decoding, rows)
            batch = pending[start : start + rows]
            if self._decode(batch, decoding):
                start += rows
            else:
                self._most_bytes = len(batch) // 2 * row_bytes
                again = requests[start : start + rows]
                pending[start : start + rows] = [PendingReply(self._chat, request, decoding) for request in again]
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
        if (adapter.digest if adapter else None) != self._adapter_digest:
            self._load(adapter)

    def _load(self, adapter: Adapter | None) -> None:
        from sweeps.core.weights import load_network
        from sweeps.models.fused_layers import fuse_layers

        network = load_network(self._model, adapter)
        if adapter is None or adapter.is_plain:
            fuse_layers(network)
        self._network = network
        self._adapter_digest = adapter.digest if adapter else None

    def _decode(self, batch: Sequence[PendingReply], decoding: Decoding) -> bool:
        """Finish these replies. Returns False if memory ran out, and a smaller batch could fit."""
        import torch

        from sweeps.models.decoding import decode_batch

        try:
            decode_batch(self._network, self._chat, batch, decoding)
        except torch.OutOfMemoryError:
            if len(batch) == 1 or self._deterministic:
                raise
        else:
            return True
        gc.collect()
        torch.cuda.empty_cache()
        return False

    def _bytes_of_longest(self, pending: Sequence[PendingReply], decoding: Decoding) -> int:
        from sweeps.core.weights import size_of
        from sweeps.models.decoding import GROWTH_TOKENS

        longest = max(len(reply.prompt) for reply in pending)
        return _row_bytes(size_of(self._model), longest, longest + decoding.reply_tokens + GROWTH_TOKENS)

    def _room_bytes(self) -> float:
        """The memory that a batch may take now."""
        import torch

        if torch_device() != "cuda":
            return _CPU_BATCH_BYTES
        free, total = torch.cuda.mem_get_info()
        held = torch.cuda.memory_allocated()
        reusable = torch.cuda.memory_reserved() - held
        return _USABLE_SHARE * min(free + reusable, self._gpu_share * total - held)

    def _batches_by_tokens(self, sequences: Sequence[TokenSequence]) -> Iterator[list[TokenSequence]]:
        most_tokens = (self._batch_size or _FIXED_BATCH_SIZE) * _SCORED_TOKENS_PER_ROW
        batch: list[TokenSequence] = []
        width = 0
        for sequence in sequences:
            width = max(width, len(sequence.tokens))
            if batch and width * (len(batch) + 1) > most_tokens:
                yield batch
                batch = []
                width = len(sequence.tokens)
            batch.append(sequence)
        if batch:
            yield batch

    def _first_size(self, requests: Sequence[Request], decoding: Decoding, rows: int) -> int:
        """The size of a call's first batch, where the others have `rows`.

        Greedy replies vary only with their batch. So for them the first batch has a random size: otherwise a suite
        that fits one batch would be batched alike in every pass, and show none of the noise that others will see.
        In float32 they hardly ever vary, and the extra batch would only cost time.
        """
        could_vary = self._model.precision != "float32" and not self._deterministic
        if decoding.temperature > 0 or not could_vary:
            return rows
        return 1 + derive_seed(requests[0].seed, "first batch") % min(rows, len(requests))
