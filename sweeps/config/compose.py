"""Hydra composition over the user's `conf/` and then ours."""

import copy
import json
import pickle
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from sweeps.config.overrides import MOST_NESTING, Change, unescaped
from sweeps.config.secrets import remember_from_environment
from sweeps.config.sources import Sources, Surroundings
from sweeps.config.user_files import MOST_VALUES, check_conf, read_mapping
from sweeps.core import InputError, first_line, suggest
from sweeps.data.files.locations import BUILT_IN_CONF

ROOTS = Path(__file__).with_name("roots")
_AUTO_ENGINES = {"vllm", "transformers"}
_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")
_LONGEST_CHAIN = 4 * MOST_NESTING


class Composer:
    """Composes each choice of groups once, and sets values on a copy.

    Values are set here and not by Hydra, which would refuse any setting that a YAML file leaves at its default.
    """

    def __init__(self, user_conf: Path, root: str = "sweep") -> None:
        self._root = root
        self._folders = [BUILT_IN_CONF]
        if user_conf.is_dir() and user_conf.absolute() != BUILT_IN_CONF:
            check_conf(user_conf.absolute())
            self._folders.insert(0, user_conf.absolute())
        self.sources = Sources(Surroundings.of(user_conf.absolute().parent))
        self._composed: dict[tuple[str, ...], DictConfig] = {}
        self.groups: dict[str, dict[str, Path]] = {}
        """Each group's options, with their files."""
        for folder in self._folders:
            for file in sorted(folder.glob("*/**/*.yaml")):
                group, _, option = file.relative_to(folder).with_suffix("").as_posix().partition("/")
                self.groups.setdefault(group, {}).setdefault(option, file)

    def settings(self, changes: Sequence[Change], keys: Sequence[str], *, keep: bool) -> dict[str, Any]:
        """Plain data after the changes: only the top-level `keys` if `keep`, and otherwise all but those."""
        surroundings = self.sources.surroundings
        with surroundings.environment():
            settings = self._resolved_settings(changes, keys, keep=keep)
        # The paths in a grid stay as they were written, since candidates are named after them.
        return settings if keep else surroundings.with_paths_moved(settings)

    def _resolved_settings(self, changes: Sequence[Change], keys: Sequence[str], *, keep: bool) -> dict[str, Any]:
        group_overrides = [self._group_override(change) for change in changes]
        composed = self._compose(tuple(filter(None, group_overrides)))
        config = pickle.loads(pickle.dumps(composed))  # a copy, in a fraction of the time that deepcopy takes
        OmegaConf.set_struct(config, False)
        for change, group_override in zip(changes, group_overrides, strict=True):
            if not group_override:
                _apply(config, change)
        unresolved = OmegaConf.to_container(config)
        _check_interpolations(unresolved)
        remember_from_environment(unresolved)
        self.sources.note_variables(unresolved)
        try:
            return {str(key): _without_auto_engines(_resolved(config[key])) for key in config if (key in keys) == keep}
        except MissingMandatoryValue as error:
            raise InputError(f"{error.full_key} has no value. Give it one: {error.full_key}=...") from None
        except OmegaConfBaseException as error:
            if unset := re.search(r"Environment variable '(\w+)' not found", str(error)):
                raise InputError(
                    f"{error.full_key} needs the environment variable {unset[1]}. Set it, or give {error.full_key}=..."
                ) from None
            raise InputError(f"{error.full_key}: {first_line(error)}. Write \\${{ for a literal ${{.") from None

    def overruled(self, changes: Sequence[Change]) -> Iterator[str]:
        """A note for each choice from a group whose class the experiment replaces. In Hydra, the file comes last."""
        picks = {self._group_override(change): change for change in changes}
        config = self._compose(tuple(filter(None, picks)))
        changed_keys = {change.path for change in changes}
        for override, change in picks.items():
            file = self.groups.get(change.key, {}).get(str(change.value))
            if not (override and file):
                continue
            key = f"{change.path}._target_"
            target = read_mapping(str(file)).get("_target_")
            if target and key not in changed_keys and OmegaConf.select(config, key) != target:
                yield f"{change.key}={change.value} is overruled by the experiment's own {key}. Add {key}={target}."

    def _group_override(self, change: Change) -> str | None:
        """Hydra's spelling of a change that picks a config file. `judge.engine=vllm` counts as one."""
        has_package = "@" in change.key
        group = change.key.lstrip("+").partition("@")[0]
        if not has_package:
            group = group.rpartition(".")[2]
        names_a_group = group in self.groups and isinstance(change.value, str)
        if change.remove or not (has_package or names_a_group):
            return None
        if group not in self.groups:
            raise InputError(f"{group} is not a config group. {suggest(group, self.groups)}")
        options = self.groups[group]
        if str(change.value) not in options:
            if "." in change.key and not has_package:
                return None  # an ordinary setting that shares a group's name; validation has the last word
            hint = " For any other, set model.name." if group == "model" else ""
            raise InputError(f"there is no {group} called {change.value}. {suggest(str(change.value), options)}{hint}")
        if self._root == "sweep" and change.key in ("suite", "measure"):
            raise InputError(f"a sweep has {group}s by name. Add one with +{group}@{group}s.NAME={change.value}.")

        if change.key == "experiment":
            key = "experiment@_global_"
        elif has_package or change.key == group:
            key = change.key
        else:
            key = f"{group}@{change.key}"
        return f"{key}={json.dumps(change.value, ensure_ascii=False)}"

    def _compose(self, overrides: tuple[str, ...]) -> DictConfig:
        if overrides not in self._composed:
            search_path = json.dumps([f"file://{folder}" for folder in self._folders], ensure_ascii=False)
            try:
                with (
                    warnings.catch_warnings(),
                    initialize_config_dir(str(ROOTS), version_base="1.3"),
                    self.sources.noting_files(self._folders),
                ):
                    warnings.filterwarnings("ignore", ".*Defaults list is missing `_self_`")
                    arguments = [f"hydra.searchpath={search_path}", *overrides]
                    self._composed[overrides] = _with_out(compose(self._root, arguments, return_hydra_config=True))
            except yaml.YAMLError as error:
                raise InputError(f"not valid YAML: {' '.join(str(error).split())}") from None
            except (HydraException, OmegaConfBaseException, ValueError, OSError) as error:
                reason = " ".join(str(error).partition("Config search path")[0].split())
                raise InputError(f"cannot compose the config: {reason}") from None
        return self._composed[overrides]


