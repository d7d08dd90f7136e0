"""Rotary position embedding in three operations, where transformers' takes five and as many copies."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from sweeps.core.weights import Network, passes_self_check, with_gradients

_NAME = "apply_rotary_pos_emb"
Rotate = Callable[..., tuple[Tensor, Tensor]]


@contextmanager
def lean_rotation(network: Network, device: torch.device) -> Iterator[None]:
    """Within the block, the network's family uses the lean function. transformers has no module to replace for it."""
    with ExitStack() as stack:
        for name in {type(module).__module__ for module in network.modules()}:
            plain = getattr(sys.modules.get(name), _NAME, None)
            if plain and _rotates_halves(plain):
                samples = (partial(_sample, way, device, network.dtype) for way in (_rotate_both, plain))
                if passes_self_check("lean rotation", (name, device, network.dtype), *samples):
                    stack.enter_context(mock.patch.object(sys.modules[name], _NAME, partial(_where_it_fits, plain)))
        yield


def _where_it_fits(plain: Rotate, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
    is_usual = len(arguments) == 4 and not options and arguments[0].shape[-1] == arguments[2].shape[-1]
    return _rotate_both(*arguments) if is_usual else plain(*arguments, **options)


def _rotate_both(queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = (table.unsqueeze(1).to(queries.dtype) for table in (cos, sin))
    return _Rotation.apply(queries, cos, sin), _Rotation.apply(keys, cos, sin)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        context.save_for_backward(cos, sin)
        first, second = sin.chunk(2, -1)
        return _mix_halves(inputs, cos, first, second, sign=1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = context.saved_tensors
        first, second = sin.chunk(2, -1)
        return _mix_halves(gradient, cos, second, first, sign=-1), None, None


def _mix_halves(inputs: Tensor, cos: Tensor, into_first: Tensor, into_second: Tensor, sign: int) -> Tensor:
    outputs, half = inputs * cos, inputs.shape[-1] // 2
    outputs[..., :half].addcmul_(inputs[..., half:], into_first, value=-sign)
    outputs[..., half:].addcmul_(inputs[..., :half], into_second, value=sign)
    return outputs


@cache
def _rotates_halves(function: Rotate) -> bool:
    """Whether a family's function of this name is the usual one. Some rotate neighbours, or take other arguments."""
    queries, keys, cos, sin = torch.arange(32.0, device="cpu").sin().view(4, 1, 2, 4)
    arguments = queries[None], keys[None], cos, sin
    try:
        return all(map(torch.allclose, function(*arguments), _rotate_both(*arguments)))
    except (TypeError, RuntimeError):
        return False


def _sample(rotate: Rotate, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    both = [torch.randn(1, 4, 9, 16).to(device, dtype).requires_grad_() for _ in range(2)]
    return with_gradients(torch.cat(rotate(*both, *torch.randn(2, 1, 9, 16).to(device, dtype))), both)
