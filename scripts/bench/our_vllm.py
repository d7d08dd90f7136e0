"""The row on vLLM. Each function runs in a process of its own, since vLLM wants nearly all of the GPU."""

import random
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from math import dist
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from evaluators.engines.transformers import TransformersEngine
from evaluators.engines.vllm import VllmEngine
from scripts.bench.harness import Figures
from scripts.bench.workloads import chat_rows, gpu_precision, user
from sweeps.core import Adapter, Decoding, Model, Request, ScoringEngine, TokenSequence, Workload

_ADAPTERS = 6
_SLOTS = 2
_RANK = 8
_WORKLOAD = Workload(adapters=_ADAPTERS, max_rank=_RANK, context_tokens=512)
_CONTEXT_TOKENS = 300
_CHOICES = ("w1", "w2")


def prepare(base: Path, folder: Path) -> Figures:
    """Write random adapters and a second checkpoint, and give transformers' log-probabilities under each."""
    _write_adapters(base, folder)
    checkpoint = shutil.copytree(base, folder / "checkpoint")
    for file in checkpoint.glob("*.safetensors"):
        save_file({name: tensor.flip(0) for name, tensor in load_file(file).items()}, file, {"format": "pt"})
    with closing(TransformersEngine().start(_model(base), _WORKLOAD)) as engine:
        expected = [_log_probabilities(engine, adapter) for adapter in _served(folder)]
    with closing(TransformersEngine().start(_model(checkpoint), _WORKLOAD)) as engine:
        expected.append(_log_probabilities(engine, None))
    return {"expected": expected}


def serve(base: Path, folder: Path, expected: list[list[float]], prompts: int, new_tokens: int) -> Figures:
    """Start vLLM with its defaults, and ask the base and all adapters at once. Then reload it."""
    served = _served(folder)
    requests = [Request(user(prompt), seed) for seed, (prompt, _) in enumerate(chat_rows(prompts))]
    sampled = Decoding(max_new_tokens=new_tokens, temperature=1)
    began = time.perf_counter()
    running = VllmEngine(max_loras=_SLOTS).start(_model(base), _WORKLOAD)
    start_s = time.perf_counter() - began
    with closing(running) as engine, ThreadPoolExecutor(len(served)) as threads:
        scored = list(threads.map(lambda adapter: _log_probabilities(engine, adapter), served))
        began = time.perf_counter()
        replies = list(threads.map(lambda adapter: engine.generate(requests, sampled, adapter), served))
        generate_s = time.perf_counter() - began
        chosen = engine.generate(requests, Decoding(temperature=1, choices=_CHOICES))
        by_seed = [engine.generate([Request(user("w0"), seed)], sampled)[0].text for seed in (1, 1, 2)]
        began = time.perf_counter()
        has_reloaded = engine.reload(_model(folder / "checkpoint"), _WORKLOAD)
        reload_s = time.perf_counter() - began
        reload_gap = _gap(_log_probabilities(engine, None), expected, len(served)) if has_reloaded else None
    return {
        "adapters": _ADAPTERS,
        "slots": _SLOTS,
        "start_s": start_s,
        "tokens_per_s": sum(reply.new_tokens for of_one in replies for reply in of_one) / generate_s,
        "gaps": [_gap(values, expected, place) for place, values in enumerate(scored)],
        "keeps_to_choices": all(reply.text.strip() in _CHOICES for reply in chosen),
        "follows_seeds": by_seed[0] == by_seed[1] != by_seed[2],
        "reload_s": reload_s if has_reloaded else None,
        "reload_gap": reload_gap,
    }


def _gap(values: Sequence[float], expected: Sequence[Sequence[float]], place: int) -> float:
    """The distance to the values that were expected, over that to the nearest of any other weights."""
    others = [*expected[:place], *expected[place + 1 :]]
    return dist(values, expected[place]) / min(dist(other, expected[place]) for other in others)


def _log_probabilities(engine: ScoringEngine, adapter: Adapter | None) -> list[float]:
    """Of options of one token and of several, after contexts that fill blocks of the prefix cache."""
    rng = random.Random(0)
    tokens = range(10, 1000)
    sequences = []
    for _ in range(4):
        context = rng.choices(tokens, k=_CONTEXT_TOKENS)
        sequences += [TokenSequence.of(context, rng.choices(tokens, k=length)) for length in (1, 1, 1, 4, 4, 4)]
    return [scored.total for scored in engine.log_probabilities(sequences, adapter)]


def _model(folder: Path) -> Model:
    return Model(name=str(folder), precision=gpu_precision())


def _served(folder: Path) -> list[Adapter | None]:
    return [None, *(Adapter(folder / f"adapter{number}") for number in range(_ADAPTERS))]


def _write_adapters(base: Path, folder: Path) -> None:
    """Their weights are large enough for each to change the log-probabilities by far more than rounding does."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules="all-linear")
    network = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for number in range(_ADAPTERS):
        for name, weight in network.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.1)
        network.save_pretrained(str(folder / f"adapter{number}"))
