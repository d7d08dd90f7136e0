"""The loop that trains LoRA adapters and full fine-tunes.

`training_run` sets one run up, `step` takes its steps, and `learner` keeps its batches, its optimizer and its log.
`objectives` holds the losses. `lora_stack` trains several runs at once, and `parallel` one run on several GPUs.

A trainer that uses the loop takes the three functions below as its methods. They import torch only when called.
"""

from sweeps.core import DataSet, Estimate, Hardware, Model, TrainingRun
from trainers.preference_settings import PreferenceTune


def train(trainer: PreferenceTune, run: TrainingRun) -> list[str]:
    from trainers.fine_tuning.training_run import train_run

    return train_run(trainer, run)


def compute_reference(trainer: PreferenceTune, run: TrainingRun) -> None:
    from trainers.fine_tuning.training_run import write_reference

    write_reference(trainer, run)


def estimate_resources(trainer: PreferenceTune, model: Model, data: DataSet, hardware: Hardware) -> Estimate | None:
    from trainers.fine_tuning.memory_use import estimate_run

    return estimate_run(trainer, model, data, hardware)
