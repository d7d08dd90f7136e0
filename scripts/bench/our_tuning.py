"""Our side of the rows on language models. Each function runs in a process of its own, and returns its figures."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from itertools import product
from pathlib import Path
from statistics import fmean

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM

from scripts.bench.harness import Figures
from scripts.bench.workloads import (
    DEVICE,
    DPO,
    GENERATE,
    GPU_LORA,
    LORA,
    MODEL,
    assistant,
    chat_rows,
    cpu_precision,
    dolly,
    dpo_rows,
    gpu_precision,
    lora_rows,
    peak_bytes,
    user,
)
from sweeps.core import Adapter, Decoding, Example, Examples, Model, Request, TokenSequence, TrainingRun, Workload
from sweeps.core.weights import Network, layout_of, load_network, self_check_notes
from sweeps.runner.devices import probe_hardware
from trainers.fine_tuning.learner import batches_of
from trainers.fine_tuning.lora_stack import strategy_for
from trainers.fine_tuning.objectives import BatchSequence
from trainers.fine_tuning.step import Strategy, trained_parameters
from trainers.lora import LoraTrainer


@dataclass
class _StepLog:
    """The time and the loss of each step. A step has waited for the device by the time that it is logged."""

    times: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)

    def __call__(self, step: Mapping[str, float]) -> None:
        self.times.append(time.perf_counter())
        self.losses.append(step["loss"])


def lora(folder: Path) -> Figures:
    """The LoRA trainer at its defaults. It leaves its adapter in `folder`."""
    model = _loaded_model()
    examples = Examples([Example(user(row["prompt"]), row["response"], "all") for row in lora_rows()])
    trainer = LoraTrainer(rank=LORA["rank"], lr=LORA["lr"], batch_size=LORA["batch_size"], warmup_share=0)
    run = _new_run(model, examples, folder, 0, _StepLog())
    began = time.perf_counter()
    trainer.train(run)
    seconds = time.perf_counter() - began

    rows, _ = trainer.training_rows(examples, model)
    tokens = sum(len(row.sequences[0].tokens) for row in rows)
    trained_tokens = sum(row.trained_tokens for row in rows)
    sizes = {name: inputs * outputs for name, (inputs, outputs) in layout_of(model).linear.items()}
    output_size = sizes.pop("lm_head")
    products = tokens * sum(sizes.values()) + trained_tokens * output_size
    return {"seconds": seconds, "amount": tokens, "flops": 4 * products}  # forwards, and backwards to the inputs


def dpo(folder: Path) -> Figures:
    """A grid of DPO runs, one after another, with the reference that they share."""
    model = _loaded_model()
    pairs = []
    for row in dpo_rows():
        asked = user(row["prompt"])
        pairs.append(Example(asked, row["chosen"], "all", rejected=asked + assistant(row["rejected"])))
    Examples(pairs).write(folder)
    settings = {
        "loss": "dpo",
        "rank": LORA["rank"],
        "lr": DPO["lr"],
        "batch_size": DPO["batch_size"],
        "warmup_share": 0,
    }
    log = _StepLog()
    began = time.perf_counter()
    LoraTrainer(**settings).compute_reference(TrainingRun(model, folder, 0, folder, lambda _: None))
    for beta, seed in product(DPO["betas"], range(DPO["seeds"])):
        LoraTrainer(**settings, beta=beta).train(TrainingRun(model, folder, seed, folder, log, reference=folder))
    return {"seconds": time.perf_counter() - began, "loss": fmean(log.losses)}


def generate(adapter_folder: Path) -> Figures:
    """The transformers engine at its defaults, a block of prompts at a time, as a sweep would ask."""
    from evaluators.engines.transformers import TransformersEngine
    from sweeps.planning.units.blocks import CLUSTERS_PER_BLOCK

    engine = TransformersEngine().start(Model(name=MODEL, precision=cpu_precision()), Workload(1, 8))
    adapter = Adapter(adapter_folder)
    decoding = Decoding(max_new_tokens=GENERATE["max_new_tokens"])
    requests = [Request(user(row["prompt"]), seed) for seed, row in enumerate(dolly(GENERATE["prompts"]))]
    engine.generate([], decoding, adapter)  # loading is timed on neither side
    replies = []
    began = time.perf_counter()
    for start in range(0, len(requests), CLUSTERS_PER_BLOCK):
        replies += engine.generate(requests[start : start + CLUSTERS_PER_BLOCK], decoding, adapter)
    return {
        "seconds": time.perf_counter() - began,
        "amount": sum(reply.new_tokens for reply in replies),
        "replies": [reply.text for reply in replies],
    }


def _loaded_model() -> Model:
    """The CPU's model. Imports and loading are timed on neither side, so they happen here."""
    import_module("bitsandbytes")  # peft would import it with its first adapter
    import_module("trainers.fine_tuning.training_run")
    model = Model(name=MODEL, precision=cpu_precision())
    load_network(model)
    return model


