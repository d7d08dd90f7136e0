"""Sees which modules the user's code loads, and which files it reads, lists and writes, by Python's audit hooks.

The hook only takes notes, and reads no data file. It needs the standard library alone, as `import sweeps` installs it.
"""

import gc
import glob
import os
import site
import sys
import sysconfig
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import source_from_cache
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

Stamp = tuple[int, ...]
"""A file's size, times and inode. Empty if there was no file."""
CHANGED: Stamp = (-1,)
"""The stamp of a file that was read in two states."""
SCRIPT = ""
"""What stands for the file of a script or a notebook."""

BUILT_IN = tuple(f"{Path(__file__).resolve().parents[2] / name}/" for name in ("sweeps", "trainers", "evaluators"))
INSTALLED = tuple(
    f"{Path(folder).resolve()}/"
    for folder in (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
)
LIBRARIES = {"torch", "transformers", "tokenizers", "peft", "vllm", "ray", "datasets", "trl"}
"""Libraries that people install from a checkout. They count by their versions, as installed ones do."""

_SYSTEM = ("/proc/", "/sys/", "/dev/null", "/dev/urandom", "/dev/tty", "/dev/fd/", "/etc/", "/usr/lib", "/usr/include/")
_CALLED_BY_PLUG_INS = ("sweeps.core", "sweeps.data", "sweeps.models", "sweeps.primitives", "sweeps.user_code.watching")
_LOOK_FOR_CODE = ("importlib._bootstrap", "importlib.metadata", "importlib_metadata", "pkg_resources", "linecache")
"""Modules that open files only to find or to show code."""
_MOST_HELD = 20_000
"""A module that holds more objects than this is taken to remember, since they are not all looked at."""
_SAVED_NATIVELY = (".pt", ".pth", ".ckpt", ".bin")
"""The ends of the names of files that `torch.save` writes without Python, and that `torch.load` reads with it."""
_CLOCK_TICK_NS = 20_000_000


@dataclass
class Accesses:
    reads: dict[str, Stamp] = field(default_factory=dict)
    """By absolute path."""
    listings: dict[str, list[str]] = field(default_factory=dict)
    """What each pattern matched."""
    writes: set[str] = field(default_factory=set)
    updates: set[str] = field(default_factory=set)
    """The reads whose files were opened so that they could also be written, as a database is."""
    modules: set[str] = field(default_factory=set)
    """The files of the user's modules that were loaded."""

    def update(self, later: "Accesses") -> None:
        self.reads.update(later.reads)
        self.listings.update(later.listings)
        self.writes.update(later.writes)
        self.updates.update(later.updates)
        self.modules.update(later.modules)

    @property
    def written(self) -> set[str]:
        return self.writes | {path for path in self.updates if stamp_of(path) != self.reads.get(path)}

    def forget_within(self, folders: Sequence[str]) -> None:
        """In place, since other threads may be adding to it."""
        prefixes = tuple(f"{folder}/" for folder in folders)
        for path in [*self.reads.copy(), *self.listings.copy(), *self.writes.copy()]:
            if path.startswith(prefixes):
                self.reads.pop(path, None)
                self.listings.pop(path, None)
                self.writes.discard(path)

    def forget_what_changed(self) -> None:
        self.reads = {path: stamp for path, stamp in self.reads.items() if stamp_of(path) == stamp}
        self.listings = {pattern: found for pattern, found in self.listings.items() if matches_of(pattern) == found}


@dataclass
class LoadedModule:
    source: bytes | None
    """As it was loaded. None if that was before the hook was there."""
    at_import: Accesses = field(default_factory=Accesses)
    """What its top-level statements read, and the modules that any of its code loaded."""
    later: Accesses = field(default_factory=Accesses)
    """What its functions have read since."""
    namespace: dict[str, Any] = field(default_factory=dict)
    held_before: list[int] | None = None
    """The objects that it held before the first of those reads."""

    @property
    def remembers(self) -> bool:
        """Whether it has come to hold something new, such as a cache, which may keep what it has read."""
        if self.held_before is None:
            return False
        return len(self.held_before) >= _MOST_HELD or self.held_before != _held_by(self.namespace)


Watch = defaultdict[frozenset[type], Accesses]
"""What was accessed within `watch`, by the classes whose methods were running."""

modules: dict[str, LoadedModule] = {}
"""The user's modules, by their files."""
by_class: defaultdict[type, Accesses] = defaultdict(Accesses)
"""What was accessed for each of the user's classes in this process."""
_own_packages: set[str] = set()
_watches: dict[int, Watch] = {}
_thread = threading.local()
"""Whether this thread is within the hook, and when its watch began."""


def install() -> None:
    sys.addaudithook(_on_event)


@contextmanager
def watch() -> Iterator[Watch]:
    """Collect what this thread accesses, and what the threads that the user's code starts do."""
    thread = threading.get_ident()
    outer = _watches.get(thread)
    _watches[thread] = accesses = Watch(Accesses)
    _thread.watched_since_ns = time.time_ns()
    try:
        yield accesses
    finally:
        del _watches[thread]
        if outer is not None:
            _watches[thread] = outer


@contextmanager
def unwatched() -> Iterator[None]:
    was_busy = getattr(_thread, "is_busy", False)
    _thread.is_busy = True
    try:
        yield
    finally:
        _thread.is_busy = was_busy


def begin_sweep() -> None:
    """A script or a notebook cannot be loaded anew, so take it that it reads again what has changed."""
    for cls in list(by_class):
        if cls.__module__ in sys.modules:
            by_class[cls].forget_what_changed()
        else:
            del by_class[cls]
    modules.pop(SCRIPT, None)


def count_as_own(package_folder: str) -> None:
    """Treat an installed package as the user's code, since a plug-in lives there."""
    if package_folder not in _own_packages:
        _own_packages.add(package_folder)
        is_users_file.cache_clear()


@lru_cache(maxsize=1 << 16)
def is_users_file(path: str) -> bool:
    """Whether a file belongs to no library, no built-in package and no system folder."""
    real = os.path.realpath(path) + "/"
    return real.startswith(tuple(_own_packages)) or not real.startswith((*INSTALLED, *BUILT_IN, *_SYSTEM))


def stamp_of(path: str) -> Stamp:
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def matches_of(pattern: str) -> list[str]:
    return sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    handler = _HANDLERS.get(event)
    if handler and not getattr(_thread, "is_busy", False):
        # An error here would be raised by the user's own call.
        with unwatched(), suppress(OSError, TypeError, ValueError, RuntimeError):
            handler(*arguments)


def _on_open(path: Any, _mode: str | None, flags: int) -> None:
    if str(path).endswith(".pyc"):
        if _module_name(sys._getframe(2)).startswith("importlib._bootstrap") and not flags & os.O_CREAT:
            _drop_stale_bytecode(path)
    elif not _users_path(path) or os.path.isdir(path):  # noqa: PTH112
        return
    elif flags & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC):
        _on_write(path)
    else:
        _on_read(path, may_write=bool(flags & os.O_RDWR))


