"""Full fine-tuning, of the model's own weights."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import model_validator

from sweeps.core import Model, TrainingRun, derive_seed
from sweeps.core.contracts.trainer import TrainerTraits
from trainers import fine_tuning
from trainers.preference_settings import PreferenceTune

if TYPE_CHECKING:
    from sweeps.models.architecture import Network


class FullTrainer(PreferenceTune):
    """The trainer writes a full checkpoint with its tokenizer. Weights are trained in float32, and saved in the
    model's precision."""

    trains_own_weights = True

    from_scratch: bool = False
    """Start from random weights. The model then needs only a config and a tokenizer."""

    train: ClassVar = fine_tuning.train
    compute_reference: ClassVar = fine_tuning.compute_reference
    estimate_resources: ClassVar = fine_tuning.estimate_resources

    @model_validator(mode="after")
    def _has_a_reference(self) -> Self:
        if self.from_scratch and self.has_preference_loss:
            raise ValueError("a preference loss needs a trained model as its reference, so it cannot be from_scratch")
        return self

    @property
    def traits(self) -> TrainerTraits:
        has_start = not self.from_scratch
        return replace(super().traits, continues=has_start, needs_weights=has_start)

    def trainable_network(self, run: TrainingRun, device: str | None = None) -> "Network":
        import torch

        from sweeps.models.networks import merge_adapter, new_network, read_network, unload_networks

        unload_networks()  # the base of an earlier run would only take up memory
        torch.manual_seed(derive_seed(run.seed, "weights"))
        network = new_network(run.model).to(device) if self.from_scratch else read_network(run.model, device)
        if run.adapter:
            network = merge_adapter(network, run.adapter, run.model)
        prefixes = self.trained_prefixes(run.model)
        for name, weight in network.named_parameters():
            weight.requires_grad_(name.startswith(prefixes))
        return network

    def save_checkpoint(self, network: "Network", run: TrainingRun, folder: Path) -> None:
        from sweeps.models.networks import save_network

        save_network(network, run.model, folder)

    def trained_parameter_count(self, model: Model) -> int:
        from sweeps.models.size import size_of

        size = size_of(model)
        if self.last_layers:
            return min(self.last_layers, size.layers) * size.layer_parameters
        return size.parameters
