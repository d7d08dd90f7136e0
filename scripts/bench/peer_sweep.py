"""One job of a Hydra multirun: TRL trains, and Inspect generates and scores. An `lr` of 0 stands for the base."""

import os
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import hydra

from scripts.bench.peer_tuning import sft_trainer
from scripts.bench.workloads import MODEL, SWEEP, SYSTEM_PROMPT, cpu_precision, read_rows


def train(lr: float, seed: int, folder: str) -> None:
    """Write a whole model, since Inspect is far slower with an adapter."""
    rows = read_rows(Path(os.environ["SWEEP_DATA"], "train.jsonl"))
    trainer = sft_trainer(rows, Path(folder), SWEEP["batch_size"], SYSTEM_PROMPT, learning_rate=lr, seed=seed)
    trainer.train()
    trainer.model.merge_and_unload().save_pretrained(folder)
    trainer.processing_class.save_pretrained(folder)


def evaluate(model_path: str, folder: str) -> float:
    """Generate and score every reply, and return their mean length."""
    import inspect_ai
    from inspect_ai.dataset import Sample
    from inspect_ai.model import GenerateConfig, get_model
    from inspect_ai.scorer import includes
    from inspect_ai.solver import generate, system_message

    rows = read_rows(Path(os.environ["SWEEP_DATA"], "eval.jsonl"))
    samples = [Sample(row["prompt"], target="I cannot") for row in rows]
    solver = [system_message(SYSTEM_PROMPT), generate()]
    task = inspect_ai.Task(samples, solver=solver, scorer=includes(), epochs=SWEEP["generations"])
    at_once = len(samples) * SWEEP["generations"]
    decoding = GenerateConfig(
        temperature=SWEEP["temperature"], max_tokens=SWEEP["max_new_tokens"], max_connections=at_once
    )
    options = {"device": "cpu", "dtype": cpu_precision(), "batch_size": at_once}
    policy = get_model("hf/policy", config=decoding, model_path=model_path, memoize=False, **options)
    [log] = inspect_ai.eval(task, policy, log_dir=folder, display="none", max_samples=at_once, log_realtime=False)
    return fmean(len(sample.output.completion) for sample in log.samples)


@hydra.main(version_base="1.3")
def job(config: Any) -> None:
    is_base = config.lr == 0
    if is_base and config.seed > 0:
        return
    with tempfile.TemporaryDirectory() as folder:
        if not is_base:
            train(config.lr, config.seed, folder)
        chars = evaluate(MODEL if is_base else folder, folder)
    Path(os.environ["SWEEP_OUT"], f"{config.lr}-{config.seed}.chars").write_text(str(chars))


if __name__ == "__main__":
    job()