def _on_read(given: Any, *, may_write: bool = False) -> None:
    path = _users_path(given)
    if path is None:
        return
    stamp = stamp_of(path)
    if stamp and path.endswith(_SAVED_NATIVELY) and _is_from_this_watch(path):
        return
    for accesses, is_of_unit in _concerned():
        is_changed = is_of_unit and accesses.reads.get(path, stamp) != stamp
        accesses.reads[path] = CHANGED if is_changed else stamp
        if may_write:
            accesses.updates.add(path)


def _is_from_this_watch(path: str) -> bool:
    if threading.get_ident() not in _watches:
        return False
    return bool(Path(path).stat().st_ctime_ns >= _thread.watched_since_ns - _CLOCK_TICK_NS)


def _on_write(given: Any, *_: object) -> None:
    if path := _users_path(given):
        for accesses, _is_of_unit in _concerned():
            accesses.writes.add(path)


def _on_listing(folder: Any) -> None:
    caller = sys._getframe(2)
    is_within_glob = caller.f_globals.get("__name__") == "glob" or caller.f_code.co_name == "_scandir"
    if not is_within_glob:
        _on_glob("." if folder is None else folder, "*")


def _on_glob(folder: Any, pattern: Any) -> None:
    root = _users_path(folder)
    if root and (concerned := _concerned()):
        whole = os.path.normpath(os.path.join(glob.escape(root), os.fsdecode(pattern)))  # noqa: PTH118
        matches = matches_of(whole)
        for accesses, _ in concerned:
            accesses.listings[whole] = matches


def _on_child_process(_program: Any, arguments: Any, folder: Any, _environment: Any) -> None:
    """What a child reads is not seen, so the files among its arguments count as read."""
    is_single = isinstance(arguments, str | bytes | os.PathLike)
    given = [arguments] if is_single else arguments[1:]
    for argument in given:
        path = os.path.join(folder or "", os.fsdecode(argument))  # noqa: PTH118
        if os.path.isfile(path):  # noqa: PTH113
            _on_read(path)


def _on_exec(code: Any) -> None:
    """Keep the source of a module of the user's as it is loaded."""
    if not (isinstance(code, CodeType) and code.co_name == "<module>" and code.co_filename.endswith(".py")):
        return
    if not is_users_file(code.co_filename):
        return
    file = os.path.realpath(code.co_filename)
    modules[file] = LoadedModule(Path(file).read_bytes())
    for frame in _users_frames(_stack())[:1]:
        _module_at(frame).at_import.modules.add(file)


