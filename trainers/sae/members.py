"""One run in a stack, and the state from which it goes on exactly as if it had not been stopped."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from sweeps.core import TrainingRun, UnitError
from trainers.sae.settings import SaeTrainer

_TENSORS, _PROGRESS = "state.safetensors", "progress.json"


@dataclass
class Member:
    settings: SaeTrainer
    run: TrainingRun
    taken: int = 0
    """The steps that were done before this trial."""
    revived: int = 0
    refitted: bool = False
    notes: list[str] = field(default_factory=list)
    failure: UnitError | None = None

    @classmethod
    def of(cls, settings: SaeTrainer, run: TrainingRun) -> "Member":
        return cls(settings, run, **json.loads((run.resumes / _PROGRESS).read_bytes()) if run.resumes else {})

    @property
    def last_step(self) -> int:
        return self.run.pause.step(self.settings.steps) if self.run.pause else self.settings.steps

    @property
    def settles_after(self) -> int:
        return self.settings.steps - int(self.settings.settle_share * self.settings.steps)

    def rate(self, step: int) -> float:
        steps = self.settings.steps
        return self.settings.lr * min(1, (steps + 1 - step) / (steps + 1 - self.settles_after))

    def save(self, folder: Path, step: int, state: Sequence[Tensor], place: int) -> None:
        """`state` is the stack's, in which this member has `place`."""
        save_file({str(n): one[place].contiguous().cpu() for n, one in enumerate(state)}, folder / _TENSORS)
        progress = {"taken": step, "revived": self.revived, "refitted": self.refitted, "notes": self.notes}
        (folder / _PROGRESS).write_text(json.dumps(progress))

    def restore(self, state: Sequence[Tensor], place: int) -> None:
        if self.run.resumes:
            for n, saved in load_file(self.run.resumes / _TENSORS).items():
                state[int(n)][place] = saved
