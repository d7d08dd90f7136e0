"""What a plug-in has read for a unit, as the unit's manifest records it, and whether that has changed since.

| entry | its state |
| setting NAME | The digest of the file or folder that the setting names. |
| file PATH | The digest of a file that was opened. |
| listing PATTERN | The digest of the names that a listing gave. |
| code PATH | The digest of a module that was loaded by a computed name. |
| module NAME | Only for a module that the worker loaded in another state than the plan had. |

An attempt that copied or resumed from another may rest on two states of one entry. They are joined by `+`.
"""

import fnmatch
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path

from sweeps.core import InputError, Model
from sweeps.data.files.locations import home
from sweeps.models.model import is_digested_file
from sweeps.primitives.hashing import short_digest
from sweeps.user_code import watching
from sweeps.user_code.code import loaded_by, loaded_file, loaded_syntax, syntax_of
from sweeps.user_code.kept_edits import KEPT_EDITS, KeptEdits
from sweeps.user_code.plug_ins import ABSENT, NATIVELY_READ, PlugIn, holds_results, models_in, shown, state_of

WRITTEN = "written"
"""The state of what the plug-in wrote itself, which is no input."""
CHANGED = "changed"
"""The state of what changed while the unit was computed. It equals no later state."""
_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "NLTK_DATA"),
    *("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT", "CUDA_HOME", "MPLCONFIGDIR"),
)
_MOST_REMEMBERED = 200
"""The most earlier reads that count for a later unit. A cache is filled first, and more are files of single items."""
_named_by_settings: defaultdict[type, set[str]] = defaultdict(set)
_OF_PROGRAMS_IN_A_HOME = (
    *(".config", ".local", ".netrc", ".ssh", ".aws", ".gitconfig", ".git-credentials", ".huggingface", ".conda"),
    *(".triton", ".nv", ".keras", ".ipython", ".jupyter", ".matplotlib", ".fonts", ".pyenv"),
)
_CACHE_FOLDERS = (".cache", "__pycache__", "torchinductor_", "sweeps-cache-")


def reads_of(
    plug_in: PlugIn, watched: watching.Accesses, ours: Sequence[str], models: Collection[Model]
) -> dict[str, str]:
    """A plug-in's entries. `watched` is what it accessed in this unit, and `ours` holds the folders that we gave it."""
    accesses = _remembered(plug_in)
    accesses.update(watched)
    written = accesses.written
    named = _named(plug_in, written)
    covered = {str(plug_in.paths[entry]) for entry, state in named.items() if state != WRITTEN}
    no_inputs = {*_without_project(ours), *plug_in.ignored, *_cache_folders()}

    def is_input(path: str) -> bool:
        is_of_model = any(is_digested_file(model, Path(path)) for model in models)
        is_named = any(_is_counted_in(folder, path) for folder in covered)
        return not (is_of_model or is_named or _is_within(path, no_inputs) or _is_in_cache(path))

    entries = plug_in.read_by_driver | named | _loaded_code(plug_in)
    for path, stamp in _with_weights(accesses.reads).items():
        if is_input(path) and not _is_within(path, written) and not Path(path).is_dir():
            is_as_read = watching.stamp_of(path) == stamp
            entries[f"file {shown(path)}"] = state_of(Path(path)) if is_as_read else CHANGED
    for pattern, matches in accesses.listings.items():
        if is_input(pattern) and not (_is_within(pattern, written) or fnmatch.filter(written, pattern)):
            entries[f"listing {shown(pattern)}"] = _state_of_listing(matches)
    for path in watched.written:
        if is_input(path) and Path(path).is_file():
            entries[f"file {shown(path)}"] = WRITTEN
    return dict(sorted(entries.items()))


def remember(plug_in: PlugIn, watched: watching.Accesses, ours: Sequence[str]) -> None:
    """Have a unit's accesses count for the plug-in's later units, but for those in `ours`, which would pile up."""
    of_class = watching.by_class[type(plug_in.component)]
    of_class.update(watched)
    ours = _without_project(ours)
    of_class.forget_within(ours)
    for file in _module_files(plug_in) & watching.modules.keys():
        watching.modules[file].later.forget_within(ours)


