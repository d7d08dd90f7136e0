"""TRL's SFTTrainer, with the flags that were quickest here."""

import os
import sys
import time
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from scripts.speed.workloads import LORA, MODEL, answer, lora_rows, precision, user

MICRO_BATCH = int(os.environ.get("TRL_MICRO_BATCH", 4))


def trainer_for(rows: list[dict[str, str]], folder: str, system: str | None = None, **settings: Any) -> SFTTrainer:
    opening = [{"role": "system", "content": system}] * bool(system)
    chats = [
        {"prompt": opening + user(row["prompt"]), "completion": [{"role": "assistant", "content": row["response"]}]}
        for row in rows
    ]
    config = SFTConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=precision() == "bfloat16",
        model_init_kwargs={"dtype": precision()},
        padding_free=True,
        max_length=None,
        gradient_checkpointing=False,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=settings.pop("batch_size") // MICRO_BATCH,
        lr_scheduler_type="cosine",
        optim="adamw_torch_fused",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    lora = LoraConfig(r=LORA["rank"], lora_alpha=2 * LORA["rank"], target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(MODEL, config, train_dataset=Dataset.from_list(chats), peft_config=lora)
    trainer.model.to(trainer.model.get_base_model().dtype)  # adapters in bfloat16 too, which is quicker
    return trainer


if __name__ == "__main__":
    own = trainer_for(
        lora_rows(), sys.argv[1], learning_rate=LORA["lr"], batch_size=LORA["batch_size"], num_train_epochs=1
    )
    began = time.perf_counter()
    own.train()
    seconds = time.perf_counter() - began
    own.model.save_pretrained(f"{sys.argv[1]}/adapter")
    answer(seconds=seconds, amount=sum(map(len, own.train_dataset["input_ids"])))
