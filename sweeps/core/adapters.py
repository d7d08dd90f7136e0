"""A peft LoRA adapter folder, and whether it fits a model."""

import json
import re
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from sweeps.core.errors import InputError, some
from sweeps.core.hashing import digest_files
from sweeps.core.model import Model

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<side>[AB])\.weight")


@dataclass(frozen=True)
class Adapter:
    """Each property is read once, so make a new Adapter after the folder changes."""

    folder: Path

    def __post_init__(self) -> None:
        if not self.folder.is_dir():
            raise InputError(f"the adapter folder {self.folder} does not exist.")
        for name in (_CONFIG, _WEIGHTS):
            if not (self.folder / name).is_file():
                raise InputError(f"the adapter folder {self.folder} has no {name}.")

    @cached_property
    def digest(self) -> str:
        return digest_files([self.folder / _CONFIG, self.folder / _WEIGHTS])

    @cached_property
    def rank(self) -> int:
        return max((shape[0] for (_, side), shape in self._factors.items() if side == "A"), default=1)

    @cached_property
    def is_plain(self) -> bool:
        """Whether it only adds low-rank products at one scale. DoRA and saved modules do more."""
        return (
            len(self._factors) == len(self._shapes)
            and self._config.get("init_lora_weights", True) in (True, False, "gaussian")
            and not any(self._config.get(key) for key in ("rank_pattern", "alpha_pattern", "alora_invocation_tokens"))
        )

    def write(self, folder: Path) -> None:
        for name in (_CONFIG, _WEIGHTS):
            shutil.copyfile(self.folder / name, folder / name)

    def check_fits(self, model: Model) -> None:
        """Raise InputError unless every weight lands on a layer. Engines would silently serve the base instead."""
        from sweeps.core.weights import linear_layers

        layers = linear_layers(model)
        modules = sorted({module for module, _ in self._factors})
        stray = [module for module in modules if module not in layers]
        if len(stray) == len(modules):
            raise InputError(
                f"the adapter {self.folder} matches no module of {model.name}. It adapts {some(modules) or 'nothing'}; "
                f"the model has {some(layers)}. Was it trained on another model?"
            )
        if stray:
            raise InputError(f"the adapter {self.folder} adapts {some(stray)}, which {model.name} does not have.")
        for (module, side), shape in self._factors.items():
            outputs, inputs = layers[module]
            found, wanted = (shape[1], inputs) if side == "A" else (shape[0], outputs)
            if found != wanted:
                raise InputError(
                    f"the adapter {self.folder} has width {found} at {module}, where {model.name} has {wanted}. "
                    "Was it trained on another model?"
                )
        if untargeted := [module for module in modules if not self._targets(module)]:
            raise InputError(
                f"the adapter {self.folder} has weights for {some(untargeted)}, but target_modules in its "
                f"{_CONFIG} does not match them, so peft would leave them out."
            )

    def _targets(self, module: str) -> bool:
        targets = self._config.get("target_modules")
        if targets in (None, "all-linear"):
            return True
        if isinstance(targets, str):
            return re.fullmatch(targets, module) is not None
        return any(f".{module}".endswith(f".{target}") for target in targets)

    @cached_property
    def _config(self) -> dict[str, Any]:
        try:
            config = json.loads((self.folder / _CONFIG).read_bytes())
        except ValueError as error:
            raise InputError(f"{self.folder / _CONFIG} is not valid JSON: {error}") from error
        if not isinstance(config, dict) or config.get("peft_type") != "LORA":
            raise InputError(f"{self.folder / _CONFIG} does not describe a LoRA adapter.")
        return config

    @cached_property
    def _shapes(self) -> dict[str, list[int]]:
        try:
            with safe_open(self.folder / _WEIGHTS, "numpy") as file:
                return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise InputError(f"{self.folder / _WEIGHTS} is damaged: {error}") from error

    @cached_property
    def _factors(self) -> dict[tuple[str, str], list[int]]:
        matches = ((_FACTOR.fullmatch(name), shape) for name, shape in self._shapes.items())
        return {(match["module"], match["side"]): shape for match, shape in matches if match}
