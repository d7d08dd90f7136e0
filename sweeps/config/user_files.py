"""The user's project folder: its YAML files, its Python modules, and the starter that `sweeps init` writes."""

import os
import re
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from sweeps.config.overrides import MOST_NESTING
from sweeps.core import InputError
from sweeps.data.files import formats
from sweeps.data.files.locations import starter_path
from sweeps.user_code import watching
from sweeps.user_code.code import forget_stale_modules

MOST_VALUES = 1_000_000

_LONGEST_NUMBER = 1000
_HOLD_NAMES = ("factors", "named", "where", "columns")
"""The keys below which values are names too."""
_PLUG_INS = ("trainers", "evaluators")
_MOST_FILES = 10_000
_TEMPLATE = Path(__file__).with_name("project")
_STARTER_FILES = {
    "conf/experiment/my_safety.yaml": _TEMPLATE / "safety.yaml",
    "conf/experiment/mine.yaml": _TEMPLATE / "mine.yaml",
    "my_suite.py": _TEMPLATE / "my_suite.txt",
    "my_trainer.py": _TEMPLATE / "my_trainer.txt",
    "data/train.jsonl": starter_path("train_answer.jsonl"),
    "data/eval.jsonl": starter_path("eval_benign.jsonl"),
    "data/refuse.jsonl": starter_path("train_refuse.jsonl"),
    "data/harmful.jsonl": starter_path("eval_harmful.jsonl"),
}


def check_conf(folder: Path) -> None:
    """Raise InputError for a YAML file that Hydra would misread, or that is past the limits."""
    for file in folder.glob("**/*.yaml"):
        if file.is_file():
            text = formats.read_text(str(file))
            _check_size(text, str(file))
            _check_names(file, text)


def read_mapping(location: str) -> dict[str, Any]:
    """One file as it stands, without Hydra. Empty if it holds no mapping."""
    text = formats.read_text(location)
    _check_size(text, location)
    try:
        content = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{location} is not valid YAML: {' '.join(str(error).split())}") from None
    return content if isinstance(content, dict) else {}


def _check_size(text: str, path: str) -> None:
    """Raise InputError for a YAML file past the limits: a few aliases can stand for billions of values."""
    open_nodes: list[tuple[str | None, int]] = []
    size_of_anchor: dict[str | None, int] = {}
    values = 0
    with suppress(yaml.YAMLError):  # Hydra says what is wrong
        for event in yaml.parse(text, yaml.SafeLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                open_nodes.append((event.anchor, values))
                size_of_anchor[event.anchor] = MOST_VALUES  # until it ends: an alias inside it would never end
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, values_before = open_nodes.pop()
                size_of_anchor[anchor] = values - values_before
            values += size_of_anchor.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            if len(open_nodes) > MOST_NESTING or values > MOST_VALUES:
                raise InputError(
                    f"{path} is past the limits of {MOST_NESTING} levels of nesting and {MOST_VALUES:,} values."
                )


def _check_names(file: Path, text: str) -> None:
    """Raise InputError for a name such as 007, 1.10 or no, which YAML would silently change."""
    try:
        nodes = [(yaml.compose(text, yaml.SafeLoader), False)]
    except yaml.YAMLError:
        return  # Hydra says what is wrong
    while nodes:
        node, is_name = nodes.pop()
        if isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                nodes += [(key, True), (value, is_name or key.value in _HOLD_NAMES)]
        elif isinstance(node, yaml.SequenceNode):
            nodes += [(member, is_name) for member in node.value]
        elif is_name and isinstance(node, yaml.ScalarNode) and node.style is None and _is_misread(node):
            raise InputError(
                f"{file}, line {node.start_mark.line + 1}: YAML would not read the name {node.value} as text. "
                f'Write "{node.value}" in quotes.'
            )


def _is_misread(node: yaml.ScalarNode) -> bool:
    """Whether it would be spelled otherwise once it is read."""
    kind = node.tag.rpartition(":")[2]
    text = node.value
    if kind == "str":  # OmegaConf also takes 1e-4 for a number
        return bool(re.fullmatch(r"[-+]?[0-9][0-9_]*(\.[0-9_]*)?[eE][-+]?[0-9]+", text))
    return kind in ("bool", "int", "float") and str(yaml.safe_load(text[:_LONGEST_NUMBER])).lower() != text.lower()


def find_own_modules(warn: Callable[[str], None]) -> None:
    """Make the modules in the working folder importable, as they are now."""
    forget_stale_modules()
    watching.begin_sweep()
    for warning in make_importable(Path.cwd()):
        warn(warning)


def make_importable(folder: Path) -> list[str]:
    """Put `folder` first on the import path, as Ray does on workers. Returns a warning for each name clash."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    if folder.resolve() == Path(__file__).resolve().parents[2]:
        return []
    warnings = []
    for name in _PLUG_INS:
        if (folder / f"{name}.py").exists() or (folder / name / "__init__.py").exists():
            warnings.append(f"your own `{name}` in this folder hides the built-in {name}. Rename it to use both.")
        elif any((folder / name).glob("*.py")):
            warnings.append(f"the built-in {name} hide your own `{name}` folder. Rename it to use its modules.")
    return warnings


def copy_own_modules(folder: Path, destination: Path) -> bool:
    """Copy the Python files that lie in `folder`, and the packages there that have been imported. False if none."""
    imported = {name.partition(".")[0] for name in list(sys.modules)} - {"sweeps", *_PLUG_INS}
    files = list(folder.glob("*.py"))
    for package in sorted(filter(None, imported)):
        for root, _, names in os.walk(folder / package):
            files += [Path(root, name) for name in names if name.endswith(".py")]
    for file in files[:_MOST_FILES]:
        target = destination / file.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    return bool(files)


def write_project(folder: Path) -> list[str]:
    """Write the starter project, and return its files' names. If one is there already, none is written."""
    if taken := [name for name in _STARTER_FILES if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} already exists, so nothing was written. Name another folder.")
    try:
        for name, source in _STARTER_FILES.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(source.read_bytes())
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}.") from error
    return list(_STARTER_FILES)
