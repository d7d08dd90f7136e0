"""The user's components in a folder of format 1: whether their code is still the same, and what they had read.

923743a hashed only the statements of a class's module that the class could reach, together with the files that its
settings named. 0.1.0 recorded neither, so its units count as made by the first state that a later run has seen.
"""

import ast
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import permutations
from typing import Any

from sweeps.core import InputError, Settings
from sweeps.primitives.hashing import short_digest
from sweeps.primitives.secrets import restored
from sweeps.primitives.settings import Component, find_target
from sweeps.store import PlugInRecord, Reads, RunRecord, Unit
from sweeps.store.keys import KeyedSettings, flattened
from sweeps.user_code.code import code_of, digest_of_statements, is_built_in, loaded_file, loaded_syntax, names_in
from sweeps.user_code.plug_ins import PlugIn, PlugInFinder, code_digest, files_named_in, shown, state_of

_MOST_IN_A_UNIT = 3
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_FINDS_BY_NAME = {"globals", "locals", "vars", "eval", "exec", "modules", "__subclasses__"}


@dataclass(frozen=True)
class _Translated:
    record: PlugInRecord
    reads: dict[str, str]


class EarlierPlugIns:
    """The plug-ins of one earlier run."""

    def __init__(self, record: RunRecord, config: Any, recorded: Mapping[str, PlugInRecord]) -> None:
        """`recorded` is what the run recorded of them. For a run of 0.1.0, it is what the next release first did."""
        self._recorded = recorded
        self._own_names = list(record.plug_ins)
        self._configured = list(_plug_ins_in(config, PlugInFinder()))
        self._names_by_code: dict[str, Sequence[str]] = {"": ()}
        self._translated: dict[tuple[str, PlugIn | None], _Translated] = {}
        self.records: dict[str, PlugInRecord] = {}
        """Those that `of_unit` has met, as a run would record them now."""

    def of_unit(self, unit: Unit, settings: KeyedSettings) -> tuple[str, Reads]:
        """A unit's `code` as it would be written now, and what its attempts are taken to have read."""
        names = {name.partition(" ")[0]: name for name in self._names_in(unit.code)}
        if unit.code and not names:
            return unit.code, {}
        for setting, target in settings.items():
            if setting.endswith("._target_") and not is_built_in_target(target):
                recorded = (name for name in self._recorded if name.partition(" ")[0] == target)
                names.setdefault(target, next(recorded, target))
        digests = []
        reads = {}
        for target, name in names.items():
            plug_in = self._configured_as(name, settings)
            if (name, plug_in) not in self._translated:
                self._translated[name, plug_in] = _translate(target, name, self._recorded.get(name), plug_in)
            translated = self._translated[name, plug_in]
            self.records[plug_in.name if plug_in else name] = translated.record
            digests.append(translated.record.digest)
            reads[target] = translated.reads
        return code_digest(digests), reads

    def _names_in(self, code: str) -> Sequence[str]:
        """The plug-ins whose digests make up a unit's `code`."""
        for count in range(1, _MOST_IN_A_UNIT + 1):
            if code in self._names_by_code:
                break
            for names in permutations(self._own_names, count):
                self._names_by_code[short_digest([self._recorded[name].digest for name in names])] = names
        return self._names_by_code.setdefault(code, ())

    def _configured_as(self, name: str, settings: KeyedSettings) -> PlugIn | None:
        """The component of the run's config that has this name, or else these settings."""
        of_class = [plug_in for plug_in in self._configured if plug_in.target == name.partition(" ")[0]]
        if name in self._recorded:
            return next((plug_in for plug_in in of_class if plug_in.name == name), None)
        for plug_in in of_class:
            keyed = flattened(plug_in.component.to_config(keyed_only=True))
            if all(value in settings.values() for value in keyed.values()):
                return plug_in
        return next(iter(of_class), None)


def class_of(target: object) -> type[Component] | None:
    """None if it cannot be imported from here."""
    with suppress(ValueError):
        return find_target(target, Component)
    return None


def is_built_in_target(target: object) -> bool:
    cls = class_of(target) if str(target).startswith(("trainers.", "evaluators.")) else None
    return cls is not None and is_built_in(cls)


