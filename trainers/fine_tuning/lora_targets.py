"""The choice of the layers that LoRA adapts in a model."""

from dataclasses import dataclass
from functools import cache

from sweeps.core import InputError, Model, first_line, short_list, suggest
from sweeps.models.architecture import ModelLayout, ends_with, layout_of, skeleton

_EXPERT_PROJECTIONS = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3")


@dataclass(frozen=True)
class Targets:
    """The layers that LoRA adapts, and notes for the user on those that it leaves out."""

    layers: list[str]
    """The full name of each linear layer that is adapted."""
    for_peft: list[str] | str
    """LoraConfig's `target_modules`. It equals `layers` where short names would match too much."""
    notes: list[str]


@cache
def choose_targets(model: Model, target_modules: tuple[str, ...], merge: bool, prefixes: tuple[str, ...]) -> Targets:
    """Resolve `target_modules` to the layers whose names have one of these prefixes.

    Raises InputError for a target that matches none, or that no engine serves.
    """
    layout = layout_of(model)
    # Given short names, peft also adapts a tower's layers, and rewrites some to mean the experts and their router.
    needs_full_names = layout.has_loaded_towers or (bool(layout.experts) and not merge) or prefixes != ("",)
    allowed = []
    for name in layout.linear:
        is_within_prefixes = name.startswith(prefixes) or name == layout.output_layer
        if is_within_prefixes and not (needs_full_names and layout.is_routed(name)):
            allowed.append(name)
    for target in target_modules:
        if not any(ends_with(name, target) for name in allowed):
            raise InputError(f"trainer.target_modules: {_explain_bad_target(target, allowed, layout, model)}")
    if target_modules:
        layers = [name for name in allowed if any(ends_with(name, target) for target in target_modules)]
    else:
        layers = [name for name in allowed if name != layout.output_layer]
    for_peft = layers if needs_full_names else (list(target_modules) or "all-linear")

    left_out = []
    may_mean_experts = not target_modules or any(target in _EXPERT_PROJECTIONS for target in target_modules)
    if layout.experts and may_mean_experts and (needs_full_names or not _peft_adapts_experts(model, for_peft)):
        left_out.append("its experts, which hold most of its weights")
    if layout.towers and not target_modules:
        left_out.append(f"the parts that text does not pass through ({', '.join(layout.towers)})")
    if not left_out:
        return Targets(layers, for_peft, notes=[])
    note = f"LoRA adapts {short_list(_short_names(layers), 20)} in {model.name}, and not {', nor '.join(left_out)}."
    return Targets(layers, for_peft, [note])


def _explain_bad_target(target: str, allowed: list[str], layout: ModelLayout, model: Model) -> str:
    choices = short_list(_short_names([name for name in allowed if name != layout.output_layer]), 20)
    is_routed = any(ends_with(name, target) for name in [*layout.experts, *layout.routers, *layout.linear])
    if is_routed or (layout.experts and target in _EXPERT_PROJECTIONS):
        return (
            f"{target} is part of the experts or routers of {model.name}, which the engines do not serve as an "
            f"adapter. Choose from: {choices}. trainer=full trains the experts too."
        )
    if any(ends_with(name, target) for name in layout.tower_layers):
        return f"{target} is not in the language model of {model.name}: text never trains it. Choose from: {choices}."
    return f"{target} matches no module of {model.name}. {suggest(target, _short_names(allowed))}"


def _peft_adapts_experts(model: Model, target_modules: list[str] | str) -> bool:
    """Whether peft adapts the experts when it is given these targets. That depends on the model family."""
    import torch
    from peft import LoraConfig, get_peft_model

    try:
        with torch.device("meta"):
            network = get_peft_model(skeleton(model), LoraConfig(target_modules=target_modules)).get_base_model()
    except ValueError as error:
        raise InputError(f"trainer.target_modules: peft cannot adapt {model.name}: {first_line(error)}") from error
    experts = network.get_submodule(layout_of(model).experts[0])
    return any(weight.requires_grad for weight in experts.parameters())


def _short_names(layers: list[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in layers})
