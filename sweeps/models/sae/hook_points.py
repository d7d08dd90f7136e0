"""The place in a language model that activations come from, and the texts on which a splice there is scored."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from sweeps.models.adapters import Adapter

if TYPE_CHECKING:
    from torch import Tensor

    from sweeps.models.architecture import Network

_FILE = "site.json"
_ADAPTER = "adapter"
_TEXTS = "held_out_texts.parquet"
_LABELS = "labels.json"
_PARTS = {
    "hook_resid_post": "",
    "hook_mlp_out": "mlp",
    "hook_attn_out": "attn",
    "self_attn": "attn",
    "attention": "attn",
}
"""One name for each part of a block that TransformerLens and the families of transformers call differently."""


@dataclass(frozen=True)
class HookPoint:
    """A hook point: the output of one module of a language model."""

    model_name: str
    module: str
    special_tokens: list[int]
    """The tokens whose activations are neither collected nor replaced."""
    skip_first: int
    """The number of ordinary tokens at the start of a text that are skipped too."""

    def write(self, folder: Path, adapter: Adapter | None = None) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self), indent=2) + "\n")
        self.write_adapter(folder, adapter)

    @staticmethod
    def write_adapter(folder: Path, adapter: Adapter | None) -> None:
        if adapter:
            (folder / _ADAPTER).mkdir()
            adapter.write(folder / _ADAPTER)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        return cls(**json.loads((folder / _FILE).read_bytes())) if (folder / _FILE).exists() else None

    @staticmethod
    def read_adapter(folder: Path) -> Adapter | None:
        """The adapter that was applied while the activations in `folder` were collected."""
        return Adapter(folder / _ADAPTER) if (folder / _ADAPTER).is_dir() else None

    def sizes(self, texts: Sequence[list[int]]) -> list[int]:
        """How many rows each text gives."""
        return [sum(self.gives_row(text)) for text in texts]

    def gives_row(self, text: list[int]) -> list[bool]:
        """Whether each token of a text gives a row."""
        special = set(self.special_tokens)
        is_ordinary = [token not in special for token in text]
        counts = accumulate(is_ordinary)
        return [ordinary and count > self.skip_first for ordinary, count in zip(is_ordinary, counts, strict=True)]

    def is_called(self, name: str) -> bool:
        """Whether a name means this place, as transformers, sparsify or TransformerLens would write it."""
        return _block_and_part(name) == _block_and_part(self.module)

    def for_sae_lens(self) -> dict[str, Any]:
        return {"model_name": self.model_name, "model_class_name": "AutoModelForCausalLM", "hook_name": self.module}

    def activations(self, network: "Network", texts: Sequence[list[int]]) -> list["Tensor"]:
        """The activations of each text, as tokens × width. The layers after the hook point are not run."""

        def stop(rows: "Tensor") -> "Tensor":
            raise _Reached(rows)

        try:
            self._logits(network, texts, stop)
        except _Reached as reached:
            return list(reached.args[0].split(self.sizes(texts)))
        raise ValueError(f"{self.module} takes no part in the model's forward pass")

    def loss(self, network: "Network", text: list[int], replace: Callable[["Tensor"], "Tensor"]) -> float:
        """The mean cross-entropy of a text's tokens, with the hook point's float32 rows replaced."""
        import torch

        logits = self.logits(network, text, replace)[:-1]
        return torch.nn.functional.cross_entropy(logits, torch.tensor(text[1:], device=logits.device)).item()

    def logits(self, network: "Network", text: list[int], replace: Callable[["Tensor"], "Tensor"]) -> "Tensor":
        """The float32 logits at each token of a text, with the hook point's rows replaced."""
        logits: Tensor = self._logits(network, [text], replace)[0].float()
        return logits

    def _logits(self, network: "Network", texts: Sequence[list[int]], replace: Callable[["Tensor"], "Tensor"]) -> Any:
        import torch

        longest = max(map(len, texts))
        tokens = torch.tensor([text + [0] * (longest - len(text)) for text in texts], device=network.device)
        lengths = tokens.new_tensor([len(text) for text in texts])
        is_real = torch.arange(longest, device=tokens.device) < lengths[:, None]
        is_ordinary = is_real & ~torch.isin(tokens, tokens.new_tensor(self.special_tokens))
        gives_row = is_ordinary & (is_ordinary.cumsum(1) > self.skip_first)

        def hook(module: object, inputs: object, output: Any) -> Any:
            hidden = output[0] if isinstance(output, tuple) else output
            rows = hidden.clone()
            if rows.shape[:-1] != tokens.shape:
                raise ValueError(f"{self.module} does not give one row for each token")
            rows[gives_row] = replace(rows[gives_row].float()).to(rows.dtype)
            return (rows, *output[1:]) if isinstance(output, tuple) else rows

        unwrapped = network.get_base_model() if hasattr(network, "get_base_model") else network
        with torch.no_grad(), unwrapped.get_submodule(self.module).register_forward_hook(hook):
            return network(input_ids=tokens, attention_mask=is_real.long(), use_cache=False).logits


@dataclass(frozen=True)
class HeldOutText:
    id: str
    tokens: list[int]
    loss: float | None = None
    """The loss of the unchanged model on the text. None if it is left to the measure that needs it."""
    ablated_loss: float | None = None
    """The loss with zeros at the hook point."""

    @staticmethod
    def write_all(folder: Path, texts: Sequence["HeldOutText"]) -> None:
        pq.write_table(pa.Table.from_pylist([asdict(text) for text in texts]), folder / _TEXTS)

    @classmethod
    def read_all(cls, folder: Path) -> list[Self]:
        return [cls(**row) for row in pq.ParquetFile(folder / _TEXTS).read().to_pylist()]


@dataclass(frozen=True)
class LabelledText:
    """A text with a class. The rows of such texts are stored in their order."""

    id: str
    label: str
    rows: int

    @staticmethod
    def write_all(folder: Path, texts: Sequence["LabelledText"]) -> None:
        (folder / _LABELS).write_text(json.dumps([asdict(text) for text in texts]))

    @classmethod
    def read_all(cls, folder: Path) -> list[Self]:
        return [cls(**text) for text in json.loads((folder / _LABELS).read_bytes())]


class _Reached(Exception):
    """Ends a forward pass early, and holds the hook point's rows."""


def _block_and_part(name: str) -> tuple[int | None, str]:
    match = re.fullmatch(r".*?\.(\d+)\.?(.*)", name)
    if not match:
        return None, name.rpartition(".")[2]
    block = int(match[1])
    part = match[2]
    if part == "hook_resid_pre":  # the output of the block before
        return block - 1, ""
    return block, _PARTS.get(part, part)
