"""Which model, at which revision and precision, and where its files are."""

import fnmatch
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from sweeps.data.files.cache import digest_files
from sweeps.data.files.locations import STARTER, starter_path
from sweeps.primitives.errors import InputError, RunStoppedError, UnreachableError
from sweeps.primitives.settings import UNKEYED, Choices, Settings
from sweeps.primitives.text import first_line

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]
_WEIGHTS = ["model*.safetensors"]
TOKENIZER_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.model", "chat_template.jinja", "chat_template.json"),
]
_LOADED_FILES = [
    *("config.json", "generation_config.json", "params.json", "model.safetensors.index.json"),
    *("*processor_config.json", "*quant*_config.json", *TOKENIZER_FILES),
]
"""The small files that transformers or vLLM read. Others, such as notes and a trainer's state, change no result."""
_COMMIT = "[0-9a-f]{40}"
_CONTENT = "[0-9a-f]{64}"
_Files = tuple[tuple[Path, int, int], ...]
"""Paths with their sizes, and the times at which they were last touched."""


class Model(Settings):
    """A causal language model with safetensors weights. With no chat template, it is given plain text."""

    name: Annotated[str, Field(min_length=1), UNKEYED]
    """A Hugging Face repo, perhaps as `OWNER/NAME@COMMIT`, or a folder. Units are keyed on its revision, so it may
    move."""
    revision: str | None = None
    """A branch, tag or commit. Default: main, as it was at the first run. For a folder: its content."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The weights' dtype. `auto` takes bfloat16 where the hardware has it."""
    system_prompt: str | None = None
    """The system prompt of every conversation that has none, in training and in generation."""
    thinking: bool = False
    """The chat template's switch for thinking, whatever it calls it, in training and in generation."""
    context_tokens: Annotated[int, Field(ge=2)] | None = None
    """The context window: the most tokens in a prompt plus its reply. Default: the model's own limit."""
    plain_text: bool = False
    """Leave the chat template unused, and join turns as plain text, as for a model that has none."""
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Other variables for the chat template, in training and in generation: `{reasoning_effort: low}`. A null one is
    not given."""

    def __hash__(self) -> int:
        """Models are keys of caches, and pydantic's own hash takes no mapping."""
        return hash((self.name, self.revision, self.system_prompt))

    @field_validator("chat_template_kwargs")
    @classmethod
    def _without_nulls(cls, variables: dict[str, JsonValue]) -> dict[str, JsonValue]:
        return {name: value for name, value in variables.items() if value is not None}

    @model_validator(mode="before")
    @classmethod
    def _unpin(cls, given: Any) -> Any:
        """Move a commit in the name to `revision`.

        It is written in the name so that it goes with it, when a config that is laid over this one names another model.
        """
        pinned = isinstance(given, Mapping) and re.fullmatch(f"(.+)@({_COMMIT})", str(given.get("name")))
        return {**given, "name": pinned[1], "revision": given.get("revision") or pinned[2]} if pinned else given

    def resolve(self, choices: Choices) -> Self:
        if not self.name:
            return self
        folder = starter_path(self.name) if self.name.startswith(STARTER) else Path(self.name).expanduser()
        if folder.is_dir():
            name = str(folder.resolve())
            if name not in choices.local_revisions:
                choices.local_revisions[name] = content_revision(folder)
            update = {"name": name, "revision": choices.local_revisions[name]}
        elif self.name.startswith(("/", ".", "~")) or self.name.count("/") > 1:
            raise InputError(f"the model folder {self.name} does not exist.")
        elif re.fullmatch(_COMMIT, self.revision or ""):
            update = {}
        else:
            update = {"revision": choices.once(f"revision of {self.name}@{self.revision or 'main'}", self._commit)}
        if self.precision == "auto":
            precision = choices.once("precision", lambda: "bfloat16" if choices.hardware.bfloat16 else "float32")
            update["precision"] = precision
        return self.model_copy(update=update)

    def as_hosted(self) -> Self:
        """What `resolve` is for a model behind an API. It is keyed on its name and any `revision`."""
        given = (self.revision or "").removeprefix(self.name).removeprefix("@")  # it may have been resolved before
        revision = f"{self.name}@{given}" if given else self.name
        return self.model_copy(update={"revision": revision, "precision": "auto"})

    def folder(self, *, weights: bool = True) -> Path:
        """The model's files on this machine. The hub is contacted only for files that the cache lacks."""
        if not self.name:
            raise InputError("no model is chosen. Pick one with model=NAME, or set model.name.")
        folder = Path(self.name)
        if not folder.is_dir():
            folder = _snapshot(self.name, self.revision, weights)
        if weights and not _has_weights(folder):
            raise InputError(f"the model {self.name} has no complete set of safetensors weights.")
        return folder

    @property
    def is_downloaded(self) -> bool:
        return Path(self.name).is_dir() or _cached(self.name, self.revision, weights=True) is not None

    def _commit(self) -> str:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.name, "config.json", revision=self.revision)).parent.name
        except Exception as error:
            raise _unreachable(self.name, error) from error


