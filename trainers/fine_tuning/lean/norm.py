"""RMS norm that keeps its input as it came, where transformers' keeps a copy in float32."""

from typing import Any

import torch
from torch import Tensor, nn

from trainers.fine_tuning.lean.compiling import Compilable


class LeanNorm(nn.Module):
    """Mixed into one of transformers' RMS norms."""

    weight: Tensor
    compiled: bool
    offset: float
    """What is added to the weight: 1 in Gemma, and otherwise 0."""

    @staticmethod
    def fits(module: nn.Module) -> bool:
        has_one_weight = [weight.ndim for weight in module.parameters()] == [1] and hasattr(module, "weight")
        return type(module).__name__.endswith("RMSNorm") and has_one_weight and _epsilon(module) is not None

    @staticmethod
    def offset_of(module: Any) -> float:
        ones = torch.ones_like(module.weight, device="cpu")
        return float(torch.func.functional_call(module, {"weight": 0 * ones}, ones[None]).mean().round())

    def forward(self, inputs: Tensor) -> Tensor:
        weight = self.weight.float() + self.offset if self.offset else self.weight
        outputs: Tensor = _Norm.apply(inputs.flatten(0, -2), weight, _epsilon(self), self.compiled)
        return outputs.view(inputs.shape)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, epsilon: float, compiled: bool) -> Tensor:
        outputs, scale = _norm(inputs, weight, epsilon, compiled=compiled)
        context.save_for_backward(inputs, weight, scale)
        context.compiled = compiled
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        inputs, weight, scale = context.saved_tensors
        [for_inputs] = _norm_gradient(gradient.contiguous(), inputs, weight, scale, compiled=context.compiled)
        for_weight = (inputs * scale).mul_(gradient).sum(0) if context.needs_input_grad[1] else None
        return for_inputs, for_weight, None, None


@Compilable
def _norm(inputs: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    length = torch.linalg.vector_norm(inputs, dim=1, keepdim=True, dtype=torch.float32)
    scale = torch.rsqrt(length.square() / inputs.shape[1] + epsilon)
    return (inputs * scale).mul_(weight).to(inputs.dtype), scale


@Compilable
def _norm_gradient(gradient: Tensor, inputs: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor]:
    weighted = gradient.float() * weight
    along_inputs = (weighted * inputs).mean(1, keepdim=True) * scale.square()
    return (weighted.addcmul_(inputs, -along_inputs).mul_(scale).to(inputs.dtype),)


def _epsilon(module: nn.Module) -> float | None:
    return getattr(module, "variance_epsilon", getattr(module, "eps", None))
