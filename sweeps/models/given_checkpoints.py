"""Checkpoints that were made elsewhere: which folders are seeds and steps, and whether they belong to a model."""

import glob
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sweeps.data.files.cache import digest_files
from sweeps.models.adapters import CONFIG_FILE, WEIGHTS_FILE, Adapter
from sweeps.models.model import TOKENIZER_FILES, Model
from sweeps.models.tokenizer import Tokenizer, load_tokenizer
from sweeps.primitives.errors import InputError, UnreachableError
from sweeps.primitives.settings import Choices, Hardware
from sweeps.primitives.text import counted, first_line, short_list

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")
_TRAINERS_STEP = re.compile(r"(?P<run>.*)/checkpoint-(?P<step>\d+)")
_QUANTIZED = re.compile(r"(-unsloth)?-(bnb-)?[48]bit$")
Run = dict[int | None, str]
"""One seed: the location of its checkpoint at each step, or under None of its only one."""


def pinned(location: str, choices: Choices) -> str:
    """A folder or a pattern as an absolute path, or a Hub name with its commit."""
    path = Path(location).expanduser()
    if not _HUB_NAME.fullmatch(location) or path.parent.is_dir():
        return str(path.absolute())
    name, _, revision = location.partition("@")
    commit = choices.once(f"revision of {name}@{revision or 'main'}", lambda: _commit(name, revision))
    return f"{name}@{commit}"


def find_runs(locations: Sequence[str]) -> tuple[list[Run], list[str]]:
    """The seeds that these pinned locations give, in order, and notes on what was left out."""
    runs, notes = list[Run](), list[str]()
    for location in locations:
        found, strays = _runs_at(location)
        runs += found
        if strays:
            notes.append(f"{counted(len(strays), 'folder')} of {location} held no checkpoint: {short_list(strays)}.")
        if [list(run) for run in found] == [[None]] and any(Path(location).glob("checkpoint-*")):
            notes.append(f"{location} has earlier steps too. {location}/checkpoint-* evaluates them.")
    if all(len(run) == 1 for run in runs):
        return [{None: next(iter(run.values()))} for run in runs], notes
    steps = sorted(filter(None, set.intersection(*map(set, runs))))
    if not steps:
        raise InputError(f"the seeds in {short_list(locations)} have no step in common.")
    if partial := sorted({step for run in runs for step in run if step} - set(steps)):
        notes.append(f"Not every seed of {short_list(locations)} has step {short_list(partial)}, which is left out.")
    return [{step: run[step] for step in steps} for run in runs], notes


def opened(location: str, like: Model) -> Adapter | Model:
    """The adapter at a location, or else the whole model there, with the other settings of `like`."""
    if not Path(location).is_absolute():
        name, _, commit = location.partition("@")
        if not ((folder := _downloaded(name, commit)) / CONFIG_FILE).exists():
            return like.model_copy(update={"name": name, "revision": commit})
        return Adapter(folder)
    if (Path(location) / "config.json").exists() and not (Path(location) / CONFIG_FILE).exists():
        return like.model_copy(update={"name": location, "revision": None}).resolve(Choices({}, _no_hardware))
    return Adapter(Path(location))


def check_base(adapter: Adapter, model: Model) -> None:
    """Raise InputError if an adapter says that it was made for another model. It may well fit this one's shapes."""
    made_for = adapter.base_name
    if not made_for or _plain_name(made_for) == _plain_name(model.name):
        return
    if (Path(made_for) / "config.json").is_file():
        if _weights_digest(Path(made_for)) == _weights_digest(model.folder()):
            return
    elif re.search(r"/checkpoint$", made_for):  # a base that a sweep tuned, which has no name
        return
    raise InputError(
        f"the adapter {adapter.folder} was made for {made_for}, and the model is {model.name}. Set model.name, or "
        "any_base=true if that is meant."
    )


@dataclass(frozen=True)
class AdapterWithTokenizer:
    """An adapter with the tokenizer and generation settings that were saved beside it."""

    adapter: Adapter

    @cached_property
    def digest(self) -> str:
        return digest_files(self._files)

    def write(self, folder: Path) -> None:
        for file in self._files:
            shutil.copyfile(file, folder / file.name)

    def differences(self, model: Model) -> list[str]:
        """What it has of its own that would change a prompt or a reply."""
        folder, theirs = self.adapter.folder, load_tokenizer(model)
        own = tokenizer_beside(self.adapter, model)
        stops = [_stop_tokens(one) for one in (folder, model.folder(weights=False))]
        found = {
            "chat template": own.chat_template != theirs.chat_template,
            "vocabulary": own.get_vocab() != theirs.get_vocab(),
            "end token": own.eos_token != theirs.eos_token or bool(stops[0] - stops[1]),
        }
        return [name for name, differs in found.items() if differs]

    @property
    def has_tokenizer(self) -> bool:
        return len(self._files) > 2

    @cached_property
    def _files(self) -> list[Path]:
        patterns = [CONFIG_FILE, WEIGHTS_FILE, "generation_config.json", *TOKENIZER_FILES]
        return sorted(file for pattern in patterns for file in self.adapter.folder.glob(pattern))


