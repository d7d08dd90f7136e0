"""The choice of a fine-tune's loss, and what each loss asks of its data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from sweeps.core import Examples, Feedback, InputError, Model, Since, TokenizedRows
from sweeps.core.contracts.trainer import TrainerTraits
from trainers.fine_tune import FineTune

_FEEDBACK: dict[str, Feedback] = {"sft": "replies", "dpo": "pairs", "ipo": "pairs", "kto": "labels"}
_OF_KTO = ("desirable_weight", "undesirable_weight")


class PreferenceTune(FineTune):
    """The reference of a preference loss is the model that the run starts from."""

    loss: Annotated[Literal["sft", "dpo", "ipo", "kto"], Since("sft")] = "sft"
    """`sft` imitates replies. `dpo` and `ipo` learn from preference pairs, and `kto` from labelled replies or pairs."""
    beta: Annotated[float, Field(gt=0), Since(0.1)] = 0.1
    """How firmly a preference loss holds the model to its reference."""
    sft_weight: Annotated[float, Field(ge=0)] = 0.0
    """The weight of an SFT term beside a preference loss: the mean cross-entropy of the chosen replies' tokens."""
    desirable_weight: Annotated[float, Field(gt=0), Since(1.0)] = 1.0
    """KTO's weight of a desirable reply."""
    undesirable_weight: Annotated[float, Field(gt=0), Since(1.0)] = 1.0
    """KTO's weight of an undesirable reply."""

    @property
    def learns_from(self) -> Feedback:
        return _FEEDBACK.get(self.loss, "replies")  # a subclass may have more losses

    @property
    def traits(self) -> TrainerTraits:
        return replace(
            super().traits, learns_from=self.learns_from, continues=True, reference_settings=self.reference_settings
        )

    @property
    def reference_settings(self) -> Mapping[str, Any] | None:
        return None if self.learns_from == "replies" else {"max_tokens": self.max_tokens, "of": self.learns_from}

    def to_config(self, *, keyed_only: bool = False) -> dict[str, Any]:
        """A setting that the loss ignores is in no key, so that a grid over it trains an SFT arm once."""
        config = super().to_config(keyed_only=keyed_only)
        ignored = {"sft": ("beta", "sft_weight", *_OF_KTO), "kto": ()}.get(self.loss, _OF_KTO)
        is_built_in = type(self).train.__module__.startswith("trainers.")  # a user's `train` may read any setting
        if keyed_only and is_built_in:
            return {name: value for name, value in config.items() if name not in ignored}
        return config

    def training_rows(self, examples: Examples, model: Model) -> tuple[TokenizedRows, list[str]]:
        rows, notes = super().training_rows(examples, model)
        if self.learns_from == "labels" and not (rows.replies and rows.undesirable):
            label = "desirable" if rows.replies else "undesirable"
            raise InputError(f"all {len(rows):,} rows are {label}, and trainer.loss=kto needs both kinds.")
        unfit = {"replies": len(rows) - rows.replies, "pairs": len(rows) - rows.pairs, "labels": rows.pairs}
        if count := unfit[self.learns_from]:
            raise InputError(f"trainer.loss={self.loss} learns from {self.learns_from}, and {count:,} rows are none.")
        if self.learns_from == "labels":
            notes.append(f"{rows.replies:,} training rows are desirable, and {rows.undesirable:,} undesirable.")
        return rows, notes
