"""An adapter under the module names that its reader expects.

The language model of a multimodal checkpoint has other names in each class that loads it, and both peft and vLLM
pass over weights whose names they do not know.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load, save_file
from torch import Tensor

from sweeps.models.adapters import CONFIG_FILE, KEY_PREFIX, WEIGHTS_FILE, Adapter
from sweeps.models.architecture import ModelLayout, ends_with, layout_of
from sweeps.models.model import Model


def write_blank_adapter(folder: Path, model: Model, layers: Sequence[str], rank: int) -> Adapter:
    """An adapter on these linear layers that changes nothing, with the names that a trained one would have."""
    widths = layout_of(model).linear
    weights = {}
    for name in layers:
        output_width, input_width = widths[name]
        weights[f"{KEY_PREFIX}{name}.lora_A.weight"] = torch.zeros(rank, input_width, dtype=torch.bfloat16)
        weights[f"{KEY_PREFIX}{name}.lora_B.weight"] = torch.zeros(output_width, rank, dtype=torch.bfloat16)
    save_file(weights, folder / WEIGHTS_FILE)
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank, "target_modules": layers}
    (folder / CONFIG_FILE).write_text(json.dumps(config))
    add_published_names(folder, model)
    return Adapter(folder)


def adapted_layers(adapter: Adapter, model: Model) -> list[str]:
    """The layers of the language model that an adapter changes, as `load_network` names them."""
    names = map(layout_of(model).loaded_name, _weight_names(adapter))
    return _adapted_modules(name for name in names if name)


def with_loaded_names(adapter: Adapter, model: Model, spare_folder: Path) -> Path:
    """The adapter's folder if it has only the names of `load_network`, or else a copy in `spare_folder`."""
    layout = layout_of(model)
    if all(layout.loaded_name(name) == name for name in _weight_names(adapter)):
        return adapter.folder
    _write_renamed(adapter, layout, layout.loaded_name, spare_folder)
    return spare_folder


def with_published_names(adapter: Adapter, model: Model, spare_folder: Path) -> Path:
    """The adapter's folder if it has every weight under the name of the checkpoint's class, or else such a copy."""
    layout = layout_of(model)
    names = set(_weight_names(adapter))
    if all(layout.published_name(name) in names for name in names):
        return adapter.folder
    _write_renamed(adapter, layout, layout.published_name, spare_folder)
    return spare_folder


def add_published_names(folder: Path, model: Model) -> None:
    """Keep each weight of a new adapter under the name of the checkpoint's class too, so that both classes load it."""
    layout = layout_of(model)
    if layout.loaded == layout.published:
        return
    weights, config = _read(folder)
    config["target_modules"] = sorted(_target(module, layout) for module in _adapted_modules(weights))
    copies = {layout.published_name(name) or name: tensor.clone() for name, tensor in weights.items()}
    _write(folder, weights | copies, config)


def _write_renamed(adapter: Adapter, layout: ModelLayout, rename: Callable[[str], str | None], folder: Path) -> None:
    """Weights in a tower are left out, since text never passes through one."""
    stored, config = _read(adapter.folder)
    weights = {}
    for name, tensor in stored.items():
        if new_name := rename(name):
            weights[new_name] = tensor
    config["target_modules"] = sorted(_target(module, layout) for module in _adapted_modules(weights))
    for patterns in ("rank_pattern", "alpha_pattern"):
        config[patterns] = {rename(name) or name: value for name, value in (config.get(patterns) or {}).items()}
    if config.get("modules_to_save"):
        config["modules_to_save"] = [name for name in map(rename, config["modules_to_save"]) if name]
    _write(folder, weights, config)


def _read(folder: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    stored = load((folder / WEIGHTS_FILE).read_bytes())
    weights = {key.removeprefix(KEY_PREFIX): tensor for key, tensor in stored.items()}
    return weights, json.loads((folder / CONFIG_FILE).read_bytes())


def _write(folder: Path, weights: dict[str, Tensor], config: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_file({KEY_PREFIX + name: tensor for name, tensor in weights.items()}, folder / WEIGHTS_FILE, {"format": "pt"})
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _target(module: str, layout: ModelLayout) -> str:
    """A module's name within the decoder, which matches in every class, unless it would match in a tower too."""
    short_name = module.removeprefix(f"{layout.published.decoder}.").removeprefix(f"{layout.loaded.decoder}.")
    return module if any(ends_with(layer, short_name) for layer in layout.tower_layers) else short_name


def _weight_names(adapter: Adapter) -> list[str]:
    with safe_open(adapter.folder / WEIGHTS_FILE, "numpy") as file:
        return [key.removeprefix(KEY_PREFIX) for key in file.keys()]  # noqa: SIM118


def _adapted_modules(weight_names: Iterable[str]) -> list[str]:
    return sorted({name.partition(".lora_")[0] for name in weight_names if ".lora_" in name})
