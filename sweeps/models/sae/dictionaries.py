"""A sparse autoencoder's folder: ours, which SAELens loads, and those that SAELens or sparsify wrote."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from sweeps.data.files.cache import digest_files
from sweeps.models.sae.activations import Activations, Matrix
from sweeps.primitives.errors import InputError
from sweeps.primitives.text import first_line

if TYPE_CHECKING:
    from torch import Tensor

ATOMS_PER_DIMENSION = 4
"""The most atoms per dimension that recovery counts. Enough random ones come near any feature."""

_CONFIG = "cfg.json"
_WEIGHTS = "sae_weights.safetensors"
_SPARSIFY_WEIGHTS = "sae.safetensors"
_PLANTED = "planted.safetensors"
_ARCHITECTURES = ("standard", "gated", "jumprelu", "topk")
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
        pre_acts = (rows - self._on(rows, "b_dec")) @ self._on(rows, "W_enc") + self._on(rows, "b_enc")
        if self.k:
            values, latents = pre_acts.topk(self.k)
            return pre_acts.zero_().scatter_(-1, latents, values.relu())
        if "threshold" in self.weights:
            return pre_acts.relu() * (pre_acts > self._on(rows, "threshold"))
        return pre_acts.relu()

    def decode(self, codes: "Tensor") -> "Tensor":
        return codes @ self._on(codes, "W_dec") + self._on(codes, "b_dec")

    def write(self, folder: Path) -> None:
        top_k = {"k": self.k, "rescale_acts_by_decoder_norm": False} if self.k else {}
        config = {
            "architecture": self._architecture,
            "d_in": self.atoms.shape[1],
            "d_sae": len(self.atoms),
            **top_k,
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

    @property
    def _architecture(self) -> str:
        if self.k:
            return "topk"
        return "jumprelu" if "threshold" in self.weights else "standard"

    def _on(self, like: "Tensor", name: str) -> "Tensor":
        """The weights of this name, on the device of `like`."""
        import torch

        if (name, like.device) not in self._tensors:
            self._tensors[name, like.device] = torch.as_tensor(self.weights[name], device=like.device)
        return self._tensors[name, like.device]


@dataclass(frozen=True)
class PlantedFeatures:
    """Known features that were added to an SAE's training rows, as a file in its folder."""

    directions: Matrix
    """A unit row for each feature."""
    frequencies: Matrix
    """The probability that each fires on a row."""
    strengths: Matrix
    """The mean size of each when it fires, as a fraction of a centred row's median norm."""

    def write(self, folder: Path) -> None:
        save_file(vars(self), folder / _PLANTED)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        return cls(**load_file(folder / _PLANTED)) if (folder / _PLANTED).exists() else None


