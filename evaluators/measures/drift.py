"""How far a checkpoint has moved from its base, and how well it still predicts plain text."""

from dataclasses import replace
from typing import Any

from evaluators.measures.held_out_loss import HeldOutLoss
from sweeps.core import (
    DataSet,
    Estimate,
    Hardware,
    MeasureRun,
    Metric,
    Model,
    Score,
    Source,
    TokenSequence,
    UnitError,
    load_tokenizer,
)


class Drift(HeldOutLoss):
    """`kl` is KL(base ‖ checkpoint) over the whole vocabulary, in nats: an example's mean over its replies' tokens."""

    compares = True

    data: Source
    """The texts or conversations to compare on. `data=own_replies` gives the base's own replies to some prompts."""

    def metrics(self) -> list[Metric]:
        return [Metric("kl", "lower", low=0, high=None)]

    def estimate_resources(self, model: Model, data: DataSet, hardware: Hardware) -> Estimate:
        """A whole checkpoint shares no weights with its base, so there is room for both."""
        alone = super().estimate_resources(model, data, hardware)
        return replace(alone, peak_bytes=2 * alone.peak_bytes, runs_per_gpu=max(alone.runs_per_gpu // 2, 1))

    def measure(self, run: MeasureRun) -> list[Score]:
        from sweeps.core.weights import TokenBatch, load_network

        [own], base = run.checkpoints, run.base
        assert base is not None
        if own == base:
            return [
                Score("kl", mean, item)
                for item, (mean, _) in self._by_item(run, lambda batch: [0.0] * len(batch)).items()
            ]
        if own.model != base.model and load_tokenizer(own.model).get_vocab() != load_tokenizer(base.model).get_vocab():
            raise UnitError("the checkpoint has another vocabulary than its base, so their predictions do not compare.")
        networks = [load_network(one.model, one.adapter) for one in (base, own)]

        def means_of(batch: list[TokenSequence]) -> list[float]:
            sums = TokenBatch(networks[0], [batch]).divergences(TokenBatch(networks[1], [batch]))
            return [total / sequence.trained_tokens for total, sequence in zip(sums, batch, strict=True)]

        return [Score("kl", mean, item) for item, (mean, _) in self._by_item(run, means_of).items()]


class Perplexity(HeldOutLoss):
    """`perplexity` is e to the power of the texts' `nats` over their `tokens`."""

    data: Source
    """The texts, in a column `text`."""

    def metrics(self) -> list[Metric]:
        return [Metric("nats", "lower", low=0, high=None), Metric("tokens", low=0, high=None)]

    def composites(self) -> dict[str, dict[str, Any]]:
        return {
            "perplexity": {
                "kind": "ratio",
                "of": "{suite}.nats",
                "per": "{suite}.tokens",
                "exponential": True,
                "better": "lower",
            }
        }

    def measure(self, run: MeasureRun) -> list[Score]:
        from sweeps.core.weights import load_network, sequence_losses

        network, scores = load_network(run.checkpoints[0].model, run.checkpoints[0].adapter), []
        for item, (mean, tokens) in self._by_item(run, lambda batch: sequence_losses(network, batch).tolist()).items():
            scores += [Score("nats", mean and tokens and mean * tokens, item), Score("tokens", tokens, item)]
        return scores
