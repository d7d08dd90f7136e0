"""Resume checkpoints, from which a fine-tune continues exactly as if it had not been stopped.

They hold whole tensors, so a run can go on alone, in any stack, or on any number of GPUs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from trainers.fine_tuning.sharded_tensors import copy_whole_into, is_first_process, whole

_FILE = "state.safetensors"
_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class TrainedWeights:
    """The tensors that one run's optimizer steps."""

    parameters: Sequence[Tensor]
    by_layer: Callable[[Sequence[Tensor]], Sequence[Tensor]] = list
    """From tensors that are shaped as `parameters` are, to views that are shaped as the network's own weights."""


def save_state(folder: Path, step: int, weights: TrainedWeights, optimizer: torch.optim.Optimizer) -> None:
    """Save the weights and the optimizer's state. Batches and dropout follow from the seed and the step."""
    states = [optimizer.state.get(parameter, {}) for parameter in weights.parameters]
    tensors = {"step": torch.tensor(step)}

    def add(name: str, values: Sequence[Tensor]) -> None:
        for index, part in enumerate(weights.by_layer(values)):
            gathered = whole(part.detach())
            if is_first_process():
                tensors[f"{index} {name}"] = gathered.to("cpu", memory_format=torch.contiguous_format, copy=True)

    add("weights", weights.parameters)
    for name in _MOMENTS:  # a weight that has had no gradient has no moments yet
        pairs = zip(states, weights.parameters, strict=True)
        add(name, [state[name] if state else torch.zeros_like(parameter) for state, parameter in pairs])
    if is_first_process():
        save_file(tensors, folder / _FILE)


@torch.no_grad()
def load_state(folder: Path, weights: TrainedWeights, optimizer: torch.optim.Optimizer) -> int:
    """Restore what `save_state` wrote, and return the last step that was taken."""
    moments = {name: [torch.zeros_like(parameter) for parameter in weights.parameters] for name in _MOMENTS}
    with safe_open(folder / _FILE, "pt") as file:
        step, stored = int(file.get_tensor("step")), set(file.keys())
        for name, values in {"weights": weights.parameters, **moments}.items():
            for index, part in enumerate(weights.by_layer(values)):
                if name == "weights" or f"{index} {name}" in stored:
                    copy_whole_into(part, file.get_tensor(f"{index} {name}"))
    for index, parameter in enumerate(weights.parameters):
        count = torch.tensor(float(step), device=parameter.device)
        optimizer.state[parameter] = {"step": count} | {name: moments[name][index] for name in _MOMENTS}
    return step
