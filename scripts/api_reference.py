"""Prints the API reference, which `make docs` saves as docs/reference/api.md.

It reads the source and imports none of it, because the docstring below a field exists only there.
"""

import ast
import inspect
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).parents[1]

INTRODUCTION = """\
# Python API

This page shows every public name of `sweeps`, `sweeps.core` and `sweeps.core.weights`. `make docs` writes it from the
code. The names that a plug-in needs come first, and [the guide to your own components](../guides/extending.md) shows
them in use. A class is shown without the members that it inherits from another class on this page.
"""

SECTIONS = {
    "Running and reading sweeps": ("sweeps", "run plan preview load analyze advise grade export"),
    "The contracts of components": (
        "sweeps.core",
        "Suite Judge Trainer Measure Source Engine InteractiveSuite StackTrainer Recipe ComputedSource",
    ),
    "What components take and give": (
        "sweeps.core",
        "Item Message Reply Verdict Metric Score TrainingRun Log MeasureRun Checkpoint Model Adapter Examples Example",
    ),
    "What engines, judges and recipes take and give": (
        "sweeps.core",
        "RunningEngine ScoringEngine ReloadingEngine Request Decoding LogProbability Workload Estimate Hardware "
        "Choices Rubric "
        "RubricLine Policy PendingReply Probed DataSet Pause",
    ),
    "Settings and errors": ("sweeps.core", "Settings UNKEYED UNTRACKED Since Resources InputError UnitError"),
    "Reading files and making tokens": (
        "sweeps.core",
        "TableFile Row ChatTable read_prompts TokenizedRows TokenizedRow TokenSequence ChatFormat load_tokenizer",
    ),
    "Loading, training and saving a model": (
        "sweeps.core.weights",
        "load_network read_network add_lora sequence_losses save_adapter save_network",
    ),
}
"""Each section's module and names. A public name that is in none of them goes in a last section for its module."""

MODULES = ("sweeps.core", "sweeps.core.weights", "sweeps")

RESULTS = ("Reported", "Loaded", "Analyzed", "Planned", "Previewed")
"""The classes that the functions of `sweeps` return."""

OPTIONAL_PARTS = {
    "What a trainer may declare": ("sweeps.core.contracts.trainer", "TrainerTraits"),
    "What an engine may define": ("sweeps.core.contracts.engine", "HasPrices ChecksModels"),
}
"""The classes that describe a contract's optional members. A plug-in uses them without importing them."""

NOT_IMPORTED = "The members of these classes are public, but the classes are not there to be imported"

Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Definition:
    """A class, a function or an assignment, in the module where it is written."""

    module: str
    statement: ast.stmt
    docstring: str


@cache
def syntax_of(module: str) -> ast.Module | None:
    """None for a module that is not ours."""
    stem = ROOT.joinpath(*module.split("."))
    for path in (stem / "__init__.py", stem.with_suffix(".py")):
        if path.is_file():
            return ast.parse(path.read_text(encoding="utf-8"))
    return None


def name_of(statement: ast.stmt) -> str | None:
    match statement:
        case ast.ClassDef(name=name) | ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return None


def definitions_in(module: str, body: list[ast.stmt]) -> dict[str, Definition]:
    definitions = {}
    for statement, following in pairwise([*body, ast.Pass()]):
        name = name_of(statement)
        if name is not None:
            definitions[name] = Definition(module, statement, docstring_of(statement, following))
    return definitions


def docstring_of(statement: ast.stmt, following: ast.stmt) -> str:
    """That of an assignment is the string that follows it."""
    if isinstance(statement, ast.ClassDef | Function):
        return ast.get_docstring(statement) or ""
    match following:
        case ast.Expr(value=ast.Constant(value=str(text))):
            return inspect.cleandoc(text)
    return ""


def find(module: str, name: str) -> Definition | None:
    """What a name stands for in a module, through any imports. None if that is not ours."""
    syntax = syntax_of(module)
    if syntax is None:
        return None
    definitions = definitions_in(module, syntax.body)
    if name in definitions:
        return definitions[name]
    for node in ast.walk(syntax):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if name == (alias.asname or alias.name):
                    return find(node.module or "", alias.name)
    return None


def require(module: str, name: str) -> Definition:
    definition = find(module, name)
    if definition is None:
        raise LookupError(f"{module} has no {name}")
    return definition


@cache
def public_names(module: str) -> list[str]:
    statement = require(module, "__all__").statement
    assert isinstance(statement, ast.Assign)
    return list(ast.literal_eval(statement.value))


def has_own_entry(name: str) -> bool:
    return name in RESULTS or any(name in public_names(module) for module in MODULES)


