"""The data loader of a stack of SAEs."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sweeps.core import Matrix, derive_seed, noise_floor, read_training_activations
from trainers.sae.sparsity import per_member

_SAMPLE_VALUES = 1 << 24
_STEPS_PER_DRAW = 64


class Batches:
    """Centred, scaled batches of activations. Each member samples rows with its own random generator."""

    def __init__(self, folder: Path, scaled: Sequence[bool], device: str) -> None:
        self._rows, self._device = read_training_activations(folder), device
        self.width = self._rows.shape[1]
        stride = math.ceil(self._rows.size / _SAMPLE_VALUES)
        sample = np.array(self._rows[::stride])
        self.mean: Matrix = sample.mean(0, np.float64).astype(np.float32)
        self.noise_floor = noise_floor(sample)
        sample -= self.mean
        self._scale = float(np.sqrt(np.square(sample, dtype=np.float64).sum(1).mean()))
        self.scales = [self._scale if is_scaled else 1.0 for is_scaled in scaled]
        """The divisor of each member's rows."""
        self.sample = torch.from_numpy(sample / self._scale).to(device)
        """An evenly spaced sample of the rows, centred and scaled. For a small data set it is all of them."""
        self._mean = torch.from_numpy(self.mean).to(device)
        self._sample_is_all = stride == 1
        self._unscale = None if all(scaled) else per_member([self._scale / scale for scale in self.scales], device)

    def stream(self, seeds: Sequence[int], size: int, skip: int = 0) -> Iterator[Tensor]:
        """Yield batches of members × rows × width endlessly, after skipping the first `skip`."""
        rngs = [np.random.default_rng(derive_seed(seed, "rows")) for seed in seeds]
        while True:
            draws = [rng.integers(len(self._rows), size=(_STEPS_PER_DRAW, size)) for rng in rngs]
            for indices in np.concatenate(draws, axis=1)[skip:]:
                rows = self._gather(indices).view(len(seeds), size, self.width)
                yield rows if self._unscale is None else rows.mul_(self._unscale)
            skip = max(skip - _STEPS_PER_DRAW, 0)

    def normalized(self, rows: Tensor) -> Tensor:
        """Centre and scale raw activations of members × rows × width."""
        rows = (rows - self._mean).div_(self._scale)
        return rows if self._unscale is None else rows.mul_(self._unscale)

    def median_norm(self, member: int) -> float:
        """The median norm of one member's rows."""
        return float(self.sample.norm(dim=1).median().item() * self._scale / self.scales[member])

    def _gather(self, indices: np.ndarray) -> Tensor:
        if self._sample_is_all:
            return self.sample.index_select(0, torch.from_numpy(indices).to(self._device))
        rows = torch.from_numpy(np.asarray(self._rows[indices])).to(self._device)
        return rows.sub_(self._mean).div_(self._scale)
