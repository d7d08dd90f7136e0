"""Which class of transformers runs a model, and where its parts are. Needs no weights."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from sweeps.models.model import Model
from sweeps.primitives.errors import InputError
from sweeps.primitives.text import first_line

Network = Any  # a transformers causal language model, perhaps wrapped by peft
LLAMA_LIKE_MODELS = ("llama", "mistral", "qwen2", "qwen3")
"""The model types that fused layers and `PackedDecoder` serve. A test checks each one's results."""


def read_config(model: Model) -> Any:
    return transformers.AutoConfig.from_pretrained(model.folder(weights=False))


def is_multimodal(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder


def auto_class(config: Any) -> Any:
    """The class that loads a checkpoint. A multimodal one is loaded whole if it has no class for text alone."""
    if is_multimodal(config) and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def attention_options(config: Any) -> dict[str, str]:
    """The arguments with which attention is computed in full. The default, sdpa, leaves out soft-capping."""
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        return {"attn_implementation": "eager"}
    return {}


def has_llama_layers(config: Any) -> bool:
    """Whether the decoder layers are Llama's, perhaps with biases or with norms on their heads, and have no window."""
    if config.model_type not in LLAMA_LIKE_MODELS:
        return False
    return config.hidden_act == "silu" and not getattr(config, "sliding_window", None)


def skeleton(model: Model) -> Network:
    """The model's modules, without weights."""
    try:
        config = read_config(model)
        with torch.device("meta"):
            return auto_class(config).from_config(config)
    except ValueError as error:
        raise InputError(f"{model.name} is not a causal language model: {first_line(error)}") from error


@dataclass(frozen=True)
class Naming:
    """What one class calls the two parts of a language model."""

    decoder: str
    output: str

    def translate(self, name: str, other: "Naming") -> str | None:
        """The other class's name for a module or a weight. None if it is in neither part."""
        for part, other_part in ((self.output, other.output), (self.decoder, other.decoder)):
            if is_within(name, part):
                return other_part + name.removeprefix(part)
        return None


_MULTIMODAL_NAMINGS = (
    Naming("model.language_model", "lm_head"),
    Naming("language_model.model", "language_model.lm_head"),  # before transformers 4.52
)
_TEXT_NAMING = Naming("model", "lm_head")


@dataclass(frozen=True)
class ModelLayout:
    """The parts of a model, by their names in the network that `load_network` gives."""

    linear: dict[str, tuple[int, int]]
    """The output and input width of each linear layer of the language model."""
    embedding: str
    vocabulary_size: int
    experts: list[str]
    """The modules that each hold the experts of one layer."""
    routers: list[str]
    towers: list[str]
    """The last part of the name of each module beside the language model: `vision_tower`."""
    tower_layers: list[str]
    """The linear layers in those, as the checkpoint's class names them."""
    loaded: Naming
    published: Naming
    """The naming of the checkpoint's class, which vLLM expects. It differs where only the language model is loaded."""

    @property
    def output_layer(self) -> str:
        return self.loaded.output

    @property
    def has_loaded_towers(self) -> bool:
        """Whether `load_network` loads the vision or audio towers too."""
        return bool(self.towers) and self.loaded == self.published

    def loaded_name(self, name: str) -> str | None:
        """The name of an adapter's module or weight here, whichever class it was trained in. None in a tower."""
        if not set(name.split(".")[:2]).isdisjoint(self.towers):
            return None
        namings = [self.published, *_MULTIMODAL_NAMINGS, _TEXT_NAMING] if self.towers else _MULTIMODAL_NAMINGS
        for naming in namings:
            if translated := naming.translate(name, self.loaded):
                return translated
        return name

    def published_name(self, name: str) -> str | None:
        """The name of an adapter's module or weight in the checkpoint's class. None in a tower."""
        loaded_name = self.loaded_name(name)
        if loaded_name is None:
            return None
        return self.loaded.translate(loaded_name, self.published) or loaded_name

    def is_routed(self, name: str) -> bool:
        """Whether a module is part of an expert or of a router."""
        return any(is_within(name, part) for part in self.experts + self.routers)


@cache
def layout_of(model: Model) -> ModelLayout:
    network = skeleton(model)
    config = read_config(model)
    whole = network
    towers = []
    if is_multimodal(config):
        with torch.device("meta"):
            whole = transformers.AutoModelForImageTextToText.from_config(config)
        towers = _towers(whole)
    experts = [name for name, module in network.named_modules() if _holds_experts(name, module)]
    routers = []
    for name in experts:
        routers += _routers(network, block=name.rpartition(".")[0])
    return ModelLayout(
        linear={name: widths for name, widths in _linear(network).items() if not _is_in_any(name, towers)},
        embedding=_name_of(network.get_input_embeddings(), network),
        vocabulary_size=len(network.get_input_embeddings().weight),
        experts=experts,
        routers=routers,
        towers=[name.rpartition(".")[2] for name in towers],
        tower_layers=[name for name in _linear(whole) if _is_in_any(name, towers)],
        loaded=_naming(network),
        published=_naming(whole),
    )


def is_within(name: str, module: str) -> bool:
    return f"{name}.".startswith(f"{module}.")


def ends_with(name: str, target: str) -> bool:
    """Whether an entry of peft's `target_modules` matches a module."""
    return f".{name}".endswith(f".{target}")


def _is_in_any(name: str, modules: list[str]) -> bool:
    return any(is_within(name, module) for module in modules)


def _linear(network: Network) -> dict[str, tuple[int, int]]:
    layers = {}
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.Linear):
            layers[name] = (module.out_features, module.in_features)
        elif isinstance(module, Conv1D):
            layers[name] = (module.nf, module.nx)
    return layers


def _naming(network: Network) -> Naming:
    decoder = _name_of(network.get_input_embeddings(), network).rpartition(".")[0]
    return Naming(decoder, _name_of(network.get_output_embeddings(), network))


def _name_of(wanted: torch.nn.Module, network: Network) -> str:
    return next((name for name, module in network.named_modules() if module is wanted), "")


def _towers(network: Network) -> list[str]:
    """The modules that branch off on the way down to the decoder, other than the output layer."""
    naming = _naming(network)
    towers = []
    for name, _ in network.named_modules():
        parent = name.rpartition(".")[0]
        is_above_decoder = not parent or naming.decoder.startswith(f"{parent}.")
        if name and is_above_decoder and not is_within(naming.decoder, name) and not is_within(naming.output, name):
            towers.append(name)
    return towers


def _holds_experts(name: str, module: torch.nn.Module) -> bool:
    return ends_with(name, "experts") or type(module).__name__.endswith("Experts")


def _routers(network: Network, block: str) -> list[str]:
    children = [name for name, _ in network.get_submodule(block).named_children()]
    return [f"{block}.{name}" for name in children if name.endswith(("gate", "router"))]
