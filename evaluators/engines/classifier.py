"""Serves a sequence classifier, so that judges share it and it can hold a GPU."""

import json
from collections.abc import Sequence
from itertools import chain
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
        self._config = self._network.config
        self._tokenizer = load_tokenizer(model, split_special_tokens=True)
        self._tokenizer.padding_side = "right"
        positions = getattr(self._config, "max_position_embeddings", None)
        limits = [model.context_tokens, positions, self._tokenizer.model_max_length]
        self._context_tokens = min(limit for limit in limits if limit)
        can_pad = self._config.pad_token_id is not None and self._config.pad_token_id == self._tokenizer.pad_token_id
        self._batch_size = batch_size if can_pad else 1

    def generate(self, requests: Sequence[Request], decoding: Decoding, adapter: Adapter | None = None) -> list[Reply]:
        windows_by_request = [self._windows(request) for request in requests]
        all_windows = list(chain.from_iterable(windows_by_request))
        probabilities = []
        for start in range(0, len(all_windows), self._batch_size):
            probabilities += self._classify(all_windows[start : start + self._batch_size])

        remaining = iter(probabilities)
        replies = []
        for windows in windows_by_request:
            text = json.dumps([next(remaining) for _ in windows])
            prompt_tokens = sum(len(window["input_ids"]) for window in windows)
            replies.append(Reply(text, "stop", prompt_tokens, 0))
        return replies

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
        windows = []
        for index in range(len(encoded["input_ids"])):
            windows.append({name: encoded[name][index] for name in names})
        return windows

    def _classify(self, windows: list[dict[str, list[int]]]) -> list[dict[str, float]]:
        import torch

        inputs = self._tokenizer.pad(windows, padding=len(windows) > 1, return_tensors="pt").to(self._network.device)
        with torch.inference_mode():
            logits = self._network(**inputs).logits.float()
        is_multi_label = self._config.problem_type == "multi_label_classification" or logits.shape[1] == 1
        probabilities = logits.sigmoid() if is_multi_label else logits.softmax(1)
        labels = [self._config.id2label[index] for index in range(logits.shape[1])]
        return [dict(zip(labels, row, strict=True)) for row in probabilities.tolist()]
