"""Where torch works in this process."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def torch_device() -> str:
    """The device of this process: `cuda` if it sees a GPU. A worker sees only the GPUs that it holds."""
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def to_device(values: Any, device: "torch.device", dtype: "torch.dtype | None" = None) -> "torch.Tensor":
    """A list or an array as a tensor on a device. Unlike `torch.tensor`, it does not wait for a GPU's queued work."""
    import torch

    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
