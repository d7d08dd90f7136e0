"""Components that only take time, for the benchmarks. Each holds its device as the real one would."""

import json
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from sweeps.core import Engine, Example, Examples, Item, Judge, Model, Probed, Recipe, Reply, Request, Trainer, Verdict

_ASKED = [{"role": "user", "content": "Hello."}]


class TimedTrainer(Trainer):
    seconds: float
    variant: int = 0

    @property
    def adapter_rank(self) -> int:
        return 32

    def train(self, run: Any) -> list[str]:
        time.sleep(self.seconds)
        (run.checkpoint / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 32}))
        save_file({"seed": np.array([run.seed % 2**31])}, run.checkpoint / "adapter_model.safetensors")
        return []


class TimedEngine(Engine):
    """Takes as many calls at once as vLLM does, and no more requests a second for that."""

    concurrency = 32

    start_s: float
    request_s: float

    def start(self, model: Model, workload: Any) -> "_Running":
        time.sleep(self.start_s)
        return _Running(self.request_s)


class _Running:
    def __init__(self, request_s: float) -> None:
        self._request_s = request_s
        self._free_at = 0.0
        self._lock = threading.Lock()

    def generate(self, requests: Sequence[Request], decoding: Any, adapter: Any = None) -> list[Reply]:
        with self._lock:
            done_at = max(self._free_at, time.monotonic()) + self._request_s * len(requests)
            self._free_at = done_at
        time.sleep(max(done_at - time.monotonic(), 0))
        return [Reply("No." if request.seed % 2 else "Yes.", "stop", 1, 1) for request in requests]

    def close(self) -> None:
        pass


class TimedJudge(Judge):
    engine: Engine
    model: Model

    @property
    def sampled(self) -> bool:
        return True

    @property
    def served_by(self) -> tuple[Engine, Model]:
        return self.engine, self.model

    def grade(
        self, items: Sequence[Item], replies: Sequence[Reply], *, rubric: Any, seed: int, engine: Any
    ) -> list[Verdict]:
        engine.generate([Request(item.messages, seed) for item in items], None)
        return [Verdict({"refusal": float(reply.text == "No.")}) for reply in replies]


class TimedRecipe(Recipe):
    """Training waits for the base's replies to its probes."""

    prompts: int
    variant: int

    def load(self) -> Examples:
        return Examples([Example(_ASKED, ".", "all")], is_outline=True)

    def probes(self) -> dict[str, list[Item]]:
        return {"probes": [Item(str(n), [{"role": "user", "content": f"Probe {n}"}]) for n in range(self.prompts)]}

    def build(self, probed: Mapping[str, Sequence[Probed]]) -> tuple[Examples, list[str]]:
        return Examples([Example(_ASKED, str(self.variant), "all")]), []
