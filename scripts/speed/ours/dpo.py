"""A grid of DPO runs, one after another, with the reference that they share."""

import statistics
import sys
import time
from itertools import product
from pathlib import Path

from scripts.speed.workloads import DPO, LORA, MODEL, answer, dpo_rows, precision, user
from sweeps.core import Example, Examples, Model, TrainingRun
from sweeps.core.weights import load_network
from trainers.lora import LoraTrainer

if __name__ == "__main__":
    # Imports and loading are timed on neither side. peft would import bitsandbytes with its first adapter.
    import bitsandbytes  # noqa: F401
    import peft  # noqa: F401

    import trainers.fine_tuning.runs  # noqa: F401

    folder, model = Path(sys.argv[1]), Model(name=MODEL, precision=precision())
    rows = [
        (user(row["prompt"]), row["chosen"], {"role": "assistant", "content": row["rejected"]}) for row in dpo_rows()
    ]
    Examples([Example(asked, chosen, "all", rejected=[*asked, rejected]) for asked, chosen, rejected in rows]).write(
        folder
    )
    load_network(model)
    settings = {
        "loss": "dpo",
        "rank": LORA["rank"],
        "lr": DPO["lr"],
        "batch_size": DPO["batch_size"],
        "warmup_share": 0,
    }
    began, losses = time.perf_counter(), []
    LoraTrainer(**settings).compute_reference(TrainingRun(model, folder, 0, folder, lambda _: None))
    for beta, seed in product(DPO["betas"], range(DPO["seeds"])):
        run = TrainingRun(model, folder, seed, folder, lambda step: losses.append(step["loss"]), reference=folder)
        LoraTrainer(**settings, beta=beta).train(run)
    answer(seconds=time.perf_counter() - began, loss=statistics.fmean(losses))
