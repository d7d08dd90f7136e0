"""What there is to choose from, and every setting, read from the config files and the code."""

import ast
import copy
import inspect
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from sweeps.config.compose import ROOTS, Composer
from sweeps.config.grading import Auditing, Grading, Judging, Replaying
from sweeps.config.overrides import value_text
from sweeps.config.schema import Outline, Setup
from sweeps.config.user_files import read_mapping
from sweeps.core import InputError, Settings, suggest
from sweeps.primitives.settings import Component, find_target, target_of
from sweeps.primitives.text import clipped
from sweeps.report.document import Document, Table

_TARGET = re.compile(r"_target_: *([\w.]+)")
_ROOT_OF = {Setup: "sweep", Judging: "grading", Replaying: "replay"}


def catalog(name: str | None, user_conf: Path = Path("conf")) -> Document:
    """The document of `sweeps list`. `name` is a group, `GROUP=OPTION`, a top-level key, or `all`."""
    groups, keys = Composer(user_conf).groups, _documented(Setup) | _documented(Outline)
    group, _, option = (name or "").partition("=")
    notes = []
    if name is None:
        tables = [_options(group, groups[group]) for group in sorted(groups, key=lambda group: group != "experiment")]
        notes = ["sweeps list trainer=lora shows a component's settings, and sweeps list repeats a key's."]
    elif name == "all":
        options = {f"{kind}/{key}": _values_of(file) for kind, files in groups.items() for key, file in files.items()}
        tables = [_entry(cls, options) for cls in every_class(groups)]
        notes = ["This is the output of: sweeps list all --format md"]
    elif option and group.rpartition(".")[2] == "_target_":
        tables = [_settings(_class_of(option), title=option)]
    elif option and group in groups:
        if option not in groups[group]:
            raise InputError(f"there is no {group} called {option}. {suggest(option, groups[group])}")
        tables = _option(name, groups[group][option], keys.get(group))
    elif name in groups or name in keys:
        classes = [cls for cls in _nested(keys[name].annotation) if not inspect.isabstract(cls)] if name in keys else []
        tables = [_options(name, groups[name])] if name in groups else []
        tables += [_settings(cls, title=f"{name}: {cls.__name__}") for cls in classes]
        tables = tables or [_fields(name, {name: keys[name]}, {})]
    else:
        raise InputError(f"there is no group or key called {group}. {suggest(group, [*groups, *keys, 'all'])}")
    tables = [table for table in tables if table.rows or table.caption]
    data = {table.title: [dict(zip(table.header, row, strict=True)) for row in table.rows] for table in tables}
    title = "Config reference" if name == "all" else name or "Experiments and components"
    return Document(title, data, tables, notes=notes)


def every_class(groups: Mapping[str, Mapping[str, Path]]) -> list[type[Settings]]:
    """The top level, what config files name, and all that those hold or inherit from."""
    files = [file for options in groups.values() for file in options.values()]
    targets = sorted({target for file in files for target in _TARGET.findall(file.read_text("utf-8"))})
    found: dict[type[Settings], None] = {}

    def add(cls: type[Settings]) -> None:
        if cls not in found and cls not in (Settings, Component):
            found[cls] = None
            for other in (base for base in cls.__bases__ if issubclass(base, Settings)):
                add(other)
            for other in (other for field in cls.model_fields.values() for other in _nested(field.annotation)):
                add(other)

    roots: list[type[Settings]] = [Setup, Outline, *map(_class_of, targets), Grading, Auditing, Replaying]
    for cls in roots:
        add(cls)
    return list(filter(_is_listed, found))


def _is_listed(cls: type) -> bool:
    return bool(vars(cls).get("is_listed", True))


def _listed_bases(cls: type) -> list[type[Settings]]:
    """The nearest classes of the reference that a class inherits settings from."""
    bases = [base for base in cls.__bases__ if issubclass(base, Settings) and base.model_fields]
    return [listed for base in bases for listed in ([base] if _is_listed(base) else _listed_bases(base))]


def _options(group: str, files: Mapping[str, Path]) -> Table:
    def summary(file: Path) -> str:
        lines = file.read_text("utf-8").splitlines()
        if comment := " ".join(line[1:].strip() for line in takewhile(lambda line: line.startswith("# "), lines)):
            return _first_sentence(comment)
        values = _values_of(file)
        if "_target_" in values:
            return _first_sentence(_summary(_class_of(values["_target_"]))) or str(values["_target_"])
        plain = {key: value for key, value in values.items() if not isinstance(value, dict | list)}
        return ", ".join(f"{key}: {value_text(value)}" for key, value in plain.items())

    names = sorted(files)
    columns = [("name", names), ("what it is", [summary(files[name]) for name in names])]
    return Table.of(group, columns, {"name", "what it is"})


def _option(name: str, file: Path, key: FieldInfo | None) -> list[Table]:
    values = _values_of(file)
    classes = [_class_of(values["_target_"])] if "_target_" in values else list(_nested(key.annotation)) if key else []
    if not classes:
        return [Table(f"{name}, in {file}", [""], [[line] for line in file.read_text("utf-8").splitlines()])]
    return [_settings(classes[0], title=f"{name}: {_title(classes[0])}", given=values)]


