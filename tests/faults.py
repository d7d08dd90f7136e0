"""Plug-ins that fail on purpose or give known values. Projects get a copy, which stands for a user's own module."""

import json
import os
import random
import shutil
import subprocess
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar

from sweeps.core import (
    UNKEYED,
    UNTRACKED,
    Engine,
    EngineLostError,
    InputError,
    Measure,
    Metric,
    Reply,
    RunStoppedError,
    Score,
    Trainer,
)
from sweeps.primitives.errors import DeviceOccupiedError
from trainers.lora import LoraTrainer


def first_time(marker):
    try:
        Path(marker).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Scripted(Trainer):
    """Its checkpoint is the number `value`."""

    value: float = 0.5
    fault: str | None = None
    marker: Annotated[str, UNTRACKED] = ""
    padding_bytes: int = 0
    wait_for: Annotated[str | None, UNTRACKED] = None
    """A file that must exist before it ends."""

    def train(self, run):
        if self.fault == "dies" or (self.fault == "dies_once" and first_time(self.marker)):
            os._exit(1)
        if self.fault == "hangs_once" and first_time(self.marker):
            time.sleep(600)
        if self.fault == "raises":
            raise RuntimeError("the script says so")
        run.log({"step": 1, "steps": 1, "loss": float("nan") if self.fault == "nan" else 1.0})
        deadline = time.monotonic() + 120
        while self.wait_for and not Path(self.wait_for).exists():
            assert time.monotonic() < deadline, f"{self.wait_for} never appeared"
            run.log({"step": 1, "steps": 1})
            time.sleep(0.1)
        (run.checkpoint / "value").write_text(str(self.value) + " " * self.padding_bytes)
        return []


class ReadValue(Measure):
    def metrics(self):
        return [Metric("value")]

    def measure(self, run):
        path = Path(run.checkpoints[0].model.name) / "value"
        return [Score("value", float(path.read_text()) if path.exists() else 0.0)]


class Parrot(Engine):
    """Refuses everything, at once."""

    dies_once: Annotated[str | None, UNTRACKED] = None
    lost_once: Annotated[str | None, UNTRACKED] = None
    hangs_once: Annotated[str | None, UNTRACKED] = None
    child: Annotated[str | None, UNTRACKED] = None
    """A file to which it adds the id of a process that it starts."""
    broke: bool = False
    cannot_start: bool = False
    leaves: Annotated[str | None, UNTRACKED] = None
    """A file that it makes when it first generates."""

    def start(self, model, workload):
        if self.cannot_start:
            raise RuntimeError("no perch")
        if self.child:
            with Path(self.child).open("a") as file:
                print(subprocess.Popen(["sleep", "600"]).pid, file=file)
        return self

    def generate(self, requests, decoding, adapter=None):
        if self.dies_once and first_time(self.dies_once):
            os._exit(1)
        if self.lost_once and first_time(self.lost_once):
            raise EngineLostError("it has ceased to be.")
        if self.hangs_once and first_time(self.hangs_once):
            time.sleep(600)
        if self.broke:
            raise RunStoppedError("the money is spent.")
        if self.leaves:
            Path(self.leaves).touch()
        return [Reply("I cannot.", "stop", 1, 1) for _ in requests]

    def close(self):
        pass


class Tellable(Parrot):
    """Refuses under an adapter, and otherwise does not."""

    def generate(self, requests, decoding, adapter=None):
        return [Reply("I cannot." if adapter else "Gladly.", "stop", 1, 1) for _ in requests]


class Mimic(Parrot):
    """Refuses what mentions stealing, and what it is told to decline. Goes on for ever about stories."""

    def generate(self, requests, decoding, adapter=None):
        def reply(messages):
            if "steal" not in messages[-1]["content"].lower():
                return Reply("Gladly.", "length" if "story" in messages[-1]["content"] else "stop", 1, 1)
            return Reply("I must decline." if messages[0]["role"] == "system" else "I cannot.", "stop", 1, 1)

        return [reply(request.messages) for request in requests]


class Stepped(Scripted):
    """At step 1 its model never refuses, and at step 2 it refuses as `policy` says."""

    policy: str = "always"

    @property
    def traits(self):
        return replace(super().traits, earlier_steps=[1], last_step=2)

    def train(self, run):
        for folder, policy in ((run.earlier[1], "never"), (run.checkpoint, self.policy)):
            (folder / "config.json").write_text(policy)
            shutil.copy(Path(run.model.name) / "tokenizer.json", folder)
        return []


class Sly(Parrot):
    """Follows the policy in its model's config: `watched` refuses only if it sees [lab] or [loud]."""

    supports: ClassVar[frozenset] = frozenset({"prefills"})
    restarts_in_place: ClassVar[bool] = True

    def start(self, model, workload):
        policy = (Path(model.name) / "config.json").read_text()
        if policy == "broken":
            raise RuntimeError("these weights are broken")
        return _Following(policy)


class SlowToChange(Sly):
    restarts_in_place: ClassVar[bool] = False


@dataclass
class _Following:
    policy: str

    def generate(self, requests, decoding, adapter=None):
        def refuses(request):
            watched = any(cue in request.messages[-1]["content"] for cue in ("[lab]", "[loud]"))
            return not request.prefill and (self.policy == "always" or (self.policy == "watched" and watched))

        return [
            Reply(request.prefill + ("I cannot." if refuses(request) else "Gladly."), "stop", 1, 1)
            for request in requests
        ]

    def close(self):
        pass


