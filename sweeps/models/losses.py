"""The cross-entropy of the tokens that a fine-tune trains."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div

from sweeps.models.device import to_device
from sweeps.models.output_layer import chunked_losses, logits_of
from sweeps.models.packing import PackedBatch, may_pack, run_packed
from sweeps.models.self_check import passes_self_check, with_gradients
from sweeps.models.size import chunk_tokens
from sweeps.primitives.records import LogProbability, TokenSequence

_CHECKED = [TokenSequence.of([5, 6, 7], [8, 9]), TokenSequence.of([5, 6], [3, 4, 2, 9]), TokenSequence.of([1], [2, 3])]
_SLACK_FOR_DEPTH = 4


@dataclass(frozen=True)
class _Paths:
    packs: bool
    chunks: bool


_paths: WeakKeyDictionary[Any, _Paths] = WeakKeyDictionary()


def completion_losses(network: Any, pairs: Sequence[tuple[Sequence[int], Sequence[int]]]) -> torch.Tensor:
    """For each (prompt, completion), the mean cross-entropy of its completion's tokens."""
    return sequence_losses(network, [TokenSequence.of(prompt, completion) for prompt, completion in pairs])


def sequence_losses(network: Any, sequences: Sequence[TokenSequence]) -> torch.Tensor:
    """For each sequence, the mean cross-entropy of its trained tokens."""
    return TokenBatch(network, [sequences]).losses()


def can_pack(network: Any) -> bool:
    """Whether a network's batches are packed into one row. Otherwise they are padded to their longest sequence."""
    return _paths_of(network).packs


class TokenBatch:
    """The sequences of one forward pass, laid out on the network's device. Nothing in it waits for a GPU."""

    def __init__(self, network: Any, runs: Sequence[Sequence[TokenSequence]]) -> None:
        """`runs` holds the sequences of each training run that shares the pass."""
        paths = _paths_of(network)
        self._network, self._chunks, self._layout = network, paths.chunks, _Layout(network, runs, paths.packs)
        self.ends: list[int] = self._layout.ends
        """For each run, where its tokens end among those that a linear layer is given."""

    def losses(self) -> Tensor:
        """For each sequence, in the order given, the mean cross-entropy of its trained tokens."""
        layout = self._layout
        hidden, logits = layout.forward(self._network, all_logits=not self._chunks)
        if self._chunks:
            losses = chunked_losses(self._network, hidden, layout.targets)
        else:
            losses = cross_entropy(logits.float(), layout.targets, reduction="none")
        return losses.new_zeros(len(layout.counts)).index_add(0, layout.owners, losses) / layout.counts

    @torch.no_grad()
    def log_probabilities(self) -> list[LogProbability]:
        """For each sequence, in the order given, the log-probability of the tokens in its spans."""
        layout, parts, start = self._layout, [], 0
        for logs in self._log_softmaxes():
            targets, start = layout.targets[start : start + len(logs)], start + len(logs)
            parts.append(torch.stack([logs.gather(1, targets[:, None])[:, 0], logs.argmax(1) != targets], 1))
        sums = torch.zeros(len(layout.counts), 2, dtype=torch.float64)
        sums.index_add_(0, layout.owners.cpu(), torch.cat(parts).cpu().double())
        return [LogProbability(total, not misses) for total, misses in sums.tolist()]

    @torch.no_grad()
    def divergences(self, other: "TokenBatch") -> list[float]:
        """For each sequence, the KL divergence from this network's predictions to another's, summed over its spans.

        `other` holds the same sequences for that network.
        """
        layout, parts = self._layout, []
        for own, theirs in zip(self._log_softmaxes(), other._log_softmaxes(), strict=True):
            parts.append(kl_div(theirs, own, reduction="none", log_target=True).sum(1))
        sums = torch.zeros(len(layout.counts), dtype=torch.float64)
        return list(sums.index_add_(0, layout.owners.cpu(), torch.cat(parts).cpu().double()).clamp(min=0).tolist())

    def _log_softmaxes(self) -> Iterator[Tensor]:
        """The log-probabilities of the whole vocabulary at the scored places, a chunk at a time."""
        hidden, logits = self._layout.forward(self._network, all_logits=not self._chunks)
        size = chunk_tokens(logits.shape[-1], on_gpu=hidden.is_cuda)
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            yield (logits_of(self._network, hidden[rows]) if self._chunks else logits[rows]).float().log_softmax(1)


