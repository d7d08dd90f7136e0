"""The user's code behind a class: its module, and their own modules that it imports. Nothing is run to find it."""

import ast
import importlib
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import cache_from_source, find_spec, resolve_name
from pathlib import Path

from sweeps.core import InputError, Settings, digest
from sweeps.primitives.hashing import digest_file
from sweeps.user_code import syntax

_BUILT_IN = [Path(__file__).resolve().parents[2] / name for name in ("sweeps", "trainers", "evaluators")]
_INSTALLED = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
_LIBRARIES = {"torch", "transformers", "tokenizers", "peft", "vllm", "ray", "datasets", "trl"}
"""Libraries that people install from a checkout. They count by their versions, as installed ones do."""


@dataclass(frozen=True)
class Code:
    digest: str
    files: dict[Path, str]
    """The digest of what counts in each file. Empty if the class has no file, as in a notebook."""
    modules: dict[str, str]
    """The same, by the module's name."""
    names: frozenset[str]
    """The variables and attributes that the code mentions."""


@dataclass(frozen=True)
class _Module:
    name: str
    file: Path

    def statements(self) -> list[ast.stmt]:
        try:
            return syntax.without_main_block(ast.parse(self.file.read_bytes(), str(self.file)))
        except SyntaxError as error:
            raise InputError(f"{self.file}, line {error.lineno}: {error.msg}.") from None

    @property
    def package(self) -> str:
        return self.name if self.file.name == "__init__.py" else self.name.rpartition(".")[0]


_CODE: dict[type, Code] = {}
_CHECKSUMS: dict[type, dict[_Module, str]] = {}
"""The files behind each class, as they were when this process first used it."""


def is_built_in(cls: type) -> bool:
    file = _file_of(cls.__module__)
    return bool(file and any(file.is_relative_to(package) for package in _BUILT_IN))


def code_of(cls: type) -> Code:
    """The code of a class, as it was when this process first asked, which is the code that it runs."""
    if cls not in _CODE:
        file = _file_of(cls.__module__)
        modules = _modules_behind(cls, _Module(cls.__module__, file)) if file else {}
        digests = {module: syntax.digest_of(statements) for module, statements in modules.items()}
        # The class's own module counts without its name, so that `keyed_as` lets it move.
        by_name = {"" if module.file == file else module.name: value for module, value in digests.items()}
        names = frozenset().union(*map(syntax.names_in, modules.values()))
        _CODE[cls] = Code(
            digest(by_name),
            {module.file: value for module, value in digests.items()},
            {module.name: value for module, value in digests.items()},
            names,
        )
        _CHECKSUMS[cls] = {module: digest_file(module.file) for module in modules if module.name != "__main__"}
    return _CODE[cls]


def forget_edited_modules() -> None:
    """Have plug-ins imported anew if their files changed, so that a notebook's second sweep runs the present code."""
    for cls, checksums in list(_CHECKSUMS.items()):
        if not all(module.file.is_file() and digest_file(module.file) == then for module, then in checksums.items()):
            del _CHECKSUMS[cls], _CODE[cls]
            for module in checksums:
                sys.modules.pop(module.name, None)
                with suppress(OSError):  # bytecode is checked by size and by the second, which a quick edit can keep
                    Path(cache_from_source(str(module.file))).unlink()
    importlib.invalidate_caches()


def _modules_behind(cls: type, home: _Module) -> dict[_Module, Sequence[ast.stmt]]:
    name, whole = cls.__qualname__.partition(".")[0], home.statements()
    members = vars(sys.modules[home.name]).items()
    settings = {key for key, value in members if isinstance(value, type) and issubclass(value, Settings)}
    needed = syntax.needed_by(name, whole, settings, is_script=home.name == "__main__")
    found: dict[_Module, Sequence[ast.stmt]] = {home: needed}
    waiting, top = [home], home.name.partition(".")[0]
    while waiting:
        importer = waiting.pop()
        for module in _imported_by(importer, found[importer], top):
            # A module that imports the class's own may use any of it.
            if module not in found or (module == home and importer != home and found[home] is not whole):
                found[module] = whole if module == home else module.statements()
                waiting.append(module)
    return found


def _imported_by(importer: _Module, statements: Sequence[ast.stmt], own_package: str) -> Iterator[_Module]:
    """The user's modules among the imports: those that are not installed, and those of the plug-in's own package."""
    for name in syntax.imports_in(statements):
        with suppress(ImportError, ValueError):
            for spec in _specs_along(resolve_name(name, importer.package)):
                top, file = spec.name.partition(".")[0], Path(spec.origin or "").resolve()
                is_installed = any(file.is_relative_to(Path(folder).resolve()) for folder in _INSTALLED)
                is_library = top in _LIBRARIES or any(file.is_relative_to(package) for package in _BUILT_IN)
                if spec.origin and (is_library or (is_installed and top != own_package)):
                    break
                if file.suffix == ".py":
                    yield _Module(spec.name, file)


def _specs_along(name: str) -> Iterator[ModuleSpec]:
    """The package `a`, then `a.b`, then `a.b.c`, as far as they are modules."""
    top, *parts = name.split(".")
    spec = find_spec(top)
    while spec:
        yield spec
        if not (parts and spec.submodule_search_locations):
            return
        spec = PathFinder.find_spec(f"{spec.name}.{parts.pop(0)}", list(spec.submodule_search_locations))


def _file_of(module: str) -> Path | None:
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    return file.resolve() if file.suffix == ".py" and file.is_file() else None
