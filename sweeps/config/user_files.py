"""The user's YAML files, as people really save them."""

import re
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from sweeps.config.limits import check_yaml
from sweeps.core import InputError
from sweeps.data.files import formats

_LONGEST_NUMBER = 1000
_HOLD_NAMES = ("factors", "named", "where", "columns")
"""The keys below which values are names too."""


def readable_conf(folder: Path) -> Path:
    """The user's conf folder, checked. Hydra reads only UTF-8, so a folder with a UTF-16 file is copied."""
    texts = {file: formats.read_text(str(file)) for file in folder.glob("**/*.yaml") if file.is_file()}
    for file, text in texts.items():
        check_yaml(text, str(file))
        _check_names(file, text)
    if not any(b"\0" in file.read_bytes() for file in texts):
        return folder
    copy = Path(tempfile.mkdtemp(dir=_scratch().name))
    for file, text in texts.items():
        target = copy / file.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text, encoding="utf-8")
    return copy


def read_mapping(location: str) -> dict[str, Any]:
    """One file as it stands, without Hydra. Empty if it holds no mapping."""
    text = formats.read_text(location)
    check_yaml(text, location)
    try:
        content = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{location} is not valid YAML: {' '.join(str(error).split())}") from None
    return content if isinstance(content, dict) else {}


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
    kind, text = node.tag.rpartition(":")[2], node.value
    if kind == "str":  # OmegaConf also takes 1e-4 for a number
        return bool(re.fullmatch(r"[-+]?[0-9][0-9_]*(\.[0-9_]*)?[eE][-+]?[0-9]+", text))
    return kind in ("bool", "int", "float") and str(yaml.safe_load(text[:_LONGEST_NUMBER])).lower() != text.lower()


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="sweeps-conf-")
