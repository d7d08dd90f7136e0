"""The files that a task's results depend on, besides its source: those that it reads, and those that it names.

Reads are seen through Python's audit hook. A sandbox reads its files in another process, so those are looked up.
"""

import json
import os
import re
import shlex
import site
import sys
import sysconfig
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml
from inspect_ai._util.appdirs import inspect_cache_dir, inspect_data_dir
from inspect_ai.dataset import Sample
from inspect_ai.util import SandboxEnvironmentSpec
from pydantic import BaseModel

from sweeps.core import InputError
from sweeps.primitives.hashing import digest_file

_FOUND_BY_DOCKER = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile")
_COPY = re.compile(r"^\s*(?:COPY|ADD)\s+((?:--\S+\s+)*)(.+)$", re.IGNORECASE | re.MULTILINE)
_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share")
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "INSPECT_EVALS_CACHE_DIR")

Digests = set[tuple[str, str]]
"""Each file's name and the digest of its content. The name holds no folder that moves with the task."""


class TaskFiles:
    """Watches this process from its creation until `stop_watching`. An audit hook cannot be removed, so make one."""

    def __init__(self) -> None:
        self.written: set[Path] = set()
        self._reads: Counter[Path] = Counter()
        self._modules_before = set(sys.modules)
        self._stamps: dict[Path, tuple[int, int] | None] = {}
        self._digests: dict[Path, str] = {}
        self._of_sandbox: dict[str, Digests] = {}
        self._foreign = _foreign_folders()
        self._is_watching = True
        sys.addaudithook(self._on_event)

    def stop_watching(self, folder: Path, sources: Collection[Path], dataset: str | None) -> Digests:
        """The user's files that were read or imported. The `sources` and the rows of `dataset` are keyed already."""
        self._is_watching = False
        modules = [sys.modules[name] for name in sys.modules.keys() - self._modules_before]
        module_files = [getattr(module, "__dict__", {}).get("__file__") for module in modules]
        imported = {Path(file).absolute() for file in module_files if isinstance(file, str)}
        keyed = {file.resolve() for file in sources}
        if dataset and self._reads[Path(dataset.removeprefix("file://"))] == 1:  # a second read may be for examples
            keyed.add(Path(dataset.removeprefix("file://")).resolve())
        self.written = {file for file in self.written if self._is_users(file, folder)}
        read = (self._reads.keys() | imported) - self.written
        files = [file for file in read if self._is_users(file, folder) and file.resolve() not in keyed]
        return {(file.name, self._digest(file)) for file in files}

    def named_by(self, sample: Sample, sandbox: SandboxEnvironmentSpec | None, folder: Path) -> Digests:
        """The files that go into a sample's sandbox, or that it is built from. `folder` is the task's."""
        digests: Digests = set()
        for name, source in [*(sample.files or {}).items(), ("setup", sample.setup or "")]:
            for path in _existing(source, folder):
                digests |= self._below(name, path, _files_below(path))
        for spec in filter(None, [sandbox, sample.sandbox]):
            if repr(spec) not in self._of_sandbox:
                self._of_sandbox[repr(spec)] = self._below("sandbox", folder, _sandbox_files(spec, folder))
            digests |= self._of_sandbox[repr(spec)]
        return digests

    def require_unchanged(self) -> None:
        for file in self._digests:
            if _stamp(file) != self._stamps[file]:
                raise InputError(f"{file} has changed since the task was loaded. Run the same command again.")

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_watching or event not in ("open", "os.rename"):
            return
        if event == "open":
            path, _, flags = arguments
        else:
            path = arguments[1]
            flags = os.O_WRONLY
        with suppress(OSError, TypeError, ValueError):  # an error here would be raised by the task's own call
            file = Path(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100
            if flags & (os.O_WRONLY | os.O_RDWR):
                self.written.add(file)
            else:
                self._reads[file] += 1
                self._stamps.setdefault(file, _stamp(file))

    def _below(self, name: str, root: Path, files: Iterator[Path]) -> Digests:
        users_files = (file for file in files if not file.resolve().is_relative_to(sysconfig.get_path("purelib")))
        return {(f"{name}/{os.path.relpath(file, root)}", self._digest(file)) for file in users_files}

    def _digest(self, file: Path) -> str:
        if file not in self._digests:
            self._stamps.setdefault(file, _stamp(file))
            self._digests[file] = digest_file(file)
        return self._digests[file]

    def _is_users(self, file: Path, folder: Path) -> bool:
        """False for what belongs to a library, a cache or the system, and for hidden files such as `.env`."""
        root = next((root for root in (folder, Path.cwd()) if file.is_relative_to(root)), Path(file.anchor))
        parts = file.relative_to(root).parts
        if any(part.startswith(".") or part.endswith((".pyc", ".egg-info", ".dist-info")) for part in parts):
            return False
        return not f"{file.resolve()}/".startswith(self._foreign) and _is_file(file)


def _foreign_folders() -> tuple[str, ...]:
    ours = [Path(__file__).parents[4] / package for package in ("sweeps", "trainers", "evaluators")]
    libraries = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    caches = [inspect_data_dir(None), inspect_cache_dir(None).parent, *map(os.environ.get, _CACHE_VARIABLES)]
    folders = filter(None, [*ours, *libraries, *caches, *_SYSTEM])
    return tuple(f"{Path(folder).resolve()}/" for folder in folders)


def _stamp(file: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = file.stat()
        return status.st_size, status.st_mtime_ns
    return None


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - pathlib raises for a name that is too long


def _existing(text: str, folder: Path) -> list[Path]:
    """What a text names, from the task's folder or the working one. Nothing if it is a file's content itself."""
    name = text.removeprefix("file://")
    paths = dict.fromkeys([folder / name, Path.cwd() / name])
    return [path for path in paths if name and os.path.exists(path)]  # noqa: PTH110 - as in _is_file


def _files_below(path: Path) -> Iterator[Path]:
    """A file itself, or a folder's files, without results folders, hidden folders and bytecode."""
    if _is_file(path):
        yield path
    for root, folders, names in os.walk(path):
        if "format.json" in names and "runs" in folders:
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        yield from filter(_is_file, (Path(root, name) for name in names))


def _sandbox_files(sandbox: SandboxEnvironmentSpec, folder: Path) -> Iterator[Path]:
    if isinstance(sandbox.config, BaseModel):
        yield from _named_in_compose(sandbox.config.model_dump(mode="json", exclude_none=True), folder)
        return
    if isinstance(sandbox.config, str):
        configs = _existing(sandbox.config, folder)[:1]
    elif sandbox.type != "local":
        configs = [folder / name for name in _FOUND_BY_DOCKER if _is_file(folder / name)][:1]
    else:
        configs = []
    for config in filter(_is_file, configs):
        if config.suffix in (".yaml", ".yml"):
            yield config
            with suppress(yaml.YAMLError):  # the sandbox says what is wrong
                yield from _named_in_compose(yaml.safe_load(config.read_bytes()), config.parent)
        else:
            yield from _built_from(config, config.parent)


def _named_in_compose(node: Any, folder: Path, key: str = "") -> Iterator[Path]:
    """The files of a compose file's builds, and those that it mounts, includes or takes variables from."""
    if key == "build":
        build = node if isinstance(node, dict) else {"context": node}
        context = folder / str(build.get("context", "."))
        yield from _built_from(context / str(build.get("dockerfile", "Dockerfile")), context)
    elif isinstance(node, dict):
        for name, member in node.items():
            yield from _named_in_compose(member, folder, key if name == "path" else str(name))
    elif isinstance(node, list):
        for member in node:
            yield from _named_in_compose(member, folder, key)
    elif isinstance(node, str):
        is_mounted = key in ("volumes", "source") and node.startswith(".")
        if is_mounted or key in ("env_file", "file", "include"):
            yield from _files_below(folder / node.partition(":")[0])


def _built_from(dockerfile: Path, context: Path) -> Iterator[Path]:
    """A Dockerfile, and what it copies from its context."""
    if not _is_file(dockerfile):
        return
    yield dockerfile
    ignore_file = context / ".dockerignore"
    ignored = ignore_file.read_text("utf-8", "replace").split() if _is_file(ignore_file) else []
    if any(pattern.startswith("!") for pattern in ignored):  # with exceptions, it is safer to count too much
        ignored = []
    for source in _copied_by(dockerfile.read_text("utf-8", "replace")):
        matches = [context] if source == "." else context.glob(source)
        for match in matches:
            for file in _files_below(match):
                name = os.path.relpath(file, context)
                if not any(fnmatchcase(f"{name}/", f"{pattern.strip('/')}/*") for pattern in ignored):
                    yield file


def _copied_by(dockerfile: str) -> Iterator[str]:
    """The sources of COPY and ADD, as patterns. A build's variable may stand for anything."""
    for flags, arguments in _COPY.findall(dockerfile.replace("\\\n", " ")):
        if "--from" not in flags:
            with suppress(ValueError):  # Docker says what is wrong
                words = json.loads(arguments) if arguments.startswith("[") else shlex.split(arguments)
                for source in words[:-1]:
                    yield os.path.normpath(re.sub(r"(\$\{.*?\}|\$\w+|\*)+", "*", source).lstrip("/"))
