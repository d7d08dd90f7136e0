"""Functions of tokens × width tensors that torch.compile can fuse into one kernel."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from sweeps.core.weights import passes_self_check


class Compilable:
    """Wraps a function that changes none of its arguments. Its compiled form is used if it passes a self-check."""

    def __init__(self, function: Callable[..., Sequence[Tensor]]) -> None:
        self._plain = function

    def __call__(self, *arguments: Any, compiled: bool) -> Sequence[Tensor]:
        if compiled:
            case = tuple(
                (each.dtype, each.shape[-1], each.device) if torch.is_tensor(each) else each for each in arguments
            )
            fast, plain = (partial(torch.no_grad()(way), *arguments) for way in (self._fused, self._plain))
            if passes_self_check(f"compiled {self._plain.__name__.strip('_').replace('_', ' ')}", case, fast, plain):
                return self._fused(*arguments)
        return self._plain(*arguments)

    def _fused(self, *arguments: Any) -> Sequence[Tensor]:
        detached = [each.detach() if torch.is_tensor(each) else each for each in arguments]
        for each in detached:
            if torch.is_tensor(each) and each.ndim == 2:
                torch._dynamo.maybe_mark_dynamic(each, 0)  # one kernel for any number of tokens, tuned to its width
        return self._compiled(*detached)

    @cached_property
    def _compiled(self) -> Callable[..., Sequence[Tensor]]:
        return torch.compile(self._plain, dynamic=False)
