"""The settings that every chat fine-tune has, whichever weights it trains."""

from typing import Annotated

from pydantic import Field

from sweeps.core import UNKEYED, DataSet, Examples, InputError, Model, Trainer
from sweeps.core.errors import suggest
from trainers.encoding import encode

_length_notes: dict[tuple[str, Model, int], list[str]] = {}
"""A grid asks the same question for each candidate, and tokenizing a data set takes seconds."""


class FineTune(Trainer):
    lr: Annotated[float, Field(gt=0)] = 1e-4
    """AdamW's peak learning rate."""
    warmup_share: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """The share of steps over which the rate rises to its peak. It then decays along a cosine."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    max_grad_norm: Annotated[float, Field(gt=0)] | None = 1.0
    """Gradients are clipped to this norm."""
    epochs: Annotated[int, Field(ge=1)] = 1
    batch_size: Annotated[int, Field(ge=1)] = 16
    """Examples per step."""
    micro_batch_size: Annotated[int, Field(ge=1), UNKEYED] = 4
    """Examples per forward pass. Gradients accumulate, so it changes memory and speed but not the result."""
    gradient_checkpointing: Annotated[bool, UNKEYED] = False
    """Recompute activations to save memory."""
    max_tokens: Annotated[int, Field(ge=2)] = 1024
    """Longer rows are truncated and counted."""
    weights: dict[str, Annotated[float, Field(gt=0)]] = Field(default_factory=dict)
    """The weight of each example in a data group. Default: 1."""

    def check(self, model: Model, data: DataSet) -> list[str]:
        examples = Examples.require(data, type(self).__name__)
        groups = sorted({example.group for example in examples.rows})
        for name in self.weights:
            if name not in groups:
                raise InputError(f"trainer.weights.{name} is not a group of the data. {suggest(name, groups)}")
        question = (examples.digest, model, self.max_tokens)
        if question not in _length_notes:
            _length_notes[question] = encode(examples, model, self.max_tokens)[1]
        return _length_notes[question]
