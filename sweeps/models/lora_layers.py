"""peft's LoRA layers, with the update added in place: two passes over the output fewer."""

from typing import Any

from peft.tuners.lora import Linear
from torch import Tensor, nn


class _InPlace(Linear):  # type: ignore[misc]
    def forward(self, inputs: Tensor) -> Tensor:
        [name], rows = self.active_adapters, inputs.reshape(-1, inputs.shape[-1])
        outputs: Tensor = self.base_layer(rows)
        down, up = (factors[name].weight.to(outputs.dtype) for factors in (self.lora_A, self.lora_B))
        outputs.addmm_(self.lora_dropout[name](rows) @ down.T, up.T, alpha=self.scaling[name])
        return outputs.view(*inputs.shape[:-1], -1)


def use_in_place_lora(network: Any) -> Any:
    """Changes the plain layers of a network that has one adapter, and returns it."""
    for layer in network.modules():
        is_linear = type(layer) is Linear and type(layer.base_layer) is nn.Linear
        if is_linear and not (layer.lora_variant or any(layer.lora_bias.values())):
            layer.__class__ = _InPlace
    return network
