"""Swaps a network's layers for lean ones, after checking each kind on a small twin with random weights."""

import copy
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from sweeps.core.weights import Network, passes_self_check, with_gradients
from trainers.fine_tuning.lean.norm import LeanNorm
from trainers.fine_tuning.lean.projections import LeanLora, LeanMlp

_WIDTH, _TOKENS = 32, 24


def use_lean_layers(network: Network, device: torch.device, dtype: torch.dtype, *, compiled: bool) -> None:
    """Change the network's LoRA layers, gated MLPs and RMS norms in place. Its weights and their names stay."""
    for module in network.modules():
        if kind := _kind_of(module):
            name, _, twin_of = kind
            samples = (partial(_sample, partial(twin_of, module), device, dtype, is_lean) for is_lean in (True, False))
            if passes_self_check(name, (repr(type(module)), device, dtype), *samples):
                _swap(module, compiled)


def _kind_of(module: nn.Module) -> tuple[str, type[nn.Module], Callable[[Any], nn.Module]] | None:
    """The name of the module's lean form, its class, and what makes a twin of the module."""
    if isinstance(module, LeanLora | LeanMlp | LeanNorm):
        return None
    if LeanLora.fits(module):
        return "the lean LoRA layer", LeanLora, _lora_twin
    if LeanMlp.fits(module):
        return "the lean MLP", LeanMlp, _mlp_twin
    return ("the lean norm", LeanNorm, _norm_twin) if LeanNorm.fits(module) else None


def _swap(module: Any, compiled: bool) -> None:
    if kind := _kind_of(module):
        if kind[1] is LeanNorm:
            module.offset = LeanNorm.offset_of(module)
        classes: Any = kind[1], type(module)
        module.__class__, module.compiled = _mixed(*classes), compiled


@cache
def _mixed(lean: type[nn.Module], plain: type[nn.Module]) -> type[nn.Module]:
    return type(plain.__name__, (lean, plain), {})


def _sample(twin_of: Callable[[], nn.Module], device: torch.device, dtype: torch.dtype, is_lean: bool) -> list[Tensor]:
    """The output and gradients of a twin, as it is or with lean layers."""
    twin = twin_of().to(device, dtype)
    for module in twin.modules() if is_lean else ():
        _swap(module, compiled=False)
    width = next(twin.parameters()).shape[-1]
    inputs = torch.randn(1, _TOKENS, width).to(device, dtype).requires_grad_()
    return with_gradients(twin(inputs), [inputs, *(weight for weight in twin.parameters() if weight.requires_grad)])


def _lora_twin(_: object) -> nn.Module:
    return _with_lora(nn.Sequential(nn.Linear(_WIDTH, _WIDTH)), ["0"])


def _mlp_twin(module: nn.Module) -> nn.Module:
    twin, names = copy.copy(module), ["gate_proj", "up_proj", "down_proj"]
    twin._modules = module._modules | {name: nn.Linear(_WIDTH, _WIDTH) for name in names}
    return _with_lora(nn.Sequential(twin), names)


def _norm_twin(module: nn.Module) -> nn.Module:
    twin: Any = copy.deepcopy(module)
    twin.weight = nn.Parameter(torch.randn(twin.weight.shape))
    return nn.Sequential(twin)


def _with_lora(twin: nn.Module, layers: list[str]) -> nn.Module:
    from peft import LoraConfig, inject_adapter_in_model

    adapted: nn.Module = inject_adapter_in_model(LoraConfig(target_modules=layers, init_lora_weights=False), twin)
    return adapted