def joined(first: Mapping[str, str], second: Mapping[str, str]) -> dict[str, str]:
    """The entries of a result that rests on both."""
    entries = {**first, **second}
    for entry in first.keys() & second.keys():
        states = {*states_in(first[entry]), *states_in(second[entry])}
        entries[entry] = WRITTEN if WRITTEN in states else "+".join(sorted(states))
    return entries


def states_in(recorded: str) -> list[str]:
    return recorded.split("+")


def note_reads_so_far(plug_in: PlugIn, results: str, models: Sequence[Model]) -> None:
    """On the driver: have the plug-in take what it has read, and may still hold, to its workers."""
    entries = reads_of(plug_in, watching.Accesses(), [results], {*models, *models_in(plug_in.component)})
    plug_in.read_by_driver.update(entries)


class PresentInputs:
    """Sets what stored attempts have read against the files as they are. Each file is looked at once."""

    def __init__(self, kept: KeptEdits) -> None:
        self._kept = kept
        self._states: dict[str, str] = {}
        self._written: set[tuple[str, str]] = set()

    def note_written(self, reads: Mapping[str, Mapping[str, str]]) -> None:
        """What one attempt of a plug-in has written is no input of its others."""
        for target, entries in reads.items():
            self._written.update((target, entry) for entry, state in entries.items() if state == WRITTEN)

    def changed(self, plug_in: PlugIn, entries: Mapping[str, str], *, is_from_here: bool = True) -> list[str]:
        """The files that are not as these entries have them. One that only another machine has is taken on trust."""
        changed = []
        for entry in plug_in.states.keys() | entries.keys():
            kind, _, name = entry.partition(" ")
            then = states_in(entries.get(entry, ABSENT))
            now = plug_in.states.get(entry, ABSENT) if kind == "setting" else self.state(entry)
            if WRITTEN in (*then, now) or (plug_in.role, entry) in self._written:
                continue
            may_be_elsewhere = not is_from_here and kind != "setting" and Path(name).is_absolute()
            if now == ABSENT and CHANGED not in then and may_be_elsewhere:
                continue
            file = shown(plug_in.paths[entry]) if entry in plug_in.paths else name
            if {self._kept.state_of(file, state) for state in then} != {self._kept.state_of(file, now)}:
                changed.append(file)
        return sorted(changed)

    def state(self, entry: str) -> str:
        """The present state of an entry that does not depend on a plug-in's settings."""
        if entry not in self._states:
            try:
                self._states[entry] = _present_state(*entry.split(" ", 1))
            except (OSError, InputError):
                self._states[entry] = ABSENT
        return self._states[entry]


def _present_state(kind: str, name: str) -> str:
    path = Path(name).absolute()
    if kind == "file":
        return state_of(path) if path.is_file() else ABSENT
    if kind == "listing":
        return _state_of_listing(watching.matches_of(str(path)))
    if kind == "code":
        return syntax_of(path.read_bytes(), str(path)).digest[:16]
    return ABSENT


def _without_project(ours: Sequence[str]) -> list[str]:
    """A repeat works in a project within its results folder. Only that folder's units are then ours."""
    return [f"{folder}/units" if Path.cwd().parent == Path(folder) else folder for folder in ours]