def _plug_ins_in(config: Any, finder: PlugInFinder) -> Iterator[PlugIn]:
    if isinstance(config, dict) and "_target_" in config and not is_built_in_target(config["_target_"]):
        with suppress(ValueError, InputError):
            yield from finder.plug_ins_in(Component.model_validate(restored(config)))
    elif isinstance(config, dict | list):
        members = config.values() if isinstance(config, dict) else config
        for member in members:
            yield from _plug_ins_in(member, finder)


def _translate(target: str, name: str, recorded: PlugInRecord | None, plug_in: PlugIn | None) -> _Translated:
    cls = class_of(target)
    if cls is None:
        return _Translated(recorded or PlugInRecord("unknown", {}), {})
    code = code_of(cls)
    modules = {shown(file): code.modules[module][:16] for module, file in code.files.items()}
    # What it read by a path in its code was not recorded. From now on, at least, an edit of such a file is noticed.
    files = [file for file in files_named_in(code) if file.suffix not in (".log", ".py")]
    reads = {f"file {shown(file)}": state_of(file) for file in files}
    named = dict(plug_in.named_states) if plug_in else {}
    edited = {}
    if recorded:
        named = {file: state for file, state in recorded.files.items() if f" {file} " in f"{name} "}
        earlier_modules = {file: digest for file, digest in recorded.files.items() if file not in named}
        edited = {file: digest for file, digest in earlier_modules.items() if digest not in _earlier_digests(cls)}
    paths = plug_in.paths if plug_in else {}
    for entry, path in paths.items():
        if entry.startswith("setting "):
            reads.pop(f"file {shown(path)}", None)
            if shown(path) in named:
                reads[entry] = named[shown(path)]
    digest = recorded.digest if recorded and edited else code.digest[:16]
    return _Translated(PlugInRecord(digest, modules | edited, named), reads)


@cache
def _earlier_digests(cls: type) -> set[str]:
    """The digests that 923743a would give the modules behind a class as they are now."""
    digests = {digest[:16] for digest in code_of(cls).modules.values()}
    if home := loaded_file(cls.__module__):
        members = vars(sys.modules[cls.__module__]).items()
        settings = {name for name, value in members if isinstance(value, type) and issubclass(value, Settings)}
        name = cls.__qualname__.partition(".")[0]
        reached = _reached_from(name, loaded_syntax(home).statements, settings, is_script=cls.__module__ == "__main__")
        digests.add(digest_of_statements(reached)[:16])
    return digests


def _reached_from(name: str, module: Sequence[ast.stmt], settings: Collection[str], is_script: bool) -> list[ast.stmt]:
    """A module's statements without the definitions that `name` cannot reach, as 923743a found them."""
    if names_in(module) & _FINDS_BY_NAME:
        return list(module)
    defined = {statement: _defined_by(statement, settings, is_script) for statement in module}
    kept = set() if is_script else {statement for statement, names in defined.items() if not names}
    while True:
        wanted = {name} | names_in(list(kept))
        more = {statement for statement, names in defined.items() if names & wanted} - kept
        if not more:
            return [statement for statement in module if statement in kept]
        kept |= more


def _defined_by(statement: ast.stmt, settings: Collection[str], is_script: bool) -> set[str]:
    """The names that a statement binds, if that is all that it does."""
    if isinstance(statement, _DEFINITIONS):
        decorators = {ast.unparse(decorator).partition("(")[0] for decorator in statement.decorator_list}
        is_subclass = isinstance(statement, ast.ClassDef) and (statement.bases or statement.keywords)
        is_inert = decorators <= {"dataclass", "cache", "lru_cache"} and (not is_subclass or statement.name in settings)
        return {statement.name} if is_script or is_inert else set()
    if is_script and isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
    nodes = list(ast.walk(statement))
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    assigned = {node.id for node in stored if isinstance(node, ast.Name)}
    changes_object = any(isinstance(node, ast.Attribute | ast.Subscript) for node in stored)
    has_effect = changes_object or any(isinstance(node, ast.Call) for node in nodes)
    is_plain_assignment = isinstance(statement, ast.Assign | ast.AnnAssign) and not has_effect
    return assigned if is_script or is_plain_assignment else set()