def _drop_stale_bytecode(bytecode: str) -> None:
    """Python checks bytecode by its source's size and second, both of which a quick edit can keep."""
    source = source_from_cache(bytecode)
    if is_users_file(source) and Path(bytecode).stat().st_mtime_ns <= Path(source).stat().st_ctime_ns:
        Path(bytecode).unlink()


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "sqlite3.connect": lambda database: _on_read(database, may_write=True),
    "subprocess.Popen": _on_child_process,
    "os.listdir": _on_listing,
    "os.scandir": _on_listing,
    "glob.glob/2": lambda pattern, _recursive, folder, _descriptor: _on_glob(folder or ".", pattern),
    "pathlib.Path.glob": _on_glob,
    "pathlib.Path.rglob": lambda folder, pattern: _on_glob(folder, f"**/{pattern}"),
    "os.remove": lambda path, descriptor: _on_write(path) if descriptor < 0 else None,
    "os.rename": lambda _source, target, *_: _on_write(target),
    "tempfile.mkdtemp": _on_write,
    "exec": _on_exec,
}


def _users_path(given: Any) -> str | None:
    if isinstance(given, int):
        return None
    path = os.path.abspath(os.fsdecode(given))  # noqa: PTH100
    return path if is_users_file(path) else None


def _concerned() -> list[tuple[Accesses, bool]]:
    """Where the present access is to be noted, each with whether that is a unit's own record."""
    stack = _stack()
    for frame in stack:
        if _is_users(frame):
            break
        if _is_top_level(frame) or _module_name(frame).startswith(_LOOK_FOR_CODE):
            return []
    frames = _users_frames(stack)
    for frame in frames:
        if _is_top_level(frame):
            return [(_module_at(frame).at_import, False)]

    classes = frozenset(filter(None, map(_class_of, frames)))
    lasting = [by_class[cls] for cls in classes]
    for frame in frames:
        module = _module_at(frame)
        if module.held_before is None:
            module.namespace = frame.f_globals
            module.held_before = _held_by(frame.f_globals)
        lasting.append(module.later)
    if (of_thread := _watches.get(threading.get_ident())) is not None:
        watches = [of_thread]
    else:  # a thread that neither we nor Ray have started works for some unit
        watches = list(_watches.values()) if stack[-1].f_code.co_name == "_bootstrap" else []
    return [(accesses, False) for accesses in lasting] + [(watch[classes], True) for watch in watches]


def _stack() -> list[FrameType]:
    """The running frames, the innermost first, as far as the one of ours or of Ray's that called the user's code."""
    stack = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        stack.append(frame)
        name = _module_name(frame)
        if name.startswith(("sweeps.", "ray.")) and not name.startswith(_CALLED_BY_PLUG_INS):
            break
        frame = frame.f_back
    return stack


def _users_frames(stack: list[FrameType]) -> list[FrameType]:
    return [frame for frame in stack if _is_users(frame)]


def _is_users(frame: FrameType) -> bool:
    name = _module_name(frame)
    if name == "__main__":
        return frame.f_code.co_name != "<module>"
    file = frame.f_code.co_filename
    return file.endswith(".py") and name.partition(".")[0] not in LIBRARIES and is_users_file(file)


def _module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_top_level(frame: FrameType) -> bool:
    is_module = frame.f_code.co_filename.endswith(".py") or _module_name(frame) == "__main__"
    return is_module and frame.f_code.co_name == "<module>"


def _module_at(frame: FrameType) -> LoadedModule:
    file = SCRIPT if _module_name(frame) == "__main__" else os.path.realpath(frame.f_code.co_filename)
    return modules.setdefault(file, LoadedModule(None))


def _class_of(frame: FrameType) -> type | None:
    return type(frame.f_locals.get("self")) if frame.f_code.co_varnames[:1] == ("self",) else None


def _held_by(namespace: dict[str, Any]) -> list[int]:
    """The identity of each object that a module holds, in containers, caches and the user's own classes and objects."""
    held: list[object] = [namespace]
    seen = {id(namespace)}
    for holder in held:
        if len(held) > 2 * _MOST_HELD:
            break
        if isinstance(holder, dict):
            members = _values_in(holder)
        elif isinstance(holder, FunctionType):
            members = [holder.__defaults__, holder.__closure__, vars(holder)] if _is_users_object(holder) else []
        elif isinstance(holder, type | ModuleType):
            members = _values_in(vars(holder)) if _is_users_object(holder) else []
        elif type(holder).__module__ in ("builtins", "collections", "functools") or _is_users_object(type(holder)):
            members = gc.get_referents(holder)
        else:
            members = []
        for member in members:
            if id(member) not in seen or isinstance(member, int | str | None):
                seen.add(id(member))
                held.append(member)
    return [id(member) for member in held if not isinstance(member, tuple)]


def _values_in(namespace: Mapping[Any, object]) -> list[object]:
    return [value for key, value in list(namespace.items()) if not (isinstance(key, str) and key.endswith("__"))]


def _is_users_object(thing: type | ModuleType | FunctionType) -> bool:
    name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" or bool(file and name.partition(".")[0] not in LIBRARIES and is_users_file(file))
