"""Limits far above real use, checked before anything is expanded."""

import re
from typing import Any

import yaml

from sweeps.core import InputError
from sweeps.primitives.text import clipped

MAX_CANDIDATES = 10_000
MOST_NESTING = 32
MOST_VALUES = 1_000_000
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")


def check_override(text: str) -> None:
    key, _, value = text.partition("=")
    depth = deepest = 0
    for char in _QUOTED.sub("", value):
        depth += (char in "[{(") - (char in "]})")
        deepest = max(deepest, depth)
    if key.count(".") + deepest > MOST_NESTING:
        raise InputError(f"the override {clipped(text, 40)} is nested more than {MOST_NESTING} deep, the limit.")


def check_yaml(text: str, path: str) -> None:
    """Raise InputError for a YAML file past the limits: a few aliases can stand for billions of values.

    A file that is not YAML is left to Hydra.
    """
    open_nodes: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    total = 0
    try:
        for event in yaml.parse(text, yaml.SafeLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                open_nodes.append((event.anchor, total))
                sizes[event.anchor] = MOST_VALUES  # until it ends: an alias inside it would never end
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before = open_nodes.pop()
                sizes[anchor] = total - before
            total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            if len(open_nodes) > MOST_NESTING or total > MOST_VALUES:
                raise InputError(
                    f"{path} is past the limits of {MOST_NESTING} levels of nesting and {MOST_VALUES:,} values."
                )
    except yaml.YAMLError:
        return


def check_interpolations(config: Any) -> None:
    """Raise InputError if `${...}` multiplies a value past the limit. `config` is unresolved data."""
    sizes: dict[tuple[str, ...], int] = {}

    def size_at(path: tuple[str, ...], depth: int) -> int:
        if path not in sizes:
            sizes[path], node = 1, config  # a loop is left to OmegaConf, which names it
            for key in path:
                if isinstance(node, list):
                    node = node[int(key)] if key.isdecimal() and int(key) < len(node) else None
                else:
                    node = node.get(key) if isinstance(node, dict) else None
            keys = range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ()
            parts = [(*path, str(key)) for key in keys]
            for dots, target in _REFERENCE.findall(node) if isinstance(node, str) else ():
                parts.append((*(path[: -len(dots)] if dots else ()), *re.findall(r"[^.\[\]]+", target)))
            if depth <= 4 * MOST_NESTING:
                sizes[path] += sum(size_at(part, depth + 1) for part in parts)
            if sizes[path] > MOST_VALUES or depth > 4 * MOST_NESTING:
                where = ".".join(path) or "the config"
                raise InputError(f"through ${{...}}, {where} is past the limit of {MOST_VALUES:,} values.")
        return sizes[path]

    size_at((), 0)