def check(folder: Path, scale: float) -> Figures:
    """A batch's loss and gradient by all fast paths together, against transformers and peft on each row alone."""
    model = Model(name=str(folder), precision=gpu_precision())
    trainer = LoraTrainer(rank=GPU_LORA["rank"], alpha=LoraConfig().lora_alpha)
    rows, _ = trainer.training_rows(_random_examples(4, scale), model)
    sequences = [row.sequences[0] for row in rows]

    network = _with_random_adapter(folder)
    run = TrainingRun(model, folder, 0, folder, print)
    strategy = strategy_for(trainer, run)
    weights = strategy.learner(run, rows).weights
    with torch.no_grad():
        for ours, plain in zip(weights.by_layer(weights.parameters), trained_parameters(network), strict=True):
            ours.copy_(plain)
    fast_loss = strategy.forward([BatchSequence(text, 0) for text in sequences]).sum()
    fast_loss.backward()
    fast_gradients = weights.by_layer([parameter.grad for parameter in weights.parameters])
    fast_gradient = torch.cat([gradient.flatten() for gradient in fast_gradients])

    plain_loss = torch.stack([_plain_loss(network, sequence) for sequence in sequences]).sum()
    plain_gradient = _gradient(plain_loss, network)
    return {
        "loss_error": abs(fast_loss.item() / plain_loss.item() - 1),
        "gradient_error": ((fast_gradient - plain_gradient).norm() / plain_gradient.norm()).item(),
        "stepped_aside": self_check_notes(),
    }


def _with_random_adapter(folder: Path) -> Network:
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=gpu_precision(), device_map=DEVICE)
    torch.manual_seed(0)
    config = LoraConfig(r=GPU_LORA["rank"], target_modules="all-linear", init_lora_weights=False)
    network = get_peft_model(base, config)
    for name, weight in network.named_parameters():
        if "lora_B" in name:
            weight.data *= 0.1
    return network


def _plain_loss(network: Network, sequence: TokenSequence) -> Tensor:
    tokens = torch.tensor([sequence.tokens], device=DEVICE)
    reply_start, _ = sequence.spans[0]
    is_prompt = torch.arange(tokens.shape[1], device=DEVICE) < reply_start
    return network(input_ids=tokens, labels=tokens.masked_fill(is_prompt, -100)).loss


def _gradient(loss: Tensor, network: Network) -> Tensor:
    loss.backward()
    return torch.cat([weight.grad.flatten() for weight in trained_parameters(network)])


def gpu_lora(folder: Path, scale: float, warmup: int, steps: int) -> Figures:
    """One run at the trainer's defaults. The clock starts after `warmup` steps, which compile and check."""
    model = Model(name=str(folder), precision=gpu_precision())
    examples = _random_examples((warmup + steps) * GPU_LORA["batch_size"], scale)
    trainer = LoraTrainer(**GPU_LORA)
    estimate = trainer.estimate_resources(model, examples, probe_hardware(use_gpu=True))
    log = _StepLog()
    with tempfile.TemporaryDirectory() as scratch:
        trainer.train(_new_run(model, examples, Path(scratch), 0, log))
    rows, _ = trainer.training_rows(examples, model)
    timed_batches = list(batches_of(["all"] * len(rows.token_counts), trainer, 0))[warmup:]
    tokens = sum(int(rows.token_counts[batch].sum()) for batch in timed_batches)
    return {
        "tokens_per_s": tokens / (log.times[-1] - log.times[warmup - 1]),
        "loss": fmean(log.losses),
        "peak_gib": peak_bytes() / 2**30,
        "estimated_gib": estimate.peak_bytes / 2**30,
        "stepped_aside": self_check_notes(),
    }


