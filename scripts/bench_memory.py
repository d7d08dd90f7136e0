"""The plan's estimate of each worker's peak memory, against a process that does that work. Prints a JSON line for each.

DOLLY=FILE python -m scripts.bench_memory

On a CPU the measure is the process's resident memory, with its libraries.
"""

import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from evaluators.engines.transformers import TransformersEngine
from evaluators.measures.held_out_loss import HeldOutLoss
from scripts.bench.workloads import MODEL, dolly, peak_bytes, user
from sweeps.core import (
    ChatFormat,
    Checkpoint,
    Choices,
    Decoding,
    Engine,
    Example,
    Examples,
    Measure,
    MeasureRun,
    Model,
    Request,
    Trainer,
    TrainingRun,
    Workload,
)
from sweeps.runner.devices import probe_hardware
from trainers.files import Files
from trainers.full import FullTrainer
from trainers.lora import LoraTrainer

Worker = Trainer | Engine | Measure
_SHORT = {"steps": 2, "batch_size": 8}
_DECODING = Decoding(max_new_tokens=48)
WORKERS: dict[str, tuple[str, Worker]] = {
    "lora": (MODEL, LoraTrainer(**_SHORT)),
    "lora, checkpointing": (MODEL, LoraTrainer(gradient_checkpointing=True, **_SHORT)),
    "lora, rank 64, dropout": (MODEL, LoraTrainer(rank=64, dropout=0.1, **_SHORT)),
    "full": (MODEL, FullTrainer(**_SHORT)),
    "lora on Pythia": ("EleutherAI/pythia-70m", LoraTrainer(**_SHORT)),
    "transformers engine": (MODEL, TransformersEngine()),
    "held-out loss": (MODEL, HeldOutLoss(data=Files(groups={"unused": {"path": "starter://train_answer.jsonl"}}))),
}


def estimated_and_measured(name: str) -> tuple[int, int]:
    hardware = probe_hardware(use_gpu=True)
    model_name, worker = WORKERS[name]
    model = Model(name=model_name).resolve(Choices({}, lambda: hardware))
    examples = Examples([Example(user(row["prompt"]), row["response"], "all") for row in dolly(16, most_chars=1200)])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        examples.write(folder)
        if isinstance(worker, Engine):
            requests = [Request(user(row["prompt"]), 0) for row in dolly(64, most_chars=1200)]
            longest = max(len(ChatFormat.of(model).prompt(request.messages)) for request in requests)
            workload = Workload(context_tokens=longest + _DECODING.max_new_tokens)
            worker.start(model, workload).generate(requests, _DECODING)
            estimate = worker.estimate_resources(model, workload, hardware)
        else:
            if isinstance(worker, Trainer):
                worker.train(TrainingRun(model, folder, 0, folder, lambda _: None))
            else:
                worker.measure(MeasureRun([Checkpoint(model)], folder, folder))
            estimate = worker.estimate_resources(model, examples, hardware)
    return estimate.peak_bytes, peak_bytes()


def main() -> None:
    for name in WORKERS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            estimated, measured = pool.submit(estimated_and_measured, name).result()
        figures = {"ratio": estimated / measured, "estimated_gib": estimated / 2**30, "measured_gib": measured / 2**30}
        print(json.dumps({"name": name} | {key: round(value, 2) for key, value in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
