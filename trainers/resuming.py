"""The state from which a fine-tune goes on exactly as if it had not been stopped."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

_FILE = "state.safetensors"
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


def save_state(folder: Path, step: int, parameters: Sequence[torch.Tensor], optimizer: torch.optim.Optimizer) -> None:
    """Batches follow from the seed, so the step is the position in the data."""
    tensors = {"step": torch.tensor(step), "random": torch.get_rng_state()}
    if parameters[0].is_cuda:
        tensors["random on the GPU"] = torch.cuda.get_rng_state()
    for place, parameter in enumerate(parameters):
        own = {"weights": parameter} | optimizer.state.get(parameter, {})
        tensors |= {f"{place} {name}": values.detach().contiguous().cpu() for name, values in own.items()}
    save_file(tensors, folder / _FILE)


@torch.no_grad()
def load_state(folder: Path, parameters: Sequence[torch.Tensor], optimizer: torch.optim.Optimizer) -> int:
    """Returns the last step that was taken."""
    tensors = load_file(folder / _FILE)
    for place, parameter in enumerate(parameters):
        parameter.copy_(tensors[f"{place} weights"])
    stepped = [place for place in range(len(parameters)) if f"{place} step" in tensors]
    moments = {place: {name: tensors[f"{place} {name}"] for name in _MOMENTS} for place in stepped}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
    torch.set_rng_state(tensors["random"])
    if parameters[0].is_cuda and "random on the GPU" in tensors:
        torch.cuda.set_rng_state(tensors["random on the GPU"])
    return int(tensors["step"])
