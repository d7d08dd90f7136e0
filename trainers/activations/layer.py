"""Activations of one layer of a language model: a stream that is stored whole."""

from dataclasses import replace
from pathlib import Path

from sweeps.core import Activations, HeldOutText, Log, digest
from trainers.activations.harvest import Harvest, ModelActivations
from trainers.activations.stream import StreamedActivations, StreamHarvest
from trainers.activations.texts import Texts


class LayerActivations(ModelActivations):
    """The activations are collected once, a batch at a time, and cached. Texts are cut and held out as for a stream."""

    texts: Texts
    """The texts that the model reads."""
    bfloat16: bool = False
    """Store the training rows in bfloat16, in half the space of float32."""

    def load(self) -> Activations:
        shared_settings = {name: getattr(self, name) for name in ModelActivations.model_fields}
        streamed = StreamedActivations(texts=self.texts, **shared_settings).load()
        assert streamed.hook_point is not None
        return replace(streamed, digest=digest([streamed.digest, streamed.hook_point.module]), stream=None)

    def compute(self, loaded: Path, folder: Path, log: Log) -> list[str]:
        harvest = StreamHarvest(self, loaded, log)
        notes = harvest.store(harvest.training_numbers, folder, bfloat16=self.bfloat16)
        HeldOutText.write_all(folder, [_with_losses(text, harvest) for text in HeldOutText.read_all(folder)])
        return notes


def _with_losses(text: HeldOutText, harvest: Harvest) -> HeldOutText:
    """The text with the two losses that every splice is compared with, so that no measure computes them again."""
    import torch

    loss = harvest.hook_point.loss(harvest.network, text.tokens, torch.clone)
    ablated_loss = harvest.hook_point.loss(harvest.network, text.tokens, torch.zeros_like)
    return replace(text, loss=loss, ablated_loss=ablated_loss)
