"""The LoRA trainer, at its defaults."""

import sys
import time
from pathlib import Path

from scripts.speed.workloads import LORA, MODEL, answer, lora_rows, precision, user
from sweeps.core import Example, Examples, Model, TrainingRun
from sweeps.core.weights import layout_of, load_network
from trainers.lora import LoraTrainer

if __name__ == "__main__":
    # Imports and loading are timed on neither side. peft would import bitsandbytes with its first adapter.
    import bitsandbytes  # noqa: F401
    import peft  # noqa: F401

    import trainers.fine_tuning.runs  # noqa: F401

    folder, model = Path(sys.argv[1]), Model(name=MODEL, precision=precision())
    examples = Examples([Example(user(row["prompt"]), row["response"], "all") for row in lora_rows()])
    examples.write(folder)
    (folder / "adapter").mkdir()
    load_network(model)
    trainer = LoraTrainer(rank=LORA["rank"], lr=LORA["lr"], batch_size=LORA["batch_size"], warmup_share=0)
    began = time.perf_counter()
    trainer.train(TrainingRun(model, folder, 0, folder / "adapter", lambda _: None))
    seconds = time.perf_counter() - began

    rows, sizes = (
        trainer.training_rows(examples, model)[0],
        {name: a * b for name, (a, b) in layout_of(model).linear.items()},
    )
    tokens, output_layer = sum(len(row.sequences[0].tokens) for row in rows), sizes.pop("lm_head")
    products = tokens * sum(sizes.values()) + sum(row.trained_tokens for row in rows) * output_layer
    answer(seconds=seconds, amount=tokens, flops=4 * products)  # forwards, and backwards to the inputs
