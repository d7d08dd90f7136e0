"""What there is to choose from, and every setting, read from the config files and the code."""

import ast
import copy
import inspect
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import chain, pairwise, takewhile
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from sweeps.config.compose import ROOTS, Composer
from sweeps.config.grading import Auditing, Grading, Judging, Replaying
from sweeps.config.schema import Outline, Setup
from sweeps.config.user_files import read_mapping
from sweeps.core import InputError, Settings, suggest
from sweeps.primitives.names import value_text
from sweeps.primitives.secrets import redacted
from sweeps.primitives.settings import Component, find_target, target_of
from sweeps.primitives.text import clipped
from sweeps.report.document import Document, Table

Groups = Mapping[str, Mapping[str, Path]]
"""Each config group's options, with their files."""

_TARGET = re.compile(r"_target_: *([\w.]+)")
_ROOT_OF = {Setup: "sweep", Judging: "grading", Replaying: "replay"}


def catalog(name: str | None, user_conf: Path = Path("conf")) -> Document:
    """The document of `sweeps list`. `name` is a group, `GROUP=OPTION`, a top-level key, or `all`."""
    groups = Composer(user_conf).groups
    if name is None:
        title = "Experiments and components"
        experiments_first = sorted(groups, key=lambda group: group != "experiment")
        tables = [_options_table(group, groups[group]) for group in experiments_first]
        notes = ["sweeps list trainer=lora shows a component's settings, and sweeps list repeats a key's."]
    elif name == "all":
        title = "Config reference"
        tables = _reference(groups)
        notes = ["This is the output of: sweeps list all --format md"]
    else:
        title = name
        tables = _tables_about(name, groups)
        notes = []
    tables = [table for table in tables if table.rows or table.caption]
    data = {table.title: _as_records(table) for table in tables}
    return Document(title, data, tables, notes=notes)


def every_class(groups: Groups) -> list[type[Settings]]:
    """The top level, what config files name, and all that those hold or inherit from."""
    targets: set[str] = set()
    for options in groups.values():
        for file in options.values():
            targets.update(_TARGET.findall(file.read_text("utf-8")))
    classes: list[type[Settings]] = []

    def add(cls: type[Settings]) -> None:
        if cls in classes or cls in (Settings, Component):
            return
        classes.append(cls)
        for base in cls.__bases__:
            if issubclass(base, Settings):
                add(base)
        for field in cls.model_fields.values():
            for held in _nested(field.annotation):
                add(held)

    roots: list[type[Settings]] = [Setup, Outline, *map(_class_of, sorted(targets)), Grading, Auditing, Replaying]
    for cls in roots:
        add(cls)
    return list(filter(_is_listed, classes))


def _reference(groups: Groups) -> list[Table]:
    options = {}
    for group, files in groups.items():
        for option, file in files.items():
            options[f"{group}/{option}"] = _values_of(file)
    return [_reference_table(cls, options) for cls in every_class(groups)]


def _tables_about(name: str, groups: Groups) -> list[Table]:
    keys = _documented(Setup) | _documented(Outline)
    group, _, option = name.partition("=")
    if option and group.rpartition(".")[2] == "_target_":
        return [_class_table(_class_of(option), title=option)]
    if option and group in groups:
        if option not in groups[group]:
            raise InputError(f"there is no {group} called {option}. {suggest(option, groups[group])}")
        return [_option_table(name, groups[group][option], keys.get(group))]
    if name not in groups and name not in keys:
        raise InputError(f"there is no group or key called {group}. {suggest(group, [*groups, *keys, 'all'])}")

    tables = []
    if name in groups:
        tables.append(_options_table(name, groups[name]))
    if name in keys:
        classes = [cls for cls in _nested(keys[name].annotation) if not inspect.isabstract(cls)]
        tables += [_class_table(cls, title=f"{name}: {cls.__name__}") for cls in classes]
    return tables or [_fields_table(name, {name: keys[name]}, {})]


def _as_records(table: Table) -> list[dict[str, str]]:
    return [dict(zip(table.header, row, strict=True)) for row in table.rows]


def _is_listed(cls: type) -> bool:
    return bool(vars(cls).get("is_listed", True))


def _listed_bases(cls: type) -> list[type[Settings]]:
    """The nearest classes of the reference that a class inherits settings from."""
    listed = []
    for base in cls.__bases__:
        if issubclass(base, Settings) and base.model_fields:
            listed += [base] if _is_listed(base) else _listed_bases(base)
    return listed


def _options_table(group: str, files: Mapping[str, Path]) -> Table:
    names = sorted(files)
    columns = [("name", names), ("what it is", [_option_summary(files[name]) for name in names])]
    return Table.of(group, columns, {"name", "what it is"})


