"""The decoder layers of Llama and its kin, with frozen weights and a LoRA, in as few operations as torch allows.

On a GPU the host can take longer to queue a layer than the device takes to compute it. Here the projections that read
one input share the products of their low-rank updates, and the backward pass is written out.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import BaseModelOutputWithPast

from sweeps.models import elementwise
from sweeps.models.architecture import Network, has_llama_layers
from sweeps.models.lora_layers import SAMPLE_WIDTH, Factors, LeanLora, mix_into, multiply
from sweeps.models.packing import Attend, PackedBatch, may_pack
from sweeps.models.self_check import passes_self_check, with_gradients

_PROJECTIONS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)
_SAMPLE_RANK = 8
_SAMPLE_TOKENS = 16


class Projection:
    """Frozen linear layers that read the same input, with their outputs side by side and one low-rank update."""

    def __init__(self, layers: Mapping[str, nn.Linear]) -> None:
        self.input_width = next(iter(layers.values())).in_features
        self.output_widths = {name: layer.out_features for name, layer in layers.items()}
        self.selected: Factors | None = None
        """The update that the next pass adds. Its `up` must hold its scale."""
        self._widths = list(self.output_widths.values())
        self._weights = [layer.weight.detach() for layer in layers.values()]
        self._transposed = [weight.T for weight in self._weights]
        biases = [layer.bias.detach() for layer in layers.values() if layer.bias is not None]
        self._bias = torch.cat(biases) if biases else None

    def select_updates(self, updates: Mapping[str, Factors]) -> None:
        """Select the updates of some of the layers, by name. Their `down`s are stacked, and their `up`s form blocks."""
        downs = []
        ups = []
        for name, width in self.output_widths.items():
            if update := updates.get(name):
                downs.append(update.down)
                ups.append(update.up * update.scale)
            else:
                ups.append(self._weights[0].new_zeros(0, width))
        self.selected = Factors(torch.cat(downs), torch.block_diag(*ups)) if downs else None

    @property
    def trained(self) -> tuple[Tensor | None, Tensor | None]:
        return (self.selected.down, self.selected.up) if self.selected else (None, None)

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """The outputs, and the rows' product with the update's `down`."""
        narrow = None
        if update := self.selected:
            narrow = multiply(rows, update.down.mT, update.run_ends)
            outputs = multiply(narrow, update.up, update.run_ends)
        else:
            outputs = rows.new_empty(rows.shape[0], sum(self._widths))
        for part, weight in zip(self._parts_of(outputs), self._transposed, strict=True):
            part.addmm_(rows, weight, beta=1 if update else 0)
        return (outputs if self._bias is None else outputs.add_(self._bias)), narrow

    def rows_gradient(self, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        """Given the gradient of the outputs, that of the rows and that of their product with `down`."""
        total = narrow_gradient = None
        if update := self.selected:
            narrow_gradient = multiply(gradient, update.up.mT, update.run_ends)
            total = multiply(narrow_gradient, update.down, update.run_ends)
        for part, weight in zip(self._parts_of(gradient), self._weights, strict=True):
            total = part @ weight if total is None else total.addmm_(part, weight)
        assert total is not None
        return total, narrow_gradient

    def update_gradients(
        self, rows: Tensor, narrow: Tensor, narrow_gradient: Tensor | None, gradient: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of the update's `down` and `up`."""
        if self.selected is None or narrow_gradient is None:
            return None, None
        run_ends = self.selected.run_ends
        return multiply(narrow_gradient.T, rows, run_ends), multiply(narrow.T, gradient, run_ends)

    def _parts_of(self, outputs: Tensor) -> Sequence[Tensor]:
        return outputs.split_with_sizes(self._widths, 1) if len(self._widths) > 1 else [outputs]


@dataclass(frozen=True)
class _Pass:
    """What all layers of one forward pass share."""

    cosine: Tensor
    signed_sine: Tensor
    attend: Attend


