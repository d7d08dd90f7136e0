"""The project that `sweeps init` writes."""

from pathlib import Path

from sweeps.core import InputError
from sweeps.data.files.locations import starter_path

_TEMPLATE = Path(__file__).with_name("project")
_FILES = {
    "conf/experiment/mine.yaml": _TEMPLATE / "mine.yaml",
    "my_suite.py": _TEMPLATE / "my_suite.txt",
    "my_trainer.py": _TEMPLATE / "my_trainer.txt",
    "data/train.jsonl": starter_path("train_answer.jsonl"),
    "data/eval.jsonl": starter_path("eval_benign.jsonl"),
}


def write_project(folder: Path) -> list[str]:
    """Write the starter project, and return its files' names. If one is there already, none is written."""
    if taken := [name for name in _FILES if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} already exists, so nothing was written. Name another folder.")
    try:
        for name, source in _FILES.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(source.read_bytes())
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}.") from error
    return list(_FILES)
