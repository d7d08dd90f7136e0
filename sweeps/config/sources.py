"""What a config was composed from, and how it reads in a project that a results folder has restored."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from unittest import mock

import yaml
from hydra._internal.config_repository import ConfigRepository
from pydantic import TypeAdapter

from sweeps.config.secrets import remember_in_settings, variables_in
from sweeps.core import InputError, Settings, first_line
from sweeps.primitives.secrets import is_secret_variable, redacted

AS_RECORDED = "as_recorded.json"
"""The file, beside a restored project's `conf/`, that holds its `Surroundings`."""
_PACKAGE_HEADER = re.compile(r"^#\s*@package\b.*\n", re.MULTILINE)
_TEXT_TAG = "tag:yaml.org,2002:str"


@dataclass(frozen=True)
class Surroundings:
    """What a config found outside its project when it was first run."""

    moved: dict[str, str] = field(default_factory=dict)
    """For a path in the settings: where its files are now, from the project's folder."""
    variables: dict[str, str | None] = field(default_factory=dict)
    """What `${oc.env:NAME}` gives, in place of this machine's environment. None for a variable that is not set."""

    @classmethod
    def of(cls, project: Path) -> Self:
        file = project / AS_RECORDED
        try:
            return TypeAdapter(cls).validate_json(file.read_bytes()) if file.is_file() else cls()
        except ValueError as error:
            raise InputError(f"{file} is damaged ({first_line(error)}). Repeat the folder again.") from None

    def to_json(self) -> bytes:
        return TypeAdapter(Surroundings).dump_json(self, indent=2)

    @contextmanager
    def environment(self) -> Iterator[None]:
        """The recorded variables, for the length of the block."""
        before = {name: os.environ.get(name) for name in self.variables}
        _set_variables(self.variables)
        try:
            yield
        finally:
            _set_variables(before)

    def with_paths_moved(self, value: Any) -> Any:
        """Resolved settings, with each path as it is now."""
        if not self.moved:
            return value
        if isinstance(value, dict):
            return {key: self.with_paths_moved(member) for key, member in value.items()}
        if isinstance(value, list):
            return list(map(self.with_paths_moved, value))
        return f"./{self.moved[value]}" if isinstance(value, str) and value in self.moved else value


@dataclass
class Sources:
    """It grows while a sweep's candidates are composed."""

    surroundings: Surroundings
    texts: dict[str, str] = field(default_factory=dict)
    """Each YAML file as it was read, by its path below `conf/`."""
    variables: dict[str, str | None] = field(default_factory=dict)
    """The value of each environment variable that was named."""
    setups: list[Settings] = field(default_factory=list)
    """The settings of every candidate, even of those that a confirmation leaves out, since their code is loaded."""

    @contextmanager
    def noting_files(self, folders: list[Path]) -> Iterator[None]:
        """Keep the files that Hydra loads from these folders in the block. It has no public list of them."""
        load_config = ConfigRepository.load_config

        def load_and_note(repository: ConfigRepository, config_path: str) -> Any:
            loaded = load_config(repository, config_path)
            folder = Path(loaded.path.removeprefix("file://")) if loaded else None
            if folder and folder in folders:
                name = os.path.normpath(config_path.removesuffix(".yaml") + ".yaml").lstrip("/")
                self.texts.setdefault(name, (folder / name).read_text("utf-8"))
            return loaded

        with mock.patch.object(ConfigRepository, "load_config", load_and_note):
            yield

    def note_variables(self, unresolved: Any) -> None:
        for name in variables_in(unresolved):
            self.variables[name] = os.environ.get(name)

    @property
    def stored_texts(self) -> dict[str, str]:
        """The files without their secrets, and without their comments, in which a secret cannot be recognized."""
        return {name: _without_secrets(text) for name, text in sorted(self.texts.items())}

    @property
    def stored_variables(self) -> dict[str, str | None]:
        """The variables that hold no secret. One that is named like a secret is left out even if it was not set."""
        stored = {}
        for name, value in sorted(self.variables.items()):
            if redacted(value) == value and not is_secret_variable(name, value or "any value"):
                stored[name] = value
        return stored


def scalars_in(document: yaml.Node | None) -> Iterator[tuple[str, yaml.ScalarNode]]:
    """Each value of a YAML document, after its dotted key. What an alias stands for comes once under each name."""
    waiting = [("", document)]
    seen = set()
    while waiting:
        key, node = waiting.pop()
        identity = id(node), key.rpartition(".")[2]
        if identity in seen:
            continue
        seen.add(identity)
        if isinstance(node, yaml.MappingNode):
            for name, member in reversed(node.value):
                waiting.append((f"{key}.{name.value}".lstrip("."), member))
        elif isinstance(node, yaml.SequenceNode):
            waiting += [(key, member) for member in reversed(node.value)]
        elif isinstance(node, yaml.ScalarNode):
            yield key, node


def _without_secrets(text: str) -> str:
    """It works on YAML's nodes, so that every other value keeps its spelling, and with that its type."""
    document = yaml.compose(text, yaml.SafeLoader)
    if document is None:
        return ""
    for key, node in scalars_in(document):
        if node.tag == _TEXT_TAG or key.endswith("password"):
            remember_in_settings({key: node.value})  # one that an override replaced was never validated
        [cleaned] = redacted({key: node.value}).values()
        if cleaned != node.value:
            node.value = cleaned
            node.tag = _TEXT_TAG
    return "".join(_PACKAGE_HEADER.findall(text)) + str(yaml.serialize(document, allow_unicode=True, width=1 << 20))


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
