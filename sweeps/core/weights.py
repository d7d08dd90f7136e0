"""The public functions that need torch: loading, running and saving a model. A "network" is its torch module."""

from sweeps.models.adapter_names import adapted_layers, with_published_names
from sweeps.models.architecture import ModelLayout, Network, layout_of, skeleton
from sweeps.models.decoding import Decoder, start_decoding
from sweeps.models.device import to_device
from sweeps.models.losses import TokenBatch, can_pack, completion_losses, sequence_losses
from sweeps.models.networks import (
    add_lora,
    load_network,
    merge_adapter,
    new_network,
    read_network,
    save_adapter,
    save_network,
    start_from_adapter,
    unload_networks,
)
from sweeps.models.self_check import passes_self_check, self_check_notes, with_gradients
from sweeps.models.size import ModelSize, size_of
from sweeps.primitives.runtime import trim_heap

__all__ = [
    "Decoder",
    "ModelLayout",
    "ModelSize",
    "Network",
    "TokenBatch",
    "adapted_layers",
    "add_lora",
    "can_pack",
    "completion_losses",
    "layout_of",
    "load_network",
    "merge_adapter",
    "new_network",
    "passes_self_check",
    "read_network",
    "save_adapter",
    "save_network",
    "self_check_notes",
    "sequence_losses",
    "size_of",
    "skeleton",
    "start_decoding",
    "start_from_adapter",
    "to_device",
    "trim_heap",
    "unload_networks",
    "with_gradients",
    "with_published_names",
]