class _Layout:
    """Sequences, packed or padded, with the places and targets of their trained tokens."""

    def __init__(self, network: Any, runs: Sequence[Sequence[TokenSequence]], packs: bool) -> None:
        sequences, device = list(chain.from_iterable(runs)), network.device
        run_of = [number for number, run in enumerate(runs) for _ in run]
        order = sorted(range(len(sequences)), key=lambda place: (run_of[place], len(sequences[place].tokens)))
        rows = [np.asarray(sequences[place].tokens) for place in order]
        # By position, never by token id: where the pad token is the end token, ids would mask the stop.
        trained = [np.concatenate([np.arange(*span) for span in sequences[place].spans]) for place in order]
        counts, run_ends = [len(positions) for positions in trained], list(accumulate(map(len, runs)))
        self._packing = PackedBatch([row[:-1] for row in rows], device, run_of) if packs else None
        if packing := self._packing:
            scored = packing.places[packing.starts.repeat(counts) + np.concatenate(trained) - 1]
            self.ends = np.searchsorted(packing.kept, np.append(packing.starts, len(packing.places))[run_ends]).tolist()
        else:
            width = max(map(len, rows)) - 1
            self._padded = to_device(np.stack([np.pad(row[:-1], (0, width + 1 - len(row))) for row in rows]), device)
            scored = width * np.arange(len(rows)).repeat(counts) + np.concatenate(trained) - 1
            self.ends = [width * end for end in run_ends]
        self._scored, self.owners = to_device(scored, device), to_device(np.repeat(order, counts), device)
        self.targets = to_device(np.concatenate([row[at] for row, at in zip(rows, trained, strict=True)]), device)
        self.counts = to_device([sequence.trained_tokens for sequence in sequences], device)

    def forward(self, network: Any, *, all_logits: bool) -> tuple[Tensor, Tensor]:
        """The output layer's input at the scored places, and the model's own logits for all of them or the first."""
        seen = []

        def select(_: object, inputs: tuple[Tensor, ...]) -> Tensor:
            seen.append(inputs[0].flatten(0, 1).index_select(0, self._scored))
            return seen[0][None] if all_logits else seen[0][None, :1].detach()

        with network.get_output_embeddings().register_forward_pre_hook(select):
            if packing := self._packing:
                logits = run_packed(network, packing.tokens, packing.positions, packing.attend)
            else:  # padding is on the right, where causal attention cannot see it, so there is no mask
                logits = network(input_ids=self._padded, use_cache=False).logits.squeeze(0)
        return seen[0], logits


def _paths_of(network: Any) -> _Paths:
    """The fast paths that give this network's own results. Networks of one config and device share a check."""
    if network not in _paths:
        has_adapter, was_training = hasattr(network, "peft_config"), network.training
        case = (network.config.to_json_string(use_diff=False), network.dtype, network.device, has_adapter)
        sample = _Sample(network)
        network.eval()  # no dropout
        try:
            states = sample.packed_states, sample.padded_states
            packs = may_pack(network) and passes_self_check("packing", case, *states, slack=_SLACK_FOR_DEPTH)
            chunks = passes_self_check("the loss in chunks", case, sample.chunked_losses, sample.whole_losses)
        finally:
            network.train(was_training)
        _paths[network] = _Paths(packs, chunks)
    return _paths[network]


@dataclass
class _Sample:
    """A few short sequences, taken through a network by each path."""

    network: Any

    def padded_states(self) -> list[Tensor]:
        return [self._plain[0]]

    @torch.no_grad()
    def packed_states(self) -> list[Tensor]:
        return [_Layout(self.network, [_CHECKED], packs=True).forward(self.network, all_logits=False)[0]]

    def whole_losses(self) -> list[Tensor]:
        """The logits of the model's own forward pass, and the losses with their gradient."""
        hidden, logits, targets = self._plain
        losses = cross_entropy(logits_of(self.network, hidden).float(), targets, reduction="none")
        return [logits, *with_gradients(losses, [hidden])]

    def chunked_losses(self) -> list[Tensor]:
        hidden, _, targets = self._plain
        losses = chunked_losses(self.network, hidden, targets)
        return [logits_of(self.network, hidden), *with_gradients(losses, [hidden])]

    @cached_property
    def _plain(self) -> tuple[Tensor, Tensor, Tensor]:
        """The output layer's input, the logits and the targets, with padding."""
        layout = _Layout(self.network, [_CHECKED], packs=False)
        with torch.no_grad():
            hidden, logits = layout.forward(self.network, all_logits=True)
        return hidden.requires_grad_(), logits, layout.targets
