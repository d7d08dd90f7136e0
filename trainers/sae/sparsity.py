"""How each architecture makes codes sparse, forwards and backwards. Tensors are members × rows × atoms.

Gradients here are of half the loss, summed over rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

_THRESHOLD_MEMORY_STEPS = 20
_GROUP, _LEAST_GROUPS = 8, 128


def per_member(values: Sequence[float], device: str | torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float64).float().to(device).view(-1, 1, 1)


class Sparsity(ABC):
    parameters: Sequence[Tensor] = ()
    """What it learns itself."""
    memory: Sequence[Tensor] = ()
    """What else it keeps from step to step."""

    @abstractmethod
    def codes(self, inputs: Tensor) -> Tensor:
        """It may overwrite `inputs`."""

    def backward(self, gradient: Tensor, codes: Tensor) -> tuple[Tensor, list[Tensor]]:
        """From the error's gradient at the last codes to the loss's at their inputs and at `parameters`."""
        return torch.ops.aten.threshold_backward.grad_input(gradient, codes, 0, grad_input=gradient), []

    def penalty(self, codes: Tensor) -> Tensor:
        """Each member's, for the mean row."""
        return codes.new_zeros(len(codes))

    def threshold(self, member: int) -> Tensor | None:
        """What an input must exceed in the finished dictionary, if that is more than zero."""
        return None

    def k(self, member: int) -> int | None:
        """How many latents fire in the finished dictionary, if that is fixed."""
        return None


class L1(Sparsity):
    def __init__(self, weights: Sequence[float], device: str) -> None:
        self._half_weights = per_member(weights, device) / 2

    def codes(self, inputs: Tensor) -> Tensor:
        return inputs.relu_()

    def backward(self, gradient: Tensor, codes: Tensor) -> tuple[Tensor, list[Tensor]]:
        return super().backward(gradient.add_(self._half_weights), codes)

    def penalty(self, codes: Tensor) -> Tensor:
        return 2 * self._half_weights.flatten() * codes.sum(2).mean(1)


class Jump(Sparsity):
    """A step has no gradient, so a threshold gets that of a step that is smoothed over its window."""

    def __init__(self, weights: Sequence[float], windows: Sequence[float], atoms: int, device: str) -> None:
        self._half_weights, self._windows = per_member(weights, device) / 2, per_member(windows, device)
        self._log_thresholds = self._windows.log().repeat(1, 1, atoms)
        self.parameters = [self._log_thresholds]

    def codes(self, inputs: Tensor) -> Tensor:
        self._thresholds = self._log_thresholds.exp()
        self._excess = inputs - self._thresholds
        return inputs.mul_(self._excess > 0)

    def backward(self, gradient: Tensor, codes: Tensor) -> tuple[Tensor, list[Tensor]]:
        near = self._excess.abs_().lt_(self._windows / 2)
        lost = self._half_weights * near.sum(1, True) + self._thresholds * near.mul_(gradient).sum(1, True)
        return super().backward(gradient, codes)[0], [-self._thresholds * lost / self._windows]

    def penalty(self, codes: Tensor) -> Tensor:
        return 2 * self._half_weights.flatten() * codes.count_nonzero((1, 2)) / codes.shape[1]

    def threshold(self, member: int) -> Tensor:
        return self._log_thresholds[member, 0].exp()


class TopK(Sparsity):
    def __init__(self, counts: Sequence[int], device: str) -> None:
        self._counts = counts
        self._kept = torch.arange(max(counts), device=device) < per_member(counts, device)

    def codes(self, inputs: Tensor) -> Tensor:
        self.values, self.places = _largest(inputs, max(self._counts))
        return inputs.zero_().scatter_(2, self.places, self.values.relu_().mul_(self._kept))

    def k(self, member: int) -> int:
        return self._counts[member]


def _largest(inputs: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk`. The k largest lie in the k groups with the largest maxima, which are far quicker to find."""
    groups, rest = divmod(inputs.shape[2], _GROUP)
    if rest or groups < max(8 * k, _LEAST_GROUPS) or inputs.is_cuda:
        values, places = inputs.topk(k)
        return values, places
    best = inputs.unflatten(2, (_GROUP, groups)).amax(2).topk(k, sorted=False).indices
    near = (best[:, :, None] + groups * torch.arange(_GROUP)[:, None]).flatten(2)
    values, places = inputs.gather(2, near).topk(k)
    return values, near.gather(2, places)


class BatchTopK(Sparsity):
    def __init__(self, counts: Sequence[int], device: str) -> None:
        self._counts = counts
        self._recent = torch.full((len(counts), _THRESHOLD_MEMORY_STEPS), torch.nan, device=device)
        self.memory = [self._recent]

    def codes(self, inputs: Tensor) -> Tensor:
        rows = inputs.relu_().shape[1]
        kept = (own.flatten().topk(k * rows, sorted=False).values for own, k in zip(inputs, self._counts, strict=True))
        least = torch.stack([values.min() for values in kept])
        self._recent.copy_(torch.cat([self._recent[:, 1:], least[:, None]], 1))
        return inputs.mul_(inputs >= least.view(-1, 1, 1))

    def threshold(self, member: int) -> Tensor:
        return self._recent[member].nanmean()