def bases_and_members(module: str, statement: ast.ClassDef) -> tuple[list[str], dict[str, Definition]]:
    """A base class of ours that has no entry on the page gives its members, and its own bases in its place."""
    bases = []
    members = definitions_in(module, statement.body)
    for base in statement.bases:
        written = ast.unparse(base)
        name = written.partition("[")[0]
        parent = find(module, name)
        if parent is None or has_own_entry(name) or not isinstance(parent.statement, ast.ClassDef):
            bases.append(written)
            continue
        inherited_bases, inherited_members = bases_and_members(parent.module, parent.statement)
        bases += inherited_bases
        for member_name, member in inherited_members.items():
            members.setdefault(member_name, member)
    return bases, members


def is_shown(member_name: str) -> bool:
    return member_name == "__init__" or not (member_name.startswith("_") or member_name == "model_config")


def docstring_lines(docstring: str) -> list[str]:
    if "\n" in docstring:
        docstring += "\n"
    return f'"""{docstring}"""'.splitlines() if docstring else []


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}".rstrip() for line in lines]


def signature_of(function: Function) -> str:
    returns = f" -> {ast.unparse(function.returns)}" if function.returns else ""
    return f"def {function.name}({ast.unparse(function.args)}){returns}:"


def decorator_lines(statement: ast.ClassDef | Function) -> list[str]:
    """Only the decorators that tell how to use a thing."""
    names = [ast.unparse(decorator).partition("(")[0].removeprefix("cached_") for decorator in statement.decorator_list]
    telling = ("abstractmethod", "classmethod", "contextmanager", "dataclass", "property", "staticmethod")
    return [f"@{name}" for name in names if name in telling]


def class_lines(definition: Definition, statement: ast.ClassDef) -> list[str]:
    bases, members = bases_and_members(definition.module, statement)
    if statement.name in RESULTS:
        members.pop("__init__", None)
    shown = [member for name, member in members.items() if is_shown(name)]
    body = docstring_lines(definition.docstring)
    for member in sorted(shown, key=place_in_class):
        body += ["", *stub_lines(member)]
    heading = f"class {statement.name}({', '.join(bases)}):".replace("()", "")
    return [*decorator_lines(statement), heading, *indented(body or ["..."])]


def place_in_class(member: Definition) -> int:
    """Fields come first, then the methods that a subclass must define, then the others."""
    if not isinstance(member.statement, Function):
        return 0
    return 1 if "@abstractmethod" in decorator_lines(member.statement) else 2


def stub_lines(definition: Definition) -> list[str]:
    """A definition as it is written, without the bodies of its functions."""
    statement = definition.statement
    if isinstance(statement, ast.ClassDef):
        return class_lines(definition, statement)
    if isinstance(statement, Function):
        body = docstring_lines(definition.docstring) or ["..."]
        return [*decorator_lines(statement), signature_of(statement), *indented(body)]
    return [ast.unparse(statement), *docstring_lines(definition.docstring)]


def name_lines(definition: Definition) -> list[str]:
    """As `stub_lines`, but a class is shown without its members."""
    if not isinstance(definition.statement, ast.ClassDef):
        return stub_lines(definition)
    return [f"class {definition.statement.name}:", *indented(docstring_lines(definition.docstring) or ["..."])]


def section(
    title: str, opening: str, module: str, names: list[str], lines_of: Callable[[Definition], list[str]] = stub_lines
) -> str:
    links = ", ".join(f"[`{name}`](#{name.lower()})" for name in names)
    parts = [f"## {title}", f"{opening}: {links}."]
    for name in names:
        code = "\n".join(lines_of(require(module, name)))
        parts += [f"### {name}", f"```py\n{code}\n```"]
    return "\n\n".join(parts) + "\n"


def api_reference() -> str:
    parts = [INTRODUCTION]
    placed: set[str] = set()
    for title, (module, names) in SECTIONS.items():
        parts.append(section(title, f"Import these from `{module}`", module, names.split()))
        placed.update(names.split())
        if module == "sweeps":
            parts.append(section("What those functions return", NOT_IMPORTED, "sweeps.api", list(RESULTS)))
    for title, (module, names) in OPTIONAL_PARTS.items():
        parts.append(section(title, NOT_IMPORTED, module, names.split()))
    for module in MODULES:
        others = [name for name in public_names(module) if name not in placed]
        if others:
            opening = "Few plug-ins need these. The names are public, and the members of the classes may change"
            parts.append(section(f"The rest of {module}", opening, module, others, name_lines))
    return formatted("\n".join(parts))


def formatted(page: str) -> str:
    """The page with its code laid out as `make lint` wants it."""
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", "api.md"]
    return subprocess.run(command, input=page, stdout=subprocess.PIPE, encoding="utf-8", cwd=ROOT, check=True).stdout


if __name__ == "__main__":
    print(api_reference(), end="")