def changed(settings: dict[str, Any], changes: Sequence[Change]) -> dict[str, Any]:
    """Settings that are already resolved, with values set. A `${` in them stays text."""
    settings = copy.deepcopy(settings)
    for change in changes:
        *parents, leaf = change.path.split(".")
        node = settings
        for key in parents:
            node[key] = node.get(key) or {}
            node = node[key]
            if not isinstance(node, dict):
                raise InputError(f"cannot set {change.path}: {key} holds no settings.")
        node[leaf] = unescaped(change.value) if isinstance(change.value, str) else change.value
    return settings


def _with_out(config: DictConfig) -> DictConfig:
    """The config without Hydra's own part. A folder that a file has set there becomes `out`."""
    OmegaConf.set_struct(config, False)
    for part, default in (("run", "outputs/${now:"), ("sweep", "multirun/${now:")):
        written = cast(dict[str, Any], OmegaConf.to_container(config.hydra[part]))["dir"]
        if "out" not in config and not written.startswith(default):
            config.out = config.hydra[part].dir
    del config["hydra"]
    return config


def _without_auto_engines(node: Any) -> Any:
    """`engine=auto` holds two engines to choose from. They go when a `_target_` names another class."""
    if not isinstance(node, dict):
        return node
    is_replaced = node.keys() >= _AUTO_ENGINES and not str(node.get("_target_")).endswith("AutoEngine")
    left_over = _AUTO_ENGINES if is_replaced and "_target_" in node else ()
    return {key: _without_auto_engines(member) for key, member in node.items() if key not in left_over}


def _resolved(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=True, throw_on_missing=True) if OmegaConf.is_config(node) else node


def _apply(config: DictConfig, change: Change) -> None:
    try:
        if not change.remove:
            OmegaConf.update(config, change.path, change.value, merge=True)
            return
        parent_key, _, leaf = change.path.rpartition(".")
        parent = OmegaConf.select(config, parent_key)
        present = list(cast(Any, parent.keys())) if isinstance(parent, DictConfig) else []
        if leaf not in present:
            raise InputError(f"~{change.path} removes nothing. {suggest(leaf, map(str, present))}")
        del parent[leaf]
    except (OmegaConfBaseException, TypeError, ValueError) as error:
        raise InputError(f"cannot set {change.path}: {first_line(error)}") from None


def _check_interpolations(config: Any) -> None:
    """Raise InputError if `${...}` multiplies a value past the limit. `config` is unresolved data."""
    sizes: dict[tuple[str, ...], int] = {}

    def size_at(path: tuple[str, ...], depth: int) -> int:
        if path in sizes:
            return sizes[path]
        sizes[path] = 1  # a loop is left to OmegaConf, which names it
        if depth <= _LONGEST_CHAIN:
            sizes[path] += sum(size_at(part, depth + 1) for part in _parts_at(config, path))
        if sizes[path] > MOST_VALUES or depth > _LONGEST_CHAIN:
            where = ".".join(path) or "the config"
            raise InputError(f"through ${{...}}, {where} is past the limit of {MOST_VALUES:,} values.")
        return sizes[path]

    size_at((), 0)


def _parts_at(config: Any, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """The paths of what the value at a path is made of: its members, or what its interpolations name."""
    node = config
    for key in path:
        if isinstance(node, list) and key.isdecimal() and int(key) < len(node):
            node = node[int(key)]
        else:
            node = node.get(key) if isinstance(node, dict) else None
    if isinstance(node, dict):
        yield from ((*path, str(key)) for key in node)
    elif isinstance(node, list):
        yield from ((*path, str(index)) for index in range(len(node)))
    elif isinstance(node, str):
        for dots, target in _REFERENCE.findall(node):
            start = path[: -len(dots)] if dots else ()
            yield *start, *re.findall(r"[^.\[\]]+", target)
