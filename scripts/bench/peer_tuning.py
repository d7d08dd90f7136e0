"""TRL's, transformers' and vLLM's side of the rows on language models, with the flags that were quickest.

Each function imports only its own peer, since no venv has them all.
"""

import os
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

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
    device_clock,
    dolly,
    dpo_rows,
    gpu_precision,
    lora_rows,
    peak_bytes,
    read_rows,
    user,
)

_SFT_MICRO_BATCH = int(os.environ.get("TRL_MICRO_BATCH", 4))
_DPO_MICRO_BATCH = int(os.environ.get("TRL_MICRO_BATCH", 1))
_GENERATE_BATCH = int(os.environ.get("GENERATE_BATCH", 64))


def sft_trainer(rows: list[dict[str, str]], folder: Path, batch_size: int, system: str = "", **settings: Any) -> Any:
    """TRL's trainer of the CPU's model, for one epoch on these prompts and responses."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    opening = [{"role": "system", "content": system}] if system else []
    chats = [{"prompt": opening + user(row["prompt"]), "completion": assistant(row["response"])} for row in rows]
    config = SFTConfig(
        **_trl_flags(folder, "cpu", cpu_precision(), batch_size, _SFT_MICRO_BATCH),
        model_init_kwargs={"dtype": cpu_precision()},
        padding_free=True,
        max_length=None,
        **settings,
    )
    trainer = SFTTrainer(MODEL, config, train_dataset=Dataset.from_list(chats), peft_config=_adapter(LORA["rank"]))
    trainer.model.to(trainer.model.get_base_model().dtype)  # adapters in bfloat16 too, which is quicker
    return trainer


def lora(folder: Path) -> Figures:
    """It leaves its adapter in `folder`."""
    trainer = sft_trainer(lora_rows(), folder, LORA["batch_size"], learning_rate=LORA["lr"])
    began = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - began
    trainer.model.save_pretrained(folder / "adapter")
    return {"seconds": seconds, "amount": sum(map(len, trainer.train_dataset["input_ids"]))}


def dpo(folder: Path) -> Figures:
    from datasets import Dataset
    from transformers import AutoModelForCausalLM
    from trl import DPOConfig, DPOTrainer

    pairs = [
        {"prompt": user(row["prompt"]), "chosen": assistant(row["chosen"]), "rejected": assistant(row["rejected"])}
        for row in dpo_rows()
    ]
    flags = _trl_flags(folder, "cpu", cpu_precision(), DPO["batch_size"], _DPO_MICRO_BATCH)
    seconds = 0.0
    losses = []
    for beta, seed in product(DPO["betas"], range(DPO["seeds"])):
        config = DPOConfig(**flags, beta=beta, seed=seed, learning_rate=DPO["lr"])
        network = AutoModelForCausalLM.from_pretrained(MODEL, dtype=cpu_precision())
        data = Dataset.from_list(pairs)
        trainer = DPOTrainer(network, args=config, train_dataset=data, peft_config=_adapter(LORA["rank"]))
        began = time.perf_counter()
        losses.append(trainer.train().training_loss)
        seconds += time.perf_counter() - began
    return {"seconds": seconds, "loss": fmean(losses)}


def gpu_lora(folder: Path, scale: float, warmup: int, steps: int, *, liger: bool, attention: str, rows: int) -> Figures:
    """On our weights and rows, in micro-batches of `rows`. The clock starts after `warmup` steps."""
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    batch_size = GPU_LORA["batch_size"]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    encoded = []
    for prompt, response in chat_rows((warmup + steps) * batch_size, scale):
        asked = tokenizer.encode(f"<|start|> user {prompt} <|end|> <|start|> assistant")
        said = tokenizer.encode(f"{response} <|end|>")
        encoded.append({"input_ids": asked + said, "completion_mask": [0] * len(asked) + [1] * len(said)})
    times = []

    class Clock(TrainerCallback):
        def on_step_end(self, *arguments: Any, **options: Any) -> None:
            times.append(device_clock())

    with tempfile.TemporaryDirectory() as scratch:
        config = SFTConfig(
            **_trl_flags(Path(scratch), DEVICE, gpu_precision(), batch_size, rows),
            model_init_kwargs={"dtype": gpu_precision(), "attn_implementation": attention},
            padding_free=True,
            use_liger_kernel=liger,
            completion_only_loss=True,
            max_length=None,
            train_sampling_strategy="sequential",
            learning_rate=GPU_LORA["lr"],
            logging_strategy="no",
        )
        data = Dataset.from_list(encoded)
        adapter = _adapter(GPU_LORA["rank"])
        trainer = SFTTrainer(str(folder), config, train_dataset=data, peft_config=adapter, callbacks=[Clock()])
        trainer.model.to(getattr(torch, gpu_precision()))  # adapters in bfloat16 too, which is quicker
        loss = trainer.train().training_loss
    tokens = sum(len(row["input_ids"]) for row in encoded[warmup * batch_size :])
    return {"tokens_per_s": tokens / (times[-1] - times[warmup - 1]), "loss": loss, "peak_gib": peak_bytes() / 2**30}


def _trl_flags(folder: Path, device: str, precision: str, batch_size: int, micro_batch: int) -> dict[str, Any]:
    return {
        "output_dir": str(folder),
        "use_cpu": device == "cpu",
        "bf16": precision == "bfloat16",
        "gradient_checkpointing": False,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": batch_size // micro_batch,
        "num_train_epochs": 1,
        "lr_scheduler_type": "cosine",
        "optim": "adamw_torch_fused",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _adapter(rank: int) -> Any:
    from peft import LoraConfig

    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")


def generate(adapter_folder: Path) -> Figures:
    """transformers, with the adapter merged: the faster of continuous batching, and `generate` on sorted batches."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=cpu_precision())
    network = PeftModel.from_pretrained(base, str(adapter_folder)).merge_and_unload().eval()
    chats = [user(row["prompt"]) for row in dolly(GENERATE["prompts"])]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    order = sorted(range(len(prompts)), key=lambda place: len(prompts[place]))
    end = tokenizer.eos_token_id
    config = GenerationConfig(max_new_tokens=GENERATE["max_new_tokens"], eos_token_id=end, pad_token_id=end)
    seconds = {}
    replies = {}
    for name, way in {"sorted_batches": _in_sorted_batches, "continuous_batching": _by_continuous_batching}.items():
        began = time.perf_counter()
        in_order = way(network, [prompts[place] for place in order], config)
        seconds[name] = time.perf_counter() - began
        replies[name] = dict(zip(order, in_order, strict=True))
    best = min(seconds, key=seconds.__getitem__)
    texts = [tokenizer.decode(replies[best][place], skip_special_tokens=True) for place in range(len(prompts))]
    tokens = sum(map(len, replies[best].values()))
    return {"seconds": seconds[best], "amount": tokens, "replies": texts, "ways": seconds}


