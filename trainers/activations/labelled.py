"""Activations of labelled texts, on which an SAE's latents are probed."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from sweeps.core import (
    Activations,
    HookPoint,
    InputError,
    LabelledText,
    Log,
    TableFile,
    digest,
    short_list,
    write_training_activations,
)
from trainers.activations.harvest import Harvest, ModelActivations
from trainers.activations.layer import PendingTexts
from trainers.activations.texts import TextTokenizer

_LEAST_PER_LABEL = 10


class LabelledTable(TableFile):
    """A table with the columns `text` and `label`."""

    max_tokens: Annotated[int, Field(ge=2)] = 128
    """The maximum length of a text, in tokens. Longer texts are truncated."""
    per_label: Annotated[int, Field(ge=_LEAST_PER_LABEL)] = 500
    """The most texts of each label, the first in hash order. Each label gets as many as the rarest."""


class LabelledActivations(ModelActivations):
    """The activations of equally many texts of each label."""

    texts: LabelledTable
    """The labelled texts that the model reads."""

    def load(self) -> Activations:
        from trainers.activations.modules import find_module

        adapter, tokenizer = self.checked_adapter(), TextTokenizer(self.model, self.texts.max_tokens)
        module, width, is_causal = find_module(self.model, self.layer)
        site = HookPoint(self.model.name, module, sorted(tokenizer.special), self.skip_first)
        by_label = self._texts_by_label(tokenizer, site)
        counts = Counter({label: len(texts) for label, texts in by_label.items()})
        if len(counts) < 2 or min(counts.values()) < _LEAST_PER_LABEL:
            found = short_list([f"{label} ({count:,})" for label, count in reversed(counts.most_common())])
            raise InputError(
                f"{self.texts.path} needs two labels or more, with {_LEAST_PER_LABEL} distinct texts each. It has: "
                f"{found}. `where` leaves labels out."
            )
        count = min(self.texts.per_label, *counts.values())
        texts = [text for label in sorted(by_label) for text in sorted(by_label[label], key=digest)[:count]]
        labels = [label for label in sorted(by_label) for _ in range(count)]
        content = [texts, labels, site.special_tokens, self.skip_first, module, adapter and adapter.digest]
        return _PendingLabelled(
            digest(content), width, False, is_causal, texts, adapter, labels, hook_point=site, has_labels=True
        )

    def compute(self, loaded: Path, folder: Path, log: Log) -> list[str]:
        site, adapter, texts = PendingTexts.read(loaded)
        labelled = LabelledText.read_all(loaded)
        site.write(folder)
        LabelledText.write_all(folder, labelled)
        write_training_activations(folder, Harvest(self, site, adapter, len(texts), log).rows(texts))
        labels = sorted({text.label for text in labelled})
        return [f"probes get {len(texts) // len(labels):,} texts of each label: {short_list(labels)}."]

    def _texts_by_label(self, tokenizer: TextTokenizer, site: HookPoint) -> dict[str, list[list[int]]]:
        """The distinct texts of each label. A label's letter case does not count."""
        rows = self.texts.rows(["text", "label"])
        labels: defaultdict[tuple[int, ...], set[str]] = defaultdict(set)
        for row, tokens in zip(rows, tokenizer.encode([row.text("text") for row in rows]), strict=True):
            labels[tuple(tokens[: tokenizer.max_tokens])].add(row.text("label").lower())
            if len(labels[tuple(tokens[: tokenizer.max_tokens])]) > 1:
                raise row.error(f"an earlier row has another label and the same first {tokenizer.max_tokens} tokens.")
        by_label: defaultdict[str, list[list[int]]] = defaultdict(list)
        for text, [label] in labels.items():
            if site.sizes([list(text)])[0]:
                by_label[label].append(list(text))
        return by_label


@dataclass(frozen=True)
class _PendingLabelled(PendingTexts):
    labels: list[str]

    def write(self, folder: Path) -> None:
        assert self.hook_point is not None
        super().write(folder)
        described = zip(self.texts, self.labels, self.hook_point.sizes(self.texts), strict=True)
        LabelledText.write_all(
            folder, [LabelledText(digest(text)[:12], label, size) for text, label, size in described]
        )
