"""What a step's loss is made of: SFT's cross-entropy, DPO, IPO or KTO. Each is a sum over the batch's examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from sweeps.core import TokenizedRows, TokenSequence
from sweeps.core.weights import to_device
from trainers.preference_settings import PreferenceTune

REFERENCE_FILE = "log_probabilities.npy"
"""For each row, the reference's log-probability of each side."""
CHOSEN, REJECTED, MISMATCHED = 0, 1, 2


class Part(NamedTuple):
    """One sequence of one example of a batch."""

    example: int
    sequence: TokenSequence
    weight: float
    """What its mean cross-entropy is multiplied by, in the part of the loss that is SFT."""
    side: int | None = None
    """Its side in a preference loss."""


class Objective:
    """SFT. An example's loss is the mean over its trained tokens, however many sequences they are in."""

    def __init__(self, rows: TokenizedRows) -> None:
        self._rows = rows

    def begin(self, indices: Sequence[int], weights: Sequence[float]) -> list[Part]:
        """The sequences of a step with these rows. `weights` holds each example's weight in the step's loss."""
        self._weights, rows = weights, [self._rows[index] for index in indices]
        return [
            Part(place, sequence, weight * (sequence.trained_tokens / row.trained_tokens))
            for place, (row, weight) in enumerate(zip(rows, weights, strict=True))
            for sequence in row.sequences
        ]

    def probes(self) -> list[Part]:
        """The sequences whose losses it must be told before the step's own, which take no gradient."""
        return []

    def observe(self, probed: Sequence[tuple[Part, float]]) -> None:
        """Take the mean cross-entropy of each of the `probes`."""

    def loss(self, parts: Sequence[Part], entropies: Tensor) -> Tensor:
        """The part of the step's loss that these whole examples make, given each sequence's mean cross-entropy."""
        return entropies @ to_device([part.weight for part in parts], entropies.device, entropies.dtype)

    def summary(self, parts: Sequence[Part], entropies: Sequence[float]) -> tuple[list[float], dict[str, float]]:
        """Each example's own loss, and the step's `loss` with what else to log of it."""
        losses = [0.0] * len(self._weights)
        for part, entropy in zip(parts, entropies, strict=True):
            losses[part.example] += part.weight / self._weights[part.example] * entropy if part.weight else 0
        return losses, {"loss": sum(part.weight * entropy for part, entropy in zip(parts, entropies, strict=True))}


@dataclass(frozen=True)
class _Ratios:
    """For some examples, a row each, and a column for the chosen and the rejected side."""

    examples: list[int]
    logs: Tensor
    """The side's log-probability, less the reference's."""
    tokens: Tensor
    """Its trained tokens. 0 where an example lacks the side."""