def _remembered(plug_in: PlugIn) -> watching.Accesses:
    """What the plug-in has accessed before this unit, and may still hold: at import, in a cache, or in an object.

    Whether it does cannot be seen. So all that its class has read counts, but for the files that its settings named.
    """
    cls = type(plug_in.component)
    _named_by_settings[cls].update(str(path) for entry, path in plug_in.paths.items() if entry.startswith("setting "))
    named = _named_by_settings[cls].copy()
    since_import = watching.Accesses()
    accesses = watching.Accesses()
    for file in _module_files(plug_in):
        if module := watching.modules.get(file):
            accesses.update(module.at_import)
            if module.remembers:
                since_import.update(module.later)
    since_import.update(watching.by_class[cls])
    reads = ((path, stamp) for path, stamp in since_import.reads.items() if not _is_within(path, named))
    since_import.reads = dict(islice(reads, _MOST_REMEMBERED))
    since_import.listings = dict(islice(since_import.listings.items(), _MOST_REMEMBERED))
    accesses.update(since_import)
    return accesses


def _with_weights(reads: Mapping[str, watching.Stamp]) -> dict[str, watching.Stamp]:
    """`from_pretrained` opens a model's config with Python, and the weights and the tokenizer beside it without."""
    beside = []
    for config in map(Path, reads):
        if config.name in ("config.json", "adapter_config.json", "tokenizer_config.json") and config.is_file():
            beside += [str(file) for file in config.parent.iterdir() if file.name.endswith(NATIVELY_READ)]
    return {path: watching.stamp_of(path) for path in beside} | dict(reads)


def _module_files(plug_in: PlugIn) -> set[str]:
    files = [file for name in plug_in.code.modules if (file := loaded_file(name))]
    return loaded_by([*files, watching.SCRIPT] if plug_in.code.is_live else files)


def _named(plug_in: PlugIn, written: Collection[str]) -> dict[str, str]:
    """The entries of the files that were named at plan time. A worker's node may lack some."""
    entries = {}
    for entry, path in plug_in.paths.items():
        if any(_is_counted_in(str(path), file) for file in written):
            entries[entry] = WRITTEN
        elif planned := plug_in.states.get(entry):
            entries[entry] = planned if state_of(path) in (planned, ABSENT) else CHANGED
    return entries


def _loaded_code(plug_in: PlugIn) -> dict[str, str]:
    planned = {file: name for name in plug_in.code.modules if (file := loaded_file(name))}
    entries = {}
    for file in _module_files(plug_in) - {watching.SCRIPT}:
        loaded = loaded_syntax(file).digest
        if file not in planned:
            entries[f"code {shown(file)}"] = loaded[:16]
        elif loaded != plug_in.code.modules[planned[file]]:
            entries[f"module {planned[file]}"] = CHANGED
    return entries


def _state_of_listing(matches: Iterable[str]) -> str:
    paths = [path for path in map(Path, matches) if path.name not in ("__pycache__", KEPT_EDITS)]
    names = [shown(path) for path in paths if not (path.is_dir() and holds_results(path))]
    return short_digest(names) if names else ABSENT


def _cache_folders() -> list[str]:
    """The folders of caches, and of installed programs and their settings, unless the project lies in one."""
    folders = [str(home()), *(os.environ.get(name) for name in _CACHE_VARIABLES)]
    folders += [prefix for prefix in (sys.prefix, sys.base_prefix) if prefix not in ("/usr", "/usr/local")]
    folders += [str(Path.home() / name) for name in _OF_PROGRAMS_IN_A_HOME]
    folders += ["/usr/bin", "/usr/local/cuda", "/usr/share/fonts", "/usr/share/zoneinfo"]
    absolute = [os.path.abspath(folder) for folder in folders if folder]  # noqa: PTH100
    return [folder for folder in absolute if not Path.cwd().is_relative_to(folder)]


def _is_in_cache(path: str) -> bool:
    """Whether a folder on the way to it is named as a cache."""
    return any(part.startswith(_CACHE_FOLDERS) for part in Path(shown(path)).parts[:-1])


def _is_counted_in(named: str, path: str) -> bool:
    """Whether the state of a named file or folder covers a path. It leaves out hidden files."""
    return f"{path}/".startswith(f"{named}/") and "/." not in path.removeprefix(named)


def _is_within(path: str, folders: Container[str]) -> bool:
    while path and path not in folders:
        path = path.rpartition("/")[0]
    return bool(path)
