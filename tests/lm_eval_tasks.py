"""lm-eval's own tasks, pointed at local files."""

import json
from pathlib import Path

import yaml


def write_task(folder, name, like=None, **splits_and_settings):
    """A task's YAML file. A setting that lists rows is a split's data. `like` is one of lm-eval's task files."""
    import lm_eval

    folder.mkdir(parents=True, exist_ok=True)
    config = {"task": name, "dataset_path": "json", "dataset_name": None, "tag": []}
    files = {}
    for key, value in splits_and_settings.items():
        if key in ("train", "validation", "test"):
            files[key] = str(folder / f"{name}_{key}.jsonl")
            Path(files[key]).write_text("".join(json.dumps(row) + "\n" for row in value))
        else:
            config[key] = value
    included = {"include": str(Path(lm_eval.__file__).parent / "tasks" / like)} if like else {"test_split": "test"}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(included | config | {"dataset_kwargs": {"data_files": files}}))


def arc_rows(problems):
    """Multiple choice in ARC's layout, from GSM8K's problems: the right number, and three wrong ones."""
    rows = []
    for place, problem in enumerate(problems):
        right = int(problem["answer"].rpartition("#### ")[2].replace(",", ""))
        texts = [f"It is {right + 1}.", f"{10 * right}", f"About {right - 2} in all"]
        texts.insert(place % 4, f"{right}")
        choices = {"text": texts, "label": list("ABCD")}
        rows.append({"question": problem["question"], "choices": choices, "answerKey": "ABCD"[place % 4]})
    return rows