class PreferenceObjective(Objective):
    """DPO (Rafailov et al. 2023), IPO (Azar et al. 2023) or KTO (Ethayarajh et al. 2024), as TRL defines them."""

    def __init__(self, rows: TokenizedRows, settings: PreferenceTune, reference: Path) -> None:
        super().__init__(rows)
        self._settings, self._reference = settings, np.load(reference / REFERENCE_FILE, mmap_mode="r")
        self._kl = 0.0

    def begin(self, indices: Sequence[int], weights: Sequence[float]) -> list[Part]:
        self._indices, self._weights = indices, weights
        parts = [part for place, index in enumerate(indices) for part in sides_of(self._rows, index, place)]
        chosen_tokens = sum(part.sequence.trained_tokens for part in parts if part.side == CHOSEN)
        per_token = self._settings.sft_weight * len(indices) / max(chosen_tokens, 1)
        return [
            part._replace(weight=per_token * weights[part.example] * part.sequence.trained_tokens)
            if part.side == CHOSEN
            else part
            for part in parts
        ]

    def probes(self) -> list[Part]:
        indices = self._indices if self._settings.loss == "kto" else ()
        return [Part(place, mismatched(self._rows, index), 0, MISMATCHED) for place, index in enumerate(indices)]

    def observe(self, probed: Sequence[tuple[Part, float]]) -> None:
        """KTO's reference point is taken over the whole batch, so that no micro-batch changes it."""
        own = [-entropy * part.sequence.trained_tokens for part, entropy in probed]
        self._kl = max(float(np.mean(own) - self._reference[self._indices, MISMATCHED].mean()), 0.0)

    def loss(self, parts: Sequence[Part], entropies: Tensor) -> Tensor:
        ratios = self._ratios(parts, entropies)
        weights = to_device([self._weights[example] for example in ratios.examples], entropies.device, entropies.dtype)
        return super().loss(parts, entropies) + (self._losses(ratios) @ weights if ratios.examples else 0)

    def summary(self, parts: Sequence[Part], entropies: Sequence[float]) -> tuple[list[float], dict[str, float]]:
        on_host = torch.tensor(entropies, dtype=torch.float64)
        ratios = self._ratios(parts, on_host)
        rewards, has = self._settings.beta * ratios.logs, ratios.tokens > 0
        chosen, rejected = (rewards[has[:, side], side] for side in (CHOSEN, REJECTED))
        figures = {
            f"reward/{name}": own.mean() for name, own in (("chosen", chosen), ("rejected", rejected)) if len(own)
        }
        figures |= {"margin": chosen.mean() - rejected.mean()} if len(figures) == 2 else {}
        if self._settings.loss == "kto":
            point = self._settings.beta * self._kl
            figures |= {
                "accuracy": torch.cat([chosen > point, rejected < point]).double().mean(),
                "kl": torch.tensor(self._kl),
            }
        else:
            figures["accuracy"] = (chosen > rejected).double().mean()
        figures["loss"] = self.loss(parts, on_host)
        return self._losses(ratios).tolist(), {name: value.item() for name, value in figures.items()}

    def _ratios(self, parts: Sequence[Part], entropies: Tensor) -> _Ratios:
        examples = sorted({part.example for part in parts if part.side is not None})
        tokens = np.zeros((len(examples), 2, len(parts)))
        for place, part in enumerate(parts):
            if part.side is not None:
                tokens[examples.index(part.example), part.side, place] = part.sequence.trained_tokens
        counts = to_device(tokens, entropies.device, entropies.dtype)
        reference = self._reference[[self._indices[example] for example in examples], :MISMATCHED]
        logs = -(counts * entropies).sum(2) - to_device(reference, entropies.device, entropies.dtype)
        return _Ratios(examples, logs, counts.sum(2))

    def _losses(self, ratios: _Ratios) -> Tensor:
        settings, beta = self._settings, self._settings.beta
        if settings.loss == "kto":
            above = beta * (ratios.logs.sum(1) - self._kl)
            wanted, unwanted = (
                settings.desirable_weight * (-above).sigmoid(),
                settings.undesirable_weight * above.sigmoid(),
            )
            return torch.where(ratios.tokens[:, CHOSEN] > 0, wanted, unwanted)
        chosen, rejected = (ratios.logs / ratios.tokens if settings.loss == "ipo" else ratios.logs).unbind(1)
        return (
            (chosen - rejected - 1 / (2 * beta)) ** 2
            if settings.loss == "ipo"
            else -logsigmoid(beta * (chosen - rejected))
        )


def sides_of(rows: TokenizedRows, index: int, example: int) -> list[Part]:
    row = rows[index]
    return [
        *(Part(example, one, 0, CHOSEN) for one in row.sequences),
        *(Part(example, one, 0, REJECTED) for one in row.rejected),
    ]


def mismatched(rows: TokenizedRows, index: int) -> TokenSequence:
    """A row's prompt with the reply of the last row before it that has another prompt, for KTO's estimate of KL."""

    def split(place: int) -> tuple[list[int], list[int]]:
        row = rows[place]
        sequence = (row.sequences or row.rejected)[-1]
        start, end = sequence.spans[-1]
        return sequence.tokens[:start], sequence.tokens[start:end]

    prompt, _ = split(index)
    earlier = (split(index - back) for back in range(1, min(len(rows), 100)))
    reply = next((reply for other, reply in earlier if other != prompt), None) or split(index - 1)[1]
    return TokenSequence.of(prompt, reply).truncated(rows.max_tokens)