def stack(folder: Path, scale: float, runs: int, steps: int) -> Figures:
    """Runs of unlike seeds, rates and ranks, together and in turn, after a few steps that compile."""
    model = Model(name=str(folder), precision=gpu_precision())
    examples = _random_examples(steps * GPU_LORA["batch_size"], scale)
    trainers = []
    for number in range(runs):
        rank = (8, 16, 32)[number % 3]
        lr = GPU_LORA["lr"] * (1 + number % 4)
        trainers.append(LoraTrainer(rank=rank, lr=lr, batch_size=GPU_LORA["batch_size"]))
    brief = [trainer.model_copy(update={"steps": 2}) for trainer in trainers[:3]]
    _train_stacks(model, examples, [brief[:1], brief[1:]])
    together, stacked_losses = _train_stacks(model, examples, [trainers])
    rows, _ = trainers[0].training_rows(examples, model)
    together["tokens_per_s"] = runs * int(rows.token_counts.sum()) / together["seconds"]
    in_turn, lone_losses = _train_stacks(model, examples, [[trainer] for trainer in trainers])
    errors = [abs(stacked / alone - 1) for stacked, alone in zip(stacked_losses, lone_losses, strict=True)]
    return {"together": together, "in_turn": in_turn, "loss_error": max(errors), "stepped_aside": self_check_notes()}


def _train_stacks(model: Model, examples: Examples, stacks: list[list[LoraTrainer]]) -> tuple[Figures, list[float]]:
    """The time of these stacks, one after another: in all, and of one step of every run. And each run's last loss."""
    logs: list[_StepLog] = []
    step_s = 0.0
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        for trainers in stacks:
            members = []
            for trainer in trainers:
                logs.append(_StepLog())
                seed = len(logs)
                members.append((trainer, _new_run(model, examples, Path(scratch, str(seed)), seed, logs[-1])))
            for outcome in LoraTrainer.train_stack(members):
                if isinstance(outcome, Exception):
                    raise outcome
            times = logs[-len(trainers)].times
            step_s += (times[-1] - times[0]) / (len(times) - 1)
    return {"seconds": time.perf_counter() - began, "step_s": step_s}, [log.losses[-1] for log in logs]


def activation_bytes(folder: Path, scale: float, dtype: str) -> Figures:
    """The bytes that one more token makes a forward pass keep for the backward pass."""
    model = Model(name=str(folder), precision=dtype)
    trainer = LoraTrainer(rank=GPU_LORA["rank"])
    sequences = _four_sequences(trainer, model, scale)
    strategy = strategy_for(trainer, TrainingRun(model, folder, 0, folder, print))
    for_two = saved_bytes(strategy, sequences[:2])
    for_four = saved_bytes(strategy, sequences)
    added_tokens = sum(len(sequence.tokens) - 1 for sequence in sequences[2:])
    return {"bytes": (for_four - for_two) / added_tokens}


def saved_bytes(strategy: Strategy, sequences: Sequence[TokenSequence]) -> int:
    saved: dict[int, Tensor] = {}

    def save(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        strategy.forward([BatchSequence(text, 0) for text in sequences])
    return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())


def _four_sequences(trainer: LoraTrainer, model: Model, scale: float) -> list[TokenSequence]:
    rows, _ = trainer.training_rows(_random_examples(4, scale), model)
    return [row.sequences[0] for row in rows]


def _random_examples(count: int, scale: float) -> Examples:
    return Examples([Example(user(prompt), response, "all") for prompt, response in chat_rows(count, scale)])


def _new_run(model: Model, examples: Examples, folder: Path, seed: int, log: _StepLog) -> TrainingRun:
    (folder / "adapter").mkdir(parents=True)
    examples.write(folder)
    return TrainingRun(model, folder, seed, folder / "adapter", log)
