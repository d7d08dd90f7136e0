"""The time that the host spends on a training step and on a decoded token, beside transformers and peft.

The model has Qwen3-0.6B's 28 layers and next to no width, so nearly all the time goes into queueing operations. No GPU
can be quicker than that. On a CPU it counts the process's own time on one thread. TURNS sets the turns.
"""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from evaluators.engines.transformers import TransformersEngine
from scripts.bench.harness import Figures
from scripts.bench.workloads import DEVICE, describe_gpu, device_clock, gpu_precision, user, write_model
from sweeps.core import Adapter, ChatFormat, Decoding, Example, Examples, Model, Request, TrainingRun, Workload
from trainers.lora import LoraTrainer

_TURNS = int(os.environ.get("TURNS", 5))
_LAYERS = 28
_NARROW = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
_RANK = 8
_ROWS_A_STEP = 2
_STEPS = 12
_WARMUP_STEPS = 2
_REQUESTS = 1024
_PEER_BATCH_SIZE = 64
_NEW_TOKENS = 16

_clock = device_clock if DEVICE == "cuda" else time.process_time


class Bench:
    def __init__(self, folder: Path, rows: Sequence[str], *, is_tiny: bool) -> None:
        torch.set_num_threads(1)
        self.folder = folder
        self.device = describe_gpu()
        write_model("tiny", folder / "model", gpu_precision(), num_hidden_layers=_LAYERS, head_dim=8, **_NARROW)
        self.model = Model(name=str(folder / "model"), precision=gpu_precision())

    def plain_network(self) -> torch.nn.Module:
        return AutoModelForCausalLM.from_pretrained(self.model.name, dtype=gpu_precision(), device_map=DEVICE)

    def adapted_network(self) -> torch.nn.Module:
        return get_peft_model(self.plain_network(), LoraConfig(r=_RANK, target_modules="all-linear"))


def step(bench: Bench) -> Figures:
    """A LoRA step at the trainer's defaults on two short rows, and a plain loop's with fused AdamW."""
    chats = [Example(user(f"w{number} w1"), f"w{number} w2", "all") for number in range(_ROWS_A_STEP * _STEPS)]
    Examples(chats).write(bench.folder)
    (bench.folder / "trained").mkdir(exist_ok=True)

    def ours() -> float:
        times: list[float] = []
        run = TrainingRun(bench.model, bench.folder, 0, bench.folder / "trained", lambda _: times.append(_clock()))
        LoraTrainer(rank=_RANK, batch_size=_ROWS_A_STEP).train(run)
        return _per_step(times)

    def peer() -> float:
        network = bench.adapted_network().train()
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, fused=True)
        tokens = torch.randint(1000, (_ROWS_A_STEP, 9), device=DEVICE)
        times = []
        for _ in range(_STEPS):
            network(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1)
            optimizer.step()
            optimizer.zero_grad()
            times.append(_clock())
        return _per_step(times)

    return _compare(ours, peer, "ms_a_step", 1e3)


def token(bench: Bench) -> Figures:
    """Sampled replies with an adapter: the engine at its defaults, and `generate` on batches of 64."""
    bench.adapted_network().save_pretrained(bench.folder / "adapter")
    adapter = Adapter(bench.folder / "adapter")
    requests = [Request(user(f"w{seed % 1000}"), seed) for seed in range(_REQUESTS)]
    decoding = Decoding(temperature=1, max_new_tokens=_NEW_TOKENS)
    engine = TransformersEngine().start(bench.model, Workload(adapters=1, max_rank=_RANK))
    engine.generate(requests[:2], decoding, adapter)
    network = PeftModel.from_pretrained(bench.plain_network(), adapter.folder, autocast_adapter_dtype=False)
    chat = ChatFormat.of(bench.model)
    prompts = torch.tensor([chat.prompt(request.messages) for request in requests[:_PEER_BATCH_SIZE]], device=DEVICE)

    def ours() -> float:
        began = _clock()
        replies = engine.generate(requests, decoding, adapter)
        return (_clock() - began) / sum(reply.new_tokens for reply in replies)

    def peer() -> float:
        began = _clock()
        lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
        network.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=True, top_k=0, **lengths)
        return (_clock() - began) / (len(prompts) * _NEW_TOKENS)

    return _compare(ours, peer, "microseconds_a_token", 1e6)


def _per_step(times: Sequence[float]) -> float:
    return (times[-1] - times[_WARMUP_STEPS - 1]) / (len(times) - _WARMUP_STEPS)


def _compare(ours: Callable[[], float], peer: Callable[[], float], unit: str, per_second: float) -> Figures:
    turns = [(ours(), peer()) for _ in range(_TURNS)]
    ours_s, peer_s = map(median, zip(*turns, strict=True))
    ratios = [peer_turn / our_turn for our_turn, peer_turn in turns]
    return {"ratio": median(ratios), unit: {"ours": per_second * ours_s, "peer": per_second * peer_s}, "ratios": ratios}


ROWS: dict[str, Callable[[Bench], Figures]] = {"step": step, "token": token}