def _entry(cls: type[Settings], options: Mapping[str, Mapping[str, Any]]) -> Table:
    """A class in the reference. Its defaults are those that hold once a config file has chosen it."""
    options = {name: values for name, values in options.items() if values.get("_target_") == _title(cls)}
    given = _values_of(ROOTS / f"{_ROOT_OF[cls]}.yaml") if cls in _ROOT_OF else {}
    for key in (key for values in options.values() for key in values):
        first, *others = (values.get(key) for values in options.values())
        given[key] = first if all(other == first for other in others) else "by the option"
    table = _settings(cls, _title(cls), given, own_only=True)
    return replace(table, caption=table.caption + (f" In conf: {', '.join(options)}." if options else ""))


def _values_of(file: Path) -> dict[str, Any]:
    """What a config file sets. For a key that its `defaults` fill from a group, the option's name."""
    written, values = read_mapping(str(file)), {}
    for entry in written.pop("defaults", None) or []:
        for key, option in entry.items() if isinstance(entry, dict) else [(str(entry), str(entry).partition("@")[0])]:
            if option and (isinstance(entry, dict) or "@" in key):
                values[key.rpartition("@")[2]] = option
            elif (sibling := file.with_name(f"{key}.yaml")).is_file() and sibling != file:
                values |= _values_of(sibling)
    return values | written


def _settings(cls: type[Settings], title: str, given: Mapping[str, Any] = {}, *, own_only: bool = False) -> Table:
    bases = _listed_bases(cls) if own_only else []
    inherited = {name for base in bases for name in base.model_fields} - cls.__annotations__.keys()
    fields = {name: field for name, field in _documented(cls).items() if name not in inherited}
    inherits = f" It also has the settings of {' and '.join(base.__name__ for base in bases)}." if bases else ""
    return _fields(title, fields, given, (_summary(cls) + inherits).strip())


def _fields(title: str, fields: Mapping[str, FieldInfo], given: Mapping[str, Any], caption: str = "") -> Table:
    def default(name: str, field: FieldInfo) -> str:
        if field.is_required() and name not in given:
            return "required"
        value = given[name] if name in given else field.get_default(call_default_factory=True)
        if isinstance(value, Settings | dict) and value:  # its own table says more
            return ""
        text = value_text(list(value) if isinstance(value, tuple) else value)
        return "required" if text == "???" else clipped(text, 30)

    def meaning(field: FieldInfo) -> str:
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        parts = [f"One of {', '.join(map(str, choices))}."] if len(choices) > 1 else []
        parts += [" ".join((field.description or "").replace("`", "").split())]
        return " ".join([*parts, *(f"See {cls.__name__}." for cls in _nested(field.annotation))]).strip()

    rows = [[name, default(name, field), meaning(field)] for name, field in fields.items()]
    columns = [(name, [row[n] for row in rows]) for n, name in enumerate(["setting", "default", "meaning"])]
    return Table.of(title, columns, {"setting", "default", "meaning"}, caption)


def _documented(cls: type[Settings]) -> dict[str, FieldInfo]:
    """A class's fields, each described by the string below it. Pydantic would parse those at every import."""
    fields = {name: copy.copy(field) for name, field in cls.model_fields.items()}
    for owner in (base for base in reversed(cls.__mro__) if issubclass(base, Settings)):
        texts = _field_strings(owner)
        for name in fields.keys() & texts:
            fields[name].description = texts[name]
    return fields


@cache
def _field_strings(cls: type) -> dict[str, str]:
    [definition], texts = ast.parse(textwrap.dedent(inspect.getsource(cls))).body, {}
    for pair in pairwise(getattr(definition, "body", [])):
        match pair:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                texts[name] = text
    return texts


def _nested(annotation: Any) -> Iterator[type[Settings]]:
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        yield annotation
    for argument in get_args(annotation):
        yield from _nested(argument)


def _class_of(target: str) -> type[Settings]:
    try:
        return find_target(target, Component)
    except ValueError as error:
        raise InputError(f"{error}.") from error


def _title(cls: type[Settings]) -> str:
    if cls in (Setup, Outline):
        return "Top-level keys of " + ("a candidate" if cls is Setup else "the whole sweep")
    return cls.__name__ if cls.__module__.startswith("sweeps.") else target_of(cls)


def _summary(cls: type) -> str:
    """A class's first paragraph, after its module's if it is the one component there."""
    module = inspect.getmodule(cls)
    defined = [kind for _, kind in inspect.getmembers(module, inspect.isclass) if kind.__module__ == cls.__module__]
    is_alone = [member for member in defined if issubclass(member, Component)] == [cls]
    texts = (text.partition("\n\n")[0] for text in (module.__doc__ if is_alone else "", cls.__doc__) if text)
    return " ".join(" ".join(texts).replace("`", "").split())


def _first_sentence(text: str) -> str:
    return re.split(r"(?<=[.?])(?<!et al\.) ", text)[0]