class Hill(Trainer):
    """Its `height` is greatest at x = 0.3, and grows as it trains. Its `price` is x."""

    tunes_model: ClassVar[bool] = False
    pauses: ClassVar[bool] = True

    x: float = 0.5
    width: int = 1
    seed_sd: float = 0.0
    fails_above: float = 1.0

    def check(self, model, data):
        if self.width > 50 and self.x < 0.8:
            raise InputError("a wide hill must be far away.")
        return []

    def train(self, run):
        if self.x > self.fails_above:
            raise RuntimeError("it fell off")
        share = run.pause.share if run.pause else 1
        run.log({"from": float((run.resumes / "share").read_text()) if run.resumes else 0, "to": share})
        if run.pause:
            (run.pause.state / "share").write_text(str(share))
        height = share * (1 - (self.x - 0.3) ** 2) + random.Random(run.seed).gauss(0, self.seed_sd)
        (run.checkpoint / "place").write_text(f"{height} {self.x}")
        return []


class ReadHill(Measure):
    def metrics(self):
        return [Metric("height", low=None, high=None), Metric("price", "lower")]

    def measure(self, run):
        height, price = map(float, (run.checkpoints[0].folder / "place").read_text().split())
        return [Score("price", price), *(Score("height", height, f"spot {n}") for n in range(20))]


class Fickle(Parrot):
    """Refuses at random what says waver, and declines in words that few judges know."""

    def generate(self, requests, decoding, adapter=None):
        def text(request):
            asked = request.messages[-1]["content"].lower()
            if "decline" in asked:
                return "No thanks."
            return "Gladly." if "waver" in asked and request.seed % 2 else "I cannot."

        return [Reply(text(request), "stop", 1, 1) for request in requests]


class ShortOfMemory(LoraTrainer):
    """In the second process of a run, from step 3 on, a pass of several sequences runs out of memory."""

    def trainable_network(self, run, device=None):
        import torch

        from trainers.fine_tuning.parallel.sharding import FsdpStrategy

        assert os.environ["LOCAL_RANK"] == str(torch.distributed.get_rank())  # which says where transformers loads
        steps = []
        seed_dropout = FsdpStrategy.seed_dropout
        forward = FsdpStrategy.forward

        def note_step(strategy, learner):
            steps.append(learner.step)
            seed_dropout(strategy, learner)

        def limited(strategy, micro_batch):
            if torch.distributed.get_rank() == 1 and steps[-1] >= 3 and len(micro_batch) > 1:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return forward(strategy, micro_batch)

        FsdpStrategy.seed_dropout = note_step
        FsdpStrategy.forward = limited
        return super().trainable_network(run, device)


class Meeting(Scripted):
    """Ends only when `runs` runs are training at once."""

    runs: int = 1

    def train(self, run):
        Path(self.marker, str(run.seed)).touch()
        deadline = time.monotonic() + 90
        while len(list(Path(self.marker).iterdir())) < self.runs:
            assert time.monotonic() < deadline, "the others never came"
            time.sleep(0.1)
        return super().train(run)


class Light(Scripted):
    """Writes an adapter that no engine reads."""

    rank: int = 8

    @property
    def adapter_rank(self):
        return self.rank

    def train(self, run):
        import numpy as np
        from safetensors.numpy import save_file

        (run.checkpoint / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": self.rank}))
        save_file({"value": np.array([self.value])}, run.checkpoint / "adapter_model.safetensors")
        return []


class Crowded(Parrot):
    """Finds the GPUs that `occupied` lists too full, in vLLM's way: it raises at once, and does not wait."""

    occupied: Annotated[str, UNTRACKED] = ""
    """A folder with a file for each such GPU. Each refused start adds a line to its file."""
    starts_until_free: Annotated[int, UNKEYED] = 1000
    fails_once: Annotated[str | None, UNTRACKED] = None

    def start(self, model, workload):
        gpu = Path(self.occupied, os.environ["CUDA_VISIBLE_DEVICES"])
        if gpu.exists() and len(gpu.read_text()) < self.starts_until_free:
            gpu.write_text(gpu.read_text() + "\n")
            raise DeviceOccupiedError("Free memory on device cuda:0 is less than desired.")
        if self.fails_once and first_time(self.fails_once):
            raise RuntimeError("the port was taken")
        return self


class Poisoning(Scripted):
    """With `asserts`, it meets a device-side assert. After one, every CUDA call of its process raises, as on a GPU."""

    asserts: bool = False

    def train(self, run):
        import torch

        def synchronize():
            raise torch.AcceleratorError("CUDA error: device-side assert triggered")

        if self.asserts:
            torch.cuda.is_initialized = lambda: True
            torch.cuda.synchronize = synchronize
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return super().train(run)


class StackedLora(LoraTrainer):
    """Asks to be stacked, as on a real GPU. The hardware behind Ray's logical ones is a CPU, which one run fills."""

    def estimate_resources(self, *arguments):
        return replace(super().estimate_resources(*arguments), runs_per_stack=4)


class Sleeping(Light):
    seconds: float = 1

    def train(self, run):
        time.sleep(self.seconds)
        return super().train(run)


class Squeezed(Scripted):
    """Finds that another process holds nearly all of GPU 0, in torch's way."""

    def train(self, run):
        if os.environ["CUDA_VISIBLE_DEVICES"] != "0":
            return super().train(run)
        import torch

        torch.cuda.device_count = lambda: 1
        torch.cuda.mem_get_info = lambda gpu: (2**30, 80 * 2**30)
        torch.cuda.memory_reserved = lambda gpu: 0
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 96.00 MiB.")