def _in_sorted_batches(network: Any, prompts: list[list[int]], config: Any) -> list[list[int]]:
    end = config.eos_token_id
    replies = []
    for start in range(0, len(prompts), _GENERATE_BATCH):
        batch = prompts[start : start + _GENERATE_BATCH]
        width = max(map(len, batch))
        tokens = torch.tensor([[end] * (width - len(prompt)) + prompt for prompt in batch])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in batch])
        output = network.generate(input_ids=tokens, attention_mask=mask, generation_config=config)
        for padded in output[:, width:].tolist():
            replies.append(padded[: padded.index(end) + 1] if end in padded else padded)
    return replies


def _by_continuous_batching(network: Any, prompts: list[list[int]], config: Any) -> list[list[int]]:
    from transformers import ContinuousBatchingConfig

    # On a CPU every query meets the whole batch's keys, so it gets small pages and few requests at once.
    batching = ContinuousBatchingConfig(
        page_size=32, num_blocks=640, max_batch_tokens=256, max_requests_per_batch=_GENERATE_BATCH
    )
    outputs = network.generate_batch(prompts, config, batching, warmup=False).values()
    by_prompt = {tuple(output.prompt_ids): output.generated_tokens for output in outputs}
    return [by_prompt[tuple(prompt)] for prompt in prompts]


def vllm(prompts: Path) -> Figures:
    """Bare vLLM, on the requests that our actor gets."""
    from vllm import LLM, SamplingParams

    chats = [user(row["prompt"]) for row in read_rows(prompts)]
    options = {"enforce_eager": True, "enable_chunked_prefill": False, "max_model_len": 1024}
    engine = LLM(MODEL, dtype=cpu_precision(), generation_config="vllm", **options)
    began = time.perf_counter()
    outputs = engine.chat(chats, SamplingParams(temperature=0, max_tokens=32), use_tqdm=False)
    seconds = time.perf_counter() - began
    replies = [output.outputs[0] for output in outputs]
    tokens = sum(len(reply.token_ids) for reply in replies)
    return {"seconds": seconds, "amount": tokens, "replies": [reply.text for reply in replies]}
