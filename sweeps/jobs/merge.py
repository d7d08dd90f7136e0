"""The job that makes a whole model of an adapter with a tokenizer of its own, so that any engine serves it rightly."""

import shutil
from dataclasses import dataclass
from typing import ClassVar

from sweeps.core import Model, Resources
from sweeps.jobs.base import Needs
from sweeps.jobs.context import JobContext, Weights
from sweeps.models.given_checkpoints import tokenizer_beside
from sweeps.store.layout import CHECKPOINT


@dataclass(frozen=True)
class MergeAdapter:
    kind: ClassVar[str] = "prepare"

    model: Model
    weights: Weights

    @property
    def needs(self) -> Needs:
        return Needs("merge of an adapter", Resources(gpus=0), model=self.model)

    def run(self, context: JobContext) -> list[str]:
        from sweeps.core.weights import merge_adapter, read_network, save_network

        given, folder = context.checkpoint(self.model, self.weights), context.outputs / CHECKPOINT
        assert given.adapter is not None
        network, tokenizer = read_network(given.model, "cpu"), tokenizer_beside(given.adapter, given.model)
        rows = given.adapter.rows_for_tokens(given.model)
        if rows or len(tokenizer) > len(network.get_input_embeddings().weight):
            network.resize_token_embeddings(rows or len(tokenizer))
        merged = merge_adapter(network, given.adapter, given.model)
        if not merged.get_input_embeddings().weight.equal(merged.get_output_embeddings().weight):
            merged.config.tie_word_embeddings = False
        save_network(merged, given.model, folder)
        tokenizer.save_pretrained(folder)
        if (settings := given.adapter.folder / "generation_config.json").exists():
            shutil.copy(settings, folder)
        return []
