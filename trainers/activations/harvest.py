"""What the sources of a language model's activations share: their settings, finding the layer, and running it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from sweeps.core import UNKEYED, Adapter, Choices, ComputedSource, HookPoint, InputError, Log, Matrix, Model, suggest


@dataclass(frozen=True)
class Layer:
    module: str
    """The full name of its module."""
    width: int
    is_causal: bool
    """Whether its model is a causal language model."""


class ModelActivations(ComputedSource):
    """The output of one layer of a language model. Special and padding tokens are left out."""

    model: Model
    """The language model whose activations are collected."""
    adapter: Annotated[str | None, UNKEYED] = None
    """A peft adapter folder, applied to the model while the activations are collected."""
    layer: int | str
    """The layer whose output is collected: a block's index from 0, or a module's name such as `model.layers.3.mlp`."""
    skip_first: Annotated[int, Field(ge=0)] = 0
    """The number of ordinary tokens to leave out at the start of each text, where activations can be massive."""
    batch_size: Annotated[int, Field(ge=1), UNKEYED] = 8
    """The number of texts per forward pass, while activations are stored."""

    @property
    def reads(self) -> Model:
        return self.model

    def resolve(self, choices: Choices) -> Self:
        adapter = self.adapter and str(Path(self.adapter).expanduser().absolute())
        return super().resolve(choices).model_copy(update={"adapter": adapter})

    def checked_adapter(self) -> Adapter | None:
        if not self.adapter:
            return None
        adapter = Adapter(Path(self.adapter))
        adapter.check_fits(self.model)
        return adapter

    def hook_point(self, layer: Layer, special_tokens: list[int]) -> HookPoint:
        return HookPoint(self.model.name, layer.module, special_tokens, self.skip_first)


class Harvest:
    """Collects the activations of sequences of tokens, a batch at a time."""

    def __init__(self, source: ModelActivations, hook_point: HookPoint, adapter: Adapter | None, log: Log) -> None:
        from sweeps.core.weights import load_network

        self.network = load_network(source.model, adapter)
        self.hook_point = hook_point
        self.largest_norm = 0.0
        """The largest norm of any row so far."""
        self._batch_size = source.batch_size
        self._log = log
        self._done = 0

    def rows(self, sequences: Sequence[list[int]], total: int) -> Iterator[Matrix]:
        """Yield each sequence's activations, tokens × width. Progress is logged out of `total`, for all calls."""
        for start in range(0, len(sequences), self._batch_size):
            for rows in self.hook_point.activations(self.network, sequences[start : start + self._batch_size]):
                if not rows.isfinite().all():
                    raise InputError(f"{self.hook_point.module} gives NaN or infinite activations.")
                self._done += 1
                self.largest_norm = max(self.largest_norm, rows.norm(dim=1).max().item())
                yield rows.cpu().numpy()
            self._log({"step": self._done, "steps": total})


def find_layer(model: Model, layer: int | str) -> Layer:
    """The layer that a block's index or a module's name means. No weights are loaded."""
    from sweeps.core.weights import skeleton

    network = skeleton(model)
    config = network.config.get_text_config()
    is_causal = not any("Masked" in name for name in network.config.architectures or [])
    if isinstance(layer, int):
        return Layer(_name_of_block(network, layer, model), config.hidden_size, is_causal)
    modules = dict(network.named_modules())
    if layer not in modules:
        raise InputError(f"data.layer: {model.name} has no module called {layer}. {suggest(layer, modules)}")
    return Layer(layer, _output_width(network, layer) or config.hidden_size, is_causal)


def _name_of_block(network: Any, index: int, model: Model) -> str:
    from torch.nn import ModuleList

    count = network.config.get_text_config().num_hidden_layers
    modules = network.named_modules()
    block_lists = [name for name, module in modules if isinstance(module, ModuleList) and len(module) == count]
    if not block_lists:
        raise InputError(f"the blocks of {model.name} were not found. Give data.layer a module's name.")
    if not -count <= index < count:
        raise InputError(f"data.layer is {index}, and {model.name} has the layers 0 to {count - 1}.")
    return f"{block_lists[0]}.{index % count}"


def _output_width(network: Any, name: str) -> int | None:
    """The module's output width, from a forward pass on fake tensors. None if control flow depends on real values."""
    import torch
    from torch._subclasses import FakeTensorMode

    shapes: list[torch.Size] = []
    tokens = torch.zeros(1, 3, dtype=torch.long, device="meta")

    def record(module: object, inputs: object, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        shapes.append(hidden.shape)

    try:
        with network.get_submodule(name).register_forward_hook(record), FakeTensorMode(allow_non_fake_inputs=True):
            network(input_ids=tokens, use_cache=False)
    except Exception:
        if not shapes:
            return None
    if not shapes or shapes[0][:-1] != tokens.shape:
        raise InputError(f"data.layer: {name} does not give one row of activations for each token.")
    return shapes[0][-1]
