"""Activations of one layer of a language model, stored whole."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate, compress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from sweeps.core import (
    Activations,
    Adapter,
    HeldOutText,
    HookPoint,
    InputError,
    Log,
    digest,
    held_out_count,
    write_training_activations,
)
from trainers.activations.harvest import Harvest, ModelActivations
from trainers.activations.texts import Texts

_TOKENS_FILE = "tokens.parquet"


class LayerActivations(ModelActivations):
    """The activations are collected once, a batch at a time, and cached. Special and padding tokens are left out, and
    the held-out set consists of whole texts."""

    texts: Texts
    """The texts that the model reads."""
    bfloat16: bool = False
    """Store the training rows in bfloat16, in half the space of float32."""

    def load(self) -> Activations:
        from trainers.activations.modules import find_module

        adapter = self.checked_adapter()
        module, width, is_causal = find_module(self.model, self.layer)
        texts, special = self.texts.tokenize(self.model)
        site = HookPoint(self.model.name, module, special, self.skip_first)
        sizes = site.sizes(texts)
        texts = list(compress(texts, sizes))  # drop the texts that give no activations
        if len(texts) < 2 or sum(sizes) < Activations.MIN_ROWS:
            raise InputError(
                f"{self.texts.path} gives {sum(sizes):,} tokens in {len(texts):,} distinct texts. "
                f"At least {Activations.MIN_ROWS} tokens in 2 texts are needed."
            )
        content = digest([texts, special, self.skip_first, module, self.model.revision, adapter and adapter.digest])
        return PendingTexts(content, width, False, is_causal, texts, adapter, hook_point=site)

    def compute(self, loaded: Path, folder: Path, log: Log) -> list[str]:
        import torch

        site, adapter, texts = PendingTexts.read(loaded)
        site.write(folder, adapter)
        harvest = Harvest(self, site, adapter, len(texts), log)
        # Hold out the leading texts that fit in the held-out budget, and at least one.
        sizes = site.sizes(texts)
        split = max(bisect_right(list(accumulate(sizes)), held_out_count(sum(sizes))), 1)
        harvest.hold_out(texts[:split], folder)
        by_length = sorted(texts[split:], key=len)  # for less padding
        write_training_activations(folder, harvest.rows(by_length), bfloat16=self.bfloat16)

        def with_losses(text: list[int]) -> HeldOutText:
            clean, ablated = (site.loss(harvest.network, text, replace) for replace in (torch.clone, torch.zeros_like))
            return HeldOutText(digest(text)[:12], text, clean, ablated)

        HeldOutText.write_all(folder, [with_losses(text) for text in texts[:split]])
        trained, held_out = sum(sizes[split:]), sum(sizes[:split])
        return [f"{trained:,} tokens of {site.module} were trained on, and {held_out:,} held out.", *harvest.notes()]


@dataclass(frozen=True)
class PendingTexts(Activations):
    """The inputs from which a source's `compute` collects the activations."""

    texts: list[list[int]]
    adapter: Adapter | None

    def write(self, folder: Path) -> None:
        assert self.hook_point is not None
        pq.write_table(pa.table({"tokens": self.texts}), folder / _TOKENS_FILE)
        self.hook_point.write(folder, self.adapter)

    @staticmethod
    def read(folder: Path) -> tuple[HookPoint, Adapter | None, list[list[int]]]:
        site = HookPoint.read(folder)
        assert site is not None
        return site, HookPoint.read_adapter(folder), pq.ParquetFile(folder / _TOKENS_FILE).read()["tokens"].to_pylist()
