"""What a repeat would run, read and contact. It is read off the kept text: nothing is imported or resolved."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

import yaml

from sweeps.config.sources import scalars_in
from sweeps.core import InputError, first_line
from sweeps.store import Run
from sweeps.store.project import KEPT, Project, ProjectFile

_BUILT_IN = re.compile(r"(sweeps|trainers|evaluators)(\.\w+)+")
_CODE_SUFFIXES = (".py", ".pyc", ".pyd", ".pth", ".so", ".sh", ".pkl", ".pickle", ".pt", ".bin", ".jinja")
_RESOLVER = re.compile(r"\$\{[^:}]*:[^}]*\}*")
_ADDRESS = re.compile(r"\b(?!starter:)[a-z][\w+]*://[^\s'\",]+", re.IGNORECASE)
_OVERRIDE = re.compile(r"([\w.@+-]+)\s*[=:]\s*(?=((?:\$\{[^}]*\}|[^{}])*))")
_NO_VALUE = ("", "null", "false", "~")

_TARGETS = "classes that are not built in"
_ADDRESSES = "addresses that it may contact"
_ENVIRONMENT = "what it takes from your environment"
_HEADINGS = {
    "_target_": _TARGETS,
    "task": "tasks of Inspect or lm-eval",
    "include_path": "tasks of Inspect or lm-eval",
    "command": "programs",
    "trust_remote_code": "settings that let other code run",
    "allow_unsafe_code": "settings that let other code run",
    "options": "settings that let other code run",
    "base_url": _ADDRESSES,
    "api_key_env": _ENVIRONMENT,
    "keep_env": _ENVIRONMENT,
}
"""The heading under which each setting is shown, by the last part of its key."""


def disclosure(run: Run, project: Project | None) -> list[str]:
    """The lines to show before a repeat of this run. Nothing in them is cut short."""
    found: defaultdict[str, dict[str, None]] = defaultdict(dict)
    if project:
        for place, file in project.files.items():
            if _is_code(place, file):
                copy = f"not kept: {file.absence}" if file.absence else f"{KEPT}/{file.sha256}"
                found["files of code"][f"{place} ({copy})"] = None
        texts = project.configs
        arguments = project.arguments
        variables = project.variables
    else:
        texts = {"config.yaml": yaml.safe_dump(run.config)}
        arguments = run.record.arguments
        variables = {}
    for key, value in _settings(texts, arguments, variables):
        for heading, entry in _entries(key, value, variables):
            found[heading][entry] = None
    location = run.folder.location
    if not found:
        return [f"A repeat of {location} runs built-in components alone, and its config names no address."]
    lines = [f"A repeat of {location} runs with your rights, and its config and code are its author's."]
    for heading, entries in found.items():
        lines.append(f"{heading[0].upper()}{heading[1:]}:")
        lines += [f"  {entry}" for entry in entries]
    return lines


def _is_code(place: str, file: ProjectFile) -> bool:
    """By its name too, since the record's word is its author's. A file under `conf/` could be composed."""
    suffix = PurePosixPath(place).suffix
    is_template_of_model = file.absence == "pinned" and suffix == ".jinja"
    return file.role == "code" or place.startswith("conf/") or (suffix in _CODE_SUFFIXES and not is_template_of_model)


def _settings(
    texts: Mapping[str, str], arguments: Sequence[str], variables: Mapping[str, str | None]
) -> Iterator[tuple[str, str]]:
    """Each key with its value. A text may hold overrides, as a named candidate's list does, so those count too."""
    values = [(key.lstrip("+"), value) for key, _, value in (text.partition("=") for text in arguments)]
    values += [(name, value) for name, value in variables.items() if value]
    for name, text in texts.items():
        try:
            values += [(key, node.value) for key, node in scalars_in(yaml.compose(text, yaml.SafeLoader))]
        except (yaml.YAMLError, RecursionError) as error:
            raise InputError(f"the kept config {name} is not valid YAML ({first_line(error)}).") from None
    for key, value in values:
        yield key, value
        yield from (pair for pair in _OVERRIDE.findall(value) if pair[0].rpartition(".")[2] in _HEADINGS)


def _entries(key: str, value: str, variables: Mapping[str, str | None]) -> Iterator[tuple[str, str]]:
    """What a setting adds to the disclosure, under which heading."""
    for address in _ADDRESS.findall(value):
        yield _ADDRESSES, address
    for resolver in _RESOLVER.findall(value):
        variable = re.fullmatch(r"\$\{\s*oc\.env:\s*(\w+)(,[^$]*)?\}", resolver)
        if not (variable and variable[1] in variables):
            yield _ENVIRONMENT, f"{resolver} for {key}"
    *parents, name = key.split(".")
    if name not in _HEADINGS and "options" in parents:  # vLLM's own arguments can name classes
        name = "options"
    heading = _HEADINGS.get(name)
    if heading is None or value.lower() in _NO_VALUE:
        return
    if heading == _TARGETS and _BUILT_IN.fullmatch(value):
        if ".openai." in value:
            yield _ADDRESSES, "a hosted model's API, which is OpenAI's with your OPENAI_API_KEY unless base_url is set"
    elif heading in (_TARGETS, _ADDRESSES):
        yield heading, value
    else:
        yield heading, f"{key}={value}"
