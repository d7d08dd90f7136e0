"""LoRA layers, of one run or of several, and the gated MLP around them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, grouped_mm, silu

from trainers.fine_tuning.lean.compiling import Compilable

_IS_GELU = {"SiLU": False, "SiLUActivation": False, "GELUTanh": True, "PytorchGELUTanh": True}
"""The classes of the activation functions that a lean MLP knows."""


@dataclass(frozen=True)
class Factors:
    """The low-rank update of one layer: `scale * inputs @ down.T @ up`."""

    down: Tensor
    up: Tensor
    scale: float = 1.0
    ends: Tensor | None = None
    """With several runs: where each one's tokens end. `down` and `up` then have a first dimension of runs."""


class AdaptedLayer(nn.Module):
    """A frozen linear layer plus a low-rank update."""

    base_layer: nn.Module

    def factors(self, dtype: torch.dtype) -> Factors:
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2).to(_compute_dtype(inputs))
        factors = self.factors(rows.dtype)
        if rows.requires_grad:
            rows, narrow = _Down.apply(rows, factors.down, factors.ends)
        else:
            narrow = _times(rows, factors.down.mT, factors.ends)
        return self.finish(rows, narrow, factors).view(*inputs.shape[:-1], -1)

    def finish(self, rows: Tensor, narrow: Tensor, factors: Factors) -> Tensor:
        """The output, given the inputs and their product with `down`."""
        outputs: Tensor = self.base_layer(rows)
        if type(self.base_layer) is not nn.Linear:  # a quantized layer's output may not be changed in place
            outputs = outputs.clone()
        if factors.ends is None:
            return outputs.addmm_(narrow, factors.up, alpha=factors.scale)
        return outputs.add_(_times(narrow, factors.up, factors.ends), alpha=factors.scale)


class LeanLora(AdaptedLayer):
    """Mixed into one of peft's LoRA layers."""

    @staticmethod
    def fits(module: Any) -> bool:
        """Whether it is a plain LoRA layer with no dropout, on a linear layer in any precision."""
        if not (hasattr(module, "lora_A") and isinstance(module.base_layer, nn.Linear)):
            return False
        has_dropout = any(isinstance(each, nn.Dropout) for each in module.lora_dropout.values())
        return not (has_dropout or module.lora_variant or any(module.lora_bias.values()))

    def factors(self: Any, dtype: torch.dtype) -> Factors:
        [name] = self.active_adapters
        # In this layout, the product that gives B's gradient takes half the time on a CPU.
        up = self.lora_B[name].weight.T.to(dtype, memory_format=torch.contiguous_format, copy=True)
        return Factors(self.lora_A[name].weight.to(dtype), up, self.scaling[name])


class LeanMlp(nn.Module):
    """Mixed into a gated MLP. Of its four wide activations it keeps two, and computes the others again."""

    compiled: bool

    @staticmethod
    def fits(module: Any) -> bool:
        has_parts = {name for name, _ in module.named_children()} == {"gate_proj", "up_proj", "down_proj", "act_fn"}
        return has_parts and type(module.act_fn).__name__ in _IS_GELU

    def forward(self: Any, inputs: Tensor) -> Tensor:
        rows, last = inputs.flatten(0, -2), self.down_proj
        gate, value = self.gate_proj(rows), self.up_proj(rows)
        how = _IS_GELU[type(self.act_fn).__name__], self.compiled
        if isinstance(last, AdaptedLayer):
            factors = last.factors(gate.dtype)
            product, narrow = _Gate.apply(gate, value, factors.down, factors.ends, *how)
            outputs = last.finish(product, narrow, factors)
        else:
            outputs = last(_Gate.apply(gate, value, None, None, *how)[0])
        unflattened: Tensor = outputs.unflatten(0, inputs.shape[:-1])
        return unflattened


class _Down(torch.autograd.Function):
    """Hands the inputs on to the base layer, so that the update's gradient can be added to the base's in place."""

    @staticmethod
    def forward(context: Any, rows: Tensor, down: Tensor, ends: Tensor | None) -> tuple[Tensor, Tensor]:
        context.save_for_backward(rows, down, ends)
        return rows.view_as(rows), _times(rows, down.mT, ends)

    @staticmethod
    def backward(context: Any, from_base: Tensor, from_narrow: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, down, ends = context.saved_tensors
        return _add_times(from_base, from_narrow, down, ends), _times(from_narrow.T, rows, ends), None


class _Gate(torch.autograd.Function):
    """The activated gate times the value, and that product times a LoRA's `down`, if there is one."""

    @staticmethod
    def forward(
        context: Any,
        gate: Tensor,
        value: Tensor,
        down: Tensor | None,
        ends: Tensor | None,
        is_gelu: bool,
        compiled: bool,
    ) -> tuple[Tensor, Tensor | None]:
        context.save_for_backward(gate, value, down, ends)
        context.is_gelu, context.compiled = is_gelu, compiled
        [product] = _gating(gate, value, is_gelu, compiled=compiled)
        return product, None if down is None else _times(product, down.mT, ends)

    @staticmethod
    def backward(context: Any, gradient: Tensor, from_narrow: Tensor) -> tuple[Tensor | None, ...]:
        gate, value, down, ends = context.saved_tensors
        if down is not None:
            gradient = _add_times(gradient, from_narrow, down, ends)
        product, *slopes = _gating_gradients(gradient, gate, value, context.is_gelu, compiled=context.compiled)
        return *slopes, None if down is None else _times(from_narrow.T, product, ends), None, None, None


@Compilable
def _gating(gate: Tensor, value: Tensor, is_gelu: bool) -> tuple[Tensor]:
    return (_activate(gate, is_gelu).mul_(value),)


@Compilable
def _gating_gradients(gradient: Tensor, gate: Tensor, value: Tensor, is_gelu: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The product once more, and the gradients of the gate and of the value."""
    active, aten = _activate(gate, is_gelu), torch.ops.aten
    slope = aten.gelu_backward(gradient, gate, approximate="tanh") if is_gelu else aten.silu_backward(gradient, gate)
    return active * value, slope.mul_(value), active.mul_(gradient)


def _activate(gate: Tensor, is_gelu: bool) -> Tensor:
    return gelu(gate, approximate="tanh") if is_gelu else silu(gate)


def _times(left: Tensor, right: Tensor, ends: Tensor | None) -> Tensor:
    """A matrix product, taken apart for each run's tokens if there are `ends`."""
    return left @ right if ends is None else grouped_mm(left, right, offs=ends)


def _add_times(total: Tensor, left: Tensor, right: Tensor, ends: Tensor | None) -> Tensor:
    return total.addmm_(left, right) if ends is None else total.add_(grouped_mm(left, right, offs=ends))


def _compute_dtype(inputs: Tensor) -> torch.dtype:
    kind = "cuda" if inputs.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else inputs.dtype
