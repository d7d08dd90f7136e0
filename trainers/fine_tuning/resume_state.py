"""Resume checkpoints, from which a fine-tune continues exactly as if it had not been stopped.

They hold whole tensors, so a run can go on alone, in any stack, or on any number of GPUs. Where tensors are sharded
over a run's processes, every process must make the same calls.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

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
    stored = {"step": torch.tensor(step)}
    for name in ("weights", *_MOMENTS):
        tensors = weights.parameters if name == "weights" else _moments_of(weights, optimizer, name)
        for index, view in enumerate(weights.by_layer(tensors)):
            gathered = whole(view.detach())
            if is_first_process():
                stored[f"{index} {name}"] = gathered.to("cpu", memory_format=torch.contiguous_format, copy=True)
    if is_first_process():
        save_file(stored, folder / _FILE)


@torch.no_grad()
def load_state(folder: Path, weights: TrainedWeights, optimizer: torch.optim.Optimizer) -> int:
    """Restore what `save_state` wrote, and return the last step that was taken."""
    moments = {name: [torch.zeros_like(parameter) for parameter in weights.parameters] for name in _MOMENTS}
    with safe_open(folder / _FILE, "pt") as file:
        step = int(file.get_tensor("step"))
        stored_names = set(file.keys())
        for name, tensors in {"weights": weights.parameters, **moments}.items():
            for index, view in enumerate(weights.by_layer(tensors)):
                if name == "weights" or f"{index} {name}" in stored_names:
                    _copy_whole_into(view, file.get_tensor(f"{index} {name}"))
    for index, parameter in enumerate(weights.parameters):
        state = {name: moments[name][index] for name in _MOMENTS}
        state["step"] = torch.tensor(float(step), device=parameter.device)
        optimizer.state[parameter] = state
    return step


def is_first_process() -> bool:
    """Whether this is the process that writes files, or the only one."""
    return not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0


def whole(tensor: Any) -> Tensor:
    """A tensor with the shards of all processes, if it is sharded."""
    gathered: Tensor = tensor.full_tensor() if _is_sharded(tensor) else tensor
    return gathered


def _moments_of(weights: TrainedWeights, optimizer: torch.optim.Optimizer, name: str) -> list[Tensor]:
    """One of Adam's moments, for each weight. A weight that has had no gradient has none yet, and gets zeros."""
    moments = []
    for parameter in weights.parameters:
        state = optimizer.state.get(parameter)
        moments.append(state[name] if state else torch.zeros_like(parameter))
    return moments


def _copy_whole_into(target: Any, values: Tensor) -> None:
    """Set a tensor, or this process's shard of it, from all its values."""
    if _is_sharded(target):
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values.to(target.device), target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(values)


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")
