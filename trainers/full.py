"""Full fine-tuning, of the model's own weights."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import model_validator

from sweeps.core import DataSet, Estimate, Hardware, Model, TrainingRun, derive_seed
from sweeps.core.contracts.trainer import TrainerTraits
from trainers.loop_trainer import LoopTrainer

if TYPE_CHECKING:
    from sweeps.core.weights import Network


class FullTrainer(LoopTrainer):
    """The trainer writes a full checkpoint with its tokenizer. Weights are trained in float32, and saved in the
    model's precision."""

    trains_own_weights = True

    from_scratch: bool = False
    """Start from random weights. The model then needs only a config and a tokenizer."""

    @model_validator(mode="after")
    def _has_a_reference(self) -> Self:
        if self.from_scratch and self.learns_from != "replies":
            raise ValueError("a preference loss needs a trained model as its reference, so it cannot be from_scratch")
        return self

    @property
    def traits(self) -> TrainerTraits:
        has_start = not self.from_scratch
        return replace(
            super().traits, continues=has_start, needs_weights=has_start, compute_reference=self.compute_reference
        )

    def estimate_resources(self, model: Model, data: DataSet, hardware: Hardware) -> Estimate | None:
        from trainers.fine_tuning.estimates import estimate_run

        return estimate_run(self, model, data, hardware)

    def train(self, run: TrainingRun) -> list[str]:
        from trainers.fine_tuning.runs import train_run

        return train_run(self, run)

    def compute_reference(self, run: TrainingRun) -> None:
        from trainers.fine_tuning.runs import compute_reference

        compute_reference(self, run)

    def trainable_network(self, run: TrainingRun, device: str | None = None) -> "Network":
        import torch

        from sweeps.core.weights import merge_adapter, new_network, read_network, unload_networks

        unload_networks()  # the base of an earlier run would only take up memory
        torch.manual_seed(derive_seed(run.seed, "weights"))
        network = new_network(run.model).to(device) if self.from_scratch else read_network(run.model, device)
        network = merge_adapter(network, run.adapter, run.model) if run.adapter else network
        prefixes = self.trained_prefixes(run.model)
        for name, weight in network.named_parameters():
            weight.requires_grad_(name.startswith(prefixes))
        return network

    def save_checkpoint(self, network: "Network", run: TrainingRun, folder: Path) -> None:
        from sweeps.core.weights import save_network

        save_network(network, run.model, folder)

    def trained_parameter_count(self, model: Model) -> int:
        from sweeps.core.weights import size_of

        size = size_of(model)
        return min(self.last_layers, size.layers) * size.layer_parameters if self.last_layers else size.parameters
