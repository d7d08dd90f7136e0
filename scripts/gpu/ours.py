"""Our side of the GPU benchmark. Each function runs in a process of its own, and returns its figures."""

import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from scripts.gpu.workloads import BATCH_SIZE, DEVICE, LR, RANK, chat_rows, peak_bytes, precision
from sweeps.core import Example, Examples, Model, TrainingRun
from sweeps.core.weights import self_check_notes
from sweeps.runner.devices import probe_hardware
from trainers.fine_tuning.learner import batches_of
from trainers.fine_tuning.objectives import BatchSequence
from trainers.fine_tuning.step import Strategy, trained_parameters
from trainers.lora import LoraTrainer

Figures = dict[str, Any]


def check(folder: Path, scale: float) -> Figures:
    """A batch's loss and gradient by all fast paths together, against transformers and peft on each row alone."""
    model, trainer = Model(name=str(folder), precision=precision()), LoraTrainer(rank=RANK)
    rows, _ = trainer.training_rows(_examples(4, scale), model)
    sequences, outcomes = [row.sequences[0] for row in rows], []
    for is_fast in (True, False):
        base = AutoModelForCausalLM.from_pretrained(folder, dtype=precision(), device_map=DEVICE)
        torch.manual_seed(0)
        network = get_peft_model(base, LoraConfig(r=RANK, target_modules="all-linear", init_lora_weights=False))
        for name, weight in network.named_parameters():
            weight.data *= 0.1 if "lora_B" in name else 1
        if is_fast:
            loss = Strategy(network, trainer, model).forward([BatchSequence(text, 0) for text in sequences]).sum()
        else:
            loss = torch.zeros((), device=DEVICE)
            for each in sequences:
                tokens = torch.tensor([each.tokens], device=DEVICE)
                is_prompt = torch.arange(tokens.shape[1], device=DEVICE) < each.spans[0][0]
                loss = loss + network(input_ids=tokens, labels=tokens.masked_fill(is_prompt, -100)).loss
        loss.backward()
        outcomes.append((loss.item(), torch.cat([weight.grad.flatten() for weight in trained_parameters(network)])))
    (fast_loss, fast), (plain_loss, plain) = outcomes
    errors = {
        "loss_error": abs(fast_loss / plain_loss - 1),
        "gradient_error": ((fast - plain).norm() / plain.norm()).item(),
    }
    return errors | {"stepped_aside": self_check_notes()}


def lora(folder: Path, scale: float, warmup: int, steps: int) -> Figures:
    """One run at the trainer's defaults. The clock starts after `warmup` steps, which compile and check."""
    model, examples = Model(name=str(folder), precision=precision()), _examples((warmup + steps) * BATCH_SIZE, scale)
    trainer = LoraTrainer(rank=RANK, lr=LR, batch_size=BATCH_SIZE)
    estimate = trainer.estimate_resources(model, examples, probe_hardware(use_gpu=True))
    times, losses = [], []

    def log(step: Mapping[str, float]) -> None:  # a step has waited for the device by the time that it is logged
        times.append(time.perf_counter())
        losses.append(step["loss"])

    with tempfile.TemporaryDirectory() as scratch:
        trainer.train(_run(model, examples, Path(scratch), 0, log))
    counts = trainer.training_rows(examples, model)[0].token_counts
    tokens = sum(int(counts[batch].sum()) for batch in list(batches_of(["all"] * len(counts), trainer, 0))[warmup:])
    return {
        "tokens_per_s": tokens / (times[-1] - times[warmup - 1]),
        "loss": sum(losses) / len(losses),
        "peak_gib": peak_bytes() / 2**30,
        "estimated_gib": estimate.peak_bytes / 2**30,
        "stepped_aside": self_check_notes(),
    }


def stack(folder: Path, scale: float, runs: int, steps: int) -> Figures:
    """Runs of unlike seeds, rates and ranks, together and in turn, after a few steps that compile."""
    model, examples = Model(name=str(folder), precision=precision()), _examples(steps * BATCH_SIZE, scale)
    trainers = [LoraTrainer(rank=(8, 16, 32)[n % 3], lr=LR * (1 + n % 4), batch_size=BATCH_SIZE) for n in range(runs)]
    _train_stacks(
        model,
        examples,
        [[one.model_copy(update={"steps": 2}) for one in each] for each in (trainers[:1], trainers[1:3])],
    )
    together, in_turn = (_train_stacks(model, examples, stacks) for stacks in ([trainers], [[one] for one in trainers]))
    errors = [abs(ours / alone - 1) for ours, alone in zip(together.pop("losses"), in_turn.pop("losses"), strict=True)]
    return {"together": together, "in_turn": in_turn, "loss_error": max(errors), "stepped_aside": self_check_notes()}


def _train_stacks(model: Model, examples: Examples, stacks: list[list[LoraTrainer]]) -> Figures:
    """The time of these stacks, one after another: in all, and of one step of every run. And each run's last loss."""
    logs: list[list[tuple[float, float]]] = []

    def member(trainer: LoraTrainer, folder: Path) -> tuple[LoraTrainer, TrainingRun]:
        logs.append(own := [])
        return trainer, _run(
            model,
            examples,
            folder / str(len(logs)),
            len(logs),
            lambda step: own.append((time.perf_counter(), step["loss"])),
        )

    began, step_s = time.perf_counter(), 0.0
    with tempfile.TemporaryDirectory() as scratch:
        for trainers in stacks:
            for outcome in LoraTrainer.train_stack([member(trainer, Path(scratch)) for trainer in trainers]):
                if isinstance(outcome, Exception):
                    raise outcome
            first = logs[-len(trainers)]
            step_s += (first[-1][0] - first[0][0]) / (len(first) - 1)
    return {"seconds": time.perf_counter() - began, "step_s": step_s, "losses": [log[-1][1] for log in logs]}


def activation_bytes(folder: Path, scale: float, dtype: str) -> Figures:
    """The bytes that one more token makes a forward pass keep for the backward pass."""
    model, trainer = Model(name=str(folder), precision=dtype), LoraTrainer(rank=RANK)
    sequences = [row.sequences[0] for row in trainer.training_rows(_examples(4, scale), model)[0]]
    network = trainer.trainable_network(TrainingRun(model, folder, 0, folder, print))
    strategy = Strategy(network, trainer, model)
    totals = []
    for count in (2, 4):
        kept: dict[int, torch.Tensor] = {}
        with torch.autograd.graph.saved_tensors_hooks(partial(_keep, kept), _same):
            strategy.forward([BatchSequence(text, 0) for text in sequences[:count]])
        totals.append(sum(tensor.untyped_storage().nbytes() for tensor in kept.values()))
    return {"bytes": (totals[1] - totals[0]) / sum(len(each.tokens) - 1 for each in sequences[2:])}


def _keep(kept: dict[int, torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    kept[tensor.untyped_storage().data_ptr()] = tensor
    return tensor


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _examples(count: int, scale: float) -> Examples:
    return Examples(
        [
            Example([{"role": "user", "content": prompt}], response, "all")
            for prompt, response in chat_rows(count, scale)
        ]
    )


def _run(
    model: Model, examples: Examples, folder: Path, seed: int, log: Callable[[Mapping[str, float]], None]
) -> TrainingRun:
    (folder / "adapter").mkdir(parents=True)
    examples.write(folder)
    return TrainingRun(model, folder, seed, folder / "adapter", log)
