"""A trained sparse autoencoder, as a folder that SAELens loads."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from safetensors.numpy import load_file, save_file

from sweeps.models.sae.activations import Matrix

if TYPE_CHECKING:
    from torch import Tensor

ATOMS_PER_DIMENSION = 4
"""The most atoms per dimension that recovery counts. Enough random ones come near any feature."""

_CONFIG, _WEIGHTS = "cfg.json", "sae_weights.safetensors"
_SAE_LENS_VERSION = "6.0.0"
"""The version to write into the config. Without one, SAELens reads it as its older format."""


@dataclass(frozen=True)
class Dictionary:
    """A trained SAE. It takes raw activations: their centring and scaling are folded into the weights."""

    weights: Mapping[str, Matrix]
    """`W_enc`, `b_enc`, `W_dec`, `b_dec`, and for JumpReLU `threshold`."""
    k: int | None = None
    """The k of a TopK SAE."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    _tensors: dict[tuple[str, Any], "Tensor"] = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def atoms(self) -> Matrix:
        """The decoder directions as unit rows. If it was trained here, those that carry most are first."""
        decoder = self.weights["W_dec"]
        norms = np.linalg.norm(decoder, axis=1, keepdims=True)
        return decoder if np.allclose(norms, 1) else decoder / np.where(norms > 0, norms, 1)

    @property
    def leading_atoms(self) -> Matrix:
        return self.atoms[: ATOMS_PER_DIMENSION * self.atoms.shape[1]]

    def encode(self, rows: "Tensor") -> "Tensor":
        inputs = (rows - self._on(rows, "b_dec")) @ self._on(rows, "W_enc") + self._on(rows, "b_enc")
        if self.k:
            values, places = inputs.topk(self.k)
            return inputs.zero_().scatter_(-1, places, values.relu())
        return inputs.relu() * (inputs > self._on(rows, "threshold")) if "threshold" in self.weights else inputs.relu()

    def decode(self, codes: "Tensor") -> "Tensor":
        return codes @ self._on(codes, "W_dec") + self._on(codes, "b_dec")

    def write(self, folder: Path) -> None:
        config = {
            "architecture": "topk" if self.k else "jumprelu" if "threshold" in self.weights else "standard",
            "d_in": self.atoms.shape[1],
            "d_sae": len(self.atoms),
            **({"k": self.k, "rescale_acts_by_decoder_norm": False} if self.k else {}),
            "dtype": "float32",
            "device": "cpu",
            "apply_b_dec_to_input": True,
            "normalize_activations": "none",
            "metadata": {"sae_lens_version": _SAE_LENS_VERSION, "sae_lens_training_version": None, **self.metadata},
        }
        (folder / _CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        save_file({name: values.copy(order="C") for name, values in self.weights.items()}, folder / _WEIGHTS)

    @classmethod
    def read(cls, folder: Path) -> Self:
        config = json.loads((folder / _CONFIG).read_bytes())
        return cls(load_file(folder / _WEIGHTS), config.get("k"), config["metadata"])

    @staticmethod
    def is_in(folder: Path) -> bool:
        return (folder / _WEIGHTS).is_file()

    def _on(self, like: "Tensor", name: str) -> "Tensor":
        import torch

        if (name, like.device) not in self._tensors:
            self._tensors[name, like.device] = torch.as_tensor(self.weights[name], device=like.device)
        return self._tensors[name, like.device]
