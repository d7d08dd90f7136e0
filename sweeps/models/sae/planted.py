"""Known features that were added to an SAE's training rows, as a file beside its checkpoint."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from safetensors.numpy import load_file, save_file

from sweeps.models.sae.activations import Matrix

_FILE = "planted.safetensors"


@dataclass(frozen=True)
class PlantedFeatures:
    directions: Matrix
    """A unit row for each feature."""
    frequencies: Matrix
    """The probability that each fires on a row."""
    strengths: Matrix
    """The mean size of each when it fires, as a fraction of a centred row's median norm."""

    def write(self, folder: Path) -> None:
        save_file(vars(self), folder / _FILE)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        return cls(**load_file(folder / _FILE)) if (folder / _FILE).exists() else None