@dataclass(frozen=True)
class GivenDictionary:
    """A folder with one SAE. It is stored as our own are, and gives the codes that its library gives."""

    folder: Path

    @cached_property
    def digest(self) -> str:
        return digest_files([self._weights_file, self.folder / _CONFIG])

    def check_fits(self, data: Activations) -> list[str]:
        """Raise InputError if it cannot be read, or is for other activations. Returns what is doubtful."""
        self._refuse_unsupported()
        width = self._width()
        if width != data.width:
            raise InputError(f"the dictionary {self.folder} has width {width:,}, and the activations {data.width:,}.")
        if data.hook_point is None:
            return []
        hook = self._hook_name
        module = data.hook_point.module
        model = data.hook_point.model_name
        if not hook:
            return [f"{self.folder} does not say where in a model it belongs, and is measured at {module}."]
        if not data.hook_point.is_called(hook):
            raise InputError(f"the dictionary {self.folder} is for {hook}, and the data is {module}. Set data.layer.")
        made_for = self._settings.get("model_name") or model
        is_same = Path(made_for).name.lower() == Path(model).name.lower()
        return [] if is_same else [f"{self.folder} was made for {made_for}, and is measured on {model}."]

    def write(self, folder: Path) -> None:
        from safetensors.torch import load_file  # numpy has no bfloat16

        stored = {name: tensor.float().numpy() for name, tensor in load_file(self._weights_file).items()}
        if self._is_sparsify:
            stored |= {"W_enc": stored["encoder.weight"].T, "b_enc": stored["encoder.bias"]}
        elif self._architecture == "gated":
            stored |= _gated_as_jump_relu(stored)
        names: list[str] = ["W_enc", "b_enc", "W_dec", "b_dec", "threshold"]
        weights = {name: stored[name] for name in names if name in stored}
        if not self._settings.get("apply_b_dec_to_input", True):
            weights["b_enc"] = weights["b_enc"] + weights["b_dec"] @ weights["W_enc"]
        if self._settings.get("rescale_acts_by_decoder_norm"):
            norms = np.linalg.norm(weights["W_dec"], axis=1)
            weights["W_enc"] = weights["W_enc"] * norms
            weights["b_enc"] = weights["b_enc"] * norms
            weights["W_dec"] = weights["W_dec"] / norms[:, None]
        k = self._settings["k"] if self._architecture == "topk" else None
        named = {name: self._settings[name] for name in ("model_name", "model_class_name") if name in self._settings}
        Dictionary(weights, k, named | {"hook_name": self._hook_name}).write(folder)

    @cached_property
    def _weights_file(self) -> Path:
        for name in (_WEIGHTS, _SPARSIFY_WEIGHTS):
            if (self.folder / name).is_file() and (self.folder / _CONFIG).is_file():
                return self.folder / name
        within = next(self.folder.glob(f"*/{_CONFIG}"), None)
        hint = f" Name a folder within it, such as {within.parent}." if within else ""
        raise InputError(f"{self.folder} has no {_CONFIG} with {_WEIGHTS} or {_SPARSIFY_WEIGHTS} beside it.{hint}")

    @property
    def _is_sparsify(self) -> bool:
        return self._weights_file.name == _SPARSIFY_WEIGHTS

    @cached_property
    def _settings(self) -> dict[str, Any]:
        """The config, flat: before version 6, SAELens kept its metadata and a TopK's k elsewhere."""
        try:
            config = json.loads((self.folder / _CONFIG).read_bytes())
            return {**config, **(config.get("activation_fn_kwargs") or {}), **(config.get("metadata") or {})}
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.folder / _CONFIG} is damaged: {first_line(error)}") from None

    @property
    def _architecture(self) -> str:
        if self._is_sparsify:
            return str(self._settings.get("activation", "topk"))
        activation = self._settings.get("activation_fn_str") or self._settings.get("activation_fn") or "relu"
        return str(self._settings.get("architecture", "standard") if activation == "relu" else activation)

    @property
    def _hook_name(self) -> str | None:
        """sparsify names a folder after its hook point, with a folder within it for each of several seeds."""
        if not self._is_sparsify:
            return self._settings.get("hook_name") or self._settings.get("hook_point")
        is_of_a_seed = re.fullmatch(r"seed\d+", self.folder.name)
        name = self.folder.parent.name if is_of_a_seed else self.folder.name
        return name if re.fullmatch(r"[a-z_.]+\.\d+(\.[a-z_.]+)?", name) else None

    def _refuse_unsupported(self) -> None:
        settings = self._settings
        loading = settings.get("model_from_pretrained_kwargs") or {}
        problems = {
            f"has the architecture {self._architecture}": self._architecture not in _ARCHITECTURES,
            "is a transcoder or has a skip connection": settings.get("transcode") or settings.get("skip_connection"),
            "normalises its input as it runs": settings.get("normalize_activations") not in (None, False, "none"),
            "was trained on TransformerLens's centred activations": loading.get("center_writing_weights"),
            "has a fine-tuned scaling factor": settings.get("finetuning_scaling_factor"),
            "is a TopK SAE with no k": self._architecture == "topk" and not settings.get("k"),
        }
        for problem, applies in problems.items():
            if applies:
                raise InputError(f"the dictionary {self.folder} {problem}, so it cannot be measured here.")

    def _width(self) -> int:
        try:
            with safe_open(self._weights_file, "numpy") as file:
                return int(file.get_slice("W_dec").get_shape()[1])
        except SafetensorError as error:
            raise InputError(f"{self._weights_file} is damaged: {error}") from None


def _gated_as_jump_relu(stored: Mapping[str, Matrix]) -> dict[str, Matrix]:
    """A gated SAE's two encoders share their directions, so it is a JumpReLU (Rajamanoharan et al., 2024)."""
    scale = np.exp(stored["r_mag"])
    threshold = np.maximum(stored["b_mag"] - scale * stored["b_gate"], 0)
    return {"W_enc": stored["W_enc"] * scale, "b_enc": stored["b_mag"], "threshold": threshold}