def tokenizer_beside(adapter: Adapter, model: Model) -> Tokenizer:
    """The tokenizer that was saved with an adapter, or else the model's with any template that was."""
    if (adapter.folder / "tokenizer_config.json").exists():
        return load_tokenizer(Model(name=str(adapter.folder)))
    tokenizer, template = load_tokenizer(model), adapter.folder / "chat_template.jinja"
    if template.exists():
        tokenizer.chat_template = template.read_text("utf-8")
    return tokenizer


def _stop_tokens(folder: Path) -> set[int]:
    file = folder / "generation_config.json"
    listed = json.loads(file.read_bytes()).get("eos_token_id") if file.exists() else None
    return set(listed if isinstance(listed, list) else [] if listed is None else [listed])


def _runs_at(location: str) -> tuple[list[Run], list[str]]:
    """The runs at one location, and the folders that it names and that hold no checkpoint."""
    if not Path(location).is_absolute() or _holds_checkpoint(Path(location)):
        return [{None: location}], []
    pattern = glob.escape(location) if Path(location).exists() else re.sub(r"\{(seed|step)\}", "[0-9]*", location)
    named = sorted((found.rstrip("/") for found in glob.glob(pattern) if Path(found).is_dir()), key=_naturally)  # noqa: PTH207
    runs: defaultdict[str, Run] = defaultdict(dict)
    strays = []
    for folder in named:
        inner = [folder] if _holds_checkpoint(Path(folder)) else map(str, Path(folder).glob("checkpoint-*"))
        held = [one for one in inner if _holds_checkpoint(Path(one))]
        strays += [] if held else [folder]
        for one in held:
            run, step = _run_and_step(one, location)
            runs[run][step] = one
    if not runs and not glob.has_magic(pattern):
        Adapter(Path(location))  # which says what is lacking
    if not runs:
        raise InputError(f"{location} matches {counted(len(named), 'folder')}, and no adapter or model.")
    return list(runs.values()), strays


def _run_and_step(folder: str, pattern: str) -> tuple[str, int | None]:
    before, marked, after = (
        re.sub(r"\\\*|\\\{seed\\\}", "[^/]*", re.escape(part)) for part in pattern.partition("{step}")
    )
    if marked and (found := re.fullmatch(rf"({before})(?<!\d)(\d+)({after})", folder)):
        return found[1] + found[3], int(found[2])
    found = _TRAINERS_STEP.fullmatch(folder)
    return (found["run"], int(found["step"])) if found else (folder, None)


def _holds_checkpoint(folder: Path) -> bool:
    return (folder / CONFIG_FILE).is_file() or (
        (folder / "config.json").is_file() and any(folder.glob("*.safetensors"))
    )


def _naturally(path: str) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", path)]


def _plain_name(name: str) -> str:
    """A model's own name, without its owner, its place in a cache, or a mark of quantization."""
    cached = re.search(r"models--[^/]+--([^/]+)/snapshots/", name)
    return _QUANTIZED.sub("", (cached[1] if cached else name.rstrip("/").rpartition("/")[2]).casefold())


def _weights_digest(folder: Path) -> str:
    return digest_files(folder.glob("model*.safetensors"))


def _commit(name: str, revision: str) -> str:
    return _downloaded(name, revision or None, [CONFIG_FILE, "config.json"]).name


def _downloaded(name: str, revision: str | None, patterns: list[str] | None = None) -> Path:
    """A Hub repo's adapter and small files. A whole model's weights are fetched when they are needed."""
    from huggingface_hub import snapshot_download

    try:
        wanted = patterns or [WEIGHTS_FILE, "*.json", *TOKENIZER_FILES]
        return Path(snapshot_download(name, revision=revision, allow_patterns=wanted))
    except Exception as error:
        raise UnreachableError(
            f"{name} is not a folder here, and Hugging Face did not give it ({first_line(error)})."
        ) from error


def _no_hardware() -> Hardware:
    """A model that is like a resolved one has its precision already."""
    return Hardware(gpu=False, bfloat16=False, vllm=False)
