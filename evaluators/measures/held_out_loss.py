"""A checkpoint's loss on held-out responses."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Annotated

from pydantic import Field

from sweeps.core import (
    UNKEYED,
    Checkpoint,
    DataSet,
    Estimate,
    Example,
    Examples,
    Hardware,
    InputError,
    Measure,
    MeasureRun,
    Metric,
    Model,
    Score,
    Source,
    TokenizedRows,
    TokenSequence,
    digest,
)

MeansOf = Callable[[list[TokenSequence]], Sequence[float]]
"""For each sequence of a batch, the mean of some value over its scored tokens."""


class HeldOutLoss(Measure):
    """The loss of an example (one item) is the mean cross-entropy of the tokens that would be trained, in nats."""

    data: Source
    """The held-out examples, which the trainer has not seen."""
    batch_size: Annotated[int, Field(ge=1), UNKEYED] = 8
    """The number of sequences per batch."""
    max_tokens: Annotated[int, Field(ge=2)] | None = None
    """The maximum length of an example. Longer ones are truncated and counted. Default: the model's context."""

    def metrics(self) -> list[Metric]:
        return [Metric("loss", "lower", low=0, high=None)]

    def check(self, model: Model, data: DataSet) -> list[str]:
        rows = self._tokenized(data, model)
        notes = rows.notes("held-out row", "max_tokens", self.max_tokens)
        if not rows:
            raise InputError(f"no held-out example can be scored. {notes[-1]}")
        return notes

    def data_warnings(self, model: Model, data: DataSet) -> list[str]:
        if not isinstance(data, Examples) or data.is_outline:
            return []
        rows = self._tokenized(data, model)
        return rows.losses("held-out row", "max_tokens", self.max_tokens)

    def estimate_resources(self, model: Model, data: DataSet, hardware: Hardware) -> Estimate:
        from sweeps.core.weights import size_of

        rows = self._tokenized(data, model)
        size = size_of(model)
        tokens = int(sum(sorted(rows.token_counts)[-self.batch_size :]))  # of the largest batch
        least = size.weight_bytes + size.runtime_bytes(on_gpu=hardware.gpu)
        peak = least + size.working_bytes(tokens) + 2 * size.logit_bytes(tokens, on_gpu=hardware.gpu)
        at_once = max(hardware.memory_bytes // (2 * peak), 1)
        advice = "It runs on one device, so leave it out."
        return Estimate(
            peak_bytes=peak,
            least_bytes=0 if size.is_quantized else least,
            advice=advice,
            runs_per_gpu=at_once,
            tokens=int(rows.token_counts.sum()),
            token_seconds=size.forward_seconds(hardware.rates),
        )

    def measure(self, run: MeasureRun) -> list[Score]:
        return self._scores("loss", run, losses_under(run.checkpoints[0]))

    def _tokenized(self, data: DataSet, model: Model) -> TokenizedRows:
        return TokenizedRows(Examples.require(data, type(self).__name__), model, self.max_tokens or sys.maxsize)

    def _scores(self, metric: str, run: MeasureRun, means_of: MeansOf) -> list[Score]:
        return [Score(metric, mean, item) for item, (mean, _) in self._by_item(run, means_of).items()]

    def _by_item(self, run: MeasureRun, means_of: MeansOf) -> dict[str, tuple[float | None, int | None]]:
        """Each example's mean over its scored tokens, and their number.

        A duplicate counts once, and an example with no token to score is missing.
        """
        import torch

        examples = Examples.read(run.data)
        items = [_item_id(example) for example in examples.rows]
        tokenized = self._tokenized(examples, run.checkpoints[0].model)
        rows = {items[index]: row for index, row in zip(tokenized.places, tokenized, strict=True)}
        sequences = []
        for item, row in rows.items():
            sequences += [(item, sequence) for sequence in row.sequences]
        sequences.sort(key=lambda pair: len(pair[1].tokens))
        totals: defaultdict[str, float] = defaultdict(float)
        for start in range(0, len(sequences), self.batch_size):
            batch = sequences[start : start + self.batch_size]
            with torch.inference_mode():
                means = means_of([sequence for _, sequence in batch])
            for (item, sequence), mean in zip(batch, means, strict=True):
                totals[item] += mean * (sequence.trained_tokens / rows[item].trained_tokens)
        return {item: (totals[item], rows[item].trained_tokens) if item in rows else (None, None) for item in items}


def losses_under(checkpoint: Checkpoint) -> MeansOf:
    """The cross-entropy of sequences under a checkpoint, which is loaded now."""
    from sweeps.core.weights import load_network, sequence_losses

    network = load_network(checkpoint.model, checkpoint.adapter)
    return lambda batch: sequence_losses(network, batch).tolist()


def _item_id(example: Example) -> str:
    extras: list[object] = [example.reasoning, example.tool_calls, example.tools]
    content = [example.messages, example.response]
    if example.masked or example.chat_template_kwargs:
        extras += [example.masked, example.chat_template_kwargs]
    return digest([*content, *extras] if any(extras) else content)[:12]
