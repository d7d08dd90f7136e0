"""The forward passes of a network in training."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sweeps.core import Model, derive_seed, torch_device
from sweeps.core.weights import Network, can_pack, sequence_losses
from trainers.fine_tuning.lean.swapping import use_lean_layers
from trainers.fine_tuning.learner import Learner, StepSequence
from trainers.fine_tuning.micro_batches import Budget
from trainers.preference_settings import PreferenceTune


class Passes:
    """The passes of one run on one device. Subclasses share them among runs, or spread them over processes."""

    can_repeat_step = True
    """Whether a step that has run out of memory can be taken again by the same processes."""

    def __init__(self, network: Network, settings: PreferenceTune, model: Model) -> None:
        """Make the network ready to train: with lean layers, on its device, and its trained weights in float32."""
        self.network, self._is_bfloat16 = network, model.precision == "bfloat16"
        self.device = torch.empty(0, device=torch_device()).device
        # A compiled kernel is tuned by timing, which can change the order of its sums.
        compiles = self.device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()
        compiles = compiles if settings.compile is None else settings.compile
        use_lean_layers(
            network, self.device, getattr(torch, "bfloat16" if self._is_bfloat16 else "float32"), compiled=compiles
        )
        if settings.gradient_checkpointing:
            network.gradient_checkpointing_enable({"use_reentrant": False})
            network.disable_input_require_grads()  # so that the backward pass stops at the first trained layer
        for name, module in network.named_modules() if settings.learns_from != "replies" else ():
            if isinstance(module, torch.nn.Dropout) and "lora_" not in name:
                module.p = 0.0  # the reference has none, so the model's own dropout would pass for a preference
        self._place()
        network.train()

    def budget(self, tokens: int, sequences: int | None) -> Budget:
        with self.autocast():
            return Budget(tokens, sequences, can_pack(self.network))

    def begin_step(self, learner: Learner) -> None:
        torch.manual_seed(derive_seed(learner.run.seed, "dropout", learner.step))

    def micro_batches(self, sequences: Sequence[StepSequence], budget: Budget) -> list[list[StepSequence]]:
        """The micro-batches that this process is to compute."""
        return budget.split(sequences)

    def losses(self, micro_batch: Sequence[StepSequence]) -> Tensor:
        """Each sequence's mean cross-entropy."""
        with self.autocast():
            return sequence_losses(self.network, [each.sequence for each in micro_batch])

    def complete_gradients(self) -> None:
        """Make each gradient that of the whole step, once every process has made its passes."""

    def gathered(self, losses: Tensor) -> Tensor:
        """The losses of all sequences, given this process's."""
        return losses

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self._is_bfloat16)

    def _place(self) -> None:
        widen_trained_weights(self.network)


def trained_parameters(network: Network) -> list[Tensor]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def widen_trained_weights(module: torch.nn.Module) -> None:
    for parameter in trained_parameters(module):
        if parameter.dtype != torch.float32:
            parameter.data = parameter.data.float()
