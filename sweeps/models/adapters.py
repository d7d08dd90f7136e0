"""A peft LoRA adapter folder, and whether it fits a model."""

import json
import re
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from sweeps.data.files.cache import digest_files
from sweeps.models.model import Model
from sweeps.models.tokenizer import load_tokenizer
from sweeps.primitives.errors import InputError
from sweeps.primitives.text import short_list

if TYPE_CHECKING:
    from sweeps.models.architecture import ModelLayout

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."
_FACTOR = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
_MERGE_IT = (
    "Merge it into its base with peft's merge_and_unload(), save the result with the tokenizer that it was trained "
    "with, and give that folder in its place."
)


@dataclass(frozen=True)
class Adapter:
    """A peft LoRA adapter folder. Each property is read once, so make a new Adapter after the folder changes."""

    folder: Path

    def __post_init__(self) -> None:
        if not self.folder.is_dir():
            raise InputError(f"the adapter folder {self.folder} does not exist.")
        for name in (CONFIG_FILE, WEIGHTS_FILE):
            if not (self.folder / name).is_file():
                raise InputError(f"the adapter folder {self.folder} has no {name}.")

    @cached_property
    def digest(self) -> str:
        return digest_files([self.folder / CONFIG_FILE, self.folder / WEIGHTS_FILE])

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

    @property
    def scale(self) -> float:
        """What a plain adapter's products are multiplied by."""
        rank = self._config.get("r", 8)
        alpha = self._config.get("lora_alpha", 8)
        divisor = rank**0.5 if self._config.get("use_rslora") else rank
        return float(alpha / divisor)

    @property
    def base_name(self) -> str:
        """The model that it says it was made for. Empty if it does not say."""
        return str(self._config.get("base_model_name_or_path") or "")

    def write(self, folder: Path) -> None:
        for name in (CONFIG_FILE, WEIGHTS_FILE):
            shutil.copyfile(self.folder / name, folder / name)

    def check_fits(self, model: Model) -> None:
        """Raise InputError unless every weight lands on a layer. Engines would silently serve the base instead."""
        from sweeps.models.architecture import layout_of

        layout = layout_of(model)
        layers = {}
        for module, _ in sorted(self._factors):
            if name := layout.loaded_name(module):  # text never passes through a tower, so that has no name
                layers[module] = name
        self._check_layers(layers, layout, model)
        self._check_vocabulary(layout, model)
        for (module, side), shape in self._factors.items():
            if module not in layers:
                continue
            outputs, inputs = layout.linear[layers[module]]
            adapter_width = shape[1] if side == "A" else shape[0]
            layer_width = inputs if side == "A" else outputs
            if adapter_width != layer_width:
                raise InputError(
                    f"the adapter {self.folder} has width {adapter_width} at {module}, where {model.name} has "
                    f"{layer_width}. Was it trained on another model?"
                )
        if untargeted := [module for module in layers if not self._targets(module)]:
            raise InputError(
                f"the adapter {self.folder} has weights for {short_list(untargeted)}, but target_modules in its "
                f"{CONFIG_FILE} does not match them, so peft would leave them out."
            )

    def rows_for_tokens(self, model: Model) -> int | None:
        """The size of the vocabulary that its weights were made for, if any of them has a row for each token."""
        from sweeps.models.architecture import layout_of

        return max(self._vocabulary_sizes(layout_of(model)), default=None)

    def _check_layers(self, layers: dict[str, str], layout: "ModelLayout", model: Model) -> None:
        stray = [module for module, name in layers.items() if name not in layout.linear]
        if routed := [module for module in stray if layout.is_routed(layers[module])]:
            raise InputError(
                f"the adapter {self.folder} adapts experts or their router ({short_list(routed)}), which the engines "
                f"do not serve as an adapter. {_MERGE_IT}"
            )
        if len(stray) == len(layers):
            modules = sorted({module for module, _ in self._factors})
            raise InputError(
                f"the adapter {self.folder} matches no module of {model.name}. It adapts "
                f"{short_list(modules) or 'nothing'}; the language model has {short_list(layout.linear)}. Was it "
                "trained on another model?"
            )
        if stray:
            raise InputError(f"the adapter {self.folder} adapts {short_list(stray)}, which {model.name} does not have.")

    def _check_vocabulary(self, layout: "ModelLayout", model: Model) -> None:
        """Prompts are encoded by the model's tokenizer, and its embeddings keep their size."""
        sizes = self._vocabulary_sizes(layout)
        tokens = layout.vocabulary_size
        if other_sizes := sizes - {tokens}:
            raise InputError(
                f"the adapter {self.folder} has weights for {max(other_sizes):,} tokens, and {model.name} has "
                f"{tokens:,}: it was trained with a tokenizer of its own. {_MERGE_IT}"
            )
        # Many models have spare rows, so that a token can be added without a change of size.
        if (sizes or self._config.get("trainable_token_indices")) and (self.folder / "tokenizer.json").exists():
            vocabulary = load_tokenizer(Model(name=str(self.folder))).get_vocab()
            if added := sorted(vocabulary.keys() - load_tokenizer(model).get_vocab().keys()):
                raise InputError(
                    f"the adapter {self.folder} was trained with a tokenizer of its own, which has {short_list(added)} "
                    f"where that of {model.name} does not. {_MERGE_IT}"
                )

    def _vocabulary_sizes(self, layout: "ModelLayout") -> set[int]:
        """The number of tokens in each weight that has a row or a column for every token."""
        sizes = set()
        for key, shape in self._shapes.items():
            name = layout.loaded_name(key.removeprefix(KEY_PREFIX))
            for module in (layout.embedding, layout.output_layer):
                if name in (f"{module}.weight", f"{module}.base_layer.weight", f"{module}.lora_B.weight"):
                    sizes.add(shape[0])
                elif name == f"{module}.lora_embedding_A":
                    sizes.add(shape[1])
        return sizes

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
            config = json.loads((self.folder / CONFIG_FILE).read_bytes())
        except ValueError as error:
            raise InputError(f"{self.folder / CONFIG_FILE} is not valid JSON: {error}") from error
        if not isinstance(config, dict) or config.get("peft_type") != "LORA":
            raise InputError(f"{self.folder / CONFIG_FILE} does not describe a LoRA adapter.")
        return config

    @cached_property
    def _shapes(self) -> dict[str, list[int]]:
        try:
            with safe_open(self.folder / WEIGHTS_FILE, "numpy") as file:
                return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise InputError(f"{self.folder / WEIGHTS_FILE} is damaged: {error}") from error

    @cached_property
    def _factors(self) -> dict[tuple[str, str], list[int]]:
        matches = ((_FACTOR.fullmatch(name), shape) for name, shape in self._shapes.items())
        return {(match["module"], match["side"]): shape for match, shape in matches if match}
