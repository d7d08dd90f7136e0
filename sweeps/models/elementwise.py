"""The arithmetic of a decoder layer between its matrix products: norms, gates and rotations, with their gradients.

Each formula is plain torch, and torch.compile can fuse it into one kernel.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from sweeps.models.self_check import passes_self_check


class Compilable:
    """A function of tensors whose first dimension is tokens, which torch.compile can fuse into one kernel.

    The function may change none of its arguments. Its compiled form is used if it passes a self-check.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]]) -> None:
        self._plain = function
        self._title = "compiled " + function.__name__.replace("_", " ")

    def __call__(self, *arguments: Any, compiled: bool) -> Sequence[Tensor]:
        if compiled and self._passes_self_check(arguments):
            return self._fused(*arguments)
        return self._plain(*arguments)

    def _passes_self_check(self, arguments: Sequence[Any]) -> bool:
        case = tuple(map(_kind_of_argument, arguments))
        fused_sample = partial(_without_gradients, self._fused, arguments)
        plain_sample = partial(_without_gradients, self._plain, arguments)
        return passes_self_check(self._title, case, fused_sample, plain_sample)

    def _fused(self, *arguments: Any) -> Sequence[Tensor]:
        detached = [argument.detach() if torch.is_tensor(argument) else argument for argument in arguments]
        for argument in detached:
            if torch.is_tensor(argument) and argument.ndim >= 2:
                torch._dynamo.maybe_mark_dynamic(argument, 0)  # one kernel for any number of tokens
        return self._compiled(*detached)

    @cached_property
    def _compiled(self) -> Callable[..., Sequence[Tensor]]:
        return torch.compile(self._plain, dynamic=False)


def _kind_of_argument(argument: Any) -> Any:
    """What a compiled kernel depends on."""
    if torch.is_tensor(argument):
        return argument.dtype, argument.ndim, argument.shape[-1], argument.device
    return argument


@torch.no_grad()
def _without_gradients(function: Callable[..., Sequence[Tensor]], arguments: Sequence[Any]) -> Sequence[Tensor]:
    return function(*arguments)


def reciprocal_rms(inputs: Tensor, epsilon: float) -> Tensor:
    """One over the root mean square along the last dimension, in float32."""
    length: Tensor = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
    return length.square_().div_(inputs.shape[-1]).add_(epsilon).rsqrt_()


@Compilable
def norm(inputs: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor]:
    """The RMS norm, with a weight in any precision."""
    return ((inputs * reciprocal_rms(inputs, epsilon)).mul_(weight).to(inputs.dtype),)


@Compilable
def norm_gradient(gradient: Tensor, inputs: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor]:
    """The gradient of an RMS norm's inputs."""
    scale = reciprocal_rms(inputs, epsilon)
    normed = inputs * scale
    weighted = (gradient * scale).mul_(weight)
    along_inputs = (weighted * normed).mean(-1, keepdim=True)
    return (weighted.addcmul_(normed, along_inputs, value=-1).to(inputs.dtype),)


@Compilable
def gating(gate: Tensor, value: Tensor, is_gelu: bool) -> tuple[Tensor]:
    return (_activate(gate, is_gelu).mul_(value),)


@Compilable
def gating_gradients(gradient: Tensor, gate: Tensor, value: Tensor, is_gelu: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The product once more, and the gradients of the gate and of the value."""
    activated = _activate(gate, is_gelu)
    if is_gelu:
        slope = torch.ops.aten.gelu_backward(gradient, gate, approximate="tanh")
    else:
        slope = torch.ops.aten.silu_backward(gradient, gate)
    return activated * value, slope.mul_(value), activated.mul_(gradient)


def _activate(gate: Tensor, is_gelu: bool) -> Tensor:
    return gelu(gate, approximate="tanh") if is_gelu else silu(gate)


@Compilable
def rotation(heads: Tensor, cosine: Tensor, signed_sine: Tensor, direction: int) -> tuple[Tensor]:
    """The rotary position embedding (Su et al. 2021). Its gradient is the same with a `direction` of -1.

    `signed_sine` has its first half negated.
    """
    swapped = heads.roll(heads.shape[-1] // 2, -1)
    return ((heads * cosine).addcmul_(swapped, signed_sine, value=direction),)