class _Layer:
    """One decoder layer, on tokens × width."""

    def __init__(self, module: Any, name: str, *, compiled: bool) -> None:
        self.projections = [
            Projection({f"{name}.{part}": _base_of(module.get_submodule(part)) for part in parts})
            for parts in _PROJECTIONS
        ]
        self.qkv, self.output, self.gate_and_value, self.down = self.projections
        self.compiled = compiled
        self.attention = module.self_attn
        self.head_width = self.attention.head_dim
        self.query_heads, self.key_heads, _ = (width // self.head_width for width in self.qkv.output_widths.values())
        self.epsilon = module.input_layernorm.variance_epsilon
        self.first_norm = module.input_layernorm.weight.detach()
        self.second_norm = module.post_attention_layernorm.weight.detach()
        self.head_norms = None
        """The weight of each query head's norm, and then of each key head's."""
        if hasattr(self.attention, "q_norm"):
            query_norms = self.attention.q_norm.weight.expand(self.query_heads, -1)
            key_norms = self.attention.k_norm.weight.expand(self.key_heads, -1)
            self.head_norms = torch.cat([query_norms, key_norms]).detach()

    def __call__(self, hidden: Tensor, shared: _Pass) -> Tensor:
        qkv = _BeforeAttention.apply(self, shared, hidden, *self.qkv.trained)
        attended = shared.attend(self.attention, qkv, {"scaling": self.attention.scaling}).flatten(1)
        trained = (*self.output.trained, *self.gate_and_value.trained, *self.down.trained)
        outputs: Tensor = _AfterAttention.apply(self, hidden, attended, *trained)
        return outputs

    def norm_gradient(self, gradient: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
        return elementwise.norm_gradient(gradient, inputs, weight, self.epsilon, compiled=self.compiled)[0]

    def rotate(self, heads: Tensor, shared: _Pass, direction: int) -> Tensor:
        return elementwise.rotation(heads, shared.cosine, shared.signed_sine, direction, compiled=self.compiled)[0]


class _BeforeAttention(torch.autograd.Function):
    """From a layer's input to its queries, keys and values. The further arguments are the tensors that are trained."""

    @staticmethod
    def forward(context: Any, layer: _Layer, shared: _Pass, hidden: Tensor, *_: Tensor | None) -> tuple[Tensor, ...]:
        normed = rms_norm(hidden, layer.first_norm.shape, layer.first_norm, layer.epsilon)
        projected, narrow = layer.qkv.forward(normed)
        all_heads = projected.view(hidden.shape[0], -1, layer.head_width)
        heads, values = all_heads.split_with_sizes([layer.query_heads + layer.key_heads, layer.key_heads], 1)
        context.layer = layer
        context.shared = shared
        if layer.head_norms is None:
            context.save_for_backward(hidden, normed, narrow, None)
            values = values.contiguous()  # or attention would keep the queries and keys as they were before rotation
        else:
            context.save_for_backward(hidden, normed, narrow, heads)
            heads = rms_norm(heads, [layer.head_width], None, layer.epsilon).mul_(layer.head_norms)
        queries, keys = layer.rotate(heads, shared, 1).split_with_sizes([layer.query_heads, layer.key_heads], 1)
        return queries, keys, values

    @staticmethod
    def backward(context: Any, *qkv_gradients: Tensor) -> tuple[Tensor | None, ...]:
        layer = context.layer
        hidden, normed, narrow, heads = context.saved_tensors
        heads_gradient = layer.rotate(torch.cat(qkv_gradients[:2], 1), context.shared, -1)
        if heads is not None:
            heads_gradient = layer.norm_gradient(heads_gradient, heads, layer.head_norms)
        gradient = torch.cat([heads_gradient, qkv_gradients[2]], 1).flatten(1)
        normed_gradient, narrow_gradient = layer.qkv.rows_gradient(gradient)
        hidden_gradient = layer.norm_gradient(normed_gradient, hidden, layer.first_norm)
        return None, None, hidden_gradient, *layer.qkv.update_gradients(normed, narrow, narrow_gradient, gradient)


class _AfterAttention(torch.autograd.Function):
    """From a layer's input and its attention to its output. Of the MLP's four wide activations it keeps two."""

    @staticmethod
    def forward(context: Any, layer: _Layer, hidden: Tensor, attended: Tensor, *_: Tensor | None) -> Tensor:
        middle, output_narrow = layer.output.forward(attended)
        middle += hidden
        normed = rms_norm(middle, layer.second_norm.shape, layer.second_norm, layer.epsilon)
        wide, wide_narrow = layer.gate_and_value.forward(normed)
        [product] = elementwise.gating(*wide.chunk(2, 1), False, compiled=layer.compiled)
        outputs, down_narrow = layer.down.forward(product)
        context.layer = layer
        context.save_for_backward(attended, middle, normed, wide, output_narrow, wide_narrow, down_narrow)
        return outputs.add_(middle)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        layer = context.layer
        attended, middle, normed, wide, output_narrow, wide_narrow, down_narrow = context.saved_tensors
        gradient = gradient.contiguous()
        product_gradient, narrow_gradient = layer.down.rows_gradient(gradient)
        product, *halves = elementwise.gating_gradients(
            product_gradient, *wide.chunk(2, 1), False, compiled=layer.compiled
        )
        of_down = layer.down.update_gradients(product, down_narrow, narrow_gradient, gradient)
        del product, product_gradient

        wide_gradient = torch.cat(halves, 1)
        normed_gradient, narrow_gradient = layer.gate_and_value.rows_gradient(wide_gradient)
        of_wide = layer.gate_and_value.update_gradients(normed, wide_narrow, narrow_gradient, wide_gradient)

        middle_gradient = layer.norm_gradient(normed_gradient, middle, layer.second_norm).add_(gradient)
        attended_gradient, narrow_gradient = layer.output.rows_gradient(middle_gradient)
        of_output = layer.output.update_gradients(attended, output_narrow, narrow_gradient, middle_gradient)
        return None, middle_gradient, attended_gradient, *of_output, *of_wide, *of_down


class _FusedDecoder(nn.Module):
    """Mixed into a transformers decoder. Only a packed pass, which brings its own `attend`, takes the fused layers."""

    fused_layers: list[_Layer]

    def forward(self: Any, *arguments: Any, attend: Attend | None = None, **options: Any) -> Any:
        if attend is None:
            return super().forward(*arguments, **options)
        hidden = self.embed_tokens(options["input_ids"][0])
        cosine, sine = self.rotary_emb(hidden, options["position_ids"])
        first_half, second_half = sine.chunk(2, -1)
        signed_sine = torch.cat([-first_half, second_half], -1)
        shared = _Pass(cosine[0, :, None], signed_sine[0, :, None], attend)
        recomputes = self.gradient_checkpointing and self.training
        with torch.autocast(hidden.device.type, enabled=False):  # all tensors already have the model's precision
            for layer in self.fused_layers:
                hidden = checkpoint(layer, hidden, shared, use_reentrant=False) if recomputes else layer(hidden, shared)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(hidden[None]))


def fuse_layers(network: Network, *, compiled: bool = False) -> list[Projection]:
    """Have a frozen network's packed passes take fused layers, with the plain LoRA adapter that it has, if any.

    Returns their projections. If the network has other layers, or the self-check fails, it changes nothing and returns
    none. Hooks on the modules inside a decoder layer are then no longer called in those passes.
    """
    if not (has_llama_layers(network.config) and may_pack(network)):
        return []
    decoder = network.get_decoder()
    linear_layers: dict[str, nn.Module] = {}
    for number, layer in enumerate(decoder.layers):
        for parts in _PROJECTIONS:
            linear_layers |= {f"model.layers.{number}.{part}": layer.get_submodule(part) for part in parts}
    if not all(type(_base_of(layer)) is nn.Linear for layer in linear_layers.values()):
        return []
    case = (network.config.to_json_string(use_diff=False), network.dtype, network.device)
    fused_sample = partial(_sample, decoder, is_fused=True)
    plain_sample = partial(_sample, decoder, is_fused=False)
    if not passes_self_check("the fused decoder layer", case, fused_sample, plain_sample):
        return []
    lora_layers = {name: layer for name, layer in linear_layers.items() if isinstance(layer, LeanLora)}
    return _fuse(decoder, {name: layer.factors(network.dtype) for name, layer in lora_layers.items()}, compiled)


def _fuse(decoder: Any, updates: Mapping[str, Factors], compiled: bool) -> list[Projection]:
    layers = [_Layer(layer, f"model.layers.{number}", compiled=compiled) for number, layer in enumerate(decoder.layers)]
    projections = [projection for layer in layers for projection in layer.projections]
    for projection in projections:
        projection.select_updates(updates)
    decoder.fused_layers = layers
    mix_into(decoder, _FusedDecoder)
    return projections


def _base_of(layer: Any) -> Any:
    return layer.base_layer if isinstance(layer, LeanLora) else layer


def _sample(decoder: Any, *, is_fused: bool) -> list[Tensor]:
    """The output of a small twin with two layers and random updates, and the gradients of those."""
    twin = _small_twin(decoder)
    updates = {}
    for name, layer in twin.named_modules(prefix="model"):
        if isinstance(layer, nn.Linear):
            down = torch.randn(_SAMPLE_RANK, layer.in_features) / layer.in_features**0.5
            up = torch.randn(_SAMPLE_RANK, layer.out_features) / _SAMPLE_RANK
            updates[name] = Factors(down.to(layer.weight).requires_grad_(), up.to(layer.weight).requires_grad_())
            layer.register_forward_hook(partial(_add_update, updates[name]))
    packing = PackedBatch([range(_SAMPLE_TOKENS)], decoder.device)
    inputs: dict[str, Any] = {"input_ids": packing.tokens[None], "position_ids": packing.positions[None]}
    if is_fused:
        _fuse(twin, updates, compiled=False)
        inputs["attend"] = packing.attend
    trained = [factor for update in updates.values() for factor in (update.down, update.up)]
    output, *gradients = with_gradients(twin(**inputs, use_cache=False).last_hidden_state, trained)
    return [output, torch.cat([gradient.flatten() for gradient in gradients])]


def _small_twin(decoder: Any) -> Any:
    config = copy.deepcopy(decoder.config)
    widths = {"hidden_size": SAMPLE_WIDTH, "intermediate_size": 2 * SAMPLE_WIDTH, "vocab_size": _SAMPLE_TOKENS}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": decoder.layers[0].self_attn.head_dim}
    config.update(widths | heads | {"num_hidden_layers": min(config.num_hidden_layers, 2), "pad_token_id": None})
    twin = type(decoder)(config).requires_grad_(False).eval()
    for weight in twin.parameters():
        if weight.ndim == 1:
            weight.uniform_(0.5, 1)
        else:
            weight.normal_(std=weight.shape[1] ** -0.5)
    return twin.to(decoder.device, decoder.dtype)


def _add_update(update: Factors, layer: nn.Module, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
    return outputs + inputs[0] @ update.down.T @ update.up
