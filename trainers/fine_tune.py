"""The settings that every chat fine-tune has, whichever weights it trains."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Self

from pydantic import Field, model_validator

from sweeps.core import UNKEYED, DataSet, Examples, InputError, Model, Trainer
from sweeps.core.errors import suggest
from trainers.encoding import Encoded, encode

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
    shares: dict[str, Annotated[float, Field(gt=0, lt=1)]] = Field(default_factory=dict)
    """A group's share of the gradient, set directly. The other groups divide the rest by their weights."""

    @model_validator(mode="after")
    def _shares_leave_room(self) -> Self:
        if both := self.shares.keys() & self.weights.keys():
            raise ValueError(f"{min(both)} has both a weight and a share. Keep one")
        if sum(self.shares.values()) > 1 + 1e-9:
            raise ValueError("the shares add up to more than 1")
        return self

    def group_weights(self, counts: Mapping[str, int]) -> dict[str, float]:
        """The weight of one example of each group. Their mean over the data set is 1.

        Dividing by each batch's own total instead would make an example's weight depend on its neighbours.
        """
        shares = {group: share for group, share in self.shares.items() if group in counts}
        others = {group: self.weights.get(group, 1) * count for group, count in counts.items() if group not in shares}
        rest = max(1 - sum(shares.values()), 0)
        shares |= {group: rest * weight / sum(others.values()) for group, weight in others.items()}
        scale = sum(counts.values()) / sum(shares.values())
        return {group: scale * shares[group] / counts[group] for group in sorted(counts)}

    def share_notes(self, rows: Sequence[Encoded]) -> list[str]:
        counts = Counter(row.group for row in rows)
        shares = (
            f"{name} {weight * counts[name] / len(rows):.1%}" for name, weight in self.group_weights(counts).items()
        )
        return [f"the gradient is {', '.join(shares)}."] if len(counts) > 1 else []

    def check(self, model: Model, data: DataSet) -> list[str]:
        examples = Examples.require(data, type(self).__name__)
        groups = sorted({example.group for example in examples.rows})
        for setting, names in (("weights", self.weights), ("shares", self.shares)):
            for name in names.keys() - groups:
                raise InputError(f"trainer.{setting}.{name} is not a group of the data. {suggest(name, groups)}")
        question = (examples.digest, model, self.max_tokens)
        if question not in _length_notes:
            _length_notes[question] = encode(examples, model, self.max_tokens)[1]
        return _length_notes[question]
