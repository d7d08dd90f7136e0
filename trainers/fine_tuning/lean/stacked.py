"""The adapters of several runs on one base. Each run's tokens go through its own, by grouped matrix products."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from sweeps.core.weights import passes_self_check, to_device, with_gradients
from trainers.fine_tuning.lean.projections import AdaptedLayer, Factors

_ALIGNMENT = 8
"""Grouped products need rows of whole multiples of 16 bytes."""


class StackedLayer(AdaptedLayer):
    def __init__(self, base_layer: nn.Linear) -> None:
        super().__init__()
        self.base_layer, self.widths = base_layer, (base_layer.in_features, base_layer.out_features)
        self.current: Factors | None = None

    def factors(self, dtype: torch.dtype) -> Factors:
        assert self.current is not None
        return self.current


class AdapterStack:
    """Gives the layers of a network the adapters of the runs in each pass.

    A run's adapter is one flat tensor, so that its optimizer takes one operation for it: every layer's A, and then
    every layer's B transposed. Ranks are padded to the largest with zeros, whose gradients are zero too.
    """

    def __init__(self, layers: Sequence[StackedLayer], largest_rank: int) -> None:
        self._layers, self._rank = layers, -(-largest_rank // _ALIGNMENT) * _ALIGNMENT
        self._sizes = [self._rank * layer.widths[side] for side in (0, 1) for layer in layers]

    def flat(self, weights: Sequence[Tensor]) -> Tensor:
        """One run's flat tensor, from its weights in peft's order and shapes."""
        flat = weights[0].new_zeros(sum(self._sizes), dtype=torch.float32)
        for view, weight in zip(self.views([flat], rank=len(weights[0])), weights, strict=True):
            view.copy_(weight.detach())
        return flat.requires_grad_()

    def views(self, flats: Sequence[Tensor], rank: int) -> list[Tensor]:
        """One run's weights in peft's order and shapes, as views of its one flat tensor."""
        parts = [part.view(self._rank, -1)[:rank] for part in flats[0].detach().split(self._sizes)]
        downs, ups = parts[: len(self._layers)], parts[len(self._layers) :]
        return [view for down, up in zip(downs, ups, strict=True) for view in (down, up.T)]

    def select(self, flats: Sequence[Tensor], scales: Sequence[float], ends: Sequence[int], dtype: torch.dtype) -> None:
        """Have the next pass use these runs' adapters, each for the tokens up to its end."""
        device, count = flats[0].device, len(self._layers)
        downs, ups = torch.stack(list(flats)).split([sum(self._sizes[:count]), sum(self._sizes[count:])], 1)
        ups = ups * to_device(scales, device, ups.dtype)[:, None]
        parts = zip(
            downs.to(dtype).split(self._sizes[:count], 1), ups.to(dtype).split(self._sizes[count:], 1), strict=True
        )
        offsets = to_device(ends, device, torch.int32)
        for layer, pair in zip(self._layers, parts, strict=True):
            down, up = (part.unflatten(1, (self._rank, -1)) for part in pair)
            layer.current = Factors(down, up, ends=offsets)


def can_stack(widths: frozenset[tuple[int, int]], device: torch.device, dtype: torch.dtype) -> bool:
    """Whether stacked layers of these input and output widths give each run what it would get alone."""
    samples = (partial(_sample, sorted(widths), device, dtype, together) for together in (True, False))
    return passes_self_check("stacking", (widths, device, dtype), *samples)


def _sample(
    widths: Sequence[tuple[int, int]], device: torch.device, dtype: torch.dtype, together: bool
) -> list[Tensor]:
    ranks, scales, tokens = (3, 8, 12), (2.0, 0.5, 1.0), (5, 1, 14)
    layers = [StackedLayer(nn.Linear(*pair, device=device, dtype=dtype).requires_grad_(False)) for pair in widths]
    stack, flats = AdapterStack(layers, max(ranks)), []
    for rank in ranks:
        shapes = [shape for wide, out in widths for shape in ((rank, wide), (out, rank))]
        flats.append(stack.flat([torch.randn(shape).to(device) / shape[1] ** 0.5 for shape in shapes]))
    inputs = [torch.randn(sum(tokens), wide).to(device, dtype).requires_grad_() for wide, _ in widths]
    if together:
        stack.select(flats, scales, [sum(tokens[: run + 1]) for run in range(len(ranks))], dtype)
        return with_gradients(
            torch.cat([layer(rows) for layer, rows in zip(layers, inputs, strict=True)], 1), inputs + flats
        )
    outputs = []
    for run, (flat, scale) in enumerate(zip(flats, scales, strict=True)):
        stack.select([flat], [scale], [tokens[run]], dtype)
        own = []
        for layer, rows in zip(layers, inputs, strict=True):
            rows, factors = rows.split(tokens)[run], layer.factors(dtype)
            own.append(layer.base_layer(rows) + rows @ factors.down[0].T @ factors.up[0])
        outputs.append(torch.cat(own, 1))
    return with_gradients(torch.cat(outputs), inputs + flats)
