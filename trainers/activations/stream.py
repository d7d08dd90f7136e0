"""Activations of a language model that are computed while SAEs train on them, and never stored."""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from sweeps.core import (
    UNKEYED,
    Activations,
    Adapter,
    HeldOutText,
    HookPoint,
    InputError,
    Log,
    StreamSize,
    digest,
    write_training_activations,
)
from trainers.activations.corpus import Corpus, CorpusTable
from trainers.activations.harvest import Harvest, ModelActivations

TOKENS_PER_PASS = {"cpu": 2048, "cuda": 16_384}
_FILE = "stream.json"
_MOST_HELD_OUT_SHARE = 0.1


@dataclass(frozen=True)
class StreamLayout:
    """All that fixes the order of a stream's rows, beside its corpus. It is the same for every layer."""

    held_out_sequences: int
    """The number of leading sequences that are never trained on."""
    skip_first: int
    buffer_tokens: int
    seed: int
    is_causal: bool

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self), indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(**json.loads((folder / _FILE).read_bytes()))


class StreamedActivations(ModelActivations):
    """One forward pass feeds every layer, setting and seed of a stack, through a shuffle buffer on the device. Only the
    held-out rows and an equally large sample of the others are stored."""

    streams = True

    texts: CorpusTable
    """The texts that the model reads."""
    buffer_tokens: Annotated[int, Field(ge=1)] = 131_072
    """The number of rows that are shuffled together. Each layer of a stack has a buffer of this size."""
    held_out_tokens: Annotated[int, Field(ge=Activations.MIN_ROWS)] = 20_000
    """The number of rows that measures get, in whole texts, and at most a tenth of all."""
    max_epochs: Annotated[float, Field(gt=0), UNKEYED] = 1
    """The most times that a run may read the texts. One that needs more is refused."""
    seed: int = 0
    """The random seed of which texts share a buffer. Within a buffer, each run's own seed orders the rows."""

    def load(self) -> Activations:
        from sweeps.core.weights import size_of
        from trainers.activations.modules import find_module

        adapter = self.checked_adapter()
        module, width, is_causal = find_module(self.model, self.layer)
        corpus = self.texts.tokenize(self.model)
        sizes = corpus.sizes(self.skip_first)
        budget = min(self.held_out_tokens, _MOST_HELD_OUT_SHARE * sizes.sum())
        held_out = corpus.next_text(int(np.searchsorted(sizes.cumsum(), budget)) + 1)
        tokens = int(sizes[held_out:].sum())
        if tokens < Activations.MIN_ROWS:
            raise InputError(
                f"{self.texts.path} leaves {tokens:,} tokens to train on, once whole texts are held out. "
                f"At least {Activations.MIN_ROWS} are needed."
            )
        layout = StreamLayout(held_out, self.skip_first, min(self.buffer_tokens, tokens), self.seed, is_causal)
        model = size_of(self.model)
        model_bytes = model.weight_bytes + model.working_bytes(TOKENS_PER_PASS["cuda"])
        size = StreamSize(tokens, self.max_epochs, model_bytes, layout.buffer_tokens * width * model.value_bytes)
        content = digest([corpus.digest, corpus.special_tokens, asdict(layout), adapter and adapter.digest])
        site = HookPoint(self.model.name, module, corpus.special_tokens, self.skip_first)
        return _PendingStream(content, width, False, is_causal, corpus, layout, adapter, hook_point=site, stream=size)

    def compute(self, loaded: Path, folder: Path, log: Log) -> list[str]:
        from trainers.activations.modules import find_module

        corpus, split = Corpus(loaded), StreamLayout.read(loaded).held_out_sequences
        module, adapter = find_module(self.model, self.layer)[0], HookPoint.read_adapter(loaded)
        site = HookPoint(self.model.name, module, corpus.special_tokens, self.skip_first)
        site.write(folder, adapter)
        sizes = corpus.sizes(self.skip_first)
        others = split + np.random.default_rng(self.seed).permutation(np.flatnonzero(sizes[split:]))
        sampled = others[: np.searchsorted(sizes[others].cumsum(), self.held_out_tokens) + 1]
        held_out, sample = ([text.tolist() for text in corpus.read(at)] for at in (sizes[:split].nonzero()[0], sampled))
        harvest = Harvest(self, site, adapter, len(held_out) + len(sample), log)
        harvest.hold_out(held_out, folder)
        write_training_activations(folder, harvest.rows(sorted(sample, key=len)))
        distinct = {digest(text)[:12]: text for text in held_out if len(text) > 1}
        HeldOutText.write_all(folder, [HeldOutText(*text) for text in sorted(distinct.items())])
        note = f"the texts have {sizes[split:].sum():,} tokens to train on, and {sizes[:split].sum():,} are held out."
        return [note, *harvest.notes()]


@dataclass(frozen=True)
class _PendingStream(Activations):
    """What a stream is read from. Its digest and its files leave out the layer, so that all layers share them."""

    corpus: Corpus
    layout: StreamLayout
    adapter: Adapter | None

    def write(self, folder: Path) -> None:
        for file in self.corpus.files:
            shutil.copyfile(file, folder / file.name)
        self.layout.write(folder)
        HookPoint.write_adapter(folder, self.adapter)