def _option_summary(file: Path) -> str:
    """From the comment that opens the file, or else from its class or its values."""
    opening = takewhile(lambda line: line.startswith("# "), file.read_text("utf-8").splitlines())
    comment = " ".join(line[1:].strip() for line in opening)
    if comment:
        return _first_sentence(comment)
    values = _values_of(file)
    if "_target_" in values:
        return _first_sentence(_summary(_class_of(values["_target_"]))) or str(values["_target_"])
    plain = {key: value for key, value in values.items() if not isinstance(value, dict | list)}
    return ", ".join(f"{key}: {value_text(value)}" for key, value in plain.items())


def _option_table(name: str, file: Path, key: FieldInfo | None) -> Table:
    """The settings of the option's class, or else its file as it stands."""
    values = _values_of(file)
    cls = next(_nested(key.annotation), None) if key else None
    if "_target_" in values:
        cls = _class_of(values["_target_"])
    if cls is None:
        return Table(f"{name}, in {file}", [""], [[line] for line in file.read_text("utf-8").splitlines()])
    return _class_table(cls, title=f"{name}: {_title(cls)}", given=values)


def _reference_table(cls: type[Settings], options: Mapping[str, Mapping[str, Any]]) -> Table:
    """A class in the reference. Its defaults are those that hold once a config file has chosen it."""
    options = {name: values for name, values in options.items() if values.get("_target_") == _title(cls)}
    given = _values_of(ROOTS / f"{_ROOT_OF[cls]}.yaml") if cls in _ROOT_OF else {}
    for key in chain.from_iterable(options.values()):
        first, *others = (values.get(key) for values in options.values())
        given[key] = first if all(other == first for other in others) else "by the option"
    table = _class_table(cls, _title(cls), given, own_only=True)
    if not options:
        return table
    return replace(table, caption=f"{table.caption} In conf: {', '.join(options)}.")


def _values_of(file: Path) -> dict[str, Any]:
    """What a config file sets. For a key that its `defaults` fill from a group, the option's name."""
    written = read_mapping(str(file))
    values: dict[str, Any] = {}
    for entry in written.pop("defaults", None) or []:
        if isinstance(entry, dict):
            values |= {key.rpartition("@")[2]: option for key, option in entry.items() if option}
        elif "@" in str(entry):
            values[entry.rpartition("@")[2]] = entry.partition("@")[0]
        else:
            sibling = file.with_name(f"{entry}.yaml")
            if sibling.is_file() and sibling != file:
                values |= _values_of(sibling)
    return values | written


def _class_table(cls: type[Settings], title: str, given: Mapping[str, Any] = {}, *, own_only: bool = False) -> Table:
    bases = _listed_bases(cls) if own_only else []
    inherited = set[str]().union(*(base.model_fields for base in bases)) - cls.__annotations__.keys()
    fields = {name: field for name, field in _documented(cls).items() if name not in inherited}
    caption = _summary(cls)
    if bases:
        caption += f" It also has the settings of {' and '.join(base.__name__ for base in bases)}."
    return _fields_table(title, fields, given, caption.strip())


def _fields_table(title: str, fields: Mapping[str, FieldInfo], given: Mapping[str, Any], caption: str = "") -> Table:
    columns = [
        ("setting", list(fields)),
        ("default", [_default(name, field, given) for name, field in fields.items()]),
        ("meaning", [_meaning(field) for field in fields.values()]),
    ]
    return Table.of(title, columns, {"setting", "default", "meaning"}, caption)


def _default(name: str, field: FieldInfo, given: Mapping[str, Any]) -> str:
    if field.is_required() and name not in given:
        return "required"
    value = given[name] if name in given else field.get_default(call_default_factory=True)
    if isinstance(value, Settings | dict) and value:  # its own table says more
        return ""
    text = value_text(list(value) if isinstance(value, tuple) else value)
    return "required" if text == "???" else clipped(redacted(text), 30)


def _meaning(field: FieldInfo) -> str:
    sentences = []
    choices = get_args(field.annotation)
    if get_origin(field.annotation) is Literal and len(choices) > 1:
        sentences.append(f"One of {', '.join(map(str, choices))}.")
    sentences.append(_as_one_line(field.description or ""))
    sentences += [f"See {cls.__name__}." for cls in _nested(field.annotation)]
    return " ".join(sentences).strip()


def _documented(cls: type[Settings]) -> dict[str, FieldInfo]:
    """A class's fields, each described by the string below it. Pydantic would parse those at every import."""
    fields = {name: copy.copy(field) for name, field in cls.model_fields.items()}
    owners = [base for base in reversed(cls.__mro__) if issubclass(base, Settings)]
    for owner in owners:
        texts = _field_strings(owner)
        for name in fields.keys() & texts:
            fields[name].description = texts[name]
    return fields


@cache
def _field_strings(cls: type) -> dict[str, str]:
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    texts = {}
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
    docstrings = [module.__doc__, cls.__doc__] if is_alone else [cls.__doc__]
    return _as_one_line(" ".join(text.partition("\n\n")[0] for text in docstrings if text))


def _as_one_line(docstring: str) -> str:
    return " ".join(docstring.replace("`", "").split())


def _first_sentence(text: str) -> str:
    return re.split(r"(?<=[.?])(?<!et al\.) ", text)[0]
