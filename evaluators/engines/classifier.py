"""Serves a sequence classifier, so that judges share it and it can hold a GPU."""

import json
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from sweeps.core import Adapter, Decoding, Engine, Model, Reply, Request, Workload, load_tokenizer, torch_device

_OVERLAP_SHARE = 0.125
"""The share of a window that the next one repeats."""


class ClassifierEngine(Engine):
    """A request's messages are a text or a pair of texts. The reply is JSON: each label's probability, in each window
    of a text that is longer than the model's context."""

    name = "classifier"
    restarts_in_place = True

    batch_size: Annotated[int, Field(ge=1)] = 32
    """The number of windows per batch."""

    def start(self, model: Model, workload: Workload) -> "RunningClassifier":
        return RunningClassifier(model, self.batch_size)


class RunningClassifier:
    def __init__(self, model: Model, batch_size: int) -> None:
        from transformers import AutoModelForSequenceClassification

        options = {"dtype": model.precision, "device_map": torch_device(), "use_safetensors": True}
        self._network = AutoModelForSequenceClassification.from_pretrained(model.folder(), **options).eval()
        self._tokenizer, self._config = load_tokenizer(model, split_special_tokens=True), self._network.config
        self._tokenizer.padding_side = "right"
        limits = [model.context_tokens, getattr(self._config, "max_position_embeddings", None)]
        self._context_tokens = min(filter(None, [*limits, self._tokenizer.model_max_length]))
        can_pad = self._config.pad_token_id is not None and self._config.pad_token_id == self._tokenizer.pad_token_id
        self._batch_size = batch_size if can_pad else 1

    def generate(self, requests: Sequence[Request], decoding: Decoding, adapter: Adapter | None = None) -> list[Reply]:
        by_request = [self._windows(request) for request in requests]
        windows = [window for own in by_request for window in own]
        batches = [windows[start : start + self._batch_size] for start in range(0, len(windows), self._batch_size)]
        found = (probabilities for batch in batches for probabilities in self._classify(batch))
        return [
            Reply(json.dumps([next(found) for _ in own]), "stop", sum(len(window["input_ids"]) for window in own), 0)
            for own in by_request
        ]

    def close(self) -> None:
        import torch

        del self._network
        torch.cuda.empty_cache()

    def _windows(self, request: Request) -> list[dict[str, list[int]]]:
        texts = [message["content"] for message in request.messages]
        encoded = self._tokenizer(
            *texts,
            truncation="only_second" if len(texts) == 2 else True,
            max_length=self._context_tokens,
            stride=int(self._context_tokens * _OVERLAP_SHARE),
            return_overflowing_tokens=True,
        )
        names = [name for name in self._tokenizer.model_input_names if name in encoded]
        return [{name: encoded[name][place] for name in names} for place in range(len(encoded["input_ids"]))]

    def _classify(self, windows: list[dict[str, list[int]]]) -> list[dict[str, float]]:
        import torch

        inputs = self._tokenizer.pad(windows, padding=len(windows) > 1, return_tensors="pt").to(self._network.device)
        with torch.inference_mode():
            logits = self._network(**inputs).logits.float()
        is_each_alone = self._config.problem_type == "multi_label_classification" or logits.shape[1] == 1
        rows = (logits.sigmoid() if is_each_alone else logits.softmax(1)).tolist()
        return [{self._config.id2label[place]: value for place, value in enumerate(row)} for row in rows]
