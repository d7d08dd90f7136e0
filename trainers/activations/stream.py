"""Activations of a language model that are computed while SAEs train on them, and never stored."""

import json
import math
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from sweeps.core import (
    UNKEYED,
    Activations,
    Adapter,
    HeldOutText,
    HookPoint,
    InputError,
    Log,
    Matrix,
    StreamSize,
    digest,
    write_held_out_activations,
    write_training_activations,
)
from trainers.activations.corpus import Corpus, CorpusTable
from trainers.activations.harvest import Harvest, ModelActivations, find_layer

TOKENS_PER_PASS = {"cpu": 2048, "cuda": 16_384}
_LAYOUT_FILE = "stream.json"
_MASSIVE_NORM_RATIO = 20


@dataclass(frozen=True)
class StreamLayout:
    """All that fixes the blocks of a stream's rows, beside its corpus. It is the same for every layer."""

    held_out_sequences: int
    """The number of leading sequences that are never trained on."""
    skip_first: int
    buffer_tokens: int
    seed: int
    is_causal: bool

    def write(self, folder: Path) -> None:
        (folder / _LAYOUT_FILE).write_text(json.dumps(asdict(self), indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(**json.loads((folder / _LAYOUT_FILE).read_bytes()))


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
        adapter = self.checked_adapter()
        layer = find_layer(self.model, self.layer)
        corpus = self.texts.tokenize(self.model)
        held_out = corpus.held_out_sequences(self.held_out_tokens, self.skip_first)
        tokens = int(corpus.sizes(self.skip_first)[held_out:].sum())
        if tokens < Activations.MIN_ROWS:
            raise InputError(
                f"{self.texts.path} leaves {tokens:,} tokens to train on, once whole texts are held out. "
                f"At least {Activations.MIN_ROWS} are needed."
            )
        layout = StreamLayout(held_out, self.skip_first, min(self.buffer_tokens, tokens), self.seed, layer.is_causal)
        return _PendingStream(
            digest=digest([corpus.digest, corpus.special_tokens, asdict(layout), adapter and adapter.digest]),
            width=layer.width,
            has_features=False,
            from_language_model=layer.is_causal,
            hook_point=self.hook_point(layer, corpus.special_tokens),
            stream=self._size(tokens, layout.buffer_tokens * layer.width),
            corpus=corpus,
            layout=layout,
            adapter=adapter,
        )

    def compute(self, loaded: Path, folder: Path, log: Log) -> list[str]:
        harvest = StreamHarvest(self, loaded, log)
        shuffled = np.random.default_rng(self.seed).permutation(harvest.training_numbers)
        enough = np.searchsorted(harvest.sizes[shuffled].cumsum(), self.held_out_tokens) + 1
        return harvest.store(shuffled[:enough], folder)

    def _size(self, tokens: int, buffer_values: int) -> StreamSize:
        from sweeps.core.weights import size_of

        model_size = size_of(self.model)
        model_bytes = model_size.weight_bytes + model_size.working_bytes(TOKENS_PER_PASS["cuda"])
        return StreamSize(tokens, self.max_epochs, model_bytes, buffer_values * model_size.value_bytes)


class StreamHarvest(Harvest):
    """Stores the activations of a stream's held-out sequences, and of some or all of the others."""

    def __init__(self, source: ModelActivations, loaded: Path, log: Log) -> None:
        self._corpus = Corpus(loaded)
        self._adapter = HookPoint.read_adapter(loaded)
        hook_point = source.hook_point(find_layer(source.model, source.layer), self._corpus.special_tokens)
        super().__init__(source, hook_point, self._adapter, log)
        self.sizes = self._corpus.sizes(source.skip_first)
        """The number of rows that each sequence gives."""
        numbers = np.flatnonzero(self.sizes)
        is_held_out = numbers < StreamLayout.read(loaded).held_out_sequences
        self._held_out_numbers = numbers[is_held_out]
        self.training_numbers = numbers[~is_held_out]

    def store(self, numbers: NDArray[np.int64], folder: Path, *, bfloat16: bool = False) -> list[str]:
        """Write the data set, with the sequences of these numbers as its training rows. Returns notes."""
        held_out = [tokens.tolist() for tokens in self._corpus.read(self._held_out_numbers)]
        training = [tokens.tolist() for tokens in self._corpus.read(numbers)]
        training.sort(key=len)  # for less padding
        total = len(held_out) + len(training)
        self.hook_point.write(folder, self._adapter)
        items = _as_items(list(self.rows(held_out, total)))
        write_held_out_activations(folder, items)
        write_training_activations(folder, self.rows(training, total), bfloat16=bfloat16)
        by_id = {digest(tokens)[:12]: tokens for tokens in held_out if len(tokens) > 1}
        HeldOutText.write_all(folder, [HeldOutText(text_id, by_id[text_id]) for text_id in sorted(by_id)])
        return self._notes(np.concatenate(items))

    def _notes(self, held_out_rows: Matrix) -> list[str]:
        training_tokens = self.sizes[self.training_numbers].sum()
        notes = [f"the texts have {training_tokens:,} tokens to train on, and {len(held_out_rows):,} are held out."]
        usual_norm = float(np.median(np.linalg.norm(held_out_rows, axis=1)))
        if 0 < _MASSIVE_NORM_RATIO * usual_norm < self.largest_norm:
            notes.append(
                f"some activations are {self.largest_norm / usual_norm:,.0f} times the usual size, and dominate "
                "explained variance. They mostly stand at the start of a text, which data.skip_first leaves out."
            )
        return notes


def _as_items(sequences: list[Matrix]) -> list[Matrix]:
    """The rows of the held-out sequences, divided into items of whole sequences."""
    per_item = math.ceil(len(sequences) / Activations.HELD_OUT_ITEMS)
    return [np.concatenate(sequences[start : start + per_item]) for start in range(0, len(sequences), per_item)]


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
