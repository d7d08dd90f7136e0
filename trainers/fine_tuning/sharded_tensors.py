"""Tensors that may be sharded over a run's processes. Every process must make the same calls."""

from typing import Any

import torch
from torch import Tensor


def is_first_process() -> bool:
    """Whether this is the process that writes files, or the only one."""
    return not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(tensor: Any) -> Tensor:
    gathered: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return gathered


def copy_whole_into(target: Any, values: Tensor) -> None:
    """Set a tensor, or this process's shard of it, from all its values."""
    if is_sharded(target):
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values.to(target.device), target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(values)
