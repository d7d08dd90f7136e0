"""Planted features: a ground truth for activations that have none."""

from itertools import product
from typing import Annotated

import numpy as np
from pydantic import Field

from sweeps.core import Matrix, PlantedFeatures, Settings, derive_seed


class Planting(Settings):
    """Random directions that fire on their own, at each combination of a frequency and a strength."""

    frequencies: Annotated[tuple[Annotated[float, Field(gt=0, lt=1)], ...], Field(min_length=1)] = (0.001, 0.004, 0.016)
    """The probabilities that a planted feature fires on a row."""
    strengths: Annotated[tuple[Annotated[float, Field(gt=0)], ...], Field(min_length=1)] = (0.1, 0.2, 0.4)
    """The mean sizes of a planted feature that fires, as fractions of a centred row's median norm."""
    per_level: Annotated[int, Field(ge=1)] | None = None
    """The number of features for each combination. Default: one for every 32 dimensions, and from 3 to 16."""
    seed: int = 0
    """The random seed of the directions, which all candidates and seeds share."""

    def features(self, width: int) -> PlantedFeatures:
        count = self.per_level or min(max(width // 32, 3), 16)
        levels = np.repeat(np.array([*product(self.frequencies, self.strengths)], np.float32), count, axis=0)
        rng = np.random.default_rng(derive_seed(self.seed, "planted"))
        directions = rng.standard_normal((len(levels), width), np.float32)
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        frequencies, strengths = levels.T.copy()
        return PlantedFeatures(directions, frequencies, strengths)


def draw_amounts(features: PlantedFeatures, rows: int, seed: int) -> Matrix:
    """How much of each feature each row gets: nothing, or from half to one and a half of its strength."""
    uniform = np.random.default_rng(seed).random((rows, len(features.directions)), np.float32)
    draws = uniform / features.frequencies  # below 1 where a feature fires, and then uniform again
    amounts: Matrix = np.where(draws < 1, (draws + 0.5) * features.strengths, 0)
    return amounts