NO_MODEL = Model.model_construct(name="")
"""The model of a sweep that needs none."""


def tokenizer_digest(model: Model) -> str:
    """A digest of the files that decide how text becomes tokens."""
    return _digest_of(model.folder(weights=False), _LOADED_FILES)


def is_digested_file(model: Model, path: Path) -> bool:
    """Whether a path is a local model's folder, or one of the files there that its revision is the digest of."""
    if Path(model.name) != path.parent:
        return Path(model.name) == path
    return path.name == "*" or any(path.match(pattern) for pattern in _LOADED_FILES + _WEIGHTS)


@contextmanager
def unchanged(models: Iterable[Model]) -> Iterator[None]:
    """Raise ModelChangedError unless local models have the files of their revisions throughout the `with` block."""
    local = [model for model in models if re.fullmatch(_CONTENT, model.revision or "") and Path(model.name).is_dir()]
    before = {model: _checked_files(model) for model in local}
    try:
        yield
    finally:
        for model, files in before.items():
            if _checked_files(model) != files:
                raise ModelChangedError.of(model)


class ModelChangedError(RunStoppedError):
    """A local model's files are not those that the plan hashed."""

    @classmethod
    def of(cls, model: Model) -> Self:
        return cls(
            f"the files of {model.name} have changed since the plan was made, so nothing is stored of them. "
            "Run the command again. If something still writes there, sweep a copy."
        )


def content_revision(folder: Path) -> str:
    if not (folder / "config.json").is_file():
        hint = " It holds an adapter: give it as `adapter`." if (folder / "adapter_config.json").exists() else ""
        raise InputError(f"the model folder {folder} has no config.json.{hint}")
    return _digest_of(folder, _LOADED_FILES + _WEIGHTS)


def _checked_files(model: Model) -> _Files:
    try:
        files = _files_in(Path(model.name), _LOADED_FILES + _WEIGHTS)
        if _digest_unless_touched(files) == model.revision:
            return files
    except FileNotFoundError:
        pass
    raise ModelChangedError.of(model)


def _digest_of(folder: Path, patterns: list[str]) -> str:
    return _digest_unless_touched(_files_in(folder, patterns))


def _files_in(folder: Path, patterns: list[str]) -> _Files:
    matches = re.compile("|".join(map(fnmatch.translate, patterns))).match
    files = sorted(path for path in folder.iterdir() if matches(path.name))
    return tuple((path, path.stat().st_size, path.stat().st_ctime_ns) for path in files)


@cache
def _digest_unless_touched(files: _Files) -> str:
    return digest_files(path for path, _, _ in files)


@cache
def _snapshot(name: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    if folder := _cached(name, revision, weights):
        return folder
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=_patterns(weights)))
    except Exception as error:
        raise _unreachable(name, error) from error


def _cached(name: str, revision: str | None, weights: bool) -> Path | None:
    from huggingface_hub import snapshot_download

    patterns = _patterns(weights)
    try:
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns, local_files_only=True))
    except OSError:  # not in the cache, or only in part
        return None
    has_tokenizer = all((folder / name).exists() for name in ("config.json", "tokenizer.json", "tokenizer_config.json"))
    return folder if has_tokenizer and (not weights or _has_weights(folder)) else None


def _patterns(weights: bool) -> list[str]:
    return _SMALL_FILES + _WEIGHTS if weights else _SMALL_FILES


def _has_weights(folder: Path) -> bool:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return all((folder / shard).exists() for shard in json.loads(index.read_bytes())["weight_map"].values())
    return (folder / "model.safetensors").exists()


def _unreachable(name: str, error: Exception) -> UnreachableError:
    return UnreachableError(
        f"the model {name} is not a folder here, and Hugging Face did not give it ({first_line(error)}). "
        "Check the name and the network; a gated or private model needs HF_TOKEN."
    )
